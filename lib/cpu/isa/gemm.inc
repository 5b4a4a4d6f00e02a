/* Packing, the GEMM microkernel and GEMV. `paired` is always a constant: it picks
 * k-groups of two bf16 over k-groups of one fp32. */

INLINE vec multiply_add(bool paired, vec a, vec b, vec c) {
#ifdef VEC_HAS_PAIRS
    if (paired) return vec_dot_pairs(a, b, c);
#endif
    (void)paired;
    return vec_fma(a, b, c);
}

/* ---- Packing ---- */

INLINE void pack(bool paired, uint32_t *to, size_t width, ag__rows from, size_t n_k, size_t n) {
    if (paired) from.dtype = AG__BF16;
    for (size_t k = 0; k < n_k; k += paired ? 2 : 1, to += width) {
        uvec k_groups = (uvec)vec_read(from, k, 0, n);
        if (paired) k_groups = k_groups >> 16 | (k + 1 < n_k ? (uvec)vec_read(from, k + 1, 0, n) : (uvec){0});
        vec_store(to, AG__F32, LANES, (vec)k_groups);
    }
}

INLINE void pack_two(bool paired, uint32_t *const to[2], const size_t width[2], ag__rows from, size_t n_k) {
    uint32_t    *left = to[0], *right = to[1];
    const size_t left_width = width[0], right_width = width[1];
    for (size_t k = 0; k < n_k; k += paired ? 2 : 1, left += left_width, right += right_width) {
        vec first, second;
        if (paired) {
            uvec low  = (uvec)vec_load(ag__element(from, k, 0), AG__F32, LANES);
            uvec high = k + 1 < n_k ? (uvec)vec_load(ag__element(from, k + 1, 0), AG__F32, LANES) : (uvec){0};
            vec  even = (vec)((low & 0xffff) | high << 16), odd = (vec)(low >> 16 | (high & 0xffff0000));
            first = vec_zip_low(even, odd), second = vec_zip_high(even, odd);
        } else {
            first = vec_read(from, k, 0, LANES), second = vec_read(from, k, LANES, LANES);
        }
        vec_store(left, AG__F32, LANES, first);
        vec_store(right, AG__F32, LANES, second);
    }
}

/* A vector of k-groups from one row, which has n elements left. */
INLINE vec k_groups_along(bool paired, const char *from, ag__dtype dtype, size_t n) {
    if (!paired) return vec_load(from, dtype, n);
    return n >= 2 * LANES ? vec_load(from, AG__F32, LANES) : vec_load_bytes(from, 2 * n);
}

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

/* ---- The microkernel ---- */

#define EACH_SUM                           \
    UNROLL                                 \
    for (size_t i = 0; i < TILE_ROWS; i++) \
        UNROLL                             \
    for (size_t v = 0; v < n_vectors; v++)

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
    const size_t    row_bytes = tile->a_row_bytes, k_group_bytes = tile->a_k_group_bytes;
    for (size_t k = tile->n_k_groups; k > 0; k--, a += k_group_bytes, b += n_vectors * LANES) {
        vec columns[MAX_VECTORS];
        UNROLL
        for (size_t v = 0; v < n_vectors; v++)
            columns[v] = vec_load(b + v * LANES, AG__F32, LANES);
        UNROLL
        for (size_t i = 0; i < TILE_ROWS; i++) {
            float k_group;
            memcpy(&k_group, a + i * row_bytes, sizeof k_group);
            UNROLL
            for (size_t v = 0; v < n_vectors; v++)
                sums[i][v] = multiply_add(paired, vec_set(k_group), columns[v], sums[i][v]);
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

#define DEFINE_GEMM(name, dtype, paired)                                                                 \
    static void name##_pack(uint32_t *to, size_t width, ag__rows from, size_t k, size_t n) {             \
        pack(paired, to, width, from, k, n);                                                             \
    }                                                                                                    \
    static void name##_pack_transposed(uint32_t *to, size_t width, ag__rows from, size_t k, size_t n) {  \
        pack_transposed(paired, to, width, from, k, n);                                                  \
    }                                                                                                    \
    static void name##_pack_two(uint32_t *const to[2], const size_t width[2], ag__rows from, size_t k) { \
        pack_two(paired, to, width, from, k);                                                            \
    }                                                                                                    \
    static void name##_tile(const ag__tile *tile) {                                                      \
        any_tile(paired, tile);                                                                          \
    }                                                                                                    \
    static double name##_spin(size_t n_rounds) {                                                         \
        return spin(paired, n_rounds);                                                                   \
    }                                                                                                    \
    static const ag__gemm_isa name = {                                                                   \
        dtype,       (paired) ? 2 : 1,       TILE_ROWS,       LANES,       MAX_VECTORS,                  \
        name##_pack, name##_pack_transposed, name##_pack_two, name##_tile, name##_spin}

DEFINE_GEMM(gemm_f32, AG__F32, false);
#ifdef VEC_HAS_PAIRS
DEFINE_GEMM(gemm_bf16, AG__BF16, true);
#endif

/* ---- One column: bound by the memory that A comes from ---- */

/* Row after row, so that A is one stream, which is prefetched well ahead. */
INLINE float dot(ag__rows row, const float *x, size_t count) {
    enum { AHEAD_BYTES = 8192 };
    vec    sums[4] = {{0}};
    size_t done    = 0;
    for (; done + 4 * LANES <= count; done += 4 * LANES) {
        for (size_t line = 0; line < 4 * LANES * ag__dtype_bytes(row.dtype); line += AG__LINE_BYTES)
            __builtin_prefetch(ag__element(row, 0, done) + line + AHEAD_BYTES);
        UNROLL
        for (size_t i = 0; i < 4; i++)
            sums[i] = vec_fma(vec_read(row, 0, done + i * LANES, LANES), vec_get(x + done + i * LANES, LANES),
                              sums[i]);
    }
    EACH_VECTOR(count - done,
                sums[0] = vec_fma(vec_read(row, 0, done + at, n), vec_get(x + done + at, n), sums[0]));
    return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void gemv(ag__rows y, ag__rows a, const float *x, ag__rows addend, size_t n_rows, size_t n_cols) {
    for (size_t i = 0; i < n_rows; i++) {
        ag__rows row = ag__rows_from(a, i, 0);
        float    sum = a.dtype == AG__BF16 ? dot(typed(row, AG__BF16), x, n_cols) : dot(row, x, n_cols);
        if (addend.data) sum += vec_read(addend, i, 0, 1)[0];
        if (y.dtype == AG__F32)
            memcpy(ag__element(y, i, 0), &sum, sizeof sum);
        else
            vec_write(y, i, 0, 1, vec_set(sum));
    }
}

static void gemv_transposed(float *y, ag__rows a, const float *x, size_t n_rows, size_t n_cols) {
    memset(y, 0, n_cols * sizeof *y);
    for (size_t row = 0; row < n_rows; row++)
        EACH_VECTOR(n_cols, vec_put(y + at, n,
                                    vec_fma(vec_read(a, row, at, n), vec_set(x[row]), vec_get(y + at, n))));
}
