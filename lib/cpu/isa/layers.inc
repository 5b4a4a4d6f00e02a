/* RMSNorm, LayerNorm and RoPE. Tokens lie along the vectors, so no sum crosses lanes. */

/* Each pass prefetches a later row. The last pass cannot count on the first's, since rows that lie a power of
 * two apart push each other out of the cache. */
INLINE void prefetch_norm(const ag__norm *norm, size_t row, const bool is_last_pass) {
    enum { ROWS_AHEAD = 4 };
    size_t later = ag__min(row + ROWS_AHEAD, norm->n_rows - 1);
    ag__prefetch(ag__rows_from(norm->x, later, 0), 1, norm->n_cols, false);
    ag__prefetch(ag__rows_from(norm->dy, later, 0), 1, norm->n_cols, false);
    if (!is_last_pass) return;
    ag__prefetch(ag__rows_from(norm->addend, later, 0), 1, norm->n_cols, false);
    ag__prefetch(ag__rows_from(norm->out, later, 0), 1, norm->n_cols, true);
}

INLINE vec inverse_rms(const ag__norm *norm, vec squares) {
    return 1.0f / vec_sqrt(squares / (float)norm->n_rows + norm->epsilon);
}

/* One dense token, as in decoding: here the channels lie along the vectors. */
static void norm_token(const ag__norm *norm) {
    vec sums = {0}, squares = {0};
    if (norm->is_centered) EACH_VECTOR(norm->n_rows, sums += vec_read(norm->x, at, 0, n));
    float mean = vec_sum(sums) / (float)norm->n_rows;
    EACH_VECTOR(norm->n_rows, {
        vec x   = vec_select(vec_iota() < (float)n, vec_read(norm->x, at, 0, n) - mean, vec_set(0));
        squares = vec_fma(x, x, squares);
    });
    vec r = inverse_rms(norm, vec_set(vec_sum(squares)));
    EACH_VECTOR(norm->n_rows, {
        vec gain = vec_get(norm->gain + at, n) + norm->gain_offset;
        vec_write(norm->out, at, 0, n, (vec_read(norm->x, at, 0, n) - mean) * r * gain);
    });
}

INLINE bool is_dense_column(ag__rows rows) {
    return rows.pitch_bytes == ag__dtype_bytes(rows.dtype);
}

enum { NORM_VECTORS = AG__NORM_COLS / LANES };

/* The mean of each token, in a pass of its own: taking it from the sum of squares would cancel. */
static void token_means(const ag__norm given, vec mean[NORM_VECTORS]) {
    const ag__norm *norm = &given;
    for (size_t row = 0; row < norm->n_rows; row++) {
        prefetch_norm(norm, row, false);
        EACH_VECTOR(norm->n_cols, mean[at / LANES] += vec_read(norm->x, row, at, n));
    }
    for (size_t v = 0; v < NORM_VECTORS; v++)
        mean[v] /= (float)norm->n_rows;
}

/* `is_centered` is a constant wherever these are inlined, so RMSNorm pays nothing for LayerNorm. */
#define CENTERED_X \
    (is_centered ? vec_read(norm.x, row, at, n) - mean[at / LANES] : vec_read(norm.x, row, at, n))

INLINE void norm_tokens(bool is_centered, const ag__norm norm) {
    vec r[NORM_VECTORS] = {{0}}, mean[NORM_VECTORS] = {{0}};
    if (is_centered) token_means(norm, mean);
    for (size_t row = 0; row < norm.n_rows; row++) {
        if (!is_centered) prefetch_norm(&norm, row, false);
        EACH_VECTOR(norm.n_cols, {
            vec x         = CENTERED_X;
            r[at / LANES] = vec_fma(x, x, r[at / LANES]);
        });
    }
    for (size_t v = 0; v < NORM_VECTORS; v++)
        r[v] = inverse_rms(&norm, r[v]);
    for (size_t row = 0; row < norm.n_rows; row++) {
        float gain = norm.gain[row] + norm.gain_offset;
        prefetch_norm(&norm, row, true);
        EACH_VECTOR(norm.n_cols, vec_write(norm.out, row, at, n, CENTERED_X * r[at / LANES] * gain));
    }
}

INLINE bool is_fp32(ag__rows rows) {
    return !rows.data || rows.dtype == AG__F32;
}

INLINE bool is_rms_in_fp32(const ag__norm *norm) {
    return !norm->is_centered && is_fp32(norm->x) && is_fp32(norm->dy) && is_fp32(norm->addend) &&
           is_fp32(norm->out);
}

/* The same, with types that the compiler knows. */
INLINE ag__norm in_fp32(ag__norm norm) {
    norm.x.dtype = norm.dy.dtype = norm.addend.dtype = norm.out.dtype = AG__F32;
    return norm;
}

