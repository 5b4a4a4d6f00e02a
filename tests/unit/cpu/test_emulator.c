/* The emulator against plain loops in double precision, and against figures measured on hardware. */
#include "support/support.h"

#include "base/random.h"
#include "cpu/emulator.h"

#include <stdlib.h>

enum { MAX_PORTS = 4, POISON = 0x7e00 };

enum { NO_FAULTS = 0, ALL_CHIPS_FAULTS = AG__FAULT_ROUNDING | AG__FAULT_FIXED_POINT };

static const unsigned modes[] = {NO_FAULTS, ALL_CHIPS_FAULTS};

static ag__func *new_func(void) {
    ag__func *func;
    assert_ok(ag__func_create("test", &func));
    return func;
}

static ag__id input(ag__func *func, size_t n, size_t c, size_t h, size_t w) {
    return ag__input(func, func->inputs.count ? "y" : "x", ag__shape4(n, c, h, w), AG__F16);
}

static float *random_halves(size_t count, uint64_t seed) {
    float *values = calloc(count, sizeof *values);
    REQUIRE(values);
    for (size_t i = 0; i < count; i++)
        values[i] = ag__f16_to_float(ag__float_to_f16((float)ag__random_normal(&seed)));
    return values;
}

/* Runs `func` with `value` as its output, on rows padded with NaN, and destroys it. Gives the opcode
 * that overflowed, or AG__N_OPCODES. */
static ag__opcode run(ag__func *func, ag__id value, unsigned mode, const float *x, const float *y,
                      float *result) {
    ag__output(func, "result", value, AG__F16);
    assert_ok(ag__func_status(func));
    size_t n_inputs = func->inputs.count;
    void  *ports[MAX_PORTS];
    for (size_t p = 0; p <= n_inputs; p++) {
        ag__port *port  = p < n_inputs ? &func->inputs.items[p] : func->outputs.items;
        ag__shape shape = ag__shape_of(func, port->value);
        size_t    width = ag__shape_width(&shape);
        port->pitch     = width + 3;
        uint16_t *data = ports[p] = calloc(ag__shape_rows(&shape) * port->pitch, sizeof *data);
        REQUIRE(data);
        for (size_t i = 0; p < n_inputs && i < ag__shape_rows(&shape) * port->pitch; i++) {
            size_t row = i / port->pitch, column = i % port->pitch;
            data[i] = column < width ? ag__float_to_f16((p ? y : x)[row * width + column]) : POISON;
        }
    }
    ag__emulator        *emulator;
    ag__emulator_kernel *kernel;
    assert_ok(ag__emulator_create(NULL, mode, &emulator));
    assert_ok(ag__emulator_compile(emulator, func, &kernel));
    const ag__op *culprit = ag__emulator_run(kernel, ports);
    ag__opcode    code    = culprit ? culprit->code : AG__N_OPCODES;

    ag__shape shape = ag__shape_of(func, value);
    for (size_t i = 0, width = ag__shape_width(&shape); i < ag__shape_size(&shape); i++)
        result[i] = ag__dtype_get(ports[n_inputs], AG__F16, i / width * (width + 3) + i % width);
    for (size_t p = 0; p <= n_inputs; p++)
        free(ports[p]);
    ag__emulator_kernel_destroy(kernel);
    ag__emulator_destroy(emulator);
    ag__func_destroy(func);
    return code;
}

/* Rounding a result to fp16 costs up to 2^-11; the hardware's groups round twice more. */
static void assert_close(const float *actual, const float *expected, size_t count, unsigned mode) {
    double error = relative_error(actual, expected, count);
    if (error > (mode == ALL_CHIPS_FAULTS ? 3 : 1) * 0x1p-11) FAIL("the relative error is %g", error);
}

