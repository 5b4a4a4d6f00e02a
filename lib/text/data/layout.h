/* The layouts of a row: text, prompt and completion, messages, ShareGPT, Alpaca and preference pairs. Each
 * becomes a document, a raw prompt or a conversation. */
#ifndef AG_TEXT_LAYOUT_H
#define AG_TEXT_LAYOUT_H

#include "text/data/messages.h"
#include "text/tokenizer/chat.h"

/* A preference pair has two replies. Any other row has only the first. */
enum { AG__CHOSEN_REPLY, AG__REJECTED_REPLY, AG__N_REPLIES };

typedef struct ag__row {
    enum { AG__LEFT_OUT_ROW, AG__TEXT_ROW, AG__RAW_ROW, AG__CHAT_ROW } kind;
    size_t           n_replies;
    ag__span         text;                       /* the document, or the raw prompt */
    ag__span         completions[AG__N_REPLIES]; /* of a raw prompt */
    ag__conversation chats[AG__N_REPLIES];
} ag__row;

/* What the rows so far have been, for the notices. */
typedef struct ag__layout_counts {
    size_t n_left_out, n_pairs, n_empty_replies;
    size_t n_raw;               /* prompts that are raw, and not already in the chat format */
    size_t n_formatted;         /* prompts that are already in the chat format */
    size_t n_chat_instructions; /* Alpaca rows that became conversations */
    size_t n_unread[AG__N_MEMBERS];
} ag__layout_counts;

/* Set the first four and zero the rest. */
typedef struct ag__layout_reader {
    ag__columns *columns;
    bool         has_chat_prompts;      /* a prompt and completion become a conversation */
    bool         has_chat_instructions; /* so does an Alpaca row */
    ag__span     turn_end;              /* the text of the token that ends a chat's turn, or empty */

    ag__layout_counts counts;
    ag__members       members; /* of the current row; each is set to NULL once it is read */
    ag__message_list  lists[AG__N_REPLIES];
    ag__string        prompt, completions[AG__N_REPLIES];
    cJSON            *arguments;
} ag__layout_reader;

/* The row borrows from the object and the reader, until the next call. AG_ERR_INVALID is a bad row. */
ag_status ag__layout_read(ag__layout_reader *reader, cJSON *object, bool is_from_table, ag__row *row);
void      ag__layout_reader_free(ag__layout_reader *reader);

/* Whether a file's first row, or a table's header, has the members of some layout. If it has not, the
 * thread's error message says what it needs. */
bool ag__has_layout(ag__columns *columns, const cJSON *object, bool is_from_table);

#endif
