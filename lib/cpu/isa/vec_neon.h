#include <arm_neon.h>

#define VEC_BYTES 16
#include "cpu/isa/vec_types.h"

enum { TILE_ROWS = 8, MAX_VECTORS = 3 }; /* 24 sums, 3 of B and 1 of A in 32 registers */
enum { UNROLLED_STEPS = 1 };             /* with more, compilers spill the sums */

INLINE vec vec_set(float x) {
    return (vec)vdupq_n_f32(x);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vec vec_max(vec a, vec b) {
    return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vec vec_min(vec a, vec b) {
    return (vec)vminq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vec vec_sqrt(vec x) {
    return (vec)vsqrtq_f32((float32x4_t)x);
}

INLINE float vec_sum(vec x) {
    return vaddvq_f32((float32x4_t)x);
}

INLINE vec vec_zip_low(vec a, vec b) {
    return (vec)vzip1q_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vec vec_zip_high(vec a, vec b) {
    return (vec)vzip2q_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE uint16x4_t load_halves(const void *from) {
    return vreinterpret_u16_u8(vld1_u8(from));
}

INLINE vec vec_load_bf16(const void *from) {
    return (vec)vshll_n_u16(load_halves(from), 16);
}

INLINE vec vec_load_f16(const void *from) {
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
}

INLINE ivec vec_load_int8(const int8_t *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (ivec)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}

/* Each lane is from -128 to 127. */
INLINE void vec_store_int8(int8_t *to, ivec x) {
    int16x4_t halves = vmovn_s32((int32x4_t)x);
    int32_t   word   = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
    memcpy(to, &word, sizeof word);
}

INLINE void vec_store_bf16(void *to, vec x) {
    vst1_u8(to, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)vec_bf16_bits(x))));
}

INLINE void vec_store_f16(void *to, vec x) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x)));
}

#ifdef __ARM_FEATURE_DOTPROD
/* c + the sum of four products of signed bytes, of a[index] and each lane of b. One load serves four words.
 */
#define VEC_HAS_QUADS
enum { QUADS_ARE_UNSIGNED = false };
INLINE ivec vec_dot_quads(const uint32_t *a, size_t index, ivec b, ivec c) {
    int8x16_t words = vreinterpretq_s8_u32(vld1q_u32(a + index / 4 * 4));
    switch (index % 4) {
    case 0: return (ivec)vdotq_laneq_s32((int32x4_t)c, (int8x16_t)b, words, 0);
    case 1: return (ivec)vdotq_laneq_s32((int32x4_t)c, (int8x16_t)b, words, 1);
    case 2: return (ivec)vdotq_laneq_s32((int32x4_t)c, (int8x16_t)b, words, 2);
    default: return (ivec)vdotq_laneq_s32((int32x4_t)c, (int8x16_t)b, words, 3);
    }
}
#endif

#ifdef VEC_HAS_PAIRS
/* The pairs (a[i], b[i]) of one half of two vectors of bf16. */
INLINE vec vec_zip_pairs(vec a, vec b, const bool is_high) {
    return (vec)(is_high ? vzip2q_u16((uint16x8_t)a, (uint16x8_t)b)
                         : vzip1q_u16((uint16x8_t)a, (uint16x8_t)b));
}

/* c + a.low b.low + a.high b.high, for lanes that are pairs of bf16 */
INLINE vec vec_dot_pairs(vec a, vec b, vec c) {
    return (vec)vbfdotq_f32((float32x4_t)c, vreinterpretq_bf16_f32((float32x4_t)a),
                            vreinterpretq_bf16_f32((float32x4_t)b));
}
#endif

#include "cpu/isa/piece_neon.h"
