/* The builder's parameters, and the composites that use them. */
#include "graph/builder.h"

#include <stdio.h>

enum { NAME_BYTES = 256, MAX_PIECES = 256 };

static ag__id leaf(ag_builder *b, ag__binding site, ag__shape shape) {
    for (size_t i = 0; i < b->leaves.count; i++) {
        const ag__leaf *old = &b->leaves.items[i];
        if (old->site.kind == site.kind && old->site.index == site.index && old->site.offset == site.offset &&
            ag__shape_equal(&ag__op_at(b->func, old->value)->shape, &shape))
            return old->value;
    }
    ag__id value = ag__input(b->func, "", shape, AG__F32);
    if (!value) return 0;
    ag__leaf *made = AG__PUSH(&b->leaves);
    if (!made) return ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
    *made = (ag__leaf){.value = value, .site = site};
    return value;
}

static ag__id feed(ag_builder *b, ag__feed which, size_t n_rows, size_t n_cols) {
    return leaf(b, (ag__binding){AG__BIND_FEED, which, 0}, ag__shape4(1, n_rows, 1, n_cols));
}

static ag__id param_rows(ag_builder *b, const ag__param *param, size_t first, size_t count) {
    ag__binding site = {AG__BIND_PARAM, (size_t)(param - b->graph->params.items), first * param->cols};
    return leaf(b, site, ag__shape4(1, count, 1, param->cols));
}

/* The parameter "<the node's prefix><name><suffix>", or NULL. */
static ag__param *find_param(const ag_builder *b, const char *name, const char *suffix) {
    char whole[NAME_BYTES];
    if (!b->graph) return NULL;
    snprintf(whole, sizeof whole, "%s%s%s", b->node->prefix, name, suffix);
    return ag__graph_param(b->graph, whole);
}

/* 0, with no error, if there is none. */
static ag__id optional_param(ag_builder *b, const char *name, const char *suffix) {
    const ag__param *param = find_param(b, name, suffix);
    if (param) return param_rows(b, param, 0, param->rows);
    char whole[NAME_BYTES];
    snprintf(whole, sizeof whole, "%s%s", name, suffix);
    const ag__port *port = b->graph ? NULL : ag__find_port(&b->func->inputs, whole);
    return port ? port->value : 0;
}

/* As many of the node's parameters as fit: "; the node declares up.weight [50,36], ...". */
static void list_declared(const ag_builder *b, char *text, size_t size_bytes) {
    size_t length = 0;
    for (size_t i = 0; b->graph && i < b->graph->params.count && length < size_bytes; i++) {
        const ag__param *param = &b->graph->params.items[i];
        if (param->is_adapter || b->graph->nodes + param->node != b->node) continue;
        length += (size_t)snprintf(text + length, size_bytes - length, "%s %s [%zu,%zu]",
                                   length ? "," : "; the node declares",
                                   param->name + strlen(b->node->prefix), param->rows, param->cols);
    }
}

/* `x` is what it is to be applied to, or 0. */
static ag__id required_param(ag_builder *b, const char *function, const char *name, const char *suffix,
                             ag__id x) {
    if (!ag__builder_has_name(b, function, name)) return 0;
    ag__id value = optional_param(b, name, suffix);
    if (value) return value;
    char declared[NAME_BYTES] = "";
    list_declared(b, declared, sizeof declared);
    bool has_x = x && x < b->func->ops.count;
    return ag__func_fail(b->func, AG_ERR_INVALID, "%s(%s): unknown weight \"%s%s\": it %s%s", function,
                         has_x ? ag__shape_text(&ag__op_at(b->func, x)->shape).text : "", name, suffix,
                         b->graph ? "was not declared" : "is not among the inputs", declared);
}

/* An op that messages call by the last part of a layer's name. */
static ag__id named(ag_builder *b, const char *name, ag__op op) {
    if (b->func->status != AG_OK) return 0;
    const char *last = strrchr(name, '.') ? strrchr(name, '.') + 1 : name;
    op.name          = ag__arena_string(&b->func->arena, last, strlen(last));
    return op.name ? ag__emit(b->func, op) : ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
}

ag_val ag_param(ag_builder *b, const char *name) {
    return (ag_val){required_param(b, "ag_param", name, "", 0)};
}

/* ---- Linear layers ---- */

static ag__id product(ag_builder *b, const char *name, ag__id weight, ag__id x) {
    return named(b, name, (ag__op){.code = AG__OP_LINEAR, .n_operands = 2, .operands = {weight, x}});
}

