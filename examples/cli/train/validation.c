/* Held-out loss, samples and the best model. Which windows are scored, and at which steps, depends on the
 * flags and the step alone: in fp16 a pass can change the range scaling, and so the steps after it. */
#include "run.h"
#include "units.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { VALIDATIONS_IN_A_RUN = 50, VALIDATION_TOKENS = 256 };

/* A final validation may always cost this much: about five minutes on two cores. */
#define AFFORDABLE_FLOPS 2e14

static size_t at_most_all(const train_run *run, double n_windows) {
    return n_windows < (double)run->data.n_val_windows ? (size_t)n_windows : run->data.n_val_windows;
}

/* Always the same few, so that the losses compare. They cost about as much as three steps. */
static size_t quick_windows(const train_run *run) {
    return at_most_all(run, fmax(32, 8 * (double)train_step_windows(run)));
}

/* All, unless that would add over a quarter to the training's arithmetic, or a tenth to a --time budget. */
size_t train_final_val_windows(const train_run *run) {
    if (run->options.val_windows) return at_most_all(run, (double)run->options.val_windows);
    double as_costly = 3 * (double)run->state.step * (double)train_step_windows(run); /* forward is a third */
    if (run->options.budget_seconds > 0) return at_most_all(run, fmax(as_costly / 10, 1));
    return at_most_all(run, fmax(fmax(as_costly / 4, 3 * AFFORDABLE_FLOPS / run->plan.window_flops), 1));
}

/* Just wide enough to run well: its activations stay in memory beside the trainer's. */
size_t train_val_batch(const train_run *run) {
    size_t wide_enough = (VALIDATION_TOKENS + run->options.trainer.seq - 1) / run->options.trainer.seq;
    return wide_enough < run->options.trainer.batch ? wide_enough : run->options.trainer.batch;
}

static ag_status score(train_run *run, size_t n_windows, double *loss, size_t *n_tokens) {
    ag_evaluate_options options = AG_INIT(ag_evaluate_options);
    options.batch               = train_val_batch(run);
    options.max_windows         = n_windows;
    options.exchange            = run->exchange;
    train_show_activity(run, "validating");
    ag_status status = ag_model_evaluate(run->model, run->dataset, &options, loss, n_tokens);
    train_show_activity(run, NULL);
    return status;
}

static ag_status score_and_keep_best(train_run *run) {
    train_state *state = &run->state;
    double       loss;
    size_t       n_tokens;
    ag_status    status = score(run, quick_windows(run), &loss, &n_tokens);
    if (status != AG_OK) return status;
    train_metrics_validation(&run->metrics, state->step, loss, n_tokens, false);
    if (!isfinite(loss) || loss >= state->best_loss) return AG_OK;
    status = train_save_model(run, train_file(run, "best").text);
    if (status == AG_OK) {
        state->best_loss = loss;
        state->best_step = state->step;
    }
    return status;
}

ag_status train_validate(train_run *run) {
    train_state *state  = &run->state;
    ag_status    status = run->data.n_val_windows ? score_and_keep_best(run) : AG_OK;
    if (status != AG_OK) return status;
    size_t interval       = state->steps / VALIDATIONS_IN_A_RUN;
    state->validated_step = state->step;
    state->next_validation =
        state->step + (interval > TRAIN_FIRST_VALIDATION ? interval : TRAIN_FIRST_VALIDATION);
    run->has_advanced = run->has_unsaved_work = true;
    if (state->step < state->steps) train_sample(run); /* the last one waits until the model is saved */
    train_write_report(run, "running");
    return AG_OK;
}

ag_status train_validate_finally(train_run *run) {
    size_t n_windows = train_final_val_windows(run);
    if (!n_windows) return AG_OK;
    if (n_windows < run->data.n_val_windows && !run->options.val_windows)
        train_say(run,
                  "to save time, val_loss is over %s of the %s held-out windows; --val-windows 0 scores all",
                  train_count((double)n_windows).text, train_count((double)run->data.n_val_windows).text);
    ag_status status = score(run, n_windows, &run->val_loss, &run->val_tokens);
    if (status == AG_OK)
        train_metrics_validation(&run->metrics, run->state.step, run->val_loss, run->val_tokens, true);
    return status;
}

/* ---- Samples. ---- */

/* The tokens of an example, held out if any is, up to its first reply. They are left in run->tokens. */
static ag_status example_prompt(train_run *run, size_t *n_ids) {
    ag_status status = run->data.n_val_windows
                           ? ag_dataset_val_windows(run->dataset, 0, 1, run->tokens, run->targets)
                           : ag_dataset_train_windows(run->dataset, 0, 0, 1, run->tokens, run->targets);
    for (*n_ids = 1; *n_ids < run->options.trainer.seq && run->targets[*n_ids - 1] == AG_NO_TARGET;)
        ++*n_ids;
    return status;
}

static ag_status generate(train_run *run, const int32_t *ids, size_t n_ids) {
    ag_generator_options options = AG_INIT(ag_generator_options);
    options.max_tokens           = run->options.sample_tokens;
    options.temperature          = 0.8;
    options.top_k                = 40;
    options.seed                 = run->options.model.seed + run->state.step;

    ag_generator *generator = NULL;
    ag_generation result    = AG_INIT(ag_generation);
    char         *prompt    = NULL;
    ag_status     status    = ag_tokenizer_decode(run->tokenizer, ids, n_ids, &prompt, NULL);
    if (status == AG_OK) status = ag_generator_create(run->model, run->tokenizer, &options, &generator);
    if (status == AG_OK) status = ag_generator_run(generator, ids, n_ids, &result);
    if (status == AG_OK) train_metrics_sample(&run->metrics, run->state.step, prompt, result.text);
    ag_generator_destroy(generator);
    ag_free(prompt);
    return status;
}

static ag_status sample(train_run *run) {
    const char *prompt = run->options.sample_prompt;
    size_t      n_ids  = 0;
    if (!prompt) {
        ag_status status = run->data.n_examples ? example_prompt(run, &n_ids) : AG_OK;
        return status == AG_OK ? generate(run, run->tokens, n_ids) : status;
    }
    int32_t  *ids;
    ag_status status = ag_tokenizer_encode(run->tokenizer, prompt, strlen(prompt), true, &ids, &n_ids);
    if (status != AG_OK) return status;
    status = generate(run, ids, n_ids);
    ag_free(ids);
    return status;
}

/* A sample is a nicety: if it fails, the run goes on without. */
void train_sample(train_run *run) {
    bool is_wanted = run->options.sample_prompt || run->state.step >= TRAIN_FIRST_VALIDATION;
    if (!is_wanted || run->rank || !run->options.sample_tokens || !isfinite(run->state.loss)) return;
    train_show_activity(run, "sampling");
    if (sample(run) != AG_OK) {
        train_say(run, "no samples will be taken: %s", ag_last_error());
        run->options.sample_tokens = 0;
    }
    train_show_activity(run, NULL);
}
