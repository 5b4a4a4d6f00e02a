/* Format strings: "{}".format(x), "%s" % x, and dates. */
#include "base/c_locale.h"
#include "text/jinja/builtin.h"

#include <math.h>

/* The common part of both kinds of field: [0][width][.precision]type. */
typedef struct field {
    bool    pads_with_zeros;
    int     align;            /* '<' or '>'; 0 puts numbers right and text left */
    int64_t width, precision; /* -1 where there is none */
    int     type;
} field;

static int peek(ag__span text, size_t at) {
    return at < text.length ? text.data[at] : 0;
}

static int64_t read_count(ag__span text, size_t *at) {
    int64_t count = -1;
    for (; peek(text, *at) >= '0' && peek(text, *at) <= '9' && count < INT32_MAX / 10; ++*at)
        count = 10 * (count < 0 ? 0 : count) + text.data[*at] - '0';
    return count;
}

static field read_field(ag__span text, size_t *at, int align) {
    field f = {.pads_with_zeros = peek(text, *at) == '0', .align = align, .precision = -1};
    f.width = read_count(text, at);
    if (peek(text, *at) == '.') {
        ++*at;
        f.precision = read_count(text, at);
    }
    f.type = peek(text, *at);
    *at += f.type != 0;
    return f;
}

/* False for a field that is not implemented. */
static bool write_field(ag__jinja *jinja, field f, ag__value value) {
    size_t start     = jinja->out.length;
    bool   is_number = ag__value_is_number(value) && f.type != 's' && f.type != 'r';
    bool   is_float  = is_number && (f.type == 'f' || f.type == 'e' || f.type == 'g');
    if ((f.precision >= 0 && !is_float) || (f.pads_with_zeros && (!is_number || f.align == '<')))
        return false;
    if (is_float)
        ag__jinja_write_float(jinja, (char)f.type,
                              f.precision < 0 ? 6 : (int)ag__min((size_t)f.precision, 999),
                              ag__value_real(value));
    else if (f.type == 'r')
        ag__value_write_repr(jinja, value);
    else if (f.type == 's' || (f.type == 0 && (f.width < 0 || !AG__IS(value, BOOLEAN))))
        ag__value_write(jinja, value);
    else if ((f.type == 'd' || f.type == 'i') && is_number && fabs(ag__value_real(value)) < 0x1p63)
        ag__value_write(jinja, ag__value_integer(AG__IS(value, FLOAT) ? (int64_t)value.real : value.integer));
    else
        return false;
    if (f.width <= 0) return true;
    ag__span text    = ag__jinja_take(jinja, start).text;
    int64_t  missing = f.width - (int64_t)ag__span_count(text);
    bool     is_left = f.align ? f.align == '<' : !is_number;
    size_t   n_sign  = f.pads_with_zeros && peek(text, 0) == '-';
    ag__jinja_write(jinja, ag__span_slice(text, 0, is_left ? text.length : n_sign));
    ag__jinja_write_repeated(jinja, ag__span_of(f.pads_with_zeros && !is_left ? "0" : " "), missing);
    ag__jinja_write(jinja, ag__span_from(text, is_left ? text.length : n_sign));
    return true;
}

/* Writes the text up to the next of the `stops`, and returns that place or the text's length. */
static size_t write_literal(ag__jinja *jinja, ag__span text, size_t at, const char *stops) {
    size_t end = at;
    while (end < text.length && !(text.data[end] && strchr(stops, text.data[end])))
        end++;
    ag__jinja_write(jinja, ag__span_slice(text, at, end));
    return jinja->status == AG_OK ? end : text.length;
}

/* `inside` is what stands between the braces: an index or a name, and then perhaps ":" and a field. */
static void write_braces(ag__jinja *jinja, ag__span inside, ag__arguments arguments, size_t *n_unnamed) {
    size_t           colon = ag__min(ag__span_find(inside, 0, ag__span_of(":")), inside.length), at = 0;
    ag__span         name  = ag__span_slice(inside, 0, colon);
    size_t           index = colon == 0 ? (*n_unnamed)++ : (size_t)read_count(name, &at);
    const ag__value *value = at < colon ? ag__dict_find(jinja, arguments.keywords, ag__value_string(name))
                             : index < arguments.positional.count ? &arguments.positional.items[index]
                                                                  : NULL;
    at                     = ag__min(colon + 1, inside.length);
    int   align            = peek(inside, at) == '<' || peek(inside, at) == '>' ? inside.data[at++] : 0;
    field f                = read_field(inside, &at, align);
    if (!value || at < inside.length || (align && f.pads_with_zeros) || !write_field(jinja, f, *value))
        ag__jinja_refuse(jinja, "with these arguments, the format", inside);
}