/* Equal pieces, each a multiple of 64 rows but for the last. */
static ag__id product_in_pieces(ag_builder *b, const char *name, const ag__param *weight, ag__id x) {
    ag__id pieces[MAX_PIECES];
    size_t n_pieces = 0,
           height   = ag__round_up(ag__ceil_div(weight->rows, ag__ceil_div(weight->rows, b->max_extent)), 64);
    for (size_t row = 0; row < weight->rows && n_pieces < MAX_PIECES; row += height)
        pieces[n_pieces++] =
            product(b, name, param_rows(b, weight, row, ag__min(height, weight->rows - row)), x);
    return ag__concat(b->func, pieces, n_pieces, 1);
}

static ag__id weight_product(ag_builder *b, const char *name, ag__id x) {
    const ag__param *weight = b->max_extent ? find_param(b, name, ".weight") : NULL;
    if (weight && (weight->cols > b->max_extent || weight->rows > MAX_PIECES * b->max_extent))
        return ag__func_fail(
            b->func, AG_ERR_UNSUPPORTED,
            "linear %s: the weight is [%zu,%zu], and the ANE takes at most [%zu,%zu] [max-extent]", name,
            weight->rows, weight->cols, MAX_PIECES * b->max_extent, b->max_extent);
    if (weight && weight->rows > b->max_extent) return product_in_pieces(b, name, weight, x);
    return product(b, name, required_param(b, "ag_linear", name, ".weight", x), x);
}

/* W x + B (scale A x) + bias */
ag_val ag_linear(ag_builder *b, const char *name, ag_val x) {
    if (!ag__builder_has_name(b, "ag_linear", name)) return (ag_val){0};
    ag__id y = weight_product(b, name, x.id), down = b->graph ? optional_param(b, name, ".lora_A.weight") : 0;
    if (down) {
        ag__id narrow = ag__scale(b->func, product(b, "lora_A", down, x.id), b->graph->lora.scale);
        y = ag__add(b->func, y, product(b, "lora_B", optional_param(b, name, ".lora_B.weight"), narrow));
    }
    ag__id bias = optional_param(b, name, ".bias");
    return (ag_val){bias ? ag__add(b->func, y, bias) : y};
}

/* ---- The others ---- */

static size_t count_tokens(const ag_builder *b) {
    return ag__max(b->batch, 1) * b->seq;
}

ag_val ag_embed(ag_builder *b, const char *name) {
    ag__id table = required_param(b, "ag_embed", name, ".weight", 0);
    if (!b->graph)
        return (ag_val){ag__func_fail(b->func, AG_ERR_INVALID, "ag_embed: only a model has tokens")};
    if (table && ag__shape_of(b->func, table).dim[1] < b->graph->vocab_size)
        ag__func_fail(b->func, AG_ERR_INVALID, "ag_embed: \"%s\" has fewer rows than the vocabulary's %zu",
                      name, b->graph->vocab_size);
    return (ag_val){ag__binary(b->func, AG__OP_GATHER, table, feed(b, AG__TOKENS, 1, count_tokens(b)))};
}

ag_val ag_rms_norm(ag_builder *b, const char *name, ag_val x, double epsilon) {
    ag__id gain = required_param(b, "ag_rms_norm", name, ".weight", x.id);
    ag__op op = {.code = AG__OP_RMS_NORM, .n_operands = 2, .operands = {x.id, gain}, .attrs.number = epsilon};
    return (ag_val){named(b, name, op)};
}

static ag__id rope_table(ag_builder *b, ag__feed which) {
    if (!b->graph) return ag_input(b, which == AG__COSINES ? "cos" : "sin").id;
    return feed(b, which, b->graph->n_rope_frequencies, count_tokens(b));
}

ag_val ag_rope(ag_builder *b, ag_val x) {
    ag__op op      = {.code = AG__OP_ROPE, .n_operands = 3, .operands = {x.id}, .attrs.number = 1};
    op.operands[1] = rope_table(b, AG__COSINES);
    op.operands[2] = rope_table(b, AG__SINES);
    return (ag_val){ag__emit(b->func, op)};
}

/* A new cache, to which `written` is appended. Lowering numbers the caches. */
static ag__id cache_for(ag_builder *b, ag_val written) {
    ag__shape shape = ag__shape4(1, ag_dim(b, written, 1), 1, b->cache_capacity);
    ag__id    cache = leaf(b, (ag__binding){AG__BIND_CACHE, b->leaves.count, 0}, shape);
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
        op.operands[op.n_operands++] = feed(b, AG__CACHE_MASK, 1, b->cache_capacity);
    }
    return (ag_val){ag__emit(b->func, op)};
}
