/* What a step promises: its update, that it repeats, and that one which does not finish changes nothing. */
#include "support/small_model.h"
#include "train/trainer.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#define EACH_SETUP(setup)                                                                             \
    for (const small_setup *(setup) = SMALL_SETUPS; (setup) < SMALL_SETUPS + AG__COUNT(SMALL_SETUPS); \
         (setup)++)

static const char MATRIX[] = "model.layers.1.mlp.up_proj.weight", GAIN[] = "model.norm.weight";

static ag_status try_step(const small_model *m, ag_step_result *result) {
    return ag_trainer_step(m->trainer, 3, small_tokens(), small_tokens() + 1, result);
}

static void expect_adamw(const char *name, double decay) {
    enum { COUNT = 20 };
    static const double RATES[]      = {0.005, 0.01, 0.01, 0.0055, 0.001, 0.001};
    small_model         m            = small_model_open(SMALL_SETUPS);
    double              first[COUNT] = {0}, second[COUNT] = {0};
    small_model_train(&m, (ag_trainer_options){.steps = 4, .warmup = 2, .learning_rate = 0.01, .clip = 0.5});
    for (size_t t = 1; t <= AG__COUNT(RATES); t++) {
        float         *before = small_model_values(&m, name);
        ag_step_result result = small_model_step(&m, t, 2);
        float         *after = small_model_values(&m, name), *gradient = small_model_gradient(&m, name);
        assert_int_equal(result.step, t);
        assert_true(fabs(result.learning_rate - RATES[t - 1]) < 1e-12 && result.gradient_norm > 0.5);
        for (size_t i = 0; i < COUNT; i++) {
            double g = gradient[i] * 0.5 / result.gradient_norm, rate = RATES[t - 1];
            first[i]  = 0.9 * first[i] + 0.1 * g;
            second[i] = 0.95 * second[i] + 0.05 * g * g;
            double direction =
                first[i] / (1 - pow(0.9, (double)t)) / (sqrt(second[i] / (1 - pow(0.95, (double)t))) + 1e-8);
            assert_true(fabs(after[i] - (before[i] * (1 - rate * decay) - rate * direction)) < 3e-7);
        }
        free(before);
        free(after);
        free(gradient);
    }
    small_model_close(&m);
}

static void the_update_is_clipped_adamw_on_its_schedule(void **state) {
    (void)state;
    expect_adamw(MATRIX, 0.1);
    expect_adamw(GAIN, 0);
}

static void frozen_weights_stay_and_have_no_gradient(void **state) {
    (void)state;
    small_model m      = small_model_open(&(small_setup){.lora_rank = 2});
    size_t      count  = ag_model_param_size(m.model, MATRIX);
    float      *before = small_model_values(&m, MATRIX);
    small_model_train(&m, (ag_trainer_options){.learning_rate = 0.01});
    double first_loss = small_model_step(&m, 0, 1).loss;
    assert_true(small_model_step(&m, 0, 1).loss < first_loss);
    float *after = small_model_values(&m, MATRIX);
    assert_memory_equal(before, after, count * sizeof *after);
    assert_fails(ag_trainer_read_gradient(m.trainer, MATRIX, after, count), AG_ERR_INVALID, MATRIX, "frozen");
    free(before);
    free(after);
    small_model_close(&m);
}

/* ---- Repeating ---- */

typedef struct run {
    small_model m;
    ag_status   status;
} run;

static void *take_steps(void *argument) {
    run *own = argument;
    for (size_t step = 0; step < 3 && own->status == AG_OK; step++)
        own->status = try_step(&own->m, NULL);
    return NULL;
}

static void two_models_on_two_threads_repeat_a_lone_run_bit_for_bit(void **state) {
    (void)state;
    EACH_SETUP (setup) {
        run       runs[3];
        pthread_t thread;
        for (size_t i = 0; i < 3; i++) {
            runs[i] = (run){small_model_open(setup), AG_OK};
            small_model_train(&runs[i].m, (ag_trainer_options){.batch = 3});
        }
        uint64_t untrained = small_model_fingerprint(&runs[0].m);
        take_steps(&runs[0]);
        uint64_t alone = small_model_fingerprint(&runs[0].m);
        assert_int_not_equal(alone, untrained);
        REQUIRE(pthread_create(&thread, NULL, take_steps, &runs[1]) == 0);
        take_steps(&runs[2]);
        pthread_join(thread, NULL);
        for (size_t i = 0; i < 3; i++) {
            assert_ok(runs[i].status);
            assert_int_equal(small_model_fingerprint(&runs[i].m), alone);
            small_model_close(&runs[i].m);
        }
    }
}

