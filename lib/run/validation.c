/* Held-out loss, samples and the best model. Which windows are scored, and at which steps, depends only on
 * the settings and the step: in fp16 scoring can change the range scaling, and so the steps after it. */
#include "run/run.h"

#include <anegrad/text.h>

#include "run/dpo.h"

#include <math.h>
#include <string.h>

enum { VALIDATIONS_IN_A_RUN = 50, VALIDATION_TOKENS = 256 };

/* A final validation may always cost this much: about five minutes on two cores. */
#define AFFORDABLE_FLOPS 2e14

static size_t at_most_all(const ag_run *run, double n_windows) {
    return n_windows < (double)run->data.n_val_windows ? (size_t)n_windows : run->data.n_val_windows;
}

/* Always the same few, so that the losses can be compared. They cost about as much as three steps. */
static size_t sample_windows(const ag_run *run) {
    return at_most_all(run, fmax(32, 8 * (double)run->settings.step_windows));
}

/* All, unless that would add over a quarter to the training's arithmetic, or a tenth to a time budget. */
size_t ag__run_final_val_windows(const ag_run *run) {
    const ag__run_settings *settings = &run->settings;
    if (settings->val_windows) return at_most_all(run, (double)settings->val_windows);
    double as_costly = 3 * (double)run->state.step * (double)settings->step_windows; /* forward is a third */
    if (settings->budget_seconds > 0) return at_most_all(run, fmax(as_costly / 10, 1));
    return at_most_all(run, fmax(fmax(as_costly / 4, 3 * AFFORDABLE_FLOPS / run->plan.window_flops), 1));
}

/* Just wide enough to run well, since its activations stay in memory beside the trainer's. */
size_t ag__run_val_batch(const ag_run *run) {
    const ag_trainer_options *trainer = &run->settings.trainer;
    return ag__min(ag__ceil_div(VALIDATION_TOKENS, trainer->seq), trainer->batch);
}

static ag_status score(ag_run *run, size_t n_windows, ag__run_score *out) {
    ag_evaluate_options options = AG_INIT(ag_evaluate_options);
    options.batch               = ag__run_val_batch(run);
    options.max_windows         = n_windows;
    options.exchange            = run->exchange;
    options.should_stop         = ag__run_should_stop;
    options.should_stop_user    = run;
    run->activity               = "validating";
    *out                        = (ag__run_score){.loss = NAN, .preference_accuracy = NAN};
    ag_status status            = run->settings.dpo_beta > 0 ? ag__dpo_evaluate(run, n_windows, out)
                                                             : ag_model_evaluate(run->model, run->dataset, &options,
                                                                                 &out->loss, &out->n_tokens);
    if (status == AG_ERR_FILE) run->saves.are_forbidden = true; /* a mapped input has changed */
    return status == AG_OK ? ag__run_agree(run, ag__run_check_files(run)) : status;
}

/* A best validation is on the disk before its model is, so a resumed run can tell that best/ was replaced. */
static ag_status score_and_keep_best(ag_run *run) {
    ag__run_state *state = &run->state;
    ag__run_score  sample;
    AG__TRY(score(run, sample_windows(run), &sample));
    run->preference_accuracy = sample.preference_accuracy;
    double    loss           = sample.loss;
    bool      is_best        = isfinite(loss) && !(loss >= state->best_loss);
    ag_status logging        = ag__metrics_add_validation(&run->metrics, state->step, &sample,
                                                   is_best ? AG__BEST_VALIDATION : AG__VALIDATION);
    if (is_best) AG__TRY(logging);
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_VALIDATED, .name = "val_loss", .value = loss});
    if (!is_best) return AG_OK;
    AG__TRY(ag__run_check_files(run));
    ag__metrics_sync(&run->metrics);
    AG__TRY(ag__run_save_best(run));
    state->best_loss = loss;
    state->best_step = state->step;
    return AG_OK;
}

ag_status ag__run_validate(ag_run *run) {
    ag__run_state *state = &run->state;
    if (run->data.n_val_windows) AG__TRY(score_and_keep_best(run));
    size_t interval = run->settings.eval_every;
    if (!interval) interval = ag__max(state->steps / VALIDATIONS_IN_A_RUN, AG__RUN_FIRST_VALIDATION);
    state->validated_step  = state->step;
    state->next_validation = state->step + interval;
    run->has_advanced = run->saves.has_unsaved_work = true;
    if (state->step < state->steps) ag__run_sample(run); /* the last one waits until the model is saved */
    ag__run_write_report(run, "running");
    return AG_OK;
}

