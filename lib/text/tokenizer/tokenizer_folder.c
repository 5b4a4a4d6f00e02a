/* Finds and reads a tokenizer's files in a model's folder, and in an adapter's, whose own files come first.
 * A GGUF file comes last, and gives those that neither has. */
#include "base/encoding.h"
#include "base/file.h"
#include "base/folder_save.h"
#include "base/gguf_open.h"
#include "text/tokenizer/settings.h"
#include "text/tokenizer/tokenizer_gguf.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_TOKENIZER_BYTES = 128 << 20, MAX_SETTINGS_BYTES = 16 << 20 };

/* A link to nowhere counts as present: a half-copied folder must not pass for a byte model. */
static ag_status locate(ag_tokenizer *tokenizer, const char *folder, const char *name, const char **path) {
    *path = NULL;
    if (!folder) return AG_OK;
    struct stat info;
    char       *joined     = ag__format("%s/%s", folder, name);
    bool        is_present = !joined || lstat(joined, &info) == 0;
    if (joined && is_present) *path = ag__arena_string(&tokenizer->arena, joined, strlen(joined));
    free(joined);
    return *path || !is_present ? AG_OK : AG__NO_MEMORY();
}

/* file->text is NULL if there is no such file. The caller frees it. */
static ag_status read_file(ag_tokenizer *tokenizer, const char *folder, const char *name,
                           ag__kept_file *file) {
    size_t length,
        limit_bytes = strcmp(name, "tokenizer.json") == 0 ? MAX_TOKENIZER_BYTES : MAX_SETTINGS_BYTES;
    *file           = (ag__kept_file){.name = name};
    AG__TRY(locate(tokenizer, folder, name, &file->path));
    return file->path ? ag__text_read(file->path, limit_bytes, &file->text, &length) : AG_OK;
}

static ag_status read_json(ag_tokenizer *tokenizer, const char *folder, const char *name, cJSON **tree,
                           const char **path) {
    ag__kept_file file;
    *tree = NULL;
    AG__TRY(read_file(tokenizer, folder, name, &file));
    ag_status status = ag__tokenizer_parse_file(file.text ? &file : NULL, tree);
    *path            = file.path;
    free(file.text);
    return status;
}

/* Keeps the file, unless one of that name is kept already. */
static ag_status keep(ag_tokenizer *tokenizer, const char *folder, const char *name) {
    ag__kept_file file;
    if (ag__tokenizer_file(tokenizer, name)) return AG_OK;
    AG__TRY(read_file(tokenizer, folder, name, &file));
    return file.text ? ag__tokenizer_keep_file(tokenizer, name, file.path, file.text) : AG_OK;
}

/* Likewise. `gguf` may be closed. */
static ag_status keep_from_gguf(ag_tokenizer *tokenizer, ag__gguf *gguf, const char *name,
                                ag_status (*make)(ag__gguf *, char **)) {
    char *text;
    if (!gguf->path || ag__tokenizer_file(tokenizer, name)) return AG_OK;
    AG__TRY(make(gguf, &text));
    return ag__tokenizer_keep_file(tokenizer, name, gguf->path, text);
}

/* ---- The model's settings ---- */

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
static ag_status read_model_settings(ag_tokenizer *tokenizer, const char *base, const char *adapter,
                                     ag__gguf *gguf) {
    AG__TRY(keep(tokenizer, adapter, "generation_config.json"));
    AG__TRY(keep(tokenizer, base, "generation_config.json"));
    AG__TRY(keep_from_gguf(tokenizer, gguf, "generation_config.json", ag__gguf_generation_config));
    const ag__kept_file *file = ag__tokenizer_file(tokenizer, "generation_config.json");
    const char          *path;
    cJSON               *tree;
    AG__TRY(ag__tokenizer_parse_file(file, &tree));
    ag_status status = file ? use_stop_ids(tokenizer, file->path, tree) : AG_OK;
    cJSON_Delete(tree);
    AG__TRY(status);

    status = read_json(tokenizer, base, "config.json", &tree, &path);
    if (status == AG_ERR_FILE && tokenizer->stop_ids.count > 0)
        return AG_OK; /* the model's loader reports it */
    if (status == AG_OK && tokenizer->stop_ids.count == 0) status = use_stop_ids(tokenizer, path, tree);
    const char *type = cJSON_GetStringValue(ag__json_get(tree, "model_type"));
    if (status == AG_OK && type &&
        !(tokenizer->model_type = ag__arena_string(&tokenizer->arena, type, strlen(type))))
        status = AG__NO_MEMORY();
    cJSON_Delete(tree);
    return status;
}

