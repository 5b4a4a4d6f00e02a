/* The gradient rules of autodiff. Each emits ordinary ops. */
#ifndef AG_IR_GRADIENT_H
#define AG_IR_GRADIENT_H

#include "ir/ir.h"

/* The part of `dy`, the gradient of op's result `y`, that goes to its operand number `index`. The
 * op's operands and `y` are values of `func`. An op with no rule is an error. */
ag__id ag__gradient(ag__func *func, const ag__op *op, ag__id y, size_t index, ag__id dy);

/* How many of an op's operands, from the first, have a gradient. The rest are such as token ids and tables.
 */
size_t ag__n_differentiable_operands(const ag__op *op);

#endif
