/* Continuous batching: continues many prompts, several at a time. */
#ifndef AG_TEXT_BATCHING_H
#define AG_TEXT_BATCHING_H

#include <anegrad/text.h>

#include "text/generate/completion.h"

typedef struct ag__request {
    const int32_t *prompt;
    size_t         n_prompt, max_tokens;
} ag__request;

/* Gets each request's completion, in the order of the requests. */
typedef ag_status (*ag__completion_fn)(void *user, size_t index, const ag__completion *completion);

typedef struct ag__requests {
    const ag__request *items;
    size_t             count;
    ag__completion_fn  take;
    void              *user;
} ag__requests;

/* Request i samples with the seed plus i, so its text does not depend on the others. Adds to the totals. */
ag_status ag__complete_all(ag_model *model, const ag_tokenizer *tokenizer, const ag__requests *requests,
                           const ag_generator_options *sampling, size_t batch, ag_answer_totals *totals);

#endif
