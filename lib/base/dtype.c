#include "base/dtype.h"

const char *ag__dtype_name(ag__dtype dtype) {
    static const char *const names[] = {"fp32", "bf16", "fp16", "int32", "int8"};
    return names[dtype];
}

float ag__dtype_get(const void *array, ag__dtype dtype, size_t index) {
    if (dtype == AG__I8) return AG__I8_UNIT * (float)((const int8_t *)array)[index];
    if (ag__dtype_bytes(dtype) == 2) {
        uint16_t half;
        memcpy(&half, (const char *)array + 2 * index, 2);
        return dtype == AG__BF16 ? ag__bf16_to_float(half) : ag__f16_to_float(half);
    }
    uint32_t bits;
    memcpy(&bits, (const char *)array + 4 * index, 4);
    return dtype == AG__F32 ? ag__bits_float(bits) : (float)(int32_t)bits;
}

void ag__dtype_set(void *array, ag__dtype dtype, size_t index, float value) {
    if (dtype == AG__I8) {
        ((int8_t *)array)[index] = ag__float_to_i8(value);
    } else if (ag__dtype_bytes(dtype) == 2) {
        uint16_t half = dtype == AG__BF16 ? ag__float_to_bf16(value) : ag__float_to_f16(value);
        memcpy((char *)array + 2 * index, &half, 2);
    } else {
        uint32_t bits = dtype == AG__F32 ? ag__float_bits(value) : (uint32_t)(int32_t)value;
        memcpy((char *)array + 4 * index, &bits, 4);
    }
}

void ag__dtype_convert(void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype, size_t count) {
    if (to_dtype == from_dtype) {
        if (count) memcpy(to, from, count * ag__dtype_bytes(to_dtype));
        return;
    }
    for (size_t i = 0; i < count; i++)
        ag__dtype_set(to, to_dtype, i, ag__dtype_get(from, from_dtype, i));
}
