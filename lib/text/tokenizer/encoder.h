/* Text to token ids. */
#ifndef AG_TEXT_ENCODER_H
#define AG_TEXT_ENCODER_H

#include "text/tokenizer/tokenizer.h"

/* Where an added token stands in a text, and among the ids. */
typedef struct ag__anchor {
    size_t offset, index;
} ag__anchor;

typedef AG__LIST(ag__anchor) ag__anchors;

/* One thread's working memory. Set `tokenizer` and zero the rest. */
struct ag__encoder {
    const ag_tokenizer     *tokenizer;
    ag__matcher             matcher;
    ag__bpe_scratch         scratch;
    ag__string              normalized[2], spaced;
    struct ag__cached_word *cache;
    size_t                  n_words;
    ag__ids                *ids; /* where the current call appends */
    ag__anchors *anchors;        /* if set, it gets the added tokens that are matched before normalizing */
};

typedef enum ag__text_place {
    AG__TEXT_STARTS,
    AG__TEXT_CONTINUES /* it follows other text, so it gains no leading space */
} ag__text_place;

/* Appends the text's tokens. */
ag_status ag__encode(ag__encoder *encoder, ag__span text, ag__text_place place, ag__ids *ids);
void      ag__encoder_free(ag__encoder *encoder);

/* Whether the id is a stop token, the end-of-text token or the turn-end token. */
bool ag__ends_text(const ag_tokenizer *tokenizer, int32_t id);

/* These two put the tokenizer's BOS before, and its end-of-text token after, the text whose ids start at
 * `first`. Neither adds a token that the text already has. Any stop token or turn-end token counts as an
 * end, even with white space after it. The ids carry no flags yet. */
ag_status ag__add_bos(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first);
ag_status ag__add_eos(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first);

/* The text after the tokenizer's normalizers, until the encoder's next call. */
ag_status ag__normalize(ag__encoder *encoder, ag__span *text, ag__text_place place);

/* The last place past `from` where encoding the two sides apart changes no token, or 0. */
size_t ag__last_cut(const ag_tokenizer *tokenizer, ag__span text, size_t from);

/* Hands `ids` to the caller if `status` is AG_OK, and frees them otherwise. */
ag_status ag__ids_finish(ag_status status, ag__ids *ids, int32_t **items, size_t *count);

#endif
