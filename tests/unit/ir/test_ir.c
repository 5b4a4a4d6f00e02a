/* Making IR functions: what is refused, how errors stick, and what counts as equal. */
#include "ir/expand.h"
#include "support/support.h"

#include <math.h>

#define ACT(channels, tokens)      \
    {                              \
        4, {                       \
            1, channels, 1, tokens \
        }                          \
    }

static ag__func *new_function(void) {
    ag__func *func;
    assert_ok(ag__func_create("k", &func));
    return func;
}

static ag__id activation(ag__func *func, size_t channels, size_t tokens) {
    return ag__input(func, "x", ag__shape4(1, channels, 1, tokens), AG__F32);
}

static void wrong_shapes_are_refused_with_the_kernel_the_op_and_the_shapes(void **state) {
    (void)state;
    static const struct {
        const char *cause;
        ag__op      op;
        ag__shape   operands[4];
    } REFUSED[] = {
        {"or one of them 1", {.code = AG__OP_ADD}, {ACT(3, 5), ACT(2, 5)}},
        {"number of elements", {.code = AG__OP_RESHAPE, .shape = ACT(4, 4)}, {ACT(3, 5)}},
        {"rank is above 5", {.code = AG__OP_RESHAPE, .shape.rank = 6}, {ACT(3, 5)}},
        {"each axis once", {.code = AG__OP_TRANSPOSE, .attrs.index = {0, 1, 1, 3}}, {ACT(3, 5)}},
        {"past the end", {.code = AG__OP_SLICE, .attrs.index = {0, 2}, .shape = ACT(2, 5)}, {ACT(3, 5)}},
        {"past the end",
         {.code = AG__OP_SLICE, .attrs.index = {0, SIZE_MAX}, .shape = ACT(2, 5)},
         {ACT(3, 5)}},
        {"an extent is 0", {.code = AG__OP_SLICE, .shape = ACT(0, 5)}, {ACT(3, 5)}},
        {"other axes", {.code = AG__OP_CONCAT, .attrs.axis = 1}, {ACT(3, 5), ACT(3, 4)}},
        {"no such axis", {.code = AG__OP_CONCAT, .attrs.axis = 9}, {ACT(3, 5), ACT(3, 5)}},
        {"no such axis", {.code = AG__OP_REDUCE_SUM, .attrs.axis = 4}, {ACT(3, 5)}},
        {"2^40", {.code = AG__OP_MUL}, {ACT(1 << 30, 1), ACT(1, 1 << 30)}},
        {"inner sizes", {.code = AG__OP_MATMUL}, {{2, {3, 5}}, {2, {3, 5}}}},
        {"leading axes", {.code = AG__OP_MATMUL}, {{3, {2, 3, 5}}, {3, {3, 5, 3}}}},
        {"two axes", {.code = AG__OP_MATMUL}, {{1, {3}}, {2, {3, 5}}}},
        {"input channels", {.code = AG__OP_CONV}, {ACT(3, 5), {4, {2, 4, 1, 1}}}},
        {"weight has columns", {.code = AG__OP_LINEAR}, {ACT(3, 5), ACT(3, 7)}},
        {"[1,C,1,N]", {.code = AG__OP_LINEAR}, {ACT(3, 5), {4, {2, 5, 1, 7}}}},
        {"must divide", {.code = AG__OP_RMS_NORM}, {ACT(6, 5), ACT(4, 1)}},
        {"epsilon", {.code = AG__OP_RMS_NORM, .attrs.number = NAN}, {ACT(6, 5), ACT(3, 1)}},
        {"head size", {.code = AG__OP_ROPE}, {ACT(6, 5), ACT(2, 5), ACT(2, 5)}},
        {"number of heads", {.code = AG__OP_ATTENTION, .attrs.batch = 1}, {ACT(6, 4), ACT(6, 4), ACT(6, 4)}},
        {"whole heads",
         {.code = AG__OP_ATTENTION, .attrs = {.heads = 3, .batch = 1}},
         {ACT(6, 4), ACT(4, 4), ACT(4, 4)}},
        {"the batch",
         {.code = AG__OP_ATTENTION, .attrs = {.heads = 3, .batch = 3}},
         {ACT(6, 4), ACT(2, 4), ACT(2, 4)}},
    };
    for (size_t i = 0; i < AG__COUNT(REFUSED); i++) {
        ag__func *func = new_function();
        ag__op    op   = REFUSED[i].op;
        for (const ag__shape *shape = REFUSED[i].operands; shape->rank; shape++)
            op.operands[op.n_operands++] = ag__input(func, "x", *shape, AG__F32);
        assert_int_equal(ag__emit(func, op), 0);
        assert_fails(ag__func_status(func), AG_ERR_INVALID, "k: ", ag__op_name(op.code), REFUSED[i].cause,
                     ag__shape_text(&REFUSED[i].operands[0]).text);
        ag__func_destroy(func);
    }
}

