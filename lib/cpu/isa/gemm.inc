/* The GEMM in floating point. Operands are packed in k-groups of 32 bits: one fp32, or two bf16 that are
 * adjacent along k. `paired` is always a constant, and picks the second. */

INLINE vec multiply_add(bool paired, vec a, vec b, vec c) {
#ifdef VEC_HAS_PAIRS
    if (paired) return vec_dot_pairs(a, b, c);
#endif
    (void)paired;
#ifdef VEC_HAS_FMA_IN_PLACE
    return vec_fma_in_place(a, b, c);
#else
    return vec_fma(a, b, c);
#endif
}

/* ---- Packing ---- */

/* One vector of a panel [k-groups][width]: n columns of from[k][n], then zeros. The fp32 form reads any
 * element type, the bf16 form only its own. */
INLINE void pack(bool paired, uint32_t *to, size_t width, ag__rows from, size_t n_k, size_t n) {
    if (paired) from.dtype = AG__BF16;
    for (size_t k = 0; k < n_k; k += paired ? 2 : 1, to += width) {
        uvec k_groups = (uvec)vec_read(from, k, 0, n);
        if (paired) k_groups = k_groups >> 16 | (k + 1 < n_k ? (uvec)vec_read(from, k + 1, 0, n) : (uvec){0});
        vec_store(to, AG__F32, LANES, (vec)k_groups);
    }
}

/* The same for two whole vectors of columns, which is a whole line of each row. Each has its own place. */
INLINE void pack_two(bool paired, uint32_t *const to[2], const size_t width[2], ag__rows from, size_t n_k) {
    uint32_t    *left = to[0], *right = to[1];
    const size_t left_width = width[0], right_width = width[1];
    for (size_t k = 0; k < n_k; k += paired ? 2 : 1, left += left_width, right += right_width) {
        vec first = vec_read(from, k, 0, LANES), second = vec_read(from, k, LANES, LANES);
#ifdef VEC_HAS_PAIRS
        if (paired) {
            vec even = vec_load(ag__element(from, k, 0), AG__F32, LANES);
            vec odd  = k + 1 < n_k ? vec_load(ag__element(from, k + 1, 0), AG__F32, LANES) : vec_set(0);
            first = vec_zip_pairs(even, odd, false), second = vec_zip_pairs(even, odd, true);
        }
#endif
        vec_store(left, AG__F32, LANES, first);
        vec_store(right, AG__F32, LANES, second);
    }
}

/* A vector of k-groups from one row, which has n elements left. */
INLINE vec k_groups_along(bool paired, const char *from, ag__dtype dtype, size_t n) {
    if (!paired) return vec_load(from, dtype, n);
    return n >= 2 * LANES ? vec_load(from, AG__F32, LANES) : vec_load_bytes(from, 2 * n);
}

/* The same from[n][k]. */
INLINE void pack_transposed(bool paired, uint32_t *to, size_t width, ag__rows from, size_t n_k, size_t n) {
    const size_t depth = paired ? 2 : 1;
    size_t       k     = 0;
    for (; n == LANES && k + depth * LANES <= n_k; k += depth * LANES, to += LANES * width) {
        vec         block[LANES];
        const char *source = ag__element(from, 0, k);
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            block[i] = k_groups_along(paired, source + i * from.pitch_bytes, from.dtype, depth * LANES);
        vec_transpose(block);
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            vec_store(to + i * width, AG__F32, LANES, block[i]);
    }
    for (; k < n_k; k += depth * LANES, to += LANES * width) {
        vec edge[LANES] = {{0}};
        for (size_t i = 0; i < n; i++)
            edge[i] = k_groups_along(paired, ag__element(from, i, k), from.dtype, n_k - k);
        vec_transpose(edge);
        for (size_t i = 0; i < LANES && k + i * depth < n_k; i++)
            vec_store(to + i * width, AG__F32, LANES, edge[i]);
    }
}

INLINE size_t count_k_groups(bool paired, size_t k) {
    return paired ? (k + 1) / 2 : k;
}

enum { PANEL_ROWS = (int)TILE_ROWS > (int)LANES ? TILE_ROWS : LANES }; /* of a transposed left operand */

INLINE size_t packed_bytes(bool paired, size_t k, size_t n) {
    return ag__round_up(count_k_groups(paired, k) * ag__round_up(n, PANEL_ROWS) * sizeof(uint32_t),
                        AG__LINE_BYTES);
}

