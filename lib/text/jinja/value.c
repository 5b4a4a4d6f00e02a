/* Metering, and the making, comparing and iterating of values. */
#include "text/jinja/value.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void ag__jinja_free(ag__jinja *jinja) {
    free(jinja->out.data);
    ag__arena_free(&jinja->arena);
}

ag__value ag__jinja_fail(ag__jinja *jinja, const char *format, ...) {
    if (jinja->status != AG_OK) return AG__UNDEFINED;
    char    message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    jinja->status = AG__FAIL(AG_ERR_INVALID, "%s", message);
    return AG__UNDEFINED;
}

ag__value ag__jinja_refuse(ag__jinja *jinja, const char *what, ag__span name) {
    if (jinja->status == AG_OK)
        jinja->status = AG__FAIL(AG_ERR_UNSUPPORTED, "%s \"%.*s\" is not supported", what,
                                 (int)ag__min(name.length, 40), name.data);
    return AG__UNDEFINED;
}

ag__value ag__jinja_reject(ag__jinja *jinja, const char *operation, ag__value value) {
    if (AG__IS(value, BIG_INTEGER))
        return ag__jinja_refuse(jinja, "for an integer beyond 64 bits,", ag__span_of(operation));
    if (AG__IS(value, UNDEFINED) && value.text.length > 0)
        return ag__jinja_fail(jinja, "\"%.*s\" is undefined", (int)ag__min(value.text.length, 40),
                              value.text.data);
    return ag__jinja_fail(jinja, "\"%s\" cannot take %s", operation, ag__value_kind_name(value));
}

bool ag__jinja_exhaust(ag__jinja *jinja) {
    if (jinja->status == AG_OK)
        jinja->status = AG__FAIL(AG_ERR_UNSUPPORTED, "it takes too many steps, or too much memory");
    return false;
}

bool ag__jinja_descend(ag__jinja *jinja) {
    if (!ag__jinja_spend(jinja, AG__JINJA_STEP)) return false;
    if (jinja->depth == AG__JINJA_MAX_DEPTH) {
        jinja->status = AG__FAIL(AG_ERR_UNSUPPORTED, "it nests deeper than %d levels", AG__JINJA_MAX_DEPTH);
        return false;
    }
    jinja->depth++;
    return true;
}

void *ag__jinja_allocate(ag__jinja *jinja, size_t count, size_t item_bytes) {
    if (!ag__jinja_spend(jinja, ag__size_add(ag__size_mul(count, item_bytes), AG__JINJA_STEP))) return NULL;
    void *memory = ag__arena_alloc(&jinja->arena, count, item_bytes);
    if (!memory) jinja->status = AG__NO_MEMORY();
    return memory;
}

void ag__jinja_write(ag__jinja *jinja, ag__span text) {
    if (!ag__jinja_spend(jinja, text.length + 1)) return;
    ag__span_append(&jinja->out, text);
    if (jinja->out.failed) jinja->status = AG__NO_MEMORY();
}

void ag__jinja_write_text(ag__jinja *jinja, const char *text) {
    ag__jinja_write(jinja, ag__span_of(text));
}

void ag__jinja_write_character(ag__jinja *jinja, int32_t character) {
    if (!ag__jinja_spend(jinja, AG__JINJA_STEP)) return;
    ag__append_character(&jinja->out, character < 0 ? 0xFFFD : character);
    if (jinja->out.failed) jinja->status = AG__NO_MEMORY();
}

void ag__jinja_write_repeated(ag__jinja *jinja, ag__span text, int64_t times) {
    if (times <= 0 || text.length == 0) return;
    if (ag__size_mul(text.length, (size_t)times) > jinja->budget) ag__jinja_exhaust(jinja);
    while (times-- > 0 && jinja->status == AG_OK)
        ag__jinja_write(jinja, text);
}

ag__value ag__jinja_take(ag__jinja *jinja, size_t start) {
    size_t length     = jinja->out.length - start;
    char  *copy       = length ? ag__jinja_allocate(jinja, length, 1) : NULL;
    jinja->out.length = start;
    if (!copy) return ag__value_text("");
    memcpy(copy, jinja->out.data + start, length);
    return ag__value_string((ag__span){copy, length});
}

