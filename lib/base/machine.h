/* What the operating system says about time, cores, memory and disks. Sizes are in bytes. */
#ifndef AG_BASE_MACHINE_H
#define AG_BASE_MACHINE_H

#include <anegrad/base.h>

#include <stdbool.h>

/* Seconds from an arbitrary start. This clock stands still while the machine sleeps. */
double ag__awake_seconds(void);

/* The threads that this process can keep busy: one for each physical core that it may run on, and no more
 * than its control groups' quota of processor time. On Apple silicon, only the fast cores count. */
size_t ag__usable_cores(void);
/* Linux's part of that, from the /proc and /sys under `root`, for the processors whose flags are set. */
size_t ag__usable_cores_under(const char *root, const bool *is_allowed, size_t n_processors);

/* Of the whole process. */
double ag__resident_memory(void);
double ag__peak_memory(void);
/* The machine's memory, or the lowest limit of the process and its control groups. */
double ag__memory_limit(void);
/* The most that the process may still allocate. Under `ulimit -v`, what it has mapped counts as used. */
double ag__available_memory(void);

/* Fails with AG_ERR_MEMORY unless the process can allocate `more_bytes`. The message is
 * "<what> needs about 3.1 GB of memory, but the process can have only 2.0 GB: <remedy>". */
ag_status ag__memory_check(double more_bytes, const char *what, const char *remedy);

/* The free space on the disk that holds `path`, or would hold it. Infinite if the system does not say. */
double ag__free_disk(const char *path);
/* The limit of `ulimit -f`. Infinite if there is none. */
double ag__file_size_limit(void);

#endif
