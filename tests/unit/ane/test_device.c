/* The device on a stand-in that works, in each of the ways that Macs are reported to differ. */
#include "fixture.h"

#include "ane/surface.h"
#include "base/file.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static fixture f;

static void open_and_run(const char *settings, size_t n_layers) {
    if (fixture_open(&f, settings, false) != AG_OK || fixture_compile(&f, n_layers, 1) != AG_OK ||
        fixture_step(&f) != AG_OK)
        FAIL("%s: %s", settings, ag_last_error());
    assert_string_equal(ag_device_name(&f.device), "ane (stand-in)");
}

static void runs_on_every_profile_by_both_paths(void **state) {
    (void)state;
    static const char *const profiles[] = {"macos=14,chip=1", "macos=15,chip=2,shuffle",
                                           "macos=26,pad_planes,unload_removes",
                                           "macos=27,chip=5,hardware_errors,no_cache,smallest_surface=49152"};
    for (size_t i = 0; i < 2 * AG__COUNT(profiles); i++) {
        setenv("ANEGRAD_ANE_PATH", i % 2 ? "memory" : "client", 1);
        open_and_run(profiles[i / 2], 2);
        assert_string_equal(f.notices, "");
        assert_int_equal(standin_count("programs"), 3);
        assert_int_equal(standin_count("client_compiles"), i % 2 ? 0 : 5);
        fixture_close(&f, 0);
    }
    unsetenv("ANEGRAD_ANE_PATH");
}

static void a_step_only_evaluates(void **state) {
    (void)state;
    open_and_run("", 3);
    long surfaces = standin_count("surfaces_made"), evaluations = standin_count("evaluations");
    long loads = standin_count("loads"), from_host = standin_count("bytes_from_host");
    assert_ok(fixture_step(&f));
    assert_int_equal(standin_count("evaluations") - evaluations, 5);
    assert_int_equal(standin_count("bytes_from_host") - from_host, 2 * (CHANNELS * PITCH + INNER * TOKENS));
    assert_int_equal(standin_count("surfaces_made"), surfaces);
    assert_int_equal(standin_count("loads"), loads);
    assert_int_equal(standin_count("host_copies"), 0);

    static float s[CHANNELS * TOKENS]; /* and a copy would have been seen */
    double       span[2];
    fixture_read(&f, &f.s, s, AG__COUNT(s));
    fixture_write(&f, &f.s, s, AG__COUNT(s));
    assert_ok(f.device.ops->submit(&f.device, f.calls[4], span));
    assert_ok(f.device.ops->wait(&f.device, f.calls[4]));
    assert_int_equal(standin_count("host_copies"), 1);
    fixture_close(&f, 0);
}

static void many_layers_share_one_program(void **state) {
    (void)state;
    open_and_run("shuffle", 20);
    assert_int_equal(standin_count("most_programs"), 3);
    fixture_close(&f, 0);
}

static void many_kinds_of_kernel_share_sixteen_programs(void **state) {
    (void)state;
    enum { N = 24 };
    ag__func   *funcs[N];
    ag__kernel *kernels[N];
    assert_ok(fixture_open(&f, "", false));
    for (size_t i = 0; i < N; i++) {
        char name[16];
        snprintf(name, sizeof name, "k%zu", i);
        assert_ok(ag__func_create(name, &funcs[i]));
        ag__id x = ag__input(funcs[i], "x", ag__shape4(1, 8 + i, 1, 64), AG__F16);
        ag__output(funcs[i], "y", ag__mul(funcs[i], x, x), AG__F16);
    }
    assert_ok(f.device.ops->compile(&f.device, (const ag__func *const *)funcs, N, kernels));
    assert_int_equal(standin_count("programs"), 16);
    for (size_t i = 0; i < N; i++)
        f.device.ops->kernel_destroy(&f.device, kernels[i]);
    for (size_t i = 0; i < N; i++)
        ag__func_destroy(funcs[i]);
    fixture_close(&f, 0);
}

static void the_cache_goes_by_content(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) {
        setenv("ANEGRAD_ANE_PATH", i ? "memory" : "client", 1);
        open_and_run("", 1);
        long compiles = standin_count("compiles");
        assert_ok(fixture_compile(&f, 1, 1));
        assert_int_equal(standin_count("compiles"), compiles);
        assert_ok(fixture_compile(&f, 1, 2)); /* the same text, with other weights */
        assert_int_equal(standin_count("compiles"), compiles + 1);
        assert_ok(fixture_step(&f));
        fixture_close(&f, 0);
    }
    unsetenv("ANEGRAD_ANE_PATH");
}

