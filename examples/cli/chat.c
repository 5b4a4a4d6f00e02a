/* anegrad chat: a conversation in the model's own format, one line of standard input to a turn. */
#include "inference.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct chat {
    cli_inference inference;
    bool          as_json, is_interactive;
    const char  **roles;
    char        **contents;
    size_t        n_messages;
    int32_t      *prompt; /* of the last reply */
    size_t        n_prompt;
    ag_generation reply;
} chat;

static int add_message(chat *c, const char *role, const char *content) {
    const char **roles = realloc(c->roles, (c->n_messages + 1) * sizeof *roles);
    if (roles) c->roles = roles;
    char **contents = realloc(c->contents, (c->n_messages + 1) * sizeof *contents);
    if (contents) c->contents = contents;
    char *copy = roles && contents ? strdup(content) : NULL;
    if (!copy) return cli_fail("out of memory");
    roles[c->n_messages]      = role;
    contents[c->n_messages++] = copy;
    return CLI_DONE;
}

/* At a terminal, Ctrl-C ends the reply and not the chat. */
static int take_turn(chat *c, const char *question) {
    int exit_status = add_message(c, "user", question);
    if (exit_status != CLI_DONE) return exit_status;
    ag_free(c->prompt);
    exit_status = cli_exit_status(ag_tokenizer_encode_chat(c->inference.tokenizer, c->roles,
                                                           (const char *const *)c->contents, c->n_messages,
                                                           &c->prompt, &c->n_prompt));
    if (exit_status == CLI_DONE)
        exit_status = cli_inference_generate(&c->inference, c->prompt, c->n_prompt, &c->reply);
    if (exit_status != CLI_DONE && !(exit_status == CLI_INTERRUPTED && c->is_interactive)) return exit_status;
    if (!c->as_json) fputs(c->is_interactive ? "\n\n" : "\n", stdout);
    fflush(stdout);
    return add_message(c, "assistant", c->reply.text);
}

static int take_turns(chat *c) {
    char  *line        = NULL;
    size_t capacity    = 0;
    int    exit_status = CLI_DONE;
    if (c->is_interactive) fputs("Ctrl-C stops a reply, and Ctrl-D ends the chat.\n\n", stderr);
    while (exit_status == CLI_DONE) {
        if (c->is_interactive) fputs("> ", stderr);
        if (getline(&line, &capacity, stdin) < 0) break;
        size_t length = strlen(line);
        while (length > 0 && strchr("\r\n", line[length - 1]))
            line[--length] = '\0';
        if (length > 0) exit_status = take_turn(c, line);
    }
    if (c->is_interactive) fputc('\n', stderr);
    free(line);
    return exit_status;
}

static void print_json(const chat *c) {
    cli_json json = cli_json_begin(stdout);
    cli_json_open(&json, "messages", '[');
    for (size_t i = 0; i < c->n_messages; i++) {
        cli_json_open(&json, NULL, '{');
        cli_json_string(&json, "role", c->roles[i]);
        cli_json_string(&json, "content", c->contents[i]);
        cli_json_close(&json, '}');
    }
    cli_json_close(&json, ']');
    cli_json_string(&json, "text", c->reply.text);
    cli_json_ids(&json, "ids", c->reply.ids, c->reply.n_ids);
    cli_json_ids(&json, "prompt_ids", c->prompt, c->n_prompt);
    cli_json_string(&json, "device", ag_device_name(c->inference.device));
    cli_json_end(&json);
}

/* A model that cannot chat says so before anyone has typed a question. */
static int check_template(const ag_tokenizer *tokenizer) {
    int32_t  *ids;
    size_t    n_ids;
    ag_status status =
        ag_tokenizer_encode_chat(tokenizer, (const char *[]){"user"}, (const char *[]){"?"}, 1, &ids, &n_ids);
    ag_free(ids);
    return status == AG_OK ? CLI_DONE
                           : cli_fail("%s; \"anegrad generate\" takes a raw prompt", ag_last_error());
}

int cli_chat(const cli_call *call) {
    chat                 c       = {.reply = AG_INIT(ag_generation)};
    ag_generator_options options = {sizeof options, .max_tokens = 2048, .temperature = 0.6, .top_p = 1};
    const char          *system = NULL, *question = NULL;
    const cli_flag       flags[] = {
              {"--system", "TEXT", "the system message (the model's own)", .text = &system},
              {"--prompt", "TEXT", "answer this one message, and leave standard input alone", .text = &question},
              CLI_SAMPLING_FLAGS(&options, "2048", "0.6"),
              CLI_INFERENCE_FLAGS(&c.inference),
              CLI_JSON_FLAG(&c.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    c.is_interactive = !question && isatty(STDIN_FILENO);

    exit_status = cli_inference_open(call, &c.inference);
    if (exit_status == CLI_DONE) exit_status = check_template(c.inference.tokenizer);
    if (exit_status == CLI_DONE) exit_status = cli_inference_add_generator(&c.inference, options, c.as_json);
    if (exit_status == CLI_DONE && system) exit_status = add_message(&c, "system", system);
    if (exit_status == CLI_DONE) exit_status = question ? take_turn(&c, question) : take_turns(&c);
    if (exit_status == CLI_DONE && c.as_json) print_json(&c);

    for (size_t i = 0; i < c.n_messages; i++)
        free(c.contents[i]);
    free(c.contents);
    free(c.roles);
    ag_free(c.prompt);
    cli_inference_close(&c.inference);
    return exit_status;
}