/* ---- Steps that do not finish ---- */

static int cancel_from(void *threshold, double fraction) {
    REQUIRE(fraction >= 0 && fraction <= 1);
    return fraction >= *(const double *)threshold;
}

static void a_cancelled_step_changes_nothing(void **state) {
    (void)state;
    EACH_SETUP (setup) {
        double      threshold = 2;
        small_model m = small_model_open(setup), undisturbed = small_model_open(setup);
        small_model_train(
            &m, (ag_trainer_options){.batch = 2, .progress = cancel_from, .progress_user = &threshold});
        small_model_train(&undisturbed, (ag_trainer_options){.batch = 2});
        uint64_t before = small_model_fingerprint(&m);
        for (int third = 0; third <= 3; third++) {
            threshold = 0.32 * third;
            assert_fails(try_step(&m, NULL), AG_ERR_CANCELLED, "cancelled");
            assert_int_equal(small_model_fingerprint(&m), before);
        }
        threshold = 2;
        assert_ok(try_step(&m, NULL));
        assert_ok(try_step(&undisturbed, NULL));
        assert_int_equal(small_model_fingerprint(&m), small_model_fingerprint(&undisturbed));
        small_model_close(&m);
        small_model_close(&undisturbed);
    }
}

/* Returns what the parameter's first value was. */
static float poke(const small_model *m, const char *name, float value) {
    float *values = small_model_values(m, name), old = values[0];
    values[0] = value;
    assert_ok(ag_model_write_param(m->model, name, values, ag_model_param_size(m->model, name)));
    free(values);
    return old;
}

static void a_step_that_is_not_finite_is_skipped(void **state) {
    (void)state;
    EACH_SETUP (setup) {
        small_model m = small_model_open(setup);
        small_model_train(&m, (ag_trainer_options){0});
        small_model_step(&m, 0, 1);
        uint64_t     before   = small_model_fingerprint(&m);
        ag__progress progress = m.trainer->progress;
        for (size_t i = 0; i < 2; i++) {
            const char *name = i ? GAIN : "model.layers.0.input_layernorm.weight";
            float       kept = poke(&m, name, INFINITY);
            assert_true(small_model_step(&m, 0, 1).skipped);
            poke(&m, name, kept);
        }
        assert_int_equal(m.trainer->progress.steps, 3);
        m.trainer->progress.steps = progress.steps, m.trainer->progress.skipped_in_a_row = 0;
        assert_int_equal(small_model_fingerprint(&m), before);
        assert_false(small_model_step(&m, 0, 1).skipped);
        small_model_close(&m);
    }
}

static void ten_skipped_steps_in_a_row_are_divergence(void **state) {
    (void)state;
    small_model m = small_model_open(SMALL_SETUPS);
    small_model_train(&m, (ag_trainer_options){0});
    for (size_t round = 0; round < 2; round++) {
        float kept = poke(&m, MATRIX, NAN);
        for (size_t i = 0; i < 9; i++)
            assert_true(small_model_step(&m, 0, 1).skipped);
        if (round) assert_fails(try_step(&m, NULL), AG_ERR_DIVERGED, "10 steps");
        poke(&m, MATRIX, kept);
        assert_false(small_model_step(&m, 0, 1).skipped);
    }
    small_model_close(&m);
}

/* ---- Bad input ---- */

