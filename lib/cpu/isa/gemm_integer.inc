/* The GEMM of weights in blocks and activations that are rounded to integers, with a scale for each group
 * of 32. The sum is that of dots_integer.inc, but here the tokens lie along the vectors.
 *
 * A packed group is its integers in 32-bit words, its scale, and then the weights' offset or the activations'
 * sum. A is [tile][group][row][word], and B is [panel][group][word][column].
 *
 * The integers are bytes where one instruction sums four of their products. Without one, x86 sums them in
 * int16, which holds a group of 4-bit weights; wider weights and their activations are then int16.
 * `is_short` is always a constant, and picks those. */
#if defined(VEC_HAS_QUADS) || defined(VEC_HAS_SHORTS)

enum { INTEGER_VECTORS = 2 };

/* 32 products of it and Q6_K's integers, with their 8-bit scales multiplied in, fit in int32. */
#define LARGEST_SHORT 8191.0f

INLINE size_t integer_words(bool is_short) {
    return is_short ? GROUP / 2 : GROUP / 4;
}

INLINE size_t group_words(bool is_short) {
    return integer_words(is_short) + 2;
}

/* ---- Packing ---- */

INLINE void pack_weight_group(ag__block_format format, bool is_short, uint32_t *to, const char *blocks,
                              size_t group) {
    group_factors f = factors_of(format, blocks, group);
#ifdef VEC_HAS_QUADS
    const bool is_shifted = QUADS_ARE_UNSIGNED && has_signed_integers(format);
    UNROLL
    for (size_t i = 0; i < N_PIECES; i++) {
        piece integers = integers_of(format, blocks, group, i) + (uint8_t)(is_shifted ? 128 : 0);
        memcpy(to + i * PIECE_LANES, &integers, sizeof integers);
    }
    if (is_shifted) f.offset -= 128 * f.scales[0];
#else
    piece integers = integers_of(format, blocks, group, 0);
    if (is_short)
        piece_store_shorts(to, integers);
    else
        memcpy(to, &integers, sizeof integers);
    if (format == AG__Q6_K) {
        typedef int16_t half_group __attribute__((vector_size(GROUP), aligned(4), may_alias));
        const ag__q6_k *block = block_of(format, blocks, group);
        for (size_t half = 0; half < 2; half++)
            ((half_group *)to)[half] *= (int16_t)block->group_scales[group % SUPERBLOCK_GROUPS * 2 + half];
        f.scales[0] = f16_to_float(block->scale);
    }
#endif
    to[integer_words(is_short)]     = ag__float_bits(f.scales[0]);
    to[integer_words(is_short) + 1] = ag__float_bits(f.offset);
}

INLINE bool needs_shorts(ag__block_format format) {
#ifdef VEC_HAS_SHORTS
    return format != AG__Q4_0 && format != AG__Q4_1 && format != AG__Q4_K;
#else
    (void)format;
    return false;
#endif
}

/* The last row stands in for those that a tile lacks. */
INLINE void pack_weights(ag__block_format format, const ag__packing *given) {
    const ag__packing copy = *given, *p = &copy; /* which no store can change */
    const bool        is_short = needs_shorts(format);
    const size_t      words = group_words(is_short), n_groups = p->k / GROUP,
                 first_group = p->from.first_col / GROUP;
    const size_t begin = p->first_k / GROUP, end = p->end_k / GROUP;
    for (size_t row = 0; row < ag__round_up(p->n, TILE_ROWS); row++) {
        const char *blocks = p->from.rows.data + ag__min(row, p->n - 1) * p->from.rows.pitch_bytes;
        uint32_t *to = (uint32_t *)p->to + (row / TILE_ROWS * TILE_ROWS * n_groups + row % TILE_ROWS) * words;
        for (size_t g = begin; g < end; g++)
            pack_weight_group(format, is_short, to + g * TILE_ROWS * words, blocks, first_group + g);
    }
}

