/* How nodes read the model's config. */
#include "graph/builder.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The member or item of `parent` that the first `length` bytes of `name` stand for, or NULL. */
static cJSON *child_of(const cJSON *parent, const char *name, size_t length) {
    if (cJSON_IsArray(parent)) {
        bool is_index = length > 0 && length < 10 && strspn(name, "0123456789") == length;
        return is_index ? cJSON_GetArrayItem(parent, (int)strtol(name, NULL, 10)) : NULL;
    }
    for (cJSON *item = cJSON_IsObject(parent) ? parent->child : NULL; item; item = item->next)
        if (strncmp(item->string, name, length) == 0 && !item->string[length]) return item;
    return NULL;
}

const cJSON *ag__setting(const cJSON *settings, const char *key) {
    const cJSON *item   = child_of(settings, key, strlen(key)); /* a member's own name may have dots */
    size_t       length = strcspn(key, ".");
    if (!item && key[length] && (item = child_of(settings, key, length)))
        return ag__setting(item, key + length + 1);
    return cJSON_IsNull(item) ? NULL : item;
}

static const cJSON *setting(ag_builder *b, const char *key) {
    return ag__builder_has_name(b, "config", key) && b->graph ? ag__setting(b->graph->settings, key) : NULL;
}

/* NULL if it is absent, and with an error if it is of another kind. */
static const cJSON *setting_of_kind(ag_builder *b, const char *key, cJSON_bool (*is_kind)(const cJSON *),
                                    const char *kind) {
    const cJSON *item = setting(b, key);
    if (!item || is_kind(item)) return item;
    ag__func_fail(b->func, AG_ERR_INVALID, "the config's \"%s\" must be %s", key, kind);
    return NULL;
}

size_t ag_config_size(ag_builder *b, const char *key) {
    const cJSON *item  = setting(b, key);
    double       value = item && cJSON_IsNumber(item) ? item->valuedouble : 0;
    if (value >= 1 && value <= INT32_MAX && value == floor(value)) return (size_t)value;
    if (key)
        ag__func_fail(b->func, AG_ERR_INVALID, "the config's \"%s\" %s", key,
                      item ? "must be a positive integer" : "is missing");
    return 1; /* safe to divide by */
}

double ag_config_number(ag_builder *b, const char *key, double fallback) {
    const cJSON *item = setting_of_kind(b, key, cJSON_IsNumber, "a number");
    return item ? item->valuedouble : fallback;
}

int ag_config_flag(ag_builder *b, const char *key) {
    return cJSON_IsTrue(setting_of_kind(b, key, cJSON_IsBool, "true or false"));
}

const char *ag_config_string(ag_builder *b, const char *key, const char *fallback) {
    const cJSON *item = setting_of_kind(b, key, cJSON_IsString, "a string");
    return item ? item->valuestring : fallback;
}

int ag_config_has(ag_builder *b, const char *key) {
    return setting(b, key) != NULL;
}

size_t ag_config_length(ag_builder *b, const char *key) {
    return (size_t)cJSON_GetArraySize(setting_of_kind(b, key, cJSON_IsArray, "a list"));
}

const char *ag_config_item(ag_builder *b, const char *key, size_t index) {
    if (!ag__builder_has_name(b, "ag_config_item", key)) return "";
    size_t size_bytes = strlen(key) + 24;
    char  *item       = ag__arena_alloc(&b->func->arena, size_bytes, 1);
    if (item)
        snprintf(item, size_bytes, "%s.%zu", key, index);
    else
        ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
    return item ? item : "";
}
