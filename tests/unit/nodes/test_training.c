/* Custom nodes get all that the built-in ones get. The gradient oracle holds GeGLU against PyTorch. */
#include "fixture.h"

#include "base/memory.h"

#include <locale.h>
#include <math.h>

/* Bounds on a gradient's error against fp32: bf16 has 8 bits and fp16 has 11, and the samples are deep. */
static const struct {
    ag_device_options device;
    double            bound;
} DEVICES[] = {
    {{.precision = "fp32", .dw = "cblas", .norm = "host"}, 1e-4},
    {{.precision = "fp32", .isa = "portable"}, 1e-4},
    {{.precision = "bf16"}, 5e-2},
    {{.precision = "bf16", .dw = "cblas"}, 5e-2},
    {{.precision = "fp16"}, 2e-2},
    {{.precision = "fp16", .dw = "device", .norm = "fused"}, 2e-2},
    {{.precision = "fp16", .weights = "baked"}, 2e-2},
};

static void assert_gradients_agree(const char *config, setting how, const test_model *expected,
                                   double bound) {
    test_model actual = open_model(config, how);
    take_steps(&actual, 1);
    double error = gradient_error(&actual, expected);
    if (!(error <= bound))
        FAIL("%s: the error is %g, above %g", ag_device_precision(actual.device), error, bound);
    close_model(&actual);
}

static void every_device_setting_gives_the_same_gradients(void **state) {
    (void)state;
    test_model exact = open_model(EVERY_SAMPLE, (setting){0});
    take_steps(&exact, 1);
    for (size_t i = 0; i < AG__COUNT(DEVICES); i++)
        assert_gradients_agree(EVERY_SAMPLE, (setting){.device = DEVICES[i].device}, &exact,
                               DEVICES[i].bound);
    close_model(&exact);
}

static void a_written_backward_pass_equals_the_derived_one(void **state) {
    (void)state;
    test_model derived = open_model(CONFIG_WITH("\"layers\": [\"derived\", \"ffn\"]"), (setting){0});
    take_steps(&derived, 1);
    for (size_t i = 0; i < AG__COUNT(DEVICES); i++)
        assert_gradients_agree(CONFIG_WITH("\"layers\": [\"written\", \"ffn\"]"),
                               (setting){.device = DEVICES[i].device, .recompute = i % 2}, &derived,
                               DEVICES[i].bound);
    close_model(&derived);
}

static void every_parameter_is_trained(void **state) {
    (void)state;
    test_model self = open_model(EVERY_SAMPLE, (setting){0});
    float      before, after;
    assert_ok(ag_model_read_param(self.model, "model.layers.1.experts.scale", &before, 1));
    double first = take_steps(&self, 1), last = take_steps(&self, 40);
    assert_ok(ag_model_read_param(self.model, "model.layers.1.experts.scale", &after, 1));
    assert_true(last < first / 3);
    assert_true(fabsf(after - before) > 1e-3f);
    close_model(&self);
}

/* The embedding's product is not run again, but its weight gradient must read the same rounded operand. That
 * shows only from the second step on, since fp16 holds the initial weights exactly. */
static void recomputing_changes_no_gradient(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(DEVICES); i++) {
        test_model kept  = open_model(EVERY_SAMPLE, (setting){.device = DEVICES[i].device});
        test_model again = open_model(EVERY_SAMPLE, (setting){.device = DEVICES[i].device, .recompute = 1});
        take_steps(&kept, 2);
        take_steps(&again, 2);
        if (gradient_error(&again, &kept) != 0)
            FAIL("device setting %zu: the gradients have moved by %g", i, gradient_error(&again, &kept));
        close_model(&kept);
        close_model(&again);
    }
}

static void a_checkpoint_resumes_exactly_and_only_into_the_same_graph(void **state) {
    (void)state;
    const char *path     = scratch_path("custom.checkpoint");
    const char *config   = CONFIG_WITH("\"layers\": [\"experts\", \"geglu\"]");
    test_model  unbroken = open_model(config, (setting){0}),
               resumed   = open_model(config, (setting){.model.seed = 9});
    test_model other     = open_model(CONFIG_WITH("\"layers\": [\"experts\", \"ffn\"]"), (setting){0});
    take_steps(&unbroken, 2);
    assert_ok(ag_checkpoint_save(unbroken.trainer, path, NULL));
    assert_ok(ag_checkpoint_load(resumed.trainer, path));
    assert_true(take_steps(&unbroken, 2) == take_steps(&resumed, 2));
    assert_true(weight_error(resumed.model, unbroken.model) == 0);
    /* Its parameters have the same names and shapes. */
    assert_fails(ag_checkpoint_load(other.trainer, path), AG_ERR_INVALID, "graph_nodes");
    close_model(&unbroken);
    close_model(&resumed);
    close_model(&other);
}

