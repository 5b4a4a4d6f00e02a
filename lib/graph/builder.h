/* What stands behind the ag_builder of kernel.h: a node's callback, traced into an IR function. */
#ifndef AG_GRAPH_BUILDER_H
#define AG_GRAPH_BUILDER_H

#include "graph/binding.h"
#include "graph/graph.h"
#include "ir/ir.h"

/* An input that the builder made for a parameter, a feed or a cache. */
typedef struct ag__leaf {
    ag__id      value;
    ag__binding site;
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
    size_t          batch, seq;     /* 0 windows count as 1 */
    size_t          cache_capacity; /* above 0, attention has a KV cache */
    size_t          max_extent;     /* above 0, a taller weight is used in pieces */
    AG__LIST(ag__leaf) leaves;
};

/* The port of that name, or NULL. */
const ag__port *ag__find_port(const ag__ports *ports, const char *name);
/* False, with an error recorded, unless a name was given. */
bool ag__builder_has_name(ag_builder *b, const char *function, const char *name);

#endif