static ag__left integer_pack_left(const ag__packing *p) {
    FOR_FORMAT(p->from.format, pack_weights, p);
    size_t tile_bytes =
        TILE_ROWS * (p->k / GROUP) * group_words(needs_shorts(p->from.format)) * sizeof(uint32_t);
    return (ag__left){.data = p->to, .panel_rows = TILE_ROWS, .panel_bytes = tile_bytes};
}

/* One group of `n` columns, into one vector of a panel. */
INLINE void round_columns(bool is_short, uint32_t *to, size_t width, ag__rows from, size_t n) {
    const float  limit = is_short ? LARGEST_SHORT : 127;
    const size_t depth = GROUP / integer_words(is_short), bits = 32 / depth;
    vec          x[GROUP], largest = {0}, total = {0};
    for (size_t k = 0; k < GROUP; k++) {
        x[k]    = vec_read(from, k, 0, n);
        largest = vec_select((ivec)vec_abs(x[k]) > (ivec)largest, vec_abs(x[k]), largest);
    }
    vec factor = vec_select(largest > TOO_SMALL, limit / largest, vec_set(0)), scale = largest / limit;
    for (size_t k = 0; k < GROUP; k += depth, to += width) {
        uvec word = {0};
        vec  sum  = {0};
        UNROLL
        for (size_t i = 0; i < depth; i++) {
            vec shifted = vec_fma(x[k + i], factor, vec_set(ROUND_OFF));
            word |= ((uvec)shifted & ((1u << bits) - 1)) << (uint32_t)(i * bits);
            sum += shifted - ROUND_OFF;
        }
        total += sum;
        vec_store(to, AG__F32, LANES, (vec)word);
    }
    vec_store(to, AG__F32, LANES, scale);
    vec_store(to + width, AG__F32, LANES, scale * total);
}

INLINE void pack_activations(bool is_short, const ag__packing *p) {
    const size_t words = group_words(is_short), n_groups = p->k / GROUP;
    for (size_t g = p->first_k / GROUP; g < p->end_k / GROUP; g++)
        for (size_t first = 0, width; first < p->n; first += width) {
            width = panel_width(INTEGER_VECTORS, p->n - first);
            for (size_t col = first; col < first + width; col += LANES) {
                uint32_t *to   = (uint32_t *)p->to + (first * n_groups + g * width) * words + (col - first);
                ag__rows  from = ag__rows_from(p->from.rows, g * GROUP, col);
                if (col + LANES <= p->n && from.dtype == AG__F32)
                    round_columns(is_short, to, width, typed(from, AG__F32), LANES);
                else
                    round_columns(is_short, to, width, from, ag__min(LANES, p->n - col));
            }
        }
}

/* ---- The microkernel ---- */

/* Multiplies one word of a row's group by each lane of x. */
INLINE ivec add_products(bool is_short, const uint32_t *words, size_t index, ivec x, ivec sums) {
#ifdef VEC_HAS_QUADS
    (void)is_short;
    return vec_dot_quads(words, index, x, sums);
#else
    const ivec      w = (ivec){0} + (int32_t)words[index];
    typedef int16_t shorts __attribute__((vector_size(VEC_BYTES)));
    return is_short ? sums + vec_multiply_shorts(w, x)
                    : (ivec)((shorts)sums + (shorts)vec_multiply_bytes(w, x));
#endif
}

INLINE vec products_as_floats(bool is_short, ivec sums) {
#ifdef VEC_HAS_SHORTS
    if (!is_short) sums = vec_multiply_shorts(sums, (ivec){0} + 0x10001);
#endif
    (void)is_short;
    return __builtin_convertvector(sums, vec);
}

