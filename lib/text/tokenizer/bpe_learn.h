/* Learning byte-pair merges from counted words. */
#ifndef AG_TEXT_BPE_LEARN_H
#define AG_TEXT_BPE_LEARN_H

#include "text/tokenizer/bpe.h"

/* Zeroed is empty. */
typedef struct ag__learned_bpe {
    ag__dictionary tokens; /* their bytes, in the order of their ids: the 256 single bytes come first */
    ag__ids        merges; /* left and right of each in turn */
} ag__learned_bpe;

/* Merges the commonest pair, the one of lower ids among equals, until there are `n_tokens` or no pair
 * occurs twice. Each entry of `words` holds its count. */
ag_status ag__bpe_learn(const ag__dictionary *words, size_t n_tokens, ag__learned_bpe *learned);

#endif
