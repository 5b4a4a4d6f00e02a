/* Containers of rows: JSONL, JSON arrays, CSV and TSV. Each row comes out as one JSON object. */
#ifndef AG_TEXT_ROWS_H
#define AG_TEXT_ROWS_H

#include "base/json.h"
#include "text/data/stream.h"

enum { AG__MAX_ROW_BYTES = 64 << 20 };

#define AG__BAD_ROW(...) AG__FAIL(AG_ERR_INVALID, __VA_ARGS__)
#define AG__BOM "\xEF\xBB\xBF"

/* The object may be changed, and its strings hold a NUL as base/json.h says. AG_ERR_INVALID marks the row as
 * bad, and reading goes on. */
typedef ag_status (*ag__object_fn)(void *user, cJSON *object);

/* Passes rows on, and collects the bad ones. Set the first three and zero the rest. */
typedef struct ag__row_sink {
    const char   *name;
    ag__object_fn visit;
    void         *user;
    ag__string    report, last_cause;
    size_t        n_bad, n_listed;
} ag__row_sink;

/* Visits the row that starts on `line`, and deletes it. */
ag_status ag__row_sink_take(ag__row_sink *sink, size_t line, cJSON *object);
/* Notes the thread's error message, which already names its place, as that of a bad row. Fails once there
 * are so many that reading on is pointless. */
ag_status ag__row_sink_refuse(ag__row_sink *sink);
/* Frees the sink. If there were bad rows, the error lists them, and then what `status` stands for. */
ag_status ag__row_sink_finish(ag__row_sink *sink, ag_status status);

/* ---- JSON: an object on each line, indented objects one after another, or an array of objects. ---- */

ag_status ag__json_rows_read(ag__stream *stream, ag__row_sink *sink);
/* Parses one row, or JSON text within one, as Python would. `line` and `column` are where the text starts. */
ag_status ag__json_row_parse(const char *name, size_t line, size_t column, ag__span text, cJSON **out);

typedef struct ag__json_start {
    bool   looks_like_json; /* the text starts with an object, or an array of them */
    bool   has_many_rows;   /* it is an array, or a second object follows the first */
    cJSON *first_row;       /* NULL unless that object is whole and valid; the caller deletes it */
} ag__json_start;

/* Reads as far as the end of the first row, and takes nothing from the stream. */
ag_status ag__json_rows_peek(ag__stream *stream, ag__json_start *start);

/* ---- Tables. The header names the members, and every value is a string. ---- */

typedef struct ag__table_format {
    char   delimiter;
    bool   is_padded;   /* the header has spaces after its delimiters, so spaces around cells are dropped */
    size_t header_line; /* from 1; lines above it are titles */
} ag__table_format;

ag_status ag__table_rows_read(ag__stream *stream, const ag__table_format *format, ag__row_sink *sink);
/* Parses one line as a header. *out has a member for each name, and is NULL if the line is malformed. */
ag_status ag__table_header_parse(ag__span line, const ag__table_format *format, cJSON **out);

#endif