/* x is shared by the two batches of y. */
static void check_matmul(size_t rows, size_t depth, size_t columns, bool flip_x, bool flip_y, unsigned mode) {
    size_t size = 2 * rows * columns;
    float *x = random_halves(rows * depth, 1), *y = random_halves(2 * depth * columns, 2);
    float *actual = random_halves(size, 3), *expected = random_halves(size, 4);
    for (size_t i = 0; i < size; i++) {
        size_t batch = i / (rows * columns), row = i / columns % rows, column = i % columns;
        double sum = 0;
        for (size_t k = 0; k < depth; k++)
            sum += (double)x[flip_x ? k * rows + row : row * depth + k] *
                   y[batch * depth * columns + (flip_y ? column * depth + k : k * columns + column)];
        expected[i] = (float)sum;
    }
    ag__func *f = new_func();
    ag__id    a = input(f, 1, 1, flip_x ? depth : rows, flip_x ? rows : depth);
    ag__id    b = input(f, 1, 2, flip_y ? columns : depth, flip_y ? depth : columns);
    assert_int_equal(run(f, ag__matmul(f, a, flip_x, b, flip_y), mode, x, y, actual), AG__N_OPCODES);
    assert_close(actual, expected, size, mode);
    free(x), free(y), free(actual), free(expected);
}

static void matmuls_match_plain_loops(void **state) {
    (void)state;
    static const size_t sizes[][3] = {{9, 1, 5}, {1, 72, 13}, {33, 129, 1}, {257, 259, 7}, {5, 128, 70}};
    for (size_t i = 0; i < 8 * AG__COUNT(sizes); i++)
        check_matmul(sizes[i / 8][0], sizes[i / 8][1], sizes[i / 8][2], i & 1, i & 2, modes[i >> 2 & 1]);
}

static void conv_matches_plain_loops(void **state) {
    (void)state;
    enum { BATCH = 2, IN = 131, OUT = 5, PLANE = 3 * 7 };
    float *x = random_halves(BATCH * IN * PLANE, 1), *weight = random_halves(OUT * IN, 2);
    float  actual[BATCH * OUT * PLANE], expected[BATCH * OUT * PLANE];
    for (size_t i = 0; i < AG__COUNT(expected); i++) {
        double sum = 0;
        for (size_t k = 0; k < IN; k++)
            sum +=
                (double)weight[i / PLANE % OUT * IN + k] * x[(i / PLANE / OUT * IN + k) * PLANE + i % PLANE];
        expected[i] = (float)sum;
    }
    ag__func *f = new_func();
    ag__id    a = input(f, BATCH, IN, 3, 7), w = ag__constant(f, ag__shape4(OUT, IN, 1, 1), weight, AG__F32);
    run(f, ag__binary(f, AG__OP_CONV, a, w), NO_FAULTS, x, NULL, actual);
    assert_close(actual, expected, AG__COUNT(expected), NO_FAULTS);
    free(x), free(weight);
}

/* A dense tensor that goes through the same rearrangements as a value of the IR. */
typedef struct twin {
    ag__id    value;
    ag__shape shape;
    float     at[720];
} twin;

/* Element i of the new shape is the old one at its index plus `begin`, with axes a and b swapped. */
static void reindex(twin *t, ag__func *f, ag__id value, size_t a, size_t b, size_t begin) {
    twin old = *t;
    t->value = value;
    t->shape = ag__shape_of(f, value);
    for (size_t i = 0; i < ag__shape_size(&t->shape); i++) {
        size_t index[4], rest = i, from = 0;
        for (size_t axis = 4; axis-- > 0; rest /= t->shape.dim[axis])
            index[axis == a ? b : axis == b ? a : axis] = rest % t->shape.dim[axis];
        index[a] += begin;
        for (size_t axis = 0; axis < 4; axis++)
            from = from * old.shape.dim[axis] + index[axis];
        t->at[i] = old.at[from];
    }
}

static void rearrange_at_random(twin *t, ag__func *f, uint64_t *seed) {
    size_t a = ag__random(seed) % 4, b = ag__random(seed) % 4, kind = ag__random(seed) % 4;
    if (kind == 0) {
        size_t begin = ag__random(seed) % ag__ceil_div(t->shape.dim[a], 2);
        size_t size  = ag__max(1, t->shape.dim[a] - begin - ag__random(seed) % 2);
        reindex(t, f, ag__slice(f, t->value, a, begin, size), a, a, begin);
    } else if (kind == 1) {
        reindex(t, f, ag__swap_axes(f, t->value, a, b), a, b, 0);
    } else {
        size_t factor = t->shape.dim[a];
        while (factor > 1 && (t->shape.dim[a] % factor != 0 || ag__random(seed) % 2))
            factor--;
        t->shape.dim[a] /= factor;
        t->shape.dim[b] *= factor;
        t->value = ag__reshape(f, t->value, t->shape);
    }
}

