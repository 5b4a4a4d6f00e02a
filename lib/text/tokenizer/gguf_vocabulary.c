#include "text/tokenizer/gguf_vocabulary.h"

#include "base/encoding.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PREFIX AG__GGUF_TOKENIZER

enum {
    MOST_TOKENS          = 1 << 20,
    MOST_TEXT_BYTES      = 32 << 20, /* of the tokens, and also of the merges */
    MOST_JOINED_BYTES    = 256,      /* of a token that SentencePiece makes by merging */
    MOST_LISTED_STOP_IDS = 256
};

/* ---- Tokens ---- */

size_t ag__gguf_place_in(const char *const *list, ag__span text) {
    for (size_t i = 0; list[i]; i++)
        if (ag__span_is(text, list[i])) return i;
    return SIZE_MAX;
}

ag_status ag__gguf_next_text(const ag__gguf_value *array, const unsigned char **at, size_t index,
                             ag__span *text) {
    text->data = ag__gguf_next_string(at, &text->length);
    if (*at - array->bytes > MOST_TEXT_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is larger than the limit of %d MiB", array->key,
                        MOST_TEXT_BYTES >> 20);
    if (ag__utf8_valid_length(text->data, text->length) == text->length) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "item %zu of \"%s\" is not UTF-8", index, array->key);
}

/* An array with an item for each token. *array is NULL if there is none. */
static ag_status find_column(const ag__gguf_vocabulary *v, const char *name, size_t count,
                             const ag__gguf_value **array) {
    *array = NULL;
    AG__TRY(ag__gguf_array(v->file, PREFIX, name, false, array));
    if (!*array || (*array)->count >= count) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" has fewer items than there are tokens", (*array)->key);
}

/* Converters fill a vocabulary up to the rows of the embedding. */
static bool is_filler(const ag__gguf_token *own, size_t id) {
    char filler[32];
    snprintf(filler, sizeof filler, "[PAD%zu]", id);
    return ag__span_is(own->text, filler);
}

