#include <immintrin.h>

#define VEC_BYTES 32
#include "cpu/isa/vec_types.h"

enum { TILE_ROWS = 4, MAX_VECTORS = 3 }; /* 12 sums, 3 of B and 1 of A in 16 registers */
enum { UNROLLED_STEPS = 8 }; /* of k: a tile this small would lose a tenth to its loop's own instructions */

INLINE vec vec_set(float x) {
    return _mm256_set1_ps(x);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

/* The same into c's register, for a tile that fills all 16. Given the choice, GCC copies and reloads. */
#define VEC_HAS_FMA_IN_PLACE
INLINE vec vec_fma_in_place(vec a, vec b, vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

INLINE vec vec_sqrt(vec x) {
    return _mm256_sqrt_ps(x);
}

INLINE float vec_sum(vec x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    return (half[0] + half[2]) + (half[1] + half[3]);
}

/* Transposes each 4 x 4 quarter, and then swaps two of the quarters. */
#define VEC_HAS_TRANSPOSE
INLINE void vec_transpose(vec rows[LANES]) {
    vec pairs[LANES], quads[LANES];
    UNROLL
    for (size_t i = 0; i < LANES; i += 2) {
        pairs[i]     = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL
    for (size_t i = 0; i < LANES; i += 2) {
        size_t from  = i / 4 * 4 + i % 4 / 2;
        quads[i]     = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        rows[i]     = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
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

/* Fewer bytes than a vector has. */
#define VEC_HAS_PARTIAL_LOADS
INLINE vec vec_load_bytes(const void *from, size_t n_bytes) {
    const ivec starts = {0, 4, 8, 12, 16, 20, 24, 28};
    if (n_bytes % 4 == 0) return _mm256_maskload_ps(from, (__m256i)(starts < (int32_t)n_bytes));
    vec x = {0};
    memcpy(&x, from, n_bytes);
    return x;
}

/* A masked store is slow on AMD's processors. */
INLINE void vec_store_bytes(void *to, vec x, size_t n_bytes) {
    UNROLL
    for (size_t size = 16; size >= 2; size /= 2) {
        size_t at = n_bytes & ~(2 * size - 1);
        if (n_bytes & size) memcpy((char *)to + at, (const char *)&x + at, size);
    }
}

#include "cpu/isa/piece_x86.h"

/* Sums of products in each lane: of two int16, and, as two int16, of four bytes of which a's are unsigned. */
#define VEC_HAS_SHORTS
INLINE ivec vec_multiply_shorts(ivec a, ivec b) {
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE ivec vec_multiply_bytes(ivec a, ivec b) {
    return (ivec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
