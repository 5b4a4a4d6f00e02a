#include "base/machine.h"

#include "base/error.h"
#include "base/units.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

double ag__awake_seconds(void) {
    struct timespec now;
#ifdef CLOCK_UPTIME_RAW /* on macOS, CLOCK_MONOTONIC runs on during sleep */
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The number after `label` at the start of a line; NaN if there is none. */
static double read_number(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    if (!file) return NAN;
    double number = NAN;
    for (char line[256], *end; isnan(number) && fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        double value = strtod(line + strlen(label), &end);
        if (end != line + strlen(label)) number = value;
    }
    fclose(file);
    return number;
}

double ag__peak_memory(void) {
    /* On Linux, ru_maxrss starts at the size of the parent process, which may be far larger. */
    double kibibytes = read_number("/proc/self/status", "VmHWM:");
    if (!isnan(kibibytes)) return 1024 * kibibytes;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
    return (double)usage.ru_maxrss;
#else
    return 1024 * (double)usage.ru_maxrss;
#endif
}

double ag__resident_memory(void) {
    double kibibytes = read_number("/proc/self/status", "VmRSS:");
    return isnan(kibibytes) ? ag__peak_memory() : 1024 * kibibytes;
}

/* The lowest limit from `group` up to the root. `group` is used up. */
static double hierarchy_limit(const char *root, char *group, const char *file_name) {
    double limit = INFINITY;
    for (char *slash = group + strlen(group); slash; slash = strrchr(group, '/')) {
        *slash = '\0';
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s%s/%s", root, group, file_name);
        limit = fmin(limit, read_number(path, ""));
    }
    return limit;
}

static double control_group_limit(void) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return INFINITY;
    double limit = INFINITY;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1           = strstr(line, ":memory:");
        if (version_1)
            limit = fmin(limit, hierarchy_limit("/sys/fs/cgroup/memory", version_1 + strlen(":memory:"),
                                                "memory.limit_in_bytes"));
        else if (strncmp(line, "0::", 3) == 0)
            limit = fmin(limit, hierarchy_limit("/sys/fs/cgroup", line + 3, "memory.max"));
    }
    fclose(file);
    return limit;
}

static double process_limit(int resource) {
    struct rlimit limit;
    bool          is_set = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return is_set ? (double)limit.rlim_cur : INFINITY;
}

double ag__memory_limit(void) {
    long   n_pages   = sysconf(_SC_PHYS_PAGES);
    double installed = n_pages > 0 ? (double)n_pages * (double)sysconf(_SC_PAGESIZE) : INFINITY;
    return fmin(fmin(installed, process_limit(RLIMIT_AS)), control_group_limit());
}

double ag__available_memory(void) {
    double mapped = 1024 * read_number("/proc/self/status", "VmSize:"); /* NaN on macOS: fmin ignores it */
    return fmin(ag__memory_limit() - ag__resident_memory(), process_limit(RLIMIT_AS) - mapped);
}

ag_status ag__memory_check(double more_bytes, const char *what, const char *remedy) {
    double available = ag__available_memory(), limit = ag__memory_limit();
    if (more_bytes <= available) return AG_OK;
    return AG__FAIL(AG_ERR_MEMORY, "%s needs about %s of memory, but the process can have only %s: %s", what,
                    ag__bytes_text(limit - available + more_bytes).text, ag__bytes_text(limit).text, remedy);
}

double ag__file_size_limit(void) {
    return process_limit(RLIMIT_FSIZE);
}

double ag__free_disk(const char *path) {
    char folder[PATH_MAX + 2];
    snprintf(folder, sizeof folder, "%s%s", path[0] == '/' ? "/." : "./", path);
    struct statvfs disk;
    while (statvfs(folder, &disk) != 0) {
        char *slash = strrchr(folder, '/');
        if (!slash) return INFINITY;
        *slash = '\0';
    }
    return disk.f_blocks ? (double)disk.f_bavail * (double)disk.f_frsize : INFINITY;
}
