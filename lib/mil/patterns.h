/* The forms in an expanded function on which the ANE is reported to go wrong. The emulator imitates the
 * faults, and the rewrites avoid them. */
#ifndef AG_MIL_PATTERNS_H
#define AG_MIL_PATTERNS_H

#include "ir/ir.h"

/* Whether the op is a slice that starts past 0 on the last axis, which on the ANE has a ceiling. */
static inline bool ag__is_width_slice(const ag__op *op) {
    return op->code == AG__OP_SLICE && op->shape.rank > 0 && op->attrs.index[op->shape.rank - 1] > 0;
}

/* x, if the op is x * sigmoid(x). Otherwise 0. */
static inline ag__id ag__silu_operand(const ag__func *func, const ag__op *op) {
    for (size_t i = 0; op->code == AG__OP_MUL && i < 2; i++) {
        const ag__op *other = ag__op_at(func, op->operands[1 - i]);
        if (other->code == AG__OP_SIGMOID && other->operands[0] == op->operands[i]) return op->operands[i];
    }
    return 0;
}

/* Whether an element-wise op repeats that operand, a single number from a port, along its rows. */
static inline bool ag__broadcasts_scalar_input(const ag__func *func, const ag__op *op, size_t index) {
    return ag__op_is(op->code, AG__ELEMENTWISE) && ag__shape_width(&op->shape) > 1 &&
           ag__shape_size(&ag__op_at(func, op->operands[index])->shape) == 1 &&
           ag__op_at(func, ag__behind_views(func, op->operands[index]))->code == AG__OP_INPUT;
}

#endif
