/* What a whole process shares, because the system counts it by process: the lock that keeps two
 * processes off the engine, and the counts of programs. Safe on any thread. */
#ifndef AG_ANE_PROCESS_H
#define AG_ANE_PROCESS_H

#include "ane/runtime.h"

/* In the user's temporary folder. Only the lock's holder has programs there. */
#define AG__ANE_PROGRAMS_FOLDER "anegrad/programs"

/* Waits a while for another process to let go. Each success is paired with one ag__ane_unlock. */
ag_status ag__ane_lock(const ag__ane_runtime *runtime, const ag__log *log);
void      ag__ane_unlock(void);

typedef struct ag__ane_counts {
    size_t n_loads;   /* programs that were handed to the framework */
    size_t n_retired; /* those that served a plan and are gone: what a new process would get back */
} ag__ane_counts;

/* Adds to the counts, and returns it. */
ag__ane_counts ag__ane_count(size_t n_loads, size_t n_retired);

/* Returns the seconds since the last such failure, or infinity. */
double ag__ane_record_failed_compile(void);

/* Removes a folder and all in it, if it is there. Links are not followed. */
void ag__ane_remove_folder(const char *path);

#endif
