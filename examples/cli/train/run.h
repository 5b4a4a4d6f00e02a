/* `anegrad train`: one run, and the parts that work on it. command.c reads top to bottom.
 *
 * A function that returns an int returns an exit status, and has printed its message if that is not 0. */
#ifndef CLI_TRAIN_RUN_H
#define CLI_TRAIN_RUN_H

#include "../cli.h"
#include "metrics.h"

#include <limits.h>

enum { TRAIN_MAX_STEPS = 999999999, TRAIN_TIMED_STEPS = 8192 };

typedef struct train_options {
    cli_model_source   source;
    ag_device_options  device;
    ag_model_options   model;
    ag_trainer_options trainer; /* its `steps` may be a real 0; with --time it is an upper limit */
    cli_list           data;
    const char        *tokenizer, *out, *trace, *sample_prompt;
    size_t             step_windows; /* --batch x --accum; the trainer's batch is one rank's share */
    size_t             accum, save_every, keep, val_windows, sample_tokens;
    double             val_fraction;
    double             budget_seconds; /* 0 without --time */
    bool               resume, dry_run, json;
} train_options;

/* What a checkpoint holds beside the trainer. A loss that is not known yet is NaN. */
typedef struct train_state {
    size_t step, steps; /* taken, and planned; the step and the seed give the place in the data */
    double seconds;     /* spent on the run, by all of its processes */
    double loss;        /* of the last step */
    size_t metrics_bytes;

    size_t validated_step, next_validation, best_step;
    double best_loss;

    double smooth_loss, lowest_smooth_loss;
    size_t trouble;   /* up by one for a bad step, down by one for a good one */
    size_t calm_step; /* the last step whose weights were seen to be good */
} train_state;

typedef struct train_plan {
    ag_estimate estimate;
    double      memory_bytes, memory_limit_bytes; /* of the whole process */
    double      validation_bytes;                 /* the share of it for validating between steps */
    double      checkpoint_bytes, model_bytes;
    double      window_flops; /* forward and backward */
} train_plan;

typedef struct train_view {
    bool        is_live, has_unicode, has_colour;
    double      shown_at;
    size_t      shown_step;
    const char *activity; /* such as "saving"; NULL while stepping */
} train_view;

typedef struct train_run {
    const cli_call    *call;
    train_options      options;
    size_t             rank, n_ranks; /* each rank takes a share of a step's windows; rank 0 logs and saves */
    const ag_exchange *exchange;      /* NULL for one rank */

    ag_device      *device;
    ag_tokenizer   *tokenizer;
    ag_model       *model;
    ag_dataset     *dataset;
    ag_dataset_info data;
    ag_trainer     *trainer;
    int32_t        *tokens, *targets; /* a step's windows */

    char out[PATH_MAX - 128]; /* with room for our files' names */
    int  lock;                /* a descriptor, or -1 */

    train_plan    plan;
    train_state   state;
    train_metrics metrics;
    train_view    view;

    /* Of this process alone. */
    double started_at;      /* on train_now's clock */
    double earlier_seconds; /* spent by the processes before it */
    size_t first_step;
    double saved_at;
    size_t saved_step;
    bool   has_advanced, has_unsaved_work, has_failed_to_save;
    double recent_seconds;                  /* a step's, smoothed */
    float  step_seconds[TRAIN_TIMED_STEPS]; /* a ring of the latest */

    /* The final validation. */
    double val_loss;
    size_t val_tokens;
} train_run;

static inline size_t train_step_windows(const train_run *run) {
    return run->options.step_windows;
}

static inline size_t train_step_tokens(const train_run *run) {
    return train_step_windows(run) * run->options.trainer.seq;
}

/* ---- options.c ---- */

/* False when the command should return *exit_status at once. */
bool train_parse_options(const cli_call *call, train_options *options, int *exit_status);

/* ---- plan.c: what the run needs, and whether the machine has it. ---- */

int  train_make_plan(train_run *run);
int  train_check_memory(train_run *run);
int  train_check_disk(train_run *run);
void train_print_plan(train_run *run);

/* ---- folder.c: the --out folder. ---- */

