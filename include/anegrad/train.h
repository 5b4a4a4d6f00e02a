/* Training: AdamW with clipping, linear warm-up and cosine decay to a tenth. */
#ifndef ANEGRAD_TRAIN_H
#define ANEGRAD_TRAIN_H

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_trainer ag_trainer;

/* Zero takes an option's default, so this stands for a real zero in the fields marked with it. */
#define AG_ZERO (-1)

/* Called between kernels with the share of the step that is done. Non-zero cancels the step, which
 * then changes nothing. */
typedef int (*ag_progress_fn)(void *user, double fraction);

typedef struct ag_trainer_options {
    size_t         size;
    size_t         seq;           /* tokens in a window; 256 */
    size_t         batch;         /* windows that go through the kernels at once; 1 */
    size_t         steps;         /* the length of the schedule; 1000 */
    int64_t        warmup;        /* steps; 100. AG_ZERO */
    double         learning_rate; /* 1e-3 from scratch, 2e-5 for a loaded model, 2e-4 for LoRA. AG_ZERO */
    double         clip;          /* the largest gradient norm; 1. AG_ZERO does not clip */
    double         weight_decay;  /* on matrices only; 0.1. AG_ZERO */
    double         beta1;         /* 0.9. AG_ZERO */
    double         beta2;         /* 0.95. AG_ZERO */
    size_t         recompute;     /* non-zero runs each block again for its backward pass, to save memory */
    ag_progress_fn progress;
    void          *progress_user;
} ag_trainer_options;

typedef struct ag_step_result {
    size_t size;
    size_t step;          /* steps taken so far, this one included */
    size_t n_targets;     /* tokens that counted in the loss */
    size_t skipped;       /* non-zero if the gradient was not finite: weights and moments are untouched */
    double loss;          /* mean per target, in nats, before the update */
    double gradient_norm; /* before clipping */
    double learning_rate;
    double loss_scale; /* 1 except in fp16 */
    double seconds;
    double flops; /* the step's matrix arithmetic, without the masked half of attention */
} ag_step_result;

/* The model outlives the trainer, and has at most one at a time. */
AG_API ag_status ag_trainer_create(ag_model *model, const ag_trainer_options *options, ag_trainer **out);
AG_API void      ag_trainer_destroy(ag_trainer *trainer);

/* What a trainer with these options would need. Touches no weight, and leaves the device alone. */
typedef struct ag_estimate {
    size_t size;
    size_t n_params, n_trainable; /* values */
    size_t memory_bytes;          /* weights, gradients, moments, device copies and activations */
    size_t activation_bytes;      /* the share that grows with batch x seq */
    double flops;                 /* of one batch */
} ag_estimate;

AG_API ag_status ag_trainer_estimate(ag_model *model, const ag_trainer_options *options, ag_estimate *out);

/* Changes the length of the schedule, from the next step on. */
AG_API void ag_trainer_set_steps(ag_trainer *trainer, size_t steps);

/* One update over any number of windows, taken `batch` at a time; every target weighs the same.
 * tokens and targets are [n_windows][seq]. `result` may be NULL. A step that fails changes nothing.
 * After ten skipped steps in a row the status is AG_ERR_DIVERGED. */
AG_API ag_status ag_trainer_step(ag_trainer *trainer, size_t n_windows, const int32_t *tokens,
                                 const int32_t *targets, ag_step_result *result);

/* The last step's gradient of the mean loss, before clipping. */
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
