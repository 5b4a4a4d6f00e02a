/* Decomposes a kernel into the primitive ops that the ANE is given. */
#ifndef AG_IR_EXPAND_H
#define AG_IR_EXPAND_H

#include "ir/ir.h"

/* An equal function that has only proven ops, in an order that depends on the maths alone.
 *
 * Its ports are those of `func`, in the same order and over the same memory, but named i00, i01, ...
 * and o00, o01, ..., and as wide as their pitch: the spare columns are ignored in an input and zero
 * in an output. Every output is an op of its own. A linear layer whose weight is a constant becomes
 * a 1x1 conv. An op with no proven form is refused by name. `func` outlives the result. */
ag_status ag__expand(const ag__func *func, ag__func **out);
/* The same, but a constant weight that is in blocks becomes int8 and not fp16: see ir/int8.h. */
ag_status ag__expand_with_int8(const ag__func *func, ag__func **out);

#endif
