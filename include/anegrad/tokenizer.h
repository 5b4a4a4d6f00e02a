/* Tokenizers and chat templates. A loaded tokenizer never changes, so threads may share it. */
#ifndef ANEGRAD_TOKENIZER_H
#define ANEGRAD_TOKENIZER_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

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

#ifdef __cplusplus
}
#endif
#endif
