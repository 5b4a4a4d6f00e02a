/* Makes a tokenizer from the texts of its files, which tokenizer_folder.c has read. */
#include "text/tokenizer/settings.h"

#include <stdlib.h>

ag__kept_file *ag__tokenizer_file(const ag_tokenizer *tokenizer, const char *name) {
    for (size_t i = 0; i < tokenizer->files.count; i++)
        if (strcmp(tokenizer->files.items[i].name, name) == 0) return &tokenizer->files.items[i];
    return NULL;
}

ag_status ag__tokenizer_keep_file(ag_tokenizer *tokenizer, const char *name, const char *path, char *text) {
    path                = text ? ag__arena_string(&tokenizer->arena, path, strlen(path)) : NULL;
    ag__kept_file *file = path ? AG__PUSH(&tokenizer->files) : NULL;
    if (!file) {
        free(text);
        return AG__NO_MEMORY();
    }
    *file = (ag__kept_file){name, text, .path = path};
    return AG_OK;
}

ag_status ag__tokenizer_parse_file(const ag__kept_file *file, cJSON **tree) {
    *tree = NULL;
    if (!file) return AG_OK;
    const ag__json_source source = {.name = file->path, .allow_nul = true, .allow_nan = true};
    return ag__json_parse(&source, file->text, strlen(file->text), tree);
}

/* The tree holds a NUL as C0 80. cJSON's own printer passes those bytes on, so that they can be escaped. */
ag_status ag__tokenizer_print(const cJSON *tree, char **text) {
    ag__string escaped = {0};
    char      *printed = cJSON_Print(tree);
    if (!printed) return AG__NO_MEMORY();
    ag__span_replace(&escaped, ag__span_of(printed), ag__span_of("\xC0\x80"), ag__span_of("\\u0000"));
    ag__string_append(&escaped, "\n", 1);
    cJSON_free(printed);
    return ag__string_finish(&escaped, text);
}

static ag_status rewrite(ag__kept_file *file, const cJSON *tree) {
    char *text;
    AG__TRY(ag__tokenizer_print(tree, &text));
    file->original = file->text;
    file->text     = text;
    return AG_OK;
}

/* The tokenizers package ignores the ids of added tokens, but wants them there, and people read them. */
static ag_status number_added_tokens(cJSON *root) {
    const cJSON   *vocab   = ag__json_get(ag__json_get(root, "model"), "vocab"), *entry;
    cJSON         *list    = cJSON_GetObjectItemCaseSensitive(root, "added_tokens");
    double         next_id = cJSON_GetArraySize(vocab);
    ag__dictionary ids     = {0};
    ag_status      status  = AG_OK;
    cJSON_ArrayForEach (entry, vocab) {
        ag__entry *slot = entry->string ? ag__dictionary_insert(&ids, ag__span_of(entry->string)) : NULL;
        size_t     id   = 0;
        if (entry->string && !slot) status = AG__NO_MEMORY();
        if (slot && ag__json_as_size(entry, &id)) slot->value = id;
    }
    for (cJSON *token = cJSON_IsArray(list) ? list->child : NULL; token && status == AG_OK;
         token        = token->next) {
        const char      *text  = cJSON_GetStringValue(ag__json_get(token, "content"));
        const ag__entry *known = text ? ag__dictionary_find(&ids, ag__span_of(text)) : NULL;
        if (text)
            status = ag__json_set(token, "id", cJSON_CreateNumber(known ? (double)known->value : next_id++));
    }
    ag__dictionary_free(&ids);
    return status;
}

static ag_status read_tokenizer(ag_tokenizer *tokenizer, ag__tokenizer_settings *settings) {
    ag__kept_file *file = ag__tokenizer_file(tokenizer, "tokenizer.json");
    cJSON         *root;
    AG__TRY(ag__settings_name_tokens(settings, tokenizer));
    AG__TRY(ag__tokenizer_parse_file(file, &root));
    ag_status status = tokenizer->is_v1 ? AG_OK : ag__settings_merge(settings, tokenizer, root);
    if (status == AG_OK && settings->changed_tokenizer) status = number_added_tokens(root);
    if (status == AG_OK && settings->changed_tokenizer) status = rewrite(file, root);
    if (status == AG_OK) status = ag__tokenizer_read(tokenizer, file->path, root);
    cJSON_Delete(root);
    if (status != AG_OK || !settings->changed_config) return status;
    return rewrite(ag__tokenizer_file(tokenizer, "tokenizer_config.json"), settings->config);
}

static ag_status copy_text(ag_tokenizer *tokenizer, const char *text, const char **copy) {
    *copy = text ? ag__arena_string(&tokenizer->arena, text, strlen(text)) : NULL;
    return *copy || !text ? AG_OK : AG__NO_MEMORY();
}

/* chat_template.jinja replaces the templates in the config. */
static ag_status find_templates(ag_tokenizer *tokenizer, const ag__tokenizer_settings *settings) {
    const ag__kept_file *file = ag__tokenizer_file(tokenizer, "chat_template.jinja");
    ag__chat            *chat = &tokenizer->chat;
    chat->path                = file ? file->path : settings->config_path;
    AG__TRY(copy_text(tokenizer, file ? file->text : ag__settings_template(settings->config, "default"),
                      &chat->source));
    return copy_text(tokenizer, file ? NULL : ag__settings_template(settings->config, "tool_use"),
                     &chat->tool_source);
}

