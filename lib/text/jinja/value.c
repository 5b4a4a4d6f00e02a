#include "text/jinja/value.h"

#include <inttypes.h>
#include <stdlib.h>

#define IS(value, name) ((value).kind == AG__VALUE_##name)
#define PASS_ERROR(value) \
    if (IS(value, ERROR)) return value

static const ag__value undefined = {.kind = AG__VALUE_UNDEFINED};
static const ag__value exhausted = {AG__VALUE_ERROR, .text = {"", 0}}; /* the renderer says of what */

bool ag__jinja_spend(ag__jinja *jinja, size_t cost) {
    jinja->budget -= ag__min(cost, jinja->budget);
    return jinja->budget > 0 && !jinja->is_out_of_memory;
}

static void *allocate(ag__jinja *jinja, size_t count, size_t item_bytes) {
    if (!ag__jinja_spend(jinja, ag__size_mul(count, item_bytes))) return NULL;
    void *memory            = ag__arena_alloc(&jinja->arena, count, item_bytes);
    jinja->is_out_of_memory = !memory;
    return memory;
}

/* Moves a finished string into the arena. */
static ag__value keep(ag__jinja *jinja, ag__value_kind kind, ag__string *string) {
    jinja->is_out_of_memory |= string->failed;
    char *copy = allocate(jinja, string->length + 1, 1);
    if (copy && string->length) memcpy(copy, string->data, string->length);
    free(string->data);
    return copy ? (ag__value){kind, .text = {copy, string->length}} : exhausted;
}

ag__value ag__value_unsupported(ag__jinja *jinja, const char *what, ag__span name) {
    ag__string message = {0};
    ag__string_printf(&message, "%s \"%.*s\" is not supported", what, (int)ag__min(name.length, 40),
                      name.data);
    return keep(jinja, AG__VALUE_ERROR, &message);
}

ag__value ag__value_collect(ag__jinja *jinja, ag__value_kind kind, const ag__value *items, size_t count) {
    for (size_t i = 0; items && i < count; i++)
        PASS_ERROR(items[i]);
    ag__value *copy = allocate(jinja, count, sizeof *copy);
    if (copy && items) memcpy(copy, items, count * sizeof *copy);
    return copy ? (ag__value){kind, .items = copy, .count = count} : exhausted;
}

bool ag__value_is_true(ag__value value) {
    return value.number != 0 || value.text.length > 0 || value.count > 0;
}

ag__value *ag__value_member(ag__value object, ag__span name) {
    for (size_t i = 0; IS(object, OBJECT) && i < object.count; i++)
        if (object.items[i].name.length && ag__span_equal(object.items[i].name, name))
            return &object.items[i];
    return NULL;
}

ag__value ag__value_to_string(ag__jinja *jinja, ag__value value) {
    ag__string digits = {0};
    switch (value.kind) {
    case AG__VALUE_STRING:
    case AG__VALUE_ERROR: return value;
    case AG__VALUE_UNDEFINED: return ag__value_string(ag__span_of(""));
    case AG__VALUE_NONE: return ag__value_string(ag__span_of("None"));
    case AG__VALUE_BOOLEAN: return ag__value_string(ag__span_of(value.number ? "True" : "False"));
    case AG__VALUE_INTEGER:
        ag__string_printf(&digits, "%" PRId64, value.number);
        return keep(jinja, AG__VALUE_STRING, &digits);
    default: return ag__value_unsupported(jinja, "on a list or a mapping,", ag__span_of("string"));
    }
}

ag__value ag__value_index(ag__jinja *jinja, ag__value a, ag__value key) {
    PASS_ERROR(a);
    PASS_ERROR(key);
    if (IS(a, LIST) && IS(key, INTEGER)) {
        int64_t index = key.number < 0 ? key.number + (int64_t)a.count : key.number;
        return index >= 0 && (size_t)index < a.count ? a.items[index] : undefined;
    }
    if (IS(a, OBJECT) && IS(key, STRING)) {
        const ag__value *member = ag__value_member(a, key.text);
        return member ? *member : undefined;
    }
    return ag__value_unsupported(jinja, "on this value,", IS(key, STRING) ? key.text : ag__span_of("[]"));
}

