/* Saves checkpoints and models, and deletes old ones. The last checkpoint that is known to be good stays. */
#include "run/run.h"

#include <anegrad/checkpoint.h>

#include "base/file.h"
#include "base/folder_save.h"
#include "export/save.h"
#include "text/data/dataset.h"

#include <stdlib.h>
#include <unistd.h>

ag_status ag__run_check_files(ag_run *run) {
    ag_status status = run->rank ? AG_OK : ag__run_folder_verify(&run->folder);
    if (status == AG_OK) status = ag__model_check_files(run->model);
    if (status == AG_OK) status = ag__dataset_check_files(run->dataset);
    if (status != AG_OK) run->saves.are_forbidden = true;
    return status;
}

/* ---- Deleting ---- */

static bool has_room(const ag_run *run, double size_bytes) {
    return size_bytes == 0 || ag__free_disk(run->folder.path) >= size_bytes;
}

/* Deletes the oldest checkpoints until at most `n_kept` are left and the disk has room for `needed_bytes`. It
 * spares the newest, and the last one from `good_step` or before. */
static void delete_oldest(const ag_run *run, size_t n_kept, double needed_bytes, size_t good_step) {
    ag__step_list steps;
    ag__run_list_checkpoints(&run->folder, &steps);
    for (size_t i = 0; i + 1 < steps.count; i++) {
        bool is_last_good = steps.items[i] <= good_step && steps.items[i + 1] > good_step;
        bool is_too_old   = steps.count - i > n_kept;
        if (is_last_good || (!is_too_old && has_room(run, needed_bytes))) continue;
        ag__path path = ag__run_checkpoint_path(&run->folder, steps.items[i]);
        if (unlink(path.text) == 0 && !is_too_old)
            ag__notice(&run->log, "the disk is nearly full: deleted %s", path.text);
    }
    free(steps.items);
}

void ag__run_rotate_checkpoints(const ag_run *run) {
    if (!run->rank) delete_oldest(run, run->settings.keep, 0, run->state.last_good_step);
}

ag_status ag__run_remove_model(const ag_run *run) {
    if (!run->settings.tokenizer_is_in_out) return ag__saved_model_remove(run->folder.path);
    static const char *const names[] = {"config.json", "adapter_config.json", "model.safetensors",
                                        "adapter_model.safetensors"};
    for (size_t i = 0; i < AG__COUNT(names); i++)
        unlink(ag__run_path(&run->folder, names[i]).text);
    return AG_OK;
}

/* Older checkpoints go first. Then goes the folder's model, if a checkpoint holds the same work or more and
 * the room is enough. While steps are good, the newest checkpoint counts as good. */
static bool make_room(ag_run *run, double size_bytes) {
    const ag__run_state *state = &run->state;
    delete_oldest(run, SIZE_MAX, size_bytes, state->bad_steps ? state->last_good_step : state->step);
    if (has_room(run, size_bytes)) return true;
    bool is_redundant = state->has_interim_model || state->step == run->first_step;
    if (!is_redundant || !run->saves.checkpoint_step || !ag__run_folder_has_weights(&run->folder) ||
        !has_room(run, size_bytes - ag__run_model_size(run)) || ag__run_remove_model(run) != AG_OK)
        return false;
    ag__notice(&run->log, "the disk is nearly full: deleted the earlier model in %s", run->folder.path);
    run->saves.model_step = 0;
    return has_room(run, size_bytes);
}

bool ag__run_make_room_for_checkpoint(ag_run *run) {
    /* A folder that is lost is left alone. The save then fails, and says why. */
    return run->rank || ag__run_check_files(run) != AG_OK || make_room(run, ag__run_checkpoint_size(run));
}

static void set_checkpoint(ag_run *run, size_t step) {
    run->saves.checkpoint_step = step;
    run->saves.checkpoint      = ag__run_checkpoint_path(&run->folder, step);
}

void ag__run_roll_back(ag_run *run) {
    if (run->rank || !ag__run_folder_is_held(&run->folder)) return;
    ag__step_list steps;
    ag__run_list_checkpoints(&run->folder, &steps);
    for (; steps.count && steps.items[steps.count - 1] > run->state.last_good_step; steps.count--) {
        if (steps.count == 1 && steps.items[0] <= run->first_step) break; /* it is all that the user had */
        unlink(ag__run_checkpoint_path(&run->folder, steps.items[steps.count - 1]).text);
    }
    set_checkpoint(run, steps.count ? steps.items[steps.count - 1] : 0);
    free(steps.items);
}

/* ---- Checkpoints ---- */

static ag_status write_checkpoint(ag_run *run, const char *path) {
    ag__run_state *state = &run->state;
    AG__TRY(ag__run_check_files(run));
    make_room(run, ag__run_checkpoint_size(run));
    if (state->step > run->first_step)
        ag__metrics_add_timings(&run->metrics, state->step, run->trainer, state->step - run->first_step);
    state->seconds       = ag__run_elapsed(run);
    state->metrics_bytes = ag__metrics_sync(&run->metrics);
    char *metadata;
    AG__TRY(ag__folder_make(ag__run_path(&run->folder, AG__RUN_CHECKPOINTS).text));
    AG__TRY(ag__run_write_metadata(run, &metadata));
    ag_status status = ag_checkpoint_save(run->trainer, path, metadata);
    free(metadata);
    if (status == AG_OK) ag__run_rotate_checkpoints(run);
    return status;
}

ag_status ag__run_save_checkpoint(ag_run *run) {
    ag__path path = ag__run_checkpoint_path(&run->folder, run->state.step);
    ag__run_work_on(run, "saving a checkpoint");
    ag_status status      = run->rank ? AG_OK : write_checkpoint(run, path.text);
    run->saves.has_failed = status != AG_OK;
    AG__TRY(status);
    set_checkpoint(run, run->state.step);
    run->saves.checkpoint_at    = ag__awake_seconds();
    run->saves.has_unsaved_work = false;
    if (!run->rank)
        ag__run_send(run, (ag_run_event){.kind = AG_RUN_SAVED, .name = "checkpoint", .path = path.text});
    return AG_OK;
}

/* ---- Models ---- */

static ag__save_options save_options(const ag_run *run, bool replaces) {
    return (ag__save_options){
        .tokenizer = run->tokenizer, .replaces = replaces, .prompt_format = run->data.prompt_format};
}

ag_status ag__run_check_model_files(const ag_run *run) {
    ag__save_options options = save_options(run, false);
    return ag__save_check(run->model, run->folder.path, &options);
}

static ag_status save_model(ag_run *run, const char *name, const char *folder) {
    if (run->rank) return AG_OK;
    ag__run_work_on(run, "saving the model");
    AG__TRY(ag__run_check_files(run));
    make_room(run, ag__run_model_size(run));
    ag__save_options options = save_options(run, true);
    AG__TRY(ag__save(run->model, folder, &options));
    if (folder == run->folder.path) run->saves.model_step = run->state.step;
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_SAVED, .name = name, .path = folder});
    return AG_OK;
}

ag_status ag__run_save_best(ag_run *run) {
    AG__TRY(save_model(run, "best", ag__run_path(&run->folder, AG__RUN_BEST).text));
    return run->rank ? AG_OK : ag__saved_model_remove(ag__run_path(&run->folder, AG__RUN_STALE_BEST).text);
}

ag_status ag__run_save_model(ag_run *run) {
    return save_model(run, "model", run->folder.path);
}
