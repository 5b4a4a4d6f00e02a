/* Loads a chat template, and learns from a trial conversation how it starts and ends a turn. */
#include "text/tokenizer/chat_render.h"

#include <stdlib.h>

#define ANSWER "ANSWER"
#define FOLLOW_UP "FOLLOWUP"

ag_status ag__chat_check(const ag_tokenizer *tokenizer) {
    return tokenizer->chat.refusal ? AG__FAIL(AG_ERR_UNSUPPORTED, "%s", tokenizer->chat.refusal) : AG_OK;
}

bool ag__chat_mentions(const ag_tokenizer *tokenizer, const char *name) {
    const ag__chat *chat = &tokenizer->chat;
    return (chat->source && strstr(chat->source, name)) ||
           (chat->tool_source && strstr(chat->tool_source, name));
}

int32_t ag_tokenizer_turn_end_id(const ag_tokenizer *tokenizer) {
    return tokenizer->chat.turn_end_id;
}

int32_t ag__chat_open_turn_end(const ag_tokenizer *tokenizer, const int32_t *prompt, size_t n_prompt) {
    const ag__chat *chat = &tokenizer->chat;
    for (size_t i = n_prompt; i-- > 0 && prompt[i] != chat->turn_end_id;)
        if (prompt[i] == chat->turn_start_id) return chat->turn_end_id;
    return AG__NO_TOKEN;
}

/* The pieces of the trial conversation's text that are the template's own. With ChatML they are:
 *
 *     prompt    after the question, with the generation prompt   <|im_end|>\n<|im_start|>assistant\n
 *     header    between the question and the answer              the same
 *     ending    after the answer, where it is the last message   <|im_end|>\n
 *     bridge    between the answer and the next question         <|im_end|>\n<|im_start|>user\n */
typedef struct trial {
    ag__string texts[3];
    ag__span   prompt, header, ending, bridge;
} trial;

/* The text after `left`, up to `right` if that is not NULL. Empty if either is missing. */
static ag__span between(const ag__string *string, const char *left, const char *right) {
    ag__span text  = ag__span_of_string(string);
    size_t   start = ag__span_find(text, 0, ag__span_of(left));
    if (start == SIZE_MAX) return ag__span_of("");
    start += strlen(left);
    size_t end = right ? ag__span_find(text, start, ag__span_of(right)) : text.length;
    return end == SIZE_MAX ? ag__span_of("") : ag__span_slice(text, start, end);
}

/* Some templates insist on tools, so those are the second try. */
static ag_status render_trial(const ag_tokenizer *tokenizer, bool has_tools, trial *t) {
    const ag__message messages[] = {{.role = ag__span_of("user"), .content = ag__span_of(AG__TRIAL_QUESTION)},
                                    {.role = ag__span_of("assistant"), .content = ag__span_of(ANSWER)},
                                    {.role = ag__span_of("user"), .content = ag__span_of(FOLLOW_UP)}};
    const cJSON       no_tools   = {.type = cJSON_Array};
    ag__chat_renderer r;
    ag_status         status = ag__chat_renderer_start(
                &r, tokenizer, &(ag__conversation){.tools = has_tools ? &no_tools : NULL, .has_fixed_date = true});
    if (status == AG_OK)
        status = ag__chat_renderer_set_messages(&r, ag__chat_plain_messages(&r, messages, 3));
    for (size_t i = 0; i < 3 && status == AG_OK; i++) {
        r.messages.count = i + 1;
        status           = ag__chat_render(&r, r.messages, i == 0, &t->texts[i]);
        if (status != AG_OK) t->texts[i].length = 0;
    }
    ag__jinja_free(&r.store);
    t->prompt = between(&t->texts[0], AG__TRIAL_QUESTION, NULL);
    t->ending = between(&t->texts[1], ANSWER, NULL);
    t->header = between(&t->texts[2], AG__TRIAL_QUESTION, ANSWER);
    t->bridge = between(&t->texts[2], ANSWER, FOLLOW_UP);
    return status;
}

static ag__span trimmed(ag__span text) {
    return ag__python_strip(text, AG__STRIP_BOTH);
}

typedef enum choice { FIRST_MARKER, LAST_MARKER, FIRST_STOP } choice;

/* A marker is an added token that is more than white space. *found is NULL if the text has none that fits. */
static ag_status find_marker(const ag_tokenizer *tokenizer, ag__span text, choice wanted,
                             const ag__added_token **found) {
    enum { MOST_TOKENS = 64 };
    ag__encoder encoder = {.tokenizer = tokenizer};
    ag__ids     ids     = {0};
    ag_status   status  = ag__encode(&encoder, text, AG__TEXT_CONTINUES, &ids);
    *found              = NULL;
    for (size_t i = 0; (!*found || wanted == LAST_MARKER) && i < ag__min(ids.count, MOST_TOKENS); i++) {
        const ag__added_token *token = ag__added_token_of(tokenizer, ids.items[i]);
        if (token && trimmed(token->content).length &&
            (wanted != FIRST_STOP || ag__ends_text(tokenizer, token->id)))
            *found = token;
    }
    free(ids.items);
    ag__encoder_free(&encoder);
    return status == AG_ERR_MEMORY ? status : AG_OK;
}