/* Python's rule: a negative bound counts from the end, and one out of range stops at the edge. */
static int64_t slice_bound(ag__value bound, int64_t count, int64_t step, int64_t missing) {
    if (IS(bound, NONE)) return missing;
    int64_t at     = bound.number < 0 ? bound.number + count : bound.number;
    int64_t lowest = step < 0 ? -1 : 0, highest = lowest + count;
    return at < lowest ? lowest : at > highest ? highest : at;
}

static ag__value range(ag__jinja *jinja, int64_t start, int64_t stop, int64_t step) {
    int64_t   count = (stop - start + step + (step < 0 ? 1 : -1)) / step;
    ag__value list  = ag__value_collect(jinja, AG__VALUE_LIST, NULL, count > 0 ? (size_t)count : 0);
    for (size_t i = 0; i < list.count; i++)
        list.items[i] = ag__value_integer(start + (int64_t)i * step);
    return list;
}

ag__value ag__value_slice(ag__jinja *jinja, ag__value a, const ag__value bounds[3]) {
    PASS_ERROR(a);
    int64_t count = (int64_t)a.count, step = IS(bounds[2], NONE) ? 1 : bounds[2].number;
    for (int i = 0; i < 3; i++) {
        PASS_ERROR(bounds[i]);
        if (!IS(a, LIST) || step == 0 || !(IS(bounds[i], NONE) || IS(bounds[i], INTEGER)))
            return ag__value_unsupported(jinja, "on this value,", ag__span_of("[:]"));
    }
    ag__value list = range(jinja, slice_bound(bounds[0], count, step, step < 0 ? count - 1 : 0),
                           slice_bound(bounds[1], count, step, step < 0 ? -1 : count), step);
    for (size_t i = 0; i < list.count; i++)
        list.items[i] = a.items[list.items[i].number];
    return list;
}

static bool is_number(ag__value value) {
    return IS(value, INTEGER) || IS(value, BOOLEAN);
}

static bool is_collection(ag__value value) {
    return IS(value, LIST) || IS(value, OBJECT);
}

static bool scalars_equal(ag__value a, ag__value b) {
    if (is_number(a) && is_number(b)) return a.number == b.number;
    return a.kind == b.kind && (a.text.data ? ag__span_equal(a.text, b.text) : true);
}

static ag__value contains(ag__jinja *jinja, ag__value whole, ag__value part) {
    if (!ag__jinja_spend(jinja, whole.text.length + whole.count)) return exhausted;
    if (IS(whole, STRING) && IS(part, STRING))
        return ag__value_boolean(ag__span_find(whole.text, 0, part.text) != SIZE_MAX);
    if (IS(whole, OBJECT) && IS(part, STRING)) return ag__value_boolean(ag__value_member(whole, part.text));
    if (!(IS(whole, LIST) || IS(whole, UNDEFINED)) || is_collection(part))
        return ag__value_unsupported(jinja, "on these values,", ag__span_of("in"));
    for (size_t i = 0; i < whole.count; i++)
        if (scalars_equal(whole.items[i], part)) return ag__value_boolean(true);
    return ag__value_boolean(false);
}

static ag__value concatenate(ag__jinja *jinja, ag__value a, ag__value b) {
    PASS_ERROR(a);
    PASS_ERROR(b);
    char *text = allocate(jinja, a.text.length + b.text.length, 1);
    if (!text) return exhausted;
    memcpy(text, a.text.data, a.text.length);
    memcpy(text + a.text.length, b.text.data, b.text.length);
    return ag__value_string((ag__span){text, a.text.length + b.text.length});
}

/* Numbers stay small enough that no sum of a few can overflow. */
static ag__value arithmetic(ag__jinja *jinja, ag__span symbol, int64_t a, int64_t b) {
    bool or_equal = symbol.length == 2;
    if (llabs(a) <= INT32_MAX && llabs(b) <= INT32_MAX && llabs(a * b) < 1LL << 60) {
        if (symbol.data[0] == '+') return ag__value_integer(a + b);
        if (symbol.data[0] == '-') return ag__value_integer(a - b);
        if (symbol.data[0] == '*') return ag__value_integer(a * b);
        if (symbol.data[0] == '%' && b != 0) return ag__value_integer((a % b + b) % b);
        if (symbol.data[0] == '<') return ag__value_boolean(a < b + or_equal);
        if (symbol.data[0] == '>') return ag__value_boolean(a > b - or_equal);
    }
    return ag__value_unsupported(jinja, "on these numbers,", symbol);
}

