#include "run/folder.h"

#include "base/file.h"
#include "base/folder_save.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RUNS "runs"

ag__path ag__run_path(const ag__run_folder *folder, const char *name) {
    ag__path path;
    snprintf(path.text, sizeof path.text, "%s/%.100s", folder->path, name);
    return path;
}

ag__path ag__run_checkpoint_path(const ag__run_folder *folder, size_t step) {
    ag__path path;
    snprintf(path.text, sizeof path.text, "%s/" AG__RUN_CHECKPOINTS "/step-%09zu.safetensors", folder->path,
             step);
    return path;
}

int ag__run_open_file(const char *path, int flags) {
    int descriptor = open(path, flags | O_CLOEXEC, 0666);
    if (descriptor < 0 || descriptor > STDERR_FILENO) return descriptor;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), number = errno;
    close(descriptor);
    errno = number;
    return moved;
}

bool ag__run_file_is_at(int descriptor, const char *path) {
    struct stat opened, named;
    return fstat(descriptor, &opened) == 0 && stat(path, &named) == 0 && opened.st_dev == named.st_dev &&
           opened.st_ino == named.st_ino;
}

/* ---- Numbered entries ---- */

/* Whether `name` is the prefix, a number of up to nine digits, and the suffix. */
static bool is_numbered(const char *name, const char *prefix, const char *suffix, size_t *number) {
    if (strncmp(name, prefix, strlen(prefix)) != 0) return false;
    const char *digits   = name + strlen(prefix);
    size_t      n_digits = strspn(digits, "0123456789");
    *number              = strtoul(digits, NULL, 10);
    return n_digits >= 1 && n_digits <= 9 && strcmp(digits + n_digits, suffix) == 0;
}

static int compare_sizes(const void *a, const void *b) {
    return (*(const size_t *)a > *(const size_t *)b) - (*(const size_t *)a < *(const size_t *)b);
}

/* The numbers in a folder's names. A missing folder has none, and so has one that fails. */
static ag_status list_numbered(const char *path, const char *prefix, const char *suffix,
                               ag__step_list *found) {
    *found       = (ag__step_list){0};
    DIR *listing = opendir(path);
    if (!listing) return errno == ENOENT || errno == ENOTDIR ? AG_OK : AG__FILE_ERROR(path, "read", errno);
    bool has_memory = true;
    for (const struct dirent *entry; has_memory && (entry = readdir(listing));) {
        size_t number;
        if (!is_numbered(entry->d_name, prefix, suffix, &number)) continue;
        size_t *item = AG__PUSH(found);
        if (item) *item = number;
        has_memory = item != NULL;
    }
    closedir(listing);
    if (has_memory && found->count) qsort(found->items, found->count, sizeof *found->items, compare_sizes);
    if (has_memory) return AG_OK;
    free(found->items);
    *found = (ag__step_list){0};
    return AG__NO_MEMORY();
}

ag_status ag__run_list_checkpoints(const ag__run_folder *folder, ag__step_list *steps) {
    return list_numbered(ag__run_path(folder, AG__RUN_CHECKPOINTS).text, "step-", ".safetensors", steps);
}

/* A process that is killed while it saves leaves these. */
static void delete_partial_files(const ag__run_folder *folder) {
    ag__step_list partial;
    list_numbered(ag__run_path(folder, AG__RUN_CHECKPOINTS).text, "step-", ".safetensors.partial", &partial);
    for (size_t i = 0; i < partial.count; i++) {
        char path[PATH_MAX + 16];
        snprintf(path, sizeof path, "%s.partial", ag__run_checkpoint_path(folder, partial.items[i]).text);
        unlink(path);
    }
    free(partial.items);
}

/* ---- What the folder holds ---- */

static bool has(const ag__run_folder *folder, const char *name) {
    struct stat info;
    return lstat(ag__run_path(folder, name).text, &info) == 0;
}

bool ag__run_folder_has_weights(const ag__run_folder *folder) {
    return has(folder, "model.safetensors") || has(folder, "model.safetensors.index.json") ||
           has(folder, "adapter_model.safetensors") || has(folder, "pytorch_model.bin");
}

