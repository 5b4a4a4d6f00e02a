#include <math.h>

#define VEC_BYTES 16
#include "cpu/isa/vec_types.h"

enum { TILE_ROWS = 4, MAX_VECTORS = 2 };
enum { UNROLLED_STEPS = 1 }; /* with more, compilers spill the sums */

INLINE vec vec_set(float x) {
    return (vec){x, x, x, x};
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

INLINE vec vec_max(vec a, vec b) {
    return vec_select(a > b, a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return vec_select(a < b, a, b);
}

INLINE vec vec_sqrt(vec x) {
    return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

INLINE float vec_sum(vec x) {
    return (x[0] + x[2]) + (x[1] + x[3]);
}

INLINE vec vec_zip_low(vec a, vec b) {
    return (vec){a[0], b[0], a[1], b[1]};
}

INLINE vec vec_zip_high(vec a, vec b) {
    return (vec){a[2], b[2], a[3], b[3]};
}

INLINE vec vec_load_bf16(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    return (vec)((uvec){halves[0], halves[1], halves[2], halves[3]} << 16);
}

INLINE vec vec_load_f16(const void *from) {
    float lanes[LANES];
    ag__dtype_convert(lanes, AG__F32, from, AG__F16, LANES);
    return (vec){lanes[0], lanes[1], lanes[2], lanes[3]};
}

INLINE ivec vec_load_int8(const int8_t *from) {
    return (ivec){from[0], from[1], from[2], from[3]};
}

/* Each lane is from -128 to 127. */
INLINE void vec_store_int8(int8_t *to, ivec x) {
    for (size_t i = 0; i < LANES; i++)
        to[i] = (int8_t)x[i];
}

INLINE void vec_store_bf16(void *to, vec x) {
    uvec     bits          = vec_bf16_bits(x);
    uint16_t halves[LANES] = {(uint16_t)bits[0], (uint16_t)bits[1], (uint16_t)bits[2], (uint16_t)bits[3]};
    memcpy(to, halves, sizeof halves);
}

INLINE void vec_store_f16(void *to, vec x) {
    ag__dtype_convert(to, AG__F16, &x, AG__F32, LANES);
}

#include "cpu/isa/piece_portable.h"
