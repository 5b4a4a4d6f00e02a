/* Attention's inner loops. */

enum { STRIP = AG__QUERY_BLOCK, QUERY_VECTORS = STRIP / LANES };

/* ---- An fp32 GEMM whose tiles are as wide as a block of queries. B is packed in strips of [k][STRIP], so a
 * block's scores are a packed B as they lie. A is read a number at a time, from any rows. ---- */

enum {
    STRIP_FIT  = TILE_ROWS * MAX_VECTORS / QUERY_VECTORS, /* the rows whose sums fit the registers */
    STRIP_ROWS = STRIP_FIT > 8 ? 8 : STRIP_FIT
};

#define EACH_STRIP_SUM                         \
    UNROLL                                     \
    for (size_t v = 0; v < QUERY_VECTORS; v++) \
        UNROLL                                 \
    for (size_t i = 0; i < n_rows; i++)

/* On whole strips of fp32. */
INLINE void strip_tile(const size_t n_rows, const char *a, size_t a_row_bytes, const float *b, size_t depth,
                       ag__rows c, ag__rows addend) {
    vec sums[STRIP_ROWS][QUERY_VECTORS];
    if (addend.data) {
        EACH_STRIP_SUM sums[i][v] = vec_read(typed(addend, AG__F32), i, v * LANES, LANES);
    } else {
        EACH_STRIP_SUM sums[i][v] = vec_set(0);
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; k++, a += sizeof(float), b += STRIP) {
        vec factors[STRIP_ROWS];
        UNROLL
        for (size_t i = 0; i < n_rows; i++)
            factors[i] = vec_set(*(const float *)(const void *)(a + i * a_row_bytes));
        EACH_STRIP_SUM sums[i][v] = vec_fma(factors[i], vec_get(b + v * LANES, LANES), sums[i][v]);
    }
    EACH_STRIP_SUM vec_write(typed(c, AG__F32), i, v * LANES, LANES, sums[i][v]);
}

#undef EACH_STRIP_SUM

/* Rows from `row` on, in tiles of `n_rows`. Returns the first that is left. The addend is fp32, and has whole
 * strips. A result of another type or width goes through `spilled`. */
INLINE size_t strip_tiles(const size_t n_rows, const ag__block *given, size_t row) {
    const ag__block block = *given;
    float           spilled[STRIP_ROWS][STRIP];
    for (; row + n_rows <= block.m; row += n_rows)
        for (size_t col = 0; col < block.n; col += STRIP) {
            size_t   n_cols   = ag__min(STRIP, block.n - col);
            bool     is_whole = n_cols == STRIP && block.c.dtype == AG__F32;
            ag__rows c        = ag__rows_from(block.c, row, col);
            strip_tile(n_rows, block.a.data + row * block.a.row_bytes, block.a.row_bytes,
                       (const float *)block.b + col * block.k, block.k,
                       is_whole ? c : (ag__rows){(char *)spilled, sizeof *spilled, AG__F32},
                       ag__rows_from(typed(block.addend, AG__F32), row, col));
            for (size_t i = 0; !is_whole && i < n_rows; i++)
                convert(ag__element(c, i, 0), c.dtype, spilled[i], AG__F32, n_cols);
        }
    return row;
}

static void strips_multiply(const ag__block *block) {
    size_t row = strip_tiles(STRIP_ROWS, block, 0);
    if (STRIP_ROWS > 2) row = strip_tiles(2, block, row);
    strip_tiles(1, block, row);
}

static size_t strips_packed_bytes(size_t k, size_t n) {
    return k * ag__round_up(n, STRIP) * sizeof(float);
}

/* These two pack a whole dense operand at once, and A only if it is transposed. */
static ag__left strips_pack_left(const ag__packing *p) {
    size_t row_bytes = p->k * sizeof(float);
    transpose((ag__rows){p->to, row_bytes, AG__F32}, p->from.rows, p->k, p->n);
    return (ag__left){p->to, row_bytes, 1, row_bytes, false};
}

static void strips_pack_right(const ag__packing *p) {
    for (size_t col = 0; col < p->n; col += STRIP) {
        size_t   count = ag__min(STRIP, p->n - col);
        ag__rows to    = {(char *)p->to + col * p->k * sizeof(float), STRIP * sizeof(float), AG__F32};
        ag__rows from  = ag__operand_from(p->from, 0, col).rows;
        if (count < STRIP) memset(to.data, 0, p->k * to.pitch_bytes);
        if (p->from.transposed)
            transpose(to, from, count, p->k);
        else if (count == STRIP && from.dtype == AG__F32)
            for (size_t k = 0; k < p->k; k++)
                memcpy(ag__element(to, k, 0), ag__element(from, k, 0), STRIP * sizeof(float));
        else
            for (size_t k = 0; k < p->k; k++)
                convert(ag__element(to, k, 0), AG__F32, ag__element(from, k, 0), from.dtype, count);
    }
}

