/* GGUF has two kinds of tokenizer that fit ours. "gpt2" is byte-level BPE, with a split pattern chosen by
 * name. "llama" is SentencePiece, which has scores and no merges. */
#include "text/tokenizer/tokenizer_gguf.h"

#include "base/encoding.h"
#include "text/generate/settings.h"
#include "text/tokenizer/gguf_conventions.h"
#include "text/tokenizer/tokenizer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PREFIX AG__GGUF_TOKENIZER
#define REMEDY "Put the model's own tokenizer.json in a folder with this file, and name that folder"

enum {
    MOST_TOKENS          = 1 << 20,
    MOST_MERGES          = 1 << 20,
    MOST_TEXT_BYTES      = 32 << 20, /* of the tokens, and also of the merges */
    MOST_JOINED_BYTES    = 256,      /* of a token that SentencePiece makes by merging */
    MOST_LISTED_STOP_IDS = 256
};

typedef struct token {
    ag__span            text;
    ag__gguf_token_type type;
} token;

typedef struct vocabulary {
    ag__gguf      *file;
    token         *tokens;
    size_t         count;
    int32_t        role_ids[AG__N_ROLE_TOKENS]; /* or AG__NO_TOKEN */
    ag__dictionary ids;                         /* from a token's text. Only tokenizer.json needs it. */
    ag__string     out;
} vocabulary;

/* ---- Tokens ---- */

static bool is_added(const token *own) {
    return own->type == AG__TOKEN_CONTROL || own->type == AG__TOKEN_USER_DEFINED ||
           own->type == AG__TOKEN_UNKNOWN;
}

static size_t place_in(const char *const *list, ag__span text) {
    for (size_t i = 0; list[i]; i++)
        if (ag__span_is(text, list[i])) return i;
    return SIZE_MAX;
}

static ag_status next_text(const ag__gguf_value *array, const unsigned char **at, size_t index,
                           ag__span *text) {
    text->data = ag__gguf_next_string(at, &text->length);
    if (*at - array->bytes > MOST_TEXT_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is larger than the limit of %d MiB", array->key,
                        MOST_TEXT_BYTES >> 20);
    if (ag__utf8_valid_length(text->data, text->length) == text->length) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "item %zu of \"%s\" is not UTF-8", index, array->key);
}

/* An array with an item for each token. *array is NULL if there is none. */
static ag_status find_column(const vocabulary *v, const char *name, size_t count,
                             const ag__gguf_value **array) {
    *array = NULL;
    AG__TRY(ag__gguf_array(v->file, PREFIX, name, false, array));
    if (!*array || (*array)->count >= count) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" has fewer items than there are tokens", (*array)->key);
}

/* Converters fill a vocabulary up to the rows of the embedding. */
static bool is_filler(const token *own, size_t id) {
    char filler[32];
    snprintf(filler, sizeof filler, "[PAD%zu]", id);
    return ag__span_is(own->text, filler);
}

static ag_status read_tokens(vocabulary *v) {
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
        token *own  = &v->tokens[id];
        double type = types ? ag__gguf_item(types, id) : 0;
        AG__TRY(next_text(texts, &at, id, &own->text));
        own->type =
            type >= AG__TOKEN_NORMAL && type <= AG__TOKEN_BYTE ? (ag__gguf_token_type)type : AG__TOKEN_NORMAL;
        if (own->type == AG__TOKEN_NORMAL && place_in(ag__gguf_stop_tokens, own->text) != SIZE_MAX)
            own->type = AG__TOKEN_CONTROL;
    }
    for (v->count = texts->count; v->count > 0 && is_filler(&v->tokens[v->count - 1], v->count - 1);)
        v->count--;
    return AG_OK;
}

/* Older files have -1 for no token, signed or not. */
static int32_t as_id(const vocabulary *v, double number) {
    return number >= 0 && number < (double)v->count ? (int32_t)number : AG__NO_TOKEN;
}

static ag_status read_id(const vocabulary *v, const char *name, double fallback, int32_t *id) {
    AG__TRY(ag__gguf_number(v->file, PREFIX, name, &fallback));
    *id = as_id(v, fallback);
    return AG_OK;
}

static ag_status read_kind(const vocabulary *v, const char **kind) {
    *kind = "none";
    return ag__gguf_string(v->file, PREFIX, "model", kind);
}

