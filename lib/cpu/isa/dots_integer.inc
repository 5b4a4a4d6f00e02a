/* Weights in blocks times a few columns, which are rounded to int8 with a scale for each group.
 *
 *   sum of w x  =  sum over groups of  w.scale x.scale (w.integers . x.integers)  +  w.offset sum(x)
 *
 * The work goes eight groups at a time, so that their factors fill a vector. */

enum { STEP = SUPERBLOCK_GROUPS, STEP_PIECES = STEP / PIECE_LANES };

/* A step of one column. Groups past its end are zeros. */
typedef struct rounded_step {
    piece        integers[STEP][N_PIECES];
    piece_floats scales[STEP_PIECES], sums[STEP_PIECES];
} rounded_step;

static size_t count_steps(size_t k) {
    return ag__ceil_div(k, STEP * GROUP);
}

/* The steps of each column in turn, and then room for the columns in fp32. */
static size_t integer_dots_packed_bytes(size_t k, size_t n) {
    return n * (count_steps(k) * sizeof(rounded_step) + k * sizeof(float));
}

static void round_group(rounded_step *to, size_t g, const float *from) {
    enum { COUNT = GROUP / PIECE_LANES };
    piece_floats x[COUNT], total       = {0};
    piece_ints   integers[COUNT], most = {0};
    UNROLL
    for (size_t i = 0; i < COUNT; i++) {
        x[i]                 = (piece_floats)piece_load(from + i * PIECE_LANES);
        piece_ints magnitude = (piece_ints)x[i] & 0x7fffffff, is_larger = magnitude > most;
        most = (is_larger & magnitude) | (~is_larger & most);
    }
    float largest = ag__bits_float((uint32_t)piece_largest(most)), scale = largest / 127;
    bool  is_usual = largest > TOO_SMALL && largest < INFINITY;
    UNROLL
    for (size_t i = 0; i < COUNT; i++) {
        piece_floats shifted = is_usual ? x[i] * (127 / largest) + ROUND_OFF : piece_set(ROUND_OFF);
        integers[i]          = (piece_ints)shifted - (piece_ints)piece_set(ROUND_OFF);
        total += shifted - ROUND_OFF;
    }
    UNROLL
    for (size_t i = 0; i < N_PIECES; i++)
        to->integers[g][i] = piece_narrow(integers + 4 * i);
    to->scales[g / PIECE_LANES][g % PIECE_LANES] = scale;
    to->sums[g / PIECE_LANES][g % PIECE_LANES]   = scale * piece_sum(total);
}

static void integer_dots_pack(void *to, ag__rows from, size_t k, size_t n) {
    rounded_step *steps   = to;
    size_t        n_steps = count_steps(k);
    ag__rows      columns = {(char *)(steps + n * n_steps), k * sizeof(float), AG__F32};
    if (n == 1 && from.dtype == AG__F32 && from.pitch_bytes == sizeof(float))
        columns.data = from.data;
    else
        as_columns(columns, from, k, n);
    for (size_t col = 0; col < n; col++, steps += n_steps) {
        steps[n_steps - 1] = (rounded_step){0};
        for (size_t g = 0; g < k / GROUP; g++)
            round_group(&steps[g / STEP], g % STEP,
                        (const float *)(void *)ag__element(columns, col, g * GROUP));
    }
}

/* ---- A step's factors: those of factors_of, in vectors ---- */

typedef struct step_factors {
    piece_floats scales[2][STEP_PIECES], offsets[STEP_PIECES]; /* the second scales are Q6_K's alone */
} step_factors;

/* One fp16 number from each of some blocks. The last of `n_blocks` stands in for those past it. */
INLINE piece_floats gather_f16(ag__block_format format, const char *numbers, size_t first, size_t n_blocks) {
    piece_halves halves = {0};
    UNROLL
    for (size_t i = 0; i < PIECE_LANES; i++)
        halves[i] = *(const uint16_t *)block_of(format, numbers, ag__min(first + i, n_blocks - 1));
    return piece_from_f16(halves);
}

INLINE void small_block_factors(ag__block_format format, step_factors *f, const char *blocks,
                                size_t n_blocks) {
    UNROLL
    for (size_t i = 0; i < STEP_PIECES; i++) {
        f->scales[0][i] = gather_f16(format, blocks, i * PIECE_LANES, n_blocks);
        f->offsets[i]   = f->scales[0][i] * offset_in_scales(format);
        if (stores_offsets(format))
            f->offsets[i] += gather_f16(format, blocks + 2, i * PIECE_LANES, n_blocks);
    }
}

/* ag__k_group, on four groups at a time. */
INLINE void k_block_factors(step_factors *f, const ag__q4_k *block) {
    uint32_t words[3];
    memcpy(words, block->groups, sizeof words);
    uint64_t scales =
        (words[0] & 0x3f3f3f3f) | (uint64_t)((words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030)) << 32;
    uint64_t mins = (words[1] & 0x3f3f3f3f) |
                    (uint64_t)((words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030)) << 32;
    UNROLL
    for (size_t i = 0; i < STEP_PIECES; i++) {
        f->scales[0][i] = piece_from_i8((const char *)&scales + i * PIECE_LANES) * f16_to_float(block->scale);
        f->offsets[i] =
            piece_from_i8((const char *)&mins + i * PIECE_LANES) * -f16_to_float(block->min_scale);
    }
}

