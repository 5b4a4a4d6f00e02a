/* A kernel grows by moves, each of which makes a [1,C,1,N] value from earlier ones. C is 1, 4 or 8. */
#include "conformance/random_kernel.h"

#include "base/memory.h"
#include "base/random.h"

#include <stdio.h>

enum { LONGEST_MOVE = 6, LONGEST_ENDING = 1, WIDE = RANDOM_HIDDEN, NARROW = RANDOM_HEAD_DIM };

typedef struct draft {
    ag_builder *b;
    uint64_t    seed;
    bool        cpu_only;
    ag_val      values[RANDOM_MAX_OPS + 1];
    size_t      n_values, n_ops;
} draft;

typedef struct name {
    char text[32];
} name;

static name name_of(const char *kind, size_t rows, size_t cols, const char *suffix) {
    name made;
    snprintf(made.text, sizeof made.text, "%s_%zu_%zu%s", kind, rows, cols, suffix);
    return made;
}

void random_kernel_declare(ag_builder *b) {
    static const size_t CHANNELS[] = {1, NARROW, WIDE};
    for (size_t i = 0; i < AG__COUNT(CHANNELS); i++) {
        ag_declare_norm(b, name_of("gain", CHANNELS[i], 1, "").text, CHANNELS[i]);
        for (size_t out = NARROW; out <= WIDE; out *= 2)
            ag_declare_linear(b, name_of("linear", out, CHANNELS[i], "").text, out, CHANNELS[i],
                              out == NARROW);
    }
}

static size_t pick(draft *d, size_t n_choices) {
    return ag__random(&d->seed) % n_choices;
}

static ag_val counted(draft *d, size_t n_ops, ag_val value) {
    d->n_ops += n_ops;
    return value;
}

static size_t channels(const draft *d, ag_val x) {
    return ag_dim(d->b, x, 1);
}

/* An earlier value with that many channels, or with one if it may be broadcast; failing that, x. */
static ag_val partner(draft *d, ag_val x, bool may_broadcast) {
    for (size_t i = 0, first = pick(d, d->n_values); i < d->n_values; i++) {
        ag_val y = d->values[(first + i) % d->n_values];
        if (y.id == x.id) continue;
        if (channels(d, y) == channels(d, x)) return y;
        if (may_broadcast && (channels(d, y) == 1 || channels(d, x) == 1)) return y;
    }
    return x;
}

/* ---- Moves ---- */

static ag_val unary(draft *d, ag_val x) {
    d->n_ops++;
    switch (pick(d, 5)) {
    case 0: return ag_sigmoid(d->b, x);
    case 1: return ag_tanh(d->b, x);
    case 2: return ag_scale(d->b, x, -0.75);
    default: return ag_silu(d->b, x);
    }
}

/* A difference is weighted, since values that cancel exactly leave only rounding to compare. */
static ag_val combine(draft *d, ag_val x, ag_val y) {
    ag_val first = pick(d, 2) ? x : y, second = first.id == x.id ? y : x;
    switch (pick(d, 4)) {
    case 0: return counted(d, 2, ag_sub(d->b, first, ag_scale(d->b, second, 0.375)));
    case 1: return counted(d, 1, ag_mul(d->b, first, second));
    default: return counted(d, 1, ag_add(d->b, first, second));
    }
}

static ag_val binary(draft *d, ag_val x) {
    return combine(d, x, partner(d, x, true));
}

/* Ops with a pole or a steep rise get an operand between 0.5 and 1.5. */
static ag_val guarded(draft *d, ag_val x) {
    static const double EXPONENTS[] = {-1, -0.5, 0, 0.5, 1, 1.5, 2, 3};
    ag_val              tame        = ag_sigmoid(d->b, x);
    tame                            = counted(d, 3, ag_add(d->b, tame, ag_scalar(d->b, 0.5)));
    if (pick(d, 3) == 0) return ag_div(d->b, partner(d, x, true), tame);
    if (d->cpu_only && pick(d, 3) == 0) return ag_exp(d->b, tame);
    return ag_pow(d->b, tame, EXPONENTS[pick(d, AG__COUNT(EXPONENTS))]);
}

static ag_val with_vector(draft *d, ag_val x) {
    ag_val vector = ag_param(d->b, name_of("gain", pick(d, 3) ? channels(d, x) : 1, 1, ".weight").text);
    return combine(d, x, pick(d, 2) ? unary(d, vector) : vector);
}

static ag_val project(draft *d, ag_val x, size_t out) {
    return counted(d, 1, ag_linear(d->b, name_of("linear", out, channels(d, x), "").text, x));
}

