/* A quantized model on the stand-in: each form of int8, and each way back to fp16. */
#include "standin/standin.h"
#include "support/small_model.h"

#include "base/random.h"
#include "model/model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 19, HIDDEN = 96, FFN = 224, LAYER_WEIGHTS = HIDDEN * (3 * FFN + 2 * HIDDEN + 2 * 32) };

/* Rounding a row to int8 is off by about 0.7%, and a gradient has been through a dozen such matmuls. */
#define TOLERANCE 0.04

static const char CONFIG[] =
    "{\"model_type\":\"llama\",\"hidden_size\":96,\"intermediate_size\":224,\"num_attention_heads\":3,"
    "\"num_key_value_heads\":1,\"num_hidden_layers\":1,\"vocab_size\":37,\"initializer_range\":0.08,"
    "\"tie_word_embeddings\":true}";

static char        notices[8192];
static small_model expected;
static double      expected_loss;

static void keep_notice(void *user, const char *message) {
    (void)user;
    snprintf(notices + strlen(notices), sizeof notices - strlen(notices), "%s\n", message);
}

static small_model open_model(ag_device_options device) {
    ag_model_options options = {.size = sizeof options, .lora_rank = 4, .quantize = "q4_0"};
    small_model      m       = {0};
    device.size              = sizeof device;
    device.threads           = 1;
    device.log               = keep_notice;
    assert_ok(ag_device_create(&device, &m.device));
    assert_ok(ag_model_create_from_json(m.device, CONFIG, &options, &m.model));
    for (size_t i = 0; i < m.model->graph->params.count; i++) {
        const ag__param *param = &m.model->graph->params.items[i];
        float            values[4 * FFN];
        uint64_t         seed = i;
        for (size_t j = 0; j < AG__COUNT(values); j++)
            values[j] = (float)(0.05 * ag__random_normal(&seed));
        if (param->is_adapter)
            assert_ok(ag_model_write_param(m.model, param->name, values, ag__param_size(param)));
    }
    small_model_train(&m, (ag_trainer_options){.seq = SEQ});
    notices[0] = '\0';
    return m;
}

static int step_in_fp32(void **state) {
    (void)state;
    setenv("ANEGRAD_ANE_PROGRAMS", "0", 1);
    expected      = open_model((ag_device_options){.name = "cpu", .precision = "fp32"});
    expected_loss = small_model_step(&expected, 0, 1).loss;
    return 0;
}

static int close_fp32(void **state) {
    (void)state;
    small_model_close(&expected);
    return 0;
}

typedef struct scenario {
    const char *settings, *weights;
    bool        stays_int8;
    const char *notice; /* NULL for none at all */
} scenario;

static void expect_right_step(const scenario *s) {
    standin_configure(s->settings);
    small_model m    = open_model((ag_device_options){.name = "ane", .weights = s->weights});
    double      loss = small_model_step(&m, 0, 1).loss;
    if (!(fabs(loss / expected_loss - 1) < 0.005))
        FAIL("%s: the loss is %g, not %g", s->settings, loss, expected_loss);
    expect_same_gradients(&m, &expected, TOLERANCE);
    if (s->notice ? !strstr(notices, s->notice) : notices[0] != '\0')
        FAIL("%s gave the notices: %s", s->settings, notices);
    assert_string_equal(ag_device_name(m.device), "ane (stand-in)");

    long before = standin_count("int8_bytes");
    small_model_step(&m, 1, 1);
    long int8_bytes = standin_count("int8_bytes") - before;
    if (s->stays_int8 ? int8_bytes < LAYER_WEIGHTS : int8_bytes != 0)
        FAIL("%s read %ld bytes of int8", s->settings, int8_bytes);
    small_model_close(&m);
    assert_int_equal(standin_count("surfaces") + standin_count("locks"), 0);
}

static void weights_are_int8_inputs_where_that_works(void **state) {
    (void)state;
    static const char     UNPACKS[]   = "the host unpacks quantized weights";
    static const scenario SCENARIOS[] = {
        {"", NULL, true, NULL},
        {"chip=3,hardware_errors", NULL, true, NULL},
        {"pad_planes,shuffle", NULL, true, NULL},
        {"", "streamed", false, NULL},
        {"macos=14", NULL, false, "needs macOS 15"},
        {"reject_op=tensor_buffer_to_tensor", NULL, false, UNPACKS},
        {"corrupt_int8=1", NULL, false, UNPACKS},
        {"corrupt_int8=200", NULL, false, "int8 fails: kFwdFFN"}, /* which the small program does not show */
    };
    for (size_t i = 0; i < AG__COUNT(SCENARIOS); i++)
        expect_right_step(&SCENARIOS[i]);
}

static void baked_weights_take_the_first_form_that_works(void **state) {
    (void)state;
    static const scenario SCENARIOS[] = {
        {"", "baked", true, NULL},
        {"macos=14", "baked", true, NULL},
        {"reject_op=constexpr_blockwise_shift_scale", "baked", true, NULL},
        {"chip=5,disputed,reject_op=constexpr_blockwise_shift_scale", "baked", true, NULL},
        {"one_tensor_per_file", "baked", true, "slower variant"},
        {"unsigned_int8", "baked", false, "baked as fp16"},
    };
    for (size_t i = 0; i < AG__COUNT(SCENARIOS); i++)
        expect_right_step(&SCENARIOS[i]);
}

static void the_emulator_keeps_a_byte_for_each_weight(void **state) {
    (void)state;
    small_model m = open_model((ag_device_options){.name = "cpu", .precision = "fp16"});
    small_model_step(&m, 0, 1);
    expect_same_gradients(&m, &expected, TOLERANCE);
    for (size_t i = 0; i < m.model->graph->params.count; i++) {
        const ag__param       *param  = &m.model->graph->params.items[i];
        const ag__param_state *copies = &m.model->runtime->params[i];
        if (!param->format) continue;
        assert_null(copies->weights);
        assert_null(copies->int8_weights->next);
        assert_int_equal(copies->int8_weights->buffer.size_bytes,
                         param->rows * ag__round_up(param->cols, 64));
    }
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_are_int8_inputs_where_that_works),
        cmocka_unit_test(baked_weights_take_the_first_form_that_works),
        cmocka_unit_test(the_emulator_keeps_a_byte_for_each_weight),
    };
    return cmocka_run_group_tests(tests, step_in_fp32, close_fp32);
}
