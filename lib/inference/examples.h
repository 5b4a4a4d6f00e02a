/* A copy of the caller's examples, checked and in one form, however they were given. */
#ifndef AG_INFERENCE_EXAMPLES_H
#define AG_INFERENCE_EXAMPLES_H

#include <anegrad/batch.h>

#include "graph/graph.h"

typedef struct ag__example {
    size_t first;  /* in the arrays of tokens */
    size_t length; /* that is run: no token after the last target can change the loss */
    size_t whole_length, n_targets;
} ag__example;

typedef struct ag__token {
    int32_t target;
    float   weight;
} ag__token;

/* Zeroed is empty. */
typedef struct ag__examples {
    AG__LIST(ag__example) list;
    AG__LIST(int32_t) ids;
    AG__LIST(ag__token) tokens; /* as many as ids */
    bool runs_every_token;      /* set by the owner, for logits or hidden states */
} ag__examples;

/* Copies the caller's struct. */
ag_status ag__batch_read(const ag_batch *given, ag_batch *batch);
/* Checks its ids and weights, and gives the number of tokens. */
ag_status ag__batch_check(const ag__graph *graph, const ag_batch *batch, size_t *n_tokens);

/* Both add nothing if they fail. A row is an example that is padded to `seq` tokens. */
ag_status ag__examples_add_batch(ag__examples *examples, ag__graph *graph, const ag_batch *given,
                                 double *divisor);
ag_status ag__examples_add_rows(ag__examples *examples, ag__graph *graph, size_t n_rows, size_t seq,
                                const int32_t *tokens, const int32_t *targets, double *divisor);

/* Keeps the first `count`, and the memory. */
void ag__examples_truncate(ag__examples *examples, size_t count);
void ag__examples_free(ag__examples *examples);

#endif
