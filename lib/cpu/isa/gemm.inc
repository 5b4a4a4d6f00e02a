/* Packing, the GEMM microkernel and matrix-vector products. `paired` is always a constant: it picks
 * words of two bf16 over words of one fp32. */

INLINE vec multiply_add(bool paired, vec a, vec b, vec c) {
#ifdef VEC_HAS_PAIRS
    if (paired) return vec_dot_pairs(a, b, c);
#endif
    (void)paired;
    return vec_fma(a, b, c);
}

/* ---- Packing ---- */

/* The words that hold rows k and k + 1 of n columns. */
INLINE vec words_across(bool paired, ag__rows from, size_t k, size_t n_k, size_t col, size_t n) {
    if (!paired) return vec_read(from, k, col, n);
    from.dtype = AG__BF16;
    uvec low   = (uvec)vec_read(from, k, col, n) >> 16;
    return (vec)(k + 1 < n_k ? low | (uvec)vec_read(from, k + 1, col, n) : low);
}

INLINE void pack(bool paired, uint32_t *to, size_t width, ag__rows from, size_t n_k, size_t n_cols) {
    for (size_t k = 0; k < n_k; k += paired ? 2 : 1, to += width) {
        EACH_VECTOR(n_cols, vec_store(to + at, AG__F32, LANES, words_across(paired, from, k, n_k, at, n)));
        for (size_t col = ag__round_up(n_cols, LANES); col < width; col += LANES)
            vec_store(to + col, AG__F32, LANES, vec_set(0));
    }
}

/* A vector of words from one row, which has n elements left. */
INLINE vec words_along(bool paired, const char *from, ag__dtype dtype, size_t n) {
    if (!paired) return vec_load(from, dtype, n);
    return n >= 2 * LANES ? vec_load(from, AG__F32, LANES) : vec_load_bytes(from, 2 * n);
}

INLINE void pack_transposed(bool paired, uint32_t *to, size_t width, ag__rows from, size_t n_k,
                            size_t n_cols) {
    const size_t depth = paired ? 2 : 1;
    for (size_t col = 0; col < width; col += LANES)
        for (size_t k = 0; k < n_k; k += depth * LANES) {
            vec       block[LANES];
            uint32_t *target = to + k / depth * width + col;
            if (col + LANES <= n_cols && k + depth * LANES <= n_k) {
                const char *source = ag__element(from, col, k);
                UNROLL
                for (size_t i = 0; i < LANES; i++)
                    block[i] = words_along(paired, source + i * from.pitch_bytes, from.dtype, depth * LANES);
                vec_transpose(block);
                UNROLL
                for (size_t i = 0; i < LANES; i++)
                    vec_store(target + i * width, AG__F32, LANES, block[i]);
                continue;
            }
            vec edge[LANES] = {{0}};
            for (size_t i = 0; i < LANES && col + i < n_cols; i++)
                edge[i] = words_along(paired, ag__element(from, col + i, k), from.dtype, n_k - k);
            vec_transpose(edge);
            for (size_t i = 0; i < LANES && k + i * depth < n_k; i++)
                vec_store(target + i * width, AG__F32, LANES, edge[i]);
        }
}

/* ---- The microkernel ---- */

#define EACH_SUM                           \
    UNROLL                                 \
    for (size_t i = 0; i < TILE_ROWS; i++) \
        UNROLL                             \
    for (size_t v = 0; v < n_vectors; v++)

INLINE ag__rows typed(ag__rows rows, ag__dtype dtype) {
    rows.dtype = dtype;
    return rows;
}

/* Any size and element types, from memory. */
static void finish_edge(const ag__tile *tile, vec sums[TILE_ROWS][MAX_VECTORS]) {
    for (size_t i = 0; i < tile->n_rows; i++)
        EACH_VECTOR(tile->n_cols, {
            vec sum = sums[i][at / LANES];
            if (tile->addend.data) sum += vec_read(tile->addend, i, at, n);
            vec_write(tile->c, i, at, n, sum);
        });
}

