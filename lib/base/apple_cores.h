/* Counting the fast cores of Apple silicon. It takes sysctlbyname as an argument, so that any system can test
 * it. */
#ifndef AG_BASE_APPLE_CORES_H
#define AG_BASE_APPLE_CORES_H

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

typedef int (*ag__sysctl_fn)(const char *name, void *value, size_t *size, void *new_value, size_t new_size);

/* The cores of every level but "Efficiency": the M5 Pro and Max have two fast levels. Where levels have no
 * names, only the first counts. Gives 0 if the system has no levels. */
static inline size_t ag__count_fast_cores(ag__sysctl_fn read) {
    size_t total = 0;
    for (int level = 0; level < 8; level++) {
        char   key[48], name[32] = "";
        int    count = 0;
        size_t size  = sizeof count;
        snprintf(key, sizeof key, "hw.perflevel%d.physicalcpu", level);
        if (read(key, &count, &size, NULL, 0) != 0 || count <= 0) break;
        size = sizeof name - 1;
        snprintf(key, sizeof key, "hw.perflevel%d.name", level);
        bool has_name = read(key, name, &size, NULL, 0) == 0;
        if (level == 0 || (has_name && strcmp(name, "Efficiency") != 0)) total += (size_t)count;
    }
    return total;
}

#endif
