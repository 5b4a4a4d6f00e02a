/* Each of the stand-in's faults ends in a right result or a clear error, with nothing left behind. */
#include "fixture.h"

#include "ane/process.h"

#include <stdio.h>
#include <stdlib.h>

static fixture f;

/* The start-up checks take two evaluations, and the self-check of a plan of one layer three more. */
#define SECOND_CALL_OF_STEP_20 "64"

static ag_status run(const char *settings, bool may_fall_back, int n_steps) {
    AG__TRY(fixture_open(&f, settings, may_fall_back));
    AG__TRY(fixture_compile(&f, 1, 1));
    for (int step = 0; step < n_steps; step++)
        AG__TRY(fixture_step(&f));
    return AG_OK;
}

static void a_mac_without_a_usable_engine_says_why(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"no_framework", "cannot load /System/Library/PrivateFrameworks/AppleNeuralEngine.framework"},
        {"no_engine", "this Mac has no Neural Engine"},
        {"virtual_machine", "this virtual machine has no Neural Engine"},
        {"hide=_ANERequest", "+[_ANERequest requestWithInputs:"},
        {"retype=objectWithIOSurface:", "its type is v32@0:8Q16@?24, not @@:^{__IOSurface=}"},
        {"refuse_client,hide=hexStringIdentifier", "hexStringIdentifier]: the method is missing"},
        {"refuse_client,refuse_memory", "file access failure"},
        {"refuse_client,refuse_memory,silent_errors", "the framework gave no error"},
        {"pool_taken=112", "pool of programs is full"},
        {"pool_taken=112,macos=27", "no ANE resources"},
        {"corrupt_kernel=1", "away from the CPU's"},
        {"garble=1,shuffle", "self-check"},
        {"fail_from=1", "status=0x16"},
        {"cancel_every=1", "Request cancelled"},
        {"folder=/dev/null/unwritable", "no temporary folder"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        assert_fails(fixture_open(&f, cases[i][0], true), AG_ERR_UNAVAILABLE, cases[i][1], "Apple M4",
                     "macOS 2");
        REQUIRE(!strchr(ag_last_error(), '\n'));
        fixture_close(&f, 0);
    }
}

static void passing_faults_are_ridden_out(void **state) {
    (void)state;
    static const char *const faults[] = {
        "cancel_every=2,macos=27", "busy_loads=4", "busy_loads=4,macos=27",
        "pool=3,late_slots=2",     "bad_cache",    "one_output,fragile_service"};
    for (size_t i = 0; i < AG__COUNT(faults); i++) {
        if (run(faults[i], false, 1) != AG_OK || fixture_compile(&f, 1, 1) != AG_OK ||
            fixture_step(&f) != AG_OK)
            FAIL("%s: %s", faults[i], ag_last_error());
        fixture_close(&f, 0);
    }
}

static void programs_are_loaded_again_after_sleep(void **state) {
    (void)state;
    assert_ok(run("sleep_at=10,pad_planes", false, 4));
    assert_noticed(&f, "loading kLayer again");
    assert_noticed(&f, "loading kFirst again");
    assert_int_equal(standin_count("loads"), 2 + 3 + 3);
    assert_int_equal(standin_count("most_programs"), 3);
    assert_string_equal(ag_device_name(&f.device), "ane (stand-in)");
    fixture_close(&f, 0);
}

static void a_bad_kernel_moves_to_the_cpu_or_is_named(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"reject_kernel=3,fragile_service", "kLayer", "ANECCompile() FAILED"},
        {"weight_limit=100000", "kLayer", "0x20004"},
        {"corrupt_kernel=4", "kLast", "output out is"},
        {"pool=2", "kLast", "0x50004"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        assert_ok(run(cases[i][0], true, 2));
        assert_noticed(&f, "one kernel moves to the CPU");
        assert_noticed(&f, cases[i][1]);
        assert_noticed(&f, cases[i][2]);
        assert_int_equal(standin_count("programs"), 2);
        assert_string_equal(ag_device_name(&f.device), "ane+cpu (stand-in)");
        f.notices[0] = '\0';
        assert_ok(fixture_compile(&f, 1, 2));
        assert_ok(fixture_step(&f));
        assert_string_equal(f.notices, "");
        fixture_close(&f, 0);

        assert_fails(run(cases[i][0], false, 1), AG_ERR_DEVICE, cases[i][1], cases[i][2], "Apple M4",
                     "macOS 26.0");
        assert_int_equal(standin_count("programs"), 0);
        fixture_close(&f, 0);
    }
}

