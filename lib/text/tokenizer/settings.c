#include "text/tokenizer/settings.h"

#include <stdlib.h>

enum { MAX_NAMED_TOKENS = 256 };

static const char *text_of(const cJSON *object, const char *key) {
    const char *text = cJSON_GetStringValue(ag__json_get(object, key));
    return text ? text : "";
}

/* A token is given as its text, or as an object with that as "content". NULL if it is neither. */
static const char *token_text(const cJSON *item) {
    return cJSON_GetStringValue(cJSON_IsObject(item) ? ag__json_get(item, "content") : item);
}

const char *ag__settings_template(const cJSON *config, const char *name) {
    const cJSON *templates = ag__json_get(config, "chat_template"), *item;
    if (!cJSON_IsArray(templates))
        return cJSON_GetStringValue(cJSON_IsObject(templates)      ? ag__json_get(templates, name)
                                    : strcmp(name, "default") == 0 ? templates
                                                                   : NULL);
    cJSON_ArrayForEach (item, templates) {
        if (strcmp(text_of(item, "name"), name) == 0)
            return cJSON_GetStringValue(ag__json_get(item, "template"));
    }
    return NULL;
}

bool ag__settings_have_class(const cJSON *config, const char *name) {
    const char *given = text_of(config, "tokenizer_class");
    return strncmp(given, name, strlen(name)) == 0 &&
           (!given[strlen(name)] || strcmp(given + strlen(name), "Fast") == 0);
}

/* ---- Named tokens ---- */

/* A config that lists its added tokens has replaced the two older files. */
static bool uses_older_files(const ag__tokenizer_settings *settings) {
    return !ag__json_get(settings->config, "added_tokens_decoder");
}

/* The first text that a name gets is kept. */
static ag_status name_token(ag_tokenizer *tokenizer, const char *path, const cJSON *item) {
    size_t role = 0;
    while (role < AG__N_ROLE_TOKENS && strcmp(item->string, ag__role_token_keys[role]) != 0)
        role++;
    bool        has_role = role < AG__N_ROLE_TOKENS;
    const char *text     = token_text(item);
    if (cJSON_IsNull(item) || (!has_role && (!text || tokenizer->is_v1))) return AG_OK;
    for (size_t i = 0; i < tokenizer->named_tokens.count; i++)
        if (strcmp(tokenizer->named_tokens.items[i].name, item->string) == 0) return AG_OK;
    if (!text) return AG__FAIL(AG_ERR_FILE, "%s: \"%s\" must be a token", path, item->string);
    if (tokenizer->named_tokens.count == MAX_NAMED_TOKENS)
        return AG__FAIL(AG_ERR_FILE, "%s: it names more than %d tokens", path, MAX_NAMED_TOKENS);

    ag__named_token  token = {ag__arena_string(&tokenizer->arena, item->string, strlen(item->string)),
                              ag__arena_string(&tokenizer->arena, text, strlen(text))};
    ag__named_token *slot  = token.name && token.text ? AG__PUSH(&tokenizer->named_tokens) : NULL;
    if (!slot) return AG__NO_MEMORY();
    *slot = token;
    if (has_role) tokenizer->role_tokens[role] = token.text;
    return AG_OK;
}

static ag_status name_tokens(ag_tokenizer *tokenizer, const char *path, const cJSON *object) {
    const cJSON *extra = ag__json_get(object, "extra_special_tokens");
    for (const cJSON *item = cJSON_IsObject(object) ? object->child : NULL; item; item = item->next)
        if (ag__span_ends_with(ag__span_of(item->string), ag__span_of("_token")))
            AG__TRY(name_token(tokenizer, path, item));
    for (const cJSON *item = cJSON_IsObject(extra) ? extra->child : NULL; item; item = item->next)
        AG__TRY(name_token(tokenizer, path, item));
    return AG_OK;
}