/* Packs `n_k` steps from `first_k` on into panels. `from` starts at that step, and is [k][n], or [n][k] if
 * `k_runs_along_rows`. */
INLINE void pack_panels(bool paired, const ag__packing *p, bool is_left, ag__rows from,
                        bool k_runs_along_rows, size_t first_k, size_t n_k) {
    uint32_t *places[2] = {0};
    size_t    widths[2] = {0}, n_k_groups = count_k_groups(paired, p->k);
    size_t    n_in_twos = k_runs_along_rows ? 0 : p->n & ~(size_t)(2 * LANES - 1);
    for (size_t first = 0, width, which = 0; first < p->n_padded; first += width) {
        width = is_left ? PANEL_ROWS : panel_width(MAX_VECTORS, p->n_padded - first);
        for (size_t col = first; col < first + width; col += LANES, which ^= 1) {
            size_t count = col < p->n ? ag__min(LANES, p->n - col) : 0, source = count ? col : 0;
            places[which] = (uint32_t *)p->to + first * n_k_groups + count_k_groups(paired, first_k) * width +
                            (col - first);
            widths[which] = width;
            if (k_runs_along_rows)
                pack_transposed(paired, places[which], width, ag__rows_from(from, source, 0), n_k, count);
            else if (col >= n_in_twos)
                pack(paired, places[which], width, ag__rows_from(from, 0, source), n_k, count);
            else if (which)
                pack_two(paired, places, widths, ag__rows_from(from, 0, col - LANES), n_k);
        }
    }
}

typedef void (*panels_fn)(const ag__packing *p, bool is_left, ag__rows from, bool k_runs_along_rows,
                          size_t first_k, size_t n_k);

/* A few stored rows at a time, from end to end, which is the order that memory is quickest in. */
enum { ROWS_AT_A_TIME = 32 };

INLINE void pack_right(panels_fn into_panels, const ag__packing *p) {
    size_t step = p->from.transposed ? p->k : ROWS_AT_A_TIME;
    for (size_t k = p->first_k; k < p->end_k; k += step)
        into_panels(p, false, ag__operand_from(p->from, k, 0).rows, p->from.transposed, k,
                    ag__min(step, p->end_k - k));
}

/* The usual case of a transposed A in fp32: a whole chunk, a stored row at a time. */
INLINE void pack_chunk(const ag__packing *p, ag__rows from, size_t first_k, size_t n_k) {
    const size_t panel_floats = p->k * PANEL_ROWS;
    float       *to           = (float *)p->to + first_k * PANEL_ROWS;
    for (size_t k = 0; k < n_k; k++, to += PANEL_ROWS)
        UNROLL
    for (size_t col = 0; col < AG__CHUNK_ROWS; col += LANES)
        vec_put(to + col / PANEL_ROWS * panel_floats + col % PANEL_ROWS, LANES,
                vec_read(from, k, col, LANES));
}

