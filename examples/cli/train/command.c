/* `anegrad train`: opens what the flags name, trains, and ends in a model or in a checkpoint and a reason. */
#include "machine.h"
#include "run.h"
#include "units.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RESTART = -1 }; /* beside the exit statuses */

#define TRY(call)                                      \
    do {                                               \
        int try_status = (call);                       \
        if (try_status != CLI_DONE) return try_status; \
    } while (0)

/* ---- Opening. ---- */

static int open_tokenizer(train_run *run) {
    const train_options *options = &run->options;
    const char          *path    = options->tokenizer ? options->tokenizer : options->source.folder;
    TRY(cli_exit_status(ag_tokenizer_load(path, &run->tokenizer)));
    size_t needed = ag_tokenizer_vocab_size(run->tokenizer), has = ag_model_vocab_size(run->model);
    if (!options->tokenizer || needed <= has) return CLI_DONE;
    return cli_fail("%s has %zu tokens, but the model's vocab_size is %zu: set it to %zu in the config", path,
                    needed, has, needed);
}

static int open_data(train_run *run) {
    const train_options *flags = &run->options;
    if (!flags->data.count) return CLI_DONE;
    ag_dataset_options options = AG_INIT(ag_dataset_options);
    options.tokenizer          = run->tokenizer;
    options.vocab_size         = ag_model_vocab_size(run->model);
    options.seq                = flags->trainer.seq;
    options.val_fraction       = flags->val_fraction;
    options.log                = train_log;
    options.log_user           = run;
    TRY(cli_exit_status(ag_dataset_open(flags->data.items, flags->data.count, &options, &run->dataset)));
    run->data = (ag_dataset_info)AG_INIT(ag_dataset_info);
    ag_dataset_describe(run->dataset, &run->data);
    return CLI_DONE;
}

/* Nothing here touches a weight or makes a folder. */
static int open_inputs(train_run *run) {
    train_options *options   = &run->options;
    options->device.log      = train_log;
    options->device.log_user = run;
    if (!run->rank) TRY(train_find_folder(run));
    TRY(cli_open_device(run->call, &options->device, &run->device));
    TRY(cli_open_model(run->call, run->device, &options->source, &options->model, &run->model));
    TRY(open_tokenizer(run));
    TRY(open_data(run));
    return train_make_plan(run);
}

static int cancel_if_interrupted(void *user, double fraction) {
    (void)user;
    (void)fraction;
    return train_is_interrupted();
}

static int open_trainer(train_run *run) {
    run->tokens  = calloc(train_step_tokens(run), sizeof *run->tokens);
    run->targets = calloc(train_step_tokens(run), sizeof *run->targets);
    if (!run->tokens || !run->targets) return cli_fail("out of memory");
    if (!run->options.trainer.steps) return CLI_DONE;
    run->options.trainer.progress = cancel_if_interrupted;
    return cli_exit_status(ag_trainer_create(run->model, &run->options.trainer, &run->trainer));
}

/* Finds out now, not in the morning. */
static int check_trace_path(const char *path) {
    if (!path) return CLI_DONE;
    bool  existed = access(path, F_OK) == 0;
    FILE *file    = fopen(path, "a");
    if (!file) return cli_fail("%s: cannot write: %s", path, strerror(errno));
    fclose(file);
    if (!existed) unlink(path);
    return CLI_DONE;
}

static int prepare(train_run *run) {
    TRY(train_check_memory(run));
    if (run->rank) return open_trainer(run);
    TRY(train_check_disk(run));
    TRY(open_trainer(run));
    TRY(train_make_folder(run));
    TRY(check_trace_path(run->options.trace));
    if (run->options.resume) TRY(train_resume(run));
    return train_metrics_open(&run->metrics, train_file(run, "metrics.jsonl").text, run->state.step,
                              run->state.metrics_bytes);
}

static int begin(train_run *run) {
    TRY(train_start_together(run, prepare(run)));
    TRY(train_join_ranks(run));
    train_hold_off_sleep(true);
    train_defer_signals();
    train_open_view(run);
    return CLI_DONE;
}

/* ---- The result. ---- */

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static double median_step_seconds(train_run *run) {
    size_t count = run->state.step - run->first_step;
    if (count > TRAIN_TIMED_STEPS) count = TRAIN_TIMED_STEPS;
    if (!count) return NAN;
    qsort(run->step_seconds, count, sizeof *run->step_seconds, compare_floats);
    return ((double)run->step_seconds[(count - 1) / 2] + run->step_seconds[count / 2]) / 2;
}