ag__value ag__value_format(ag__jinja *jinja, ag__span format, ag__arguments arguments) {
    size_t start = jinja->out.length, n_unnamed = 0;
    for (size_t at = 0; (at = write_literal(jinja, format, at, "{}")) < format.length; at++) {
        if (peek(format, at + 1) == format.data[at]) {
            at++;
            ag__jinja_write(jinja, ag__span_slice(format, at, at + 1));
            continue;
        }
        size_t end =
            format.data[at] == '{' ? ag__jinja_find(jinja, format, at, ag__span_of("}"), false) : SIZE_MAX;
        if (end == SIZE_MAX) return ag__jinja_fail(jinja, "a format has a single brace");
        if (ag__jinja_spend(jinja, end - at + AG__JINJA_STEP))
            write_braces(jinja, ag__span_slice(format, at + 1, end), arguments, &n_unnamed);
        at = end;
    }
    return ag__jinja_take(jinja, start);
}

ag__value ag__value_percent(ag__jinja *jinja, ag__span format, ag__value values) {
    ag__value list =
        AG__IS(values, TUPLE) ? values : (ag__value){AG__VALUE_TUPLE, .items = &values, .count = 1};
    size_t start = jinja->out.length, n_used = 0;
    for (size_t at = 0; (at = write_literal(jinja, format, at, "%")) < format.length;) {
        size_t           first = at++;
        const ag__value *value = n_used < list.count ? &list.items[n_used] : NULL;
        size_t           close =
            peek(format, at) == '(' ? ag__jinja_find(jinja, format, at, ag__span_of(")"), false) : SIZE_MAX;
        if (close != SIZE_MAX && AG__IS(values, DICT)) {
            value = ag__dict_find(jinja, values, ag__value_string(ag__span_slice(format, at + 1, close)));
            at    = close + 1;
        }
        int align = peek(format, at) == '-' ? '<' : '>';
        at += align == '<';
        field f = read_field(format, &at, align);
        ag__jinja_spend(jinja, at - first + AG__JINJA_STEP);
        n_used += f.type != '%';
        if (f.type == '%')
            ag__jinja_write_text(jinja, "%");
        else if (!value || !f.type || !write_field(jinja, f, *value))
            ag__jinja_refuse(jinja, "with these arguments, the format", ag__span_slice(format, first, at));
    }
    if (n_used < list.count && !AG__IS(values, DICT))
        ag__jinja_fail(jinja, "a format has more values than fields");
    return ag__jinja_take(jinja, start);
}

/* In the C locale, as Python has it. Its datetime.now() knows no time zone, so %z and %Z are empty. */
ag__value ag__jinja_date(ag__jinja *jinja, ag__span format) {
    enum { FIELD_COST = 64 };
    size_t   start = jinja->out.length;
    locale_t previous;
    if (!ag__jinja_spend(jinja, 4 * FIELD_COST)) return AG__UNDEFINED;
    if (!ag__c_locale_enter(&previous)) {
        jinja->status = AG__NO_MEMORY();
        return AG__UNDEFINED;
    }
    jinja->has_read_date = true;
    for (size_t at = 0; (at = write_literal(jinja, format, at, "%")) < format.length;) {
        bool   is_unpadded  = peek(format, at + 1) == '-';
        size_t end          = ag__min(at + 2 + is_unpadded, format.length);
        char   conversion[] = {'%', (char)peek(format, at + 1 + is_unpadded), '\0'}, text[64] = "";
        if (!conversion[1] || !strchr("aAbBcdDeFHIjmMpRSTuUwWxXyYzZ%", conversion[1]))
            ag__jinja_refuse(jinja, "the date format", ag__span_slice(format, at, end));
        else if (!strchr("zZ", conversion[1]) && ag__jinja_spend(jinja, FIELD_COST))
            strftime(text, sizeof text, conversion, &jinja->now);
        size_t n_padding = is_unpadded ? strspn(text, "0 ") : 0;
        ag__jinja_write_text(jinja, text + n_padding - (n_padding && !text[n_padding]));
        at = end;
    }
    ag__c_locale_leave(previous);
    return ag__jinja_take(jinja, start);
}
