/* AdamW, on fp32 arrays and on the lean ones. Both take the same step, in fp32. */

typedef struct adamw_values {
    vec weight, first, second;
} adamw_values;

INLINE adamw_values get_values(ag__adamw_arrays from, size_t at, size_t n) {
    return (adamw_values){vec_get(from.weights + at, n), vec_get(from.first + at, n),
                          vec_get(from.second + at, n)};
}

INLINE void put_values(ag__adamw_arrays to, size_t at, size_t n, adamw_values x) {
    vec_put(to.first + at, n, x.first);
    vec_put(to.second + at, n, x.second);
    vec_put(to.weights + at, n, x.weight);
}

INLINE adamw_values with_moments_updated(const ag__adamw *s, adamw_values x, vec gradient) {
    vec g    = gradient * s->gradient_scale;
    x.first  = vec_fma(x.first, vec_set(s->beta1), g * (1 - s->beta1));
    x.second = vec_fma(x.second, vec_set(s->beta2), g * g * (1 - s->beta2));
    return x;
}

INLINE adamw_values with_weight_updated(const ag__adamw *s, adamw_values x) {
    vec direction = x.first / vec_fma(vec_sqrt(x.second), vec_set(s->bias_correction), vec_set(s->epsilon));
    x.weight      = vec_fma(direction, vec_set(-s->step_size), x.weight * s->decay_factor);
    return x;
}

/* A moment that decays into the subnormal range would slow some processors down a hundredfold. */
INLINE vec flushed(vec x) {
    return vec_select(((ivec)x & 0x7f000000) == 0, vec_set(0), x);
}

static void adamw(const ag__adamw *settings, ag__adamw_arrays arrays, const float *gradient, ag__rows copy,
                  size_t count) {
    const ag__adamw s = *settings;
    EACH_VECTOR(count, {
        adamw_values x = with_moments_updated(&s, get_values(arrays, at, n), vec_get(gradient + at, n));
        x = with_weight_updated(&s, (adamw_values){x.weight, flushed(x.first), flushed(x.second)});
        put_values(arrays, at, n, x);
        if (copy.data) vec_write(copy, 0, at, n, x.weight);
    });
}

/* ---- The lean form. It is stored in checkpoints, and docs/training.md gives its bits. ----
 *
 * Every number in it is an fp32 without its last bits. Uniform noise is added to those bits before they are
 * dropped, so the number rounds up as often as its distance from the lower neighbour says (stochastic
 * rounding). The mean error is zero, and a change far below the last bit still adds up over the steps.
 *
 * The second moment v keeps 7 bits of exponent and 3 of mantissa. AdamW holds the first moment m within a few
 * times sqrt(v), so m needs little range of its own: it is counted in the power of two at or below sqrt(v).
 * An offset takes its magnitude away from zero, and that sum keeps 3 bits of exponent and 2 of mantissa. */

#define SECOND_MIN 0x1p-88f /* its root is far below AdamW's epsilon */
#define SECOND_MAX 0x1.ep39f
#define FIRST_OFFSET 0x1p-4f
#define FIRST_MAX 0x1.cp3f /* with the offset */
#define F16_MIN_NORMAL 0x1p-14f
#define SIGN_BIT 0x80000000u

enum { SECOND_DROPPED = 20, FIRST_DROPPED = 21, F16_DROPPED = 13, REMAINDER_DROPPED = 8 }; /* bits */

typedef uint16_t half_vec __attribute__((vector_size(VEC_BYTES / 2)));

/* The upper 16 bits of each lane, as they are. */
INLINE void store_upper_halves(void *to, size_t n, uvec x) {
    half_vec halves = __builtin_convertvector(x >> 16, half_vec);
    memcpy(to, &halves, n * sizeof(uint16_t));
}

/* A hash of each counter: two rounds of MurmurHash3's finalizer. The three roundings of a value take the
 * leading bits of their noise from different places in it. */
