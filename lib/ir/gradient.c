#include "ir/gradient.h"

/* Sums a gradient over the axes along which a value of `shape` was broadcast. */
static ag__id unbroadcast(ag__func *func, ag__id gradient, ag__shape shape) {
    ag__shape full = ag__shape_of(func, gradient);
    for (size_t from_end = 1; from_end <= full.rank; from_end++)
        if (full.dim[full.rank - from_end] > 1 &&
            (from_end > shape.rank || shape.dim[shape.rank - from_end] == 1))
            gradient = ag__along(func, AG__OP_REDUCE_SUM, gradient, full.rank - from_end);
    return ag__reshape(func, gradient, shape);
}

static ag__id filled(ag__func *func, ag__shape shape, double number) {
    return ag__emit(func, (ag__op){.code = AG__OP_CONST, .shape = shape, .attrs.number = number});
}

/* x > y ? above : otherwise */
static ag__id if_greater(ag__func *func, ag__id x, ag__id y, ag__id above, ag__id otherwise) {
    return ag__ternary(func, AG__OP_SELECT, ag__sub(func, x, y), above, otherwise);
}

/* At a corner these follow PyTorch: relu and abs give 0, a tie in maximum or minimum gives each side half,
 * and clamp passes the gradient of a value that equals a bound. */
static ag__id comparison(ag__func *func, const ag__op *op, size_t index, ag__id dy) {
    const ag__id *in   = op->operands;
    ag__id        zero = ag__scalar(func, 0);
    switch (op->code) {
    case AG__OP_RELU: return ag__ternary(func, AG__OP_SELECT, in[0], dy, zero);
    case AG__OP_ABS: {
        ag__id negated = ag__scale(func, dy, -1);
        return ag__ternary(func, AG__OP_SELECT, in[0], dy, if_greater(func, zero, in[0], negated, zero));
    }
    case AG__OP_SELECT:
        if (index == 0) return filled(func, op->shape, 0);
        return ag__ternary(func, AG__OP_SELECT, in[0], index == 1 ? dy : zero, index == 1 ? zero : dy);
    case AG__OP_CLAMP: { /* min(max(x, low), high) */
        ag__id raised = ag__binary(func, AG__OP_MAXIMUM, in[0], in[1]);
        if (index == 2) return if_greater(func, raised, in[2], dy, zero);
        ag__id passed = if_greater(func, raised, in[2], zero, dy);
        return if_greater(func, in[1], in[0], index ? passed : zero, index ? zero : passed);
    }
    default: { /* this operand is the result where in[first] is the greater */
        size_t first = op->code == AG__OP_MAXIMUM ? index : !index;
        ag__id tied  = if_greater(func, in[!first], in[first], zero, ag__scale(func, dy, 0.5));
        return if_greater(func, in[first], in[!first], dy, tied);
    }
    }
}

/* Before the sum over broadcast axes. */
static ag__id elementwise(ag__func *func, const ag__op *op, ag__id y, size_t index, ag__id dy) {
    ag__id x = op->operands[0];
    double n = op->attrs.number;
    switch (op->code) {
    case AG__OP_SUB: return index ? ag__scale(func, dy, -1) : dy;
    case AG__OP_MUL: return ag__mul(func, dy, op->operands[!index]);
    case AG__OP_DIV: {
        ag__id quotient = ag__binary(func, AG__OP_DIV, dy, op->operands[1]);
        return index ? ag__scale(func, ag__mul(func, quotient, y), -1) : quotient;
    }
    case AG__OP_POW:
        if (n == 0 || n == 1) return n == 1 ? dy : filled(func, op->shape, 0);
        /* d/dx x^-0.5 = -0.5 y^3, which needs no other exponent */
        if (n == -0.5) return ag__mul(func, dy, ag__scale(func, ag__pow(func, y, 3), n));
        return ag__mul(func, dy, ag__scale(func, ag__pow(func, x, n - 1), n));
    case AG__OP_EXP: return ag__mul(func, dy, y);
    case AG__OP_SIGMOID: return ag__mul(func, dy, ag__mul(func, y, ag__sub(func, ag__scalar(func, 1), y)));
    case AG__OP_TANH: {
        ag__id squared = ag__mul(func, y, y);
        return ag__mul(func, dy, ag__sub(func, ag__scalar(func, 1), squared));
    }
    case AG__OP_SILU: return ag__mul(func, dy, ag__unary(func, AG__OP_SILU_SLOPE, x));
    case AG__OP_GELU: return ag__mul(func, dy, ag__unary(func, AG__OP_GELU_SLOPE, x));
    case AG__OP_GELU_TANH: return ag__mul(func, dy, ag__unary(func, AG__OP_GELU_TANH_SLOPE, x));
    case AG__OP_LOG: return ag__binary(func, AG__OP_DIV, dy, x);
    case AG__OP_RELU:
    case AG__OP_ABS:
    case AG__OP_MAXIMUM:
    case AG__OP_MINIMUM:
    case AG__OP_CLAMP:
    case AG__OP_SELECT: return comparison(func, op, index, dy);
    default: return dy; /* a copy or a sum */
    }
}

static ag__id transpose(ag__func *func, const ag__op *op, ag__id dy) {
    ag__op inverse = {.code = AG__OP_TRANSPOSE, .n_operands = 1, .operands = {dy}};
    for (size_t axis = 0; axis < op->shape.rank; axis++)
        inverse.attrs.index[op->attrs.index[axis]] = axis;
    return ag__emit(func, inverse);
}

