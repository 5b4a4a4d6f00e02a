#include "ir/attention.h"

#include <math.h>

enum {
    MAX_BLOCK_QUERIES = 512,
    MAX_BLOCK_ROWS    = 16384, /* of a block's stacked heads: the extent that every chip takes */
    BLOCK_ALIGN       = 64
};

/* Heads take one of two forms.
 * - Short sequences with no layout are one block, folded to [1, kv heads x batch, S g, d]. Row s g + j is
 *   position s of the group's j-th head.
 * - Otherwise a block of B queries is [1, kv heads, g B, d], with row j B + s. Its scores are then also
 *   [1, heads, B, keys], so one mask serves all heads. */
typedef struct attention {
    ag__func           *func;
    const ag__op       *op;
    ag__attention_masks masks;
    size_t              batch, seq, head_dim, kv_heads, group, block_queries;
    bool                is_folded;
    double              scale;
    ag__id              scaled_q, scaled_k; /* once they are made */
} attention;

/* Columns of the operands. */
typedef struct block {
    size_t first_query, n_queries, first_key, n_keys;
} block;

static attention attention_of(ag__func *func, const ag__op *op, ag__attention_masks masks) {
    attention a = {func, op, masks, 1, 1, 1, 1, 1, 1, .scale = 1};
    if (func->status != AG_OK) return a;
    ag__shape q = ag__shape_of(func, op->operands[0]), k = ag__shape_of(func, op->operands[1]);
    a.batch         = op->attrs.batch;
    a.seq           = q.dim[3] / a.batch;
    a.head_dim      = q.dim[1] / op->attrs.heads;
    a.kv_heads      = k.dim[1] / a.head_dim;
    a.group         = q.dim[1] / k.dim[1];
    a.block_queries = ag__max(
        BLOCK_ALIGN, ag__min(MAX_BLOCK_QUERIES, MAX_BLOCK_ROWS / a.group / BLOCK_ALIGN * BLOCK_ALIGN));
    a.is_folded = !op->attrs.has_layout && a.seq <= a.block_queries;
    a.scale     = op->attrs.number != 0 ? op->attrs.number : 1 / sqrt((double)a.head_dim);
    return a;
}

bool ag__attention_is_blocked(const ag__func *func, const ag__op *op) {
    attention a = attention_of((ag__func *)func, op, (ag__attention_masks){0});
    return a.seq > a.block_queries;
}

static size_t count_blocks(const attention *a) {
    return a->is_folded ? 1 : a->batch * ag__ceil_div(a->seq, a->block_queries);
}

/* With a layout, a window says nothing of how many columns away a key may be. */
static block block_at(const attention *a, size_t index) {
    size_t per_sequence = ag__ceil_div(a->seq, a->block_queries), start = index / per_sequence * a->seq;
    size_t query = index % per_sequence * a->block_queries, count = ag__min(a->block_queries, a->seq - query);
    size_t window = a->op->attrs.has_layout ? 0 : a->op->attrs.window;
    size_t key    = window && query >= window ? (query - window + 1) / BLOCK_ALIGN * BLOCK_ALIGN : 0;
    return (block){start + query, count, start + key, query + count - key};
}

/* ---- Heads ---- */

/* [1, kv g d, 1, N] as rows of d: `count` columns from `first` on. g is 1 for keys and values. */
static ag__id to_rows(const attention *a, ag__id x, size_t group, size_t first, size_t count) {
    size_t n = a->batch * a->seq, d = a->head_dim;
    if (a->is_folded) {
        x = ag__swap_axes(a->func, ag__reshape(a->func, x, ag__shape4(1, a->kv_heads, group * d, n)), 2, 3);
        return ag__reshape(a->func, x, ag__shape4(1, a->kv_heads * a->batch, a->seq * group, d));
    }
    x = ag__swap_axes(a->func, ag__reshape(a->func, x, ag__shape4(1, a->kv_heads * group, d, n)), 2, 3);
    return ag__reshape(a->func, ag__slice(a->func, x, 2, first, count),
                       ag__shape4(1, a->kv_heads, group * count, d));
}

static ag__id query_rows(const attention *a, ag__id x, block b) {
    return to_rows(a, x, a->group, b.first_query, b.n_queries);
}

static ag__id key_rows(const attention *a, ag__id x, block b) {
    return to_rows(a, x, 1, b.first_key, b.n_keys);
}