static ag_status parse_settings(const ag_tokenizer *tokenizer, const char *name, cJSON **tree,
                                const char **path) {
    const ag__kept_file *file = ag__tokenizer_file(tokenizer, name);
    *path                     = file ? file->path : NULL;
    return ag__tokenizer_parse_file(file, tree);
}

/* A tokenizer.json alone has no settings to say which token ends a text, so it is known by its usual names.
 * transformers needs to be told. */
static ag_status make_config(ag_tokenizer *tokenizer) {
    static const char *const usual_ends[] = {"<|endoftext|>", "<|end_of_text|>", "</s>"};
    const char              *end          = NULL;
    for (size_t i = 0; !end && i < AG__COUNT(usual_ends); i++)
        if (ag__added_token_id(tokenizer, usual_ends[i]) != AG__NO_TOKEN) end = usual_ends[i];
    tokenizer->role_tokens[AG__EOS_TOKEN] = end;
    const char *quote                     = end ? "\"" : "";
    return ag__tokenizer_keep_file(
        tokenizer, "tokenizer_config.json", "tokenizer_config.json",
        ag__format("{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n  \"eos_token\": %s%s%s\n}\n",
                   quote, end ? end : "null", quote));
}

static ag_status read_files(ag_tokenizer *tokenizer) {
    ag__tokenizer_settings s = {0};
    ag_status status         = parse_settings(tokenizer, "tokenizer_config.json", &s.config, &s.config_path);
    if (status == AG_OK)
        status = parse_settings(tokenizer, "special_tokens_map.json", &s.token_map, &s.token_map_path);
    if (status == AG_OK)
        status = parse_settings(tokenizer, "added_tokens.json", &s.added_tokens, &s.added_tokens_path);
    if (status == AG_OK) status = find_templates(tokenizer, &s);
    if (status == AG_OK) status = read_tokenizer(tokenizer, &s);
    cJSON_Delete(s.config);
    cJSON_Delete(s.token_map);
    cJSON_Delete(s.added_tokens);
    return status;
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

static ag_status find_end_of_text(ag_tokenizer *tokenizer) {
    const char *text = tokenizer->role_tokens[AG__EOS_TOKEN];
    int32_t     id   = text ? ag__added_token_id(tokenizer, text) : AG__NO_TOKEN;
    if (text && id == AG__NO_TOKEN) id = ag__bpe_find(&tokenizer->bpe, ag__span_of(text));
    tokenizer->n_listed_stop_ids = tokenizer->stop_ids.count;
    if (id != AG__NO_TOKEN && tokenizer->stop_ids.count == 0)
        AG__TRY(ag__ids_append(&tokenizer->stop_ids, &id, 1));
    if (id == AG__NO_TOKEN && tokenizer->stop_ids.count > 0 && !tokenizer->is_bytes &&
        (size_t)tokenizer->stop_ids.items[0] < tokenizer->vocab_size)
        id = tokenizer->stop_ids.items[0];
    tokenizer->end_of_text_id = id;
    return AG_OK;
}

ag_status ag__tokenizer_build(ag_status status, ag_tokenizer *tokenizer, const char *path, bool is_lone_file,
                              ag_tokenizer **out) {
    if (status == AG_OK)
        status =
            ag__tokenizer_file(tokenizer, "tokenizer.json") ? read_files(tokenizer) : make_bytes(tokenizer);
    if (status == AG_OK && is_lone_file) status = make_config(tokenizer);
    if (status == AG_OK) status = find_end_of_text(tokenizer);
    if (status == AG_OK) status = ag__chat_load(tokenizer, path);
    if (status != AG_OK) ag_tokenizer_destroy(tokenizer);
    *out = status == AG_OK ? tokenizer : NULL;
    return status;
}

ag_status ag__tokenizer_from_json(const char *path, char *json, ag_tokenizer **out) {
    ag_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) free(json);
    ag_status status =
        tokenizer ? ag__tokenizer_keep_file(tokenizer, "tokenizer.json", path, json) : AG__NO_MEMORY();
    return ag__tokenizer_build(status, tokenizer, path, true, out);
}

ag_status ag__tokenizer_load_v1(const ag_tokenizer *tokenizer, ag_tokenizer **out) {
    *out = NULL;
    if (!tokenizer->may_differ_from_v1 || tokenizer->is_v1) return AG_OK;
    ag_tokenizer *old = calloc(1, sizeof *old);
    if (!old) return AG__NO_MEMORY();
    old->is_v1 = true;
    ag_status status =
        ag__ids_append(&old->stop_ids, tokenizer->stop_ids.items, tokenizer->n_listed_stop_ids);
    for (size_t i = 0; i < tokenizer->files.count && status == AG_OK; i++) {
        const ag__kept_file *file = &tokenizer->files.items[i];
        status                    = ag__tokenizer_keep_file(old, file->name, file->path,
                                                            strdup(file->original ? file->original : file->text));
    }
    return ag__tokenizer_build(status, old, ag__tokenizer_file(tokenizer, "tokenizer.json")->path, false,
                               out);
}
