/* AVX-512 on AVX2, for avx512.sh. What SIMDe 0.7 lacks is written here, from Intel's descriptions. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <stdint.h>
#include <string.h>

typedef float    f32x16 __attribute__((vector_size(64)));
typedef int32_t  i32x16 __attribute__((vector_size(64)));
typedef uint32_t u32x16 __attribute__((vector_size(64)));
typedef uint16_t u16x16 __attribute__((vector_size(32)));
typedef int8_t   i8x16 __attribute__((vector_size(16)));

typedef union halves {
    f32x16 whole;
    __m256 half[2];
} halves;

static inline f32x16 from_f16(__m256i x) {
    return (halves){
        .half = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}}
        .whole;
}

static inline __m256i to_f16(f32x16 x) {
    halves h = {x};
    return _mm256_set_m128i(_mm256_cvtps_ph(h.half[1], 0), _mm256_cvtps_ph(h.half[0], 0));
}

/* To the nearest even. Subnormal numbers become zero, and NaN becomes quiet. */
static inline u16x16 to_bf16(f32x16 x) {
    u16x16 result = {0};
    for (int i = 0; i < 16; i++) {
        uint32_t bits = ((u32x16)x)[i];
        if ((bits & 0x7f800000) == 0) bits &= 0x80000000;
        result[i] = (uint16_t)((x[i] != x[i] ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
    return result;
}

static inline f32x16 dot_bf16(f32x16 c, u32x16 a, u32x16 b) {
    return c + (f32x16)(a & 0xffff0000) * (f32x16)(b & 0xffff0000) + (f32x16)(a << 16) * (f32x16)(b << 16);
}

static inline float sum_lanes(f32x16 x) {
    for (int width = 8; width > 0; width /= 2)
        for (int i = 0; i < width; i++)
            x[i] += x[i + width];
    return x[0];
}

static inline void copy_masked(void *to, const void *from, uint64_t mask) {
    for (; mask; mask &= mask - 1)
        ((char *)to)[__builtin_ctzll(mask)] = ((const char *)from)[__builtin_ctzll(mask)];
}

static inline i32x16 load_masked(uint64_t mask, const void *from) {
    i32x16 x = {0};
    copy_masked(&x, from, mask);
    return x;
}

static inline void store_masked(void *to, uint64_t mask, i32x16 x) {
    copy_masked(to, &x, mask);
}

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtneps_pbh
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_dpbf16_ps
#undef _mm512_madd_epi16
#undef _mm512_mask_storeu_epi8
#undef _mm512_maskz_loadu_epi8
#undef _mm512_reduce_add_ps
#define _mm512_cvtepi32_epi16(x) ((__m256i) __builtin_convertvector((i32x16)(x), u16x16))
#define _mm512_cvtepi8_epi32(x) ((__m512i) __builtin_convertvector((i8x16)(x), i32x16))
#define _mm512_cvtepu16_epi32(x) ((__m512i) __builtin_convertvector((u16x16)(x), i32x16))
#define _mm512_cvtneps_pbh to_bf16
#define _mm512_cvtph_ps from_f16
#define _mm512_cvtps_ph(x, rounding) to_f16(x)
#define _mm512_dpbf16_ps(c, a, b) dot_bf16(c, (u32x16)(a), (u32x16)(b))
#define _mm512_madd_epi16 simde_mm512_madd_epi16 /* its alias has the wrong arguments */
#define _mm512_mask_storeu_epi8(to, mask, x) store_masked(to, mask, (i32x16)(x))
#define _mm512_maskz_loadu_epi8 load_masked
#define _mm512_reduce_add_ps sum_lanes

#ifdef WITH_BF16
#define __AVX512BF16__ 1
#define __AVX512VNNI__ 1
#endif

/* No register holds such a vector, and inlining everything would take minutes. */
#define PIN(x) (void)(x)
#define always_inline unused