/* Version 1 knew only the role tokens, and always preferred the config's. */
static bool names_differ_from_v1(const ag__tokenizer_settings *settings, const ag_tokenizer *tokenizer) {
    size_t n_roles = 0;
    for (size_t i = 0; i < AG__N_ROLE_TOKENS; i++) {
        const char *text = token_text(ag__json_get(settings->config, ag__role_token_keys[i]));
        if (text && strcmp(text, tokenizer->role_tokens[i]) != 0) return true;
        n_roles += tokenizer->role_tokens[i] != NULL;
    }
    return tokenizer->named_tokens.count > n_roles;
}

ag_status ag__settings_name_tokens(const ag__tokenizer_settings *settings, ag_tokenizer *tokenizer) {
    if (uses_older_files(settings) && !tokenizer->is_v1)
        AG__TRY(name_tokens(tokenizer, settings->token_map_path, settings->token_map));
    AG__TRY(name_tokens(tokenizer, settings->config_path, settings->config));
    AG__TRY(name_tokens(tokenizer, settings->token_map_path, settings->token_map));
    tokenizer->may_differ_from_v1 = names_differ_from_v1(settings, tokenizer);
    return AG_OK;
}

/* ---- Added tokens ---- */

typedef struct merger {
    ag__tokenizer_settings *settings;
    cJSON                  *list; /* the "added_tokens" of tokenizer.json */
    AG__LIST(cJSON *) tokens;     /* its items */
    ag__dictionary by_text;       /* from a token's text to its place in `tokens`, plus one */
    ag__dictionary special;
} merger;

static const char *const flags[] = {"single_word", "lstrip", "rstrip", "normalized", "special"};

static bool flag_of(const cJSON *token, const char *flag, bool is_special) {
    const cJSON *value = ag__json_get(token, flag);
    if (cJSON_IsBool(value)) return cJSON_IsTrue(value);
    if (strcmp(flag, "normalized") == 0) return !flag_of(token, "special", is_special);
    return is_special && strcmp(flag, "special") == 0;
}

static ag_status index_token(merger *m, cJSON *token) {
    ag__entry *entry = ag__dictionary_insert(&m->by_text, ag__span_of(text_of(token, "content")));
    cJSON    **slot  = entry ? AG__PUSH(&m->tokens) : NULL;
    if (!slot) return AG__NO_MEMORY();
    *slot        = token;
    entry->value = m->tokens.count;
    return AG_OK;
}

/* Adds the token if it is new. One that is there already takes the flags of `given` only if `overrides`. The
 * reader gives a new token its id. */
static ag_status merge_token(merger *m, const char *text, const cJSON *given, bool is_special,
                             bool overrides) {
    if (!text || !*text) return AG_OK;
    const ag__entry *entry = ag__dictionary_find(&m->by_text, ag__span_of(text));
    if (entry && !overrides) return AG_OK;
    cJSON *token = entry && m->tokens.items ? m->tokens.items[entry->value - 1] : cJSON_CreateObject();
    if (!entry) {
        if (!cJSON_AddItemToArray(m->list, token)) return AG__NO_MEMORY();
        AG__TRY(ag__json_set(token, "content", cJSON_CreateString(text)));
        AG__TRY(index_token(m, token));
    }
    for (size_t i = 0; i < AG__COUNT(flags); i++) {
        bool wanted = flag_of(given, flags[i], is_special);
        if (entry && wanted == flag_of(token, flags[i], false)) continue;
        m->settings->changed_tokenizer = true;
        AG__TRY(ag__json_set(token, flags[i], cJSON_CreateBool(wanted)));
    }
    return AG_OK;
}

typedef struct numbered {
    double       id;
    const cJSON *item;
} numbered;

static int compare_ids(const void *a, const void *b) {
    double x = ((const numbered *)a)->id, y = ((const numbered *)b)->id;
    return (x > y) - (x < y);
}

static const cJSON *extra_tokens(const cJSON *object) {
    const cJSON *list = ag__json_get(object, "extra_special_tokens");
    return cJSON_IsArray(list) ? list : ag__json_get(object, "additional_special_tokens");
}

/* added_tokens.json does not say which of its tokens are special: those that the settings name or list are.
 */
