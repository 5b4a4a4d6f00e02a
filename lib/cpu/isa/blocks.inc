/* Reading weights in blocks. Whatever the format, a row is groups of 32 values, each of them
 * scale x integer + offset, with integers that fit a signed byte. `format` is always a constant. */

enum { GROUP = AG__BLOCK_VALUES, SUPERBLOCK_GROUPS = AG__SUPERBLOCK_VALUES / GROUP };

/* Calls an inlined function with the format as a constant, before its other arguments. */
#define FOR_FORMAT(format, function, ...)                            \
    do {                                                             \
        switch (format) {                                            \
        case AG__Q8_0: function(AG__Q8_0, __VA_ARGS__); break;       \
        case AG__Q4_0: function(AG__Q4_0, __VA_ARGS__); break;       \
        case AG__Q4_1: function(AG__Q4_1, __VA_ARGS__); break;       \
        case AG__Q5_0: function(AG__Q5_0, __VA_ARGS__); break;       \
        case AG__Q5_1: function(AG__Q5_1, __VA_ARGS__); break;       \
        case AG__Q4_K: function(AG__Q4_K, __VA_ARGS__); break;       \
        case AG__Q5_K: function(AG__Q5_K, __VA_ARGS__); break;       \
        case AG__Q6_K: function(AG__Q6_K, __VA_ARGS__); break;       \
        case AG__AFFINE8: function(AG__AFFINE8, __VA_ARGS__); break; \
        case AG__DENSE:                                              \
        case AG__N_BLOCK_FORMATS: break;                             \
        }                                                            \
    } while (0)

/* The others' integers are below 32. */
INLINE bool has_signed_integers(ag__block_format format) {
    return format == AG__Q8_0 || format == AG__Q6_K || format == AG__AFFINE8;
}

INLINE bool has_offsets(ag__block_format format) {
    return format != AG__Q8_0 && format != AG__Q6_K;
}

INLINE size_t groups_in_block(ag__block_format format) {
    return ag__block_values(format) / GROUP;
}

/* The block that has a row's group. */
INLINE const void *block_of(ag__block_format format, const char *row, size_t group) {
    return row + group / groups_in_block(format) * ag__block_bytes(format);
}

#define BLOCK(type) ((const type *)block)

/* `count` bits of each byte, from bit `first` on. */
INLINE piece bit_field(const uint8_t *from, size_t first, unsigned count) {
    return (piece)((piece_ints)piece_load(from) >> (int32_t)first) & (uint8_t)((1 << count) - 1);
}

INLINE piece with_high_bits(piece nibbles, piece high) {
    return nibbles | (piece)((piece_ints)high << 4);
}

INLINE piece five_bits(const uint8_t *nibbles, const uint8_t *high, size_t index) {
    static const uint8_t BITS[GROUP] = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128,
                                        1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    piece                is_set =
        (piece)((piece_spread(high + index * PIECE_BYTES / 8) & piece_load(BITS)) == piece_load(BITS));
    return piece_nibbles(nibbles, index) | (is_set & 16);
}

/* One piece of a group's integers. */
INLINE piece integers_of(ag__block_format format, const char *row, size_t group, size_t index) {
    const void  *block = block_of(format, row, group);
    const size_t at = index * PIECE_BYTES, g = group % groups_in_block(format);
    switch (format) {
    case AG__Q8_0: return piece_load(BLOCK(ag__q8_0)->q + at);
    case AG__Q4_0: return piece_nibbles(BLOCK(ag__q4_0)->nibbles, index);
    case AG__Q4_1: return piece_nibbles(BLOCK(ag__q4_1)->nibbles, index);
    case AG__Q5_0: return five_bits(BLOCK(ag__q5_0)->nibbles, BLOCK(ag__q5_0)->high, index);
    case AG__Q5_1: return five_bits(BLOCK(ag__q5_1)->nibbles, BLOCK(ag__q5_1)->high, index);
    case AG__Q4_K: return bit_field(BLOCK(ag__q4_k)->nibbles + g / 2 * GROUP + at, g % 2 * 4, 4);
    case AG__Q5_K:
        return with_high_bits(bit_field(BLOCK(ag__q5_k)->nibbles + g / 2 * GROUP + at, g % 2 * 4, 4),
                              bit_field(BLOCK(ag__q5_k)->high + at, g, 1));
    case AG__Q6_K:
        return with_high_bits(
                   bit_field(BLOCK(ag__q6_k)->nibbles + (g / 4 * 2 + g % 2) * GROUP + at, g % 4 / 2 * 4, 4),
                   bit_field(BLOCK(ag__q6_k)->high + g / 4 * GROUP + at, g % 4 * 2, 2)) -
               32;
    default: return piece_load(BLOCK(ag__affine8)->q + at) - 128;
    }
}

