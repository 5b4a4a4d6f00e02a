/* Weights in blocks times a few columns, which are rounded to int8 with a scale for each group.
 *
 *   sum of w x  =  sum over groups of  w.scale x.scale (w.integers . x.integers)  +  w.offset sum(x)
 *
 * As many of a band's rows go at once as a piece has lanes. Each row's sum for a group ends in a lane of its
 * own, so their factors are applied together, and nothing is left to add up at the end of a row. */

enum { BAND_ROWS = PIECE_LANES };

#define EACH_OF_BAND \
    UNROLL           \
    for (size_t i = 0; i < BAND_ROWS; i++)

typedef struct rounded_group {
    piece integers[N_PIECES];
    float scale, sum;
} rounded_group;

/* The groups of each column in turn, and then room for the columns in fp32. */
static size_t integer_dots_packed_bytes(size_t k, size_t n) {
    return n * (k / GROUP * sizeof(rounded_group) + k * sizeof(float));
}

INLINE void round_group(rounded_group *to, const float *from) {
    enum { COUNT = GROUP / PIECE_LANES };
    piece_floats x[COUNT], total       = {0};
    piece_ints   integers[COUNT], most = {0};
    UNROLL
    for (size_t i = 0; i < COUNT; i++) {
        x[i]                 = (piece_floats)piece_load(from + i * PIECE_LANES);
        piece_ints magnitude = (piece_ints)x[i] & 0x7fffffff, is_larger = magnitude > most;
        most = (is_larger & magnitude) | (~is_larger & most);
    }
    float largest  = ag__bits_float((uint32_t)piece_largest(most));
    bool  is_usual = largest > TOO_SMALL && largest < INFINITY;
    UNROLL
    for (size_t i = 0; i < COUNT; i++) {
        piece_floats shifted = is_usual ? x[i] * (127 / largest) + ROUND_OFF : piece_set(ROUND_OFF);
        integers[i]          = (piece_ints)shifted - (piece_ints)piece_set(ROUND_OFF);
        total += shifted - ROUND_OFF;
    }
    UNROLL
    for (size_t i = 0; i < N_PIECES; i++)
        to->integers[i] = piece_narrow(integers + 4 * i);
    to->scale = largest / 127;
    to->sum   = to->scale * piece_sum(total);
}

static void integer_dots_pack(void *to, ag__rows from, size_t k, size_t n) {
    rounded_group *groups  = to;
    ag__rows       columns = {(char *)(groups + n * k / GROUP), k * sizeof(float), AG__F32};
    if (n == 1 && from.dtype == AG__F32 && from.pitch_bytes == sizeof(float))
        columns.data = from.data;
    else
        as_columns(columns, from, k, n);
    for (size_t g = 0; g < n * k / GROUP; g++)
        round_group(&groups[g], (const float *)(void *)columns.data + g * GROUP);
}

/* ---- A band's factors: those of factors_of, with a lane for each row. `at` is an offset into the rows. ----
 */

typedef uint32_t piece_bits __attribute__((vector_size(PIECE_BYTES)));

INLINE piece_floats gather_f16(const char *const rows[BAND_ROWS], size_t at) {
    piece_halves halves    = {0};
    EACH_OF_BAND halves[i] = *(const uint16_t *)(const void *)(rows[i] + at);
    return piece_from_f16(halves);
}

INLINE piece_bits gather_words(const char *const rows[BAND_ROWS], size_t at) {
    piece_bits words = {0};
    EACH_OF_BAND {
        uint32_t word;
        memcpy(&word, rows[i] + at, sizeof word);
        words[i] = word;
    }
    return words;
}

/* A block's fp16 numbers, and the 16 signed bytes that a K format multiplies them by. */
typedef struct band_factors {
    piece_floats scale, offset;
    piece_bits   bytes[4];
} band_factors;

INLINE band_factors band_factors_of(ag__block_format format, const char *const rows[BAND_ROWS], size_t at) {
    band_factors f = {.scale = gather_f16(rows, at + (format == AG__Q6_K ? offsetof(ag__q6_k, scale) : 0))};
    if (format == AG__Q6_K) {
        for (size_t word = 0; word < 4; word++)
            f.bytes[word] = gather_words(rows, at + offsetof(ag__q6_k, group_scales) + 4 * word);
    } else if (groups_in_block(format) >
               1) { /* ag__k_group on four groups at a time: the scales, then the mins */
        piece_bits low = gather_words(rows, at + offsetof(ag__q4_k, groups) + 8);
        for (size_t half = 0; half < 2; half++, low >>= 4) {
            piece_bits word       = gather_words(rows, at + offsetof(ag__q4_k, groups) + 4 * half);
            f.bytes[2 * half]     = word & 0x3f3f3f3f;
            f.bytes[2 * half + 1] = (low & 0x0f0f0f0f) | (word >> 2 & 0x30303030);
        }
        f.offset = -gather_f16(rows, at + offsetof(ag__q4_k, min_scale));
    } else if (stores_offsets(format)) {
        f.offset = gather_f16(rows, at + 2);
    }
    return f;
}

