/* Turns a conversation into examples: ids, with the replies marked to be trained. */
#include "text/tokenizer/chat_replies.h"

#include <stdlib.h>

enum { ENCODING_COST = 32 }; /* of a byte, in the units of a rendering's budget */

typedef AG__LIST(ag__text_range) range_list;

typedef struct maker {
    ag__encoder       *encoder;
    ag__chat_examples *examples;
    ag__chat_renderer  renderer;
    ag__reply_finder   finder;
    range_list         ranges; /* of the trained replies in the whole text */
    /* The example that is being collected for replies whose reasoning the whole text drops. */
    ag__string  split_text;
    range_list  split_ranges;
    ag__anchors anchors;
    ag__ids     scratch;
} maker;

/* ---- From ranges of text to tokens ---- */

/* The index of the token that holds the byte at `offset`, or with `rounds_up`, of the first token that starts
 * at or after it. Normalizers change lengths, so the text since the last added token is encoded again, and
 * the two are compared by the bytes that their tokens stand for. */
static ag_status token_at(maker *m, ag__span text, ag__anchor from, size_t offset, bool rounds_up,
                          size_t *index) {
    const ag_tokenizer *tokenizer = m->encoder->tokenizer;
    const ag__ids      *ids       = &m->examples->ids;
    while (offset > from.offset && offset < text.length && (text.data[offset] & 0xC0) == 0x80)
        offset--;
    m->scratch.count = 0;
    AG__TRY(ag__chat_spend(&m->renderer, ENCODING_COST * (offset - from.offset)));
    AG__TRY(ag__encode(m->encoder, ag__span_slice(text, from.offset, offset), AG__TEXT_STARTS, &m->scratch));
    size_t wanted = 0, passed = 0;
    for (size_t i = 0; i < m->scratch.count; i++)
        wanted += ag__token_bytes(tokenizer, m->scratch.items[i]).length;
    for (*index = from.index; *index < ids->count && passed < wanted; ++*index)
        passed += ag__token_bytes(tokenizer, ids->items[*index] & ~AG__TRAINED).length;
    *index -= passed > wanted && !rounds_up;
    return AG_OK;
}