ag_status ag__run_validate_initial(ag_run *run) {
    if (!run->settings.compares || run->state.step || !run->settings.trainer.steps ||
        !run->data.n_val_windows)
        return AG_OK;
    ag__run_score all;
    AG__TRY(score(run, ag__run_final_val_windows(run), &all));
    ag__metrics_add_validation(&run->metrics, 0, &all, AG__INITIAL_VALIDATION);
    ag__run_send(run,
                 (ag_run_event){.kind = AG_RUN_VALIDATED, .name = "initial_val_loss", .value = all.loss});
    ag__run_answer(run);
    return AG_OK;
}

/* One batch shows weights that overflow. It takes the whole sample to tell a loss that is merely too high. */
ag_status ag__run_spot_check(ag_run *run, double *loss) {
    size_t        n_windows = run->state.bad_steps > 1 ? sample_windows(run) : ag__run_val_batch(run);
    ag__run_score spot;
    AG__TRY(score(run, n_windows, &spot));
    *loss = spot.loss;
    return AG_OK;
}

ag_status ag__run_validate_final(ag_run *run) {
    size_t        n_windows = ag__run_final_val_windows(run);
    ag__run_score all;
    if (!n_windows) return AG_OK;
    if (n_windows < run->data.n_val_windows && !run->settings.val_windows)
        ag__notice(&run->log,
                   "to save time, val_loss is over %s of the %s held-out windows; --val-windows 0 scores all",
                   ag__count_text((double)n_windows).text,
                   ag__count_text((double)run->data.n_val_windows).text);
    AG__TRY(score(run, n_windows, &all));
    if (!isfinite(all.loss))
        return AG__FAIL(AG_ERR_DIVERGED, "its loss on some of the held-out data is not finite");
    run->val_loss            = all.loss;
    run->val_tokens          = all.n_tokens;
    run->preference_accuracy = all.preference_accuracy;
    ag__metrics_add_validation(&run->metrics, run->state.step, &all, AG__FINAL_VALIDATION);
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_VALIDATED, .name = "final_val_loss", .value = all.loss});
    return AG_OK;
}

/* ---- Samples ---- */

/* The tokens of an example, held out if any is, up to its first reply. They are left in run->tokens. */
static ag_status example_prompt(ag_run *run, size_t *n_ids) {
    AG__TRY(run->data.n_val_windows
                ? ag_dataset_val_windows(run->dataset, 0, 1, run->tokens, run->targets)
                : ag_dataset_train_windows(run->dataset, 0, 0, 1, run->tokens, run->targets));
    for (*n_ids = 1; *n_ids < run->settings.trainer.seq && run->targets[*n_ids - 1] == AG_NO_TARGET;)
        ++*n_ids;
    return AG_OK;
}

static ag_status generate(ag_run *run, const int32_t *ids, size_t n_ids) {
    ag_generator_options options = AG_INIT(ag_generator_options);
    options.max_tokens           = run->settings.sample_tokens;
    options.temperature          = 0.8;
    options.top_k                = 40;
    options.seed                 = run->settings.seed + run->state.step;
    options.should_stop          = ag__run_should_stop;
    options.should_stop_user     = run;

    ag_generator *generator = NULL;
    ag_generation result    = AG_INIT(ag_generation);
    char         *prompt    = NULL;
    ag_status     status    = ag_tokenizer_decode(run->tokenizer, ids, n_ids, &prompt, NULL);
    if (status == AG_OK) status = ag_generator_create(run->model, run->tokenizer, &options, &generator);
    if (status == AG_OK) status = ag_generator_run(generator, ids, n_ids, &result);
    if (status == AG_OK && !run->wants_to_stop) {
        ag__metrics_add_sample(&run->metrics, run->state.step, prompt, result.text);
        ag__run_send(run, (ag_run_event){.kind = AG_RUN_SAMPLED, .prompt = prompt, .text = result.text});
    }
    ag_generator_destroy(generator);
    ag_free(prompt);
    return status;
}

static ag_status sample(ag_run *run) {
    const char *prompt = run->settings.sample_prompt;
    size_t      n_ids  = 0;
    if (!prompt) {
        if (run->data.n_examples) AG__TRY(example_prompt(run, &n_ids));
        return generate(run, run->tokens, n_ids);
    }
    int32_t *ids;
    AG__TRY(ag_tokenizer_encode(run->tokenizer, prompt, strlen(prompt), true, &ids, &n_ids));
    ag_status status = generate(run, ids, n_ids);
    ag_free(ids);
    return status;
}

/* A sample is optional: if it fails, the run goes on without. */
void ag__run_sample(ag_run *run) {
    bool is_wanted = run->settings.sample_prompt || run->state.step >= AG__RUN_FIRST_VALIDATION;
    if (!is_wanted || run->rank || !run->settings.sample_tokens || !isfinite(run->state.loss)) return;
    ag__run_work_on(run, "sampling");
    if (run->wants_to_stop || sample(run) == AG_OK || run->wants_to_stop) return;
    ag__notice(&run->log, "no samples will be taken: %s", ag_last_error());
    run->settings.sample_tokens = 0;
}
