/* Values as text, exactly as Python's str, repr and json.dumps write them. */
#include "base/c_locale.h"
#include "text/jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { FLOAT_COST = 2048, MAX_PRECISION = 100 };

void ag__jinja_write_float(ag__jinja *jinja, char conversion, int precision, double real) {
    char     digits[320 + MAX_PRECISION];
    locale_t previous;
    if (precision > MAX_PRECISION) ag__jinja_refuse(jinja, "a precision above", ag__span_of("100"));
    if (!ag__jinja_spend(jinja, FLOAT_COST)) return;
    if (!ag__c_locale_enter(&previous)) {
        jinja->status = AG__NO_MEMORY();
        return;
    }
    for (int tried = precision < 0 ? 0 : precision; tried <= MAX_PRECISION; tried++) {
        snprintf(digits, sizeof digits,
                 conversion == 'e'   ? "%.*e"
                 : conversion == 'f' ? "%.*f"
                                     : "%.*g",
                 tried, real);
        if (precision >= 0 || !isfinite(real) || strtod(digits, NULL) == real) break;
    }
    ag__c_locale_leave(previous);
    ag__jinja_write_text(jinja, isnan(real) ? "nan" : digits);
}

/* The fewest digits that read back as the same number, with an exponent outside 1e-4 to 1e16. */
static void write_shortest(ag__jinja *jinja, double real) {
    size_t start    = jinja->out.length;
    bool   is_plain = real == 0 || (fabs(real) >= 1e-4 && fabs(real) < 1e16);
    ag__jinja_write_float(jinja, is_plain ? 'f' : 'e', -1, real);
    if (is_plain && jinja->status == AG_OK &&
        !memchr(jinja->out.data + start, '.', jinja->out.length - start))
        ag__jinja_write_text(jinja, ".0");
}

static void write_hex(ag__jinja *jinja, char letter, int n_digits, int32_t character) {
    char escape[16];
    snprintf(escape, sizeof escape, "\\%c%0*x", letter, n_digits, (unsigned)character);
    ag__jinja_write_text(jinja, escape);
}