static void an_engine_that_fails_at_step_20_is_given_up(void **state) {
    (void)state;
    assert_ok(run("fail_from=" SECOND_CALL_OF_STEP_20, true, 19));
    assert_string_equal(f.notices, "");
    assert_ok(fixture_step(&f));
    assert_noticed(&f, "going on by CPU: kLayer failed on the Neural Engine of Apple M4");
    assert_string_equal(ag_device_name(&f.device), "cpu (stand-in)");
    long evaluations = standin_count("evaluations");
    assert_ok(fixture_compile(&f, 2, 2));
    assert_ok(fixture_step(&f));
    assert_int_equal(standin_count("evaluations"), evaluations);
    fixture_close(&f, 0);

    assert_ok(run("fail_from=" SECOND_CALL_OF_STEP_20 ",chip=2,macos=15", false, 19));
    for (int i = 0; i < 2; i++)
        assert_fails(fixture_step(&f), AG_ERR_DEVICE, "kLayer", "Apple M2", "macOS 15.0", "0x16");
    fixture_close(&f, 0);
}

static void a_call_that_hangs_cannot_spoil_later_results(void **state) {
    (void)state;
    assert_ok(run("hang_evaluate=8", true, 1)); /* kLast of the first step */
    assert_noticed(&f, "did not answer within 1 s");
    static float ones[CHANNELS * TOKENS] = {1, 1, 1};
    assert_ok(fixture_step(&f));
    fixture_write(&f, &f.s, ones, AG__COUNT(ones)); /* so that its late result is a wrong one */
    standin_end_hang();
    fixture_check_result(&f);
    fixture_close(&f, 4);

    assert_fails(run("hang_evaluate=7", false, 1), AG_ERR_DEVICE, "kLayer", "did not answer");
    standin_end_hang();
    fixture_close(&f, 2);
}

static void a_compile_or_load_that_hangs_is_abandoned(void **state) {
    (void)state;
    assert_ok(run("hang_compile=4", true, 1));
    assert_noticed(&f, "going on by CPU: kLayer");
    standin_end_hang();
    fixture_close(&f, 0);

    assert_fails(run("hang_load=3", false, 1), AG_ERR_DEVICE, "kFirst", "did not answer");
    standin_end_hang();
    fixture_close(&f, 0);
}

static void each_surface_may_fail_to_be_made(void **state) {
    (void)state;
    ag_status status = AG_ERR_MEMORY;
    for (int limit = 1; status != AG_OK; limit++) {
        char settings[64];
        snprintf(settings, sizeof settings, "surface_limit=%d", limit);
        status = run(settings, true, 1);
        if (status != AG_OK) assert_fails(status, AG_ERR_MEMORY, "IOSurface");
        fixture_close(&f, 0);
    }
}

/* Returns the number of plans that compiled. */
static int recompile_until_restart(const char *settings) {
    assert_ok(fixture_open(&f, settings, true));
    int       n_plans = 0;
    ag_status status;
    while ((status = fixture_compile(&f, 1, (uint64_t)n_plans)) == AG_OK)
        REQUIRE(++n_plans < 50);
    assert_fails(status, AG_ERR_RESTART, "used up its Neural Engine programs");
    assert_string_equal(f.notices, "");
    fixture_close(&f, 0);
    return n_plans;
}

static void a_spent_budget_asks_for_a_restart(void **state) {
    (void)state;
    char budget[32];
    snprintf(budget, sizeof budget, "%zu", ag__ane_count(0, 0).n_loads + 2 + 3 * 4);
    setenv("ANEGRAD_ANE_PROGRAMS", budget, 1);
    assert_int_equal(recompile_until_restart(""), 4);
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    assert_int_equal(recompile_until_restart("compile_limit=13"), 8); /* a limit that nobody foresaw */
}

int main(void) {
    setenv("ANEGRAD_ANE_TIMEOUT", "1", 1); /* also shortens the pauses between retries */
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mac_without_a_usable_engine_says_why),
        cmocka_unit_test(passing_faults_are_ridden_out),
        cmocka_unit_test(programs_are_loaded_again_after_sleep),
        cmocka_unit_test(a_bad_kernel_moves_to_the_cpu_or_is_named),
        cmocka_unit_test(an_engine_that_fails_at_step_20_is_given_up),
        cmocka_unit_test(a_call_that_hangs_cannot_spoil_later_results),
        cmocka_unit_test(a_compile_or_load_that_hangs_is_abandoned),
        cmocka_unit_test(each_surface_may_fail_to_be_made),
        cmocka_unit_test(a_spent_budget_asks_for_a_restart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
