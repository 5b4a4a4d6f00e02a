/* From the IR to text and back. */
#include "program.h"

#include "mil/check.h"
#include "mil/emit.h"

#include <math.h>
#include <stdlib.h>

static float weights[6 * 4];

/* Each of the 14 proven ops, and a tensor constant that occurs twice. */
static ag__func *every_op(void) {
    for (size_t i = 0; i < AG__COUNT(weights); i++)
        weights[i] = 0.1f * (float)i - 1;
    ag__func *f;
    assert_ok(ag__func_create("every_op", &f));
    ag__id x = ag__input(f, "i00", ag__shape4(1, 4, 1, 64), AG__F16);
    ag__id y = ag__input(f, "i01", ag__shape4(1, 1, 64, 128), AG__F16);
    ag__id a = ag__binary(f, AG__OP_CONV, x, ag__constant(f, ag__shape4(6, 4, 1, 1), weights, AG__F32));
    f->ops.items[a].name = "2nd \"proj\"";
    ag__id squares       = ag__along(f, AG__OP_REDUCE_SUM, ag__mul(f, a, a), 1);
    ag__id scale         = ag__pow(f, ag__add(f, squares, ag__scalar(f, 1e-5)), -0.5);
    ag__id gate          = ag__unary(f, AG__OP_SIGMOID, ag__slice(f, a, 1, 2, 3));
    ag__output(f, "o00", ag__concat(f, (ag__id[]){scale, gate}, 2, 1), AG__F16);
    ag__id bias = ag__constant(f, ag__shape4(1, 24, 1, 1), weights, AG__F32);
    ag__id columns =
        ag__swap_axes(f, ag__reshape(f, ag__sub(f, scale, bias), ag__shape4(1, 1, 24, 64)), 2, 3);
    ag__output(f, "o01", ag__along(f, AG__OP_SOFTMAX, ag__matmul(f, columns, true, y, false), 3), AG__F16);
    assert_ok(ag__func_status(f));
    return f;
}

static ag__mil_bundle emitted(const ag__func *func, size_t n_copies, ag__mil_emit_options options) {
    ag__mil_bundle bundle;
    assert_ok(ag__mil_emit((const ag__func *[]){func, func}, n_copies, &options, &bundle));
    ag__mil_program *program = parsed(bundle.text);
    assert_ok(ag__mil_require_rules(program, &bundle.files, AG__ALL_CHIPS));
    ag__mil_program_destroy(program);
    return bundle;
}

static void assert_golden(const char *path, const char *text) {
    char  *golden;
    size_t length;
    if (getenv("ANEGRAD_UPDATE_GOLDEN")) assert_ok(ag__file_write(path, text, strlen(text)));
    assert_ok(ag__file_read(path, SIZE_MAX / 2, &golden, &length));
    if (strcmp(golden, text) != 0) FAIL("%s differs; ANEGRAD_UPDATE_GOLDEN=1 rewrites it as\n%s", path, text);
    free(golden);
}

static void the_text_is_the_golden_one(void **state) {
    (void)state;
    ag__func      *func  = every_op();
    ag__mil_bundle first = emitted(func, 1, (ag__mil_emit_options){0});
    ag__mil_bundle retry = emitted(func, 1, (ag__mil_emit_options){true, true, true, false});
    assert_golden(TEST_SOURCE_DIR "/tests/golden/every_op.mil", first.text);
    assert_golden(TEST_SOURCE_DIR "/tests/golden/every_op_ios16_joined.mil", retry.text);
    ag__mil_bundle_free(&first);
    ag__mil_bundle_free(&retry);
    ag__func_destroy(func);
}

static void a_written_folder_reads_back_op_for_op(void **state) {
    (void)state;
    ag__func      *func   = every_op(), *reread;
    ag__mil_bundle bundle = emitted(func, 2, (ag__mil_emit_options){0});
    assert_non_null(strstr(bundle.text, "func f001<ios18>"));
    REQUIRE(bundle.files.list.count == 1);
    assert_int_equal(bundle.files.list.items[0].contents.length,
                     128 + 2 * AG__COUNT(weights)); /* stored once */
    assert_ok(ag__mil_bundle_write(&bundle, scratch_path("written/here")));

    ag__mil_files files = {.folder = scratch_path("written/here")};
    assert_ok(import_text(bundle.text, &files, &reread));
    ag__mil_files_free(&files);
    const ag__op *conv = ag__op_at(reread, 4), *weight = ag__op_at(reread, conv->operands[1]);
    assert_string_equal(conv->name, "_nd__proj__conv_4");
    for (size_t i = 0; i < AG__COUNT(weights); i++)
        assert_true(ag__dtype_get(weight->data, weight->data_dtype, i) ==
                    ag__f16_to_float(ag__float_to_f16(weights[i])));
    assert_true(ag__func_flops(reread) == ag__func_flops(func));
    ag__func_destroy(reread);
    ag__mil_bundle_free(&bundle);
    ag__func_destroy(func);
}

