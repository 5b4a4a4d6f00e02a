/* The methods of strings, dicts and lists.
 *
 * The tables name every method that Python has, since "schema.items" is the method even where the dict has
 * such a key, and "is defined" finds it. A row with no parameters is one that changes its object, which the
 * sandbox hides. */
#include "text/jinja/render.h"

#include <utf8proc.h>

static ag__value strip(const ag__builtin_call *call) {
    return ag__value_strip(call->jinja, call->self, (ag__strip_sides)call->variant, call->values[0]);
}

static ag__value change_case(const ag__builtin_call *call) {
    return ag__value_change_case(call->jinja, call->self, (ag__letter_case)call->variant);
}

static ag__value has_case(const ag__builtin_call *call) {
    return ag__value_boolean(
        ag__value_has_case(call->jinja, call->self.text, (ag__letter_case)call->variant));
}

/* The text of a method that would have to escape its arguments or mark its results, if the text were markup.
 */
static ag__span plain_text(const ag__builtin_call *call) {
    if (call->self.is_markup)
        ag__jinja_refuse(call->jinja, "on a string marked safe,", ag__span_of(call->name));
    return call->self.text;
}

static ag__value split(const ag__builtin_call *call) {
    return ag__value_split(call->jinja, plain_text(call), call->values[0], ag__builtin_integer(call, 1, -1),
                           call->variant);
}

static ag__value split_lines(const ag__builtin_call *call) {
    return ag__value_split_lines(call->jinja, plain_text(call), ag__value_is_true(call->values[0]));
}

static ag__value partition(const ag__builtin_call *call) {
    ag__value separator = ag__value_string(ag__builtin_text(call, 0, "")), nothing = ag__value_text("");
    ag__value parts  = ag__value_split(call->jinja, plain_text(call), separator, 1, call->variant);
    ag__value result = ag__value_collection(call->jinja, AG__VALUE_TUPLE, 3);
    if (result.count == 0) return result;
    bool is_found   = parts.count == 2;
    result.items[0] = is_found || !call->variant ? parts.items[0] : nothing;
    result.items[1] = is_found ? separator : nothing;
    result.items[2] = is_found || call->variant ? parts.items[is_found] : nothing;
    return result;
}

static ag__value replace(const ag__builtin_call *call) {
    ag__span old = ag__builtin_text(call, 0, ""), replacement = ag__builtin_text(call, 1, "");
    return ag__value_replace(call->jinja, plain_text(call), old, replacement,
                             ag__builtin_integer(call, 2, -1));
}

static ag__value format(const ag__builtin_call *call) {
    return ag__value_format(call->jinja, plain_text(call), call->given);
}

static ag__value join(const ag__builtin_call *call) {
    ag__span  separator = plain_text(call);
    ag__value list      = ag__value_items(call->jinja, call->values[0]);
    size_t    start     = call->jinja->out.length;
    for (size_t i = 0; i < list.count && call->jinja->status == AG_OK; i++) {
        if (i > 0) ag__jinja_write(call->jinja, separator);
        if (!AG__IS(list.items[i], STRING)) ag__jinja_reject(call->jinja, call->name, list.items[i]);
        ag__value_write(call->jinja, list.items[i]);
    }
    return ag__jinja_take(call->jinja, start);
}

/* The part of the text between the optional arguments "start" and "end", which come second and third. */
static ag__span searched_part(const ag__builtin_call *call) {
    ag__value bounds[3] = {AG__NONE, AG__NONE, AG__NONE};
    for (size_t i = 0; i < 2; i++)
        if (ag__value_is_given(call->values[i + 1])) bounds[i] = call->values[i + 1];
    ag__value part = ag__value_slice(call->jinja, call->self, bounds);
    return AG__IS(part, STRING) ? part.text : call->self.text;
}

static bool has_affix(const ag__builtin_call *call, ag__span text, ag__value affix) {
    if (!AG__IS(affix, STRING)) ag__jinja_reject(call->jinja, call->name, affix);
    return call->jinja->status == AG_OK && ag__jinja_spend(call->jinja, affix.text.length / 8 + 1) &&
           (call->variant ? ag__span_ends_with(text, affix.text) : ag__span_starts_with(text, affix.text));
}

static ag__value has_any_affix(const ag__builtin_call *call) {
    ag__span  text    = searched_part(call);
    ag__value affixes = call->values[0];
    if (!AG__IS(affixes, TUPLE)) return ag__value_boolean(has_affix(call, text, affixes));
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(call, text, affixes.items[i])) return ag__value_boolean(true);
    return ag__value_boolean(false);
}

