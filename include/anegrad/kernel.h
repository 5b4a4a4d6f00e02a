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
    int64_t layer; /* AG_EMBEDDING or AG_HEAD for a node that belongs there, so that a check can place it */
} ag_node_type;

/* A set of custom node types and model families. It need not outlive the models made with it. */
AG_API ag_status ag_registry_create(ag_registry **out);
AG_API void      ag_registry_destroy(ag_registry *registry);
AG_API ag_status ag_registry_add(ag_registry *registry, const ag_node_type *type);
/* The built-in types, then those of the registry, which may be NULL. NULL past the last. The result lasts
 * until the registry changes. */
AG_API const ag_node_type *ag_registry_type(const ag_registry *registry, size_t index);

/* Loads a plug-in, which is a shared library, and calls its ag_plugin_register. This runs the file's code,
 * and the file stays loaded until the process ends. The plug-in links nothing, so the program must export
 * anegrad's functions to it: the shared library does, and so does a program that is linked with -rdynamic. */
AG_API ag_status ag_registry_load_plugin(ag_registry *registry, const char *path);
/* Defined by a plug-in, not by anegrad. It adds the plug-in's node types and families. */
__attribute__((visibility("default"))) ag_status ag_plugin_register(ag_registry *registry);

AG_API void *ag_builder_user(const ag_builder *b);
/* The number of the node's layer, from 0, or AG_EMBEDDING or AG_HEAD. */
AG_API int64_t ag_builder_layer(const ag_builder *b);
/* Records an error, unless there is one already. `format` is as for printf. */
AG_API void ag_builder_fail(ag_builder *b, ag_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* ---- Checking a node ---- */

typedef struct ag_check_options {
    size_t        size;
    const char   *config_json; /* The text of a config, for the sizes. Default: a small model's. */
    int64_t       layer; /* AG_EMBEDDING or AG_HEAD for a node that belongs there. Default: the type's. */
    size_t        batch, seq; /* Default: 2 sequences of 64 tokens. */
    double        seconds;    /* Spent on timing. Default: 0.1. */
    ag_reading_fn report;     /* Gets every figure. May be NULL. */
    void         *report_user;
    size_t        skip_fp16; /* Non-zero leaves out the run in fp16, for a node that is meant for the CPU. */
    const ag_registry *registry; /* For a config that names a custom family. It may hold the type itself. */
} ag_check_options;

/* Runs a node on seeded weights. It checks the gradients against finite differences, decoding against a whole
 * sequence, the kernels against the ANE's rules, and both `device` and emulated fp16 against the CPU in fp32.
 * It also times the kernels. The status and message are those of the first fault, and name the op where they
 * can: AG_ERR_INVALID for wrong maths, AG_ERR_UNSUPPORTED for what the ANE cannot run, and AG_ERR_DEVICE
 * where the device or fp16 disagrees. */
AG_API ag_status ag_node_check(ag_device *device, const ag_node_type *type, const ag_check_options *options);

/* ---- The model's config.json ----
 * A key with dots reaches into objects and lists: "rope_scaling.factor", "layer_types.3". A null counts as
 * absent, and a value of the wrong kind is an error. Strings last until the callback returns. */

AG_API size_t      ag_config_size(ag_builder *b, const char *key); /* a positive integer that must be there */
AG_API double      ag_config_number(ag_builder *b, const char *key, double fallback);
AG_API int         ag_config_flag(ag_builder *b, const char *key); /* 0 if absent */
AG_API const char *ag_config_string(ag_builder *b, const char *key, const char *fallback);
AG_API int         ag_config_has(ag_builder *b, const char *key);
AG_API size_t      ag_config_length(ag_builder *b, const char *key); /* of a list; 0 if absent */
/* The key of an item of a list, for the functions above. */
AG_API const char *ag_config_item(ag_builder *b, const char *key, size_t index);

/* ---- Declaring parameters ----
 * Names follow the node's prefix, such as "model.layers.0.". Declaring a name again, in the same
 * shape, shares the parameter. */

/* "<name>.weight" [out,in], drawn with the config's initializer_range, and a zero "<name>.bias". */
AG_API void ag_declare_linear(ag_builder *b, const char *name, size_t out, size_t in, int has_bias);

typedef struct ag_linear_options {
    size_t size;
    /* The standard deviation of the initial weights. AG_ZERO makes them zero, so that a new node whose last
     * layer this is leaves a pretrained model unchanged. Default: the config's initializer_range. */
    double init_std;
    int    has_bias;
    /* Files hold the weight as [in,out], like the Conv1D of transformers. In memory it is [out,in]. */
    int is_stored_transposed;
} ag_linear_options;

AG_API void ag_declare_linear_with(ag_builder *b, const char *name, size_t out, size_t in,
                                   const ag_linear_options *options);
/* "<name>.weight" [channels], all ones. */
AG_API void ag_declare_norm(ag_builder *b, const char *name, size_t channels);
/* The same, and a zero "<name>.bias". */
AG_API void ag_declare_layer_norm(ag_builder *b, const char *name, size_t channels);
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
/* The rows that the tokens' positions select. No sequence may then be longer than the table. */
AG_API ag_val ag_embed_positions(ag_builder *b, const char *name);

typedef struct ag_norm_options {
    size_t size;
    double epsilon;     /* Default: 1e-6. AG_ZERO gives 0. */
    double gain_offset; /* Added to the gain: 1 gives a gain of 1 + w. Default: 0. */
    ag_val gain;        /* [1,G,1,1], for a norm that has no name. Default: 1 for every channel. */
    int    is_centered; /* Subtracts the mean first, as LayerNorm does. */
} ag_norm_options;

/* Normalises each run of as many channels as the gain has: the whole token, or each head. The gain is
 * "<name>.weight", and "<name>.bias" is added if the node declares it. `name` may be NULL. */
AG_API ag_val ag_norm(ag_builder *b, const char *name, ag_val x, const ag_norm_options *options);
/* Short forms. RMSNorm never adds a bias. */
AG_API ag_val ag_rms_norm(ag_builder *b, const char *name, ag_val x, double epsilon);
AG_API ag_val ag_layer_norm(ag_builder *b, const char *name, ag_val x, double epsilon);

/* By default RoPE follows the config's settings for the node's layer, with their scaling. Setting any of
 * head_dim, rotary_dim, theta and frequencies gives RoPE with no scaling. */
typedef struct ag_rope_options {
    size_t        size;
    size_t        head_dim;    /* Default: the config's. */
    size_t        rotary_dim;  /* The first channels of each head, which are rotated. Default: head_dim. */
    double        theta;       /* The base. Default: the config's. */
    const double *frequencies; /* rotary_dim / 2 angles, in radians per position. Default: from theta. */
    double        scale;       /* Multiplies the rotated channels. Default: 1. */
} ag_rope_options;

/* Rotary position embedding: channel i of each head is rotated with channel i + rotary_dim / 2. */
AG_API ag_val ag_rope_with(ag_builder *b, ag_val x, const ag_rope_options *options);
AG_API ag_val ag_rope(ag_builder *b, ag_val x);

/* Causal attention within each example, with a KV cache when decoding. k and v may have fewer heads. */
AG_API ag_val ag_attention(ag_builder *b, ag_val q, ag_val k, ag_val v, size_t n_heads);

typedef struct ag_attention_options {
    size_t size;
    size_t n_heads; /* of the queries. It must be given */
    /* A sliding window: a token sees this many, itself included, and the KV cache stays about that size.
     * Default: all. */
    size_t window;
    double scale;    /* of the scores. Default: 1 / sqrt(head size). */
    double soft_cap; /* The scaled scores become cap tanh(score / cap). Default: none. */
} ag_attention_options;

AG_API ag_val ag_attention_with(ag_builder *b, ag_val q, ag_val k, ag_val v,
                                const ag_attention_options *options);

/* ---- Primitives ---- */

/* Element-wise; an axis of extent 1 is broadcast. */
AG_API ag_val ag_add(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_sub(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_mul(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_div(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_scale(ag_builder *b, ag_val x, double factor);
AG_API ag_val ag_pow(ag_builder *b, ag_val x, double exponent);
AG_API ag_val ag_sigmoid(ag_builder *b, ag_val x);
AG_API ag_val ag_tanh(ag_builder *b, ag_val x);
AG_API ag_val ag_silu(ag_builder *b, ag_val x);
AG_API ag_val ag_gelu(ag_builder *b, ag_val x);      /* exact */
AG_API ag_val ag_gelu_tanh(ag_builder *b, ag_val x); /* the tanh approximation */
/* One of the activations by its name in transformers, such as "silu" or "gelu_pytorch_tanh". */
AG_API ag_val ag_activation(ag_builder *b, const char *name, ag_val x);

/* Element-wise too. These have no proven form on the ANE, so in fp16 the host runs them. At a corner their
 * gradients are those of PyTorch. */
AG_API ag_val ag_exp(ag_builder *b, ag_val x);
AG_API ag_val ag_log(ag_builder *b, ag_val x);
AG_API ag_val ag_relu(ag_builder *b, ag_val x);
AG_API ag_val ag_abs(ag_builder *b, ag_val x);
AG_API ag_val ag_maximum(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_minimum(ag_builder *b, ag_val x, ag_val y);
AG_API ag_val ag_clamp(ag_builder *b, ag_val x, double low, double high); /* a bound may be infinite */
/* x where the condition is above 0, and y elsewhere. */
AG_API ag_val ag_select(ag_builder *b, ag_val condition, ag_val x, ag_val y);

AG_API ag_val ag_sum(ag_builder *b, ag_val x, size_t axis); /* the axis stays, with extent 1 */
AG_API ag_val ag_mean(ag_builder *b, ag_val x, size_t axis);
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
