/* The sections of tokenizer.json that surround its model. */
#ifndef AG_TEXT_TOKENIZER_STEPS_H
#define AG_TEXT_TOKENIZER_STEPS_H

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

/* Reads "normalizer" and "pre_tokenizer", and checks "decoder". */
ag_status ag__tokenizer_read_steps(ag_tokenizer *tokenizer, const cJSON *root);
/* Reads "post_processor", once the vocabulary's size is known. */
ag_status ag__tokenizer_read_post_processor(ag_tokenizer *tokenizer, const cJSON *root);

/* Appends a split pattern. `how` has all but its code. */
ag_status ag__tokenizer_add_pattern(ag_tokenizer *tokenizer, const char *regex, ag__pattern how);
/* Whether a normalizer turns each space into a space mark. */
bool ag__normalizes_spaces(const ag_tokenizer *tokenizer);

#endif