/* Some files call a token such as <|begin|> normal although they give it a role. */
static ag_status read_roles(vocabulary *v) {
    static const char *const keys[]     = {[AG__BOS_TOKEN] = "bos_token_id",
                                           [AG__EOS_TOKEN] = "eos_token_id",
                                           [AG__PAD_TOKEN] = "padding_token_id",
                                           [AG__UNK_TOKEN] = "unknown_token_id"};
    static const double      defaults[] = {[AG__BOS_TOKEN] = 1,
                                           [AG__EOS_TOKEN] = 2,
                                           [AG__PAD_TOKEN] = -1,
                                           [AG__UNK_TOKEN] = 0}; /* SentencePiece's
                                                                  */
    const char *kind;
    AG__TRY(read_kind(v, &kind));
    for (size_t role = 0; role < AG__N_ROLE_TOKENS; role++) {
        AG__TRY(read_id(v, keys[role], strcmp(kind, "llama") == 0 ? defaults[role] : -1, &v->role_ids[role]));
        token *own = v->role_ids[role] == AG__NO_TOKEN ? NULL : &v->tokens[v->role_ids[role]];
        if (own && own->type == AG__TOKEN_NORMAL && own->text.length > 2 && own->text.data[0] == '<' &&
            own->text.data[own->text.length - 1] == '>')
            own->type = AG__TOKEN_CONTROL;
    }
    return AG_OK;
}