static ag_status emit_scale(double factor, ag__mil_bundle *bundle) {
    ag__func *f;
    assert_ok(ag__func_create("scaled", &f));
    ag__id x = ag__input(f, "i00", ag__shape4(1, 1, 1, 64), AG__F16);
    ag__output(f, "o00", ag__mul(f, x, ag__scalar(f, factor)), AG__F16);
    ag_status status = ag__mil_emit((const ag__func *[]){f}, 1, NULL, bundle);
    ag__func_destroy(f);
    return status;
}

static void scalars_are_written_exactly_or_refused(void **state) {
    (void)state;
    ag__mil_bundle bundle;
    for (uint32_t half = 0; half <= 0xfc00; half += half < 40 ? 1 : 37) {
        float value = ag__f16_to_float((uint16_t)half);
        if (isnan(value)) continue;
        assert_ok(emit_scale(value, &bundle));
        const char *number = strstr(bundle.text, "val = fp16(");
        REQUIRE(number && strtod(number + strlen("val = fp16("), NULL) == value);
        assert_int_equal(bundle.files.list.count, 0);
        ag__mil_bundle_free(&bundle);
    }
    assert_fails(emit_scale(65520, &bundle), AG_ERR_UNSUPPORTED, "scaled", "65520", "too large for fp16");
    assert_null(bundle.text);
}

static void joined_outputs_stay_within_the_channel_limit(void **state) {
    (void)state;
    ag__func *f;
    assert_ok(ag__func_create("wide", &f));
    ag__output(f, "o00", ag__input(f, "i00", ag__shape4(1, 4096, 1, 2048), AG__F16), AG__F16);
    ag__output(f, "o01", ag__input(f, "i01", ag__shape4(1, 512, 1, 64), AG__F16), AG__F16);
    assert_string_equal(ag__shape_text((ag__shape[]){ag__mil_joined_shape(f)}).text, "[1,32896,1,256]");
    ag__func_destroy(f);
}

static void import_says_why_it_refuses(void **state) {
    (void)state;
#define ON_X(body) PROGRAM(HALF(2, 6) " x", body, "y")
#define WITH_BLOB(file) ON_X(HALF(2, 6) " y = add(x = x, y = " HALF(6) BLOB(file, 64) ");")
    static const struct {
        const char *text, *message;
        ag_status   status;
    } cases[] = {
        {ON_X(HALF(2, 6) " y = relu(x = x);"), "line 3: relu y: anegrad cannot run", AG_ERR_UNSUPPORTED},
        {ON_X(HALF(2, 6) " y = add(x = x);"), "line 3: add y: argument y is missing", AG_ERR_INVALID},
        {ON_X(HALF(2, 2) " y = matmul(x = x, y = x);"), "[2,6]", AG_ERR_INVALID},
        {ON_X(HALF(2, 4) " y = slice_by_size(x = x, begin = " INTS(2, 0, 3) ", size = " INTS(2, 2, 4) ");"),
         "4 elements from 3 do not lie within axis 1", AG_ERR_INVALID},
        {ON_X(HALF(2, 6) " y = add(x = x, y = " HALF(6) "([1, 2]));"), "not of type fp16 [6]",
         AG_ERR_INVALID},
        {ON_X(""), "line 4: output y: y is not defined", AG_ERR_INVALID},
        {PROGRAM("tensor<int32, [2]> y", "", "y"), "line 2: input y: int32 [2]", AG_ERR_UNSUPPORTED},
        {WITH_BLOB("w.bin"), "w.bin did not come with the program", AG_ERR_FILE},
        {WITH_BLOB("a/../../w.bin"), "leads out of the program's folder", AG_ERR_FILE},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        ag__func *func;
        assert_fails(import_text(cases[i].text, NULL, &func), cases[i].status, cases[i].message);
        assert_null(func);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_text_is_the_golden_one),
        cmocka_unit_test(a_written_folder_reads_back_op_for_op),
        cmocka_unit_test(scalars_are_written_exactly_or_refused),
        cmocka_unit_test(joined_outputs_stay_within_the_channel_limit),
        cmocka_unit_test(import_says_why_it_refuses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