/* ---- Templates ---- */

static ag_status add_named_template(cJSON *list, const char *name, const char *source) {
    cJSON *item = cJSON_CreateObject();
    if (!cJSON_AddItemToArray(list, item)) return AG__NO_MEMORY();
    AG__TRY(ag__json_set(item, "name", cJSON_CreateString(name)));
    return ag__json_set(item, "template", cJSON_CreateString(source));
}

/* Saved folders are flat, so a pair of templates is kept in the config, as a list. */
static ag_status keep_templates_in_config(ag_tokenizer *tokenizer, const char *path, const char *plain,
                                          const char *for_tools) {
    if (!ag__tokenizer_file(tokenizer, "tokenizer_config.json"))
        AG__TRY(ag__tokenizer_keep_file(tokenizer, "tokenizer_config.json", path, strdup("{}")));
    ag__kept_file *file = ag__tokenizer_file(tokenizer, "tokenizer_config.json");
    cJSON         *config;
    char          *text;
    AG__TRY(ag__tokenizer_parse_file(file, &config));
    cJSON    *list   = cJSON_IsObject(config) ? cJSON_CreateArray() : NULL;
    ag_status status = cJSON_IsObject(config)
                           ? ag__json_set(config, "chat_template", list)
                           : AG__FAIL(AG_ERR_FILE, "%s: it must hold an object", file->path);
    if (status == AG_OK) status = add_named_template(list, "default", plain);
    if (status == AG_OK) status = add_named_template(list, "tool_use", for_tools);
    if (status == AG_OK) status = ag__tokenizer_print(config, &text);
    cJSON_Delete(config);
    AG__TRY(status);
    free(file->text);
    file->text = text;
    return AG_OK;
}

static ag_status keep_template_files(ag_tokenizer *tokenizer, const char *folder, bool *is_found) {
    ag__kept_file plain, for_tools = {0};
    AG__TRY(read_file(tokenizer, folder, "chat_template.jinja", &plain));
    *is_found = plain.text != NULL;
    ag_status status =
        plain.text ? read_file(tokenizer, folder, "additional_chat_templates/tool_use.jinja", &for_tools)
                   : AG_OK;
    if (status == AG_OK && plain.text && !for_tools.text)
        return ag__tokenizer_keep_file(tokenizer, plain.name, plain.path, plain.text);
    if (status == AG_OK && for_tools.text)
        status = keep_templates_in_config(tokenizer, plain.path, plain.text, for_tools.text);
    free(plain.text);
    free(for_tools.text);
    return status;
}

/* Keeps a folder's templates, wherever it has them. Those in a config that is kept need nothing more. */
static ag_status keep_templates(ag_tokenizer *tokenizer, const char *folder, bool *is_found) {
    const char *path;
    cJSON      *config;
    AG__TRY(keep_template_files(tokenizer, folder, is_found));
    if (*is_found) return AG_OK;
    AG__TRY(read_json(tokenizer, folder, "tokenizer_config.json", &config, &path));
    const ag__kept_file *kept  = ag__tokenizer_file(tokenizer, "tokenizer_config.json");
    const char          *plain = ag__settings_template(config, "default"),
               *for_tools      = ag__settings_template(config, "tool_use");
    ag_status status           = AG_OK;
    *is_found                  = plain != NULL;
    if (plain && !(kept && strcmp(kept->path, path) == 0))
        status = for_tools ? keep_templates_in_config(tokenizer, path, plain, for_tools)
                           : ag__tokenizer_keep_file(tokenizer, "chat_template.jinja", path, strdup(plain));
    cJSON_Delete(config);
    return status;
}

