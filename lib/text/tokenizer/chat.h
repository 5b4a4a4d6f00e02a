/* Conversations in a model's own format. The model's template gives the text, and rendering parts of the
 * conversation shows which of it the assistant says (chat_replies.h). */
#ifndef AG_TEXT_CHAT_H
#define AG_TEXT_CHAT_H

#include <anegrad/text.h>

#include "base/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer/bpe.h"

typedef struct ag__encoder ag__encoder;

typedef struct ag__chat {
    const char *path, *source; /* NULL where the tokenizer has no template */
    const char *tool_source;   /* NULL, or the template named "tool_use", for conversations with tools */
    ag__template template, tool_template;
    const char *refusal; /* NULL, or why conversations cannot be encoded */

    /* What a short trial conversation shows. Any of it may be AG__NO_TOKEN or empty. */
    int32_t  turn_start_id, turn_end_id;
    ag__span trailer;      /* what follows the end of a reply that is the last message */
    ag__span history_end;  /* the marker that ends a reply once the conversation has gone on */
    ag__span reply_header; /* from the end of a question's text, turn end included, to its reply */

    const struct ag__turn_markers *v1_markers; /* NULL if version 1 of the data format refused the template */
} ag__chat;

/* Sets up tokenizer->chat from its source. An unusable template fails only the calls that need it. */
ag_status ag__chat_load(ag_tokenizer *tokenizer, const char *tokenizer_path);

/* Marks an id in an example as one to train on. */
enum { AG__TRAINED = 1 << 30 };

/* A conversation in the form that transformers takes. Strings hold a NUL as C0 80 (see base/json.h). A
 * number whose `valuestring` is set is read from that text, so that 1.0 stays apart from 1. */
typedef struct ag__conversation {
    /* An array of objects. "role" is system, user, assistant or tool, and "content" is a string, or is
     * null or absent beside "tool_calls". A call is {"type", "function": {"name", "arguments"}}, with its
     * arguments as an object or as JSON text. Other members reach the template as they are. */
    const cJSON *messages;
    const bool  *is_untrained;   /* NULL, or for each message whether it is context only */
    const cJSON *tools;          /* an array, or NULL */
    const cJSON *arguments;      /* NULL, or an object of template variables: the row's own */
    const cJSON *defaults;       /* the same, for the variables that `arguments` lacks: the user's flags */
    bool         has_fixed_date; /* a template that prints the date prints the same one on any day */
} ag__conversation;

/* What a conversation gives for training. Zeroed is empty, and one may be used for many calls. */
typedef struct ag__chat_examples {
    ag__ids ids;           /* all the examples, with AG__TRAINED on each reply and its turn-end token */
    AG__LIST(size_t) ends; /* where each example ends in `ids` */
    /* Replies that got an example of their own, because the template drops their reasoning once the
     * conversation goes on. */
    size_t n_split_replies;
    size_t n_lost_reasonings; /* trained replies whose reasoning the template never shows */
    size_t n_untrained_texts; /* replies with calls, whose text is left out or follows the results */
    /* Messages, tool calls and lists of tools that the template leaves out. A reply that has nothing but
     * such calls is not trained. */
    size_t n_hidden_parts;
    bool   is_dated; /* the template printed the date */
} ag__chat_examples;

/* Replaces the contents of `examples` with one example or more. AG_ERR_INVALID is a fault of this
 * conversation, and AG_ERR_UNSUPPORTED one of the template. */
ag_status ag__chat_encode(ag__encoder *encoder, const ag__conversation *conversation,
                          ag__chat_examples *examples);
void      ag__chat_examples_free(ag__chat_examples *examples);

/* Appends the conversation, and the start of the assistant's next reply. */
ag_status ag__chat_encode_prompt(const ag_tokenizer *tokenizer, const ag__conversation *conversation,
                                 ag__ids *ids);

/* Makes an object of "KEY=VALUE" texts. It is freed with cJSON_Delete, and is NULL if there are none. */
ag_status ag__template_args_parse(const char *const *args, size_t n_args, cJSON **out);

/* False if the template nowhere names this variable, so that setting it changes nothing. */
bool ag__chat_mentions(const ag_tokenizer *tokenizer, const char *name);

/* AG_OK if the tokenizer has a template that can be used. Otherwise the error says why not. */
ag_status ag__chat_check(const ag_tokenizer *tokenizer);
/* The turn-end token if the prompt ends inside a turn of a chat, and otherwise AG__NO_TOKEN. */
int32_t ag__chat_open_turn_end(const ag_tokenizer *tokenizer, const int32_t *prompt, size_t n_prompt);

typedef struct ag__message {
    ag__span role, content;
    ag__span reasoning; /* "reasoning_content"; its data is NULL where there is none */
} ag__message;

/* Appends a conversation as version 1 of the data format encodes it, which stored runs depend on. Its
 * tokenizer comes from ag__tokenizer_load_v1. `fixed_date` and *is_dated are as above. */
ag_status ag__chat_encode_example(ag__encoder *encoder, const ag__message *messages, size_t n_messages,
                                  bool fixed_date, bool *is_dated, ag__ids *ids);

#endif
