/* The training loop, and what it decides between steps. */
#include "run/run.h"

#include "run/dpo.h"
#include "train/trainer.h"

#include <math.h>

enum { BAD_STEP_LIMIT = 20 };

/* ---- Divergence. A run can be ruined while every number is finite, so the loss is watched too. ---- */

double ag__run_loss_limit(const ag_run *run) {
    double guessing = log((double)ag_model_vocab_size(run->model));
    return fmax(1.5 * run->state.lowest_smooth_loss, 0.75 * guessing);
}

static void watch_loss(ag_run *run, const ag_step_result *result) {
    ag__run_state *state = &run->state;
    if (isfinite(result->loss)) {
        if (isnan(state->smooth_loss)) state->smooth_loss = result->loss;
        state->smooth_loss += 0.1 * (result->loss - state->smooth_loss);
        state->lowest_smooth_loss = fmin(state->lowest_smooth_loss, state->smooth_loss);
    }
    if (result->skipped || result->loss > ag__run_loss_limit(run))
        state->bad_steps++;
    else if (state->bad_steps)
        state->bad_steps--;
    /* A step's loss is that of the weights before it. */
    if (!state->bad_steps) state->last_good_step = state->step - 1;
}

/* ---- Steps ---- */

static void record_speed(ag__run_speed *speed, size_t index, double seconds, double n_tokens) {
    double weight = index < 2 ? 1 : fmax(1 / (double)index, 0.02); /* the first step also compiles */
    speed->recent_seconds += weight * (seconds - speed->recent_seconds);
    speed->step_seconds[index % AG__RUN_TIMED_STEPS] = (float)seconds;
    speed->steps_differ |= speed->total_tokens != (double)index * n_tokens;
    speed->total_seconds += seconds;
    speed->total_tokens += n_tokens;
}

static void record(ag_run *run, const ag_step_result *result) {
    ag__run_state *state = &run->state;
    record_speed(&run->speed, state->step - run->first_step, result->seconds, (double)result->n_tokens);
    state->step++;
    state->loss       = result->loss;
    run->has_advanced = run->saves.has_unsaved_work = true;
    watch_loss(run, result);
    ag__metrics_add_step(&run->metrics, result, ag__run_elapsed(run));
    if (result->skipped && result->loss_scale == 1)
        ag__notice(&run->log, "step %zu was skipped: its gradient is not finite", state->step);
    ag__run_fit_schedule(run);
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_STEPPED, .result = result});
}

static ag_status cross_entropy_step(ag_run *run, uint64_t first, size_t count, ag_step_result *result) {
    AG__TRY(
        ag_dataset_train_windows(run->dataset, run->settings.seed, first, count, run->tokens, run->targets));
    return ag_trainer_step(run->trainer, count, run->tokens, run->targets, result);
}

/* Step k takes windows [k n, (k + 1) n) of the seed's order, and each rank its own run of those. */
static ag_status take_step(ag_run *run) {
    size_t n = run->settings.step_windows, first = n * run->rank / run->n_ranks;
    size_t count = n * (run->rank + 1) / run->n_ranks - first;

    ag_trainer_set_steps(run->trainer, run->state.steps);
    run->trainer->options.warmup = (int64_t)run->state.warmup;
    run->activity                = "training";
    double         began         = ag__awake_seconds();
    ag_step_result result        = AG_INIT(ag_step_result);
    first += run->state.step * n;
    AG__TRY(run->settings.dpo_beta > 0 ? ag__dpo_step(run, first, count, &result)
                                       : cross_entropy_step(run, first, count, &result));
    result.seconds = ag__awake_seconds() - began;
    record(run, &result);
    return AG_OK;
}

/* ---- Between steps ---- */

/* A checkpoint waits while steps are bad, since it would push a good one out. */
static bool is_checkpoint_due(const ag_run *run) {
    size_t every = run->settings.save_every;
    if (!run->settings.keep || run->state.bad_steps) return false;
    return every ? run->state.step / every > run->saves.checkpoint_step / every
                 : ag__awake_seconds() - run->saves.checkpoint_at >= AG__RUN_SAVE_SECONDS;
}

/* Ranks must agree on whatever depends on a clock, a signal or a file. Any rank may stop the run, and rank 0
 * decides the rest. */
static ag_status decide(ag_run *run, bool *saves) {
    ag_status files = ag__run_check_files(run);
    *saves          = is_checkpoint_due(run);
    if (!run->exchange) return files;
    double leads   = run->rank == 0;
    double votes[] = {leads * (double)run->state.steps, leads * (double)run->state.warmup, leads * *saves,
                      run->wants_to_stop, files != AG_OK};
    AG__TRY(run->exchange->combine(run->exchange->user, votes, AG__COUNT(votes), AG_MAX));
    run->state.steps         = (size_t)votes[0];
    run->state.warmup        = (size_t)votes[1];
    *saves                   = votes[2] != 0;
    run->wants_to_stop       = votes[3] != 0;
    run->saves.are_forbidden = votes[4] != 0;
    return run->saves.are_forbidden ? ag__run_agree(run, files) : AG_OK;
}

/* The last step is validated like the others if they were, so that it can be the best. */
static bool is_validation_due(const ag__run_state *state) {
    bool ends_a_series = state->step == state->steps && state->validated_step;
    return state->step > state->validated_step && (state->step >= state->next_validation || ends_a_series);
}

/* The disk was not checked for checkpoints that fall due by the clock, so one with no room is left out. */
static ag_status save_regularly(ag_run *run) {
    if (!run->settings.save_every && !ag__run_make_room_for_checkpoint(run)) {
        ag__notice(&run->log,
                   "%s: the disk has no room for a checkpoint of step %zu, so the run goes on without",
                   run->folder.path, run->state.step);
        run->saves.checkpoint_at = ag__awake_seconds();
        return AG_OK;
    }
    AG__TRY(ag__run_save_checkpoint(run));
    if (run->state.has_interim_model && ag__run_save_model(run) != AG_OK)
        ag__notice(&run->log, "the model of step %zu was not saved: %s", run->state.step, ag_last_error());
    ag__run_write_report(run, "running");
    return AG_OK;
}

ag_status ag__run_loop(ag_run *run) {
    ag__run_state *state     = &run->state;
    run->saves.checkpoint_at = ag__awake_seconds();
    ag__run_fit_schedule(run);
    for (;;) {
        bool saves;
        AG__TRY(decide(run, &saves));
        if (state->bad_steps >= BAD_STEP_LIMIT) return AG_ERR_DIVERGED;
        if (run->wants_to_stop) return AG_ERR_CANCELLED;

        if (is_validation_due(state)) AG__TRY(ag__run_agree(run, ag__run_validate(run)));
        if (state->step >= state->steps) return AG_OK;
        if (saves) AG__TRY(ag__run_agree(run, save_regularly(run)));
        AG__TRY(take_step(run));
    }
}
