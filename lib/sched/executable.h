/* A pass: a plan with its kernels compiled and its buffers bound, ready to run again and again.
 * bind.c sets one up, and schedule.c runs it. */
#ifndef AG_SCHED_EXECUTABLE_H
#define AG_SCHED_EXECUTABLE_H

#include "base/queue.h"
#include "lower/plan.h"
#include "sched/runtime.h"

/* The KV caches of one sequence, which several passes may share. Zeroed is empty. */
typedef struct ag__caches {
    ag__buffer *buffers;
    size_t      count;
} ag__caches;

void ag__caches_free(ag_device *device, ag__caches *caches);

/* A task's time on its lane. */
typedef struct ag__event {
    const char *name;
    ag__lane    lane;
    double      span[2];
    /* For the queue's job: */
    struct ag__executable *exe;
    size_t                 task;
    bool                   adds;
} ag__event;

/* Who last used a buffer, off the calling thread. 0 is nobody. */
typedef struct ag__hazard {
    size_t   device_task; /* from 1 */
    uint64_t queue_read, queue_write;
    size_t   last_task; /* for a gradient: the last in the plan to use it, from 1 */
} ag__hazard;

typedef struct ag__bound_task {
    size_t       n_ports;
    ag__buffer  *buffers;
    void       **addresses;
    ag__hazard **hazards;     /* NULL for memory that no lane but the caller's writes */
    bool        *is_gradient; /* for each output */
    ag__call    *call;
} ag__bound_task;

/* All that is made again when a parameter moves. */
typedef struct ag__bound_plan {
    ag__plan        *plan;
    ag__kernel     **device_kernels; /* these two by the plan's kernel, and NULL for another lane's */
    ag__cpu_kernel **host_kernels;
    ag__bound_task  *tasks;
    ag__buffer      *buffers, slab;
    ag__hazard      *hazards; /* of the buffers, the gradients and the caches */
    void            *feeds[AG__N_FEEDS];
    uint64_t         layout_version, baked_version;
    bool             has_calls;
    size_t           first_position; /* for whoever fills the feeds: that of RoPE's tables, plus 1 */
    ag__arena        arena;
} ag__bound_plan;

typedef struct ag__executable {
    ag__runtime   *runtime;
    ag__plan_spec  spec;
    ag__caches    *caches;
    ag__bound_plan bound;
    int           *range_shifts; /* for each node: this pass's own, starting from the graph's */

    ag__cpu   *queue_cpu;
    ag__queue *queue;
    uint64_t   last_ticket;
    ag_status  queue_status; /* of a job that failed, with its message */
    char       queue_message[256];
    size_t     n_started, n_device_submitted, n_device_done; /* as task numbers in the current run */

    AG__LIST(ag__event) events; /* since ag__executable_begin */
} ag__executable;

/* The spec's traits are the device's. `caches` is NULL except for decoding, and outlives the pass. */
ag_status ag__executable_create(ag__runtime *runtime, ag__plan_spec spec, ag__caches *caches,
                                ag__executable **out);
void      ag__executable_destroy(ag__executable *exe);

/* Catches up with the weights, compiling if need be, and makes room for the events of `n_runs` runs.
 * Feeds are to be filled after it. */
ag_status ag__executable_begin(ag__executable *exe, size_t n_runs);

typedef struct ag__launch {
    size_t n_tasks; /* 0 runs them all */
    bool   adds;    /* to the gradients of an earlier run */
    /* Called between tasks with the share that is done; non-zero cancels. May be NULL. */
    int (*progress)(void *user, double fraction);
    void *user;
} ag__launch;

/* On return the feeds hold the results, but weight gradients may still be on the queue. After a failure
 * nothing is. */
ag_status ag__executable_run(ag__executable *exe, const ag__launch *run);
/* For a progress callback: whether this run has finished with a parameter's gradient, on every lane. */
bool ag__executable_is_gradient_done(const ag__executable *exe, size_t param);
/* Waits for the queue. */
ag_status ag__executable_finish(ag__executable *exe);

/* ---- fp16's range (range.c) ---- */

typedef enum ag__range {
    AG__IN_RANGE,
    AG__RESCALED,    /* a node's output overflowed and its shift has grown: run again */
    AG__OUT_OF_RANGE /* no shift helps; the thread's message says where */
} ag__range;

/* Looks at the last run. `gradient_peak` is raised to the largest gradient that left the device. */
ag__range ag__executable_check_range(ag__executable *exe, float *gradient_peak);
/* Runs a pass that has no gradients until it is in range. */
ag_status ag__executable_run_in_range(ag__executable *exe, size_t n_tasks);

#endif
