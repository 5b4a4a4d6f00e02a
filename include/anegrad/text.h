/* Text: tokenizers, data sets, evaluation and generation. */
#ifndef ANEGRAD_TEXT_H
#define ANEGRAD_TEXT_H

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Tokenizers. A loaded one never changes, so threads may share it. ---- */

typedef struct ag_tokenizer ag_tokenizer;

/* `path` is a tokenizer.json, or a model folder, which also gives the stop ids and the chat template.
 * For NULL, or a folder with no tokenizer, a byte is a token. */
AG_API ag_status ag_tokenizer_load(const char *path, ag_tokenizer **out);
AG_API void      ag_tokenizer_destroy(ag_tokenizer *tokenizer);

/* Writes the tokenizer's files and chat template into a folder. Bytes need no file. */
AG_API ag_status ag_tokenizer_save(const ag_tokenizer *tokenizer, const char *folder);

/* The largest id plus one. */
AG_API size_t ag_tokenizer_vocab_size(const ag_tokenizer *tokenizer);

/* Non-zero `add_special` adds what the tokenizer puts around a text, such as a BOS. *ids is freed
 * with ag_free. */
AG_API ag_status ag_tokenizer_encode(const ag_tokenizer *tokenizer, const char *text, size_t length,
                                     int add_special, int32_t **ids, size_t *n_ids);
/* A conversation in the model's chat format, up to where the assistant's next reply starts. */
AG_API ag_status ag_tokenizer_encode_chat(const ag_tokenizer *tokenizer, const char *const *roles,
                                          const char *const *contents, size_t n_messages, int32_t **ids,
                                          size_t *n_ids);
/* *text is NUL-terminated, has U+FFFD for invalid UTF-8, and is freed with ag_free. `length` may be NULL. */
AG_API ag_status ag_tokenizer_decode(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                                     char **text, size_t *length);

typedef struct ag_tokenizer_train_options {
    size_t    size;
    size_t    vocab_size; /* with the 256 bytes and <|endoftext|>; 4096 */
    ag_log_fn log;        /* told of skipped files */
    void     *log_user;
} ag_tokenizer_train_options;

/* Learns a byte-level BPE from files and folders of text or JSONL. */
AG_API ag_status ag_tokenizer_train(const char *const *paths, size_t n_paths,
                                    const ag_tokenizer_train_options *options, ag_tokenizer **out);

/* ---- Data sets: text, JSONL and token files, as windows of `seq` tokens. ---- */

typedef struct ag_dataset ag_dataset;

typedef struct ag_dataset_options {
    size_t              size;
    const ag_tokenizer *tokenizer;    /* needed only while opening; NULL makes a byte a token */
    size_t              vocab_size;   /* the model's: every id must be below it; the tokenizer's */
    size_t              seq;          /* 256 */
    double              val_fraction; /* held out, from the end: 0 trains on all, 1 scores all */
    ag_log_fn           log;          /* told of skipped files, and of cut and dropped examples */
    void               *log_user;
} ag_dataset_options;

typedef struct ag_dataset_info {
    size_t   size;
    size_t   n_files, n_skipped_files;
    size_t   n_tokens;
    size_t   n_examples;      /* prompt and chat rows, one to a window; 0 where all is running text */
    size_t   n_cut;           /* examples that lost their end to `seq` */
    size_t   n_dropped;       /* examples with nothing to train on within `seq` */
    size_t   n_train_windows; /* in one epoch */
    size_t   n_val_windows;
    uint64_t fingerprint; /* of the tokens and their loss mask, wherever and however they are stored */
} ag_dataset_info;

/* Reads files and folders, in the order given. Fails if either part has too few tokens. */
AG_API ag_status ag_dataset_open(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                                 ag_dataset **out);
AG_API void      ag_dataset_destroy(ag_dataset *dataset);
AG_API void      ag_dataset_describe(const ag_dataset *dataset, ag_dataset_info *info);

/* Writes all tokens as one token file, which later opens with no tokenizing. */
AG_API ag_status ag_dataset_save(const ag_dataset *dataset, const char *path);

/* Windows [first, first + n_windows) of an endless order that depends on the seed alone: shuffled
 * epochs, each at a new offset. tokens and targets are [n_windows][seq]. */
AG_API ag_status ag_dataset_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                          size_t n_windows, int32_t *tokens, int32_t *targets);
/* The held-out windows, in order. A short one is padded with token 0 and AG_NO_TARGET. */
AG_API ag_status ag_dataset_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows,
                                        int32_t *tokens, int32_t *targets);

typedef struct ag_evaluate_options {
    size_t size;
    size_t batch;       /* the most windows to score at once; as many as hold 1,024 tokens */
    size_t max_windows; /* above 0, scores only that many, evenly spread */
    /* If not NULL, the call is collective, and the ranks share out rank 0's windows: see exchange.h. */
    const struct ag_exchange *exchange;
} ag_evaluate_options;

/* The mean loss per target over the held-out windows, in nats. `n_targets` may be NULL. */
AG_API ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset,
                                   const ag_evaluate_options *options, double *loss, size_t *n_targets);

/* ---- Generation. ---- */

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
