/* GGUF has two kinds of tokenizer that fit ours. "gpt2" is byte-level BPE, with a split pattern chosen by
 * name. "llama" is SentencePiece, which has scores and no merges. */
#include "text/tokenizer/tokenizer_gguf.h"

#include "text/generate/settings.h"
#include "text/tokenizer/gguf_vocabulary.h"

#include <stdlib.h>

#define PREFIX AG__GGUF_TOKENIZER
#define REMEDY "Put the model's own tokenizer.json in a folder with this file, and name that folder"

/* ---- Tokens ---- */

static void put(ag__string *out, const char *json) {
    ag__span_append(out, ag__span_of(json));
}

static void put_string(ag__string *out, ag__span text) {
    ag__json_append_string(out, text.data, text.length);
}

static const char *json_flag(bool value) {
    return value ? "true" : "false";
}

static void put_added_tokens(ag__gguf_vocabulary *v, ag__string *out, bool is_byte_level) {
    bool strips = !is_byte_level;
    for (const char *const *text = ag__gguf_stripping_vocabulary; *text; text++)
        strips = strips && ag__dictionary_find(&v->ids, ag__span_of(*text));
    put(out, "\"added_tokens\": [");
    for (size_t id = 0, count = 0; id < v->count; id++) {
        const ag__gguf_token *own = &v->tokens[id];
        if (!ag__gguf_is_added(own) || own->text.length == 0) continue;
        ag__string_printf(out, "%s\n{\"id\": %zu, \"content\": ", count++ ? "," : "", id);
        put_string(out, own->text);
        ag__string_printf(
            out,
            ", \"single_word\": false, \"lstrip\": false, \"rstrip\": %s, \"normalized\": false, "
            "\"special\": %s}",
            json_flag(strips &&
                      ag__gguf_place_in(ag__gguf_stripping_vocabulary, own->text) >= AG__GGUF_N_SPARING),
            json_flag(own->type != AG__TOKEN_USER_DEFINED));
    }
    put(out, "],\n");
}

/* A byte-level model would take the accent of an added token for the spelling of a byte. The added tokens at
 * the end keep their ids if the model lacks them, so they are left out, from the first that is not ASCII. */
static size_t count_spelt_tokens(const ag__gguf_vocabulary *v) {
    size_t count = v->count;
    for (size_t id = v->count; id-- > 0 && ag__gguf_is_added(&v->tokens[id]) && v->tokens[id].text.length;)
        if (ag__span_count(v->tokens[id].text) < v->tokens[id].text.length) count = id;
    return count;
}

/* It leaves the model open, for its merges. */
static void put_model(ag__gguf_vocabulary *v, ag__string *out, bool is_byte_level, bool ignores_merges) {
    int32_t unknown = is_byte_level ? AG__NO_TOKEN : v->role_ids[AG__UNK_TOKEN];
    ag__string_printf(
        out,
        "\"model\": {\"type\": \"BPE\", \"byte_fallback\": %s, \"fuse_unk\": %s, \"ignore_merges\": %s, "
        "\"unk_token\": %s",
        json_flag(!is_byte_level), json_flag(!is_byte_level), json_flag(ignores_merges),
        unknown == AG__NO_TOKEN ? "null" : "");
    if (unknown != AG__NO_TOKEN) put_string(out, v->tokens[unknown].text);
    put(out, ",\n\"vocab\": {");
    for (size_t id = 0, count = is_byte_level ? count_spelt_tokens(v) : v->count; id < count; id++) {
        put(out, id ? ",\n" : "\n");
        put_string(out, v->tokens[id].text);
        ag__string_printf(out, ": %zu", id);
    }
    put(out, "},\n\"merges\": [");
}

/* ---- The BOS and EOS around a text ---- */

static void put_marker(ag__gguf_vocabulary *v, ag__string *out, int32_t id, const char *before,
                       const char *after) {
    if (id == AG__NO_TOKEN) return;
    ag__string_printf(out, "%s{\"SpecialToken\": {\"type_id\": 0, \"id\": ", before);
    put_string(out, v->tokens[id].text);
    ag__string_printf(out, "}}%s", after);
}

static void put_template(ag__gguf_vocabulary *v, ag__string *out, const int32_t around[2],
                         const char *sequence) {
    put_marker(v, out, around[0], "", ", ");
    ag__string_printf(out, "{\"Sequence\": {\"type_id\": 0, \"id\": \"%s\"}}", sequence);
    put_marker(v, out, around[1], ", ", "");
}

