/* Each rewrite keeps the maths, and cures the fault that it is for. The reference is the CPU in fp32 on the
 * function as it was written, so it shares no op with the rewritten one. */
#include "support/support.h"

#include "base/random.h"
#include "cpu/emulator.h"
#include "mil/check.h"
#include "mil/emit.h"
#include "mil/import.h"
#include "mil/rewrite.h"

#include <stdlib.h>

enum { MAX_PORTS = 5, W = 64 };

typedef struct trial {
    ag__func *func;
    uint16_t *inputs[MAX_PORTS];
    uint64_t  seed;
} trial;

static trial begin(void) {
    trial t = {0};
    assert_ok(ag__func_create("test", &t.func));
    return t;
}

/* Normal, with that deviation. */
static ag__id input(trial *t, size_t rows, size_t width, double deviation) {
    size_t    index = t->func->inputs.count, pitch = ag__round_up(width, W);
    uint16_t *values = t->inputs[index] = calloc(rows * pitch, sizeof *values);
    REQUIRE(values);
    for (size_t i = 0; i < rows * pitch; i++)
        values[i] = ag__float_to_f16((float)(deviation * ag__random_normal(&t->seed)));
    ag__id id = ag__input(t->func, (char[]){(char)('a' + index), 0}, ag__shape4(1, rows, 1, width), AG__F16);
    t->func->inputs.items[index].pitch = pitch;
    return id;
}

static void end(trial *t) {
    for (size_t i = 0; i < t->func->inputs.count; i++)
        free(t->inputs[i]);
    ag__func_destroy(t->func);
}

/* Through the text, which has to keep every chip's rules. */
static ag__func *as_the_engine_gets_it(const trial *t, unsigned rewrites) {
    ag__mil_bundle   bundle;
    ag__mil_program *program;
    ag__func        *func;
    assert_ok(ag__mil_emit_kernel(t->func, rewrites, &bundle));
    assert_ok(ag__mil_parse(bundle.text, bundle.length, &program));
    assert_ok(ag__mil_require_rules(program, &bundle.files, AG__ALL_CHIPS));
    assert_ok(ag__mil_import(program->functions, &bundle.files, &func));
    ag__mil_program_destroy(program);
    ag__mil_bundle_free(&bundle);
    return func;
}

static double error_of(const trial *t, unsigned rewrites, unsigned faults) {
    ag__func *func  = as_the_engine_gets_it(t, rewrites);
    size_t    count = ag__port_bytes(t->func, t->func->outputs.items) / 2, n_inputs = func->inputs.count;
    uint16_t *halves = calloc(count, sizeof *halves);
    float    *floats = calloc(2 * count, sizeof *floats);
    void     *ports[MAX_PORTS];
    REQUIRE(halves && floats);
    memcpy(ports, t->inputs, sizeof ports);
    ports[n_inputs] = halves;

    ag__cpu             *cpu;
    ag__cpu_kernel      *reference;
    ag__emulator        *emulator;
    ag__emulator_kernel *kernel;
    assert_ok(ag__cpu_create(NULL, 1, &cpu));
    assert_ok(ag__cpu_compile(cpu, t->func, AG__CPU_EXACT, &reference));
    assert_ok(ag__emulator_create(cpu, faults, &emulator));
    assert_ok(ag__emulator_compile(emulator, func, &kernel));
    ag__cpu_run(reference, ports, NULL);
    ag__dtype_convert(floats + count, AG__F32, halves, AG__F16, count);
    ag__emulator_run(kernel, ports);
    ag__dtype_convert(floats, AG__F32, halves, AG__F16, count);
    double error = relative_error(floats, floats + count, count);

    ag__emulator_kernel_destroy(kernel);
    ag__emulator_destroy(emulator);
    ag__cpu_kernel_destroy(reference);
    ag__cpu_destroy(cpu);
    ag__func_destroy(func);
    free(halves), free(floats);
    return error;
}

/* A few roundings to fp16, each of up to 2^-11. */
#define ROUNDING 0.002

static void assert_cured(trial *t, ag__id result, unsigned fault, unsigned rewrite, double least_harm) {
    ag__output(t->func, "y", result, AG__F16);
    double harm = error_of(t, 0, fault), cured = error_of(t, rewrite, fault);
    if (harm < least_harm || cured > ROUNDING) FAIL("the fault gives %g, and its remedy %g", harm, cured);
    assert_true(ag__rewrites_for(NULL, fault) & rewrite);
    end(t);
}

