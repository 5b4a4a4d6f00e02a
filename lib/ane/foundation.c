/* Foundation's strings, numbers and collections, made and read by sending messages. */
#include "ane/runtime.h"

#include "base/string.h"

#include <stdio.h>
#include <string.h>

typedef void (*gives_nothing)(ag__object, void *);
typedef long (*gives_long)(ag__object, void *);
typedef long long (*gives_long_long)(ag__object, void *);
typedef unsigned long (*gives_count)(ag__object, void *);
typedef ag__object (*from_long_long)(ag__object, void *, long long);
typedef ag__object (*from_index)(ag__object, void *, unsigned long);
typedef ag__object (*from_items)(ag__object, void *, const void *, unsigned long);
typedef void (*takes_pair)(ag__object, void *, ag__object, ag__object);

/* Whether the object is of the class that `message` belongs to. */
static bool understands(const ag__ane_runtime *runtime, ag__object object, ag__message message) {
    return object &&
           AG__SEND(runtime, ag__tests_object, object, AG__MSG_IS_KIND, ag__class_of(runtime, message));
}

bool ag__responds_to(const ag__ane_runtime *runtime, ag__object object, ag__message message) {
    void *pool     = runtime->pool_push();
    bool  responds = object && AG__SEND(runtime, ag__tests_object, object, AG__MSG_RESPONDS,
                                        runtime->methods[message].selector);
    runtime->pool_pop(pool);
    return responds;
}

ag__object ag__retain(const ag__ane_runtime *runtime, ag__object object) {
    return object ? AG__SEND(runtime, ag__gives_object, object, AG__MSG_RETAIN) : NULL;
}

void ag__release(const ag__ane_runtime *runtime, ag__object object) {
    if (!object) return;
    void *pool = runtime->pool_push();
    AG__SEND(runtime, gives_nothing, object, AG__MSG_RELEASE);
    runtime->pool_pop(pool);
}

ag__object ag__ns_string(const ag__ane_runtime *runtime, const char *text) {
    return AG__SEND_CLASS(runtime, ag__maps_object, AG__MSG_STRING, text);
}

ag__object ag__ns_data(const ag__ane_runtime *runtime, const void *bytes, size_t size_bytes) {
    return AG__SEND_CLASS(runtime, from_items, AG__MSG_DATA, bytes, size_bytes);
}

ag__object ag__ns_number(const ag__ane_runtime *runtime, size_t value) {
    return AG__SEND_CLASS(runtime, from_long_long, AG__MSG_NUMBER, (long long)value);
}

ag__object ag__ns_array(const ag__ane_runtime *runtime, const ag__object *items, size_t count) {
    return AG__SEND_CLASS(runtime, from_items, AG__MSG_ARRAY, items, count);
}

ag__object ag__ns_dictionary(const ag__ane_runtime *runtime) {
    return AG__SEND_CLASS(runtime, ag__gives_object, AG__MSG_DICTIONARY);
}

void ag__ns_set(const ag__ane_runtime *runtime, ag__object dictionary, const char *key, ag__object value) {
    ag__object name = ag__ns_string(runtime, key);
    if (name && value) AG__SEND(runtime, takes_pair, dictionary, AG__MSG_DICTIONARY_SET, value, name);
}

const char *ag__ns_text(const ag__ane_runtime *runtime, ag__object string) {
    if (!understands(runtime, string, AG__MSG_UTF8)) return NULL;
    return AG__SEND(runtime, ag__gives_object, string, AG__MSG_UTF8);
}

bool ag__ns_size(const ag__ane_runtime *runtime, ag__object number, size_t *out) {
    if (!understands(runtime, number, AG__MSG_NUMBER_VALUE)) return false;
    long long value = AG__SEND(runtime, gives_long_long, number, AG__MSG_NUMBER_VALUE);
    *out            = (size_t)value;
    return value >= 0;
}

size_t ag__ns_count(const ag__ane_runtime *runtime, ag__object array) {
    if (!understands(runtime, array, AG__MSG_ARRAY_COUNT)) return 0;
    return AG__SEND(runtime, gives_count, array, AG__MSG_ARRAY_COUNT);
}

ag__object ag__ns_at(const ag__ane_runtime *runtime, ag__object array, size_t index) {
    if (index >= ag__ns_count(runtime, array)) return NULL;
    return AG__SEND(runtime, from_index, array, AG__MSG_ARRAY_AT, index);
}

ag__object ag__ns_get(const ag__ane_runtime *runtime, ag__object dictionary, const char *key) {
    if (!understands(runtime, dictionary, AG__MSG_DICTIONARY_GET)) return NULL;
    return AG__SEND(runtime, ag__maps_object, dictionary, AG__MSG_DICTIONARY_GET,
                    ag__ns_string(runtime, key));
}

long ag__ns_error(const ag__ane_runtime *runtime, ag__object error, const char *what) {
    if (!understands(runtime, error, AG__MSG_ERROR_CODE)) {
        ag__set_error("%s failed, and the framework gave no error", what);
        return 0;
    }
    long        code = AG__SEND(runtime, gives_long, error, AG__MSG_ERROR_CODE);
    const char *text = ag__ns_text(runtime, AG__SEND(runtime, ag__gives_object, error, AG__MSG_DESCRIPTION));
    char        line[AG__MESSAGE_BYTES / 3]; /* a message may come to hold one from each path */
    snprintf(line, sizeof line, "%s", text ? text : "no description");
    for (char *at = line; (at = strchr(at, '\n'));)
        *at = ' ';
    ag__set_error("%s failed with code %ld: %s", what, code, line);
    return code;
}

ag_status ag__temporary_path(const ag__ane_runtime *runtime, const char *name, char **out) {
    void       *pool   = runtime->pool_push();
    const char *folder = ag__ns_text(runtime, runtime->temporary_folder());
    bool        found  = folder && folder[0];
    *out = found ? ag__format("%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", name) : NULL;
    runtime->pool_pop(pool);
    if (!found) return AG__FAIL(AG_ERR_FILE, "the user has no temporary folder");
    return *out ? AG_OK : AG__NO_MEMORY();
}
