/* Text: tokenizers, data sets and generation, and a model's loss on a data set. */
#ifndef ANEGRAD_TEXT_H
#define ANEGRAD_TEXT_H

#include "data.h"
#include "generate.h"
#include "tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_evaluate_options {
    size_t size;
    size_t batch;       /* The most windows to score at once. Default: as many as hold 1,024 tokens. */
    size_t max_windows; /* Scores only this many windows, evenly spread. Default: all. */
    /* If not NULL, the call is collective, and the ranks share out rank 0's windows: see exchange.h. */
    const struct ag_exchange *exchange;
    ag_stop_fn                should_stop; /* Non-zero ends the call with AG_ERR_CANCELLED. */
    void                     *should_stop_user;
} ag_evaluate_options;

/* The mean cross-entropy for each target of the held-out windows, in nats. `n_targets` may be NULL. */
AG_API ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset,
                                   const ag_evaluate_options *options, double *loss, size_t *n_targets);

#ifdef __cplusplus
}
#endif
#endif
