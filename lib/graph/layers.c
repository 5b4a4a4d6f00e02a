/* The builder's parameters, linear layers and embeddings. */
#include "graph/adapter.h"
#include "graph/builder.h"

#include <stdio.h>

enum { NAME_BYTES = 256, MAX_CHUNKS = 256 };

ag__id ag__builder_leaf(ag_builder *b, ag__binding binding, ag__shape shape) {
    for (size_t i = 0; i < b->leaves.count; i++) {
        const ag__leaf *old = &b->leaves.items[i];
        if (old->binding.kind == binding.kind && old->binding.index == binding.index &&
            old->binding.offset == binding.offset &&
            ag__shape_equal(&ag__op_at(b->func, old->value)->shape, &shape))
            return old->value;
    }
    ag__id value = ag__input(b->func, "", shape, AG__F32);
    if (!value) return 0;
    ag__leaf *made = AG__PUSH(&b->leaves);
    if (!made) return ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
    *made = (ag__leaf){.value = value, .binding = binding};
    return value;
}

ag__id ag__builder_feed(ag_builder *b, ag__feed which, size_t n_rows, size_t n_cols) {
    return ag__builder_leaf(b, (ag__binding){AG__BIND_FEED, which, 0}, ag__shape4(1, n_rows, 1, n_cols));
}

static ag__id param_rows(ag_builder *b, const ag__param *param, size_t first, size_t count) {
    ag__binding binding = {AG__BIND_PARAM, (size_t)(param - b->graph->params.items), first * param->cols};
    return ag__builder_leaf(b, binding, ag__shape4(1, count, 1, param->cols));
}

/* The parameter "<the node's prefix><name><suffix>" or the adapter's copy of it, or NULL. */
static ag__param *find_param(const ag_builder *b, const char *name, const char *suffix) {
    char whole[NAME_BYTES];
    if (!b->graph) return NULL;
    ag__param *copy = ag__adapter_param(b, name, suffix, AG__COPY);
    if (copy) return copy;
    snprintf(whole, sizeof whole, "%s%s%s", b->node->prefix, name, suffix);
    return ag__graph_param(b->graph, whole);
}

