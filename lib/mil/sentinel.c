#include "mil/sentinel.h"

#include "mil/check.h"

#include <stdlib.h>

/* The sum of x^2 / 2^42. Squares cannot cancel, and a finite element adds less than 0.001. */
static ag__id scaled_squares(ag__func *func, ag__id x) {
    ag__id    small = ag__scale(func, x, 0x1p-14);
    ag__id    sum   = ag__scale(func, ag__mul(func, small, small), 0x1p-14);
    ag__shape shape = ag__shape_of(func, x);
    for (size_t axis = shape.rank; axis-- > 0;)
        if (shape.dim[axis] > 1) sum = ag__along(func, AG__OP_REDUCE_SUM, sum, axis);
    return shape.rank == 4 ? sum : ag__reshape(func, sum, ag__shape4(1, 1, 1, 1));
}

static bool can_hide_infinity(const ag__op *op, const bool *suspect) {
    if (op->code == AG__OP_ADD || op->code == AG__OP_SUB)
        return suspect[op->operands[0]] && suspect[op->operands[1]];
    return !ag__op_is(op->code, AG__VIEW) && op->code != AG__OP_CONCAT && op->code != AG__OP_MUL;
}

static bool can_be_infinite(const ag__op *op, const bool *suspect) {
    if (op->n_operands == 0 || op->code == AG__OP_SIGMOID || op->code == AG__OP_SOFTMAX) return false;
    if (ag__is_width_slice(op) || (!ag__op_is(op->code, AG__VIEW) && op->code != AG__OP_CONCAT)) return true;
    for (size_t i = 0; i < op->n_operands; i++)
        if (suspect[op->operands[i]]) return true;
    return false;
}

ag__id ag__overflow_sentinel(ag__func *func) {
    size_t n_ops   = func->ops.count;
    bool  *suspect = calloc(n_ops, sizeof *suspect); /* may be infinite, and is not yet in the total */
    if (!suspect) return ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    ag__id total = 0;
    for (ag__id id = 1; id < n_ops; id++) {
        const ag__op op    = *ag__op_at(func, id);
        bool         hides = can_hide_infinity(&op, suspect);
        for (size_t i = 0; hides && i < op.n_operands; i++) {
            if (!suspect[op.operands[i]]) continue;
            suspect[op.operands[i]] = false;
            ag__id next             = scaled_squares(func, op.operands[i]);
            total                   = total ? ag__add(func, total, next) : next;
        }
        suspect[id] = can_be_infinite(&op, suspect);
    }
    free(suspect);
    return total;
}
