/* PEFT's LoRA adapters: adapter_config.json and adapter_model.safetensors. */
#include "model/adapter.h"

#include <math.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MOST_PATTERNS = 1024, MATCH_LIMIT = 10000 };

static bool is_set(const cJSON *item) {
    if (cJSON_IsArray(item) || cJSON_IsObject(item)) return item->child != NULL;
    return item && !cJSON_IsFalse(item) && !(cJSON_IsString(item) && strcmp(item->valuestring, "none") == 0);
}

ag_status ag__peft_check(const cJSON *config) {
    static const char *const variants[] = {
        "use_dora",          "use_qalora",        "bias",
        "lora_bias",         "arrow_config",      "trainable_token_indices",
        "layer_replication", "target_parameters", "alora_invocation_tokens"};
    const char *type = NULL;
    AG__TRY(ag__json_string(config, "peft_type", &type));
    if (!type)
        return AG__FAIL(AG_ERR_FILE, "it has neither PEFT's \"peft_type\" nor mlx-lm's \"lora_parameters\"");
    if (strcmp(type, "LORA") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"peft_type\" \"%.200s\" is not supported; only LORA is",
                        type);
    for (size_t i = 0; i < AG__COUNT(variants); i++)
        if (is_set(ag__json_get(config, variants[i])))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not supported; only plain LoRA is", variants[i]);
    const char *init = cJSON_GetStringValue(ag__json_get(config, "init_lora_weights"));
    if (!init || strcmp(init, "gaussian") == 0 || strcmp(init, "eva") == 0 || strcmp(init, "orthogonal") == 0)
        return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "the \"init_lora_weights\" \"%.200s\" changes the base weights, which is not supported",
                    init);
}

/* ---- Tensors ---- */

/* PEFT copies each module whose name ends with an item of "modules_to_save", and all modules under it. */
static bool is_module_to_save(const cJSON *config, const char *name) {
    const cJSON *item;
    cJSON_ArrayForEach (item, ag__json_get(config, "modules_to_save")) {
        const char *end = cJSON_GetStringValue(item);
        for (const char *at = name; end && *end && (at = strstr(at, end)); at++)
            if (at[strlen(end)] == '.') return true;
    }
    return false;
}

/* `name` without the first `part`, such as ".base_layer.", but for its last dot. NULL if it has none. */
static char *without(const char *name, const char *part) {
    const char *found = strstr(name, part);
    return found ? ag__format("%.*s%s", (int)(found - name), name, found + strlen(part) - 1) : NULL;
}

/* A whole weight is the adapter's copy, or else a weight of the base that PEFT stored as well. */
static ag_status add_weight(const cJSON *config, ag__adapter *adapter, const ag__lora *lora,
                            const ag__stored_tensor *stored, const char *name) {
    static const char *const wrappers[] = {".modules_to_save.", ".base_layer.", ".original_module."};
    size_t                   wrapper    = 0;
    while (wrapper < AG__COUNT(wrappers) && !strstr(name, wrappers[wrapper]))
        wrapper++;
    bool is_wrapped = wrapper < AG__COUNT(wrappers);
    bool is_copy    = is_wrapped ? wrapper == 0 : is_module_to_save(config, name);
    /* With "ensure_weight_tying", the head shares the copy of the embedding. */
    if (!is_wrapped && cJSON_IsTrue(ag__json_get(config, "ensure_weight_tying")) &&
        is_set(ag__json_get(config, "modules_to_save")))
        is_copy |= strcmp(name, AG__HEAD_MODULE ".weight") == 0;
    char *plain = is_wrapped ? without(name, wrappers[wrapper]) : ag__format("%s", name);
    if (!plain) return AG__NO_MEMORY();
    const char *param = ag__adapter_name(adapter, plain, strlen(plain), is_copy ? AG__COPY : "");
    free(plain);
    return ag__adapter_add(adapter, lora, (ag__adapter_tensor){stored, param, .replaces_base = !is_copy});
}

static ag_status add_tensor(const cJSON *config, ag__adapter *adapter, const ag__lora *lora,
                            const ag__stored_tensor *stored) {
    if (strncmp(stored->name, AG__PEFT_PREFIX, strlen(AG__PEFT_PREFIX)) != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "the name of tensor \"%.200s\" does not start with \"" AG__PEFT_PREFIX "\"",
                        stored->name);
    const char *name      = stored->name + strlen(AG__PEFT_PREFIX);
    bool        is_factor = ag__lora_module_length(name) || ag__module_length(name, AG__LORA_B) ||
                     ag__module_length(name, AG__EMBEDDING_B);
    if (!is_factor) return add_weight(config, adapter, lora, stored, name);
    return ag__adapter_add(
        adapter, lora,
        (ag__adapter_tensor){stored, name, .is_transposed = ag__module_length(name, AG__EMBEDDING_A)});
}

