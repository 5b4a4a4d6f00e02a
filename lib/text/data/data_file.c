#include "text/data/data_file.h"

#include "text/data/foreign.h"
#include "text/data/token_file.h"
#include "text/data/version_1.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

enum { MAX_TITLE_LINES = 10 };

static bool is_standard_input(const ag__data_file *file) {
    return !file->memory.data && strcmp(file->path, "-") == 0;
}

const char *ag__data_file_name(const ag__data_file *file) {
    return is_standard_input(file) ? "standard input" : file->path;
}

bool ag__has_extension(const char *path, const char *extensions) {
    size_t length = strlen(path);
    if (length > 3 && strcasecmp(path + length - 3, ".gz") == 0) length -= 3;
    for (size_t n; *extensions; extensions += n) {
        n = 1 + strcspn(extensions + 1, ".");
        if (length >= n && strncasecmp(path + length - n, extensions, n) == 0) return true;
    }
    return false;
}

static ag_status open_stream(ag__data_file *file, const ag__caller *caller, ag__stream **stream) {
    *stream    = file->pipe;
    file->pipe = NULL;
    if (*stream) return AG_OK;
    if (file->memory.data) return ag__stream_open_memory(file->path, file->memory, caller, stream);
    return ag__stream_open(ag__data_file_name(file), is_standard_input(file) ? NULL : file->path, caller,
                           stream);
}

/* ---- What a file is. ---- */

static ag_status note_no_layout(ag__data_file *file) {
    file->no_layout = ag__format("%s: %s", ag__data_file_name(file), ag_last_error());
    return file->no_layout ? AG_OK : AG__NO_MEMORY();
}

static ag__span take_line(ag__span *text) {
    size_t   end  = ag__min(ag__span_find(*text, 0, ag__span_of("\n")), text->length);
    ag__span line = ag__span_slice(*text, 0, end);
    *text         = ag__span_slice(*text, ag__min(end + 1, text->length), text->length);
    return line;
}

/* The best reading of one line as a header. */
typedef struct header {
    ag__table_format format;
    size_t           n_names;
    bool             has_layout;
    bool             has_plain_names; /* each is one word, as programs name columns */
} header;

static bool is_plain_name(const char *name) {
    while (isalnum((unsigned char)*name) || *name == '_')
        name++;
    return *name == '\0';
}

/* Leaves the reason in the thread's error message if the header has no layout. */
static ag_status try_header(ag__span line, char delimiter, ag__columns *columns, header *h) {
    *h = (header){
        {delimiter, .is_padded = ag__span_find(line, 0, (ag__span){(char[]){delimiter, ' '}, 2}) != SIZE_MAX},
        .has_plain_names = true};
    cJSON *names;
    AG__TRY(ag__table_header_parse(line, &h->format, &names));
    for (const cJSON *name = names ? names->child : NULL; name; name = name->next) {
        h->n_names += name->string[0] != '\0';
        h->has_plain_names &= is_plain_name(name->string);
    }
    if (!names) ag__set_error("the first line is no header of a table");
    h->has_layout = names && ag__has_layout(columns, names, true);
    /* In a table of one column, no character is a delimiter. */
    if (cJSON_GetArraySize(names) == 1) h->format.delimiter = '\0';
    cJSON_Delete(names);
    return AG_OK;
}

static ag_status read_header(ag__span line, ag__columns *columns, header *best) {
    char chosen = ',';
    *best       = (header){0};
    for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
        header h;
        AG__TRY(try_header(line, *delimiter, columns, &h));
        if (h.has_layout == best->has_layout ? h.n_names <= best->n_names : best->has_layout) continue;
        *best  = h;
        chosen = *delimiter;
    }
    return try_header(line, chosen, columns, best);
}

/* Spreadsheets may put titles, or a line such as "sep=;", above the header. Those have fewer cells. */
static ag_status identify_table(ag__data_file *file, ag__span text, ag__columns *columns) {
    file->kind       = AG__TABLE_FILE;
    ag__span widest  = ag__span_slice(text, 0, 0);
    size_t   n_names = 0;
    header   h;
    for (size_t number = 1; number <= MAX_TITLE_LINES + 1 && text.length > 0; number++) {
        ag__span line = take_line(&text);
        AG__TRY(read_header(line, columns, &h));
        if (h.has_layout && (h.n_names > n_names || n_names == 1 || h.has_plain_names)) {
            file->table             = h.format;
            file->table.header_line = number;
            return AG_OK;
        }
        if (h.n_names <= n_names || line.data[0] == '#') continue;
        widest  = line;
        n_names = h.n_names;
        if (n_names > 1 && h.has_plain_names) break;
    }
    AG__TRY(read_header(widest, columns, &h));
    return note_no_layout(file);
}