typedef struct train_path {
    char text[PATH_MAX];
} train_path;

/* The steps that have a checkpoint, oldest first. free(steps) ends it. */
typedef struct train_saves {
    size_t *steps;
    size_t  count;
} train_saves;

/* Names the folder and, if it exists, locks it and checks that this run may write there. */
int train_find_folder(train_run *run);
/* Makes and locks it, unless it was found. */
int        train_make_folder(train_run *run);
train_path train_file(const train_run *run, const char *name);
train_path train_checkpoint_path(const train_run *run, size_t step);
int        train_list_checkpoints(const train_run *run, train_saves *saves);

/* ---- note.c: the state and the settings that it depends on, as a checkpoint's note. ---- */

char *train_write_note(const train_run *run); /* freed with free(); NULL when memory runs out */
bool  train_read_note(const char *note, train_state *state);
/* Refuses a change that would alter the order of the data, and tells of one to the recipe. */
int train_compare_note(const train_run *run, const char *note);
/* Refuses ranks whose data or settings are not rank 0's. */
int train_compare_ranks(const train_run *run);

/* ---- saves.c: checkpoints and models. ---- */

int       train_resume(train_run *run);
ag_status train_save_checkpoint(train_run *run); /* prints its own message */
ag_status train_save_model(train_run *run, const char *folder);
/* Deletes all checkpoints but the newest --keep and the last good one. */
void train_thin_out(const train_run *run);
/* Deletes the checkpoints that were written after the last calm step. */
void train_roll_back(train_run *run);

/* ---- ranks.c: a run under mpirun. Every rank makes these calls; for one alone they do nothing. ---- */

/* What depends on a clock or a signal, and so has to be agreed. */
typedef struct train_decision {
    size_t steps;
    bool   stop, save;
} train_decision;

int train_open_ranks(train_run *run);
/* Takes this rank's outcome of a part of the set-up, and fails if any rank's did. */
int train_start_together(const train_run *run, int exit_status);
/* Gives every rank the state of rank 0. */
int train_join_ranks(train_run *run);
/* Any rank may stop the run. The rest is rank 0's to say. */
ag_status train_decide_together(const train_run *run, train_decision *decision);

/* These two are in ranks_mpi.c or ranks_absent.c. The first sets run->exchange. */
int train_connect(train_run *run, size_t n_launched);
int train_disconnect(train_run *run, int exit_status);

/* ---- loop.c ---- */

/* Takes steps until the schedule ends, a signal comes (AG_ERR_CANCELLED) or something fails. */
ag_status train_loop(train_run *run);
double    train_elapsed(const train_run *run); /* by all of the run's processes */
/* A loss above this means that the model has lost most of what it knew. */
double train_loss_limit(const train_run *run);

/* ---- validation.c: held-out loss, samples and the best model. ---- */

enum { TRAIN_FIRST_VALIDATION = 100 }; /* a shorter run is validated at its end only, and has no samples */

ag_status train_validate(train_run *run);
ag_status train_validate_finally(train_run *run);
size_t    train_final_val_windows(const train_run *run);
size_t    train_val_batch(const train_run *run);
void      train_sample(train_run *run);

/* ---- view.c: all that goes to stderr once the run has begun. ---- */

void train_open_view(train_run *run);
void train_show_progress(train_run *run);
void train_show_activity(train_run *run, const char *activity);
void train_close_view(train_run *run); /* leaves the last picture on the screen */
void train_say(const train_run *run, const char *format, ...) CLI_PRINTF(2);
void train_log(void *run, const char *message); /* an ag_log_fn */

/* ---- report.c ---- */

/* `outcome` is such as "running" or "finished". Failing to write it is only a notice. */
void train_write_report(train_run *run, const char *outcome);

/* ---- process.c: signals, sleep and restarts. ---- */

/* A signal ends the process at once, until train_defer_signals makes it a request to stop. */
void train_catch_signals(void);
void train_defer_signals(void);
bool train_is_interrupted(void);
void train_hold_off_sleep(bool hold);
void train_print_resume_command(const train_run *run);
/* Replaces the process by the same command with --resume. Returns only if that fails. */
int train_restart(train_run *run);

#endif
