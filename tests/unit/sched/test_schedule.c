/* The scheduler's lanes, on a device that runs late and with a slow queue. */
#include "base/json.h"
#include "late_device.h"
#include "support/small_model.h"
#include "train/trainer.h"

static small_model open_on(late_device *late, bool host_dw, size_t lora_rank, bool recompute) {
    small_model m = small_model_open(&(small_setup){.n_layers = 3, .lora_rank = lora_rank});
    late_device_install(m.device, late, host_dw);
    small_model_train(&m, (ag_trainer_options){.batch = 2, .recompute = recompute});
    return m;
}

static void close_cleanly(small_model *m, const late_device *late) {
    assert_int_equal(late->n_pending, 0);
    assert_int_equal(late->n_locked, 0);
    small_model_close(m);
    assert_int_equal(late->n_clashes, 0);
}

static void lateness_changes_no_bit(void **state) {
    (void)state;
    for (size_t i = 0; i < 4; i++) {
        late_device late   = {0};
        small_model prompt = open_on(NULL, i != 1, i == 2 ? 3 : 0, i == 3);
        small_model m      = open_on(&late, i != 1, i == 2 ? 3 : 0, i == 3);
        for (size_t step = 0; step < 2; step++) {
            assert_false(small_model_step(&m, step, SMALL_WINDOWS).skipped);
            small_model_step(&prompt, step, SMALL_WINDOWS);
            assert_int_equal(small_model_fingerprint(&m), small_model_fingerprint(&prompt));
        }
        assert_true(late.n_waits < late.n_submits); /* kernels chain with no wait between them */
        close_cleanly(&m, &late);
        small_model_close(&prompt);
    }
}

static void decoding_late_changes_no_bit(void **state) {
    (void)state;
    late_device  late      = {0};
    small_model  models[2] = {open_on(&late, true, 0, false), open_on(NULL, true, 0, false)};
    ag_decoder  *decoders[2];
    const float *logits[2];
    for (size_t i = 0; i < 2; i++) {
        assert_ok(ag_decoder_create(models[i].model, 80, &decoders[i]));
        assert_ok(ag_decoder_feed(decoders[i], small_tokens(), 70, &logits[i]));
    }
    assert_memory_equal(logits[0], logits[1], SMALL_VOCAB * sizeof(float));
    ag_decoder_destroy(decoders[0]);
    ag_decoder_destroy(decoders[1]);
    close_cleanly(&models[0], &late);
    small_model_close(&models[1]);
}

/* The device's calls before the plan's n-th job on the queue. */
static size_t calls_before_job(const ag__plan *plan, size_t n) {
    size_t n_calls = 0;
    for (size_t i = 0; i < plan->tasks.count && n > 0; i++) {
        ag__lane lane = plan->kernels.items[plan->tasks.items[i].kernel].lane;
        n -= lane == AG__LANE_QUEUE;
        n_calls += lane == AG__LANE_DEVICE;
    }
    return n_calls;
}

/* While the head's weight gradient stands still, the next node's backward pass must reach the device. */
static void kernels_go_on_beside_a_weight_gradient(void **state) {
    (void)state;
    late_device late = {0};
    small_model m    = open_on(&late, true, 0, false);
    assert_ok(ag__executable_select(m.trainer->exe, ag__trainer_limits(m.model, &m.trainer->options)));
    late.hold_queue_until = calls_before_job(m.trainer->exe->bound.plan, 2);
    assert_true(late.hold_queue_until > calls_before_job(m.trainer->exe->bound.plan, 1));
    small_model_step(&m, 0, 2);
    assert_true(late.n_submits_at_release >= late.hold_queue_until);
    close_cleanly(&m, &late);
}

static void a_failure_on_any_lane_changes_nothing(void **state) {
    (void)state;
    small_model prompt = open_on(NULL, true, 0, false);
    small_model_step(&prompt, 0, 3);
    for (size_t i = 0; i < 15; i++) {
        late_device late       = {0};
        size_t     *settings[] = {&late.failing_submit, &late.failing_wait, &late.failing_queue_lock};
        *settings[i % 3]       = 1 + i / 3 * 6;
        small_model m          = open_on(&late, true, 0, false);
        uint64_t    before     = small_model_fingerprint(&m);
        assert_fails(ag_trainer_step(m.trainer, 3, small_tokens(), small_tokens() + 1, NULL), AG_ERR_DEVICE,
                     "broke");
        assert_int_equal(small_model_fingerprint(&m), before);
        small_model_step(&m, 0, 3);
        assert_int_equal(small_model_fingerprint(&m), small_model_fingerprint(&prompt));
        close_cleanly(&m, &late);
    }
    small_model_close(&prompt);
}

static const char *text_of(const cJSON *event, const char *key) {
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItem(event, key));
    return text ? text : "";
}

/* The track of the events with that name, whose number and lane agree with the trainer's timings. */
static int track_of(const cJSON *trace, const ag_trainer *trainer, const char *name, const char *lane) {
    const cJSON *event;
    size_t       count = 0;
    int          track = 0;
    cJSON_ArrayForEach (event, cJSON_GetObjectItem(trace, "traceEvents")) {
        if (strcmp(text_of(event, "name"), name) != 0) continue;
        assert_string_equal(text_of(event, "cat"), lane);
        assert_true(cJSON_GetNumberValue(cJSON_GetObjectItem(event, "ts")) >= 0);
        assert_true(cJSON_GetNumberValue(cJSON_GetObjectItem(event, "dur")) >= 0);
        track = (int)cJSON_GetNumberValue(cJSON_GetObjectItem(event, "tid"));
        count++;
    }
    ag_timing timing = AG_INIT(ag_timing);
    size_t    index  = 0;
    do
        REQUIRE(ag_trainer_timing(trainer, index++, &timing));
    while (strcmp(timing.name, name) != 0);
    assert_string_equal(timing.lane, lane);
    assert_int_equal(timing.calls, count);
    return track;
}

static void the_trace_shows_both_lanes(void **state) {
    (void)state;
    late_device late = {0};
    small_model m    = open_on(&late, true, 0, false);
    cJSON      *trace;
    small_model_step(&m, 0, 3);
    assert_ok(ag_trainer_write_trace(m.trainer, scratch_path("trace.json")));
    assert_ok(ag__json_read(scratch_path("trace.json"), 1 << 20, &trace));
    int kernels = track_of(trace, m.trainer, "kFwdAttn", "device"),
        dw      = track_of(trace, m.trainer, "dW", "host");
    assert_int_equal(track_of(trace, m.trainer, "kQKVb", "device"), kernels);
    assert_int_not_equal(dw, kernels);
    assert_int_not_equal(track_of(trace, m.trainer, "adamw", "host"), kernels);
    assert_fails(ag_trainer_write_trace(m.trainer, scratch_path("trace.json/below")), AG_ERR_FILE, "below");
    cJSON_Delete(trace);
    close_cleanly(&m, &late);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lateness_changes_no_bit),
        cmocka_unit_test(decoding_late_changes_no_bit),
        cmocka_unit_test(kernels_go_on_beside_a_weight_gradient),
        cmocka_unit_test(a_failure_on_any_lane_changes_nothing),
        cmocka_unit_test(the_trace_shows_both_lanes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
