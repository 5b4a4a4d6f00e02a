/* Attention's GEMM, whose tiles are as wide as a block of queries. Its products are short and lie in the
 * cache, so it has no prefetching, and one loop runs all tiles. B is packed in strips of [k-groups][STRIP],
 * so in fp32 a block's scores are a packed B as they lie. A is read a k-group at a time, from any rows. */

enum { STRIP = AG__QUERY_BLOCK, QUERY_VECTORS = STRIP / LANES };

enum {
    STRIP_FIT  = TILE_ROWS * MAX_VECTORS / QUERY_VECTORS, /* the rows whose sums fit the registers */
    STRIP_ROWS = STRIP_FIT > 8 ? 8 : STRIP_FIT
};

#define EACH_STRIP_SUM                         \
    UNROLL                                     \
    for (size_t v = 0; v < QUERY_VECTORS; v++) \
        UNROLL                                 \
    for (size_t i = 0; i < n_rows; i++)

/* On whole strips. The result is fp32, or the GEMM's own type. */
INLINE void strip_tile(bool paired, const size_t n_rows, const char *a, size_t a_row_bytes, const float *b,
                       size_t n_steps, ag__rows c, ag__rows addend) {
    vec sums[STRIP_ROWS][QUERY_VECTORS];
    if (addend.data) {
        EACH_STRIP_SUM sums[i][v] = vec_read(typed(addend, AG__F32), i, v * LANES, LANES);
    } else {
        EACH_STRIP_SUM sums[i][v] = vec_set(0);
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < n_steps; k++, a += sizeof(float), b += STRIP) {
        vec factors[STRIP_ROWS];
        UNROLL
        for (size_t i = 0; i < n_rows; i++)
            factors[i] = broadcast_k_group(a + i * a_row_bytes);
        EACH_STRIP_SUM sums[i][v] =
            multiply_add(paired, factors[i], vec_get(b + v * LANES, LANES), sums[i][v]);
    }
    if (paired && c.dtype == AG__BF16) {
        EACH_STRIP_SUM vec_write(typed(c, AG__BF16), i, v * LANES, LANES, sums[i][v]);
    } else {
        EACH_STRIP_SUM vec_write(typed(c, AG__F32), i, v * LANES, LANES, sums[i][v]);
    }
}

#undef EACH_STRIP_SUM

/* Rows from `row` on, in tiles of `n_rows`. Returns the first that is left. The addend is fp32, and has whole
 * strips. A result of another type or width goes through `spilled`. */
INLINE size_t strip_tiles(bool paired, const size_t n_rows, const ag__block *given, size_t row) {
    const ag__block block    = *given;
    const size_t    n_steps  = count_k_groups(paired, block.k);
    const bool      is_usual = block.c.dtype == AG__F32 || (paired && block.c.dtype == AG__BF16);
    float           spilled[STRIP_ROWS][STRIP];
    for (; row + n_rows <= block.m; row += n_rows)
        for (size_t col = 0; col < block.n; col += STRIP) {
            size_t   n_cols   = ag__min(STRIP, block.n - col);
            bool     is_whole = n_cols == STRIP && is_usual;
            ag__rows c        = ag__rows_from(block.c, row, col);
            strip_tile(paired, n_rows, block.a.data + row * block.a.row_bytes, block.a.row_bytes,
                       (const float *)block.b + col * n_steps, n_steps,
                       is_whole ? c : (ag__rows){(char *)spilled, sizeof *spilled, AG__F32},
                       ag__rows_from(typed(block.addend, AG__F32), row, col));
            for (size_t i = 0; !is_whole && i < n_rows; i++)
                convert(ag__element(c, i, 0), c.dtype, spilled[i], AG__F32, n_cols);
        }
    return row;
}

INLINE void multiply_strips(bool paired, const ag__block *block) {
    size_t row = strip_tiles(paired, STRIP_ROWS, block, 0);
    if (STRIP_ROWS > 2) row = strip_tiles(paired, 2, block, row);
    strip_tiles(paired, 1, block, row);
}

/* These two pack a whole dense operand at once, and A only if it is transposed. In bf16 they read only bf16.
 */
INLINE ag__left pack_strip_rows(bool paired, const ag__packing *p) {
    const size_t   n_steps = count_k_groups(paired, p->k);
    const ag__rows to      = {p->to, n_steps * sizeof(float), AG__F32};
    if (!paired) transpose(to, p->from.rows, p->k, p->n);
    for (size_t row = 0; paired && row < p->n; row += LANES)
        for (size_t step = 0; step < n_steps; step += LANES) {
            uint32_t square[LANES][LANES];
            size_t   count = ag__min(LANES, p->n - row);
            pack(true, *square, LANES, ag__rows_from(p->from.rows, 2 * step, row),
                 ag__min(2 * LANES, p->k - 2 * step), count);
            transpose(ag__rows_from(to, row, step), (ag__rows){(char *)square, sizeof *square, AG__F32},
                      ag__min(LANES, n_steps - step), count);
        }
    return (ag__left){to.data, to.pitch_bytes, 1, to.pitch_bytes, false};
}

INLINE void pack_strips(bool paired, const ag__packing *p) {
    const size_t n_steps = count_k_groups(paired, p->k);
    for (size_t col = 0; col < ag__round_up(p->n, STRIP); col += 2 * LANES) {
        uint32_t *to       = (uint32_t *)p->to + col / STRIP * STRIP * n_steps + col % STRIP;
        bool      is_whole = col + 2 * LANES <= p->n;
        if (is_whole && !p->from.transposed) {
            pack_two(paired, (uint32_t *[]){to, to + LANES}, (size_t[]){STRIP, STRIP},
                     ag__rows_from(p->from.rows, 0, col), p->k);
            continue;
        }
        for (size_t at = col; at < col + 2 * LANES; at += LANES, to += LANES) {
            size_t   count = at < p->n ? ag__min(LANES, p->n - at) : 0;
            ag__rows from  = ag__operand_from(p->from, 0, count ? at : 0).rows;
            if (p->from.transposed)
                pack_transposed(paired, to, STRIP, from, p->k, count);
            else
                pack(paired, to, STRIP, from, p->k, count);
        }
    }
}

#define DEFINE_STRIPS(name, gemm, type, paired)                                       \
    static size_t name##_packed_bytes(size_t k, size_t n) {                           \
        return count_k_groups(paired, k) * ag__round_up(n, STRIP) * sizeof(uint32_t); \
    }                                                                                 \
    static ag__left name##_pack_left(const ag__packing *p) {                          \
        return pack_strip_rows(paired, p);                                            \
    }                                                                                 \
    static void name##_pack_right(const ag__packing *p) {                             \
        pack_strips(paired, p);                                                       \
    }                                                                                 \
    static void name##_multiply(const ag__block *block) {                             \
        multiply_strips(paired, block);                                               \
    }                                                                                 \
    static const ag__gemm_isa name = {type,                                           \
                                      (paired) ? 2 : 1,                               \
                                      1,                                              \
                                      STRIP,                                          \
                                      name##_packed_bytes,                            \
                                      name##_pack_left,                               \
                                      name##_pack_right,                              \
                                      name##_multiply,                                \
                                      gemm##_spin}

DEFINE_STRIPS(strips_f32, gemm_f32, AG__F32, false);
#ifdef VEC_HAS_PAIRS
DEFINE_STRIPS(strips_bf16, gemm_bf16, AG__BF16, true);
#endif
