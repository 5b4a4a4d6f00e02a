/* Every op, on every instruction set, against the reference; then its expansion and its gradient rule. */
#include "base/random.h"
#include "conformance/cases.h"
#include "cpu/cpu.h"
#include "ir/attention.h"
#include "ir/expand.h"
#include "ir/gradient.h"

#include <stdlib.h>

enum { MAX_CPUS = 16, LARGE = 4096 /* elements */ };

static ag__cpu *cpus[MAX_CPUS]; /* each instruction set with 1 thread, then with 3 */
static size_t   n_cpus;

static size_t n_sizes(const op_case *c) {
    size_t count = 1;
    while (c->sweep && c->sweep[count])
        count++;
    return count;
}

static size_t size_at(const op_case *c, size_t index) {
    return c->sweep ? c->sweep[index] : 0;
}

static size_t count_elements(const ag__func *func) {
    size_t count = 0;
    for (ag__id id = 1; id < func->ops.count; id++)
        count += ag__shape_size(&ag__op_at(func, id)->shape);
    return count;
}

/* ---- The CPU ---- */

/* Whatever an earlier kernel left behind must not matter. */
static void spoil_scratch(ag__cpu *cpu) {
    const ag__scratch *all[] = {&cpu->temporaries, &cpu->workspaces, &cpu->panels};
    for (size_t i = 0; i < AG__COUNT(all); i++)
        if (all[i]->data) memset(all[i]->data, 0xff, all[i]->size_bytes);
}

static double *draw_prior(instance *it) {
    const ag__port *port  = &it->func->outputs.items[0];
    size_t          count = reference_size(&it->reference, port->value);
    double         *prior = calloc(count, sizeof *prior);
    REQUIRE(prior);
    for (size_t i = 0; i < count; i++)
        prior[i] = rounded_to(port->dtype, ag__random_normal(&it->seed));
    memcpy(it->reference.values[port->value], prior, count * sizeof *prior);
    reference_run(&it->reference);
    return prior;
}

/* Dense fp32 runs everywhere. The other variants take turns at the modes and the threads, or, where
 * they are large, at the instruction sets too. */
static void try_on_cpus(const op_case *c, size_t n, const variant *v, size_t turn) {
    instance it = instance_create(c, n, v);
    instance_run(&it, c);
    double *prior  = v->result == ACCUMULATED || c->code == AG__OP_CACHE_WRITE ? draw_prior(&it) : NULL;
    size_t  period = v == VARIANTS ? 1 : count_elements(it.func) > LARGE ? 7 : n_sizes(c) > 3 ? 5 : 1;
    for (size_t i = turn % period; i < 3 * n_cpus; i += period) {
        cpu_trial trial = {cpus[i / 3], i % 3, tolerance_of(c->code, i % 3), prior, v->result == ACCUMULATED};
        if (v->result != STORED)
            trial.allowed = (tolerance){2 * trial.allowed.relative + 0x1p-23, .cancels = true};
        expect_cpu_agrees(it.name, &it.reference, &trial);
    }
    free(prior);
    instance_destroy(&it);
}

static void op_agrees_with_the_reference(void **state) {
    ag__opcode code    = *(const ag__opcode *)*state;
    size_t     n_tried = 0;
    for (const op_case *c = CASES; c < CASES + N_CASES; c++) {
        if (c->code != code) continue;
        for (size_t i = 0; i < n_cpus; i++)
            spoil_scratch(cpus[i]);
        for (size_t i = 0; i < n_sizes(c); i++)
            for (const variant *v = VARIANTS; v < VARIANTS + N_VARIANTS; v++)
                if (code != AG__OP_CACHE_WRITE || v->result == STORED)
                    try_on_cpus(c, size_at(c, i), v, n_tried++);
    }
    if (n_tried == 0) FAIL("%s has no case", ag__op_name(code));
}

/* ---- Expansion ---- */

static bool expands_to_a_fit(ag__opcode code) {
    return code == AG__OP_GELU || code == AG__OP_GELU_SLOPE || code == AG__OP_GELU_TANH ||
           code == AG__OP_GELU_TANH_SLOPE;
}

