/* A whole training run, as `anegrad train` does it: the loop, validation, checkpoints, resuming, the best
 * model, metrics.jsonl and report.html, all in one folder. The command and a program resume each other's
 * runs. docs/training.md describes what a run does.
 *
 * Notices go to the device's log. Messages name an option by the flag of `anegrad train` that sets it. */
#ifndef ANEGRAD_RUN_H
#define ANEGRAD_RUN_H

#include "data.h"
#include "exchange.h"
#include "train.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_run ag_run;

/* ---- Events. A later release may add kinds, so ignore those that you do not know. ---- */

enum {
    AG_RUN_BEGAN     = 0, /* The folder is ready and any checkpoint is loaded. The first step comes next. */
    AG_RUN_WORKING   = 1, /* Sent between kernels, so that the run can be stopped. `name` is the activity. */
    AG_RUN_STEPPED   = 2, /* A step was taken. See `result`. */
    AG_RUN_VALIDATED = 3, /* `name` is "val_loss", "initial_val_loss" or "final_val_loss". See `value`. */
    AG_RUN_SAMPLED   = 4, /* The model continued `prompt` with `text`. */
    AG_RUN_SAVED     = 5  /* `name` is "checkpoint", "best" or "model". See `path`. */
};

/* An event and all that it points to last until the callback returns. Unused fields are zero. */
typedef struct ag_run_event {
    size_t                size;
    size_t                kind;
    const ag_run         *run;  /* For ag_run_describe and ag_run_read_curve. */
    size_t                step; /* Steps taken so far. */
    const char           *name;
    double                value;
    const ag_step_result *result;
    const char           *prompt, *text, *path;
} ag_run_event;

/* Non-zero asks the run to save its work and stop. */
typedef int (*ag_run_fn)(void *user, const ag_run_event *event);

/* ---- A run ---- */

typedef struct ag_run_options {
    size_t size;
    /* The run's folder. Default: the next of runs/001, runs/002 and so on, or with `resume` the last. */
    const char *out;
    size_t      resume;  /* Non-zero continues from the last checkpoint, or starts if there is none. */
    size_t      dry_run; /* Non-zero only plans: see ag_run_describe. The data is then optional. */

    /* Files and folders, as for ag_dataset_open. The model's seed decides their order in training. */
    const char *const *data;
    size_t             n_data;
    /* How to read them. The run sets seq, vocab_size, val_fraction and the callbacks itself. */
    const ag_dataset_options *data_options;
    const ag_dataset         *dataset; /* In place of the three above. It outlives the run. */
    /* A path, as for ag_tokenizer_load. Default: the tokenizer of `data_options`, which then outlives the
     * run; or else the adapter's, the model's, or bytes. It is saved with the model. */
    const char *tokenizer;

    /* The shape and the recipe. `batch` counts all ranks. `progress` is not used. */
    const ag_trainer_options *trainer;
    size_t                    accum; /* Batches in a step. Default: 1. */
    /* Sets the steps to this many passes over the data, in place of the trainer's. AG_ZERO takes no step. */
    double epochs;
    /* A time budget that the schedule is fitted to. Steps or epochs, if given, are then an upper limit. */
    double seconds;

    double      val_fraction;  /* The share of the data that is held out. Default: 0.1. AG_ZERO is none. */
    size_t      val_windows;   /* The most to score at the end. Default: all, unless that takes long. */
    const char *sample_prompt; /* Default: the first held-out prompt, or no prompt. */
    int64_t     sample_tokens; /* Default: 100. AG_ZERO takes no samples. */
    size_t      save_every;    /* Steps between checkpoints. Default: one every ten minutes. */
    int64_t     keep; /* Checkpoints to keep. Default: 3. With AG_ZERO, only a run that is cut short saves. */
    const char *trace; /* A file for the last step's Chrome trace. */

    /* Further files and folders that the run must not overwrite, such as the config. */
    const char *const *inputs;
    size_t             n_inputs;
    const char        *command; /* The command line to show in the report. */
    /* If not NULL, ag_run_create and ag_run_train are collective. Only rank 0 writes, and logs the run. */
    const ag_exchange *exchange;
    ag_run_fn          on_event;
    void              *on_event_user;

    /* "sft" is cross-entropy on the targets. "dpo" is direct preference optimization, which needs preference
     * pairs and an adapter. Default: "auto", which is DPO if the data has pairs. */
    const char *objective;
    double      dpo_beta; /* A larger one keeps the model closer to its base. Default: 0.1. */

    size_t eval_every; /* Steps between validations. Default: 100, but at most 50 validations in a run. */
    /* "finetune" chooses what is not given to suit the data, and logs its choices: the chat format, seq, the
     * batch, epochs, the warm-up, the learning rate and validation. It also compares the model before and
     * after training, and writes a model card. Default: none. */
    const char *preset;
} ag_run_options;

