#include "text/data/jsonl.h"

#include "base/json.h"
#include "text/data/corpus.h"

#include <stdlib.h>

enum { MAX_LINE_BYTES = 64 << 20, MAX_ROWS_LISTED = 10, MAX_REPORT_BYTES = AG__MESSAGE_BYTES - 200 };

#define BAD_ROW(...) AG__FAIL(AG_ERR_INVALID, __VA_ARGS__)

typedef struct reader {
    const char *path;
    size_t      line;
    ag__row_fn  visit;
    void       *user;
    AG__LIST(ag__message) messages;
    ag__string report;
    size_t     n_bad, n_listed;
} reader;

static ag_status read_string(const cJSON *object, const char *key, ag__span *text) {
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(object, key);
    if (!item) return BAD_ROW("\"%s\" is missing", key);
    if (!cJSON_IsString(item)) return BAD_ROW("\"%s\" must be a string, not %s", key, ag__json_kind(item));
    *text = (ag__span){item->valuestring, ag__json_restore_nul(item->valuestring)};
    return AG_OK;
}

/* Members that would change the text or the loss, and so cannot be passed over. */
static ag_status check_plain(const cJSON *object) {
    static const char *const keys[] = {"tools", "functions", "tool_calls", "function_call"};
    for (size_t i = 0; i < AG__COUNT(keys); i++) {
        const cJSON *item = ag__json_get(object, keys[i]);
        if (item && !(cJSON_IsArray(item) && !item->child))
            return BAD_ROW("\"%s\" is not supported", keys[i]);
    }
    return AG_OK;
}

static ag_status read_message(const cJSON *item, ag__message *message) {
    if (!cJSON_IsObject(item)) return BAD_ROW("it must be an object, not %s", ag__json_kind(item));
    AG__TRY(check_plain(item));
    const cJSON *weight = ag__json_get(item, "weight");
    if (weight && weight->valuedouble != 1) return BAD_ROW("a \"weight\" other than 1 is not supported");
    AG__TRY(read_string(item, "role", &message->role));
    if (ag__json_get(item, "reasoning_content"))
        AG__TRY(read_string(item, "reasoning_content", &message->reasoning));
    return read_string(item, "content", &message->content);
}

static ag_status read_chat(reader *r, const cJSON *object, ag__row *row) {
    const cJSON *list = ag__json_get(object, "messages"), *item;
    if (!cJSON_IsArray(list)) return BAD_ROW("\"messages\" must be an array, not %s", ag__json_kind(list));
    AG__TRY(check_plain(object));
    r->messages.count = 0;
    cJSON_ArrayForEach (item, list) {
        ag__message *message = AG__PUSH(&r->messages);
        if (!message) return AG__NO_MEMORY();
        ag_status status = read_message(item, message);
        if (status != AG_OK) return AG__CONTEXT(status, "message %zu", r->messages.count);
    }
    *row = (ag__row){AG__CHAT_ROW, .messages = r->messages.items, .n_messages = r->messages.count};
    return AG_OK;
}

/* Tables that mix the three kinds of row fill the other kinds' members with null. */
static ag_status read_row(reader *r, const cJSON *object, ag__row *row) {
    if (!cJSON_IsObject(object)) return BAD_ROW("a line must hold one object, not %s", ag__json_kind(object));
    if (ag__json_get(object, "messages")) return read_chat(r, object, row);
    bool has_prompt = ag__json_get(object, "prompt") && !ag__json_get(object, "text");
    if (has_prompt || ag__json_get(object, "completion")) {
        row->kind = AG__PROMPT_ROW;
        AG__TRY(read_string(object, "prompt", &row->prompt));
        return read_string(object, "completion", &row->completion);
    }
    if (cJSON_GetObjectItemCaseSensitive(object, "text")) return read_string(object, "text", &row->text);
    return BAD_ROW("a row needs \"text\", or \"prompt\" and \"completion\", or \"messages\"");
}

static void note_bad_row(reader *r) {
    const char *message = ag_last_error();
    if (r->n_bad++ > r->n_listed || r->n_listed == MAX_ROWS_LISTED) return;
    if (r->n_listed > 0 && r->report.length + strlen(message) > MAX_REPORT_BYTES) return;
    ag__string_printf(&r->report, "%s%s", r->n_listed++ ? "\n" : "", message);
}

static bool is_blank(ag__span line) {
    for (size_t at = 0; at < line.length;)
        if (!ag__is_white_space(ag__span_next(line, &at))) return false;
    return true;
}

static ag_status read_line(reader *r, ag__span line) {
    ag__span mark = ag__span_of("\xEF\xBB\xBF"); /* files that were joined keep their BOMs */
    if (ag__span_starts_with(line, mark)) line = ag__span_slice(line, mark.length, line.length);
    if (is_blank(line)) return AG_OK;
    cJSON    *object;
    ag_status status = ag__json_parse(&(ag__json_source){r->path, r->line, .allow_nul = true}, line.data,
                                      line.length, &object);
    bool      is_bad = status == AG_ERR_FILE;
    if (status == AG_OK) {
        ag__row row = {.kind = AG__TEXT_ROW};
        status      = read_row(r, object, &row);
        if (status == AG_OK) status = r->visit(r->user, &row);
        if (status != AG_OK) ag__prefix_error("%s:%zu", r->path, r->line);
        is_bad = status == AG_ERR_INVALID;
        cJSON_Delete(object);
    }
    if (is_bad) note_bad_row(r);
    return is_bad ? AG_OK : status;
}

static ag_status take_lines(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    reader *r = user;
    for (size_t from = fresh; *taken < text.length; from = *taken, r->line++) {
        size_t end = ag__min(ag__span_find(text, from, ag__span_of("\n")), text.length);
        if (end - *taken > MAX_LINE_BYTES)
            return AG__FAIL(AG_ERR_FILE, "%s:%zu: the line is longer than the limit of %d MB", r->path,
                            r->line, MAX_LINE_BYTES >> 20);
        if (end == text.length && !is_end) break;
        AG__TRY(read_line(r, ag__span_slice(text, *taken, end)));
        *taken = ag__min(end + 1, text.length);
    }
    return AG_OK;
}

ag_status ag__jsonl_read(const char *path, ag__row_fn visit, void *user) {
    reader    r      = {.path = path, .line = 1, .visit = visit, .user = user};
    ag_status status = ag__stream_text(path, take_lines, &r);
    if (r.n_bad > r.n_listed)
        ag__string_printf(&r.report, "\nand %zu more bad rows; JSONL has one whole object on each line",
                          r.n_bad - r.n_listed);
    if (status == AG_OK && r.n_bad > 0)
        status = r.report.failed ? AG__NO_MEMORY() : AG__FAIL(AG_ERR_FILE, "%s", r.report.data);
    free(r.report.data);
    free(r.messages.items);
    return status;
}
