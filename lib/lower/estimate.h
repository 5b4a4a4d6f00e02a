/* How long a training step should take on a chip: a time for each task, and the scheduler's order played
 * through on those times. docs/ane-speed.md gives the model. */
#ifndef AG_LOWER_ESTIMATE_H
#define AG_LOWER_ESTIMATE_H

#include "lower/plan.h"

typedef struct ag__task_times {
    double *task_ms;            /* by task */
    double  norm_ms, update_ms; /* for each trained value: in the gradient's norm, and in the optimizer */
} ag__task_times;

/* By the cost model, for the chip in the plan's traits. */
ag_status ag__model_task_times(const ag__plan *plan, ag__task_times *out);
void      ag__task_times_free(ag__task_times *times);

typedef struct ag__step_shape {
    size_t n_passes;
    bool   overlaps; /* two passes are in flight, and the update runs beside the next forward pass */
    bool   updates;
} ag__step_shape;

/* The step, and the time for which each lane is busy in it. */
typedef struct ag__lane_times {
    double total_ms, device_ms, host_ms, queue_ms;
    double update_ms; /* the part of host_ms that is the gradient's norm and the optimizer */
} ag__lane_times;

/* One step in a long run of them. */
ag_status ag__simulate_step(const ag__graph *graph, const ag__plan *plan, const ag__task_times *times,
                            ag__step_shape shape, ag__lane_times *out);

#endif
