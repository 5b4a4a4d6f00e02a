#include "text/span.h"

#include <utf8proc.h>

size_t ag__span_find(ag__span span, size_t from, ag__span needle) {
    if (needle.length == 0) return from;
    const char *found = memmem(span.data + from, span.length - from, needle.data, needle.length);
    return found ? (size_t)(found - span.data) : SIZE_MAX;
}

size_t ag__span_find_last(ag__span span, ag__span needle) {
    for (; span.length >= needle.length; span.length--)
        if (ag__span_ends_with(span, needle)) return span.length - needle.length;
    return SIZE_MAX;
}

size_t ag__span_common_prefix(ag__span a, ag__span b) {
    size_t length = 0;
    while (length < a.length && length < b.length && a.data[length] == b.data[length])
        length++;
    return length;
}

size_t ag__span_common_suffix(ag__span a, ag__span b) {
    size_t length = 0;
    while (length < a.length && length < b.length &&
           a.data[a.length - 1 - length] == b.data[b.length - 1 - length])
        length++;
    return length;
}

void ag__span_replace(ag__string *string, ag__span span, ag__span old, ag__span replacement) {
    size_t done = 0;
    for (size_t at; (at = ag__span_find(span, done, old)) != SIZE_MAX; done = at + old.length) {
        ag__span_append(string, ag__span_slice(span, done, at));
        ag__span_append(string, replacement);
    }
    ag__span_append(string, ag__span_slice(span, done, span.length));
}

/* How many of the first bytes belong to one well-formed sequence, and how many it needs (Unicode, table 3-7).
 */
static size_t well_formed_prefix(const unsigned char *bytes, size_t length, size_t *needed) {
    unsigned lead = bytes[0];
    *needed       = lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if ((lead >= 0x80 && lead < 0xC2) || lead > 0xF4) return 0;
    unsigned low  = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t   n    = 1;
    for (; n < *needed && n < length && bytes[n] >= low && bytes[n] <= high; n++) {
        low  = 0x80;
        high = 0xBF;
    }
    return n;
}

int32_t ag__span_next(ag__span span, size_t *at) {
    const unsigned char *bytes = (const unsigned char *)span.data + *at;
    int32_t              character;
    utf8proc_ssize_t     length = utf8proc_iterate(bytes, (utf8proc_ssize_t)(span.length - *at), &character);
    *at += length > 0 ? (size_t)length : 1;
    return length > 0 ? character : -1;
}

int32_t ag__span_previous(ag__span span, size_t *at) {
    size_t end = (*at)--;
    while (*at > 0 && end - *at < 4 && (span.data[*at] & 0xC0) == 0x80)
        --*at;
    size_t start = *at;
    return ag__span_next(span, &start);
}

size_t ag__span_count(ag__span span) {
    size_t count = 0;
    for (size_t at = 0; at < span.length; count++)
        ag__span_next(span, &at);
    return count;
}

bool ag__is_white_space(int32_t character) {
    if (character < 0xA0) return character == ' ' || character == 0x85 || (character >= 9 && character <= 13);
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool ag__is_letter(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

void ag__append_character(ag__string *string, int32_t character) {
    unsigned char bytes[4];
    ag__string_append(string, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

size_t ag__append_repaired(ag__string *string, ag__span bytes, bool is_last) {
    size_t at = 0;
    while (at < bytes.length) {
        size_t needed, left = bytes.length - at;
        size_t good = well_formed_prefix((const unsigned char *)bytes.data + at, left, &needed);
        if (good < needed && good == left && !is_last) break;
        ag__span_append(string, good == needed ? ag__span_slice(bytes, at, at + good)
                                               : ag__span_of(AG__REPLACEMENT_CHARACTER));
        at += good ? good : 1;
    }
    return at;
}