/* The inverse, for pieces that follow each other. It overwrites them. */
static ag__id from_rows(const attention *a, ag__id *pieces, size_t n_pieces, size_t group) {
    size_t n = a->batch * a->seq, d = a->head_dim;
    for (size_t i = 0; i < n_pieces; i++) {
        size_t count = ag__shape_of(a->func, pieces[i]).dim[2] / group;
        pieces[i]    = ag__reshape(a->func, pieces[i],
                                a->is_folded ? ag__shape4(1, a->kv_heads, n, group * d)
                                                : ag__shape4(1, a->kv_heads * group, count, d));
    }
    ag__id x = ag__swap_axes(a->func, ag__concat(a->func, pieces, n_pieces, 2), 2, 3);
    return ag__reshape(a->func, x, ag__shape4(1, a->kv_heads * group * d, 1, n));
}

/* Scaled before the matmul, whose ceiling in fp16 is 32768. */
static ag__id scaled_queries(attention *a, block b) {
    if (!a->scaled_q) a->scaled_q = ag__scale(a->func, a->op->operands[0], a->scale);
    return query_rows(a, a->scaled_q, b);
}

/* ---- Masks ---- */

ag__op ag__attention_mask(const ag__func *func, const ag__op *op, bool of_cache) {
    size_t n_queries = ag__shape_of(func, op->operands[0]).dim[3];
    size_t n_keys    = of_cache ? ag__shape_of(func, op->operands[3]).dim[3] : n_queries;
    return (ag__op){.code       = AG__OP_ATTENTION_MASK,
                    .n_operands = 1,
                    .operands   = {op->operands[op->n_operands - 1]},
                    .attrs      = {.window = op->attrs.window, .capacity = of_cache ? op->attrs.capacity : 0},
                    .shape      = ag__shape4(1, n_queries, 1, n_keys)};
}

/* [1,1,queries x repeats,keys], for a block with no layout. A function has one copy of each. */
static ag__id constant_mask(const attention *a, block b, size_t repeats) {
    static const char NAME[] = "causal_mask";
    size_t            window = a->op->attrs.window, lead = b.first_query - b.first_key;
    ag__op            mask = {.code = AG__OP_CONST, .data_dtype = AG__F16, .name = NAME};
    mask.shape             = ag__shape4(1, 1, b.n_queries * repeats, b.n_keys);
    mask.attrs             = (ag__attrs){.index = {lead, repeats}, .window = window};
    for (size_t id = 1; id < a->func->ops.count; id++) {
        const ag__op *op = &a->func->ops.items[id];
        if (op->name == NAME && ag__shape_equal(&op->shape, &mask.shape) &&
            ag__attrs_equal(&op->attrs, &mask.attrs))
            return ag__emit(a->func, *op);
    }
    uint16_t *data = ag__arena_alloc(&a->func->arena, ag__shape_size(&mask.shape), sizeof *data);
    if (!data) return ag__func_fail(a->func, AG_ERR_MEMORY, "out of memory");
    uint16_t hidden = ag__float_to_f16(AG__MASKED);
    for (size_t row = 0; row < mask.shape.dim[2]; row++)
        for (size_t key = 0, query = lead + row / repeats; key < b.n_keys; key++)
            if (key > query || (window && query - key >= window)) data[row * b.n_keys + key] = hidden;
    mask.data = data;
    return ag__emit(a->func, mask);
}

/* A block's rows of a mask that is an input. */
static ag__id mask_rows(const attention *a, ag__id mask, block b) {
    ag__shape shape = ag__shape_of(a->func, mask);
    mask            = ag__reshape(a->func, mask, ag__shape4(1, 1, shape.dim[1], shape.dim[3]));
    return ag__slice(a->func, mask, 2, b.first_query, b.n_queries);
}

static ag__id add_mask(const attention *a, ag__id scores, ag__id mask) {
    ag__shape stacked = ag__shape_of(a->func, scores);
    ag__shape by_head = ag__shape4(1, a->kv_heads * a->group, stacked.dim[2] / a->group, stacked.dim[3]);
    return ag__reshape(a->func, ag__add(a->func, ag__reshape(a->func, scores, by_head), mask), stacked);
}

/* ---- Probabilities ---- */

/* Scores of a block against a run of keys, and the soft cap's slope there. */
typedef struct scores {
    ag__id values, cap_slope;
} scores;

