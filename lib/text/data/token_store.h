/* A long sequence of tokens, made of segments: parts of mapped files, and what is appended. Appended tokens
 * move to a nameless temporary file once they are many, so a store may be larger than memory. */
#ifndef AG_TEXT_TOKEN_STORE_H
#define AG_TEXT_TOKEN_STORE_H

#include "base/file.h"
#include "base/memory.h"
#include "base/string.h"

/* Little-endian tokens of 1, 2 or 4 bytes, in a file or, where `file` is empty, among those appended. */
typedef struct ag__segment {
    ag__mapping file;
    size_t      offset_bytes, count, width;
    size_t      start; /* its place in the store */
} ag__segment;

/* Set `width`, that of appended tokens, and zero the rest. */
typedef struct ag__token_store {
    size_t width, count;
    AG__LIST(ag__segment) segments;
    ag__string  buffer; /* appended, and not yet in the temporary file */
    int         spill_descriptor;
    bool        has_spill;
    size_t      spilled_bytes;
    ag__mapping spill;
} ag__token_store;

/* The bytes that a token of a vocabulary needs. */
static inline size_t ag__token_width(size_t vocab_size) {
    return vocab_size <= 1 << 8 ? 1 : vocab_size <= 1 << 16 ? 2 : 4;
}

ag_status ag__token_store_append(ag__token_store *store, const int32_t *ids, size_t count);
/* The file outlives the store. */
ag_status ag__token_store_add_segment(ag__token_store *store, ag__segment segment);
/* Ends the writing; reading may follow. */
ag_status ag__token_store_finish(ag__token_store *store);
void      ag__token_store_read(const ag__token_store *store, size_t start, size_t count, int32_t *ids);
void      ag__token_store_free(ag__token_store *store);

/* Reads from a segment of a file, with `start` counted within the segment. */
void ag__segment_read(const ag__segment *segment, size_t start, size_t count, int32_t *ids);
void ag__pack_ids(void *bytes, size_t width, const int32_t *ids, size_t count);

#endif
