/* A program built against an earlier release goes on working. layouts.def is what was released: add to it,
 * and change nothing in it. */
#include "support/support.h"

#include <anegrad/anegrad.h>
#include <anegrad/family.h>
#include <anegrad/raw.h>

#include <string.h>

#define FIELD(type, field, offset, size_bytes)                                    \
    _Static_assert(offsetof(type, field) == (offset) &&                           \
                       sizeof(__typeof__(((type *)NULL)->field)) == (size_bytes), \
                   #type "." #field " has moved");
#define FIXED_SIZE(type, size_bytes) _Static_assert(sizeof(type) == (size_bytes), #type " cannot grow");
#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed"); // NOLINT
#include "layouts.def"

/* The bytes past a caller's `size` are not the library's to read. */
static void shorter_options_take_the_defaults_for_the_rest(void **state) {
    (void)state;
    ag_device        *device;
    ag_device_options options;
    memset(&options, 0xff, sizeof options);
    options.size      = offsetof(ag_device_options, isa);
    options.name      = "cpu";
    options.precision = "fp32";
    assert_ok(ag_device_create(&options, &device));
    assert_string_equal(ag_device_precision(device), "fp32");
    ag_device_destroy(device);
}

static void longer_options_are_refused_only_if_they_ask_for_more(void **state) {
    (void)state;
    struct {
        ag_device_options known;
        size_t            later;
    } options = {{sizeof options, "cpu", .threads = 1}, 0};
    ag_device *device;
    assert_ok(ag_device_create(&options.known, &device));
    ag_device_destroy(device);
    options.later = 1;
    assert_int_not_equal(ag_device_create(&options.known, &device), AG_OK);
    assert_non_null(strstr(ag_last_error(), "ag_device_options"));
}

static void a_shorter_result_is_not_overrun(void **state) {
    (void)state;
    ag_dataset     *dataset;
    ag_dataset_info info = {offsetof(ag_dataset_info, n_examples), .n_examples = 77};
    const char     *path = scratch_text("text.txt", "ten tokens");
    assert_ok(
        ag_dataset_open(&path, 1, &(ag_dataset_options){sizeof(ag_dataset_options), .seq = 4}, &dataset));
    ag_dataset_describe(dataset, &info);
    assert_int_equal(info.size, offsetof(ag_dataset_info, n_examples));
    assert_int_equal(info.n_tokens, 10);
    assert_int_equal(info.n_examples, 77);
    ag_dataset_destroy(dataset);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shorter_options_take_the_defaults_for_the_rest),
        cmocka_unit_test(longer_options_are_refused_only_if_they_ask_for_more),
        cmocka_unit_test(a_shorter_result_is_not_overrun),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
