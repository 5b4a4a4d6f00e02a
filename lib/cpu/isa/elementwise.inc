/* The interpreter of element-wise programs. An instruction works on a block of a row, which is long enough to
 * repay its decoding. A block is padded to whole groups of vectors. Lanes past the end are computed, and
 * never stored. Whole groups of fp32 are read and written where they lie. Anything else goes through a
 * register. */

enum { BLOCK_ELEMENTS = AG__REGISTER_BYTES / sizeof(float), BLOCK_VECTORS = BLOCK_ELEMENTS / LANES };
enum { GROUP_VECTORS = 4, GROUP_ELEMENTS = GROUP_VECTORS * LANES };

/* A vector at any address of an fp32. */
typedef vec loose_vec __attribute__((aligned(4), may_alias));

/* Each vector of a block of `count` elements. */
#define EACH_OF_BLOCK                                                     \
    for (size_t group = 0; group * LANES < count; group += GROUP_VECTORS) \
        UNROLL                                                            \
    for (size_t in_group = 0, v = group; in_group < GROUP_VECTORS; in_group++, v++)

static void load_any(vec *to, const ag__strided *from, const char *first, size_t count) {
    size_t bytes = ag__dtype_bytes(from->rows.dtype);
    float *lanes = (float *)to;
    if (from->step_bytes == 0) {
        float         number = from->rows.dtype == AG__I32 ? ag__dtype_get(first, AG__I32, 0)
                                                           : vec_load(first, from->rows.dtype, 1)[0];
        EACH_OF_BLOCK to[v]  = vec_set(number);
        return;
    }
    for (size_t v = count / LANES; v * LANES < ag__round_up(count, GROUP_ELEMENTS); v++)
        to[v] = vec_set(1); /* no op is slow on it */
    if (from->step_bytes == bytes)
        convert(lanes, AG__F32, first, from->rows.dtype, count);
    else
        for (size_t i = 0; i < count; i++)
            lanes[i] = ag__dtype_get(first + i * from->step_bytes, from->rows.dtype, 0);
}

static void store_any(const ag__strided *to, char *first, const loose_vec *from, size_t count) {
    vec sums[BLOCK_VECTORS];
    if (to->adds) {
        load_any(sums, to, first, count);
        EACH_OF_BLOCK sums[v] += from[v];
        from = sums;
    }
    if (to->step_bytes == ag__dtype_bytes(to->rows.dtype))
        convert(first, to->rows.dtype, from, AG__F32, count);
    else
        for (size_t i = 0; i < count; i++)
            ag__dtype_set(first + i * to->step_bytes, to->rows.dtype, 0, from[i / LANES][i % LANES]);
}

INLINE bool is_whole_block(const ag__strided *operand, ag__dtype dtype, size_t count) {
    return count % GROUP_ELEMENTS == 0 && operand->rows.dtype == dtype &&
           operand->step_bytes == ag__dtype_bytes(dtype) && !operand->adds;
}

INLINE char *block_at(const ag__strided *operand, size_t row, size_t col) {
    return operand->rows.data + row * operand->rows.pitch_bytes + col * operand->step_bytes;
}

/* Into the L1 cache. */
INLINE void prefetch_next_row(const ag__strided *operand, const char *first, size_t size_bytes) {
    for (size_t line = 0; line < size_bytes; line += AG__LINE_BYTES)
        __builtin_prefetch(first + operand->rows.pitch_bytes + line);
}

/* Returns where the block is. */
INLINE const loose_vec *load_block(vec *to, const ag__strided *from, size_t row, size_t col, size_t count) {
    const char *first = block_at(from, row, col);
    if (is_whole_block(from, AG__F32, count)) {
        prefetch_next_row(from, first, 4 * count);
        return (const void *)first;
    }
    if (is_whole_block(from, AG__BF16, count)) {
        prefetch_next_row(from, first, 2 * count);
        EACH_OF_BLOCK to[v] = vec_load(first + v * LANES * 2, AG__BF16, LANES);
    } else {
        load_any(to, from, first, count);
    }
    return to;
}

INLINE void store_block(const ag__strided *to, char *first, const loose_vec *from, size_t count) {
    if (is_whole_block(to, AG__BF16, count)) {
        EACH_OF_BLOCK vec_store(first + v * LANES * 2, AG__BF16, LANES, from[v]);
    } else if (is_whole_block(to, AG__F32, count)) {
        EACH_OF_BLOCK vec_store(first + v * LANES * 4, AG__F32, LANES, from[v]);
    } else {
        store_any(to, first, from, count);
    }
}

#define GIVE(value)                     \
    do {                                \
        EACH_OF_BLOCK out[v] = (value); \
    } while (0)