static ag_status index_tokens(vocabulary *v) {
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

static void put(vocabulary *v, const char *json) {
    ag__span_append(&v->out, ag__span_of(json));
}

static void put_string(vocabulary *v, ag__span text) {
    ag__json_append_string(&v->out, text.data, text.length);
}

static const char *json_flag(bool value) {
    return value ? "true" : "false";
}

static void put_added_tokens(vocabulary *v, bool is_byte_level) {
    bool strips = !is_byte_level;
    for (const char *const *text = ag__gguf_stripping_vocabulary; *text; text++)
        strips = strips && ag__dictionary_find(&v->ids, ag__span_of(*text));
    put(v, "\"added_tokens\": [");
    for (size_t id = 0, count = 0; id < v->count; id++) {
        const token *own = &v->tokens[id];
        if (!is_added(own) || own->text.length == 0) continue;
        ag__string_printf(&v->out, "%s\n{\"id\": %zu, \"content\": ", count++ ? "," : "", id);
        put_string(v, own->text);
        ag__string_printf(
            &v->out,
            ", \"single_word\": false, \"lstrip\": false, \"rstrip\": %s, \"normalized\": false, "
            "\"special\": %s}",
            json_flag(strips && place_in(ag__gguf_stripping_vocabulary, own->text) >= AG__GGUF_N_SPARING),
            json_flag(own->type != AG__TOKEN_USER_DEFINED));
    }
    put(v, "],\n");
}

/* A byte-level model would take the accent of an added token for the spelling of a byte. The added tokens at
 * the end keep their ids if the model lacks them, so they are left out, from the first that is not ASCII. */
static size_t count_spelt_tokens(const vocabulary *v) {
    size_t count = v->count;
    for (size_t id = v->count; id-- > 0 && is_added(&v->tokens[id]) && v->tokens[id].text.length;)
        if (ag__span_count(v->tokens[id].text) < v->tokens[id].text.length) count = id;
    return count;
}

/* It leaves the model open, for its merges. */
static void put_model(vocabulary *v, bool is_byte_level, bool ignores_merges) {
    int32_t unknown = is_byte_level ? AG__NO_TOKEN : v->role_ids[AG__UNK_TOKEN];
    ag__string_printf(
        &v->out,
        "\"model\": {\"type\": \"BPE\", \"byte_fallback\": %s, \"fuse_unk\": %s, \"ignore_merges\": %s, "
        "\"unk_token\": %s",
        json_flag(!is_byte_level), json_flag(!is_byte_level), json_flag(ignores_merges),
        unknown == AG__NO_TOKEN ? "null" : "");
    if (unknown != AG__NO_TOKEN) put_string(v, v->tokens[unknown].text);
    put(v, ",\n\"vocab\": {");
    for (size_t id = 0, count = is_byte_level ? count_spelt_tokens(v) : v->count; id < count; id++) {
        put(v, id ? ",\n" : "\n");
        put_string(v, v->tokens[id].text);
        ag__string_printf(&v->out, ": %zu", id);
    }
    put(v, "},\n\"merges\": [");
}

/* ---- The BOS and EOS around a text ---- */

static void put_marker(vocabulary *v, int32_t id, const char *before, const char *after) {
    if (id == AG__NO_TOKEN) return;
    ag__string_printf(&v->out, "%s{\"SpecialToken\": {\"type_id\": 0, \"id\": ", before);
    put_string(v, v->tokens[id].text);
    ag__string_printf(&v->out, "}}%s", after);
}

static void put_template(vocabulary *v, const int32_t around[2], const char *sequence) {
    put_marker(v, around[0], "", ", ");
    ag__string_printf(&v->out, "{\"Sequence\": {\"type_id\": 0, \"id\": \"%s\"}}", sequence);
    put_marker(v, around[1], ", ", "");
}

static ag_status put_post_processor(vocabulary *v, bool adds_bos_by_default) {
    double adds_bos = adds_bos_by_default, adds_eos = 0;
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_bos_token", &adds_bos));
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_eos_token", &adds_eos));
    const int32_t around[] = {adds_bos != 0 ? v->role_ids[AG__BOS_TOKEN] : AG__NO_TOKEN,
                              adds_eos != 0 ? v->role_ids[AG__EOS_TOKEN] : AG__NO_TOKEN};
    put(v, "\"post_processor\": {\"type\": \"TemplateProcessing\", \"single\": [");
    put_template(v, around, "A");
    put(v, "], \"pair\": [");
    put_template(v, around, "A");
    put(v, ", ");
    put_template(v, around, "B");
    put(v, "], \"special_tokens\": {");
    for (size_t i = 0, count = 0; i < AG__COUNT(around); i++) {
        if (around[i] == AG__NO_TOKEN || (i == 1 && around[1] == around[0])) continue;
        ag__span text = v->tokens[around[i]].text;
        put(v, count++ ? ", " : "");
        put_string(v, text);
        put(v, ": {\"id\": ");
        put_string(v, text);
        ag__string_printf(&v->out, ", \"ids\": [%d], \"tokens\": [", (int)around[i]);
        put_string(v, text);
        put(v, "]}");
    }
    put(v, "}},\n");
    return AG_OK;
}

/* ---- Byte-level BPE ---- */

static ag_status find_splitter(const vocabulary *v, const ag__gguf_splitter **splitter) {
    const char *name = "default";
    AG__TRY(ag__gguf_string(v->file, PREFIX, "pre", &name));
    for (*splitter = ag__gguf_splitters; (*splitter)->names[0]; ++*splitter)
        if (place_in((*splitter)->names, ag__span_of(name)) != SIZE_MAX) return AG_OK;
    if (strcmp(name, "default") == 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "\"" PREFIX ".pre\" does not say how text is split into words. " REMEDY);
    return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"" PREFIX ".pre\" \"%.200s\" is not supported. " REMEDY, name);
}

static void put_splitter(vocabulary *v, const ag__gguf_splitter *splitter) {
    static const char byte_level[] =
        "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false";
    bool splits_words = false;
    if (splitter->is_nfc) put(v, "\"normalizer\": {\"type\": \"NFC\"},\n");
    put(v, "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [");
    for (const char *const *step = splitter->steps; *step; step++) {
        if (strcmp(*step, AG__GGUF_WORDS) == 0) {
            splits_words = true;
        } else if (strcmp(*step, AG__GGUF_DIGITS) == 0) {
            put(v, "{\"type\": \"Digits\", \"individual_digits\": true}, ");
        } else {
            put(v, "{\"type\": \"Split\", \"behavior\": \"Isolated\", \"invert\": false, \"pattern\": "
                   "{\"Regex\": ");
            put_string(v, ag__span_of(*step));
            put(v, "}}, ");
        }
    }
    ag__string_printf(&v->out, "%s, \"use_regex\": %s}]},\n\"decoder\": %s},\n", byte_level,
                      json_flag(splits_words), byte_level);
}

