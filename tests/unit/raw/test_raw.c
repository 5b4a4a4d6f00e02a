/* One kernel on the caller's buffers, in each precision of the CPU. */
#include "../mil/program.h"

#include "base/random.h"
#include "device/device.h"

#include <anegrad/raw.h>

#include <stdio.h>

typedef struct session {
    ag_device *device;
    ag_kernel *kernel;
    size_t     n_notices;
    char       notice[512];
} session;

static void keep_notice(void *user, const char *message) {
    session *s = user;
    s->n_notices++;
    snprintf(s->notice, sizeof s->notice, "%s", message);
}

static void open_device(session *s, const char *precision) {
    *s                        = (session){0};
    ag_device_options options = {sizeof options,     "cpu",        precision, .threads = 1,
                                 .log = keep_notice, .log_user = s};
    assert_ok(ag_device_create(&options, &s->device));
}

static void compile_text(session *s, const char *text) {
    ag_mil *mil;
    assert_ok(ag_mil_parse(text, NULL, &mil));
    assert_ok(ag_kernel_create_from_mil(s->device, mil, NULL, &s->kernel));
    ag_mil_destroy(mil);
}

static void close_session(session *s) {
    ag_kernel_destroy(s->kernel);
    ag_device_destroy(s->device);
}

/* Unequal inputs, named against their order, with an inner size that fills no row. */
static const char matmul[] =
    PROGRAM(HALF(3, 72) " z, " HALF(72, 5) " a", HALF(3, 5) " y = matmul(x = z, y = a);", "y");

static void buffers_are_bound_by_name_in_every_precision(void **state) {
    (void)state;
    static const struct {
        const char *precision;
        double      bound; /* two operands and a result are each rounded to this many bits */
    } cases[] = {{"fp32", 0x1p-20}, {"bf16", 3 * 0x1p-9}, {"fp16", 3 * 0x1p-12}};
    for (size_t c = 0; c < AG__COUNT(cases); c++) {
        session s;
        open_device(&s, cases[c].precision);
        compile_text(&s, matmul);
        float z[3 * 72], a[72 * 5], y[2][3 * 5], expected[3 * 5];
        assert_ok(ag_kernel_bind_input(s.kernel, "a", a, AG__COUNT(a)));
        assert_ok(ag_kernel_bind_input(s.kernel, "z", z, AG__COUNT(z)));
        for (uint64_t run = 0, seed = 1; run < 2; run++) {
            for (size_t i = 0; i < AG__COUNT(a); i++) {
                a[i]                = (float)ag__random_normal(&seed);
                z[i % AG__COUNT(z)] = (float)ag__random_normal(&seed);
            }
            for (size_t i = 0; i < AG__COUNT(expected); i++) {
                double sum = 0;
                for (size_t k = 0; k < 72; k++)
                    sum += (double)z[i / 5 * 72 + k] * a[k * 5 + i % 5];
                expected[i] = (float)sum;
            }
            assert_ok(ag_kernel_bind_output(s.kernel, "y", y[run], AG__COUNT(expected)));
            assert_ok(ag_kernel_run(s.kernel));
            assert_true(relative_error(y[run], expected, AG__COUNT(expected)) < cases[c].bound);
        }
        assert_int_equal(s.n_notices, 0);
        close_session(&s);
    }
}

static void ports_are_listed_and_wrong_bindings_named(void **state) {
    (void)state;
    session s;
    open_device(&s, "fp32");
    compile_text(&s, matmul);
    ag_port port = AG_INIT(ag_port);
    REQUIRE(ag_kernel_port(s.kernel, 2, &port));
    assert_string_equal(port.name, "y");
    assert_true(port.is_output && port.rank == 2 && port.shape[1] == 5 && port.n_values == 15);
    assert_false(ag_kernel_port(s.kernel, 3, &port));

    float values[400] = {0};
    assert_fails(ag_kernel_bind_input(s.kernel, "y", values, 15), AG_ERR_INVALID, "no input called y",
                 "z, a");
    assert_fails(ag_kernel_bind_input(s.kernel, "a", values, 359), AG_ERR_INVALID, "[72,5]", "360", "359");
    assert_ok(ag_kernel_bind_input(s.kernel, "a", values, 360));
    assert_fails(ag_kernel_run(s.kernel), AG_ERR_INVALID, "no buffer is bound to z");
    assert_ok(ag_kernel_bind_input(s.kernel, "z", values, 216));
    assert_ok(ag_kernel_bind_output(s.kernel, "y", values + 359, 15));
    assert_fails(ag_kernel_run(s.kernel), AG_ERR_INVALID, "a and y overlap");
    close_session(&s);
}

