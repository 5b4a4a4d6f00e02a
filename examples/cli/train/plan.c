/* What a run needs, worked out before any weight is touched. */
#include "machine.h"
#include "run.h"
#include "units.h"

#include <math.h>
#include <stdlib.h>

/* A pass with no gradients holds about half the activations of one that recomputes its blocks. */
static double validation_bytes(const train_run *run) {
    ag_trainer_options options  = run->options.trainer;
    ag_estimate        estimate = AG_INIT(ag_estimate);
    options.batch               = train_val_batch(run);
    options.recompute           = true;
    if (options.steps < TRAIN_FIRST_VALIDATION || run->options.val_fraction == 0) return 0;
    return ag_trainer_estimate(run->model, &options, &estimate) == AG_OK
               ? (double)estimate.activation_bytes / 2
               : 0;
}

static double process_bytes(const train_run *run, const ag_estimate *estimate) {
    double windows = 2 * sizeof(int32_t) * (double)train_step_tokens(run);
    double model   = run->options.trainer.steps ? (double)estimate->memory_bytes
                                                : sizeof(float) * (double)estimate->n_params;
    return fmax(train_peak_memory(), train_resident_memory() + model + windows + run->plan.validation_bytes);
}

int train_make_plan(train_run *run) {
    train_plan *plan = &run->plan;
    plan->estimate   = (ag_estimate)AG_INIT(ag_estimate);
    ag_status status = ag_trainer_estimate(run->model, &run->options.trainer, &plan->estimate);
    if (status != AG_OK) return cli_exit_status(status);
    plan->validation_bytes   = validation_bytes(run);
    plan->memory_bytes       = process_bytes(run, &plan->estimate);
    plan->memory_limit_bytes = train_memory_limit();
    plan->model_bytes        = sizeof(float) * (double)plan->estimate.n_trainable;
    plan->checkpoint_bytes   = 3 * plan->model_bytes; /* with two moments */
    plan->window_flops       = plan->estimate.flops / (double)run->options.trainer.batch;
    return CLI_DONE;
}

static bool fits_with(const train_run *run, size_t batch, bool recompute) {
    ag_trainer_options options  = run->options.trainer;
    ag_estimate        estimate = AG_INIT(ag_estimate);
    options.batch               = batch;
    options.recompute           = recompute;
    return ag_trainer_estimate(run->model, &options, &estimate) == AG_OK &&
           process_bytes(run, &estimate) <= run->plan.memory_limit_bytes;
}

static const char *memory_remedy(const train_run *run) {
    const train_plan *plan = &run->plan;
    if (fits_with(run, 1, false)) return "it would fit with a smaller --batch and a larger --accum";
    if (fits_with(run, run->options.trainer.batch, true)) return "it would fit with --recompute";
    if (fits_with(run, 1, true))
        return "it would fit with --recompute, a smaller --batch and a larger --accum";
    if (plan->memory_bytes - (double)plan->estimate.activation_bytes < plan->memory_limit_bytes)
        return "try a shorter --seq";
    bool could_adapt = run->options.source.folder && plan->estimate.n_trainable == plan->estimate.n_params;
    return could_adapt ? "try --lora-rank, or a smaller model" : "try a smaller model";
}

int train_check_memory(train_run *run) {
    const train_plan *plan = &run->plan;
    if (plan->memory_bytes <= plan->memory_limit_bytes) return CLI_DONE;
    return cli_fail("this run needs about %s of memory, but the process can have only %s: %s",
                    train_bytes(plan->memory_bytes).text, train_bytes(plan->memory_limit_bytes).text,
                    memory_remedy(run));
}

/* The least that lets a run end: the model, and the final checkpoint beside the one before it. Room for
 * more is welcome, but older ones are deleted when it runs short. */
int train_check_disk(train_run *run) {
    train_saves saves;
    if (train_list_checkpoints(run, &saves) != CLI_DONE) return CLI_FAILED;
    free(saves.steps);
    const train_plan *plan         = &run->plan;
    bool              saves_at_end = run->options.keep && run->options.trainer.steps;
    double            needed       = plan->model_bytes + (saves_at_end ? plan->checkpoint_bytes : 0);
    if (saves.count) needed = saves.count > 1 ? 0 : plan->model_bytes;
    double available = train_free_disk(run->out);
    if (needed <= available) return CLI_DONE;
    return cli_fail("%s: the disk has %s of space left, but the model%s needs %s", run->out,
                    train_bytes(available).text, needed > plan->model_bytes ? " with one checkpoint" : "",
                    train_bytes(needed).text);
}

static void print_json(const train_run *run, bool fits) {
    const train_plan *plan = &run->plan;
    cli_json          json = cli_json_begin(stdout);
    cli_json_size(&json, "parameters", plan->estimate.n_params);
    cli_json_size(&json, "trainable_parameters", plan->estimate.n_trainable);
    cli_json_number(&json, "peak_rss_mb", round(10 * plan->memory_bytes / TRAIN_MIB) / 10);
    cli_json_number(&json, "activation_mb", (double)plan->estimate.activation_bytes / TRAIN_MIB);
    cli_json_number(&json, "memory_limit_mb", round(plan->memory_limit_bytes / TRAIN_MIB));
    cli_json_number(&json, "checkpoint_mb", plan->checkpoint_bytes / TRAIN_MIB);
    cli_json_number(&json, "model_mb", plan->model_bytes / TRAIN_MIB);
    cli_json_number(&json, "flops_per_step", plan->window_flops * (double)train_step_windows(run));
    cli_json_size(&json, "tokens_per_step", train_step_tokens(run));
    cli_json_number(&json, "data_tokens", run->dataset ? (double)run->data.n_tokens : NAN);
    cli_json_bool(&json, "fits", fits);
    cli_json_string(&json, "device", ag_device_name(run->device));
    cli_json_string(&json, "precision", ag_device_precision(run->device));
    cli_json_string(&json, "isa", ag_device_isa(run->device));
    cli_json_end(&json);
}

static void print_table(const train_run *run) {
    const train_plan *plan      = &run->plan;
    double            n_windows = (double)train_step_windows(run);
    printf("device       %s, %s\n", ag_device_name(run->device), ag_device_precision(run->device));
    printf("parameters   %s, of which %s are trained\n", train_count((double)plan->estimate.n_params).text,
           train_count((double)plan->estimate.n_trainable).text);
    printf("peak memory  %s of %s, with %s of activations\n", train_bytes(plan->memory_bytes).text,
           train_bytes(plan->memory_limit_bytes).text,
           train_bytes((double)plan->estimate.activation_bytes).text);
    printf("checkpoint   %s, and %zu are kept\n", train_bytes(plan->checkpoint_bytes).text,
           run->options.keep);
    printf("result       %s\n", train_bytes(plan->model_bytes).text);
    printf("step         %s tokens, %.4g GFLOP\n", train_count((double)train_step_tokens(run)).text,
           1e-9 * plan->window_flops * n_windows);
    if (run->dataset)
        printf("data         %s tokens; an epoch is %s steps\n", train_count((double)run->data.n_tokens).text,
               train_count(ceil((double)run->data.n_train_windows / n_windows)).text);
}

void train_print_plan(train_run *run) {
    bool has_memory = train_check_memory(run) == CLI_DONE, has_disk = train_check_disk(run) == CLI_DONE;
    if (run->options.json)
        print_json(run, has_memory && has_disk);
    else
        print_table(run);
}
