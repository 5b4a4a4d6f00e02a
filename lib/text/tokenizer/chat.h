/* Conversations in a model's own format. The model's template gives the text; the markers around its
 * turns, which must be ChatML's or Llama 3's, show which tokens are the assistant's. */
#ifndef AG_TEXT_CHAT_H
#define AG_TEXT_CHAT_H

#include <anegrad/text.h>

#include "text/jinja/template.h"
#include "text/tokenizer/bpe.h"

typedef struct ag__encoder ag__encoder;

typedef struct ag__message {
    ag__span role, content;
    ag__span reasoning; /* "reasoning_content"; its data is NULL where there is none */
} ag__message;

typedef struct ag__chat {
    const char *path, *source; /* NULL where the tokenizer has no template */
    ag__template template;
    const struct ag__turn_markers *markers;
    int32_t                        turn_start_id, turn_end_id; /* set where `markers` is */
    const char                    *refusal; /* with no markers: why there is no chat format */
} ag__chat;

/* Sets up tokenizer->chat from its source. An unusable template fails only the calls that need it. */
ag_status ag__chat_load(ag_tokenizer *tokenizer, const char *tokenizer_path);

/* Marks an id in an example as one to train on. */
enum { AG__TRAINED = 1 << 30 };

/* Appends a whole conversation, with AG__TRAINED on every reply and its stop token. A template may print
 * the date: `fixed_date` makes it the same on any day, and *is_dated says whether it did. */
ag_status ag__chat_encode_example(ag__encoder *encoder, const ag__message *messages, size_t n_messages,
                                  bool fixed_date, bool *is_dated, ag__ids *ids);

#endif
