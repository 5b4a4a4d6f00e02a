#define PIECE_BYTES 16
#include "cpu/isa/piece_types.h"

INLINE piece piece_nibbles(const uint8_t *from, size_t index) {
    return index ? piece_load(from) >> 4 : piece_load(from) & 15;
}

INLINE piece piece_spread(const uint8_t *from) {
    typedef uint64_t words __attribute__((vector_size(PIECE_BYTES)));
    return (piece)(words){from[0] * 0x0101010101010101u, from[1] * 0x0101010101010101u};
}

/* The even and the odd bytes are multiplied as int16, in which two products fit. */
INLINE piece_ints piece_dot(bool is_signed, piece weights, piece values, piece_ints sums) {
    (void)is_signed;
    typedef int16_t  shorts __attribute__((vector_size(PIECE_BYTES)));
    typedef uint16_t bits __attribute__((vector_size(PIECE_BYTES)));
    shorts           pairs = ((shorts)((bits)weights << 8) >> 8) * ((shorts)((bits)values << 8) >> 8) +
                   ((shorts)weights >> 8) * ((shorts)values >> 8);
    return sums + ((piece_ints)((uvec)pairs << 16) >> 16) + ((piece_ints)pairs >> 16);
}

INLINE piece piece_narrow(const piece_ints x[4]) {
    piece bytes = {0};
    for (size_t i = 0; i < PIECE_BYTES; i++)
        bytes[i] = (uint8_t)x[i / PIECE_LANES][i % PIECE_LANES];
    return bytes;
}

INLINE piece_floats piece_from_f16(piece_halves x) {
    return vec_load_f16(&x);
}

INLINE piece_ints piece_sum_each(const piece_ints x[PIECE_LANES]) {
    piece_ints sums = {0};
    UNROLL
    for (size_t i = 0; i < PIECE_LANES; i++)
        sums += (piece_ints){x[0][i], x[1][i], x[2][i], x[3][i]};
    return sums;
}

#define piece_set vec_set
#define piece_fma vec_fma
#define piece_sum vec_sum
#define f16_to_float ag__f16_to_float

INLINE int32_t piece_largest(piece_ints x) {
    int32_t low = x[0] > x[1] ? x[0] : x[1], high = x[2] > x[3] ? x[2] : x[3];
    return low > high ? low : high;
}