INLINE void multiply_integer_tile(bool is_short, const size_t n_vectors, const tile *t) {
    const size_t n_words = integer_words(is_short), words = group_words(is_short), width = n_vectors * LANES;
    vec          totals[TILE_ROWS][MAX_VECTORS];
    EACH_SUM     totals[i][v] = vec_set(0);

    const uint32_t *a = (const void *)t->a, *b = t->b;
    line_cursor     ahead = start_tile(n_vectors, t);
    const size_t    lines_per_group =
        ag__ceil_div(t->ahead.n_rows * (t->ahead.row_bytes / AG__LINE_BYTES + 2), t->n_steps);
    for (size_t g = 0; g < t->n_steps; g++, a += TILE_ROWS * words, b += words * width) {
        for (size_t i = 0; i < lines_per_group; i++)
            prefetch_next_line(&ahead);
        ivec     sums[TILE_ROWS][INTEGER_VECTORS];
        EACH_SUM sums[i][v] = (ivec){0};
        UNROLL
        for (size_t word = 0; word < n_words; word++) {
            ivec columns[INTEGER_VECTORS];
            UNROLL
            for (size_t v = 0; v < n_vectors; v++)
                columns[v] = (ivec)vec_load(b + word * width + v * LANES, AG__F32, LANES);
            EACH_SUM {
                sums[i][v] = add_products(is_short, a + i * words, word, columns[v], sums[i][v]);
                PIN(sums[i][v]);
            }
        }
        EACH_SUM {
            const uint32_t *w = a + i * words + n_words, *x = b + n_words * width + v * LANES;
            vec             scale = vec_set(ag__bits_float(w[0])) * vec_load(x, AG__F32, LANES);
            vec             offset =
                vec_fma(vec_set(ag__bits_float(w[1])), vec_load(x + width, AG__F32, LANES), totals[i][v]);
            totals[i][v] = vec_fma(products_as_floats(is_short, sums[i][v]), scale, offset);
        }
    }
    finish_tile(n_vectors, t, totals);
}

#define DEFINE_INTEGER_GEMM(name, is_short)                                                          \
    static size_t name##_packed_bytes(size_t k, size_t n) {                                          \
        return ag__round_up(k / GROUP * group_words(is_short) * ag__round_up(n, PANEL_ROWS) *        \
                                sizeof(uint32_t),                                                    \
                            AG__LINE_BYTES);                                                         \
    }                                                                                                \
    static void name##_pack_right(const ag__packing *p) {                                            \
        pack_activations(is_short, p);                                                               \
    }                                                                                                \
    NOINLINE void name##_tile(const tile *t) {                                                       \
        if (t->n_cols <= LANES)                                                                      \
            multiply_integer_tile(is_short, 1, t);                                                   \
        else                                                                                         \
            multiply_integer_tile(is_short, INTEGER_VECTORS, t);                                     \
    }                                                                                                \
    static void name##_multiply(const ag__block *block) {                                            \
        size_t n_groups = block->k / GROUP;                                                          \
        multiply_by_tiles(block, (tiling){name##_tile, integer_pack_left, INTEGER_VECTORS, n_groups, \
                                          n_groups * group_words(is_short)});                        \
    }                                                                                                \
    static const ag__gemm_isa name = {AG__I32,                                                       \
                                      GROUP,                                                         \
                                      TILE_ROWS,                                                     \
                                      INTEGER_VECTORS * LANES,                                       \
                                      name##_packed_bytes,                                           \
                                      integer_pack_left,                                             \
                                      name##_pack_right,                                             \
                                      name##_multiply,                                               \
                                      NULL}

DEFINE_INTEGER_GEMM(gemm_bytes, false);
#ifdef VEC_HAS_SHORTS
DEFINE_INTEGER_GEMM(gemm_shorts, true);
#define WIDE_GEMM (&gemm_shorts)
#define Q6_K_GEMM (&gemm_shorts)
#else
#define WIDE_GEMM (&gemm_bytes)
#define Q6_K_GEMM NULL /* it has two scales in a group */
#endif

#define INTEGER_GEMMS                                                                                   \
    {                                                                                                   \
        [AG__Q4_0] = &gemm_bytes, [AG__Q4_1] = &gemm_bytes, [AG__Q4_K] = &gemm_bytes,                   \
        [AG__Q5_0] = WIDE_GEMM, [AG__Q5_1] = WIDE_GEMM, [AG__Q5_K] = WIDE_GEMM, [AG__Q8_0] = WIDE_GEMM, \
        [AG__AFFINE8] = WIDE_GEMM, [AG__Q6_K] = Q6_K_GEMM                                               \
    }
#else
#define INTEGER_GEMMS \
    { NULL }
#endif
