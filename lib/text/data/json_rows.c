/* Cuts a stream of JSON into rows, so that only one row is ever parsed and held. */
#include "text/data/rows.h"

#include "base/memory.h"

/* Finds where a value ends, by its brackets and quotes alone. It can go on when more text arrives. */
typedef struct value_scan {
    size_t length, depth;
    bool   is_in_string, is_escaped;
    bool   is_broken; /* a line ends inside a string, so the next row cannot be found */
} value_scan;

/* `text` starts with the value. True once scan->length is its end. */
static bool scan_value(value_scan *scan, ag__span text) {
    for (; scan->length < text.length; scan->length++) {
        char byte = text.data[scan->length];
        if (scan->is_in_string) {
            scan->is_broken = byte == '\n';
            if (scan->is_broken) break;
            scan->is_in_string = scan->is_escaped || byte != '"';
            scan->is_escaped   = !scan->is_escaped && byte == '\\';
        } else if (byte == '"') {
            scan->is_in_string = true;
        } else if (byte == '{' || byte == '[') {
            scan->depth++;
        } else if (scan->depth > 0) {
            if ((byte == '}' || byte == ']') && --scan->depth == 0) break;
        } else if (scan->length > 0 && strchr(",]\n", byte)) {
            return true;
        }
    }
    if (scan->length == text.length) return false;
    scan->length++;
    return true;
}

/* Files that were joined keep their BOMs, so a BOM counts as space. */
static size_t skip_space(ag__span text, size_t at) {
    for (size_t next = at; next < text.length; at = next) {
        int32_t character = ag__span_next(text, &next);
        if (character != 0xFEFF && !ag__is_white_space(character)) break;
    }
    return at;
}

ag_status ag__json_row_parse(const char *name, size_t line, size_t column, ag__span text, cJSON **out) {
    const ag__json_source source = {.name             = name,
                                    .first_line       = line,
                                    .first_column     = column,
                                    .allow_nul        = true,
                                    .allow_nan        = true,
                                    .keep_number_text = true,
                                    .max_values       = AG__JSON_MAX_SMALL_VALUES};
    return ag__json_parse(&source, text.data, text.length, out);
}

typedef struct reader {
    ag__row_sink *sink;
    enum { UNDECIDED, LINES, VALUES } form;
    enum { OUTSIDE, AFTER_BRACKET, AFTER_ROW, AFTER_COMMA } place; /* in an array */
    size_t     line, column;                                       /* of the first byte not yet taken */
    value_scan scan;
} reader;

static void advance(reader *r, ag__span text, size_t *taken, size_t end) {
    for (; *taken < end; ++*taken) {
        char byte = text.data[*taken];
        r->line += byte == '\n';
        r->column = byte == '\n' ? 0 : r->column + ((byte & 0xc0) != 0x80);
    }
}

static ag_status take_row(reader *r, ag__span row) {
    cJSON    *object;
    ag_status status = ag__json_row_parse(r->sink->name, r->line, r->column, row, &object);
    if (status == AG_OK) return ag__row_sink_take(r->sink, r->line, object);
    return status == AG_ERR_FILE && !r->scan.is_broken ? ag__row_sink_refuse(r->sink) : status;
}

static ag_status invalid(const reader *r, const char *cause) {
    return AG__FAIL(AG_ERR_FILE, "%s:%zu:%zu: invalid JSON: %s", r->sink->name, r->line, r->column + 1,
                    cause);
}

/* Follows an array's brackets and commas. Sets *is_row if `byte` starts a row instead. */
static ag_status take_punctuation(reader *r, char byte, bool *is_row) {
    if (r->place == OUTSIDE && byte == '[')
        r->place = AFTER_BRACKET;
    else if (r->place == AFTER_COMMA && byte == ']')
        return invalid(r, "a trailing comma");
    else if (r->place != OUTSIDE && byte == ']')
        r->place = OUTSIDE;
    else if (r->place == AFTER_ROW && byte == ',')
        r->place = AFTER_COMMA;
    else if (r->place == AFTER_ROW)
        return invalid(r, "expected ',' or ']'");
    else
        *is_row = true;
    return AG_OK;
}

/* JSONL is read by lines, so that one broken row does not hide the others. A first line that ends inside an
 * object shows that the rows are indented over several lines. */