ag__value ag__value_binary(ag__jinja *jinja, ag__span symbol, ag__value a, ag__value b) {
    PASS_ERROR(a);
    PASS_ERROR(b);
    if (ag__span_is(symbol, "in")) return contains(jinja, b, a);
    if (ag__span_is(symbol, "~"))
        return concatenate(jinja, ag__value_to_string(jinja, a), ag__value_to_string(jinja, b));
    if (ag__span_is(symbol, "+") && IS(a, STRING) && IS(b, STRING)) return concatenate(jinja, a, b);
    bool is_equality = ag__span_is(symbol, "==") || ag__span_is(symbol, "!=");
    if (is_equality && !(is_collection(a) && is_collection(b)))
        return ag__value_boolean(scalars_equal(a, b) == (symbol.data[0] == '='));
    if (is_number(a) && is_number(b)) return arithmetic(jinja, symbol, a.number, b.number);
    return ag__value_unsupported(jinja, "on these values,", symbol);
}

ag__value ag__value_test(ag__jinja *jinja, ag__value a, ag__span name) {
    PASS_ERROR(a);
    const struct {
        const char *name;
        bool        holds;
    } tests[] = {
        {"defined", !IS(a, UNDEFINED)},
        {"undefined", IS(a, UNDEFINED)},
        {"none", IS(a, NONE)},
        {"string", IS(a, STRING)},
        {"mapping", IS(a, OBJECT)},
        {"iterable", is_collection(a) || IS(a, STRING) || IS(a, UNDEFINED)},
        {"true", IS(a, BOOLEAN) && a.number},
        {"false", IS(a, BOOLEAN) && !a.number},
    };
    for (size_t i = 0; i < AG__COUNT(tests); i++)
        if (ag__span_is(name, tests[i].name)) return ag__value_boolean(tests[i].holds);
    return ag__value_unsupported(jinja, "the test", name);
}

/* Is the character one of `set`, or with none, what Python takes for a space? */
static bool is_stripped(ag__span text, size_t start, size_t end, int32_t character, const ag__value *set) {
    if (set) return ag__span_find(set->text, 0, ag__span_slice(text, start, end)) != SIZE_MAX;
    return ag__is_white_space(character) || (character >= 0x1C && character <= 0x1F);
}

static ag__value strip(ag__span text, bool from_left, bool from_right, const ag__value *set) {
    size_t start = 0, end = text.length;
    for (size_t next = start; from_left && start < end; start = next) {
        int32_t character = ag__span_next(text, &next);
        if (!is_stripped(text, start, next, character, set)) break;
    }
    for (size_t previous = end; from_right && start < end; end = previous) {
        int32_t character = ag__span_previous(text, &previous);
        if (previous < start || !is_stripped(text, previous, end, character, set)) break;
    }
    return ag__value_string(ag__span_slice(text, start, end));
}

static ag__value split(ag__jinja *jinja, ag__span text, ag__span separator) {
    size_t count = 1, at = 0;
    for (; (at = ag__span_find(text, at, separator)) != SIZE_MAX; at += separator.length)
        count++;
    ag__value list = ag__value_collect(jinja, AG__VALUE_LIST, NULL, count);
    for (size_t i = 0, start = 0; i < list.count; i++, start = at + separator.length) {
        at            = ag__min(ag__span_find(text, start, separator), text.length);
        list.items[i] = ag__value_string(ag__span_slice(text, start, at));
    }
    return list;
}

/* Are there `count` arguments, all given by position and of one kind? */
static bool takes(ag__value arguments, size_t count, ag__value_kind kind) {
    for (size_t i = 0; i < arguments.count; i++)
        if (arguments.items[i].kind != kind || arguments.items[i].name.length) return false;
    return arguments.count == count;
}

