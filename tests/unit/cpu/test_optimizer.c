/* AdamW's loops on each instruction set: the lean form's bits, that its rounding has no bias, and both forms
 * against AdamW in double precision. */
#include "support/support.h"

#include "base/random.h"
#include "cpu/cpu.h"

#include <math.h>
#include <stdlib.h>

enum { COUNT = 1021, GUARD = 19 }; /* values; the first fills no set's vectors */

static const ag__dtype LEAN_DTYPES[] = {AG__BF16, AG__F16};

typedef struct lean {
    uint16_t weights[COUNT + GUARD], moments[COUNT + GUARD];
    int8_t   remainders[COUNT + GUARD];
} lean;

typedef struct plain {
    float weights[COUNT], first[COUNT], second[COUNT];
} plain;

static ag__lean_arrays lean_from(lean *l, ag__dtype dtype, size_t first, uint64_t step) {
    return (ag__lean_arrays){dtype, l->weights + first, l->moments + first,
                             dtype == AG__BF16 ? l->remainders + first : NULL,
                             (uint32_t)(ag__hash_word(1, step) + first)};
}

static ag__adamw_arrays arrays_of(plain *p) {
    return (ag__adamw_arrays){p->weights, p->first, p->second};
}

static plain filled(float weight, float first, float second) {
    plain p;
    for (size_t i = 0; i < COUNT; i++)
        p.weights[i] = weight, p.first[i] = first, p.second[i] = second;
    return p;
}

static plain unpacked(const ag__isa *isa, lean *l, ag__dtype dtype) {
    plain p;
    isa->lean_unpack(arrays_of(&p), lean_from(l, dtype, 0, 0), COUNT);
    return p;
}

static void on_each_isa(void (*check)(const ag__isa *isa, ag__dtype dtype)) {
    for (size_t i = 0; ag__cpu_isa_at(i); i++) {
        ag__cpu *cpu;
        assert_ok(ag__cpu_create(ag__cpu_isa_at(i), 1, &cpu));
        for (size_t j = 0; j < AG__COUNT(LEAN_DTYPES); j++)
            check(cpu->isa, LEAN_DTYPES[j]);
        ag__cpu_destroy(cpu);
    }
}

#define ON_EACH_ISA(name)                              \
    static void name##_on(const ag__isa *, ag__dtype); \
    static void name(void **state) {                   \
        (void)state;                                   \
        on_each_isa(name##_on);                        \
    }                                                  \
    static void name##_on(const ag__isa *isa, ag__dtype dtype)

/* ---- The bits, as docs/training.md gives them ---- */

static double second_of(unsigned bits) {
    return ldexp(1 + (bits >> 6 & 7) / 8.0, (int)(bits >> 9) - 88);
}

static double first_of(unsigned bits) {
    double magnitude = (ldexp(1 + (bits & 3) / 4.0, (int)(bits >> 2 & 7)) - 1) / 16;
    return ldexp(bits & 32 ? -magnitude : magnitude, (int)(bits >> 10) - 44);
}

static float weight_of(const lean *l, ag__dtype dtype, size_t i) {
    if (dtype == AG__F16) return ag__f16_to_float(l->weights[i]);
    return ag__bits_float((uint32_t)(l->weights[i] * 256 + l->remainders[i]) << 8);
}

ON_EACH_ISA(every_code_means_what_the_format_says_and_packs_to_itself) {
    uint64_t seed = 3;
    for (unsigned base = 0; base < 1 << 16; base += COUNT) {
        lean given;
        memset(&given, 0x5a, sizeof given);
        lean again = given;
        for (size_t i = 0; i < COUNT; i++) {
            given.moments[i] = (uint16_t)(base + i);
            given.weights[i] = (uint16_t)((1 + ag__random(&seed) % 0x7b00) | (ag__random(&seed) & 0x8000));
            if (dtype == AG__BF16) given.remainders[i] = (int8_t)ag__random(&seed);
        }
        plain values = unpacked(isa, &given, dtype);
        for (size_t i = 0; i < COUNT; i++)
            if (values.second[i] != second_of(given.moments[i]) ||
                values.first[i] != first_of(given.moments[i]) ||
                values.weights[i] != weight_of(&given, dtype, i))
                FAIL("%s: moments %#x and weight %#x give %a, %a and %a", isa->name, given.moments[i],
                     given.weights[i], values.first[i], values.second[i], values.weights[i]);
        isa->lean_pack(lean_from(&again, dtype, 0, base), arrays_of(&values), COUNT);
        assert_memory_equal(&again, &given, sizeof given);
    }
}

ON_EACH_ISA(values_beyond_the_range_stop_at_its_ends) {
    static const struct {
        float    first, second;
        uint16_t bits;
    } cases[] = {{0, 0, 0}, {1e-38f, 1e-40f, 0}, {1e30f, 1e38f, 0xffdf}, {-100, 1, 88 << 9 | 63}};
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        plain values = filled(0, cases[i].first, cases[i].second);
        lean  packed = {0};
        isa->lean_pack(lean_from(&packed, dtype, 0, i), arrays_of(&values), COUNT);
        for (size_t j = 0; j < COUNT; j++)
            assert_int_equal(packed.moments[j], cases[i].bits);
    }
    lean zeroed = {.remainders = {-5, 5}};
    assert_true(unpacked(isa, &zeroed, dtype).weights[0] == 0);
}

