/* What the CPU compiler shares between ops: passes, packed operands and outputs. */
#include "base/random.h"
#include "conformance/compare.h"

static ag__func *new_function(void) {
    ag__func *func;
    assert_ok(ag__func_create("k", &func));
    return func;
}

static ag__id matrix(ag__func *func, size_t rows, size_t cols) {
    return ag__input(func, "x", ag__shape4(1, rows, 1, cols), AG__F32);
}

/* Destroys the function. */
static void expect_agrees(ag__func *func, ag__cpu_mode mode) {
    reference r     = reference_create(func);
    uint64_t  seed  = 1;
    cpu_trial trial = {.mode = mode, .allowed = {mode == AG__CPU_BF16 ? 0.02 : 1e-5, true, 0}};
    for (size_t i = 0; i < func->inputs.count; i++)
        for (size_t j = 0; j < reference_size(&r, func->inputs.items[i].value); j++)
            r.values[func->inputs.items[i].value][j] = (float)ag__random_normal(&seed);
    reference_run(&r);
    assert_ok(ag__cpu_create(NULL, 1, &trial.cpu));
    expect_cpu_agrees("fusion", &r, &trial);
    ag__cpu_destroy(trial.cpu);
    reference_destroy(&r);
    ag__func_destroy(func);
}

static void a_chain_may_be_longer_than_one_pass(void **state) {
    (void)state;
    ag__func *func = new_function();
    ag__id    x = matrix(func, 3, 37), y = x;
    for (size_t i = 1; i <= 150; i++) {
        y = ag__add(func, ag__scale(func, ag__unary(func, AG__OP_TANH, y), 0.5), x);
        if (i % 50 == 0) ag__output(func, "y", y, AG__F32);
    }
    expect_agrees(func, AG__CPU_EXACT);
}

static void a_narrow_output_costs_the_other_users_no_precision(void **state) {
    (void)state;
    ag__func *func = new_function();
    ag__id    w = matrix(func, 9, 7), y = ag__binary(func, AG__OP_LINEAR, w, matrix(func, 7, 19));
    ag__output(func, "narrow", y, AG__BF16);
    ag__output(func, "squared", ag__mul(func, y, y), AG__F32);
    ag__output(func, "wide", y, AG__F32);
    ag__output(func, "again", y, AG__F32);
    ag__output(func, "input", w, AG__F16);
    expect_agrees(func, AG__CPU_EXACT);
}

/* Neither axis of the square is contiguous, so each matmul copies it, and to the same place. */
static void an_operand_is_packed_again_when_it_is_transposed(void **state) {
    (void)state;
    ag__func *func = new_function();
    ag__id    a    = ag__input(func, "a", (ag__shape){2, {5, 6}}, AG__F32);
    ag__id    b    = ag__swap_axes(func, ag__input(func, "b", (ag__shape){3, {6, 6, 2}}, AG__F32), 0, 2);
    b              = ag__slice(func, b, 0, 0, 1);
    ag__output(func, "plain", ag__matmul(func, a, false, b, false), AG__F32);
    ag__output(func, "flipped", ag__matmul(func, a, false, b, true), AG__F32);
    expect_agrees(func, AG__CPU_EXACT);
}

/* Each matmul narrows x to bf16 behind its weight. So with the right two weights, the second copy begins
 * where the first copy's last block did. */
static void a_block_is_not_mistaken_for_another_at_its_address(void **state) {
    (void)state;
    enum { K = 256 };
    for (size_t rows = 2; rows <= 4; rows *= 2) {
        ag__func *func = new_function();
        ag__id    x    = matrix(func, K, rows * 512);
        ag__output(func, "first", ag__binary(func, AG__OP_LINEAR, matrix(func, 2, K), x), AG__F32);
        ag__output(func, "second", ag__binary(func, AG__OP_LINEAR, matrix(func, 2 + rows, K), x), AG__F32);
        expect_agrees(func, AG__CPU_BF16);
    }
}

/* As for a tied weight: the first output is stored, and the second adds to the same memory. */
static void outputs_that_share_memory_are_written_in_order(void **state) {
    (void)state;
    ag__func *func  = new_function();
    ag__id    first = matrix(func, 1, 2), x = matrix(func, 2, 1), dy = matrix(func, 1, 1);
    ag__output(func, "stored", ag__unary(func, AG__OP_COPY, first), AG__F32);
    ag__output(func, "added", ag__unary(func, AG__OP_COPY, ag__binary(func, AG__OP_LINEAR_DW, x, dy)),
               AG__F32);
    float           inputs[3][2] = {{1, 2}, {10, 20}, {3}}, sum[2] = {0};
    ag__cpu        *cpu;
    ag__cpu_kernel *kernel;
    assert_ok(ag__cpu_create(NULL, 1, &cpu));
    assert_ok(ag__cpu_compile(cpu, func, AG__CPU_EXACT, &kernel));
    ag__cpu_run(kernel, (void *[]){inputs[0], inputs[1], inputs[2], sum, sum}, (const bool[]){false, true});
    assert_true(sum[0] == 31 && sum[1] == 62);
    ag__cpu_kernel_destroy(kernel);
    ag__cpu_destroy(cpu);
    ag__func_destroy(func);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chain_may_be_longer_than_one_pass),
        cmocka_unit_test(a_narrow_output_costs_the_other_users_no_precision),
        cmocka_unit_test(an_operand_is_packed_again_when_it_is_transposed),
        cmocka_unit_test(a_block_is_not_mistaken_for_another_at_its_address),
        cmocka_unit_test(outputs_that_share_memory_are_written_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
