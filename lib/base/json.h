/* JSON through cJSON, without its traps: nothing malformed is accepted, no string is cut short, no key
 * stands twice, numbers print exactly and in any locale, and an error has a line, column and cause. */
#ifndef AG_BASE_JSON_H
#define AG_BASE_JSON_H

#include "base/string.h"

#include <cjson/cJSON.h>

/* A value takes about 100 bytes of memory however short its text is, so their number is limited. The largest
 * published tokenizers have two million. */
enum { AG__JSON_MAX_DEPTH = 64, AG__JSON_MAX_VALUES = 1 << 22, AG__JSON_MAX_SMALL_VALUES = 1 << 20 };

typedef struct ag__json_source {
    const char *name;       /* for messages, which start "<name>:<line>:<column>: " */
    size_t      first_line; /* the text's place in its file; 0 counts as 1 */
    /* \u0000 is refused unless this is set. Strings and keys then hold it as the bytes C0 80, which no
     * UTF-8 has: read them with ag__json_restore_nul. */
    bool allow_nul;
    bool allow_nan; /* Accepts NaN, which reads as null, and Infinity, as Python writes them. */
    /* A whole number that is written with a point or an exponent, or with over 15 characters, keeps its text
     * in `valuestring`. */
    bool   keep_number_text;
    size_t first_column; /* the characters before the text on its first line */
    size_t max_values;   /* Default: AG__JSON_MAX_VALUES. */
} ag__json_source;

/* `text` needs no terminator. *out is freed with cJSON_Delete, and is NULL on failure. */
ag_status ag__json_parse(const ag__json_source *source, const char *text, size_t length, cJSON **out);
/* Reads a file that holds one object of at most AG__JSON_MAX_SMALL_VALUES values, in any of the forms of
 * base/encoding.h. */
ag_status ag__json_read(const char *path, size_t limit_bytes, cJSON **out);

/* Turns each C0 80 of a parsed string back into a NUL, in place, and returns the length. */
size_t ag__json_restore_nul(char *string);

/* A member by its exact name. NULL if it is absent or null, or if `object` is not an object. */
const cJSON *ag__json_get(const cJSON *object, const char *key);
/* "a string", "an array", "null" and so on, for messages. */
const char *ag__json_kind(const cJSON *item);
/* False unless `item` is a whole number from 0 to 2^53. */
bool ag__json_as_size(const cJSON *item, size_t *value);

/* Optional members: an absent or null one leaves *value alone. One of the wrong kind is AG_ERR_FILE,
 * with a message that names the key; the caller adds the file. */
ag_status ag__json_size(const cJSON *object, const char *key, size_t *value);
ag_status ag__json_number(const cJSON *object, const char *key, double *value); /* finite */
ag_status ag__json_bool(const cJSON *object, const char *key, bool *value);
ag_status ag__json_string(const cJSON *object, const char *key, const char **value);

/* Adds or replaces a member. It takes over `item` even on failure; a NULL one is AG_ERR_MEMORY. */
ag_status ag__json_set(cJSON *object, const char *key, cJSON *item);
/* A number for writing only, which Python reads as a float even when it is whole. NULL without memory. */
cJSON *ag__json_float(double value);

/* A quoted string, with U+FFFD for each byte that is not UTF-8. */
void ag__json_append_string(ag__string *json, const char *text, size_t length);
/* Digits that read back as the same double; null if it is not finite. */
void ag__json_append_number(ag__string *json, double value);
/* A whole tree, on one line or indented. */
void ag__json_append(ag__string *json, const cJSON *item, bool indented);
/* Writes an indented tree to a file, atomically. */
ag_status ag__json_write(const char *path, const cJSON *item);

#endif
