/* GELU and its slope, decomposed into ops that are proven on the ANE. */
#ifndef AG_IR_GELU_H
#define AG_IR_GELU_H

#include "ir/ir.h"

/* `code` is one of the four GELU ops. The value is within 4e-5 of the op's, and the slope within 8e-5. */
ag__id ag__gelu_decompose(ag__func *func, ag__opcode code, ag__id x);

#endif
