/* The builder's attention op, and its KV cache. */
#include "graph/builder.h"

/* A new cache, to which `written` is appended. Lowering numbers the caches. */
static ag__id cache_for(ag_builder *b, ag_val written) {
    ag__shape shape = ag__shape4(1, ag_dim(b, written, 1), 1, b->cache_capacity);
    ag__id    cache = ag__builder_leaf(b, (ag__binding){AG__BIND_CACHE, b->leaves.count, 0}, shape);
    if (cache) b->leaves.items[b->leaves.count - 1].written = written.id;
    return cache;
}

ag_val ag_attention(ag_builder *b, ag_val q, ag_val k, ag_val v, size_t n_heads) {
    if (b->graph && b->node == b->graph->nodes + b->graph->n_nodes - 1)
        ag__func_fail(b->func, AG_ERR_UNSUPPORTED,
                      "ag_attention: the head is given tokens, not whole windows");
    ag__op op = {.code = AG__OP_ATTENTION, .n_operands = 3, .operands = {q.id, k.id, v.id}};
    op.attrs  = (ag__attrs){.heads = n_heads, .batch = ag__max(b->batch, 1)};
    if (b->cache_capacity) {
        op.code                      = AG__OP_CACHED_ATTENTION;
        op.operands[op.n_operands++] = cache_for(b, k);
        op.operands[op.n_operands++] = cache_for(b, v);
        op.operands[op.n_operands++] = ag__builder_feed(b, AG__CACHE_MASK, 1, b->cache_capacity);
    }
    return (ag_val){ag__emit(b->func, op)};
}
