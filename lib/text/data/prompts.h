/* Reads rows that are to be answered. They have the layouts of training data, but need no reply. */
#ifndef AG_TEXT_PROMPTS_H
#define AG_TEXT_PROMPTS_H

#include <anegrad/data.h>

#include "text/tokenizer/tokenizer.h"

#define AG__ANSWER_KEY "generated"

typedef struct ag__prompt {
    ag__ids ids;
    char   *row; /* as one JSON object, without any earlier answer */
} ag__prompt;

typedef AG__LIST(ag__prompt) ag__prompts;

/* `out` is zeroed, and is to be freed even after a failure. A prompt of more than `most_tokens` is a bad row,
 * unless that is 0. */
ag_status ag__prompts_read(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                           size_t most_tokens, ag__prompts *out);
void      ag__prompts_free(ag__prompts *prompts);

#endif
