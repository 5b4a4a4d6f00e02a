#include <immintrin.h>

#define VEC_BYTES 64
#include "cpu/isa/vec_types.h"

enum { TILE_ROWS = 8, MAX_VECTORS = 3 }; /* 24 sums, 3 of B and 1 of A in 32 registers */
enum { UNROLLED_STEPS = 4 };             /* of k, for a core whose other thread is busy too */

INLINE vec vec_set(float x) {
    return _mm512_set1_ps(x);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

/* As in vec_avx2.h. tests/cross/avx512.sh has only the intrinsics. */
#ifdef __AVX512F__
#define VEC_HAS_FMA_IN_PLACE
INLINE vec vec_fma_in_place(vec a, vec b, vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
#endif

INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

INLINE vec vec_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

INLINE vec vec_sqrt(vec x) {
    return _mm512_sqrt_ps(x);
}

INLINE float vec_sum(vec x) {
    return _mm512_reduce_add_ps(x);
}

INLINE vec vec_zip_low(vec a, vec b) {
    return _mm512_permutex2var_ps(
        a, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), b);
}

INLINE vec vec_zip_high(vec a, vec b) {
    return _mm512_permutex2var_ps(
        a, _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), b);
}

INLINE vec vec_load_bf16(const void *from) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

INLINE vec vec_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE ivec vec_load_int8(const int8_t *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

/* Each lane is from -128 to 127. */
INLINE void vec_store_int8(int8_t *to, ivec x) {
    _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i)x));
}

INLINE void vec_store_bf16(void *to, vec x) {
#ifdef __AVX512BF16__
    _mm256_storeu_si256(to, (__m256i)_mm512_cvtneps_pbh(x));
#else
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)vec_bf16_bits(x)));
#endif
}

INLINE void vec_store_f16(void *to, vec x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/* Fewer bytes than a vector has. */
#define VEC_HAS_PARTIAL_LOADS
INLINE vec vec_load_bytes(const void *from, size_t n_bytes) {
    return (vec)_mm512_maskz_loadu_epi8(((uint64_t)1 << n_bytes) - 1, from);
}

INLINE void vec_store_bytes(void *to, vec x, size_t n_bytes) {
    _mm512_mask_storeu_epi8(to, ((uint64_t)1 << n_bytes) - 1, (__m512i)x);
}

#define VEC_HAS_MASKS
INLINE vec vec_where_less(vec x, float bound, float value, vec otherwise) {
    return _mm512_mask_mov_ps(otherwise, _mm512_cmp_ps_mask(x, vec_set(bound), _CMP_LT_OQ), vec_set(value));
}

#ifdef __AVX512BF16__
#define VEC_HAS_PAIRS
/* The pairs (a[i], b[i]) of one half of two vectors of bf16. */
INLINE vec vec_zip_pairs(vec a, vec b, const bool is_high) {
    const uvec firsts = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uvec places = (firsts + (is_high ? LANES : 0)) * 0x10001 + (2 * LANES << 16);
    return (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)places, (__m512i)b);
}

/* c + a.low b.low + a.high b.high, for lanes that are pairs of bf16 */
INLINE vec vec_dot_pairs(vec a, vec b, vec c) {
#ifdef VEC_HAS_FMA_IN_PLACE
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#endif
}
#endif

#include "cpu/isa/piece_x86.h"

#ifdef __AVX512VNNI__
/* c + the sum of four products of bytes, of a[index] and each lane of b. a's bytes are unsigned. */
#define VEC_HAS_QUADS
enum { QUADS_ARE_UNSIGNED = true };
INLINE ivec vec_dot_quads(const uint32_t *a, size_t index, ivec b, ivec c) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)c, _mm512_set1_epi32((int32_t)a[index]), (__m512i)b);
}
#else
/* As in vec_avx2.h. */
#define VEC_HAS_SHORTS
INLINE ivec vec_multiply_shorts(ivec a, ivec b) {
    return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

INLINE ivec vec_multiply_bytes(ivec a, ivec b) {
    return (ivec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
#endif
