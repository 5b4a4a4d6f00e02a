/* A tokenizer in GGUF. llama.cpp has two kinds that fit ours. Its "gpt2" is byte-level BPE, with a split
 * pattern chosen by name. Its "llama" is SentencePiece, which merges whichever neighbours make the token of
 * the highest score, so a token's score is minus the rank of its first merge. */
#include "export/gguf.h"

#include "text/generate/settings.h"
#include "text/tokenizer/gguf_conventions.h"
#include "text/tokenizer/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

#define PREFIX AG__GGUF_TOKENIZER

enum { PENALIZED_TOKENS = 1 << 17 }; /* how far back the repetition penalty looks: in effect, all the way */

static const float no_merge_score = -1e9f;

typedef struct token {
    ag__span            text;
    ag__gguf_token_type type; /* 0 where the tokenizer has no such id */
    float               score;
} token;

typedef struct vocabulary {
    ag__gguf_export    *job;
    const ag_tokenizer *tokenizer;
    const ag__log      *log;
    cJSON              *json; /* tokenizer.json; NULL for bytes */
    bool                is_byte_level, strips_spaces;
    token              *tokens;
    size_t              count; /* the model's, which may be more or fewer than the tokenizer's */
} vocabulary;

static ag_status refuse(const char *what) {
    return AG__FAIL(AG_ERR_UNSUPPORTED, "llama.cpp has no tokenizer %s, so there is no GGUF for this model",
                    what);
}

/* ---- The split pattern ---- */

static bool has_type(const cJSON *step, const char *type) {
    const char *own = cJSON_GetStringValue(ag__json_get(step, "type"));
    return own && strcmp(own, type) == 0;
}

static void append_steps(vocabulary *v, const cJSON *step, ag__string *steps) {
    const char  *regex = cJSON_GetStringValue(ag__json_get(ag__json_get(step, "pattern"), "Regex"));
    const cJSON *inner;
    if (has_type(step, "Sequence")) {
        cJSON_ArrayForEach (inner, ag__json_get(step, "pretokenizers")) {
            append_steps(v, inner, steps);
        }
    } else if (has_type(step, "ByteLevel")) {
        v->is_byte_level = true;
        ag__string_printf(steps, "%s%s",
                          cJSON_IsFalse(ag__json_get(step, "add_prefix_space")) ? "" : "<space>",
                          cJSON_IsFalse(ag__json_get(step, "use_regex")) ? "" : AG__GGUF_WORDS);
    } else if (has_type(step, "Digits") && cJSON_IsTrue(ag__json_get(step, "individual_digits"))) {
        ag__string_printf(steps, AG__GGUF_DIGITS);
    } else if (step) {
        ag__string_printf(steps, "%s", regex ? regex : "<other>");
    }
}

static bool has_steps(const ag__gguf_splitter *splitter, ag__span steps) {
    for (const char *const *step = splitter->steps; *step; step++) {
        if (!ag__span_starts_with(steps, ag__span_of(*step))) return false;
        steps = ag__span_from(steps, strlen(*step));
    }
    return steps.length == 0;
}

/* Where only "ignore_merges" differs the ids seldom do, since most words are reached by merges too. */
static ag_status name_splitter(const vocabulary *v, ag__span steps, const char **name) {
    bool ignores_merges = cJSON_IsTrue(ag__json_get(ag__json_get(v->json, "model"), "ignore_merges"));
    *name               = NULL;
    for (const ag__gguf_splitter *splitter = ag__gguf_splitters; splitter->names[0]; splitter++) {
        if (!has_steps(splitter, steps)) continue;
        *name = splitter->names[0];
        if (splitter->ignores_merges == ignores_merges) return AG_OK;
    }
    if (!*name) return refuse("that splits text as this tokenizer.json's \"pre_tokenizer\" does");
    ag__notice(
        v->log,
        "llama.cpp does not follow this tokenizer's \"ignore_merges\", so a few words may get other ids");
    return AG_OK;
}

static ag_status describe_kind(vocabulary *v) {
    ag__gguf_metadata *metadata = &v->job->metadata;
    const char        *splitter = v->json ? "default" : "gpt-2";
    ag__string         steps    = {0};
    v->is_byte_level            = !v->json;
    append_steps(v, ag__json_get(v->json, "pre_tokenizer"), &steps);
    ag_status status = steps.failed                  ? AG__NO_MEMORY()
                       : v->json && v->is_byte_level ? name_splitter(v, ag__span_of_string(&steps), &splitter)
                                                     : AG_OK;
    free(steps.data);
    AG__TRY(status);
    ag__gguf_set_string(metadata, PREFIX, "model", v->is_byte_level ? "gpt2" : "llama");
    ag__gguf_set_string(metadata, PREFIX, "pre", splitter);
    if (v->is_byte_level) return AG_OK;
    if (!cJSON_IsTrue(ag__json_get(ag__json_get(v->json, "model"), "byte_fallback")))
        return refuse("of SentencePiece's kind without \"byte_fallback\"");
    ag__gguf_set_number(metadata, PREFIX, "add_space_prefix", AG__GGUF_BOOL, v->tokenizer->adds_space);
    if (v->tokenizer->leading_space == AG__SPACE_FIRST)
        ag__notice(v->log, "llama.cpp adds a space after each special token, and this tokenizer does not: "
                           "such text gets other ids");
    return AG_OK;
}