INLINE uvec noise_of(uvec counter) {
    uvec x = (counter ^ counter >> 16) * 0x85ebca6bu;
    x      = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

/* Without its last `n_dropped` bits, which the low bits of the noise decide. */
INLINE vec rounded_by(uvec noise, vec x, int n_dropped) {
    uint32_t dropped = (1u << n_dropped) - 1;
    return (vec)(((uvec)x + (noise & dropped)) & ~dropped);
}

INLINE vec at_most(vec x, float limit) {
    return vec_min(x, vec_set(limit));
}

/* The power of two at or below sqrt(v): half the exponent, rounded down. */
INLINE vec unit_of(vec second) {
    return (vec)(((uvec)second + (127u << 23)) >> 24 << 23);
}

/* Here and below, the 16 bits are in the upper half of a lane. */
INLINE uvec pack_moments(vec first, vec second, uvec noise) {
    second =
        rounded_by(noise >> 12, at_most(vec_max(second, vec_set(SECOND_MIN)), SECOND_MAX), SECOND_DROPPED);
    vec per_unit  = (vec)((254u << 23) - (uvec)unit_of(second));
    vec magnitude = at_most(vec_fma(vec_abs(first), per_unit, vec_set(FIRST_OFFSET)), FIRST_MAX);
    magnitude     = rounded_by(noise >> 1, magnitude, FIRST_DROPPED);
    return ((uvec)second - ag__float_bits(SECOND_MIN)) << (22 - SECOND_DROPPED) |
           ((uvec)first & SIGN_BIT) >> 10 |
           ((uvec)magnitude - ag__float_bits(FIRST_OFFSET)) >> (FIRST_DROPPED - 16);
}

INLINE void unpack_moments(uvec bits, adamw_values *x) {
    x->second     = (vec)((bits >> 22 << SECOND_DROPPED) + ag__float_bits(SECOND_MIN));
    vec magnitude = (vec)(((bits & 0x1f0000) << (FIRST_DROPPED - 16)) + ag__float_bits(FIRST_OFFSET));
    x->first      = (vec)((uvec)((magnitude - FIRST_OFFSET) * unit_of(x->second)) | (bits << 10 & SIGN_BIT));
}

/* Below its normal range fp16 has evenly spaced values, as it has in the lowest normal binade. */
INLINE vec rounded_to_f16(uvec noise, vec x) {
    uvec offset = ((uvec)x & SIGN_BIT) | ag__float_bits(F16_MIN_NORMAL);
    offset &= (uvec)(vec_abs(x) < F16_MIN_NORMAL);
    return rounded_by(noise, x + (vec)offset, F16_DROPPED) - (vec)offset;
}

/* `dtype` is the weights', as a constant. */
INLINE adamw_values load_lean(ag__lean_arrays from, ag__dtype dtype, size_t at, size_t n) {
    adamw_values x = {.weight = vec_load(from.weights + at, dtype, n)};
    unpack_moments((uvec)vec_load(from.moments + at, AG__BF16, n), &x);
    if (dtype == AG__F16) return x;
    int8_t remainders[LANES] = {0};
    memcpy(remainders, from.remainders + at, n);
    /* A zero that was written from outside must not borrow from its sign. */
    ivec remainder = vec_load_int8(remainders) & (x.weight != 0);
    x.weight       = (vec)((uvec)x.weight + ((uvec)remainder << REMAINDER_DROPPED));
    return x;
}

INLINE uvec noise_at(ag__lean_arrays to, size_t at) {
    return noise_of((uvec) __builtin_convertvector(vec_iota(), ivec) + (to.seed + (uint32_t)at));
}

INLINE void store_moments(ag__lean_arrays to, size_t at, size_t n, adamw_values x, uvec noise) {
    store_upper_halves(to.moments + at, n, pack_moments(x.first, x.second, noise));
}

/* Returns the weights as the kernels will read them. */
INLINE vec store_weights(ag__lean_arrays to, ag__dtype dtype, size_t at, size_t n, vec weight, uvec noise) {
    if (dtype == AG__F16) {
        weight = rounded_to_f16(noise, weight);
        vec_store(to.weights + at, AG__F16, n, weight);
        return weight;
    }
    uvec   bits = (uvec)rounded_by(noise, weight, REMAINDER_DROPPED), nearest = (bits + 0x8000) & 0xffff0000;
    int8_t remainders[LANES];
    vec_store_int8(remainders, (ivec)(bits - nearest) >> REMAINDER_DROPPED);
    memcpy(to.remainders + at, remainders, n);
    store_upper_halves(to.weights + at, n, nearest);
    return (vec)nearest;
}

enum { LEAN_BLOCK = 128 };

/* In one loop, each value would wait on a chain of some hundred cycles, and the constants would not fit in
 * the registers. So a block goes through short loops. */
INLINE void lean_adamw_as(const ag__adamw s, ag__lean_arrays arrays, ag__dtype dtype, const float *gradient,
                          ag__rows copy, size_t total) {
    adamw_values x[LEAN_BLOCK / LANES];
    uvec         noise[LEAN_BLOCK / LANES];
    for (size_t first = 0; first < total; first += LEAN_BLOCK) {
        size_t count = ag__min(LEAN_BLOCK, total - first);
        EACH_VECTOR(count, x[at / LANES] = with_moments_updated(&s, load_lean(arrays, dtype, first + at, n),
                                                                vec_get(gradient + first + at, n)));
        EACH_VECTOR(count, {
            (void)n;
            x[at / LANES].weight = with_weight_updated(&s, x[at / LANES]).weight;
            noise[at / LANES]    = noise_at(arrays, first + at);
        });
        EACH_VECTOR(count, {
            vec weight = store_weights(arrays, dtype, first + at, n, x[at / LANES].weight, noise[at / LANES]);
            if (copy.data) vec_write(copy, 0, first + at, n, weight);
        });
        EACH_VECTOR(count, store_moments(arrays, first + at, n, x[at / LANES], noise[at / LANES]));
    }
}

static void lean_adamw(const ag__adamw *settings, ag__lean_arrays arrays, const float *gradient,
                       ag__rows copy, size_t count) {
    if (arrays.dtype == AG__F16)
        lean_adamw_as(*settings, arrays, AG__F16, gradient, copy, count);
    else
        lean_adamw_as(*settings, arrays, AG__BF16, gradient, copy, count);
}

static void lean_pack(ag__lean_arrays to, ag__adamw_arrays from, size_t count) {
    EACH_VECTOR(count, {
        adamw_values x = get_values(from, at, n);
        store_weights(to, to.dtype, at, n, x.weight, noise_at(to, at));
        store_moments(to, at, n, x, noise_at(to, at));
    });
}

static void lean_unpack(ag__adamw_arrays to, ag__lean_arrays from, size_t count) {
    EACH_VECTOR(count, put_values(to, at, n, load_lean(from, from.dtype, at, n)));
}

#undef SECOND_MIN
#undef SECOND_MAX
#undef FIRST_OFFSET
#undef FIRST_MAX
#undef F16_MIN_NORMAL
#undef SIGN_BIT