static void print_json(const train_run *run, double step_seconds) {
    const train_state *state = &run->state;
    cli_json           json  = cli_json_begin(stdout);
    cli_json_size(&json, "steps", state->step);
    cli_json_number(&json, "loss", state->loss);
    cli_json_number(&json, "val_loss", run->val_loss);
    cli_json_number(&json, "ms_per_step", round(1e6 * step_seconds) / 1e3);
    cli_json_number(&json, "tokens_per_s", round(10 * (double)train_step_tokens(run) / step_seconds) / 10);
    cli_json_number(&json, "peak_rss_mb", round(10 * train_peak_memory() / TRAIN_MIB) / 10);
    cli_json_string(&json, "device", ag_device_name(run->device));
    cli_json_string(&json, "precision", ag_device_precision(run->device));
    cli_json_string(&json, "isa", ag_device_isa(run->device));
    cli_json_size(&json, "val_tokens", run->val_tokens);
    cli_json_size(&json, "skipped_steps", run->metrics.n_skipped);
    cli_json_number(&json, "best_step", state->best_step ? (double)state->best_step : NAN);
    cli_json_string(&json, "out", run->out);
    cli_json_end(&json);
}

static void print_summary(const train_run *run) {
    const train_state *state = &run->state;
    printf("%s steps in %s: loss %s, held-out loss %s\n", train_count((double)state->step).text,
           train_duration(train_elapsed(run)).text, train_loss(state->loss).text,
           train_loss(run->val_loss).text);
    printf("%-8s %s\n", run->plan.estimate.n_trainable < run->plan.estimate.n_params ? "adapter" : "model",
           run->out);
    if (state->best_step && state->best_step < state->step)
        printf("best     %s, from step %zu, had a lower held-out loss\n", train_file(run, "best").text,
               state->best_step);
    printf("report   %s\n", train_file(run, "report.html").text);
}

/* ---- Endings. ---- */

static int end_diverged(train_run *run) {
    const train_state *state = &run->state;
    train_roll_back(run);
    train_write_report(run, "diverged");
    if (state->loss > train_loss_limit(run))
        train_say(run, "training diverged by step %zu: the loss rose from %s to %s", state->step,
                  train_loss(state->lowest_smooth_loss).text, train_loss(state->loss).text);
    else
        train_say(run,
                  "training diverged after step %zu: the loss or its gradient is no longer finite, or is "
                  "far too large",
                  state->step);
    if (run->saved_step)
        train_say(run, "the checkpoint of step %zu is from before that: --resume with a lower --lr",
                  run->saved_step);
    else
        train_say(run, "there is no checkpoint from before that: --resume with a lower --lr starts again");
    return CLI_FAILED;
}

/* Ends a run that did not finish, with its work saved if that can be done. ag_last_error() has the reason. */
static int end_early(train_run *run, ag_status reason) {
    train_close_view(run);
    if (reason == AG_ERR_DIVERGED) return end_diverged(run);
    if (reason != AG_ERR_CANCELLED && !run->has_failed_to_save) train_say(run, "%s", ag_last_error());

    bool      can_save = run->trainer && run->state.step && run->has_unsaved_work && !run->has_failed_to_save;
    ag_status saving   = can_save ? train_save_checkpoint(run) : AG_OK;
    if (saving == AG_ERR_DIVERGED) return end_diverged(run);

    if (reason == AG_ERR_RESTART && run->has_advanced && !run->has_unsaved_work && !run->exchange) {
        train_say(run, "restarting at step %zu", run->state.step);
        return RESTART;
    }
    if (reason == AG_ERR_RESTART && !run->has_advanced)
        train_say(run, "a restart would not help: this process has done no work since it started");
    bool is_interrupted = reason == AG_ERR_CANCELLED && saving == AG_OK;
    train_write_report(run, is_interrupted ? "interrupted" : "failed");
    train_say(run, "%s at step %zu", is_interrupted ? "interrupted" : "stopped", run->state.step);
    if (run->saved_step)
        train_say(run, "the last checkpoint is %s", train_checkpoint_path(run, run->saved_step).text);
    train_print_resume_command(run);
    return is_interrupted ? CLI_INTERRUPTED : CLI_FAILED;
}

