/* A run, and the parts that work on it. run.c creates one and train.c takes it from its first step to its
 * end. Both read top to bottom. */
#ifndef AG_RUN_RUN_H
#define AG_RUN_RUN_H

#include <anegrad/run.h>

#include "base/machine.h"
#include "base/units.h"
#include "model/model.h"
#include "run/folder.h"
#include "run/metrics.h"

enum {
    AG__RUN_MAX_STEPS        = 999999999,
    AG__RUN_DEFAULT_WARMUP   = 100,
    AG__RUN_FIRST_VALIDATION = 100, /* a shorter run is validated only at its end, and has no samples */
    AG__RUN_SAVE_SECONDS     = 600,
    AG__RUN_TIMED_STEPS      = 8192
};

/* The options with their defaults filled in, and real zeros for AG_ZERO. */
typedef struct ag__run_settings {
    /* The recipe is as it was given. `batch` is one rank's share, and `steps` may be a real 0. */
    ag_trainer_options trainer;
    size_t             step_windows; /* batch x accum, over all ranks */
    size_t             accum;
    size_t             eval_every; /* 0 follows the length of the run */
    size_t             save_every, keep, val_windows, sample_tokens;
    uint64_t           seed;
    double             val_fraction;   /* NaN for a data set that the caller opened */
    double             dpo_beta;       /* 0 unless the run is DPO */
    double             budget_seconds; /* 0 for none */
    bool               resume, dry_run;
    bool               compares;      /* the model before and after training, as the finetune preset does */
    const char        *prompt_choice; /* the prompt format that was asked for or recorded; NULL for none */
    bool               fits_warmup;   /* to the budget */
    bool               tokenizer_is_in_out; /* its files there are an input, and must stay */
    const char        *sample_prompt, *trace, *command, *data_name;
} ag__run_settings;

/* What a checkpoint holds beside the trainer. A loss that is not known yet is NaN. */
typedef struct ag__run_state {
    size_t step, steps; /* taken, and planned. The step and the seed give the place in the data */
    size_t warmup;      /* steps; under a time budget it is fitted until it ends */
    double seconds;     /* spent on the run, by all of its processes */
    double loss;        /* of the last step */
    size_t metrics_bytes;

    size_t validated_step, next_validation, best_step;
    double best_loss;

    double smooth_loss, lowest_smooth_loss;
    size_t bad_steps;      /* goes up by one for a bad step, and down by one for a good one */
    size_t last_good_step; /* the last step whose weights were seen to be good */

    size_t has_interim_model; /* the folder's model was saved by an early end, so checkpoints refresh it */
} ag__run_state;

typedef struct ag__run_plan {
    ag_estimate estimate;
    double      memory_bytes, memory_limit_bytes; /* of the whole process */
    double      validation_bytes;                 /* the share of that for validating between steps */
    double      checkpoint_bytes, model_bytes;    /* their tensors */
    double      header_bytes, small_file_bytes;   /* a bound for a file's header; a model's other files */
    double      disk_bytes;                       /* the most that the run has to add to its folder */
    double      window_flops;                     /* forward and backward */
    bool        fits;
} ag__run_plan;

/* How fast this process has been. */
typedef struct ag__run_speed {
    double started_at;      /* on the clock of ag__awake_seconds */
    double earlier_seconds; /* spent by the processes before this one */
    double recent_seconds;  /* of a step, smoothed */
    double total_seconds, total_tokens;
    bool   steps_differ;                      /* in their numbers of tokens */
    float  step_seconds[AG__RUN_TIMED_STEPS]; /* a ring of the latest */
} ag__run_speed;

/* What this process has written. */
typedef struct ag__run_saves {
    double   checkpoint_at;
    size_t   checkpoint_step, model_step;
    ag__path checkpoint;
    bool     has_unsaved_work, has_failed;
    bool     are_forbidden; /* the folder is lost, or an input has changed under the run */
} ag__run_saves;

struct ag_run {
    ag__run_settings settings;
    ag__arena        strings;
    ag_run_fn        on_event;
    void            *on_event_user;
    ag__log          log; /* silent on all ranks but 0 */

    size_t             rank, n_ranks; /* each rank takes a share of a step's windows */
    const ag_exchange *exchange;      /* NULL for one rank; otherwise it points to own_exchange */
    ag_exchange        own_exchange;

    ag_model           *model;
    const ag_tokenizer *tokenizer;
    const ag_dataset   *dataset;
    ag_tokenizer       *own_tokenizer;
    ag_dataset         *own_dataset;
    ag_dataset_info     data;
    ag_trainer         *trainer;
    int32_t            *tokens, *targets; /* a step's windows */

    ag__run_folder folder;
    ag__run_plan   plan;
    ag__run_state  state;
    ag__metrics    metrics;
    ag__run_speed  speed;
    ag__run_saves  saves;

    size_t      first_step; /* of this process */
    const char *activity;
    bool        was_started, wants_to_stop, has_advanced, has_warned_of_warmup;
    double      val_loss; /* of the final validation */
    size_t      val_tokens;
    double      preference_accuracy; /* of the latest validation; NaN unless the run is DPO */
};

/* ---- run.c ---- */

/* Fills in the event's size, run and step, and sends it. */
void ag__run_send(ag_run *run, ag_run_event event);
/* Names what the run is doing, and sends AG_RUN_WORKING. */
void ag__run_work_on(ag_run *run, const char *activity);
/* Sends AG_RUN_WORKING again, and returns non-zero once the caller has asked to stop. An ag_stop_fn. */
int ag__run_should_stop(void *user);
/* As ag_exchange_agree, but a rank that has failed keeps its own message. */
ag_status ag__run_agree(const ag_run *run, ag_status own);