ag__value ag__value_collection(ag__jinja *jinja, ag__value_kind kind, size_t count) {
    ag__value *items = ag__jinja_allocate(jinja, count, (kind == AG__VALUE_DICT ? 2 : 1) * sizeof *items);
    return (ag__value){kind, .items = items, .count = items ? count : 0};
}

ag__value ag__value_generator(ag__jinja *jinja, ag__value list) {
    ag__value *rest = ag__jinja_allocate(jinja, 1, sizeof *rest);
    if (!rest) return AG__UNDEFINED;
    *rest = list;
    return (ag__value){AG__VALUE_GENERATOR, .target = rest};
}

/* The tree holds a NUL as C0 80. */
static ag__value string_from_json(ag__jinja *jinja, const char *text) {
    size_t length = strlen(text);
    char  *copy   = ag__jinja_allocate(jinja, length + 1, 1);
    if (!copy) return AG__UNDEFINED;
    memcpy(copy, text, length + 1);
    return ag__value_string(
        (ag__span){copy, memchr(copy, 0xC0, length) ? ag__json_restore_nul(copy) : length});
}

static ag__value number_from_json(ag__jinja *jinja, const cJSON *item) {
    double real = item->valuedouble;
    if (!item->valuestring)
        return real == floor(real) && fabs(real) <= 0x1p53 ? ag__value_integer((int64_t)real)
                                                           : ag__value_float(real);
    if (item->valuestring[strspn(item->valuestring, "-0123456789")]) return ag__value_float(real);
    errno           = 0;
    int64_t integer = strtoll(item->valuestring, NULL, 10);
    return errno ? (ag__value){AG__VALUE_BIG_INTEGER, .text = string_from_json(jinja, item->valuestring).text}
                 : ag__value_integer(integer);
}

ag__value ag__value_from_json(ag__jinja *jinja, const cJSON *item) {
    if (cJSON_IsString(item)) return string_from_json(jinja, item->valuestring);
    if (cJSON_IsNumber(item)) return number_from_json(jinja, item);
    if (cJSON_IsBool(item)) return ag__value_boolean(cJSON_IsTrue(item));
    bool is_object = cJSON_IsObject(item);
    if (!is_object && !cJSON_IsArray(item)) return AG__NONE;
    ag__value  whole = ag__value_collection(jinja, is_object ? AG__VALUE_DICT : AG__VALUE_LIST,
                                            (size_t)cJSON_GetArraySize(item));
    ag__value *next  = whole.items;
    for (const cJSON *child = item->child; child && whole.count; child = child->next) {
        if (is_object) *next++ = string_from_json(jinja, child->string);
        *next++ = ag__value_from_json(jinja, child);
    }
    return whole;
}

const char *ag__value_kind_name(ag__value value) {
    static const char *const names[] = {"an undefined value",
                                        "a missing argument",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "an integer",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a range",
                                        "a view of a dict",
                                        "a generator",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};
    return names[value.kind];
}

bool ag__value_is_true(ag__value value) {
    if (value.kind <= AG__VALUE_NONE) return false;
    if (ag__value_is_number(value)) return ag__value_real(value) != 0;
    if (AG__IS(value, STRING)) return value.text.length > 0;
    if (ag__value_is_indexed(value) || AG__IS(value, VIEW) || AG__IS(value, DICT)) return value.count > 0;
    return true;
}

static bool collections_equal(ag__jinja *jinja, ag__value a, ag__value b) {
    if (a.count != b.count || !ag__jinja_descend(jinja)) return false;
    bool are_equal = true;
    for (size_t i = 0; are_equal && i < a.count; i++) {
        const ag__value *other = AG__IS(a, DICT) ? ag__dict_find(jinja, b, a.items[2 * i]) : &b.items[i];
        are_equal = other && ag__value_equal(jinja, a.items[AG__IS(a, DICT) ? 2 * i + 1 : i], *other);
    }
    jinja->depth--;
    return are_equal;
}

