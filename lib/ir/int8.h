/* A matrix as the ANE takes it compressed: AG__I8 values, with one fp16 scale for each row. Its compiler is
 * reported to refuse a scale for each block, so a weight in blocks is rounded once more. */
#ifndef AG_IR_INT8_H
#define AG_IR_INT8_H

#include "ir/ir.h"

/* Writes `count` values in blocks as int8, and returns the scale by which those are to be multiplied. */
float ag__int8_row(int8_t *to, const void *blocks, ag__block_format format, size_t count);

/* A constant in blocks, [1,R,1,C], as a conv's weight: [R,C,1,1], or [C,R,1,1] if it is transposed. */
ag__id ag__int8_conv_weight(ag__func *func, const ag__op *weight, bool transposed);

/* Whether the op is an int8 constant times a constant that has one scale for each index of its axis 0. */
bool ag__is_scaled_int8_constant(const ag__func *func, const ag__op *op);

/* A weight that is an input is the product of an int8 port, [1,R,1,C], and its scales, [1,R,1,1]. This gives
 * that port's value, or else 0. */
ag__id ag__int8_input_of(const ag__func *func, ag__id weight);

bool ag__is_int8_input(const ag__func *func, ag__id value);
bool ag__has_int8_input(const ag__func *func);

#endif
