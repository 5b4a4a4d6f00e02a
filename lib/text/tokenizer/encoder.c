#include "text/tokenizer/encoder.h"

#include "base/encoding.h"
#include "base/random.h"
#include "text/tokenizer/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { CACHE_SLOTS = 1 << 15, WORDS_BEFORE_CACHING = 2048, CACHED_BYTES = 14, CACHED_IDS = 4 };

/* Most words of a long text have been met before. */
struct ag__cached_word {
    char    text[CACHED_BYTES];
    uint8_t length, n_ids;
    int32_t ids[CACHED_IDS];
};

static ag_status encode_word(void *user, ag__span word) {
    ag__encoder *encoder = user;
    ag__ids     *ids     = encoder->ids;
    if (++encoder->n_words == WORDS_BEFORE_CACHING) {
        encoder->cache = calloc(CACHE_SLOTS, sizeof *encoder->cache);
        if (!encoder->cache) return AG__NO_MEMORY();
    }
    struct ag__cached_word *slot = NULL;
    if (encoder->cache && word.length <= CACHED_BYTES) {
        slot = &encoder->cache[ag__hash_bytes(0, word.data, word.length) % CACHE_SLOTS];
        if (ag__span_equal(word, (ag__span){slot->text, slot->length}))
            return ag__ids_append(ids, slot->ids, slot->n_ids);
    }
    size_t first = ids->count;
    AG__TRY(ag__bpe_encode(&encoder->tokenizer->bpe, word, &encoder->scratch, ids));
    size_t count = ids->count - first;
    if (slot && count > 0 && count <= CACHED_IDS) {
        slot->length = (uint8_t)word.length;
        slot->n_ids  = (uint8_t)count;
        memcpy(slot->text, word.data, word.length);
        memcpy(slot->ids, ids->items + first, count * sizeof *slot->ids);
    }
    return AG_OK;
}

/* Where a run of text between added tokens stands in the whole. */
typedef enum run_place { FIRST_RUN, CONTINUED_RUN, LATER_RUN } run_place;

static ag_status encode_normalized(ag__encoder *encoder, ag__span text, run_place place) {
    const ag_tokenizer *tokenizer   = encoder->tokenizer;
    ag__span            space       = ag__span_of(tokenizer->marks_spaces ? AG__SPACE_MARK : " ");
    bool                wants_space = tokenizer->leading_space == AG__SPACE_ALWAYS
                                          ? place != CONTINUED_RUN
                                          : tokenizer->leading_space && place == FIRST_RUN;
    bool                adds_space = wants_space && text.data[0] != ' ' && !ag__span_starts_with(text, space);
    if (adds_space || tokenizer->marks_spaces) {
        encoder->spaced.length = 0;
        if (adds_space) ag__span_append(&encoder->spaced, space);
        ag__span_replace(&encoder->spaced, text, ag__span_of(" "), space);
        if (encoder->spaced.failed) return AG__NO_MEMORY();
        text = ag__span_of_string(&encoder->spaced);
    }
    return ag__split_words(tokenizer->patterns, tokenizer->n_patterns, &encoder->matcher, text, encode_word,
                           encoder);
}

ag_status ag__normalize(ag__encoder *encoder, ag__span *text, ag__text_place place) {
    for (size_t i = 0; i < encoder->tokenizer->n_normalizers; i++) {
        ag__string *out = &encoder->normalized[i % 2];
        out->length     = 0;
        switch (encoder->tokenizer->normalizers[i]) {
        case AG__NORMALIZE_NFC: ag__append_nfc(out, *text); break;
        case AG__NORMALIZE_REPLACE:
            ag__span_replace(out, *text, ag__span_of(" "), ag__span_of(AG__SPACE_MARK));
            break;
        case AG__NORMALIZE_PREPEND:
            if (place == AG__TEXT_STARTS && text->length) ag__span_append(out, ag__span_of(AG__SPACE_MARK));
            ag__span_append(out, *text);
        }
        if (out->failed) return AG__NO_MEMORY();
        *text = ag__span_of_string(out);
    }
    return AG_OK;
}

