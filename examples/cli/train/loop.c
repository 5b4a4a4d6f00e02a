/* The training loop, and what it decides between steps. */
#include "machine.h"
#include "run.h"

#include <math.h>

enum {
    SAVE_SECONDS  = 600,
    TROUBLE_LIMIT = 20 /* bad steps, less good ones */
};

#define SLOW_DISK_BYTES_PER_S 300e6

double train_elapsed(const train_run *run) {
    return run->earlier_seconds + train_now() - run->started_at;
}

/* ---- Divergence. A run can be ruined while every number is still finite, so the loss is watched too. ----
 */

double train_loss_limit(const train_run *run) {
    double guessing = log((double)ag_model_vocab_size(run->model));
    return fmax(1.5 * run->state.lowest_smooth_loss, 0.75 * guessing);
}

static void watch(train_run *run, const ag_step_result *result) {
    train_state *state = &run->state;
    if (isfinite(result->loss)) {
        if (isnan(state->smooth_loss)) state->smooth_loss = result->loss;
        state->smooth_loss += 0.1 * (result->loss - state->smooth_loss);
        state->lowest_smooth_loss = fmin(state->lowest_smooth_loss, state->smooth_loss);
    }
    if (result->skipped || result->loss > train_loss_limit(run))
        state->trouble++;
    else if (state->trouble)
        state->trouble--;
    if (!state->trouble)
        state->calm_step = state->step - 1; /* a loss is that of the weights before the step */
}

/* ---- The schedule. ---- */

/* For the last checkpoint, the final validation and the model. */
static double closing_seconds(const train_run *run, double elapsed) {
    double window_seconds = elapsed / (double)(run->state.step * train_step_windows(run));
    double validation     = (double)train_final_val_windows(run) * window_seconds / 3; /* forward only */
    double saving         = (run->plan.checkpoint_bytes + run->plan.model_bytes) / SLOW_DISK_BYTES_PER_S;
    return fmin(validation + saving, run->options.budget_seconds / 4);
}

/* With --time, the share of the steps that is done follows the share of the time that is spent, so the
 * decay ends with the budget even if the machine's speed changes. */
static size_t planned_steps(const train_run *run) {
    size_t step = run->state.step, most = run->options.trainer.steps;
    if (run->options.budget_seconds == 0 || step == 0) return most;
    double elapsed = train_elapsed(run), usable = run->options.budget_seconds - closing_seconds(run, elapsed);
    return elapsed >= usable ? step : (size_t)fmin(ceil((double)step * usable / elapsed), (double)most);
}

/* A save waits for trouble to pass, since it would push a good checkpoint out. */
static bool is_save_due(const train_run *run) {
    size_t every = run->options.save_every;
    if (!run->options.keep || run->state.trouble) return false;
    return every ? run->state.step / every > run->saved_step / every
                 : train_now() - run->saved_at >= SAVE_SECONDS;
}

static ag_status decide(const train_run *run, train_decision *next) {
    *next = (train_decision){planned_steps(run), train_is_interrupted(), is_save_due(run)};
    return train_decide_together(run, next);
}

/* ---- Steps. ---- */

static void record(train_run *run, const ag_step_result *result) {
    train_state *state = &run->state;
    size_t       index = state->step++ - run->first_step;
    state->loss        = result->loss;
    run->has_advanced = run->has_unsaved_work = true;

    run->step_seconds[index % TRAIN_TIMED_STEPS] = (float)result->seconds;
    double weight = index < 2 ? 1 : fmax(1 / (double)index, 0.02); /* the first step also compiles */
    run->recent_seconds += weight * (result->seconds - run->recent_seconds);

    watch(run, result);
    train_metrics_step(&run->metrics, result, train_elapsed(run));
    if (result->skipped && result->loss_scale == 1)
        train_say(run, "step %zu was skipped: its gradient is not finite", state->step);
}

/* Step k takes windows [k n, (k + 1) n) of the seed's order, and each rank its own run of those. */
static ag_status take_step(train_run *run) {
    size_t n = train_step_windows(run), first = n * run->rank / run->n_ranks;
    size_t count = n * (run->rank + 1) / run->n_ranks - first;

    double         began  = train_now();
    ag_step_result result = AG_INIT(ag_step_result);
    ag_status      status = ag_dataset_train_windows(
             run->dataset, run->options.model.seed, run->state.step * n + first, count, run->tokens, run->targets);
    if (status == AG_OK) status = ag_trainer_step(run->trainer, count, run->tokens, run->targets, &result);
    if (status != AG_OK) return status;
    result.seconds = train_now() - began;
    record(run, &result);
    return AG_OK;
}

/* The last step is validated like the others if they were, so that it can be the best. */
static bool is_validation_due(const train_state *state) {
    bool ends_a_series = state->step == state->steps && state->validated_step;
    return state->step > state->validated_step && (state->step >= state->next_validation || ends_a_series);
}

ag_status train_loop(train_run *run) {
    train_state *state = &run->state;
    run->saved_at      = train_now();
    for (;;) {
        train_decision next;
        ag_status      status = decide(run, &next);
        if (status != AG_OK) return status;
        state->steps = next.steps;
        train_show_progress(run);
        if (state->trouble >= TROUBLE_LIMIT) return AG_ERR_DIVERGED;
        if (next.stop) return AG_ERR_CANCELLED;

        if (is_validation_due(state)) status = ag_exchange_agree(run->exchange, train_validate(run));
        if (status != AG_OK || state->step >= state->steps) return status;
        if (next.save) {
            status = ag_exchange_agree(run->exchange, train_save_checkpoint(run));
            if (status != AG_OK) return status;
            train_write_report(run, "running");
        }
        ag_trainer_set_steps(run->trainer, state->steps);
        if ((status = take_step(run)) != AG_OK) return status;
    }
}
