/* A tokenizer in its folder: loading, saving, stop ids and decoding. */
#include "text/tokenizer/tokenizer.h"

#include "base/encoding.h"
#include "base/file.h"
#include "base/folder_save.h"
#include "base/json.h"
#include "base/random.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_TOKENIZER_BYTES = 128 << 20, MAX_SETTINGS_BYTES = 16 << 20 };

const char *const ag__role_token_keys[AG__N_ROLE_TOKENS] = {"bos_token", "eos_token", "pad_token",
                                                            "unk_token"};

int32_t ag__added_token_id(const ag_tokenizer *tokenizer, const char *content) {
    for (size_t set = 0; set < AG__COUNT(tokenizer->added); set++)
        for (size_t i = 0; i < tokenizer->added[set].tokens.count; i++)
            if (ag__span_is(tokenizer->added[set].tokens.items[i].content, content))
                return tokenizer->added[set].tokens.items[i].id;
    return AG__NO_TOKEN;
}

const ag__added_token *ag__added_token_of(const ag_tokenizer *tokenizer, int32_t id) {
    for (size_t set = 0; set < AG__COUNT(tokenizer->added); set++)
        for (size_t i = 0; i < tokenizer->added[set].tokens.count; i++)
            if (tokenizer->added[set].tokens.items[i].id == id) return &tokenizer->added[set].tokens.items[i];
    return NULL;
}

/* Takes over `text`, even on failure. */
static ag_status keep_file(ag_tokenizer *tokenizer, const char *name, char *text) {
    ag__kept_file *file = text ? AG__PUSH(&tokenizer->files) : NULL;
    if (!file) {
        free(text);
        return AG__NO_MEMORY();
    }
    *file = (ag__kept_file){name, text};
    return AG_OK;
}

/* A file of a model folder. */
typedef struct folder_file {
    const char *path;
    const char *text; /* NULL if there is no such file */
} folder_file;

/* A link to nowhere counts as present: a half-copied folder must not pass for a byte model. */
static ag_status locate(ag_tokenizer *tokenizer, const char *folder, const char *name, const char **path,
                        bool *is_present) {
    char *joined = ag__format("%s/%s", folder, name);
    *path        = joined ? ag__arena_string(&tokenizer->arena, joined, strlen(joined)) : NULL;
    free(joined);
    if (!*path) return AG__NO_MEMORY();
    struct stat info;
    *is_present = lstat(*path, &info) == 0;
    return AG_OK;
}

/* Reads a file, if it is there, and keeps it for ag_tokenizer_save. */
static ag_status read_file(ag_tokenizer *tokenizer, const char *folder, const char *name, size_t limit_bytes,
                           folder_file *file) {
    bool   is_present;
    char  *text;
    size_t length;
    file->text = NULL;
    AG__TRY(locate(tokenizer, folder, name, &file->path, &is_present));
    if (!is_present) return AG_OK;
    AG__TRY(ag__text_read(file->path, limit_bytes, &text, &length));
    AG__TRY(keep_file(tokenizer, name, text));
    file->text = text;
    return AG_OK;
}

typedef ag_status (*settings_fn)(ag_tokenizer *tokenizer, const char *path, const cJSON *settings);

static ag_status read_settings(ag_tokenizer *tokenizer, const char *folder, const char *name,
                               settings_fn use) {
    folder_file file;
    cJSON      *settings;
    AG__TRY(read_file(tokenizer, folder, name, MAX_SETTINGS_BYTES, &file));
    if (!file.text) return AG_OK;
    AG__TRY(ag__json_parse(&(ag__json_source){file.path, .allow_nul = true}, file.text, strlen(file.text),
                           &settings));
    ag_status status = use(tokenizer, file.path, settings);
    cJSON_Delete(settings);
    return status;
}

static ag_status use_stop_ids(ag_tokenizer *tokenizer, const char *path, const cJSON *settings) {
    const cJSON *ids     = ag__json_get(settings, "eos_token_id");
    bool         is_list = cJSON_IsArray(ids);
    for (const cJSON *item = is_list ? ids->child : ids; item; item = is_list ? item->next : NULL) {
        size_t id;
        if (!ag__json_as_size(item, &id) || id > INT32_MAX)
            return AG__FAIL(AG_ERR_FILE, "%s: \"eos_token_id\" must be a token id or a list of them", path);
        AG__TRY(ag__ids_append(&tokenizer->stop_ids, &(int32_t){(int32_t)id}, 1));
    }
    return AG_OK;
}

/* As in transformers, generation_config.json overrides config.json, which is the model's to save. */
static ag_status read_stop_ids(ag_tokenizer *tokenizer, const char *folder) {
    AG__TRY(read_settings(tokenizer, folder, "generation_config.json", use_stop_ids));
    size_t n_files = tokenizer->files.count;
    if (tokenizer->stop_ids.count == 0)
        AG__TRY(read_settings(tokenizer, folder, "config.json", use_stop_ids));
    if (tokenizer->files.count > n_files) free(tokenizer->files.items[--tokenizer->files.count].text);
    return AG_OK;
}