static void power(loose_vec *restrict out, const loose_vec *x, float exponent, size_t count) {
    if (exponent == 1)
        GIVE(x[v]);
    else if (exponent == 2)
        GIVE(x[v] * x[v]);
    else if (exponent == 3)
        GIVE(x[v] * x[v] * x[v]);
    else if (exponent == -1)
        GIVE(1.0f / x[v]);
    else if (exponent == 0.5f)
        GIVE(vec_sqrt(x[v]));
    else if (exponent == -0.5f)
        GIVE(1.0f / vec_sqrt(x[v]));
    else
        for (size_t i = 0; i < ag__round_up(count, GROUP_ELEMENTS); i++)
            out[i / LANES][i % LANES] = powf(x[i / LANES][i % LANES], exponent);
}

/* The normal distribution's CDF, plus x times its density. */
INLINE vec gelu_slope(vec x) {
    return vec_fma(x * 0.39894228f, vec_gaussian(x), vec_normal_cdf(x));
}

/* (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 is sigmoid(x (GELU_LINEAR + GELU_CUBIC x^2)). */
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC 0.0713548163f

INLINE vec gelu_tanh_gate(vec x) {
    return vec_sigmoid(x * vec_fma(x * x, vec_set(GELU_CUBIC), vec_set(GELU_LINEAR)));
}

INLINE vec gelu_tanh_slope(vec x) {
    vec s = gelu_tanh_gate(x);
    return vec_fma(x * s * (1.0f - s), vec_fma(x * x, vec_set(3 * GELU_CUBIC), vec_set(GELU_LINEAR)), s);
}

INLINE void compute_block(const ag__instruction *op, loose_vec *restrict out, const loose_vec *x,
                          const loose_vec *y, const loose_vec *z, size_t count) {
    switch (op->code) {
    case AG__OP_ADD: GIVE(x[v] + y[v]); break;
    case AG__OP_SUB: GIVE(x[v] - y[v]); break;
    case AG__OP_MUL:
    case AG__OP_SILU: GIVE(x[v] * y[v]); break;
    case AG__OP_DIV: GIVE(x[v] / y[v]); break;
    case AG__OP_POW: power(out, x, op->number, count); break;
    case AG__OP_EXP: GIVE(vec_exp(x[v])); break;
    case AG__OP_SIGMOID: GIVE(vec_sigmoid(x[v])); break;
    case AG__OP_TANH: GIVE(vec_tanh(x[v])); break;
    case AG__OP_SILU_SLOPE: GIVE(vec_fma(x[v] * y[v], 1.0f - y[v], y[v])); break;
    case AG__OP_RELU: GIVE(vec_where_less(x[v], 0, 0, x[v])); break;
    case AG__OP_ABS: GIVE(vec_abs(x[v])); break;
    case AG__OP_MAXIMUM: GIVE(vec_maximum(x[v], y[v])); break;
    case AG__OP_MINIMUM: GIVE(vec_minimum(x[v], y[v])); break;
    case AG__OP_CLAMP: GIVE(vec_minimum(vec_maximum(x[v], y[v]), z[v])); break;
    case AG__OP_SELECT: GIVE(vec_select(x[v] > 0, y[v], z[v])); break;
    case AG__OP_LOG: GIVE(vec_log(x[v])); break;
    case AG__OP_GELU: GIVE(x[v] * vec_normal_cdf(x[v])); break;
    case AG__OP_GELU_SLOPE: GIVE(gelu_slope(x[v])); break;
    case AG__OP_GELU_TANH: GIVE(x[v] * gelu_tanh_gate(x[v])); break;
    case AG__OP_GELU_TANH_SLOPE: GIVE(gelu_tanh_slope(x[v])); break;
    default: GIVE(x[v]); break;
    }
}

static void elementwise(const ag__instruction *code, size_t length, const ag__strided *operands,
                        size_t n_rows, size_t n_cols, void *workspace) {
    vec(*registers)[BLOCK_VECTORS] = workspace;
    const loose_vec *values[UINT8_MAX + 1];
    values[0] = registers[0]; /* which stands for an operand that an op does not have */
    for (size_t row = 0; row < n_rows; row++)
        for (size_t col = 0; col < n_cols; col += BLOCK_ELEMENTS) {
            size_t count = ag__min(BLOCK_ELEMENTS, n_cols - col);
            for (size_t i = 0; i < length; i++) {
                const ag__instruction *op    = &code[i];
                const ag__strided     *to    = op->stored_in >= 0 ? &operands[op->stored_in] : NULL;
                void                  *place = to ? block_at(to, row, col) : NULL;
                if (op->code == AG__OP_INPUT) {
                    values[i] = load_block(registers[i], &operands[op->x], row, col, count);
                } else {
                    loose_vec *out = to && is_whole_block(to, AG__F32, count) ? place : registers[i];
                    compute_block(op, out, values[op->x], values[op->y], values[op->z], count);
                    values[i] = out;
                }
                if (to && values[i] != place) store_block(to, place, values[i], count);
            }
        }
}

#undef GIVE