/* ---- Rounding ---- */

typedef struct tally {
    double n, sum, lowest, highest;
} tally;

static void count_in(tally *t, const float *values) {
    for (size_t i = 0; i < COUNT; i++, t->n++) {
        t->sum += values[i];
        t->lowest  = t->n > 0 ? fmin(t->lowest, values[i]) : values[i];
        t->highest = t->n > 0 ? fmax(t->highest, values[i]) : values[i];
    }
}

/* A value that lies in an interval has a deviation of at most half its width. This allows 5 of the mean's. */
static void expect_mean(const char *isa, const char *what, tally t, double expected, double widest) {
    double width = t.highest - t.lowest;
    if (width <= widest && fabs(t.sum / t.n - expected) <= 2.5 * width / sqrt(t.n) + 1e-12 * fabs(expected))
        return;
    FAIL("%s: a %s of %.9g is rounded to between %.9g and %.9g, with a mean of %.9g", isa, what, expected,
         t.lowest, t.highest, t.sum / t.n);
}

ON_EACH_ISA(rounding_has_no_bias) {
    /* Among them are fp16's subnormals, and values just below a power of two. */
    static const float cases[][3] = {{0.3f, 0.23f, 0.71f},
                                     {-0.0312493f, -3.1e-7f, 3.97e-12f},
                                     {1.3e-6f, 1e-3f, 1.01f},
                                     {-6.1e-5f, 700, 1e4f},
                                     {5e-9f, -2e-12f, 3e-21f}};
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        plain exact  = filled(cases[i][0], cases[i][1], cases[i][2]);
        tally weight = {0}, first = {0}, second = {0};
        for (size_t step = 0; step < 40; step++) {
            lean packed;
            isa->lean_pack(lean_from(&packed, dtype, 0, step), arrays_of(&exact), COUNT);
            plain rounded = unpacked(isa, &packed, dtype);
            count_in(&weight, rounded.weights);
            count_in(&first, rounded.first);
            count_in(&second, rounded.second);
        }
        double w = cases[i][0], m = cases[i][1], v = cases[i][2];
        expect_mean(isa->name, "weight", weight, w,
                    dtype == AG__BF16 ? fabs(w) * 0x1p-15 : fmax(fabs(w) * 0x1p-10, 0x1p-24));
        expect_mean(isa->name, "first moment", first, m, (fabs(m) + sqrt(v) / 16) / 2);
        expect_mean(isa->name, "second moment", second, v, v / 8);
    }
}

static ag__adamw settings_at(double rate, double beta2, double decay, size_t step) {
    return (ag__adamw){.gradient_scale  = 0.5f,
                       .beta1           = 0.9f,
                       .beta2           = (float)beta2,
                       .epsilon         = 1e-8f,
                       .decay_factor    = (float)(1 - rate * decay),
                       .step_size       = (float)(rate / (1 - pow(0.9, (double)step))),
                       .bias_correction = (float)(1 / sqrt(1 - pow(beta2, (double)step)))};
}

/* With a constant gradient each step is the learning rate. Here that is a quarter of the weight's last bit,
 * and for bf16 a 1024th of the last bit that the kernels read. Rounding to nearest would never move. A step
 * much smaller would meet the rounding of fp32 itself, in which both forms compute. */
ON_EACH_ISA(tiny_updates_add_up) {
    enum { N_STEPS = 300 };
    const double last_bit = dtype == AG__BF16 ? 0x1p-17 : 0x1p-12, rate = last_bit / 4;
    plain        start = filled(0.375f, 0, 0), gradient = filled(3e-4f, 0, 0);
    lean         state;
    isa->lean_pack(lean_from(&state, dtype, 0, 0), arrays_of(&start), COUNT);
    for (size_t step = 1; step <= N_STEPS; step++) {
        ag__adamw settings = settings_at(rate, 0.95, 0, step);
        isa->lean_adamw(&settings, lean_from(&state, dtype, 0, step), gradient.weights, (ag__rows){0}, COUNT);
    }
    plain end   = unpacked(isa, &state, dtype);
    tally moved = {0};
    count_in(&moved, end.weights);
    /* A weight makes 75 +- 7.5 moves, so the mean is good to 0.3%. The second moment's noise, of about a
     * tenth, raises the mean of its inverse root by 3/8 of that squared, 0.4%. */
    double share = (0.375 - moved.sum / moved.n) / (N_STEPS * rate);
    if (!(fabs(share - 1) < 0.02)) FAIL("%s: the weights went %g of the way", isa->name, share);
    assert_true(moved.highest < 0.375 - 30 * last_bit && moved.lowest > 0.375 - 120 * last_bit);
}

/* ---- Against double precision ---- */

typedef struct exact {
    double weight, first, second;
} exact;

