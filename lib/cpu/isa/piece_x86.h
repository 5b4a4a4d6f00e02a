/* AVX-512 takes a group at a time too, since the dot products wait for memory either way. */
#define PIECE_BYTES 32
#include "cpu/isa/piece_types.h"

INLINE piece piece_nibbles(const uint8_t *from, size_t index) {
    (void)index;
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from));
    return (piece)_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)) & 15;
}

INLINE piece piece_spread(const uint8_t *from) {
    const int64_t ones = 0x0101010101010101;
    int32_t       bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (piece)_mm256_shuffle_epi8(_mm256_set1_epi32(bytes),
                                      _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones));
}

/* The instructions take one unsigned operand, so a weight's sign moves to x. */
INLINE piece_ints piece_dot(bool is_signed, piece weights, piece values, piece_ints sums) {
    __m256i w = (__m256i)weights, x = (__m256i)values;
    if (is_signed) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
#ifdef __AVX512VNNI__
    return (piece_ints)_mm256_dpbusd_epi32((__m256i)sums, w, x);
#else
    return sums + (piece_ints)_mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1));
#endif
}

INLINE piece piece_narrow(const piece_ints x[4]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                       _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    return (piece)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Stores the signed bytes as int16. */
INLINE void piece_store_shorts(void *to, piece x) {
    _mm256_storeu_si256(to, _mm256_cvtepi8_epi16(_mm256_castsi256_si128((__m256i)x)));
    _mm256_storeu_si256((__m256i *)to + 1, _mm256_cvtepi8_epi16(_mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE piece_floats piece_from_f16(piece_halves x) {
    return _mm256_cvtph_ps((__m128i)x);
}

/* The sums of neighbouring lanes of a, then of b, in each half. Small ones are packed as int16 on the way. */
INLINE __m256i add_neighbours(bool is_small, __m256i a, __m256i b) {
    if (is_small) return _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1));
    return _mm256_add_epi32((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88),
                            (__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd));
}

/* Lane i of each result is the sum of that half of x[i]. Any two lanes of a small x sum to an int16. */
INLINE void piece_sum_halves(bool is_small, const piece_ints x[PIECE_LANES], piece_ints halves[2]) {
    __m256i fours[2];
    UNROLL
    for (size_t i = 0; i < 2; i++)
        fours[i] =
            add_neighbours(is_small, add_neighbours(is_small, (__m256i)x[4 * i], (__m256i)x[4 * i + 1]),
                           add_neighbours(is_small, (__m256i)x[4 * i + 2], (__m256i)x[4 * i + 3]));
    halves[0] = (piece_ints)_mm256_inserti128_si256(fours[0], _mm256_castsi256_si128(fours[1]), 1);
    halves[1] = (piece_ints)_mm256_permute2x128_si256(fours[0], fours[1], 0x31);
}

/* Lane i is the dot product of x and the 32 nibbles at rows[i] + at. Two rows share a register, and the sums
 * stay int16 as long as they fit, which takes fewer and quicker instructions than the general way. */
INLINE piece_ints piece_dot_nibbles(const char *const rows[PIECE_LANES], size_t at, const piece *x) {
    const __m256i first  = _mm256_broadcastsi128_si256(((const __m128i *)x)[0]),
                  second = _mm256_broadcastsi128_si256(((const __m128i *)x)[1]);
    __m256i fours[4], eights[2];
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        __m256i both = _mm256_loadu2_m128i((const void *)(rows[i + 4] + at), (const void *)(rows[i] + at));
        fours[i] =
            _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)((piece)both & 15), first),
                             _mm256_maddubs_epi16((__m256i)((piece)_mm256_srli_epi16(both, 4) & 15), second));
    }
    UNROLL
    for (size_t i = 0; i < 2; i++)
        eights[i] = _mm256_add_epi16(_mm256_unpacklo_epi64(fours[2 * i], fours[2 * i + 1]),
                                     _mm256_unpackhi_epi64(fours[2 * i], fours[2 * i + 1]));
    __m256i sixteens =
        _mm256_add_epi16((__m256i)_mm256_shuffle_ps((__m256)eights[0], (__m256)eights[1], 0x88),
                         (__m256i)_mm256_shuffle_ps((__m256)eights[0], (__m256)eights[1], 0xdd));
    return (piece_ints)_mm256_madd_epi16(sixteens, _mm256_set1_epi16(1));
}

INLINE piece_floats piece_set(float x) {
    return _mm256_set1_ps(x);
}

INLINE piece_floats piece_fma(piece_floats a, piece_floats b, piece_floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE float piece_sum(piece_floats x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half        = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return half[0] + half[1];
}

INLINE int32_t piece_largest(piece_ints x) {
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    half         = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

INLINE float f16_to_float(uint16_t half) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}

/* Keeps a sum in its register, where the compiler would reorder a long chain of additions and spill them. */
#ifndef PIN
#define PIN(x) __asm__("" : "+v"(x))
#endif
