/* The parser, the printer and blob files. */
#include "program.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static char *reprinted(const char *text) {
    ag__mil_program *program = parsed(text);
    char            *printed;
    assert_ok(ag__mil_print(program, &printed));
    ag__mil_program_destroy(program);
    return printed;
}

static void assert_prints(const char *text, const char *part) {
    char *once = reprinted(text), *twice = reprinted(once);
    if (!strstr(once, part)) FAIL("%s\nis not in\n%s", part, once);
    assert_string_equal(once, twice);
    free(once);
    free(twice);
}

static ag_status parse_only(const char *text) {
    ag__mil_program *program;
    ag_status        status = ag__mil_parse(text, strlen(text), &program);
    ag__mil_program_destroy(program);
    return status;
}

static const char *sample_path(const char *sample, const char *file) {
    char name[128];
    snprintf(name, sizeof name, "mil-samples/%s/%s", sample, file);
    const char *path = reference_path(name);
    if (!path) skip();
    return path;
}

static char *sample_text(const char *sample) {
    char  *text;
    size_t length;
    assert_ok(ag__file_read(sample_path(sample, "model.mil"), SIZE_MAX / 2, &text, &length));
    return text;
}

static void apples_files_reprint_byte_for_byte(void **state) {
    (void)state;
    static const char *const samples[] = {"affine-dequantize",
                                          "blockwise-uint8",
                                          "elementwise-mul",
                                          "enumerated-shapes",
                                          "fp16-subnormals",
                                          "minilm-int8",
                                          "multifunction-ranges",
                                          "reranker-transformer",
                                          "silero-vad-early",
                                          "silero-vad-lstm",
                                          "state-one",
                                          "state-two"};
    for (size_t i = 0; i < AG__COUNT(samples); i++) {
        char  *text = sample_text(samples[i]), *printed = reprinted(text);
        size_t length = strlen(printed) - 1; /* Apple's compiler mostly leaves out the final newline */
        if (strncmp(text, printed, length) != 0 || strlen(text) > length + 1) FAIL("%s differs", samples[i]);
        free(text);
        free(printed);
    }
}

static void apples_blob_files_match_their_text(void **state) {
    (void)state;
    char            *text    = sample_text("silero-vad-lstm");
    ag__mil_program *program = parsed(text);
    ag__mil_files    files   = {.folder = sample_path("silero-vad-lstm", ".")};
    ag__string       rebuilt = {0};
    size_t           count   = 0;
    for (const ag__mil_statement *s = program->functions->statements; s; s = s->next) {
        const ag__mil_node *value = ag__mil_find(s->attributes, "val");
        if (!value || value->first->kind != AG__MIL_BLOB) continue;
        ag__blob_record record;
        const char     *path;
        uint64_t        offset;
        assert_ok(ag__mil_files_read(&files, value, &record));
        assert_ok(ag__mil_blob_place(value, &path, &offset));
        assert_int_equal(ag__blob_append(&rebuilt, record.type_code, record.data, record.size_bytes), offset);
        count++;
    }
    assert_int_equal(count, 13);
    REQUIRE(files.list.count == 1 && rebuilt.length == files.list.items[0].mapping.size_bytes);
    assert_memory_equal(rebuilt.data, files.list.items[0].mapping.data, rebuilt.length);
    free(rebuilt.data);
    ag__mil_files_free(&files);
    ag__mil_program_destroy(program);
    free(text);
}

static void layout_is_apples_whatever_the_spacing(void **state) {
    (void)state;
    assert_prints(
        "\xef\xbb\xbfprogram ( 1.3 ){func f<ios18>(state<tensor<fp16,[?,2]>>s,fp16 x){\r\n\t"
        "fp16 a,fp16 b=op(k=(x,x),m=fp16(-0x1.8p-3))[name=string(\"a \\\" b\")];"
        "write_state(data=a,input=s);}->(a,b);}",
        "program(1.3)\n{\n"
        "    func f<ios18>(state<tensor<fp16, [?, 2]>> s, fp16 x) {\n"
        "            fp16 a, fp16 b = op(k = (x, x), m = fp16(-0x1.8p-3))[name = string(\"a \\\" b\")];\n"
        "            write_state(data = a, input = s);\n"
        "        } -> (a, b);\n}\n");
}