static ag_status keep_gguf_templates(ag_tokenizer *tokenizer, ag__gguf *gguf) {
    const char *plain = NULL, *for_tools = NULL;
    ag_status   status = ag__gguf_string(gguf, "tokenizer", "chat_template", &plain);
    if (status == AG_OK) status = ag__gguf_string(gguf, "tokenizer", "chat_template.tool_use", &for_tools);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", gguf->path);
    if (!plain) return AG_OK;
    return for_tools ? keep_templates_in_config(tokenizer, gguf->path, plain, for_tools)
                     : ag__tokenizer_keep_file(tokenizer, "chat_template.jinja", gguf->path,
                                               ag__format("%s", plain));
}

/* ---- The vocabulary ---- */

/* GPT-2's older form, vocab.json and merges.txt, as the text of a tokenizer.json. */
static ag_status join_vocabulary(const ag__kept_file *vocab, ag__span merges, char **json) {
    cJSON *tree;
    AG__TRY(ag__tokenizer_parse_file(vocab, &tree)); /* so that a fault is reported in its own file */
    size_t end_id;
    bool   has_end = ag__json_as_size(ag__json_get(tree, "<|endoftext|>"), &end_id);
    cJSON_Delete(tree);
    ag__string text = {0};
    ag__string_printf(&text, "{\"version\": \"1.0\", \"added_tokens\": [");
    if (has_end)
        ag__string_printf(
            &text,
            "{\"id\": %zu, \"content\": \"<|endoftext|>\", \"single_word\": false, \"lstrip\": false, "
            "\"rstrip\": false, \"normalized\": false, \"special\": true}",
            end_id);
    ag__string_printf(&text, "],\n");
    for (size_t i = 0; i < 2; i++)
        ag__string_printf(
            &text,
            "\"%s\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": true},\n",
            i ? "decoder" : "pre_tokenizer");
    ag__string_printf(&text, "\"model\": {\"type\": \"BPE\", \"vocab\": %s, \"merges\": [", vocab->text);
    for (size_t at = 0, end, count = 0; at < merges.length; at = end + 1) {
        end           = ag__min(ag__span_find(merges, at, ag__span_of("\n")), merges.length);
        ag__span line = ag__span_slice(merges, at, end);
        if (line.length == 0 || ag__span_starts_with(line, ag__span_of("#version"))) continue;
        ag__string_printf(&text, count++ ? ",\n" : "\n");
        ag__json_append_string(&text, line.data, line.length);
    }
    ag__string_printf(&text, "]}}\n");
    return ag__string_finish(&text, json);
}

/* Other classes have the same two files, but split text in other ways, which only a tokenizer.json records.
 */
static ag_status keep_older_vocabulary(ag_tokenizer *tokenizer, const char *folder) {
    const char   *path;
    cJSON        *config;
    ag__kept_file vocab, merges = {0};
    char         *json;
    AG__TRY(read_json(tokenizer, folder, "tokenizer_config.json", &config, &path));
    bool is_plain =
        !ag__json_get(config, "tokenizer_class") || ag__settings_have_class(config, "GPT2Tokenizer");
    cJSON_Delete(config);
    if (!is_plain) return AG_OK;
    AG__TRY(read_file(tokenizer, folder, "vocab.json", &vocab));
    ag_status status = read_file(tokenizer, folder, "merges.txt", &merges);
    if (status == AG_OK && vocab.text && merges.text) {
        status = join_vocabulary(&vocab, ag__span_of(merges.text), &json);
        if (status == AG_OK) status = ag__tokenizer_keep_file(tokenizer, "tokenizer.json", merges.path, json);
    }
    free(vocab.text);
    free(merges.text);
    return status;
}