/* The text after the first place where the token stands, or all of it if there is none. */
static ag__span after(ag__span text, const ag__added_token *token) {
    size_t at = token ? ag__span_find(text, 0, token->content) : SIZE_MAX;
    return at == SIZE_MAX ? text : ag__span_from(text, at + token->content.length);
}

/* Where markers are not tokens of their own, one is taken to end at a closing bracket. This is the length up
 * to the first or last of those, or 0. */
static size_t through_bracket(ag__span text, bool takes_last) {
    size_t length = 0;
    for (size_t i = 0; i < text.length && (takes_last || length == 0); i++)
        if (text.data[i] == '>' || text.data[i] == ']') length = i + 1;
    return length;
}

static ag__span find_trailer(const trial *t, const ag__added_token *end) {
    if (after(t->ending, end).length < t->ending.length) return after(t->ending, end);
    size_t length = ag__python_strip(t->ending, AG__STRIP_RIGHT).length;
    size_t shared = ag__span_common_prefix(t->ending, t->bridge);
    size_t marked = shared < length ? through_bracket(ag__span_slice(t->ending, 0, shared), true) : 0;
    return ag__span_from(t->ending, marked ? marked : length);
}

static ag_status keep(ag_tokenizer *tokenizer, ag__span text, ag__span *kept) {
    *kept = (ag__span){ag__arena_string(&tokenizer->arena, text.data, text.length), text.length};
    return kept->data ? AG_OK : AG__NO_MEMORY();
}

/* The turn end is a stop token that follows every reply. Where the template prints nothing after a reply,
 * that is the one that opens the next turn. A base model has no such stop token: then it is the last marker
 * of the ending, unless that goes on with something that only a last message gets, such as a forced prompt.
 */
static ag_status find_turn_end(const ag_tokenizer *tokenizer, const trial *t, const ag__added_token **end) {
    ag__span ending = ag__python_strip(t->ending, AG__STRIP_RIGHT);
    ag__span shared = ag__span_slice(ending, 0, ag__span_common_prefix(ending, t->bridge));
    AG__TRY(find_marker(tokenizer, ending.length ? shared : t->bridge, FIRST_STOP, end));
    if (*end) return AG_OK;
    if (shared.length == ending.length) return find_marker(tokenizer, ending, LAST_MARKER, end);
    AG__TRY(find_marker(tokenizer, t->prompt, FIRST_MARKER, end)); /* the one that ends the question */
    return after(shared, *end).length < shared.length ? AG_OK
                                                      : find_marker(tokenizer, ending, FIRST_MARKER, end);
}

static ag_status learn_markers(ag_tokenizer *tokenizer, const trial *t) {
    ag__chat              *chat    = &tokenizer->chat;
    bool                   is_open = trimmed(t->ending).length == 0;
    const ag__added_token *end, *start;
    AG__TRY(find_turn_end(tokenizer, t, &end));
    AG__TRY(find_marker(tokenizer, after(t->prompt, end), FIRST_MARKER, &start));
    chat->turn_end_id   = end ? end->id : AG__NO_TOKEN;
    chat->turn_start_id = start && end ? start->id : AG__NO_TOKEN;

    ag__span history_end = ag__span_slice(t->bridge, 0, is_open ? 0 : through_bracket(t->bridge, false));
    if (end && after(t->bridge, end).length < t->bridge.length) history_end = end->content;
    bool is_regular =
        end && ag__span_starts_with(t->prompt, t->header) && ag__span_starts_with(t->header, end->content);
    AG__TRY(keep(tokenizer, trimmed(history_end), &chat->history_end));
    AG__TRY(keep(tokenizer, is_regular ? t->header : ag__span_of(""), &chat->reply_header));
    return keep(tokenizer, find_trailer(t, end), &chat->trailer);
}

/* A template that fails on the trial may still work with the arguments that it asks for. */
static ag_status try_template(ag_tokenizer *tokenizer) {
    trial     t      = {0};
    ag_status status = render_trial(tokenizer, false, &t);
    ag__chat_find_v1_markers(tokenizer, ag__span_of_string(&t.texts[0]));
    if (status == AG_ERR_INVALID && t.texts[0].length == 0) status = render_trial(tokenizer, true, &t);
    if (status != AG_ERR_MEMORY) status = learn_markers(tokenizer, &t);
    for (size_t i = 0; i < AG__COUNT(t.texts); i++)
        free(t.texts[i].data);
    return status;
}

ag_status ag__chat_load(ag_tokenizer *tokenizer, const char *tokenizer_path) {
    ag__chat *chat      = &tokenizer->chat;
    chat->turn_start_id = chat->turn_end_id = AG__NO_TOKEN;
    if (chat->source) {
        ag_status status = ag__template_parse(ag__span_of(chat->source), &chat->template);
        if (status == AG_OK && chat->tool_source)
            status = ag__template_parse(ag__span_of(chat->tool_source), &chat->tool_template);
        if (status == AG_OK) return try_template(tokenizer);
        if (status == AG_ERR_MEMORY) return status;
        ag__prefix_error("%s: the chat template cannot be used", chat->path);
    } else {
        ag__set_error("%s has no chat template", tokenizer_path);
    }
    chat->refusal = ag__arena_string(&tokenizer->arena, ag_last_error(), strlen(ag_last_error()));
    return chat->refusal ? AG_OK : AG__NO_MEMORY();
}
