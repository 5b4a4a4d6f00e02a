/* Read-only mappings. Another program can rewrite a file while we have it mapped. We then read the new
 * contents, or get SIGBUS past the new end. So each mapping's origin is kept, to detect that and name it. */
#include "base/file.h"

#include "base/string.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct origin {
    struct origin *next;
    const void    *data;
    struct stat    info; /* when it was mapped */
    char          *path; /* as it was given */
    char           real_path[];
} origin;

/* A spin lock, because a SIGBUS handler takes it. No mapped byte is touched while it is held. */
static atomic_flag lock = ATOMIC_FLAG_INIT;
static origin     *origins;

static origin **lock_and_find(const void *address) {
    while (atomic_flag_test_and_set(&lock)) {
    }
    origin **link = &origins;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->data >= (uintptr_t)(*link)->info.st_size)
        link = &(*link)->next;
    return link;
}

static const origin *find(const void *address) {
    const origin *found = *lock_and_find(address);
    atomic_flag_clear(&lock);
    return found;
}

static ag_status remember(const void *data, const struct stat *info, const char *path) {
    char        resolved[PATH_MAX];
    const char *real_path  = realpath(path, resolved) ? resolved : path;
    size_t      real_bytes = strlen(real_path) + 1, path_bytes = strlen(path) + 1;
    origin     *made = malloc(sizeof *made + real_bytes + path_bytes);
    if (!made) return AG__NO_MEMORY();
    *made = (origin){.data = data, .info = *info, .path = made->real_path + real_bytes};
    memcpy(made->real_path, real_path, real_bytes);
    memcpy(made->path, path, path_bytes);
    *lock_and_find(NULL) = made;
    atomic_flag_clear(&lock);
    return AG_OK;
}

static void forget(const void *data) {
    origin **link = lock_and_find(data), *found = *link;
    if (found) *link = found->next;
    atomic_flag_clear(&lock);
    free(found);
}

static ag_status map_descriptor(int descriptor, const char *path, ag__mapping *mapping) {
    struct stat info;
    if (fstat(descriptor, &info) != 0) return AG__FILE_ERROR(path, "read", errno);
    if (!S_ISREG(info.st_mode)) return AG__FAIL(AG_ERR_FILE, "%s: not a regular file", path);
    if (info.st_size == 0) return AG_OK;
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return AG__FILE_ERROR(path, "map", errno);
    *mapping         = (ag__mapping){data, (size_t)info.st_size};
    ag_status status = remember(data, &info, path);
    if (status != AG_OK) ag__file_unmap(mapping);
    return status;
}

ag_status ag__file_map(const char *path, ag__mapping *mapping) {
    *mapping       = (ag__mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not block us */
    if (descriptor < 0) return AG__FILE_ERROR(path, "open", errno);
    ag_status status = map_descriptor(descriptor, path, mapping);
    close(descriptor);
    return status;
}

void ag__file_unmap(ag__mapping *mapping) {
    if (mapping->data) {
        forget(mapping->data);
        munmap((void *)mapping->data, mapping->size_bytes);
    }
    *mapping = (ag__mapping){0};
}

ag_status ag__mapping_check(const ag__mapping *mapping) {
    const origin *file = find(mapping->data);
    struct stat   now;
    if (!file || stat(file->real_path, &now) != 0) return AG_OK;
    const struct stat *then = &file->info;
    if (now.st_dev != then->st_dev || now.st_ino != then->st_ino) return AG_OK;
    if (now.st_size == then->st_size && now.st_mtim.tv_sec == then->st_mtim.tv_sec &&
        now.st_mtim.tv_nsec == then->st_mtim.tv_nsec)
        return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: the file was changed while it was in use", file->path);
}

const char *ag_mapped_file_at(const void *address) {
    const origin *file = find(address);
    return file ? file->path : NULL;
}

void ag__mapped_pages_release(const void *data, size_t size_bytes) {
    size_t into_page = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - into_page, into_page + size_bytes, MADV_DONTNEED);
}
