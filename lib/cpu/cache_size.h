#ifndef AG_CPU_CACHE_SIZE_H
#define AG_CPU_CACHE_SIZE_H

#include "base/memory.h"

#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

/* One core's part of the L2 cache, within the range in which the GEMM's blocks gain from it. A system that
 * does not say is taken to have 1 MB, as Arm's server cores do. */
static inline size_t ag__cache_bytes(void) {
    long bytes = 0;
#if defined(__APPLE__)
    int32_t shared = 0, n_cores = 0;
    sysctlbyname("hw.perflevel0.l2cachesize", &shared, &(size_t){sizeof shared}, NULL, 0);
    sysctlbyname("hw.perflevel0.cpusperl2", &n_cores, &(size_t){sizeof n_cores}, NULL, 0);
    if (n_cores > 0) bytes = shared / n_cores;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? ag__min(ag__max((size_t)bytes, 256 << 10), 2 << 20) : 1 << 20;
}

#endif
