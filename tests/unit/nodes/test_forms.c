/* Nodes of unusual forms, which lowering must cut as soundly as it does the built-in ones. */
#include "fixture.h"

#include "base/memory.h"

#include <math.h>

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "a", dim, dim, 1);
    ag_declare_linear(b, "b", dim, dim, 0);
    ag_declare_norm(b, "norm", dim);
    ag_declare_norm(b, "groups", dim / 3);
    ag_declare_vector(b, "v", dim, 1);
}

static ag_val input(ag_builder *b) {
    return ag_input(b, "x");
}

static void identity(ag_builder *b) {
    ag_output(b, "y", input(b));
}

static void norm_alone(ag_builder *b) {
    ag_output(b, "y", ag_rms_norm(b, "norm", input(b), 1e-6));
}

static void no_input(ag_builder *b) {
    ag_output(b, "y", ag_embed(b, "table"));
}

static void sandwich_norms(ag_builder *b) {
    ag_val h = ag_linear(b, "a", ag_rms_norm(b, "norm", input(b), 1e-6));
    ag_output(b, "y", ag_rms_norm(b, "norm", ag_rms_norm(b, "groups", h, 1e-6), 1e-6));
}

/* The stream's norm is the host's, and here the device both waits for it and has work before it. */
static void norm_beside_a_product(ag_builder *b) {
    ag_val raw = ag_tanh(b, ag_linear(b, "a", input(b)));
    ag_output(b, "y", ag_mul(b, raw, ag_rms_norm(b, "groups", input(b), 1e-6)));
}

static void one_weight_thrice(ag_builder *b) {
    ag_val h = input(b);
    for (int i = 0; i < 3; i++)
        h = ag_add(b, ag_scale(b, h, 0.5), ag_tanh(b, ag_linear(b, "a", h)));
    ag_output(b, "y", h);
}

static void computed_weight(ag_builder *b) {
    ag_val w = ag_add(b, ag_mul(b, ag_param(b, "a.weight"), ag_param(b, "v")), ag_param(b, "b.weight"));
    ag_output(b, "y",
              ag_transpose(b, ag_matmul(b, ag_transpose(b, w, 1, 2), ag_transpose(b, input(b), 1, 2)), 1, 2));
}

static void parameter_last(ag_builder *b) {
    ag_output(b, "y", ag_add(b, ag_mul(b, input(b), ag_param(b, "v")), ag_param(b, "a.bias")));
}

static void attention_twice(ag_builder *b) {
    ag_val x = input(b), first = ag_attention(b, ag_rope(b, ag_linear(b, "a", x)), ag_rope(b, x), x, 2);
    ag_output(b, "y", ag_attention(b, first, ag_linear(b, "b", x), first, 2));
}

static void attention_side_by_side(ag_builder *b) {
    ag_val x = input(b), q = ag_linear(b, "a", x), v = ag_linear(b, "b", x);
    ag_output(b, "y", ag_sub(b, ag_attention(b, q, x, v, 2), ag_scale(b, ag_attention(b, x, q, v, 3), 0.5)));
}

static void attention_alone(ag_builder *b) {
    ag_output(b, "y", ag_attention(b, input(b), input(b), input(b), 2));
}

static void positions_alone(ag_builder *b) {
    ag_output(b, "y", ag_rope(b, input(b)));
}

static void declare_table(ag_builder *b) {
    ag_declare_linear(b, "table", ag_config_size(b, "vocab_size"), ag_config_size(b, "hidden_size"), 0);
}

/* A written pass that hands its input on, and has no parameter. */
static void pass_on(ag_builder *b) {
    ag_output(b, "dx", ag_input(b, "dy"));
}

/* One that reads the node's own output. */
static void squash(ag_builder *b) {
    ag_output(b, "y", ag_sigmoid(b, input(b)));
}

static void squash_backward(ag_builder *b) {
    ag_val y = ag_input(b, "y");
    ag_output(b, "dx", ag_mul(b, ag_input(b, "dy"), ag_sub(b, y, ag_mul(b, y, y))));
}

