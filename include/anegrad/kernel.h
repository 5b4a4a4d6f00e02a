/* Writing fused kernels. A node is a forward function; its backward pass is derived.
 *
 * Every value has four axes. An activation is [1,C,1,N]: C channels, one column for each token.
 * A builder's errors are sticky: after the first, calls do nothing, and whatever asked for the node
 * reports it. A builder and its values last until the callback that got them returns. */
#ifndef ANEGRAD_KERNEL_H
#define ANEGRAD_KERNEL_H

#include "diagnose.h"
#include "graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_builder ag_builder;
typedef struct ag_val {
    uint32_t id; /* 0 after an error */
} ag_val;

/* ---- Node types ---- */

/* A block node reads the residual stream as input "x" and gives output "y", which is added to the
 * stream. The first node of a graph starts the stream with "y"; the last turns "x" into "logits".
 * Callbacks may run many times, and must build the same maths each time. */
typedef struct ag_node_type {
    size_t      size;
    const char *name;               /* what a config calls it */
    void (*declare)(ag_builder *b); /* its parameters; may be NULL */
    void (*forward)(ag_builder *b);
    /* NULL derives it. Otherwise reads inputs "x", "dy" and any output of `forward`, and gives output
     * "dx" and an output for each parameter, named as for ag_param. A node that has LoRA adapters is
     * derived all the same. */
    void (*backward)(ag_builder *b);
    void       *user;           /* for ag_builder_user */
    const char *forward_kernel; /* names in traces and dumps; NULL derives them from `name` */
    const char *backward_kernel;
} ag_node_type;

/* A set of custom node types. It need not outlive the models made with it. */
AG_API ag_status ag_registry_create(ag_registry **out);
AG_API void      ag_registry_destroy(ag_registry *registry);
AG_API ag_status ag_registry_add(ag_registry *registry, const ag_node_type *type);
/* The built-in types, then those of the registry, which may be NULL. NULL past the last. The result lasts
 * until the registry changes. */
AG_API const ag_node_type *ag_registry_type(const ag_registry *registry, size_t index);

AG_API void *ag_builder_user(const ag_builder *b);

/* ---- Checking a node ---- */

typedef struct ag_check_options {
    size_t        size;
    const char   *config_json; /* the text of a config, for the sizes; a small model's */
    int64_t       layer;       /* AG_EMBEDDING or AG_HEAD for a node that belongs there */
    size_t        batch, seq;  /* 2 windows of 64 tokens */
    double        seconds;     /* spent on timing; 0.1 */
    ag_reading_fn report;      /* gets every figure; may be NULL */
    void         *report_user;
} ag_check_options;

/* Runs a node on seeded weights, and checks its gradients against finite differences, decoding against a
 * whole window, its kernels against the ANE's rules, and `device` against the CPU in fp32. Then times it.
 * The status and message are those of the first fault: AG_ERR_INVALID for wrong maths, AG_ERR_UNSUPPORTED
 * for what the ANE cannot run, AG_ERR_DEVICE where the device disagrees. */
AG_API ag_status ag_node_check(ag_device *device, const ag_node_type *type, const ag_check_options *options);

/* ---- The model's config.json ---- */

AG_API size_t ag_config_size(ag_builder *b, const char *key); /* a positive integer that must be there */
AG_API double ag_config_number(ag_builder *b, const char *key, double fallback);
AG_API int    ag_config_flag(ag_builder *b, const char *key); /* 0 if absent */

/* ---- Declaring parameters ----
 * Names follow the node's prefix, such as "model.layers.0.". Declaring a name again, in the same
 * shape, shares the parameter. */

/* "<name>.weight" [out,in], drawn with the config's initializer_range, and a zero "<name>.bias". */
AG_API void ag_declare_linear(ag_builder *b, const char *name, size_t out, size_t in, int has_bias);
/* "<name>.weight" [channels], all ones. */
AG_API void ag_declare_norm(ag_builder *b, const char *name, size_t channels);
/* "<name>" [channels], all `value`. */
AG_API void ag_declare_vector(ag_builder *b, const char *name, size_t channels, double value);

/* ---- Ports and leaves ---- */

AG_API ag_val ag_input(ag_builder *b, const char *name);
AG_API void   ag_output(ag_builder *b, const char *name, ag_val value);
/* A parameter by its whole name, such as "gate.weight": a vector is [1,C,1,1], a matrix [1,out,1,in]. */
AG_API ag_val ag_param(ag_builder *b, const char *name);
AG_API ag_val ag_scalar(ag_builder *b, double value);
AG_API size_t ag_dim(ag_builder *b, ag_val x, size_t axis);

/* ---- Composites ---- */

/* W x, with the bias and the LoRA adapter where the layer has them. */
AG_API ag_val ag_linear(ag_builder *b, const char *name, ag_val x);
/* The rows of a linear layer's weight that the model's input tokens select. */
AG_API ag_val ag_embed(ag_builder *b, const char *name);
/* Normalises each run of as many channels as the gain has: the whole token, or each head. */
AG_API ag_val ag_rms_norm(ag_builder *b, const char *name, ag_val x, double epsilon);
/* The model's rotary position embedding, on each run of head_dim channels. */
AG_API ag_val ag_rope(ag_builder *b, ag_val x);
/* Causal attention within each window, with a KV cache when decoding. k and v may have fewer heads. */
AG_API ag_val ag_attention(ag_builder *b, ag_val q, ag_val k, ag_val v, size_t n_heads);

/* ---- Primitives ---- */

/* Element-wise; an axis of extent 1 is broadcast. */
AG_API ag_val ag_add(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_sub(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_mul(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_div(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_scale(ag_builder *b, ag_val x, double factor);
AG_API ag_val ag_pow(ag_builder *b, ag_val x, double exponent);
AG_API ag_val ag_exp(ag_builder *b, ag_val x); /* CPU only: it has no proven form on the ANE */
AG_API ag_val ag_sigmoid(ag_builder *b, ag_val x);
AG_API ag_val ag_tanh(ag_builder *b, ag_val x);
AG_API ag_val ag_silu(ag_builder *b, ag_val x);

AG_API ag_val ag_sum(ag_builder *b, ag_val x, size_t axis); /* the axis stays, with extent 1 */
AG_API ag_val ag_softmax(ag_builder *b, ag_val x, size_t axis);
AG_API ag_val ag_matmul(ag_builder *b, ag_val x, ag_val y); /* on axes 2 and 3 */

AG_API ag_val ag_reshape(ag_builder *b, ag_val x, size_t n, size_t c, size_t h, size_t w);
AG_API ag_val ag_transpose(ag_builder *b, ag_val x, size_t axis_a, size_t axis_b);
AG_API ag_val ag_slice(ag_builder *b, ag_val x, size_t axis, size_t begin, size_t size);
AG_API ag_val ag_concat(ag_builder *b, ag_val x, ag_val y, size_t axis);

#ifdef __cplusplus
}
#endif
#endif