/* The longest added token that `text` starts with, or NULL. */
static const ag__added_token *match_added(const ag__added_set *set, ag__span text, size_t *length) {
    const ag__added_token *longest = NULL;
    int32_t                node    = 0;
    for (size_t i = 0; i < text.length; i++) {
        const uint64_t *next = ag__table_find(&set->trie, ag__pair_key(node, (unsigned char)text.data[i]));
        if (!next) break;
        node                  = (int32_t)*next;
        const uint64_t *index = ag__table_find(&set->trie, ag__pair_key(node, AG__TRIE_END));
        if (!index) continue;
        longest = &set->tokens.items[*index];
        *length = i + 1;
    }
    return longest;
}

static size_t skip_space_forward(ag__span text, size_t at) {
    for (size_t next = at; at < text.length && ag__is_white_space(ag__span_next(text, &next));)
        at = next;
    return at;
}

static size_t skip_space_back(ag__span text, size_t at, size_t limit) {
    for (size_t previous = at; at > limit && ag__is_white_space(ag__span_previous(text, &previous));)
        at = previous;
    return at;
}

/* The \w of Rust's regex crate, but for its few alphabetic symbols. */
static bool is_in_word(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200C || character == 0x200D;
}

/* Whether a token that was found from `start` to `end` stays plain text. */
static bool is_passed_over(const ag_tokenizer *tokenizer, const ag__added_token *token, ag__span text,
                           size_t start, size_t end) {
    if (token->is_special && tokenizer->splits_special_tokens) return true;
    return token->is_single_word && ((start > 0 && is_in_word(ag__span_previous(text, &start))) ||
                                     (end < text.length && is_in_word(ag__span_next(text, &end))));
}

typedef ag_status (*run_fn)(ag__encoder *encoder, ag__span text, run_place place);

/* Emits the set's tokens, leftmost and then longest, and passes on the runs of text between them. */
static ag_status split_added(ag__encoder *encoder, const ag__added_set *set, ag__span text, run_place place,
                             run_fn encode_run) {
    size_t done = 0, length = 0;
    for (size_t at = 0; set->tokens.count > 0 && at < text.length; at++) {
        if (!set->starts_token[(unsigned char)text.data[at]]) continue;
        const ag__added_token *token = match_added(set, ag__span_slice(text, at, text.length), &length);
        if (!token) continue;
        if (is_passed_over(encoder->tokenizer, token, text, at, at + length)) {
            at += length - 1;
            continue;
        }
        size_t start = token->takes_left_space ? skip_space_back(text, at, done) : at;
        if (start > done) AG__TRY(encode_run(encoder, ag__span_slice(text, done, start), place));
        if (encoder->anchors && set == encoder->tokenizer->added) {
            ag__anchor *anchor = AG__PUSH(encoder->anchors);
            if (!anchor) return AG__NO_MEMORY();
            *anchor = (ag__anchor){at, encoder->ids->count};
        }
        AG__TRY(ag__ids_append(encoder->ids, &token->id, 1));
        done  = token->takes_right_space ? skip_space_forward(text, at + length) : at + length;
        at    = done - 1;
        place = LATER_RUN;
    }
    return done < text.length ? encode_run(encoder, ag__span_slice(text, done, text.length), place) : AG_OK;
}

static ag_status encode_raw(ag__encoder *encoder, ag__span text, run_place place) {
    AG__TRY(ag__normalize(encoder, &text, place == CONTINUED_RUN ? AG__TEXT_CONTINUES : AG__TEXT_STARTS));
    return split_added(encoder, &encoder->tokenizer->added[1], text, place, encode_normalized);
}

static ag_status encode_bytes(ag__span text, ag__ids *ids) {
    if (text.length == 0) return AG_OK;
    if (!ag__grow(&ids->items, &ids->capacity, ids->count + text.length, sizeof *ids->items))
        return AG__NO_MEMORY();
    for (size_t i = 0; i < text.length; i++)
        ids->items[ids->count++] = (unsigned char)text.data[i];
    return AG_OK;
}