static void the_first_error_sticks(void **state) {
    (void)state;
    ag__func *func = new_function(), *expanded;
    ag__id    x = activation(func, 3, 5), bad = ag__add(func, x, activation(func, 2, 5));
    size_t    n_ops = func->ops.count;
    assert_int_equal(ag__mul(func, x, x), 0);
    assert_int_equal(ag__matmul(func, x, false, bad, false), 0);
    assert_int_equal(ag__slice(func, bad, 9, 0, 1), 0);
    assert_int_equal(ag__swap_axes(func, 1000, 0, 1), 0);
    assert_int_equal(ag__reshape(func, 1000, ag__shape4(1, 1, 1, 1)), 0);
    ag__output(func, "y", x, AG__F32);
    assert_int_equal(func->ops.count, n_ops);
    assert_int_equal(func->outputs.count, 0);
    assert_fails(ag__func_status(func), AG_ERR_INVALID, "k: add([1,3,1,5], [1,2,1,5])");
    assert_fails(ag__expand(func, &expanded), AG_ERR_INVALID, "k: add(");
    assert_null(expanded);
    ag__func_destroy(func);
}

static void a_value_from_elsewhere_is_refused(void **state) {
    (void)state;
    for (ag__id stray = 0; stray <= 2; stray += 2) {
        ag__func *func = new_function(), *other = new_function();
        ag__add(func, activation(func, 3, 5), stray);
        assert_fails(ag__func_status(func), AG_ERR_INVALID, "add: operand 2 is no value");
        ag__output(other, "y", stray, AG__F32);
        assert_fails(ag__func_status(other), AG_ERR_INVALID, "port \"y\"");
        ag__func_destroy(func);
        ag__func_destroy(other);
    }
}

static void any_number_of_values_can_be_joined(void **state) {
    (void)state;
    ag__func *func = new_function();
    ag__id    values[100];
    for (size_t count = 1; count <= AG__COUNT(values); count++) {
        values[count - 1] = activation(func, count, 5);
        assert_int_equal(ag__shape_of(func, ag__concat(func, values, count, 1)).dim[1],
                         count * (count + 1) / 2);
    }
    ag__concat(func, values, 0, 1);
    assert_fails(ag__func_status(func), AG_ERR_INVALID, "concat cannot take 0 operands");
    ag__func_destroy(func);
}

/* tanh(x) + factor x, with the terms made in either order. */
static ag__func *expanded_sum(double factor, bool backwards) {
    ag__func *func = new_function(), *expanded;
    ag__id    x = activation(func, 3, 5), second = backwards ? ag__scale(func, x, factor) : 0;
    ag__id    first = ag__unary(func, AG__OP_TANH, x);
    ag__output(func, "y", ag__add(func, first, second ? second : ag__scale(func, x, factor)), AG__F16);
    assert_ok(ag__expand(func, &expanded));
    ag__func_destroy(func);
    return expanded;
}

static void an_expansion_depends_on_the_maths_alone(void **state) {
    (void)state;
    ag__func *funcs[] = {expanded_sum(3, false), expanded_sum(3, true), expanded_sum(5, false)};
    assert_true(ag__func_equal(funcs[0], funcs[1]));
    assert_false(ag__func_equal(funcs[0], funcs[2]));
    for (size_t i = 0; i < AG__COUNT(funcs); i++)
        ag__func_destroy(funcs[i]);
}

static void flops_count_products_and_the_unmasked_scores(void **state) {
    (void)state;
    ag__func *func = new_function();
    ag__id    w = activation(func, 6, 4), y = ag__binary(func, AG__OP_LINEAR, w, activation(func, 4, 10));
    assert_int_equal(ag__func_flops(func), 2 * 6 * 4 * 10);
    ag__emit(func, (ag__op){.code       = AG__OP_ATTENTION,
                            .n_operands = 3,
                            .operands   = {y, y, y},
                            .attrs      = {.heads = 2, .batch = 2}});
    /* Two windows of 15 pairs, and two products over 6 channels. */
    assert_int_equal(ag__func_flops(func), 2 * 6 * 4 * 10 + 2 * (2 * 15) * (2 * 6));
    ag__func_destroy(func);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_shapes_are_refused_with_the_kernel_the_op_and_the_shapes),
        cmocka_unit_test(the_first_error_sticks),
        cmocka_unit_test(a_value_from_elsewhere_is_refused),
        cmocka_unit_test(any_number_of_values_can_be_joined),
        cmocka_unit_test(an_expansion_depends_on_the_maths_alone),
        cmocka_unit_test(flops_count_products_and_the_unmasked_scores),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
