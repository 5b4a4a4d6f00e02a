/* Custom nodes through the real ANE device code, on the stand-in. */
#include "fixture.h"

#include "standin/standin.h"

#include <math.h>

static void train_beside_the_cpu(const char *config) {
    standin_configure("");
    test_model ane = open_model(config, (setting){.device.name = "ane"}),
               cpu = open_model(config, (setting){0});
    double first   = take_steps(&ane, 1);
    take_steps(&cpu, 1);
    assert_true(gradient_error(&ane, &cpu) < 2e-2);
    long   n_compiles = standin_count("compiles"), n_evaluations = standin_count("evaluations");
    double last = take_steps(&ane, 20), expected = take_steps(&cpu, 20);
    assert_true(last < first / 2);
    assert_true(fabs(last - expected) < 0.02);
    assert_int_equal(standin_count("compiles"), n_compiles);
    assert_true(standin_count("evaluations") > n_evaluations);
    assert_true(decoding_error(ane.model, ane.model) < 1e-2);
    assert_string_equal(ag_device_name(ane.device), "ane (stand-in)");
    close_model(&ane);
    close_model(&cpu);
}

static void geglu_trains(void **state) {
    (void)state;
    train_beside_the_cpu(CONFIG_WITH("\"layers\": [\"attention\", \"geglu\"]"));
}

static void every_sample_trains(void **state) {
    (void)state;
    train_beside_the_cpu(EVERY_SAMPLE);
}

static void geglu_passes_its_check_with_the_hardwares_errors(void **state) {
    (void)state;
    standin_configure("chip=1,hardware_errors");
    ag_device *device = open_device((ag_device_options){.name = "ane"});
    assert_ok(ag_node_check(device, &geglu_node, NULL));
    ag_device_destroy(device);
}

static void exponentiate(ag_builder *b) {
    ag_output(b, "y", ag_exp(b, ag_input(b, "x")));
}

static void an_op_without_a_proven_form_runs_on_the_host(void **state) {
    (void)state;
    standin_configure("");
    ag_registry *registry;
    assert_ok(ag_registry_create(&registry));
    assert_ok(
        ag_registry_add(registry, &(ag_node_type){sizeof(ag_node_type), "raise", .forward = exponentiate}));
    test_model     self   = open_model(CONFIG_WITH("\"0\": [\"raise\"]"),
                                       (setting){.device.name = "ane", .model.registry = registry});
    test_model     exact  = open_model(CONFIG_WITH("\"0\": [\"raise\"]"),
                                       (setting){.device.precision = "fp32", .model.registry = registry});
    ag_step_result result = AG_INIT(ag_step_result), expected = result;
    assert_ok(ag_trainer_step(self.trainer, BATCH, TOKENS, TOKENS + 1, &result));
    assert_ok(ag_trainer_step(exact.trainer, BATCH, TOKENS, TOKENS + 1, &expected));
    assert_float_equal(result.loss, expected.loss, 0.01);
    assert_float_equal(result.gradient_norm / expected.gradient_norm, 1, 0.02);
    close_model(&exact);
    close_model(&self);
    ag_registry_destroy(registry);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(geglu_trains),
        cmocka_unit_test(every_sample_trains),
        cmocka_unit_test(geglu_passes_its_check_with_the_hardwares_errors),
        cmocka_unit_test(an_op_without_a_proven_form_runs_on_the_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