static void decoding_agrees_with_scoring(void **state) {
    (void)state;
    test_model exact = open_model(EVERY_SAMPLE, (setting){0});
    for (size_t i = 0; i < AG__COUNT(DEVICES); i++) {
        test_model self = open_model(EVERY_SAMPLE, (setting){.device = DEVICES[i].device});
        assert_true(decoding_error(self.model, exact.model) < DEVICES[i].bound);
        close_model(&self);
    }
    close_model(&exact);
}

/* ---- LoRA ---- */

static void an_adapter_trains_merges_and_reloads(void **state) {
    (void)state;
    const char *config = CONFIG_WITH("\"layers\": [\"gated_heads\", \"geglu\", \"written\"]");
    test_model  base   = open_model(config, (setting){0}),
               tuned   = open_model(config, (setting){.model.lora_rank = 3});
    assert_int_equal(ag_model_param_size(tuned.model, "model.layers.1.gate.lora_A.weight"), 3 * 36);
    double first = take_steps(&tuned, 1), last = take_steps(&tuned, 20);
    assert_true(last < 0.8 * first);
    assert_ok(ag_model_save(base.model, scratch_path("base")));
    assert_ok(ag_model_save(tuned.model, scratch_path("adapter")));
    assert_ok(ag_model_export(tuned.model, scratch_path("merged"), NULL));

    ag_registry     *registry = register_samples();
    ag_model_options options  = {.size = sizeof options, .registry = registry};
    ag_model        *merged, *stacked;
    assert_ok(ag_model_load(base.device, scratch_path("merged"), &options, &merged));
    options.adapter = scratch_path("adapter");
    assert_ok(ag_model_load(base.device, scratch_path("base"), &options, &stacked));
    assert_true(decoding_error(merged, tuned.model) < 1e-4);
    assert_true(decoding_error(stacked, tuned.model) < 1e-4);
    assert_true(decoding_error(base.model, tuned.model) > 0.1);
    ag_model_destroy(merged);
    ag_model_destroy(stacked);
    ag_registry_destroy(registry);
    close_model(&base);
    close_model(&tuned);
}

/* With adapters the written pass gives way to the derived one; without, it carries the gradient through. */
static void a_written_node_gives_the_derived_gradients_under_lora(void **state) {
    (void)state;
    static const char *const targets[] = {NULL, "up_proj"};
    for (size_t i = 0; i < AG__COUNT(targets); i++) {
        setting    how     = {.model = {.lora_rank = 3, .lora_targets = targets[i]}};
        test_model derived = open_model(CONFIG_WITH("\"layers\": [\"geglu\", \"derived\"]"), how);
        test_model written = open_model(CONFIG_WITH("\"layers\": [\"geglu\", \"written\"]"), how);
        take_steps(&derived, 3);
        take_steps(&written, 3);
        assert_true(gradient_error(&written, &derived) < 1e-4);
        close_model(&derived);
        close_model(&written);
    }
}

/* ---- The host's locale ---- */

/* The node's constants include 0.5, and in fp16 they go through MIL text and back. */
static void a_decimal_comma_changes_nothing(void **state) {
    (void)state;
    const char *config =
        CONFIG_AND("\"expert_scale\": 0.5, \"graph_nodes\": {\"layers\": [\"geglu\", \"experts\"]}");
    setting how = {.device.precision = "fp16"};
    use_decimal_comma();
    ag_device *device = open_device(how.device);
    ag_model  *model;
    assert_fails(ag_model_create_from_json(device, CONFIG_AND("\"head_dim\": 7"), NULL, &model), AG_ERR_FILE,
                 "head_dim");
    assert_ok(ag_node_check(device, &geglu_node,
                            &(ag_check_options){sizeof(ag_check_options), config, .seq = SEQ}));
    test_model comma = open_model(config, how);
    take_steps(&comma, 1);
    assert_ok(ag_model_save(comma.model, scratch_path("comma")));
    setlocale(LC_ALL, "C");
    assert_gradients_agree(config, how, &comma, 0);

    ag_registry     *registry = register_samples();
    ag_model_options options  = {.size = sizeof options, .registry = registry};
    float            scale;
    assert_ok(ag_model_create(device, scratch_path("comma/config.json"), &options, &model));
    assert_ok(ag_model_read_param(model, "model.layers.0.experts.scale", &scale, 1));
    assert_true(scale == 0.5f);
    ag_model_destroy(model);
    ag_registry_destroy(registry);
    ag_device_destroy(device);
    close_model(&comma);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_device_setting_gives_the_same_gradients),
        cmocka_unit_test(a_written_backward_pass_equals_the_derived_one),
        cmocka_unit_test(every_parameter_is_trained),
        cmocka_unit_test(recomputing_changes_no_gradient),
        cmocka_unit_test(a_checkpoint_resumes_exactly_and_only_into_the_same_graph),
        cmocka_unit_test(decoding_agrees_with_scoring),
        cmocka_unit_test(an_adapter_trains_merges_and_reloads),
        cmocka_unit_test(a_written_node_gives_the_derived_gradients_under_lora),
        cmocka_unit_test(a_decimal_comma_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
