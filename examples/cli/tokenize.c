/* anegrad tokenize: the ids of a file's exact text. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int read_stream(FILE *stream, const char *path, char **text, size_t *length) {
    for (size_t capacity = 1 << 16; !feof(stream); capacity *= 2) {
        char *larger = realloc(*text, capacity);
        if (!larger) return cli_fail("%s: out of memory", path);
        *text = larger;
        *length += fread(*text + *length, 1, capacity - *length, stream);
        if (ferror(stream)) return cli_fail("%s: cannot read: %s", path, strerror(errno));
    }
    return CLI_DONE;
}

static int print_ids(const ag_tokenizer *tokenizer, const char *name, const char *text, size_t length,
                     bool as_json) {
    int32_t *ids;
    size_t   n_ids;
    if (ag_tokenizer_encode(tokenizer, text, length, 0, &ids, &n_ids) != AG_OK)
        return cli_fail("%s: %s", name, ag_last_error());
    if (as_json) {
        cli_json json = cli_json_begin(stdout);
        cli_json_ids(&json, "ids", ids, n_ids);
        cli_json_end(&json);
    } else {
        for (size_t i = 0; i < n_ids; i++)
            printf("%s%d", i > 0 ? " " : "", ids[i]);
        putchar('\n');
    }
    ag_free(ids);
    return CLI_DONE;
}

static int print_file_ids(const ag_tokenizer *tokenizer, const char *path, bool as_json) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return cli_fail("%s: cannot open: %s", path, strerror(errno));
    char  *text        = NULL;
    size_t length      = 0;
    int    exit_status = read_stream(stream, path, &text, &length);
    fclose(stream);
    if (exit_status == CLI_DONE) exit_status = print_ids(tokenizer, path, text, length, as_json);
    free(text);
    return exit_status;
}

int cli_tokenize(const cli_call *call) {
    const char    *model = NULL, *path = NULL, *text = NULL;
    bool           as_json = false;
    const cli_flag flags[] = {
        {"--model", "DIR", "a model folder, or a tokenizer.json", .text = &model, .required = true},
        {"--data", "FILE", "a file, taken exactly as it is, with no special tokens added", .text = &path},
        {"--text", "TEXT", "text to take in place of a file", .text = &text},
        CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (!path == !text) return cli_usage_error(call, "give either --data or --text");

    ag_tokenizer *tokenizer;
    exit_status = cli_exit_status(ag_tokenizer_load(model, &tokenizer));
    if (exit_status == CLI_DONE)
        exit_status = text ? print_ids(tokenizer, "--text", text, strlen(text), as_json)
                           : print_file_ids(tokenizer, path, as_json);
    ag_tokenizer_destroy(tokenizer);
    return exit_status;
}