static void chains_of_views_move_every_element_rightly(void **state) {
    (void)state;
    float x[720], actual[720];
    for (size_t i = 0; i < AG__COUNT(x); i++)
        x[i] = (float)i;
    for (uint64_t trial = 0; trial < 2000; trial++) {
        ag__func *f = new_func();
        twin      t = {.value = input(f, 4, 6, 5, 6), .shape = ag__shape4(4, 6, 5, 6)};
        memcpy(t.at, x, sizeof x);
        uint64_t seed = trial;
        for (int step = 0; step < 6; step++)
            rearrange_at_random(&t, f, &seed);
        run(f, t.value, NO_FAULTS, x, NULL, actual);
        if (memcmp(actual, t.at, ag__shape_size(&t.shape) * sizeof *actual) != 0)
            FAIL("trial %d", (int)trial);
    }
}

static void softmax_of_a_broadcast_sum_of_joined_values(void **state) {
    (void)state;
    enum { C = 70, W = 37 };
    float *x = random_halves(C * W, 1), *y = random_halves(C, 2);
    float  actual[C * 2 * W], expected[C * 2 * W];
    for (size_t column = 0; column < 2 * W; column++) {
        double sum = 0;
        for (size_t c = 0; c < C; c++) {
            float score                         = (column < W ? 1 : 0.5f) * x[c * W + column % W] + y[c];
            sum += expected[c * 2 * W + column] = expf(ag__f16_to_float(ag__float_to_f16(score)));
        }
        for (size_t c = 0; c < C; c++)
            expected[c * 2 * W + column] /= (float)sum;
    }
    ag__func *f = new_func();
    ag__id    a = input(f, 1, C, 1, W), b = input(f, 1, C, 1, 1);
    ag__id    joined = ag__concat(f, (ag__id[]){a, ag__scale(f, a, 0.5)}, 2, 3);
    run(f, ag__along(f, AG__OP_SOFTMAX, ag__add(f, joined, b), 1), NO_FAULTS, x, y, actual);
    assert_close(actual, expected, AG__COUNT(expected), NO_FAULTS);
    free(x), free(y);
}

/* The dot product of two vectors, each a first element followed by copies of another. */
static float dot(unsigned mode, size_t count, float x0, float x, float y, ag__opcode *culprit) {
    float *left = random_halves(count, 0), *right = random_halves(count, 0), result = 0;
    for (size_t i = 0; i < count; i++) {
        left[i]  = i ? x : x0;
        right[i] = y;
    }
    ag__func *f = new_func();
    ag__id    a = input(f, 1, 1, 1, count), b = input(f, 1, 1, count, 1);
    *culprit = run(f, ag__matmul(f, a, false, b, false), mode, left, right, &result);
    free(left), free(right);
    return result;
}

static void matmuls_have_the_hardwares_ceiling_and_floor(void **state) {
    (void)state;
    ag__opcode culprit;
    for (size_t i = 0; i < AG__COUNT(modes); i++) {
        assert_true(dot(modes[i], 16000, 1, 1, 1, &culprit) == 16000);
        assert_true(dot(modes[i], 2, 16376, 16376, 1, &culprit) == 32752 && culprit == AG__N_OPCODES);
        assert_true(dot(modes[i], 2, 16384, 16384, -1, &culprit) == -INFINITY && culprit == AG__OP_MATMUL);
        assert_true(dot(modes[i], 1001, 60000, -60, 1, &culprit) == INFINITY); /* it would have cancelled */
        assert_true(dot(modes[i], 64, 2e-5f, 2e-5f, 1000, &culprit) == 0);     /* a subnormal operand */
        assert_true(dot(modes[i], 8, 8e-5f, 8e-5f, 0.036f, &culprit) == 0);    /* a subnormal result */
    }
    assert_true(dot(NO_FAULTS, 1025, 4096, 1, 1, &culprit) == 5120);
    assert_true(dot(ALL_CHIPS_FAULTS, 1025, 4096, 1, 1, &culprit) == 5116);
}

