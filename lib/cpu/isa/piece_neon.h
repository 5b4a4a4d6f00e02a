#define PIECE_BYTES 16
#include "cpu/isa/piece_types.h"

INLINE piece piece_nibbles(const uint8_t *from, size_t index) {
    return index ? piece_load(from) >> 4 : piece_load(from) & 15;
}

INLINE piece piece_spread(const uint8_t *from) {
    return (piece)vcombine_u8(vdup_n_u8(from[0]), vdup_n_u8(from[1]));
}

INLINE piece_ints piece_dot(bool is_signed, piece weights, piece values, piece_ints sums) {
    (void)is_signed;
    int8x16_t w = (int8x16_t)weights, x = (int8x16_t)values;
#ifdef __ARM_FEATURE_DOTPROD
    return (piece_ints)vdotq_s32((int32x4_t)sums, w, x);
#else
    int16x8_t pairs = vmlal_high_s8(vmull_s8(vget_low_s8(w), vget_low_s8(x)), w, x);
    return (piece_ints)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

INLINE piece piece_narrow(const piece_ints x[4]) {
    return (piece)vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]),
                            (int8x16_t)vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]));
}

INLINE piece_floats piece_from_f16(piece_halves x) {
    return (piece_floats)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)x));
}

INLINE piece_ints piece_sum_each(const piece_ints x[PIECE_LANES]) {
    return (piece_ints)vpaddq_s32(vpaddq_s32((int32x4_t)x[0], (int32x4_t)x[1]),
                                  vpaddq_s32((int32x4_t)x[2], (int32x4_t)x[3]));
}

#define piece_set vec_set
#define piece_fma vec_fma
#define piece_sum vec_sum

INLINE int32_t piece_largest(piece_ints x) {
    return vmaxvq_s32((int32x4_t)x);
}

INLINE float f16_to_float(uint16_t half) {
    return piece_from_f16((piece_halves)vdup_n_u16(half))[0];
}

#define PIN(x) __asm__("" : "+w"(x))
