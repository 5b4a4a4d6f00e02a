/* A trainer's options and life. Its step is in step.c. */
#include "train/trainer.h"

#include "base/options.h"
#include "inference/memory.h"

#include <math.h>
#include <stdlib.h>

#define FIRST_LOSS_SCALE 256.0

static ag_status resolve(const char *name, double *value, double fallback, double limit) {
    *value = *value == 0 ? fallback : *value == AG_ZERO ? 0 : *value;
    if (*value >= 0 && *value < limit) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID, "%s must be %s", name,
                    limit == 1 ? "at least 0 and below 1" : "finite and not negative");
}

static ag_status read_options(const ag_model *model, const ag_trainer_options *given,
                              ag_trainer_options *options) {
    AG__TRY(ag__options_read(given, options, sizeof *options, "ag_trainer_options"));
    if (options->warmup < AG_ZERO) return AG__FAIL(AG_ERR_INVALID, "warmup must not be negative");
    options->seq    = options->seq ? options->seq : 256;
    options->batch  = options->batch ? options->batch : 1;
    options->steps  = options->steps ? options->steps : 1000;
    options->warmup = options->warmup == 0 ? 100 : options->warmup == AG_ZERO ? 0 : options->warmup;
    double rate     = model->graph->lora.rank ? 2e-4 : model->is_loaded ? 2e-5 : 1e-3;
    AG__TRY(resolve("the learning rate", &options->learning_rate, rate, INFINITY));
    AG__TRY(resolve("the clipping norm", &options->clip, 1, INFINITY));
    AG__TRY(resolve("the weight decay", &options->weight_decay, 0.1, INFINITY));
    AG__TRY(resolve("beta1", &options->beta1, 0.9, 1));
    return resolve("beta2", &options->beta2, 0.95, 1);
}

/* Lean matrices are in the type that the device multiplies, or in bf16 where it takes any. */
static ag__dtype matrix_dtype(const ag_model *model, const ag_trainer_options *options) {
    if (!options->lean) return AG__F32;
    return model->device->traits.precision == AG__F16 ? AG__F16 : AG__BF16;
}

ag__plan_spec ag__trainer_limits(const ag_model *model, const ag_trainer_options *options) {
    return (ag__plan_spec){AG__TRAIN,
                           options->batch,
                           options->seq,
                           .recompute    = options->recompute != 0,
                           .matrix_dtype = matrix_dtype(model, options),
                           .traits       = model->device->traits};
}

ag_status ag__trainer_spec(const ag_model *model, const ag_trainer_options *given, ag__plan_spec *spec) {
    ag_trainer_options options;
    AG__TRY(read_options(model, given, &options));
    *spec = ag__trainer_limits(model, &options);
    AG__TRY(ag__plan_check_shape(spec));
    AG__TRY(ag__find_token_use(model->graph));
    size_t n_tokens = ag__min(options.packed_tokens, options.batch * options.seq);
    if (n_tokens && !model->graph->token_use.mixing_node) *spec = ag__packed_spec(spec, n_tokens, n_tokens);
    return AG_OK;
}

/* By Cauchy and Schwarz, |m| / sqrt(v) is at most (1 - b1) / sqrt((1 - b2) (1 - b1^2 / b2)). The lean form
 * has room for the 7.3 that 0.9 and 0.999 give. */
static bool can_outgrow_lean_moments(double beta1, double beta2) {
    return beta1 > 0 &&
           (1 - beta1) * (1 - beta1) * beta2 >= 7.5 * 7.5 * (1 - beta2) * (beta2 - beta1 * beta1);
}

static void note_lean_limits(const ag_trainer *trainer) {
    const ag_trainer_options *options = &trainer->options;
    const ag__log            *log     = &trainer->model->device->log;
    if (trainer->model->graph->lora.rank)
        ag__notice(log, "--lean changes nothing with LoRA: an adapter is small, and stays in fp32");
    else if (can_outgrow_lean_moments(options->beta1, options->beta2))
        ag__notice(
            log,
            "with --beta1 %g and --beta2 %g, --lean may shorten the largest steps: it keeps AdamW's first "
            "moment within 7 to 14 times the root of the second",
            options->beta1, options->beta2);
}

