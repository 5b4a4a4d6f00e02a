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
    size_t batch;       /* the most windows to score at once; as many as hold 1,024 tokens */
    size_t max_windows; /* above 0, scores only that many, evenly spread */
    /* If not NULL, the call is collective, and the ranks share out rank 0's windows: see exchange.h. */
    const struct ag_exchange *exchange;
} ag_evaluate_options;

/* The mean loss per target over the held-out windows, in nats. `n_targets` may be NULL. */
AG_API ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset,
                                   const ag_evaluate_options *options, double *loss, size_t *n_targets);

#ifdef __cplusplus
}
#endif
#endif
