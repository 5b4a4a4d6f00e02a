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

typedef struct ag_generator ag_generator;

/* Called for each new token with the whole characters that it completes, which may be none. Non-zero
 * ends the generation there. */
typedef int (*ag_text_fn)(void *user, const char *text, size_t length);

typedef struct ag_generator_options {
    size_t     size;
    size_t     max_tokens;  /* new tokens in one run; 256 */
    double     temperature; /* 0 is greedy */
    size_t     top_k;       /* 0 keeps all */
    double     top_p;       /* 0 and 1 keep all */
    uint64_t   seed;
    ag_text_fn on_text;
    void      *on_text_user;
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
