/* Tokenizers and chat templates. A loaded tokenizer never changes, so threads may share it. */
#ifndef ANEGRAD_TOKENIZER_H
#define ANEGRAD_TOKENIZER_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_tokenizer ag_tokenizer;

/* `path` is a tokenizer.json, or a model's folder or GGUF file, which also gives the stop ids and the chat
 * template. For NULL, or a folder with no tokenizer, a byte is a token. */
AG_API ag_status ag_tokenizer_load(const char *path, ag_tokenizer **out);
/* The same for a model with an adapter, which may be NULL. The tokenizer, chat template and stop ids are the
 * adapter's where its folder has them, and otherwise the base model's. */
AG_API ag_status ag_tokenizer_load_for_adapter(const char *base, const char *adapter, ag_tokenizer **out);
AG_API void      ag_tokenizer_destroy(ag_tokenizer *tokenizer);

/* Writes the tokenizer's files and chat template into a folder. Bytes need no file. */
AG_API ag_status ag_tokenizer_save(const ag_tokenizer *tokenizer, const char *folder);

/* The largest id plus one. */
AG_API size_t ag_tokenizer_vocab_size(const ag_tokenizer *tokenizer);

/* The ids that end generation, as the model folder lists them. The array belongs to the tokenizer. */
AG_API const int32_t *ag_tokenizer_stop_ids(const ag_tokenizer *tokenizer, size_t *n_ids);
/* The token with which the chat template ends a reply, or -1 if there is none. The stop ids of a base
 * model often lack it. */
AG_API int32_t ag_tokenizer_turn_end_id(const ag_tokenizer *tokenizer);

/* Non-zero `add_special` adds what the tokenizer puts around a text, such as a BOS, unless the text
 * already has it. *ids is freed with ag_free. */
AG_API ag_status ag_tokenizer_encode(const ag_tokenizer *tokenizer, const char *text, size_t length,
                                     int add_special, int32_t **ids, size_t *n_ids);

typedef struct ag_chat_options {
    size_t size;
    /* Non-zero ends the text with the start of the assistant's next reply. */
    size_t      add_generation_prompt;
    const char *tools; /* A JSON array of tool definitions. Default: none. */
    /* Variables for the template, each "KEY=VALUE", such as "enable_thinking=false". A VALUE that is
     * not JSON is a string. */
    const char *const *template_args;
    size_t             n_template_args;
} ag_chat_options;

/* Both arrays are freed with ag_free. */
typedef struct ag_chat_tokens {
    size_t   size;
    int32_t *ids;
    /* 1 for each token of a reply, its turn-end token included, and 0 for the rest. It is NULL with
     * add_generation_prompt. A reply is not marked if it has "weight": 0, or if the template leaves out
     * its reasoning. */
    uint8_t *loss_mask;
    size_t   n_ids;
} ag_chat_tokens;

/* Encodes a conversation with the model's chat template, as apply_chat_template does in transformers.
 * `messages` is a JSON array of objects with "role" and "content", and where needed "tool_calls",
 * "reasoning_content" and whatever else the template reads. */
AG_API ag_status ag_tokenizer_encode_messages(const ag_tokenizer *tokenizer, const char *messages,
                                              const ag_chat_options *options, ag_chat_tokens *result);
/* The same for plain messages, with the generation prompt. *ids is freed with ag_free. */
AG_API ag_status ag_tokenizer_encode_chat(const ag_tokenizer *tokenizer, const char *const *roles,
                                          const char *const *contents, size_t n_messages, int32_t **ids,
                                          size_t *n_ids);

/* *text is NUL-terminated, has U+FFFD for invalid UTF-8, and is freed with ag_free. `length` may be NULL. */
AG_API ag_status ag_tokenizer_decode(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                                     char **text, size_t *length);

typedef struct ag_tokenizer_train_options {
    size_t    size;
    size_t    vocab_size; /* It counts the 256 bytes and <|endoftext|>. Default: 4096. */
    ag_log_fn log;        /* Receives a notice for each skipped file. */
    void     *log_user;
} ag_tokenizer_train_options;

/* Learns a byte-level BPE from files and folders of text or JSONL. */
AG_API ag_status ag_tokenizer_train(const char *const *paths, size_t n_paths,
                                    const ag_tokenizer_train_options *options, ag_tokenizer **out);

#ifdef __cplusplus
}
#endif
#endif
