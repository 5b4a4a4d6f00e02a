/* Block formats, in which a frozen matrix is stored quantized. Each row is a whole number of blocks, and the
 * rows follow each other with no gap. All but AFFINE8 are ggml's, byte for byte. */
#ifndef AG_BASE_BLOCKS_H
#define AG_BASE_BLOCKS_H

#include "base/dtype.h"

#include <stdbool.h>

typedef enum ag__block_format {
    AG__DENSE, /* no blocks: an array of some ag__dtype */
    AG__Q8_0,
    AG__Q4_0,
    AG__Q4_1,
    AG__Q5_0,
    AG__Q5_1,
    AG__Q4_K,
    AG__Q5_K,
    AG__Q6_K,
    AG__AFFINE8, /* holds MLX's 8-bit groups; GGUF has no such type */
    AG__N_BLOCK_FORMATS
} ag__block_format;

enum {
    AG__BLOCK_VALUES      = 32,
    AG__SUPERBLOCK_VALUES = 256, /* of the K formats */
    AG__BLOCK_ALIGN_BYTES = 2
};

/* ---- Layouts. Every uint16_t is an fp16 number, and q is a value's integer. ---- */

/* scale * q */
typedef struct ag__q8_0 {
    uint16_t scale;
    int8_t   q[32];
} ag__q8_0;

/* scale * (q - 8). Byte i has value i in its low four bits, and value i + 16 in its high four. */
typedef struct ag__q4_0 {
    uint16_t scale;
    uint8_t  nibbles[16];
} ag__q4_0;

/* scale * q + offset, with the nibbles of Q4_0. */
typedef struct ag__q4_1 {
    uint16_t scale, offset;
    uint8_t  nibbles[16];
} ag__q4_1;

/* scale * (q - 16), with the nibbles of Q4_0. Value i's fifth bit is bit i % 8 of high[i / 8]. */
typedef struct ag__q5_0 {
    uint16_t scale;
    uint8_t  high[4], nibbles[16];
} ag__q5_0;

/* scale * q + offset, with the bits of Q5_0. */
typedef struct ag__q5_1 {
    uint16_t scale, offset;
    uint8_t  high[4], nibbles[16];
} ag__q5_1;

/* Eight groups of 32 values. Group g is (scale * s) * q - min_scale * m, with its own 6-bit s and m: see
 * ag__k_group. Its nibbles are in the 32 bytes from 32 (g / 2): the low ones for an even g. */
typedef struct ag__q4_k {
    uint16_t scale, min_scale;
    uint8_t  groups[12], nibbles[128];
} ag__q4_k;

/* As Q4_K. The fifth bit of group g's value i is bit g of high[i]. */
typedef struct ag__q5_k {
    uint16_t scale, min_scale;
    uint8_t  groups[12], high[32], nibbles[128];
} ag__q5_k;

/* Value v is (scale * group_scales[v / 16]) * (q - 32). With v = 128 h + 32 j + i, its low four bits are in
 * nibbles[64 h + 32 (j % 2) + i], the low ones for j < 2. Its top two are at bit 2 j of high[32 h + i]. */
typedef struct ag__q6_k {
    uint8_t  nibbles[128], high[64];
    int8_t   group_scales[16];
    uint16_t scale;
} ag__q6_k;

/* scale * q + offset */
typedef struct ag__affine8 {
    uint16_t scale, offset;
    uint8_t  q[32];
} ag__affine8;

/* The s and m of a Q4_K or Q5_K block's group. */
typedef struct ag__k_factors {
    int scale, min;
} ag__k_factors;

/* The first four groups have the low six bits of bytes 0 to 3 and 4 to 7. The others have a nibble each of
 * bytes 8 to 11, under the two bits that those bytes have left. */
static inline ag__k_factors ag__k_group(const uint8_t groups[12], size_t g) {
    if (g < 4) return (ag__k_factors){groups[g] & 63, groups[g + 4] & 63};
    return (ag__k_factors){(groups[g + 4] & 15) | (groups[g - 4] >> 6 << 4),
                           (groups[g + 4] >> 4) | (groups[g] >> 6 << 4)};
}

/* ---- Sizes and names ---- */

/* These two are not for AG__DENSE. */
static inline size_t ag__block_values(ag__block_format format) {
    bool is_k = format == AG__Q4_K || format == AG__Q5_K || format == AG__Q6_K;
    return is_k ? AG__SUPERBLOCK_VALUES : AG__BLOCK_VALUES;
}

static inline size_t ag__block_bytes(ag__block_format format) {
    static const uint8_t bytes[AG__N_BLOCK_FORMATS] = {
        [AG__Q8_0] = sizeof(ag__q8_0), [AG__Q4_0] = sizeof(ag__q4_0), [AG__Q4_1] = sizeof(ag__q4_1),
        [AG__Q5_0] = sizeof(ag__q5_0), [AG__Q5_1] = sizeof(ag__q5_1), [AG__Q4_K] = sizeof(ag__q4_k),
        [AG__Q5_K] = sizeof(ag__q5_k), [AG__Q6_K] = sizeof(ag__q6_k), [AG__AFFINE8] = sizeof(ag__affine8)};
    return bytes[format];
}

/* The bytes of `count` values, such as a row: whole blocks, or elements of `dtype` if the format is dense.
 * SIZE_MAX if that overflows. */
size_t ag__stored_bytes(ag__block_format format, ag__dtype dtype, size_t count);

const char      *ag__block_format_name(ag__block_format format); /* "q8_0", "q4_k", "affine8", "dense" */
ag__block_format ag__block_format_named(const char *name);       /* in either case; AG__DENSE if none is */

/* ---- Conversions. They are portable, and take blocks at any alignment. `count` is whole blocks. ---- */

void ag__dequantize(float *to, const void *blocks, ag__block_format format, size_t count);

static inline bool ag__can_quantize_to(ag__block_format format) {
    return format == AG__Q8_0 || format == AG__Q4_0;
}

/* Gives the bytes that llama.cpp gives without an importance matrix. False if a value is not finite, or is so
 * large that its block's scale is not: the blocks are then of no use. */
bool ag__quantize(void *blocks, ag__block_format format, const float *from, size_t count);

#endif
