/* The config.json that is saved with a model. */
#include "model/config.h"

#include <string.h>

/* transformers checks types, and refuses a null for most of the keys whose default it stands for here. */
static void drop_nulls(cJSON *json) {
    for (cJSON *item = json->child, *next; item; item = next) {
        next = item->next;
        if (cJSON_IsNull(item) && !strstr(item->string, "_token_id") &&
            strcmp(item->string, "sliding_window") != 0)
            cJSON_Delete(cJSON_DetachItemViaPointer(json, item));
    }
}

/* A JSON number has lost its ".0" here, and transformers refuses an integer for these keys. */
static ag_status restore_floats(cJSON *json) {
    static const char *const markers[] = {"_eps", "initializer_range", "_softcapping"};
    for (cJSON *item = json->child, *next; item; item = next) {
        next = item->next;
        for (size_t i = 0; i < AG__COUNT(markers) && cJSON_IsNumber(item); i++) {
            if (!strstr(item->string, markers[i])) continue;
            AG__TRY(ag__json_set(json, item->string, ag__json_float(item->valuedouble)));
            break;
        }
    }
    return AG_OK;
}

static ag_status copy_setting(const ag__config *config, cJSON *json, const char *key, const char *name) {
    const cJSON *value = ag__json_get(config->settings, key);
    return value ? ag__json_set(json, name, cJSON_Duplicate(value, true)) : AG_OK;
}

/* These keys have other defaults in some of the classes of transformers. */
static ag_status make_explicit(const ag__config *config, cJSON *json) {
    static const char *const keys[] = {"num_key_value_heads", "head_dim", "tie_word_embeddings",
                                       "rms_norm_eps", "initializer_range"};
    for (size_t i = 0; i < AG__COUNT(keys); i++)
        AG__TRY(copy_setting(config, json, keys[i], keys[i]));
    if (cJSON_IsTrue(ag__json_get(json, "use_sliding_window")) && !ag__json_get(json, "sliding_window"))
        AG__TRY(ag__json_set(json, "sliding_window", cJSON_CreateNull()));
    const cJSON *renamed;
    cJSON_ArrayForEach (renamed, config->renamed_keys) {
        cJSON_DeleteItemFromObjectCaseSensitive(json, renamed->string);
        if (cJSON_IsString(renamed))
            AG__TRY(copy_setting(config, json, renamed->string, renamed->valuestring));
    }
    cJSON *types = cJSON_GetObjectItemCaseSensitive(json, "layer_types");
    while ((size_t)cJSON_GetArraySize(types) > config->n_layers)
        cJSON_DeleteItemFromArray(types, (int)config->n_layers);
    return restore_floats(json);
}

ag_status ag__config_export(const ag__config *config, ag__dtype dtype, cJSON **out) {
    const char *dtype_name   = dtype == AG__F32 ? "float32" : dtype == AG__BF16 ? "bfloat16" : "float16";
    const char *architecture = config->has_custom_graph ? "AnegradForCausalLM" : config->family.architecture;
    cJSON      *json = *out = cJSON_Duplicate(config->source, true);
    if (!json) return AG__NO_MEMORY();
    drop_nulls(json);
    if (config->has_custom_graph) AG__TRY(ag__config_mark_custom(json));
    AG__TRY(ag__json_set(json, "architectures", cJSON_CreateStringArray(&architecture, 1)));
    AG__TRY(make_explicit(config, json));
    AG__TRY(ag__json_set(json, "torch_dtype", cJSON_CreateString(dtype_name)));
    AG__TRY(ag__json_set(json, "dtype", cJSON_CreateString(dtype_name)));
    return config->max_positions ? AG_OK : ag__rope_write(config, json);
}