static const ag__gemm_isa gemm_strips = {
    AG__F32,      1, 1, STRIP, strips_packed_bytes, strips_pack_left, strips_pack_right, strips_multiply,
    gemm_f32_spin};

/* ---- Softmax, on [keys][AG__QUERY_BLOCK] scores. Queries lie along the vectors, so no sum crosses lanes.
 * ---- */

#define EACH_SCORE(first_key, end_key)                   \
    for (size_t key = first_key; key < (end_key); key++) \
        UNROLL                                           \
    for (size_t v = 0; v < QUERY_VECTORS; v++)
#define SCORE(array) ((array) + key * AG__QUERY_BLOCK + v * LANES)

/* 2^x for x <= 0, in two thirds of vec_exp's instructions. With x = n + r, it is 2^n times Taylor's series to
 * r^6, within 2.5e-7. It is 0 below 2^-100, so that a product with it is seldom subnormal and slow. */
INLINE vec weight_of(vec x) {
    static const float TERMS[] = {
        1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1};
    const vec round_off = vec_set(0x1.8p23f + 127); /* a sum with it ends in the bits of 2^n's exponent */
    vec       shifted = x + round_off, r = x - (shifted - round_off), series = vec_set(TERMS[0]);
    UNROLL
    for (size_t i = 1; i < AG__COUNT(TERMS); i++)
        series = vec_fma(series, r, vec_set(TERMS[i]));
    return vec_where_less(x, -100, 0, series * (vec)((uvec)shifted << 23));
}

static void masked_softmax(float *scores, ag__rows copy, size_t n_keys, const ag__masked_key *masked,
                           size_t n_masked, float scale) {
    const uvec lane_bits = ((uvec){0} + 1) << __builtin_convertvector(vec_iota(), uvec);
    vec        largest[QUERY_VECTORS], total[QUERY_VECTORS] = {{0}};
    for (size_t v = 0; v < QUERY_VECTORS; v++)
        largest[v] = vec_set(-INFINITY);
    for (size_t i = 0; i < n_masked; i++)
        EACH_SCORE (masked[i].key, masked[i].key + 1) {
            ivec hidden = (lane_bits & (masked[i].seen_by >> (v * LANES))) == 0;
            vec_put(SCORE(scores), LANES,
                    vec_select(hidden, vec_set(-INFINITY), vec_get(SCORE(scores), LANES)));
        }
    EACH_SCORE (0, n_keys)
        largest[v] = vec_max(largest[v], vec_get(SCORE(scores), LANES));
    EACH_SCORE (0, n_keys) {
        vec weight = weight_of((vec_get(SCORE(scores), LANES) - largest[v]) * (scale * 1.44269504f));
        total[v] += weight;
        vec_put(SCORE(scores), LANES, weight);
    }
    for (size_t v = 0; v < QUERY_VECTORS; v++)
        total[v] = 1.0f / total[v];
    const bool has_copy = copy.data != (char *)scores;
    EACH_SCORE (0, n_keys) {
        vec p = vec_get(SCORE(scores), LANES) * total[v];
        vec_put(SCORE(scores), LANES, p);
        if (has_copy) vec_write(typed(copy, AG__BF16), key, v * LANES, LANES, p);
    }
}

static void softmax_backward(ag__rows ds, const float *p, const float *dp, const float *slopes, size_t n_keys,
                             float scale) {
    vec mean[QUERY_VECTORS] = {{0}};
    EACH_SCORE (0, n_keys)
        mean[v] = vec_fma(vec_get(SCORE(p), LANES), vec_get(SCORE(dp), LANES), mean[v]);
    EACH_SCORE (0, n_keys) {
        vec gradient = vec_get(SCORE(p), LANES) * scale * (vec_get(SCORE(dp), LANES) - mean[v]);
        vec_write(ds, key, v * LANES, LANES, slopes ? gradient * vec_get(SCORE(slopes), LANES) : gradient);
    }
}

