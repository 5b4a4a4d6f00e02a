#include "base/string.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lengthens the string by `length` bytes and returns them, or NULL. */
static char *extend(ag__string *string, size_t length) {
    size_t needed = ag__size_add(string->length + 1, length);
    if (string->failed || !ag__grow(&string->data, &string->capacity, needed, 1)) {
        string->failed = true;
        return NULL;
    }
    string->length += length;
    return string->data + string->length - length;
}

void ag__string_append(ag__string *string, const void *bytes, size_t length) {
    char *room = extend(string, length);
    if (room && length) memcpy(room, bytes, length);
}

static void append_formatted(ag__string *string, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (length < 0) string->failed = true;
    char *room = extend(string, (size_t)length);
    if (room) vsnprintf(room, (size_t)length + 1, format, arguments);
}

void ag__string_printf(ag__string *string, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_formatted(string, format, arguments);
    va_end(arguments);
}

ag_status ag__string_finish(ag__string *string, char **out) {
    bool whole = extend(string, 0) != NULL;
    if (!whole) free(string->data);
    *out    = whole ? string->data : NULL;
    *string = (ag__string){0};
    return whole ? AG_OK : AG__NO_MEMORY();
}

char *ag__format(const char *format, ...) {
    ag__string string = {0};
    va_list    arguments;
    va_start(arguments, format);
    append_formatted(&string, format, arguments);
    va_end(arguments);
    char *text;
    ag__string_finish(&string, &text);
    return text;
}
