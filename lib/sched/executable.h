/* An executable: plans with their kernels compiled and their buffers bound, ready to run again and again. It
 * runs one plan at a time, and keeps the last few, which share their memory. executable.c chooses among them,
 * bind.c sets one up, and schedule.c runs it. */
#ifndef AG_SCHED_EXECUTABLE_H
#define AG_SCHED_EXECUTABLE_H

#include "base/queue.h"
#include "lower/plan.h"
#include "sched/runtime.h"

typedef struct ag__cache {
    ag__plan_cache shape;
    ag__buffer     buffer;
} ag__cache;

/* Buffers whose contents last from run to run, whichever plan is selected. Zeroed is empty. */
typedef AG__LIST(ag__cache) ag__caches;

void ag__caches_free(ag_device *device, ag__caches *caches);

/* A task's time on its lane. */
typedef struct ag__event {
    const char *name;
    ag__lane    lane;
    double      span[2];
    /* For the queue's job: */
    struct ag__executable  *exe;
    const struct ag__frame *frame;
    size_t                  task;
    bool                    adds;
} ag__event;

/* Who last used a buffer, off the calling thread. Tickets count from 1, and 0 is nobody. */
typedef struct ag__hazard {
    uint64_t  device_ticket;
    ag__call *device_call;
    uint64_t  queue_read, queue_write;
    size_t    last_task; /* for a gradient: the last in the plan to use it, from 1 */
} ag__hazard;

typedef struct ag__bound_task {
    size_t       n_ports;
    ag__buffer  *buffers;
    void       **addresses;
    ag__hazard **hazards;     /* NULL for memory that no lane but the caller's writes */
    bool        *is_gradient; /* for each output */
    ag__call    *call;
} ag__bound_task;

/* The memory and the calls of one pass through a plan. With two frames, two passes can be in flight. */
typedef struct ag__frame {
    ag__bound_task *tasks;
    ag__buffer     *buffers, slab; /* borrowed from the executable's pool */
    ag__hazard     *hazards;       /* of the buffers */
    void           *feeds[AG__N_FEEDS];
    uint64_t        feeds_hash; /* for whoever fills the feeds, to tell what they already hold */
    bool            has_calls;
} ag__frame;

enum { AG__MAX_FRAMES = 2 };

/* Zeroed is none. It is made again when a parameter moves. */
typedef struct ag__bound_plan {
    ag__plan        *plan;
    ag__kernel     **device_kernels; /* these two by the plan's kernel, and NULL for another lane's */
    ag__cpu_kernel **host_kernels;
    ag__hazard      *hazards;                /* of the gradients, then of the caches */
    ag__frame       *frames[AG__MAX_FRAMES]; /* the second is made when it is first used */
    ag__frame       *frame;                  /* the one in use, */
    void           **feeds;                  /* and its feeds */
    uint64_t         baked_version;
    bool             has_kernels;
    ag__arena        arena;
} ag__bound_plan;

typedef struct ag__pooled_buffer {
    ag__buffer buffer;
    bool       on_device, is_taken; /* the second while a plan is being bound */
} ag__pooled_buffer;

/* Asked between the kernels of scoring and decoding. Zeroed never stops. */
typedef struct ag__stop {
    ag_stop_fn ask;
    void      *user;
} ag__stop;

enum { AG__SPARE_PLANS = 8 };

typedef struct ag__executable {
    ag__runtime   *runtime;
    ag__caches    *caches;
    ag__bound_plan bound, spares[AG__SPARE_PLANS]; /* the selected plan, and others by how lately they ran */
    AG__LIST(ag__pooled_buffer) pool;
    /* The widest plan to expect, or zeroes. On a device with ports of its own, the pool starts with that
     * plan's buffers, so that narrower plans borrow them and add none. */
    ag__plan_spec widest;
    uint64_t      layout_version;
    int          *range_shifts; /* for each node: this executable's own, starting from the graph's */
    ag__stop      stop;

    ag__cpu   *queue_cpu;
    ag__queue *queue;
    uint64_t   last_ticket;
    ag_status  queue_status; /* of a job that failed, with its message */
    char       queue_message[256];
    size_t     n_started; /* tasks of the current run that all its passes have started */
    uint64_t   n_device_submitted, n_device_done;
    ag__call  *last_call;

    AG__LIST(ag__event) events; /* since ag__executable_begin */
} ag__executable;

/* It has no plan yet. `caches` is NULL except for decoding, and outlives the executable. */
ag_status ag__executable_create(ag__runtime *runtime, ag__caches *caches, ag__executable **out);
void      ag__executable_destroy(ag__executable *exe);

/* Forgets the events, and takes up the graph's range shifts. Nothing may be on the queue. */
void ag__executable_begin(ag__executable *exe);
/* Gets ready for one run of that plan, with the device's traits in place of the spec's. It lowers, compiles
 * and catches up with the weights as far as is needed. Feeds are to be filled after it. */
ag_status ag__executable_select(ag__executable *exe, ag__plan_spec spec);
/* Makes `bound.feeds` those of the selected plan's frame 0 or 1. Selecting a plan goes back to frame 0. */
ag_status ag__executable_use_frame(ag__executable *exe, size_t index);

typedef struct ag__launch {
    size_t n_tasks; /* 0 runs them all */
    bool   adds;    /* to the gradients of an earlier run */
    bool
        is_pair; /* runs both frames in turns, so that the host works on one while the device has the other */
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

/* ---- One plan (bind.c) ---- */

/* The host's buffers of a plan lie in one slab of this size. */
size_t ag__slab_bytes(const ag__plan *plan);
/* Puts the buffers of that plan into an empty pool. */
ag_status ag__fill_pool(ag__executable *exe, ag__plan_spec spec);
/* Sets exe->bound up. It takes the plan over, even on failure. */
ag_status ag__bind_plan(ag__executable *exe, ag__plan *plan);
/* Compiles exe->bound's kernels for the device, unless they are up to date. */
ag_status ag__bind_device_kernels(ag__executable *exe);
ag_status ag__bind_frame(ag__executable *exe, size_t index); /* unless it is bound; after the kernels */
void      ag__unbind_plan(ag_device *device, ag__bound_plan *bound);

/* ---- fp16's range (range.c) ---- */

typedef enum ag__range {
    AG__IN_RANGE,
    AG__RESCALED,    /* a node's output overflowed and its shift has grown: run again */
    AG__OUT_OF_RANGE /* no shift helps; the thread's message says where */
} ag__range;

/* Looks at the last run of the frame in use. `gradient_peak` is raised to the largest gradient that left the
 * device. */
ag__range ag__executable_check_range(ag__executable *exe, float *gradient_peak);
/* Runs a plan that has no gradients until it is in range, or until it is asked to stop. */
ag_status ag__executable_run_in_range(ag__executable *exe, size_t n_tasks);

#endif