static void expect_expands(const instance *it, ag__opcode code) {
    ag__func *expanded;
    if (ag__op_is(code, AG__HOST_ONLY | AG__NO_ANE_FORM) || ag__op_at(it->func, it->op)->attrs.has_layout) {
        assert_fails(ag__expand(it->func, &expanded), AG_ERR_UNSUPPORTED, ag__op_name(code), "unproven-op");
        return;
    }
    assert_ok(ag__expand(it->func, &expanded));
    for (ag__id id = 1; id < expanded->ops.count; id++) {
        ag__opcode used = ag__op_at(expanded, id)->code;
        if (used != AG__OP_INPUT && used != AG__OP_ROUND_TO_INT8 && !ag__op_is(used, AG__PROVEN))
            FAIL("%s expands to %s", it->name, ag__op_name(used));
    }
    /* Both sides are in double, and differ in the order of their steps. GELU's form alone is a fit, for
     * finite values, which must be closer than fp16 rounds a number near 1. */
    if (!expands_to_a_fit(code))
        expect_expansion_agrees(it->name, &it->reference, expanded, (tolerance){1e-9, .cancels = true});
    else if (!strchr(it->name, '!'))
        expect_expansion_agrees(it->name, &it->reference, expanded, (tolerance){.absolute = 0x1p-11});
    ag__func_destroy(expanded);
}

/* Lowering decomposes an op that has a layout, with masks from the host. */
static void expect_decomposes(const op_case *c, size_t n) {
    instance            it    = instance_create(c, n, VARIANTS);
    ag__op              op    = *ag__op_at(it.func, it.op);
    ag__attention_masks masks = {0};
    ag__id              results[3];
    if (op.attrs.has_layout) masks.own = ag__emit(it.func, ag__attention_mask(it.func, &op, false));
    if (op.attrs.capacity) masks.cached = ag__emit(it.func, ag__attention_mask(it.func, &op, true));
    bool is_forward = op.code == AG__OP_ATTENTION || op.code == AG__OP_CACHED_ATTENTION;
    if (is_forward)
        results[0] = ag__attention_decompose(it.func, &op, masks);
    else
        ag__attention_decompose_backward(it.func, &op, masks, op.operands[3], results);
    assert_ok(ag__func_status(it.func));
    instance_run(&it, c);
    const double *actual = it.reference.values[results[is_forward ? 0 : op.code - AG__OP_ATTENTION_DQ]];
    for (size_t i = 0; i < reference_size(&it.reference, it.op); i++)
        if (!(fabs(actual[i] - it.reference.values[it.op][i]) < 1e-9))
            FAIL("%s: element %zu is %g, not %g", it.name, i, actual[i], it.reference.values[it.op][i]);
    instance_destroy(&it);
}

static void attention_decomposes_with_masks_and_in_blocks(void **state) {
    (void)state;
    static const op_case LONG[] = {
        {AG__OP_ATTENTION, "(4,2n) (2,2n) (2,2n)", .attrs = {.heads = 2, .batch = 2}},
        {AG__OP_ATTENTION_DQ, "(4,n) (2,n) (2,n) (4,n)",
         .attrs = {.heads = 2, .batch = 1, .window = 70, .soft_cap = 2}},
        {AG__OP_ATTENTION_DK, "(4,2n) (2,2n) (2,2n) (4,2n)", .attrs = {.heads = 2, .batch = 2, .window = 70}},
        {AG__OP_ATTENTION_DV, "(4,n) (2,n) (2,n) (4,n) (4,n)p",
         .attrs = {.heads = 2, .batch = 1, .has_layout = 1}},
    };
    for (const op_case *c = CASES; c < CASES + N_CASES; c++)
        for (size_t i = 0; c->attrs.has_layout && i < n_sizes(c); i++)
            expect_decomposes(c, size_at(c, i));
    for (size_t i = 0; i < AG__COUNT(LONG); i++)
        expect_decomposes(&LONG[i], i % 2 ? 1100 : 577);
}

static void expansions_are_equal_and_proven(void **state) {
    (void)state;
    size_t turn = 0;
    for (const op_case *c = CASES; c < CASES + N_CASES; c++)
        for (size_t i = 0; i < n_sizes(c); i++) {
            instance it = instance_create(c, size_at(c, i), &VARIANTS[turn++ % N_VARIANTS]);
            instance_run(&it, c);
            expect_expands(&it, c->code);
            instance_destroy(&it);
        }
}

/* ---- Gradients ---- */

/* sum(dy y), with x moved by `step` along a direction. */
static double moved_loss(instance *it, ag__id x, const double *direction, double step, ag__id dy) {
    const reference *r    = &it->reference;
    double           loss = 0;
    for (size_t i = 0; i < reference_size(r, x); i++)
        r->values[x][i] += step * direction[i];
    reference_run(r);
    for (size_t i = 0; i < reference_size(r, dy); i++)
        loss += r->values[dy][i] * r->values[it->op][i];
    return loss;
}

