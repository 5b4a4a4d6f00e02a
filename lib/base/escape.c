/* Shows text so that a terminal prints it and does not obey it. */
#include <anegrad/base.h>

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

/* C0, DEL and C1, and the codes that reorder the rest of a line. */
static bool is_control(int32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x202a && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

/* Writes the first character of `text` as it is to be shown, and returns how many bytes it takes there. */
static size_t show_character(const char *text, size_t length, bool keeps_lines, char shown[8]) {
    int32_t          code;
    utf8proc_ssize_t taken = utf8proc_iterate((const unsigned char *)text, (utf8proc_ssize_t)length, &code);
    if (taken < 0) {
        snprintf(shown, 8, "\\x%02x", (unsigned char)*text);
        return 1;
    }
    bool is_layout = code == '\n' || code == '\t' || (code == '\r' && length > 1 && text[1] == '\n');
    if (!is_control(code) || (keeps_lines && is_layout))
        snprintf(shown, 8, "%.*s", (int)taken, text);
    else if (code == '\n' || code == '\t' || code == '\r')
        snprintf(shown, 8, "\\%c", code == '\n' ? 'n' : code == '\t' ? 't' : 'r');
    else
        snprintf(shown, 8, code < 0x80 ? "\\x%02x" : "\\u%04x", (unsigned)code & 0xffff);
    return (size_t)taken;
}

size_t ag_escape(const char *text, size_t length, int keep_lines, char *out, size_t size_bytes) {
    size_t at = 0, used = 0;
    if (size_bytes == 0) return 0;
    while (at < length) {
        char   shown[8];
        size_t taken = show_character(text + at, length - at, keep_lines, shown), n_shown = strlen(shown);
        if (n_shown >= size_bytes - used) break;
        memcpy(out + used, shown, n_shown);
        used += n_shown;
        at += taken;
    }
    out[used] = '\0';
    return at;
}