/* cap tanh(x / cap), with tanh(x) = 2 sigmoid(2 x) - 1 */
static scores soft_capped(const attention *a, ag__id x) {
    ag__func *func = a->func;
    double    cap  = a->op->attrs.soft_cap;
    if (cap == 0) return (scores){x, 0};
    ag__id twice   = ag__scale(func, ag__unary(func, AG__OP_SIGMOID, ag__scale(func, x, 2 / cap)), 2);
    ag__id t       = ag__sub(func, twice, ag__scalar(func, 1));
    ag__id squared = ag__mul(func, t, t);
    ag__id slope   = ag__sub(func, ag__scalar(func, 1), squared);
    return (scores){ag__scale(func, t, cap), slope};
}

static scores unmasked_scores(attention *a, block b) {
    ag__id q = scaled_queries(a, b);
    return soft_capped(a, ag__matmul(a->func, q, false, key_rows(a, a->op->operands[1], b), true));
}

static ag__id side_by_side(const attention *a, ag__id left, ag__id right) {
    return left && right ? ag__concat(a->func, (ag__id[]){left, right}, 2, 3) : right;
}

/* With no layout, the keys before a block need a mask only under a window. So no constant is S x S. */
static scores masked_scores(attention *a, block b) {
    if (a->is_folded || a->masks.own) {
        scores s = unmasked_scores(a, b);
        s.values = a->is_folded ? ag__add(a->func, s.values, constant_mask(a, b, a->group))
                                : add_mask(a, s.values,
                                           ag__slice(a->func, mask_rows(a, a->masks.own, b), 3, 0, b.n_keys));
        return s;
    }
    block  earlier = b, diagonal = b;
    scores before      = {0};
    earlier.n_keys     = b.first_query - b.first_key;
    diagonal.first_key = b.first_query, diagonal.n_keys = b.n_queries;
    if (earlier.n_keys) before = unmasked_scores(a, earlier);
    if (earlier.n_keys && a->op->attrs.window && b.n_keys > a->op->attrs.window)
        before.values = add_mask(a, before.values, constant_mask(a, earlier, 1));
    scores own = unmasked_scores(a, diagonal);
    own.values = add_mask(a, own.values, constant_mask(a, diagonal, 1));
    own.values = side_by_side(a, before.values, own.values);
    return (scores){own.values, side_by_side(a, before.cap_slope, own.cap_slope)};
}

/* ---- Forward ---- */

static ag__id attend_with_cache(attention *a, block b) {
    ag__func *func     = a->func;
    size_t    n_cached = ag__shape_of(func, a->op->operands[3]).dim[3];
    ag__shape by_head  = ag__shape4(1, a->kv_heads, a->head_dim, n_cached);
    ag__id    past_k   = ag__reshape(func, a->op->operands[3], by_head);
    ag__id    past_v   = ag__reshape(func, a->op->operands[4], by_head);

    ag__id past = soft_capped(a, ag__matmul(func, scaled_queries(a, b), false, past_k, false)).values;
    past        = add_mask(a, past, mask_rows(a, a->masks.cached, b));
    ag__id p    = ag__along(func, AG__OP_SOFTMAX, side_by_side(a, past, masked_scores(a, b).values), 3);

    ag__id from_past = ag__matmul(func, ag__slice(func, p, 3, 0, n_cached), false, past_v, true);
    ag__id v         = key_rows(a, a->op->operands[2], b);
    return ag__add(func, from_past,
                   ag__matmul(func, ag__slice(func, p, 3, n_cached, b.n_keys), false, v, false));
}

static ag__id attend(attention *a, block b) {
    if (a->masks.cached) return attend_with_cache(a, b);
    ag__id p = ag__along(a->func, AG__OP_SOFTMAX, masked_scores(a, b).values, 3);
    return ag__matmul(a->func, p, false, key_rows(a, a->op->operands[2], b), false);
}

/* Room for a value from each block, and one more. One block's scores must be gone before the next one's are
 * made, so a function with several keeps its order. */
static ag__id *for_each_block(const attention *a) {
    ag__id *values = ag__arena_alloc(&a->func->arena, count_blocks(a) + 1, sizeof *values);
    if (!values) ag__func_fail(a->func, AG_ERR_MEMORY, "out of memory");
    a->func->keeps_order |= count_blocks(a) > 1;
    return a->func->status == AG_OK ? values : NULL;
}

ag__id ag__attention_decompose(ag__func *func, const ag__op *op, ag__attention_masks masks) {
    attention a = attention_of(func, op, masks);
    ag__id   *y = for_each_block(&a);
    if (!y) return 0;
    for (size_t i = 0; i < count_blocks(&a); i++)
        y[i] = attend(&a, block_at(&a, i));
    return from_rows(&a, y, count_blocks(&a), a.group);
}

/* ---- Backward ---- */