static bool is_printable(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

typedef enum quoting { AS_PYTHON, AS_JSON, AS_ASCII_JSON } quoting;

static void write_escape(ag__jinja *jinja, int32_t character, quoting style) {
    static const char meanings[] = "\\\"'\n\r\t\b\f", letters[] = "\\\"'nrtbf";
    const char *found = character < 0x80 ? memchr(meanings, character, style == AS_PYTHON ? 6 : 8) : NULL;
    if (found) {
        ag__jinja_write(jinja, (ag__span){(char[]){'\\', letters[found - meanings]}, 2});
    } else if (style == AS_PYTHON && (character < 0x100 || character > 0xFFFF)) {
        write_hex(jinja, character < 0x100 ? 'x' : 'U', character < 0x100 ? 2 : 8, character);
    } else if (character > 0xFFFF) {
        write_hex(jinja, 'u', 4, 0xD800 + ((character - 0x10000) >> 10));
        write_hex(jinja, 'u', 4, 0xDC00 + (character & 0x3FF));
    } else {
        write_hex(jinja, 'u', 4, character);
    }
}

static void write_quoted(ag__jinja *jinja, ag__span text, quoting style) {
    if (!ag__jinja_spend(jinja, text.length)) return;
    bool        prefers_single = !memchr(text.data, '\'', text.length) || memchr(text.data, '"', text.length);
    const char *quote          = style == AS_PYTHON && prefers_single ? "'" : "\"";
    size_t      done           = 0;
    ag__jinja_write_text(jinja, quote);
    for (size_t at = 0; at < text.length && jinja->status == AG_OK;) {
        size_t  start     = at;
        int32_t character = ag__span_next(text, &at);
        if (character < 0) character = 0xFFFD;
        bool is_plain =
            character >= ' ' && character != '\\' && character != *quote &&
            (character < 0x7F || style == AS_JSON || (style == AS_PYTHON && is_printable(character)));
        if (is_plain) continue;
        ag__jinja_write(jinja, ag__span_slice(text, done, start));
        write_escape(jinja, character, style);
        done = at;
    }
    ag__jinja_write(jinja, ag__span_from(text, done));
    ag__jinja_write_text(jinja, quote);
}

static void write_collection(ag__jinja *jinja, ag__value value, const char *brackets) {
    if (!ag__jinja_descend(jinja)) return;
    bool is_dict = AG__IS(value, DICT);
    ag__jinja_write(jinja, (ag__span){brackets, 1});
    for (size_t i = 0; i < (is_dict ? 2 : 1) * value.count && jinja->status == AG_OK; i++) {
        if (i > 0) ag__jinja_write_text(jinja, is_dict && i % 2 ? ": " : ", ");
        ag__value_write_repr(jinja, value.items[i]);
    }
    if (AG__IS(value, TUPLE) && value.count == 1) ag__jinja_write_text(jinja, ",");
    ag__jinja_write_text(jinja, brackets + 1);
    jinja->depth--;
}

void ag__value_write(ag__jinja *jinja, ag__value value) {
    char digits[24];
    switch (value.kind) {
    case AG__VALUE_UNDEFINED: break;
    case AG__VALUE_NONE: ag__jinja_write_text(jinja, "None"); break;
    case AG__VALUE_BOOLEAN: ag__jinja_write_text(jinja, value.integer ? "True" : "False"); break;
    case AG__VALUE_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        if (ag__jinja_spend(jinja, 2 * AG__JINJA_STEP)) ag__jinja_write_text(jinja, digits);
        break;
    case AG__VALUE_FLOAT: write_shortest(jinja, value.real); break;
    case AG__VALUE_BIG_INTEGER:
    case AG__VALUE_STRING: ag__jinja_write(jinja, value.text); break;
    case AG__VALUE_LIST: write_collection(jinja, value, "[]"); break;
    case AG__VALUE_TUPLE: write_collection(jinja, value, "()"); break;
    case AG__VALUE_DICT: write_collection(jinja, value, "{}"); break;
    default: ag__jinja_refuse(jinja, "printing", ag__span_of(ag__value_kind_name(value)));
    }
}

void ag__value_write_repr(ag__jinja *jinja, ag__value value) {
    if (!AG__IS(value, STRING)) {
        ag__value_write(jinja, AG__IS(value, UNDEFINED) ? ag__value_text("Undefined") : value);
        return;
    }
    if (value.is_markup) ag__jinja_write_text(jinja, "Markup(");
    write_quoted(jinja, value.text, AS_PYTHON);
    if (value.is_markup) ag__jinja_write_text(jinja, ")");
}

ag__value ag__value_to_string(ag__jinja *jinja, ag__value value) {
    if (AG__IS(value, STRING)) return value;
    size_t start = jinja->out.length;
    ag__value_write(jinja, value);
    return ag__jinja_take(jinja, start);
}

ag__value ag__value_escape(ag__jinja *jinja, ag__value value) {
    static const char        special[]  = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    value                               = ag__value_to_string(jinja, value);
    if (value.is_markup) return value;
    size_t start = jinja->out.length;
    for (size_t i = 0; i < value.text.length && jinja->status == AG_OK; i++) {
        const char *found = memchr(special, value.text.data[i], sizeof special - 1);
        ag__jinja_write(jinja, found ? ag__span_of(entities[found - special])
                                     : ag__span_slice(value.text, i, i + 1));
    }
    return (ag__value){AG__VALUE_STRING, true, .text = ag__jinja_take(jinja, start).text};
}

static void write_json(ag__jinja *jinja, ag__value value, const ag__json_style *style, int64_t level);

static void write_line_break(ag__jinja *jinja, const ag__json_style *style, int64_t level) {
    if (!style->indent.data) return;
    ag__jinja_write_text(jinja, "\n");
    ag__jinja_write_repeated(jinja, style->indent, level);
}

static void write_json_pair(ag__jinja *jinja, const ag__value pair[2], const ag__json_style *style,
                            int64_t level) {
    if (pair[0].kind > AG__VALUE_STRING) ag__jinja_reject(jinja, "tojson", pair[0]);
    const char *quote = AG__IS(pair[0], STRING) ? "" : "\"";
    ag__jinja_write_text(jinja, quote);
    write_json(jinja, pair[0], style, level);
    ag__jinja_write_text(jinja, quote);
    ag__jinja_write(jinja, style->key_separator);
    write_json(jinja, pair[1], style, level);
}

static void write_json_collection(ag__jinja *jinja, ag__value value, const ag__json_style *style,
                                  int64_t level) {
    if (!ag__jinja_descend(jinja)) return;
    bool      is_dict = AG__IS(value, DICT);
    ag__value list    = is_dict ? ag__dict_list(jinja, value, AG__DICT_ITEMS) : value;
    if (is_dict && style->sorts_keys)
        list = ag__value_sort(jinja, list, ag__dict_list(jinja, value, AG__DICT_KEYS), false);
    ag__jinja_write_text(jinja, is_dict ? "{" : "[");
    for (size_t i = 0; i < list.count && jinja->status == AG_OK; i++) {
        if (i > 0) ag__jinja_write(jinja, style->item_separator);
        write_line_break(jinja, style, level + 1);
        if (is_dict)
            write_json_pair(jinja, list.items[i].items, style, level + 1);
        else
            write_json(jinja, list.items[i], style, level + 1);
    }
    if (list.count > 0) write_line_break(jinja, style, level);
    ag__jinja_write_text(jinja, is_dict ? "}" : "]");
    jinja->depth--;
}

static void write_json(ag__jinja *jinja, ag__value value, const ag__json_style *style, int64_t level) {
    if (AG__IS(value, STRING))
        write_quoted(jinja, value.text, style->is_ascii ? AS_ASCII_JSON : AS_JSON);
    else if (AG__IS(value, NONE) || AG__IS(value, BOOLEAN))
        ag__jinja_write_text(jinja, AG__IS(value, NONE) ? "null" : value.integer ? "true" : "false");
    else if (AG__IS(value, FLOAT) && !isfinite(value.real))
        ag__jinja_write_text(jinja, isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    else if (ag__value_is_number(value) || AG__IS(value, BIG_INTEGER))
        ag__value_write(jinja, value);
    else if (AG__IS(value, LIST) || AG__IS(value, TUPLE) || AG__IS(value, DICT))
        write_json_collection(jinja, value, style, level);
    else
        ag__jinja_reject(jinja, "tojson", value);
}

ag__value ag__value_to_json(ag__jinja *jinja, ag__value value, ag__json_style style) {
    size_t start = jinja->out.length;
    write_json(jinja, value, &style, 0);
    return ag__jinja_take(jinja, start);
}
