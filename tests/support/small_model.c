#include "support/small_model.h"

#include "base/random.h"
#include "train/trainer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

const small_setup SMALL_SETUPS[6] = {
    {.precision = "fp32"},
    {.precision = "fp32", .dw = "cblas", .norm = "host", .threads = 3},
    {.precision = "bf16", .threads = 3},
    {.precision = "fp16"},
    {.precision = "fp16", .dw = "device", .norm = "fused"},
    {.precision = "fp16", .weights = "baked"},
};

static ag_status draw(ag_model *model, const ag__param *param) {
    uint64_t seed    = ag__hash_bytes(0, param->name, strlen(param->name));
    bool     is_gain = strstr(param->name, "norm") != NULL;
    float   *values  = calloc(ag__param_size(param), sizeof *values);
    if (!values) return AG__NO_MEMORY();
    for (size_t i = 0; i < ag__param_size(param); i++)
        values[i] =
            (float)(is_gain ? 0.3 + 1.7 * ag__random_uniform(&seed) : 0.15 * ag__random_normal(&seed));
    ag_status status = ag_model_write_param(model, param->name, values, ag__param_size(param));
    free(values);
    return status;
}

ag_status small_model_try(const small_setup *setup, small_model *out) {
    ag_device_options device = {.size      = sizeof device,
                                .name      = "cpu",
                                .precision = setup->precision ? setup->precision : "fp32",
                                .threads   = setup->threads ? setup->threads : 1,
                                .dw        = setup->dw,
                                .weights   = setup->weights,
                                .norm      = setup->norm};
    ag_model_options  model  = {.size = sizeof model, .lora_rank = setup->lora_rank};
    char              config[512];
    snprintf(
        config, sizeof config,
        "{\"model_type\":\"qwen3\",\"hidden_size\":20,\"intermediate_size\":35,\"num_attention_heads\":4,"
        "\"num_key_value_heads\":2,\"head_dim\":6,\"attention_bias\":true,\"num_hidden_layers\":%zu,"
        "\"vocab_size\":%zu,\"tie_word_embeddings\":%s}",
        setup->n_layers ? setup->n_layers : 2, setup->vocab_size ? setup->vocab_size : SMALL_VOCAB,
        setup->untied ? "false" : "true");
    *out = (small_model){0};
    AG__TRY(ag_device_create(&device, &out->device));
    AG__TRY(ag_model_create_from_json(out->device, config, &model, &out->model));
    for (size_t i = 0; i < out->model->graph->params.count; i++)
        AG__TRY(draw(out->model, &out->model->graph->params.items[i]));
    return AG_OK;
}

small_model small_model_open(const small_setup *setup) {
    small_model m;
    assert_ok(small_model_try(setup, &m));
    return m;
}

void small_model_close(small_model *m) {
    ag_trainer_destroy(m->trainer);
    ag_model_destroy(m->model);
    ag_device_destroy(m->device);
}

void small_model_train(small_model *m, ag_trainer_options options) {
    options.size   = sizeof options;
    options.seq    = options.seq ? options.seq : SMALL_SEQ;
    options.warmup = options.warmup ? options.warmup : AG_ZERO;
    ag_trainer_destroy(m->trainer);
    assert_ok(ag_trainer_create(m->model, &options, &m->trainer));
}

ag_step_result small_model_step(const small_model *m, size_t first, size_t n_windows) {
    ag_step_result result = AG_INIT(ag_step_result);
    const int32_t *tokens = small_tokens() + first * m->trainer->options.seq;
    assert_ok(ag_trainer_step(m->trainer, n_windows, tokens, tokens + 1, &result));
    return result;
}

static int32_t fixed_tokens[4096];

static void draw_tokens(void) {
    for (size_t i = 0; i < AG__COUNT(fixed_tokens); i++)
        fixed_tokens[i] = (int32_t)(ag__hash_word(1, i) % SMALL_VOCAB);
}

const int32_t *small_tokens(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_tokens);
    return fixed_tokens;
}

uint64_t small_model_fingerprint(const small_model *m) {
    const ag__graph *graph = m->model->graph;
    uint64_t         hash  = ag__hash_bytes(0, &m->trainer->progress, sizeof m->trainer->progress);
    for (size_t i = 0; i < graph->n_nodes; i++)
        hash = ag__hash_word(hash, (uint64_t)graph->nodes[i].range_shift);
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param          *param = &graph->params.items[i];
        const ag__optimizer_rule *rule  = ag__optimizer_rule_of(m->trainer->optimizer, i);
        hash = ag__hash_bytes(hash, param->data, ag__param_size(param) * ag__dtype_bytes(param->dtype));
        for (size_t j = 0; rule && j < rule->n_states; j++)
            hash = ag__hash_bytes(hash, ag__optimizer_state(m->trainer->optimizer, i, j),
                                  ag__param_size(param) * rule->states[j].item_bytes);
    }
    return hash;
}

float *small_model_values(const small_model *m, const char *name) {
    size_t count  = ag_model_param_size(m->model, name);
    float *values = calloc(count, sizeof *values);
    assert_ok(ag_model_read_param(m->model, name, values, count));
    return values;
}

float *small_model_gradient(const small_model *m, const char *name) {
    size_t count  = ag_model_param_size(m->model, name);
    float *values = calloc(count, sizeof *values);
    assert_ok(ag_trainer_read_gradient(m->trainer, name, values, count));
    return values;
}

void expect_same_gradients(const small_model *actual, const small_model *expected, double tolerance) {
    for (size_t i = 0; i < expected->model->graph->params.count; i++) {
        const ag__param *param = &expected->model->graph->params.items[i];
        if (!param->trainable) continue;
        float *ours   = small_model_gradient(actual, param->name),
              *theirs = small_model_gradient(expected, param->name);
        double error  = relative_error(ours, theirs, ag__param_size(param));
        if (!(error <= tolerance))
            FAIL("in %s the gradient of %s is off by %g", ag_device_precision(actual->device), param->name,
                 error);
        free(ours);
        free(theirs);
    }
}
