/* Structs that start with `size`, and so may come from a program built against another release. */
#ifndef AG_BASE_OPTIONS_H
#define AG_BASE_OPTIONS_H

#include <anegrad/base.h>

/* Copies the caller's struct, which may be NULL, into our zeroed one. A larger struct is accepted
 * if the fields that we do not know are zero. */
ag_status ag__options_read(const void *given, void *current, size_t current_bytes, const char *type_name);

/* Copies as much of our struct as the caller's, which may be NULL, has room for. */
void ag__result_write(void *given, const void *current, size_t current_bytes);

/* The index of `value` among the NULL-terminated `choices`. NULL and "auto" leave *index alone. */
ag_status ag__options_choice(const char *field, const char *value, const char *const *choices, int *index);

#endif