static ag_status collect_special(merger *m, const ag_tokenizer *tokenizer) {
    const cJSON *list = extra_tokens(m->settings->config), *item;
    for (size_t i = 0; i < tokenizer->named_tokens.count; i++)
        if (!ag__dictionary_insert(&m->special, ag__span_of(tokenizer->named_tokens.items[i].text)))
            return AG__NO_MEMORY();
    cJSON_ArrayForEach (item, list) {
        if (token_text(item) && !ag__dictionary_insert(&m->special, ag__span_of(token_text(item))))
            return AG__NO_MEMORY();
    }
    return AG_OK;
}

/* "added_tokens_decoder" maps ids to tokens, and added_tokens.json texts to ids. New tokens follow one
 * another in the order of those ids. */
static ag_status merge_numbered(merger *m, const ag_tokenizer *tokenizer) {
    bool         is_older = uses_older_files(m->settings);
    const cJSON *object =
        is_older ? m->settings->added_tokens : ag__json_get(m->settings->config, "added_tokens_decoder");
    const char *path = is_older ? m->settings->added_tokens_path : m->settings->config_path;
    if (!object) return AG_OK;
    if (!cJSON_IsObject(object)) return AG__FAIL(AG_ERR_FILE, "%s: the added tokens must be an object", path);
    if (is_older) AG__TRY(collect_special(m, tokenizer));
    numbered *order = calloc((size_t)cJSON_GetArraySize(object) + 1, sizeof *order);
    size_t    count = 0;
    if (!order) return AG__NO_MEMORY();
    for (const cJSON *item = object->child; item; item = item->next)
        order[count++] =
            (numbered){is_older ? item->valuedouble : (double)strtoll(item->string, NULL, 10), item};
    qsort(order, count, sizeof *order, compare_ids);
    ag_status status = AG_OK;
    for (size_t i = 0; i < count && status == AG_OK; i++) {
        const cJSON *item = order[i].item;
        if (is_older)
            status = merge_token(m, item->string, NULL,
                                 ag__dictionary_find(&m->special, ag__span_of(item->string)), false);
        else if (cJSON_IsObject(item) && token_text(item))
            status = merge_token(m, token_text(item), item, false, true);
        else
            status =
                AG__FAIL(AG_ERR_FILE, "%s: the added token \"%.20s\" must be an object with a \"content\"",
                         path, item->string);
    }
    free(order);
    return status;
}

static ag_status merge_named(merger *m, const ag_tokenizer *tokenizer, const char *name) {
    for (size_t i = 0; i < tokenizer->named_tokens.count; i++) {
        const ag__named_token *token = &tokenizer->named_tokens.items[i];
        if (name && strcmp(token->name, name) != 0) continue;
        const cJSON *given =
            uses_older_files(m->settings) ? ag__json_get(m->settings->token_map, token->name) : NULL;
        AG__TRY(merge_token(m, token->text, given ? given : ag__json_get(m->settings->config, token->name),
                            true, false));
    }
    return AG_OK;
}

/* Every token that the settings call special is an added token too, in transformers' order. */
static ag_status merge_tokens(merger *m, const ag_tokenizer *tokenizer) {
    static const char *const order[] = {"bos_token", "eos_token", "unk_token",  "sep_token",
                                        "pad_token", "cls_token", "mask_token", NULL};
    for (cJSON *token = m->list->child; token; token = token->next)
        AG__TRY(index_token(m, token));
    AG__TRY(merge_numbered(m, tokenizer));
    for (size_t i = 0; i < AG__COUNT(order); i++)
        AG__TRY(merge_named(m, tokenizer, order[i]));
    const cJSON *list = extra_tokens(m->settings->config);
    if (!list && uses_older_files(m->settings)) list = extra_tokens(m->settings->token_map);
    for (const cJSON *item = cJSON_IsArray(list) ? list->child : NULL; item; item = item->next)
        AG__TRY(merge_token(m, token_text(item), item, true, false));
    return AG_OK;
}

/* ---- The leading space ---- */

static bool has_type(const cJSON *step, const char *type) {
    return strcmp(text_of(step, "type"), type) == 0;
}

static ag_status replace_step(ag__tokenizer_settings *settings, cJSON *root, const char *key, cJSON *step) {
    settings->changed_tokenizer = true;
    return ag__json_set(root, key, step);
}