static ag_status check_no_other_tokenizer(ag_tokenizer *tokenizer, const char *folder) {
    static const char *const names[] = {"tokenizer.model", "vocab.json", "vocab.txt",
                                        "tokenizer_config.json"};
    for (size_t i = 0; i < AG__COUNT(names); i++) {
        const char *path;
        AG__TRY(locate(tokenizer, folder, names[i], &path));
        if (path)
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "%s has %s but no tokenizer.json. In Python, "
                            "AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR) writes one",
                            folder, names[i]);
    }
    return AG_OK;
}

/* An adapter with a vocabulary of its own takes nothing of the base's tokenizer but, failing its own, the
 * template. */
static ag_status read_files(ag_tokenizer *tokenizer, const char *base, const char *adapter, ag__gguf *gguf) {
    static const char *const settings[] = {"tokenizer_config.json", "special_tokens_map.json",
                                           "added_tokens.json"};
    AG__TRY(read_model_settings(tokenizer, base, adapter, gguf));
    AG__TRY(keep(tokenizer, adapter, "tokenizer.json"));
    bool        is_adapters = ag__tokenizer_file(tokenizer, "tokenizer.json");
    const char *fallback    = is_adapters ? NULL : base;
    AG__TRY(keep(tokenizer, fallback, "tokenizer.json"));
    AG__TRY(keep_from_gguf(tokenizer, gguf, "tokenizer.json", ag__gguf_tokenizer_json));
    if (!ag__tokenizer_file(tokenizer, "tokenizer.json")) AG__TRY(keep_older_vocabulary(tokenizer, base));
    if (!ag__tokenizer_file(tokenizer, "tokenizer.json")) {
        AG__TRY(check_no_other_tokenizer(tokenizer, adapter));
        return check_no_other_tokenizer(tokenizer, base);
    }
    for (size_t i = 0; i < AG__COUNT(settings); i++) {
        AG__TRY(keep(tokenizer, adapter, settings[i]));
        AG__TRY(keep(tokenizer, fallback, settings[i]));
    }
    if (!is_adapters)
        AG__TRY(keep_from_gguf(tokenizer, gguf, "tokenizer_config.json", ag__gguf_tokenizer_config));
    bool has_template;
    AG__TRY(keep_templates(tokenizer, adapter, &has_template));
    if (!has_template) AG__TRY(keep_templates(tokenizer, base, &has_template));
    return has_template || !gguf->path ? AG_OK : keep_gguf_templates(tokenizer, gguf);
}

/* A folder that has a tokenizer.json can do without its GGUF files, however many they are. */
static ag_status open_gguf(const char *base, ag__gguf *gguf) {
    ag_status status = ag__gguf_open(base, gguf);
    if (status == AG_OK || status == AG_ERR_MEMORY) return status;
    char *own = ag__format("%s/tokenizer.json", base);
    if (own && ag__is_file(own)) status = AG_OK;
    free(own);
    return status;
}

ag_status ag_tokenizer_load_for_adapter(const char *base, const char *adapter, ag_tokenizer **out) {
    *out = NULL;
    if (adapter && !ag__is_folder(adapter))
        return AG__FAIL(AG_ERR_FILE, "%s: the adapter is not a folder", adapter);
    ag__gguf    gguf   = {0};
    const char *folder = base && ag__is_folder(base) ? base : NULL;
    if (folder) ag__folder_save_recover(folder);
    if (adapter) ag__folder_save_recover(adapter);
    if (base) AG__TRY(open_gguf(base, &gguf));
    if (base && !folder && !gguf.path) {
        char  *json;
        size_t length;
        AG__TRY(ag__text_read(base, MAX_TOKENIZER_BYTES, &json, &length));
        return ag__tokenizer_from_json(base, json, out);
    }
    ag_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    ag_status     status    = tokenizer ? read_files(tokenizer, folder, adapter, &gguf) : AG__NO_MEMORY();
    ag__gguf_close(&gguf);
    return ag__tokenizer_build(status, tokenizer, base ? base : "a model of bytes", false, out);
}

ag_status ag_tokenizer_load(const char *path, ag_tokenizer **out) {
    return ag_tokenizer_load_for_adapter(path, NULL, out);
}
