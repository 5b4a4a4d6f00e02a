/* Brings a run and its folder to the step that it goes on from: the newest intact checkpoint, or step 0. */
#include "run/run.h"

#include "base/file.h"
#include "base/folder_save.h"
#include "train/checkpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static ag_status read_metadata(const char *path, cJSON **json, ag__run_origin *origin) {
    char *text;
    *json = NULL;
    AG__TRY(ag_checkpoint_read_note(path, &text));
    ag_status status = ag__run_read_metadata(text, json, origin);
    ag_free(text);
    return status == AG_ERR_INVALID ? AG__FAIL(status, "%s was not written by a run", path) : status;
}

ag_status ag__run_find_origin(const ag_run *run, ag__run_origin *origin) {
    if (!run->settings.resume) return AG_OK;
    ag__step_list steps;
    AG__TRY(ag__run_list_checkpoints(&run->folder, &steps));
    ag_status status = AG_ERR_FILE;
    for (size_t i = steps.count; i-- > 0 && status != AG_OK && status != AG_ERR_MEMORY;) {
        ag__path path = ag__run_checkpoint_path(&run->folder, steps.items[i]);
        cJSON   *json;
        status = read_metadata(path.text, &json, origin);
        cJSON_Delete(json);
        if (status == AG_OK && run->model->was_untied)
            status = ag__checkpoint_is_tied(path.text, &origin->ignores_stored_head);
    }
    free(steps.items);
    origin->has_checkpoint = steps.count > 0;
    return status == AG_ERR_MEMORY ? status : AG_OK; /* loading reports what is wrong with them */
}

/* ---- Loading ---- */

static void adopt_state(ag_run *run, const ag__run_state *saved) {
    size_t warmup = run->state.warmup;
    run->state    = *saved;
    if (!run->settings.fits_warmup) run->state.warmup = warmup;
    if (run->settings.eval_every)
        run->state.next_validation = saved->validated_step + run->settings.eval_every;
    run->speed.earlier_seconds = saved->seconds;
    run->first_step = run->saves.checkpoint_step = saved->step;
    run->saves.checkpoint                        = ag__run_checkpoint_path(&run->folder, saved->step);
}

static ag_status load(ag_run *run, const char *path) {
    cJSON         *json;
    ag__run_origin saved  = {0};
    ag_status      status = read_metadata(path, &json, &saved);
    if (status == AG_OK && saved.state.step > run->settings.trainer.steps)
        status = AG__FAIL(AG_ERR_INVALID, "it is at step %zu, past --steps %zu", saved.state.step,
                          run->settings.trainer.steps);
    if (status == AG_OK) status = ag__run_refuse_changes(run, json);
    if (status == AG_OK) status = ag_checkpoint_load(run->trainer, path);
    if (status == AG_OK) {
        ag__run_log_recipe_changes(run, json);
        adopt_state(run, &saved.state);
    }
    cJSON_Delete(json);
    return status;
}

/* A file is damaged only if all of its bytes can be had, and are wrong. Otherwise this gives the real error,
 * such as a missing permission or a failing disk. */
static ag_status check_readable(const char *path) {
    ag__mapping mapping;
    AG__TRY(ag__file_map(path, &mapping));
    ag__file_unmap(&mapping);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return AG__FILE_ERROR(path, "open", errno);
    char    piece[65536];
    ssize_t length;
    do
        length = read(descriptor, piece, sizeof piece);
    while (length > 0 || (length < 0 && errno == EINTR));
    int number = errno;
    close(descriptor);
    return length == 0 ? AG_OK : AG__FILE_ERROR(path, "read", number);
}