static void element_wise_ops_reach_65504_and_keep_subnormals(void **state) {
    (void)state;
    float     result[4] = {0};
    ag__func *f         = new_func();
    ag__id    x = input(f, 1, 1, 1, 4), y = input(f, 1, 1, 1, 4);
    assert_int_equal(run(f, ag__add(f, x, y), NO_FAULTS, (float[]){65504, 0x1p-24f, 2048, 2050},
                         (float[]){15, 0x1p-24f, 1, 1}, result),
                     AG__N_OPCODES);
    assert_memory_equal(result, ((float[]){65504, 0x1p-23f, 2048, 2052}), sizeof result);
}

static void a_slice_from_an_offset_on_the_last_axis_saturates(void **state) {
    (void)state;
    for (size_t axis = 2; axis <= 3; axis++) {
        float      result[3] = {0};
        ag__func  *f         = new_func();
        ag__opcode culprit   = run(f, ag__slice(f, input(f, 1, 1, 2, 2), axis, 1, 1), NO_FAULTS,
                                   (float[]){0, 4094, 4094, 5000}, NULL, result);
        assert_int_equal(culprit, axis == 3 ? AG__OP_SLICE : AG__N_OPCODES);
        assert_true(result[0] == 4094 && result[1] == (axis == 3 ? INFINITY : 5000));
    }
}

static void the_first_overflow_is_named_though_the_result_is_finite(void **state) {
    (void)state;
    float     result = 1;
    ag__func *f      = new_func();
    ag__id    x      = input(f, 1, 3, 1, 1);
    ag__id    scale  = ag__pow(f, ag__along(f, AG__OP_REDUCE_SUM, ag__mul(f, x, x), 1), -0.5);
    assert_int_equal(run(f, scale, NO_FAULTS, (float[]){1, 300, 1}, NULL, &result), AG__OP_MUL);
    assert_true(result == 0);
}

static void the_hardware_has_no_nan_and_a_coarse_sigmoid(void **state) {
    (void)state;
    float     x[400], result[400] = {0};
    ag__func *f = new_func();
    ag__id    a = input(f, 1, 1, 1, 2), b = input(f, 1, 1, 1, 2);
    run(f, ag__sub(f, a, b), ALL_CHIPS_FAULTS, (float[]){INFINITY, NAN}, (float[]){INFINITY, 1}, result);
    assert_true(result[0] == 0 && result[1] == INFINITY);

    for (size_t i = 0; i < AG__COUNT(x); i++)
        x[i] = ((float)i - 200) / 16;
    f = new_func();
    run(f, ag__unary(f, AG__OP_SIGMOID, input(f, 1, 1, 1, AG__COUNT(x))), ALL_CHIPS_FAULTS, x, NULL, result);
    double worst = 0;
    for (size_t i = 0; i < AG__COUNT(x); i++)
        worst = fmax(worst, fabs(result[i] - 1 / (1 + exp(-(double)x[i]))));
    assert_true(worst > 0.003 && worst < 0.0045); /* an M1's is 0.0034 */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_match_plain_loops),
        cmocka_unit_test(conv_matches_plain_loops),
        cmocka_unit_test(chains_of_views_move_every_element_rightly),
        cmocka_unit_test(softmax_of_a_broadcast_sum_of_joined_values),
        cmocka_unit_test(matmuls_have_the_hardwares_ceiling_and_floor),
        cmocka_unit_test(element_wise_ops_reach_65504_and_keep_subnormals),
        cmocka_unit_test(a_slice_from_an_offset_on_the_last_axis_saturates),
        cmocka_unit_test(the_first_overflow_is_named_though_the_result_is_finite),
        cmocka_unit_test(the_hardware_has_no_nan_and_a_coarse_sigmoid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
