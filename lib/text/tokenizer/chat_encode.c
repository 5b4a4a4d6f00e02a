/* The public calls that encode a conversation, and template arguments as users write them. */
#include "base/encoding.h"
#include "base/options.h"
#include "text/tokenizer/chat_render.h"

#include <stdlib.h>

static ag_status parse_json(const char *name, const char *text, cJSON **out) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3; /* a BOM, as Windows editors write */
    const ag__json_source source = {.name = name, .allow_nul = true, .keep_number_text = true};
    ag_status             status = ag__json_parse(&source, text, strlen(text), out);
    return status == AG_ERR_FILE ? AG_ERR_INVALID : status;
}

/* Python's spellings count too: "False" as a string would be true. */
static ag_status parse_value(const char *text, cJSON **value) {
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < AG__COUNT(spellings); i++)
        if (strcmp(text, spellings[i][0]) == 0) text = spellings[i][1];
    ag_status status = parse_json("its value", text, value);
    if (status != AG_ERR_INVALID) return status;
    *value = cJSON_CreateString(text);
    return *value ? AG_OK : AG__NO_MEMORY();
}

static ag_status add_template_arg(cJSON *object, const char *arg) {
    size_t length = strspn(arg, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
    if (length == 0 || arg[length] != '=')
        return AG__FAIL(AG_ERR_INVALID,
                        "the template argument \"%.80s\" is not KEY=VALUE, with a variable's name as KEY",
                        arg);
    if (ag__utf8_valid_length(arg, strlen(arg)) < strlen(arg))
        return AG__FAIL(AG_ERR_INVALID, "the template argument \"%.*s\" is not UTF-8",
                        (int)ag__min(length, 80), arg);
    cJSON *value;
    char  *key = strndup(arg, length);
    if (!key) return AG__NO_MEMORY();
    ag_status status = parse_value(arg + length + 1, &value);
    if (status == AG_OK) status = ag__json_set(object, key, value);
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

static ag_status encode_prompt(ag__chat_renderer *r, ag__value messages, ag__ids *ids) {
    ag__encoder encoder = {.tokenizer = r->tokenizer};
    ag__string  text    = {0};
    ag_status   status  = ag__chat_renderer_set_messages(r, messages);
    if (status == AG_OK) status = ag__chat_render_whole(r, true, &text);
    if (status == AG_OK) status = ag__encode(&encoder, ag__span_of_string(&text), AG__TEXT_STARTS, ids);
    ag__encoder_free(&encoder);
    free(text.data);
    return status;
}

ag_status ag_tokenizer_encode_chat(const ag_tokenizer *tokenizer, const char *const *roles,
                                   const char *const *contents, size_t n_messages, int32_t **ids,
                                   size_t *n_ids) {
    ag__chat_renderer r;
    ag__ids           found  = {0};
    ag_status         status = ag__chat_renderer_start(&r, tokenizer, &(ag__conversation){0});
    ag__message      *messages =
        status == AG_OK ? ag__jinja_allocate(&r.store, n_messages, sizeof *messages) : NULL;
    for (size_t i = 0; messages && i < n_messages; i++)
        messages[i] = (ag__message){.role = ag__span_of(roles[i]), .content = ag__span_of(contents[i])};
    if (status == AG_OK)
        status = messages ? encode_prompt(&r, ag__chat_plain_messages(&r, messages, n_messages), &found)
                          : AG__NO_MEMORY();
    ag__jinja_free(&r.store);
    return ag__ids_finish(status, &found, ids, n_ids);
}

ag_status ag__chat_encode_prompt(const ag_tokenizer *tokenizer, const ag__conversation *conversation,
                                 ag__ids *ids) {
    ag__chat_renderer r;
    ag_status         status = ag__chat_renderer_start(&r, tokenizer, conversation);
    if (status == AG_OK)
        status = encode_prompt(&r, ag__value_from_json(&r.store, conversation->messages), ids);
    ag__jinja_free(&r.store);
    return status;
}

static ag_status encode_with_prompt(const ag_tokenizer *tokenizer, const ag__conversation *conversation,
                                    ag_chat_tokens *tokens) {
    ag__ids   ids    = {0};
    ag_status status = ag__chat_encode_prompt(tokenizer, conversation, &ids);
    return ag__ids_finish(status, &ids, &tokens->ids, &tokens->n_ids);
}

static ag_status read_weights(const cJSON *messages, bool *is_untrained) {
    size_t index = 0;
    for (const cJSON *message = messages->child; message; message = message->next, index++) {
        const cJSON *weight = ag__json_get(message, "weight");
        if (weight && !(cJSON_IsNumber(weight) && (weight->valuedouble == 0 || weight->valuedouble == 1)))
            return AG__FAIL(AG_ERR_INVALID, "the \"weight\" of message %zu must be 0 or 1", index + 1);
        is_untrained[index] = weight && weight->valuedouble == 0;
    }
    return AG_OK;
}

static ag_status encode_with_mask(const ag_tokenizer *tokenizer, ag__conversation conversation,
                                  ag_chat_tokens *tokens) {
    ag__encoder       encoder = {.tokenizer = tokenizer};
    ag__chat_examples example = {0};
    bool *is_untrained = calloc((size_t)cJSON_GetArraySize(conversation.messages) + 1, sizeof *is_untrained);
    ag_status status   = is_untrained ? read_weights(conversation.messages, is_untrained) : AG__NO_MEMORY();
    conversation.is_untrained = is_untrained;
    if (status == AG_OK) status = ag__chat_make_examples(&encoder, &conversation, false, &example);
    if (status == AG_OK && !(tokens->loss_mask = malloc(example.ids.count + 1))) status = AG__NO_MEMORY();
    for (size_t i = 0; tokens->loss_mask && i < example.ids.count; i++) {
        tokens->loss_mask[i] = (example.ids.items[i] & AG__TRAINED) != 0;
        example.ids.items[i] &= ~AG__TRAINED;
    }
    free(example.ends.items);
    free(is_untrained);
    ag__encoder_free(&encoder);
    return ag__ids_finish(status, &example.ids, &tokens->ids, &tokens->n_ids);
}

ag_status ag_tokenizer_encode_messages(const ag_tokenizer *tokenizer, const char *messages,
                                       const ag_chat_options *options, ag_chat_tokens *result) {
    ag_chat_options read;
    ag_chat_tokens  tokens = {0};
    if (!result || result->size < offsetof(ag_chat_tokens, n_ids) + sizeof result->n_ids)
        return AG__FAIL(AG_ERR_INVALID, "ag_chat_tokens is NULL or has no size: initialise it with AG_INIT");
    ag__result_write(result, &tokens, sizeof tokens);
    if (!tokenizer || !messages) return AG__FAIL(AG_ERR_INVALID, "the tokenizer or the messages are NULL");
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_chat_options"));

    cJSON    *list = NULL, *tools = NULL, *arguments = NULL;
    ag_status status = parse_json("messages", messages, &list);
    if (status == AG_OK && read.tools) status = parse_json("tools", read.tools, &tools);
    if (status == AG_OK)
        status = ag__template_args_parse(read.template_args, read.n_template_args, &arguments);
    ag__conversation conversation = {.messages = list, .tools = tools, .arguments = arguments};
    if (status == AG_OK)
        status = read.add_generation_prompt ? encode_with_prompt(tokenizer, &conversation, &tokens)
                                            : encode_with_mask(tokenizer, conversation, &tokens);
    ag__result_write(result, &tokens, sizeof tokens);
    cJSON_Delete(list);
    cJSON_Delete(tools);
    cJSON_Delete(arguments);
    return status;
}