/* Along a random direction, so that an error in any element shows. */
static void expect_finite_difference(instance *it, ag__id x, ag__id dx, ag__id dy) {
    const reference *r     = &it->reference;
    const double     step  = 1e-7;
    double          *along = calloc(reference_size(r, x), sizeof *along), slope = 0, squares = 0;
    REQUIRE(along);
    for (size_t i = 0; i < reference_size(r, x); i++) {
        along[i] = ag__random_normal(&it->seed);
        slope += along[i] * r->values[dx][i];
        squares += r->values[dx][i] * r->values[dx][i];
    }
    double above = moved_loss(it, x, along, step, dy), below = moved_loss(it, x, along, -2 * step, dy);
    double measured = (above - below) / (2 * step);
    /* The second term is the rounding of the two losses. */
    if (!(fabs(measured - slope) <= 1e-6 * sqrt(squares) + 1e-14 * (1 + fabs(above)) / step))
        FAIL("%s: the rule gives a slope of %.9g, finite differences %.9g", it->name, slope, measured);
    free(along);
}

static bool has_rule(ag__opcode code) {
    if (code == AG__OP_LINEAR || code == AG__OP_RMS_NORM || code == AG__OP_ROPE || code == AG__OP_ATTENTION ||
        code == AG__OP_GATHER || code == AG__OP_GATHER_COLUMNS)
        return true;
    return code != AG__OP_ROUND_TO_INT8 && code != AG__OP_CONV && code != AG__OP_REDUCE_MAX &&
           !ag__op_is(code, AG__COMPOSITE | AG__HOST_ONLY);
}

/* False once there is no such operand. The loss's rule holds only where its second operand is the log-sum-exp
 * of its first, so the random kernels' whole models check that one. */
static bool try_rule(const op_case *c, size_t n, size_t index) {
    instance it     = instance_create(c, n, VARIANTS);
    ag__op   op     = *ag__op_at(it.func, it.op);
    bool     exists = index < ag__n_differentiable_operands(&op) && count_elements(it.func) <= LARGE &&
                  c->code != AG__OP_LOSS;
    if (exists && ag__op_at(it.func, op.operands[index])->code == AG__OP_INPUT) {
        ag__id dy = ag__input(it.func, "dy", op.shape, AG__F32);
        ag__id dx = ag__gradient(it.func, &op, it.op, index, dy);
        ag__output(it.func, "dx", dx, AG__F32);
        if (has_rule(c->code)) {
            instance_run(&it, c);
            REQUIRE(ag__shape_equal(&ag__op_at(it.func, dx)->shape,
                                    &ag__op_at(it.func, op.operands[index])->shape));
            expect_expands(&it, c->code);
            expect_finite_difference(&it, op.operands[index], dx, dy);
        } else {
            assert_fails(ag__func_status(it.func), AG_ERR_UNSUPPORTED, ag__op_name(c->code), "no gradient");
        }
    }
    instance_destroy(&it);
    return exists;
}

static void gradient_rules_agree_with_finite_differences(void **state) {
    (void)state;
    for (const op_case *c = CASES; c < CASES + N_CASES; c++)
        for (size_t i = 0; i < n_sizes(c) && !strchr(c->operands, '!'); i += 2)
            for (size_t index = 0; try_rule(c, size_at(c, i), index);)
                index++;
}

static int create_cpus(void **state) {
    (void)state;
    for (; ag__cpu_isa_at(n_cpus / 2); n_cpus++)
        assert_ok(ag__cpu_create(ag__cpu_isa_at(n_cpus / 2), n_cpus % 2 ? 3 : 1, &cpus[n_cpus]));
    print_message("The best instruction set here is %s.\n", ag__cpu_isa_at(0));
    return 0;
}

static int destroy_cpus(void **state) {
    (void)state;
    while (n_cpus > 0)
        ag__cpu_destroy(cpus[--n_cpus]);
    return 0;
}

int main(void) {
    ag__opcode        codes[AG__N_OPCODES];
    struct CMUnitTest tests[3 + AG__N_OPCODES] = {
        cmocka_unit_test(expansions_are_equal_and_proven),
        cmocka_unit_test(attention_decomposes_with_masks_and_in_blocks),
        cmocka_unit_test(gradient_rules_agree_with_finite_differences),
    };
    for (ag__opcode code = 0; code < AG__N_OPCODES; code++) {
        codes[code]     = code;
        tests[3 + code] = (struct CMUnitTest){.name          = ag__op_name(code),
                                              .test_func     = op_agrees_with_the_reference,
                                              .initial_state = &codes[code]};
    }
    return cmocka_run_group_tests(tests, create_cpus, destroy_cpus);
}
