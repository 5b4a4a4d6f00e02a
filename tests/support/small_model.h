/* A small model with awkward sizes, Q/K norms, biases and weights that hide nothing, for tests that run one.
 */
#ifndef TEST_SMALL_MODEL_H
#define TEST_SMALL_MODEL_H

#include <anegrad/train.h>

#include "support/support.h"

enum { SMALL_VOCAB = 37, SMALL_SEQ = 9, SMALL_WINDOWS = 5 };

/* Zero is fp32 on one thread, two layers, and a tied head. */
typedef struct small_setup {
    const char *precision, *dw, *weights, *norm;
    size_t      threads, lora_rank, n_layers, vocab_size;
    bool        untied;
} small_setup;

typedef struct small_model {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
} small_model;

/* Each way of running a model on the CPU. The first is plain fp32. */
extern const small_setup SMALL_SETUPS[6];

/* Gains are from 0.3 to 2, and no bias or adapter is zero. Call small_model_close whatever the status. */
ag_status   small_model_try(const small_setup *setup, small_model *out);
small_model small_model_open(const small_setup *setup);
void        small_model_close(small_model *m);

/* Makes m->trainer. The size is filled in; a zero seq is SMALL_SEQ, and there is no warm-up by default. */
void small_model_train(small_model *m, ag_trainer_options options);
/* One step on windows of small_tokens(), from window `first` on. */
ag_step_result small_model_step(const small_model *m, size_t first, size_t n_windows);
/* 4096 fixed tokens. The targets are the same, one further on. */
const int32_t *small_tokens(void);

/* Of the weights, and of all of the trainer's state. */
uint64_t small_model_fingerprint(const small_model *m);
/* A parameter's values or its gradient, to be freed. */
float *small_model_values(const small_model *m, const char *name);
float *small_model_gradient(const small_model *m, const char *name);
/* Each trained parameter's gradient is that of `expected`, within a relative L2 error. */
void expect_same_gradients(const small_model *actual, const small_model *expected, double tolerance);

#endif
