/* Reports a file's bad rows together, each with its line. */
#include "text/data/rows.h"

#include <stdlib.h>

enum {
    MAX_BAD_ROWS     = 1000,
    MAX_ROWS_LISTED  = 10,
    MAX_REPORT_BYTES = AG__MESSAGE_BYTES - 400,
    LONG_CAUSE_BYTES = 120
};

ag_status ag__row_sink_refuse(ag__row_sink *sink) {
    const char *message  = ag_last_error();
    bool        has_room = sink->n_listed == sink->n_bad && sink->n_listed < MAX_ROWS_LISTED &&
                    (sink->n_listed == 0 || sink->report.length + strlen(message) <= MAX_REPORT_BYTES);
    if (has_room) ag__string_printf(&sink->report, "%s%s", sink->n_listed++ ? "\n" : "", message);
    if (++sink->n_bad < MAX_BAD_ROWS) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "the rest of %s was not read", sink->name);
}

/* A long explanation is given once. */
static void shorten_repeat(ag__row_sink *sink) {
    const char *cause = ag_last_error();
    if (strlen(cause) > LONG_CAUSE_BYTES && ag__span_is(ag__span_of_string(&sink->last_cause), cause)) {
        ag__set_error("the same");
        return;
    }
    sink->last_cause.length = 0;
    ag__span_append(&sink->last_cause, ag__span_of(cause));
}

ag_status ag__row_sink_take(ag__row_sink *sink, size_t line, cJSON *object) {
    ag_status status = cJSON_IsObject(object)
                           ? sink->visit(sink->user, object)
                           : AG__BAD_ROW("a row must be an object, not %s", ag__json_kind(object));
    cJSON_Delete(object);
    if (status == AG_OK) return AG_OK;
    if (status == AG_ERR_INVALID) shorten_repeat(sink);
    ag__prefix_error("%s:%zu", sink->name, line);
    return status == AG_ERR_INVALID ? ag__row_sink_refuse(sink) : status;
}

ag_status ag__row_sink_finish(ag__row_sink *sink, ag_status status) {
    if (sink->n_bad > 0 && (status == AG_OK || status == AG_ERR_FILE)) {
        if (sink->n_bad > sink->n_listed)
            ag__string_printf(&sink->report, "\nand %zu more bad rows", sink->n_bad - sink->n_listed);
        if (status != AG_OK) ag__string_printf(&sink->report, "\n%s", ag_last_error());
        status = sink->report.failed ? AG__NO_MEMORY() : AG_ERR_FILE;
        if (status == AG_ERR_FILE) ag__set_error_lines(sink->report.data);
    }
    free(sink->report.data);
    free(sink->last_cause.data);
    return status;
}
