/* The flags of `anegrad train`. */
#include "run.h"
#include "units.h"

#include <math.h>

/* A flag's value as the library takes it, where 0 means the default. NaN is an absent flag. */
static double library_value(double value) {
    return isnan(value) ? 0 : value == 0 ? AG_ZERO : value;
}

static void finish_recipe(ag_trainer_options *trainer) {
    double *const values[] = {&trainer->learning_rate, &trainer->clip, &trainer->weight_decay,
                              &trainer->beta1, &trainer->beta2};
    for (size_t i = 0; i < CLI_COUNT(values); i++)
        *values[i] = library_value(*values[i]);
}

static int check_together(const cli_call *call, const train_options *options) {
    const ag_model_options *model = &options->model;
    if (!options->source.config && !options->source.folder)
        return cli_usage_error(call, "give --config for a new model, or --model to fine-tune one");
    if (!options->data.count && !options->dry_run) return cli_usage_error(call, "--data is required");
    if (options->val_fraction == 1)
        return cli_usage_error(call, "--val-fraction 1 leaves nothing to train on");
    if (options->trainer.beta1 == 1 || options->trainer.beta2 == 1)
        return cli_usage_error(call, "--beta1 and --beta2 must be below 1");
    if (!model->lora_rank && (model->lora_alpha > 0 || model->lora_targets))
        return cli_usage_error(call, "--lora-alpha and --lora-targets need --lora-rank");
    if (options->out && !*options->out) return cli_usage_error(call, "--out is empty");
    return CLI_DONE;
}

bool train_parse_options(const cli_call *call, train_options *options, int *exit_status) {
    ag_trainer_options *trainer = &options->trainer;
    ag_model_options   *model   = &options->model;
    *trainer = (ag_trainer_options){.size = sizeof *trainer, .seq = 256, .batch = 1, .steps = 1000};
    trainer->learning_rate = trainer->clip = trainer->weight_decay = trainer->beta1 = trainer->beta2 = NAN;
    model->seed                                                                                      = 1;
    options->accum                                                                                   = 1;
    options->keep                                                                                    = 3;
    options->sample_tokens                                                                           = 100;
    options->val_fraction                                                                            = 0.1;

    size_t      warmup    = 100;
    const char *budget    = NULL;
    bool        recompute = false, has_steps = false, has_val_windows = false;

    const cli_flag flags[] = {
        CLI_CONFIG_FLAG(&options->source),
        CLI_MODEL_FLAGS(&options->source),
        {"--tokenizer", "PATH", "a tokenizer.json or its folder (the model's; bytes for --config)",
         .text = &options->tokenizer},
        {"--data", "PATH", "files and folders of text, JSONL or tokens", .list = &options->data},
        {"--out", "DIR", "for the model, checkpoints and report (a new folder in runs/)",
         .text = &options->out},
        {"--resume", NULL, "go on from the last checkpoint, or start if there is none",
         .on = &options->resume},
        {"--dry-run", NULL, "print what the run needs, and stop", .on = &options->dry_run},

        {"--seq", "N", "tokens in a window (256)", .size = &trainer->seq, .min = 1, .max = 1 << 20},
        {"--batch", "N", "windows that run at once (1)", .size = &trainer->batch, .min = 1, .max = 1 << 16},
        {"--accum", "N", "batches in a step (1)", .size = &options->accum, .min = 1, .max = 1 << 16},
        {"--steps", "N", "steps in all, resumed ones included (1000)", .size = &trainer->steps,
         .max = TRAIN_MAX_STEPS, .given = &has_steps},
        {"--time", "SPAN", "fit the schedule to a budget, such as 8h or 1h30m", .text = &budget},
        {"--seed", "N", "for new weights and the order of the data (1)", .seed = &model->seed},
        {"--recompute", NULL, "run blocks twice, to save activation memory", .on = &recompute},

        {"--lr", "X", "peak learning rate (1e-3; 2e-5 with --model; 2e-4 for LoRA)",
         .number = &trainer->learning_rate},
        {"--warmup", "N", "steps of linear warm-up (100)", .size = &warmup, .max = TRAIN_MAX_STEPS},
        {"--clip", "X", "the largest gradient norm; 0 does not clip (1)", .number = &trainer->clip},
        {"--weight-decay", "X", "on matrices (0.1)", .number = &trainer->weight_decay},
        {"--beta1", "X", "AdamW's decay of the mean gradient (0.9)", .number = &trainer->beta1, .max = 1},
        {"--beta2", "X", "AdamW's decay of the mean square (0.95)", .number = &trainer->beta2, .max = 1},

        {"--lora-rank", "N", "train a LoRA adapter of this rank, and freeze all else",
         .size = &model->lora_rank},
        {"--lora-alpha", "X", "the adapter is scaled by alpha / rank (twice the rank)",
         .number = &model->lora_alpha, .min = 1e-6},
        {"--lora-targets", "LIST", "such as q_proj,v_proj (all seven projections)",
         .text = &model->lora_targets},

        {"--val-fraction", "X", "the share of the data that is held out (0.1)",
         .number = &options->val_fraction, .max = 1},
        {"--val-windows", "N", "held-out windows to score at the end; 0 is all (all, unless that takes long)",
         .size = &options->val_windows, .given = &has_val_windows},
        {"--sample-prompt", "TEXT", "what the report's samples continue", .text = &options->sample_prompt},
        {"--sample-tokens", "N", "tokens in a sample; 0 takes none (100)", .size = &options->sample_tokens,
         .max = 4096},
        {"--save-every", "N", "steps between checkpoints (ten minutes' worth)", .size = &options->save_every,
         .min = 1},
        {"--keep", "N", "checkpoints to keep; with 0, only a run that is cut short saves one (3)",
         .size = &options->keep},
        {"--trace", "FILE", "write the last step as a Chrome trace", .text = &options->trace},
        CLI_DEVICE_FLAGS(&options->device),
        CLI_JSON_FLAG(&options->json),
    };
    if (!cli_parse(call, flags, CLI_COUNT(flags), exit_status)) return false;

    finish_recipe(trainer);
    options->step_windows = trainer->batch * options->accum;
    trainer->warmup       = warmup ? (int64_t)warmup : AG_ZERO;
    trainer->recompute    = recompute;
    if (budget && !has_steps) trainer->steps = TRAIN_MAX_STEPS;
    if (has_val_windows && !options->val_windows) options->val_windows = SIZE_MAX;
    if (budget && !train_parse_duration(budget, &options->budget_seconds))
        *exit_status =
            cli_usage_error(call, "--time takes a span such as 90s, 45m or 1h30m, not \"%s\"", budget);
    else
        *exit_status = check_together(call, options);
    return *exit_status == CLI_DONE;
}