ag__id ag__optional_param(ag_builder *b, const char *name, const char *suffix) {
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

ag__id ag__required_param(ag_builder *b, const char *function, const char *name, const char *suffix,
                          ag__id x) {
    if (!ag__builder_has_name(b, function, name)) return 0;
    ag__id value = ag__optional_param(b, name, suffix);
    if (value) return value;
    char declared[NAME_BYTES] = "";
    list_declared(b, declared, sizeof declared);
    bool has_x = x && x < b->func->ops.count;
    return ag__func_fail(b->func, AG_ERR_INVALID, "%s(%s): unknown weight \"%s%s\": it %s%s", function,
                         has_x ? ag__shape_text(&ag__op_at(b->func, x)->shape).text : "", name, suffix,
                         b->graph ? "was not declared" : "is not among the inputs", declared);
}

ag__id ag__emit_named(ag_builder *b, const char *name, ag__op op) {
    if (b->func->status != AG_OK) return 0;
    const char *last = strrchr(name, '.') ? strrchr(name, '.') + 1 : name;
    op.name          = ag__arena_string(&b->func->arena, last, strlen(last));
    return op.name ? ag__emit(b->func, op) : ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
}

ag_val ag_param(ag_builder *b, const char *name) {
    return (ag_val){ag__required_param(b, "ag_param", name, "", 0)};
}

/* ---- Linear layers ---- */

static ag__id matmul(ag_builder *b, const char *name, ag__id weight, ag__id x) {
    return ag__emit_named(b, name, (ag__op){.code = AG__OP_LINEAR, .n_operands = 2, .operands = {weight, x}});
}

/* Equal chunks, each a multiple of 64 rows but for the last. */
static ag__id matmul_in_chunks(ag_builder *b, const char *name, const ag__param *weight, ag__id x) {
    ag__id chunks[MAX_CHUNKS];
    size_t n_chunks = 0,
           height   = ag__round_up(ag__ceil_div(weight->rows, ag__ceil_div(weight->rows, b->max_extent)), 64);
    for (size_t row = 0; row < weight->rows && n_chunks < MAX_CHUNKS; row += height)
        chunks[n_chunks++] =
            matmul(b, name, param_rows(b, weight, row, ag__min(height, weight->rows - row)), x);
    return ag__concat(b->func, chunks, n_chunks, 1);
}

/* A weight that is too tall for the device is cut into chunks. */
static ag__id param_matmul(ag_builder *b, const char *name, const ag__param *weight, ag__id x) {
    if (b->max_extent && (weight->cols > b->max_extent || weight->rows > MAX_CHUNKS * b->max_extent))
        return ag__func_fail(
            b->func, AG_ERR_UNSUPPORTED,
            "linear %s: the weight is [%zu,%zu], and the ANE takes at most [%zu,%zu] [max-extent]", name,
            weight->rows, weight->cols, MAX_CHUNKS * b->max_extent, b->max_extent);
    if (b->max_extent && weight->rows > b->max_extent) return matmul_in_chunks(b, name, weight, x);
    return matmul(b, name, param_rows(b, weight, 0, weight->rows), x);
}

/* y + B (scale ax) */
static ag__id add_lora(ag_builder *b, ag__id y, const ag__param *up, ag__id ax) {
    return ag__add(b->func, y, param_matmul(b, "lora_B", up, ag__scale(b->func, ax, up->lora_scale)));
}

/* W x + B (scale A x) + bias */
ag_val ag_linear(ag_builder *b, const char *name, ag_val x) {
    if (!ag__builder_has_name(b, "ag_linear", name)) return (ag_val){0};
    const ag__param *weight = find_param(b, name, ".weight"),
                    *down   = ag__adapter_param(b, name, AG__LORA_A, "");
    if (ag__adapter_param(b, name, AG__EMBEDDING_A, ""))
        ag__func_fail(b->func, AG_ERR_UNSUPPORTED,
                      "ag_linear(%s): in the embedding's node, LoRA adapts only tables", name);
    ag__id y = weight ? param_matmul(b, name, weight, x.id)
                      : matmul(b, name, ag__required_param(b, "ag_linear", name, ".weight", x.id), x.id);
    if (down)
        y = add_lora(b, y, ag__adapter_param(b, name, AG__LORA_B, ""), param_matmul(b, "lora_A", down, x.id));
    ag__id bias = ag__optional_param(b, name, ".bias");
    return (ag_val){bias ? ag__add(b->func, y, bias) : y};
}

/* ---- Embeddings ---- */

/* The table's row for each id of a feed, plus B (scale times that row of A). */
static ag_val look_up(ag_builder *b, const char *name, ag__id table, ag__feed which) {
    const ag__param *down = ag__adapter_param(b, name, AG__EMBEDDING_A, "");
    ag__id           ids  = ag__builder_feed(b, which, 1, ag__builder_tokens(b));
    ag__id           y    = ag__binary(b->func, AG__OP_GATHER, table, ids);
    if (!down) return (ag_val){y};
    ag__id rows = ag__binary(b->func, AG__OP_GATHER, param_rows(b, down, 0, down->rows), ids);
    return (ag_val){add_lora(b, y, ag__adapter_param(b, name, AG__EMBEDDING_B, ""), rows)};
}

ag_val ag_embed(ag_builder *b, const char *name) {
    ag__id table = ag__required_param(b, "ag_embed", name, ".weight", 0);
    if (!b->graph)
        return (ag_val){ag__func_fail(b->func, AG_ERR_INVALID, "ag_embed: only a model has tokens")};
    if (table && ag__shape_of(b->func, table).dim[1] < b->graph->vocab_size)
        ag__func_fail(b->func, AG_ERR_INVALID, "ag_embed: \"%s\" has fewer rows than the vocabulary's %zu",
                      name, b->graph->vocab_size);
    return look_up(b, name, table, AG__TOKENS);
}

ag_val ag_embed_positions(ag_builder *b, const char *name) {
    ag__id table = ag__required_param(b, "ag_embed_positions", name, ".weight", 0);
    if (!b->graph)
        return (ag_val){
            ag__func_fail(b->func, AG_ERR_INVALID, "ag_embed_positions: only a model has positions")};
    size_t n_rows = ag__shape_of(b->func, table).dim[1], *limit = &b->graph->max_positions;
    if (table && (!*limit || n_rows < *limit)) *limit = n_rows;
    return look_up(b, name, table, AG__POSITIONS);
}
