/* Files of token ids: our own, llm.c's with their header, and llama2.c's raw 16-bit ones.
 * docs/data.md gives the layouts. */
#ifndef AG_TEXT_TOKEN_FILE_H
#define AG_TEXT_TOKEN_FILE_H

#include "text/data/stream.h"
#include "text/data/token_store.h"
#include "text/tokenizer/chat.h"

/* Data has two parts: running text, and examples. An example's tokens are 32 bits wide, and hold
 * AG__TRAINED and AG__STARTS_EXAMPLE beside the id. */
enum { AG__TEXT_PART, AG__EXAMPLE_PART, AG__N_PARTS };
enum { AG__STARTS_EXAMPLE = 1 << 29, AG__EXAMPLE_FLAGS = AG__TRAINED | AG__STARTS_EXAMPLE };

typedef struct ag__token_file {
    ag__segment parts[AG__N_PARTS];
    uint64_t    tokenizer; /* its fingerprint; 0 where the file does not say */
} ag__token_file;

bool ag__has_token_header(const ag__mapping *file);

/* Checks the whole file, every id included, and folds each part's tokens into `hashes`. */
ag_status ag__token_file_read(const char *path, const ag__mapping *file, size_t vocab_size,
                              const ag__caller *caller, uint64_t hashes[AG__N_PARTS],
                              ag__token_file *contents);
/* Writes the first counts[part] tokens of each part. */
ag_status ag__token_file_write(const char *path, const ag__token_store parts[AG__N_PARTS],
                               const size_t counts[AG__N_PARTS], uint64_t tokenizer);

/* Gives the same however the tokens are divided among calls. Stored checksums depend on its exact bits. */
static inline uint64_t ag__hash_ids(uint64_t hash, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hash = (hash + 1 + (uint32_t)ids[i]) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    return hash;
}

#endif
