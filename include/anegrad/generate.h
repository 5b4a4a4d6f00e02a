/* Generating text from a model. */
#ifndef ANEGRAD_GENERATE_H
#define ANEGRAD_GENERATE_H

#include "model.h"
#include "tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a run recorded that the tokenizer's model was tuned on: "chat", "raw", or NULL for no record. */
AG_API const char *ag_tokenizer_prompt_format(const ag_tokenizer *tokenizer);

/* ---- Sampling, for a loop of your own on an ag_decoder ---- */

typedef struct ag_sampler ag_sampler;

/* They apply in the order of transformers: repetition_penalty, temperature, top_k, top_p, min_p. */
typedef struct ag_sampler_options {
    size_t   size;
    double   temperature; /* Default: 0, which is greedy. */
    size_t   top_k;       /* Keeps the k likeliest tokens. Default: all. */
    double   top_p;       /* Keeps the fewest tokens whose probabilities sum to this. Default: 1. */
    uint64_t seed;
    /* Divides the logit of each token in the history; 1 is no penalty. Default: the folder's, or 1. */
    double repetition_penalty;
    /* Drops tokens that are less likely than this share of the likeliest. A negative value keeps all.
     * Default: the folder's, or all. */
    double min_p;
    /* If not NULL, the generation_config.json of its folder gives the two defaults above. */
    const ag_tokenizer *tokenizer;
} ag_sampler_options;

AG_API ag_status ag_sampler_create(const ag_sampler_options *options, ag_sampler **out);
AG_API void      ag_sampler_destroy(ag_sampler *sampler);
/* Chooses the next token. `history` is the prompt and the tokens since, for the repetition penalty. */
AG_API ag_status ag_sampler_pick(ag_sampler *sampler, const float *logits, size_t n_logits,
                                 const int32_t *history, size_t n_history, int32_t *id);

/* ---- Generating text ---- */

typedef struct ag_generator ag_generator;

/* Called for each new token with the whole characters that it completes, which may be none. Non-zero
 * ends the generation there. */
typedef int (*ag_text_fn)(void *user, const char *text, size_t length);

/* The sampling fields are those of ag_sampler_options, with the defaults of the generator's tokenizer. */
typedef struct ag_generator_options {
    size_t     size;
    size_t     max_tokens; /* The most new tokens in one run. Default: 256. */
    double     temperature;
    size_t     top_k;
    double     top_p;
    uint64_t   seed;
    ag_text_fn on_text;
    void      *on_text_user;
    double     repetition_penalty;
    double     min_p;
    /* Asked between kernels. Stopping ends the text, or gives AG_ERR_CANCELLED while the prompt is read. */
    ag_stop_fn should_stop;
    void      *should_stop_user;
} ag_generator_options;

/* Its pointers last until the generator's next call. */
typedef struct ag_generation {
    size_t         size;
    const int32_t *ids; /* the new tokens, a stop token included */
    size_t         n_ids;
    const char    *text; /* without the stop token; NUL-terminated, valid UTF-8 */
    size_t         length;
    size_t         n_reused; /* tokens of the prompt that the KV cache already held */
    double         prompt_seconds, decode_seconds;
} ag_generation;

/* The model and the tokenizer outlive the generator, and the weights stay as they are while it lives. */
AG_API ag_status ag_generator_create(ag_model *model, const ag_tokenizer *tokenizer,
                                     const ag_generator_options *options, ag_generator **out);
AG_API void      ag_generator_destroy(ag_generator *generator);

/* Continues a prompt. What it shares with the start of the last run is not computed again, so a chat
 * passes the whole conversation each turn. An empty prompt starts a new document. */
AG_API ag_status ag_generator_run(ag_generator *generator, const int32_t *prompt, size_t n_prompt,
                                  ag_generation *result);

#ifdef __cplusplus
}
#endif
#endif