static ag_status put_post_processor(ag__gguf_vocabulary *v, ag__string *out, bool adds_bos_by_default) {
    double adds_bos = adds_bos_by_default, adds_eos = 0;
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_bos_token", &adds_bos));
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_eos_token", &adds_eos));
    const int32_t around[] = {adds_bos != 0 ? v->role_ids[AG__BOS_TOKEN] : AG__NO_TOKEN,
                              adds_eos != 0 ? v->role_ids[AG__EOS_TOKEN] : AG__NO_TOKEN};
    put(out, "\"post_processor\": {\"type\": \"TemplateProcessing\", \"single\": [");
    put_template(v, out, around, "A");
    put(out, "], \"pair\": [");
    put_template(v, out, around, "A");
    put(out, ", ");
    put_template(v, out, around, "B");
    put(out, "], \"special_tokens\": {");
    for (size_t i = 0, count = 0; i < AG__COUNT(around); i++) {
        if (around[i] == AG__NO_TOKEN || (i == 1 && around[1] == around[0])) continue;
        ag__span text = v->tokens[around[i]].text;
        put(out, count++ ? ", " : "");
        put_string(out, text);
        put(out, ": {\"id\": ");
        put_string(out, text);
        ag__string_printf(out, ", \"ids\": [%d], \"tokens\": [", (int)around[i]);
        put_string(out, text);
        put(out, "]}");
    }
    put(out, "}},\n");
    return AG_OK;
}

/* ---- Byte-level BPE ---- */

static ag_status find_splitter(const ag__gguf_vocabulary *v, const ag__gguf_splitter **splitter) {
    const char *name = "default";
    AG__TRY(ag__gguf_string(v->file, PREFIX, "pre", &name));
    for (*splitter = ag__gguf_splitters; (*splitter)->names[0]; ++*splitter)
        if (ag__gguf_place_in((*splitter)->names, ag__span_of(name)) != SIZE_MAX) return AG_OK;
    if (strcmp(name, "default") == 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "\"" PREFIX ".pre\" does not say how text is split into words. " REMEDY);
    return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"" PREFIX ".pre\" \"%.200s\" is not supported. " REMEDY, name);
}

static void put_splitter(ag__string *out, const ag__gguf_splitter *splitter) {
    static const char byte_level[] =
        "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false";
    bool splits_words = false;
    if (splitter->is_nfc) put(out, "\"normalizer\": {\"type\": \"NFC\"},\n");
    put(out, "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [");
    for (const char *const *step = splitter->steps; *step; step++) {
        if (strcmp(*step, AG__GGUF_WORDS) == 0) {
            splits_words = true;
        } else if (strcmp(*step, AG__GGUF_DIGITS) == 0) {
            put(out, "{\"type\": \"Digits\", \"individual_digits\": true}, ");
        } else {
            put(out, "{\"type\": \"Split\", \"behavior\": \"Isolated\", \"invert\": false, \"pattern\": "
                     "{\"Regex\": ");
            put_string(out, ag__span_of(*step));
            put(out, "}}, ");
        }
    }
    ag__string_printf(out, "%s, \"use_regex\": %s}]},\n\"decoder\": %s},\n", byte_level,
                      json_flag(splits_words), byte_level);
}

