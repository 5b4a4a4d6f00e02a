/* Turns messages in the forms that people have into the one form that chat templates take. */
#ifndef AG_TEXT_MESSAGES_H
#define AG_TEXT_MESSAGES_H

#include "base/memory.h"
#include "text/data/members.h"

/* Zeroed is empty. */
typedef struct ag__message_list {
    cJSON *array;                /* as ag__conversation takes it; NULL while it is empty */
    AG__LIST(bool) is_untrained; /* for each message */
    bool has_marked_prompt;      /* a turn that is not the assistant's was marked to be trained */
} ag__message_list;

/* Appends a copy of one message object, or of each in an array. */
ag_status ag__message_list_add(ag__message_list *list, const cJSON *messages);
ag_status ag__message_list_add_text(ag__message_list *list, const char *role, const char *content);
/* Empties the list, and keeps its room. */
void ag__message_list_clear(ag__message_list *list);
void ag__message_list_free(ag__message_list *list);

/* Whether an item has a role and content, under any of their names. */
bool ag__is_message(const cJSON *item);
/* A message's role as templates name it, or NULL if it has none that is known. */
const char *ag__message_role(const cJSON *message);

/* Reads true, false or a number, also from text such as "FALSE" or "0". False if it is none of those. */
bool ag__mark_value(const cJSON *item, double *value, bool *is_boolean);

/* Tables, and some exports, hold arrays and objects as JSON text. If `item` is a string, this parses it and
 * makes `item` that value. */
ag_status ag__parse_nested_json(cJSON *item);

/* Gives each bare {"name", ...} of an array the form {"type": "function", "function": {"name", ...}}. */
ag_status ag__wrap_functions(cJSON *array);

#endif