/* A lane gets both of its group's scales, and shifts give each its sign. */
INLINE void q6_k_factors(step_factors *f, const ag__q6_k *block) {
    typedef uint32_t piece_bits __attribute__((vector_size(PIECE_BYTES)));
    UNROLL
    for (size_t i = 0; i < STEP_PIECES; i++) {
        piece_halves both;
        memcpy(&both, block->group_scales + 2 * i * PIECE_LANES, sizeof both);
        UNROLL
        for (size_t half = 0; half < 2; half++) {
            piece_ints scales =
                (piece_ints)(__builtin_convertvector(both, piece_bits) << (24 - 8 * half)) >> 24;
            f->scales[half][i] = __builtin_convertvector(scales, piece_floats) * f16_to_float(block->scale);
        }
    }
}

INLINE void find_step_factors(ag__block_format format, step_factors *f, const char *blocks, size_t n_groups) {
    if (format == AG__Q6_K)
        q6_k_factors(f, (const void *)blocks);
    else if (groups_in_block(format) > 1)
        k_block_factors(f, (const void *)blocks);
    else if (n_groups == STEP)
        small_block_factors(format, f, blocks, STEP);
    else
        small_block_factors(format, f, blocks, n_groups);
}

/* ---- The products ---- */

INLINE piece_floats add_scaled(piece_ints dots, piece_floats scale, piece_floats sums) {
    return piece_fma(__builtin_convertvector(dots, piece_floats), scale, sums);
}

/* Adds a group's product. Its scale is scales[0], and that of a second half is scales[STEP]. */
INLINE piece_floats add_group(ag__block_format format, const piece *w, const piece *x, const float *scales,
                              piece_floats sums) {
    const bool   is_signed = has_signed_integers(format);
    piece_ints   dots      = piece_dot(is_signed, w[0], x[0], (piece_ints){0});
    piece_floats scale     = piece_set(scales[0]);
#if PIECE_BYTES == 16
    if (format == AG__Q6_K)
        sums = add_scaled(dots, scale, sums), scale = piece_set(scales[STEP]), dots = (piece_ints){0};
    dots = piece_dot(is_signed, w[1], x[1], dots);
#else
    if (format == AG__Q6_K)
        scale = __builtin_shufflevector(scale, piece_set(scales[STEP]), 0, 1, 2, 3, 12, 13, 14, 15);
#endif
    return add_scaled(dots, scale, sums);
}

/* One row times `n_cols` columns. There are always DOT_COLS sums, so that none waits for its last addition.
 */
INLINE void integer_dot_row(ag__block_format format, const ag__dots *d, size_t row, size_t col,
                            const size_t n_cols) {
    const size_t n_steps               = count_steps(d->k),
                 step_bytes            = STEP / groups_in_block(format) * ag__block_bytes(format);
    const rounded_step *x              = (const rounded_step *)d->b + col * n_steps;
    const char         *blocks         = d->a.rows.data + row * d->a.rows.pitch_bytes;
    const size_t        n_scales       = format == AG__Q6_K ? 2 : 1;
    piece_floats        sums[DOT_COLS] = {{0}};
    for (size_t n_left = d->k / GROUP, n_groups; n_left > 0; n_left -= n_groups, blocks += step_bytes, x++) {
        n_groups = groups_in_block(format) > 1 ? STEP : ag__min(n_left, STEP);
        UNROLL
        for (size_t line = 0; line < step_bytes; line += AG__LINE_BYTES)
            __builtin_prefetch(blocks + line + AG__STREAM_AHEAD_BYTES);

        step_factors f;
        float        scales[DOT_COLS][2 * STEP];
        find_step_factors(format, &f, blocks, n_groups);
        UNROLL
        for (size_t j = 0; j < n_cols; j++)
            UNROLL
        for (size_t i = 0; i < STEP_PIECES; i++) {
            UNROLL
            for (size_t half = 0; half < n_scales; half++) {
                piece_floats both = f.scales[half][i] * x[j * n_steps].scales[i];
                memcpy(&scales[j][half * STEP + i * PIECE_LANES], &both, sizeof both);
            }
            if (has_offsets(format)) sums[j] = piece_fma(f.offsets[i], x[j * n_steps].sums[i], sums[j]);
        }
        __asm__("" : "+m"(scales)); /* a broadcast from memory costs less than one from a register */

        UNROLL
        for (size_t g = 0; g < STEP; g++) {
            if (g == n_groups) break;
            piece w[N_PIECES];
            UNROLL
            for (size_t i = 0; i < N_PIECES; i++)
                w[i] = integers_of(format, blocks, g, i);
            UNROLL
            for (size_t j = 0; j < n_cols; j++) {
                size_t turn = (g * n_cols + j) % DOT_COLS;
                sums[turn]  = add_group(format, w, x[j * n_steps].integers[g], &scales[j][g], sums[turn]);
            }
        }
    }
    float totals[DOT_COLS];
    if (n_cols == 1) sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLL
    for (size_t j = 0; j < n_cols; j++)
        totals[j] = piece_sum(sums[j]);
    store_dots(d->c, d->addend, row, col, n_cols, totals);
}

INLINE void integer_dots_of(ag__block_format format, const ag__dots *given) {
    const ag__dots d = *given;
    for (size_t row = 0; row < d.m; row++) {
        size_t col = 0;
        for (; col + DOT_COLS <= d.n; col += DOT_COLS)
            integer_dot_row(format, &d, row, col, DOT_COLS);
        for (; col < d.n; col++)
            integer_dot_row(format, &d, row, col, 1);
    }
}

static void integer_dots_multiply(const ag__dots *d) {
    FOR_FORMAT(d->a.format, integer_dots_of, d);
}

static const ag__dots_isa dots_integer = {integer_dots_packed_bytes, integer_dots_pack,
                                          integer_dots_multiply};
