/* Conversations as version 1 of the data format encodes them, so that a stored run resumes on the tokens that
 * it began with. A conversation is always one example, and replies are found by ChatML's or Llama 3's
 * markers. What this file gives for a conversation must never change. */
#include "text/tokenizer/chat_render.h"

#include <stdio.h>
#include <stdlib.h>

struct ag__turn_markers {
    const char *start, *reply_header, *end;
};

static const struct ag__turn_markers known_markers[] = {
    {"<|im_start|>", "assistant\n", "<|im_end|>"},
    {"<|start_header_id|>", "assistant<|end_header_id|>\n\n", "<|eot_id|>"},
};

static bool is_framed_by(ag__span text, const struct ag__turn_markers *markers) {
    char   reply[128];
    int    length   = snprintf(reply, sizeof reply, "%s%s", markers->start, markers->reply_header);
    size_t question = ag__span_find(text, 0, ag__span_of(AG__TRIAL_QUESTION));
    return question != SIZE_MAX &&
           ag__span_starts_with(ag__span_from(text, question + strlen(AG__TRIAL_QUESTION)),
                                ag__span_of(markers->end)) &&
           ag__span_find(text, question, (ag__span){reply, (size_t)length}) != SIZE_MAX;
}

void ag__chat_find_v1_markers(ag_tokenizer *tokenizer, ag__span prompt) {
    for (size_t i = 0; !tokenizer->chat.v1_markers && i < AG__COUNT(known_markers); i++)
        if (ag__added_token_id(tokenizer, known_markers[i].start) != AG__NO_TOKEN &&
            ag__added_token_id(tokenizer, known_markers[i].end) != AG__NO_TOKEN &&
            is_framed_by(prompt, &known_markers[i]))
            tokenizer->chat.v1_markers = &known_markers[i];
}

/* If the tokens from `at` on spell a reply's header, the first that is not wholly inside it; else 0. */
static size_t find_reply(const ag_tokenizer *tokenizer, const ag__ids *ids, size_t at) {
    ag__span header = ag__span_of(tokenizer->chat.v1_markers->reply_header);
    for (; at < ids->count; at++) {
        ag__span piece = ag__token_bytes(tokenizer, ids->items[at]);
        if (header.length == 0 || (piece.length > header.length && ag__span_starts_with(piece, header)))
            return at;
        if (!ag__span_starts_with(header, piece)) break;
        header = ag__span_from(header, piece.length);
    }
    return 0;
}

/* Returns how many replies there were. */
static size_t mark_replies(const ag_tokenizer *tokenizer, ag__ids *ids, size_t first) {
    int32_t start_id  = ag__added_token_id(tokenizer, tokenizer->chat.v1_markers->start);
    int32_t end_id    = ag__added_token_id(tokenizer, tokenizer->chat.v1_markers->end);
    size_t  n_replies = 0;
    for (size_t i = first; i < ids->count; i++) {
        size_t at = ids->items[i] == start_id ? find_reply(tokenizer, ids, i + 1) : 0;
        for (bool is_open = at > 0; is_open && at < ids->count; i = at++) {
            is_open = ids->items[at] != end_id;
            n_replies += !is_open;
            ids->items[at] |= AG__TRAINED;
        }
    }
    return n_replies;
}

static ag_status encode(ag__encoder *encoder, const ag__message *messages, size_t n_messages, bool fixed_date,
                        bool *is_dated, ag__ids *ids) {
    ag__chat_renderer r;
    ag__string        text = {0};
    ag_status         status =
        ag__chat_renderer_start(&r, encoder->tokenizer, &(ag__conversation){.has_fixed_date = fixed_date});
    if (status == AG_OK)
        status = ag__chat_renderer_set_messages(&r, ag__chat_plain_messages(&r, messages, n_messages));
    if (status == AG_OK) status = ag__chat_render(&r, r.messages, false, &text);
    if (status == AG_OK) status = ag__encode(encoder, ag__span_of_string(&text), AG__TEXT_STARTS, ids);
    *is_dated = r.is_dated;
    ag__jinja_free(&r.store);
    free(text.data);
    return status;
}

ag_status ag__chat_encode_example(ag__encoder *encoder, const ag__message *messages, size_t n_messages,
                                  bool fixed_date, bool *is_dated, ag__ids *ids) {
    const ag__chat                *chat    = &encoder->tokenizer->chat;
    const struct ag__turn_markers *markers = chat->v1_markers;
    size_t                         first = ids->count, n_replies = 0;
    AG__TRY(ag__chat_check(encoder->tokenizer));
    if (!markers)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "%s: version 1 of the data format takes only templates with the turn "
                        "markers of ChatML or Llama 3",
                        chat->path);
    AG__TRY(encode(encoder, messages, n_messages, fixed_date, is_dated, ids));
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