/* LlamaTokenizer sets the steps of a SentencePiece vocabulary itself. Unless "legacy", only the start of the
 * text gains a space, and not the text after each added token.
 *
 * AutoTokenizer overrules that class for the other model types that name it, and takes their tokenizer.json
 * as it is. The kept config then names the plain class, so that it means the same beside any model. */
static ag_status merge_llama_options(ag__tokenizer_settings *settings, const char *model_type, cJSON *root) {
    const cJSON *splitter   = ag__json_get(root, "pre_tokenizer"),
                *normalizer = ag__json_get(root, "normalizer");
    const char *scheme      = cJSON_IsFalse(ag__json_get(settings->config, "add_prefix_space")) ? "never"
                              : cJSON_IsTrue(ag__json_get(settings->config, "legacy"))          ? "always"
                                                                                                : "first";
    if (splitter ? !has_type(splitter, "Metaspace") : !normalizer) return AG_OK;
    if (!normalizer && strcmp(text_of(splitter, "prepend_scheme"), scheme) == 0 &&
        cJSON_IsFalse(ag__json_get(splitter, "split")))
        return AG_OK;
    if (model_type && strcmp(model_type, "llama") != 0) {
        settings->changed_config = true;
        return ag__json_set(settings->config, "tokenizer_class",
                            cJSON_CreateString("PreTrainedTokenizerFast"));
    }
    cJSON *step = cJSON_CreateObject();
    AG__TRY(replace_step(settings, root, "pre_tokenizer", step));
    AG__TRY(ag__json_set(step, "type", cJSON_CreateString("Metaspace")));
    AG__TRY(ag__json_set(step, "replacement", cJSON_CreateString(AG__SPACE_MARK)));
    AG__TRY(ag__json_set(step, "prepend_scheme", cJSON_CreateString(scheme)));
    AG__TRY(ag__json_set(step, "split", cJSON_CreateFalse()));
    return replace_step(settings, root, "normalizer", cJSON_CreateNull());
}

static ag_status merge_prefix_space(ag__tokenizer_settings *settings, cJSON *root) {
    const cJSON *wanted   = ag__json_get(settings->config, "add_prefix_space");
    cJSON       *splitter = cJSON_GetObjectItemCaseSensitive(root, "pre_tokenizer");
    if (has_type(splitter, "Sequence"))
        splitter = cJSON_GetArrayItem(ag__json_get(splitter, "pretokenizers"), 0);
    if (!cJSON_IsBool(wanted) || !has_type(splitter, "ByteLevel") ||
        cJSON_IsFalse(wanted) == cJSON_IsFalse(ag__json_get(splitter, "add_prefix_space")))
        return AG_OK;
    return replace_step(settings, splitter, "add_prefix_space", cJSON_CreateBool(cJSON_IsTrue(wanted)));
}

ag_status ag__settings_merge(ag__tokenizer_settings *settings, ag_tokenizer *tokenizer, cJSON *root) {
    if (!cJSON_IsObject(root)) return AG_OK; /* the reader says what is wrong, here and below */
    if (!ag__json_get(root, "added_tokens")) AG__TRY(ag__json_set(root, "added_tokens", cJSON_CreateArray()));
    merger    m      = {settings, .list = cJSON_GetObjectItemCaseSensitive(root, "added_tokens")};
    ag_status status = cJSON_IsArray(m.list) ? merge_tokens(&m, tokenizer) : AG_OK;
    free(m.tokens.items);
    ag__dictionary_free(&m.by_text);
    ag__dictionary_free(&m.special);
    AG__TRY(status);
    if (ag__settings_have_class(settings->config, "LlamaTokenizer"))
        AG__TRY(merge_llama_options(settings, tokenizer->model_type, root));
    if (ag__settings_have_class(settings->config, "GPT2Tokenizer"))
        AG__TRY(merge_prefix_space(settings, root));
    tokenizer->splits_special_tokens = cJSON_IsTrue(ag__json_get(settings->config, "split_special_tokens"));
    tokenizer->may_differ_from_v1 |= settings->changed_tokenizer || tokenizer->splits_special_tokens;
    return AG_OK;
}
