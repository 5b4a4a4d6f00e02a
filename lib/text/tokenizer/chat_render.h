/* Renders one conversation, or parts and variations of it, with a tokenizer's chat template. */
#ifndef AG_TEXT_CHAT_RENDER_H
#define AG_TEXT_CHAT_RENDER_H

#include "text/jinja/builtin.h"
#include "text/tokenizer/encoder.h"

typedef struct ag__chat_renderer {
    const ag_tokenizer *tokenizer;
    const ag__template *template;
    ag__jinja store; /* owns the values below; its status says if memory ran out */
    ag__value messages, tools, variables;
    size_t    budget; /* of one rendering */
    size_t    spent;  /* by all of them so far */
    bool      is_dated;
} ag__chat_renderer;

/* Takes all but the messages from the conversation. ag__jinja_free(&r->store) ends the renderer, even after
 * a failure. */
ag_status ag__chat_renderer_start(ag__chat_renderer *r, const ag_tokenizer *tokenizer,
                                  const ag__conversation *conversation);
/* Checks the roles, and makes these the conversation's messages. */
ag_status ag__chat_renderer_set_messages(ag__chat_renderer *r, ag__value messages);
ag__value ag__chat_plain_messages(ag__chat_renderer *r, const ag__message *messages, size_t n_messages);

/* Replaces `text` with that of the messages, which may be any variation of r->messages. */
ag_status ag__chat_render(ag__chat_renderer *r, ag__value messages, bool prompts_reply, ag__string *text);
/* The same for r->messages. It first settles the form of their tool calls, so it comes before any other. */
ag_status ag__chat_render_whole(ag__chat_renderer *r, bool prompts_reply, ag__string *text);

/* Counts work beside the renderings, in the same units, and fails once the conversation has had too much. */
ag_status ag__chat_spend(ag__chat_renderer *r, size_t cost);

/* A dict's member, or undefined. Its text, or an empty one if it is not a string. */
ag__value ag__chat_member(ag__chat_renderer *r, ag__value dict, const char *key);
ag__span  ag__chat_member_text(ag__chat_renderer *r, ag__value dict, const char *key);
/* The dict with a tool's "name", in a tool's definition or in a call. */
ag__value ag__chat_function(ag__chat_renderer *r, ag__value tool);
/* A copy of a dict, with one member set. */
ag__value ag__chat_with(ag__chat_renderer *r, ag__value dict, const char *key, ag__value value);

/* Sets tokenizer->chat.v1_markers from the text of one question and the generation prompt. */
#define AG__TRIAL_QUESTION "QUESTION"
void ag__chat_find_v1_markers(ag_tokenizer *tokenizer, ag__span prompt);

/* ag__chat_encode. Unless `splits`, the whole conversation is the only example. */
ag_status ag__chat_make_examples(ag__encoder *encoder, const ag__conversation *conversation, bool splits,
                                 ag__chat_examples *examples);

#endif