/* Reads the data, and checks that the memory, the disk and the folder allow the run. It touches no weight.
 * The model outlives the run. */
AG_API ag_status ag_run_create(ag_model *model, const ag_run_options *options, ag_run **out);
AG_API void      ag_run_destroy(ag_run *run);

/* Trains to the end, and saves the model and the report. Call it once. A run that ends early saves a
 * checkpoint and the model where it can, and a new run with `resume` continues it:
 *
 *     AG_ERR_CANCELLED  The callback asked to stop, and the work is saved.
 *     AG_ERR_RESTART    The work is saved, and needs a new process to go on.
 *     AG_ERR_DIVERGED   The last good checkpoint is kept. Resume with a lower learning rate. */
AG_API ag_status ag_run_train(ag_run *run);

/* A figure that is not known yet is NaN, and a step that has not happened is 0. Its pointers last until the
 * run goes on or is destroyed. */
typedef struct ag_run_info {
    size_t      size;
    const char *out;
    size_t      has_folder; /* Non-zero while `out` is the folder that the run has locked. */

    /* The plan. */
    const ag_estimate     *estimate;
    const ag_dataset_info *data; /* NULL in a dry run with no data. */
    size_t                 seq, step_windows;
    size_t                 fits; /* Zero if a dry run would be refused. The log has been told why. */
    double                 memory_bytes, memory_limit_bytes; /* The expected peak of the whole process. */
    double                 checkpoint_bytes, model_bytes, disk_bytes, step_flops;

    /* The progress. Under a time budget, `steps` changes as the run goes. */
    size_t      step, steps, skipped_steps;
    size_t      first_step;      /* The step that this process resumed from. */
    size_t      checkpoint_step; /* The step of `checkpoint`, the newest one. */
    size_t      model_step;      /* The step of the model that this process saved in `out`. */
    size_t      best_step;       /* The step of the model in best/. */
    const char *checkpoint;
    double      seconds, seconds_left; /* `seconds` counts all of the run's processes. */
    double      step_seconds;          /* The median step. */
    double      tokens_per_s;          /* Padding is not counted. */
    double      peak_memory_bytes;

    /* Losses, in nats for each token. */
    double loss, smooth_loss;              /* On the training data: the last step's, and a running mean. */
    double sample_val_loss, best_val_loss; /* On the fixed held-out sample: the latest, and best/'s. */
    double val_loss;                       /* Of the final model, over `val_tokens` held-out tokens. */
    size_t val_tokens;
    double learning_rate;

    /* In DPO, the losses above are for each pair. This is the share of the held-out pairs on which training
     * has favoured the chosen reply, as of the latest validation. */
    double preference_accuracy;
    double initial_val_loss; /* As `val_loss`, before the first step. Only the finetune preset measures it. */
} ag_run_info;

AG_API void ag_run_describe(const ag_run *run, ag_run_info *info);

/* How the model answered a held-out prompt, greedily, under the finetune preset. */
typedef struct ag_run_answer {
    size_t      size;
    const char *prompt, *expected;
    const char *before, *after; /* Before and after training. Either is NULL if it is not known. */
} ag_run_answer;

/* Fills *answer and returns non-zero, or returns 0 past the last index. */
AG_API int ag_run_read_answer(const ag_run *run, size_t index, ag_run_answer *answer);

/* Copies the first `capacity` points of the curve "loss", "val_loss" or "lr", and returns how many it has. In
 * a long run each point is the mean of several steps, so that there are at most 512. */
AG_API size_t ag_run_read_curve(const ag_run *run, const char *name, double *steps, double *values,
                                size_t capacity);

/* Writes a figure as the report shows it, and returns `text`. `unit` is "count" (12,345), "bytes" (3.4 MB),
 * "seconds" (3m 05s) or "loss" (1.6543). 40 bytes hold any figure. */
AG_API const char *ag_format_figure(double value, const char *unit, char *text, size_t capacity);

/* Fails with AG_ERR_INVALID if writing `output` would change one of `inputs`, through whatever links. Each
 * is a file or a folder, and an input may be NULL. For a folder as output, what is written is a model's
 * files. ag_run_create makes this check itself. */
AG_API ag_status ag_output_check(const char *output, const char *const *inputs, size_t n_inputs);

#ifdef __cplusplus
}
#endif
#endif
