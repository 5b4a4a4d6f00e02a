/* Conversion and reductions. */

INLINE void convert_as(void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype, size_t count) {
    ag__rows target = {to, 0, to_dtype}, source = {(char *)from, 0, from_dtype};
    EACH_VECTOR(count, vec_write(target, 0, at, n, vec_read(source, 0, at, n)));
}

static void convert(void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype, size_t count) {
    if (to_dtype == from_dtype)
        memcpy(to, from, count * ag__dtype_bytes(to_dtype));
    else if (to_dtype == AG__I32 || from_dtype == AG__I32)
        ag__dtype_convert(to, to_dtype, from, from_dtype, count);
    else if (to_dtype == AG__F32 && from_dtype == AG__BF16)
        convert_as(to, AG__F32, from, AG__BF16, count);
    else if (to_dtype == AG__BF16 && from_dtype == AG__F32)
        convert_as(to, AG__BF16, from, AG__F32, count);
    else
        convert_as(to, to_dtype, from, from_dtype, count);
}

INLINE void transpose_whole(ag__rows to, ag__rows from) {
    vec block[LANES];
    UNROLL
    for (size_t i = 0; i < LANES; i++)
        block[i] = vec_read(from, i, 0, LANES);
    vec_transpose(block);
    UNROLL
    for (size_t i = 0; i < LANES; i++)
        vec_write(to, i, 0, LANES, block[i]);
}

static void transpose_edge(ag__rows to, ag__rows from, size_t n_rows, size_t n_cols) {
    vec block[LANES] = {{0}};
    for (size_t i = 0; i < n_rows; i++)
        block[i] = vec_read(from, i, 0, n_cols);
    vec_transpose(block);
    for (size_t i = 0; i < n_cols; i++)
        vec_write(to, i, 0, n_rows, block[i]);
}

static void transpose(ag__rows to, ag__rows from, size_t n_rows, size_t n_cols) {
    bool is_one_token = n_rows == 1 || n_cols == 1;
    if (is_one_token && from.dtype == AG__F32 && to.dtype == AG__F32) {
        size_t to_step   = n_rows == 1 ? to.pitch_bytes : sizeof(float),
               from_step = n_rows == 1 ? sizeof(float) : from.pitch_bytes;
        for (size_t i = 0; i < n_rows * n_cols; i++)
            memcpy(to.data + i * to_step, from.data + i * from_step, sizeof(float));
        return;
    }
    for (size_t col = 0; col < n_cols; col += LANES)
        for (size_t row = 0; row < n_rows; row += LANES) {
            ag__rows target = ag__rows_from(to, col, row), source = ag__rows_from(from, row, col);
            if (row + LANES > n_rows || col + LANES > n_cols)
                transpose_edge(target, source, ag__min(LANES, n_rows - row), ag__min(LANES, n_cols - col));
            else if (from.dtype == AG__F32 && to.dtype == AG__F32)
                transpose_whole(typed(target, AG__F32), typed(source, AG__F32));
            else if (from.dtype == AG__F32 && to.dtype == AG__BF16)
                transpose_whole(typed(target, AG__BF16), typed(source, AG__F32));
            else
                transpose_whole(target, source);
        }
}

#define X vec_get(x + at, n)

#define GIVE(value) EACH_VECTOR(count, vec_put(out + at, n, (value)))

static void add(float *out, const float *x, size_t count) {
    GIVE(vec_get(out + at, n) + X);
}

static void scale_all(float *out, float factor, size_t count) {
    GIVE(vec_get(out + at, n) * factor);
}

static float sum(const float *x, size_t count) {
    vec total = {0};
    EACH_VECTOR(count, total += X);
    return vec_sum(total);
}

/* Short runs in fp32, and their total in double. */
static double sum_squares(const float *x, size_t count) {
    enum { RUN = 4 * LANES, RUNS = 64 };
    double total = 0;
    while (count >= RUN) {
        vec sums[4] = {{0}};
        for (size_t run = 0; run < RUNS && count >= RUN; run++, x += RUN, count -= RUN)
            UNROLL
        for (size_t i = 0; i < 4; i++) {
            vec value = vec_get(x + i * LANES, LANES);
            sums[i]   = vec_fma(value, value, sums[i]);
        }
        total += vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    EACH_VECTOR(count, total += vec_sum(X * X));
    return total;
}

INLINE float vec_largest(vec x) {
    float largest = x[0];
    for (size_t i = 1; i < LANES; i++)
        largest = x[i] > largest ? x[i] : largest;
    return largest;
}

static float abs_max(const float *x, size_t count) {
    vec largest = {0};
    EACH_VECTOR(count, {
        vec magnitude = vec_abs(X);
        largest       = vec_max(largest, vec_select(magnitude < INFINITY, magnitude, vec_set(INFINITY)));
    });
    return vec_largest(largest);
}

static void softmax(float *out, size_t count) {
    const float *x       = out;
    vec          largest = vec_set(-INFINITY);
    EACH_VECTOR(count, largest = vec_max(largest, vec_select(vec_iota() < (float)n, X, largest)));
    float shift = vec_largest(largest);
    GIVE(vec_exp(X - shift));
    float inverse = 1 / sum(x, count);
    GIVE(X * inverse);
}

#undef X

#undef GIVE

static void log_sum_exp(float *out, ag__rows x, size_t n_rows, size_t n_cols) {
    enum { TILE_COLS = 512 };
    for (size_t first = 0; first < n_cols;
         first += TILE_COLS, x = ag__rows_from(x, 0, TILE_COLS * (first < n_cols))) {
        size_t count = ag__min(TILE_COLS, n_cols - first);
        vec    largest[TILE_COLS / LANES], total[TILE_COLS / LANES];
        for (size_t v = 0; v < TILE_COLS / LANES; v++)
            largest[v] = vec_set(-0x1p127f), total[v] = vec_set(0);
        for (size_t row = 0; row < n_rows; row++)
            EACH_VECTOR(count, largest[at / LANES] = vec_max(largest[at / LANES], vec_read(x, row, at, n)));
        for (size_t row = 0; row < n_rows; row++)
            EACH_VECTOR(count, total[at / LANES] += vec_exp(vec_read(x, row, at, n) - largest[at / LANES]));
        for (size_t col = 0; col < count; col++)
            out[first + col] = largest[col / LANES][col % LANES] + logf(total[col / LANES][col % LANES]);
    }
}

static void scaled_exp(ag__rows out, ag__rows x, const float *shift, const float *factor, size_t n_rows,
                       size_t n_cols) {
    for (size_t row = 0; row < n_rows; row++)
        EACH_VECTOR(n_cols, {
            vec power_of_e = vec_exp(vec_read(x, row, at, n) - vec_get(shift + at, n));
            vec_write(out, row, at, n, power_of_e * vec_get(factor + at, n));
        });
}
