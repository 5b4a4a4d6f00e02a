/* A lean trainer: its gradients, its size, and its checkpoints among those of other trainers. The update's
 * arithmetic is tested in cpu/test_optimizer.c. */
#include "support/small_model.h"
#include "train/checkpoint.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char MATRIX[] = "model.layers.1.mlp.up_proj.weight", TABLE[] = "model.embed_tokens.weight";

static char notice[AG__MESSAGE_BYTES];

static void keep_notice(void *user, const char *message) {
    (void)user;
    snprintf(notice, sizeof notice, "%s", message);
}

static small_model start(small_setup setup, ag_trainer_options options, size_t n_steps) {
    small_model m         = small_model_open(&setup);
    m.device->log         = (ag__log){keep_notice, NULL};
    notice[0]             = '\0';
    options.learning_rate = 0.01;
    small_model_train(&m, options);
    for (size_t step = 0; step < n_steps; step++)
        small_model_step(&m, step, 2);
    return m;
}

static void copy_weights(const small_model *to, const small_model *from) {
    for (size_t i = 0; i < from->model->graph->params.count; i++) {
        const ag__param *param  = &from->model->graph->params.items[i];
        float           *values = small_model_values(from, param->name);
        assert_ok(ag_model_write_param(to->model, param->name, values, ag__param_size(param)));
        free(values);
    }
}

/* After some updates too, so the device must have had each new weight. */
static void the_gradient_is_a_plain_trainers_at_the_same_weights(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_setup setup = SMALL_SETUPS[i];
        setup.untied      = i % 2;
        small_model lean  = start(setup, (ag_trainer_options){.lean = 1, .batch = 2}, 2);
        small_model plain = start(setup, (ag_trainer_options){.batch = 2}, 0);
        copy_weights(&plain, &lean);
        plain.trainer->progress = lean.trainer->progress; /* for the loss scale */
        assert_float_equal(small_model_step(&lean, 5, 3).loss, small_model_step(&plain, 5, 3).loss, 1e-6);
        expect_same_gradients(&lean, &plain, 1e-6);
        small_model_close(&lean);
        small_model_close(&plain);
    }
}

static void a_parameter_takes_9_bytes_or_10_in_fp16(void **state) {
    (void)state;
    for (size_t i = 0; i < 5; i++) { /* all but baked weights */
        small_model        m        = small_model_open(&SMALL_SETUPS[i]);
        ag_trainer_options options  = {sizeof options, SMALL_SEQ, .lean = 1};
        ag_estimate        estimate = AG_INIT(ag_estimate);
        assert_ok(ag_trainer_estimate(m.model, &options, &estimate));
        small_model_train(&m, options);
        small_model_step(&m, 0, 1);

        bool   is_f16 = m.device->traits.precision == AG__F16;
        size_t saved = 0, copied = 0;
        for (size_t j = 0; j < m.model->graph->params.count; j++) {
            const ag__param *param = &m.model->graph->params.items[j];
            saved += ag__param_size(param) * (!param->is_matrix ? 12 : is_f16 ? 4 : 5);
            for (const ag__weight *copy = m.model->runtime->params[j].weights; copy; copy = copy->next)
                copied += copy->buffer.size_bytes;
        }
        assert_int_equal(copied > 0, is_f16);
        assert_int_equal(estimate.checkpoint_bytes, saved);
        assert_int_equal(estimate.memory_bytes - estimate.activation_bytes,
                         saved + 4 * estimate.n_params + copied);
        small_model_close(&m);
    }
}

/* The first step moves each weight by the rate, which is here a small part of most weights' last bit. What
 * the kernels read, and what is saved, must go as far on average. That mean has a deviation of under 3%. */
static void steps_below_the_last_bit_show_at_once(void **state) {
    (void)state;
    const double rate = 0x1p-14;
    small_model  m    = small_model_open(&(small_setup){.vocab_size = 1001, .n_layers = 1});
    small_model_train(&m, (ag_trainer_options){.learning_rate = rate, .weight_decay = AG_ZERO, .lean = 1});
    float *before = small_model_values(&m, TABLE);
    small_model_step(&m, 0, 2);
    float *after = small_model_values(&m, TABLE), *gradient = small_model_gradient(&m, TABLE);
    size_t count = ag_model_param_size(m.model, TABLE);
    double gone  = 0;
    for (size_t i = 0; i < count; i++)
        gone += (gradient[i] > 0 ? before[i] - after[i] : after[i] - before[i]) / (rate * (double)count);
    if (!(fabs(gone - 1) < 0.15)) FAIL("the weights went %g of the way", gone);
    free(before);
    free(after);
    free(gradient);
    small_model_close(&m);
}

