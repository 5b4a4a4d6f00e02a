/* What a config's family decides: the names and defaults of its keys, and which layers have a sliding window.
 */
#include "model/config.h"

#include "graph/registry.h"

#include <stdlib.h>
#include <string.h>

static ag_status refuse_family(const ag__config *config, const ag_registry *registry, const char *name) {
    const char *typed = name ? NULL : ag__config_misspelling(config, config->source, "model_type");
    if (typed) return AG__FAIL(AG_ERR_FILE, "unknown key \"%s\"; did you mean \"model_type\"?", typed);
    if (name)
        ag__set_error("the \"model_type\" \"%.200s\" is not supported; the choices are", name);
    else
        ag__set_error("\"model_type\" is missing; the choices are");
    const ag_family *family;
    for (size_t i = 0; (family = ag_registry_family(registry, i)); i++)
        ag__set_error("%s%s %s", ag_last_error(),
                      i == 0                                ? ""
                      : ag_registry_family(registry, i + 1) ? ","
                                                            : " and",
                      family->model_type);
    return name ? AG_ERR_UNSUPPORTED : AG_ERR_FILE;
}

ag_status ag__config_read_family(ag__config *config, const ag_registry *registry) {
    const char      *name = NULL;
    const ag_family *family;
    AG__TRY(ag__json_string(config->source, "model_type", &name));
    for (size_t i = 0; name && (family = ag_registry_family(registry, i)); i++) {
        if (strcmp(name, family->model_type) != 0) continue;
        config->family = *family;
        AG__TRY(ag__family_keep(&config->family, &config->arena));
        AG__TRY(ag__family_json(family, family->keys, &config->family_keys));
        return ag__family_json(family, family->renamed_keys, &config->renamed_keys);
    }
    return refuse_family(config, registry, name);
}

bool ag__config_family_has(const ag__config *config, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(config->family_keys, key) != NULL;
}

const char *ag__config_key_name(const ag__config *config, const char *key) {
    const char *name = cJSON_GetStringValue(ag__json_get(config->renamed_keys, key));
    return name ? name : key;
}

ag_status ag__config_make_settings(ag__config *config) {
    cJSON *settings = config->settings = cJSON_Duplicate(config->source, true);
    if (!settings) return AG__NO_MEMORY();
    cJSON_DeleteItemFromObjectCaseSensitive(settings, "builtin"); /* only a family sets these */
    const cJSON *item;
    cJSON_ArrayForEach (item, config->renamed_keys) {
        /* The family's own key outweighs a stray usual one, even where it is null. */
        const cJSON *given =
            cJSON_IsString(item) ? cJSON_GetObjectItemCaseSensitive(config->source, item->valuestring) : NULL;
        if (given) AG__TRY(ag__json_set(settings, item->string, cJSON_Duplicate(given, true)));
        if (cJSON_IsNull(item)) cJSON_DeleteItemFromObjectCaseSensitive(settings, item->string);
    }
    cJSON_ArrayForEach (item, config->family_keys) {
        /* A null takes the default, except that a null window means no window. */
        const cJSON *given = cJSON_GetObjectItemCaseSensitive(settings, item->string);
        bool is_given      = given && (!cJSON_IsNull(given) || strcmp(item->string, "sliding_window") == 0);
        if (!is_given && !cJSON_IsNull(item))
            AG__TRY(ag__json_set(settings, item->string, cJSON_Duplicate(item, true)));
    }
    return AG_OK;
}

/* ---- Sliding windows ---- */

bool ag__config_layer_slides(const ag__config *config, size_t layer) {
    const cJSON *type = cJSON_GetArrayItem(ag__json_get(config->settings, "layer_types"), (int)layer);
    return cJSON_IsString(type) && strcmp(type->valuestring, "sliding_attention") == 0;
}

/* transformers would ignore the window, and other programs would apply it. */
static ag_status refuse_stray_window(const ag__config *config) {
    bool   is_used       = true;
    size_t n_full_layers = 0;
    AG__TRY(ag__json_bool(config->settings, "use_sliding_window", &is_used));
    AG__TRY(ag__json_size(config->settings, "max_window_layers", &n_full_layers));
    if (!is_used || !ag__json_get(config->settings, "sliding_window") || n_full_layers >= config->n_layers)
        return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "a \"sliding_window\" is not supported in a %s model",
                    config->family.model_type);
}

ag_status ag__config_check_windows(const ag__config *config) {
    const cJSON *types     = ag__json_get(config->settings, "layer_types"), *type;
    bool         may_slide = ag__config_family_has(config, "sliding_window"), slides = false;
    if (!types) return may_slide ? AG_OK : refuse_stray_window(config);
    cJSON_ArrayForEach (type, types) {
        const char *name = cJSON_IsString(type) ? type->valuestring : ag__json_kind(type);
        if (may_slide && strcmp(name, "sliding_attention") == 0)
            slides = true;
        else if (strcmp(name, "full_attention") != 0)
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "\"layer_types\" has %.200s; a %s model has only full_attention%s", name,
                            config->family.model_type, may_slide ? " and sliding_attention" : "");
    }
    if (!slides) return AG_OK;
    if (!cJSON_IsArray(types) || (size_t)cJSON_GetArraySize(types) < config->n_layers)
        return AG__FAIL(AG_ERR_FILE, "\"layer_types\" must have an item for each of the %zu layers",
                        config->n_layers);
    size_t window = 0;
    AG__TRY(ag__json_size(config->settings, "sliding_window", &window));
    if (window >= 1 && window <= INT32_MAX) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "layers with sliding_attention need a \"sliding_window\" from 1 to %d",
                    INT32_MAX);
}