/* A format of 32 values starts with its scale, and then has its offset if it stores one. */
INLINE bool stores_offsets(ag__block_format format) {
    return format == AG__Q4_1 || format == AG__Q5_1 || format == AG__AFFINE8;
}

/* What its offset has on top of that, in units of the scale. */
INLINE float offset_in_scales(ag__block_format format) {
    return format == AG__Q4_0 ? -8.0f : format == AG__Q5_0 ? -16.0f : format == AG__AFFINE8 ? 128.0f : 0.0f;
}

/* Q6_K alone has a scale for each half of a group. */
typedef struct group_factors {
    float scales[2], offset;
} group_factors;

INLINE group_factors factors_of(ag__block_format format, const char *row, size_t group) {
    const void  *block = block_of(format, row, group);
    const size_t g     = group % groups_in_block(format);
    if (format == AG__Q6_K) {
        const int8_t *halves = BLOCK(ag__q6_k)->group_scales + 2 * g;
        float         scale  = f16_to_float(BLOCK(ag__q6_k)->scale);
        return (group_factors){{scale * (float)halves[0], scale * (float)halves[1]}, 0};
    }
    float scale = f16_to_float(BLOCK(uint16_t)[0]), offset = scale * offset_in_scales(format);
    if (stores_offsets(format)) offset += f16_to_float(BLOCK(uint16_t)[1]);
    if (format == AG__Q4_K || format == AG__Q5_K) { /* they begin alike */
        ag__k_factors k = ag__k_group(BLOCK(ag__q4_k)->groups, g);
        scale *= (float)k.scale;
        offset = f16_to_float(BLOCK(ag__q4_k)->min_scale) * (float)-k.min;
    }
    return (group_factors){{scale, scale}, offset};
}

INLINE void dequantize_rows(ag__block_format format, ag__rows to, const ag__operand *from, size_t n_rows,
                            size_t n_cols) {
    const size_t first_group = from->first_col / GROUP;
    for (size_t row = 0; row < n_rows; row++) {
        const char *blocks = from->rows.data + row * from->rows.pitch_bytes;
        for (size_t g = 0; g < n_cols / GROUP; g++) {
            group_factors factors = factors_of(format, blocks, first_group + g);
            piece         integers[N_PIECES];
            UNROLL
            for (size_t i = 0; i < N_PIECES; i++)
                integers[i] = integers_of(format, blocks, first_group + g, i);
            UNROLL
            for (size_t at = 0; at < GROUP; at += LANES) {
                vec q = vec_load_i8((const char *)integers + at), scale = vec_set(factors.scales[at / 16]);
                vec_write(to, row, g * GROUP + at, LANES,
                          has_offsets(format) ? vec_fma(q, scale, vec_set(factors.offset)) : q * scale);
            }
        }
    }
}

static void unpack(ag__rows to, const ag__operand *from, size_t n_rows, size_t n_cols) {
    const ag__operand source = *from;
    if (source.format == AG__DENSE)
        for (size_t row = 0; row < n_rows; row++)
            convert(ag__element(to, row, 0), to.dtype, ag__element(source.rows, row, 0), source.rows.dtype,
                    n_cols);
    else if (to.dtype == AG__F32)
        FOR_FORMAT(source.format, dequantize_rows, typed(to, AG__F32), &source, n_rows, n_cols);
    else
        FOR_FORMAT(source.format, dequantize_rows, to, &source, n_rows, n_cols);
}

/* ---- Rounding activations. A group's largest magnitude becomes the largest integer. It is found among
 * the bits, where NaN is on top, so a group that is not finite gets a scale that is not. ---- */

#define ROUND_OFF 0x1.8p23f /* added to a number, it leaves the nearest integer in the low bits */
#define TOO_SMALL 0x1p-100f /* a group below this is taken as zeros, so that its reciprocal is finite */
