#include "text/data/members.h"

#include "base/memory.h"

#include <strings.h>

enum { MAX_NAMES = 6 };

/* Of several that a row has, the earliest counts. */
static const char *const member_names[AG__N_MEMBERS][MAX_NAMES] = {
    [AG__MESSAGES]        = {"messages", "conversations", "conversation"},
    [AG__PROMPT]          = {"prompt"},
    [AG__COMPLETION]      = {"completion"},
    [AG__CHOSEN]          = {"chosen"},
    [AG__REJECTED]        = {"rejected"},
    [AG__TEXT]            = {"text"},
    [AG__INSTRUCTION]     = {"instruction"},
    [AG__INPUT]           = {"input", "context"},
    [AG__OUTPUT]          = {"output", "response"},
    [AG__SYSTEM]          = {"system", "system_prompt", "system_message"},
    [AG__HISTORY]         = {"history"},
    [AG__TOOLS]           = {"tools"},
    [AG__FUNCTIONS]       = {"functions"},
    [AG__TEMPLATE_ARGS]   = {"chat_template_kwargs"},
    [AG__ENABLE_THINKING] = {"enable_thinking"},
    [AG__DOCUMENTS]       = {"documents"},
    [AG__LABEL]           = {"label", "kto_tag"},
    [AG__TRAIN]           = {"train"},
    [AG__LOSS]            = {"loss"},
    [AG__WEIGHT]          = {"weight", "loss_weight", "sample_weight"},
    [AG__MEDIA]           = {"images", "image", "videos", "video", "audios", "audio"},
    [AG__TOKEN_MASK]      = {"loss_mask", "completion_mask", "assistant_masks"},
    [AG__OWN_TEMPLATE]    = {"chat_template"},
};

const char *ag__member_name(ag__member member) {
    return member_names[member][0];
}

bool ag__json_is_empty(const cJSON *item) {
    if (!item || cJSON_IsNull(item)) return true;
    if (cJSON_IsString(item)) return item->valuestring[0] == '\0';
    return (cJSON_IsArray(item) || cJSON_IsObject(item)) && !item->child;
}

static ag__span without_spaces(ag__span span) {
    while (span.length > 0 && span.data[0] == ' ')
        span = ag__span_slice(span, 1, span.length);
    while (span.length > 0 && span.data[span.length - 1] == ' ')
        span.length--;
    return span;
}

static bool is_name(ag__span name, const char *text) {
    return name.length > 0 && strncasecmp(name.data, text, name.length) == 0 && text[name.length] == '\0';
}

static ag_status parse_pair(ag__span pair, ag__columns *columns) {
    size_t equals = ag__span_find(pair, 0, ag__span_of("="));
    if (equals == SIZE_MAX)
        return AG__FAIL(AG_ERR_INVALID, "columns: \"%.*s\" is not MEMBER=NAME, such as prompt=question",
                        (int)pair.length, pair.data);
    ag__span key = without_spaces(ag__span_slice(pair, 0, equals));
    for (size_t member = 0; member < AG__N_MEMBERS; member++)
        for (size_t i = 0; i < MAX_NAMES && member_names[member][i]; i++) {
            if (!is_name(key, member_names[member][i])) continue;
            if (columns->names[member].data)
                return AG__FAIL(AG_ERR_INVALID, "columns: %s is given twice", member_names[member][0]);
            columns->names[member] = without_spaces(ag__span_slice(pair, equals + 1, pair.length));
            return AG_OK;
        }
    return AG__FAIL(
        AG_ERR_INVALID,
        "columns: \"%.*s\" is no member of a row; before the = goes one such as prompt, completion, "
        "text, messages, system, instruction, input, output, chosen or rejected",
        (int)key.length, key.data);
}

ag_status ag__columns_parse(const char *list, ag__columns *columns) {
    *columns = (ag__columns){0};
    while (list && *list) {
        size_t length = strcspn(list, ",");
        AG__TRY(parse_pair((ag__span){list, length}, columns));
        list += length + (list[length] == ',');
    }
    return AG_OK;
}

ag_status ag__columns_check_seen(const ag__columns *columns) {
    for (size_t member = 0; member < AG__N_MEMBERS; member++) {
        ag__span name = columns->names[member];
        if (name.length > 0 && !columns->was_seen[member])
            return AG__FAIL(AG_ERR_FILE, "columns: no row has \"%.*s\", which was given for %s",
                            (int)name.length, name.data, member_names[member][0]);
    }
    return AG_OK;
}

/* A lower rank is a better claim to a member. */
enum { RANK_RENAMED = 0, RANK_USUAL = 2, RANK_EMPTY = 100 };

static ag_status claim(ag__members *members, size_t *ranks, size_t member, cJSON *item, size_t rank) {
    if (cJSON_IsNull(item)) return AG_OK;
    bool is_renamed = rank < RANK_USUAL;
    if (!is_renamed && ag__json_is_empty(item)) rank += RANK_EMPTY;
    if (members->items[member] && rank == ranks[member])
        return AG__BAD_ROW("two columns are named \"%.80s\"", item->string);
    if (members->items[member] && rank > ranks[member]) return AG_OK;
    members->items[member]      = item;
    members->is_renamed[member] = is_renamed;
    ranks[member]               = rank;
    return AG_OK;
}

/* A column that the user has given a meaning loses its usual one. */
static ag_status place_item(ag__columns *columns, cJSON *item, ag__members *members, size_t *ranks) {
    bool is_renamed = false;
    for (size_t member = 0; member < AG__N_MEMBERS; member++) {
        if (!is_name(columns->names[member], item->string)) continue;
        is_renamed = columns->was_seen[member] = true;
        AG__TRY(claim(members, ranks, member, item,
                      RANK_RENAMED + !ag__span_is(columns->names[member], item->string)));
    }
    for (size_t member = 0; member < AG__N_MEMBERS && !is_renamed; member++) {
        if (columns->names[member].data && columns->names[member].length == 0) continue;
        for (size_t i = 0; i < MAX_NAMES && member_names[member][i]; i++)
            if (strcasecmp(member_names[member][i], item->string) == 0)
                return claim(members, ranks, member, item,
                             RANK_USUAL + 2 * i + (strcmp(member_names[member][i], item->string) != 0));
    }
    return AG_OK;
}

ag_status ag__members_find(ag__columns *columns, const cJSON *object, bool is_from_table,
                           ag__members *members) {
    size_t ranks[AG__N_MEMBERS] = {0};
    *members                    = (ag__members){.is_from_table = is_from_table};
    for (cJSON *item = object->child; item; item = item->next)
        AG__TRY(place_item(columns, item, members, ranks));
    return AG_OK;
}
