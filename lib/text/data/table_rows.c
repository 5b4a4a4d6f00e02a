/* CSV and TSV, through libcsv. It gets one line at a time, so that each row's line is known. */
#include "text/data/rows.h"

#include "base/memory.h"

#include <csv.h>

enum { MAX_COLUMNS = 1 << 16 };

typedef struct table {
    struct csv_parser parser;
    ag__row_sink     *sink; /* NULL where only the header is wanted */
    size_t            header_line;
    ag_status         status; /* the first failure inside a callback */
    cJSON            *header; /* its members' names are the columns */
    size_t            n_columns, line;

    /* The row being read. */
    cJSON       *row;
    const cJSON *column; /* of the next cell; NULL past the last */
    size_t       row_line, row_bytes, n_cells;
    size_t       n_filled;  /* the cells up to the last that is not empty */
    size_t       n_repeats; /* cells that hold their column's name */
} table;

static char *trimmed(char *text) {
    if (ag__span_starts_with(ag__span_of(text), ag__span_of(AG__BOM))) text += strlen(AG__BOM);
    text += strspn(text, " \t");
    for (size_t end = strlen(text); end > 0 && strchr(" \t", text[end - 1]);)
        text[--end] = '\0';
    return text;
}

static void take_cell(void *bytes, size_t length, void *user) {
    table *t    = user;
    char  *text = length > 0 ? bytes : (char[1]){0};
    if (t->status != AG_OK) return;
    t->n_cells++;
    if (text[strspn(text, " \t")]) t->n_filled = t->n_cells;
    if (t->header ? !t->column : t->n_cells > MAX_COLUMNS) return;
    if (!t->row) t->row = cJSON_CreateObject();
    if (!t->row || !(t->header ? cJSON_AddStringToObject(t->row, t->column->string, text)
                               : cJSON_AddStringToObject(t->row, trimmed(text), "")))
        t->status = AG__NO_MEMORY();
    if (!t->header) return;
    t->n_repeats += strcmp(trimmed(text), t->column->string) == 0;
    t->column = t->column->next;
}

/* Spreadsheets write empty rows as bare delimiters, and files that were joined repeat their header. */
static ag_status finish_row(table *t, cJSON *row) {
    if (!t->header) {
        t->header    = row;
        t->n_columns = t->n_cells;
        if (t->n_columns <= MAX_COLUMNS || !t->sink) return AG_OK;
        return AG__FAIL(AG_ERR_FILE, "%s:%zu: more columns than the limit of %d", t->sink->name, t->row_line,
                        MAX_COLUMNS);
    }
    bool is_data = t->sink && t->n_filled > 0 && (t->n_columns == 1 || t->n_repeats < t->n_columns);
    if (is_data && t->n_filled <= t->n_columns) return ag__row_sink_take(t->sink, t->row_line, row);
    cJSON_Delete(row);
    if (!is_data) return AG_OK;
    ag__set_error("%s:%zu: the row has %zu cells, but the header has %zu; a cell that holds the delimiter "
                  "needs double quotes around it",
                  t->sink->name, t->row_line, t->n_filled, t->n_columns);
    return ag__row_sink_refuse(t->sink);
}

static void take_row(int terminator, void *user) {
    (void)terminator;
    table *t = user;
    if (t->status != AG_OK) return;
    if (t->row) t->status = finish_row(t, t->row);
    t->row       = NULL;
    t->column    = t->header ? t->header->child : NULL;
    t->row_bytes = t->n_cells = t->n_filled = t->n_repeats = 0;
}

static int is_no_space(unsigned char byte) {
    (void)byte;
    return 0;
}

static int is_blank(unsigned char byte) {
    return byte == ' ';
}

enum { LENIENT = CSV_APPEND_NULL | CSV_REPALL_NL | CSV_STRICT_FINI, STRICT = LENIENT | CSV_STRICT };

/* By default libcsv trims cells, but the space that starts a completion is part of its first token. */
static void start(table *t, const ag__table_format *format) {
    csv_init(&t->parser, STRICT);
    csv_set_delim(&t->parser, (unsigned char)format->delimiter);
    csv_set_space_func(&t->parser, format->is_padded ? is_blank : is_no_space);
    csv_set_blk_size(&t->parser, AG__STREAM_CHUNK_BYTES);
}

static ag_status malformed(const table *t, const char *cause) {
    return AG__FAIL(AG_ERR_FILE, "%s:%zu: %s", t->sink ? t->sink->name : "", t->row_line, cause);
}

/* A quote inside an unquoted cell, as in 5" nails, is a plain character. Inside a quoted cell a lone quote is
 * an error, since a lenient parser would run on through the rows that follow. */
static ag_status parse(table *t, ag__span text) {
    for (size_t at = 0; at < text.length; at++) {
        at += csv_parse(&t->parser, text.data + at, text.length - at, take_cell, take_row, t);
        if (t->status != AG_OK || at == text.length) break;
        if (csv_error(&t->parser) != CSV_EPARSE) return AG__NO_MEMORY();
        if (t->parser.quoted)
            return malformed(t, "a cell goes on after its closing quote; inside a quoted cell, a quote is "
                                "written twice");
        csv_set_opts(&t->parser, LENIENT);
        size_t n_parsed = csv_parse(&t->parser, text.data + at, 1, take_cell, take_row, t);
        csv_set_opts(&t->parser, STRICT);
        if (n_parsed == 0) return AG__NO_MEMORY();
    }
    return t->status;
}

static ag_status parse_end(table *t) {
    if (csv_fini(&t->parser, take_cell, take_row, t) == 0) return t->status;
    return malformed(t, "a quoted cell has no closing quote");
}

static ag_status take_lines(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    (void)fresh;
    table *t = user;
    for (size_t end; *taken < text.length; *taken = end) {
        size_t newline = ag__span_find(text, *taken, ag__span_of("\n"));
        end            = newline == SIZE_MAX ? text.length : newline + 1;
        if (t->row_bytes == 0) t->row_line = t->line;
        if (t->line >= t->header_line) {
            t->row_bytes += end - *taken;
            if (t->row_bytes > AG__MAX_ROW_BYTES)
                return malformed(t, "the row is longer than the limit of 64 MB; is a closing quote missing?");
            AG__TRY(parse(t, ag__span_slice(text, *taken, end)));
        }
        t->line += newline != SIZE_MAX;
    }
    return is_end ? parse_end(t) : AG_OK;
}

static void finish(table *t) {
    csv_free(&t->parser);
    cJSON_Delete(t->row);
    cJSON_Delete(t->header);
}

ag_status ag__table_rows_read(ag__stream *stream, const ag__table_format *format, ag__row_sink *sink) {
    table t = {.sink = sink, .header_line = format->header_line, .line = 1};
    start(&t, format);
    ag_status status = ag__stream_drain(stream, take_lines, &t);
    finish(&t);
    return status;
}

ag_status ag__table_header_parse(ag__span line, const ag__table_format *format, cJSON **out) {
    table t = {0};
    start(&t, format);
    ag_status status = parse(&t, line);
    if (status == AG_OK) status = parse_end(&t);
    *out = status == AG_OK ? t.header : NULL;
    if (*out) t.header = NULL;
    finish(&t);
    return status == AG_ERR_FILE ? AG_OK : status;
}