static const char *save(const small_model *m, const char *name, const char *version) {
    const char     *path = scratch_path(name);
    ag__safetensors file;
    assert_ok(ag_checkpoint_save(m->trainer, path, NULL));
    assert_ok(ag__safetensors_open(path, &file));
    assert_string_equal(ag__safetensors_metadata(&file, "version"), version);
    ag__safetensors_close(&file);
    return path;
}

static void resuming_gives_the_bytes_of_an_unbroken_run(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_model unbroken = start(SMALL_SETUPS[i], (ag_trainer_options){.lean = 1}, 3);
        small_model resumed  = start(SMALL_SETUPS[i], (ag_trainer_options){.lean = 1}, 1);
        assert_ok(ag_checkpoint_load(resumed.trainer, save(&unbroken, "resume", "2")));
        for (size_t step = 3; step < 5; step++)
            assert_true(small_model_step(&resumed, step, 2).loss ==
                        small_model_step(&unbroken, step, 2).loss);
        assert_int_equal(small_model_fingerprint(&resumed), small_model_fingerprint(&unbroken));
        assert_null(strstr(notice, "converted"));
        small_model_close(&unbroken);
        small_model_close(&resumed);
    }
}

static void expect_weights_near(const small_model *actual, const small_model *expected, double bound) {
    size_t count = ag_model_param_size(expected->model, TABLE);
    float *ours = small_model_values(actual, TABLE), *theirs = small_model_values(expected, TABLE);
    assert_true(relative_error(ours, theirs, count) <= bound);
    free(ours);
    free(theirs);
}

/* The table has more values than are converted at a time. */
static void a_lean_state_comes_back_whole_from_a_plain_trainer(void **state) {
    (void)state;
    small_setup wide   = {.vocab_size = 52501, .n_layers = 1};
    small_model lean   = start(wide, (ag_trainer_options){.lean = 1}, 2);
    small_model plain  = start(wide, (ag_trainer_options){0}, 0);
    uint64_t    before = small_model_fingerprint(&lean);
    assert_ok(ag_checkpoint_load(plain.trainer, save(&lean, "lean", "2")));
    assert_non_null(strstr(notice, "saved with --lean, so"));
    expect_weights_near(&plain, &lean, 0x1p-8);
    small_model_step(&lean, 0, 1);
    assert_ok(ag_checkpoint_load(lean.trainer, save(&plain, "plain", "1")));
    assert_non_null(strstr(notice, "saved without --lean"));
    assert_int_equal(small_model_fingerprint(&lean), before);
    small_model_close(&lean);
    small_model_close(&plain);
}

/* The next update shows whether the moments came too, and a 6-bit moment is good to about a tenth. */
static void a_run_goes_on_in_any_other_form(void **state) {
    (void)state;
    const struct {
        const char *precision;
        size_t      lean;
    } forms[] = {{"fp32", 0}, {"fp32", 1}, {"fp16", 1}};
    for (size_t from = 0; from < AG__COUNT(forms); from++)
        for (size_t to = 0; to < AG__COUNT(forms); to++) {
            if (from == to) continue;
            small_model models[] = {start((small_setup){.precision = forms[from].precision},
                                          (ag_trainer_options){.lean = forms[from].lean}, 4),
                                    start((small_setup){.precision = forms[to].precision},
                                          (ag_trainer_options){.lean = forms[to].lean}, 0)};
            assert_ok(ag_checkpoint_load(models[1].trainer,
                                         save(&models[0], "form", forms[from].lean ? "2" : "1")));
            assert_non_null(strstr(notice, from && to ? "another precision" : "converted"));
            expect_weights_near(&models[1], &models[0], 0x1p-8);
            size_t count = ag_model_param_size(models[0].model, MATRIX);
            float *moves[2];
            for (size_t i = 0; i < 2; i++) {
                moves[i] = small_model_values(&models[i], MATRIX);
                small_model_step(&models[i], 4, 2);
                float *after = small_model_values(&models[i], MATRIX);
                for (size_t j = 0; j < count; j++)
                    moves[i][j] -= after[j];
                free(after);
                small_model_close(&models[i]);
            }
            assert_true(relative_error(moves[1], moves[0], count) < 0.25);
            free(moves[0]);
            free(moves[1]);
        }
}