/* *is_damaged tells a checkpoint to fall back from apart from a reason to stop. */
static ag_status try_checkpoint(ag_run *run, size_t step, bool *is_damaged) {
    ag__path  path   = ag__run_checkpoint_path(&run->folder, step);
    ag_status status = load(run, path.text);
    *is_damaged      = false;
    if (status == AG_ERR_FILE) {
        char damage[AG__MESSAGE_BYTES];
        snprintf(damage, sizeof damage, "%s", ag_last_error());
        *is_damaged = check_readable(path.text) == AG_OK;
        if (*is_damaged) ag__notice(&run->log, "%s", damage);
    }
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "cannot resume %s", run->folder.path);
}

/* It is kept for the user to look at, under a name that is not counted among the checkpoints. */
static void set_aside(const ag_run *run, size_t step) {
    ag__path path = ag__run_checkpoint_path(&run->folder, step);
    char     new_path[PATH_MAX + 16];
    snprintf(new_path, sizeof new_path, "%s.damaged", path.text);
    if (rename(path.text, new_path) == 0)
        ag__notice(&run->log, "falling back to an earlier checkpoint; see %s", new_path);
}

static ag_status load_newest(ag_run *run) {
    ag__step_list steps;
    AG__TRY(ag__run_list_checkpoints(&run->folder, &steps));
    ag_status status     = AG_OK;
    bool      is_damaged = steps.count > 0;
    size_t    n_left     = steps.count;
    while (is_damaged && n_left)
        status = try_checkpoint(run, steps.items[--n_left], &is_damaged);
    for (size_t i = n_left + 1; status == AG_OK && i < steps.count; i++)
        set_aside(run, steps.items[i]);
    free(steps.items);

    if (is_damaged)
        return AG__FAIL(AG_ERR_FILE,
                        "cannot resume %s: every checkpoint is damaged; choose another --out to start again",
                        run->folder.path);
    AG__TRY(status);
    if (steps.count)
        ag__notice(&run->log, "resuming from step %zu", run->state.step);
    else
        ag__notice(&run->log, "%s has no checkpoint yet, so the run starts at step 0", run->folder.path);
    return AG_OK;
}

/* ---- What the lost steps left behind ---- */

/* best/ is saved between checkpoints, so it may be from a step that the run has lost. A run that goes on as
 * before saves the same model again. One that goes on differently must not report that model as its own. */
static ag_status forget_lost_best(ag_run *run, bool was_replaced) {
    ag__path best     = ag__run_path(&run->folder, AG__RUN_BEST);
    bool     is_there = ag__is_folder(best.text);
    if (run->state.best_step && is_there && !was_replaced) return AG_OK;
    run->state.best_step = 0;
    run->state.best_loss = NAN;
    if (!is_there) return AG_OK;
    ag__path stale = ag__run_path(&run->folder, AG__RUN_STALE_BEST);
    AG__TRY(ag__saved_model_remove(stale.text));
    if (rename(best.text, stale.text) != 0)
        return AG__FILE_ERROR(stale.text, "move the best model here", errno);
    ag__notice(&run->log, "%s is from after step %zu, so it is kept as %s until there is a new best",
               best.text, run->state.step, AG__RUN_STALE_BEST);
    return AG_OK;
}

/* The metrics are cut last: until then, a crash leaves the evidence against best/ for the next attempt. */
ag_status ag__run_restore(ag_run *run) {
    if (run->settings.resume) AG__TRY(load_newest(run));
    run->folder.lock_is_temporary = false;

    const ag__run_state *state = &run->state;
    ag__metrics_mark     mark  = {state->step, state->metrics_bytes, state->best_loss};
    bool                 has_later_best;
    AG__TRY(ag__metrics_open(&run->metrics, ag__run_path(&run->folder, AG__RUN_METRICS).text, mark,
                             &has_later_best));
    AG__TRY(forget_lost_best(run, has_later_best));
    if (state->step == 0) {
        if (ag__run_folder_has_weights(&run->folder)) AG__TRY(ag__run_remove_model(run));
        unlink(ag__run_path(&run->folder, AG__RUN_REPORT).text);
    }
    return ag__metrics_cut(&run->metrics);
}
