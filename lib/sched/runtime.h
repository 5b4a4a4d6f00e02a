/* A runtime is one graph on one device. It keeps the device's copies of the weights, which all of the graph's
 * executables share. */
#ifndef AG_SCHED_RUNTIME_H
#define AG_SCHED_RUNTIME_H

#include "cpu/kernel.h"
#include "device/device.h"
#include "graph/graph.h"

/* Some rows of a parameter, in the device's precision. It lasts as long as the runtime. */
typedef struct ag__weight {
    size_t             first_row, n_rows, pitch;
    ag__buffer         buffer;
    ag__buffer         scales; /* of an int8 copy: fp16, one for each row */
    bool               is_stale;
    struct ag__weight *next; /* of the same parameter */
} ag__weight;

/* What plans were bound to. */
typedef struct ag__param_state {
    const void      *data;
    ag__dtype        dtype;
    ag__block_format format;
    ag__weight      *weights, *int8_weights; /* the second are of a parameter in blocks: see ir/int8.h */
    bool             awaits_update;
    /* The sum of the squares of the gradient's first `n_squared` values, as the kernels that wrote it found.
     */
    double gradient_squares;
    size_t n_squared;
} ag__param_state;

/* An update that is applied to each trained parameter only when a plan is about to use it. */
typedef struct ag__deferred_update {
    const char *name;
    void (*apply)(void *user, size_t param); /* writes the parameter and its copies */
    void  *user;
    size_t n_params; /* that still await it */
} ag__deferred_update;

typedef struct ag__runtime {
    ag__graph       *graph;
    ag_device       *device;
    ag__param_state *params;
    uint64_t         layout_version; /* changes when a parameter moves: plans are made again */
    uint64_t         baked_version;  /* changes with a baked weight: kernels are compiled again */
    bool             has_stale_weights, has_noted_mixing;
    /* What scoring keeps from call to call. It is destroyed before the weights that it is bound to. */
    struct ag__scorer *scorer;
    void (*scorer_destroy)(struct ag__scorer *scorer);
    ag__deferred_update deferred;
} ag__runtime;

/* Cheap: nothing is copied or compiled until a plan runs. The graph and the device outlive it. */
ag_status ag__runtime_create(ag__graph *graph, ag_device *device, ag__runtime **out);
void      ag__runtime_destroy(ag__runtime *runtime);

/* To be called after a parameter's values, address or type were changed from outside. */
void ag__runtime_weights_changed(ag__runtime *runtime);

/* The device's copy of those rows, made if need be. It is filled by ag__runtime_refresh. */
ag_status ag__runtime_weight(ag__runtime *runtime, size_t param, size_t first_row, size_t n_rows,
                             size_t pitch, bool is_int8, const ag__weight **out);
ag_status ag__runtime_refresh(ag__runtime *runtime);

/* Records a kernel's write to `count` values of a gradient, from value `first` on. */
void ag__runtime_gradient_written(ag__runtime *runtime, size_t param, size_t first, size_t count,
                                  ag__squares squares);
/* To be called after anything else has changed the gradients. */
void ag__runtime_gradients_changed(ag__runtime *runtime);

/* Lets the device find its form for weights in blocks, if there are any. It comes before planning. */
ag_status ag__runtime_try_int8(ag__runtime *runtime);

/* Brackets an update that writes the trained parameters and their copies in one pass. */
ag_status ag__runtime_begin_update(ag__runtime *runtime);
void      ag__runtime_end_update(ag__runtime *runtime);

/* In place of those brackets: makes every trained parameter await the update. No earlier one is unfinished.
 */
void      ag__runtime_defer_update(ag__runtime *runtime, ag__deferred_update update);
ag_status ag__runtime_update_param(ag__runtime *runtime, size_t param); /* if it awaits that */
/* Applies the rest. Call it before using trained parameters, their gradients or the optimizer's state in any
 * way but by running a plan. */
ag_status ag__runtime_finish_update(ag__runtime *runtime);

#endif
