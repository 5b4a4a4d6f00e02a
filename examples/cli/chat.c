/* anegrad chat: a conversation in the model's own format. Each line of standard input is one message. */
#include "inference.h"

#include <cjson/cJSON.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

typedef struct chat {
    cli_inference  inference;
    cli_list       template_args;
    bool           as_json, is_interactive;
    cJSON         *messages;
    ag_chat_tokens prompt; /* of the last reply */
    ag_generation  reply;
} chat;

static int add_message(chat *c, const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    if (cJSON_AddStringToObject(message, "role", role) &&
        cJSON_AddStringToObject(message, "content", content) && cJSON_AddItemToArray(c->messages, message))
        return CLI_DONE;
    cJSON_Delete(message);
    return cli_fail("out of memory");
}

static void drop_last_message(chat *c) {
    cJSON_DeleteItemFromArray(c->messages, cJSON_GetArraySize(c->messages) - 1);
}

static ag_status encode(chat *c) {
    ag_chat_options options       = AG_INIT(ag_chat_options);
    options.add_generation_prompt = true;
    options.template_args         = c->template_args.items;
    options.n_template_args       = c->template_args.count;
    ag_free(c->prompt.ids);
    c->prompt        = (ag_chat_tokens)AG_INIT(ag_chat_tokens);
    char     *json   = cJSON_PrintUnformatted(c->messages);
    ag_status status = ag_tokenizer_encode_messages(c->inference.tokenizer, json, &options, &c->prompt);
    cJSON_free(json);
    return status;
}

/* At a terminal, Ctrl-C ends the reply and not the chat. A question that got no reply is forgotten. */
static int take_turn(chat *c, const char *question) {
    int exit_status = add_message(c, "user", question);
    if (exit_status == CLI_DONE) exit_status = cli_exit_status(encode(c));
    if (exit_status == CLI_DONE)
        exit_status = cli_inference_generate(&c->inference, c->prompt.ids, c->prompt.n_ids, &c->reply);
    if (exit_status != CLI_DONE && !(exit_status == CLI_INTERRUPTED && c->is_interactive)) return exit_status;
    if (!c->as_json) fputs(c->is_interactive ? "\n\n" : "\n", stdout);
    fflush(stdout);
    if (c->reply.n_ids) return add_message(c, "assistant", c->reply.text);
    drop_last_message(c);
    return CLI_DONE;
}

/* The length of the longest prefix that is UTF-8 with no NUL. */
static size_t text_length(const char *bytes, size_t length) {
    size_t at = 0;
    for (int32_t code; at < length && bytes[at];) {
        utf8proc_ssize_t taken =
            utf8proc_iterate((const unsigned char *)bytes + at, (utf8proc_ssize_t)(length - at), &code);
        if (taken < 0) break;
        at += (size_t)taken;
    }
    return at;
}

static int take_line(chat *c, char *line, size_t length, size_t number) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    while (length > 0 && (line[length - 1] == '\n' || line[length - 1] == '\r'))
        line[--length] = '\0';
    size_t n_valid = text_length(line, length);
    if (n_valid < length) {
        cli_fail("line %zu is left out of the chat: it is not UTF-8 text, from byte %zu on", number,
                 n_valid + 1);
        return CLI_DONE;
    }
    if (number == 1 && strncmp(line, byte_order_mark, 3) == 0) line += 3;
    return *line ? take_turn(c, line) : CLI_DONE;
}

static int take_turns(chat *c) {
    char  *line        = NULL;
    size_t capacity    = 0;
    int    exit_status = CLI_DONE;
    if (c->is_interactive) fputs("Ctrl-C stops a reply, and Ctrl-D ends the chat.\n\n", stderr);
    for (size_t number = 1; exit_status == CLI_DONE; number++) {
        if (c->is_interactive) fputs("> ", stderr);
        ssize_t length = getline(&line, &capacity, stdin);
        if (length < 0) break;
        exit_status = take_line(c, line, (size_t)length, number);
    }
    if (c->is_interactive) fputc('\n', stderr);
    free(line);
    return exit_status;
}

static void print_json(const chat *c) {
    const cJSON *message, *member;
    cli_json     json = cli_json_begin(stdout);
    cli_json_open(&json, "messages", '[');
    cJSON_ArrayForEach (message, c->messages) {
        cli_json_open(&json, NULL, '{');
        cJSON_ArrayForEach (member, message) {
            cli_json_string(&json, member->string, member->valuestring);
        }
        cli_json_close(&json, '}');
    }
    cli_json_close(&json, ']');
    cli_json_string(&json, "text", c->reply.text);
    cli_json_ids(&json, "ids", c->reply.ids, c->reply.n_ids);
    cli_json_ids(&json, "prompt_ids", c->prompt.ids, c->reply.n_ids ? c->prompt.n_ids : 0);
    cli_json_string(&json, "device", ag_device_name(c->inference.device));
    cli_json_end(&json);
}

/* A model that cannot chat says so before anyone has typed a question. */
static int check_template(const cli_call *call, chat *c) {
    if (add_message(c, "user", "?") != CLI_DONE) return CLI_FAILED;
    ag_status status = encode(c);
    drop_last_message(c);
    if (status == AG_ERR_INVALID && c->template_args.count)
        return cli_usage_error(call, "%s", ag_last_error());
    return status == AG_OK ? CLI_DONE
                           : cli_fail("%s; \"anegrad generate\" takes a raw prompt", ag_last_error());
}

static int check_text(const char *flag, const char *text) {
    if (!text || !text[text_length(text, strlen(text))]) return CLI_DONE;
    return cli_fail("%s is not UTF-8 text, from byte %zu on", flag, text_length(text, strlen(text)) + 1);
}

int cli_chat(const cli_call *call) {
    chat           c      = {.reply              = AG_INIT(ag_generation),
                             .inference.sampling = {.max_tokens = 2048, .temperature = 0.6}};
    const char    *system = NULL, *question = NULL;
    const cli_flag flags[] = {
        {"--system", "TEXT", "The system message. Default: the template's own.", .text = &system},
        {"--prompt", "TEXT", "Answer this one message, and do not read standard input.", .text = &question},
        {"--template-arg", "KEY=VALUE", "A variable for the chat template, such as enable_thinking=false.",
         .list = &c.template_args},
        CLI_SAMPLING_FLAGS(&c.inference, "2048", "0.6"),
        CLI_INFERENCE_FLAGS(&c.inference),
        CLI_JSON_FLAG(&c.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (check_text("--system", system) != CLI_DONE || check_text("--prompt", question) != CLI_DONE)
        return CLI_FAILED;
    c.is_interactive = !question && isatty(STDIN_FILENO);
    c.messages       = cJSON_CreateArray();

    exit_status = cli_inference_open(call, &c.inference);
    if (exit_status == CLI_DONE) exit_status = check_template(call, &c);
    if (exit_status == CLI_DONE) exit_status = cli_inference_add_generator(&c.inference, c.as_json);
    if (exit_status == CLI_DONE && system) exit_status = add_message(&c, "system", system);
    if (exit_status == CLI_DONE) exit_status = question ? take_turn(&c, question) : take_turns(&c);
    if (exit_status == CLI_DONE && c.as_json) print_json(&c);

    cJSON_Delete(c.messages);
    ag_free(c.prompt.ids);
    cli_inference_close(&c.inference);
    return exit_status;
}
