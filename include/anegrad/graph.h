/* A model's graph of nodes: putting one together in C, and seeing the plan that it becomes. */
#ifndef ANEGRAD_GRAPH_H
#define ANEGRAD_GRAPH_H

#include "train.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Node by node ----
 * As ag_model_options.graph, a graph takes the place of the config's "graph_nodes" and
 * "num_hidden_layers", and is saved as them. It need not outlive the models made with it. */

/* In place of a layer's number: the first node and the last. They are the built-in ones unless added. */
#define AG_EMBEDDING (-1)
#define AG_HEAD (-2)

AG_API ag_status ag_graph_create(ag_graph **out);
AG_API void      ag_graph_destroy(ag_graph *graph);
/* Appends a node of that type to a layer, which is the next new one or an earlier one. */
AG_API ag_status ag_graph_add(ag_graph *graph, int64_t layer, const char *type);

/* ---- The plan ---- */

typedef struct ag_task_port {
    size_t      size;
    const char *kind; /* "buffer" for activations, "weight", "gradient", or "feed" for tokens and the like */
    const char *name; /* of the parameter or feed; NULL for a buffer */
    size_t      buffer; /* its number. Values whose lives do not overlap share a buffer */
    size_t      buffer_bytes;
    size_t      writer; /* the task that last wrote the buffer */
    const char *dtype;  /* or a quantized weight's format, such as "q4_0" */
    size_t      shape[4];
} ag_task_port;

/* One call of a kernel. */
typedef struct ag_task {
    size_t      size;
    size_t      index;
    const char *kernel;        /* calls of the same compiled kernel have the same name */
    const char *lane;          /* "device" or "host" */
    const char *node, *prefix; /* the node's type, and its parameters' "model.layers.3." or "" */
    double      flops;
    size_t      n_inputs, n_outputs;
    const ag_task_port *const *ports; /* the inputs, then the outputs */
} ag_task;

/* The task and all that it points to last until the callback returns. */
typedef void (*ag_task_fn)(void *user, const ag_task *task);

/* Lists, in order, the tasks that take one batch forward and backward under these options. It compiles
 * nothing, and needs weights only if the device bakes them. After the first task it cannot fail. */
AG_API ag_status ag_trainer_plan(ag_model *model, const ag_trainer_options *options, ag_task_fn visit,
                                 void *user);

/* The same step's IR as it stands after the lowering pass of that name, such as "autodiff". The text is for
 * people, and may change with a release. Free *text with ag_free. */
AG_API ag_status ag_trainer_print_ir(ag_model *model, const ag_trainer_options *options, const char *pass,
                                     char **text);

/* An estimate of one update on a chip, from other projects' published timings. The lanes work side by side.
 */
typedef struct ag_step_estimate {
    size_t      size;
    const char *chip;
    size_t      n_tokens;
    double      ms;
    double      engine_ms; /* The engine is busy for this long, and idle for the rest. */
    double      host_ms;   /* The calling thread and its pool. */
    double      queue_ms;  /* Weight gradients on the host. */
    double      update_ms; /* The part of host_ms that is the gradient's norm and the optimizer. */
    double six_kernels_ms; /* The same step as the six plain kernels, one pass at a time, then the update. */
} ag_step_estimate;

/* For a step of `n_passes` full batches. The model's device must have a known chip: the Neural Engine's own,
 * or one named in ag_device_options. Without one the status is AG_ERR_UNSUPPORTED. */
AG_API ag_status ag_trainer_estimate_time(ag_model *model, const ag_trainer_options *options, size_t n_passes,
                                          ag_step_estimate *out);

#ifdef __cplusplus
}
#endif
#endif
