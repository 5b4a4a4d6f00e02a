/* What may follow "is". */
#include "text/jinja/builtin.h"

#define KIND(name) (1 << AG__VALUE_##name)

/* Python goes by what an object can do, and an undefined value can be looped over, measured and called. */
enum {
    INTEGERS  = KIND(INTEGER) | KIND(BIG_INTEGER),
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)
};

static ag__value has_kind(const ag__builtin_call *call) {
    return ag__value_boolean(call->variant & 1 << call->self.kind);
}

static ag__value is_boolean(const ag__builtin_call *call) {
    return ag__value_boolean(AG__IS(call->self, BOOLEAN) && call->self.integer == call->variant);
}

static ag__value is_markup(const ag__builtin_call *call) {
    return ag__value_boolean(call->self.is_markup);
}

static ag__value relates(const ag__builtin_call *call) {
    return ag__value_binary(call->jinja, (ag__operator)call->variant, call->self, call->values[0]);
}

static ag__value leaves_remainder(const ag__builtin_call *call) {
    ag__value divisor   = AG__IS(call->values[0], ABSENT) ? ag__value_integer(2) : call->values[0];
    ag__value remainder = ag__value_binary(call->jinja, AG__JINJA_MODULO, call->self, divisor);
    return ag__value_boolean(ag__value_equal(call->jinja, remainder, ag__value_integer(call->variant)));
}

static ag__value has_case(const ag__builtin_call *call) {
    ag__span text = ag__value_to_string(call->jinja, call->self).text;
    return ag__value_boolean(ag__value_has_case(call->jinja, text, (ag__letter_case)call->variant));
}

/* Whether two equal numbers or strings are one object is an accident of Python's memory. */
static ag__value is_same(const ag__builtin_call *call) {
    ag__value a = call->self, b = call->values[0];
    if (a.kind != b.kind || !ag__value_equal(call->jinja, a, b)) return ag__value_boolean(false);
    if (AG__IS(a, NONE) || AG__IS(a, BOOLEAN) || AG__IS(a, NAMESPACE)) return ag__value_boolean(true);
    if (AG__IS(a, DICT) && a.count > 0) return ag__value_boolean(a.items == b.items);
    return ag__jinja_refuse(call->jinja, "for equal values of this kind,", ag__span_of(call->name));
}

static const ag__builtin tests[] = {
    {"defined", has_kind, "", ~KIND(UNDEFINED)},
    {"undefined", has_kind, "", KIND(UNDEFINED)},
    {"none", has_kind, "", KIND(NONE)},
    {"boolean", has_kind, "", KIND(BOOLEAN)},
    {"integer", has_kind, "", INTEGERS},
    {"float", has_kind, "", KIND(FLOAT)},
    {"number", has_kind, "", INTEGERS | KIND(BOOLEAN) | KIND(FLOAT)},
    {"string", has_kind, "", KIND(STRING)},
    {"mapping", has_kind, "", KIND(DICT)},
    {"sequence", has_kind, "", SEQUENCES},
    {"iterable", has_kind, "", ITERABLES},
    {"callable", has_kind, "", CALLABLES},
    {"true", is_boolean, "", true},
    {"false", is_boolean, "", false},
    {"escaped", is_markup, "", 0},
    {"sameas", is_same, "other", 0},
    {"odd", leaves_remainder, "", 1},
    {"even", leaves_remainder, "", 0},
    {"divisibleby", leaves_remainder, "num", 0},
    {"lower", has_case, "", AG__CASE_LOWER},
    {"upper", has_case, "", AG__CASE_UPPER},
    {"in", relates, "seq", AG__JINJA_IN},
    {"equalto", relates, "other", AG__JINJA_EQUAL},
    {"eq", relates, "other", AG__JINJA_EQUAL},
    {"==", relates, "other", AG__JINJA_EQUAL},
    {"ne", relates, "other", AG__JINJA_UNEQUAL},
    {"!=", relates, "other", AG__JINJA_UNEQUAL},
    {"lessthan", relates, "other", AG__JINJA_LESS},
    {"lt", relates, "other", AG__JINJA_LESS},
    {"<", relates, "other", AG__JINJA_LESS},
    {"le", relates, "other", AG__JINJA_AT_MOST},
    {"<=", relates, "other", AG__JINJA_AT_MOST},
    {"greaterthan", relates, "other", AG__JINJA_GREATER},
    {"gt", relates, "other", AG__JINJA_GREATER},
    {">", relates, "other", AG__JINJA_GREATER},
    {"ge", relates, "other", AG__JINJA_AT_LEAST},
    {">=", relates, "other", AG__JINJA_AT_LEAST},
    {0},
};

const ag__builtin *ag__jinja_test(ag__span name) {
    return ag__builtin_find(tests, name);
}
