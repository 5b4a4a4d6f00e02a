/* The tokens of a GGUF file, with their roles, and the merges that SentencePiece's scores stand for. Messages
 * lack the file's name. */
#ifndef AG_TEXT_GGUF_VOCABULARY_H
#define AG_TEXT_GGUF_VOCABULARY_H

#include "base/gguf.h"
#include "text/tokenizer/gguf_conventions.h"
#include "text/tokenizer/tokenizer.h"

enum { AG__GGUF_MOST_MERGES = 1 << 20 };

typedef struct ag__gguf_token {
    ag__span            text; /* in the file */
    ag__gguf_token_type type;
} ag__gguf_token;

typedef struct ag__gguf_vocabulary {
    ag__gguf       *file;
    const char     *kind; /* the tokenizer's "model" */
    ag__gguf_token *tokens;
    size_t          count;                       /* 0 if the file has no tokenizer */
    int32_t         role_ids[AG__N_ROLE_TOKENS]; /* or AG__NO_TOKEN */
    ag__dictionary  ids;                         /* from a token's text, after ag__gguf_index_tokens */
} ag__gguf_vocabulary;

/* Free *v even on failure. */
ag_status ag__gguf_vocabulary_read(ag__gguf *file, ag__gguf_vocabulary *v);
void      ag__gguf_vocabulary_free(ag__gguf_vocabulary *v);
ag_status ag__gguf_index_tokens(ag__gguf_vocabulary *v);
ag_status ag__gguf_list_stops(const ag__gguf_vocabulary *v, ag__ids *stops);

/* The token `id`, of `length` bytes, is made of those before `cut` and those from it on. */
typedef struct ag__gguf_merge {
    double   score;
    uint32_t id, cut, length;
} ag__gguf_merge;
typedef AG__LIST(ag__gguf_merge) ag__gguf_merges;

/* For a SentencePiece vocabulary that has been indexed. The best comes first. */
ag_status ag__gguf_rank_merges(const ag__gguf_vocabulary *v, ag__gguf_merges *merges);

/* As ag__gguf_next_string, for item `index` of the tokens or the merges, which it checks. */
ag_status ag__gguf_next_text(const ag__gguf_value *array, const unsigned char **at, size_t index,
                             ag__span *text);
/* Where a list that ends with a NULL has the text, or SIZE_MAX. */
size_t ag__gguf_place_in(const char *const *list, ag__span text);

/* Whether it is matched in a text before the text is split into words. */
static inline bool ag__gguf_is_added(const ag__gguf_token *token) {
    return token->type == AG__TOKEN_CONTROL || token->type == AG__TOKEN_USER_DEFINED ||
           token->type == AG__TOKEN_UNKNOWN;
}

#endif
