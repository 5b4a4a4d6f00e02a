/* Element types, and scalar conversions between them. Narrowing rounds to nearest, ties to even. */
#ifndef AG_BASE_DTYPE_H
#define AG_BASE_DTYPE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* AG__I8 is fixed point: the integer q stands for q / 128. Only a kernel's inputs and constants have it. */
typedef enum ag__dtype { AG__F32, AG__BF16, AG__F16, AG__I32, AG__I8 } ag__dtype;

#define AG__I8_UNIT 0x1p-7f

static inline size_t ag__dtype_bytes(ag__dtype dtype) {
    return dtype == AG__BF16 || dtype == AG__F16 ? 2 : dtype == AG__I8 ? 1 : 4;
}

const char *ag__dtype_name(ag__dtype dtype); /* "fp32", "bf16", "fp16", "int32", "int8" */

static inline uint32_t ag__float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float ag__bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float ag__bf16_to_float(uint16_t half) {
    return ag__bits_float((uint32_t)half << 16);
}

static inline uint16_t ag__float_to_bf16(float value) {
    uint32_t bits = ag__float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float ag__f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude >= 0x7c00) return ag__bits_float(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400) return ag__bits_float(sign | ag__float_bits((float)magnitude * 0x1p-24f));
    return ag__bits_float(sign | ((magnitude << 13) + (112u << 23)));
}

static inline uint16_t ag__float_to_f16(float value) {
    uint32_t sign = ag__float_bits(value) >> 16 & 0x8000, magnitude = ag__float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 0x477ff000) return (uint16_t)(sign | 0x7c00); /* 65520 and up round to infinity */
    /* Subnormal: beside 0.5, the last bit of a float is worth 2^-24, so the addition rounds for us. */
    if (magnitude < 0x38800000)
        return (uint16_t)(sign | (ag__float_bits(ag__bits_float(magnitude) + 0.5f) - 0x3f000000));
    return (uint16_t)(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

/* It saturates, and NaN gives the least value. Beside 1.5 * 2^23, the last bit of a float is worth 1. */
static inline int8_t ag__float_to_i8(float value) {
    float units = value / AG__I8_UNIT;
    units       = units > INT8_MIN ? units : INT8_MIN;
    units       = units < INT8_MAX ? units : INT8_MAX;
    return (int8_t)(units + 0x1.8p23f - 0x1.8p23f);
}

/* Element `index` of an array of any alignment. */
float ag__dtype_get(const void *array, ag__dtype dtype, size_t index);
void  ag__dtype_set(void *array, ag__dtype dtype, size_t index, float value);

/* Converts `count` elements between arrays of any alignment. Portable, and not meant for a hot path. */
void ag__dtype_convert(void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype, size_t count);

#endif
