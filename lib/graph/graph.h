/* A model's graph: an embedding node, residual nodes and a head node, with the parameters that they
 * declare. It has no shapes of activations and no device; lowering adds those. */
#ifndef AG_GRAPH_GRAPH_H
#define AG_GRAPH_GRAPH_H

#include <anegrad/family.h>

#include "base/blocks.h"
#include "base/memory.h"
#include "graph/rope.h"
#include "graph/token_use.h"

#include <cjson/cJSON.h>

typedef enum ag__init {
    AG__INIT_NORMAL,  /* mean 0, deviation init_value */
    AG__INIT_UNIFORM, /* within +-init_value */
    AG__INIT_FILL     /* init_value everywhere */
} ag__init;

typedef struct ag__param {
    const char
            *name; /* "model.layers.0.mlp.up_proj.weight"; LoRA's end in ".lora_A.weight", ".lora_B.weight" */
    size_t   rows, cols;           /* a vector has one column */
    bool     is_matrix;            /* stored as [rows, cols] and decayed; otherwise as [rows] */
    bool     is_stored_transposed; /* a model's files hold it as [cols, rows] */
    bool     is_adapter;
    double   lora_scale; /* of an adapter's A and B: alpha / rank */
    bool     trainable;  /* at first everything, or the adapter alone where there is one */
    size_t   node;       /* the first to declare it */
    ag__init init;
    float    init_value;

    /* Set by the model, which owns the memory: row-major, and aligned to an element or a block. */
    void            *data;
    ag__block_format format;      /* of `data`. A matrix leaves its blocks when it is trained. */
    ag__dtype        dtype;       /* of the values that are not in blocks, whether in `data` or in `source` */
    bool             is_mapped;   /* in a read-only file: whoever copies it calls ag__mapped_pages_release */
    bool             needs_check; /* copied from a file, and not yet found to be finite */
    bool             is_new;      /* the model was loaded from a folder that has no such parameter */
    const void      *source;      /* the values of a weight that is stored transposed, until `data` is made */
    ag__block_format quantize_to; /* what it becomes when the model is prepared, unless it is then trained */
    float           *gradient;    /* set by the trainer, which owns it */
} ag__param;

typedef struct ag__node_spec {
    const char           *type;   /* built in: "embedding", "attention", "ffn", "head" */
    const char           *prefix; /* of its parameters' names: "model.layers.3.", or "" */
    int64_t               layer;  /* or AG_EMBEDDING or AG_HEAD */
    const ag__rope_table *rope;   /* the layer's; may be NULL. It outlives the graph. */
} ag__node_spec;

typedef struct ag__lora_module {
    const char *name; /* "model.layers.0.mlp.up_proj" */
    size_t      rank;
    double      scale;
} ag__lora_module;

/* See adapter.h. */
typedef struct ag__lora {
    size_t      rank;    /* 0 for none */
    double      scale;   /* alpha / rank */
    const char *targets; /* comma-separated ends of module names; NULL for all in the residual nodes */
    /* A loaded adapter lists its modules in place of targets, and the names of its copies of parameters.
     * Both lists outlive the graph. */
    const ag__lora_module *modules;
    const char *const     *copies;
    size_t                 n_modules, n_copies;
    bool                   is_off; /* nodes that are traced from now on ignore the adapter */
} ag__lora;

typedef struct ag__graph_spec {
    /* What nodes read with ag_config_size and its kin: config.json with the defaults filled in. The
     * built-in nodes need vocab_size, hidden_size, intermediate_size, num_attention_heads,
     * num_key_value_heads, head_dim, rms_norm_eps, initializer_range and the booleans
     * tie_word_embeddings, mlp_bias, qkv_bias, o_bias and qk_norm. It outlives the graph. */
    const cJSON         *settings;
    const ag_registry   *registry; /* may be NULL */
    const ag__node_spec *nodes;    /* the embedding first, the head last */
    size_t               n_nodes;
    const ag_family     *family;        /* may be NULL */
    size_t               max_positions; /* the longest sequence, where positions are learnt; otherwise 0 */
    ag__lora             lora;
} ag__graph_spec;

typedef struct ag__node {
    ag_node_type          type;
    const char           *prefix;
    int64_t               layer;
    const ag__rope_table *rope;
    /* In fp16 the node's output is computed times 2^-range_shift, and the host undoes that. It grows
     * when the output overflows, so a checkpoint holds it. */
    int range_shift;
} ag__node;

typedef struct ag__graph {
    const cJSON *settings;
    size_t       vocab_size, hidden_size;
    ag__node    *nodes;
    size_t       n_nodes;
    AG__LIST(ag__param) params; /* in the order of declaration; a tied weight is there once */
    /* These two grow and shrink as nodes are traced, so they are complete once a plan has been made. */
    AG__LIST(ag__rope_row) rope_rows;
    size_t           max_positions; /* 0 for no limit */
    size_t           tied_param;    /* from 1: the embedding's weight, where the head declares it too */
    ag__lora         lora;
    ag__block_format quantize; /* that was asked for on loading */
    ag__token_use    token_use;
    ag__arena        arena;
} ag__graph;

/* Runs each node's declarations. All of the spec but its settings is copied. */
ag_status  ag__graph_create(const ag__graph_spec *spec, ag__graph **out);
void       ag__graph_destroy(ag__graph *graph);
ag__param *ag__graph_param(const ag__graph *graph, const char *name); /* NULL if there is none */

/* Any `count` of a parameter's values, from `data` as it is now. It is portable, and slow. */
void ag__param_values(const ag__param *param, size_t first, size_t count, float *values);

/* The value at a key that may have dots, as kernel.h describes. NULL if it is absent or null. */
const cJSON *ag__setting(const cJSON *settings, const char *key);

/* Finds the next item of a comma-separated list, and moves *list past it. False at the list's end. */
bool ag__next_item(const char **list, const char **item, size_t *length);

/* Runs the family's `configure`, if it has one. */
ag_status ag__family_configure(const ag_family *family, cJSON *settings);

static inline ag__param *ag__tied_embedding(const ag__graph *graph) {
    return graph->tied_param ? &graph->params.items[graph->tied_param - 1] : NULL;
}

/* The type in which a trainer holds a parameter, given the one that it has chosen for matrices. */
static inline ag__dtype ag__trained_dtype(const ag__param *param, ag__dtype matrix_dtype) {
    return param->is_matrix && !param->is_adapter ? matrix_dtype : AG__F32;
}

static inline size_t ag__param_size(const ag__param *param) {
    return param->rows * param->cols;
}

/* The bytes of that many of its values in `data`: whole rows, or all of them. */
static inline size_t ag__param_bytes(const ag__param *param, size_t n_values) {
    return ag__stored_bytes(param->format, param->dtype, n_values);
}

/* Its format and its size once the model is prepared, if it is not trained. */
static inline ag__block_format ag__param_final_format(const ag__param *param) {
    return param->quantize_to ? param->quantize_to : param->format;
}

static inline size_t ag__param_final_bytes(const ag__param *param) {
    return ag__stored_bytes(ag__param_final_format(param), param->dtype, ag__param_size(param));
}

#endif