/* dV = p^T dy, dp = dy V^T. dV stays in rows unless the block is the whole. */
static ag__attention_half first_half(attention *a, block b, ag__id dy, bool is_whole) {
    scores             s    = masked_scores(a, b);
    ag__attention_half half = {.p         = ag__along(a->func, AG__OP_SOFTMAX, s.values, 3),
                               .cap_slope = s.cap_slope};
    dy                      = query_rows(a, dy, b);
    half.dv                 = ag__matmul(a->func, half.p, true, dy, false);
    if (is_whole) half.dv = from_rows(a, &half.dv, 1, 1);
    half.dp = ag__matmul(a->func, dy, false, key_rows(a, a->op->operands[2], b), true);
    return half;
}

/* ds = p (dp - rowsum(p dp)), dQ = scale ds K, dK = scale ds^T Q */
static void second_half(attention *a, block b, ag__attention_half first, bool is_whole, ag__id *dq,
                        ag__id *dk) {
    ag__func *func = a->func;
    ag__id    mean = ag__along(func, AG__OP_REDUCE_SUM, ag__mul(func, first.p, first.dp), 3);
    ag__id    ds   = ag__mul(func, first.p, ag__sub(func, first.dp, mean));
    if (first.cap_slope) ds = ag__mul(func, ds, first.cap_slope);
    if (!a->scaled_k) a->scaled_k = ag__scale(func, a->op->operands[1], a->scale);
    *dq = ag__matmul(func, ds, false, key_rows(a, a->scaled_k, b), false);
    if (is_whole) *dq = from_rows(a, dq, 1, a->group);
    *dk = ag__matmul(func, ds, true, scaled_queries(a, b), false);
    if (is_whole) *dk = from_rows(a, dk, 1, 1);
}

ag__attention_half ag__attention_backward_first(ag__func *func, const ag__op *op, ag__attention_masks masks,
                                                ag__id dy) {
    attention a = attention_of(func, op, masks);
    return first_half(&a, block_at(&a, 0), dy, true);
}

void ag__attention_backward_second(ag__func *func, const ag__op *op, ag__attention_half first, ag__id *dq,
                                   ag__id *dk) {
    attention a = attention_of(func, op, (ag__attention_masks){0});
    second_half(&a, block_at(&a, 0), first, true, dq, dk);
}

/* dK or dV, summed over the blocks. The last piece is the one that later blocks may still add to. */
typedef struct key_sum {
    ag__id *pieces;
    size_t  n_pieces, first_key, end_key; /* of the last piece */
} key_sum;

static void add_block(ag__func *func, key_sum *sum, ag__id share, block b) {
    size_t overlap = sum->end_key > b.first_key ? sum->end_key - b.first_key : 0;
    if (overlap) {
        ag__id open = sum->pieces[--sum->n_pieces], parts[2];
        size_t done = b.first_key - sum->first_key;
        if (done) sum->pieces[sum->n_pieces++] = ag__slice(func, open, 2, 0, done);
        parts[0] = ag__slice(func, open, 2, done, overlap);
        parts[0] = ag__add(func, parts[0], ag__slice(func, share, 2, 0, overlap));
        parts[1] = ag__slice(func, share, 2, overlap, b.n_keys - overlap);
        share    = ag__concat(func, parts, 2, 2);
    }
    sum->pieces[sum->n_pieces++] = share;
    sum->first_key               = b.first_key;
    sum->end_key                 = b.first_key + b.n_keys;
}

void ag__attention_decompose_backward(ag__func *func, const ag__op *op, ag__attention_masks masks, ag__id dy,
                                      ag__id gradients[3]) {
    attention a  = attention_of(func, op, masks);
    ag__id   *dq = for_each_block(&a);
    key_sum   dk = {.pieces = for_each_block(&a)}, dv = {.pieces = for_each_block(&a)};
    gradients[0] = gradients[1] = gradients[2] = 0;
    if (!dq || !dk.pieces || !dv.pieces) return;
    for (size_t i = 0; i < count_blocks(&a); i++) {
        block              b     = block_at(&a, i);
        ag__attention_half first = first_half(&a, b, dy, false);
        ag__id             share;
        add_block(func, &dv, first.dv, b);
        second_half(&a, b, first, false, &dq[i], &share);
        add_block(func, &dk, share, b);
    }
    gradients[0] = from_rows(&a, dq, count_blocks(&a), a.group);
    gradients[1] = from_rows(&a, dk.pieces, dk.n_pieces, 1);
    gradients[2] = from_rows(&a, dv.pieces, dv.n_pieces, 1);
}