#define FORM(function) \
    { sizeof(ag_node_type), #function, declare, .forward = (function) }

static const ag_node_type FORMS[] = {
    FORM(identity),
    FORM(norm_alone),
    FORM(sandwich_norms),
    FORM(norm_beside_a_product),
    FORM(one_weight_thrice),
    FORM(computed_weight),
    FORM(parameter_last),
    FORM(attention_twice),
    FORM(attention_side_by_side),
    FORM(attention_alone),
    FORM(positions_alone),
    {sizeof(ag_node_type), "no_input", declare_table, .forward = no_input},
    {sizeof(ag_node_type), "pass_on", .forward = identity, .backward = pass_on},
    {sizeof(ag_node_type), "squash", .forward = squash, .backward = squash_backward},
};

static void each_form_passes_its_check(void **state) {
    (void)state;
    static const ag_device_options devices[] = {
        {.precision = "fp32"},
        {.precision = "bf16", .norm = "host"},
        {.precision = "fp16"},
        {.precision = "fp16", .dw = "device", .norm = "fused", .weights = "baked"},
    };
    ag_check_options options = {sizeof options, CONFIG_WITH(""), .batch = BATCH, .seq = SEQ, .seconds = 1e-9};
    size_t           n_failed = 0;
    for (size_t i = 0; i < AG__COUNT(devices); i++) {
        ag_device *device = open_device(devices[i]);
        for (size_t j = 0; j < AG__COUNT(FORMS); j++) {
            if (ag_node_check(device, &FORMS[j], &options) == AG_OK) continue;
            print_error("device %zu: %s\n", i, ag_last_error());
            n_failed++;
        }
        ag_device_destroy(device);
    }
    assert_int_equal(n_failed, 0);
}

static void a_node_that_stands_twice_in_a_layer_shares_its_weights(void **state) {
    (void)state;
    const char *derived = CONFIG_WITH("\"layers\": [\"derived\", \"derived\"]");
    test_model  self    = open_model(derived, (setting){0}),
               mixed    = open_model(CONFIG_WITH("\"layers\": [\"written\", \"derived\"]"), (setting){0});
    float       gain[36], gradient[36], losses[N_TOKENS];
    const char *name = "model.layers.0.gain";
    assert_ok(ag_model_read_param(self.model, name, gain, 36));
    double slope = 0;
    for (int sign = -1; sign <= 1; sign += 2) {
        gain[5] = 1 + 0.02f * (float)sign;
        assert_ok(ag_model_write_param(self.model, name, gain, 36));
        assert_ok(ag_model_score(self.model, BATCH, SEQ, TOKENS, TOKENS + 1, losses));
        for (size_t i = 0; i < N_TOKENS; i++)
            slope += sign * (double)losses[i] / (0.04 * N_TOKENS);
    }
    take_steps(&mixed, 1);
    assert_ok(ag_trainer_read_gradient(mixed.trainer, name, gradient, 36));
    assert_true(fabs(gradient[5] / slope - 1) < 1e-2);
    close_model(&self);
    close_model(&mixed);
}

/* ---- fp16's limits ---- */

static void declare_wide(ag_builder *b) {
    ag_declare_linear(b, "wide", 20000, ag_config_size(b, "hidden_size"), 1);
}

/* Too tall for one matmul of the ANE's. */
static void wide(ag_builder *b) {
    ag_val h = ag_linear(b, "wide", input(b));
    ag_output(b, "y", ag_mul(b, ag_slice(b, h, 1, 19000, 36), ag_tanh(b, ag_slice(b, h, 1, 7, 36))));
}

static void a_tall_weight_is_split(void **state) {
    (void)state;
    ag_device       *device  = open_device((ag_device_options){.precision = "fp16"});
    ag_check_options options = {sizeof options, CONFIG_WITH(""), .batch = 1, .seq = 8, .seconds = 1e-9};
    assert_ok(ag_node_check(
        device, &(ag_node_type){sizeof(ag_node_type), "wide", declare_wide, .forward = wide}, &options));
    ag_device_destroy(device);
}

static void loud(ag_builder *b) {
    ag_val h = ag_scale(b, ag_linear(b, "a", input(b)), 300);
    ag_output(b, "y", ag_linear(b, "b", ag_mul(b, h, ag_scale(b, ag_sigmoid(b, input(b)), 300))));
}

static void an_output_beyond_fp16_is_rescaled(void **state) {
    (void)state;
    ag_device       *device  = open_device((ag_device_options){.precision = "fp16"});
    ag_check_options options = {sizeof options, CONFIG_WITH(""), .batch = BATCH, .seq = SEQ, .seconds = 1e-9};
    assert_ok(ag_node_check(device, &(ag_node_type)FORM(loud), &options));
    ag_device_destroy(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_form_passes_its_check),
        cmocka_unit_test(a_node_that_stands_twice_in_a_layer_shares_its_weights),
        cmocka_unit_test(a_tall_weight_is_split),
        cmocka_unit_test(an_output_beyond_fp16_is_rescaled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