ag_status ag__encode(ag__encoder *encoder, ag__span text, ag__text_place place, ag__ids *ids) {
    if (encoder->tokenizer->is_bytes) return encode_bytes(text, ids);
    size_t valid = ag__utf8_valid_length(text.data, text.length);
    if (valid < text.length)
        return AG__FAIL(AG_ERR_INVALID, "the text is not UTF-8 at byte %zu (0x%02x)", valid,
                        (unsigned char)text.data[valid]);
    encoder->ids = ids;
    return split_added(encoder, &encoder->tokenizer->added[0], text,
                       place == AG__TEXT_STARTS ? FIRST_RUN : CONTINUED_RUN, encode_raw);
}

void ag__encoder_free(ag__encoder *encoder) {
    ag__matcher_free(&encoder->matcher);
    ag__bpe_scratch_free(&encoder->scratch);
    free(encoder->normalized[0].data);
    free(encoder->normalized[1].data);
    free(encoder->spaced.data);
    free(encoder->cache);
}

/* The tokenizer allows cuts only if its patterns end a word at such a letter, whatever comes before it. */
size_t ag__last_cut(const ag_tokenizer *tokenizer, ag__span text, size_t from) {
    enum { IDEOGRAPHIC_FULL_STOP = 0x3002 };
    if (tokenizer->is_bytes) return text.length;
    int32_t following = 0;
    for (size_t at = text.length; tokenizer->cuts_at_spaces && at > from;) {
        size_t  end       = at;
        int32_t character = ag__span_previous(text, &at);
        bool    ends_line = following == '\n' || following == IDEOGRAPHIC_FULL_STOP;
        if ((following == ' ' || (ends_line && tokenizer->cuts_at_line_ends)) && ag__is_letter(character))
            return end;
        following = character;
    }
    return 0;
}

ag_status ag__ids_finish(ag_status status, ag__ids *ids, int32_t **items, size_t *count) {
    if (status != AG_OK) free(ids->items);
    *items = status == AG_OK ? ids->items : NULL;
    *count = status == AG_OK ? ids->count : 0;
    return status;
}

static bool has_ids_at(const ag__ids *ids, size_t at, const ag__ids *part) {
    return part->count == 0 || (at <= ids->count && part->count <= ids->count - at &&
                                memcmp(ids->items + at, part->items, part->count * sizeof *part->items) == 0);
}

ag_status ag__add_bos(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first) {
    const ag__ids *bos    = &tokenizer->before;
    size_t         length = ids->count - first;
    if (has_ids_at(ids, first, bos)) return AG_OK;
    AG__TRY(ag__ids_append(ids, bos->items, bos->count));
    memmove(ids->items + first + bos->count, ids->items + first, length * sizeof *ids->items);
    memcpy(ids->items + first, bos->items, bos->count * sizeof *ids->items);
    return AG_OK;
}

bool ag__ends_text(const ag_tokenizer *tokenizer, int32_t id) {
    return ag__is_stop_id(tokenizer, id) || id == tokenizer->end_of_text_id ||
           id == ag_tokenizer_turn_end_id(tokenizer);
}

ag_status ag__add_eos(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first) {
    if (tokenizer->end_of_text_id == AG__NO_TOKEN) return AG_OK;
    for (size_t i = ids->count; i-- > first;) {
        if (ag__ends_text(tokenizer, ids->items[i])) return AG_OK;
        ag__span piece = ag__token_bytes(tokenizer, ids->items[i]);
        if (skip_space_forward(piece, 0) < piece.length) break;
    }
    return ag__ids_append(ids, &tokenizer->end_of_text_id, 1);
}

ag_status ag_tokenizer_encode(const ag_tokenizer *tokenizer, const char *text, size_t length, int add_special,
                              int32_t **ids, size_t *n_ids) {
    const ag__ids *after   = &tokenizer->after;
    ag__encoder    encoder = {.tokenizer = tokenizer};
    ag__ids        found   = {0};
    ag_status      status  = ag__encode(&encoder, (ag__span){text, length}, AG__TEXT_STARTS, &found);
    if (status == AG_OK && add_special && !has_ids_at(&found, found.count - after->count, after))
        status = ag__ids_append(&found, after->items, after->count);
    if (status == AG_OK && add_special) status = ag__add_bos(tokenizer, &found, 0);
    ag__encoder_free(&encoder);
    return ag__ids_finish(status, &found, ids, n_ids);
}