static void more_calls_than_the_queue_holds_all_run(void **state) {
    (void)state;
    open_and_run("", 1);
    long   evaluations = standin_count("evaluations");
    double span[2];
    for (int i = 0; i < 300; i++) {
        assert_ok(f.device.ops->submit(&f.device, f.calls[2], span));
        REQUIRE(i - (standin_count("evaluations") - evaluations) < 127);
    }
    assert_ok(f.device.ops->wait(&f.device, f.calls[2]));
    assert_int_equal(standin_count("evaluations") - evaluations, 300);
    fixture_check_result(&f);
    fixture_close(&f, 0);
}

static void each_path_is_the_others_fallback(void **state) {
    (void)state;
    static const char *const broken[] = {"refuse_client", "hide=_ANEClient",
                                         "hide=modelAtURL:key:", "retype=loadModel:options:qos:error:"};
    for (size_t i = 0; i < AG__COUNT(broken); i++) {
        open_and_run(broken[i], 1);
        assert_noticed(&f, "by the memory path only");
        fixture_close(&f, 0);
    }
    open_and_run("hide=_ANEInMemoryModel", 1);
    fixture_close(&f, 0);

    open_and_run("", 1);
    standin_configure("refuse_client"); /* after the start-up check */
    assert_ok(fixture_compile(&f, 1, 2));
    assert_ok(fixture_step(&f));
    assert_int_equal(standin_count("client_compiles"), 1);
    fixture_close(&f, 0);
}

static void optional_methods_may_be_missing(void **state) {
    (void)state;
    static const char *const missing[] = {"hide=_ANEDeviceInfo", "retype=hasANE",
                                          "hide=compiledModelExistsFor:"};
    for (size_t i = 0; i < AG__COUNT(missing); i++) {
        open_and_run(missing[i], 1);
        fixture_close(&f, 0);
    }
}

static void a_refused_variant_gives_way_to_the_next(void **state) {
    (void)state;
    static const struct {
        const char *settings, *notice;
        long        n_programs;
    } cases[] = {
        {"one_output", "kFirst runs on the Neural Engine only in a slower variant", 3},
        {"one_output,pad_planes,macos=27", "joined outputs", 3},
        {"one_tensor_per_file", "kLayer runs", 3},
        {"equal_surfaces", "loading kFirst again, with equal surfaces", 3},
        {"one_function", "", 4},
        {"garble=1", "", 4},
        {"garble=2", "", 4},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        open_and_run(cases[i].settings, 2);
        assert_noticed(&f, cases[i].notice);
        assert_int_equal(standin_count("programs"), cases[i].n_programs);
        long loads = standin_count("loads"), compiles = standin_count("compiles");
        assert_ok(fixture_compile(&f, 2, 1)); /* goes straight to what worked */
        assert_int_equal(standin_count("loads") - loads, cases[i].n_programs);
        assert_int_equal(standin_count("compiles"), compiles);
        fixture_close(&f, 0);
    }
}

static ag__id start_alone(ag__func **func) {
    assert_ok(ag__func_create("kAlone", func));
    return ag__input(*func, "x", ag__shape4(1, 128, 1, 128), AG__F16);
}

static void the_self_check_finds_inputs_that_suit(void **state) {
    (void)state;
    ag__func *func;
    assert_ok(fixture_open(&f, "hardware_errors", false));
    ag__id x = start_alone(&func); /* negative inputs have no root */
    ag__output(func, "y", ag__pow(func, x, -0.5), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 4), 0.5, 1e-3);
    x            = start_alone(&func); /* inputs near 1 overflow on the way */
    ag__id large = ag__scale(func, x, 1000);
    ag__output(func, "y", ag__scale(func, ag__mul(func, large, large), 0x1p-10), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 0.032f), 1, 1e-2);
    fixture_close(&f, 0);
}

static void a_kernel_that_the_sigmoid_table_spoils_moves_to_the_cpu(void **state) {
    (void)state;
    ag__func *func;
    assert_ok(fixture_open(&f, "hardware_errors", true));
    ag__id x = start_alone(&func);
    x        = ag__scale(func, x, 0.01);
    x        = ag__unary(func, AG__OP_SIGMOID, ag__add(func, x, ag__scalar(func, -11)));
    ag__output(func, "y", ag__scale(func, x, 1000), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 0), (1000 / (1 + exp(11))), 1e-4);
    assert_noticed(&f, "away from the CPU's");
    fixture_close(&f, 0);
}

static void an_offset_slice_keeps_a_value_of_5000(void **state) {
    (void)state;
    ag__func *func;
    assert_ok(fixture_open(&f, "chip=1", true));
    ag__id x = start_alone(&func);
    ag__output(func, "y", ag__scale(func, ag__slice(func, x, 3, 64, 64), 0.5), AG__F16);
    assert_float_equal(fixture_run_alone(&f, func, 5000), 2500, 0);
    fixture_close(&f, 0);
}

