#include "base/encoding.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/string.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { SNIFF_BYTES = 512, NOT_A_CHARACTER = -1 };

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

static uint32_t unit_at(const ag__text_reader *reader, size_t offset) {
    uint32_t unit = 0;
    for (size_t i = 0; i < reader->unit_bytes; i++)
        unit = unit << 8 | reader->bytes[offset + (reader->big_endian ? i : reader->unit_bytes - 1 - i)];
    return unit;
}

/* Read as UTF-16, the start has no control codes and is mostly ASCII. */
static bool reads_as_utf16(const ag__text_reader *reader) {
    size_t n_units = ag__min(reader->size_bytes, SNIFF_BYTES) / 2, n_ascii = 0;
    for (size_t i = 0; i < n_units; i++) {
        uint32_t unit = unit_at(reader, 2 * i);
        if (unit < ' ' && unit != '\t' && unit != '\n' && unit != '\r') return false;
        n_ascii += unit < 0x80;
    }
    return reader->size_bytes % 2 == 0 && 2 * n_ascii > n_units;
}

ag__text_reader ag__text_reader_start(const char *name, const void *bytes, size_t size_bytes) {
    static const struct {
        const char *bytes;
        size_t      size_bytes, unit_bytes;
        bool        big_endian;
    } marks[] = {
        {"\xef\xbb\xbf", 3, 1, false}, {"\xff\xfe\0\0", 4, 4, false}, {"\0\0\xfe\xff", 4, 4, true},
        {"\xff\xfe", 2, 2, false},     {"\xfe\xff", 2, 2, true},
    };
    ag__text_reader reader = {name, bytes, size_bytes, .unit_bytes = 2, .line = 1};
    for (size_t i = 0; i < AG__COUNT(marks); i++) {
        if (size_bytes < marks[i].size_bytes || memcmp(bytes, marks[i].bytes, marks[i].size_bytes) != 0)
            continue;
        reader.offset     = marks[i].size_bytes;
        reader.unit_bytes = marks[i].unit_bytes;
        reader.big_endian = marks[i].big_endian;
        return reader;
    }
    if (reads_as_utf16(&reader)) return reader;
    reader.big_endian = true;
    if (!reads_as_utf16(&reader)) reader.unit_bytes = 1;
    return reader;
}

/* The character at the reader's offset and the bytes that it takes, or NOT_A_CHARACTER. */
static int32_t peek(const ag__text_reader *reader, size_t *taken) {
    size_t left = reader->size_bytes - reader->offset;
    *taken      = reader->unit_bytes;
    if (left < reader->unit_bytes) return NOT_A_CHARACTER;
    if (reader->unit_bytes == 1) {
        int32_t          code;
        utf8proc_ssize_t length =
            utf8proc_iterate(reader->bytes + reader->offset, (utf8proc_ssize_t)left, &code);
        if (length < 0) return NOT_A_CHARACTER;
        *taken = (size_t)length;
        return code;
    }
    uint32_t unit = unit_at(reader, reader->offset);
    if (unit < 0xd800 || unit > 0xdfff) return unit <= 0x10ffff ? (int32_t)unit : NOT_A_CHARACTER;
    if (reader->unit_bytes != 2 || unit > 0xdbff || left < 4) return NOT_A_CHARACTER;
    uint32_t low = unit_at(reader, reader->offset + 2);
    if (low < 0xdc00 || low > 0xdfff) return NOT_A_CHARACTER;
    *taken = 4;
    return (int32_t)(0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00));
}

static ag_status refuse(const ag__text_reader *reader, int32_t code) {
    if (code == 0)
        return AG__FAIL(AG_ERR_FILE, "%s:%zu: a NUL at byte %zu: this is not a text file", reader->name,
                        reader->line, reader->offset);
    return AG__FAIL(AG_ERR_FILE, "%s:%zu: invalid UTF-%zu at byte %zu (0x%02x): save the file as UTF-8",
                    reader->name, reader->line, 8 * reader->unit_bytes, reader->offset,
                    reader->bytes[reader->offset]);
}

/* Most of most files: UTF-8 bytes that stand for themselves. */
static size_t copy_plain_ascii(ag__text_reader *reader, char *text, size_t capacity) {
    if (reader->unit_bytes != 1) return 0;
    const unsigned char *from = reader->bytes + reader->offset;
    size_t               most = ag__min(capacity, reader->size_bytes - reader->offset), length = 0, lines = 0;
    for (; length < most && from[length] && from[length] < 0x80 && from[length] != '\r'; length++)
        lines += from[length] == '\n';
    memcpy(text, from, length);
    reader->offset += length;
    reader->line += lines;
    return length;
}

ag_status ag__text_reader_next(ag__text_reader *reader, char *text, size_t capacity, size_t *length) {
    *length = 0;
    while (reader->offset < reader->size_bytes) {
        *length += copy_plain_ascii(reader, text + *length, capacity - *length);
        if (reader->offset == reader->size_bytes || capacity - *length < AG__UTF8_MAX_BYTES) break;
        size_t  taken;
        int32_t code = peek(reader, &taken);
        if (code == 0 || code == NOT_A_CHARACTER) return refuse(reader, code);
        reader->offset += taken;
        if (code == '\r') {
            if (peek(reader, &taken) == '\n') reader->offset += taken;
            code = '\n';
        }
        reader->line += code == '\n';
        *length += (size_t)utf8proc_encode_char(code, (unsigned char *)text + *length);
    }
    return AG_OK;
}

ag_status ag__text_clean(const char *name, const void *bytes, size_t size_bytes, char **text,
                         size_t *length) {
    ag__text_reader reader = ag__text_reader_start(name, bytes, size_bytes);
    ag__string      clean  = {0};
    *text                  = NULL;
    while (reader.offset < size_bytes && !clean.failed) {
        char      piece[16384];
        size_t    piece_length;
        ag_status status = ag__text_reader_next(&reader, piece, sizeof piece, &piece_length);
        if (status != AG_OK) {
            free(clean.data);
            return status;
        }
        ag__string_append(&clean, piece, piece_length);
    }
    *length = clean.length;
    return ag__string_finish(&clean, text);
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
