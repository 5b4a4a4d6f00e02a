/* A deep model whose gradients lie below fp16's normal range unless the loss is scaled. */
#include "support/support.h"

#include "base/random.h"

#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

/* The head's weights are near 0.02, so over 1024 tokens the gradient that enters the blocks is near 2e-5. */
enum { SEQ = 64, BATCH = 16, N_TOKENS = SEQ * BATCH, LARGEST_PARAM = 256 * 64 };

static const char config[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 64,"
    " \"intermediate_size\": 96, \"num_hidden_layers\": 12, \"num_attention_heads\": 4,"
    " \"num_key_value_heads\": 2, \"initializer_range\": 0.02}";

typedef struct run {
    ag_device     *device;
    ag_model      *model;
    ag_trainer    *trainer;
    ag_step_result result;
    char           notices[4096];
} run;

static void keep_notice(void *user, const char *message) {
    run   *r      = user;
    size_t length = strlen(r->notices);
    snprintf(r->notices + length, sizeof r->notices - length, "%s\n", message);
}

static void start(run *r, const char *precision) {
    *r                         = (run){.result = AG_INIT(ag_step_result)};
    ag_device_options  device  = {sizeof device,      "cpu",        precision, .threads = 1,
                                  .log = keep_notice, .log_user = r};
    ag_trainer_options trainer = {sizeof trainer, .seq = SEQ, .batch = BATCH, .learning_rate = AG_ZERO};
    assert_ok(ag_device_create(&device, &r->device));
    assert_ok(ag_model_create_from_json(r->device, config, NULL, &r->model));
    assert_ok(ag_trainer_create(r->model, &trainer, &r->trainer));
}

/* Steps until one counts. The weights never move, so every step has the same gradient. */
static void take_gradient(run *r) {
    int32_t  tokens[N_TOKENS + 1];
    uint64_t seed = 1;
    for (size_t i = 0; i <= N_TOKENS; i++)
        tokens[i] = (int32_t)(ag__random(&seed) % 256);
    do {
        assert_ok(ag_trainer_step(r->trainer, BATCH, tokens, tokens + 1, &r->result));
    } while (r->result.skipped);
}

static void finish(run *r) {
    ag_trainer_destroy(r->trainer);
    ag_model_destroy(r->model);
    ag_device_destroy(r->device);
}

static void every_layers_gradient_agrees_with_fp32(void **state) {
    (void)state;
    static float expected[LARGEST_PARAM], actual[LARGEST_PARAM];
    run          exact, half;
    start(&exact, "fp32");
    start(&half, "fp16");
    take_gradient(&exact);
    take_gradient(&half);
    assert_true(half.result.loss_scale > 1);
    const char *name;
    double      worst = 0;
    for (size_t i = 0; (name = ag_model_param_name(exact.model, i)); i++) {
        size_t count = ag_model_param_size(exact.model, name);
        REQUIRE(count <= LARGEST_PARAM);
        assert_ok(ag_trainer_read_gradient(exact.trainer, name, expected, count));
        assert_ok(ag_trainer_read_gradient(half.trainer, name, actual, count));
        double error = relative_error(actual, expected, count);
        if (error > 0.02) FAIL("%s is off by %g, at a loss scale of %g", name, error, half.result.loss_scale);
        worst = fmax(worst, error);
    }
    print_message("the largest relative error is %.2g\n", worst);
    assert_string_equal(half.notices, "");
    finish(&exact);
    finish(&half);
}

/* What flows back through a down_proj this small is flushed at any loss scale that the head allows. */
static void a_gradient_that_is_all_zero_is_reported(void **state) {
    (void)state;
    static float weights[64 * 96];
    run          half;
    start(&half, "fp16");
    for (size_t i = 0; i < 64 * 96; i++)
        weights[i] = 1e-20f;
    assert_ok(ag_model_write_param(half.model, "model.layers.5.mlp.down_proj.weight", weights, 64 * 96));
    take_gradient(&half);
    if (!strstr(half.notices, "model.layers.5.")) FAIL("the notices are \"%s\"", half.notices);
    finish(&half);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layers_gradient_agrees_with_fp32),
        cmocka_unit_test(a_gradient_that_is_all_zero_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
