/* Two passes in flight, and an update that is deferred into the next forward pass, on the stand-in. */
#include "standin/standin.h"
#include "support/support.h"

#include <anegrad/checkpoint.h>

#include "train/trainer.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 64, N_PASSES = 3, N_STEPS = 3, VOCAB = 67, HIDDEN = 40 };

static const char PARAM[] = "model.layers.1.mlp.up_proj.weight";
enum { PARAM_SIZE = 72 * HIDDEN };

typedef struct run {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
    double      losses[N_STEPS];
    float       weights[PARAM_SIZE];
    char        notices[4096];
} run;

static void keep_notice(void *user, const char *message) {
    run *self = user;
    snprintf(self->notices + strlen(self->notices), sizeof self->notices - strlen(self->notices), "%s\n",
             message);
}

static void begin(run *self, const char *settings, bool overlaps, bool is_tied, const char *dw) {
    char config[512];
    snprintf(config, sizeof config,
             "{\"model_type\": \"llama\", \"vocab_size\": %d, \"hidden_size\": %d, \"intermediate_size\": 72,"
             " \"num_hidden_layers\": 2, \"num_attention_heads\": 4, \"num_key_value_heads\": 2,"
             " \"initializer_range\": 0.1, \"tie_word_embeddings\": %s}",
             VOCAB, HIDDEN, is_tied ? "true" : "false");
    ag_device_options device = {
        .size = sizeof device, .name = "ane", .threads = 2, .dw = dw, .log = keep_notice, .log_user = self};
    ag_trainer_options options = {
        .size = sizeof options, .batch = 1, .seq = SEQ, .learning_rate = 0.01, .warmup = 1};
    *self = (run){0};
    standin_configure(settings);
    assert_ok(ag_device_create(&device, &self->device));
    assert_true(self->device->traits.overlaps);
    self->device->traits.overlaps = overlaps;
    assert_ok(ag_model_create_from_json(self->device, config, NULL, &self->model));
    assert_ok(ag_trainer_create(self->model, &options, &self->trainer));
}

static void step(run *self, size_t index) {
    int32_t tokens[N_PASSES * SEQ + 1];
    for (size_t i = 0; i < AG__COUNT(tokens); i++)
        tokens[i] = (int32_t)((i * i + index) % VOCAB);
    ag_step_result result = AG_INIT(ag_step_result);
    assert_ok(ag_trainer_step(self->trainer, N_PASSES, tokens, tokens + 1, &result));
    self->losses[index] = result.loss;
}

/* The weights are read last, so that destroying the trainer has to finish the update. */
static void end(run *self) {
    ag_trainer_destroy(self->trainer);
    assert_ok(ag_model_read_param(self->model, PARAM, self->weights, PARAM_SIZE));
    ag_model_destroy(self->model);
    ag_device_destroy(self->device);
    assert_int_equal(standin_count("surfaces") + standin_count("locks"), 0);
}

static void train(run *self, const char *settings, bool overlaps, bool is_tied, const char *dw) {
    begin(self, settings, overlaps, is_tied, dw);
    for (size_t i = 0; i < N_STEPS; i++)
        step(self, i);
    end(self);
}

static void assert_same(const run *a, const run *b) {
    assert_memory_equal(a->losses, b->losses, sizeof a->losses);
    assert_memory_equal(a->weights, b->weights, sizeof a->weights);
}

/* Only a tied embedding's gradient is added up in another order. */
static void overlap_changes_no_bit(void **state) {
    (void)state;
    static run serial, overlapped;
    for (int on_device = 0; on_device < 2; on_device++) {
        train(&serial, "", false, false, on_device ? "device" : "cblas");
        train(&overlapped, "", true, false, on_device ? "device" : "cblas");
        assert_same(&serial, &overlapped);
    }
    train(&serial, "", false, true, NULL);
    train(&overlapped, "", true, true, NULL);
    assert_true(relative_error(overlapped.weights, serial.weights, PARAM_SIZE) < 1e-3);
    train(&serial, "cancel_every=5,sleep_at=50", true, true, NULL); /* whatever delays the engine */
    assert_same(&serial, &overlapped);
}

static void every_reader_sees_the_update(void **state) {
    (void)state;
    static run serial, overlapped;
    train(&serial, "", false, false, NULL);
    for (int reader = 0; reader < 4; reader++) {
        ag_model *saved;
        begin(&overlapped, "", true, false, NULL);
        for (size_t i = 0; i < N_STEPS; i++)
            step(&overlapped, i);
        assert_true(overlapped.model->runtime->deferred.n_params > 0);
        if (reader == 1) {
            assert_ok(ag_model_save(overlapped.model, scratch_path("model")));
            assert_ok(ag_model_load(overlapped.device, scratch_path("model"), NULL, &saved));
            assert_ok(ag_model_read_param(saved, PARAM, overlapped.weights, PARAM_SIZE));
            ag_model_destroy(saved);
        } else {
            if (reader == 2)
                assert_ok(ag_checkpoint_save(overlapped.trainer, scratch_path("checkpoint"), NULL));
            if (reader == 3)
                step(&overlapped, 0); /* whose update must not reach the weights that are loaded */
            if (reader >= 2) assert_ok(ag_checkpoint_load(overlapped.trainer, scratch_path("checkpoint")));
            assert_ok(ag_model_read_param(overlapped.model, PARAM, overlapped.weights, PARAM_SIZE));
        }
        assert_memory_equal(overlapped.weights, serial.weights, sizeof serial.weights);
        end(&overlapped);
    }
}

/* Events are in the order in which the calling thread started them, so this needs no clock. */
static void the_host_takes_other_work_while_the_engine_is_busy(void **state) {
    (void)state;
    static run self;
    begin(&self, "modelled_time", true, true, NULL);
    step(&self, 0);
    step(&self, 1);
    const ag__executable *exe       = self.trainer->exe;
    size_t                n_updates = 0, n_of_other_pass = 0;
    for (size_t i = 1; i < exe->events.count; i++) {
        const ag__event *event = &exe->events.items[i], *before = event - 1;
        if (before->lane != AG__LANE_DEVICE || event->lane == AG__LANE_DEVICE) continue;
        n_updates += strcmp(event->name, "adamw") == 0;
        n_of_other_pass += event->frame && event->frame != before->frame;
    }
    assert_int_equal(n_updates, 4);     /* beside each block's forward kernel */
    assert_true(n_of_other_pass >= 14); /* of the pair's 20 calls, all that no update follows */
    end(&self);
}

static void a_refused_backward_kernel_falls_back_to_the_six(void **state) {
    (void)state;
    static run fused, six;
    train(&fused, "", true, true, NULL);
    begin(&six, "reject_matmuls=8", true, true, NULL);
    for (size_t i = 0; i < N_STEPS; i++)
        step(&six, i);
    REQUIRE(strstr(six.notices, "falling back to the six kernels: kAttnBwd failed"));
    assert_string_equal(ag_device_name(six.device), "ane (stand-in)");
    assert_false(six.trainer->exe->bound.plan->has_fallback);
    end(&six);
    assert_true(relative_error(six.weights, fused.weights, PARAM_SIZE) < 0.01);
}

int main(void) {
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlap_changes_no_bit),
        cmocka_unit_test(every_reader_sees_the_update),
        cmocka_unit_test(the_host_takes_other_work_while_the_engine_is_busy),
        cmocka_unit_test(a_refused_backward_kernel_falls_back_to_the_six),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