static void the_lock_is_shared_within_a_process_and_waited_for(void **state) {
    (void)state;
    static fixture second;
    assert_ok(fixture_open(&f, "", false));
    assert_ok(fixture_open(&second, "", false));
    char path[1024];
    snprintf(path, sizeof path, "%s/anegrad-ane.lock", standin_folder());
    int other = open(path, O_RDONLY); /* to flock, a descriptor of its own is like another process */
    fixture_close(&second, 0);
    assert_int_equal(flock(other, LOCK_EX | LOCK_NB), -1);
    fixture_close(&f, 0);
    assert_int_equal(flock(other, LOCK_EX | LOCK_NB), 0);

    setenv("ANEGRAD_ANE_TIMEOUT", "1", 1);
    assert_fails(fixture_open(&f, "", false), AG_ERR_UNAVAILABLE, "another process is using", path);
    assert_noticed(&f, "waiting for another process");
    assert_int_equal(standin_count("compiles"), 0);
    fixture_close(&f, 0);
    unsetenv("ANEGRAD_ANE_TIMEOUT");
    close(other);
}

static void what_a_killed_process_left_is_removed(void **state) {
    (void)state;
    const char *left = scratch_text("temporary/anegrad/programs/0123/model.mil", "left over");
    const char *kept = scratch_text("temporary/another program's file", "kept");
    char        settings[1024];
    snprintf(settings, sizeof settings, "folder=%s", scratch_path("temporary"));
    open_and_run(settings, 1);
    fixture_close(&f, 0);
    assert_false(ag__is_file(left));
    assert_true(ag__is_file(kept));
}

static void bad_settings_are_named(void **state) {
    (void)state;
    static const char *const names[] = {"ANEGRAD_ANE_PATH", "ANEGRAD_ANE_TIMEOUT", "ANEGRAD_ANE_PROGRAMS"};
    for (size_t i = 0; i < AG__COUNT(names); i++) {
        setenv(names[i], "1x", 1);
        assert_fails(fixture_open(&f, "", false), AG_ERR_INVALID, names[i], "1x");
        fixture_close(&f, 0);
        unsetenv(names[i]);
    }
}

/* The other tests lean on these alarms. */
static void misuse_aborts_the_stand_in(int which) {
    ag__ane_runtime runtime;
    ag__buffer      buffer;
    if (ag__ane_runtime_open(&runtime) != AG_OK || ag__surface_create(&runtime, 1, &buffer) != AG_OK) return;
    ag__object wrapper = ((ag__surface *)buffer.handle)->wrapper;
    if (which == 0) ag__ns_string(&runtime, "no pool");
    if (which == 1 && ag__surface_lock(&runtime, &buffer, true) == AG_OK)
        ag__surface_unlock(&runtime, &buffer, false);
    ag__surface_destroy(&runtime, &buffer);
    if (which == 2) ag__release(&runtime, wrapper);
}

static void the_stand_in_reports_misuse(void **state) {
    (void)state;
    standin_configure("");
    for (int which = 0; which < 4; which++) {
        int   status;
        pid_t child = fork();
        if (child == 0) {
            signal(SIGABRT, SIG_DFL);
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            misuse_aborts_the_stand_in(which);
            _exit(0);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status),
                         which < 3 ? SIGABRT : 0);
    }
}

int main(void) {
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1); /* the tests share one process */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stand_in_reports_misuse), /* first, while there is one thread */
        cmocka_unit_test(runs_on_every_profile_by_both_paths),
        cmocka_unit_test(a_step_only_evaluates),
        cmocka_unit_test(many_layers_share_one_program),
        cmocka_unit_test(many_kinds_of_kernel_share_sixteen_programs),
        cmocka_unit_test(the_cache_goes_by_content),
        cmocka_unit_test(more_calls_than_the_queue_holds_all_run),
        cmocka_unit_test(each_path_is_the_others_fallback),
        cmocka_unit_test(optional_methods_may_be_missing),
        cmocka_unit_test(a_refused_variant_gives_way_to_the_next),
        cmocka_unit_test(the_self_check_finds_inputs_that_suit),
        cmocka_unit_test(a_kernel_that_the_sigmoid_table_spoils_moves_to_the_cpu),
        cmocka_unit_test(an_offset_slice_keeps_a_value_of_5000),
        cmocka_unit_test(the_lock_is_shared_within_a_process_and_waited_for),
        cmocka_unit_test(what_a_killed_process_left_is_removed),
        cmocka_unit_test(bad_settings_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