static bool is_indented(ag__span line) {
    while (line.length > 0 && strchr(" \t\n", line.data[line.length - 1]))
        line.length--;
    value_scan scan = {0};
    return !scan_value(&scan, line) && !scan.is_in_string && line.length > 0 &&
           strchr("{[,:", line.data[line.length - 1]);
}

/* True once r->scan.length is the length of the row that `rest` starts with. */
static bool find_row_end(reader *r, ag__span rest) {
    if (r->form == VALUES) return scan_value(&r->scan, rest);
    r->scan.length = ag__min(ag__span_find(rest, r->scan.length, ag__span_of("\n")), rest.length);
    if (r->scan.length == rest.length) return false;
    if (r->form == UNDECIDED && rest.data[0] != '{') return true; /* a stray line shows no form */
    if (r->form == UNDECIDED) r->form = is_indented(ag__span_slice(rest, 0, r->scan.length)) ? VALUES : LINES;
    if (r->form == LINES) return true;
    r->scan = (value_scan){0};
    return scan_value(&r->scan, rest);
}

static ag_status take_rows(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    (void)fresh;
    reader *r = user;
    while (advance(r, text, taken, skip_space(text, *taken)), *taken < text.length) {
        ag__span rest = ag__span_slice(text, *taken, text.length);
        if (r->form == UNDECIDED && rest.data[0] == '[') r->form = VALUES;
        bool is_row = r->form != VALUES;
        if (!is_row) AG__TRY(take_punctuation(r, rest.data[0], &is_row));
        if (!is_row) {
            advance(r, text, taken, *taken + 1);
            continue;
        }
        bool is_whole = find_row_end(r, rest);
        if (r->scan.length > AG__MAX_ROW_BYTES)
            return AG__FAIL(AG_ERR_FILE, "%s:%zu: the row is longer than the limit of %d MB", r->sink->name,
                            r->line, AG__MAX_ROW_BYTES >> 20);
        if (!is_whole && !is_end) return AG_OK;
        AG__TRY(take_row(r, ag__span_slice(rest, 0, r->scan.length)));
        advance(r, text, taken, *taken + r->scan.length);
        r->scan = (value_scan){0};
        if (r->place != OUTSIDE) r->place = is_whole ? AFTER_ROW : OUTSIDE;
        if (!is_whole && r->form == VALUES && r->sink->n_bad == 0) return invalid(r, "the text is cut short");
    }
    return is_end && r->place != OUTSIDE ? invalid(r, "the text is cut short: expected ']'") : AG_OK;
}

ag_status ag__json_rows_read(ag__stream *stream, ag__row_sink *sink) {
    return ag__stream_drain(stream, take_rows, &(reader){sink, .line = 1});
}

/* Moves *at to the next byte that is not space, and gives it, or '\0' if there is none within the limit. */
static ag_status peek_byte(ag__stream *stream, size_t *at, char *byte) {
    while ((*at = skip_space(ag__span_of_string(&stream->text), *at)) == stream->text.length &&
           !stream->is_end && *at <= AG__MAX_ROW_BYTES)
        AG__TRY(ag__stream_read(stream));
    *byte = (char)(*at < stream->text.length ? stream->text.data[*at] : '\0');
    return AG_OK;
}

ag_status ag__json_rows_peek(ag__stream *stream, ag__json_start *start) {
    *start       = (ag__json_start){0};
    size_t first = 0, at;
    char   byte;
    AG__TRY(peek_byte(stream, &first, &byte));
    bool is_array = byte == '[';
    first += is_array;
    AG__TRY(peek_byte(stream, &first, &byte));
    if (byte != '{') return AG_OK;
    at = first + 1;
    AG__TRY(peek_byte(stream, &at, &byte));
    if (byte != '"') return AG_OK;
    start->looks_like_json = true;

    value_scan scan = {0};
    while (
        !scan_value(&scan, ag__span_slice(ag__span_of_string(&stream->text), first, stream->text.length)) &&
        !stream->is_end && scan.length <= AG__MAX_ROW_BYTES)
        AG__TRY(ag__stream_read(stream));
    if (scan.length > AG__MAX_ROW_BYTES) return AG_OK;
    at = first + scan.length;
    AG__TRY(peek_byte(stream, &at, &byte));
    start->has_many_rows = is_array || byte == '{';
    if (byte && !strchr(is_array ? ",]" : "{", byte)) return AG_OK;
    ag_status status =
        ag__json_row_parse("", 1, 0, (ag__span){stream->text.data + first, scan.length}, &start->first_row);
    return status == AG_ERR_FILE ? AG_OK : status;
}
