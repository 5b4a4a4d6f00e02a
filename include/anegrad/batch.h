/* Batches of examples of any length, and running a model on them: scoring, and decoding with a KV cache. */
#ifndef ANEGRAD_BATCH_H
#define ANEGRAD_BATCH_H

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Examples, end to end. Each array has one element for each token, and is read only during the call. Examples
 * are packed side by side with no padding, and those that start with the same tokens share that work. */
typedef struct ag_batch {
    size_t         size;
    size_t         n_examples;
    const size_t  *lengths; /* of each example */
    const int32_t *tokens;
    /* What each token should predict, or AG_NO_TARGET. Default: the example's next token. */
    const int32_t *targets;
    /* In training, the loss is the sum of weight x cross-entropy over the targets, divided by `divisor`. A
     * weight may be negative. Default: 1 each. */
    const float *weights;
    /* The batches of one update add up their divisors. Default: this batch's number of targets. */
    double divisor;
} ag_batch;

/* What to compute. Each array is the caller's, or NULL if it is not wanted, and has a row for each token. */
typedef struct ag_forward_options {
    size_t size;
    float *log_probs; /* [tokens]: of the token's target, in nats; 0 where it has none */
    float *logits;    /* [tokens][vocabulary] */
    float *hidden;    /* [tokens][hidden size]: the residual stream, without the head's norm */
    /* The hidden states are taken after this many layers; AG_ZERO takes the embeddings. Default: all layers.
     */
    int64_t hidden_layers;
    /* The most tokens to run at once, unless one example is longer. Default: 1024. */
    size_t max_tokens;
} ag_forward_options;

/* The forward pass, with no gradients. */
AG_API ag_status ag_model_forward(ag_model *model, const ag_batch *batch, const ag_forward_options *options);

/* With 0, scoring and decoding use the base model alone, until the adapter is switched on again. Training
 * needs it on. */
AG_API void ag_model_use_adapter(ag_model *model, int is_on);

/* ---- Decoding several sequences at once. ag_decoder_feed and ag_decoder_rewind work on the first. ---- */

typedef struct ag_decoder_options {
    size_t     size;
    size_t     capacity;    /* tokens in each sequence. It must be given */
    size_t     n_sequences; /* Default: 1. */
    ag_stop_fn should_stop; /* asked between kernels; the call then fails with AG_ERR_CANCELLED */
    void      *should_stop_user;
} ag_decoder_options;

AG_API ag_status ag_decoder_create_with(ag_model *model, const ag_decoder_options *options, ag_decoder **out);

/* Appends example i, which may be empty, to sequence i. Unless `logits` is NULL, *logits is
 * [n_examples][vocabulary] until the decoder's next call, with the scores of the next token of each sequence
 * that grew. A call that fails appends nothing. */
AG_API ag_status ag_decoder_feed_batch(ag_decoder *decoder, const ag_batch *batch, const float **logits);

/* Makes sequence `to` the first n_tokens of sequence `from`, so that a shared prefix is computed once. With
 * the same sequence twice, it rewinds. */
AG_API ag_status ag_decoder_copy(ag_decoder *decoder, size_t from, size_t to, size_t n_tokens);

#ifdef __cplusplus
}
#endif
#endif
