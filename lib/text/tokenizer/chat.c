#include "text/tokenizer/chat.h"

#include "base/options.h"
#include "text/tokenizer/encoder.h"

#include <stdio.h>
#include <stdlib.h>

struct ag__turn_markers {
    const char *start, *reply_header, *end;
};

static const struct ag__turn_markers known_markers[] = {
    {"<|im_start|>", "assistant\n", "<|im_end|>"},
    {"<|start_header_id|>", "assistant<|end_header_id|>\n\n", "<|eot_id|>"},
};

typedef struct conversation {
    const ag__message *messages;
    size_t             n_messages;
    bool               prompts_reply, has_fixed_date;
    bool               is_dated; /* set by rendering */
} conversation;

static ag__value message_list(ag__jinja *jinja, const conversation *c) {
    ag__value list = ag__value_collect(jinja, AG__VALUE_LIST, NULL, c->n_messages);
    for (size_t i = 0; list.count && i < c->n_messages; i++) {
        const ag__message *message  = &c->messages[i];
        ag__value          fields[] = {
                     ag__value_named("role", ag__value_string(message->role)),
                     ag__value_named("content", ag__value_string(message->content)),
                     ag__value_named("reasoning_content", ag__value_string(message->reasoning)),
        };
        list.items[i] = ag__value_collect(jinja, AG__VALUE_OBJECT, fields, message->reasoning.data ? 3 : 2);
    }
    return list;
}

/* Ample for a template that passes over each message a few dozen times. */
static size_t render_budget(const conversation *c) {
    size_t budget = 1 << 22;
    for (size_t i = 0; i < c->n_messages; i++)
        budget += (1 << 16) + 64 * (c->messages[i].content.length + c->messages[i].reasoning.length);
    return budget;
}

static ag_status render(const ag_tokenizer *tokenizer, conversation *c, ag__string *text) {
    ag__jinja jinja = {.budget = render_budget(c), .today = {.tm_mday = 1, .tm_year = 100}};
    time_t    now   = time(NULL);
    if (!c->has_fixed_date) localtime_r(&now, &jinja.today);

    ag__value globals[4 + AG__N_ROLE_TOKENS] = {
        ag__value_named("messages", message_list(&jinja, c)),
        ag__value_named("add_generation_prompt", ag__value_boolean(c->prompts_reply)),
        ag__value_named("tools", (ag__value){.kind = AG__VALUE_NONE}),
        ag__value_named("documents", (ag__value){.kind = AG__VALUE_NONE}),
    };
    size_t n_globals = 4;
    for (size_t i = 0; i < AG__N_ROLE_TOKENS; i++)
        if (tokenizer->role_tokens[i])
            globals[n_globals++] = ag__value_named(ag__role_token_keys[i],
                                                   ag__value_string(ag__span_of(tokenizer->role_tokens[i])));
    ag_status status = ag__template_render(&tokenizer->chat.template, &jinja, globals, n_globals, text);
    c->is_dated      = jinja.has_read_date;
    ag__arena_free(&jinja.arena);
    return status;
}

static bool is_framed_by(ag__span text, const struct ag__turn_markers *markers) {
    char   reply[128];
    int    length   = snprintf(reply, sizeof reply, "%s%s", markers->start, markers->reply_header);
    size_t question = ag__span_find(text, 0, ag__span_of("QUESTION"));
    return question != SIZE_MAX &&
           ag__span_starts_with(ag__span_slice(text, question + strlen("QUESTION"), text.length),
                                ag__span_of(markers->end)) &&
           ag__span_find(text, question, (ag__span){reply, (size_t)length}) != SIZE_MAX;
}

