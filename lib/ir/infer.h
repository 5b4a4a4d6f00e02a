/* The shape rules of ops.def. Private to the IR. */
#ifndef AG_IR_INFER_H
#define AG_IR_INFER_H

#include "ir/ir.h"

/* Sets op->shape from its operands' shapes and returns NULL, or returns why they do not fit. */
const char *ag__infer(ag__op *op, const ag__shape *operands);

#endif
