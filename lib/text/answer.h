/* What scoring answers shares with a run's before and after. */
#ifndef AG_TEXT_ANSWER_H
#define AG_TEXT_ANSWER_H

#include <anegrad/text.h>

enum { AG__SPARE_ANSWER_TOKENS = 16 }; /* how far an answer may run past the expected one */

/* The tokens before the first that ends a reply, or is AG_NO_TARGET. */
size_t ag__reply_length(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids);

#endif