/* Renders one question, and sees whose markers stand around it. */
static ag_status find_markers(ag_tokenizer *tokenizer) {
    ag__chat   *chat     = &tokenizer->chat;
    ag__message question = {.role = ag__span_of("user"), .content = ag__span_of("QUESTION")};
    ag__string  text     = {0};
    ag_status   status   = render(tokenizer, &(conversation){&question, 1, .prompts_reply = true}, &text);
    for (size_t i = 0; status == AG_OK && !chat->markers && i < AG__COUNT(known_markers); i++) {
        chat->turn_start_id = ag__added_token_id(tokenizer, known_markers[i].start);
        chat->turn_end_id   = ag__added_token_id(tokenizer, known_markers[i].end);
        if (chat->turn_start_id != AG__NO_TOKEN && chat->turn_end_id != AG__NO_TOKEN &&
            is_framed_by(ag__span_of_string(&text), &known_markers[i]))
            chat->markers = &known_markers[i];
    }
    free(text.data);
    if (status != AG_OK || chat->markers) return status;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "its turns are marked neither by the tokens <|im_start|> and <|im_end|> "
                    "(Qwen, SmolLM2) nor by <|start_header_id|> and <|eot_id|> (Llama 3)");
}

ag_status ag__chat_load(ag_tokenizer *tokenizer, const char *tokenizer_path) {
    ag__chat *chat = &tokenizer->chat;
    if (chat->source) {
        ag_status status = ag__template_parse(ag__span_of(chat->source), &chat->template);
        if (status == AG_OK) status = find_markers(tokenizer);
        if (status != AG_ERR_UNSUPPORTED) return status;
        ag__prefix_error("%s: unknown chat template", chat->path);
    } else {
        ag__set_error("%s has no chat template", tokenizer_path);
    }
    chat->refusal = ag__arena_string(&tokenizer->arena, ag_last_error(), strlen(ag_last_error()));
    return chat->refusal ? AG_OK : AG__NO_MEMORY();
}

/* Templates pass over a role that they do not know, so a misspelt one would vanish. */
static ag_status check_role(ag__span role, size_t index) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    for (size_t i = 0; i < AG__COUNT(roles); i++)
        if (ag__span_is(role, roles[i])) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID, "message %zu has the role \"%.*s\", not system, user, assistant or tool",
                    index + 1, (int)ag__min(role.length, 40), role.data);
}

static ag_status encode(ag__encoder *encoder, conversation *c, ag__ids *ids) {
    const ag_tokenizer *tokenizer = encoder->tokenizer;
    if (!tokenizer->chat.markers) return AG__FAIL(AG_ERR_UNSUPPORTED, "%s", tokenizer->chat.refusal);
    if (c->n_messages == 0) return AG__FAIL(AG_ERR_INVALID, "the conversation has no messages");
    for (size_t i = 0; i < c->n_messages; i++)
        AG__TRY(check_role(c->messages[i].role, i));
    ag__string text   = {0};
    ag_status  status = render(tokenizer, c, &text);
    if (status == AG_ERR_UNSUPPORTED) status = AG__CONTEXT(AG_ERR_INVALID, "the chat template fails");
    if (status == AG_OK) status = ag__encode(encoder, ag__span_of_string(&text), AG__TEXT_STARTS, ids);
    free(text.data);
    return status;
}

ag_status ag_tokenizer_encode_chat(const ag_tokenizer *tokenizer, const char *const *roles,
                                   const char *const *contents, size_t n_messages, int32_t **ids,
                                   size_t *n_ids) {
    *ids                  = NULL;
    *n_ids                = 0;
    ag__message *messages = calloc(ag__max(n_messages, 1), sizeof *messages);
    if (!messages) return AG__NO_MEMORY();
    for (size_t i = 0; i < n_messages; i++)
        messages[i] = (ag__message){.role = ag__span_of(roles[i]), .content = ag__span_of(contents[i])};
    ag__encoder encoder = {.tokenizer = tokenizer};
    ag__ids     found   = {0};
    ag_status status = encode(&encoder, &(conversation){messages, n_messages, .prompts_reply = true}, &found);
    ag__encoder_free(&encoder);
    free(messages);
    return ag__ids_finish(status, &found, ids, n_ids);
}