static void silu_by_exp_avoids_the_table(void **state) {
    (void)state;
    trial t = begin();
    assert_cured(&t, ag__unary(t.func, AG__OP_SILU, input(&t, 96, W, 0.18)), AG__FAULT_COARSE_SILU,
                 AG__SILU_BY_EXP, 0.04); /* an M3 gave 5.75% */
    t = begin();
    assert_cured(&t, ag__unary(t.func, AG__OP_SILU_SLOPE, input(&t, 96, W, 0.7)), AG__FAULT_COARSE_SILU,
                 AG__SILU_BY_EXP, 0.003);
    t = begin(); /* exp(-x) overflows for many of these */
    assert_cured(&t, ag__unary(t.func, AG__OP_SILU, input(&t, 96, W, 30)), AG__FAULT_COARSE_SILU,
                 AG__SILU_BY_EXP, 0);
}

static void softmax_by_exp_keeps_small_probabilities(void **state) {
    (void)state;
    trial t = begin();
    assert_cured(&t, ag__along(t.func, AG__OP_SOFTMAX, input(&t, 3, 8192, 0.3), 3), AG__FAULT_COARSE_SOFTMAX,
                 AG__SOFTMAX_BY_EXP, 0.2);
}

static ag__id attend(trial *t, double value_deviation) {
    ag__id scores = ag__reshape(t->func, input(t, 2 * 8, 512, 1), ag__shape4(1, 2, 8, 512));
    ag__id values = ag__reshape(t->func, input(t, 2 * 512, W, value_deviation), ag__shape4(1, 2, 512, W));
    return ag__matmul(t->func, ag__along(t->func, AG__OP_SOFTMAX, scores, 3), false, values, false);
}

static void attention_keeps_tiny_products_and_large_values(void **state) {
    (void)state;
    const unsigned faults = AG__FAULT_FIXED_POINT | AG__FAULT_DROPS_PRODUCTS | AG__FAULT_OVERFLOW_TO_ZERO;
    trial          t      = begin();
    assert_cured(&t, attend(&t, 0.03), faults, AG__SCALE_ATTENTION, 0.1);
    t = begin(); /* a fixed factor of 1024 would overflow */
    assert_cured(&t, attend(&t, 2000), faults, AG__SCALE_ATTENTION, 0);
}

static void a_sum_past_the_ceiling_is_not_lost(void **state) {
    (void)state;
    trial  t = begin();
    ag__id w = input(&t, 70, 200, 0.2), x = input(&t, 200, W, 1);
    t.inputs[0][0] = ag__float_to_f16(20);
    t.inputs[1][0] = ag__float_to_f16(3000); /* a lone result near 60000 */
    assert_cured(&t, ag__binary(t.func, AG__OP_LINEAR, w, x), AG__FAULT_OVERFLOW_TO_ZERO, AG__SCALE_MATMULS,
                 0.5);
}

static void a_result_past_fp16_shows_as_infinite(void **state) {
    (void)state;
    for (int is_infinite = 0; is_infinite < 2; is_infinite++) {
        trial  t = begin();
        ag__id w = input(&t, 70, 200, 0.2), x = input(&t, 200, W, 1);
        t.inputs[0][0] = ag__float_to_f16(20);
        t.inputs[1][0] = ag__float_to_f16(is_infinite ? INFINITY : 9000);
        ag__output(t.func, "y", ag__binary(t.func, AG__OP_LINEAR, w, x), AG__F16);
        static uint16_t y[70 * W];
        for (unsigned rewrites = 0; rewrites <= AG__SCALE_MATMULS; rewrites += AG__SCALE_MATMULS) {
            ag__func            *func = as_the_engine_gets_it(&t, rewrites);
            ag__emulator        *emulator;
            ag__emulator_kernel *kernel;
            assert_ok(ag__emulator_create(NULL, AG__FAULT_ROUNDING | AG__FAULT_OVERFLOW_TO_ZERO, &emulator));
            assert_ok(ag__emulator_compile(emulator, func, &kernel));
            ag__emulator_run(kernel, (void *[]){t.inputs[0], t.inputs[1], y});
            assert_true(ag__f16_to_float(y[0]) == (rewrites ? INFINITY : 0));
            ag__emulator_kernel_destroy(kernel);
            ag__emulator_destroy(emulator);
            ag__func_destroy(func);
        }
        end(&t);
    }
}

static void a_small_dy_is_scaled_for_its_weight_gradient(void **state) {
    (void)state;
    trial  t = begin();
    ag__id x = input(&t, W, 256, 0.1), dy = input(&t, 37, 256, 0.002);
    assert_cured(&t, ag__binary(t.func, AG__OP_LINEAR_DW, x, dy), AG__FAULT_FIXED_POINT, AG__SCALE_DW, 0.02);
}

