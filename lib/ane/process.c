#include "ane/process.h"

#include "base/clock.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { LOCK_TRIES = 100, LOCK_WAIT_S = 10 };

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static int             lock_file;
static size_t          n_holders;
static atomic_size_t   loads, retired;
static _Atomic double  last_failed_compile = -INFINITY;

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

void ag__ane_remove_folder(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Two processes on the engine at once have frozen a Mac. The lock goes with the descriptor, so a
 * crash or an exec() frees it. */
static ag_status take_file(const ag__ane_runtime *runtime, const char *path, const ag__log *log) {
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (file < 0) return AG__FAIL(AG_ERR_UNAVAILABLE, "cannot open %s: %s", path, strerror(errno));
    for (int i = 0; i < LOCK_TRIES; i++) {
        if (flock(file, LOCK_EX | LOCK_NB) == 0) {
            lock_file = file;
            return AG_OK;
        }
        if (i == 0) ag__notice(log, "waiting for another process to finish with the Neural Engine");
        ag__ane_runtime_pause(runtime, (double)LOCK_WAIT_S / LOCK_TRIES);
    }
    close(file);
    return AG__FAIL(AG_ERR_UNAVAILABLE, "another process is using the Neural Engine: it holds %s", path);
}

static ag_status take_lock(const ag__ane_runtime *runtime, const ag__log *log) {
    char     *path = NULL, *programs = NULL;
    ag_status status = ag__temporary_path(runtime, "anegrad-ane.lock", &path);
    if (status == AG_OK) status = ag__temporary_path(runtime, AG__ANE_PROGRAMS_FOLDER, &programs);
    if (status == AG_OK) status = take_file(runtime, path, log);
    if (status == AG_OK) ag__ane_remove_folder(programs); /* what a killed process left */
    free(path);
    free(programs);
    return status;
}

ag_status ag__ane_lock(const ag__ane_runtime *runtime, const ag__log *log) {
    pthread_mutex_lock(&guard);
    ag_status status = n_holders ? AG_OK : take_lock(runtime, log);
    if (status == AG_OK) n_holders++;
    pthread_mutex_unlock(&guard);
    return status;
}

void ag__ane_unlock(void) {
    pthread_mutex_lock(&guard);
    if (--n_holders == 0) close(lock_file);
    pthread_mutex_unlock(&guard);
}

ag__ane_counts ag__ane_count(size_t n_loads, size_t n_retired) {
    return (ag__ane_counts){atomic_fetch_add(&loads, n_loads) + n_loads,
                            atomic_fetch_add(&retired, n_retired) + n_retired};
}

double ag__ane_record_failed_compile(void) {
    double now = ag__now();
    return now - atomic_exchange(&last_failed_compile, now);
}
