/* The one thread that makes the framework's blocking calls, and the watchdog over it. */
#ifndef AG_ANE_WORKER_H
#define AG_ANE_WORKER_H

#include "base/error.h"
#include "base/queue.h"

#include <stdatomic.h>
#include <stdbool.h>

typedef struct ag__ane_job {
    ag_status (*run)(void *subject);
    void   *subject; /* on the heap: a job that hangs outlives its caller */
    double  timeout_s;
    double *times; /* may be NULL; gets the start and the end when the job is retired */
} ag__ane_job;

typedef struct ag__ane_slot {
    ag__ane_job            job;
    struct ag__ane_worker *worker;
    uint64_t               ticket;
    ag_status              status;
    double                 began, ended;
} ag__ane_slot;

/* Once a job fails, those behind it are skipped. Once one hangs, no job may be pushed again. */
typedef struct ag__ane_worker {
    ag__queue   *queue;
    ag__ane_slot slots[AG__QUEUE_DEPTH]; /* a ring of the jobs that are not yet retired */
    size_t       first, n_pending;
    uint64_t     last_ticket;
    atomic_bool  halted;
    bool         hung;
    char         message[AG__MESSAGE_BYTES]; /* of the job that failed */
} ag__ane_worker;

/* The ring has room. */
ag_status ag__ane_worker_push(ag__ane_worker *worker, ag__ane_job job);
/* Waits for the oldest job. If it failed or hung, it stays pending, to be taken back. */
ag_status ag__ane_worker_retire(ag__ane_worker *worker);
/* After a failure: empties the ring into `jobs`, the failed job first, and returns their number. */
size_t ag__ane_worker_take_back(ag__ane_worker *worker, ag__ane_job *jobs);
/* How many jobs must be retired for all of this subject's to be done. */
size_t ag__ane_worker_depth_of(const ag__ane_worker *worker, const void *subject);

/* Runs one job on a worker that has none pending. */
ag_status ag__ane_worker_run(ag__ane_worker *worker, ag__ane_job job);

/* Whether a job that hung has come back since. If so, the worker can be used again. */
bool ag__ane_worker_revive(ag__ane_worker *worker);

#endif
