/* Choosing the next token, in the order of transformers: temperature, then top-k, then top-p. */
#ifndef AG_TEXT_SAMPLER_H
#define AG_TEXT_SAMPLER_H

#include "base/error.h"
#include "text/heap.h"

/* Set the first four fields and zero the rest; free(sampler.candidates.items) ends it. */
typedef struct ag__sampler {
    double   temperature; /* 0 takes the largest logit, and the first of equals */
    size_t   top_k;       /* 0 keeps all */
    double   top_p;       /* 0 and 1 keep all */
    uint64_t random;
    ag__heap candidates;
} ag__sampler;

ag_status ag__sample(ag__sampler *sampler, const float *logits, size_t count, int32_t *id);

#endif
