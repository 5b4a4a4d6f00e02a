/* Byte-pair encoding: a vocabulary, its ranked merges, and the merging of one word. */
#ifndef AG_TEXT_BPE_H
#define AG_TEXT_BPE_H

#include "text/heap.h"
#include "text/tokenizer/table.h"

enum { AG__NO_TOKEN = -1 };

typedef AG__LIST(int32_t) ag__ids;

ag_status ag__ids_append(ag__ids *ids, const int32_t *items, size_t count);

typedef struct ag__bpe {
    ag__dictionary vocabulary;    /* from a token, written as in tokenizer.json, to its id */
    ag__table      merges;        /* from a pair of ids to rank << 32 | the merged id */
    int32_t        byte_ids[256]; /* the byte-level alphabet, or the fallback tokens <0x00> to <0xFF> */
    int32_t        unknown_id;
    bool           is_byte_level;
    bool           fuses_unknown;
    bool           prefers_whole_words; /* "ignore_merges": a word in the vocabulary is one token */
} ag__bpe;

/* What merging needs, kept from word to word. Zeroed is ready. */
typedef struct ag__bpe_scratch {
    AG__LIST(struct ag__symbol) symbols;
    ag__heap   queue;
    ag__string spelling;
} ag__bpe_scratch;

int32_t ag__bpe_find(const ag__bpe *bpe, ag__span spelling); /* or AG__NO_TOKEN */
/* Appends the word's tokens, in O(n log n) for n bytes. */
ag_status ag__bpe_encode(const ag__bpe *bpe, ag__span word, ag__bpe_scratch *scratch, ag__ids *ids);
void      ag__bpe_scratch_free(ag__bpe_scratch *scratch);

/* Byte-level vocabularies spell each byte as one printable character, as GPT-2's does. */
void ag__byte_level_spell(ag__string *spelling, ag__span bytes);
/* The reverse. Text that is no such spelling stands for itself. */
void ag__byte_level_read(ag__string *bytes, ag__span spelling);

#endif