static ag_status set_up(ag_trainer *trainer, const ag_trainer_options *options) {
    ag_model *model = trainer->model;
    AG__TRY(read_options(model, options, &trainer->options));
    AG__TRY(ag__model_make_trainable(model, matrix_dtype(model, &trainer->options)));
    if (trainer->options.lean) note_lean_limits(trainer);
    trainer->progress.loss_scale = FIRST_LOSS_SCALE;
    /* Plans are bound as the examples need them. */
    ag__plan_spec limits = ag__trainer_limits(model, &trainer->options);
    AG__TRY(ag__plan_check(model->graph, &limits));
    AG__TRY(ag__optimizer_create(model->runtime, &trainer->optimizer));
    AG__TRY(ag__executable_create(model->runtime, NULL, &trainer->exe));
    return ag__trainer_spec(model, options, &trainer->exe->widest);
}

ag_status ag_trainer_create(ag_model *model, const ag_trainer_options *options, ag_trainer **out) {
    if (out) *out = NULL;
    if (!model || !out) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_create: the model or the result is NULL");
    if (model->has_trainer) return AG__FAIL(AG_ERR_INVALID, "the model already has a trainer");
    ag_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) return AG__NO_MEMORY();
    trainer->model     = model;
    model->has_trainer = true;
    ag_status status   = set_up(trainer, options);
    if (status == AG_OK)
        *out = trainer;
    else
        ag_trainer_destroy(trainer);
    return status;
}

void ag_trainer_destroy(ag_trainer *trainer) {
    if (!trainer) return;
    ag__process_group_destroy(trainer->group);
    ag__executable_destroy(trainer->exe);
    ag__optimizer_destroy(trainer->optimizer);
    ag__examples_free(&trainer->pending.examples);
    ag__packer_free(&trainer->pending.packer);
    for (size_t i = 0; i < AG__MAX_FRAMES; i++)
        free(trainer->pending.columns[i].memory.items);
    trainer->model->has_trainer = false;
    free(trainer);
}

void ag_trainer_set_steps(ag_trainer *trainer, size_t steps) {
    if (trainer) trainer->options.steps = steps;
}

size_t ag_trainer_step_count(const ag_trainer *trainer) {
    return trainer ? trainer->progress.steps : 0;
}

ag_status ag_trainer_read_gradient(const ag_trainer *trainer, const char *name, float *values,
                                   size_t n_values) {
    if (!trainer || !name || !values)
        return AG__FAIL(AG_ERR_INVALID, "ag_trainer_read_gradient: an argument is NULL");
    const ag__param *param = ag__graph_param(trainer->model->graph, name);
    if (!param || !param->gradient)
        return AG__FAIL(AG_ERR_INVALID, "\"%s\" is %s", name,
                        param ? "frozen, and has no gradient" : "no parameter of this model");
    if (n_values != ag__param_size(param))
        return AG__FAIL(AG_ERR_INVALID, "\"%s\" has %zu values, not %zu", name, ag__param_size(param),
                        n_values);
    if (trainer->gradient_scale == 0)
        return AG__FAIL(AG_ERR_INVALID, "there is no finished step to read gradients from");
    for (size_t i = 0; i < n_values; i++)
        values[i] = (float)(param->gradient[i] * trainer->gradient_scale);
    return AG_OK;
}

/* ---- The estimate ---- */

ag_status ag_trainer_estimate(ag_model *model, const ag_trainer_options *given, ag_estimate *out) {
    ag__plan_spec spec;
    if (!model || !out)
        return AG__FAIL(AG_ERR_INVALID, "ag_trainer_estimate: the model or the result is NULL");
    AG__TRY(ag__trainer_spec(model, given, &spec));
    spec.traits.bake = false; /* which would read the weights */
    ag__plan *plan;
    AG__TRY(ag__plan_create(model->graph, &spec, &plan));

    ag_estimate estimate = {.size = sizeof estimate, .flops = plan->flops};
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        size_t           size  = ag__param_size(param);
        estimate.n_params += size;
        if (!param->trainable) {
            estimate.memory_bytes += ag__param_final_bytes(param);
            continue;
        }
        estimate.n_trainable += size;
        estimate.checkpoint_bytes +=
            size * ag__optimizer_value_bytes(ag__adamw_rule(ag__trained_dtype(param, spec.matrix_dtype)));
    }
    estimate.memory_bytes += estimate.checkpoint_bytes + estimate.n_trainable * sizeof(float); /* gradients */
    ag__plan_memory memory;
    ag_status       status = ag__plan_memory_count(model, plan, &memory);
    for (size_t i = 0; spec.traits.overlaps && i < plan->buffers.count; i++)
        memory.activations += plan->buffers.items[i].size_bytes; /* a second pass may be in flight */
    estimate.activation_bytes = memory.activations;
    estimate.memory_bytes += memory.weight_copies + memory.activations - memory.released;
    ag__plan_destroy(plan);
    if (status == AG_OK) ag__result_write(out, &estimate, sizeof estimate);
    return status;
}