/* ---- Built kernels ---- */

static void gated_projection(ag_builder *b) {
    ag_val normed = ag_rms_norm(b, "norm", ag_input(b, "x"), 1e-5);
    ag_val up     = ag_linear(b, "up", normed);
    ag_output(b, "y", ag_scale(b, ag_silu(b, up), *(double *)ag_builder_user(b)));
}

static void a_built_kernel_takes_its_parameters_as_inputs(void **state) {
    (void)state;
    enum { IN = 5, OUT = 3, N = 7 };
    const ag_kernel_input inputs[] = {{"x", {1, IN, 1, N}},
                                      {"norm.weight", {1, IN, 1, 1}},
                                      {"up.weight", {1, OUT, 1, IN}},
                                      {"up.bias", {1, OUT, 1, 1}}};
    float                 values[4][IN * N], y[OUT * N], expected[OUT * N];
    uint64_t              seed = 2;
    for (size_t i = 0; i < 4 * IN * N; i++)
        values[i % 4][i / 4] = (float)ag__random_normal(&seed);
    for (size_t i = 0; i < OUT * N; i++) {
        double squares = 0, sum = 0;
        for (size_t c = 0; c < IN; c++) {
            double x = values[0][c * N + i % N];
            squares += x * x;
            sum += x * values[1][c] * values[2][i / N * IN + c];
        }
        double up   = sum / sqrt(squares / IN + 1e-5) + values[3][i / N];
        expected[i] = (float)(0.5 * up / (1 + exp(-up)));
    }
    for (int in_fp16 = 0; in_fp16 < 2; in_fp16++) {
        session s;
        open_device(&s, in_fp16 ? "fp16" : "fp32");
        ag_kernel_options options = {sizeof options, .inputs = inputs, .n_inputs = 4,
                                     .build = gated_projection, .user = &(double){0.5}};
        assert_ok(ag_kernel_create(s.device, &options, &s.kernel));
        ag_port port = AG_INIT(ag_port);
        for (size_t i = 0; i < 4 && ag_kernel_port(s.kernel, i, &port); i++)
            assert_ok(ag_kernel_bind_input(s.kernel, inputs[i].name, values[i], port.n_values));
        assert_ok(ag_kernel_bind_output(s.kernel, "y", y, OUT * N));
        assert_ok(ag_kernel_run(s.kernel));
        assert_true(relative_error(y, expected, OUT * N) < (in_fp16 ? 3e-3 : 1e-6));
        assert_int_equal(s.n_notices, 0);
        close_session(&s);
    }
}

static void sum_of_inputs(ag_builder *b) {
    ag_output(b, "y", ag_add(b, ag_input(b, "a"), ag_input(b, "b")));
}

static void a_wrong_kernel_is_named_with_its_op_and_shapes(void **state) {
    (void)state;
    session s;
    open_device(&s, "fp16");
    ag_kernel_input   inputs[] = {{"a", {1, 2, 1, 64}}, {"b", {1, 3, 1, 64}}};
    ag_kernel_options options  = {sizeof options, "mine", inputs, 2, .build = sum_of_inputs};
    assert_fails(ag_kernel_create(s.device, &options, &s.kernel), AG_ERR_INVALID, "mine", "add", "[1,2,1,64]",
                 "[1,3,1,64]");
    inputs[1]          = (ag_kernel_input){"b", {1, 2, 1, 1}};
    inputs[0].shape[3] = 20000;
    assert_fails(ag_kernel_create(s.device, &options, &s.kernel), AG_ERR_UNSUPPORTED, "mine", "20032",
                 "[max-extent]");
    inputs[1].name = "a";
    assert_fails(ag_kernel_create(s.device, &options, &s.kernel), AG_ERR_INVALID, "\"a\" is given twice");
    options        = (ag_kernel_options){sizeof options,      "mine", inputs, 1, .build = gated_projection,
                                         .user = &(double){1}};
    inputs[0].name = "x";
    assert_fails(ag_kernel_create(s.device, &options, &s.kernel), AG_ERR_INVALID, "mine", "norm.weight");
    assert_null(s.kernel);
    close_session(&s);
}

/* ---- Overflow ---- */

static void run_on(session *s, const float *x, size_t n_x, float *y, size_t n_y) {
    assert_ok(ag_kernel_bind_input(s->kernel, "x", x, n_x));
    assert_ok(ag_kernel_bind_output(s->kernel, "y", y, n_y));
    assert_ok(ag_kernel_run(s->kernel));
}

static void fill(float *values, size_t count, float value) {
    for (size_t i = 0; i < count; i++)
        values[i] = value;
}

