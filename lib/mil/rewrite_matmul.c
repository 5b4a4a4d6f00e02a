/* Rewrites of a matmul or a 1x1 conv: its operands are scaled, and then it is padded or split. */
#include "mil/rewriter.h"

#include "ir/int8.h"
#include "mil/patterns.h"

enum {
    LONGEST_SUM  = 2048,
    PIECE_TERMS  = 1024, /* of a sum that is split; much shorter pieces were measured to be slower again */
    SPLIT_ALIGN  = 64,
    SUM_MULTIPLE = 32
};

typedef struct operand {
    ag__id value;
    size_t sum_axis, free_axis;
    bool   is_weight;
    bool   is_small; /* it stays under the ceiling of a slice on the last axis */
    bool   is_int8;
} operand;

/* The result is left times right. A conv's weight is on the left. */
typedef struct matmul {
    bool    is_conv;
    operand left, right;
} matmul;

static size_t extent_of(const ag__func *func, const operand *x, size_t axis) {
    return ag__shape_of(func, x->value).dim[axis];
}

/* ---- Scaling ---- */

/* The sum of x along its sum axis. Sums are proven on axis 1 and on the last axis. */
static ag__id sum_along(ag__func *to, ag__id x, size_t axis) {
    ag__shape shape = ag__shape_of(to, x), summed = shape;
    summed.dim[axis] = 1;
    if (axis == 1 || axis + 1 == shape.rank) return ag__along(to, AG__OP_REDUCE_SUM, x, axis);
    size_t depth = shape.dim[axis], width = ag__shape_width(&shape);
    if (depth * width == ag__shape_size(&shape))
        x = ag__along(to, AG__OP_REDUCE_SUM, ag__reshape(to, x, ag__shape4(1, depth, 1, width)), 1);
    else
        x = ag__along(to, AG__OP_REDUCE_SUM, ag__swap_axes(to, x, axis, axis + 1), axis + 1);
    return ag__reshape(to, x, summed);
}

/* What undoes a scaling, shaped to be broadcast over the matmul's result. Zeroed is none. */
typedef struct scaling {
    ag__id inverse;
    ag__id overflow; /* infinite if a vector was too long to measure, and next to nothing otherwise */
} scaling;

/* Brings each vector along the sum axis to about `length`, but multiplies none by more than `most_gain`.
 * By Cauchy-Schwarz, no partial sum is then larger than the product of the two operands' lengths. */
static scaling normalise(ag__func *to, const matmul *m, operand *x, double length, double most_gain) {
    const double unit   = 1024; /* lengths are measured in it, so that their squares fit fp16 */
    double       least  = length / most_gain / unit;
    ag__id       small  = ag__scale(to, x->value, 1 / unit);
    ag__id       square = sum_along(to, ag__mul(to, small, small), x->sum_axis);
    ag__id       raised = ag__add(to, square, ag__scalar(to, least * least));
    ag__id       root   = ag__pow(to, raised, -0.5);
    x->value            = ag__mul(to, x->value, ag__scale(to, root, length / unit));
    x->is_small         = true;

    ag__shape shape = ag__shape_of(to, square);
    if (!m->is_conv && (x == &m->left) == (x->sum_axis < x->free_axis)) { /* the operand is transposed */
        shape.dim[x->sum_axis]  = shape.dim[x->free_axis];
        shape.dim[x->free_axis] = 1;
    }
    ag__id inverse = ag__scale(to, ag__mul(to, raised, root), unit / length);
    return (scaling){ag__reshape(to, inverse, shape), ag__reshape(to, ag__scale(to, square, 0x1p-24), shape)};
}

/* Every choice keeps the sums under 16384, half of the ceiling. With a weight, that holds for rows up to 64
 * long. Small operands are scaled up, away from the products that the engine drops. */
