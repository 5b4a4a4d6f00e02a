/* Python's operations on strings, which methods and filters share. They count in characters, not bytes. */
#include "text/jinja/builtin.h"

#include <utf8proc.h>

bool ag__python_is_space(int32_t character) {
    return ag__is_white_space(character) || (character >= 0x1C && character <= 0x1F);
}

/* glibc's memmem is linear, but other systems' may compare the whole needle at each place. So candidates
 * are found by their first byte, and each comparison is paid for. */
size_t ag__jinja_find(ag__jinja *jinja, ag__span text, size_t from, ag__span needle, bool is_backward) {
    if (needle.length == 0) return from;
    if (is_backward) {
        for (text.length = from; text.length >= needle.length; text.length--) {
            size_t shared = ag__span_common_suffix(text, needle);
            if (!ag__jinja_spend(jinja, shared + 1)) break;
            if (shared == needle.length) return text.length - shared;
        }
        return SIZE_MAX;
    }
    while (from < text.length) {
        const char *first  = memchr(text.data + from, needle.data[0], text.length - from);
        size_t      at     = first ? (size_t)(first - text.data) : text.length;
        size_t      shared = ag__span_common_prefix(ag__span_from(text, at), needle);
        if (!ag__jinja_spend(jinja, (at - from) / 8 + shared + 1)) break;
        if (shared == needle.length) return at;
        from = at + 1;
    }
    return SIZE_MAX;
}

/* With a `set`, the characters in it are stripped. Without one, white space is. */
static bool is_stripped(ag__jinja *jinja, ag__span character, const ag__span *set) {
    if (set) return ag__jinja_find(jinja, *set, 0, character, false) != SIZE_MAX;
    return ag__python_is_space(ag__span_next(character, &(size_t){0}));
}

static ag__span strip(ag__jinja *jinja, ag__span text, ag__strip_sides sides, const ag__span *set) {
    while (sides & AG__STRIP_LEFT && text.length > 0) {
        size_t end = 0;
        ag__span_next(text, &end);
        if (!is_stripped(jinja, ag__span_slice(text, 0, end), set)) break;
        text = ag__span_from(text, end);
    }
    while (sides & AG__STRIP_RIGHT && text.length > 0) {
        size_t start = text.length;
        ag__span_previous(text, &start);
        if (!is_stripped(jinja, ag__span_from(text, start), set)) break;
        text.length = start;
    }
    return text;
}

ag__span ag__python_strip(ag__span text, ag__strip_sides sides) {
    return strip(NULL, text, sides, NULL);
}

ag__value ag__value_strip(ag__jinja *jinja, ag__value text, ag__strip_sides sides, ag__value characters) {
    bool has_set = ag__value_is_given(characters);
    if (has_set && !AG__IS(characters, STRING)) return ag__jinja_reject(jinja, "strip", characters);
    if (jinja->status != AG_OK) return text;
    size_t length = text.text.length;
    text.text     = strip(jinja, text.text, sides, has_set ? &characters.text : NULL);
    ag__jinja_spend(jinja, 2 * (length - text.text.length));
    return text;
}

/* A list that grows. Its earlier arrays stay in the arena, which at most doubles the cost. */
static void push(ag__jinja *jinja, ag__value *list, ag__span text) {
    if ((list->count & (list->count - 1)) == 0) {
        ag__value larger = ag__value_collection(jinja, AG__VALUE_LIST, ag__max(2 * list->count, 1));
        if (larger.count && list->count) memcpy(larger.items, list->items, list->count * sizeof *list->items);
        if (larger.count) list->items = larger.items;
    }
    if (jinja->status == AG_OK && list->items) list->items[list->count++] = ag__value_string(text);
}

/* Takes the first or last word off a text that has no white space on that side. */
static ag__span take_word(ag__span *text, bool from_right) {
    ag__span whole = *text;
    size_t   at    = from_right ? whole.length : 0;
    for (size_t next = at; at != (from_right ? 0 : whole.length); at = next)
        if (ag__python_is_space(from_right ? ag__span_previous(whole, &next) : ag__span_next(whole, &next)))
            break;
    *text = from_right ? ag__span_slice(whole, 0, at) : ag__span_from(whole, at);
    return from_right ? ag__span_from(whole, at) : ag__span_slice(whole, 0, at);
}

static void split_words(ag__jinja *jinja, ag__span text, int64_t most, bool from_right, ag__value *list) {
    for (ag__jinja_spend(jinja, 2 * text.length); jinja->status == AG_OK; most -= most > 0) {
        text = ag__python_strip(text, from_right ? AG__STRIP_RIGHT : AG__STRIP_LEFT);
        if (text.length == 0) return;
        push(jinja, list, most == 0 ? text : take_word(&text, from_right));
        if (most == 0) return;
    }
}

static void split_at(ag__jinja *jinja, ag__span text, ag__span separator, int64_t most, bool from_right,
                     ag__value *list) {
    for (; most != 0; most -= most > 0) {
        size_t at = ag__jinja_find(jinja, text, from_right ? text.length : 0, separator, from_right);
        if (at == SIZE_MAX) break;
        ag__span before = ag__span_slice(text, 0, at), after = ag__span_from(text, at + separator.length);
        push(jinja, list, from_right ? after : before);
        text = from_right ? before : after;
    }
    push(jinja, list, text);
}

