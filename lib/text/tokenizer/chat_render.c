#include "text/tokenizer/chat_render.h"

#include <stdlib.h>

ag__value ag__chat_member(ag__chat_renderer *r, ag__value dict, const char *key) {
    const ag__value *member = AG__IS(dict, DICT) ? ag__dict_find(&r->store, dict, ag__value_text(key)) : NULL;
    return member ? *member : AG__UNDEFINED;
}

ag__span ag__chat_member_text(ag__chat_renderer *r, ag__value dict, const char *key) {
    ag__value member = ag__chat_member(r, dict, key);
    return AG__IS(member, STRING) ? member.text : ag__span_of("");
}

ag__value ag__chat_function(ag__chat_renderer *r, ag__value tool) {
    ag__value function = ag__chat_member(r, tool, "function");
    return AG__IS(function, DICT) ? function : tool;
}

ag__value ag__chat_with(ag__chat_renderer *r, ag__value dict, const char *key, ag__value value) {
    ag__value copy = ag__dict_copy(&r->store, dict, 1);
    ag__dict_put(&r->store, &copy, ag__value_text(key), value);
    return copy;
}

static ag_status set_variables(ag__chat_renderer *r, const cJSON *object) {
    enum { MAX_VARIABLES = 1024 };
    if (!object) return AG_OK;
    if (!cJSON_IsObject(object) || cJSON_GetArraySize(object) > MAX_VARIABLES)
        return AG__FAIL(AG_ERR_INVALID, "the template arguments must be an object of at most %d members",
                        MAX_VARIABLES);
    ag__value given = ag__value_from_json(&r->store, object);
    r->variables    = ag__dict_copy(&r->store, r->variables, given.count);
    for (size_t i = 0; i < given.count && r->store.status == AG_OK; i++) {
        ag__span name = given.items[2 * i].text;
        if (ag__span_is(name, "messages") || ag__span_is(name, "add_generation_prompt"))
            return AG__FAIL(AG_ERR_INVALID, "\"%s\" cannot be a template argument", name.data);
        ag__dict_put(&r->store, &r->variables, given.items[2 * i], given.items[2 * i + 1]);
    }
    return r->store.status;
}

ag_status ag__chat_renderer_start(ag__chat_renderer *r, const ag_tokenizer *tokenizer,
                                  const ag__conversation *conversation) {
    const struct tm fixed_date = {.tm_mday = 1, .tm_year = 100, .tm_wday = 6};
    *r = (ag__chat_renderer){tokenizer, .store = {.budget = SIZE_MAX, .now = fixed_date},
                             .variables = {.kind = AG__VALUE_DICT}};
    AG__TRY(ag__chat_check(tokenizer));
    if (!conversation->has_fixed_date) localtime_r(&(time_t){time(NULL)}, &r->store.now);

    r->variables = ag__dict_copy(&r->store, r->variables, 2 + tokenizer->named_tokens.count);
    ag__dict_put(&r->store, &r->variables, ag__value_text("tools"), AG__NONE);
    ag__dict_put(&r->store, &r->variables, ag__value_text("documents"), AG__NONE);
    for (size_t i = 0; i < tokenizer->named_tokens.count; i++) {
        const ag__named_token *token = &tokenizer->named_tokens.items[i];
        ag__dict_put(&r->store, &r->variables, ag__value_text(token->name), ag__value_text(token->text));
    }
    AG__TRY(set_variables(r, conversation->defaults));
    AG__TRY(set_variables(r, conversation->arguments));
    if (conversation->tools && !cJSON_IsArray(conversation->tools))
        return AG__FAIL(AG_ERR_INVALID, "the tools must be an array, not %s",
                        ag__json_kind(conversation->tools));
    if (conversation->tools)
        r->variables =
            ag__chat_with(r, r->variables, "tools", ag__value_from_json(&r->store, conversation->tools));
    r->tools          = ag__chat_member(r, r->variables, "tools");
    bool is_for_tools = tokenizer->chat.tool_source && ag__value_is_given(r->tools);
    r->template       = is_for_tools ? &tokenizer->chat.tool_template : &tokenizer->chat.template;
    return r->store.status;
}

/* Templates pass over a role that they do not know, so a misspelt one would vanish. */
static ag_status check_message(ag__chat_renderer *r, ag__value message, size_t index) {
    static const char *const usual[] = {"system", "user", "assistant", "tool"};
    static const char *const rare[]  = {"developer", "function", "ipython", "observation"};
    ag__span                 role    = ag__chat_member_text(r, message, "role");
    if (ag__span_is(role, "user") && ag__chat_member(r, message, "content").kind <= AG__VALUE_NONE)
        return AG__FAIL(AG_ERR_INVALID, "message %zu has no \"content\"", index + 1);
    for (size_t i = 0; i < AG__COUNT(usual); i++)
        if (ag__span_is(role, usual[i])) return AG_OK;
    for (size_t i = 0; i < AG__COUNT(rare); i++)
        if (ag__span_is(role, rare[i]) && ag__chat_mentions(r->tokenizer, rare[i])) return AG_OK;
    if (role.length == 0)
        return AG__FAIL(AG_ERR_INVALID, "message %zu must be an object with a \"role\"", index + 1);
    return AG__FAIL(AG_ERR_INVALID, "message %zu has the role \"%.*s\", not system, user, assistant or tool",
                    index + 1, (int)ag__min(role.length, 40), role.data);
}

