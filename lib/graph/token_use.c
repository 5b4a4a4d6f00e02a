/* Each node is traced on a prime number of tokens, so the axis that holds them can be told in every shape. */
#include "graph/token_use.h"

#include "graph/builder.h"

#include <stdlib.h>

enum { N_TOKENS = 1009, TOKEN_AXIS = 3 };

/* Where a value has its tokens: on one axis, `inner` elements apart along it. */
typedef struct token_axis {
    enum { NO_TOKENS, HAS_TOKENS, MIXED } kind;
    size_t axis, inner;
} token_axis;

static const token_axis MIXED_TOKENS = {.kind = MIXED}, AS_ACTIVATION = {HAS_TOKENS, TOKEN_AXIS, 1};

static token_axis common(token_axis a, token_axis b) {
    if (a.kind == NO_TOKENS || b.kind == NO_TOKENS) return a.kind == NO_TOKENS ? b : a;
    return a.kind == b.kind && a.axis == b.axis && a.inner == b.inner ? a : MIXED_TOKENS;
}

static token_axis unless_on(token_axis x, size_t axis) {
    return x.kind == HAS_TOKENS && x.axis == axis ? MIXED_TOKENS : x;
}

static token_axis reshaped(token_axis x, const ag__shape *from, const ag__shape *to) {
    size_t stride = x.inner, below = 1;
    for (size_t axis = x.axis + 1; axis < from->rank; axis++)
        stride *= from->dim[axis];
    for (size_t axis = to->rank; axis-- > 0; below *= to->dim[axis])
        if (stride % below == 0 && to->dim[axis] % (stride / below * N_TOKENS) == 0)
            return (token_axis){HAS_TOKENS, axis, stride / below};
    return MIXED_TOKENS;
}

static token_axis rearranged(const ag__func *func, const ag__op *op, token_axis x) {
    const ag__shape *from = &ag__op_at(func, op->operands[0])->shape;
    if (op->code == AG__OP_RESHAPE) return reshaped(x, from, &op->shape);
    if (op->code == AG__OP_SLICE) return op->shape.dim[x.axis] == from->dim[x.axis] ? x : MIXED_TOKENS;
    size_t axis = 0;
    while (op->attrs.index[axis] != x.axis)
        axis++;
    return (token_axis){HAS_TOKENS, axis, x.inner};
}

static token_axis token_axis_of(const ag__func *func, const ag__op *op, const token_axis *known) {
    token_axis x = known[op->operands[0]], y = known[op->operands[1]], all = {.kind = NO_TOKENS};
    for (size_t i = 0; i < op->n_operands; i++)
        all = common(all, known[op->operands[i]]);
    if (op->code == AG__OP_MATMUL)
        return common(unless_on(x, 3), unless_on(y, 2)); /* the axes that are summed */
    if (all.kind != HAS_TOKENS || ag__op_is(op->code, AG__ELEMENTWISE)) return all;
    if (ag__op_is(op->code, AG__VIEW)) return rearranged(func, op, x);
    if (ag__op_is(op->code, AG__ALONG_AXIS) || op->code == AG__OP_CONCAT)
        return unless_on(all, op->attrs.axis);
    /* The others take activations. Attention and RoPE also need one column for each token. */
    bool needs_positions = op->code == AG__OP_ATTENTION || op->code == AG__OP_ROPE;
    return all.axis == TOKEN_AXIS && (!needs_positions || op->shape.dim[TOKEN_AXIS] == N_TOKENS)
               ? all
               : MIXED_TOKENS;
}

typedef enum node_use { PER_TOKEN, IN_SEQUENCE, MIXING } node_use;

static node_use use_of(const ag_builder *b, ag__id x, token_axis *known) {
    const ag__func *func = b->func;
    node_use        use  = PER_TOKEN;
    if (x) known[x] = AS_ACTIVATION;
    for (size_t i = 0; i < b->leaves.count; i++) {
        if (b->leaves.items[i].binding.kind != AG__BIND_FEED) continue;
        known[b->leaves.items[i].value] = AS_ACTIVATION;
        use                             = IN_SEQUENCE;
    }
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        if (op->n_operands) known[id] = token_axis_of(func, op, known);
        if (op->code == AG__OP_ATTENTION) use = IN_SEQUENCE;
    }
    for (size_t i = 0; i < func->outputs.count; i++)
        if (known[func->outputs.items[i].value].kind == MIXED) return MIXING;
    return use;
}

static ag_status trace_node(ag__graph *graph, const ag__node *node, node_use *use) {
    ag_builder b = {.user = node->type.user, .graph = graph, .node = node, .batch = 1, .seq = N_TOKENS};
    AG__TRY(ag__func_create("", &b.func));
    ag__id x = node == graph->nodes
                   ? 0
                   : ag__input(b.func, "x", ag__shape4(1, graph->hidden_size, 1, N_TOKENS), AG__F32);
    node->type.forward(&b);
    token_axis *known      = calloc(b.func->ops.count, sizeof *known);
    bool        has_memory = known && b.func->status != AG_ERR_MEMORY;
    *use                   = known && b.func->status == AG_OK ? use_of(&b, x, known) : MIXING;
    free(known);
    free(b.leaves.items);
    ag__func_destroy(b.func);
    return has_memory ? AG_OK : AG__NO_MEMORY();
}

ag_status ag__find_token_use(ag__graph *graph) {
    if (graph->token_use.is_known) return AG_OK;
    ag__token_use found = {.is_known = true, .first_per_token = 1};
    for (size_t i = 0; i < graph->n_nodes; i++) {
        node_use use;
        AG__TRY(trace_node(graph, &graph->nodes[i], &use));
        /* A head that reads the input tokens or their positions needs all of them, in order. */
        if (use == IN_SEQUENCE && i + 1 == graph->n_nodes) use = MIXING;
        if (use == MIXING && !found.mixing_node) found.mixing_node = &graph->nodes[i];
        if (use != PER_TOKEN) found.first_per_token = ag__min(i + 1, graph->n_nodes - 1);
    }
    graph->token_use = found;
    return AG_OK;
}
