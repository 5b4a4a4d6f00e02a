/* Text as people save it, made into clean text: valid UTF-8 with no BOM, no NUL and LF line ends.
 * UTF-16 and UTF-32 are converted. Anything else is refused, with the file, line and byte offset. */
#ifndef AG_BASE_ENCODING_H
#define AG_BASE_ENCODING_H

#include <anegrad/base.h>

#include <stdbool.h>

enum { AG__UTF8_MAX_BYTES = 4 };

/* The length of the longest prefix that is whole, valid UTF-8. */
size_t ag__utf8_valid_length(const char *text, size_t length);

/* Converts bytes piece by piece, so that a mapped file may be larger than memory. It owns nothing. */
typedef struct ag__text_reader {
    const char          *name; /* for messages */
    const unsigned char *bytes;
    size_t               size_bytes, offset;
    size_t               unit_bytes; /* 1, 2 or 4: UTF-8, UTF-16 or UTF-32 */
    bool                 big_endian;
    size_t               line; /* of `offset`, from 1 */
} ag__text_reader;

/* Finds the encoding from the BOM or, for UTF-16 that has none, from its pattern of zero bytes. */
ag__text_reader ag__text_reader_start(const char *name, const void *bytes, size_t size_bytes);

/* Fills `text` with whole characters and no terminator. *length is 0 only at the end. `capacity` is
 * at least AG__UTF8_MAX_BYTES. */
ag_status ag__text_reader_next(ag__text_reader *reader, char *text, size_t capacity, size_t *length);

/* All at once. *text is NUL-terminated and freed with free(). */
ag_status ag__text_clean(const char *name, const void *bytes, size_t size_bytes, char **text, size_t *length);
ag_status ag__text_read(const char *path, size_t limit_bytes, char **text, size_t *length);

#endif
