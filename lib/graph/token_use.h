/* What a graph's nodes do across tokens. That decides whether examples can be packed, and how much of the
 * model can run on the trained tokens alone. */
#ifndef AG_GRAPH_TOKEN_USE_H
#define AG_GRAPH_TOKEN_USE_H

#include "base/error.h"

#include <stdbool.h>

struct ag__graph;

typedef struct ag__token_use {
    bool is_known;
    /* The first node that combines tokens other than by ag_attention, such as by a sum over axis 3, or NULL.
     * It must be given whole sequences, with no padding between them. */
    const struct ag__node *mixing_node;
    /* This node and all after it take each token alone, and need not know its position. */
    size_t first_per_token;
} ag__token_use;

/* Fills graph->token_use, unless that is done. A node with an error counts as mixing: lowering reports it. */
ag_status ag__find_token_use(struct ag__graph *graph);

#endif
