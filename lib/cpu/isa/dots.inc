/* Dense weights times a few columns, which is bound by the memory that the weights come from. k lies along
 * the vectors, so each result is a dot product of two rows. */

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

INLINE bool is_float_column(ag__rows rows) {
    return rows.dtype == AG__F32 && rows.pitch_bytes == sizeof(float);
}

INLINE void store_column(ag__rows c, ag__rows addend, size_t n_rows, const float *sums) {
    if (is_float_column(c) && (!addend.data || is_float_column(addend)))
        EACH_VECTOR(n_rows, {
            vec values = vec_get(sums + at, n);
            vec_store(c.data + at * sizeof(float), AG__F32, n,
                      addend.data ? values + vec_load(addend.data + at * sizeof(float), AG__F32, n) : values);
        });
    else
        for (size_t row = 0; row < n_rows; row++)
            store_dots(c, addend, row, 0, 1, sums + row);
}

/* ---- One column ---- */

/* Row after row, so that A is one stream, which is prefetched well ahead. */
INLINE float dot(ag__rows row, const float *x, size_t count) {
    vec    sums[4] = {{0}};
    size_t done    = 0;
    for (; done + 4 * LANES <= count; done += 4 * LANES) {
        for (size_t line = 0; line < 4 * LANES * ag__dtype_bytes(row.dtype); line += AG__LINE_BYTES)
            __builtin_prefetch(ag__element(row, 0, done) + line + AG__STREAM_AHEAD_BYTES);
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
        store_dots(y, addend, i, 0, 1, &sum);
    }
}

/* ---- Several. They are packed as rows of fp32, padded with zeros to whole vectors. ---- */

enum { DOT_ROWS = 2, DOT_COLS = 4 };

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

/* A last row that has no partner is multiplied twice. */
INLINE void dot_tile(const ag__dots *d, ag__rows a, size_t row, size_t col, const size_t n_cols) {
    const size_t   k = d->k, pitch = ag__round_up(k, LANES), n_rows = ag__min(DOT_ROWS, d->m - row);
    const float   *x              = (const float *)d->b + col * pitch;
    const ag__rows rows[DOT_ROWS] = {ag__rows_from(a, row, 0), ag__rows_from(a, row + n_rows - 1, 0)};
    vec            sums[DOT_ROWS][DOT_COLS] = {{{0}}};
    EACH_VECTOR(k, {
        vec weights[DOT_ROWS];
        __builtin_prefetch(ag__element(rows[0], 0, DOT_ROWS * at) + AG__STREAM_AHEAD_BYTES);
        UNROLL
        for (size_t i = 0; i < DOT_ROWS; i++)
            weights[i] = vec_read(rows[i], 0, at, n);
        UNROLL
        for (size_t j = 0; j < n_cols; j++) {
            vec values = vec_get(x + j * pitch + at, LANES);
            UNROLL
            for (size_t i = 0; i < DOT_ROWS; i++)
                sums[i][j] = vec_fma(weights[i], values, sums[i][j]);
        }
    });
    UNROLL
    for (size_t i = 0; i < DOT_ROWS; i++) {
        float totals[DOT_COLS];
        UNROLL
        for (size_t j = 0; j < n_cols; j++)
            totals[j] = vec_sum(sums[i][j]);
        if (i < n_rows) store_dots(d->c, d->addend, row + i, col, n_cols, totals);
    }
}

INLINE void dots_of(const ag__dots *d, ag__rows a) {
    for (size_t row = 0; row < d->m; row += DOT_ROWS) {
        size_t col = 0;
        for (; col + DOT_COLS <= d->n; col += DOT_COLS)
            dot_tile(d, a, row, col, DOT_COLS);
        for (; col + 2 <= d->n; col += 2)
            dot_tile(d, a, row, col, 2);
        if (col < d->n) dot_tile(d, a, row, col, 1);
    }
}

static void dots_multiply(const ag__dots *d) {
    if (d->n == 1)
        gemv(d->c, d->a.rows, d->b, d->addend, d->m, d->k);
    else if (d->a.rows.dtype == AG__BF16)
        dots_of(d, typed(d->a.rows, AG__BF16));
    else
        dots_of(d, d->a.rows);
}

static const ag__dots_isa dots_f32 = {dots_packed_bytes, dots_pack, dots_multiply};
