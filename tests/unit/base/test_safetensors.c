#include "support/support.h"

#include "base/memory.h"
#include "base/safetensors.h"

#include <string.h>

#define ENTRY(name, dtype, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

static ag_status open_made(const char *header, const void *data, size_t data_bytes, ag__safetensors *file) {
    char     bytes[512] = "";
    uint64_t length     = strlen(header);
    memcpy(bytes, &length, 8);
    memcpy(bytes + 8, header, length + 1);
    if (data) memcpy(bytes + 8 + length, data, data_bytes);
    return ag__safetensors_open(scratch_file("made.safetensors", bytes, 8 + length + data_bytes), file);
}

static float first_value(const ag__safetensors *file, const char *name) {
    const ag__stored_tensor *tensor = ag__safetensors_find(file, name);
    REQUIRE(tensor);
    return ag__dtype_get(tensor->data, tensor->dtype, 0);
}

static void mixed_types_are_read_at_odd_addresses(void **state) {
    (void)state;
    static const char header[] =
        "{" ENTRY("single", "F32", "1", "4,8") "," ENTRY("brain", "BF16", "", "0,2") "," ENTRY(
            "half", "F16", "1,1", "2,4") "," ENTRY("long", "I64", "0", "8,8") "} ";
    ag__safetensors          file;
    const ag__stored_tensor *tensor;
    REQUIRE(strlen(header) % 2 == 1);
    assert_ok(open_made(header, "\x80\x3f\x80\x3f\x00\x50\xc3\x47", 8, &file));
    REQUIRE(first_value(&file, "brain") == 1 && first_value(&file, "half") == 1.875f);
    REQUIRE(first_value(&file, "single") == 1e5f);
    assert_fails(ag__safetensors_expect(&file, "long", 1, (size_t[]){0}, &tensor), AG_ERR_UNSUPPORTED, "I64");
    assert_fails(ag__safetensors_expect(&file, "half", 1, (size_t[]){1}, &tensor), AG_ERR_FILE, "[1, 1]",
                 "[1]");
    assert_fails(ag__safetensors_expect(&file, "none", 0, NULL, &tensor), AG_ERR_FILE, "\"none\" is missing");
    ag__safetensors_close(&file);
}

static void a_header_must_describe_the_data_exactly(void **state) {
    (void)state;
    static const struct {
        const char *header, *cause;
        size_t      data_bytes;
    } cases[] = {
        {"{" ENTRY("a", "F32", "2", "0,8") "}", "cut short", 7},
        {"{" ENTRY("a", "F32", "2", "0,8") "}", "1 stray bytes", 9},
        {"{" ENTRY("a", "F32", "3", "0,8") "}", "needs 12 bytes", 8},
        {"{" ENTRY("a", "F32", "4294967296,4294967296", "0,0") "}", "its shape needs", 0},
        {"{" ENTRY("a", "F32", "-2", "0,8") "}", "\"shape\"", 8},
        {"{" ENTRY("a", "F32", "1,1,1,1,1,1,1,1,1", "0,4") "}", "at most 8", 4},
        {"{" ENTRY("a", "F32", "2", "8,0") "}", "\"data_offsets\"", 8},
        {"{" ENTRY("a", "F32", "1", "4,8") "}", "gap", 8},
        {"{" ENTRY("a", "F32", "2", "0,8") "," ENTRY("b", "F32", "1", "4,8") "}", "overlap", 8},
        {"{" ENTRY("a", "F32", "1", "0,4") "," ENTRY("a", "F32", "1", "4,8") "}", "twice", 8},
        {"{\"a\":1}", "\"dtype\"", 0},
        {"{\"a\":", "invalid JSON", 0},
        {"[]", "not a safetensors file", 0},
    };
    ag__safetensors file;
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(open_made(cases[i].header, NULL, cases[i].data_bytes, &file), AG_ERR_FILE,
                     "made.safetensors", cases[i].cause);
    assert_fails(ag__safetensors_open(scratch_text("empty", ""), &file), AG_ERR_FILE, "only 0 bytes");
    assert_fails(
        ag__safetensors_open(scratch_text("pointer", "version https://git-lfs.github.com/spec/v1"), &file),
        AG_ERR_FILE, "git lfs pull");
}

static void what_is_streamed_out_reads_back(void **state) {
    (void)state;
    enum { COUNT = 20001 };
    static uint16_t values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = ag__float_to_bf16((float)(i % 251));
    const ag__stored_tensor tensors[] = {{"z \"quoted\"", AG__F32, 2, .shape = {3, COUNT / 3}},
                                         {"a", AG__BF16, .rank = 0}};
    const char             *path      = scratch_path("streamed.safetensors");
    ag__writer              writer;
    assert_ok(ag__safetensors_begin(&writer, path, tensors, 2, (const char *[]){"k", "v\n", "l", "w", NULL}));
    ag__safetensors_append(&writer, AG__F32, values, AG__BF16, COUNT);
    ag__safetensors_append(&writer, AG__BF16, values + 7, AG__BF16, 1);
    assert_false(ag__is_file(path));
    assert_ok(ag__writer_commit(&writer));

    ag__safetensors          file;
    const ag__stored_tensor *tensor;
    assert_ok(ag__safetensors_open(path, &file));
    assert_string_equal(ag__safetensors_metadata(&file, "k"), "v\n");
    assert_null(ag__safetensors_metadata(&file, "v"));
    assert_ok(ag__safetensors_expect(&file, tensors[0].name, 2, tensors[0].shape, &tensor));
    REQUIRE((uintptr_t)tensor->data % 64 == 0 && first_value(&file, "a") == 7);
    for (size_t i = 0; i < COUNT; i++)
        REQUIRE(((const float *)tensor->data)[i] == (float)(i % 251));
    ag__safetensors_close(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mixed_types_are_read_at_odd_addresses),
        cmocka_unit_test(a_header_must_describe_the_data_exactly),
        cmocka_unit_test(what_is_streamed_out_reads_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