/* Under another name, a table shows by a header of two columns or more on its first line. */
static ag_status identify_text(ag__data_file *file, ag__span text, ag__columns *columns) {
    ag__span first = take_line(&text), rest = text, second = take_line(&rest);
    if (ag__span_is(first, "---")) {
        static const char *const keys[] = {
            "dataset_info:", "task_categories:", "size_categories:", "configs:", "pretty_name:"};
        for (ag__span line; text.length > 0 && !ag__span_is(line = take_line(&text), "---");)
            for (size_t i = 0; i < AG__COUNT(keys); i++)
                file->is_dataset_card |= ag__span_starts_with(line, ag__span_of(keys[i]));
    }
    header h;
    AG__TRY(read_header(first, columns, &h));
    bool has_cells =
        memchr(second.data, h.format.delimiter, second.length) || memchr(second.data, '"', second.length);
    if (h.n_names < 2 || !has_cells) return AG_OK;
    /* "Images, text, and more" is prose. */
    if (h.format.is_padded && !(h.has_layout && h.has_plain_names)) return AG_OK;
    if (!h.has_layout) return h.has_plain_names ? note_no_layout(file) : AG_OK;
    file->kind              = AG__TABLE_FILE;
    file->table             = h.format;
    file->table.header_line = 1;
    return AG_OK;
}

static ag_status identify_contents(ag__data_file *file, ag__stream *stream, bool is_pipe,
                                   ag__columns *columns) {
    ag__json_start start;
    AG__TRY(ag__json_rows_peek(stream, &start));
    ag__span text = ag__span_of_string(&stream->text);
    if (!start.looks_like_json) ag__set_error("it does not hold objects of JSON");
    if (start.looks_like_json && !start.first_row) ag__set_error("its first object is no row of JSON");
    bool has_layout = start.first_row && ag__has_layout(columns, start.first_row, false);
    bool has_row    = start.first_row != NULL;
    cJSON_Delete(start.first_row);
    if (has_layout || (is_pipe && has_row)) file->kind = AG__JSON_FILE;
    if (has_layout || text.length == 0 || ag__has_extension(file->path, ".jsonl.ndjson")) return AG_OK;
    if (file->kind == AG__TABLE_FILE) return identify_table(file, text, columns);
    if (file->kind == AG__TEXT_FILE && !start.looks_like_json) return identify_text(file, text, columns);
    file->is_document = !start.has_many_rows;
    return note_no_layout(file);
}

static ag_status identify_stream(ag__data_file *file, ag__stream *stream, bool is_pipe,
                                 ag__read_context *context) {
    if (ag__has_token_header(&(ag__mapping){.data = stream->bytes, .size_bytes = stream->n_bytes}) ||
        file->kind == AG__TOKEN_FILE) {
        file->kind = AG__TOKEN_FILE;
        if (!is_pipe && !stream->is_gzip && !file->memory.data) return AG_OK;
        return AG__FAIL(AG_ERR_FILE, "%s: a token file is mapped, so it must be a plain file on disk",
                        stream->name);
    }
    if (context->is_version_1) return ag__version_1_identify(file, stream);
    bool      is_data = false;
    ag_status status =
        ag__refuse_foreign(stream->name, (ag__span){(const char *)stream->bytes, stream->n_bytes}, &is_data);
    if (is_data) file->kind = AG__FOREIGN_FILE;
    return status == AG_OK ? identify_contents(file, stream, is_pipe, &context->columns) : status;
}

