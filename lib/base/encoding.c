#include "base/encoding.h"

#include "base/file.h"
#include "base/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

size_t ag__utf8_valid_length(const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    size_t               at    = 0;
    while (at < length) {
        int32_t          code;
        utf8proc_ssize_t taken =
            bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(length - at), &code);
        if (taken < 0) break;
        at += (size_t)taken;
    }
    return at;
}

/* Whether the bytes, read as UTF-16 with the high byte at index `high`, are mostly ASCII and have no control
 * codes. */
static bool looks_like_utf16(const unsigned char *bytes, size_t size_bytes, size_t high) {
    size_t n_units = ag__min(size_bytes, AG__ENCODING_SAMPLE_BYTES) / 2, n_ascii = 0;
    for (size_t i = 0; i < n_units; i++) {
        unsigned unit = (unsigned)bytes[2 * i + high] << 8 | bytes[2 * i + 1 - high];
        if (unit < ' ' && unit != '\t' && unit != '\n' && unit != '\r') return false;
        n_ascii += unit < 0x80;
    }
    return 2 * n_ascii > n_units;
}

static const char *find_encoding(const void *bytes, size_t size_bytes, size_t *bom_bytes) {
    static const struct {
        const char *encoding, *bytes;
        size_t      size_bytes;
    } boms[] = {
        {"UTF-8", "\xef\xbb\xbf", 3}, {"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4},
        {"UTF-16LE", "\xff\xfe", 2},  {"UTF-16BE", "\xfe\xff", 2},
    };
    for (size_t i = 0; i < AG__COUNT(boms); i++) {
        if (size_bytes < boms[i].size_bytes || memcmp(bytes, boms[i].bytes, boms[i].size_bytes) != 0)
            continue;
        *bom_bytes = boms[i].size_bytes;
        return boms[i].encoding;
    }
    if (looks_like_utf16(bytes, size_bytes, 1)) return "UTF-16LE";
    return looks_like_utf16(bytes, size_bytes, 0) ? "UTF-16BE" : "UTF-8";
}

static ag_status start(ag__text_decoder *decoder, const void *bytes, size_t size_bytes) {
    decoder->encoding = find_encoding(bytes, size_bytes, &decoder->offset);
    if (strcmp(decoder->encoding, "UTF-8") == 0) return AG_OK;
    iconv_t converter = iconv_open("UTF-8", decoder->encoding);
    if ((intptr_t)converter == -1)
        return AG__FAIL(AG_ERR_FILE, "%s: cannot convert from %s: %s", decoder->name, decoder->encoding,
                        strerror(errno));
    decoder->converter = converter;
    return AG_OK;
}

/* Appends valid UTF-8, with LF for CR and CRLF. */
static ag_status append_lines(ag__text_decoder *decoder, const char *valid, size_t length, ag__string *text) {
    size_t first = text->length, n_clean = 0;
    ag__string_append(text, valid, length);
    if (text->failed) return AG__NO_MEMORY();
    char *clean = text->data + first;
    for (size_t i = 0; i < length; i++) {
        char byte = valid[i];
        if (byte == '\0' && decoder->converter)
            return AG__FAIL(AG_ERR_FILE, "%s:%zu: a NUL: this is not a text file", decoder->name,
                            decoder->n_newlines + 1);
        if (byte == '\0')
            return AG__FAIL(AG_ERR_FILE, "%s:%zu: a NUL at byte %zu: this is not a text file", decoder->name,
                            decoder->n_newlines + 1, decoder->offset + i);
        bool is_repeat       = byte == '\n' && decoder->is_after_cr;
        decoder->is_after_cr = byte == '\r';
        if (is_repeat) continue;
        if (byte == '\r') byte = '\n';
        decoder->n_newlines += byte == '\n';
        clean[n_clean++] = byte;
    }
    clean[n_clean] = '\0';
    text->length   = first + n_clean;
    return AG_OK;
}

/* Takes whole characters from the front of the bytes. *n_used is 0 if they start with none. */
static ag_status decode_some(ag__text_decoder *decoder, const char *bytes, size_t size_bytes,
                             ag__string *text, size_t *n_used) {
    if (!decoder->converter) {
        *n_used = ag__utf8_valid_length(bytes, size_bytes);
        return append_lines(decoder, bytes, *n_used, text);
    }
    char   utf8[16384], *from = (char *)bytes, *to = utf8;
    size_t room = sizeof utf8;
    iconv(decoder->converter, &from, &size_bytes, &to, &room);
    *n_used = (size_t)(from - bytes);
    return append_lines(decoder, utf8, (size_t)(to - utf8), text);
}

ag_status ag__text_decode(ag__text_decoder *decoder, const void *bytes, size_t size_bytes, bool is_last,
                          ag__string *text, size_t *n_used) {
    size_t first = decoder->offset, at;
    if (!decoder->encoding) AG__TRY(start(decoder, bytes, size_bytes));
    for (size_t n = 1; (at = decoder->offset - first) < size_bytes && n > 0; decoder->offset += n)
        AG__TRY(decode_some(decoder, (const char *)bytes + at, size_bytes - at, text, &n));
    *n_used = at;
    /* In all these encodings, a character has at most four bytes. */
    if (at == size_bytes || (!is_last && size_bytes - at < 4)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s:%zu: invalid %.6s at byte %zu (0x%02x): save the file as UTF-8",
                    decoder->name, decoder->n_newlines + 1, decoder->encoding, decoder->offset,
                    ((const unsigned char *)bytes)[at]);
}

void ag__text_decoder_free(ag__text_decoder *decoder) {
    if (decoder->converter) iconv_close(decoder->converter);
    decoder->converter = NULL;
}

ag_status ag__text_clean(const char *name, const void *bytes, size_t size_bytes, char **text,
                         size_t *length) {
    ag__text_decoder decoder = {.name = name};
    ag__string       clean   = {0};
    size_t           n_used;
    ag_status        status = ag__text_decode(&decoder, bytes, size_bytes, true, &clean, &n_used);
    ag__text_decoder_free(&decoder);
    *text   = NULL;
    *length = clean.length;
    if (status == AG_OK) return ag__string_finish(&clean, text);
    free(clean.data);
    return status;
}

ag_status ag__text_read(const char *path, size_t limit_bytes, char **text, size_t *length) {
    char  *bytes;
    size_t size_bytes;
    *text = NULL;
    AG__TRY(ag__file_read(path, limit_bytes, &bytes, &size_bytes));
    ag_status status = ag__text_clean(path, bytes, size_bytes, text, length);
    free(bytes);
    return status;
}
