/* Fills an executable's feeds from tokens. Call these after ag__executable_begin. */
#ifndef AG_INFERENCE_FEEDS_H
#define AG_INFERENCE_FEEDS_H

#include "sched/executable.h"

/* The tokens and the targets, which may be NULL, are [n_sequences][length], and are padded. Each sequence
 * starts at position `first`. */
void ag__feed_sequences(ag__executable *exe, size_t n_sequences, size_t length, size_t first,
                        const int32_t *tokens, const int32_t *targets);

#endif
