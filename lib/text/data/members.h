/* The members of a row that have a meaning, and the user's own names for them (--columns). */
#ifndef AG_TEXT_MEMBERS_H
#define AG_TEXT_MEMBERS_H

#include "text/data/rows.h"

/* members.c has their names, in this order. */
typedef enum ag__member {
    /* What a row is made of. */
    AG__MESSAGES,
    AG__PROMPT,
    AG__COMPLETION,
    AG__CHOSEN,
    AG__REJECTED,
    AG__TEXT,
    AG__INSTRUCTION,
    AG__INPUT,
    AG__OUTPUT,
    /* What only a chat template can express. */
    AG__SYSTEM,
    AG__HISTORY,
    AG__TOOLS,
    AG__FUNCTIONS,
    AG__TEMPLATE_ARGS,
    AG__ENABLE_THINKING,
    AG__DOCUMENTS,
    /* Marks that leave a row out. */
    AG__LABEL,
    AG__TRAIN,
    AG__LOSS,
    AG__WEIGHT,
    /* What would change an example in a way that is not supported. */
    AG__MEDIA,
    AG__TOKEN_MASK,
    AG__OWN_TEMPLATE,
    AG__N_MEMBERS
} ag__member;

/* Zeroed is no other names. */
typedef struct ag__columns {
    ag__span names[AG__N_MEMBERS]; /* The data is NULL if none was given. An empty name hides the member. */
    bool     was_seen[AG__N_MEMBERS]; /* some row has had that name */
    bool     takes_prompts;           /* the rows are to be answered, so they need no reply */
} ag__columns;

/* `list` is NULL or such as "prompt=question,completion=answer". The result borrows from it. */
ag_status ag__columns_parse(const char *list, ag__columns *columns);
/* Fails if a name was given that no row had, since it is most likely misspelt. */
ag_status ag__columns_check_seen(const ag__columns *columns);

typedef struct ag__members {
    cJSON *items[AG__N_MEMBERS]; /* NULL where the member is absent or null */
    bool   is_renamed[AG__N_MEMBERS];
    bool   is_from_table;
} ag__members;

/* Names match in any case, but an exact match comes first. */
ag_status ag__members_find(ag__columns *columns, const cJSON *object, bool is_from_table,
                           ag__members *members);

/* The name that --columns knows a member by. */
const char *ag__member_name(ag__member member);

/* True for NULL, null, and an empty string, array or object. */
bool ag__json_is_empty(const cJSON *item);

#endif