static void the_version_decides_how_scalars_are_written(void **state) {
    (void)state;
    assert_prints("program(1.0){func f<ios16>(fp16 x){}->(x);}", "(tensor<fp16, []> x)");
    assert_prints(PROGRAM("tensor<fp16, []> x", "", "x"), "(fp16 x)");
}

static void unknown_types_and_odd_names_survive(void **state) {
    (void)state;
    assert_prints(PROGRAM("pixel_buffer<bgra,[2,?],f<1 x>> x, image y", "", "x"),
                  "(pixel_buffer<bgra, [2, ?], f<1 x>> x, image y)");
    assert_prints(PROGRAM("tensor<fp8, []> x", "", "x"), "(tensor<fp8, []> x)");
    assert_prints(PROGRAM("fp16 string, fp16 inf", "fp16 func = add(x = string, y = inf);", "func"),
                  "fp16 func = add(x = string, y = inf);");
}

static void syntax_errors_give_the_place_and_the_cause(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"", "line 1, column 1", "expected 'program', but the text ends"},
        {PROGRAM("fp16 x", "fp16 y = f(x = x)", "y"), "line 4, column 1", "expected ';', found '}'"},
        {PROGRAM("fp16 x", "// why", "x"), "line 3, column 1", "no comments"},
        {PROGRAM("fp16 x", "f(s = string(\"a));", "x"), "line 3, column 14", "no closing quote"},
        {PROGRAM("fp16 x", "f(s = string(\xe2\x80\x9c));", "x"), "line 3, column 14", "byte 0xe2"},
        {PROGRAM("fp16 x", "f(n = fp16(1.2.3));", "x"), "line 3, column 12", "found '1.2.3'"},
        {PROGRAM("fp16 x", "f(n = fp16(0,5));", "x"), "line 3, column 13", "expected ')'"},
        {PROGRAM("tensor<fp16, [-1]> x", "", "x"), "line 2", "expected an extent"},
        {PROGRAM("tensor<fp16, [99999999999999999999]> x", "", "x"), "line 2", "too large"},
        {PROGRAM(HALF(1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1) " x", "", "x"), "line 2", "16 axes"},
        {PROGRAM("fp16 x", "", ""), "line 4", "returns nothing"},
        {PROGRAM("fp16 x", "", "x") "\r\r}", "line 7, column 1", "expected the end of the text"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(parse_only(cases[i][0]), AG_ERR_FILE, cases[i][1], cases[i][2]);
}

static void every_cut_of_a_program_is_an_error(void **state) {
    (void)state;
    const char *text = PROGRAM(
        "list<thing<a, 2>, ?> x",
        "f(d = dict<string, tuple<int32, bool>>({{\"k\", (1, true)}}), w = fp16" BLOB("w", 64) ");", "x");
    assert_ok(parse_only(text));
    for (size_t length = 0; length < strlen(text); length++) {
        ag__mil_program *program;
        assert_fails(ag__mil_parse(text, length, &program), AG_ERR_FILE, "line ");
    }
}

static void depth_and_token_length_are_limited(void **state) {
    (void)state;
    char text[4096] = "program(1.3)[a = int32(";
    memset(text + strlen(text), '[', 2000);
    assert_fails(parse_only(text), AG_ERR_FILE, "nest deeper than 64");
    memset(strchr(text, '(') + 1, '1', 2000);
    assert_fails(parse_only(text), AG_ERR_FILE, "longer than 1024 bytes");
}

