#include "fixture.h"

#include "base/memory.h"

#include <math.h>

enum { MOST_VALUES = 4096 };

static const int32_t tokens[N_TOKENS + 1] = {3,  14, 15, 9,  26, 53, 58, 9,  7, 9,  32, 38, 46,
                                             26, 43, 38, 32, 7,  9,  50, 28, 8, 41, 9,  7,  16,
                                             9,  39, 9,  37, 51, 0,  58, 20, 9, 7,  49, 44, 66};
const int32_t *const TOKENS               = tokens;

ag_device *open_device(ag_device_options options) {
    options.size    = sizeof options;
    options.threads = 1;
    if (!options.name && !options.precision) options.precision = "fp32";
    if (!options.name) options.name = "cpu";
    ag_device *device;
    assert_ok(ag_device_create(&options, &device));
    return device;
}

ag_registry *register_samples(void) {
    const ag_node_type *types[] = {
        &geglu_node,       &experts_node, &gated_heads_node, &scaled_embedding_node,
        &capped_head_node, &derived_node, &written_node};
    ag_registry *registry;
    assert_ok(ag_registry_create(&registry));
    for (size_t i = 0; i < AG__COUNT(types); i++)
        assert_ok(ag_registry_add(registry, types[i]));
    return registry;
}

test_model open_model(const char *config, setting how) {
    test_model   self     = {.device = open_device(how.device)};
    ag_registry *registry = register_samples();
    how.model.size        = sizeof how.model;
    if (!how.model.registry) how.model.registry = registry;
    assert_ok(ag_model_create_from_json(self.device, config, &how.model, &self.model));
    ag_registry_destroy(registry);
    ag_trainer_options options = {.size          = sizeof options,
                                  .seq           = SEQ,
                                  .batch         = BATCH,
                                  .warmup        = AG_ZERO,
                                  .learning_rate = 5e-3,
                                  .recompute     = how.recompute};
    assert_ok(ag_trainer_create(self.model, &options, &self.trainer));
    return self;
}

void close_model(test_model *self) {
    ag_trainer_destroy(self->trainer);
    ag_model_destroy(self->model);
    ag_device_destroy(self->device);
}

double take_steps(const test_model *self, size_t n_steps) {
    ag_step_result result = AG_INIT(ag_step_result);
    for (size_t i = 0; i < n_steps; i++) {
        assert_ok(ag_trainer_step(self->trainer, BATCH, TOKENS, TOKENS + 1, &result));
        assert_false(result.skipped);
    }
    return result.loss;
}

static double error_of(const float *actual, const float *expected, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (actual[i] != expected[i]) return relative_error(actual, expected, count);
    return 0;
}

double weight_error(const ag_model *actual, const ag_model *expected) {
    double      worst = 0;
    const char *name;
    size_t      i = 0;
    for (; (name = ag_model_param_name(expected, i)); i++) {
        float  values[2][MOST_VALUES];
        size_t count = ag_model_param_size(expected, name);
        REQUIRE(count <= MOST_VALUES);
        assert_ok(ag_model_read_param(actual, name, values[0], count));
        assert_ok(ag_model_read_param(expected, name, values[1], count));
        worst = fmax(worst, error_of(values[0], values[1], count));
    }
    assert_null(ag_model_param_name(actual, i));
    return worst;
}

double gradient_error(const test_model *actual, const test_model *expected) {
    double      worst      = 0;
    size_t      n_compared = 0;
    const char *name;
    for (size_t i = 0; (name = ag_model_param_name(expected->model, i)); i++) {
        float  values[2][MOST_VALUES];
        size_t count = ag_model_param_size(expected->model, name);
        REQUIRE(count <= MOST_VALUES);
        if (ag_trainer_read_gradient(expected->trainer, name, values[1], count) != AG_OK)
            continue; /* frozen */
        assert_ok(ag_trainer_read_gradient(actual->trainer, name, values[0], count));
        worst = fmax(worst, error_of(values[0], values[1], count));
        n_compared++;
    }
    REQUIRE(n_compared > 0);
    return worst;
}

static float loss_of(const float *logits, int32_t target) {
    double sum = 0;
    for (size_t i = 0; i < VOCAB; i++)
        sum += exp((double)logits[i] - logits[target]);
    return (float)log(sum);
}

double decoding_error(ag_model *decoded, ag_model *scored) {
    enum { PROMPT = 5 };
    float       expected[N_TOKENS], actual[N_TOKENS];
    ag_decoder *decoder;
    assert_ok(ag_model_score(scored, BATCH, SEQ, TOKENS, TOKENS + 1, expected));
    assert_ok(ag_decoder_create(decoded, SEQ, &decoder));
    assert_ok(ag_decoder_feed(decoder, TOKENS + SEQ, PROMPT, NULL));
    for (size_t i = SEQ + PROMPT; i < N_TOKENS; i++) {
        const float *logits;
        assert_ok(ag_decoder_feed(decoder, TOKENS + i, 1, &logits));
        actual[i] = loss_of(logits, TOKENS[i + 1]);
    }
    ag_decoder_destroy(decoder);
    return relative_error(actual + SEQ + PROMPT, expected + SEQ + PROMPT, SEQ - PROMPT);
}