static const char rms_norm[] = PROGRAM(
    HALF(1, 64, 1, 1) " x",
    HALF(1, 64, 1, 1) " squares = square(x = x);" HALF(
        1, 1, 1, 1) " mean = reduce_mean(x = squares, axes "
                    "= " INTS(1, 1) ", keep_dims = "
                                    "bool(true));" HALF(1, 1, 1, 1) " scale = "
                                                                    "rsqrt(x = "
                                                                    "mean, "
                                                                    "epsilon = "
                                                                    "fp16(0))"
                                                                    ";" HALF(1, 64, 1,
                                                                             1) " y = mul(x = x, y = scale);",
    "y");

/* In fp16 the result would be all zeros, with no infinity or NaN to show for it. */
static void check_norm_with_outlier(session *s, const char *culprit) {
    float x[64], y[64], expected[64];
    compile_text(s, rms_norm);
    fill(x, 64, 1);
    run_on(s, x, 64, y, 64);
    assert_memory_equal(y, x, sizeof x);
    assert_int_equal(s->n_notices, 0);

    x[17] = 300;
    for (size_t i = 0; i < 64; i++)
        expected[i] = (float)(x[i] / sqrt((63 + 300.0 * 300) / 64));
    for (int run = 0; run < 2; run++) {
        run_on(s, x, 64, y, 64);
        assert_true(relative_error(y, expected, 64) < 1e-6);
    }
    assert_int_equal(s->n_notices, 1);
    if (!strstr(s->notice, culprit) || !strstr(s->notice, "fp32 on the CPU")) FAIL("%s", s->notice);
    close_session(s);
}

static void a_norm_with_an_outlier_matches_fp32(void **state) {
    (void)state;
    session s;
    open_device(&s, "fp16");
    check_norm_with_outlier(&s, "main: squares");
}

static const ag__device_ops *telling_ops;

static ag_status submit_silently(ag_device *device, ag__call *call, double *span) {
    ag_status status    = telling_ops->submit(device, call, span);
    device->overflow[0] = '\0';
    return status;
}

static void overflow_is_found_on_a_device_that_cannot_tell(void **state) {
    (void)state;
    session s;
    open_device(&s, "fp16");
    telling_ops               = s.device->ops;
    ag__device_ops silent_ops = *telling_ops;
    silent_ops.submit         = submit_silently;
    s.device->ops             = &silent_ops;
    check_norm_with_outlier(&s, "an intermediate value");
}

static void a_dot_product_past_the_ceiling_matches_fp32(void **state) {
    (void)state;
    session s;
    float   x[64], ones[64], y = 0;
    open_device(&s, "fp16");
    compile_text(&s, PROGRAM(HALF(64) " w, " HALF(64) " x", "fp16 y = matmul(x = w, y = x);", "y"));
    fill(ones, 64, 1);
    assert_ok(ag_kernel_bind_input(s.kernel, "w", ones, 64));
    static const float values[] = {600, 500, 1e5f};
    for (size_t i = 0; i < AG__COUNT(values); i++) {
        fill(x, 64, values[i]);
        run_on(&s, x, 64, &y, 1);
        assert_true(y == 64 * values[i]);
        assert_int_equal(s.n_notices, i < 2 ? 1 : 2);
        assert_non_null(strstr(s.notice, i < 2 ? "matmul" : "main: x is out"));
    }
    close_session(&s);
}

static void an_offset_slice_keeps_a_large_value(void **state) {
    (void)state;
    session s;
    float   y[2];
    open_device(&s, "fp16");
    compile_text(&s, PROGRAM(HALF(1, 3) " x",
                             HALF(1, 2) " y = slice_by_size(x = x, begin = " INTS(2, 0, 1) ", size = " INTS(
                                 2, 1, 2) ");",
                             "y"));
    run_on(&s, (float[]){1, 2, 5000}, 3, y, 2);
    assert_true(y[0] == 2 && y[1] == 5000);
    close_session(&s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_are_bound_by_name_in_every_precision),
        cmocka_unit_test(ports_are_listed_and_wrong_bindings_named),
        cmocka_unit_test(a_built_kernel_takes_its_parameters_as_inputs),
        cmocka_unit_test(a_wrong_kernel_is_named_with_its_op_and_shapes),
        cmocka_unit_test(a_norm_with_an_outlier_matches_fp32),
        cmocka_unit_test(overflow_is_found_on_a_device_that_cannot_tell),
        cmocka_unit_test(a_dot_product_past_the_ceiling_matches_fp32),
        cmocka_unit_test(an_offset_slice_keeps_a_large_value),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