ag__value ag__value_method(ag__jinja *jinja, ag__value a, ag__span name, ag__value arguments) {
    PASS_ERROR(a);
    PASS_ERROR(arguments);
    if (!ag__jinja_spend(jinja, a.text.length)) return exhausted;
    const ag__value *argument = takes(arguments, 1, AG__VALUE_STRING) ? arguments.items : NULL;
    if (IS(a, OBJECT) && argument && ag__span_is(name, "get")) {
        const ag__value *member = ag__value_member(a, argument->text);
        return member ? *member : (ag__value){.kind = AG__VALUE_NONE};
    }
    bool left = ag__span_is(name, "lstrip"), right = ag__span_is(name, "rstrip");
    if (IS(a, STRING) && (argument || !arguments.count) && (left || right || ag__span_is(name, "strip")))
        return strip(a.text, !right, !left, argument);
    if (IS(a, STRING) && argument) {
        ag__span text = a.text, part = argument->text;
        ag__span tail = ag__span_slice(text, text.length - ag__min(text.length, part.length), text.length);
        if (ag__span_is(name, "startswith")) return ag__value_boolean(ag__span_starts_with(text, part));
        if (ag__span_is(name, "endswith")) return ag__value_boolean(ag__span_equal(tail, part));
        if (ag__span_is(name, "split") && part.length) return split(jinja, text, part);
    }
    return ag__value_unsupported(jinja, "the method", name);
}

static ag__value length(ag__value a) {
    size_t count = a.count;
    for (size_t at = 0; at < a.text.length; count++)
        ag__span_next(a.text, &at);
    return ag__value_integer((int64_t)count);
}

ag__value ag__value_filter(ag__jinja *jinja, ag__value a, ag__span name, ag__value arguments) {
    PASS_ERROR(a);
    PASS_ERROR(arguments);
    if (!ag__jinja_spend(jinja, a.text.length)) return exhausted;
    if (ag__span_is(name, "trim"))
        return ag__value_method(jinja, ag__value_to_string(jinja, a), ag__span_of("strip"), arguments);
    if (ag__span_is(name, "default") && arguments.count == 1)
        return IS(a, UNDEFINED) ? arguments.items[0] : a;
    if (ag__span_is(name, "string") && !arguments.count) return ag__value_to_string(jinja, a);
    if (ag__span_is(name, "length") && !arguments.count &&
        (is_collection(a) || IS(a, STRING) || IS(a, UNDEFINED)))
        return length(a);
    return ag__value_unsupported(jinja, "the filter", name);
}

/* strftime, in English whatever the host's locale. */
static ag__value format_date(ag__jinja *jinja, ag__span format) {
    static const char *const months[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    const struct tm         *today    = &jinja->today;
    ag__string               date     = {0};
    jinja->has_read_date              = true;
    for (size_t i = 0; i < format.length; i++) {
        int field = format.data[i] == '%' && i + 1 < format.length ? format.data[++i] : 0;
        switch (field) {
        case 0: ag__string_append(&date, format.data + i, 1); break;
        case 'd': ag__string_printf(&date, "%02d", today->tm_mday); break;
        case 'm': ag__string_printf(&date, "%02d", today->tm_mon + 1); break;
        case 'b': ag__string_printf(&date, "%.3s", months[today->tm_mon]); break;
        case 'B': ag__string_printf(&date, "%s", months[today->tm_mon]); break;
        case 'Y': ag__string_printf(&date, "%d", today->tm_year + 1900); break;
        default: free(date.data); return ag__value_unsupported(jinja, "the date format", format);
        }
    }
    return keep(jinja, AG__VALUE_STRING, &date);
}

ag__value ag__value_call(ag__jinja *jinja, ag__value function, ag__value arguments) {
    PASS_ERROR(function);
    PASS_ERROR(arguments);
    if (!IS(function, FUNCTION))
        return ag__value_unsupported(jinja, "calling", ag__span_of("what is no function"));
    const ag__value *given = arguments.items;
    size_t           count = arguments.count;
    if (ag__span_is(function.text, "namespace") && (count == 0 || given[0].name.length)) return arguments;
    if (ag__span_is(function.text, "raise_exception") && takes(arguments, 1, AG__VALUE_STRING))
        return (ag__value){AG__VALUE_ERROR, .text = given[0].text};
    if (ag__span_is(function.text, "strftime_now") && takes(arguments, 1, AG__VALUE_STRING))
        return format_date(jinja, given[0].text);
    if (ag__span_is(function.text, "range") && count >= 1 && count <= 3 &&
        takes(arguments, count, AG__VALUE_INTEGER) && (count < 3 || given[2].number != 0))
        return range(jinja, count > 1 ? given[0].number : 0, given[count > 1].number,
                     count > 2 ? given[2].number : 1);
    return ag__value_unsupported(jinja, "with these arguments,", function.text);
}