INLINE void multiply_tile(bool paired, const size_t n_vectors, const ag__tile *tile) {
    vec      sums[TILE_ROWS][MAX_VECTORS];
    EACH_SUM sums[i][v] = vec_set(0);

    const char     *a         = tile->a;
    const uint32_t *b         = tile->b;
    const size_t    row_bytes = tile->a_row_bytes, word_bytes = tile->a_word_bytes;
    for (size_t k = tile->n_words; k > 0; k--, a += word_bytes, b += n_vectors * LANES) {
        vec columns[MAX_VECTORS];
        UNROLL
        for (size_t v = 0; v < n_vectors; v++)
            columns[v] = vec_load(b + v * LANES, AG__F32, LANES);
        UNROLL
        for (size_t i = 0; i < TILE_ROWS; i++) {
            float word;
            memcpy(&word, a + i * row_bytes, sizeof word);
            UNROLL
            for (size_t v = 0; v < n_vectors; v++)
                sums[i][v] = multiply_add(paired, vec_set(word), columns[v], sums[i][v]);
        }
    }

    const ag__rows c = tile->c, addend = tile->addend;
    if (tile->n_rows < TILE_ROWS || tile->n_cols < n_vectors * LANES || c.dtype == AG__F16 ||
        addend.dtype == AG__F16) {
        vec      spilled[TILE_ROWS][MAX_VECTORS];
        EACH_SUM spilled[i][v] = sums[i][v];
        finish_edge(tile, spilled);
        return;
    }
    if (addend.data && addend.dtype == AG__F32) {
        EACH_SUM sums[i][v] += vec_read(typed(addend, AG__F32), i, v * LANES, LANES);
    } else if (addend.data) {
        EACH_SUM sums[i][v] += vec_read(typed(addend, AG__BF16), i, v * LANES, LANES);
    }
    if (c.dtype == AG__F32) {
        EACH_SUM vec_write(typed(c, AG__F32), i, v * LANES, LANES, sums[i][v]);
    } else {
        EACH_SUM vec_write(typed(c, AG__BF16), i, v * LANES, LANES, sums[i][v]);
    }
}

INLINE void any_tile(bool paired, const ag__tile *tile) {
    if (tile->n_cols <= LANES)
        multiply_tile(paired, 1, tile);
    else if (tile->n_cols <= 2 * LANES)
        multiply_tile(paired, 2, tile);
    else
        multiply_tile(paired, MAX_VECTORS, tile);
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

#define DEFINE_GEMM(name, dtype, paired)                                                                \
    static void name##_pack(uint32_t *to, size_t width, ag__rows from, size_t k, size_t n) {            \
        pack(paired, to, width, from, k, n);                                                            \
    }                                                                                                   \
    static void name##_pack_transposed(uint32_t *to, size_t width, ag__rows from, size_t k, size_t n) { \
        pack_transposed(paired, to, width, from, k, n);                                                 \
    }                                                                                                   \
    static void name##_tile(const ag__tile *tile) {                                                     \
        any_tile(paired, tile);                                                                         \
    }                                                                                                   \
    static double name##_spin(size_t n_rounds) {                                                        \
        return spin(paired, n_rounds);                                                                  \
    }                                                                                                   \
    static const ag__gemm_isa name = {                                                                  \
        dtype,       (paired) ? 2 : 1,       TILE_ROWS,   LANES,      MAX_VECTORS,                      \
        name##_pack, name##_pack_transposed, name##_tile, name##_spin}

DEFINE_GEMM(gemm_f32, AG__F32, false);
#ifdef VEC_HAS_PAIRS
DEFINE_GEMM(gemm_bf16, AG__BF16, true);
#endif

/* ---- One column: bound by the memory that A comes from ---- */

INLINE void dot_rows(float *out, const size_t n_rows, ag__rows a, const float *x, size_t n_cols) {
    vec sums[4] = {{0}};
    EACH_VECTOR(n_cols, {
        vec factor = vec_get(x + at, n);
        UNROLL
        for (size_t i = 0; i < n_rows; i++) {
            __builtin_prefetch(ag__element(a, i, at) + 4 * a.pitch_bytes);
            sums[i] = vec_fma(vec_read(a, i, at, n), factor, sums[i]);
        }
    });
    UNROLL
    for (size_t i = 0; i < n_rows; i++)
        out[i] = vec_sum(sums[i]);
}

static void gemv(ag__rows y, ag__rows a, const float *x, ag__rows addend, size_t n_rows, size_t n_cols) {
    for (size_t row = 0, count; row < n_rows; row += count) {
        float    sums[4];
        ag__rows rows = ag__rows_from(a, row, 0);
        count         = row + 4 <= n_rows ? 4 : 1;
        if (count == 1)
            dot_rows(sums, 1, rows, x, n_cols);
        else if (a.dtype == AG__BF16)
            dot_rows(sums, 4, typed(rows, AG__BF16), x, n_cols);
        else
            dot_rows(sums, 4, rows, x, n_cols);
        for (size_t i = 0; i < count; i++) {
            if (addend.data) sums[i] += vec_read(addend, row + i, 0, 1)[0];
            if (y.dtype == AG__F32)
                memcpy(ag__element(y, row + i, 0), &sums[i], sizeof(float));
            else
                vec_write(y, row + i, 0, 1, vec_set(sums[i]));
        }
    }
}

static void gemv_transposed(float *y, ag__rows a, const float *x, size_t n_rows, size_t n_cols) {
    memset(y, 0, n_cols * sizeof *y);
    for (size_t row = 0; row < n_rows; row++)
        EACH_VECTOR(n_cols, vec_put(y + at, n,
                                    vec_fma(vec_read(a, row, at, n), vec_set(x[row]), vec_get(y + at, n))));
}
