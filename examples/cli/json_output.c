/* Writes JSON to a stream. The command never sets a locale, so numbers have a decimal point. */
#include "cli.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static void put_quoted(FILE *stream, const char *text, size_t length) {
    fputc('"', stream);
    for (size_t at = 0; at < length;) {
        int32_t          code;
        utf8proc_ssize_t taken =
            utf8proc_iterate((const unsigned char *)text + at, (utf8proc_ssize_t)(length - at), &code);
        if (taken < 0)
            fputs("\\ufffd", stream);
        else if (code == '"' || code == '\\' || code == '\n')
            fprintf(stream, "\\%c", code == '\n' ? 'n' : code);
        else if (code < ' ' || (code >= 0x7f && code < 0xa0)) /* terminals obey DEL and C1 too */
            fprintf(stream, "\\u%04x", code);
        else
            fwrite(text + at, 1, (size_t)taken, stream);
        at += taken < 0 ? 1 : (size_t)taken;
    }
    fputc('"', stream);
}

/* Writes what goes before a value. */
static FILE *member(cli_json *json, const char *key) {
    if (json->needs_comma) fputs(", ", json->stream);
    json->needs_comma = true;
    if (key) {
        put_quoted(json->stream, key, strlen(key));
        fputs(": ", json->stream);
    }
    return json->stream;
}

cli_json cli_json_begin(FILE *stream) {
    fputc('{', stream);
    return (cli_json){stream, false};
}

void cli_json_end(cli_json *json) {
    fputs("}\n", json->stream);
}

void cli_json_open(cli_json *json, const char *key, char bracket) {
    fputc(bracket, member(json, key));
    json->needs_comma = false;
}

void cli_json_close(cli_json *json, char bracket) {
    fputc(bracket, json->stream);
    json->needs_comma = true;
}

void cli_json_number(cli_json *json, const char *key, double value) {
    char digits[32] = "null";
    for (int precision = 15; precision <= 17 && isfinite(value); precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value) break;
    }
    fputs(digits, member(json, key));
}

void cli_json_size(cli_json *json, const char *key, uint64_t value) {
    fprintf(member(json, key), "%" PRIu64, value);
}

void cli_json_bool(cli_json *json, const char *key, bool value) {
    fputs(value ? "true" : "false", member(json, key));
}

void cli_json_string(cli_json *json, const char *key, const char *text) {
    if (text)
        cli_json_text(json, key, text, strlen(text));
    else
        fputs("null", member(json, key));
}

void cli_json_text(cli_json *json, const char *key, const char *text, size_t length) {
    put_quoted(member(json, key), text, length);
}

void cli_json_ids(cli_json *json, const char *key, const int32_t *ids, size_t n_ids) {
    cli_json_open(json, key, '[');
    for (size_t i = 0; i < n_ids; i++)
        fprintf(member(json, NULL), "%" PRId32, ids[i]);
    cli_json_close(json, ']');
}
