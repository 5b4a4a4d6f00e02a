/* What stands behind the ag_builder of kernel.h: a node's callback, traced into an IR function. */
#ifndef AG_GRAPH_BUILDER_H
#define AG_GRAPH_BUILDER_H

#include "graph/binding.h"
#include "graph/graph.h"
#include "ir/ir.h"

/* An input that the builder made for a parameter, a feed or a cache. */
typedef struct ag__leaf {
    ag__id      value;
    ag__binding binding;
    ag__id      written; /* for a cache, the new columns */
} ag__leaf;

/* The caller makes `func`, with the inputs that ag_input is to find, and fills in what it has of the
 * rest. Without a graph there is no config, and a parameter is the input of that name, as are RoPE's
 * "cos" and "sin". Errors are func's. free(leaves.items) ends it. */
struct ag_builder {
    ag__func       *func;
    void           *user;
    ag__graph      *graph;
    const ag__node *node;
    bool            is_declaring;
    cJSON          *editable_settings;           /* while a family's `configure` runs */
    size_t          batch, seq;                  /* a batch of 0 counts as 1 */
    bool            is_packed;                   /* attention follows the layout feed */
    size_t          cache_capacity, n_sequences; /* above 0, attention has a KV cache for each sequence */
    size_t          max_extent;                  /* above 0, a taller weight is used in chunks */
    AG__LIST(ag__leaf) leaves;
};

/* The port of that name, or NULL. */
const ag__port *ag__find_port(const ag__ports *ports, const char *name);
/* False, with an error recorded, unless a name was given. */
bool ag__builder_has_name(ag_builder *b, const char *function, const char *name);
/* Reads a size-first struct, which may be NULL. False, with an error recorded, if the builder has failed. */
bool ag__builder_options(ag_builder *b, const void *given, void *options, size_t size_bytes,
                         const char *type);

static inline size_t ag__builder_tokens(const ag_builder *b) {
    return ag__max(b->batch, 1) * b->seq;
}

/* The input for a binding. Asking again gives the same value. */
ag__id ag__builder_leaf(ag_builder *b, ag__binding binding, ag__shape shape);
ag__id ag__builder_feed(ag_builder *b, ag__feed which, size_t n_rows, size_t n_cols);

/* The parameter "<the node's prefix><name><suffix>". Where there is none, the first gives 0, and the second
 * records an error that names `function` and the shape of `x`, which may be 0. */
ag__id ag__optional_param(ag_builder *b, const char *name, const char *suffix);
ag__id ag__required_param(ag_builder *b, const char *function, const char *name, const char *suffix,
                          ag__id x);
/* Emits an op that messages call by the last part of a layer's name. */
ag__id ag__emit_named(ag_builder *b, const char *name, ag__op op);

#endif
