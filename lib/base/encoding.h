/* Text as people save it, made into clean text: valid UTF-8 with no BOM, no NUL and LF line ends.
 * iconv converts UTF-16 and UTF-32. Anything else is refused, with the file, line and byte offset. */
#ifndef AG_BASE_ENCODING_H
#define AG_BASE_ENCODING_H

#include "base/string.h"

#include <iconv.h>

enum { AG__UTF8_MAX_BYTES = 4, AG__ENCODING_SAMPLE_BYTES = 512 };

/* The length of the longest prefix that is whole, valid UTF-8. */
size_t ag__utf8_valid_length(const char *text, size_t length);

/* Converts a file piece by piece. Set `name`, which is for messages, and zero the rest. */
typedef struct ag__text_decoder {
    const char *name;
    const char *encoding;   /* iconv's name for it; NULL before the first piece */
    iconv_t     converter;  /* NULL for UTF-8 */
    size_t      offset;     /* the bytes used so far */
    size_t      n_newlines; /* in the text so far */
    bool        is_after_cr;
} ag__text_decoder;

/* Appends the text of the next piece, and sets *n_used to the bytes that it took. The caller passes the rest,
 * a cut character, again with the next piece. The first piece shows the encoding, so it must have
 * AG__ENCODING_SAMPLE_BYTES or be the last. */
ag_status ag__text_decode(ag__text_decoder *decoder, const void *bytes, size_t size_bytes, bool is_last,
                          ag__string *text, size_t *n_used);
void      ag__text_decoder_free(ag__text_decoder *decoder);

/* All at once. *text is NUL-terminated and freed with free(). */
ag_status ag__text_clean(const char *name, const void *bytes, size_t size_bytes, char **text, size_t *length);
ag_status ag__text_read(const char *path, size_t limit_bytes, char **text, size_t *length);

#endif
