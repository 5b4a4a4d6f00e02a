#include <immintrin.h>

#define VEC_BYTES 32
#include "cpu/isa/vec_types.h"

enum { TILE_ROWS = 4, MAX_VECTORS = 3 }; /* 12 sums, 3 of B and 1 of A in 16 registers */

INLINE vec vec_set(float x) {
    return _mm256_set1_ps(x);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

INLINE vec vec_sqrt(vec x) {
    return _mm256_sqrt_ps(x);
}

INLINE float vec_sum(vec x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    return (half[0] + half[2]) + (half[1] + half[3]);
}

INLINE vec vec_zip_low(vec a, vec b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

INLINE vec vec_zip_high(vec a, vec b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

INLINE vec vec_load_bf16(const void *from) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

INLINE vec vec_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE ivec vec_load_int8(const int8_t *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
}

/* Each lane is from -128 to 127. */
INLINE void vec_store_int8(int8_t *to, ivec x) {
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(halves, halves));
}

INLINE void vec_store_bf16(void *to, vec x) {
    __m256i bits = (__m256i)vec_bf16_bits(x);
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}

INLINE void vec_store_f16(void *to, vec x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