/* ---- Tokens ---- */

static ag_status span_of_json(vocabulary *v, const char *text, ag__span *span) {
    char *copy = ag__arena_string(&v->job->arena, text, strlen(text));
    if (!copy) return AG__NO_MEMORY();
    *span = (ag__span){copy, ag__json_restore_nul(copy)};
    return AG_OK;
}

/* Byte-level vocabularies spell each byte that is not a visible Latin-1 character from U+0100 on. */
static ag_status list_bytes(vocabulary *v) {
    for (unsigned byte = 0, next = 0x100; byte < ag__min(v->count, 256); byte++) {
        unsigned code        = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad) ? byte : next++;
        char     text[3]     = {(char)(code < 0x80 ? code : 0xc0 | code >> 6),
                                (char)(code < 0x80 ? 0 : 0x80 | (code & 0x3f))};
        v->tokens[byte].type = AG__TOKEN_NORMAL;
        AG__TRY(span_of_json(v, text, &v->tokens[byte].text));
    }
    return AG_OK;
}

static ag_status list_vocabulary(vocabulary *v) {
    const cJSON *entry;
    cJSON_ArrayForEach (entry, ag__json_get(ag__json_get(v->json, "model"), "vocab")) {
        size_t id;
        if (!ag__json_as_size(entry, &id) || id >= v->count) continue;
        bool is_byte = !v->is_byte_level && strlen(entry->string) == 6 &&
                       strncmp(entry->string, "<0x", 3) == 0 && entry->string[5] == '>';
        v->tokens[id] = (token){.type = is_byte ? AG__TOKEN_BYTE : AG__TOKEN_NORMAL, .score = no_merge_score};
        AG__TRY(span_of_json(v, entry->string, &v->tokens[id].text));
    }
    return AG_OK;
}

/* llama.cpp prints an added token as it is spelt, so Gemma's runs of space marks stay normal tokens. */
static ag_status list_added_tokens(vocabulary *v) {
    const cJSON *entry;
    cJSON_ArrayForEach (entry, ag__json_get(v->json, "added_tokens")) {
        const char *content = cJSON_GetStringValue(ag__json_get(entry, "content"));
        if (!content) continue;
        size_t id =
            (size_t)ag__added_token_id(v->tokenizer, content); /* not found if normalizing changed it */
        if (id >= v->count && (!ag__json_as_size(ag__json_get(entry, "id"), &id) || id >= v->count)) continue;
        token *own = &v->tokens[id];
        v->strips_spaces |=
            cJSON_IsTrue(ag__json_get(entry, "lstrip")) || cJSON_IsTrue(ag__json_get(entry, "rstrip"));
        if (own->type == AG__TOKEN_BYTE || (own->type && strstr(content, AG__SPACE_MARK) == content))
            continue;
        *own = (token){.type  = cJSON_IsTrue(ag__json_get(entry, "special")) ? AG__TOKEN_CONTROL
                                                                             : AG__TOKEN_USER_DEFINED,
                       .score = no_merge_score};
        AG__TRY(span_of_json(v, content, &own->text));
    }
    return AG_OK;
}

/* A merge is "left right", or a pair. Byte-level ones go into the file, and the others give scores. */
static ag_status use_merge(vocabulary *v, const cJSON *merge, size_t rank, ag__string *text) {
    const char *between = v->is_byte_level ? " " : "";
    text->length        = 0;
    if (cJSON_IsString(merge))
        ag__span_replace(text, ag__span_of(merge->valuestring), ag__span_of(" "), ag__span_of(between));
    else
        ag__string_printf(text, "%s%s%s", merge->child->valuestring, between,
                          merge->child->next->valuestring);
    if (text->failed) return AG__NO_MEMORY();
    if (v->is_byte_level) {
        ag__gguf_add_string(&v->job->metadata, text->data, text->length);
        return AG_OK;
    }
    int32_t id = ag__bpe_find(&v->tokenizer->bpe, ag__span_of_string(text));
    if (id >= 0 && (size_t)id < v->count && v->tokens[id].score == no_merge_score)
        v->tokens[id].score = -(float)rank;
    return AG_OK;
}

