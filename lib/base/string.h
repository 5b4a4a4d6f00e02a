/* Text that grows. Running out of memory is sticky, so a writer checks once, at the end. */
#ifndef AG_BASE_STRING_H
#define AG_BASE_STRING_H

#include "base/error.h"

#include <stdbool.h>

/* Zeroed is empty; free(string.data) ends it. */
typedef struct ag__string {
    char  *data; /* NUL-terminated once anything has been appended */
    size_t length, capacity;
    bool   failed;
} ag__string;

void ag__string_append(ag__string *string, const void *bytes, size_t length);
/* %f, %g and %a follow the host program's locale: keep them out of text that a program reads. */
void ag__string_printf(ag__string *string, const char *format, ...) AG__PRINTF(2);
/* Hands the text over to *out, to be freed with free(), and leaves the string empty. */
ag_status ag__string_finish(ag__string *string, char **out);

/* A newly allocated string, or NULL when memory runs out. */
char *ag__format(const char *format, ...) AG__PRINTF(1);

#endif
