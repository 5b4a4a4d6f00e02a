#include "base/error.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[AG__MESSAGE_BYTES];

const char *ag_last_error(void) {
    return message;
}

const char *ag_version(void) {
    return AG__VERSION;
}

void ag__set_error(const char *format, ...) {
    char    text[AG__MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ag_escape(text, strlen(text), false, message, sizeof message);
}

void ag__prefix_error(const char *format, ...) {
    char    prefix[AG__MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    char cause[AG__MESSAGE_BYTES];
    memcpy(cause, message, sizeof cause);
    ag__set_error("%s: ", prefix);
    size_t length = strlen(message);
    ag_escape(cause, strlen(cause), true, message + length, sizeof message - length);
}

void ag__set_error_lines(const char *lines) {
    ag_escape(lines, strlen(lines), true, message, sizeof message);
}

void ag__notice(const ag__log *log, const char *format, ...) {
    if (!log || !log->write) return;
    char    text[AG__MESSAGE_BYTES], escaped[AG__MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ag_escape(text, strlen(text), false, escaped, sizeof escaped);
    log->write(log->user, escaped);
}
