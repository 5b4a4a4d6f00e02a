/* Each rule that shows in the text has a program that breaks it, and a close one that does not. */
#include "program.h"

#include "mil/check.h"

#include <stdio.h>
#include <stdlib.h>

/* clang-format off */
#define ACTIVATION HALF(1, 128, 1, 64)
#define ON_X(body) PROGRAM(ACTIVATION " x", body, "y")
#define Y(call) ON_X(ACTIVATION " y = " call ";")
#define SIGMOID_OF(type) PROGRAM(type " x", type " y = sigmoid(x = x);", "y")
#define WITH_W(type, file, offset) type " w = const()[val = " type BLOB(file, offset) "]; "
#define CONV(groups, more)                                                                              \
    " y = conv(x = x, weight = w, strides = " INTS(2, 1, 1) ", dilations = " INTS(2, 1, 1) ", pad = "   \
    INTS(4, 0, 0, 0, 0) ", pad_type = string(\"same\"), groups = int32(" #groups ")" more ");"
#define CONV_OF(weight, groups, more) ON_X(WITH_W(weight, "w", 64) ACTIVATION CONV(groups, more))
#define CONV_FROM(channels)                                                                             \
    PROGRAM("tensor<fp16, [1, " #channels ", 1, 64]> x",                                                \
            WITH_W("tensor<fp16, [128, " #channels ", 1, 1]>", "w", 64) ACTIVATION CONV(1, ""), "y")
#define CONCAT(type, values, axis, interleave)                                                          \
    ON_X(type " y = concat(values = " values ", axis = int32(" #axis "), interleave = bool(" #interleave "));")
#define SOFTMAX_OF(type) PROGRAM(type " x", type " y = softmax(x = x, axis = int32(-1));", "y")
#define ROW HALF(1, 1, 1, 64)
#define AFTER_SUM(rest) ON_X(ROW " s = reduce_sum(x = x, axes = " INTS(1, 1) ", keep_dims = bool(true)); " rest)
#define SQUARED(type) PROGRAM(type " x", type " s = square(x = x); " type " y = tanh(x = s);", "y")
#define TWO_BLOBS(type, file, offset)                                                                   \
    ON_X(WITH_W(type, "w", 64) type " v = const()[val = " type BLOB(file, offset) "]; " ACTIVATION " y = sigmoid(x = x);")
#define FUSED(type)                                                                                     \
    PROGRAM(type " x", type " p = matmul(x = x, y = x, transpose_x = bool(false), transpose_y = bool(true)); " \
            type " y = sigmoid(x = p);", "y")
#define COMPRESSED(element, blocks)                                                                     \
    Y("sigmoid(x = x); " HALF(2, 4) " w = constexpr_blockwise_shift_scale(data = tensor<" element ", [2, 4]>" \
      BLOB("w", 64) ", scale = tensor<fp16, [2, " #blocks "]>" BLOB("w", 192) ")")
#define BUFFER(strides)                                                                                 \
    PROGRAM("tensor_buffer<int8, shape=[1, 1, 3, 100], strides=[" strides "], interleave_factors=[1, 1, 1, 1]> w, " \
            ACTIVATION " x", "tensor<int8, [1, 1, 3, 100]> q = tensor_buffer_to_tensor<ios17>(input = w);", "x")
#define FUNCTION(name) "func " name "<ios18>(" ACTIVATION " x) {} -> (x);"

static const struct {
    ag__rule_id rule;
    const char *breaks, *keeps;
} cases[] = {
    {AG__RULE_EXPLICIT_ARGS, Y("rsqrt(x = x)"), Y("rsqrt(x = x, epsilon = fp16(0x1p-10))")},
    {AG__RULE_TYPED_ARGS, Y("softmax(x = x, axis = 1)"), Y("softmax(x = x, axis = int32(1))")},
    {AG__RULE_TYPED_ARGS, Y("softmax(x = x, axis = " INTS(1, 1) ")"), Y("softmax(x = x, axis = tensor<int32, []>(1))")},
    {AG__RULE_WELL_FORMED, Y("add(x = x, y = z)"), Y("add(x = x, y = x)")},
    {AG__RULE_WELL_FORMED, Y("add(x = x, y = fp32(1))"), Y("add(x = x, y = fp16(1))")},
    {AG__RULE_WELL_FORMED, Y("sigmoid(x = x, alpha = x)"), Y("sigmoid(x = x)")},
    {AG__RULE_WELL_FORMED, Y("softmax(x = x, axis = int32(4))"), Y("softmax(x = x, axis = int32(-4))")},
    {AG__RULE_WELL_FORMED, Y("softmax(x = x, axis = int32(1.5))"), Y("softmax(x = x, axis = int32(1))")},
    {AG__RULE_WELL_FORMED, ON_X(ROW " y = relu(x = x);"), Y("relu(x = x)")},
    {AG__RULE_WELL_FORMED, Y("sigmoid(x = x); " ACTIVATION " y = sigmoid(x = x)"), Y("sigmoid(x = x)")},
    {AG__RULE_WELL_FORMED, ON_X(""), PROGRAM(ACTIVATION " y", "", "y")},
    {AG__RULE_WELL_FORMED, PROGRAM("pixel_buffer<bgra, [64, 64]> y", "", "y"), PROGRAM(HALF(64, 64) " y", "", "y")},
    {AG__RULE_WELL_FORMED, Y("sigmoid(x = x); fp16 c = const(val = fp16(1))"), Y("sigmoid(x = x); fp16 c = const()[val = fp16(1)]")},
    {AG__RULE_WELL_FORMED, "program(1.3) {" FUNCTION("f") FUNCTION("f") "}", "program(1.3) {" FUNCTION("f") FUNCTION("g") "}"},
    {AG__RULE_STATIC_SHAPES, SIGMOID_OF("tensor<fp16, [?, 64]>"), SIGMOID_OF(HALF(2, 64))},
    {AG__RULE_STATIC_SHAPES, ON_X("tensor<int32, [4]> s = shape(x = x); " ACTIVATION " y = reshape(x = x, shape = s);"),
     Y("reshape(x = x, shape = " INTS(4, 1, -1, 1, 64) ")")},
    {AG__RULE_NO_STATE_OPS, PROGRAM("state<" ROW "> s", ROW " y = read_state(input = s);", "y"), SIGMOID_OF(ROW)},
    {AG__RULE_NO_RUNTIME_INDEX, Y("gather(x = x, indices = x, axis = int32(0))"),
     Y("gather(x = x, indices = " INTS(1, 0) ", axis = int32(0))")},
    {AG__RULE_KNOWN_OP, Y("cumsum(x = x)"), Y("cos(x = x)")},
    {AG__RULE_KNOWN_OP, Y("sigmod(x = x)"), Y("sigmoid(x = x)")},
    {AG__RULE_UNPROVEN_OP, Y("silu(x = x)"), Y("sigmoid(x = x)")},
    {AG__RULE_FP16_PORTS, SIGMOID_OF("tensor<fp32, [64]>"), SIGMOID_OF(HALF(64))},
    {AG__RULE_FP16_COMPUTE, Y("sigmoid(x = x); fp32 z = sigmoid(x = fp32(1))"), Y("sigmoid(x = x); fp16 z = sigmoid(x = fp16(1))")},
    {AG__RULE_MAX_RANK, SIGMOID_OF(HALF(1, 1, 1, 1, 1, 64)), SIGMOID_OF(HALF(1, 1, 1, 1, 64))},
    {AG__RULE_MAX_RANK, SIGMOID_OF(HALF(0, 64)), SIGMOID_OF(HALF(1, 64))},
    {AG__RULE_MAX_CHANNELS, SIGMOID_OF(HALF(1, 65537, 1, 64)), SIGMOID_OF(HALF(1, 65536, 1, 64))},
    {AG__RULE_MAX_EXTENT, SIGMOID_OF(HALF(1, 1, 16385, 64)), SIGMOID_OF(HALF(1, 1, 16384, 16384))},
    {AG__RULE_CONV_IN_CHANNELS, CONV_FROM(16385), CONV_FROM(16384)},
    {AG__RULE_CONV_SHAPE, CONV_OF(HALF(128, 128, 1, 14), 1, ""), CONV_OF(HALF(128, 128, 1, 13), 1, "")},
    {AG__RULE_CONV_SHAPE, CONV_OF(HALF(128, 42, 1, 1), 3, ""), CONV_OF(HALF(128, 32, 1, 1), 4, "")},
    {AG__RULE_CONV_CONST_WEIGHT, PROGRAM(HALF(128, 128, 1, 1) " w, " ACTIVATION " x", ACTIVATION CONV(1, ""), "y"), CONV_FROM(128)},
    {AG__RULE_NO_CONV_BIAS, CONV_OF(HALF(128, 128, 1, 1), 1, ", bias = " HALF(128) BLOB("b", 64)), CONV_FROM(128)},
    {AG__RULE_PORT_WIDTH, SIGMOID_OF(HALF(1, 128, 1, 72)), SIGMOID_OF(HALF(1, 128, 1, 96))},
    {AG__RULE_PORT_MIN_WIDTH, SIGMOID_OF(HALF(1, 128, 1, 32)), SIGMOID_OF(ACTIVATION)},
    {AG__RULE_PORT_ORDER, PROGRAM(ROW " i2, " ROW " i10", "", "i2"), PROGRAM(ROW " i02, " ROW " i10", "", "i02")},
    {AG__RULE_PORT_ORDER, PROGRAM(ROW " a, " ROW " b", "", "b, a"), PROGRAM(ROW " a, " ROW " b", "", "a, b")},
    {AG__RULE_CONCAT_FORM, CONCAT(HALF(1, 256, 1, 64), "(x, x)", 1, true), CONCAT(HALF(1, 256, 1, 64), "(x, x)", 1, false)},
    {AG__RULE_CONCAT_FORM, CONCAT(HALF(1, 128, 1, 128), "(x, x)", -1, false), CONCAT(HALF(1, 128, 1, 128), "(x, x)", 3, false)},
    {AG__RULE_CONCAT_FORM, CONCAT(ACTIVATION, "(x)", 1, false), CONCAT(HALF(1, 256, 1, 64), "(x, x)", 1, false)},
    {AG__RULE_CONCAT_FORM, CONCAT(HALF(1, 128, 2, 64), "(x, " ROW BLOB("w", 64) ")", 2, false),
     CONCAT(HALF(1, 129, 1, 64), "(x, " ROW BLOB("w", 64) ")", 1, false)},
    {AG__RULE_NO_SDPA_MASK, Y("scaled_dot_product_attention(query = x, key = x, value = x, attn_mask = fp16(0))"),
     Y("scaled_dot_product_attention(query = x, key = x, value = x)")},
    {AG__RULE_SOFTMAX_SIZE, SOFTMAX_OF(HALF(1, 3, 5, 192)), SOFTMAX_OF(HALF(1, 3, 5, 256))},
    {AG__RULE_NO_SQRT_AFTER_REDUCE, AFTER_SUM(ROW " t = add(x = s, y = fp16(1)); " ROW " y = sqrt(x = t);"),
     AFTER_SUM(ROW " y = pow(x = s, y = fp16(-0.5));")},
    {AG__RULE_NO_REDUCE_TIMES_ZERO, AFTER_SUM(ROW " y = mul(x = s, y = fp16(1e-8));"), AFTER_SUM(ROW " y = mul(x = s, y = fp16(1e-7));")},
    {AG__RULE_NO_SQUARE_OP, SQUARED(HALF(1, 128, 1, 96)), SQUARED(HALF(1, 128, 1, 192))},
    {AG__RULE_INT8_FORM, COMPRESSED("uint8", 1), COMPRESSED("int8", 1)},
    {AG__RULE_INT8_FORM, COMPRESSED("int8", 2), COMPRESSED("int8", 1)},
    {AG__RULE_BUFFER_STRIDES, BUFFER("300, 300, 100, 1"), BUFFER("384, 384, 128, 1")},
    {AG__RULE_BUFFER_STRIDES, BUFFER("512, 512, 128, 1"), BUFFER("384, 384, 128, 1")},
    {AG__RULE_FP16_PORTS, PROGRAM("tensor<int8, [1, 1, 3, 128]> x", "", "x"), BUFFER("384, 384, 128, 1")},
    {AG__RULE_BLOB_RECORD, TWO_BLOBS(HALF(4), "w", 128), TWO_BLOBS(HALF(4), "w", 192)},
    {AG__RULE_BLOB_RECORD, TWO_BLOBS(HALF(5), "w", 64), TWO_BLOBS("tensor<fp16, [2, 2]>", "w", 64)},
    {AG__RULE_BLOB_RECORD, TWO_BLOBS("tensor<int16, [4]>", "w", 64), TWO_BLOBS(HALF(4), "w", 64)},
    {AG__RULE_BLOB_RECORD, TWO_BLOBS(HALF(4), "absent", 64), TWO_BLOBS(HALF(4), "w", 64)},
    {AG__RULE_BLOB_PER_TENSOR, TWO_BLOBS(HALF(4), "w", 192), TWO_BLOBS(HALF(4), "v", 64)},
    {AG__RULE_PROGRAM_SIZE, TWO_BLOBS(HALF(32768, 16385), "v", 64), TWO_BLOBS(HALF(32768, 16385), "w", 64)},
    {AG__RULE_WIDE_FAN_IN, CONCAT(HALF(1, 1536, 1, 64), "(x, x, x, x, x, x, x, x, x, x, x, x)", 1, false),
     CONCAT(HALF(1, 1408, 1, 64), "(x, x, x, x, x, x, x, x, x, x, x)", 1, false)},
    {AG__RULE_SMALL_KERNEL, FUSED(HALF(1, 127, 64, 64)), FUSED(HALF(1, 128, 64, 64))},
    {AG__RULE_SINGLE_FUNCTION, "program(1.3) {" FUNCTION("main") FUNCTION("g") "}", "program(1.3) {" FUNCTION("main") "}"},
};
/* clang-format on */

typedef struct verdict {
    size_t n_of_rule, n_errors;
} verdict;

/* Only for the rule about records is there a file: "w", with two records of four fp16. */
static verdict check(const char *text, ag__rule_id rule, unsigned chips) {
    ag__mil_files files = {0};
    ag__mil_file *file  = ag__mil_files_add(&files, "w");
    REQUIRE(file);
    ag__blob_append(&file->contents, 1, "12345678", 8);
    ag__blob_append(&file->contents, 1, "12345678", 8);

    ag__mil_program *program = parsed(text);
    ag__findings     findings;
    assert_ok(ag__mil_check(program, rule == AG__RULE_BLOB_RECORD ? &files : NULL, chips, &findings));
    verdict result = {.n_errors = findings.n_errors};
    for (size_t i = 0; i < findings.list.count; i++)
        result.n_of_rule += findings.list.items[i].rule == rule;
    ag__findings_free(&findings);
    ag__mil_program_destroy(program);
    ag__mil_files_free(&files);
    return result;
}

static void each_rule_tells_its_two_programs_apart(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        const ag__rule *rule   = ag__rule_at(cases[i].rule);
        verdict         broken = check(cases[i].breaks, cases[i].rule, AG__ALL_CHIPS);
        verdict         kept   = check(cases[i].keeps, cases[i].rule, AG__ALL_CHIPS);
        if (broken.n_of_rule == 0) FAIL("%s missed:\n%s", rule->name, cases[i].breaks);
        if (rule->severity == AG__ERROR && broken.n_errors == 0) FAIL("%s is no error", rule->name);
        if (kept.n_of_rule || kept.n_errors) FAIL("%s: refused:\n%s", rule->name, cases[i].keeps);
    }
}

static void every_rule_has_its_cases_and_its_row_in_the_manual(void **state) {
    (void)state;
    char  *manual;
    size_t length;
    assert_ok(ag__file_read(TEST_SOURCE_DIR "/docs/mil.md", SIZE_MAX / 2, &manual, &length));
    assert_int_equal(AG__N_RULES, 43);
    for (ag__rule_id id = 0; id < AG__N_RULES; id++) {
        const ag__rule *rule    = ag__rule_at(id);
        size_t          n_cases = 0;
        for (size_t i = 0; i < AG__COUNT(cases); i++)
            n_cases += cases[i].rule == id;
        if ((n_cases > 0) != (rule->scope == AG__IN_TEXT)) FAIL("%s has %zu cases", rule->name, n_cases);
        char row[64];
        snprintf(row, sizeof row, "| `%s` |", rule->name);
        if (!strstr(manual, row)) FAIL("docs/mil.md lacks %s", rule->name);
    }
    free(manual);
}

static size_t count_errors(const char *text, unsigned chip) {
    return check(text, AG__N_RULES, chip).n_errors;
}

static void limits_follow_the_chip(void **state) {
    (void)state;
    assert_true(count_errors(SIGMOID_OF("tensor<fp32, [64]>"), AG__M2));
    assert_false(count_errors(SIGMOID_OF("tensor<fp32, [64]>"), AG__M3));
    assert_true(count_errors(PROGRAM("tensor<int32, [64]> x", "", "x"), AG__M5));
    assert_true(count_errors(SIGMOID_OF(HALF(1, 65536)), AG__M3));
    assert_false(count_errors(SIGMOID_OF(HALF(1, 65536)), AG__M4));
    assert_true(count_errors(SIGMOID_OF(HALF(1, 65600)), AG__M5));
}

static void an_error_gives_line_op_shape_rule_and_remedy(void **state) {
    (void)state;
    ag__mil_program *program = parsed(Y("sigmoid(x = x);\n" ROW " z = add(x = x, y = y)"));
    assert_fails(ag__mil_require_rules(program, NULL, AG__M4), AG_ERR_UNSUPPORTED,
                 "line 4: add z (fp16 [1,1,1,64])", "gives fp16 [1,128,1,64]", "[well-formed]",
                 "Define each name once");
    ag__mil_program_destroy(program);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rule_tells_its_two_programs_apart),
        cmocka_unit_test(every_rule_has_its_cases_and_its_row_in_the_manual),
        cmocka_unit_test(limits_follow_the_chip),
        cmocka_unit_test(an_error_gives_line_op_shape_rule_and_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