/* The first bytes of a file, NUL-terminated. A file that cannot be read is empty. */
static void read_start(const ag__run_folder *folder, const char *name, char *text, size_t capacity) {
    int     descriptor            = open(ag__run_path(folder, name).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length                = descriptor < 0 ? 0 : read(descriptor, text, capacity - 1);
    text[length < 0 ? 0 : length] = '\0';
    if (descriptor >= 0) close(descriptor);
}

/* The first line tells: a run of no steps has only its final validation. */
static bool logs_steps(const ag__run_folder *folder) {
    char start[256];
    read_start(folder, AG__RUN_METRICS, start, sizeof start);
    return *start && (!strstr(start, "\"step\": 0,") || strstr(start, "\"initial\""));
}

/* A run of no steps has saved an untrained model, which a later run may replace. */
static bool has_finished_untrained(const ag__run_folder *folder) {
    char start[16384];
    read_start(folder, AG__RUN_REPORT, start, sizeof start);
    return has(folder, AG__RUN_METRICS) && !logs_steps(folder) && strstr(start, "<span class='finished'>");
}

/* Where no run has begun, an entry with one of a run's names is somebody else's. */
static ag_status refuse_foreign_entries(const ag__run_folder *folder) {
    static const char *const names[] = {AG__RUN_METRICS, AG__RUN_REPORT, AG__RUN_BEST, AG__RUN_STALE_BEST,
                                        AG__RUN_CARD};
    for (size_t i = 0; i < AG__COUNT(names) - !folder->writes_card; i++)
        if (has(folder, names[i]))
            return AG__FAIL(AG_ERR_FILE,
                            "%s is there already, and a run would replace it: choose another --out",
                            ag__run_path(folder, names[i]).text);
    return AG_OK;
}

static ag_status check_contents(const ag__run_folder *folder, bool was_marked) {
    ag__step_list checkpoints;
    AG__TRY(ag__run_list_checkpoints(folder, &checkpoints));
    free(checkpoints.items);
    if (ag__run_folder_has_weights(folder) && !checkpoints.count &&
        !(folder->resumes && has_finished_untrained(folder)))
        return AG__FAIL(AG_ERR_FILE,
                        "%s already holds a model, and no checkpoint to --resume from: choose another --out",
                        folder->path);
    if (!checkpoints.count && !was_marked) return refuse_foreign_entries(folder);
    if (!folder->resumes && (checkpoints.count || logs_steps(folder)))
        return AG__FAIL(AG_ERR_FILE,
                        "%s already holds a run: add --resume to continue it, or choose another --out",
                        folder->path);
    return AG_OK;
}

/* ---- The lock. The system drops it when the process ends, however it ends, so none is ever stale. ---- */

static ag_status lock(ag__run_folder *folder) {
    folder->lock = ag__run_open_file(ag__run_path(folder, AG__RUN_LOCK).text, O_RDWR | O_CREAT);
    if (folder->lock < 0) return AG__FILE_ERROR(folder->path, "write", errno);
    if (flock(folder->lock, LOCK_EX | LOCK_NB) == 0) return AG_OK;
    if (errno == EWOULDBLOCK)
        return AG__FAIL(AG_ERR_UNAVAILABLE, "%s is locked: another process is training there", folder->path);
    ag__notice(folder->log, "%s cannot be locked (%s), so start no second run there", folder->path,
               strerror(errno));
    return AG_OK;
}

ag_status ag__run_folder_claim(ag__run_folder *folder) {
    if (folder->lock >= 0 || !ag__is_folder(folder->path)) return AG_OK;
    bool was_marked = has(folder, AG__RUN_LOCK);
    AG__TRY(lock(folder));
    folder->lock_is_temporary = !was_marked;
    ag__folder_save_recover(folder->path);
    ag__folder_save_recover(ag__run_path(folder, AG__RUN_BEST).text);
    AG__TRY(check_contents(folder, was_marked));
    delete_partial_files(folder);
    return AG_OK;
}

ag_status ag__run_folder_inspect(ag__run_folder *folder) {
    struct stat info;
    if (stat(folder->path, &info) != 0) return AG_OK;
    if (!S_ISDIR(info.st_mode))
        return AG__FAIL(AG_ERR_FILE, "%s: is a file, but --out names a folder", folder->path);
    return has(folder, AG__RUN_LOCK) ? ag__run_folder_claim(folder) : check_contents(folder, false);
}

bool ag__run_folder_is_held(const ag__run_folder *folder) {
    return ag__run_file_is_at(folder->lock, ag__run_path(folder, AG__RUN_LOCK).text);
}

ag_status ag__run_folder_verify(const ag__run_folder *folder) {
    if (ag__run_folder_is_held(folder)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE,
                    "%s, or its lock " AG__RUN_LOCK ", was deleted, moved or replaced during the run. "
                    "Another run may own the folder now, so nothing more is written there",
                    folder->path);
}

void ag__run_folder_close(ag__run_folder *folder) {
    if (folder->lock < 0) return;
    ag__path path = ag__run_path(folder, AG__RUN_LOCK);
    if (folder->lock_is_temporary && ag__run_file_is_at(folder->lock, path.text)) unlink(path.text);
    close(folder->lock);
    folder->lock = -1;
}

/* ---- Naming and making ---- */

static ag_status name_default(ag__run_folder *folder) {
    ag__step_list runs;
    AG__TRY(list_numbered(RUNS, "", "", &runs));
    size_t number = runs.count ? runs.items[runs.count - 1] + !folder->resumes : 1;
    free(runs.items);
    snprintf(folder->path, sizeof folder->path, RUNS "/%03zu", number);
    folder->is_new_default = !folder->resumes;
    return AG_OK;
}

ag_status ag__run_folder_name(ag__run_folder *folder, const char *out) {
    if (!out) return name_default(folder);
    if (!*out) return AG__FAIL(AG_ERR_INVALID, "--out is empty");
    if ((size_t)snprintf(folder->path, sizeof folder->path, "%s", out) >= sizeof folder->path)
        return AG__FAIL(AG_ERR_INVALID, "--out is longer than %zu bytes", sizeof folder->path - 1);
    for (size_t end = strlen(folder->path); end > 1 && folder->path[end - 1] == '/'; end--)
        folder->path[end - 1] = '\0';
    return AG_OK;
}

/* Runs that start together get a folder each, since only one mkdir of a name succeeds. */
static ag_status make_default(ag__run_folder *folder) {
    AG__TRY(ag__folder_make(RUNS));
    for (;;) {
        AG__TRY(name_default(folder));
        if (mkdir(folder->path, 0777) == 0) return AG_OK;
        if (errno != EEXIST) return AG__FILE_ERROR(folder->path, "make the folder", errno);
    }
}

ag_status ag__run_folder_make(ag__run_folder *folder) {
    if (folder->lock < 0) {
        AG__TRY(folder->is_new_default ? make_default(folder) : ag__folder_make(folder->path));
        AG__TRY(ag__run_folder_claim(folder));
    }
    return ag__run_folder_verify(folder);
}
