/* Takes a run from its start to its end: a model, or a checkpoint and a reason. */
#include "run/run.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- Beginning ---- */

static ag_status open_trainer(ag_run *run) {
    size_t n_tokens = run->settings.step_windows * run->settings.trainer.seq;
    run->tokens     = calloc(n_tokens, sizeof *run->tokens);
    run->targets    = calloc(n_tokens, sizeof *run->targets);
    if (!run->tokens || !run->targets) return AG__NO_MEMORY();
    if (!run->settings.trainer.steps) return ag__model_prepare(run->model);
    return ag_trainer_create(run->model, &run->settings.trainer, &run->trainer);
}

/* Finds out now, and not after the last step. */
static ag_status check_trace_path(const char *path) {
    if (!path) return AG_OK;
    bool existed    = access(path, F_OK) == 0;
    int  descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (descriptor < 0) return AG__FILE_ERROR(path, "write", errno);
    close(descriptor);
    if (!existed) unlink(path);
    return AG_OK;
}

static ag_status prepare(ag_run *run) {
    AG__TRY(open_trainer(run));
    if (run->rank) return AG_OK;
    AG__TRY(ag__run_folder_make(&run->folder));
    AG__TRY(check_trace_path(run->settings.trace));
    return ag__run_restore(run);
}

/* Gives every rank the weights and the state of rank 0. */
static ag_status share_state(ag_run *run) {
    if (run->trainer) AG__TRY(ag_trainer_join(run->trainer, run->exchange));
    AG__TRY(run->exchange->broadcast(run->exchange->user, &run->state, sizeof run->state, 0));
    run->first_step = run->state.step;

    size_t n_windows = run->settings.step_windows, fewest = n_windows / run->n_ranks;
    if (n_windows % run->n_ranks == 0)
        ag__notice(&run->log, "%zu ranks share each step's %zu windows", run->n_ranks, n_windows);
    else
        ag__notice(
            &run->log,
            "%zu ranks take %zu or %zu windows of each step; a --batch that is a multiple of %zu is faster",
            run->n_ranks, fewest, fewest + 1, run->n_ranks);
    return AG_OK;
}

static ag_status begin(ag_run *run) {
    AG__TRY(ag__run_agree(run, prepare(run)));
    if (run->exchange) AG__TRY(share_state(run));
    if (run->trainer && !run->rank) ag__run_check_turn_end(run);
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_BEGAN});
    return AG_OK;
}

/* ---- Ending early ---- */

/* The thread's message, kept while other calls are made. */
typedef struct failure {
    ag_status status;
    char      message[AG__MESSAGE_BYTES];
} failure;

static failure keep_failure(ag_status status) {
    failure kept = {.status = status};
    snprintf(kept.message, sizeof kept.message, "%s", ag_last_error());
    return kept;
}

static ag_status end_diverged(ag_run *run) {
    const ag__run_state *state      = &run->state;
    char                 cause[128] = "the loss or its gradient is no longer finite, or is far too large";
    ag__run_roll_back(run);
    ag__run_write_report(run, "diverged");
    if (!state->step)
        return AG__FAIL(AG_ERR_DIVERGED, "the model's held-out loss is not finite before any training");
    if (state->loss > ag__run_loss_limit(run))
        snprintf(cause, sizeof cause, "the loss rose from %s to %s",
                 ag__loss_text(state->lowest_smooth_loss).text, ag__loss_text(state->loss).text);
    if (run->saves.checkpoint_step)
        return AG__FAIL(AG_ERR_DIVERGED,
                        "training diverged by step %zu: %s. The checkpoint of step %zu is from before that: "
                        "--resume with a lower --lr",
                        state->step, cause, run->saves.checkpoint_step);
    return AG__FAIL(
        AG_ERR_DIVERGED,
        "training diverged by step %zu: %s. There is no checkpoint from before that: --resume with "
        "a lower --lr starts again",
        state->step, cause);
}

/* Saves a checkpoint to resume from, then a model to use meanwhile. Returns the checkpoint's status. Weights
 * that have been taking bad steps replace no model. */
static ag_status save_work(ag_run *run, bool wants_model) {
    ag__run_state *state = &run->state;
    if (!run->trainer || !state->step || run->saves.are_forbidden || ag__run_check_files(run) != AG_OK)
        return AG_OK;
    bool has_model = ag__run_folder_has_weights(&run->folder);
    wants_model &= !has_model || (!state->bad_steps && (run->has_advanced || state->has_interim_model));
    if (wants_model && !state->has_interim_model)
        state->has_interim_model = run->saves.has_unsaved_work = true;

    bool    can_save = run->saves.has_unsaved_work && !run->saves.has_failed;
    failure saving   = keep_failure(can_save ? ag__run_save_checkpoint(run) : AG_OK);
    if (wants_model && saving.status != AG_ERR_DIVERGED && !run->saves.are_forbidden &&
        ag__run_save_model(run) != AG_OK)
        ag__notice(&run->log, "the model of step %zu was not saved: %s", state->step, ag_last_error());
    return AG__FAIL(saving.status, "%s", saving.message);
}

