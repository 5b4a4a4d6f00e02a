/* What every set builds from its vec_*.h: loads and stores of any type and length, and functions. */
#include <math.h>

/* Runs the statement for each vector of an array: it starts at element `at` and has `n` elements. The
 * whole vectors get a loop of their own, in which the length is a constant. */
#define EACH_VECTOR(count, ...)                      \
    do {                                             \
        size_t at = 0;                               \
        for (; at + LANES <= (count); at += LANES) { \
            const size_t n = LANES;                  \
            __VA_ARGS__;                             \
        }                                            \
        if (at < (count)) {                          \
            const size_t n = (count)-at;             \
            __VA_ARGS__;                             \
        }                                            \
    } while (0)

#ifndef VEC_HAS_PARTIAL_LOADS
INLINE vec vec_load_bytes(const void *from, size_t n_bytes) {
    vec x = {0};
    memcpy(&x, from, n_bytes);
    return x;
}

INLINE void vec_store_bytes(void *to, vec x, size_t n_bytes) {
    memcpy(to, &x, n_bytes);
}
#endif

/* The first n elements, and zeros. */
INLINE vec vec_load(const void *from, ag__dtype dtype, size_t n) {
    vec x;
    if (n < LANES) {
        x    = vec_load_bytes(from, n * ag__dtype_bytes(dtype));
        from = &x;
    }
    if (dtype == AG__BF16) return vec_load_bf16(from);
    if (dtype == AG__F16) return vec_load_f16(from);
    if (n >= LANES) memcpy(&x, from, sizeof x);
    return x;
}

INLINE void vec_store(void *to, ag__dtype dtype, size_t n, vec x) {
    vec   narrowed = x;
    void *target   = n < LANES ? &narrowed : to;
    if (dtype == AG__BF16)
        vec_store_bf16(target, x);
    else if (dtype == AG__F16)
        vec_store_f16(target, x);
    else
        memcpy(target, &x, sizeof x);
    if (n < LANES) vec_store_bytes(to, narrowed, n * ag__dtype_bytes(dtype));
}

INLINE vec vec_load_i8(const void *from) {
    return __builtin_convertvector(vec_load_int8(from), vec);
}

INLINE vec vec_get(const float *from, size_t n) {
    return vec_load(from, AG__F32, n);
}

INLINE void vec_put(float *to, size_t n, vec x) {
    vec_store(to, AG__F32, n, x);
}

INLINE vec vec_read(ag__rows rows, size_t row, size_t col, size_t n) {
    return vec_load(ag__element(rows, row, col), rows.dtype, n);
}

INLINE void vec_write(ag__rows rows, size_t row, size_t col, size_t n, vec x) {
    vec_store(ag__element(rows, row, col), rows.dtype, n, x);
}

/* With a constant dtype, the loads and stores of an inlined loop lose their branches. */
INLINE ag__rows typed(ag__rows rows, ag__dtype dtype) {
    rows.dtype = dtype;
    return rows;
}

/* 0, 1, 2, ... */
INLINE vec vec_iota(void) {
    static const float INDICES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_get(INDICES, LANES);
}

#ifndef VEC_HAS_TRANSPOSE
/* Each round of zips moves one bit of the row index into the column index. */
INLINE void vec_transpose(vec rows[LANES]) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLL
        for (size_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i]     = vec_zip_low(rows[i], rows[i + LANES / 2]);
            zipped[2 * i + 1] = vec_zip_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}
#endif

#ifndef VEC_HAS_MASKS
/* x < bound ? value : otherwise */
INLINE vec vec_where_less(vec x, float bound, float value, vec otherwise) {
    return vec_select(x < bound, vec_set(value), otherwise);
}
#endif

/* e^x = 2^n e^r with |r| <= ln(2) / 2, by Taylor's series to r^6: within 2.5e-7. x is from -87.3 to 89, and
 * from 88.4 on the result is infinite. */
INLINE vec vec_exp_in_range(vec x) {
    const vec round_off = vec_set(0x1.8p23f); /* beside it, a float's last bit is worth 1 */
    vec       shifted   = vec_fma(x, vec_set(1.44269504f), round_off);
    vec       n         = shifted - round_off;
    vec       r         = vec_fma(n, vec_set(-0.693359375f), x); /* ln 2 in two parts; the first is exact */
    r                   = vec_fma(n, vec_set(2.12194440e-4f), r);

    /* In pairs of terms, which wait less for each other than Horner's do. */
    vec r2     = r * r;
    vec high   = vec_fma(r2, vec_set(1.0f / 720), vec_fma(r, vec_set(1.0f / 120), vec_set(1.0f / 24)));
    vec series = vec_fma(vec_fma(high, r2, vec_fma(r, vec_set(1.0f / 6), vec_set(0.5f))), r2, r + 1.0f);
    return series * (vec)(((uvec)shifted + 127) << 23);
}