static ag_status put_byte_level(ag__gguf_vocabulary *v, ag__string *out) {
    const ag__gguf_splitter *splitter;
    const ag__gguf_value    *merges = NULL;
    AG__TRY(find_splitter(v, &splitter));
    AG__TRY(ag__gguf_array(v->file, PREFIX, "merges", true, &merges));
    if (!merges) return AG__FAIL(AG_ERR_FILE, "\"" PREFIX ".merges\" is missing");
    if (merges->count > AG__GGUF_MOST_MERGES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it has more merges than the limit of %d", AG__GGUF_MOST_MERGES);
    put_splitter(out, splitter);
    AG__TRY(put_post_processor(v, out, splitter->adds_bos));
    put_model(v, out, true, splitter->ignores_merges);
    const unsigned char *at = merges->bytes;
    for (size_t rank = 0; rank < merges->count; rank++) {
        ag__span text;
        AG__TRY(ag__gguf_next_text(merges, &at, rank, &text));
        put(out, rank ? ",\n" : "\n");
        put_string(out, text);
    }
    return AG_OK;
}

/* ---- SentencePiece ---- */

static ag_status put_scored_merges(ag__gguf_vocabulary *v, ag__string *out) {
    ag__gguf_merges merges = {0};
    ag_status       status = ag__gguf_rank_merges(v, &merges);
    for (size_t i = 0; i < merges.count && status == AG_OK; i++) {
        ag__span text = v->tokens[merges.items[i].id].text;
        put(out, i ? ",\n[" : "\n[");
        put_string(out, ag__span_slice(text, 0, merges.items[i].cut));
        put(out, ", ");
        put_string(out, ag__span_from(text, merges.items[i].cut));
        put(out, "]");
    }
    free(merges.items);
    return status;
}

static ag_status put_sentencepiece(ag__gguf_vocabulary *v, ag__string *out) {
    double adds_space = 1;
    AG__TRY(ag__gguf_number(v->file, PREFIX, "add_space_prefix", &adds_space));
    ag__string_printf(
        out,
        "\"normalizer\": {\"type\": \"Sequence\", \"normalizers\": [%s"
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": \"" AG__SPACE_MARK "\"}]},\n"
        "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \"" AG__SPACE_MARK "\"}, \"content\": \" \"}, "
        "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}%s]},\n",
        adds_space != 0 ? "{\"type\": \"Prepend\", \"prepend\": \"" AG__SPACE_MARK "\"}, " : "",
        adds_space != 0 ? ", {\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}" : "");
    AG__TRY(put_post_processor(v, out, true));
    put_model(v, out, false, false);
    return put_scored_merges(v, out);
}

/* ---- The three files ---- */

static ag_status put_tokenizer(ag__gguf_vocabulary *v, ag__string *out) {
    bool is_byte_level = strcmp(v->kind, "gpt2") == 0;
    if (v->count == 0) return AG__FAIL(AG_ERR_FILE, "it has no tokenizer. " REMEDY);
    if (!is_byte_level && strcmp(v->kind, "llama") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"" PREFIX ".model\" \"%.200s\" is not supported. " REMEDY,
                        v->kind);
    AG__TRY(ag__gguf_index_tokens(v));
    put(out, "{\"version\": \"1.0\",\n");
    put_added_tokens(v, out, is_byte_level);
    AG__TRY(is_byte_level ? put_byte_level(v, out) : put_sentencepiece(v, out));
    put(out, "]}}\n");
    return AG_OK;
}

/* A token that the config names becomes an added one, so a piece of ordinary text is not named. */
static ag_status put_config(ag__gguf_vocabulary *v, ag__string *out) {
    put(out,
        "{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n  \"clean_up_tokenization_spaces\": false");
    for (size_t role = 0; role < AG__N_ROLE_TOKENS; role++) {
        if (v->role_ids[role] == AG__NO_TOKEN || !ag__gguf_is_added(&v->tokens[v->role_ids[role]])) continue;
        ag__string_printf(out, ",\n  \"%s\": ", ag__role_token_keys[role]);
        put_string(out, v->tokens[v->role_ids[role]].text);
    }
    put(out, "\n}\n");
    return AG_OK;
}

static ag_status put_generation_config(ag__gguf_vocabulary *v, ag__string *out) {
    static const char *const settings[][2] = {{"min_p", "min_p"}, {"penalty_repeat", "repetition_penalty"}};
    ag__ids                  stops         = {0};
    ag_status                status        = ag__gguf_list_stops(v, &stops);
    put(out, stops.count ? "{\n  \"eos_token_id\": [" : "{\n  \"eos_token_id\": null");
    for (size_t i = 0; i < stops.count; i++)
        ag__string_printf(out, "%d%s", (int)stops.items[i], i + 1 < stops.count ? ", " : "]");
    free(stops.items);
    AG__TRY(status);
    if (v->role_ids[AG__BOS_TOKEN] != AG__NO_TOKEN)
        ag__string_printf(out, ",\n  \"bos_token_id\": %d", (int)v->role_ids[AG__BOS_TOKEN]);
    for (size_t i = 0; i < AG__COUNT(settings); i++) {
        double value = 0;
        AG__TRY(ag__gguf_number(v->file, "general.sampling", settings[i][0], &value));
        if (value <= 0 || value == 1) continue;
        ag__string_printf(out, ",\n  \"%s\": ", settings[i][1]);
        ag__json_append_number(out, value);
    }
    const char *prompt_format = NULL;
    AG__TRY(ag__gguf_string(v->file, "anegrad", "prompt_format", &prompt_format));
    if (prompt_format) {
        put(out, ",\n  \"" AG__PROMPT_FORMAT_KEY "\": ");
        put_string(out, ag__span_of(prompt_format));
    }
    put(out, "\n}\n");
    return AG_OK;
}

static ag_status make(ag__gguf *file, ag_status (*put_file)(ag__gguf_vocabulary *, ag__string *),
                      char    **text) {
    ag__gguf_vocabulary v;
    ag__string          out    = {0};
    ag_status           status = ag__gguf_vocabulary_read(file, &v);
    if (status == AG_OK) status = put_file(&v, &out);
    if (status == AG_OK) status = ag__string_finish(&out, text);
    free(out.data);
    ag__gguf_vocabulary_free(&v);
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
