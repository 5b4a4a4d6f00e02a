/* The flags of `anegrad train`. */
#include "command.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STEPS = 999999999, FINETUNE_RANK = 16 };

/* The flags whose values need translating. NaN is an absent number. */
typedef struct raw_flags {
    size_t      warmup, keep, sample_tokens;
    double      epochs, val_fraction;
    const char *budget;
    bool        resume, dry_run, recompute, lean, has_steps, has_warmup, has_val_windows, has_sample_tokens,
        has_lora_rank;
} raw_flags;

bool train_parse_duration(const char *text, double *seconds) {
    static const char   units[]        = "smhd";
    static const double unit_seconds[] = {1, 60, 3600, 86400};
    *seconds                           = 0;
    while (*text) {
        char       *end;
        double      amount = strtod(text, &end);
        const char *unit   = *end ? strchr(units, *end) : NULL;
        if (end == text || !unit || !(amount >= 0)) return false;
        *seconds += amount * unit_seconds[unit - units];
        text = end + 1;
    }
    return *seconds > 0 && isfinite(*seconds);
}

static bool has_dash(const cli_list *paths) {
    for (size_t i = 0; i < paths->count; i++)
        if (strcmp(paths->items[i], "-") == 0 || strcmp(paths->items[i], "/dev/stdin") == 0) return true;
    return false;
}

bool train_reads_standard_input(const train_options *options) {
    return has_dash(&options->data.paths) || has_dash(&options->data.val_paths);
}

static int check_together(const cli_call *call, train_options *options, const raw_flags *raw) {
    const ag_model_options *model = &options->model;
    if (raw->budget && !train_parse_duration(raw->budget, &options->run.seconds))
        return cli_usage_error(call, "--time takes a span such as 90s, 45m or 1h30m, not \"%s\"",
                               raw->budget);
    if (cli_find_base(&options->source) != CLI_DONE) return CLI_FAILED;
    if (options->run.preset && !options->source.folder)
        return cli_usage_error(call, "--model is required: the folder of the model to fine-tune");
    if (!options->source.config && !options->source.folder)
        return cli_usage_error(call, "give --config for a new model, or --model to fine-tune one");
    if (!options->data.paths.count && (!raw->dry_run || raw->epochs > 0 || options->run.preset))
        return cli_usage_error(call, "--data is required");
    if (raw->has_steps && !isnan(raw->epochs))
        return cli_usage_error(call, "give --steps or --epochs, not both");
    if (raw->val_fraction == 1) return cli_usage_error(call, "--val-fraction 1 leaves nothing to train on");
    if (options->trainer.beta1 == 1 || options->trainer.beta2 == 1)
        return cli_usage_error(call, "--beta1 and --beta2 must be below 1");
    if (!model->lora_rank && (model->lora_alpha > 0 || model->lora_targets))
        return cli_usage_error(call, "--lora-alpha and --lora-targets need --lora-rank");
    if (options->run.out && !*options->run.out) return cli_usage_error(call, "--out is empty");
    return CLI_DONE;
}

/* To the library, 0 means the default and AG_ZERO means zero. */
static double library_number(double value) {
    return isnan(value) ? 0 : value == 0 ? AG_ZERO : value;
}

static int64_t library_count(size_t value) {
    return value ? (int64_t)value : AG_ZERO;
}

static void translate(train_options *options, const raw_flags *raw) {
    ag_trainer_options *trainer  = &options->trainer;
    ag_run_options     *run      = &options->run;
    double *const       recipe[] = {&trainer->learning_rate, &trainer->clip, &trainer->weight_decay,
                                    &trainer->beta1, &trainer->beta2};
    for (size_t i = 0; i < CLI_COUNT(recipe); i++)
        *recipe[i] = library_number(*recipe[i]);
    trainer->warmup    = raw->has_warmup ? library_count(raw->warmup) : 0;
    trainer->recompute = raw->recompute;
    trainer->lean      = raw->lean;

    cli_data_flags_apply(&options->data, &options->reading);
    run->data          = options->data.paths.items;
    run->n_data        = options->data.paths.count;
    run->data_options  = &options->reading;
    run->trainer       = trainer;
    run->resume        = raw->resume;
    run->dry_run       = raw->dry_run;
    run->epochs        = raw->has_steps && !trainer->steps ? AG_ZERO : library_number(raw->epochs);
    run->val_fraction  = library_number(raw->val_fraction);
    run->keep          = library_count(raw->keep);
    run->sample_tokens = raw->has_sample_tokens ? library_count(raw->sample_tokens) : 0;
    if (raw->has_val_windows && !run->val_windows) run->val_windows = SIZE_MAX;
}

