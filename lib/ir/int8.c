#include "ir/int8.h"

#include <math.h>

/* ---- Rounding ---- */

/* MIL is given the step from one integer to the next, which must be a normal fp16 number. NaN stays NaN. */
static float scale_for(float peak) {
    float step = peak / INT8_MAX;
    return ag__f16_to_float(ag__float_to_f16(step < 0x1p-14f ? 0x1p-14f : step)) / AG__I8_UNIT;
}

/* Magnitudes are ordered as their bits are, with NaN last. */
static float larger_magnitude(float peak, float value) {
    uint32_t old = ag__float_bits(peak), new = ag__float_bits(value) & 0x7fffffff;
    return ag__bits_float(new > old ? new : old);
}

/* Unpacks values from `first` on, as many as fit. Returns their number. */
static size_t unpack(float to[AG__SUPERBLOCK_VALUES], const void *blocks, ag__block_format format,
                     size_t first, size_t end) {
    size_t count = ag__min(AG__SUPERBLOCK_VALUES, end - first);
    ag__dequantize(to, (const char *)blocks + ag__stored_bytes(format, AG__F32, first), format, count);
    return count;
}

float ag__int8_row(int8_t *to, const void *blocks, ag__block_format format, size_t count) {
    float values[AG__SUPERBLOCK_VALUES], peak = 0;
    for (size_t first = 0; first < count; first += AG__COUNT(values))
        for (size_t i = 0, n = unpack(values, blocks, format, first, count); i < n; i++)
            peak = larger_magnitude(peak, values[i]);
    float scale = scale_for(peak);
    for (size_t first = 0; first < count; first += AG__COUNT(values))
        for (size_t i = 0, n = unpack(values, blocks, format, first, count); i < n; i++)
            to[first + i] = ag__float_to_i8(values[i] / scale);
    return scale;
}

/* Each column becomes a row of `to`, with a scale of its own. `scales` starts zeroed. */
static void round_columns(int8_t *to, float *scales, const ag__op *weight) {
    size_t rows = weight->shape.dim[1], cols = weight->shape.dim[3], size = rows * cols;
    float  values[AG__SUPERBLOCK_VALUES];
    for (size_t first = 0; first < size; first += AG__COUNT(values))
        for (size_t i = 0, n = unpack(values, weight->data, weight->data_format, first, size); i < n; i++)
            scales[(first + i) % cols] = larger_magnitude(scales[(first + i) % cols], values[i]);
    for (size_t col = 0; col < cols; col++)
        scales[col] = scale_for(scales[col]);
    for (size_t first = 0; first < size; first += AG__COUNT(values))
        for (size_t i = 0, n = unpack(values, weight->data, weight->data_format, first, size); i < n; i++) {
            size_t row = (first + i) / cols, col = (first + i) % cols;
            to[col * rows + row] = ag__float_to_i8(values[i] / scales[col]);
        }
}

/* ---- In the IR ---- */

ag__id ag__int8_conv_weight(ag__func *func, const ag__op *weight, bool transposed) {
    size_t  rows = weight->shape.dim[transposed ? 3 : 1], cols = weight->shape.dim[transposed ? 1 : 3];
    int8_t *values = ag__arena_alloc(&func->arena, rows, cols);
    float  *scales = ag__arena_alloc(&func->arena, rows, sizeof *scales);
    if (!values || !scales) return ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    size_t row_bytes = ag__stored_bytes(weight->data_format, AG__F32, weight->shape.dim[3]);
    if (transposed) round_columns(values, scales, weight);
    for (size_t row = 0; !transposed && row < rows; row++)
        scales[row] = ag__int8_row(values + row * cols, (const char *)weight->data + row * row_bytes,
                                   weight->data_format, cols);
    ag__id integers = ag__constant(func, ag__shape4(rows, cols, 1, 1), values, AG__I8);
    return ag__mul(func, integers, ag__constant(func, ag__shape4(rows, 1, 1, 1), scales, AG__F32));
}

bool ag__is_scaled_int8_constant(const ag__func *func, const ag__op *op) {
    if (op->code != AG__OP_MUL) return false;
    const ag__op *values = ag__op_at(func, op->operands[0]), *scales = ag__op_at(func, op->operands[1]);
    return values->data && values->data_dtype == AG__I8 && values->shape.rank > 0 && scales->data &&
           scales->shape.rank == values->shape.rank && scales->shape.dim[0] == values->shape.dim[0] &&
           ag__shape_size(&scales->shape) == scales->shape.dim[0];
}

ag__id ag__int8_input_of(const ag__func *func, ag__id weight) {
    const ag__op *product = ag__op_at(func, weight);
    if (product->code != AG__OP_MUL) return 0;
    ag__id values = ag__behind_views(func, product->operands[0]);
    return ag__is_int8_input(func, values) ? values : 0;
}

bool ag__is_int8_input(const ag__func *func, ag__id value) {
    for (size_t i = 0; i < func->inputs.count; i++)
        if (func->inputs.items[i].value == value) return func->inputs.items[i].dtype == AG__I8;
    return false;
}

bool ag__has_int8_input(const ag__func *func) {
    for (size_t i = 0; i < func->inputs.count; i++)
        if (func->inputs.items[i].dtype == AG__I8) return true;
    return false;
}
