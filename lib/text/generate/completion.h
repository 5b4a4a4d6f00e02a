/* One prompt and the tokens that continue it. It knows when to stop, and makes text of whole characters. */
#ifndef AG_TEXT_COMPLETION_H
#define AG_TEXT_COMPLETION_H

#include <anegrad/generate.h>

#include "text/tokenizer/tokenizer.h"

enum { AG__DEFAULT_MAX_TOKENS = 256 };

/* Set the first two and zero the rest. It may be started many times. */
typedef struct ag__completion {
    const ag_model     *model;
    const ag_tokenizer *tokenizer;

    ag__ids    sequence; /* the prompt, and the tokens since */
    size_t     n_prompt, max_tokens;
    int32_t    turn_end;
    bool       is_done, has_stopped; /* the second is for a stop token, and not a limit */
    ag__string text;                 /* without the stop token */
    ag__string partial;              /* the bytes of a character that is not whole yet */
} ag__completion;

/* An empty prompt starts a new document. `prompt` may point into the old sequence. */
ag_status ag__completion_start(ag__completion *c, const int32_t *prompt, size_t n_prompt, size_t max_tokens);
/* Adds the token that the sampler picks. */
ag_status ag__completion_advance(ag__completion *c, ag_sampler *sampler, const float *logits);
/* Ends it early. */
ag_status ag__completion_end(ag__completion *c);
void      ag__completion_free(ag__completion *c);

ag_status ag__sampler_for(const ag_generator_options *options, const ag_tokenizer *tokenizer,
                          ag_sampler **out);

static inline size_t ag__common_prefix(const int32_t *a, const int32_t *b, size_t most) {
    size_t length = 0;
    while (length < most && a[length] == b[length])
        length++;
    return length;
}

#endif
