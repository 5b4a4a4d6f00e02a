/* What every anegrad header shares: status codes, the error message and the options convention.
 *
 * An options or result struct starts with `size`. Initialise it with AG_INIT, then assign fields by
 * name. A zero field takes its default, and NULL options take all defaults. Strings and options are
 * copied on entry. A handle may be used by one thread at a time. */
#ifndef ANEGRAD_BASE_H
#define ANEGRAD_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AG_API __attribute__((visibility("default")))

/* ag_device_options options = AG_INIT(ag_device_options); */
#ifdef __cplusplus
#define AG_INIT(type)               \
    ([] {                           \
        type value = {};            \
        value.size = sizeof(value); \
        return value;               \
    }())
#else
#define AG_INIT(type) \
    { .size = sizeof(type) }
#endif

/* Zero takes an option's default, so this stands for a real zero in the fields that allow it. */
#define AG_ZERO (-1)

typedef enum ag_status {
    AG_OK              = 0,
    AG_ERR_INVALID     = 1, /* a wrong argument or a wrong kernel */
    AG_ERR_UNSUPPORTED = 2, /* valid, but not something anegrad or this device can do */
    AG_ERR_UNAVAILABLE = 3, /* the device is absent, or another process holds what is needed */
    AG_ERR_MEMORY      = 4,
    AG_ERR_FILE        = 5, /* a file is missing, malformed or could not be written */
    AG_ERR_DEVICE      = 6, /* the device failed while working */
    AG_ERR_RESTART     = 7, /* the process has used up its ANE programs: save, and start a new process */
    AG_ERR_CANCELLED   = 8, /* a callback asked to stop */
    AG_ERR_DIVERGED    = 9  /* the numbers are no longer finite */
} ag_status;

/* Why this thread's last failing call failed. Valid until its next call into anegrad. */
AG_API const char *ag_last_error(void);

/* "major.minor.patch" */
AG_API const char *ag_version(void);

/* Frees text or an array that a call handed over to the caller. Accepts NULL. */
AG_API void ag_free(void *memory);

/* Receives a notice that is not an error: one line, with no newline. Called on the caller's thread. */
typedef void (*ag_log_fn)(void *user, const char *message);

/* Asked often during long work, on the caller's thread. Non-zero stops the work. */
typedef int (*ag_stop_fn)(void *user);

/* Copies text so that a terminal shows it and does not obey it: a control code, or a byte that is not
 * UTF-8, becomes an escape such as \x1b. Non-zero `keep_lines` leaves line ends and tabs alone. `out` gets
 * as many whole characters as fit, and a NUL. Returns how many bytes of `text` that was. The library's own
 * messages and notices are escaped already. */
AG_API size_t ag_escape(const char *text, size_t length, int keep_lines, char *out, size_t size_bytes);

/* The path of the model or data file that is mapped at `address`, or NULL. Reading a mapped file that
 * another program has shortened raises SIGBUS, and a handler for that signal may call this. */
AG_API const char *ag_mapped_file_at(const void *address);

#ifdef __cplusplus
}
#endif
#endif