static ag_status use_merges(vocabulary *v) {
    const cJSON *merges = ag__json_get(ag__json_get(v->json, "model"), "merges"), *merge;
    ag__string   text   = {0};
    ag_status    status = AG_OK;
    size_t       rank   = 0;
    if (v->is_byte_level)
        ag__gguf_set_array(&v->job->metadata, PREFIX, "merges", AG__GGUF_STRING,
                           (size_t)cJSON_GetArraySize(merges));
    cJSON_ArrayForEach (merge, merges) {
        if (status == AG_OK) status = use_merge(v, merge, rank++, &text);
    }
    free(text.data);
    return status;
}

/* llama.cpp cuts a token at a NUL, and aborts if two are then the same, so such a token is left unused. */
static void write_tokens(vocabulary *v) {
    ag__gguf_metadata *metadata = &v->job->metadata;
    for (token *own = v->tokens; own < v->tokens + v->count; own++)
        if (own->type && memchr(own->text.data, '\0', own->text.length)) own->type = 0;
    ag__gguf_set_array(metadata, PREFIX, "tokens", AG__GGUF_STRING, v->count);
    for (size_t id = 0; id < v->count; id++) {
        char unused[32];
        snprintf(unused, sizeof unused, "[PAD%zu]", id);
        ag__span text = v->tokens[id].type ? v->tokens[id].text : ag__span_of(unused);
        ag__gguf_add_string(metadata, text.data, text.length);
    }
    ag__gguf_set_array(metadata, PREFIX, "token_type", AG__GGUF_I32, v->count);
    for (size_t id = 0; id < v->count; id++)
        ag__gguf_add_number(metadata, AG__GGUF_I32,
                            v->tokens[id].type ? v->tokens[id].type : AG__TOKEN_UNUSED);
    if (v->is_byte_level) return;
    ag__gguf_set_array(metadata, PREFIX, "scores", AG__GGUF_F32, v->count);
    for (size_t id = 0; id < v->count; id++)
        ag__gguf_add_number(metadata, AG__GGUF_F32,
                            v->tokens[id].type ? v->tokens[id].score : no_merge_score);
}

/* ---- Special ids ---- */

static int32_t find_token(const vocabulary *v, const char *text) {
    for (size_t id = 0; text && id < v->count; id++)
        if (v->tokens[id].type && ag__span_is(v->tokens[id].text, text)) return (int32_t)id;
    return AG__NO_TOKEN;
}

static void set_id(const vocabulary *v, const char *name, int32_t id) {
    if (id >= 0 && (size_t)id < v->count)
        ag__gguf_set_number(&v->job->metadata, PREFIX, name, AG__GGUF_U32, id);
}

static ag_status add_stop(const vocabulary *v, ag__ids *stops, int32_t id) {
    for (size_t i = 0; i < stops->count; i++)
        if (stops->items[i] == id) return AG_OK;
    return id >= 0 && (size_t)id < v->count ? ag__ids_append(stops, &id, 1) : AG_OK;
}

/* The EOS comes first, since templates get it as `eos_token`. With no stop id at all llama.cpp would pick
 * one, so it gets a token that text never has: an unused one, or the byte 0xFF. */
static ag_status list_stops(const vocabulary *v, ag__ids *stops) {
    const ag_tokenizer *tokenizer = v->tokenizer;
    AG__TRY(add_stop(v, stops, find_token(v, tokenizer->role_tokens[AG__EOS_TOKEN])));
    AG__TRY(add_stop(v, stops, ag_tokenizer_turn_end_id(tokenizer)));
    for (size_t i = 0; i < tokenizer->stop_ids.count; i++)
        AG__TRY(add_stop(v, stops, tokenizer->stop_ids.items[i]));
    if (stops->count) return AG_OK;
    if (!v->tokens[v->count - 1].type) return add_stop(v, stops, (int32_t)v->count - 1);
    return add_stop(v, stops, find_token(v, v->is_byte_level ? "\xc3\xbf" : "<0xFF>"));
}