static void step_exactly(exact *x, double gradient, double rate, double beta2, size_t step) {
    x->first    = 0.9 * x->first + 0.1 * gradient;
    x->second   = beta2 * x->second + (1 - beta2) * gradient * gradient;
    double mean = x->first / (1 - pow(0.9, (double)step)),
           root = sqrt(x->second / (1 - pow(beta2, (double)step)));
    x->weight -= rate * (0.1 * x->weight + mean / (root + 1e-8));
}

/* Neighbours differ in size by up to 10^12, and every fifth is mostly zero, like a rare token's row. */
static void draw_gradient(float *gradient, uint64_t *seed) {
    for (size_t i = 0; i < COUNT; i++) {
        double noise = 3.5 * (ag__random_uniform(seed) - 0.5), mean = i % 2 ? 0.2 : -0.2;
        gradient[i] =
            i % 5 == 0 && ag__random(seed) % 20 ? 0 : (float)ldexp(mean + noise, 10 - (int)(i % 41));
    }
}

/* `slope` is the share of the exact path that was gone, and `error` is relative to that path's length. */
static void expect_path(const char *isa, const plain *start, const plain *end, const exact *expected,
                        double slope_bound, double error_bound) {
    double product = 0, length = 0, error = 0;
    for (size_t i = 0; i < COUNT; i++) {
        double path = expected[i].weight - start->weights[i],
               gone = (double)end->weights[i] - start->weights[i];
        product += gone * path, length += path * path, error += (gone - path) * (gone - path);
    }
    if (!(fabs(product / length - 1) < slope_bound && sqrt(error / length) < error_bound))
        FAIL("%s: the slope is %g, and the error %g", isa, product / length, sqrt(error / length));
}

static void follow_exact_adamw(const ag__isa *isa, ag__dtype dtype, double beta2, double slope_bound,
                               double error_bound) {
    const double rate  = 1e-3;
    plain        start = filled(0.0625f, 0, 0), wide = start;
    lean         narrow;
    exact        expected[COUNT];
    float        gradient[COUNT];
    uint64_t     seed = 8;
    isa->lean_pack(lean_from(&narrow, dtype, 0, 0), arrays_of(&start), COUNT);
    for (size_t i = 0; i < COUNT; i++)
        expected[i] = (exact){.weight = start.weights[i]};
    for (size_t step = 1; step <= 300; step++) {
        ag__adamw settings = settings_at(rate, beta2, 0.1, step);
        draw_gradient(gradient, &seed);
        isa->adamw(&settings, arrays_of(&wide), gradient, (ag__rows){0}, COUNT);
        isa->lean_adamw(&settings, lean_from(&narrow, dtype, 0, step), gradient, (ag__rows){0}, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            step_exactly(&expected[i], 0.5 * gradient[i], rate, beta2, step);
    }
    plain end = unpacked(isa, &narrow, dtype);
    expect_path(isa->name, &start, &wide, expected, 1e-4, 1e-4);
    expect_path(isa->name, &start, &end, expected, slope_bound, error_bound);
}

/* Rounding the first moment is noise of about a fifth of the gradient's own, which makes a quarter of this
 * path. The second moment's noise grows towards a tenth of it with beta2 = 0.95, and a fifth with 0.999. */
ON_EACH_ISA(both_forms_follow_exact_adamw) {
    follow_exact_adamw(isa, dtype, 0.95, 0.015, 0.1);
    follow_exact_adamw(isa, dtype, 0.999, 0.03, 0.15);
}

ON_EACH_ISA(any_split_gives_the_same_bits_and_fills_the_copy) {
    plain    start = filled(0.1f, 0, 0);
    float    gradient[COUNT];
    uint16_t copy[COUNT];
    uint64_t seed  = 2;
    lean     whole = {0};
    isa->lean_pack(lean_from(&whole, dtype, 0, 0), arrays_of(&start), COUNT);
    lean parts = whole;
    for (size_t step = 1; step <= 3; step++) {
        ag__adamw settings = settings_at(0.01, 0.95, 0.1, step);
        draw_gradient(gradient, &seed);
        isa->lean_adamw(&settings, lean_from(&whole, dtype, 0, step), gradient, (ag__rows){0}, COUNT);
        for (size_t at = 0, n = 1; at < COUNT; at += n, n = ag__min(n + 1, COUNT - at))
            isa->lean_adamw(&settings, lean_from(&parts, dtype, at, step), gradient + at,
                            (ag__rows){(char *)(copy + at), 0, dtype}, n);
        assert_memory_equal(&parts, &whole, sizeof whole);
        assert_memory_equal(copy, whole.weights, sizeof copy);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_means_what_the_format_says_and_packs_to_itself),
        cmocka_unit_test(values_beyond_the_range_stop_at_its_ends),
        cmocka_unit_test(rounding_has_no_bias),
        cmocka_unit_test(tiny_updates_add_up),
        cmocka_unit_test(both_forms_follow_exact_adamw),
        cmocka_unit_test(any_split_gives_the_same_bits_and_fills_the_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