static ag_status read_tokens(ag__gguf_vocabulary *v) {
    const ag__gguf_value *texts = NULL, *types;
    AG__TRY(ag__gguf_array(v->file, PREFIX, "tokens", true, &texts));
    if (!texts) return AG_OK;
    if (texts->count > MOST_TOKENS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it has more tokens than the limit of %d", MOST_TOKENS);
    AG__TRY(find_column(v, "token_type", texts->count, &types));
    v->tokens = calloc(texts->count + 1, sizeof *v->tokens);
    if (!v->tokens) return AG__NO_MEMORY();
    const unsigned char *at = texts->bytes;
    for (size_t id = 0; id < texts->count; id++) {
        ag__gguf_token *own  = &v->tokens[id];
        double          type = types ? ag__gguf_item(types, id) : 0;
        AG__TRY(ag__gguf_next_text(texts, &at, id, &own->text));
        own->type =
            type >= AG__TOKEN_NORMAL && type <= AG__TOKEN_BYTE ? (ag__gguf_token_type)type : AG__TOKEN_NORMAL;
        if (own->type == AG__TOKEN_NORMAL && ag__gguf_place_in(ag__gguf_stop_tokens, own->text) != SIZE_MAX)
            own->type = AG__TOKEN_CONTROL;
    }
    for (v->count = texts->count; v->count > 0 && is_filler(&v->tokens[v->count - 1], v->count - 1);)
        v->count--;
    return AG_OK;
}

/* Older files have -1 for no token, signed or not. */
static int32_t as_id(const ag__gguf_vocabulary *v, double number) {
    return number >= 0 && number < (double)v->count ? (int32_t)number : AG__NO_TOKEN;
}

static ag_status read_id(const ag__gguf_vocabulary *v, const char *name, double fallback, int32_t *id) {
    AG__TRY(ag__gguf_number(v->file, PREFIX, name, &fallback));
    *id = as_id(v, fallback);
    return AG_OK;
}

/* Some files call a token such as <|begin|> normal although they give it a role. */
static ag_status read_roles(ag__gguf_vocabulary *v) {
    static const char *const keys[]     = {[AG__BOS_TOKEN] = "bos_token_id",
                                           [AG__EOS_TOKEN] = "eos_token_id",
                                           [AG__PAD_TOKEN] = "padding_token_id",
                                           [AG__UNK_TOKEN] = "unknown_token_id"};
    static const double      defaults[] = {[AG__BOS_TOKEN] = 1,
                                           [AG__EOS_TOKEN] = 2,
                                           [AG__PAD_TOKEN] = -1,
                                           [AG__UNK_TOKEN] = 0}; /* SentencePiece's
                                                                  */
    for (size_t role = 0; role < AG__N_ROLE_TOKENS; role++) {
        AG__TRY(
            read_id(v, keys[role], strcmp(v->kind, "llama") == 0 ? defaults[role] : -1, &v->role_ids[role]));
        ag__gguf_token *own = v->role_ids[role] == AG__NO_TOKEN ? NULL : &v->tokens[v->role_ids[role]];
        if (own && own->type == AG__TOKEN_NORMAL && own->text.length > 2 && own->text.data[0] == '<' &&
            own->text.data[own->text.length - 1] == '>')
            own->type = AG__TOKEN_CONTROL;
    }
    return AG_OK;
}

ag_status ag__gguf_vocabulary_read(ag__gguf *file, ag__gguf_vocabulary *v) {
    *v = (ag__gguf_vocabulary){file, .kind = "none"};
    AG__TRY(ag__gguf_string(file, PREFIX, "model", &v->kind));
    AG__TRY(read_tokens(v));
    return read_roles(v);
}

void ag__gguf_vocabulary_free(ag__gguf_vocabulary *v) {
    free(v->tokens);
    ag__dictionary_free(&v->ids);
}

ag_status ag__gguf_index_tokens(ag__gguf_vocabulary *v) {
    for (size_t id = 0; id < v->count; id++) {
        ag__span   text  = v->tokens[id].text;
        ag__entry *entry = ag__dictionary_insert(&v->ids, text);
        if (!entry) return AG__NO_MEMORY();
        if (v->ids.entries.count == id)
            return AG__FAIL(AG_ERR_FILE, "the tokens %zu and %zu are both \"%.*s\"", (size_t)entry->value, id,
                            (int)ag__min(text.length, 80), text.data);
        entry->value = id;
    }
    return AG_OK;
}

/* ---- Stop ids ---- */

static ag_status add_stop(ag__ids *stops, int32_t id) {
    for (size_t i = 0; i < stops->count; i++)
        if (stops->items[i] == id) return AG_OK;
    return id == AG__NO_TOKEN ? AG_OK : ag__ids_append(stops, &id, 1);
}

/* A file that lists its stop ids is believed. Another gets those that llama.cpp knows by their text. */
ag_status ag__gguf_list_stops(const ag__gguf_vocabulary *v, ag__ids *stops) {
    static const char *const keys[] = {"eot_token_id", "eom_token_id"};
    const ag__gguf_value    *listed = NULL;
    AG__TRY(add_stop(stops, v->role_ids[AG__EOS_TOKEN]));
    for (size_t i = 0; i < AG__COUNT(keys); i++) {
        int32_t id;
        AG__TRY(read_id(v, keys[i], -1, &id));
        AG__TRY(add_stop(stops, id));
    }
    AG__TRY(ag__gguf_array(v->file, PREFIX, "eos_token_ids", false, &listed));
    if (listed && listed->count > MOST_LISTED_STOP_IDS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it lists more stop ids than the limit of %d",
                        MOST_LISTED_STOP_IDS);
    for (size_t i = 0; listed && i < listed->count; i++)
        AG__TRY(add_stop(stops, as_id(v, ag__gguf_item(listed, i))));
    for (size_t id = 0; !listed && id < v->count && stops->count < MOST_LISTED_STOP_IDS; id++)
        if (ag__gguf_is_added(&v->tokens[id]) &&
            ag__gguf_place_in(ag__gguf_stop_tokens, v->tokens[id].text) != SIZE_MAX)
            AG__TRY(add_stop(stops, (int32_t)id));
    return AG_OK;
}

/* ---- SentencePiece. It joins whichever neighbours make the token of the highest score. So each way to cut a
 * token into two others is a merge, and the scores rank them. ---- */

/* Runs of spaces share one score. The longer result and the longer left part go first, so that a run is
 * joined from its left end, as SentencePiece does. */
static int compare_merges(const void *left, const void *right) {
    const ag__gguf_merge *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (a->length != b->length) return a->length > b->length ? -1 : 1;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return (a->cut < b->cut) - (a->cut > b->cut);
}

/* A file that was converted from a tokenizer.json alone has one score for all tokens. */
static bool scores_differ(const ag__gguf_vocabulary *v, const ag__gguf_value *scores) {
    size_t first = SIZE_MAX;
    for (size_t id = 0; scores && id < v->count; id++) {
        if (v->tokens[id].type != AG__TOKEN_NORMAL) continue;
        if (first == SIZE_MAX) first = id;
        if (ag__gguf_item(scores, id) != ag__gguf_item(scores, first)) return true;
    }
    return false;
}

/* SentencePiece numbers its tokens from the highest score down, except that runs of spaces are joined last.
 */
static double implied_score(ag__span text, size_t id) {
    while (ag__span_starts_with(text, ag__span_of(AG__SPACE_MARK)))
        text = ag__span_from(text, strlen(AG__SPACE_MARK));
    return text.length ? -(double)id : -HUGE_VAL;
}

static ag_status add_merges_of(const ag__gguf_vocabulary *v, size_t id, const ag__gguf_value *scores,
                               ag__gguf_merges *merges) {
    ag__span text  = v->tokens[id].text;
    double   score = scores ? ag__gguf_item(scores, id) : implied_score(text, id);
    if (text.length > MOST_JOINED_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "token %zu is longer than the limit of %d bytes", id,
                        MOST_JOINED_BYTES);
    if (isnan(score)) return AG__FAIL(AG_ERR_FILE, "the score of token %zu is not a number", id);
    for (size_t cut = 0; cut < text.length && (ag__span_next(text, &cut), cut < text.length);) {
        if (!ag__dictionary_find(&v->ids, ag__span_slice(text, 0, cut)) ||
            !ag__dictionary_find(&v->ids, ag__span_from(text, cut)))
            continue;
        if (merges->count == AG__GGUF_MOST_MERGES)
            return AG__FAIL(AG_ERR_UNSUPPORTED, "its tokens make more merges than the limit of %d",
                            AG__GGUF_MOST_MERGES);
        ag__gguf_merge *slot = AG__PUSH(merges);
        if (!slot) return AG__NO_MEMORY();
        *slot = (ag__gguf_merge){score, (uint32_t)id, (uint32_t)cut, (uint32_t)text.length};
    }
    return AG_OK;
}

ag_status ag__gguf_rank_merges(const ag__gguf_vocabulary *v, ag__gguf_merges *merges) {
    const ag__gguf_value *scores;
    AG__TRY(find_column(v, "scores", v->count, &scores));
    if (!scores_differ(v, scores)) scores = NULL;
    for (size_t id = 0; id < v->count; id++)
        if (v->tokens[id].type == AG__TOKEN_NORMAL) AG__TRY(add_merges_of(v, id, scores, merges));
    if (merges->count) qsort(merges->items, merges->count, sizeof *merges->items, compare_merges);
    return AG_OK;
}
