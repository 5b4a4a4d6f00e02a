/* The filters that take a list, or anything else that a loop can go over. */
#include "text/jinja/builtin.h"

#include <stdlib.h>

static ag__value as_list(const ag__builtin_call *call) {
    return ag__value_items(call->jinja, call->self);
}

static ag__value length(const ag__builtin_call *call) {
    ag__value value = call->self;
    if (AG__IS(value, UNDEFINED)) return ag__value_integer(0);
    if (AG__IS(value, STRING))
        return ag__value_integer(
            ag__jinja_spend(call->jinja, value.text.length) ? (int64_t)ag__span_count(value.text) : 0);
    if (ag__value_is_indexed(value) || AG__IS(value, VIEW) || AG__IS(value, DICT))
        return ag__value_integer((int64_t)value.count);
    return ag__jinja_reject(call->jinja, call->name, value);
}

static ag__value first(const ag__builtin_call *call) {
    ag__value list = as_list(call);
    if (list.count == 0) return AG__UNDEFINED;
    if (AG__IS(call->self, GENERATOR)) /* it is read no further */
        *call->self.target = (ag__value){AG__VALUE_LIST, .items = list.items + 1, .count = list.count - 1};
    return list.items[0];
}

static ag__value last(const ag__builtin_call *call) {
    ag__value list = as_list(call);
    return list.count ? list.items[list.count - 1] : AG__UNDEFINED;
}

/* A string gives a string and a generator a list. Anything else gives an iterator. */
static ag__value reverse(const ag__builtin_call *call) {
    const ag__value backwards[] = {AG__NONE, AG__NONE, ag__value_integer(-1)};
    if (AG__IS(call->self, STRING)) return ag__value_slice(call->jinja, call->self, backwards);
    ag__value list = ag__value_slice(call->jinja, as_list(call), backwards);
    return AG__IS(call->self, GENERATOR) ? list : ag__value_generator(call->jinja, list);
}

static ag__value items(const ag__builtin_call *call) {
    if (AG__IS(call->self, UNDEFINED)) return ag__value_generator(call->jinja, as_list(call));
    if (!AG__IS(call->self, DICT)) return ag__jinja_reject(call->jinja, call->name, call->self);
    return ag__value_generator(call->jinja, ag__dict_list(call->jinja, call->self, AG__DICT_ITEMS));
}

/* Follows a path such as "function.name" or "calls.0". With no path, it gives the item itself. */
static ag__value follow(ag__jinja *jinja, ag__value item, ag__value path, ag__value otherwise) {
    if (!ag__value_is_given(path)) return item;
    ag__value keys = AG__IS(path, STRING) ? ag__value_split(jinja, path.text, ag__value_text("."), -1, false)
                                          : (ag__value){AG__VALUE_LIST, .items = &path, .count = 1};
    for (size_t i = 0; i < keys.count; i++) {
        ag__value key       = keys.items[i];
        char      digits[8] = {0};
        if (AG__IS(key, STRING) && key.text.length < sizeof digits)
            memcpy(digits, key.text.data, key.text.length);
        if (digits[0] && strspn(digits, "0123456789") == key.text.length)
            key = ag__value_integer(strtol(digits, NULL, 10));
        item = ag__value_index(jinja, item, key);
        if (AG__IS(item, UNDEFINED) && ag__value_is_given(otherwise)) item = otherwise;
    }
    return item;
}

/* What each item is compared by. */
static ag__value keys_of(ag__jinja *jinja, ag__value list, ag__value path, bool heeds_case) {
    ag__value keys = ag__value_collection(jinja, AG__VALUE_LIST, list.count);
    for (size_t i = 0; i < keys.count; i++) {
        ag__value key = follow(jinja, list.items[i], path, AG__NONE);
        keys.items[i] =
            AG__IS(key, STRING) && !heeds_case ? ag__value_change_case(jinja, key, AG__CASE_LOWER) : key;
    }
    return keys;
}