/* The step of the first validation. */
static inline size_t ag__run_first_validation(const ag_run *run) {
    return run->settings.eval_every ? run->settings.eval_every : AG__RUN_FIRST_VALIDATION;
}

/* ---- describe.c ---- */

double ag__run_elapsed(const ag_run *run); /* by all of the run's processes */

/* ---- metadata.c: the state, and the settings that it depends on, as the note of a checkpoint. ---- */

/* What the next run needs to know before it reads its data. */
typedef struct ag__run_origin {
    bool          has_checkpoint;
    bool          ignores_stored_head;
    ag__run_state state;
    size_t        reader_version;   /* 0 without a checkpoint */
    char          prompt_choice[8]; /* empty for none */
} ag__run_origin;

ag_status ag__run_write_metadata(const ag_run *run, char **text); /* freed with free() */
/* *json is freed with cJSON_Delete. Text that no run has written is AG_ERR_INVALID. */
ag_status ag__run_read_metadata(const char *text, cJSON **json, ag__run_origin *origin);
/* Refuses a change that would alter the data or its order. */
ag_status ag__run_refuse_changes(const ag_run *run, const cJSON *json);
void      ag__run_log_recipe_changes(const ag_run *run, const cJSON *json);
/* Collective. Refuses ranks whose data or settings are not rank 0's. */
ag_status ag__run_compare_ranks(const ag_run *run);

/* ---- data.c ---- */

ag_status ag__run_open_tokenizer(ag_run *run, const ag_run_options *options);
ag_status ag__run_open_data(ag_run *run, const ag_run_options *options, const ag__run_origin *origin);
/* Logs what the model cannot learn from this data. It reads weights. */
void ag__run_check_turn_end(const ag_run *run);

/* ---- preset.c: the finetune preset. `given->trainer` is never NULL here. ---- */

/* Chooses the batch, and returns the epochs. */
double ag__preset_choose_epochs(ag_run *run, const ag_run_options *given);
/* Once the steps are known, chooses the rest and logs it all. */
ag_status ag__preset_choose_recipe(ag_run *run, const ag_run_options *given, double epochs);
/* After the plan is made: turns on activation checkpointing if memory is tight. */
ag_status ag__preset_fit_memory(ag_run *run);

/* ---- preflight.c: what the run needs, and whether the machine has it. ---- */

ag_status ag__run_make_plan(ag_run *run);
bool      ag__run_fits_memory(const ag_run *run);
/* If it does not fit, this plans the run in several other ways, to name one that would. */
ag_status ag__run_check_memory(const ag_run *run);
ag_status ag__run_check_disk(ag_run *run, const ag__run_origin *origin);
/* On the disk, with headers and small files. */
double ag__run_checkpoint_size(const ag_run *run);
double ag__run_model_size(const ag_run *run);

/* ---- resume.c ---- */

/* Reads the newest checkpoint's metadata that can be read, if the run is to resume. */
ag_status ag__run_find_origin(const ag_run *run, ag__run_origin *origin);
/* Loads the newest intact checkpoint, if the run is to resume, and removes what came after it. */
ag_status ag__run_restore(ag_run *run);

/* ---- saves.c: checkpoints and models. Only rank 0 writes. ---- */

/* Fails, and forbids further saves, if the folder is no longer the run's or a mapped input has changed. */
ag_status ag__run_check_files(ag_run *run);
/* Refuses a folder whose files a saved model would overwrite, or be mixed with. */
ag_status ag__run_check_model_files(const ag_run *run);
/* Deletes what can be spared until another checkpoint fits. False if none does. */
bool      ag__run_make_room_for_checkpoint(ag_run *run);
ag_status ag__run_save_checkpoint(ag_run *run);
ag_status ag__run_save_best(ag_run *run);
ag_status ag__run_save_model(ag_run *run);
ag_status ag__run_remove_model(const ag_run *run);
/* Deletes all checkpoints but the newest `keep` and the last good one. */
void ag__run_rotate_checkpoints(const ag_run *run);
/* Deletes the checkpoints that were written after the last good step. */
void ag__run_roll_back(ag_run *run);

/* ---- schedule.c ---- */

/* Sets the state's steps and warm-up, which under a time budget follow the clock. */
void ag__run_fit_schedule(ag_run *run);

/* ---- loop.c ---- */

/* Takes steps until the schedule ends, the caller asks to stop (AG_ERR_CANCELLED) or something fails. */
ag_status ag__run_loop(ag_run *run);
/* A loss above this means that the model has lost most of what it knew. */
double ag__run_loss_limit(const ag_run *run);

/* ---- validation.c: held-out loss, samples and the best model. ---- */

ag_status ag__run_validate(ag_run *run);
/* For a run that compares: the loss and the answers before the first step. */
ag_status ag__run_validate_initial(ag_run *run);
/* A first look at the final model's held-out loss, before it is saved. NaN counts as a loss. */
ag_status ag__run_spot_check(ag_run *run, double *loss);
ag_status ag__run_validate_final(ag_run *run);
size_t    ag__run_final_val_windows(const ag_run *run);
size_t    ag__run_val_batch(const ag_run *run);
void      ag__run_sample(ag_run *run);

/* ---- answers.c, card.c and report.c. The first two do nothing unless the run compares. ---- */

void ag__run_answer(ag_run *run);
void ag__run_write_card(ag_run *run);

/* `outcome` is such as "running" or "finished". Failing to write the report is only a notice. */
void ag__run_write_report(ag_run *run, const char *outcome);

#endif
