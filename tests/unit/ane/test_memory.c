/* Any of the device's allocations may fail: the result is an error, and nothing is left behind. */
#include "device/microbenchmark.h"
#include "standin/standin.h"
#include "support/failing_malloc.h"

#include <stdlib.h>

/* Staged ports, a reload and then the CPU, so that recovery allocates too. */
static ag_status attempt(void *user) {
    standin_configure(user);
    ag_device_options options = {.size = sizeof options, .threads = 1};
    ag_device        *device;
    AG__TRY(ag_device_create(&options, &device));
    ag__microbenchmark benchmark;
    double             call_s;
    ag_status          status = ag__microbenchmark_make(
                 device, (ag__matmul_chain){.channels = 64, .width = 64, .depth = 1, .baked = true}, &benchmark);
    for (int i = 0; i < 2 && status == AG_OK; i++)
        status = ag__microbenchmark_time(&benchmark, 2, 0, &call_s);
    ag__microbenchmark_free(&benchmark);
    ag_device_destroy(device);
    assert_int_equal(standin_count("programs") + standin_count("objects") + standin_count("surfaces"), 0);
    return status;
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    fail_each_allocation(attempt, "pad_planes,sleep_at=4,fail_from=8");
}

int main(void) {
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_allocation_may_fail)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