static void norm_forward(const ag__norm *norm) {
    if (norm->n_cols == 1 && is_dense_column(norm->x) && is_dense_column(norm->out))
        norm_token(norm);
    else if (is_rms_in_fp32(norm))
        norm_tokens(false, in_fp32(*norm));
    else if (norm->is_centered)
        norm_tokens(true, *norm);
    else
        norm_tokens(false, *norm);
}

/* With r = 1 / rms and g = gain dy:  dx = r (g - x r^2 mean(g x)),  dgain = sum of dy x r.
 * In LayerNorm x is centered first, and mean(g) is subtracted from g. */
INLINE void norm_tokens_backward(bool is_centered, const ag__norm norm) {
    vec r[NORM_VECTORS] = {{0}}, projection[NORM_VECTORS] = {{0}};
    vec mean[NORM_VECTORS] = {{0}}, mean_g[NORM_VECTORS] = {{0}};
    if (is_centered) token_means(norm, mean);
    for (size_t row = 0; row < norm.n_rows; row++) {
        float gain = norm.gain[row] + norm.gain_offset;
        if (!is_centered) prefetch_norm(&norm, row, false);
        EACH_VECTOR(norm.n_cols, {
            vec x                  = CENTERED_X;
            vec g                  = vec_read(norm.dy, row, at, n) * gain;
            r[at / LANES]          = vec_fma(x, x, r[at / LANES]);
            projection[at / LANES] = vec_fma(g, x, projection[at / LANES]);
            if (is_centered) mean_g[at / LANES] += g;
        });
    }
    for (size_t v = 0; v < NORM_VECTORS; v++) {
        r[v] = vec_select(vec_iota() + (float)(v * LANES) < (float)norm.n_cols, inverse_rms(&norm, r[v]),
                          vec_set(0));
        projection[v] = projection[v] * r[v] * r[v] / -(float)norm.n_rows;
        mean_g[v] /= (float)norm.n_rows;
    }
    for (size_t row = 0; row < norm.n_rows; row++) {
        float gain  = norm.gain[row] + norm.gain_offset;
        vec   dgain = {0};
        prefetch_norm(&norm, row, true);
        EACH_VECTOR(norm.n_cols, {
            vec x  = CENTERED_X;
            vec dy = vec_read(norm.dy, row, at, n);
            vec g  = is_centered ? dy * gain - mean_g[at / LANES] : dy * gain;
            vec dx = vec_fma(x, projection[at / LANES], g) * r[at / LANES];
            dgain  = vec_fma(dy * x, r[at / LANES], dgain);
            if (norm.addend.data) dx += vec_read(norm.addend, row, at, n);
            if (norm.out.data) vec_write(norm.out, row, at, n, dx);
        });
        if (norm.dgain) norm.dgain[row] = vec_sum(dgain);
    }
}

#undef CENTERED_X

static void norm_backward(const ag__norm *norm) {
    if (is_rms_in_fp32(norm))
        norm_tokens_backward(false, in_fp32(*norm));
    else if (norm->is_centered)
        norm_tokens_backward(true, *norm);
    else
        norm_tokens_backward(false, *norm);
}

INLINE void rotate(ag__rows out, ag__rows x, ag__rows cosine, ag__rows sine, float sign, size_t half,
                   size_t n_cols) {
    ag__rows out_high = ag__rows_from(out, half, 0), x_high = ag__rows_from(x, half, 0);
    if (n_cols == 1 && is_dense_column(out) && is_dense_column(x) && is_dense_column(cosine) &&
        is_dense_column(sine)) {
        n_cols = half; /* one dense token is one row */
        half   = 1;
    }
    for (size_t row = 0; row < half; row++)
        EACH_VECTOR(n_cols, {
            vec c    = vec_read(cosine, row, at, n);
            vec s    = vec_read(sine, row, at, n) * sign;
            vec low  = vec_read(x, row, at, n);
            vec high = vec_read(x_high, row, at, n);
            vec_write(out, row, at, n, vec_fma(low, c, -(high * s)));
            vec_write(out_high, row, at, n, vec_fma(high, c, low * s));
        });
}

static void rope(ag__rows out, ag__rows x, ag__rows cosine, ag__rows sine, float sign, size_t half,
                 size_t n_cols) {
    if (is_fp32(out) && is_fp32(x) && is_fp32(cosine) && is_fp32(sine))
        rotate(typed(out, AG__F32), typed(x, AG__F32), typed(cosine, AG__F32), typed(sine, AG__F32), sign,
               half, n_cols);
    else
        rotate(out, x, cosine, sine, sign, half, n_cols);
}
