#include "cpu/emulator_faults.h"

#include "base/dtype.h"

#include <math.h>

enum { GROUP = 4 }; /* terms that the hardware adds in fp16 before they reach its wide accumulator */

/* ---- Tables. The places of their knots are not published, so these are evenly spaced. ---- */

static float exact_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static float exact_silu(float x) {
    return x * exact_sigmoid(x);
}

static float interpolate(float (*function)(float), float x, float first_knot, float spacing) {
    float knot = first_knot + floorf((x - first_knot) / spacing) * spacing;
    float low = function(knot), high = function(knot + spacing);
    return low + (high - low) * (x - knot) / spacing;
}

/* 33 knots, as measured on an M1. */
float ag__engine_sigmoid(float x, unsigned faults) {
    const float first = -9.94f, last = 8.32f;
    if (!(faults & AG__FAULT_ROUNDING)) return exact_sigmoid(x);
    if (!(x > first && x < last)) return x < 0 ? 0 : 1;
    return interpolate(exact_sigmoid, x, first, (last - first) / 32);
}

/* The spacing is chosen to give the errors measured on an M3: 1.3% at an RMS of 0.73, and 6% at 0.18. */
float ag__engine_silu(float x, unsigned faults) {
    if (!(faults & AG__FAULT_COARSE_SILU)) return x * ag__engine_sigmoid(x, faults);
    return fabsf(x) < 12 ? interpolate(exact_silu, x, 0, 0.375f) : fmaxf(x, 0);
}

/* Only the effect is reported: 2% off over 512 keys, and almost wholly wrong over 15,744. Truncating to
 * multiples of 2^-14 gives both. */
float ag__engine_probability(float p, unsigned faults) {
    return faults & AG__FAULT_COARSE_SOFTMAX ? floorf(p * 0x1p14f) * 0x1p-14f : p;
}

/* ---- Sums ---- */

#define INLINE static inline __attribute__((always_inline))

/* To the 11 bits of fp16, ties to even, whatever the exponent. */
INLINE float shortened(float value) {
    uint32_t bits = ag__float_bits(value);
    return ag__bits_float((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
}

INLINE float group_sum(float a, float b, float c, float d) {
    return shortened(shortened(a + b) + shortened(c + d));
}

float ag__engine_sum(const float *line, size_t count, size_t stride, unsigned faults) {
    double sum = 0;
    size_t i   = 0;
    for (; faults & AG__FAULT_ROUNDING && i + GROUP <= count; i += GROUP, line += GROUP * stride)
        sum += group_sum(line[0], line[stride], line[2 * stride], line[3 * stride]);
    for (; i < count; i++, line += stride)
        sum += *line;
    return (float)sum;
}

/* `value`, or 0 unless its magnitude reaches `least`. It works on the bits, so that compilers vectorise it.
 */
INLINE uint32_t bits_from(float value, float least) {
    uint32_t bits = ag__float_bits(value);
    return bits & -(uint32_t)((int32_t)(bits & 0x7fffffff) >= (int32_t)ag__float_bits(least));
}

/* Adding and subtracting `rounder` leaves a multiple of its last place. */
INLINE float term(float product, float least, float rounder) {
    return ag__bits_float(bits_from(product, least)) + rounder - rounder;
}

/* Missing terms of the last group are the first one times 0. */
INLINE void add_row(float *restrict sums, size_t columns, const float *a, const float *b, size_t b_pitch,
                    size_t depth, unsigned faults) {
    float least   = faults & AG__FAULT_DROPS_PRODUCTS ? 0x1p-14f
                    : faults & AG__FAULT_FIXED_POINT  ? 0x1p-16f
                                                      : 0;
    float rounder = faults & AG__FAULT_FIXED_POINT ? 192 : 0; /* whose last place is 2^-16 */
    for (size_t k = 0; k < depth; k += GROUP) {
        float        f[GROUP];
        const float *y[GROUP];
        for (size_t i = 0; i < GROUP; i++) {
            f[i] = k + i < depth ? a[k + i] : 0;
            y[i] = b + (k + i < depth ? k + i : k) * b_pitch;
        }
        for (size_t j = 0; j < columns; j++) {
            float sum = sums[j] +
                        group_sum(term(f[0] * y[0][j], least, rounder), term(f[1] * y[1][j], least, rounder),
                                  term(f[2] * y[2][j], least, rounder), term(f[3] * y[3][j], least, rounder));
            sums[j] = sum + ag__bits_float(bits_from(sum, AG__MATMUL_CEILING)) * 0x1p127f; /* to infinity */
        }
    }
}

#ifdef __x86_64__
/* A real model takes minutes with the baseline's four lanes. The products of two fp16 numbers are exact, so
 * the results do not depend on the instructions. */
__attribute__((target("avx512f"))) static void add_row_avx512(float *sums, size_t columns, const float *a,
                                                              const float *b, size_t b_pitch, size_t depth,
                                                              unsigned faults) {
    add_row(sums, columns, a, b, b_pitch, depth, faults);
}
#endif

void ag__engine_add_row(float *sums, size_t columns, const float *a, const float *b, size_t b_pitch,
                        size_t depth, unsigned faults) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) {
        add_row_avx512(sums, columns, a, b, b_pitch, depth, faults);
        return;
    }
#endif
    add_row(sums, columns, a, b, b_pitch, depth, faults);
}