static ag_status put_byte_level(vocabulary *v) {
    const ag__gguf_splitter *splitter;
    const ag__gguf_value    *merges = NULL;
    AG__TRY(find_splitter(v, &splitter));
    AG__TRY(ag__gguf_array(v->file, PREFIX, "merges", true, &merges));
    if (!merges) return AG__FAIL(AG_ERR_FILE, "\"" PREFIX ".merges\" is missing");
    if (merges->count > MOST_MERGES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it has more merges than the limit of %d", MOST_MERGES);
    put_splitter(v, splitter);
    AG__TRY(put_post_processor(v, splitter->adds_bos));
    put_model(v, true, splitter->ignores_merges);
    const unsigned char *at = merges->bytes;
    for (size_t rank = 0; rank < merges->count; rank++) {
        ag__span text;
        AG__TRY(next_text(merges, &at, rank, &text));
        put(v, rank ? ",\n" : "\n");
        put_string(v, text);
    }
    return AG_OK;
}

/* ---- SentencePiece. It joins whichever neighbours make the token of the highest score. So each way to cut a
 * token into two others is a merge, and the scores rank them. ---- */

typedef struct merge {
    double   score;
    uint32_t id, cut, length; /* the last two in bytes */
} merge;
typedef AG__LIST(merge) merge_list;

/* Runs of spaces share one score. The longer result and the longer left part go first, so that a run is
 * joined from its left end, as SentencePiece does. */
static int compare_merges(const void *left, const void *right) {
    const merge *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (a->length != b->length) return a->length > b->length ? -1 : 1;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return (a->cut < b->cut) - (a->cut > b->cut);
}

/* A file that was converted from a tokenizer.json alone has one score for all tokens. */
static bool scores_differ(const vocabulary *v, const ag__gguf_value *scores) {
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

static ag_status add_merges_of(const vocabulary *v, size_t id, const ag__gguf_value *scores,
                               merge_list *merges) {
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
        if (merges->count == MOST_MERGES)
            return AG__FAIL(AG_ERR_UNSUPPORTED, "its tokens make more merges than the limit of %d",
                            MOST_MERGES);
        merge *slot = AG__PUSH(merges);
        if (!slot) return AG__NO_MEMORY();
        *slot = (merge){score, (uint32_t)id, (uint32_t)cut, (uint32_t)text.length};
    }
    return AG_OK;
}

static ag_status put_scored_merges(vocabulary *v) {
    const ag__gguf_value *scores;
    merge_list            merges = {0};
    ag_status             status = find_column(v, "scores", v->count, &scores);
    if (status == AG_OK && !scores_differ(v, scores)) scores = NULL;
    for (size_t id = 0; id < v->count && status == AG_OK; id++)
        if (v->tokens[id].type == AG__TOKEN_NORMAL) status = add_merges_of(v, id, scores, &merges);
    if (merges.count) qsort(merges.items, merges.count, sizeof *merges.items, compare_merges);
    for (size_t i = 0; i < merges.count && status == AG_OK; i++) {
        ag__span text = v->tokens[merges.items[i].id].text;
        put(v, i ? ",\n[" : "\n[");
        put_string(v, ag__span_slice(text, 0, merges.items[i].cut));
        put(v, ", ");
        put_string(v, ag__span_from(text, merges.items[i].cut));
        put(v, "]");
    }
    free(merges.items);
    return status;
}

static ag_status put_sentencepiece(vocabulary *v) {
    double adds_space = 1;
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_space_prefix", &adds_space));
    ag__string_printf(
        &v->out,
        "\"normalizer\": {\"type\": \"Sequence\", \"normalizers\": [%s"
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": \"" AG__SPACE_MARK "\"}]},\n"
        "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \"" AG__SPACE_MARK "\"}, \"content\": \" \"}, "
        "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}%s]},\n",
        adds_space != 0 ? "{\"type\": \"Prepend\", \"prepend\": \"" AG__SPACE_MARK "\"}, " : "",
        adds_space != 0 ? ", {\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}" : "");
    AG__TRY(put_post_processor(v, true));
    put_model(v, false, false);
    return put_scored_merges(v);
}

/* ---- The three files ---- */

static ag_status put_tokenizer(vocabulary *v) {
    const char *kind;
    AG__TRY(read_kind(v, &kind));
    bool is_byte_level = strcmp(kind, "gpt2") == 0;
    if (v->count == 0) return AG__FAIL(AG_ERR_FILE, "it has no tokenizer. " REMEDY);
    if (!is_byte_level && strcmp(kind, "llama") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"" PREFIX ".model\" \"%.200s\" is not supported. " REMEDY,
                        kind);
    AG__TRY(index_tokens(v));
    put(v, "{\"version\": \"1.0\",\n");
    put_added_tokens(v, is_byte_level);
    AG__TRY(is_byte_level ? put_byte_level(v) : put_sentencepiece(v));
    put(v, "]}}\n");
    return AG_OK;
}

/* A token that the config names becomes an added one, so a piece of ordinary text is not named. */
static ag_status put_config(vocabulary *v) {
    put(v,
        "{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n  \"clean_up_tokenization_spaces\": false");
    for (size_t role = 0; role < AG__N_ROLE_TOKENS; role++) {
        if (v->role_ids[role] == AG__NO_TOKEN || !is_added(&v->tokens[v->role_ids[role]])) continue;
        ag__string_printf(&v->out, ",\n  \"%s\": ", ag__role_token_keys[role]);
        put_string(v, v->tokens[v->role_ids[role]].text);
    }
    put(v, "\n}\n");
    return AG_OK;
}

static ag_status add_stop(ag__ids *stops, int32_t id) {
    for (size_t i = 0; i < stops->count; i++)
        if (stops->items[i] == id) return AG_OK;
    return id == AG__NO_TOKEN ? AG_OK : ag__ids_append(stops, &id, 1);
}

/* A file that lists its stop ids is believed. Another gets those that llama.cpp knows by their text. */
static ag_status list_stops(const vocabulary *v, ag__ids *stops) {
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
        if (is_added(&v->tokens[id]) && place_in(ag__gguf_stop_tokens, v->tokens[id].text) != SIZE_MAX)
            AG__TRY(add_stop(stops, (int32_t)id));
    return AG_OK;
}

static ag_status put_generation_config(vocabulary *v) {
    static const char *const settings[][2] = {{"min_p", "min_p"}, {"penalty_repeat", "repetition_penalty"}};
    ag__ids                  stops         = {0};
    ag_status                status        = list_stops(v, &stops);
    put(v, stops.count ? "{\n  \"eos_token_id\": [" : "{\n  \"eos_token_id\": null");
    for (size_t i = 0; i < stops.count; i++)
        ag__string_printf(&v->out, "%d%s", (int)stops.items[i], i + 1 < stops.count ? ", " : "]");
    free(stops.items);
    AG__TRY(status);
    if (v->role_ids[AG__BOS_TOKEN] != AG__NO_TOKEN)
        ag__string_printf(&v->out, ",\n  \"bos_token_id\": %d", (int)v->role_ids[AG__BOS_TOKEN]);
    for (size_t i = 0; i < AG__COUNT(settings); i++) {
        double value = 0;
        AG__TRY(ag__gguf_number(v->file, "general.sampling", settings[i][0], &value));
        if (value <= 0 || value == 1) continue;
        ag__string_printf(&v->out, ",\n  \"%s\": ", settings[i][1]);
        ag__json_append_number(&v->out, value);
    }
    const char *prompt_format = NULL;
    AG__TRY(ag__gguf_string(v->file, "anegrad", "prompt_format", &prompt_format));
    if (prompt_format) {
        put(v, ",\n  \"" AG__PROMPT_FORMAT_KEY "\": ");
        put_string(v, ag__span_of(prompt_format));
    }
    put(v, "\n}\n");
    return AG_OK;
}

static ag_status make(ag__gguf *file, ag_status (*put_file)(vocabulary *), char **text) {
    vocabulary v      = {.file = file};
    ag_status  status = read_tokens(&v);
    if (status == AG_OK) status = read_roles(&v);
    if (status == AG_OK) status = put_file(&v);
    if (status == AG_OK) status = ag__string_finish(&v.out, text);
    free(v.out.data);
    free(v.tokens);
    ag__dictionary_free(&v.ids);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", file->path);
}

ag_status ag__gguf_tokenizer_json(ag__gguf *file, char **text) {
    return make(file, put_tokenizer, text);
}

ag_status ag__gguf_tokenizer_config(ag__gguf *file, char **text) {
    return make(file, put_config, text);
}

ag_status ag__gguf_generation_config(ag__gguf *file, char **text) {
    return make(file, put_generation_config, text);
}
