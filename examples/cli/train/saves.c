/* Saving, thinning out and resuming checkpoints. The last one that is known to be good is never deleted. */
#include "machine.h"
#include "run.h"
#include "units.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- Deleting. ---- */

/* Deletes the oldest checkpoints until at most `n_kept` are left and the disk has room for `needed_bytes`. */
static void thin_out(const train_run *run, size_t n_kept, double needed_bytes) {
    train_saves saves;
    train_list_checkpoints(run, &saves);
    for (size_t i = 0; i + 1 < saves.count; i++) {
        bool is_last_good =
            saves.steps[i] <= run->state.calm_step && saves.steps[i + 1] > run->state.calm_step;
        bool is_too_old = saves.count - i > n_kept;
        if (is_last_good || (!is_too_old && train_free_disk(run->out) >= needed_bytes)) continue;
        train_path path = train_checkpoint_path(run, saves.steps[i]);
        if (unlink(path.text) == 0 && !is_too_old)
            train_say(run, "the disk is nearly full: deleted %s", path.text);
    }
    free(saves.steps);
}

void train_thin_out(const train_run *run) {
    if (!run->rank) thin_out(run, run->options.keep, 0);
}

static void make_room(const train_run *run, double size_bytes) {
    thin_out(run, SIZE_MAX, 1.02 * size_bytes + 65536); /* with the header and the small files */
}

void train_roll_back(train_run *run) {
    if (run->rank) return;
    train_saves saves;
    train_list_checkpoints(run, &saves);
    for (; saves.count && saves.steps[saves.count - 1] > run->state.calm_step; saves.count--) {
        if (saves.count == 1 && saves.steps[0] <= run->first_step) break; /* all that the user had */
        unlink(train_checkpoint_path(run, saves.steps[saves.count - 1]).text);
    }
    run->saved_step = saves.count ? saves.steps[saves.count - 1] : 0;
    free(saves.steps);
}

/* ---- Saving. ---- */

static ag_status write_checkpoint(train_run *run) {
    train_state *state = &run->state;
    if (state->step > run->first_step)
        train_metrics_timings(&run->metrics, state->step, run->trainer, state->step - run->first_step);
    state->seconds       = train_elapsed(run);
    state->metrics_bytes = train_metrics_sync(&run->metrics);
    char *note           = train_write_note(run);
    if (!note) {
        train_say(run, "out of memory");
        return AG_ERR_MEMORY;
    }
    make_room(run, run->plan.checkpoint_bytes);
    ag_status status = ag_checkpoint_save(run->trainer, train_checkpoint_path(run, state->step).text, note);
    free(note);
    if (status == AG_OK)
        train_thin_out(run);
    else
        train_say(run, "%s", ag_last_error());
    return status;
}

ag_status train_save_checkpoint(train_run *run) {
    train_show_activity(run, "saving a checkpoint");
    ag_status status        = run->rank ? AG_OK : write_checkpoint(run);
    run->has_failed_to_save = status != AG_OK;
    if (status == AG_OK) {
        run->saved_at         = train_now();
        run->saved_step       = run->state.step;
        run->has_unsaved_work = false;
    }
    train_show_activity(run, NULL);
    return status;
}

/* The weights go last, so that a folder that has them is whole. */
ag_status train_save_model(train_run *run, const char *folder) {
    if (run->rank) return AG_OK;
    train_show_activity(run, "saving the model");
    make_room(run, run->plan.model_bytes);
    ag_status status = ag_tokenizer_save(run->tokenizer, folder);
    if (status == AG_OK) status = ag_model_save(run->model, folder);
    train_show_activity(run, NULL);
    return status;
}

/* ---- Resuming. ---- */

typedef enum attempt { LOADED, DAMAGED, REFUSED } attempt;

static attempt report(const train_run *run, ag_status status) {
    if (status == AG_OK) return LOADED;
    train_say(run, "%s%s", status == AG_ERR_FILE ? "" : "cannot resume: ", ag_last_error());
    return status == AG_ERR_FILE ? DAMAGED : REFUSED;
}

static attempt load_with_note(train_run *run, const char *path, const char *note) {
    train_state state;
    if (!train_read_note(note, &state)) {
        cli_fail("cannot resume: %s was not written by \"anegrad train\"", path);
        return REFUSED;
    }
    if (state.step > run->options.trainer.steps) {
        cli_fail("cannot resume %s: it is at step %zu, past --steps %zu", run->out, state.step,
                 run->options.trainer.steps);
        return REFUSED;
    }
    attempt outcome = report(run, ag_checkpoint_load(run->trainer, path));
    if (outcome != LOADED) return outcome;
    if (train_compare_note(run, note) != CLI_DONE) return REFUSED;
    run->state           = state;
    run->earlier_seconds = state.seconds;
    run->first_step = run->saved_step = state.step;
    return LOADED;
}

static attempt load(train_run *run, size_t step) {
    train_path path = train_checkpoint_path(run, step);
    char      *note;
    attempt    outcome = report(run, ag_checkpoint_read_note(path.text, &note));
    if (outcome == LOADED) outcome = load_with_note(run, path.text, note);
    ag_free(note);
    return outcome;
}

/* It is kept for the user to look at, under a name that is not counted among the checkpoints. */
static void set_aside(const train_run *run, size_t step) {
    train_path path = train_checkpoint_path(run, step);
    char       new_path[PATH_MAX + 16];
    snprintf(new_path, sizeof new_path, "%s.damaged", path.text);
    if (rename(path.text, new_path) == 0)
        train_say(run, "falling back to an earlier checkpoint; see %s", new_path);
}

int train_resume(train_run *run) {
    train_saves saves;
    if (train_list_checkpoints(run, &saves) != CLI_DONE) return CLI_FAILED;
    attempt outcome = saves.count ? DAMAGED : LOADED;
    size_t  n_left  = saves.count;
    while (outcome == DAMAGED && n_left)
        outcome = load(run, saves.steps[--n_left]);
    for (size_t i = n_left + 1; outcome == LOADED && i < saves.count; i++)
        set_aside(run, saves.steps[i]);
    free(saves.steps);

    if (outcome == DAMAGED)
        return cli_fail("cannot resume %s: every checkpoint is damaged; choose another --out to start again",
                        run->out);
    if (outcome == REFUSED) return CLI_FAILED;
    if (saves.count)
        train_say(run, "resuming from step %zu", run->state.step);
    else
        train_say(run, "%s has no checkpoint yet, so the run starts at step 0", run->out);
    return CLI_DONE;
}
