#include "ir/attention.h"

#include <math.h>

typedef struct sizes {
    size_t batch, seq, head_dim, kv_heads, group;
} sizes;

static sizes sizes_of(const ag__func *func, const ag__op *op) {
    ag__shape q = ag__shape_of(func, op->operands[0]), k = ag__shape_of(func, op->operands[1]);
    if (func->status != AG_OK) return (sizes){1, 1, 1, 1, 1};
    size_t head_dim = q.dim[1] / op->attrs.heads;
    return (sizes){op->attrs.batch, q.dim[3] / op->attrs.batch, head_dim, k.dim[1] / head_dim,
                   q.dim[1] / k.dim[1]};
}

/* [1, kv g d, 1, B S] to [1, kv B, S g, d]; g is 1 for keys and values. */
static ag__id fold(ag__func *func, sizes n, ag__id x, size_t group) {
    x = ag__reshape(func, x, ag__shape4(1, n.kv_heads, group * n.head_dim, n.batch * n.seq));
    x = ag__swap_axes(func, x, 2, 3);
    return ag__reshape(func, x, ag__shape4(1, n.kv_heads * n.batch, n.seq * group, n.head_dim));
}

static ag__id unfold(ag__func *func, sizes n, ag__id x, size_t group) {
    x = ag__reshape(func, x, ag__shape4(1, n.kv_heads, n.batch * n.seq, group * n.head_dim));
    x = ag__swap_axes(func, x, 2, 3);
    return ag__reshape(func, x, ag__shape4(1, n.kv_heads * group * n.head_dim, 1, n.batch * n.seq));
}

/* [1,1,S g,S]. A function has one copy of each size. */
static ag__id causal_mask(ag__func *func, sizes n) {
    static const char NAME[] = "causal_mask";
    ag__shape         shape  = ag__shape4(1, 1, n.seq * n.group, n.seq);
    for (size_t id = 1; id < func->ops.count; id++) {
        const ag__op *op = &func->ops.items[id];
        if (op->name == NAME && ag__shape_equal(&op->shape, &shape)) return ag__emit(func, *op);
    }
    uint16_t *mask = ag__arena_alloc(&func->arena, ag__shape_size(&shape), sizeof *mask);
    if (!mask) return ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    uint16_t hidden = ag__float_to_f16(AG__MASKED);
    for (size_t row = 0; row < shape.dim[2]; row++)
        for (size_t key = row / n.group + 1; key < n.seq; key++)
            mask[row * n.seq + key] = hidden;
    return ag__emit(
        func,
        (ag__op){.code = AG__OP_CONST, .shape = shape, .data = mask, .data_dtype = AG__F16, .name = NAME});
}

/* Scaled before the matmul, whose ceiling in fp16 is 32768. */
static ag__id scaled_query(ag__func *func, const ag__op *op, sizes n) {
    return fold(func, n, ag__scale(func, op->operands[0], 1 / sqrt((double)n.head_dim)), n.group);
}

static ag__id causal_scores(ag__func *func, const ag__op *op, sizes n) {
    ag__id q      = scaled_query(func, op, n);
    ag__id scores = ag__matmul(func, q, false, fold(func, n, op->operands[1], 1), true);
    return ag__add(func, scores, causal_mask(func, n));
}

static ag__id with_cache(ag__func *func, const ag__op *op, sizes n) {
    size_t    capacity = ag__shape_of(func, op->operands[3]).dim[3];
    ag__shape by_head  = ag__shape4(1, n.kv_heads, n.head_dim, capacity);
    ag__id    past_k   = ag__reshape(func, op->operands[3], by_head);
    ag__id    past_v   = ag__reshape(func, op->operands[4], by_head);

    ag__id scores[2];
    scores[0] = ag__matmul(func, scaled_query(func, op, n), false, past_k, false);
    scores[0] = ag__add(func, scores[0], op->operands[5]);
    scores[1] = causal_scores(func, op, n);
    ag__id p  = ag__along(func, AG__OP_SOFTMAX, ag__concat(func, scores, 2, 3), 3);

    ag__id from_past = ag__matmul(func, ag__slice(func, p, 3, 0, capacity), false, past_v, true);
    ag__id v         = fold(func, n, op->operands[2], 1);
    ag__id from_new  = ag__matmul(func, ag__slice(func, p, 3, capacity, n.seq), false, v, false);
    return unfold(func, n, ag__add(func, from_past, from_new), n.group);
}

ag__id ag__attention_decompose(ag__func *func, const ag__op *op) {
    sizes n = sizes_of(func, op);
    if (op->code == AG__OP_CACHED_ATTENTION) return with_cache(func, op, n);
    ag__id p = ag__along(func, AG__OP_SOFTMAX, causal_scores(func, op, n), 3);
    return unfold(func, n, ag__matmul(func, p, false, fold(func, n, op->operands[2], 1), false), n.group);
}

/* dV = p^T dy, dp = dy V^T */
ag__attention_half ag__attention_backward_first(ag__func *func, const ag__op *op, ag__id dy) {
    sizes              n = sizes_of(func, op);
    ag__attention_half half;
    half.p  = ag__along(func, AG__OP_SOFTMAX, causal_scores(func, op, n), 3);
    dy      = fold(func, n, dy, n.group);
    half.dv = unfold(func, n, ag__matmul(func, half.p, true, dy, false), 1);
    half.dp = ag__matmul(func, dy, false, fold(func, n, op->operands[2], 1), true);
    return half;
}

/* ds = p (dp - rowsum(p dp)), dQ = ds K / sqrt(d), dK = ds^T Q / sqrt(d) */
void ag__attention_backward_second(ag__func *func, const ag__op *op, ag__attention_half first, ag__id *dq,
                                   ag__id *dk) {
    sizes  n    = sizes_of(func, op);
    ag__id mean = ag__along(func, AG__OP_REDUCE_SUM, ag__mul(func, first.p, first.dp), 3);
    ag__id ds   = ag__mul(func, first.p, ag__sub(func, first.dp, mean));
    ag__id k    = fold(func, n, ag__scale(func, op->operands[1], 1 / sqrt((double)n.head_dim)), 1);
    *dq         = unfold(func, n, ag__matmul(func, ds, false, k, false), n.group);
    *dk         = unfold(func, n, ag__matmul(func, ds, true, scaled_query(func, op, n), false), 1);
}
