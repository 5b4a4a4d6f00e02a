#include "text/tokenizer/chat_replies.h"

#include <stdlib.h>

#define SENTINEL "\x01" /* not white space, so that no template trims it */

/* Each reply costs two renderings. Past this many messages, plain replies are found by their header. */
enum { MANY_MESSAGES = 128 };

/* A rendering of the first `count` messages. */
typedef struct rendering {
    ag__span text; /* its data is NULL if the template refuses these messages */
    size_t   count;
    bool     prompts_reply;
} rendering;

static ag_status render(ag__reply_finder *f, size_t count, bool prompts_reply, ag__string *text,
                        rendering *out) {
    ag__value messages = f->renderer->messages;
    messages.count     = count;
    ag_status status   = count ? ag__chat_render(f->renderer, messages, prompts_reply, text) : AG_ERR_INVALID;
    *out = (rendering){status == AG_OK ? ag__span_of_string(text) : (ag__span){0}, count, prompts_reply};
    return status == AG_ERR_INVALID ? AG_OK : status;
}

/* Renders `base` again with one message replaced. *changed has no data if that fails or changes nothing. */
static ag_status render_changed(ag__reply_finder *f, rendering base, size_t index, ag__value message,
                                ag__span *changed) {
    ag__value *slot = &f->renderer->messages.items[index], original = *slot;
    rendering  again;
    *slot            = message;
    ag_status status = render(f, base.count, base.prompts_reply, &f->changed, &again);
    *slot            = original;
    *changed         = again.text.data && !ag__span_equal(again.text, base.text) ? again.text : (ag__span){0};
    return status;
}

/* Where the content of a message ends in a rendering, or SIZE_MAX if it does not show. */
static ag_status find_content_end(ag__reply_finder *f, rendering base, size_t index, size_t *end) {
    ag__chat_renderer *r       = f->renderer;
    ag__value          message = r->messages.items[index],
              content          = ag__value_string(ag__chat_member_text(r, message, "content"));
    ag__span changed;
    content = ag__value_binary(&r->store, AG__JINJA_JOIN, content, ag__value_text(SENTINEL));
    AG__TRY(render_changed(f, base, index, ag__chat_with(r, message, "content", content), &changed));
    *end = changed.data ? base.text.length - ag__span_common_suffix(base.text, changed) : SIZE_MAX;
    return AG_OK;
}

/* The ends of a message's content in two renderings. Both are SIZE_MAX unless it shows in both. */
static ag_status align(ag__reply_finder *f, rendering base, rendering part, size_t index, size_t *in_base,
                       size_t *in_part) {
    AG__TRY(find_content_end(f, base, index, in_base));
    AG__TRY(find_content_end(f, part, index, in_part));
    if (*in_base == SIZE_MAX || *in_part == SIZE_MAX) *in_base = *in_part = SIZE_MAX;
    return AG_OK;
}

/* Where the text from `at` on stops agreeing with `part`. Half of a marker, such as the "<t" that "<think>"
 * and "<tool_call>" share, is no agreement. */
static size_t follow(ag__span text, size_t at, ag__span part) {
    size_t shared = ag__span_common_prefix(ag__span_from(text, at), part);
    for (size_t i = shared; shared < part.length && i-- > 0 && !strchr("> \n", part.data[i]);)
        if (part.data[i] == '<') return at + i;
    return at + shared;
}

/* Follows the prompt from the end of the message before the reply. A template may close that message in
 * another way when it is the last, so the prompt is also followed from the token that opens the reply. */
static ag_status follow_prompt(ag__reply_finder *f, rendering base, rendering prompt, size_t index,
                               size_t *start) {
    const ag_tokenizer *tokenizer = f->renderer->tokenizer;
    size_t              at, in_prompt;
    AG__TRY(align(f, base, prompt, index - 1, &at, &in_prompt));
    if (at == SIZE_MAX) return AG_OK;
    ag__span tail   = ag__span_from(prompt.text, in_prompt),
             opener = ag__token_bytes(tokenizer, tokenizer->chat.turn_start_id);
    size_t opens = ag__span_find(base.text, at, opener), opens_in_tail = ag__span_find_last(tail, opener);
    *start = follow(base.text, at, tail);
    if (opener.length && opens != SIZE_MAX && opens_in_tail != SIZE_MAX)
        *start = ag__max(*start, follow(base.text, opens, ag__span_from(tail, opens_in_tail)));
    return AG_OK;
}

/* With no prompt to go by, the reply starts where another reply in its place would differ from it. */
static ag_status find_start(ag__reply_finder *f, rendering base, rendering prompt, size_t index,
                            size_t *start) {
    *start = SIZE_MAX;
    if (prompt.text.data && ag__span_starts_with(base.text, prompt.text))
        *start = prompt.text.length;
    else if (prompt.text.data)
        AG__TRY(follow_prompt(f, base, prompt, index, start));
    if (*start != SIZE_MAX) return AG_OK;
    ag__message other = {.role = ag__span_of("assistant"), .content = ag__span_of(SENTINEL)};
    ag__value   list  = ag__chat_plain_messages(f->renderer, &other, 1);
    ag__span    changed;
    AG__TRY(list.count ? render_changed(f, base, index, list.items[0], &changed) : AG__NO_MEMORY());
    *start = changed.data ? ag__span_common_prefix(base.text, changed) : SIZE_MAX;
    return AG_OK;
}

static size_t end_of_last_reply(const ag__chat *chat, ag__span text) {
    bool has_trailer = chat->trailer.data && ag__span_ends_with(text, chat->trailer);
    return has_trailer ? text.length - chat->trailer.length : ag__python_strip(text, AG__STRIP_RIGHT).length;
}