/* The checksums leave types out, so such a file has to fail on its state. */
static void a_weight_of_another_type_is_damage(void **state) {
    (void)state;
    small_model m = start((small_setup){0}, (ag_trainer_options){.lean = 1}, 1);
    char       *bytes;
    size_t      size_bytes;
    assert_ok(ag__file_read(save(&m, "typed", "2"), SIZE_MAX, &bytes, &size_bytes));
    uint64_t          before     = small_model_fingerprint(&m);
    const char *const swaps[][2] = {{"\"BF16\"", "\"F16\" "}, {"\"I32\"", "\"F32\""}, {"\"F32\"", "\"I32\""}};
    for (size_t i = 0; i < AG__COUNT(swaps); i++) {
        char *type = strstr(bytes + sizeof(uint64_t), swaps[i][0]);
        REQUIRE(type);
        memcpy(type, swaps[i][1], strlen(swaps[i][1]));
        assert_fails(ag_checkpoint_load(m.trainer, scratch_file("retyped", bytes, size_bytes)), AG_ERR_FILE,
                     "retyped", "damaged");
        memcpy(type, swaps[i][0], strlen(swaps[i][0]));
    }
    assert_int_equal(small_model_fingerprint(&m), before);
    free(bytes);
    small_model_close(&m);
}

static void written_weights_are_rounded_and_must_be_finite_to_be_saved(void **state) {
    (void)state;
    for (size_t is_f16 = 0; is_f16 < 2; is_f16++) {
        small_model m =
            start((small_setup){.precision = is_f16 ? "fp16" : "fp32"}, (ag_trainer_options){.lean = 1}, 2);
        size_t count  = ag_model_param_size(m.model, MATRIX);
        float *values = calloc(count, sizeof *values);
        REQUIRE(values);
        values[0] = 0.1f;
        assert_ok(ag_model_write_param(m.model, MATRIX, values, count));
        assert_ok(ag_model_read_param(m.model, MATRIX, values, count));
        assert_true(values[0] == (is_f16 ? 0x1.998p-4f : 0x1.9ap-4f));
        small_model_step(&m, 0, 1);
        assert_false(small_model_step(&m, 1, 1).skipped);
        save(&m, "written", "2");
        values[count - 1] = INFINITY;
        assert_ok(ag_model_write_param(m.model, MATRIX, values, count));
        assert_fails(ag_checkpoint_save(m.trainer, scratch_path("written"), NULL), AG_ERR_DIVERGED, MATRIX);
        free(values);
        small_model_close(&m);
    }
}

static void what_lean_cannot_do_is_said(void **state) {
    (void)state;
    small_model m = start((small_setup){.lora_rank = 2}, (ag_trainer_options){.lean = 1}, 1);
    assert_non_null(strstr(notice, "changes nothing with LoRA"));
    save(&m, "adapter", "1");
    small_model_close(&m);
    const double betas[][3] = {{0.9, 0.95, false},  {0.9, 0.999, false}, {AG_ZERO, 0.9, false},
                               {0.9, 0.9999, true}, {0.99, 0.95, true},  {0.9, AG_ZERO, true}};
    for (size_t i = 0; i < AG__COUNT(betas); i++) {
        m = start((small_setup){0},
                  (ag_trainer_options){.beta1 = betas[i][0], .beta2 = betas[i][1], .lean = 1}, 0);
        assert_int_equal(strstr(notice, "may shorten") != NULL, betas[i][2] != 0);
        small_model_close(&m);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_gradient_is_a_plain_trainers_at_the_same_weights),
        cmocka_unit_test(a_parameter_takes_9_bytes_or_10_in_fp16),
        cmocka_unit_test(steps_below_the_last_bit_show_at_once),
        cmocka_unit_test(resuming_gives_the_bytes_of_an_unbroken_run),
        cmocka_unit_test(a_lean_state_comes_back_whole_from_a_plain_trainer),
        cmocka_unit_test(a_run_goes_on_in_any_other_form),
        cmocka_unit_test(a_weight_of_another_type_is_damage),
        cmocka_unit_test(written_weights_are_rounded_and_must_be_finite_to_be_saved),
        cmocka_unit_test(what_lean_cannot_do_is_said),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
