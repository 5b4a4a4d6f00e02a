/* The filters that take text or a number. Those that take a list are in list_filters.c. */
#include "base/c_locale.h"
#include "text/jinja/builtin.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

static ag__value as_string(const ag__builtin_call *call) {
    return ag__value_to_string(call->jinja, call->self);
}

static ag__value mark_safe(const ag__builtin_call *call) {
    return (ag__value){AG__VALUE_STRING, true, .text = as_string(call).text};
}

static ag__value escape(const ag__builtin_call *call) {
    return ag__value_escape(call->jinja, call->self);
}

static ag__value or_default(const ag__builtin_call *call) {
    bool is_missing = AG__IS(call->self, UNDEFINED) ||
                      (ag__value_is_true(call->values[1]) && !ag__value_is_true(call->self));
    return !is_missing ? call->self : AG__IS(call->values[0], ABSENT) ? ag__value_text("") : call->values[0];
}

static ag__value trim(const ag__builtin_call *call) {
    return ag__value_strip(call->jinja, as_string(call), AG__STRIP_BOTH, call->values[0]);
}

static ag__value change_case(const ag__builtin_call *call) {
    ag__value text = ag__value_change_case(call->jinja, as_string(call), (ag__letter_case)call->variant);
    text.is_markup &= call->variant != AG__CASE_JINJA_TITLE;
    return text;
}

static ag__value replace(const ag__builtin_call *call) {
    ag__span old         = ag__value_to_string(call->jinja, call->values[0]).text;
    ag__span replacement = ag__value_to_string(call->jinja, call->values[1]).text;
    int64_t  most        = ag__value_is_given(call->values[2]) ? ag__builtin_integer(call, 2, -1) : -1;
    return ag__value_replace(call->jinja, as_string(call).text, old, replacement, most);
}

static ag__value format(const ag__builtin_call *call) {
    ag__value values = call->given.positional;
    values.kind      = AG__VALUE_TUPLE;
    return ag__value_binary(call->jinja, AG__JINJA_MODULO, as_string(call),
                            call->given.keywords.count ? call->given.keywords : values);
}

/* An indentation is given as its text, or as a number of spaces. */
static ag__span indentation(const ag__builtin_call *call, size_t index, int64_t otherwise) {
    if (AG__IS(call->values[index], STRING)) return call->values[index].text;
    size_t start = call->jinja->out.length;
    ag__jinja_write_repeated(call->jinja, ag__span_of(" "), ag__builtin_integer(call, index, otherwise));
    return ag__jinja_take(call->jinja, start).text;
}

static ag__value indent(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    if (!AG__IS(call->self, STRING)) return ag__jinja_reject(jinja, call->name, call->self);
    ag__span  margin = indentation(call, 0, 4);
    ag__value ended  = ag__value_binary(jinja, AG__JINJA_JOIN, call->self, ag__value_text("\n"));
    ag__value lines  = ag__value_split_lines(jinja, ended.text, false);
    size_t    start  = jinja->out.length;
    for (size_t i = 0; i < lines.count; i++) {
        ag__span line = lines.items[i].text;
        if (i > 0) ag__jinja_write_text(jinja, "\n");
        if (i == 0 ? ag__value_is_true(call->values[1]) : line.length || ag__value_is_true(call->values[2]))
            ag__jinja_write(jinja, margin);
        ag__jinja_write(jinja, line);
    }
    return (ag__value){AG__VALUE_STRING, call->self.is_markup, .text = ag__jinja_take(jinja, start).text};
}

static ag__value to_json(const ag__builtin_call *call) {
    ag__json_style style = AG__PLAIN_JSON_STYLE;
    style.is_ascii       = ag__value_is_true(call->values[0]);
    style.sorts_keys     = ag__value_is_true(call->values[3]);
    if (ag__value_is_given(call->values[1])) {
        style.indent         = indentation(call, 1, 0);
        style.item_separator = ag__span_of(",");
    }
    if (ag__value_is_given(call->values[2])) {
        ag__value pair = ag__value_items(call->jinja, call->values[2]);
        if (pair.count != 2 || !AG__IS(pair.items[0], STRING) || !AG__IS(pair.items[1], STRING))
            return ag__jinja_fail(call->jinja, "the separators of \"tojson\" must be two strings");
        style.item_separator = pair.items[0].text;
        style.key_separator  = pair.items[1].text;
    }
    return ag__value_to_json(call->jinja, call->self, style);
}

/* The number that a text spells, as an integer or else as a float; none if it spells neither. */
static ag__value read_number(const ag__builtin_call *call, int base) {
    ag__value stripped = ag__value_strip(call->jinja, call->self, AG__STRIP_BOTH, AG__NONE);
    ag__span  text     = stripped.text;
    char     *digits   = ag__jinja_allocate(call->jinja, text.length + 1, 1), *end;
    size_t    length   = 0;
    if (!digits || text.length == 0 || memchr(text.data, '\0', text.length)) return AG__NONE;
    for (size_t i = 0; i < text.length; i++) { /* one underscore may stand between two digits */
        bool is_between = i > 0 && i + 1 < text.length && strchr("0123456789", text.data[i - 1]) &&
                          strchr("0123456789", text.data[i + 1]);
        if (text.data[i] != '_' || !is_between) digits[length++] = text.data[i];
    }
    errno           = 0;
    int64_t integer = base ? strtoll(digits, &end, base) : 0;
    if (base && !*end)
        return errno ? ag__jinja_refuse(call->jinja, "for an integer beyond 64 bits,", ag__span_of("int"))
                     : ag__value_integer(integer);
    locale_t previous;
    if (!ag__c_locale_enter(&previous)) {
        call->jinja->status = AG__NO_MEMORY();
        return AG__NONE;
    }
    double real = strtod(digits, &end);
    ag__c_locale_leave(previous);
    return *end || strpbrk(digits, "xX(") ? AG__NONE : ag__value_float(real);
}

