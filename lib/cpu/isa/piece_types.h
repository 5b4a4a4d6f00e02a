/* Blocks hold their integers in groups of 32. A piece is as much of a group as one register takes, with one
 * integer in each byte. A set's piece_*.h defines PIECE_BYTES, includes this, and provides:
 *
 *   piece_nibbles(from, i)    piece i of the low nibbles of 16 bytes, followed by their high nibbles
 *   piece_spread(from)        each of the first bytes, eight times
 *   piece_dot(signed, w, x, c)  c + the sum of four products in each lane. x is signed, and never -128;
 *                             w is signed, or else below 64
 *   piece_narrow(values)      four vectors of small integers, as one of bytes
 *   piece_sum_each(x)         lane i is the sum of x[i]. Pieces of 32 bytes have piece_sum_halves instead
 *   piece_from_f16, piece_set, piece_fma, piece_sum, piece_largest, and f16_to_float */
typedef uint8_t  piece __attribute__((vector_size(PIECE_BYTES)));
typedef int32_t  piece_ints __attribute__((vector_size(PIECE_BYTES)));
typedef float    piece_floats __attribute__((vector_size(PIECE_BYTES)));
typedef uint16_t piece_halves __attribute__((vector_size(PIECE_BYTES / 2)));

enum { PIECE_LANES = PIECE_BYTES / 4, N_PIECES = AG__BLOCK_VALUES / PIECE_BYTES };

INLINE piece piece_load(const void *from) {
    piece x;
    memcpy(&x, from, sizeof x);
    return x;
}
