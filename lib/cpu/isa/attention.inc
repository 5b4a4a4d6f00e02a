/* Attention's inner loops. */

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

INLINE void softmax_backward_as(ag__rows ds, const float *p, const float *dp, const float *slopes,
                                size_t n_keys, float scale) {
    vec mean[QUERY_VECTORS] = {{0}};
    EACH_SCORE (0, n_keys)
        mean[v] = vec_fma(vec_get(SCORE(p), LANES), vec_get(SCORE(dp), LANES), mean[v]);
    EACH_SCORE (0, n_keys) {
        vec gradient = vec_get(SCORE(p), LANES) * scale * (vec_get(SCORE(dp), LANES) - mean[v]);
        vec_write(ds, key, v * LANES, LANES, slopes ? gradient * vec_get(SCORE(slopes), LANES) : gradient);
    }
}

static void softmax_backward(ag__rows ds, const float *p, const float *dp, const float *slopes, size_t n_keys,
                             float scale) {
    if (ds.dtype == AG__BF16)
        softmax_backward_as(typed(ds, AG__BF16), p, dp, slopes, n_keys, scale);
    else
        softmax_backward_as(typed(ds, AG__F32), p, dp, slopes, n_keys, scale);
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