static ag__value to_integer(const ag__builtin_call *call) {
    int64_t base = ag__builtin_integer(call, 1, 10);
    if (AG__IS(call->self, UNDEFINED)) return ag__jinja_reject(call->jinja, call->name, call->self);
    if (base < 2 || base > 36)
        return ag__jinja_refuse(call->jinja, "with this base,", ag__span_of(call->name));
    ag__value number = AG__IS(call->self, STRING) ? read_number(call, (int)base) : call->self;
    if (AG__IS(number, BIG_INTEGER)) return number;
    if (ag__value_is_whole(number)) return ag__value_integer(number.integer);
    if (!AG__IS(number, FLOAT) || !isfinite(number.real))
        return AG__IS(call->values[0], ABSENT) ? ag__value_integer(0) : call->values[0];
    if (fabs(number.real) < 0x1p63) return ag__value_integer((int64_t)number.real);
    return ag__jinja_refuse(call->jinja, "for an integer beyond 64 bits,", ag__span_of(call->name));
}

static ag__value to_float(const ag__builtin_call *call) {
    if (AG__IS(call->self, UNDEFINED) || AG__IS(call->self, BIG_INTEGER))
        return ag__jinja_reject(call->jinja, call->name, call->self);
    ag__value number = AG__IS(call->self, STRING) ? read_number(call, 0) : call->self;
    if (ag__value_is_number(number)) return ag__value_float(ag__value_real(number));
    return AG__IS(call->values[0], ABSENT) ? ag__value_float(0) : call->values[0];
}

static ag__value absolute(const ag__builtin_call *call) {
    if (!ag__value_is_number(call->self)) return ag__jinja_reject(call->jinja, call->name, call->self);
    return ag__value_binary(call->jinja, AG__JINJA_MULTIPLY, call->self,
                            ag__value_integer(signbit(ag__value_real(call->self)) ? -1 : 1));
}

/* Python rounds the exact decimal value, half to even, as printf does. */
static ag__value round_number(const ag__builtin_call *call) {
    int64_t  precision = ag__builtin_integer(call, 0, 0);
    ag__span method    = ag__builtin_text(call, 1, "common");
    if (!ag__value_is_number(call->self)) return ag__jinja_reject(call->jinja, call->name, call->self);
    if (precision < 0 || precision > 15)
        return ag__jinja_refuse(call->jinja, "with this precision,", ag__span_of(call->name));
    double real = ag__value_real(call->self), scale = pow(10, (double)precision);
    if (ag__span_is(method, "ceil")) return ag__value_float(ceil(real * scale) / scale + 0.0);
    if (ag__span_is(method, "floor")) return ag__value_float(floor(real * scale) / scale + 0.0);
    if (!ag__span_is(method, "common")) return ag__jinja_refuse(call->jinja, "the way of rounding", method);
    if (ag__value_is_whole(call->self)) return ag__value_integer(call->self.integer);
    size_t start = call->jinja->out.length;
    ag__jinja_write_float(call->jinja, 'f', (int)precision, real);
    ag__builtin_call reading = {call->jinja, .self = ag__jinja_take(call->jinja, start)};
    return read_number(&reading, 0);
}

static ag__value attribute(const ag__builtin_call *call) {
    ag__span name    = ag__builtin_text(call, 0, "");
    bool     is_item = AG__IS(call->self, DICT) && !ag__jinja_method(call->self, name);
    return is_item ? (ag__value){AG__VALUE_UNDEFINED, .text = name}
                   : ag__value_attribute(call->jinja, call->self, name);
}

static const ag__builtin filters[] = {
    {"string", as_string, "", 0},
    {"safe", mark_safe, "", 0},
    {"escape", escape, "", 0},
    {"e", escape, "", 0},
    {"default", or_default, "default_value? boolean?", 0},
    {"d", or_default, "default_value? boolean?", 0},
    {"trim", trim, "chars?", 0},
    {"lower", change_case, "", AG__CASE_LOWER},
    {"upper", change_case, "", AG__CASE_UPPER},
    {"capitalize", change_case, "", AG__CASE_CAPITALIZED},
    {"title", change_case, "", AG__CASE_JINJA_TITLE},
    {"replace", replace, "old new count?", 0},
    {"format", format, "*", 0},
    {"indent", indent, "width? first? blank?", 0},
    {"tojson", to_json, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"int", to_integer, "default? base?", 0},
    {"float", to_float, "default?", 0},
    {"abs", absolute, "", 0},
    {"round", round_number, "precision? method?", 0},
    {"attr", attribute, "name", 0},
    {0},
};

const ag__builtin *ag__jinja_filter(ag__span name) {
    const ag__builtin *filter = ag__builtin_find(filters, name);
    return filter ? filter : ag__jinja_list_filter(name);
}