/* Puts zeros where the slice left something out. */
static ag__id slice(ag__func *func, const ag__op *op, ag__id dy) {
    ag__shape whole = ag__shape_of(func, op->operands[0]);
    for (size_t axis = 0; axis < whole.rank; axis++) {
        ag__shape zeros  = ag__shape_of(func, dy);
        size_t    before = op->attrs.index[axis], after = whole.dim[axis] - before - op->shape.dim[axis];
        ag__id    parts[3];
        size_t    n_parts = 0;
        zeros.dim[axis]   = before;
        if (before) parts[n_parts++] = filled(func, zeros, 0);
        parts[n_parts++] = dy;
        zeros.dim[axis]  = after;
        if (after) parts[n_parts++] = filled(func, zeros, 0);
        dy = ag__concat(func, parts, n_parts, axis);
    }
    return dy;
}

static ag__id concat(ag__func *func, const ag__op *op, size_t index, ag__id dy) {
    size_t axis = op->attrs.axis, begin = 0;
    for (size_t i = 0; i < index; i++)
        begin += ag__shape_of(func, op->operands[i]).dim[axis];
    return ag__slice(func, dy, axis, begin, ag__shape_of(func, op->operands[index]).dim[axis]);
}

/* dx = y (dy - sum(y dy)) */
static ag__id softmax(ag__func *func, const ag__op *op, ag__id y, ag__id dy) {
    ag__id mean = ag__along(func, AG__OP_REDUCE_SUM, ag__mul(func, y, dy), op->attrs.axis);
    return ag__mul(func, y, ag__sub(func, dy, mean));
}

/* For C = A B: dA = dC B^T and dB = A^T dC, each transposed where its operand was. */
static ag__id matmul(ag__func *func, const ag__op *op, size_t index, ag__id dy) {
    ag__id a = op->operands[0], b = op->operands[1];
    bool   flip_a = op->attrs.transpose_x, flip_b = op->attrs.transpose_y;
    if (index == 0)
        return flip_a ? ag__matmul(func, b, flip_b, dy, true) : ag__matmul(func, dy, false, b, !flip_b);
    return flip_b ? ag__matmul(func, dy, true, a, flip_a) : ag__matmul(func, a, !flip_a, dy, false);
}

/* The composite `code`, on the operands and attributes of `op`, then dy. */
static ag__id companion(ag__func *func, const ag__op *op, ag__opcode code, ag__id dy) {
    ag__op backward                          = *op;
    backward.code                            = code;
    backward.operands[backward.n_operands++] = op->operands[op->n_operands - 1]; /* a layout stays last */
    backward.operands[op->n_operands - op->attrs.has_layout] = dy;
    return ag__emit(func, backward);
}

static ag__id rotate_back(ag__func *func, const ag__op *op, ag__id dy) {
    ag__op backward       = *op;
    backward.operands[0]  = dy;
    backward.attrs.number = -op->attrs.number;
    return ag__emit(func, backward);
}

size_t ag__n_differentiable_operands(const ag__op *op) {
    switch (op->code) {
    case AG__OP_ROPE:
    case AG__OP_GATHER:
    case AG__OP_GATHER_COLUMNS:
    case AG__OP_LOSS: return 1;
    case AG__OP_ATTENTION: return 3;
    default: return op->n_operands;
    }
}

ag__id ag__gradient(ag__func *func, const ag__op *op, ag__id y, size_t index, ag__id dy) {
    static const ag__opcode ATTENTION[] = {AG__OP_ATTENTION_DQ, AG__OP_ATTENTION_DK, AG__OP_ATTENTION_DV};
    if (func->status != AG_OK) return 0;
    ag__shape shape = ag__shape_of(func, op->operands[index]);
    if (ag__op_is(op->code, AG__ELEMENTWISE) && !ag__op_is(op->code, AG__COMPOSITE))
        return unbroadcast(func, elementwise(func, op, y, index, dy), shape);

    switch (op->code) {
    case AG__OP_RESHAPE: return ag__reshape(func, dy, shape);
    case AG__OP_TRANSPOSE: return transpose(func, op, dy);
    case AG__OP_SLICE: return slice(func, op, dy);
    case AG__OP_CONCAT: return concat(func, op, index, dy);
    case AG__OP_REDUCE_SUM: return ag__mul(func, dy, filled(func, shape, 1));
    case AG__OP_REDUCE_MEAN:
        return ag__mul(func, dy, filled(func, shape, 1 / (double)shape.dim[op->attrs.axis]));
    case AG__OP_SOFTMAX: return softmax(func, op, y, dy);
    case AG__OP_MATMUL: return unbroadcast(func, matmul(func, op, index, dy), shape);
    case AG__OP_LINEAR:
        return ag__binary(func, index ? AG__OP_LINEAR_DX : AG__OP_LINEAR_DW, op->operands[!index], dy);
    case AG__OP_RMS_NORM: return companion(func, op, index ? AG__OP_RMS_NORM_DGAIN : AG__OP_RMS_NORM_DX, dy);
    case AG__OP_ROPE: return rotate_back(func, op, dy);
    case AG__OP_ATTENTION: return companion(func, op, ATTENTION[index], dy);
    case AG__OP_LOSS: return companion(func, op, AG__OP_LOSS_DX, dy); /* through log_sum_exp as well */
    case AG__OP_GATHER:
    case AG__OP_GATHER_COLUMNS:
        return ag__emit(func,
                        (ag__op){.code = op->code == AG__OP_GATHER ? AG__OP_SCATTER : AG__OP_SCATTER_COLUMNS,
                                 .n_operands = 2,
                                 .operands   = {dy, op->operands[1]},
                                 .shape      = shape});
    default:
        return ag__func_fail(func, AG_ERR_UNSUPPORTED, "%s(%s) has no gradient rule", ag__op_name(op->code),
                             ag__shape_text(&shape).text);
    }
}
