/* The faults that public projects report, chip by chip, and what the device does about each. */
#include "fixture.h"

#include "ane/ane.h"
#include "base/apple_cores.h"
#include "mil/check.h"

#include <stdlib.h>

static fixture f;

static void start_up_finds_exactly_the_chips_faults(void **state) {
    (void)state;
    for (int generation = 1; generation <= 5; generation++) {
        for (int has_errors = 0; has_errors < 2; has_errors++) {
            char settings[64];
            snprintf(settings, sizeof settings, "chip=%d,tier=Max,hardware_errors=%d", generation,
                     has_errors);
            assert_ok(fixture_open(&f, settings, false));
            const ag__chip *chip = f.device.traits.chip;
            assert_string_equal(chip->name, ((char[]){'m', (char)('0' + generation), '-', 'm', 'a', 'x', 0}));
            assert_int_equal(ag__ane_of(&f.device)->faults,
                             has_errors ? ag__chip_faults(chip) & ~(unsigned)AG__FAULT_ROUNDING : 0);
            if (has_errors)
                assert_int_equal(f.device.traits.rewrites | AG__INT8_BY_BLOCKWISE, ag__chip_rewrites(chip));
            fixture_close(&f, 0);
        }
    }
    assert_ok(fixture_open(&f, "chip=7,faults=16", false)); /* a chip yet to come, whose sums overflow to 0 */
    assert_null(f.device.traits.chip);
    assert_true(f.device.traits.rewrites & AG__SCALE_MATMULS);
    fixture_close(&f, 0);
    assert_ok(fixture_open(&f, "chip=3,reject_op=softmax", false)); /* the check itself is refused */
    assert_int_equal(f.device.traits.rewrites | AG__INT8_BY_BLOCKWISE,
                     ag__chip_rewrites(f.device.traits.chip));
    fixture_close(&f, 0);
}

static void auto_keeps_off_an_ultra_before_macos_27(void **state) {
    (void)state;
    assert_fails(fixture_open(&f, "chip=3,tier=Ultra,macos=26", true), AG_ERR_UNAVAILABLE, "kernel panics");
    assert_int_equal(standin_count("panics"), 0);
    fixture_close(&f, 0);
    assert_ok(fixture_open(&f, "chip=3,tier=Ultra,macos=26", false));
    assert_noticed(&f, "kernel panics");
    assert_true(standin_count("panics") > 0);
    fixture_close(&f, 0);
    assert_ok(fixture_open(&f, "chip=3,tier=Ultra,macos=27", true));
    assert_string_equal(f.notices, "");
    fixture_close(&f, 0);
}

static void failed_compiles_are_paced(void **state) {
    (void)state;
    assert_ok(fixture_open(&f, "reject_kernel=2", true));
    assert_ok(fixture_compile(&f, 1, 1));
    assert_true(standin_count("compiles") >= 8); /* four of which failed */
    assert_int_equal(standin_count("compiler_stalls"), 0);
    fixture_close(&f, 0);
}

static ag__id start(ag__func **func, size_t width) {
    assert_ok(ag__func_create("kAlone", func));
    return ag__input(*func, "x", ag__shape4(1, 128, 1, width), AG__F16);
}

static void a_fallback_changes_ops(void **state) {
    (void)state;
    ag__func *func;
    assert_ok(fixture_open(&f, "hardware_errors,reject_op=exp", false));
    ag__id x = start(&func, 128);
    ag__output(func, "y", ag__unary(func, AG__OP_SILU, x), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 2), (2 / (1 + exp(-2))), 0.01);
    assert_noticed(&f, "kAlone runs on the Neural Engine only with other ops: compiling failed");
    fixture_close(&f, 0);

    assert_ok(fixture_open(&f, "disputed", false));
    x                           = start(&func, 96);
    x                           = ag__reshape(func, x, ag__shape4(1, 64, 1, 192));
    func->inputs.items[0].pitch = 128;
    ag__output(func, "y", ag__along(func, AG__OP_SOFTMAX, x, 3), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 2), (1.0 / 192), 1e-5);
    assert_noticed(&f, "only with other ops: evaluating failed");
    assert_string_equal(ag_device_name(&f.device), "ane (stand-in)");
    fixture_close(&f, 0);
}