static ag__value remove_affix(const ag__builtin_call *call) {
    ag__value result = call->self;
    if (!has_affix(call, result.text, call->values[0])) return result;
    result.text.length -= call->values[0].text.length;
    if (!call->variant) result.text.data += call->values[0].text.length;
    return result;
}

enum { BACKWARD = 1, MUST_FIND = 2 };

static ag__value find(const ag__builtin_call *call) {
    ag__span part = searched_part(call), text = call->self.text;
    bool     is_backward = call->variant & BACKWARD;
    size_t   at          = ag__jinja_find(call->jinja, part, is_backward ? part.length : 0,
                                          ag__builtin_text(call, 0, ""), is_backward);
    if (at == SIZE_MAX)
        return call->variant & MUST_FIND ? ag__jinja_fail(call->jinja, "\"%s\" finds nothing", call->name)
                                         : ag__value_integer(-1);
    text.length = (size_t)(part.data - text.data) + at;
    return ag__value_integer(ag__jinja_spend(call->jinja, text.length) ? (int64_t)ag__span_count(text) : 0);
}

static ag__value count_in_string(const ag__builtin_call *call) {
    ag__span part = searched_part(call), needle = ag__builtin_text(call, 0, "");
    int64_t  count = 0;
    if (needle.length == 0 && ag__jinja_spend(call->jinja, part.length))
        return ag__value_integer((int64_t)ag__span_count(part) + 1);
    for (size_t at = 0;
         needle.length && (at = ag__jinja_find(call->jinja, part, at, needle, false)) != SIZE_MAX;
         at += needle.length)
        count++;
    return ag__value_integer(count);
}

enum { LETTERS = 1, DIGITS = 2, OTHER_NUMBERS = 4, SPACES = 8 };

static int class_of(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) return LETTERS;
    if (category == UTF8PROC_CATEGORY_ND) return DIGITS;
    if (category == UTF8PROC_CATEGORY_NL || category == UTF8PROC_CATEGORY_NO) return OTHER_NUMBERS;
    return ag__python_is_space(character) ? SPACES : 0;
}

static ag__value is_all_of(const ag__builtin_call *call) {
    ag__span text = call->self.text;
    for (size_t at = 0; at < text.length && ag__jinja_spend(call->jinja, 2);) {
        int found = class_of(ag__span_next(text, &at));
        if (found == OTHER_NUMBERS &&
            strcmp(call->name, "isdigit") == 0) /* utf8proc cannot tell which count */
            return ag__jinja_refuse(call->jinja, "on a number that is not a decimal digit,",
                                    ag__span_of(call->name));
        if (!(found & call->variant)) return ag__value_boolean(false);
    }
    return ag__value_boolean(text.length > 0);
}

enum { ALIGN_LEFT, ALIGN_RIGHT, ALIGN_CENTER, FILL_WITH_ZEROS };

static ag__value pad(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    ag__span   text  = plain_text(call),
             fill    = ag__builtin_text(call, 1, call->variant == FILL_WITH_ZEROS ? "0" : " ");
    int64_t width    = ag__builtin_integer(call, 0, 0);
    if (!ag__jinja_spend(jinja, text.length + fill.length) || width <= 0) return call->self;
    if (ag__span_count(fill) != 1)
        return ag__jinja_fail(jinja, "\"%s\" fills with one character", call->name);
    int64_t missing = width - (int64_t)ag__span_count(text);
    int64_t before  = call->variant == ALIGN_LEFT     ? 0
                      : call->variant == ALIGN_CENTER ? missing / 2 + (missing & width & 1)
                                                      : missing;
    if (missing <= 0) return call->self;
    size_t start = jinja->out.length;
    size_t n_sign =
        call->variant == FILL_WITH_ZEROS && text.length && (*text.data == '-' || *text.data == '+');
    ag__jinja_write(jinja, ag__span_slice(text, 0, n_sign));
    ag__jinja_write_repeated(jinja, fill, before);
    ag__jinja_write(jinja, ag__span_from(text, n_sign));
    ag__jinja_write_repeated(jinja, fill, missing - before);
    return ag__jinja_take(jinja, start);
}

#define MISSING(name) \
    { name, NULL, "*", 0 }
#define HIDDEN(name) \
    { name, NULL, NULL, 0 }

