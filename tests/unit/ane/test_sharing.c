/* A raw kernel on the caller's own surfaces, between shared events. A thread plays the GPU. */
#include "standin/standin.h"
#include "support/support.h"

#include <anegrad/raw.h>

#include "base/dtype.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROWS = 5, WIDTH = 100 };

typedef struct scene {
    ag_device *device;
    ag_kernel *kernel;
    void      *surfaces[2], *memory[2], *event;
    size_t     pitch;
    float      gain[ROWS], value;
    uint64_t   turn;
} scene;

/* y = sigmoid(x^2) gain, in which an overflow leaves no trace. */
static void build(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "y", ag_mul(b, ag_sigmoid(b, ag_mul(b, x, x)), ag_input(b, "gain")));
}

static void open_kernel(scene *s, const char *device_name) {
    const ag_kernel_input inputs[] = {{"x", {1, ROWS, 1, WIDTH}}, {"gain", {1, ROWS, 1, 1}}};
    ag_device_options     device   = {
              .size = sizeof device, .name = device_name, .precision = "fp16", .threads = 1};
    ag_kernel_options options = {.size = sizeof options, .inputs = inputs, .n_inputs = 2, .build = build};
    *s                        = (scene){.gain = {1, 2, 3, 4, 5}};
    assert_ok(ag_device_create(&device, &s->device));
    assert_ok(ag_kernel_create(s->device, &options, &s->kernel));
    assert_ok(ag_kernel_bind_input(s->kernel, "gain", s->gain, ROWS));
    ag_port port = AG_INIT(ag_port);
    REQUIRE(ag_kernel_port(s->kernel, 0, &port));
    assert_int_equal(port.surface_row_bytes, 256);
    s->pitch = port.surface_row_bytes / 2;
    s->event = standin_event_create();
    for (int i = 0; i < 2; i++)
        s->surfaces[i] = standin_surface_create(port.surface_bytes + 4096, &s->memory[i]);
}

static void open_scene(scene *s, const char *settings) {
    standin_configure(settings);
    open_kernel(s, "auto");
    assert_ok(ag_kernel_bind_surface(s->kernel, "x", s->surfaces[0]));
    assert_ok(ag_kernel_bind_surface(s->kernel, "y", s->surfaces[1]));
}

static void close_scene(scene *s) {
    standin_surface_release(s->surfaces[0]); /* before the kernel, which has a reference of its own */
    ag_kernel_destroy(s->kernel);
    standin_surface_release(s->surfaces[1]);
    standin_event_release(s->event);
    ag_device_destroy(s->device);
    assert_int_equal(standin_count("surfaces") + standin_count("objects") + standin_count("retains"), 0);
}

static void *write_input_late(void *user) {
    scene *s = user;
    usleep(5000);
    for (size_t i = 0; i < ROWS * s->pitch; i++)
        ag__dtype_set(s->memory[0], AG__F16, i, i % s->pitch == WIDTH - 1 ? s->value : 0);
    standin_event_set(s->event, s->turn - 1);
    return NULL;
}

static ag_status run(scene *s, float value) {
    pthread_t gpu;
    s->value = value;
    s->turn += 2;
    assert_int_equal(pthread_create(&gpu, NULL, write_input_late, s), 0);
    ag_kernel_events events = {sizeof events, s->event, s->turn - 1, s->event, s->turn};
    ag_status        status = ag_kernel_run_with_events(s->kernel, &events);
    pthread_join(gpu, NULL);
    assert_int_equal(standin_event_value(s->event), s->turn);
    for (size_t row = 0; status == AG_OK && row < ROWS; row++)
        assert_float_equal(ag__dtype_get(s->memory[1], AG__F16, row * s->pitch + WIDTH - 1),
                           (s->gain[row] / (1 + expf(-value * value))), 0.01);
    return status;
}

static void the_engine_waits_where_it_can_and_the_host_elsewhere(void **state) {
    (void)state;
    static const struct {
        const char *settings;
        long        n_by_engine; /* of three runs; the first is checked against the CPU */
    } cases[] = {{"", 2},           {"no_event_port", 0}, {"refuse_client", 0},  {"hide=_ANESharedEvents", 0},
                 {"pad_planes", 0}, {"fail_events", 0},   {"reject_kernel=2", 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        scene s;
        open_scene(&s, cases[i].settings);
        for (int turn = 0; turn < 3; turn++)
            assert_ok(run(&s, 0.5f * (float)(turn + 1)));
        assert_int_equal(standin_count("event_evaluations"), cases[i].n_by_engine);
        close_scene(&s);
    }
}

static void an_overflow_is_an_error_and_still_signals(void **state) {
    (void)state;
    scene s;
    open_scene(&s, "");
    assert_ok(run(&s, 1));
    assert_fails(run(&s, 300), AG_ERR_DIVERGED, "out of fp16's range");
    assert_ok(run(&s, 1));
    s.gain[0] = 1e9f;
    assert_fails(
        ag_kernel_run_with_events(s.kernel, &(ag_kernel_events){sizeof(ag_kernel_events),
                                                                .signal_event = s.event, .signal_value = 99}),
        AG_ERR_DIVERGED, "gain");
    assert_int_equal(standin_event_value(s.event), 99);
    close_scene(&s);
}

static void a_buffer_can_take_a_surfaces_place(void **state) {
    (void)state;
    scene        s;
    static float y[ROWS * WIDTH];
    open_scene(&s, "");
    assert_ok(run(&s, 0));
    assert_ok(ag_kernel_bind_output(s.kernel, "y", y, ROWS * WIDTH));
    assert_ok(ag_kernel_run(s.kernel));
    assert_float_equal(y[ROWS * WIDTH - 1], 2.5, 0);
    close_scene(&s);
}

static void wrong_use_is_named(void **state) {
    (void)state;
    scene s;
    void *unused, *small = standin_surface_create(100, &unused);
    setenv("ANEGRAD_ANE_TIMEOUT", "1", 1);
    open_scene(&s, "");
    unsetenv("ANEGRAD_ANE_TIMEOUT");
    assert_fails(ag_kernel_bind_surface(s.kernel, "x", small), AG_ERR_INVALID, "x", "100 bytes", "1280");
    standin_surface_release(small);
    assert_fails(ag_kernel_bind_surface(s.kernel, "z", s.surfaces[0]), AG_ERR_INVALID, "no port called z");
    assert_fails(ag_kernel_run_with_events(
                     s.kernel, &(ag_kernel_events){sizeof(ag_kernel_events), s.event, 1, NULL, 0}),
                 AG_ERR_DEVICE, "did not reach 1");
    assert_ok(ag_kernel_bind_surface(s.kernel, "y", s.surfaces[0]));
    assert_fails(ag_kernel_run(s.kernel), AG_ERR_INVALID, "overlap");
    close_scene(&s);

    open_kernel(&s, "cpu");
    assert_fails(ag_kernel_bind_surface(s.kernel, "x", s.surfaces[0]), AG_ERR_UNSUPPORTED,
                 "the device is cpu");
    assert_fails(ag_kernel_run_with_events(s.kernel, NULL), AG_ERR_UNSUPPORTED, "need the Neural Engine");
    close_scene(&s);
}

int main(void) {
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_engine_waits_where_it_can_and_the_host_elsewhere),
        cmocka_unit_test(an_overflow_is_an_error_and_still_signals),
        cmocka_unit_test(a_buffer_can_take_a_surfaces_place),
        cmocka_unit_test(wrong_use_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