/* Rows of A stay rows, in the matmul's type. Those of a transposed A are gathered into panels. */
INLINE ag__left pack_left(bool paired, panels_fn into_panels, const ag__packing *p) {
    const ag__dtype dtype     = paired ? AG__BF16 : AG__F32;
    const size_t    row_bytes = count_k_groups(paired, p->k) * sizeof(uint32_t);
    if (!p->from.transposed) {
        ag__rows    rows = {p->to, row_bytes, dtype};
        ag__operand part = ag__operand_from(p->from, 0, p->first_k);
        unpack(ag__rows_from(rows, 0, p->first_k), &part, p->n, p->end_k - p->first_k);
        for (size_t row = 0; paired && p->k % 2 && row < p->n; row++)
            memset(ag__element(rows, row, p->k), 0, sizeof(uint16_t));
        memset(ag__element(rows, p->n, 0), 0, (ag__round_up(p->n, TILE_ROWS) - p->n) * row_bytes);
        return (ag__left){p->to, row_bytes, TILE_ROWS, TILE_ROWS * row_bytes, false};
    }
    const ag__left panels = {p->to, sizeof(uint32_t), PANEL_ROWS, PANEL_ROWS * row_bytes, true};
    if (paired && AG__CHUNK_ROWS == 2 * LANES && p->n == AG__CHUNK_ROWS && p->from.format == AG__DENSE) {
        uint32_t *to = (uint32_t *)p->to + p->first_k / 2 * PANEL_ROWS;
        pack_two(true, (uint32_t *[]){to, to + panels.panel_bytes / sizeof *to},
                 (size_t[]){PANEL_ROWS, PANEL_ROWS}, ag__rows_from(p->from.rows, p->first_k, 0),
                 p->end_k - p->first_k);
        return panels;
    }
    for (size_t k = p->first_k; k < p->end_k; k += ROWS_AT_A_TIME) {
        _Alignas(AG__LINE_BYTES) float values[ROWS_AT_A_TIME][AG__CHUNK_ROWS];
        size_t                         count = ag__min(ROWS_AT_A_TIME, p->end_k - k);
        ag__operand                    part  = ag__operand_from(p->from, 0, k);
        ag__rows                       rows =
            part.format == AG__DENSE ? part.rows : (ag__rows){(char *)values, sizeof *values, dtype};
        if (part.format != AG__DENSE) unpack(rows, &part, count, p->n);
        bool is_usual = !paired && p->n == AG__CHUNK_ROWS;
        if (is_usual && rows.dtype == AG__F32)
            pack_chunk(p, typed(rows, AG__F32), k, count);
        else if (is_usual && rows.dtype == AG__BF16)
            pack_chunk(p, typed(rows, AG__BF16), k, count);
        else
            into_panels(p, true, rows, false, k, count);
    }
    return panels;
}

/* ---- The microkernel ---- */

INLINE vec broadcast_k_group(const char *from) {
    float k_group;
    memcpy(&k_group, from, sizeof k_group);
    return vec_set(k_group);
}

INLINE void multiply_step(bool paired, const size_t n_vectors, vec sums[TILE_ROWS][MAX_VECTORS],
                          const char *const rows[TILE_ROWS], size_t offset_bytes, const uint32_t *b) {
    vec columns[MAX_VECTORS];
    UNROLL
    for (size_t v = 0; v < n_vectors; v++) {
        columns[v] = vec_load(b + v * LANES, AG__F32, LANES);
    }
    UNROLL
    for (size_t i = 0; i < TILE_ROWS; i++) {
        vec factor = broadcast_k_group(rows[i] + offset_bytes);
        UNROLL
        for (size_t v = 0; v < n_vectors; v++) {
            sums[i][v] = multiply_add(paired, factor, columns[v], sums[i][v]);
        }
    }
}

/* The empty asm keeps a row's address whole, so that each step's load is at a constant offset from it. That
 * takes an addition for each row, which only many steps repay. */
INLINE void multiply_steps(bool paired, const size_t n_vectors, const bool is_panel, const size_t n_steps,
                           vec sums[TILE_ROWS][MAX_VECTORS], const char **a, size_t row_bytes,
                           const uint32_t **b) {
    const size_t step_bytes = (is_panel ? PANEL_ROWS : 1) * sizeof(uint32_t);
    const char  *rows[TILE_ROWS];
    UNROLL
    for (size_t i = 0; i < TILE_ROWS; i++) {
        rows[i] = *a + i * (is_panel ? sizeof(uint32_t) : row_bytes);
        if (n_steps > TILE_ROWS && !is_panel) __asm__("" : "+r"(rows[i]));
    }
    UNROLL
    for (size_t k = 0; k < n_steps; k++)
        multiply_step(paired, n_vectors, sums, rows, k * step_bytes, *b + k * n_vectors * LANES);
    *a += n_steps * step_bytes;
    *b += n_steps * n_vectors * LANES;
}

INLINE void multiply_tile(bool paired, const size_t n_vectors, const bool is_panel, const tile *t) {
    enum { STEPS_PER_LINE = UNROLLED_STEPS > 4 ? UNROLLED_STEPS : 4 };
    vec      sums[TILE_ROWS][MAX_VECTORS];
    EACH_SUM sums[i][v] = vec_set(0);

    const size_t    row_bytes = t->a_row_bytes, width = n_vectors * LANES;
    const char     *a = t->a;
    const uint32_t *b = t->b, *end = b + t->n_steps * width;
    line_cursor     ahead = start_tile(n_vectors, t);
    for (const uint32_t *last = end - t->n_steps % STEPS_PER_LINE * width; b < last;) {
        if (UNROLLED_STEPS == 1 && !ahead.rest.n_rows) break;
        prefetch_next_line(&ahead);
        KEEP_ROLLED
        for (size_t k = 0; k < STEPS_PER_LINE; k += UNROLLED_STEPS)
            multiply_steps(paired, n_vectors, is_panel, UNROLLED_STEPS, sums, &a, row_bytes, &b);
    }
    KEEP_ROLLED
    while (b < end)
        multiply_steps(paired, n_vectors, is_panel, 1, sums, &a, row_bytes, &b);
    while (ahead.rest.n_rows)
        prefetch_next_line(&ahead);
    finish_tile(n_vectors, t, sums);
}