static void scale_operands(ag__rewriter *self, const ag__op *op, matmul *m, scaling undo[2]) {
    ag__func *to           = self->to;
    ag__id    left_source  = ag__behind_views(self->from, op->operands[0]);
    bool      is_attention = !m->is_conv && !op->attrs.transpose_x &&
                        ag__op_at(self->from, left_source)->code == AG__OP_SOFTMAX &&
                        ag__op_at(self->from, left_source)->attrs.axis + 1 == op->shape.rank;
    /* dy x^T, of two whole matrices */
    bool is_dw = op->attrs.transpose_y && ag__shape_rows(&op->shape) == op->shape.dim[op->shape.rank - 2];
    if (m->left.is_weight) {
        if (ag__op_at(to, m->right.value)->code == AG__OP_ROUND_TO_INT8) return; /* its range is fixed */
        if (ag__applies(self, AG__SCALE_MATMULS)) undo[1] = normalise(to, m, &m->right, 256, 16);
    } else if (is_attention && ag__applies(self, AG__SCALE_ATTENTION)) { /* each row of p sums to 1 */
        m->left.value   = ag__scale(to, m->left.value, 64);
        undo[1]         = normalise(to, m, &m->right, 256, 32);
        undo[1].inverse = ag__scale(to, undo[1].inverse, 1.0 / 64);
    } else if (!m->is_conv &&
               ((is_dw && ag__applies(self, AG__SCALE_DW)) || ag__applies(self, AG__SCALE_MATMULS))) {
        undo[0] = normalise(to, m, &m->left, 128, 16);
        undo[1] = normalise(to, m, &m->right, 128, 16);
    }
    m->left.is_small |= is_attention;
}

/* ---- Splitting ---- */

/* A constant is cut here, so that the engine gets a smaller constant and not a slice. */
static ag__id slice_constant(ag__rewriter *self, ag__op constant, size_t axis, size_t first, size_t count) {
    size_t extent = constant.shape.dim[axis], n_outer = 1;
    for (size_t i = 0; i < axis; i++)
        n_outer *= constant.shape.dim[i];
    size_t inner_bytes =
        ag__shape_size(&constant.shape) / (n_outer * extent) * ag__dtype_bytes(constant.data_dtype);
    char *data = ag__arena_alloc(&self->from->arena, n_outer * count, inner_bytes);
    if (!data) return ag__func_fail(self->to, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < n_outer; i++)
        memcpy(data + i * count * inner_bytes,
               (const char *)constant.data + (i * extent + first) * inner_bytes, count * inner_bytes);
    constant.data            = data;
    constant.shape.dim[axis] = count;
    return ag__emit(self->to, constant);
}

static operand part_of(ag__rewriter *self, operand x, bool along_sum, size_t first, size_t count) {
    ag__op op   = *ag__op_at(self->to, x.value);
    size_t axis = along_sum ? x.sum_axis : x.free_axis;
    if (op.code == AG__OP_CONST && op.data) {
        x.value = slice_constant(self, op, axis, first, count);
        return x;
    }
    if (ag__is_scaled_int8_constant(self->to, &op)) {
        ag__id values = slice_constant(self, *ag__op_at(self->to, op.operands[0]), axis, first, count);
        ag__id scales = axis ? op.operands[1]
                             : slice_constant(self, *ag__op_at(self->to, op.operands[1]), 0, first, count);
        x.value       = ag__mul(self->to, values, scales);
        return x;
    }
    /* On some chips a slice from an offset on the last axis turns values over 4094 into infinity. */
    if (axis + 1 == op.shape.rank && !x.is_small) {
        x = (operand){
            ag__swap_axes(self->to, x.value, axis - 1, axis), x.free_axis, x.sum_axis, false, false, false};
        axis--;
    }
    x.value = ag__slice(self->to, x.value, axis, first, count);
    return x;
}

static ag__id emit_matmul(const ag__rewriter *self, matmul m) {
    ag__func *to     = self->to;
    ag__op    weight = *ag__op_at(to, m.left.value);
    if (m.is_conv && self->wanted & AG__INT8_BY_ONE_SCALE && ag__is_scaled_int8_constant(to, &weight)) {
        ag__op scales = *ag__op_at(to, weight.operands[1]);
        ag__id sums   = ag__binary(to, AG__OP_CONV, m.right.value, weight.operands[0]);
        scales.shape  = ag__shape4(1, scales.shape.dim[0], 1, 1);
        return ag__mul(to, sums, ag__emit(to, scales));
    }
    if (m.is_conv) return ag__binary(to, AG__OP_CONV, m.right.value, m.left.value);
    return ag__matmul(to, m.left.value,
                      m.left.sum_axis<m.left.free_axis, m.right.value, m.right.sum_axis> m.right.free_axis);
}