static size_t size_of(ag__value value) {
    size_t size    = sizeof value + (AG__IS(value, STRING) ? value.text.length : 0);
    size_t n_items = AG__IS(value, DICT) ? 2 * value.count : AG__IS(value, LIST) ? value.count : 0;
    for (size_t i = 0; i < n_items; i++)
        size += size_of(value.items[i]);
    return size;
}

/* Ample for a template that, for each message, passes over all the others or copies all its text so far. */
static size_t budget_for(size_t n_messages, size_t size_bytes) {
    size_t wanted = ag__size_mul(size_bytes, 256 + 8 * n_messages);
    return ((size_t)1 << 25) + ag__min(wanted, ((size_t)1 << 29) + 32 * size_bytes);
}

ag_status ag__chat_renderer_set_messages(ag__chat_renderer *r, ag__value messages) {
    AG__TRY(r->store.status);
    if (!AG__IS(messages, LIST)) return AG__FAIL(AG_ERR_INVALID, "the messages must be an array");
    if (messages.count == 0) return AG__FAIL(AG_ERR_INVALID, "the conversation has no messages");
    for (size_t i = 0; i < messages.count; i++)
        AG__TRY(check_message(r, messages.items[i], i));
    r->messages = messages;
    r->budget   = budget_for(messages.count, size_of(messages) + size_of(r->variables));
    return AG_OK;
}

ag__value ag__chat_plain_messages(ag__chat_renderer *r, const ag__message *messages, size_t n_messages) {
    ag__value list = ag__value_collection(&r->store, AG__VALUE_LIST, n_messages);
    for (size_t i = 0; i < list.count; i++) {
        ag__value *dict = &list.items[i];
        *dict           = ag__dict_copy(&r->store, (ag__value){.kind = AG__VALUE_DICT}, 3);
        ag__dict_put(&r->store, dict, ag__value_text("role"), ag__value_string(messages[i].role));
        ag__dict_put(&r->store, dict, ag__value_text("content"), ag__value_string(messages[i].content));
        if (messages[i].reasoning.data)
            ag__dict_put(&r->store, dict, ag__value_text("reasoning_content"),
                         ag__value_string(messages[i].reasoning));
    }
    return list;
}

/* Finding the replies can take work that grows with the square of a conversation's length. This allows a few
 * seconds of it, on top of what one rendering may take. */
ag_status ag__chat_spend(ag__chat_renderer *r, size_t cost) {
    r->spent += cost;
    if (r->spent <= ((size_t)1 << 30) + 2 * r->budget) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID,
                    "with %zu messages, finding the replies takes too long: split the conversation",
                    r->messages.count);
}

ag_status ag__chat_render(ag__chat_renderer *r, ag__value messages, bool prompts_reply, ag__string *text) {
    AG__TRY(r->store.status);
    text->length      = 0;
    ag__jinja jinja   = {r->budget, r->store.now, .out = *text};
    ag__value globals = ag__dict_copy(&jinja, r->variables, 2);
    ag__dict_put(&jinja, &globals, ag__value_text("messages"), messages);
    ag__dict_put(&jinja, &globals, ag__value_text("add_generation_prompt"), ag__value_boolean(prompts_reply));
    ag_status status = ag__template_render(r->template, &jinja, globals);
    *text            = jinja.out;
    ag__arena_free(&jinja.arena);
    r->is_dated |= jinja.has_read_date;
    r->spent += r->budget - jinja.budget;
    if (status == AG_ERR_INVALID) return AG__CONTEXT(status, "the chat template fails");
    return status == AG_ERR_UNSUPPORTED ? AG__CONTEXT(status, "%s", r->tokenizer->chat.path) : status;
}

/* ---- The forms of a tool call ----
 *
 * Data holds a call's arguments as an object or as JSON text, and beside a call the content may be null or
 * absent. Most templates take only one form of each. */

enum { SWAPS_ARGUMENTS = 1, FILLS_CONTENT = 2, N_FORMS = 4 };

static ag__value calls_of(ag__chat_renderer *r, ag__value message) {
    ag__value calls = ag__chat_member(r, message, "tool_calls");
    return AG__IS(calls, LIST) ? calls : (ag__value){.kind = AG__VALUE_LIST};
}

