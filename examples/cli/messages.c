/* Errors, notices, output that holds users' text, and suggestions for misspelt words. */
#include "cli.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_WORD = 63, MESSAGE_BYTES = 16384 };

static ag_log_fn diverted_to;

void cli_divert_messages(ag_log_fn to) {
    diverted_to = to;
}

static void write_escaped(FILE *stream, const char *text, size_t length) {
    char piece[4096];
    for (size_t at = 0; at < length;) {
        at += ag_escape(text + at, length - at, true, piece, sizeof piece);
        fputs(piece, stream);
    }
}

void cli_write(FILE *stream, const char *text, size_t length) {
    if (stream == stderr || isatty(fileno(stream)))
        write_escaped(stream, text, length);
    else
        fwrite(text, 1, length, stream);
}

void cli_print(FILE *stream, const char *format, ...) {
    char   *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) {
        cli_log(NULL, "out of memory: some output is missing");
        return;
    }
    cli_write(stream, text, (size_t)length);
    free(text);
}

static void print_line(const char *format, va_list arguments) {
    char message[MESSAGE_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    (diverted_to ? diverted_to : cli_log)(NULL, message);
}

int cli_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
    return CLI_FAILED;
}

int cli_usage_error(const cli_call *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
    if (!diverted_to)
        fprintf(stderr, "See \"anegrad %s%s--help\".\n", call ? call->name : "", call ? " " : "");
    return CLI_USAGE;
}

int cli_exit_status(ag_status status) {
    if (status == AG_OK) return CLI_DONE;
    cli_fail("%s", ag_last_error());
    return status == AG_ERR_CANCELLED ? CLI_INTERRUPTED : CLI_FAILED;
}

void cli_log(void *user, const char *message) {
    (void)user;
    char escaped[MESSAGE_BYTES];
    /* The library has escaped its own message, so a line end that is left in it parts the items of a list. */
    bool has_list = strchr(ag_last_error(), '\n') && strstr(message, ag_last_error());
    ag_escape(message, strlen(message), has_list, escaped, sizeof escaped);
    fprintf(stderr, "anegrad: %s\n", escaped);
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Insertions, deletions, changes and swaps of neighbours that turn a into b. */
static size_t edit_distance(const char *a, const char *b) {
    size_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1], n = strlen(a), m = strlen(b);
    if (n > LONGEST_WORD || m > LONGEST_WORD) return SIZE_MAX;
    for (size_t i = 0; i <= n; i++)
        for (size_t j = 0; j <= m; j++) {
            cost[i][j] = i + j;
            if (!i || !j) continue;
            cost[i][j] = smaller(smaller(cost[i - 1][j], cost[i][j - 1]) + 1,
                                 cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                cost[i][j] = smaller(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    return cost[n][m];
}

void cli_suggest(cli_suggestion *suggestion, const char *candidate) {
    const char *word   = suggestion->word + strspn(suggestion->word, "-");
    const char *name   = candidate + strspn(candidate, "-");
    size_t      shared = smaller(strlen(word), strlen(name)), distance = edit_distance(word, name);
    /* One starts the other, as in --temp for --temperature or --batch-size for --batch. */
    bool is_prefix = shared >= 3 && strncmp(word, name, shared) == 0;
    if (!is_prefix && distance > (shared > 4 ? 2 : 1)) return;
    if (suggestion->best && distance >= suggestion->distance) return;
    suggestion->best     = candidate;
    suggestion->distance = distance;
}