/* Three eighths and five eighths of a multiple of 16 MiB are seldom such multiples themselves. */
static ag__id avoid_notch(ag__rewriter *self, matmul m) {
    ag__shape shape = ag__shape_of(self->to, m.left.value);
    size_t    rows = shape.dim[m.left.free_axis], cut = rows * 3 / 8 / SPLIT_ALIGN * SPLIT_ALIGN;
    if (!m.left.is_weight || ag__shape_size(&shape) * (m.left.is_int8 ? 1 : 2) % AG__NOTCH_BYTES != 0 ||
        cut == 0 || !ag__applies(self, AG__SPLIT_AT_NOTCHES))
        return emit_matmul(self, m);
    ag__id parts[2];
    for (size_t i = 0; i < 2; i++)
        parts[i] = avoid_notch(
            self,
            (matmul){m.is_conv, part_of(self, m.left, false, i ? cut : 0, i ? rows - cut : cut), m.right});
    return ag__concat(self->to, parts, 2, m.is_conv ? 1 : shape.rank - 2);
}

/* Terms [first, first + count) of the sums. The pieces are added in a tree, which rounds least. */
static ag__id sum_in_pieces(ag__rewriter *self, matmul m, size_t first, size_t count) {
    size_t n_pieces = ag__ceil_div(count, PIECE_TERMS);
    if (n_pieces <= 1) {
        m.left  = part_of(self, m.left, true, first, count);
        m.right = part_of(self, m.right, true, first, count);
        return avoid_notch(self, m);
    }
    size_t half = ag__round_up(ag__ceil_div(count, n_pieces), SPLIT_ALIGN) * (n_pieces / 2);
    ag__id low  = sum_in_pieces(self, m, first, half);
    return ag__add(self->to, low, sum_in_pieces(self, m, first + half, count - half));
}

/* ---- The whole ---- */

static operand matrix_operand(const ag__rewriter *self, ag__id value, bool sums_along_last) {
    size_t last = ag__shape_of(self->from, value).rank - 1;
    return (operand){self->map[value], last - !sums_along_last, last - sums_along_last, false, false, false};
}

static matmul describe(const ag__rewriter *self, const ag__op *op) {
    if (op->code == AG__OP_CONV)
        return (matmul){true,
                        {self->map[op->operands[1]], 1, 0, true, true,
                         ag__is_scaled_int8_constant(self->from, ag__op_at(self->from, op->operands[1]))},
                        {self->map[op->operands[0]], 1, 3, false, false, false}};
    matmul m         = {false, matrix_operand(self, op->operands[0], !op->attrs.transpose_x),
                        matrix_operand(self, op->operands[1], op->attrs.transpose_y)};
    ag__id source    = ag__behind_views(self->from, op->operands[0]);
    m.left.is_weight = m.left.is_small = self->is_weight[source];
    m.left.is_int8                     = ag__is_int8_input(self->from, source);
    return m;
}

ag__id ag__rewrite_matmul(ag__rewriter *self, const ag__op *op) {
    ag__func *to      = self->to;
    matmul    m       = describe(self, op);
    scaling   undo[2] = {{0}};
    scale_operands(self, op, &m, undo);
    if (to->status != AG_OK) return 0;

    size_t depth = extent_of(to, &m.left, m.left.sum_axis);
    if (!m.is_conv && depth % SUM_MULTIPLE != 0 && ag__applies(self, AG__PAD_SUMS)) {
        depth         = ag__round_up(depth, SUM_MULTIPLE);
        m.left.value  = ag__pad_axis(to, m.left.value, m.left.sum_axis, depth, 0);
        m.right.value = ag__pad_axis(to, m.right.value, m.right.sum_axis, depth, 0);
    }
    ag__id result = depth > LONGEST_SUM && ag__applies(self, AG__SPLIT_LONG_SUMS)
                        ? sum_in_pieces(self, m, 0, depth)
                        : avoid_notch(self, m);
    /* These ops overflow to infinity on every chip, so the host sees a result that is too large. */
    for (size_t i = 0; i < 2; i++)
        if (undo[i].inverse) result = ag__mul(to, result, undo[i].inverse);
    for (size_t i = 0; i < 2; i++)
        if (undo[i].overflow) result = ag__add(to, result, undo[i].overflow);
    return result;
}
