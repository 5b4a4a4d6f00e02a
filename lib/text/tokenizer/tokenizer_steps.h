/* The sections of tokenizer.json that surround its model. */
#ifndef AG_TEXT_TOKENIZER_STEPS_H
#define AG_TEXT_TOKENIZER_STEPS_H

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

/* Reads "normalizer" and "pre_tokenizer", and checks "decoder". */
ag_status ag__tokenizer_read_steps(ag_tokenizer *tokenizer, const cJSON *root);
/* Reads "post_processor", once the vocabulary's size is known. */
ag_status ag__tokenizer_read_post_processor(ag_tokenizer *tokenizer, const cJSON *root);

#endif
