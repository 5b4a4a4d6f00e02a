/* A plan: a graph lowered, for one purpose, shape and kind of device, to kernel calls and their buffers.
 * Making one compiles nothing, and reads no weight's address unless weights are baked. */
#ifndef AG_LOWER_PLAN_H
#define AG_LOWER_PLAN_H

#include "device/device.h"
#include "graph/binding.h"
#include "graph/graph.h"

typedef enum ag__purpose {
    AG__TRAIN, /* tokens and targets to losses and gradients */
    AG__SCORE, /* tokens and targets to losses */
    AG__DECODE /* tokens to their keys and values in the caches, and to the first token's logits */
} ag__purpose;

typedef struct ag__plan_spec {
    ag__purpose       purpose;
    size_t            batch, seq;
    size_t            cache_capacity; /* for decoding */
    bool              recompute;
    ag__device_traits traits;
} ag__plan_spec;

typedef enum ag__lane {
    AG__LANE_HOST,   /* the calling thread and its pool, in fp32 */
    AG__LANE_QUEUE,  /* the host's serial queue: weight gradients by cblas */
    AG__LANE_DEVICE, /* through the device's vtable */
    AG__LANE_DIRECT  /* weight gradients on the CPU device, which is called directly so as to add in place */
} ag__lane;

static inline const char *ag__lane_name(ag__lane lane) {
    return lane == AG__LANE_HOST || lane == AG__LANE_QUEUE ? "host" : "device";
}

typedef struct ag__plan_kernel {
    ag__func *func; /* its name is unique in the plan: "kQKVb", then "kQKVb_2" */
    ag__lane  lane;
} ag__plan_kernel;

typedef struct ag__task {
    const char        *name; /* lives as long as the graph */
    size_t             node, kernel;
    const ag__binding *sites; /* of the kernel's inputs, then of its outputs */
    /* For each output: is it a gradient that an earlier task has written? */
    const bool *adds;
} ag__task;

typedef struct ag__slot {
    size_t size_bytes;
    bool   on_device;
} ag__slot;

/* A value that fp16 may not hold: a node's output, or the gradient that leaves it. */
typedef struct ag__watch {
    size_t node;
    bool   is_gradient;
} ag__watch;

typedef struct ag__plan {
    ag__plan_spec spec;
    size_t        padded_seq;          /* columns for each window */
    AG__LIST(ag__plan_kernel) kernels; /* the distinct ones */
    AG__LIST(ag__task) tasks;          /* in an order that respects their dependencies */
    AG__LIST(ag__slot) slots;
    AG__LIST(size_t) cache_bytes;
    AG__LIST(ag__watch) watches;
    size_t    feed_size[AG__N_FEEDS]; /* in elements; 0 where the plan has no use for it */
    size_t    n_cache_tasks;          /* after these, the caches have been written */
    double    flops;
    ag__arena arena;
} ag__plan;

/* The graph outlives the plan. */
ag_status ag__plan_create(ag__graph *graph, const ag__plan_spec *spec, ag__plan **out);
void      ag__plan_destroy(ag__plan *plan);

#endif