static ag__value join(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    ag__value  list  = keys_of(jinja, as_list(call), call->values[1], true);
    ag__span   separator =
        AG__IS(call->values[0], ABSENT) ? ag__span_of("") : ag__value_to_string(jinja, call->values[0]).text;
    size_t start = jinja->out.length;
    for (size_t i = 0; i < list.count; i++) {
        if (i > 0) ag__jinja_write(jinja, separator);
        ag__value_write(jinja, list.items[i]);
    }
    return ag__jinja_take(jinja, start);
}

/* "attribute" may name several paths, with commas between them. A key is the list of their values. */
static ag__value sort(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    ag__value  list = as_list(call), path = call->values[2];
    ag__value paths = AG__IS(path, STRING) ? ag__value_split(jinja, path.text, ag__value_text(","), -1, false)
                                           : (ag__value){AG__VALUE_LIST, .items = &path, .count = 1};
    ag__value keys  = ag__value_collection(jinja, AG__VALUE_LIST, list.count);
    for (size_t i = 0; i < keys.count; i++)
        keys.items[i] = ag__value_collection(jinja, AG__VALUE_LIST, paths.count);
    for (size_t k = 0; k < paths.count && jinja->status == AG_OK; k++) {
        ag__value column = keys_of(jinja, list, paths.items[k], ag__value_is_true(call->values[1]));
        for (size_t i = 0; i < column.count; i++)
            keys.items[i].items[k] = column.items[i];
    }
    return ag__value_sort(jinja, list, keys, ag__value_is_true(call->values[0]));
}

static ag__value sort_dict(const ag__builtin_call *call) {
    if (!AG__IS(call->self, DICT)) return ag__jinja_reject(call->jinja, call->name, call->self);
    ag__value pairs    = ag__dict_list(call->jinja, call->self, AG__DICT_ITEMS);
    ag__value position = ag__value_integer(ag__span_is(ag__builtin_text(call, 1, "key"), "value"));
    ag__value keys     = keys_of(call->jinja, pairs, position, ag__value_is_true(call->values[0]));
    return ag__value_sort(call->jinja, pairs, keys, ag__value_is_true(call->values[2]));
}

static ag__value unique(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    ag__value  list  = as_list(call),
              keys   = keys_of(jinja, list, call->values[1], ag__value_is_true(call->values[0]));
    ag__value seen   = ag__dict_copy(jinja, (ag__value){.kind = AG__VALUE_DICT}, keys.count);
    for (size_t i = 0; i < keys.count; i++)
        if (!ag__dict_find(jinja, seen, keys.items[i]))
            ag__dict_put(jinja, &seen, keys.items[i], list.items[i]);
    return ag__value_generator(jinja, ag__dict_list(jinja, seen, AG__DICT_VALUES));
}

/* The variant is the order that makes an item the better one. */
static ag__value extreme(const ag__builtin_call *call) {
    ag__value list = as_list(call),
              keys = keys_of(call->jinja, list, call->values[1], ag__value_is_true(call->values[0]));
    size_t best    = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (ag__value_compare(call->jinja, keys.items[i], keys.items[best]) == call->variant) best = i;
    return keys.count ? list.items[best] : AG__UNDEFINED;
}

static ag__value sum(const ag__builtin_call *call) {
    ag__value terms = keys_of(call->jinja, as_list(call), call->values[0], true);
    ag__value total = AG__IS(call->values[1], ABSENT) ? ag__value_integer(0) : call->values[1];
    for (size_t i = 0; i < terms.count; i++)
        total = ag__value_binary(call->jinja, AG__JINJA_ADD, total, terms.items[i]);
    return total;
}

static ag__value batch(const ag__builtin_call *call) {
    ag__value list = as_list(call);
    int64_t   size = ag__builtin_integer(call, 0, 1);
    if (size < 1) return ag__jinja_refuse(call->jinja, "with this size,", ag__span_of(call->name));
    ag__value rows =
        ag__value_collection(call->jinja, AG__VALUE_LIST, ag__ceil_div(list.count, (size_t)size));
    for (size_t i = 0, at = 0; i < rows.count; i++, at += (size_t)size) {
        size_t     count = ag__min((size_t)size, list.count - at);
        ag__value *row   = &rows.items[i];
        *row             = ag__value_collection(call->jinja, AG__VALUE_LIST,
                                    ag__value_is_given(call->values[1]) ? (size_t)size : count);
        for (size_t k = 0; k < row->count; k++)
            row->items[k] = k < count ? list.items[at + k] : call->values[1];
    }
    return ag__value_generator(call->jinja, rows);
}