/* The last anchor at or before the offset, or else the start of the example. */
static ag__anchor anchor_before(const maker *m, size_t first, size_t offset) {
    size_t low = 0, high = m->anchors.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (m->anchors.items[middle].offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? m->anchors.items[low - 1] : (ag__anchor){0, first};
}

/* Some templates close a reply only when the next turn opens. That stop token is the reply's too. */
static ag_status mark_reply(maker *m, ag__span text, size_t first, ag__text_range range) {
    const ag_tokenizer *tokenizer = m->encoder->tokenizer;
    const ag__ids      *ids       = &m->examples->ids;
    size_t              start, end;
    AG__TRY(token_at(m, text, anchor_before(m, first, range.start), range.start, false, &start));
    AG__TRY(token_at(m, text, anchor_before(m, first, range.end), range.end, true, &end));
    bool is_closed = end > start && ag__ends_text(tokenizer, ids->items[end - 1] & ~AG__TRAINED);
    end += !is_closed && end < ids->count && ag__ends_text(tokenizer, ids->items[end]);
    for (size_t i = start; i < end; i++)
        ids->items[i] |= AG__TRAINED;
    return AG_OK;
}

static ag_status add_example(maker *m, const ag__string *string, const range_list *ranges) {
    ag__span text       = ag__span_of_string(string);
    size_t   first      = m->examples->ids.count;
    m->anchors.count    = 0;
    m->encoder->anchors = &m->anchors;
    ag_status status    = ag__encode(m->encoder, text, AG__TEXT_STARTS, &m->examples->ids);
    m->encoder->anchors = NULL;
    AG__TRY(status);
    if (m->examples->ids.count == first) return AG__FAIL(AG_ERR_INVALID, "the chat template prints nothing");
    for (size_t i = 0; i < ranges->count; i++)
        AG__TRY(mark_reply(m, text, first, ranges->items[i]));
    size_t *end = AG__PUSH(&m->examples->ends);
    if (!end) return AG__NO_MEMORY();
    *end = m->examples->ids.count;
    return AG_OK;
}

/* ---- What the template leaves out ---- */

static bool holds(ag__span text, ag__span part) {
    return ag__span_find(text, 0, part) != SIZE_MAX;
}

static bool is_word_byte(char byte) {
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || byte & 0x80;
}

/* The start of a text's first word, which survives trimming and quoting. */
static ag__span first_word(ag__span text) {
    enum { ENOUGH_BYTES = 16 };
    size_t start = 0;
    while (start < text.length && !is_word_byte(text.data[start]))
        start++;
    size_t end = start;
    while (end < text.length && end - start < ENOUGH_BYTES && is_word_byte(text.data[end]))
        end++;
    return ag__span_slice(text, start, end);
}

/* The words of a reply, past any reasoning, up to its first sign. They survive quoting too. */
static ag__span opening_words(ag__span content) {
    ag__span closer = ag__span_of("</think>");
    size_t   closes = ag__span_find(content, 0, closer);
    if (closes != SIZE_MAX) content = ag__span_from(content, closes + closer.length);
    ag__span words = first_word(content);
    for (const char *at = words.data + words.length; at < content.data + content.length; at++) {
        if (*at != ' ' && !is_word_byte(*at)) break;
        words.length++;
    }
    return words;
}

/* How many of the tools, or of the calls, the text does not name. */
static size_t count_unnamed(ag__chat_renderer *r, ag__value tools, size_t most, ag__span text) {
    size_t count = 0;
    for (size_t i = 0; AG__IS(tools, LIST) && i < ag__min(tools.count, most); i++)
        count +=
            !holds(text, first_word(ag__chat_member_text(r, ag__chat_function(r, tools.items[i]), "name")));
    return count;
}

static ag__span reasoning_of(ag__chat_renderer *r, ag__value message) {
    static const char *const keys[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < AG__COUNT(keys); i++) {
        ag__span text = ag__python_strip(ag__chat_member_text(r, message, keys[i]), AG__STRIP_BOTH);
        if (text.length) return text;
    }
    ag__span content = ag__chat_member_text(r, message, "content"), opener = ag__span_of("<think>");
    size_t   end = ag__span_find(content, 0, ag__span_of("</think>")),
           start = ag__span_find(content, 0, opener);
    if (end == SIZE_MAX) return ag__span_of("");
    return ag__python_strip(ag__span_slice(content, start < end ? start + opener.length : 0, end),
                            AG__STRIP_BOTH);
}

/* ---- The replies ---- */

static ag_status push_range(range_list *ranges, ag__text_range range) {
    ag__text_range *slot = AG__PUSH(ranges);
    if (slot) *slot = range;
    return slot ? AG_OK : AG__NO_MEMORY();
}

static ag_status finish_split(maker *m) {
    ag_status status      = m->split_ranges.count ? add_example(m, &m->split_text, &m->split_ranges) : AG_OK;
    m->split_ranges.count = 0;
    return status;
}

/* Templates keep the reasoning of all replies since the last question, so those share one example. */
static ag_status split_off(maker *m) {
    ag__span earlier = ag__span_of_string(&m->split_text);
    if (m->split_ranges.count) earlier.length = m->split_ranges.items[m->split_ranges.count - 1].end;
    if (!ag__span_starts_with(ag__span_of_string(&m->finder.own), earlier)) AG__TRY(finish_split(m));
    ag__string spare = m->split_text;
    m->split_text    = m->finder.own;
    m->finder.own    = spare;
    m->examples->n_split_replies++;
    AG__TRY(ag__chat_spend(&m->renderer, m->split_ranges.count ? 0 : ENCODING_COST * m->split_text.length));
    return push_range(&m->split_ranges, m->finder.in_own);
}

static ag__span text_in(const ag__string *string, ag__text_range range) {
    return ag__span_slice(ag__span_of_string(string), range.start, range.end);
}

static ag_status add_reply(maker *m, size_t index, bool splits) {
    enum { MOST_CALLS_CHECKED = 64 };
    ag__chat_renderer      *r = &m->renderer;
    const ag__reply_finder *f = &m->finder;
    ag__value message = r->messages.items[index], calls = ag__chat_member(r, message, "tool_calls");
    ag__span  reply      = text_in(&f->whole, f->in_whole),
             own         = f->is_rewritten ? text_in(&f->own, f->in_own) : reply;
    ag__span reasoning   = reasoning_of(r, message);
    ag__span content     = ag__python_strip(ag__chat_member_text(r, message, "content"), AG__STRIP_BOTH);
    bool     has_content = content.length > 0;
    if (reply.length == 0 && has_content)
        return AG__FAIL(AG_ERR_INVALID, "the chat template does not show message %zu, which is a reply",
                        index + 1);

    size_t n_hidden_calls = count_unnamed(r, calls, MOST_CALLS_CHECKED, own);
    m->examples->n_hidden_parts += n_hidden_calls;
    if (n_hidden_calls > 0 && !has_content) return AG_OK;
    if (!holds(own, reasoning))
        m->examples->n_lost_reasonings++;
    else if (reasoning.length && (!holds(reply, reasoning) || reply.length + reasoning.length <= own.length))
        return splits ? split_off(m) : AG_OK;
    m->examples->n_untrained_texts +=
        AG__IS(calls, LIST) && calls.count && !holds(reply, opening_words(content));
    return push_range(&m->ranges, f->in_whole);
}

/* Such text would be encoded as the token, and would end a turn early or open one that is not there. */
static ag_status check_no_markers(maker *m) {
    ag__chat_renderer *r     = &m->renderer;
    const int32_t      ids[] = {r->tokenizer->chat.turn_start_id, r->tokenizer->chat.turn_end_id};
    for (size_t i = 0; i < r->messages.count; i++) {
        for (size_t k = 0; k < AG__COUNT(ids); k++) {
            ag__span marker = ag__token_bytes(r->tokenizer, ids[k]);
            if (marker.length && holds(ag__chat_member_text(r, r->messages.items[i], "content"), marker))
                return AG__FAIL(AG_ERR_INVALID, "message %zu holds %.*s, which marks the turns", i + 1,
                                (int)marker.length, marker.data);
        }
    }
    return AG_OK;
}

/* A message usually shows soon after the last reply, but a template may move it. */
static ag_status count_if_hidden(maker *m, ag__value message) {
    ag__span text = ag__span_of_string(&m->finder.whole),
             word = first_word(ag__chat_member_text(&m->renderer, message, "content"));
    size_t from = m->finder.in_whole.end, at = ag__span_find(text, from, word);
    m->examples->n_hidden_parts += at == SIZE_MAX && !holds(text, word);
    return ag__chat_spend(&m->renderer, at == SIZE_MAX ? text.length : at - from);
}

static ag_status make_examples(maker *m, const ag__conversation *conversation, bool splits) {
    ag__chat_renderer *r = &m->renderer;
    AG__TRY(ag__chat_renderer_start(r, m->encoder->tokenizer, conversation));
    AG__TRY(ag__chat_renderer_set_messages(r, ag__value_from_json(&r->store, conversation->messages)));
    AG__TRY(check_no_markers(m));
    AG__TRY(ag__chat_render_whole(r, false, &m->finder.whole));
    ag__span text               = ag__span_of_string(&m->finder.whole);
    m->examples->n_hidden_parts = count_unnamed(r, r->tools, 1, text);
    for (size_t i = 0; i < r->messages.count; i++) {
        ag__value message = r->messages.items[i];
        if (ag__span_is(ag__chat_member_text(r, message, "role"), "assistant")) {
            AG__TRY(ag__reply_find(&m->finder, i));
            if (!conversation->is_untrained || !conversation->is_untrained[i])
                AG__TRY(add_reply(m, i, splits));
        } else {
            AG__TRY(count_if_hidden(m, message));
        }
    }
    AG__TRY(r->store.status);
    AG__TRY(finish_split(m));
    m->examples->is_dated = r->is_dated;
    return m->ranges.count || m->examples->ends.count == 0 ? add_example(m, &m->finder.whole, &m->ranges)
                                                           : AG_OK;
}

ag_status ag__chat_make_examples(ag__encoder *encoder, const ag__conversation *conversation, bool splits,
                                 ag__chat_examples *examples) {
    *examples           = (ag__chat_examples){.ids = examples->ids, .ends = examples->ends};
    examples->ids.count = examples->ends.count = 0;
    maker     m                                = {encoder, examples, .finder = {.renderer = &m.renderer}};
    ag_status status                           = make_examples(&m, conversation, splits);
    ag__jinja_free(&m.renderer.store);
    ag__reply_finder_free(&m.finder);
    free(m.ranges.items);
    free(m.split_text.data);
    free(m.split_ranges.items);
    free(m.anchors.items);
    free(m.scratch.items);
    return status;
}

ag_status ag__chat_encode(ag__encoder *encoder, const ag__conversation *conversation,
                          ag__chat_examples *examples) {
    return ag__chat_make_examples(encoder, conversation, true, examples);
}

void ag__chat_examples_free(ag__chat_examples *examples) {
    free(examples->ids.items);
    free(examples->ends.items);
}
