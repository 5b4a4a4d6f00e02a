#include "base/machine.h"

#include "base/apple_cores.h"
#include "base/error.h"
#include "base/units.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

enum { MAX_PROCESSORS = 1024 }; /* that a cpu_set_t holds */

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

/* ---- Control groups ---- */

/* A limit that a group's folder may state, or else NaN. */
typedef double (*limit_reader)(const char *folder);

static double read_number_in(const char *folder, const char *name) {
    char path[4 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return read_number(path, "");
}

static double memory_limit_of(const char *folder) {
    return fmin(read_number_in(folder, "memory.max"), read_number_in(folder, "memory.limit_in_bytes"));
}

/* In processors. Version 2 has "QUOTA PERIOD" or "max PERIOD" in one file. Version 1 has -1 for no quota. */
static double quota_of(const char *folder) {
    double quota  = read_number_in(folder, "cpu.cfs_quota_us"),
           period = read_number_in(folder, "cpu.cfs_period_us");
    char path[4 * PATH_MAX], line[64], *end;
    snprintf(path, sizeof path, "%s/cpu.max", folder);
    FILE *file = fopen(path, "re");
    if (file && fgets(line, sizeof line, file)) {
        quota  = strtod(line, &end);
        period = strtod(end, NULL);
    }
    if (file) fclose(file);
    return quota > 0 && period > 0 ? quota / period : NAN;
}

static bool lists(const char *controllers, const char *wanted) {
    for (const char *name = controllers; *name; name += strspn(name, ",")) {
        size_t length = strcspn(name, ",");
        if (length == strlen(wanted) && strncmp(name, wanted, length) == 0) return true;
        name += length;
    }
    return false;
}

/* The lowest limit of the process's groups and of all above them. Each line of the list is
 * "ID:CONTROLLERS:GROUP", and version 2 names no controllers. A container may see its own group as the root.
 */
static double control_group_limit(const char *root, const char *controller, limit_reader read) {
    char path[3 * PATH_MAX];
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    FILE *file = fopen(path, "re");
    if (!file) return INFINITY;
    double limit = INFINITY;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (*controllers && !lists(controllers, controller)) continue;
        for (char *slash = group + strlen(group); slash; slash = strrchr(group, '/')) {
            *slash = '\0';
            snprintf(path, sizeof path, "%s/sys/fs/cgroup/%s%s", root, controllers, group);
            limit = fmin(limit, read(path));
            snprintf(path, sizeof path, "%s/sys/fs/cgroup/%s%s", root, controller,
                     group); /* its other name */
            if (*controllers) limit = fmin(limit, read(path));
        }
    }
    fclose(file);
    return limit;
}

/* ---- Cores ---- */

/* A core is known by the first of its processors. */
static double core_of(const char *root, size_t processor) {
    char folder[2 * PATH_MAX];
    snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%zu/topology", root, processor);
    double first = read_number_in(folder, "thread_siblings_list");
    return first >= 0 && first <= (double)processor ? first : (double)processor;
}

/* The pool's threads spin between rounds, so a part of a processor is not worth another. */
size_t ag__usable_cores_under(const char *root, const bool *is_allowed, size_t n_processors) {
    bool   is_counted[MAX_PROCESSORS] = {0};
    size_t n_cores                    = 0;
    for (size_t i = 0; i < n_processors && i < MAX_PROCESSORS; i++) {
        if (!is_allowed[i]) continue;
        size_t core = (size_t)core_of(root, i);
        n_cores += !is_counted[core];
        is_counted[core] = true;
    }
    return (size_t)fmax(1, fmin((double)n_cores, control_group_limit(root, "cpu", quota_of)));
}

size_t ag__usable_cores(void) {
#if defined(__APPLE__)
    size_t fast = ag__count_fast_cores(sysctlbyname);
    if (fast > 0) return fast;
#elif defined(__linux__)
    cpu_set_t allowed;
    bool      is_allowed[MAX_PROCESSORS];
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        for (size_t i = 0; i < MAX_PROCESSORS; i++)
            is_allowed[i] = CPU_ISSET(i, &allowed);
        return ag__usable_cores_under("", is_allowed, MAX_PROCESSORS);
    }
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

/* ---- Memory and disks ---- */

static double process_limit(int resource) {
    struct rlimit limit;
    bool          is_set = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return is_set ? (double)limit.rlim_cur : INFINITY;
}

double ag__memory_limit(void) {
    long   n_pages   = sysconf(_SC_PHYS_PAGES);
    double installed = n_pages > 0 ? (double)n_pages * (double)sysconf(_SC_PAGESIZE) : INFINITY;
    return fmin(fmin(installed, process_limit(RLIMIT_AS)),
                control_group_limit("", "memory", memory_limit_of));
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