/* The end of the first such marker at or after `from`, or SIZE_MAX. */
static size_t end_of_next(ag__span text, size_t from, ag__span marker) {
    size_t at = marker.length ? ag__span_find(text, from, marker) : SIZE_MAX;
    return at == SIZE_MAX ? at : at + marker.length;
}

/* A template may print a tool's result in the middle of the message that calls it. The reply ends before. */
static ag_status stop_before_result(ag__reply_finder *f, rendering whole, ag__span reply, size_t index) {
    ag__chat_renderer *r = f->renderer;
    size_t             result_end;
    if (index + 1 == whole.count ||
        !ag__span_is(ag__chat_member_text(r, r->messages.items[index + 1], "role"), "tool"))
        return AG_OK;
    AG__TRY(find_content_end(f, whole, index + 1, &result_end));
    if (result_end > f->in_whole.start && result_end <= f->in_whole.end)
        f->in_whole.end = follow(ag__span_slice(whole.text, 0, result_end), f->in_whole.start, reply);
    return AG_OK;
}

/* For a reply whose text in the whole conversation is not the one that it has as the last message. What
 * follows its content is usually the same in both. If not, it ends at its own last marker, or at the usual
 * one. */
static ag_status find_rewritten_end(ag__reply_finder *f, rendering whole, rendering own, size_t index) {
    ag__span reply =
        own.text.data ? ag__span_slice(own.text, f->in_own.start, f->in_own.end) : ag__span_of("");
    size_t start = f->in_whole.start, at = SIZE_MAX, in_own = SIZE_MAX;
    if (own.text.data) AG__TRY(align(f, whole, own, index, &at, &in_own));
    size_t last_marker = ag__min(ag__span_find_last(reply, ag__span_of("<")), reply.length);
    size_t end         = end_of_next(whole.text, start, f->renderer->tokenizer->chat.history_end);
    if (ag__span_ends_with(reply, ag__span_of(">")))
        end = ag__min(end, end_of_next(whole.text, start, ag__span_from(reply, last_marker)));
    if (own.text.data && in_own <= f->in_own.end) {
        ag__span tail = ag__span_slice(own.text, in_own, f->in_own.end);
        if (end == SIZE_MAX || ag__span_starts_with(ag__span_from(whole.text, at), tail))
            end = follow(whole.text, at, tail);
    }
    if (end == SIZE_MAX)
        return AG__FAIL(AG_ERR_INVALID, "the chat template does not show where message %zu ends", index + 1);
    f->in_whole.end = ag__max(start, end);
    return stop_before_result(f, whole, reply, index);
}

static ag_status find_by_rendering(ag__reply_finder *f, size_t index) {
    const ag__chat *chat  = &f->renderer->tokenizer->chat;
    rendering       whole = {ag__span_of_string(&f->whole), f->renderer->messages.count, false}, own = whole,
              prompt;
    size_t start;
    AG__TRY(render(f, index, true, &f->prompt, &prompt));
    AG__TRY(find_start(f, whole, prompt, index, &start));
    f->in_whole = (ag__text_range){f->in_whole.end, f->in_whole.end};
    if (start == SIZE_MAX) return AG_OK;
    f->in_whole = (ag__text_range){start, start};
    if (index + 1 < whole.count) AG__TRY(render(f, index + 1, false, &f->own, &own));
    if (!own.text.data) return find_rewritten_end(f, whole, own, index);

    size_t end = end_of_last_reply(chat, own.text);
    if (ag__span_starts_with(whole.text, ag__span_slice(own.text, 0, end))) {
        f->in_whole.end = ag__max(start, end);
        return AG_OK;
    }
    AG__TRY(find_start(f, own, prompt, index, &f->in_own.start));
    f->in_own       = (ag__text_range){ag__min(f->in_own.start, end), end};
    ag__span reply  = ag__span_slice(own.text, f->in_own.start, end);
    f->is_rewritten = !ag__span_starts_with(ag__span_from(whole.text, start), reply);
    f->in_whole.end = start + reply.length;
    return f->is_rewritten ? find_rewritten_end(f, whole, own, index) : AG_OK;
}

/* No message holds the turn-end token, so a header that starts with it cannot be forged. */
static bool find_by_header(ag__reply_finder *f, size_t index) {
    ag__chat_renderer *r       = f->renderer;
    const ag__chat    *chat    = &r->tokenizer->chat;
    ag__value          message = r->messages.items[index];
    ag__span text = ag__span_of_string(&f->whole), content = ag__chat_member_text(r, message, "content");
    if (r->messages.count <= MANY_MESSAGES || chat->reply_header.length == 0 || index == 0 ||
        message.count != 2 ||
        !ag__span_is(ag__chat_member_text(r, r->messages.items[index - 1], "role"), "user"))
        return false;
    size_t start = ag__span_find(text, f->in_whole.end, chat->reply_header);
    if (start == SIZE_MAX) return false;
    start += chat->reply_header.length;
    size_t end = end_of_next(text, start, chat->history_end);
    if (end == SIZE_MAX) return false;
    ag__span shown = ag__span_slice(text, start, end - chat->history_end.length);
    if (!ag__span_equal(ag__python_strip(shown, AG__STRIP_BOTH), ag__python_strip(content, AG__STRIP_BOTH)))
        return false;
    f->in_whole = (ag__text_range){start, end};
    return true;
}

ag_status ag__reply_find(ag__reply_finder *f, size_t index) {
    f->is_rewritten = false;
    if (find_by_header(f, index)) return AG_OK;
    AG__TRY(ag__chat_spend(f->renderer, f->whole.length / 4)); /* for searching and comparing */
    return find_by_rendering(f, index);
}

void ag__reply_finder_free(ag__reply_finder *f) {
    free(f->whole.data);
    free(f->own.data);
    free(f->prompt.data);
    free(f->changed.data);
}