/* Saves what the trainer has, then frees it: the rest of the run stays below the steps' peak memory. */
static ag_status close_trainer(train_run *run) {
    size_t n_steps = run->state.step - run->first_step;
    if (run->options.trace && n_steps && !run->rank &&
        ag_trainer_write_trace(run->trainer, run->options.trace) != AG_OK)
        train_say(run, "%s", ag_last_error());
    if (run->options.keep && run->has_unsaved_work) {
        ag_status status = train_save_checkpoint(run);
        if (status != AG_OK) return status;
    } else if (n_steps) {
        train_metrics_timings(&run->metrics, run->state.step, run->trainer, n_steps);
    }
    ag_trainer_destroy(run->trainer);
    run->trainer = NULL;
    return AG_OK;
}

/* A run that ends in trouble has no steps left to recover in. One odd batch is not enough to say so. */
static bool ends_ruined(const train_run *run) {
    const train_state *state = &run->state;
    double             limit = train_loss_limit(run);
    if (state->step && !isfinite(run->val_tokens ? run->val_loss : state->loss)) return true;
    return (state->trouble && state->smooth_loss > limit) || (state->trouble > 1 && run->val_loss > limit);
}

static int finish(train_run *run) {
    ag_status status = ag_exchange_agree(run->exchange, close_trainer(run));
    if (status != AG_OK) return end_early(run, status);

    ag_status validation = train_validate_finally(run);
    if (validation == AG_ERR_RESTART && !run->has_unsaved_work) return end_early(run, validation);
    if (validation == AG_ERR_DIVERGED || ends_ruined(run)) return end_early(run, AG_ERR_DIVERGED);
    if (validation != AG_OK) train_say(run, "the model is saved without validation: %s", ag_last_error());

    status = train_save_model(run, run->out);
    if (status != AG_OK) return end_early(run, status);
    run->state.calm_step = run->state.step;
    train_thin_out(run);
    if (validation == AG_OK && !train_is_interrupted()) train_sample(run);
    train_close_view(run);
    train_write_report(run, "finished");
    if (validation != AG_OK || run->rank) return validation == AG_OK ? CLI_DONE : CLI_FAILED;
    if (run->options.json)
        print_json(run, median_step_seconds(run));
    else
        print_summary(run);
    return CLI_DONE;
}

static int train(train_run *run) {
    TRY(train_open_ranks(run));
    TRY(train_start_together(run, open_inputs(run)));
    TRY(train_compare_ranks(run));
    if (run->options.dry_run) {
        if (!run->rank) train_print_plan(run);
        return CLI_DONE;
    }
    TRY(begin(run));
    ag_status status = train_loop(run);
    return status == AG_OK ? finish(run) : end_early(run, status);
}

/* Before a restart too, so that the device gives back its programs and its lock. */
static void close_run(train_run *run) {
    if (run->metrics.file && ferror(run->metrics.file))
        train_say(run, "%s is incomplete: some lines could not be written",
                  train_file(run, "metrics.jsonl").text);
    train_hold_off_sleep(false);
    train_metrics_close(&run->metrics);
    free(run->targets);
    free(run->tokens);
    ag_trainer_destroy(run->trainer);
    ag_dataset_destroy(run->dataset);
    ag_tokenizer_destroy(run->tokenizer);
    ag_model_destroy(run->model);
    ag_device_destroy(run->device);
    if (run->lock >= 0) close(run->lock);
}

int cli_train(const cli_call *call) {
    train_run *run = calloc(1, sizeof *run);
    if (!run) return cli_fail("out of memory");
    run->call       = call;
    run->n_ranks    = 1;
    run->lock       = -1;
    run->started_at = train_now();
    run->val_loss   = NAN;
    run->state      = (train_state){.next_validation    = TRAIN_FIRST_VALIDATION,
                                    .loss               = NAN,
                                    .best_loss          = NAN,
                                    .smooth_loss        = NAN,
                                    .lowest_smooth_loss = NAN};
    int status;
    if (train_parse_options(call, &run->options, &status)) {
        train_catch_signals();
        status = train(run);
        close_run(run);
        status = status == RESTART ? train_restart(run) : train_disconnect(run, status);
    }
    free(run);
    return status;
}
