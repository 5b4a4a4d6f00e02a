/* How nodes read the model's config, and how a family changes what they read. */
#include "graph/builder.h"

#include "base/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_NAME_BYTES = 128 };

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

/* ---- Changing settings ---- */

static bool starts_with_index(const char *key) {
    return *key >= '0' && *key <= '9';
}

/* Takes over `value`, which is NULL if memory ran out. */
static ag_status store(cJSON *parent, const char *key, cJSON *value) {
    size_t length = strcspn(key, ".");
    cJSON *old    = child_of(parent, key, length);
    if (!value) return AG__NO_MEMORY();
    if (key[length] && (cJSON_IsObject(old) || cJSON_IsArray(old)))
        return store(old, key + length + 1, value);
    if (key[length]) {
        cJSON    *inner  = starts_with_index(key + length + 1) ? cJSON_CreateArray() : cJSON_CreateObject();
        ag_status status = inner ? store(inner, key + length + 1, value) : AG__NO_MEMORY();
        if (status != AG_OK) {
            cJSON_Delete(inner ? inner : value);
            return status;
        }
        value = inner;
    }
    char name[MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s", (int)ag__min(length, sizeof name), key);
    if (cJSON_IsObject(parent) && length < sizeof name) return ag__json_set(parent, name, value);
    if (cJSON_IsArray(parent) && old && cJSON_ReplaceItemViaPointer(parent, old, value)) return AG_OK;
    if (cJSON_IsArray(parent) && starts_with_index(name) &&
        strtol(name, NULL, 10) == cJSON_GetArraySize(parent) && cJSON_AddItemToArray(parent, value))
        return AG_OK;
    cJSON_Delete(value);
    return AG__FAIL(AG_ERR_INVALID, "\"%s\" is too long a name, or is not the next item of its list", name);
}

static void set(ag_builder *b, const char *key, cJSON *value) {
    if (!b->editable_settings)
        ag__func_fail(b->func, AG_ERR_INVALID, "only a family's `configure` can change the config");
    if (!ag__builder_has_name(b, "ag_config_set", key)) {
        cJSON_Delete(value);
        return;
    }
    ag_status status = store(b->editable_settings, key, value);
    if (status != AG_OK) ag__func_fail(b->func, status, "setting \"%s\": %s", key, ag_last_error());
}

void ag_config_set_number(ag_builder *b, const char *key, double value) {
    if (!isfinite(value) && key) ag__func_fail(b->func, AG_ERR_INVALID, "\"%s\" would not be finite", key);
    set(b, key, cJSON_CreateNumber(isfinite(value) ? value : 0));
}

void ag_config_set_flag(ag_builder *b, const char *key, int value) {
    set(b, key, cJSON_CreateBool(value != 0));
}

void ag_config_set_string(ag_builder *b, const char *key, const char *value) {
    set(b, key, value ? cJSON_CreateString(value) : cJSON_CreateNull());
}

ag_status ag__family_configure(const ag_family *family, cJSON *settings) {
    if (!family->configure) return AG_OK;
    ag_builder b = {
        .graph = &(ag__graph){.settings = settings}, .user = family->user, .editable_settings = settings};
    AG__TRY(ag__func_create("", &b.func));
    b.node = &(ag__node){.prefix = ""};
    family->configure(&b);
    ag_status status = ag__func_status(b.func);
    ag__func_destroy(b.func);
    free(b.leaves.items);
    free(b.graph->rope_rows.items);
    return status;
}
