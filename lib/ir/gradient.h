/* The gradient rules of autodiff. Each emits ordinary ops. */
#ifndef AG_IR_GRADIENT_H
#define AG_IR_GRADIENT_H

#include "ir/ir.h"

/* The part of `dy`, the gradient of op's result `y`, that goes to its operand number `index`. The
 * op's operands and `y` are values of `func`. An op with no rule is an error. */
ag__id ag__gradient(ag__func *func, const ag__op *op, ag__id y, size_t index, ag__id dy);

#endif
