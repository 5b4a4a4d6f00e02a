#include "base/options.h"

#include "base/error.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>

enum { LARGEST_STRUCT_BYTES = 4096 };

ag_status ag__options_read(const void *given, void *current, size_t current_bytes, const char *type_name) {
    memset(current, 0, current_bytes);
    if (!given) return AG_OK;
    size_t given_bytes = *(const size_t *)given;
    if (given_bytes < sizeof given_bytes || given_bytes > LARGEST_STRUCT_BYTES)
        return AG__FAIL(AG_ERR_INVALID, "%s has size %zu: initialise it with AG_INIT", type_name,
                        given_bytes);
    for (size_t i = current_bytes; i < given_bytes; i++)
        if (((const char *)given)[i])
            return AG__FAIL(AG_ERR_UNSUPPORTED, "%s sets a field that anegrad %s does not have", type_name,
                            ag_version());
    memcpy(current, given, ag__min(given_bytes, current_bytes));
    return AG_OK;
}

void ag__result_write(void *given, const void *current, size_t current_bytes) {
    if (!given) return;
    size_t shared_bytes = ag__min(*(size_t *)given, current_bytes);
    if (shared_bytes > sizeof(size_t))
        memcpy((size_t *)given + 1, (const size_t *)current + 1, shared_bytes - sizeof(size_t));
}

ag_status ag__options_choice(const char *field, const char *value, const char *const *choices, int *index) {
    if (!value || strcmp(value, "auto") == 0) return AG_OK;
    char known[256] = "auto";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value, choices[i]) == 0) {
            *index = i;
            return AG_OK;
        }
        size_t length = strlen(known);
        snprintf(known + length, sizeof known - length, ", %s", choices[i]);
    }
    return AG__FAIL(AG_ERR_INVALID, "unknown %s \"%s\": the choices are %s", field, value, known);
}