static void bad_tokens_are_refused_with_their_place(void **state) {
    (void)state;
    small_model m = small_model_open(SMALL_SETUPS);
    small_model_train(&m, (ag_trainer_options){.seq = 2});
    uint64_t      before = small_model_fingerprint(&m);
    const int32_t good[] = {1, 2}, high[] = {1, SMALL_VOCAB}, low[] = {-2, 1}, none[] = {-1, -1};
    assert_fails(ag_trainer_step(m.trainer, 1, high, good, NULL), AG_ERR_INVALID, "token 1 is 37");
    assert_fails(ag_trainer_step(m.trainer, 1, none, good, NULL), AG_ERR_INVALID, "token 0 is -1");
    assert_fails(ag_trainer_step(m.trainer, 1, good, high, NULL), AG_ERR_INVALID, "target 1 is 37");
    assert_fails(ag_trainer_step(m.trainer, 1, good, low, NULL), AG_ERR_INVALID, "target 0 is -2");
    assert_fails(ag_trainer_step(m.trainer, 1, good, none, NULL), AG_ERR_INVALID, "no target");
    assert_fails(ag_trainer_step(m.trainer, 0, good, good, NULL), AG_ERR_INVALID, "no target");
    assert_fails(ag_trainer_step(m.trainer, 1, NULL, good, NULL), AG_ERR_INVALID, "NULL");
    assert_int_equal(small_model_fingerprint(&m), before);

    float values[20];
    assert_fails(ag_trainer_read_gradient(m.trainer, GAIN, values, 20), AG_ERR_INVALID, "no finished step");
    assert_fails(ag_trainer_read_gradient(m.trainer, GAIN, values, 19), AG_ERR_INVALID, "20 values, not 19");
    assert_fails(ag_trainer_read_gradient(m.trainer, "nope", values, 20), AG_ERR_INVALID, "nope");
    small_model_close(&m);
}

static void bad_options_are_refused_by_name(void **state) {
    (void)state;
    static const struct {
        const char        *word;
        ag_trainer_options options;
    } REFUSED[] = {
        {"learning rate", {.learning_rate = -0.5}},
        {"learning rate", {.learning_rate = NAN}},
        {"clipping", {.clip = INFINITY}},
        {"decay", {.weight_decay = -2}},
        {"beta1", {.beta1 = 1}},
        {"beta2", {.beta2 = 1.5}},
        {"warmup", {.warmup = -2}},
    };
    small_model m = small_model_open(SMALL_SETUPS);
    ag_trainer *trainer;
    for (size_t i = 0; i < AG__COUNT(REFUSED); i++) {
        ag_trainer_options options = REFUSED[i].options;
        assert_fails(ag_trainer_create(m.model, &options, &trainer), AG_ERR_INVALID, "AG_INIT");
        options.size = sizeof options;
        assert_fails(ag_trainer_create(m.model, &options, &trainer), AG_ERR_INVALID, REFUSED[i].word);
        assert_null(trainer);
    }
    ag_trainer_options huge = {.size = sizeof huge, .seq = SIZE_MAX / 2, .batch = 4};
    assert_fails(ag_trainer_create(m.model, &huge, &trainer), AG_ERR_UNSUPPORTED, "smaller batch");
    small_model_train(&m, (ag_trainer_options){0});
    assert_fails(ag_trainer_create(m.model, NULL, &trainer), AG_ERR_INVALID, "already has a trainer");
    assert_false(small_model_step(&m, 0, 1).skipped);
    small_model_close(&m);
}

static void bad_device_options_are_refused_with_the_choices(void **state) {
    (void)state;
    static const struct {
        const char       *word;
        ag_status         status;
        ag_device_options options;
    } REFUSED[] = {
        {"ane, cpu", AG_ERR_INVALID, {.name = "gpu"}},
        {"fp32, bf16, fp16", AG_ERR_INVALID, {.precision = "int8"}},
        {"fp16 only", AG_ERR_INVALID, {.name = "ane", .precision = "bf16"}},
        {"cblas, device", AG_ERR_INVALID, {.dw = ""}},
        {"threads", AG_ERR_INVALID, {.name = "cpu", .threads = SIZE_MAX}},
        {"portable", AG_ERR_UNSUPPORTED, {.name = "cpu", .isa = "mmx"}},
    };
    for (size_t i = 0; i < AG__COUNT(REFUSED); i++) {
        ag_device        *device;
        ag_device_options options = REFUSED[i].options;
        options.size              = sizeof options;
        assert_fails(ag_device_create(&options, &device), REFUSED[i].status, REFUSED[i].word);
        assert_null(device);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_update_is_clipped_adamw_on_its_schedule),
        cmocka_unit_test(frozen_weights_stay_and_have_no_gradient),
        cmocka_unit_test(two_models_on_two_threads_repeat_a_lone_run_bit_for_bit),
        cmocka_unit_test(a_cancelled_step_changes_nothing),
        cmocka_unit_test(a_step_that_is_not_finite_is_skipped),
        cmocka_unit_test(ten_skipped_steps_in_a_row_are_divergence),
        cmocka_unit_test(bad_tokens_are_refused_with_their_place),
        cmocka_unit_test(bad_options_are_refused_by_name),
        cmocka_unit_test(bad_device_options_are_refused_with_the_choices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
