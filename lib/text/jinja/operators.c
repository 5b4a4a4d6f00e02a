/* Python's operators, and the sandbox's way of looking up attributes and items. */
#include "text/jinja/render.h"

#include <math.h>

const char *const ag__operator_symbols[] = {"+",  "-",  "~", "*",  "/", "//", "%",  "**",
                                            "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Division rounds down, and the remainder has the sign of the divisor. */
static ag__value integer_arithmetic(ag__jinja *jinja, ag__operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool    overflows;
    switch (op) {
    case AG__JINJA_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case AG__JINJA_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case AG__JINJA_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    case AG__JINJA_POWER: overflows = power_overflows(a, b, &result); break;
    default:
        overflows = a == INT64_MIN && b == -1;
        if (overflows || b == 0) break;
        bool is_inexact_and_negative = a % b != 0 && (a < 0) != (b < 0);
        result                       = op == AG__JINJA_MODULO ? a % b + (is_inexact_and_negative ? b : 0)
                                                              : a / b - is_inexact_and_negative;
    }
    return overflows ? ag__jinja_refuse(jinja, "for a result beyond 64 bits,",
                                        ag__span_of(ag__operator_symbols[op]))
                     : ag__value_integer(result);
}

static double float_arithmetic(ag__operator op, double a, double b) {
    switch (op) {
    case AG__JINJA_ADD: return a + b;
    case AG__JINJA_SUBTRACT: return a - b;
    case AG__JINJA_MULTIPLY: return a * b;
    case AG__JINJA_DIVIDE: return a / b;
    case AG__JINJA_POWER: return pow(a, b);
    default: break;
    }
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    if (op == AG__JINJA_MODULO) return copysign(remainder, b);
    return copysign(round((a - remainder) / b), a / b);
}

static ag__value arithmetic(ag__jinja *jinja, ag__operator op, ag__value a, ag__value b) {
    double x = ag__value_real(a), y = ag__value_real(b);
    if (op == AG__JINJA_POWER ? x == 0 && y < 0 : op >= AG__JINJA_DIVIDE && y == 0)
        return ag__jinja_fail(jinja, "it divides by zero");
    if (op == AG__JINJA_POWER && x < 0 && y != floor(y))
        return ag__jinja_refuse(jinja, "for a complex result,", ag__span_of("**"));
    bool is_whole = ag__value_is_whole(a) && ag__value_is_whole(b) && op != AG__JINJA_DIVIDE &&
                    !(op == AG__JINJA_POWER && y < 0);
    return is_whole ? integer_arithmetic(jinja, op, a.integer, b.integer)
                    : ag__value_float(float_arithmetic(op, x, y));
}

static ag__value join_strings(ag__jinja *jinja, ag__span a, ag__span b, bool is_markup) {
    ag__value result = {AG__VALUE_STRING, is_markup, .text = a.length ? a : b};
    if (a.length == 0 || b.length == 0) return result;
    char *text = ag__jinja_allocate(jinja, a.length + b.length, 1);
    if (!text) return result;
    memcpy(text, a.data, a.length);
    memcpy(text + a.length, b.data, b.length);
    result.text = (ag__span){text, a.length + b.length};
    return result;
}

static bool is_list_or_tuple(ag__value value) {
    return AG__IS(value, LIST) || AG__IS(value, TUPLE);
}

static ag__value mismatch(ag__jinja *jinja, ag__operator op, ag__value a, ag__value b) {
    if (AG__IS(a, UNDEFINED) || AG__IS(a, BIG_INTEGER))
        return ag__jinja_reject(jinja, ag__operator_symbols[op], a);
    if (AG__IS(b, UNDEFINED) || AG__IS(b, BIG_INTEGER))
        return ag__jinja_reject(jinja, ag__operator_symbols[op], b);
    return ag__jinja_fail(jinja, "\"%s\" cannot take %s and %s", ag__operator_symbols[op],
                          ag__value_kind_name(a), ag__value_kind_name(b));
}

static ag__value add(ag__jinja *jinja, ag__value a, ag__value b) {
    if (AG__IS(a, STRING) && AG__IS(b, STRING)) {
        if (!a.is_markup && !b.is_markup) return join_strings(jinja, a.text, b.text, false);
        return join_strings(jinja, ag__value_escape(jinja, a).text, ag__value_escape(jinja, b).text, true);
    }
    if (a.kind != b.kind || !is_list_or_tuple(a)) return mismatch(jinja, AG__JINJA_ADD, a, b);
    ag__value sum = ag__value_collection(jinja, a.kind, a.count + b.count);
    for (size_t i = 0; i < sum.count; i++)
        sum.items[i] = i < a.count ? a.items[i] : b.items[i - a.count];
    return sum;
}

static ag__value repeat(ag__jinja *jinja, ag__value a, ag__value times) {
    if (!ag__value_is_whole(times) || !(AG__IS(a, STRING) || is_list_or_tuple(a)))
        return mismatch(jinja, AG__JINJA_MULTIPLY, a, times);
    if (AG__IS(a, STRING)) {
        size_t start = jinja->out.length;
        ag__jinja_write_repeated(jinja, a.text, times.integer);
        a.text = ag__jinja_take(jinja, start).text;
        return a;
    }
    ag__value list = ag__value_collection(
        jinja, a.kind, ag__size_mul(a.count, times.integer > 0 ? (size_t)times.integer : 0));
    for (size_t i = 0; a.count && i < list.count; i++)
        list.items[i] = a.items[i % a.count];
    return list;
}

static bool contains(ag__jinja *jinja, ag__value whole, ag__value part) {
    if (AG__IS(whole, STRING)) {
        if (AG__IS(part, STRING)) return ag__jinja_find(jinja, whole.text, 0, part.text, false) != SIZE_MAX;
        mismatch(jinja, AG__JINJA_IN, part, whole);
        return false;
    }
    if (AG__IS(whole, DICT)) return ag__dict_find(jinja, whole, part) != NULL;
    ag__value list = ag__value_items(jinja, whole);
    for (size_t i = 0; i < list.count && jinja->status == AG_OK; i++) {
        if (!ag__value_equal(jinja, list.items[i], part)) continue;
        if (AG__IS(whole, GENERATOR)) /* it is read no further */
            *whole.target =
                (ag__value){AG__VALUE_LIST, .items = list.items + i + 1, .count = list.count - i - 1};
        return true;
    }
    return false;
}

static bool relation_holds(ag__jinja *jinja, ag__operator op, ag__value a, ag__value b) {
    if (op <= AG__JINJA_UNEQUAL) return ag__value_equal(jinja, a, b) == (op == AG__JINJA_EQUAL);
    if (op >= AG__JINJA_IN) return contains(jinja, b, a) == (op == AG__JINJA_IN);
    int order = ag__value_compare(jinja, a, b);
    if (order == 0) return op == AG__JINJA_AT_MOST || op == AG__JINJA_AT_LEAST;
    return order == (op <= AG__JINJA_AT_MOST ? -1 : 1);
}

ag__value ag__value_binary(ag__jinja *jinja, ag__operator op, ag__value a, ag__value b) {
    if (op >= AG__JINJA_EQUAL) return ag__value_boolean(relation_holds(jinja, op, a, b));
    if (op == AG__JINJA_JOIN)
        return join_strings(jinja, ag__value_to_string(jinja, a).text, ag__value_to_string(jinja, b).text,
                            false);
    if (ag__value_is_number(a) && ag__value_is_number(b)) return arithmetic(jinja, op, a, b);
    if (op == AG__JINJA_ADD) return add(jinja, a, b);
    if (op == AG__JINJA_MULTIPLY) return ag__value_is_whole(a) ? repeat(jinja, b, a) : repeat(jinja, a, b);
    if (op != AG__JINJA_MODULO || !AG__IS(a, STRING)) return mismatch(jinja, op, a, b);
    return a.is_markup ? ag__jinja_refuse(jinja, "on a string marked safe,", ag__span_of("%"))
                       : ag__value_percent(jinja, a.text, b);
}

ag__value ag__value_attribute(ag__jinja *jinja, ag__value a, ag__span name) {
    if (AG__IS(a, UNDEFINED)) return ag__jinja_reject(jinja, ".", a);
    const ag__builtin *method = ag__jinja_method(a, name);
    if (method && !method->parameters) return (ag__value){AG__VALUE_UNDEFINED, .text = name};
    if (method) {
        ag__value *object = ag__jinja_allocate(jinja, 1, sizeof *object);
        if (object) *object = a;
        return (ag__value){AG__VALUE_FUNCTION, .target = object, .builtin = method};
    }
    if (AG__IS(a, LOOP)) return ag__jinja_loop_attribute(jinja, a, name);
    const ag__value *member = AG__IS(a, DICT)        ? ag__dict_find(jinja, a, ag__value_string(name))
                              : AG__IS(a, NAMESPACE) ? ag__variables_find(jinja, a.variables, name)
                                                     : NULL;
    return member ? *member : (ag__value){AG__VALUE_UNDEFINED, .text = name};
}

/* Moves over `count` characters, backwards if it is negative. False if the text ends first. */
static bool move(ag__jinja *jinja, ag__span text, size_t *at, int64_t count) {
    size_t from = *at;
    for (; count > 0 && *at < text.length; count--)
        ag__span_next(text, at);
    for (; count < 0 && *at > 0; count++)
        ag__span_previous(text, at);
    return ag__jinja_spend(jinja, *at > from ? *at - from : from - *at) && count == 0;
}

ag__value ag__value_index(ag__jinja *jinja, ag__value a, ag__value key) {
    if (AG__IS(a, UNDEFINED)) return ag__jinja_reject(jinja, "[]", a);
    const ag__value *member = AG__IS(a, DICT) ? ag__dict_find(jinja, a, key) : NULL;
    if (member) return *member;
    if (AG__IS(key, STRING)) return ag__value_attribute(jinja, a, key.text);
    if (ag__value_is_whole(key) && ag__value_is_indexed(a)) {
        int64_t index = key.integer < 0 ? key.integer + (int64_t)a.count : key.integer;
        if (index >= 0 && (size_t)index < a.count) return a.items[index];
    }
    if (ag__value_is_whole(key) && AG__IS(a, STRING)) {
        size_t start = key.integer < 0 ? a.text.length : 0;
        if (!move(jinja, a.text, &start, key.integer) || start == a.text.length) return AG__UNDEFINED;
        size_t end = start;
        ag__span_next(a.text, &end);
        a.text = ag__span_slice(a.text, start, end);
        return a;
    }
    return AG__UNDEFINED;
}

/* Python's rule: a negative bound counts from the end, and one out of range stops at the edge. */
static int64_t list_bound(ag__value bound, int64_t count, int64_t step, int64_t missing) {
    if (AG__IS(bound, NONE)) return missing;
    int64_t at     = bound.integer < 0 ? bound.integer + count : bound.integer;
    int64_t lowest = step < 0 ? -1 : 0, highest = lowest + count;
    return at < lowest ? lowest : at > highest ? highest : at;
}

static ag__value slice_list(ag__jinja *jinja, ag__value a, const ag__value bounds[2], int64_t step) {
    int64_t count = (int64_t)a.count, start = list_bound(bounds[0], count, step, step < 0 ? count - 1 : 0);
    int64_t distance = list_bound(bounds[1], count, step, step < 0 ? -1 : count) - start;
    if (distance == 0 || (distance < 0) != (step < 0)) return (ag__value){.kind = a.kind};
    if (step == 1) return (ag__value){a.kind, .items = a.items + start, .count = (size_t)distance};
    ag__value list =
        ag__value_collection(jinja, a.kind, (size_t)((distance + (step < 0 ? 1 : -1)) / step + 1));
    for (size_t i = 0; i < list.count; i++)
        list.items[i] = a.items[start + (int64_t)i * step];
    return list;
}

static size_t string_bound(ag__jinja *jinja, ag__span text, ag__value bound, size_t missing) {
    if (AG__IS(bound, NONE)) return missing;
    size_t at = bound.integer < 0 ? text.length : 0;
    move(jinja, text, &at, bound.integer);
    return at;
}

static ag__span slice_string(ag__jinja *jinja, ag__value a, const ag__value bounds[2], int64_t step) {
    if (step == 1) {
        size_t start = string_bound(jinja, a.text, bounds[0], 0);
        return ag__span_slice(a.text, start,
                              ag__max(start, string_bound(jinja, a.text, bounds[1], a.text.length)));
    }
    ag__value characters = slice_list(jinja, ag__value_items(jinja, a), bounds, step);
    size_t    start      = jinja->out.length;
    for (size_t i = 0; i < characters.count; i++)
        ag__jinja_write(jinja, characters.items[i].text);
    return ag__jinja_take(jinja, start).text;
}

ag__value ag__value_slice(ag__jinja *jinja, ag__value a, const ag__value bounds[3]) {
    if (!ag__value_is_indexed(a) && !AG__IS(a, STRING)) return ag__jinja_reject(jinja, "[:]", a);
    for (size_t i = 0; i < 3; i++)
        if (!AG__IS(bounds[i], NONE) && !ag__value_is_whole(bounds[i]))
            return ag__jinja_reject(jinja, "[:]", bounds[i]);
    int64_t step = AG__IS(bounds[2], NONE) ? 1 : bounds[2].integer;
    if (step == 0) return ag__jinja_fail(jinja, "a slice has a step of zero");
    if (!AG__IS(a, STRING)) return slice_list(jinja, a, bounds, step);
    a.text = slice_string(jinja, a, bounds, step);
    return a;
}