/* If the tokens from `at` on spell a reply's header, the first that is not wholly inside it; else 0. */
static size_t find_reply(const ag_tokenizer *tokenizer, const ag__ids *ids, size_t at) {
    ag__span header = ag__span_of(tokenizer->chat.markers->reply_header);
    for (; at < ids->count; at++) {
        ag__span piece = ag__token_bytes(tokenizer, ids->items[at]);
        if (header.length == 0 || (piece.length > header.length && ag__span_starts_with(piece, header)))
            return at;
        if (!ag__span_starts_with(header, piece)) break;
        header = ag__span_slice(header, piece.length, header.length);
    }
    return 0;
}

/* Returns how many replies there were. */
static size_t mark_replies(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first) {
    size_t n_replies = 0;
    for (size_t i = first; i < ids->count; i++) {
        size_t at = ids->items[i] == tokenizer->chat.turn_start_id ? find_reply(tokenizer, ids, i + 1) : 0;
        for (bool is_open = at > 0; is_open && at < ids->count; i = at++) {
            is_open = ids->items[at] != tokenizer->chat.turn_end_id;
            n_replies += !is_open;
            ids->items[at] |= AG__TRAINED;
        }
    }
    return n_replies;
}

ag_status ag__chat_encode_example(ag__encoder *encoder, const ag__message *messages, size_t n_messages,
                                  bool fixed_date, bool *is_dated, ag__ids *ids) {
    conversation c     = {messages, n_messages, .has_fixed_date = fixed_date};
    size_t       first = ids->count, n_replies = 0;
    AG__TRY(encode(encoder, &c, ids));
    *is_dated = c.is_dated;

    const struct ag__turn_markers *markers = encoder->tokenizer->chat.markers;
    for (size_t i = 0; i < n_messages; i++) {
        n_replies += ag__span_is(messages[i].role, "assistant");
        if (ag__span_find(messages[i].content, 0, ag__span_of(markers->start)) != SIZE_MAX ||
            ag__span_find(messages[i].content, 0, ag__span_of(markers->end)) != SIZE_MAX)
            return AG__FAIL(AG_ERR_INVALID, "message %zu holds %s or %s, which mark the turns", i + 1,
                            markers->start, markers->end);
    }
    size_t n_marked = mark_replies(encoder->tokenizer, ids, first);
    if (n_marked == n_replies) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID, "the chat template shows %zu of the %zu replies", n_marked, n_replies);
}

ag_status ag__chat_check(const ag_tokenizer *tokenizer) {
    return tokenizer->chat.markers ? AG_OK : AG__FAIL(AG_ERR_UNSUPPORTED, "%s", tokenizer->chat.refusal);
}

int32_t ag_tokenizer_turn_end_id(const ag_tokenizer *tokenizer) {
    return tokenizer->chat.markers ? tokenizer->chat.turn_end_id : AG__NO_TOKEN;
}

int32_t ag__chat_open_turn_end(const ag_tokenizer *tokenizer, const int32_t *prompt, size_t n_prompt) {
    const ag__chat *chat = &tokenizer->chat;
    for (size_t i = n_prompt; chat->markers && i-- > 0 && prompt[i] != chat->turn_end_id;)
        if (prompt[i] == chat->turn_start_id) return chat->turn_end_id;
    return AG__NO_TOKEN;
}

static ag_status add_template_arg(cJSON *object, const char *arg) {
    const char *equals = strchr(arg, '=');
    if (!equals || equals == arg)
        return AG__FAIL(AG_ERR_INVALID, "the template argument \"%.80s\" is not KEY=VALUE", arg);
    cJSON *value;
    if (ag__json_parse(&(ag__json_source){.name = ""}, equals + 1, strlen(equals + 1), &value) != AG_OK)
        value = cJSON_CreateString(equals + 1);
    char *key = strndup(arg, (size_t)(equals - arg));
    if (!key) cJSON_Delete(value);
    ag_status status = key ? ag__json_set(object, key, value) : AG__NO_MEMORY();
    free(key);
    return status;
}

