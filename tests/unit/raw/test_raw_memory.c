/* The whole path from MIL text to a run, with each allocation failing in turn. */
#include "../mil/program.h"
#include "support/failing_malloc.h"

#include <anegrad/raw.h>

#include <stdlib.h>

static const char text[] =
    PROGRAM(HALF(2, 3) " x",
            HALF(2, 3) " a = mul(x = x, y = " HALF(3)
                BLOB("w.bin", 64) ");" HALF(2, 6) " b = concat(values = (a, " HALF(
                    2, 3) "([[1, 2, 3], [4, 5, 6]])), axis = int32(1), interleave = "
                          "bool(false));" HALF(2, 6) " y = softmax(x = b, axis = int32(1));",
            "y");

static ag_status load_check_and_run(void *path) {
    ag_device_options options = {sizeof options, "cpu", "fp16", .threads = 1};
    ag_device        *device  = NULL;
    ag_mil           *mil     = NULL;
    ag_kernel        *kernel  = NULL;
    char             *printed = NULL;
    float             x[6]    = {1, 2, 60000}, y[12];

    ag_status status = ag_mil_load(path, &mil);
    if (status == AG_OK) status = ag_mil_format(mil, &printed);
    if (status == AG_OK) status = ag_mil_check(mil, NULL, NULL, NULL);
    if (status == AG_ERR_UNSUPPORTED) status = ag_device_create(&options, &device); /* the ports are fp16 */
    if (status == AG_OK) status = ag_kernel_create_from_mil(device, mil, NULL, &kernel);
    if (status == AG_OK) status = ag_kernel_bind_input(kernel, "x", x, 6);
    if (status == AG_OK) status = ag_kernel_bind_output(kernel, "y", y, 12);
    if (status == AG_OK) status = ag_kernel_run(kernel);
    if (status == AG_OK) assert_true(y[2] == 1); /* by way of the fp32 fallback */
    ag_kernel_destroy(kernel);
    ag_device_destroy(device);
    ag_mil_destroy(mil);
    ag_free(printed);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    ag__string blob = {0};
    ag__blob_append(&blob, 1, (uint16_t[]){0x4000, 0x4000, 0x4000}, 6);
    scratch_file("w.bin", blob.data, blob.length);
    free(blob.data);
    fail_each_allocation(load_check_and_run, (void *)scratch_text("model.mil", text));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_allocation_may_fail)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