ag__value ag__value_split(ag__jinja *jinja, ag__span text, ag__value separator, int64_t most,
                          bool from_right) {
    ag__value list = {.kind = AG__VALUE_LIST};
    if (!ag__value_is_given(separator))
        split_words(jinja, text, most, from_right, &list);
    else if (!AG__IS(separator, STRING))
        ag__jinja_reject(jinja, "split", separator);
    else if (separator.text.length == 0)
        ag__jinja_fail(jinja, "\"split\" cannot take an empty separator");
    else
        split_at(jinja, text, separator.text, most, from_right, &list);
    return from_right ? ag__value_slice(jinja, list, (ag__value[]){AG__NONE, AG__NONE, ag__value_integer(-1)})
                      : list;
}

static bool ends_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

ag__value ag__value_split_lines(ag__jinja *jinja, ag__span text, bool keeps_ends) {
    ag__value list  = {.kind = AG__VALUE_LIST};
    size_t    start = 0;
    for (size_t at = 0; at < text.length && ag__jinja_spend(jinja, 2);) {
        size_t end = at;
        if (!ends_line(ag__span_next(text, &at))) continue;
        at += ag__span_starts_with(ag__span_from(text, end), ag__span_of("\r\n"));
        push(jinja, &list, ag__span_slice(text, start, keeps_ends ? at : end));
        start = at;
    }
    if (start < text.length) push(jinja, &list, ag__span_from(text, start));
    return list;
}

/* An empty `old` is found before each character, and at the end. */
ag__value ag__value_replace(ag__jinja *jinja, ag__span text, ag__span old, ag__span replacement,
                            int64_t most) {
    size_t start = jinja->out.length, done = 0;
    for (size_t from = 0; most != 0 && jinja->status == AG_OK; most -= most > 0) {
        size_t at = ag__jinja_find(jinja, text, from, old, false);
        if (at == SIZE_MAX) break;
        ag__jinja_write(jinja, ag__span_slice(text, done, at));
        ag__jinja_write(jinja, replacement);
        from = done = at + old.length;
        if (from == text.length) break;
        if (old.length == 0) ag__span_next(text, &from);
    }
    if (done == 0 && jinja->out.length == start) return ag__value_string(text);
    ag__jinja_write(jinja, ag__span_from(text, done));
    return ag__jinja_take(jinja, start);
}

static bool is_cased(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* A few small letters have no capital of their own, and become several, as their case folding spells out. */
static void write_capital(ag__jinja *jinja, int32_t character, bool is_title) {
    int32_t          parts[4] = {character};
    utf8proc_ssize_t count    = 1;
    if (character >= 0x80 && utf8proc_category(character) == UTF8PROC_CATEGORY_LL)
        count = utf8proc_decompose_char(character, parts, 4, UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > 4) {
        count    = 1;
        parts[0] = character;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++)
        ag__jinja_write_character(jinja, !is_title ? utf8proc_toupper(parts[i])
                                         : i == 0  ? utf8proc_totitle(parts[i])
                                                   : parts[i]);
}

static void write_small(ag__jinja *jinja, int32_t character, bool ends_word) {
    enum { DOTTED_CAPITAL_I = 0x130, CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };
    if (character == DOTTED_CAPITAL_I)
        ag__jinja_write_text(jinja, "i\xCC\x87");
    else
        ag__jinja_write_character(
            jinja, character == CAPITAL_SIGMA && ends_word ? FINAL_SIGMA : utf8proc_tolower(character));
}

ag__value ag__value_change_case(ag__jinja *jinja, ag__value value, ag__letter_case letter_case) {
    ag__span text     = value.text;
    size_t   start    = jinja->out.length;
    int32_t  previous = ' ';
    for (size_t at = 0; at < text.length && jinja->status == AG_OK;) {
        bool    is_first  = at == 0;
        int32_t character = ag__span_next(text, &at);
        int32_t following = at < text.length ? ag__span_next(text, &(size_t){at}) : ' ';
        bool    follows_break =
            ag__python_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
        if (letter_case == AG__CASE_UPPER || (letter_case == AG__CASE_JINJA_TITLE && follows_break))
            write_capital(jinja, character, false);
        else if ((letter_case == AG__CASE_CAPITALIZED && is_first) ||
                 (letter_case == AG__CASE_TITLE && !is_cased(previous)))
            write_capital(jinja, character, true);
        else
            write_small(jinja, character, is_cased(previous) && !is_cased(following));
        previous = character;
    }
    value.text = ag__jinja_take(jinja, start).text;
    return value;
}

bool ag__value_has_case(ag__jinja *jinja, ag__span text, ag__letter_case letter_case) {
    utf8proc_category_t wanted = letter_case == AG__CASE_LOWER ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
    bool                has_letter = false;
    for (size_t at = 0; at < text.length && ag__jinja_spend(jinja, 2);) {
        int32_t character = ag__span_next(text, &at);
        if (!is_cased(character)) continue;
        if (utf8proc_category(character) != wanted) return false;
        has_letter = true;
    }
    return has_letter;
}