static ag__value parse_arguments(ag__chat_renderer *r, ag__value text) {
    const ag__json_source source = {
        .name = "", .allow_nul = true, .keep_number_text = true, .max_values = AG__JSON_MAX_SMALL_VALUES};
    if (ag__python_strip(text.text, AG__STRIP_BOTH).length == 0) return (ag__value){.kind = AG__VALUE_DICT};
    cJSON    *tree;
    ag_status status = ag__json_parse(&source, text.text.data, text.text.length, &tree);
    if (status == AG_ERR_MEMORY) r->store.status = status;
    ag__value parsed = status == AG_OK ? ag__value_from_json(&r->store, tree) : text;
    cJSON_Delete(tree);
    return parsed;
}

/* A copy of the call with its arguments as text, or as an object. */
static ag__value convert_call(ag__chat_renderer *r, ag__value call, bool to_text) {
    ag__value function = ag__chat_function(r, call), arguments = ag__chat_member(r, function, "arguments");
    if (arguments.kind != (to_text ? AG__VALUE_DICT : AG__VALUE_STRING)) return call;
    arguments         = to_text ? ag__value_to_json(&r->store, arguments, AG__PLAIN_JSON_STYLE)
                                : parse_arguments(r, arguments);
    ag__value changed = ag__chat_with(r, function, "arguments", arguments);
    return function.items == call.items ? changed : ag__chat_with(r, call, "function", changed);
}

static ag__value in_form(ag__chat_renderer *r, ag__value messages, int form, bool has_text) {
    ag__value list = ag__value_collection(&r->store, AG__VALUE_LIST, messages.count);
    for (size_t i = 0; i < list.count; i++) {
        ag__value message = messages.items[i], calls = calls_of(r, message);
        if (form & FILLS_CONTENT && ag__chat_member(r, message, "content").kind <= AG__VALUE_NONE)
            message = ag__chat_with(r, message, "content", ag__value_text(""));
        if (form & SWAPS_ARGUMENTS && calls.count) {
            ag__value converted = ag__value_collection(&r->store, AG__VALUE_LIST, calls.count);
            for (size_t k = 0; k < converted.count; k++)
                converted.items[k] = convert_call(r, calls.items[k], !has_text);
            message = ag__chat_with(r, message, "tool_calls", converted);
        }
        list.items[i] = message;
    }
    return list;
}

/* Notes which forms would change the messages, and the longest arguments that are given as text. */
static int survey_forms(ag__chat_renderer *r, ag__value *longest) {
    int forms = 0;
    *longest  = AG__UNDEFINED;
    for (size_t i = 0; i < r->messages.count; i++) {
        ag__value message = r->messages.items[i], calls = calls_of(r, message);
        if (ag__chat_member(r, message, "content").kind <= AG__VALUE_NONE) forms |= FILLS_CONTENT;
        for (size_t k = 0; k < calls.count; k++) {
            ag__value arguments = ag__chat_member(r, ag__chat_function(r, calls.items[k]), "arguments");
            forms |= SWAPS_ARGUMENTS;
            if (AG__IS(arguments, STRING) && arguments.text.length >= longest->text.length)
                *longest = arguments;
        }
    }
    return forms;
}

/* False if the template has quoted the text of the arguments a second time, or has left it out. */
static bool shows_once(ag__chat_renderer *r, ag__span text, ag__value arguments) {
    ag__span quoted = ag__value_to_json(&r->store, arguments, AG__PLAIN_JSON_STYLE).text;
    return ag__span_find(text, 0, arguments.text) != SIZE_MAX && ag__span_find(text, 0, quoted) == SIZE_MAX;
}

/* The form that is given comes first, since it gives the text that transformers gives. */
ag_status ag__chat_render_whole(ag__chat_renderer *r, bool prompts_reply, ag__string *text) {
    static const int order[N_FORMS] = {0, FILLS_CONTENT, SWAPS_ARGUMENTS, SWAPS_ARGUMENTS | FILLS_CONTENT};
    ag__value        sample;
    int              useful = survey_forms(r, &sample);
    for (size_t i = 0; useful && i < N_FORMS; i++) {
        if (order[i] & ~useful) continue;
        ag__value messages = in_form(r, r->messages, order[i], AG__IS(sample, STRING));
        ag_status status   = ag__chat_render(r, messages, prompts_reply, text);
        if (status == AG_ERR_MEMORY) return status;
        bool keeps_text = AG__IS(sample, STRING) && !(order[i] & SWAPS_ARGUMENTS);
        if (status != AG_OK || (keeps_text && !shows_once(r, ag__span_of_string(text), sample))) continue;
        r->messages = messages;
        return r->store.status;
    }
    return ag__chat_render(r, r->messages, prompts_reply, text);
}