/* A token is given as its text, or as an object with that as "content". */
static ag_status use_role_tokens(ag_tokenizer *tokenizer, const char *path, const cJSON *settings) {
    for (size_t i = 0; i < AG__N_ROLE_TOKENS; i++) {
        const cJSON *item = ag__json_get(settings, ag__role_token_keys[i]);
        if (!item || tokenizer->role_tokens[i]) continue;
        const char *text = cJSON_GetStringValue(cJSON_IsObject(item) ? ag__json_get(item, "content") : item);
        if (!text) return AG__FAIL(AG_ERR_FILE, "%s: \"%s\" must be a token", path, ag__role_token_keys[i]);
        tokenizer->role_tokens[i] = ag__arena_string(&tokenizer->arena, text, strlen(text));
        ag__named_token *named    = tokenizer->role_tokens[i] ? AG__PUSH(&tokenizer->named_tokens) : NULL;
        if (!named) return AG__NO_MEMORY();
        *named = (ag__named_token){ag__role_token_keys[i], tokenizer->role_tokens[i]};
    }
    return AG_OK;
}

/* "chat_template" is a template, or a list of named ones. */
static const char *default_template(const cJSON *templates) {
    const cJSON *item;
    cJSON_ArrayForEach (item, templates) {
        const char *name = cJSON_GetStringValue(ag__json_get(item, "name"));
        if (name && strcmp(name, "default") == 0) return cJSON_GetStringValue(ag__json_get(item, "template"));
    }
    return cJSON_GetStringValue(templates);
}

static ag_status use_tokenizer_config(ag_tokenizer *tokenizer, const char *path, const cJSON *settings) {
    const char *source = default_template(ag__json_get(settings, "chat_template"));
    if (source) {
        tokenizer->chat.path   = path;
        tokenizer->chat.source = ag__arena_string(&tokenizer->arena, source, strlen(source));
        if (!tokenizer->chat.source) return AG__NO_MEMORY();
    }
    return use_role_tokens(tokenizer, path, settings);
}

static ag_status make_bytes(ag_tokenizer *tokenizer) {
    unsigned char *bytes  = ag__arena_alloc(&tokenizer->arena, 256, 1);
    tokenizer->pieces     = ag__arena_alloc(&tokenizer->arena, 256, sizeof *tokenizer->pieces);
    tokenizer->vocab_size = 256;
    tokenizer->is_bytes   = true;
    if (!bytes || !tokenizer->pieces) return AG__NO_MEMORY();
    for (size_t i = 0; i < 256; i++) {
        bytes[i]             = (unsigned char)i;
        tokenizer->pieces[i] = (ag__span){(const char *)bytes + i, 1};
    }
    return AG_OK;
}

static ag_status check_no_other_tokenizer(ag_tokenizer *tokenizer, const char *folder) {
    static const char *const names[] = {"tokenizer.model", "vocab.json", "vocab.txt",
                                        "tokenizer_config.json"};
    for (size_t i = 0; i < AG__COUNT(names); i++) {
        const char *path;
        bool        is_present;
        AG__TRY(locate(tokenizer, folder, names[i], &path, &is_present));
        if (is_present)
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "%s has %s but no tokenizer.json, the only form of tokenizer "
                            "that anegrad reads",
                            folder, names[i]);
    }
    return AG_OK;
}

static ag_status load_folder(ag_tokenizer *tokenizer, const char *folder) {
    folder_file file;
    ag__folder_save_recover(folder);
    AG__TRY(read_stop_ids(tokenizer, folder));
    AG__TRY(read_file(tokenizer, folder, "tokenizer.json", MAX_TOKENIZER_BYTES, &file));
    if (!file.text) {
        AG__TRY(check_no_other_tokenizer(tokenizer, folder));
        return make_bytes(tokenizer);
    }
    AG__TRY(ag__tokenizer_parse(tokenizer, file.path, ag__span_of(file.text)));
    AG__TRY(read_settings(tokenizer, folder, "tokenizer_config.json", use_tokenizer_config));
    AG__TRY(read_settings(tokenizer, folder, "special_tokens_map.json", use_role_tokens));
    AG__TRY(read_file(tokenizer, folder, "chat_template.jinja", MAX_SETTINGS_BYTES, &file));
    if (file.text) {
        tokenizer->chat.path   = file.path;
        tokenizer->chat.source = file.text;
    }
    return AG_OK;
}

/* With no folder to say so, the end of a text is known by its usual names. transformers needs to be told. */
static ag_status load_json(ag_tokenizer *tokenizer, const char *path, char *json) {
    static const char *const usual_ends[] = {"<|endoftext|>", "<|end_of_text|>", "</s>"};
    AG__TRY(keep_file(tokenizer, "tokenizer.json", json));
    AG__TRY(ag__tokenizer_parse(tokenizer, path, ag__span_of(json)));
    const char *end = NULL;
    for (size_t i = 0; !end && i < AG__COUNT(usual_ends); i++)
        if (ag__added_token_id(tokenizer, usual_ends[i]) != AG__NO_TOKEN) end = usual_ends[i];
    tokenizer->role_tokens[AG__EOS_TOKEN] = end;
    const char *quote                     = end ? "\"" : "";
    return keep_file(
        tokenizer, "tokenizer_config.json",
        ag__format("{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n  \"eos_token\": %s%s%s\n}\n",
                   quote, end ? end : "null", quote));
}

