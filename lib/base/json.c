/* Reading the members of a JSON tree, and writing JSON. */
#include "base/json.h"

#include "base/c_locale.h"
#include "base/encoding.h"
#include "base/file.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const cJSON *ag__json_get(const cJSON *object, const char *key) {
    const cJSON *item = cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
    return cJSON_IsNull(item) ? NULL : item;
}

const char *ag__json_kind(const cJSON *item) {
    if (cJSON_IsObject(item)) return "an object";
    if (cJSON_IsArray(item)) return "an array";
    if (cJSON_IsString(item)) return "a string";
    if (cJSON_IsNumber(item)) return "a number";
    if (cJSON_IsBool(item)) return cJSON_IsTrue(item) ? "true" : "false";
    return "null";
}

bool ag__json_as_size(const cJSON *item, size_t *value) {
    if (!item || !cJSON_IsNumber(item)) return false;
    double number = item->valuedouble;
    if (!(number >= 0 && number <= 0x1p53) || number != floor(number)) return false;
    *value = (size_t)number;
    return true;
}

static ag_status wrong_kind(const cJSON *item, const char *wanted) {
    if (cJSON_IsNumber(item))
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be %s, not %g", item->string, wanted, item->valuedouble);
    return AG__FAIL(AG_ERR_FILE, "\"%s\" must be %s, not %s", item->string, wanted, ag__json_kind(item));
}

ag_status ag__json_size(const cJSON *object, const char *key, size_t *value) {
    const cJSON *item = ag__json_get(object, key);
    return !item || ag__json_as_size(item, value) ? AG_OK : wrong_kind(item, "a whole number");
}

ag_status ag__json_number(const cJSON *object, const char *key, double *value) {
    const cJSON *item = ag__json_get(object, key);
    if (!item) return AG_OK;
    if (!cJSON_IsNumber(item) || !isfinite(item->valuedouble)) return wrong_kind(item, "a finite number");
    *value = item->valuedouble;
    return AG_OK;
}

ag_status ag__json_bool(const cJSON *object, const char *key, bool *value) {
    const cJSON *item = ag__json_get(object, key);
    if (!item) return AG_OK;
    if (!cJSON_IsBool(item)) return wrong_kind(item, "true or false");
    *value = cJSON_IsTrue(item);
    return AG_OK;
}

ag_status ag__json_string(const cJSON *object, const char *key, const char **value) {
    const cJSON *item = ag__json_get(object, key);
    if (!item) return AG_OK;
    if (!cJSON_IsString(item)) return wrong_kind(item, "a string");
    *value = item->valuestring;
    return AG_OK;
}

ag_status ag__json_set(cJSON *object, const char *key, cJSON *item) {
    cJSON *old = cJSON_GetObjectItemCaseSensitive(object, key);
    if (!item || !cJSON_AddItemToObject(object, key, item)) {
        cJSON_Delete(item);
        return AG__NO_MEMORY();
    }
    if (old) cJSON_Delete(cJSON_DetachItemViaPointer(object, old));
    return AG_OK;
}

static void append_text(ag__string *json, const char *text) {
    ag__string_append(json, text, strlen(text));
}

static void append_escaped(ag__string *json, const char *valid, size_t length) {
    static const char plain[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    for (size_t i = 0; i < length; i++) {
        const char *special = valid[i] ? strchr(plain, valid[i]) : NULL;
        if (special)
            ag__string_printf(json, "\\%c", letters[special - plain]);
        else if ((unsigned char)valid[i] < ' ')
            ag__string_printf(json, "\\u%04x", valid[i]);
        else
            ag__string_append(json, valid + i, 1);
    }
}

void ag__json_append_string(ag__string *json, const char *text, size_t length) {
    append_text(json, "\"");
    for (size_t at = 0; at < length; at++) {
        size_t valid = ag__utf8_valid_length(text + at, length - at);
        append_escaped(json, text + at, valid);
        at += valid;
        if (at < length) append_text(json, "\xef\xbf\xbd");
    }
    append_text(json, "\"");
}

void ag__json_append_number(ag__string *json, double value) {
    char     digits[32] = "null";
    locale_t previous;
    if (!ag__c_locale_enter(&previous)) {
        json->failed = true;
        return;
    }
    for (int precision = 15; precision <= 17 && isfinite(value); precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value) break;
    }
    ag__c_locale_leave(previous);
    append_text(json, digits);
}

cJSON *ag__json_float(double value) {
    ag__string digits = {0};
    ag__json_append_number(&digits, value);
    if (!digits.failed && !strpbrk(digits.data, ".en")) append_text(&digits, ".0");
    cJSON *item = digits.failed ? NULL : cJSON_CreateRaw(digits.data);
    free(digits.data);
    return item;
}

static void append_item(ag__string *json, const cJSON *item, bool indented, int depth);

static void append_members(ag__string *json, const cJSON *item, bool indented, int depth) {
    bool         is_object = cJSON_IsObject(item);
    const cJSON *child;
    append_text(json, is_object ? "{" : "[");
    cJSON_ArrayForEach (child, item) {
        if (indented) ag__string_printf(json, "\n%*s", 2 * (depth + 1), "");
        if (is_object) {
            ag__json_append_string(json, child->string, strlen(child->string));
            append_text(json, indented ? ": " : ":");
        }
        append_item(json, child, indented, depth + 1);
        if (child->next) append_text(json, ",");
    }
    if (indented && item->child) ag__string_printf(json, "\n%*s", 2 * depth, "");
    append_text(json, is_object ? "}" : "]");
}

static void append_item(ag__string *json, const cJSON *item, bool indented, int depth) {
    if (cJSON_IsObject(item) || cJSON_IsArray(item))
        append_members(json, item, indented, depth);
    else if (cJSON_IsString(item))
        ag__json_append_string(json, item->valuestring, strlen(item->valuestring));
    else if (cJSON_IsNumber(item))
        ag__json_append_number(json, item->valuedouble);
    else
        append_text(json, cJSON_IsRaw(item) ? item->valuestring : ag__json_kind(item));
}

void ag__json_append(ag__string *json, const cJSON *item, bool indented) {
    append_item(json, item, indented, 0);
}

ag_status ag__json_write(const char *path, const cJSON *item) {
    ag__string json = {0};
    ag__json_append(&json, item, true);
    append_text(&json, "\n");
    ag_status status = json.failed ? AG__NO_MEMORY() : ag__file_write(path, json.data, json.length);
    free(json.data);
    return status;
}
