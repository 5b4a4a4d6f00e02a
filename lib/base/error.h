/* Errors and notices. A failing call returns a status, and leaves its message in the thread for
 * ag_last_error(). Control codes in both are escaped here, so a format may quote users' text as it is. */
#ifndef AG_BASE_ERROR_H
#define AG_BASE_ERROR_H

#include <anegrad/base.h>

enum { AG__MESSAGE_BYTES = 2048 };

#define AG__PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* The arguments may include ag_last_error(). */
void ag__set_error(const char *format, ...) AG__PRINTF(1);
/* Puts "<text>: " before the thread's message. */
void ag__prefix_error(const char *format, ...) AG__PRINTF(1);
/* Sets a message of several lines, each of them an earlier message. */
void ag__set_error_lines(const char *lines);

/* Macros, so that static analysis sees which status comes back. */
#define AG__FAIL(status, ...) (ag__set_error(__VA_ARGS__), (status))
#define AG__CONTEXT(status, ...) (ag__prefix_error(__VA_ARGS__), (status))
#define AG__NO_MEMORY() AG__FAIL(AG_ERR_MEMORY, "out of memory")

#define AG__TRY(call)                               \
    do {                                            \
        ag_status try_status = (call);              \
        if (try_status != AG_OK) return try_status; \
    } while (0)

typedef struct ag__log {
    ag_log_fn write; /* may be NULL */
    void     *user;
} ag__log;

void ag__notice(const ag__log *log, const char *format, ...) AG__PRINTF(2);

#endif