static ag_status describe_ids(vocabulary *v, ag__ids *stops) {
    static const char *const stop_keys[] = {"eos_token_id", "eot_token_id", "eom_token_id"};
    const ag_tokenizer      *tokenizer   = v->tokenizer;
    ag__gguf_metadata       *metadata    = &v->job->metadata;
    AG__TRY(list_stops(v, stops));
    int32_t eos     = stops->count ? stops->items[0] : AG__NO_TOKEN,
            unknown = find_token(v, tokenizer->role_tokens[AG__UNK_TOKEN]);
    int32_t bos     = tokenizer->before.count ? tokenizer->before.items[0]
                                              : find_token(v, tokenizer->role_tokens[AG__BOS_TOKEN]);
    if (tokenizer->before.count > 1 || tokenizer->after.count > 1 ||
        (tokenizer->after.count && tokenizer->after.items[0] != eos))
        return refuse("that puts more than a BOS and an EOS around a text");
    for (size_t i = 0; i < ag__min(stops->count, AG__COUNT(stop_keys)); i++)
        set_id(v, stop_keys[i], stops->items[i]);
    if (stops->count > AG__COUNT(stop_keys))
        ag__notice(
            v->log,
            "GGUF has room for three stop ids, and this model has %zu: llama.cpp may not stop at id %d",
            stops->count, (int)stops->items[AG__COUNT(stop_keys)]);
    ag__gguf_set_array(metadata, PREFIX, "eos_token_ids", AG__GGUF_I32,
                       stops->count); /* Ollama reads them all */
    for (size_t i = 0; i < stops->count; i++)
        ag__gguf_add_number(metadata, AG__GGUF_I32, stops->items[i]);
    set_id(v, "bos_token_id", bos >= 0 ? bos : eos);
    set_id(v, "unknown_token_id", unknown);
    set_id(v, "padding_token_id", find_token(v, tokenizer->role_tokens[AG__PAD_TOKEN]));
    if (unknown >= 0 && !v->is_byte_level) v->tokens[unknown].type = AG__TOKEN_UNKNOWN;
    ag__gguf_set_number(metadata, PREFIX, "add_bos_token", AG__GGUF_BOOL, (double)tokenizer->before.count);
    ag__gguf_set_number(metadata, PREFIX, "add_eos_token", AG__GGUF_BOOL, (double)tokenizer->after.count);
    return AG_OK;
}

/* GGUF cannot say that a token swallows the spaces beside it. llama.cpp does that for Phi-3's special tokens,
 * which it knows by the model's name, and it fails on that name if one of these is missing. */
static void describe_name(const vocabulary *v) {
    bool is_phi3 = v->strips_spaces;
    for (const char *const *text = ag__gguf_stripping_vocabulary; *text; text++)
        is_phi3 = is_phi3 && find_token(v, *text) != AG__NO_TOKEN;
    ag__gguf_set_string(&v->job->metadata, "general", "name",
                        is_phi3 ? "anegrad export, with Phi-3 tokens" : "anegrad export");
    if (v->strips_spaces && !is_phi3)
        ag__notice(v->log, "some added tokens swallow the spaces beside them, and in llama.cpp they do not: "
                           "such text gets other ids");
}

static ag_status describe_sampling(const vocabulary *v) {
    ag__gguf_metadata *metadata = &v->job->metadata;
    ag_sampler_options options  = {.size = sizeof options, .tokenizer = v->tokenizer};
    AG__TRY(ag__sampling_defaults(&options));
    if (options.min_p > 0)
        ag__gguf_set_number(metadata, "general.sampling", "min_p", AG__GGUF_F32, options.min_p);
    if (options.repetition_penalty == 1) return AG_OK;
    ag__gguf_set_number(metadata, "general.sampling", "penalty_repeat", AG__GGUF_F32,
                        options.repetition_penalty);
    ag__gguf_set_number(metadata, "general.sampling", "penalty_last_n", AG__GGUF_I32, PENALIZED_TOKENS);
    return AG_OK;
}

static ag_status describe(vocabulary *v, ag__ids *stops) {
    const ag__kept_file *file = ag__tokenizer_file(v->tokenizer, "tokenizer.json");
    const char          *text = file ? file->text : NULL;
    if (text)
        AG__TRY(ag__json_parse(&(ag__json_source){"tokenizer.json", .allow_nul = true}, text, strlen(text),
                               &v->json));
    AG__TRY(describe_kind(v));
    AG__TRY(text ? list_vocabulary(v) : list_bytes(v));
    AG__TRY(list_added_tokens(v));
    AG__TRY(use_merges(v));
    AG__TRY(describe_ids(v, stops));
    write_tokens(v);
    describe_name(v);
    if (v->tokenizer->chat.source)
        ag__gguf_set_string(&v->job->metadata, "tokenizer", "chat_template", v->tokenizer->chat.source);
    const char *prompt_format = ag_tokenizer_prompt_format(v->tokenizer);
    if (prompt_format) ag__gguf_set_string(&v->job->metadata, "anegrad", "prompt_format", prompt_format);
    return describe_sampling(v);
}

ag_status ag__gguf_describe_tokenizer(ag__gguf_export *job) {
    const ag_model *model = job->saving->model;
    ag__ids         stops = {0};
    vocabulary      v     = {job, job->saving->options.tokenizer, &model->device->log,
                             .count = ag_model_vocab_size(model)};
    v.tokens              = calloc(v.count, sizeof *v.tokens);
    ag_status status      = v.tokens ? describe(&v, &stops) : AG__NO_MEMORY();
    cJSON_Delete(v.json);
    free(v.tokens);
    free(stops.items);
    return status;
}
