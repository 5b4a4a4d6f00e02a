/* Borrowed runs of bytes, and the UTF-8 in them. */
#ifndef AG_TEXT_SPAN_H
#define AG_TEXT_SPAN_H

#include "base/string.h"

#include <string.h>

typedef struct ag__span {
    const char *data;
    size_t      length;
} ag__span;

#define AG__REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

static inline ag__span ag__span_of(const char *text) {
    return (ag__span){text, strlen(text)};
}

static inline ag__span ag__span_of_string(const ag__string *string) {
    return (ag__span){string->data ? string->data : "", string->length};
}

static inline ag__span ag__span_slice(ag__span span, size_t start, size_t end) {
    return (ag__span){span.data + start, end - start};
}

static inline ag__span ag__span_from(ag__span span, size_t start) {
    return ag__span_slice(span, start, span.length);
}

static inline bool ag__span_starts_with(ag__span span, ag__span prefix) {
    return span.length >= prefix.length && memcmp(span.data, prefix.data, prefix.length) == 0;
}

static inline bool ag__span_ends_with(ag__span span, ag__span suffix) {
    return span.length >= suffix.length &&
           memcmp(span.data + span.length - suffix.length, suffix.data, suffix.length) == 0;
}

static inline bool ag__span_equal(ag__span a, ag__span b) {
    return a.length == b.length && ag__span_starts_with(a, b);
}

static inline bool ag__span_is(ag__span span, const char *text) {
    return ag__span_equal(span, ag__span_of(text));
}

static inline void ag__span_append(ag__string *string, ag__span span) {
    ag__string_append(string, span.data, span.length);
}

/* Where `needle` first starts at or after `from`, or SIZE_MAX. */
size_t ag__span_find(ag__span span, size_t from, ag__span needle);
/* The same for the last place, anywhere in `span`. */
size_t ag__span_find_last(ag__span span, ag__span needle);
/* The lengths in bytes of what two spans share at their starts, and at their ends. */
size_t ag__span_common_prefix(ag__span a, ag__span b);
size_t ag__span_common_suffix(ag__span a, ag__span b);
/* Appends `span` with each `old`, which is not empty, replaced. */
void ag__span_replace(ag__string *string, ag__span span, ag__span old, ag__span replacement);

/* The character at *at, which moves past it; -1 for a byte that starts none. */
int32_t ag__span_next(ag__span span, size_t *at);
/* The character that ends at *at, which moves to its start. */
int32_t ag__span_previous(ag__span span, size_t *at);
size_t  ag__span_count(ag__span span); /* of characters */
/* Unicode's White_Space property. */
bool ag__is_white_space(int32_t character);
bool ag__is_letter(int32_t character);

void ag__append_character(ag__string *string, int32_t character);
/* Appends `bytes` with U+FFFD for each maximal invalid sequence, and returns how many it took. Unless
 * `is_last`, a tail that more bytes could complete is left. */
size_t ag__append_repaired(ag__string *string, ag__span bytes, bool is_last);

#endif