static ag_status end_early(ag_run *run, ag_status status) {
    failure reason = keep_failure(status);
    if (status == AG_ERR_DIVERGED) return end_diverged(run);
    bool    restarts = status == AG_ERR_RESTART && run->has_advanced;
    failure saving   = keep_failure(save_work(run, !restarts || run->exchange));
    if (saving.status == AG_ERR_DIVERGED) return end_diverged(run);
    if (restarts && saving.status == AG_OK) return AG__FAIL(AG_ERR_RESTART, "%s", reason.message);

    bool is_interrupted = status == AG_ERR_CANCELLED && saving.status == AG_OK;
    ag__run_write_report(run, is_interrupted ? "interrupted" : "failed");
    if (is_interrupted) return AG__FAIL(AG_ERR_CANCELLED, "interrupted at step %zu", run->state.step);
    if (saving.status != AG_OK && status != AG_ERR_CANCELLED) ag__notice(&run->log, "%s", reason.message);
    if (saving.status != AG_OK) return AG__FAIL(saving.status, "%s", saving.message);
    if (status != AG_ERR_RESTART) return AG__FAIL(status, "%s", reason.message);
    return AG__FAIL(AG_ERR_DEVICE,
                    "%s; a restart would not help: this process has done no work since it started",
                    reason.message);
}

/* ---- Finishing. The model is saved before anything that takes long. ---- */

static ag_status save_last_checkpoint(ag_run *run) {
    size_t n_steps = run->state.step - run->first_step;
    if (run->settings.keep && run->saves.has_unsaved_work) {
        size_t had_interim_model     = run->state.has_interim_model;
        bool   has_room              = ag__run_make_room_for_checkpoint(run);
        run->state.has_interim_model = false;
        ag_status status             = has_room ? ag__run_save_checkpoint(run) : AG_OK;
        run->state.has_interim_model = had_interim_model;
        if (has_room) return status;
        ag__notice(&run->log,
                   "%s: the disk has no room for a last checkpoint, which a longer run would go on from",
                   run->folder.path);
    }
    if (n_steps) ag__metrics_add_timings(&run->metrics, run->state.step, run->trainer, n_steps);
    return AG_OK;
}

/* Saves what the trainer has, then frees it, so that the rest of the run stays below the steps' peak memory.
 * A checkpoint that cannot be written is no reason to lose the model: that failure waits in *postponed. */
static ag_status close_trainer(ag_run *run, failure *postponed) {
    *postponed = keep_failure(save_last_checkpoint(run));
    if (postponed->status == AG_ERR_DIVERGED || run->saves.are_forbidden) return postponed->status;
    if (run->settings.trace && run->state.step > run->first_step && !run->rank &&
        ag_trainer_write_trace(run->trainer, run->settings.trace) != AG_OK)
        ag__notice(&run->log, "%s", ag_last_error());
    ag_trainer_destroy(run->trainer);
    run->trainer = NULL;
    return AG_OK;
}

/* A run whose last steps are bad has none left to recover in. One odd batch is not enough to say so. */
static bool ends_ruined(ag_run *run) {
    const ag__run_state *state = &run->state;
    double               limit = ag__run_loss_limit(run), loss = state->loss;
    ag_status status = run->data.n_val_windows ? ag__run_spot_check(run, &loss) : AG_ERR_UNAVAILABLE;
    if (status != AG_OK) loss = state->step ? state->loss : 0;
    return status == AG_ERR_DIVERGED || !isfinite(loss) || (state->bad_steps && state->smooth_loss > limit) ||
           (status == AG_OK && state->bad_steps > 1 && loss > limit);
}

static ag_status end_unvalidated(ag_run *run, ag_status status) {
    failure reason = keep_failure(status);
    if (status == AG_ERR_RESTART && run->has_advanced && !run->saves.has_unsaved_work) return status;
    ag__run_write_report(run, "finished");
    if (status == AG_ERR_CANCELLED)
        return AG__FAIL(status, "interrupted in the final validation, after the last step");
    return AG__FAIL(status == AG_ERR_RESTART ? AG_ERR_DEVICE : status,
                    "the model is saved without validation: %s", reason.message);
}

static ag_status finish(ag_run *run) {
    failure   postponed;
    ag_status status = ag__run_agree(run, close_trainer(run, &postponed));
    if (status == AG_OK && ends_ruined(run)) status = AG_ERR_DIVERGED;
    if (status == AG_OK) status = ag__run_agree(run, ag__run_save_model(run));
    if (status != AG_OK) return end_early(run, status);
    run->state.last_good_step = run->state.step;
    ag__run_rotate_checkpoints(run);

    status = ag__run_validate_final(run);
    if (status != AG_OK) return end_unvalidated(run, status);
    if (run->state.step) ag__run_answer(run);
    ag__run_sample(run);
    ag__run_write_report(run, "finished");
    if (postponed.status == AG_OK) return AG_OK;
    return AG__FAIL(postponed.status, "the model is saved, but its checkpoint is not: %s", postponed.message);
}

ag_status ag_run_train(ag_run *run) {
    if (!run) return AG__FAIL(AG_ERR_INVALID, "ag_run_train: the run is NULL");
    if (run->settings.dry_run) return AG__FAIL(AG_ERR_INVALID, "a dry run cannot train");
    if (run->was_started)
        return AG__FAIL(AG_ERR_INVALID, "a run trains only once: create another, with resume, to go on");
    run->was_started = true;
    ag_status status = begin(run);
    if (status == AG_OK) {
        status = ag__run_validate_initial(run);
        if (status == AG_OK) status = ag__run_loop(run);
        status = status == AG_OK ? finish(run) : end_early(run, status);
    }
    failure outcome = keep_failure(status);
    ag__run_write_card(run);
    if (run->metrics.has_failed)
        ag__notice(&run->log, "%s is incomplete: some lines could not be written",
                   ag__run_path(&run->folder, AG__RUN_METRICS).text);
    ag_trainer_destroy(run->trainer);
    run->trainer = NULL;
    return status == AG_OK ? AG_OK : AG__FAIL(status, "%s", outcome.message);
}