static ag_val linear(draft *d, ag_val x) {
    return project(d, x, pick(d, 2) ? WIDE : NARROW);
}

static ag_val norm(draft *d, ag_val x) {
    if (channels(d, x) == 1) return linear(d, x);
    name gain = name_of("gain", pick(d, 2) ? channels(d, x) : NARROW, 1, "");
    return counted(d, 1, ag_rms_norm(d->b, gain.text, x, 0.0625));
}

static ag_val attention(draft *d, ag_val x) {
    if (channels(d, x) == 1) return linear(d, x);
    if (pick(d, 2)) return counted(d, 1, ag_rope(d->b, x));
    ag_val k = pick(d, 2) ? partner(d, x, false) : project(d, x, NARROW);
    return counted(d, 1, ag_attention(d->b, x, k, partner(d, k, false), channels(d, x) / RANDOM_HEAD_DIM));
}

static ag_val reduction(draft *d, ag_val x) {
    size_t axis = d->cpu_only && pick(d, 2) ? 3 : 1;
    if (pick(d, 2) && ag_dim(d->b, x, axis) > 1) return counted(d, 1, ag_softmax(d->b, x, axis));
    ag_val mean = counted(d, 2, ag_scale(d->b, ag_sum(d->b, x, axis), 0.25));
    return axis == 1 ? mean : combine(d, x, mean);
}

static ag_val cut_or_join(draft *d, ag_val x) {
    if (channels(d, x) == 1) return linear(d, x);
    if (channels(d, x) == NARROW) return counted(d, 1, ag_concat(d->b, x, partner(d, x, false), 1));
    size_t begin = pick(d, WIDE - NARROW + 1);
    return counted(d, 1, ag_slice(d->b, x, 1, begin, pick(d, 4) ? NARROW : 1));
}

/* Each token as a matrix of two rows, on which an op runs with the axes in another order. */
static ag_val detour(draft *d, ag_val x) {
    size_t count = channels(d, x), n_tokens = ag_dim(d->b, x, 3), other = pick(d, 3) + 1;
    if (count == 1) return linear(d, x);
    ag_val y = ag_transpose(d->b, ag_reshape(d->b, x, 1, 2, count / 2, n_tokens), 1, other);
    if (other == 3 && count == NARROW && pick(d, 2))
        y = counted(d, 1, ag_matmul(d->b, y, y));
    else
        y = pick(d, 2) ? counted(d, 1, ag_softmax(d->b, y, 2)) : unary(d, y);
    if (other == 3) y = counted(d, 1, ag_transpose(d->b, y, 1, 3));
    return counted(d, 3, ag_reshape(d->b, y, 1, count, 1, n_tokens));
}

/* A linear layer decomposed, on a weight that may be transformed first. */
static ag_val matmul(draft *d, ag_val x) {
    size_t count = channels(d, x), n_tokens = ag_dim(d->b, x, 3);
    ag_val w = ag_param(d->b, name_of("linear", WIDE, count, ".weight").text);
    w        = ag_reshape(d->b, pick(d, 2) ? unary(d, w) : w, 1, 1, WIDE, count);
    if (count == WIDE && pick(d, 2)) w = counted(d, 1, ag_transpose(d->b, w, 2, 3));
    ag_val y = ag_matmul(d->b, w, ag_reshape(d->b, x, 1, 1, count, n_tokens));
    return counted(d, 4, ag_reshape(d->b, y, 1, WIDE, 1, n_tokens));
}

ag_val random_kernel_build(ag_builder *b, const random_kernel *kernel, ag_val x) {
    static ag_val (*const MOVES[])(draft *, ag_val) = {unary,       binary,      binary, binary, guarded,
                                                       with_vector, linear,      linear, norm,   attention,
                                                       reduction,   cut_or_join, detour, matmul};
    draft  d     = {.b = b, .seed = kernel->seed, .cpu_only = kernel->cpu_only, .values = {x}, .n_values = 1};
    size_t n_ops = RANDOM_MAX_OPS - (pick(&d, 4) ? 0 : pick(&d, 13));
    while (d.n_ops + LONGEST_MOVE + LONGEST_ENDING <= n_ops) {
        ag_val from            = d.values[pick(&d, 5) ? d.n_values - 1 : pick(&d, d.n_values)];
        ag_val made            = MOVES[pick(&d, AG__COUNT(MOVES))](&d, from);
        d.values[d.n_values++] = made;
    }
    ag_val y = d.values[d.n_values - 1];
    if (channels(&d, y) != WIDE) y = project(&d, y, WIDE);
    while (d.n_ops + 2 <= n_ops && pick(&d, 3))
        y = binary(&d, y);
    return y;
}
