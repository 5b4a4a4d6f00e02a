/* Finds a reply in a conversation's text, by rendering parts of the conversation.
 *
 * A reply starts where its prompt ends: the messages before it, with the generation prompt. It ends where the
 * conversation that stops at it ends. Usually both are prefixes of the whole text. But a template may move
 * the tools to the last question, open "<think>" only in a prompt, or give the last reply a form of its own.
 * Then a character is added to the content of a nearby message, and the place where it shows ties the texts
 * together. */
#ifndef AG_TEXT_CHAT_REPLIES_H
#define AG_TEXT_CHAT_REPLIES_H

#include "text/tokenizer/chat_render.h"

typedef struct ag__text_range {
    size_t start, end;
} ag__text_range;

/* Set `renderer`, after ag__chat_render_whole has filled `whole`, and zero the rest. */
typedef struct ag__reply_finder {
    ag__chat_renderer *renderer;
    ag__string         whole;
    ag__text_range     in_whole; /* the reply that was found last */
    /* If `is_rewritten`, that reply reads differently where it is the last message: as `in_own` of `own`. */
    bool           is_rewritten;
    ag__string     own;
    ag__text_range in_own;
    ag__string     prompt, changed; /* scratch */
} ag__reply_finder;

/* Replies are asked for in order. A reply that the template leaves out gets an empty range. */
ag_status ag__reply_find(ag__reply_finder *finder, size_t index);
void      ag__reply_finder_free(ag__reply_finder *finder);

#endif