/* ---- Ranks and alphas by layer ---- */

/* Gives the pattern's value to each module that it matches and that has none yet. */
static ag_status apply_pattern(const cJSON *entry, const ag__adapter *adapter, double *values) {
    int         error;
    PCRE2_SIZE  offset;
    char       *text = ag__format("(.*\\.)?(%s)$", entry->string);
    pcre2_code *code =
        text ? pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &error, &offset, NULL)
             : NULL;
    pcre2_match_data    *match   = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    ag_status            status  = !text || !match || !context ? AG__NO_MEMORY()
                                   : !code ? AG__FAIL(AG_ERR_FILE, "it is not a regular expression")
                                           : AG_OK;
    if (context) pcre2_set_match_limit(context, MATCH_LIMIT);
    for (size_t i = 0; i < adapter->modules.count && status == AG_OK; i++) {
        if (!isnan(values[i])) continue;
        int found = pcre2_match(code, (PCRE2_SPTR)adapter->modules.items[i].name, PCRE2_ZERO_TERMINATED, 0, 0,
                                match, context);
        if (found >= 0) values[i] = entry->valuedouble;
        if (found < PCRE2_ERROR_NOMATCH) status = AG__FAIL(AG_ERR_UNSUPPORTED, "it takes too long to match");
    }
    pcre2_match_context_free(context);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    free(text);
    return status;
}

/* One value for each module: that of the first pattern that matches the end of its name, or `fallback`. */
static ag_status read_patterns(const cJSON *config, const char *key, ag__adapter *adapter, double fallback,
                               double **out) {
    const cJSON *patterns = ag__json_get(config, key), *entry;
    double      *values = *out = ag__arena_alloc(&adapter->arena, adapter->modules.count + 1, sizeof *values);
    if (!values) return AG__NO_MEMORY();
    if (patterns && (!cJSON_IsObject(patterns) || cJSON_GetArraySize(patterns) > MOST_PATTERNS))
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be an object of at most %d patterns", key, MOST_PATTERNS);
    for (size_t i = 0; i < adapter->modules.count; i++)
        values[i] = NAN;
    cJSON_ArrayForEach (entry, patterns) {
        ag_status status = cJSON_IsNumber(entry) && isfinite(entry->valuedouble)
                               ? apply_pattern(entry, adapter, values)
                               : AG__FAIL(AG_ERR_FILE, "its value must be a number");
        if (status != AG_OK) return AG__CONTEXT(status, "\"%s\": \"%.200s\"", key, entry->string);
    }
    for (size_t i = 0; i < adapter->modules.count; i++)
        if (isnan(values[i])) values[i] = fallback;
    return AG_OK;
}

static ag_status check_rank(const char *key, double rank) {
    if (rank >= 1 && rank <= AG__MOST_LORA_RANK && rank == floor(rank)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" must be from 1 to %d, not %g", key, AG__MOST_LORA_RANK, rank);
}

ag_status ag__peft_read(const cJSON *config, ag__adapter *adapter, ag__lora *lora) {
    bool   is_rank_stabilized = false;
    double alpha              = 8, *ranks, *alphas; /* PEFT's defaults */
    lora->rank                = 8;
    AG__TRY(ag__json_size(config, "r", &lora->rank));
    AG__TRY(check_rank("r", (double)lora->rank));
    AG__TRY(ag__json_number(config, "lora_alpha", &alpha));
    AG__TRY(ag__json_bool(config, "use_rslora", &is_rank_stabilized));
    lora->scale = (is_rank_stabilized ? alpha * sqrt((double)lora->rank) : alpha) / (double)lora->rank;

    for (size_t i = 0; i < adapter->file.n_tensors; i++)
        AG__TRY(add_tensor(config, adapter, lora, &adapter->file.tensors[i]));
    AG__TRY(read_patterns(config, "rank_pattern", adapter, (double)lora->rank, &ranks));
    AG__TRY(read_patterns(config, "alpha_pattern", adapter, alpha, &alphas));
    for (size_t i = 0; i < adapter->modules.count; i++) {
        AG__TRY(check_rank("rank_pattern", ranks[i]));
        adapter->modules.items[i].rank = (size_t)ranks[i];
        adapter->modules.items[i].scale =
            (is_rank_stabilized ? alphas[i] * sqrt(ranks[i]) : alphas[i]) / ranks[i];
    }
    return AG_OK;
}