static void disputed_forms_are_avoided(void **state) {
    (void)state;
    trial  t = begin();
    ag__id x = input(&t, 5, 3 * W, 1);
    assert_cured(&t, ag__mul(t.func, x, input(&t, 1, 1, 0.1)), AG__FAULT_SCALAR_INPUT, AG__SCALARS_AS_ROWS,
                 0.5);
    t        = begin();
    ag__id w = input(&t, 70, 16, 1);
    assert_cured(&t, ag__binary(t.func, AG__OP_LINEAR, w, input(&t, 16, W, 1)), AG__FAULT_SHORT_SUMS,
                 AG__PAD_SUMS, 0.99);
    t = begin();
    ag__output(t.func, "y", ag__along(t.func, AG__OP_SOFTMAX, input(&t, 5, 320, 2), 3), AG__F16);
    ag__func *func = as_the_engine_gets_it(&t, AG__PAD_SOFTMAX);
    for (ag__id id = 1; id < func->ops.count; id++)
        if (ag__op_at(func, id)->code == AG__OP_SOFTMAX) assert_int_equal(ag__shape_of(func, id).dim[3], 512);
    assert_true(error_of(&t, AG__PAD_SOFTMAX, 0) < ROUNDING);
    ag__func_destroy(func);
    end(&t);
}

/* Every matmul and conv has at most 2048 terms, and a weight that is clear of the notch. */
static void assert_split(trial *t, ag__id result, unsigned more_rewrites) {
    ag__output(t->func, "y", result, AG__F16);
    ag__func *func      = as_the_engine_gets_it(t, AG__SPEED_REWRITES | more_rewrites);
    size_t    n_matmuls = 0;
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        if (op->code != AG__OP_MATMUL && op->code != AG__OP_CONV) continue;
        ag__shape weight = ag__shape_of(func, op->operands[op->code == AG__OP_CONV]);
        assert_true(weight.dim[op->code == AG__OP_CONV ? 1 : 3 - op->attrs.transpose_x] <= 2048);
        assert_true(2 * ag__shape_size(&weight) % (16 << 20) != 0);
        n_matmuls++;
    }
    assert_true(n_matmuls > 1);
    double error = error_of(t, AG__SPEED_REWRITES | more_rewrites, 0);
    if (error > ROUNDING) FAIL("the error is %g", error);
    ag__func_destroy(func);
    end(t);
}

static void long_sums_and_weights_at_a_notch_are_split(void **state) {
    (void)state;
    static const ag__opcode codes[] = {AG__OP_LINEAR, AG__OP_LINEAR_DX};
    for (size_t i = 0; i < 8; i++) {
        bool   is_dx = i & 1, is_baked = i & 2;
        trial  t = begin();
        ag__id w = input(&t, is_dx ? 5003 : W, is_dx ? W : 5056, 0.05);
        if (is_baked) w = ag__constant(t.func, ag__shape_of(t.func, w), t.inputs[0], AG__F16);
        assert_split(&t, ag__binary(t.func, codes[is_dx], w, input(&t, is_dx ? 5003 : 5056, W, 1)),
                     i & 4 ? AG__SCALE_MATMULS : 0);
    }
    trial  t = begin(); /* dy holds values that a slice on the last axis would make infinite */
    ag__id x = input(&t, W, 2112, 0.01);
    assert_split(&t, ag__binary(t.func, AG__OP_LINEAR_DW, x, input(&t, 5, 2112, 3000)), 0);
    t        = begin();
    ag__id w = input(&t, 4096, 2048, 0.05);
    assert_split(&t, ag__binary(t.func, AG__OP_LINEAR, w, input(&t, 2048, W, 1)), 0);
}

static void a_function_that_no_rewrite_fits_keeps_its_text(void **state) {
    (void)state;
    trial  t = begin();
    ag__id x = input(&t, 5, W, 1);
    ag__output(t.func, "y", ag__unary(t.func, AG__OP_SIGMOID, ag__mul(t.func, x, x)), AG__F16);
    ag__mil_bundle plain, rewritten;
    assert_ok(ag__mil_emit_kernel(t.func, 0, &plain));
    assert_ok(ag__mil_emit_kernel(t.func, ~0u, &rewritten));
    assert_string_equal(plain.text, rewritten.text);
    ag__mil_bundle_free(&plain);
    ag__mil_bundle_free(&rewritten);
    end(&t);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(silu_by_exp_avoids_the_table),
        cmocka_unit_test(softmax_by_exp_keeps_small_probabilities),
        cmocka_unit_test(attention_keeps_tiny_products_and_large_values),
        cmocka_unit_test(a_sum_past_the_ceiling_is_not_lost),
        cmocka_unit_test(a_result_past_fp16_shows_as_infinite),
        cmocka_unit_test(a_small_dy_is_scaled_for_its_weight_gradient),
        cmocka_unit_test(disputed_forms_are_avoided),
        cmocka_unit_test(long_sums_and_weights_at_a_notch_are_split),
        cmocka_unit_test(a_function_that_no_rewrite_fits_keeps_its_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
