/* JSONL: one object to a line, with "text", with "prompt" and "completion", or with "messages". */
#ifndef AG_TEXT_JSONL_H
#define AG_TEXT_JSONL_H

#include "text/tokenizer/chat.h"

typedef struct ag__row {
    enum { AG__TEXT_ROW, AG__PROMPT_ROW, AG__CHAT_ROW } kind;
    ag__span           text, prompt, completion; /* empty where the kind has none */
    const ag__message *messages;
    size_t             n_messages;
} ag__row;

/* AG_ERR_INVALID marks the row as bad, and reading goes on. */
typedef ag_status (*ag__row_fn)(void *user, const ag__row *row);

/* Visits each row. Bad rows are reported together at the end, each with its line. */
ag_status ag__jsonl_read(const char *path, ag__row_fn visit, void *user);

#endif