INLINE void tile_of_any_width(bool paired, const bool is_panel, const tile *t) {
    if (t->n_cols > 2 * LANES && MAX_VECTORS > 2)
        multiply_tile(paired, MAX_VECTORS, is_panel, t);
    else if (t->n_cols > LANES)
        multiply_tile(paired, 2, is_panel, t);
    else
        multiply_tile(paired, 1, is_panel, t);
}

INLINE void any_tile(bool paired, const tile *t) {
    if (t->a_is_panel)
        tile_of_any_width(paired, true, t);
    else
        tile_of_any_width(paired, false, t);
}

INLINE double spin(bool paired, size_t n_rounds) {
    const size_t   n_vectors = MAX_VECTORS;
    volatile float opaque    = 0; /* the compiler must not know the operands, nor drop the result */
    vec            sums[TILE_ROWS][MAX_VECTORS], a = vec_set(opaque), total = a;
    EACH_SUM       sums[i][v] = vec_set(opaque);
    for (size_t round = 0; round < n_rounds; round++)
        EACH_SUM sums[i][v] = multiply_add(paired, sums[i][v], a, sums[i][v]);
    EACH_SUM total += sums[i][v];
    opaque = vec_sum(total);
    return (double)n_rounds * TILE_ROWS * MAX_VECTORS * LANES * (paired ? 4 : 2);
}

#define DEFINE_GEMM(name, type, paired)                                                                    \
    static size_t name##_packed_bytes(size_t k, size_t n) {                                                \
        return packed_bytes(paired, k, n);                                                                 \
    }                                                                                                      \
    NOINLINE void name##_panels(const ag__packing *p, bool is_left, ag__rows from, bool k_runs_along_rows, \
                                size_t first_k, size_t n_k) {                                              \
        if (!(paired) && from.dtype == AG__F32)                                                            \
            pack_panels(paired, p, is_left, typed(from, AG__F32), k_runs_along_rows, first_k, n_k);        \
        else                                                                                               \
            pack_panels(paired, p, is_left, from, k_runs_along_rows, first_k, n_k);                        \
    }                                                                                                      \
    static ag__left name##_pack_left(const ag__packing *p) {                                               \
        return pack_left(paired, name##_panels, p);                                                        \
    }                                                                                                      \
    static void name##_pack_right(const ag__packing *p) {                                                  \
        pack_right(name##_panels, p);                                                                      \
    }                                                                                                      \
    NOINLINE void name##_tile(const tile *t) {                                                             \
        any_tile(paired, t);                                                                               \
    }                                                                                                      \
    static void name##_multiply(const ag__block *block) {                                                  \
        size_t n_k_groups = count_k_groups(paired, block->k);                                              \
        multiply_by_tiles(block,                                                                           \
                          (tiling){name##_tile, name##_pack_left, MAX_VECTORS, n_k_groups, n_k_groups});   \
    }                                                                                                      \
    static double name##_spin(size_t n_rounds) {                                                           \
        return spin(paired, n_rounds);                                                                     \
    }                                                                                                      \
    static const ag__gemm_isa name = {type,                                                                \
                                      (paired) ? 2 : 1,                                                    \
                                      TILE_ROWS,                                                           \
                                      MAX_VECTORS * LANES,                                                 \
                                      name##_packed_bytes,                                                 \
                                      name##_pack_left,                                                    \
                                      name##_pack_right,                                                   \
                                      name##_multiply,                                                     \
                                      name##_spin}

DEFINE_GEMM(gemm_f32, AG__F32, false);
#ifdef VEC_HAS_PAIRS
DEFINE_GEMM(gemm_bf16, AG__BF16, true);
#endif