static const ag__builtin string_methods[] = {
    {"strip", strip, "chars?", AG__STRIP_BOTH},
    {"lstrip", strip, "chars?", AG__STRIP_LEFT},
    {"rstrip", strip, "chars?", AG__STRIP_RIGHT},
    {"split", split, "sep? maxsplit?", false},
    {"rsplit", split, "sep? maxsplit?", true},
    {"splitlines", split_lines, "keepends?", 0},
    {"partition", partition, "sep", false},
    {"rpartition", partition, "sep", true},
    {"startswith", has_any_affix, "prefix start? end?", false},
    {"endswith", has_any_affix, "suffix start? end?", true},
    {"removeprefix", remove_affix, "prefix", false},
    {"removesuffix", remove_affix, "suffix", true},
    {"replace", replace, "old new count?", 0},
    {"format", format, "*", 0},
    {"join", join, "iterable", 0},
    {"find", find, "sub start? end?", 0},
    {"rfind", find, "sub start? end?", BACKWARD},
    {"index", find, "sub start? end?", MUST_FIND},
    {"rindex", find, "sub start? end?", BACKWARD | MUST_FIND},
    {"count", count_in_string, "sub start? end?", 0},
    {"lower", change_case, "", AG__CASE_LOWER},
    {"upper", change_case, "", AG__CASE_UPPER},
    {"capitalize", change_case, "", AG__CASE_CAPITALIZED},
    {"title", change_case, "", AG__CASE_TITLE},
    {"islower", has_case, "", AG__CASE_LOWER},
    {"isupper", has_case, "", AG__CASE_UPPER},
    {"isalpha", is_all_of, "", LETTERS},
    {"isdigit", is_all_of, "", DIGITS},
    {"isdecimal", is_all_of, "", DIGITS},
    {"isalnum", is_all_of, "", LETTERS | DIGITS | OTHER_NUMBERS},
    {"isspace", is_all_of, "", SPACES},
    {"ljust", pad, "width fillchar?", ALIGN_LEFT},
    {"rjust", pad, "width fillchar?", ALIGN_RIGHT},
    {"center", pad, "width fillchar?", ALIGN_CENTER},
    {"zfill", pad, "width", FILL_WITH_ZEROS},
    MISSING("casefold"),
    MISSING("encode"),
    MISSING("expandtabs"),
    MISSING("format_map"),
    MISSING("isascii"),
    MISSING("isidentifier"),
    MISSING("isnumeric"),
    MISSING("isprintable"),
    MISSING("istitle"),
    MISSING("maketrans"),
    MISSING("swapcase"),
    MISSING("translate"),
    {0},
};

static ag__value get(const ag__builtin_call *call) {
    const ag__value *found = ag__dict_find(call->jinja, call->self, call->values[0]);
    return found ? *found : AG__IS(call->values[1], ABSENT) ? AG__NONE : call->values[1];
}

static ag__value view(const ag__builtin_call *call) {
    ag__value list = ag__dict_list(call->jinja, call->self, (ag__dict_part)call->variant);
    list.kind      = AG__VALUE_VIEW;
    return list;
}

/* Nothing can change a dict or a list, so it is its own copy. */
static ag__value copy(const ag__builtin_call *call) {
    return call->self;
}

static const ag__builtin dict_methods[] = {
    {"get", get, "key default?", 0},
    {"items", view, "", AG__DICT_ITEMS},
    {"keys", view, "", AG__DICT_KEYS},
    {"values", view, "", AG__DICT_VALUES},
    {"copy", copy, "", 0},
    MISSING("fromkeys"),
    HIDDEN("clear"),
    HIDDEN("pop"),
    HIDDEN("popitem"),
    HIDDEN("setdefault"),
    HIDDEN("update"),
    {0},
};

static ag__value search_list(const ag__builtin_call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count && call->jinja->status == AG_OK; i++) {
        if (!ag__value_equal(call->jinja, call->self.items[i], call->values[0])) continue;
        if (call->variant == MUST_FIND) return ag__value_integer((int64_t)i);
        count++;
    }
    return call->variant == MUST_FIND ? ag__jinja_fail(call->jinja, "\"index\" finds nothing")
                                      : ag__value_integer(count);
}

static const ag__builtin list_methods[] = {
    {"index", search_list, "value", MUST_FIND},
    {"count", search_list, "value", 0},
    {"copy", copy, "", 0},
    HIDDEN("append"),
    HIDDEN("clear"),
    HIDDEN("extend"),
    HIDDEN("insert"),
    HIDDEN("pop"),
    HIDDEN("remove"),
    HIDDEN("reverse"),
    HIDDEN("sort"),
    {0},
};

const ag__builtin *ag__jinja_method(ag__value object, ag__span name) {
    if (AG__IS(object, DICT)) return ag__builtin_find(dict_methods, name);
    if (AG__IS(object, STRING)) return ag__builtin_find(string_methods, name);
    if (AG__IS(object, LOOP)) return ag__builtin_find(ag__loop_methods, name);
    return ag__value_is_indexed(object) ? ag__builtin_find(list_methods, name) : NULL;
}
