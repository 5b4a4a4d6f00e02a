/* The builder's attention op, and its KV cache. */
#include "ir/attention.h"
#include "graph/builder.h"

#include <math.h>

enum { CACHE_ALIGN = 64 }; /* columns */

/* A new cache, to which `written` is appended. Lowering numbers the caches. */
static ag__id cache_for(ag_builder *b, ag_val written, size_t capacity) {
    ag__shape shape = ag__shape4(1, ag_dim(b, written, 1), 1, ag__size_mul(b->n_sequences, capacity));
    ag__id    cache = ag__builder_leaf(b, (ag__binding){AG__BIND_CACHE, b->leaves.count, 0}, shape);
    if (cache) b->leaves.items[b->leaves.count - 1].written = written.id;
    return cache;
}

/* A layer with a sliding window keeps that many keys, and as many again as a pass of the ANE writes. So a
 * pass can be run again after an overflow, and a short rewind loses nothing. */
static void add_cache(ag_builder *b, ag__op *op) {
    size_t window      = op->attrs.window ? op->attrs.window + CACHE_ALIGN - 1 : b->cache_capacity;
    op->code           = AG__OP_CACHED_ATTENTION;
    op->attrs.capacity = ag__round_up(ag__min(window, b->cache_capacity), CACHE_ALIGN);
    op->operands[op->n_operands++] = cache_for(b, (ag_val){op->operands[1]}, op->attrs.capacity);
    op->operands[op->n_operands++] = cache_for(b, (ag_val){op->operands[2]}, op->attrs.capacity);
}

ag_val ag_attention_with(ag_builder *b, ag_val q, ag_val k, ag_val v, const ag_attention_options *given) {
    ag_attention_options options;
    if (!ag__builder_options(b, given, &options, sizeof options, "ag_attention_options")) return (ag_val){0};
    if (b->graph && b->node == b->graph->nodes + b->graph->n_nodes - 1)
        ag__func_fail(b->func, AG_ERR_UNSUPPORTED,
                      "ag_attention: the head is given single tokens, not whole sequences");
    if (!(options.scale >= 0 && options.soft_cap >= 0) || !isfinite(options.scale + options.soft_cap))
        ag__func_fail(b->func, AG_ERR_INVALID,
                      "ag_attention: the scale and the soft cap must be finite, and not negative");

    ag__op op = {.code = AG__OP_ATTENTION, .n_operands = 3, .operands = {q.id, k.id, v.id}};
    op.attrs  = (ag__attrs){.number = options.scale, .heads = options.n_heads, .batch = ag__max(b->batch, 1)};
    op.attrs.soft_cap   = options.soft_cap;
    op.attrs.has_layout = b->is_packed;
    /* A window that hides nothing is left out, so that all layers can share their kernels. */
    op.attrs.window =
        options.window < (b->cache_capacity ? b->cache_capacity : ag_dim(b, q, 3)) ? options.window : 0;
    if (b->cache_capacity) add_cache(b, &op);
    if (b->is_packed) op.operands[op.n_operands++] = ag__builder_feed(b, AG__LAYOUT, AG__LAYOUT_ROWS, b->seq);
    return (ag_val){ag__emit(b->func, op)};
}

ag_val ag_attention(ag_builder *b, ag_val q, ag_val k, ag_val v, size_t n_heads) {
    return ag_attention_with(b, q, k, v,
                             &(ag_attention_options){sizeof(ag_attention_options), .n_heads = n_heads});
}