static void scaled_tanh(float *x, float *slopes, float scale, size_t count) {
    EACH_VECTOR(count, {
        vec t = vec_tanh(vec_get(x + at, n) * scale);
        vec_put(x + at, n, t);
        if (slopes) vec_put(slopes + at, n, 1.0f - t * t);
    });
}

/* ---- One token against a cache. A slab of the cache's rows serves all heads while it is in L1. ---- */

enum { SLAB_ROWS = 8 };

/* Fetches the next slab's part of these columns, once for each line. */
INLINE void prefetch_slab(const ag__cached_heads *h, ag__rows slab, size_t row, size_t head, size_t at) {
    if (head > 0 || row + 2 * SLAB_ROWS > h->head_dim || at * ag__dtype_bytes(slab.dtype) % AG__LINE_BYTES)
        return;
    UNROLL
    for (size_t i = 0; i < SLAB_ROWS; i++)
        __builtin_prefetch(ag__element(slab, SLAB_ROWS + i, at));
}

INLINE void score_slab(const size_t n_rows, const ag__cached_heads *h, ag__rows keys, size_t row) {
    const ag__rows slab = ag__rows_from(keys, row, 0);
    for (size_t head = 0; head < h->n_heads; head++) {
        float *scores = h->weights + head * h->weights_pitch;
        vec    q[SLAB_ROWS];
        UNROLL
        for (size_t i = 0; i < n_rows; i++)
            q[i] = vec_set(h->vectors[head * h->head_dim + row + i]);
        EACH_VECTOR(h->n_keys, {
            vec sum = row ? vec_get(scores + at, LANES) : vec_set(0);
            prefetch_slab(h, slab, row, head, at);
            UNROLL
            for (size_t i = 0; i < n_rows; i++)
                sum = vec_fma(vec_read(slab, i, at, n), q[i], sum);
            vec_put(scores + at, LANES, sum);
        });
    }
}

INLINE void sum_slab(const size_t n_rows, const ag__cached_heads *h, ag__rows values, size_t row) {
    const ag__rows slab = ag__rows_from(values, row, 0);
    for (size_t head = 0; head < h->n_heads; head++) {
        const float *weights         = h->weights + head * h->weights_pitch;
        vec          sums[SLAB_ROWS] = {{0}};
        EACH_VECTOR(h->n_keys, {
            vec weight = vec_get(weights + at, n);
            prefetch_slab(h, slab, row, head, at);
            UNROLL
            for (size_t i = 0; i < n_rows; i++)
                sums[i] = vec_fma(vec_read(slab, i, at, n), weight, sums[i]);
        });
        UNROLL
        for (size_t i = 0; i < n_rows; i++)
            h->vectors[head * h->head_dim + row + i] = vec_sum(sums[i]);
    }
}

INLINE void by_slabs(const bool scores, const ag__cached_heads *given, ag__rows cache) {
    const ag__cached_heads h   = *given;
    size_t                 row = 0;
    for (; row + SLAB_ROWS <= h.head_dim; row += SLAB_ROWS)
        scores ? score_slab(SLAB_ROWS, &h, cache, row) : sum_slab(SLAB_ROWS, &h, cache, row);
    for (; row < h.head_dim; row++)
        scores ? score_slab(1, &h, cache, row) : sum_slab(1, &h, cache, row);
}

INLINE void by_slabs_of_any_type(const bool scores, const ag__cached_heads *heads, ag__rows cache) {
    if (cache.dtype == AG__F32)
        by_slabs(scores, heads, typed(cache, AG__F32));
    else if (cache.dtype == AG__BF16)
        by_slabs(scores, heads, typed(cache, AG__BF16));
    else
        by_slabs(scores, heads, typed(cache, AG__F16));
}

static void cached_scores(const ag__cached_heads *heads, ag__rows keys) {
    by_slabs_of_any_type(true, heads, keys);
}

static void cached_sums(const ag__cached_heads *heads, ag__rows values) {
    by_slabs_of_any_type(false, heads, values);
}

static float shifted_exp(float *x, size_t count, float *shift) {
    vec largest = vec_set(-0x1p127f), total = {0};
    EACH_VECTOR(count,
                largest = vec_max(largest, vec_select(vec_iota() < (float)n, vec_get(x + at, n), largest)));
    const float peak = *shift = vec_largest(largest);
    EACH_VECTOR(count, {
        vec weight = vec_select(vec_iota() < (float)n, vec_exp(vec_get(x + at, n) - peak), vec_set(0));
        total += weight;
        vec_put(x + at, n, weight);
    });
    return vec_sum(total);
}