bool train_parse_options(const cli_call *call, train_options *options, int *exit_status) {
    ag_trainer_options *trainer = &options->trainer;
    ag_model_options   *model   = &options->model;
    ag_run_options     *run     = &options->run;
    raw_flags           raw     = {.keep = 3, .epochs = NAN, .val_fraction = NAN};

    *trainer = (ag_trainer_options){sizeof *trainer,     .learning_rate = NAN, .clip = NAN,
                                    .weight_decay = NAN, .beta1 = NAN,         .beta2 = NAN};

    run->size             = sizeof *run;
    options->reading.size = sizeof options->reading;
    model->seed           = 1;

/* A flag's help, with the default of `train` or of `finetune`. */
#define HELP(text, of_train, of_finetune) \
    (run->preset ? text " Default: " of_finetune "." : text " Default: " of_train ".")

    const cli_flag flags[] = {
        CLI_CONFIG_FLAG(&options->source),
        CLI_MODEL_FLAGS(&options->source),
        {"--tokenizer", "PATH", "A model, or a tokenizer.json. Default: the model's, or else bytes.",
         .text = &run->tokenizer},
        CLI_DATA_FLAGS(&options->data, false),
        {"--out", "DIR", "The folder for the model, checkpoints and report. Default: a new one in runs/.",
         .text = &run->out},
        {"--resume", NULL, "Continue from the last checkpoint, or start if there is none.",
         .on = &raw.resume},
        {"--dry-run", NULL, "Print what the run needs, and stop.", .on = &raw.dry_run},

        {"--seq", "N", HELP("The sequence length: tokens in a window.", "256", "the longest example"),
         .size = &trainer->seq, .min = 1, .max = 1 << 20},
        {"--batch", "N", HELP("Windows that run at once.", "1", "by the data"), .size = &trainer->batch,
         .min = 1, .max = 1 << 16},
        {"--accum", "N", HELP("Gradient accumulation: batches in a step.", "1", "by the data"),
         .size = &run->accum, .min = 1, .max = 1 << 16},
        {"--steps", "N", HELP("Steps in all, resumed ones included.", "1000", "by the data"),
         .size = &trainer->steps, .max = MAX_STEPS, .given = &raw.has_steps},
        {"--epochs", "N", "Passes over the data, in place of --steps.", .number = &raw.epochs},
        {"--time", "SPAN", "Fit the schedule to a time budget, such as 8h or 1h30m.", .text = &raw.budget},
        {"--seed", "N", "The seed for new weights and the order of the data. Default: 1.",
         .seed = &model->seed},
        {"--recompute", NULL, "Activation checkpointing: run each block twice, to save memory.",
         .on = &raw.recompute},
        {"--lean", NULL, "Halve the memory of full training: 16-bit weights and a smaller AdamW state.",
         .on = &raw.lean},

        {"--lr", "X",
         HELP("The peak learning rate.", "1e-3, or 2e-5 with --model, or 2e-4 for LoRA",
              "1e-3 for LoRA, or as for train"),
         .number = &trainer->learning_rate},
        {"--warmup", "N",
         HELP("Steps of linear warm-up.", "100, or with --time at most a tenth of the run",
              "a tenth of the run, at most 100"),
         .size = &raw.warmup, .max = MAX_STEPS, .given = &raw.has_warmup},
        {"--clip", "X", "The largest gradient norm. 0 does not clip. Default: 1.", .number = &trainer->clip},
        {"--weight-decay", "X", "AdamW's weight decay, on matrices only. Default: 0.1.",
         .number = &trainer->weight_decay},
        {"--beta1", "X", "AdamW's decay of the mean gradient. Default: 0.9.", .number = &trainer->beta1,
         .max = 1},
        {"--beta2", "X", "AdamW's decay of the mean square. Default: 0.95.", .number = &trainer->beta2,
         .max = 1},

        {"--lora-rank", "N", HELP("Train a LoRA adapter of this rank. 0 trains all weights.", "0", "16"),
         .size = &model->lora_rank, .given = &raw.has_lora_rank},
        {"--lora-alpha", "X", "The adapter is scaled by alpha / rank. Default: twice the rank.",
         .number = &model->lora_alpha, .min = 1e-6},
        {"--lora-targets", "LIST",
         "Such as q_proj,v_proj or all-linear,embed_tokens,lm_head. Default: all-linear.",
         .text = &model->lora_targets},
        {"--train-only", "LIST",
         "Train only the parameters whose names contain one of these comma-separated items.",
         .text = &model->train_only},

        {"--objective", "auto|sft|dpo",
         "sft trains on the replies. Default: dpo for preference pairs, or else sft.",
         .text = &run->objective},
        {"--dpo-beta", "X", "A larger one keeps DPO closer to the base model. Default: 0.1.",
         .number = &run->dpo_beta, .min = 1e-6},

        CLI_VAL_DATA_FLAG(&options->data),
        {"--val-fraction", "X", "The share to hold out, if there is no validation data. Default: 0.1.",
         .number = &raw.val_fraction, .max = 1},
        {"--val-windows", "N",
         HELP("Held-out windows to score at the end. 0 is all.", "all, unless slow", "200"),
         .size = &run->val_windows, .given = &raw.has_val_windows},
        {"--eval-every", "N",
         HELP("Steps between validations.", "100, but at most 50 times in a run", "a fifth of the run"),
         .size = &run->eval_every, .min = 1, .max = MAX_STEPS},
        {"--sample-prompt", "TEXT", "The prompt of the report's samples. Default: the first held-out prompt.",
         .text = &run->sample_prompt},
        {"--sample-tokens", "N", HELP("Tokens in a sample. 0 takes no samples.", "100", "0"),
         .size = &raw.sample_tokens, .given = &raw.has_sample_tokens, .max = 4096},
        {"--save-every", "N", "Steps between checkpoints. Default: one every ten minutes.",
         .size = &run->save_every, .min = 1},
        {"--keep", "N", "Checkpoints to keep. With 0, only a run that is cut short saves one. Default: 3.",
         .size = &raw.keep},
        {"--trace", "FILE", "Write the last step as a Chrome trace.", .text = &run->trace},
        CLI_DEVICE_FLAGS(&options->device),
        CLI_JSON_FLAG(&options->json),
    };
    if (!cli_parse(call, flags, CLI_COUNT(flags), exit_status)) return false;
    if (run->preset && !raw.has_lora_rank && !options->source.adapter && !model->train_only)
        model->lora_rank = FINETUNE_RANK;
    *exit_status = check_together(call, options, &raw);
    translate(options, &raw);
    return *exit_status == CLI_DONE;
}