INLINE piece_floats as_floats(piece_ints x) {
    return __builtin_convertvector(x, piece_floats);
}

INLINE piece_floats factor_byte(const band_factors *f, size_t index) {
    return as_floats((piece_ints)(f->bytes[index / 4] << (uint32_t)(24 - index % 4 * 8)) >> 24);
}

/* ---- The products ---- */

/* The sums of each row's products in the two halves of group g. Only Q6_K needs them apart. */
INLINE void dot_group(ag__block_format format, const char *const rows[BAND_ROWS], size_t at, size_t g,
                      const rounded_group *x, piece_ints halves[2]) {
#if PIECE_BYTES == 32
    if (format == AG__Q4_0 || format == AG__Q4_1) { /* their nibbles end the block */
        halves[0] = piece_dot_nibbles(rows, at + ag__block_bytes(format) - GROUP / 2, x->integers);
        halves[1] = (piece_ints){0};
        return;
    }
#endif
    const bool   is_signed = has_signed_integers(format);
    piece_ints   dots[BAND_ROWS];
    EACH_OF_BAND dots[i] =
        piece_dot(is_signed, integers_of(format, rows[i] + at, g, 0), x->integers[0], (piece_ints){0});
#if PIECE_BYTES == 32
    piece_sum_halves(!is_signed, dots, halves);
#else
    halves[0] = (piece_ints){0};
    if (format == AG__Q6_K) {
        halves[0]            = piece_sum_each(dots);
        EACH_OF_BAND dots[i] = (piece_ints){0};
    }
    EACH_OF_BAND dots[i] =
        piece_dot(is_signed, integers_of(format, rows[i] + at, g, 1), x->integers[1], dots[i]);
    halves[1] = piece_sum_each(dots);
#endif
}

INLINE void dot_band(ag__block_format format, const char *const given[BAND_ROWS], const rounded_group *x,
                     size_t k, float *out) {
    const size_t block_bytes = ag__block_bytes(format), n_groups = groups_in_block(format);
    const size_t row_bytes = k / ag__block_values(format) * block_bytes;
    size_t       n_fetched = 0;
    const char  *rows[BAND_ROWS];
    EACH_OF_BAND rows[i] = given[i];
    piece_floats sums = {0}, offsets = {0};
    for (size_t at = 0; at < row_bytes; at += block_bytes) {
        band_factors f = band_factors_of(format, rows, at);
        for (size_t g = 0; g < n_groups; g++, x++) {
            prefetch_streams(rows, BAND_ROWS, &n_fetched, at + (g + 1) * block_bytes / n_groups);
            piece_ints halves[2];
            dot_group(format, rows, at, g, x, halves);
            piece_floats dots = as_floats(halves[0] + halves[1]), offset = f.offset;
            if (format == AG__Q6_K)
                dots = piece_fma(as_floats(halves[0]), factor_byte(&f, 2 * g),
                                 as_floats(halves[1]) * factor_byte(&f, 2 * g + 1));
            else if (n_groups > 1)
                dots *= factor_byte(&f, g), offset *= factor_byte(&f, SUPERBLOCK_GROUPS + g);
            dots = offset_in_scales(format) == 0
                       ? dots * x->scale
                       : piece_fma(dots, piece_set(x->scale), piece_set(x->sum) * offset_in_scales(format));
            sums = piece_fma(dots, f.scale, sums);
            if (stores_offsets(format) || (n_groups > 1 && has_offsets(format)))
                offsets = piece_fma(offset, piece_set(x->sum), offsets);
        }
    }
    sums += offsets;
    memcpy(out, &sums, sizeof sums);
}

static void integer_dots_multiply(const ag__dots *given) {
    const ag__dots d = *given;
    for (size_t band = d.first_band; band < d.end_band; band++)
        for (size_t stream = 0; stream < AG__DOT_STREAMS; stream += BAND_ROWS) {
            const char  *rows[BAND_ROWS];
            EACH_OF_BAND rows[i] = weights_of_band(&d, band, stream + i);
            for (size_t col = 0; col < d.n; col++) {
                float sums[BAND_ROWS] = {0};
                FOR_FORMAT(d.a.format, dot_band, rows, (const rounded_group *)d.b + col * (d.k / GROUP), d.k,
                           sums);
                for (size_t i = 0; i < BAND_ROWS && row_of_band(&d, band, stream + i) < d.m; i++)
                    store_dots(d.c, d.addend, row_of_band(&d, band, stream + i), col, 1, sums + i);
            }
        }
}

static const ag__dots_isa dots_integer = {integer_dots_packed_bytes, integer_dots_pack,
                                          integer_dots_multiply};