bool ag__value_equal(ag__jinja *jinja, ag__value a, ag__value b) {
    if (!ag__jinja_spend(jinja, 2)) return false;
    if (ag__value_is_number(a) && ag__value_is_number(b)) return ag__value_compare(jinja, a, b) == 0;
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case AG__VALUE_BIG_INTEGER:
    case AG__VALUE_STRING:
        return a.text.length == b.text.length && ag__jinja_spend(jinja, a.text.length / 8) &&
               ag__span_equal(a.text, b.text);
    case AG__VALUE_LIST:
    case AG__VALUE_TUPLE:
    case AG__VALUE_RANGE:
    case AG__VALUE_DICT: return collections_equal(jinja, a, b);
    case AG__VALUE_NAMESPACE: return a.variables == b.variables;
    default:
        if (a.kind > AG__VALUE_NONE)
            ag__jinja_refuse(jinja, "comparing", ag__span_of(ag__value_kind_name(a)));
        return true;
    }
}

static int order_of(size_t a, size_t b) {
    return (a > b) - (a < b);
}

/* UTF-8 sorts as its code points do. */
int ag__value_compare(ag__jinja *jinja, ag__value a, ag__value b) {
    if (ag__value_is_whole(a) && ag__value_is_whole(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (ag__value_is_number(a) && ag__value_is_number(b)) {
        double x = ag__value_real(a), y = ag__value_real(b);
        return isunordered(x, y) ? AG__UNORDERED : (x > y) - (x < y);
    }
    if (AG__IS(a, STRING) && AG__IS(b, STRING)) {
        size_t shared = ag__min(a.text.length, b.text.length);
        int    order  = ag__jinja_spend(jinja, shared / 8) ? memcmp(a.text.data, b.text.data, shared) : 0;
        return order ? (order > 0) - (order < 0) : order_of(a.text.length, b.text.length);
    }
    if (a.kind != b.kind || !(AG__IS(a, LIST) || AG__IS(a, TUPLE))) {
        ag__jinja_reject(jinja, "<", ag__value_is_number(a) || AG__IS(a, STRING) ? b : a);
        return 0;
    }
    size_t at = 0;
    while (at < a.count && at < b.count && ag__value_equal(jinja, a.items[at], b.items[at]))
        at++;
    if (at == a.count || at == b.count || !ag__jinja_descend(jinja)) return order_of(a.count, b.count);
    int order = ag__value_compare(jinja, a.items[at], b.items[at]);
    jinja->depth--;
    return order;
}

static ag__value characters_of(ag__jinja *jinja, ag__span text) {
    size_t    count = ag__jinja_spend(jinja, text.length) ? ag__span_count(text) : 0;
    ag__value list  = ag__value_collection(jinja, AG__VALUE_LIST, count);
    for (size_t i = 0, at = 0; i < list.count; i++) {
        size_t start = at;
        ag__span_next(text, &at);
        list.items[i] = ag__value_string(ag__span_slice(text, start, at));
    }
    return list;
}

ag__value ag__value_items(ag__jinja *jinja, ag__value value) {
    if (AG__IS(value, STRING)) return characters_of(jinja, value.text);
    if (AG__IS(value, DICT)) return ag__dict_list(jinja, value, AG__DICT_KEYS);
    ag__value list = {.kind = AG__VALUE_LIST};
    if (AG__IS(value, GENERATOR)) {
        list                = *value.target;
        value.target->count = 0;
    } else if (ag__value_is_indexed(value) || AG__IS(value, VIEW)) {
        list.items = value.items;
        list.count = value.count;
    } else if (!AG__IS(value, UNDEFINED)) {
        ag__jinja_fail(jinja, "it loops over %s", ag__value_kind_name(value));
    }
    return list;
}

/* A merge sort of indices, since qsort is neither stable nor able to stop. */
ag__value ag__value_sort(ag__jinja *jinja, ag__value list, ag__value keys, bool is_reversed) {
    size_t  count = list.count;
    size_t *from  = ag__jinja_allocate(jinja, count, sizeof *from);
    size_t *to    = ag__jinja_allocate(jinja, count, sizeof *to);
    for (size_t i = 0; to && i < count; i++)
        from[i] = i;
    for (size_t width = 1; to && width < count && ag__jinja_spend(jinja, count * AG__JINJA_STEP);
         width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = ag__min(start + width, count), end = ag__min(middle + width, count);
            for (size_t left = start, right = middle, i = start; i < end; i++) {
                bool takes_right =
                    left == middle ||
                    (right < end && ag__value_compare(jinja, keys.items[from[right]],
                                                      keys.items[from[left]]) == (is_reversed ? 1 : -1));
                to[i] = from[takes_right ? right++ : left++];
            }
        }
        memcpy(from, to, count * sizeof *from);
    }
    ag__value sorted = ag__value_collection(jinja, AG__VALUE_LIST, count);
    for (size_t i = 0; to && i < sorted.count; i++)
        sorted.items[i] = list.items[from[i]];
    return sorted;
}

/* Most keys are strings, and most of those differ in length or in their first byte. */
ag__value *ag__dict_find(ag__jinja *jinja, ag__value dict, ag__value key) {
    if (!ag__jinja_spend(jinja, dict.count)) return NULL;
    for (size_t i = 0; i < dict.count; i++) {
        ag__value *pair = &dict.items[2 * i];
        if (AG__IS(key, STRING) && AG__IS(*pair, STRING) &&
            (key.text.length != pair->text.length || (key.text.length && *key.text.data != *pair->text.data)))
            continue;
        if (ag__value_equal(jinja, *pair, key)) return pair + 1;
    }
    return NULL;
}

void ag__dict_put(ag__jinja *jinja, ag__value *dict, ag__value key, ag__value value) {
    if (AG__IS(key, LIST) || AG__IS(key, DICT))
        ag__jinja_fail(jinja, "a key is %s", ag__value_kind_name(key));
    ag__value *slot = ag__dict_find(jinja, *dict, key);
    if (jinja->status != AG_OK) return;
    if (!slot) {
        dict->items[2 * dict->count] = key;
        slot                         = &dict->items[2 * dict->count++ + 1];
    }
    *slot = value;
}

ag__value ag__dict_copy(ag__jinja *jinja, ag__value dict, size_t n_more) {
    ag__value copy = ag__value_collection(jinja, AG__VALUE_DICT, dict.count + n_more);
    copy.count     = ag__min(copy.count, dict.count);
    if (copy.count) memcpy(copy.items, dict.items, 2 * copy.count * sizeof *copy.items);
    return copy;
}

ag__value ag__dict_list(ag__jinja *jinja, ag__value dict, ag__dict_part part) {
    ag__value list = ag__value_collection(jinja, AG__VALUE_LIST, dict.count);
    for (size_t i = 0; i < list.count; i++) {
        ag__value *pair = &dict.items[2 * i];
        list.items[i] =
            part == AG__DICT_ITEMS ? (ag__value){AG__VALUE_TUPLE, .items = pair, .count = 2} : pair[part];
    }
    return list;
}

ag__variables *ag__variables_make(ag__jinja *jinja, const ag__variables *outer) {
    ag__variables *variables = ag__jinja_allocate(jinja, 1, sizeof *variables);
    if (variables) variables->outer = outer;
    return variables;
}

void ag__variables_set(ag__jinja *jinja, ag__variables *variables, ag__span name, ag__value value) {
    if (jinja->status != AG_OK) return;
    if (variables->dict.count == variables->capacity) {
        variables->dict     = ag__dict_copy(jinja, variables->dict, variables->capacity + 4);
        variables->capacity = 2 * variables->capacity + 4;
    }
    ag__dict_put(jinja, &variables->dict, ag__value_string(name), value);
}

const ag__value *ag__variables_find(ag__jinja *jinja, const ag__variables *variables, ag__span name) {
    const ag__value *found = NULL;
    for (; variables && !found && ag__jinja_spend(jinja, 1); variables = variables->outer)
        found = ag__dict_find(jinja, variables->dict, ag__value_string(name));
    return found;
}