static ag_status identify(ag__data_file *file, ag__read_context *context) {
    const char *path = file->path;
    struct stat info;
    bool        is_found = !file->memory.data && !is_standard_input(file) && stat(path, &info) == 0;
    bool        is_pipe  = is_standard_input(file) ||
                   (is_found && (!S_ISREG(info.st_mode) || strncmp(path, "/dev/fd/", 8) == 0 ||
                                 strcmp(path, "/dev/stdin") == 0));
    if (is_found && !is_pipe) {
        file->device = (uint64_t)info.st_dev;
        file->inode  = info.st_ino;
    }
    if (is_pipe && file->folder_length > 0) return AG__FAIL(AG_ERR_FILE, "%s: not a regular file", path);
    file->kind = ag__has_extension(path, ".bin")                 ? AG__TOKEN_FILE
                 : context->is_version_1                         ? AG__TEXT_FILE
                 : ag__has_extension(path, ".jsonl.ndjson.json") ? AG__JSON_FILE
                 : ag__has_extension(path, ".csv.tsv")           ? AG__TABLE_FILE
                                                                 : AG__TEXT_FILE;
    /* Raw tokens may start with any bytes, gzip's too. */
    if (file->kind == AG__TOKEN_FILE && !is_pipe && !file->memory.data &&
        strcasecmp(strrchr(path, '.'), ".bin") == 0) {
        ag__mapping mapping;
        AG__TRY(ag__file_map(path, &mapping));
        ag__file_unmap(&mapping);
        return AG_OK;
    }
    ag__stream *stream;
    AG__TRY(open_stream(file, &context->caller, &stream));
    ag_status status = identify_stream(file, stream, is_pipe, context);
    if (is_pipe)
        file->pipe = stream;
    else
        ag__stream_close(stream);
    return status;
}

ag_status ag__data_file_identify(ag__data_file *file, ag__read_context *context) {
    ag_status status = identify(file, context);
    if (file->no_layout && context->takes_any_text) file->kind = AG__TEXT_FILE;
    /* A folder's files that are not text are skipped, which must be known before any of them is used. */
    if (status == AG_OK && file->folder_length > 0 && (file->kind == AG__TEXT_FILE || file->is_document))
        status = ag__data_file_read_text(file, &context->caller, NULL, NULL);
    if (status != AG_ERR_FILE) return status;
    file->problem = ag__format("%s", ag_last_error());
    return file->problem ? AG_OK : AG__NO_MEMORY();
}

void ag__data_file_free(ag__data_file *file) {
    ag__stream_close(file->pipe);
    free(file->path);
    free(file->problem);
    free(file->no_layout);
}

/* ---- Reading it. ---- */

ag_status ag__data_file_read_text(ag__data_file *file, const ag__caller *caller, ag__text_fn take,
                                  void *user) {
    ag__stream *stream;
    AG__TRY(open_stream(file, caller, &stream));
    ag_status status = ag__stream_drain(stream, take, user);
    ag__stream_close(stream);
    return status;
}

ag_status ag__data_file_read_objects(ag__data_file *file, const ag__caller *caller, ag__object_fn visit,
                                     void *user) {
    bool is_table = file->kind == AG__TABLE_FILE;
    if (is_table && file->no_layout) return AG__FAIL(AG_ERR_FILE, "%s", file->no_layout);
    ag__stream *stream;
    AG__TRY(open_stream(file, caller, &stream));
    ag__row_sink sink = {.name = stream->name, .visit = visit, .user = user};
    ag_status    status =
        is_table ? ag__table_rows_read(stream, &file->table, &sink) : ag__json_rows_read(stream, &sink);
    ag__stream_close(stream);
    if (status == AG_OK && file->table.header_line > 1)
        ag__notice(&caller->log, "%s: the header is on line %zu, and what is above it is not read", sink.name,
                   file->table.header_line);
    return ag__row_sink_finish(&sink, status);
}

typedef struct row_visitor {
    ag__layout_reader *layouts;
    bool               is_table;
    ag__row_fn         visit;
    void              *user;
} row_visitor;

static ag_status visit_object(void *user, cJSON *object) {
    const row_visitor *v = user;
    ag__row            row;
    AG__TRY(ag__layout_read(v->layouts, object, v->is_table, &row));
    return row.kind == AG__LEFT_OUT_ROW ? AG_OK : v->visit(v->user, &row);
}

ag_status ag__data_file_read_rows(ag__data_file *file, const ag__caller *caller, ag__layout_reader *layouts,
                                  ag__row_fn visit, void *user) {
    return ag__data_file_read_objects(file, caller, visit_object,
                                      &(row_visitor){layouts, file->kind == AG__TABLE_FILE, visit, user});
}
