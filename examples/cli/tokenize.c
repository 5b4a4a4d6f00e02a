/* anegrad tokenize: the ids of a file's exact text, or of a conversation in the model's chat format. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct request {
    const char *model, *path, *text, *messages, *tools;
    cli_list    template_args;
    bool        adds_prompt, as_json;
} request;

static int read_stream(FILE *stream, const char *path, char **text, size_t *length) {
    for (size_t capacity = 1 << 16; !feof(stream); capacity *= 2) {
        char *larger = realloc(*text, capacity + 1);
        if (!larger) return cli_fail("%s: out of memory", path);
        *text = larger;
        *length += fread(*text + *length, 1, capacity - *length, stream);
        larger[*length] = '\0';
        if (ferror(stream)) return cli_fail("%s: cannot read: %s", path, strerror(errno));
    }
    return CLI_DONE;
}

/* *text is NUL-terminated. The caller frees it, even after a failure. */
static int read_file(const char *path, char **text, size_t *length) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return cli_fail("%s: cannot open: %s", path, strerror(errno));
    int exit_status = read_stream(stream, path, text, length);
    fclose(stream);
    return exit_status;
}

static void print_plain(const int32_t *ids, size_t n_ids) {
    for (size_t i = 0; i < n_ids; i++)
        printf("%s%d", i > 0 ? " " : "", ids[i]);
    putchar('\n');
}

static int print_text_ids(const ag_tokenizer *tokenizer, const char *name, const char *text, size_t length,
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
        print_plain(ids, n_ids);
    }
    ag_free(ids);
    return CLI_DONE;
}

static int print_file_ids(const ag_tokenizer *tokenizer, const request *r) {
    char  *text        = NULL;
    size_t length      = 0;
    int    exit_status = read_file(r->path, &text, &length);
    if (exit_status == CLI_DONE) exit_status = print_text_ids(tokenizer, r->path, text, length, r->as_json);
    free(text);
    return exit_status;
}

static int print_chat_json(const ag_tokenizer *tokenizer, const ag_chat_tokens *tokens) {
    char  *text;
    size_t length;
    int    exit_status =
        cli_exit_status(ag_tokenizer_decode(tokenizer, tokens->ids, tokens->n_ids, &text, &length));
    if (exit_status != CLI_DONE) return exit_status;
    cli_json json = cli_json_begin(stdout);
    cli_json_ids(&json, "ids", tokens->ids, tokens->n_ids);
    cli_json_text(&json, "text", text, length);
    if (tokens->loss_mask) {
        cli_json_open(&json, "trained", '[');
        for (size_t i = 0; i < tokens->n_ids; i++)
            cli_json_size(&json, NULL, tokens->loss_mask[i]);
        cli_json_close(&json, ']');
    }
    cli_json_end(&json);
    ag_free(text);
    return CLI_DONE;
}

static int read_json_file(const char *path, char **json) {
    size_t length      = 0;
    int    exit_status = read_file(path, json, &length);
    if (exit_status == CLI_DONE && *json && strlen(*json) < length)
        return cli_fail("%s: it holds a zero byte, so it is not JSON in UTF-8", path);
    return exit_status;
}

static int print_chat_ids(const ag_tokenizer *tokenizer, const request *r) {
    char          *messages = NULL, *tools = NULL;
    ag_chat_tokens tokens      = AG_INIT(ag_chat_tokens);
    int            exit_status = read_json_file(r->messages, &messages);
    if (exit_status == CLI_DONE && r->tools) exit_status = read_json_file(r->tools, &tools);
    ag_chat_options options = {sizeof options, r->adds_prompt, tools, r->template_args.items,
                               r->template_args.count};
    if (exit_status == CLI_DONE &&
        ag_tokenizer_encode_messages(tokenizer, messages, &options, &tokens) != AG_OK)
        exit_status = cli_fail("%s: %s", r->messages, ag_last_error());
    if (exit_status == CLI_DONE && r->as_json)
        exit_status = print_chat_json(tokenizer, &tokens);
    else if (exit_status == CLI_DONE)
        print_plain(tokens.ids, tokens.n_ids);
    ag_free(tokens.ids);
    ag_free(tokens.loss_mask);
    free(messages);
    free(tools);
    return exit_status;
}

int cli_tokenize(const cli_call *call) {
    request        r       = {0};
    const cli_flag flags[] = {
        {"--model", "PATH", "A model's folder or GGUF file, or a tokenizer.json.", .text = &r.model,
         .required = true},
        {"--data", "FILE", "A file to encode exactly as it is, with no special tokens added.",
         .text = &r.path},
        {"--text", "TEXT", "Text to encode in the same way.", .text = &r.text},
        {"--messages", "FILE", "A JSON array of messages, to encode with the chat template.",
         .text = &r.messages},
        {"--tools", "FILE", "A JSON array of tool definitions, for the chat template.", .text = &r.tools},
        {"--template-arg", "KEY=VALUE", "A variable for the chat template, such as enable_thinking=false.",
         .list = &r.template_args},
        {"--generation-prompt", NULL, "End the messages with the start of the next reply.",
         .on = &r.adds_prompt},
        CLI_JSON_FLAG(&r.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (!!r.path + !!r.text + !!r.messages != 1)
        return cli_usage_error(call, "give either --data, --text or --messages");
    if (!r.messages && (r.tools || r.template_args.count || r.adds_prompt))
        return cli_usage_error(call, "--tools, --template-arg and --generation-prompt need --messages");

    ag_tokenizer *tokenizer;
    exit_status = cli_exit_status(ag_tokenizer_load(r.model, &tokenizer));
    if (exit_status == CLI_DONE)
        exit_status = r.messages ? print_chat_ids(tokenizer, &r)
                      : r.text   ? print_text_ids(tokenizer, "--text", r.text, strlen(r.text), r.as_json)
                                 : print_file_ids(tokenizer, &r);
    ag_tokenizer_destroy(tokenizer);
    return exit_status;
}