ag_status ag__template_args_parse(const char *const *args, size_t n_args, cJSON **out) {
    *out             = n_args ? cJSON_CreateObject() : NULL;
    ag_status status = *out || !n_args ? AG_OK : AG__NO_MEMORY();
    for (size_t i = 0; i < n_args && status == AG_OK; i++)
        status = add_template_arg(*out, args[i]);
    if (status == AG_OK) return AG_OK;
    cJSON_Delete(*out);
    *out = NULL;
    return status;
}

static ag__span text_member(const cJSON *object, const char *key) {
    const char *text = cJSON_GetStringValue(ag__json_get(object, key));
    return text ? ag__span_of(text) : (ag__span){0};
}

static ag_status encode_conversation(ag__encoder *encoder, const ag__conversation *given, bool prompts_reply,
                                     ag__chat_examples *examples) {
    size_t       count = (size_t)cJSON_GetArraySize(given->messages), i = 0;
    ag__message *messages = calloc(count + 1, sizeof *messages);
    if (!messages) return AG__NO_MEMORY();
    bool is_plain = !given->tools && !given->arguments && !given->defaults;
    for (const cJSON *item = count ? given->messages->child : NULL; item; item = item->next, i++) {
        messages[i] = (ag__message){text_member(item, "role"), text_member(item, "content"),
                                    text_member(item, "reasoning_content")};
        is_plain &= messages[i].role.data && messages[i].content.data && !ag__json_get(item, "tool_calls") &&
                    !ag__json_get(item, "weight") && !(given->is_untrained && given->is_untrained[i]);
    }
    examples->ids.count = examples->ends.count = 0;
    ag_status status =
        !is_plain
            ? AG__FAIL(AG_ERR_UNSUPPORTED, "only plain messages are supported, with no tools or arguments")
        : prompts_reply
            ? encode(encoder, &(conversation){messages, count, .prompts_reply = true}, &examples->ids)
            : ag__chat_encode_example(encoder, messages, count, given->has_fixed_date, &examples->is_dated,
                                      &examples->ids);
    free(messages);
    AG__TRY(status);
    size_t *end = AG__PUSH(&examples->ends);
    if (!end) return AG__NO_MEMORY();
    *end = examples->ids.count;
    return AG_OK;
}

ag_status ag__chat_encode(ag__encoder *encoder, const ag__conversation *given, ag__chat_examples *examples) {
    return encode_conversation(encoder, given, false, examples);
}

void ag__chat_examples_free(ag__chat_examples *examples) {
    free(examples->ids.items);
    free(examples->ends.items);
}

ag_status ag_tokenizer_encode_messages(const ag_tokenizer *tokenizer, const char *messages,
                                       const ag_chat_options *options, ag_chat_tokens *result) {
    ag_chat_options o;
    ag_chat_tokens  tokens = {0};
    ag__result_write(result, &tokens, sizeof tokens);
    AG__TRY(ag__options_read(options, &o, sizeof o, "ag_chat_options"));
    if (o.tools || o.n_template_args)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "only plain messages are supported, with no tools or arguments");
    cJSON *list;
    AG__TRY(ag__json_parse(&(ag__json_source){.name = "messages"}, messages, strlen(messages), &list));
    ag__encoder       encoder  = {.tokenizer = tokenizer};
    ag__chat_examples examples = {0};
    ag_status         status   = encode_conversation(&encoder, &(ag__conversation){.messages = list},
                                                     o.add_generation_prompt, &examples);
    if (status == AG_OK && !o.add_generation_prompt && !(tokens.loss_mask = malloc(examples.ids.count + 1)))
        status = AG__NO_MEMORY();
    for (size_t i = 0; tokens.loss_mask && i < examples.ids.count; i++) {
        tokens.loss_mask[i] = (examples.ids.items[i] & AG__TRAINED) != 0;
        examples.ids.items[i] &= ~AG__TRAINED;
    }
    status = ag__ids_finish(status, &examples.ids, &tokens.ids, &tokens.n_ids);
    ag__result_write(result, &tokens, sizeof tokens);
    free(examples.ends.items);
    ag__encoder_free(&encoder);
    cJSON_Delete(list);
    return status;
}