static void assert_numbers_are_read(void) {
    static const struct {
        const char *text;
        double      value;
    } cases[] = {{"0.5", 0.5},
                 {"-0x1.5p-17", -0x1.5p-17},
                 {"0x1.8000000000000p+1", 3},
                 {"1E-5", 1e-5},
                 {"0.00001", 1e-5},
                 {"+12", 12},
                 {".25e1", 2.5},
                 {"0x1e", 30},
                 {"-inf", -INFINITY},
                 {"1e99999999999999999999", INFINITY}};
    double value;
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        if (!ag__mil_number_value(cases[i].text, strlen(cases[i].text), &value) || value != cases[i].value)
            FAIL("%s was misread", cases[i].text);
    static const char *const wrong[] = {"",    "-",   ".",     "0x", "1e",      "1e+",
                                        "1,5", "1p3", "0x.p1", "1f", "infinity"};
    for (size_t i = 0; i < AG__COUNT(wrong); i++)
        if (ag__mil_number_value(wrong[i], strlen(wrong[i]), &value)) FAIL("%s was accepted", wrong[i]);
}

static void numbers_are_read_exactly(void **state) {
    (void)state;
    assert_numbers_are_read();
}

static void numbers_are_read_in_a_decimal_comma_locale(void **state) {
    (void)state;
    use_decimal_comma();
    assert_numbers_are_read();
    setlocale(LC_ALL, "C");
}

static void a_blob_file_has_apples_bytes(void **state) {
    (void)state;
    ag__string file = {0};
    assert_int_equal(ag__blob_append(&file, 1, "abcdef", 6), 64);
    assert_int_equal(ag__blob_append(&file, 4, "g", 1), 192);
    /* clang-format off */
    const unsigned char expected[257] = {
        2, [4] = 2,
        [64] = 0xef, 0xbe, 0xad, 0xde, 1, [72] = 6, [80] = 128, [128] = 'a', 'b', 'c', 'd', 'e', 'f',
        [192] = 0xef, 0xbe, 0xad, 0xde, 4, [200] = 1, [209] = 1, [256] = 'g'};
    /* clang-format on */
    assert_int_equal(file.length, sizeof expected);
    assert_memory_equal(file.data, expected, sizeof expected);

    ag__blob_record record;
    memset(file.data + 96, 0xff, 32); /* older writers left the reserved bytes unset */
    assert_ok(ag__blob_read(file.data, file.length, 64, &record));
    assert_memory_equal(record.data, "abcdef", record.size_bytes);
    assert_fails(ag__blob_read(file.data, file.length, 128, &record), AG_ERR_FILE, "no record at offset 128");
    assert_fails(ag__blob_read(file.data, file.length, UINT64_MAX, &record), AG_ERR_FILE, "no record fits");
    assert_fails(ag__blob_read(file.data, file.length - 1, 192, &record), AG_ERR_FILE, "cut short");
    assert_fails(ag__blob_read(file.data, 63, 64, &record), AG_ERR_FILE, "too few");
    file.data[80] = 0;
    assert_fails(ag__blob_read(file.data, file.length, 64, &record), AG_ERR_FILE, "before its own end");
    file.data[4] = 3;
    assert_fails(ag__blob_read(file.data, file.length, 64, &record), AG_ERR_FILE, "version is 3");
    free(file.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(apples_files_reprint_byte_for_byte),
        cmocka_unit_test(apples_blob_files_match_their_text),
        cmocka_unit_test(layout_is_apples_whatever_the_spacing),
        cmocka_unit_test(the_version_decides_how_scalars_are_written),
        cmocka_unit_test(unknown_types_and_odd_names_survive),
        cmocka_unit_test(syntax_errors_give_the_place_and_the_cause),
        cmocka_unit_test(every_cut_of_a_program_is_an_error),
        cmocka_unit_test(depth_and_token_length_are_limited),
        cmocka_unit_test(numbers_are_read_exactly),
        cmocka_unit_test(numbers_are_read_in_a_decimal_comma_locale),
        cmocka_unit_test(a_blob_file_has_apples_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
