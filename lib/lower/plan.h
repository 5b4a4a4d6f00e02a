/* A plan: a graph lowered, for one purpose, shape and kind of device, to kernel calls and their buffers.
 * Making one compiles nothing, and reads no weight's address unless weights are baked. */
#ifndef AG_LOWER_PLAN_H
#define AG_LOWER_PLAN_H

#include "base/string.h"
#include "device/device.h"
#include "graph/binding.h"
#include "graph/graph.h"

typedef enum ag__purpose {
    AG__TRAIN, /* tokens and targets to losses and gradients */
    AG__SCORE, /* tokens and targets to losses, logits or hidden states */
    AG__DECODE /* tokens to their keys and values in the caches, and to the first columns' logits */
} ag__purpose;

enum { AG__DW_SHARES = 4 };

typedef struct ag__plan_spec {
    ag__purpose              purpose;
    size_t                   batch, seq;
    size_t                   cache_capacity; /* for decoding: the tokens in each sequence */
    bool                     recompute;      /* activation checkpointing */
    ag__dtype                matrix_dtype;   /* for training: see ag__trained_dtype */
    ag__device_traits        traits;
    const struct ag__policy *policy; /* NULL takes the one that suits the traits: see policy.h */
    size_t
        dw_share; /* for the chip policy: the device computes dW in this many of each AG__DW_SHARES layers */

    bool   is_packed;   /* the batch is 1, and the layout feed says which example each column is part of */
    size_t n_selected;  /* if it is packed: the columns that go through the head */
    bool   is_weighted; /* each target has a loss scale of its own */
    size_t n_sequences; /* for decoding */
    bool   skips_loss, gives_logits; /* for scoring */
    size_t hidden_end;               /* for scoring: above 0, gives the residual stream before this node */
    bool   skips_adapter;            /* as the graph did when the plan was made */
} ag__plan_spec;

/* Whether they give the same plan for one device. */
bool ag__plan_spec_equal(const ag__plan_spec *a, const ag__plan_spec *b);
/* Fails if the batch, the sequence or the cache is beyond the device's limits. */
ag_status ag__plan_check_shape(const ag__plan_spec *spec);
/* The columns that each sequence takes up. graph->token_use must be known. */
size_t ag__padded_seq(const ag__graph *graph, const ag__plan_spec *spec);

/* Where a kernel runs. Each lane runs its own tasks in order, beside the other lanes. */
typedef enum ag__lane {
    AG__LANE_HOST,  /* the calling thread and its pool, in fp32 */
    AG__LANE_QUEUE, /* the host's serial queue: weight gradients by cblas */
    AG__LANE_DEVICE /* through the device's vtable */
} ag__lane;

static inline const char *ag__lane_name(ag__lane lane) {
    return lane == AG__LANE_DEVICE ? "device" : "host";
}

typedef struct ag__plan_kernel {
    ag__func *func; /* named "kQKVb", then "kQKVb_2" for another function of the same family */
    ag__lane  lane;
} ag__plan_kernel;

/* One call of a kernel. */
typedef struct ag__task {
    const char        *name; /* lives as long as the graph */
    size_t             node, kernel;
    const ag__binding *bindings; /* of the kernel's inputs, then of its outputs */
    const bool        *adds;     /* for each output: is it a gradient that an earlier task has written? */
} ag__task;

/* Memory for the activations that pass between kernels. */
typedef struct ag__plan_buffer {
    size_t size_bytes;
    bool   on_device;
} ag__plan_buffer;

/* One layer's keys or values: [channels][sequences x capacity]. */
typedef struct ag__plan_cache {
    size_t size_bytes, capacity;
    size_t window; /* above 0, each sequence's columns are a ring */
} ag__plan_cache;

/* The largest magnitude of a value that fp16 may not hold: a node's output, or a gradient that leaves it. */
typedef struct ag__probe {
    size_t node;
    bool   is_gradient;
} ag__probe;

typedef struct ag__plan {
    ag__plan_spec spec;
    size_t        padded_seq;          /* columns for each sequence */
    AG__LIST(ag__plan_kernel) kernels; /* the distinct ones */
    AG__LIST(ag__task) tasks;          /* in an order that respects their dependencies */
    AG__LIST(ag__plan_buffer) buffers;
    AG__LIST(ag__plan_cache) caches;
    AG__LIST(ag__probe) probes;
    size_t feed_size[AG__N_FEEDS]; /* in elements; 0 where the plan has no use for it */
    size_t n_cache_tasks;          /* after these, the caches have been written */
    size_t head_columns;           /* in each piece of the head but the last */
    bool   has_fallback;           /* it is not the six kernels, and the device may ask for those */
    double flops;
    double attention_flops; /* the share of those that falls with the pairs of tokens that see each other */
    ag__arena arena;
} ag__plan;

/* The format that a parameter has when the plan runs. */
static inline ag__block_format ag__format_in_plan(const ag__plan *plan, const ag__param *param) {
    return plan->spec.purpose == AG__TRAIN && param->trainable ? AG__DENSE : ag__param_final_format(param);
}

static inline ag__lane ag__task_lane(const ag__plan *plan, size_t task) {
    return plan->kernels.items[plan->tasks.items[task].kernel].lane;
}

static inline size_t ag__task_port_count(const ag__plan *plan, size_t task) {
    const ag__func *func = plan->kernels.items[plan->tasks.items[task].kernel].func;
    return func->inputs.count + func->outputs.count;
}

static inline bool ag__binds_param(ag__binding binding) {
    return binding.kind == AG__BIND_PARAM || binding.kind == AG__BIND_WEIGHT ||
           binding.kind == AG__BIND_GRADIENT;
}

/* The end of the turn that starts at that task: the host's work, and then the device's. The host would wait
 * after it, so that is where the scheduler turns to another pass or to the optimizer. */
static inline size_t ag__plan_turn_end(const ag__plan *plan, size_t task) {
    while (task < plan->tasks.count && ag__task_lane(plan, task) != AG__LANE_DEVICE)
        task++;
    while (task < plan->tasks.count && ag__task_lane(plan, task) == AG__LANE_DEVICE)
        task++;
    return task;
}

/* The graph outlives the plan. */
ag_status ag__plan_create(ag__graph *graph, const ag__plan_spec *spec, ag__plan **out);
void      ag__plan_destroy(ag__plan *plan);
/* Finds what is wrong with the shape or the nodes, by lowering only as far as their callbacks run. */
ag_status ag__plan_check(ag__graph *graph, const ag__plan_spec *spec);

/* Lowers as far as the pass of that name, and appends the IR as it then stands to `text`. */
ag_status ag__plan_print_after(ag__graph *graph, const ag__plan_spec *spec, const char *name,
                               ag__string *text);

#endif