/* Takes the first of the positional arguments off, or gives none. */
static ag__value shift(ag__arguments *arguments) {
    if (arguments->positional.count == 0) return AG__NONE;
    arguments->positional.count--;
    return *arguments->positional.items++;
}

/* The filter or test that an argument names, or NULL after a failure. */
static const ag__builtin *named(const ag__builtin_call *call, ag__value name, bool is_test) {
    const ag__builtin *found = NULL;
    if (!AG__IS(name, STRING))
        ag__jinja_reject(call->jinja, call->name, name);
    else if (!(found = is_test ? ag__jinja_test(name.text) : ag__jinja_filter(name.text)))
        ag__jinja_refuse(call->jinja, is_test ? "the test" : "the filter", name.text);
    return found;
}

/* "map" and "select" take anything that is false, such as none, for an empty list. */
static ag__value items_if_any(const ag__builtin_call *call) {
    return ag__value_items(call->jinja, ag__value_is_true(call->self) ? call->self : AG__UNDEFINED);
}

static ag__value map(const ag__builtin_call *call) {
    ag__jinja    *jinja = call->jinja;
    ag__arguments rest  = call->given;
    ag__value list = items_if_any(call), results = ag__value_collection(jinja, AG__VALUE_LIST, list.count);
    const ag__value *path =
        rest.positional.count ? NULL : ag__dict_find(jinja, rest.keywords, ag__value_text("attribute"));
    const ag__value   *otherwise = ag__dict_find(jinja, rest.keywords, ag__value_text("default"));
    const ag__builtin *filter    = path || list.count == 0 ? NULL : named(call, shift(&rest), false);
    for (size_t i = 0; i < results.count && (path || filter); i++)
        results.items[i] = path ? follow(jinja, list.items[i], *path, otherwise ? *otherwise : AG__NONE)
                                : ag__builtin_run(jinja, filter, list.items[i], rest);
    return ag__value_generator(jinja, results);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static ag__value select_items(const ag__builtin_call *call) {
    ag__jinja    *jinja = call->jinja;
    ag__arguments rest  = call->given;
    ag__value     list = items_if_any(call), path = call->variant & BY_ATTRIBUTE ? shift(&rest) : AG__NONE;
    const ag__builtin *test  = rest.positional.count && list.count ? named(call, shift(&rest), true) : NULL;
    ag__value          kept  = keys_of(jinja, list, path, true); /* the items replace their keys as it goes */
    size_t             count = 0;
    for (size_t i = 0; i < kept.count; i++) {
        bool holds =
            ag__value_is_true(test ? ag__builtin_run(jinja, test, kept.items[i], rest) : kept.items[i]);
        if (holds != (call->variant & REJECTS)) kept.items[count++] = list.items[i];
    }
    kept.count = count;
    return ag__value_generator(jinja, kept);
}

static const ag__builtin filters[] = {
    {"list", as_list, "", 0},
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"first", first, "", 0},
    {"last", last, "", 0},
    {"reverse", reverse, "", 0},
    {"items", items, "", 0},
    {"join", join, "d? attribute?", 0},
    {"sort", sort, "reverse? case_sensitive? attribute?", 0},
    {"dictsort", sort_dict, "case_sensitive? by? reverse?", 0},
    {"unique", unique, "case_sensitive? attribute?", 0},
    {"min", extreme, "case_sensitive? attribute?", -1},
    {"max", extreme, "case_sensitive? attribute?", 1},
    {"sum", sum, "attribute? start?", 0},
    {"batch", batch, "linecount fill_with?", 0},
    {"map", map, "*", 0},
    {"select", select_items, "*", 0},
    {"reject", select_items, "*", REJECTS},
    {"selectattr", select_items, "*", BY_ATTRIBUTE},
    {"rejectattr", select_items, "*", BY_ATTRIBUTE | REJECTS},
    {0},
};

const ag__builtin *ag__jinja_list_filter(ag__span name) {
    return ag__builtin_find(filters, name);
}
