/* Training, one step at a time: AdamW with gradient clipping, and by default linear warm-up and cosine decay
 * to a tenth. run.h has the whole loop. */
#ifndef ANEGRAD_TRAIN_H
#define ANEGRAD_TRAIN_H

#include "batch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_trainer ag_trainer;

/* Called between kernels with the share of the step that is done. Non-zero cancels the step, which
 * then changes nothing. */
typedef int (*ag_progress_fn)(void *user, double fraction);

/* Where a field allows AG_ZERO, that stands for a real zero. */
typedef struct ag_trainer_options {
    size_t size;
    /* A pass through the kernels holds at most batch x seq tokens. */
    size_t  seq;    /* Tokens in a sequence, or "window". Default: 256. */
    size_t  batch;  /* Default: 1. */
    size_t  steps;  /* The length of the schedule. Default: 1000. */
    int64_t warmup; /* In steps, or AG_ZERO. Default: 100. */
    /* The peak rate, or AG_ZERO. Default: 1e-3 from scratch, 2e-5 for a loaded model, and 2e-4 for LoRA. */
    double         learning_rate;
    double         clip;         /* The largest gradient norm. AG_ZERO does not clip. Default: 1. */
    double         weight_decay; /* On matrices only, or AG_ZERO. Default: 0.1. */
    double         beta1;        /* Or AG_ZERO. Default: 0.9. */
    double         beta2;        /* Or AG_ZERO. Default: 0.95. */
    size_t         recompute; /* Non-zero saves memory by activation checkpointing: each block runs twice. */
    ag_progress_fn progress;
    void          *progress_user;
    /* The most tokens to expect in a pass of packed examples, if batch x seq holds them. It limits nothing:
     * ag_trainer_estimate and ag_trainer_plan describe such a pass, and a trainer sizes its buffers for one.
     * Default: `batch` full sequences. */
    size_t packed_tokens;
    /* Non-zero halves the memory of full training, to 9 bytes a parameter (10 in fp16), with stochastic
     * rounding. Creating the trainer rounds the model's trained matrices to bf16 (fp16 on such a device), and
     * so does ag_model_write_param while it lasts. Vectors and adapters stay in fp32. */
    size_t lean;
} ag_trainer_options;

typedef struct ag_step_result {
    size_t size;
    size_t step;          /* steps taken so far, this one included */
    size_t n_targets;     /* tokens that counted in the loss */
    size_t skipped;       /* non-zero if the gradient was not finite: weights and moments are untouched */
    double loss;          /* the mean cross-entropy for each target, in nats, or as the batches weight it */
    double gradient_norm; /* before clipping */
    double learning_rate;
    double loss_scale; /* 1 except in fp16 */
    double seconds;
    double flops;    /* the step's matrix arithmetic, without what attention masks */
    size_t n_tokens; /* real ones: those of each example up to its last target */
} ag_step_result;

/* The model outlives the trainer, and has at most one at a time. */
AG_API ag_status ag_trainer_create(ag_model *model, const ag_trainer_options *options, ag_trainer **out);
AG_API void      ag_trainer_destroy(ag_trainer *trainer);

/* What a trainer with these options would need. Touches no weight, and leaves the device alone. */
typedef struct ag_estimate {
    size_t size;
    size_t n_params, n_trainable; /* values */
    size_t memory_bytes;          /* weights, gradients, optimizer state, device copies and activations */
    size_t activation_bytes;      /* the share that grows with the tokens in a pass */
    double flops;                 /* of one pass */
    size_t checkpoint_bytes;
} ag_estimate;

AG_API ag_status ag_trainer_estimate(ag_model *model, const ag_trainer_options *options, ag_estimate *out);

/* Changes the length of the schedule, from the next step on. */
AG_API void ag_trainer_set_steps(ag_trainer *trainer, size_t steps);
/* Uses this rate in place of the schedule's, until a negative one goes back to that. A checkpoint does not
 * hold it. */
AG_API ag_status ag_trainer_set_learning_rate(ag_trainer *trainer, double rate);
/* The steps taken so far, those of a loaded checkpoint included. */
AG_API size_t ag_trainer_step_count(const ag_trainer *trainer);

/* Runs a batch forward and backward, and adds to the gradient of the next update. No example may be longer
 * than batch x seq. A call that fails adds nothing.
 *
 * For a loss L of your own, get the log-probabilities from ag_model_forward, and give each target the weight
 * -dL/d(its log-probability). */
AG_API ag_status ag_trainer_backward(ag_trainer *trainer, const ag_batch *batch);
/* Clips that gradient, updates the weights, and starts a new gradient. `result` may be NULL. An update that
 * fails changes nothing. After ten skipped steps in a row the status is AG_ERR_DIVERGED. */
AG_API ag_status ag_trainer_update(ag_trainer *trainer, ag_step_result *result);

/* Both in one call, for any number of rows. tokens and targets are [n_windows][seq]. A shorter example is
 * padded with AG_NO_TARGET, and its padding costs nothing. */
AG_API ag_status ag_trainer_step(ag_trainer *trainer, size_t n_windows, const int32_t *tokens,
                                 const int32_t *targets, ag_step_result *result);

/* The loss's gradient, before clipping, as of the last backward pass or update. */
AG_API ag_status ag_trainer_read_gradient(const ag_trainer *trainer, const char *name, float *values,
                                          size_t n_values);

/* Where the time went, summed over this trainer's steps: one entry for each kind of task. */
typedef struct ag_timing {
    size_t      size;
    const char *name; /* such as "kFwdAttn" or "adamw"; lives as long as the trainer */
    const char *lane; /* "device" or "host" */
    size_t      calls;
    double      seconds;
} ag_timing;

/* Fills *timing and returns non-zero, or returns 0 past the last index. */
AG_API int ag_trainer_timing(const ag_trainer *trainer, size_t index, ag_timing *timing);

/* Writes the last step's tasks as a Chrome trace, one track for each lane. */
AG_API ag_status ag_trainer_write_trace(const ag_trainer *trainer, const char *path);

#ifdef __cplusplus
}
#endif
#endif
