#include "base/file.h"

#include "base/memory.h"
#include "base/string.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool ag__is_file(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool ag__is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

static ag_status read_all(int descriptor, const char *path, size_t limit_bytes, ag__string *contents) {
    char chunk[16384];
    while (!contents->failed) {
        ssize_t got = read(descriptor, chunk, sizeof chunk);
        if (got == 0) break;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return AG__FILE_ERROR(path, "read", errno);
        if ((size_t)got > limit_bytes - contents->length)
            return AG__FAIL(AG_ERR_FILE, "%s: larger than the limit of %zu bytes", path, limit_bytes);
        ag__string_append(contents, chunk, (size_t)got);
    }
    return AG_OK;
}

ag_status ag__file_read(const char *path, size_t limit_bytes, char **data, size_t *size_bytes) {
    *data          = NULL;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return AG__FILE_ERROR(path, "open", errno);
    ag__string contents = {0};
    ag_status  status   = read_all(descriptor, path, limit_bytes, &contents);
    close(descriptor);
    if (status != AG_OK) {
        free(contents.data);
        return status;
    }
    *size_bytes = contents.length;
    return ag__string_finish(&contents, data);
}

static int by_bytes(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

ag_status ag__folder_list(const char *path, ag__names *names) {
    DIR *folder = opendir(path);
    if (!folder) return AG__FILE_ERROR(path, "open", errno);
    bool has_memory = true;
    for (const struct dirent *entry; has_memory && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.') continue;
        char **name = AG__PUSH(names);
        if (name) *name = ag__format("%s", entry->d_name);
        has_memory = name && *name;
    }
    closedir(folder);
    if (!has_memory) return AG__NO_MEMORY();
    if (names->count > 0) qsort(names->items, names->count, sizeof *names->items, by_bytes);
    return AG_OK;
}

ag_status ag__folder_make(const char *path) {
    if (!*path) return AG__FAIL(AG_ERR_FILE, "the folder's name is empty");
    char *prefix = ag__format("%s/", path);
    if (!prefix) return AG__NO_MEMORY();
    ag_status status = AG_OK;
    for (char *slash = strchr(prefix + 1, '/'); slash && status == AG_OK; slash = strchr(slash + 1, '/')) {
        *slash     = '\0';
        int number = mkdir(prefix, 0777) == 0 ? 0 : errno;
        if (number && !ag__is_folder(prefix)) status = AG__FILE_ERROR(prefix, "make the folder", number);
        *slash = '/';
    }
    free(prefix);
    return status;
}

/* The path that users know a file by: without the hidden folder that a save writes it in. */
static ag_status write_error(const char *path, int number) {
    const char *hidden = strstr(path, "/" AG__SAVING_FOLDER "/");
    if (!hidden) return AG__FILE_ERROR(path, "write", number);
    return AG__FAIL(AG_ERR_FILE, "%.*s%s: cannot write: %s", (int)(hidden - path), path,
                    strchr(hidden + 1, '/'), strerror(number));
}

static void release(ag__writer *writer) {
    free(writer->path);
    free(writer->partial_path);
    *writer = (ag__writer){.descriptor = -1};
}

ag_status ag__writer_open(ag__writer *writer, const char *path) {
    *writer = (ag__writer){ag__format("%s", path), ag__format("%s.partial", path), -1, 0};
    if (!writer->path || !writer->partial_path) {
        release(writer);
        return AG__NO_MEMORY();
    }
    writer->descriptor = open(writer->partial_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (writer->descriptor >= 0) return AG_OK;
    int number = errno;
    release(writer);
    return write_error(path, number);
}

void ag__writer_write(ag__writer *writer, const void *bytes, size_t size_bytes) {
    const char *at = bytes;
    while (size_bytes && !writer->error_number) {
        ssize_t written = write(writer->descriptor, at, ag__min(size_bytes, 1 << 30)); /* macOS: < 2 GiB */
        if (written < 0) {
            if (errno != EINTR) writer->error_number = errno;
            continue;
        }
        at += written;
        size_bytes -= (size_t)written;
    }
}

int ag__sync_descriptor(int descriptor) {
#ifdef F_FULLFSYNC /* fsync on macOS stops at the drive's cache */
    if (fcntl(descriptor, F_FULLFSYNC) == 0) return 0;
#endif
    return fsync(descriptor);
}

/* Makes the rename durable. Some file systems cannot sync a folder, which is no reason to fail. */
static void sync_parent(char *path) {
    char *slash = strrchr(path, '/');
    if (slash) slash[1] = '\0';
    int descriptor = open(slash ? path : ".", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    ag__sync_descriptor(descriptor);
    close(descriptor);
}

ag_status ag__writer_commit(ag__writer *writer) {
    int number = writer->error_number;
    if (!number && ag__sync_descriptor(writer->descriptor) != 0) number = errno;
    if (close(writer->descriptor) != 0 && !number) number = errno;
    if (!number && rename(writer->partial_path, writer->path) != 0) number = errno;
    ag_status status = number ? write_error(writer->path, number) : AG_OK;
    if (number)
        unlink(writer->partial_path);
    else
        sync_parent(writer->partial_path);
    release(writer);
    return status;
}

void ag__writer_discard(ag__writer *writer) {
    if (!writer->partial_path) return;
    close(writer->descriptor);
    unlink(writer->partial_path);
    release(writer);
}

ag_status ag__file_write(const char *path, const void *bytes, size_t size_bytes) {
    ag__writer writer;
    AG__TRY(ag__writer_open(&writer, path));
    ag__writer_write(&writer, bytes, size_bytes);
    return ag__writer_commit(&writer);
}