/* It is 0 below -87.3, where fp32 turns subnormal and slow, and infinite above 88.3. */
INLINE vec vec_exp(vec x) {
    return vec_where_less(x, -87.3f, 0, vec_where_less(vec_set(88.3f) - x, 0, INFINITY, vec_exp_in_range(x)));
}

/* On every set, vec_max and vec_min pass a NaN on if it is the second operand. */
INLINE vec vec_sigmoid(vec x) {
    vec exponent = vec_max(vec_set(-80), vec_min(vec_set(89), -x));
    return 1.0f / (1.0f + vec_exp_in_range(exponent));
}

/* Near 0, where 2 sigmoid(2x) - 1 cancels, Taylor's series takes over. */
INLINE vec vec_tanh(vec x) {
    vec x2     = x * x;
    vec series = vec_fma(x2, vec_set(-17.0f / 315), vec_set(2.0f / 15));
    series     = vec_fma(vec_fma(series, x2, vec_set(-1.0f / 3)), x2, vec_set(1));
    return vec_select(x2 < 0.0625f, series * x, 2.0f * vec_sigmoid(x + x) - 1.0f);
}

INLINE vec vec_abs(vec x) {
    return (vec)((ivec)x & 0x7fffffff);
}

INLINE ivec vec_is_nan(vec x) {
    return (ivec)vec_abs(x) > 0x7f800000;
}

/* Unlike vec_max, these give NaN if either operand is NaN. */
INLINE vec vec_maximum(vec a, vec b) {
    return vec_select((a > b) | vec_is_nan(a), a, b);
}

INLINE vec vec_minimum(vec a, vec b) {
    return vec_select((a < b) | vec_is_nan(a), a, b);
}

/* x = 2^n m with m between sqrt(1/2) and sqrt(2). With s = (m - 1) / (m + 1), ln m = 2 atanh(s), which
 * Taylor's series to s^9 gives within 3e-9. */
INLINE vec vec_log(vec x) {
    ivec is_subnormal = x < 0x1p-126f;
    uvec bits         = (uvec)vec_select(is_subnormal, x * 0x1p23f, x);
    ivec exponent     = (ivec)(bits - 0x3f3504f3) >> 23; /* the constant is sqrt(1/2) */
    vec  m            = (vec)(bits - ((uvec)exponent << 23));
    vec  n            = __builtin_convertvector(exponent - (is_subnormal & 23), vec);

    vec s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    vec series = vec_fma(s2, vec_set(2.0f / 9), vec_set(2.0f / 7));
    series     = vec_fma(vec_fma(series, s2, vec_set(2.0f / 5)), s2, vec_set(2.0f / 3));
    vec result = vec_fma(n, vec_set(0.693147181f), s * vec_fma(series, s2, vec_set(2)));
    vec edge   = vec_select(x == 0, vec_set(-INFINITY), vec_where_less(x, 0, NAN, x));
    return vec_select((x > 0) & (x < INFINITY), result, edge);
}

INLINE vec vec_gaussian(vec x) {
    return vec_exp(x * x * -0.5f);
}

/* The tail beyond |x| is e^(-x^2 / 2) times a polynomial in t = 1 / (1 + 0.28 |x|). The coefficients are a
 * minimax fit, within 5e-8 of the tail's own size. */
INLINE vec vec_normal_cdf(vec x) {
    static const float FIT[] = {0.0223709441f, -0.0812890523f, 0.0654159917f, 0.0259276077f, 0.0496762744f,
                                0.0936398296f, 0.100520953f,   0.112053771f,  0.111683706f};
    vec                t = 1.0f / vec_fma(vec_abs(x), vec_set(0.28f), vec_set(1)), sum = vec_set(FIT[0]);
    UNROLL
    for (size_t i = 1; i < AG__COUNT(FIT); i++)
        sum = vec_fma(sum, t, vec_set(FIT[i]));
    vec tail = sum * t * vec_gaussian(x);
    return vec_select(x < 0, tail, 1.0f - tail);
}