static void real_data_shows_what_seeded_inputs_do_not(void **state) {
    (void)state;
    ag__func *func;
    assert_ok(fixture_open(&f, "corrupt_large=100", true));
    assert_ok(fixture_compile(&f, 1, 1));
    static float w[CHANNELS * PITCH], x[INNER * TOKENS];
    for (size_t i = 0; i < AG__COUNT(w); i++) {
        size_t row = i / PITCH;
        w[i]       = 1e-5f * (float)(i * 7 % 13 * row);
    }
    for (size_t i = 0; i < AG__COUNT(x); i++)
        x[i] = i % TOKENS == 1 ? 200 : (float)(i % 5) - 2;
    for (int step = 0; step < 3; step++) { /* right at once, then with other ops, then on the CPU */
        double times[2];
        fixture_write(&f, &f.w, w, AG__COUNT(w));
        fixture_write(&f, &f.x, x, AG__COUNT(x));
        for (size_t i = 0; i < f.n_kernels; i++)
            assert_ok(f.device.ops->submit(&f.device, f.calls[i], times));
        assert_ok(f.device.ops->wait(&f.device, f.calls[f.n_kernels - 1]));
        fixture_check_result(&f);
    }
    assert_noticed(&f, "kFirst is compiled again with other ops: on real data, output h is");
    assert_noticed(&f, "one kernel moves to the CPU: kFirst");
    fixture_close(&f, 0);

    /* Sums overflow to 0 only after start-up, so no rewrite guards them. */
    assert_ok(fixture_open(&f, "", false));
    standin_configure("faults=16");
    ag__id square = start(&func, 128);
    square        = ag__reshape(func, square, ag__shape4(1, 1, 128, 128));
    ag__output(func, "y", ag__matmul(func, square, false, square, false), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 20), 51200, 0);
    fixture_close(&f, 0);
}

static void the_stand_in_refuses_what_the_rule_checker_passes(void **state) {
    (void)state;
    static const char *const cases[][4] = {
        {"", "32000",
         "conv(x = x, weight = w, strides = tensor<int32, [2]>([1, 1]), pad_type = string(\"valid\"), "
         "pad = tensor<int32, [4]>([0, 0, 0, 0]), dilations = tensor<int32, [2]>([1, 1]), groups = int32(1))",
         "32000 input channels"},
        {"disputed", "1", "silu(x = x)", "the silu op"},
        {"disputed", "1", "rsqrt(x = x, epsilon = fp16(1))", "rsqrt"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        char text[1024];
        snprintf(
            text, sizeof text,
            "program(1.3) { func main<ios18>(tensor<fp16, [1, %s, 1, 64]> a, tensor<fp16, [1, %s, 1, 64]> x) "
            "{\n"
            "tensor<fp16, [1, %s, 1, 1]> w = slice_by_size(x = a, begin = tensor<int32, [4]>([0, 0, 0, 0]), "
            "size = tensor<int32, [4]>([1, -1, 1, 1]));\n"
            "tensor<fp16, [1, 1, 1, 64]> y = %s; } -> (y); }",
            cases[i][1], cases[i][1], cases[i][1], cases[i][2]);
        ag__mil_program *program;
        ag__ane_model    model;
        assert_ok(ag__mil_parse(text, strlen(text), &program));
        assert_ok(ag__mil_require_rules(program, NULL, AG__ALL_CHIPS));
        ag__mil_program_destroy(program);
        assert_ok(fixture_open(&f, cases[i][0], false));
        assert_fails(ag__ane_model_load(&ag__ane_of(&f.device)->runtime, AG__CLIENT_PATH,
                                        &(ag__mil_bundle){.text = text, .length = strlen(text)}, &model),
                     AG_ERR_UNSUPPORTED, cases[i][3]);
        fixture_close(&f, 0);
    }
}

static const char *const *levels; /* each a name, or "" for none, and then a count */

static int read_levels(const char *key, void *value, size_t *size, void *new_value, size_t new_size) {
    (void)new_value, (void)new_size;
    const char *const *level = levels;
    for (int i = '0'; *level && i < key[strlen("hw.perflevel")]; i++)
        level += 2;
    if (!*level || (strstr(key, ".name") && !level[0][0])) return -1;
    if (strstr(key, ".name"))
        snprintf(value, *size, "%s", level[0]);
    else
        *(int *)value = (int)strtol(level[1], NULL, 10);
    return 0;
}

static void every_fast_level_of_cores_counts(void **state) {
    (void)state;
    levels = (const char *[]){"Super", "6", "Performance", "12", NULL};
    assert_int_equal(ag__count_fast_cores(read_levels), 18);
    levels = (const char *[]){"Performance", "4", "Efficiency", "6", NULL};
    assert_int_equal(ag__count_fast_cores(read_levels), 4);
    levels = (const char *[]){"", "8", "", "2", NULL};
    assert_int_equal(ag__count_fast_cores(read_levels), 8);
    levels = (const char *[]){NULL};
    assert_int_equal(ag__count_fast_cores(read_levels), 0);
    levels = NULL;
}

int main(void) {
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(start_up_finds_exactly_the_chips_faults),
        cmocka_unit_test(auto_keeps_off_an_ultra_before_macos_27),
        cmocka_unit_test(failed_compiles_are_paced),
        cmocka_unit_test(a_fallback_changes_ops),
        cmocka_unit_test(real_data_shows_what_seeded_inputs_do_not),
        cmocka_unit_test(the_stand_in_refuses_what_the_rule_checker_passes),
        cmocka_unit_test(every_fast_level_of_cores_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