static ag_status find_end_of_text(ag_tokenizer *tokenizer) {
    const char *text = tokenizer->role_tokens[AG__EOS_TOKEN];
    int32_t     id   = text ? ag__added_token_id(tokenizer, text) : AG__NO_TOKEN;
    if (text && id == AG__NO_TOKEN) id = ag__bpe_find(&tokenizer->bpe, ag__span_of(text));
    if (id != AG__NO_TOKEN && tokenizer->stop_ids.count == 0)
        AG__TRY(ag__ids_append(&tokenizer->stop_ids, &id, 1));
    if (id == AG__NO_TOKEN && tokenizer->stop_ids.count > 0 && !tokenizer->is_bytes &&
        (size_t)tokenizer->stop_ids.items[0] < tokenizer->vocab_size)
        id = tokenizer->stop_ids.items[0];
    tokenizer->end_of_text_id = id;
    return AG_OK;
}

static ag_status finish(ag_status status, ag_tokenizer *tokenizer, const char *path, ag_tokenizer **out) {
    if (status == AG_OK) status = find_end_of_text(tokenizer);
    if (status == AG_OK) status = ag__chat_load(tokenizer, path);
    if (status != AG_OK) ag_tokenizer_destroy(tokenizer);
    *out = status == AG_OK ? tokenizer : NULL;
    return status;
}

ag_status ag__tokenizer_from_json(const char *path, char *json, ag_tokenizer **out) {
    ag_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) free(json);
    return finish(tokenizer ? load_json(tokenizer, path, json) : AG__NO_MEMORY(), tokenizer, path, out);
}

ag_status ag_tokenizer_load(const char *path, ag_tokenizer **out) {
    *out = NULL;
    if (path && !ag__is_folder(path)) {
        char  *json;
        size_t length;
        AG__TRY(ag__text_read(path, MAX_TOKENIZER_BYTES, &json, &length));
        return ag__tokenizer_from_json(path, json, out);
    }
    ag_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) return AG__NO_MEMORY();
    ag_status status = path ? load_folder(tokenizer, path) : make_bytes(tokenizer);
    return finish(status, tokenizer, path ? path : "a model of bytes", out);
}

void ag_tokenizer_destroy(ag_tokenizer *tokenizer) {
    if (!tokenizer) return;
    for (size_t i = 0; i < AG__COUNT(tokenizer->added); i++) {
        free(tokenizer->added[i].tokens.items);
        ag__table_free(&tokenizer->added[i].trie);
    }
    for (size_t i = 0; i < tokenizer->n_patterns; i++)
        pcre2_code_free(tokenizer->patterns[i]);
    for (size_t i = 0; i < tokenizer->files.count; i++)
        free(tokenizer->files.items[i].text);
    ag__dictionary_free(&tokenizer->bpe.vocabulary);
    ag__table_free(&tokenizer->bpe.merges);
    ag__arena_free(&tokenizer->chat.template.arena);
    ag__arena_free(&tokenizer->chat.tool_template.arena);
    ag__arena_free(&tokenizer->arena);
    free(tokenizer->named_tokens.items);
    free(tokenizer->files.items);
    free(tokenizer->before.items);
    free(tokenizer->after.items);
    free(tokenizer->stop_ids.items);
    free(tokenizer);
}

size_t ag_tokenizer_vocab_size(const ag_tokenizer *tokenizer) {
    return tokenizer->vocab_size;
}

const int32_t *ag_tokenizer_stop_ids(const ag_tokenizer *tokenizer, size_t *n_ids) {
    *n_ids = tokenizer->stop_ids.count;
    return tokenizer->stop_ids.items;
}

ag_status ag__tokenizer_load_v1(const ag_tokenizer *tokenizer, ag_tokenizer **out) {
    (void)tokenizer;
    *out = NULL;
    return AG_OK;
}

uint64_t ag__tokenizer_fingerprint(const ag_tokenizer *tokenizer) {
    uint64_t hash = 0;
    for (size_t id = 0; id < tokenizer->vocab_size; id++)
        hash = ag__hash_bytes(hash, tokenizer->pieces[id].data, tokenizer->pieces[id].length);
    return hash;
}

ag_status ag_tokenizer_decode(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids, char **text,
                              size_t *length) {
    ag__string bytes = {0}, repaired = {0};
    for (size_t i = 0; i < n_ids; i++)
        ag__span_append(&bytes, ag__token_bytes(tokenizer, ids[i]));
    ag__span whole = ag__span_of_string(&bytes);
    bool     drops = tokenizer->adds_space && whole.length > 0 && whole.data[0] == ' ';
    ag__append_repaired(&repaired, ag__span_slice(whole, drops, whole.length), true);
    repaired.failed |= bytes.failed;
    free(bytes.data);
    if (length) *length = repaired.length;
    return ag__string_finish(&repaired, text);
}
