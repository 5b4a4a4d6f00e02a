/* The doctor's probes: small programs, each with one form on which public reports disagree or that
 * none covers. They skip the rule checker, and pass if they agree with the CPU. docs/ane.md lists them. */
#include "ane/inspect.h"

#include "ane/ane.h"

#include <stdio.h>

enum { C = 128, W = 64 };

static ag__id in(ag__func *f, size_t channels, size_t height, size_t width) {
    char name[24];
    snprintf(name, sizeof name, "i%02zu", f->inputs.count);
    return ag__input(f, name, ag__shape4(1, channels, height, width), AG__F16);
}

static void out(ag__func *f, ag__id value) {
    char name[24];
    snprintf(name, sizeof name, "o%02zu", f->outputs.count);
    ag__output(f, name, value, AG__F16);
}

static ag__id shift(ag__func *f, ag__id x, double amount) {
    return ag__add(f, x, ag__scalar(f, amount));
}

/* Values in (-0.125, 0.125) that differ from one constant to the next. */
static ag__id weights(ag__func *f, ag__shape shape) {
    size_t count  = ag__shape_size(&shape);
    float *values = ag__arena_alloc(&f->arena, count, sizeof *values);
    if (!values) return ag__func_fail(f, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(0.125 * sin((double)(i * i + f->ops.count)));
    return ag__constant(f, shape, values, AG__F32);
}

/* ---- Ports and files ---- */

static void unequal_inputs(ag__func *f) {
    ag__id small = in(f, C, 1, W), large = in(f, 8 * C, 1, W), last = in(f, C, 1, W);
    out(f, ag__sub(f, ag__mul(f, small, ag__slice(f, large, 1, C, C)), last));
}

static void unequal_outputs(ag__func *f) {
    ag__id x = in(f, 8 * C, 1, W);
    out(f, ag__scale(f, ag__slice(f, x, 1, C, C), 2));
    out(f, ag__mul(f, x, x));
}

static void width_32(ag__func *f) {
    out(f, ag__scale(f, in(f, C, 1, 32), 2));
}

static void width_1(ag__func *f) {
    out(f, ag__scale(f, in(f, C, 1, 1), 2));
}

static void two_convs(ag__func *f) {
    ag__id x = in(f, C, 1, W);
    for (int i = 0; i < 2; i++)
        x = ag__binary(f, AG__OP_CONV, x, weights(f, ag__shape4(C, C, 1, 1)));
    out(f, x);
}

/* ---- Axes and arguments ---- */

static void broadcast_column(ag__func *f) {
    ag__id x = in(f, C, 1, W);
    out(f, ag__mul(f, x, ag__slice(f, in(f, C, 1, W), 3, 0, 1)));
}

static void broadcast_scalar(ag__func *f) {
    ag__id x = in(f, C, 1, W);
    out(f, ag__mul(f, x, ag__slice(f, in(f, 1, 1, W), 3, 0, 1)));
}

static void slice_heights(ag__func *f) {
    out(f, ag__scale(f, ag__slice(f, in(f, 4, W, W), 2, W / 2, W / 2), 2));
}

static void concat_along(ag__func *f, size_t axis) {
    ag__id parts[2];
    for (int i = 0; i < 2; i++)
        parts[i] = in(f, 4, W, W);
    out(f, ag__concat(f, parts, 2, axis));
}

static void concat_heights(ag__func *f) {
    concat_along(f, 2);
}

static void concat_widths(ag__func *f) {
    concat_along(f, 3);
}

static void sum_heights(ag__func *f) {
    out(f, ag__along(f, AG__OP_REDUCE_SUM, in(f, C, 8, W), 2));
}

static void swap_channels_and_heights(ag__func *f) {
    out(f, ag__scale(f, ag__swap_axes(f, in(f, C, 2, W), 1, 2), 2));
}

static void reciprocal(ag__func *f) {
    out(f, ag__pow(f, shift(f, in(f, C, 1, W), 2), -1));
}

static void softmax_of_192(ag__func *f) {
    out(f, ag__along(f, AG__OP_SOFTMAX, ag__scale(f, in(f, 4, W, 192), 3), 3));
}

static void softmax_of_16384(ag__func *f) {
    out(f, ag__scale(f, ag__along(f, AG__OP_SOFTMAX, in(f, 1, W, 16384), 3), 1024));
}

static void softmax_by_exp(ag__func *f) {
    ag__id x = ag__scale(f, in(f, 4, W, C), 3);
    ag__id e = ag__unary(f, AG__OP_EXP, ag__sub(f, x, ag__along(f, AG__OP_REDUCE_MAX, x, 3)));
    out(f, ag__binary(f, AG__OP_DIV, e, ag__along(f, AG__OP_REDUCE_SUM, e, 3)));
}

static void small_silu(ag__func *f) {
    ag__id x = ag__scale(f, in(f, C, 1, W), 0.25);
    out(f, ag__mul(f, x, ag__unary(f, AG__OP_SIGMOID, x)));
}

static void small_silu_by_exp(ag__func *f) {
    ag__id x = ag__scale(f, in(f, C, 1, W), 0.25);
    out(f, ag__binary(f, AG__OP_DIV, x, shift(f, ag__unary(f, AG__OP_EXP, ag__scale(f, x, -1)), 1)));
}

static void matmul_of(ag__func *f, size_t inner, bool transpose_x) {
    ag__id x = transpose_x ? in(f, 2, inner, W) : ag__slice(f, in(f, 2, W, C), 3, 0, inner);
    out(f, ag__matmul(f, x, transpose_x, in(f, 2, inner, W), false));
}

static void inner_72(ag__func *f) {
    matmul_of(f, 72, false);
}

static void inner_16(ag__func *f) {
    matmul_of(f, 16, false);
}

/* As in the backward pass of a head that is not split. */
static void inner_16000(ag__func *f) {
    ag__id w = in(f, 1, 16000, C);
    out(f, ag__matmul(f, w, true, in(f, 1, 16000, W), false));
}

static void transposed_x(ag__func *f) {
    matmul_of(f, C, true);
}

static void constant_operand(ag__func *f) {
    ag__id x = in(f, 1, C, W);
    out(f, ag__matmul(f, weights(f, ag__shape4(1, 1, C, C)), false, x, false));
}

static void weight_as_input(ag__func *f) {
    ag__id x = in(f, C, 1, W), w = in(f, C, 1, C);
    out(f, ag__binary(f, AG__OP_CONV, x, ag__reshape(f, w, ag__shape4(C, C, 1, 1))));
}

/* ---- Ranges ---- */

static void large_width_slice(ag__func *f) {
    out(f, ag__slice(f, ag__scale(f, in(f, C, 1, 2 * W), 5000), 3, W, W));
}

/* 64 products of values near `size`. */
static ag__id sum_of_products(ag__func *f, double size) {
    ag__id x = ag__scale(f, shift(f, in(f, 1, W, W), 8), size / 8);
    ag__id y = ag__scale(f, shift(f, in(f, 1, W, W), 8), size / 8);
    return ag__matmul(f, x, false, y, false);
}

static void large_sum(ag__func *f) {
    out(f, sum_of_products(f, 25));
}

static void small_products(ag__func *f) {
    out(f, ag__scale(f, sum_of_products(f, 0x1p-9), 1024));
}

typedef struct probe {
    const char *name;
    void (*build)(ag__func *f);
    void (*build_second)(ag__func *f); /* another function in the same program, or NULL */
    ag__ane_variant variant;
} probe;

static const probe probes[] = {
    {.name = "inputs of unequal size", unequal_inputs},
    {.name = "outputs of unequal size", unequal_outputs},
    {.name = "a port 32 wide", width_32},
    {.name = "a port 1 wide", width_1},
    {.name = "two tensors in one weight file", two_convs},
    {.name = "two weight files", two_convs, .variant = AG__VARIANT_JOINED},
    {.name = "two functions in one program", two_convs, unequal_inputs},
    {.name = "a width slice of 1, broadcast", broadcast_column},
    {.name = "a run-time scalar, broadcast", broadcast_scalar},
    {.name = "slice_by_size on axis 2", slice_heights},
    {.name = "concat on axis 2", concat_heights},
    {.name = "concat on axis 3", concat_widths},
    {.name = "reduce_sum on axis 2", sum_heights},
    {.name = "transpose by [0,2,1,3]", swap_channels_and_heights},
    {.name = "pow with exponent -1", reciprocal},
    {.name = "softmax over 192 keys", softmax_of_192},
    {.name = "softmax over 16384 keys", softmax_of_16384},
    {.name = "softmax by reduce_max, exp and real_div", softmax_by_exp},
    {.name = "SiLU of small inputs", small_silu},
    {.name = "SiLU of small inputs by exp and real_div", small_silu_by_exp},
    {.name = "matmul with inner size 72", inner_72},
    {.name = "matmul with inner size 16", inner_16},
    {.name = "matmul with inner size 16000", inner_16000},
    {.name = "matmul with transpose_x", transposed_x},
    {.name = "matmul with a constant operand", constant_operand},
    {.name = "conv with a run-time weight", weight_as_input},
    {.name = "a width slice that holds 5000", large_width_slice},
    {.name = "a matmul that sums to 40000", large_sum},
    {.name = "a matmul with products near 4e-6", small_products},
};

static ag_status build(void (*body)(ag__func *f), ag__func **func) {
    AG__TRY(ag__func_create("probe", func));
    body(*func);
    return ag__func_status(*func);
}

static ag_status run(ag__ane *ane, const probe *which, double *error) {
    ag__func *funcs[2] = {NULL, NULL};
    ag_status status   = build(which->build, &funcs[0]);
    if (status == AG_OK && which->build_second) status = build(which->build_second, &funcs[1]);
    if (status != AG_OK) {
        ag__func_destroy(funcs[0]);
        ag__func_destroy(funcs[1]);
        return status;
    }
    ag__ane_program *program;
    AG__TRY(ag__ane_probe_create(ane, funcs, funcs[1] ? 2 : 1, &program));
    program->variant = which->variant;
    status           = ag__ane_program_load(program);
    if (status == AG_OK) status = ag__ane_self_check(program);
    *error = program->procedures[0].error;
    ag__ane_program_destroy(program);
    return status;
}

void ag__ane_probe(ag_device *device, ag__report report) {
    ag__ane *ane = ag__ane_of(device);
    for (size_t i = 0; ane && !ane->worker.hung && i < AG__COUNT(probes); i++) {
        double error = 0;
        if (run(ane, &probes[i], &error) == AG_OK)
            ag__report_number(&report, probes[i].name, 100 * error, "% error", NULL);
        else
            ag__report_text(&report, probes[i].name, ag_last_error(), true);
    }
}
