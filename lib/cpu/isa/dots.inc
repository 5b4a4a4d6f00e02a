/* Weights times a few columns. k lies along the vectors, so each result is a dot product of two rows. */

/* Stores the sums of a row's `n` columns from `col` on. */
INLINE void store_dots(ag__rows c, ag__rows addend, size_t row, size_t col, const size_t n,
                       const float *sums) {
    if (c.dtype != AG__F32 || (addend.data && addend.dtype != AG__F32)) {
        vec values = vec_get(sums, n);
        vec_write(c, row, col, n, addend.data ? values + vec_read(addend, row, col, n) : values);
        return;
    }
    UNROLL
    for (size_t i = 0; i < n; i++) {
        float sum = 0;
        if (addend.data) memcpy(&sum, ag__element(typed(addend, AG__F32), row, col + i), sizeof sum);
        sum += sums[i];
        memcpy(ag__element(typed(c, AG__F32), row, col + i), &sum, sizeof sum);
    }
}

enum { STREAM_AHEAD_BYTES = 1024 };

/* It may be past the last row, which then stands in for it. */
INLINE size_t row_of_band(const ag__dots *d, size_t band, size_t stream) {
    return stream * ag__count_bands(d->m) + band;
}

INLINE const char *weights_of_band(const ag__dots *d, size_t band, size_t stream) {
    return d->a.rows.data + ag__min(row_of_band(d, band, stream), d->m - 1) * d->a.rows.pitch_bytes;
}

/* Keeps the prefetches of some rows ahead of their first `n_bytes`. */
INLINE void prefetch_streams(const char *const *rows, const size_t n_rows, size_t *n_fetched,
                             size_t n_bytes) {
    if (*n_fetched >= n_bytes) return;
    UNROLL
    for (size_t i = 0; i < n_rows; i++)
        __builtin_prefetch(rows[i] + *n_fetched + STREAM_AHEAD_BYTES);
    *n_fetched += AG__LINE_BYTES;
}

/* ---- Dense weights. The columns are packed as rows of fp32, padded with zeros to whole vectors. ---- */

enum { DOT_COLS = 4 };

static size_t dots_packed_bytes(size_t k, size_t n) {
    return n * ag__round_up(k, LANES) * sizeof(float);
}

static void as_columns(ag__rows columns, ag__rows from, size_t k, size_t n) {
    if (n == 1 && from.pitch_bytes == ag__dtype_bytes(from.dtype))
        convert(columns.data, columns.dtype, from.data, from.dtype, k);
    else
        transpose(columns, from, k, n);
}

static void dots_pack(void *to, ag__rows from, size_t k, size_t n) {
    ag__rows columns = {to, dots_packed_bytes(k, 1), AG__F32};
    as_columns(columns, from, k, n);
    for (size_t col = 0; col < n; col++)
        memset(ag__element(columns, col, k), 0, columns.pitch_bytes - k * sizeof(float));
}

/* Takes as many streams at once as make AG__DOT_STREAMS sums. */
INLINE void dot_tile(const ag__dots *d, ag__dtype dtype, size_t band, size_t stream, size_t col,
                     const size_t n_cols) {
    const size_t k = d->k, pitch = ag__round_up(k, LANES), n_rows = AG__DOT_STREAMS / n_cols,
                 bytes = ag__dtype_bytes(dtype);
    const float *x     = (const float *)d->b + col * pitch;
    const char  *rows[AG__DOT_STREAMS];
    vec          sums[AG__DOT_STREAMS] = {{0}};
    size_t       n_fetched             = 0;
    UNROLL
    for (size_t i = 0; i < n_rows; i++)
        rows[i] = weights_of_band(d, band, stream + i);
    EACH_VECTOR(k, {
        prefetch_streams(rows, n_rows, &n_fetched, (at + LANES) * bytes);
        UNROLL
        for (size_t i = 0; i < n_rows; i++) {
            vec weights = vec_load(rows[i] + at * bytes, dtype, n);
            UNROLL
            for (size_t j = 0; j < n_cols; j++)
                sums[i * n_cols + j] =
                    vec_fma(weights, vec_get(x + j * pitch + at, LANES), sums[i * n_cols + j]);
        }
    });
    float totals[AG__DOT_STREAMS];
    UNROLL
    for (size_t i = 0; i < AG__DOT_STREAMS; i++)
        totals[i] = vec_sum(sums[i]);
    for (size_t i = 0; i < n_rows && row_of_band(d, band, stream + i) < d->m; i++)
        store_dots(d->c, d->addend, row_of_band(d, band, stream + i), col, n_cols, totals + i * n_cols);
}

INLINE void dot_columns(const ag__dots *d, ag__dtype dtype, size_t band, size_t col, const size_t n_cols) {
    for (size_t stream = 0; stream < AG__DOT_STREAMS; stream += AG__DOT_STREAMS / n_cols)
        dot_tile(d, dtype, band, stream, col, n_cols);
}

/* One column, against as many neighbouring rows as the bands have. The sums are those of dot_tile. */
INLINE void dot_in_one_stream(const ag__dots *d, ag__dtype dtype) {
    enum { AHEAD_BYTES = 4096 };
    const ag__rows weights = typed(d->a.rows, dtype);
    const size_t   end     = ag__min(d->end_band * AG__DOT_STREAMS, d->m);
    for (size_t row = d->first_band * AG__DOT_STREAMS; row < end; row++) {
        vec sums = {0};
        EACH_VECTOR(d->k, {
            __builtin_prefetch(ag__element(weights, row, at) + AHEAD_BYTES);
            sums = vec_fma(vec_read(weights, row, at, n), vec_get((const float *)d->b + at, LANES), sums);
        });
        store_dots(d->c, d->addend, row, 0, 1, &(float){vec_sum(sums)});
    }
}

INLINE void dots_of(const ag__dots *d, ag__dtype dtype) {
    if (VEC_BYTES == 64 && d->n == 1) { /* a Zen 5 reads one stream a tenth faster than several */
        dot_in_one_stream(d, dtype);
        return;
    }
    for (size_t band = d->first_band; band < d->end_band; band++) {
        size_t col = 0;
        for (; col + DOT_COLS <= d->n; col += DOT_COLS)
            dot_columns(d, dtype, band, col, DOT_COLS);
        for (; col + 2 <= d->n; col += 2)
            dot_columns(d, dtype, band, col, 2);
        if (col < d->n) dot_columns(d, dtype, band, col, 1);
    }
}

static void dots_multiply(const ag__dots *given) {
    const ag__dots d = *given;
    if (d.a.rows.dtype == AG__BF16)
        dots_of(&d, AG__BF16);
    else if (d.a.rows.dtype == AG__F16)
        dots_of(&d, AG__F16);
    else
        dots_of(&d, AG__F32);
}

static const ag__dots_isa dots_f32 = {dots_packed_bytes, dots_pack, dots_multiply};
