#include "text/data/messages.h"

#include <stdlib.h>
#include <strings.h>

/* ShareGPT gives a tool call as a turn of its own, whose text is the call's JSON. */
static const struct role {
    const char *name, *role;
    bool        is_call;
} roles[] = {
    {"user", .role = "user"},
    {"assistant", .role = "assistant"},
    {"system", .role = "system"},
    {"tool", .role = "tool"},
    {"human", .role = "user"},
    {"gpt", .role = "assistant"},
    {"chatgpt", .role = "assistant"},
    {"model", .role = "assistant"},
    {"bot", .role = "assistant"},
    {"ai", .role = "assistant"},
    {"developer", .role = "system"},
    {"function", .role = "tool"},
    {"observation", .role = "tool"},
    {"function_response", .role = "tool"},
    {"tool_response", .role = "tool"},
    {"ipython", .role = "tool"},
    {"function_call", "assistant", true},
    {"tool_call", "assistant", true},
};

/* A mark is 1 or true for a turn to train on, unless it is inverted. */
static const struct {
    const char *name;
    bool        is_inverted;
} marks[] = {{"loss", false},     {"loss_weight", false}, {"loss_mask", false}, {"train", false},
             {"training", false}, {"trainable", false},   {"weight", false},    {"train_on_turn", false},
             {"mask", true},      {"masked", true}};

static const char *const unsupported[] = {"images", "image", "audio", "refusal", "train_detail"};

/* Unlike a row's members, a message's are few and match in any case. */
static cJSON *member(const cJSON *object, const char *name, const char *other_name) {
    cJSON *item = cJSON_IsObject(object) ? cJSON_GetObjectItem(object, name) : NULL;
    return other_name && (!item || cJSON_IsNull(item)) && member(object, other_name, NULL)
               ? member(object, other_name, NULL)
               : item;
}

static void remove_member(cJSON *object, cJSON *item) {
    if (item) cJSON_Delete(cJSON_DetachItemViaPointer(object, item));
}

/* Gives a member another name, unless it has that one. */
static ag_status rename_member(cJSON *object, cJSON *item, const char *name) {
    if (strcmp(item->string, name) == 0) return AG_OK;
    return ag__json_set(object, name, cJSON_DetachItemViaPointer(object, item));
}

static const struct role *find_role(const cJSON *message) {
    const char *name = cJSON_GetStringValue(member(message, "role", "from"));
    for (size_t i = 0; name && i < AG__COUNT(roles); i++)
        if (strcasecmp(name, roles[i].name) == 0) return &roles[i];
    return NULL;
}

const char *ag__message_role(const cJSON *message) {
    const struct role *role = find_role(message);
    return role ? role->role : NULL;
}

bool ag__is_message(const cJSON *item) {
    return member(item, "role", "from") && member(item, "content", "value");
}

bool ag__mark_value(const cJSON *item, double *value, bool *is_boolean) {
    const char *text    = cJSON_IsString(item) ? item->valuestring : "";
    bool        is_true = cJSON_IsTrue(item) || strcasecmp(text, "true") == 0;
    *is_boolean         = is_true || cJSON_IsFalse(item) || strcasecmp(text, "false") == 0;
    *value              = cJSON_IsNumber(item) ? item->valuedouble : is_true;
    if (*is_boolean || cJSON_IsNumber(item)) return true;
    if (text[0] != '0' && text[0] != '1') return false;
    *value = text[0] - '0';
    return text[1] == '\0' || (strchr(".,", text[1]) && text[2 + strspn(text + 2, "0")] == '\0');
}

ag_status ag__parse_nested_json(cJSON *item) {
    if (!cJSON_IsString(item)) return AG_OK;
    cJSON    *value;
    ag_status status = ag__json_row_parse("at", 1, 0, ag__span_of(item->valuestring), &value);
    if (status == AG_ERR_FILE)
        return AG__CONTEXT(AG_ERR_INVALID, "the text of \"%s\" must be JSON", item->string);
    AG__TRY(status);
    /* The two swap their values, and `item` keeps its name and place. */
    const cJSON text   = *item;
    item->type         = value->type;
    item->child        = value->child;
    item->valuestring  = value->valuestring;
    item->valuedouble  = value->valuedouble;
    value->type        = cJSON_String;
    value->child       = NULL;
    value->valuestring = text.valuestring;
    cJSON_Delete(value);
    return AG_OK;
}

ag_status ag__wrap_functions(cJSON *array) {
    for (cJSON *item = array->child; item; item = item->next) {
        if (!cJSON_IsObject(item))
            return AG__BAD_ROW("\"%s\" must hold objects, not %s", array->string, ag__json_kind(item));
        if (ag__json_get(item, "function")) continue;
        if (!ag__json_get(item, "name"))
            return AG__BAD_ROW("a function in \"%s\" has no name", array->string);
        cJSON *function = cJSON_CreateObject();
        if (!function) return AG__NO_MEMORY();
        function->child = item->child;
        item->child     = NULL;
        cJSON *id       = cJSON_DetachItemFromObjectCaseSensitive(function, "id");
        cJSON_DeleteItemFromObjectCaseSensitive(function, "type");
        if (id) cJSON_AddItemToArray(item, id); /* which keeps its name */
        ag_status status = ag__json_set(item, "type", cJSON_CreateString("function"));
        if (status != AG_OK) cJSON_Delete(function);
        AG__TRY(status == AG_OK ? ag__json_set(item, "function", function) : status);
    }
    return AG_OK;
}

/* Reads and removes the marks. */
static ag_status take_marks(cJSON *message, bool *is_untrained, bool *is_asked_for) {
    for (size_t i = 0; i < AG__COUNT(marks); i++) {
        cJSON *item = member(message, marks[i].name, NULL);
        double value;
        bool   is_boolean;
        if (!item) continue;
        if (!ag__mark_value(item, &value, &is_boolean) || (value != 0 && value != 1))
            return AG__BAD_ROW("\"%s\" must be true, false, 1 or 0: a turn is trained whole or not at all",
                               item->string);
        bool is_trained = (value == 1) != marks[i].is_inverted;
        *is_untrained |= !is_trained;
        *is_asked_for |= is_trained;
        remove_member(message, item);
    }
    return AG_OK;
}

static ag_status append_part(const cJSON *part, ag__string *text, ag__string *reasoning) {
    const char *type         = cJSON_GetStringValue(ag__json_get(part, "type"));
    bool        is_reasoning = type && (strcmp(type, "thinking") == 0 || strcmp(type, "reasoning") == 0);
    if (type && !is_reasoning && strcmp(type, "text") != 0 && strcmp(type, "input_text") != 0 &&
        strcmp(type, "output_text") != 0)
        return AG__BAD_ROW("a content part of the type \"%.40s\" is not supported: only text is", type);
    const char *piece = cJSON_GetStringValue(cJSON_IsObject(part) ? member(part, "text", type) : part);
    if (!piece) return AG__BAD_ROW("a content part has no \"text\"");
    ag__span_append(is_reasoning ? reasoning : text, ag__span_of(piece));
    return AG_OK;
}

/* Parts are joined with nothing between them, as the templates that take parts join them. */
static ag_status join_parts(cJSON *message, const cJSON *parts) {
    ag__string text = {0}, reasoning = {0};
    ag_status  status = AG_OK;
    for (const cJSON *part = parts->child; part && status == AG_OK; part = part->next)
        status = append_part(part, &text, &reasoning);
    if (status == AG_OK && (text.failed || reasoning.failed)) status = AG__NO_MEMORY();
    if (status == AG_OK && reasoning.data)
        status = ag__json_set(message, "reasoning_content", cJSON_CreateString(reasoning.data));
    if (status == AG_OK)
        status = ag__json_set(message, "content", cJSON_CreateString(text.data ? text.data : ""));
    free(text.data);
    free(reasoning.data);
    return status;
}

/* Makes `calls`, a member that holds one call or several, the array "tool_calls". */
static ag_status normalize_calls(cJSON *message, cJSON *calls) {
    AG__TRY(ag__parse_nested_json(calls));
    if (cJSON_IsObject(calls)) {
        cJSON *array = cJSON_CreateArray();
        if (!array) return AG__NO_MEMORY();
        cJSON_AddItemToArray(array, cJSON_DetachItemViaPointer(message, calls));
        AG__TRY(ag__json_set(message, "tool_calls", array));
        return ag__wrap_functions(array);
    }
    if (!cJSON_IsArray(calls))
        return AG__BAD_ROW("\"%s\" must be an array of calls, not %s", calls->string, ag__json_kind(calls));
    AG__TRY(rename_member(message, calls, "tool_calls"));
    return ag__wrap_functions(calls);
}

static ag_status normalize_content(cJSON *message, const struct role *role) {
    cJSON *content = member(message, "content", "value");
    cJSON *calls   = role->is_call ? content : member(message, "tool_calls", "function_call");
    if (calls && strcmp(role->role, "assistant") != 0)
        return AG__BAD_ROW("only the assistant can call tools");
    if (calls) AG__TRY(normalize_calls(message, calls));
    if (calls && role->is_call) return ag__json_set(message, "content", cJSON_CreateString(""));
    if (calls && (!content || cJSON_IsNull(content))) return AG_OK;
    if (!content) return AG__BAD_ROW("\"content\" is missing");
    if (cJSON_IsArray(content)) {
        AG__TRY(rename_member(message, content, "content"));
        return join_parts(message, content);
    }
    if (!cJSON_IsString(content))
        return AG__BAD_ROW("\"%s\" must be a string, not %s", content->string, ag__json_kind(content));
    return rename_member(message, content, "content");
}

static ag_status normalize_reasoning(cJSON *message) {
    const cJSON *own = member(message, "reasoning_content", NULL);
    const cJSON *any = own ? own : member(message, "reasoning", "thinking");
    if (any && !cJSON_IsString(any))
        return AG__BAD_ROW("\"%s\" must be a string, not %s", any->string, ag__json_kind(any));
    if (own || !any) return AG_OK;
    return ag__json_set(message, "reasoning_content", cJSON_CreateString(any->valuestring));
}

/* Tables give every message every member, and templates ask whether a message has one. */
static void remove_placeholders(cJSON *message) {
    for (cJSON *item = message->child, *next; item; item = next) {
        next         = item->next;
        bool is_call = strcmp(item->string, "tool_calls") == 0 || strcmp(item->string, "function_call") == 0;
        if (is_call ? ag__json_is_empty(item) : cJSON_IsNull(item) && strcmp(item->string, "content") != 0)
            remove_member(message, item);
    }
}

static ag_status normalize(ag__message_list *list, cJSON *message, bool *is_untrained) {
    if (!cJSON_IsObject(message)) return AG__BAD_ROW("it must be an object, not %s", ag__json_kind(message));
    remove_placeholders(message);
    for (size_t i = 0; i < AG__COUNT(unsupported); i++)
        if (!ag__json_is_empty(member(message, unsupported[i], NULL)))
            return AG__BAD_ROW("\"%s\" is not supported", unsupported[i]);
    cJSON             *name = member(message, "role", "from");
    const struct role *role = find_role(message);
    if (!name) return AG__BAD_ROW("\"role\" is missing");
    if (!role)
        return AG__BAD_ROW("it has the role \"%.40s\", not system, user, assistant or tool",
                           cJSON_IsString(name) ? name->valuestring : ag__json_kind(name));
    if (strcmp(name->string, "role") != 0 || strcmp(name->valuestring, role->role) != 0) {
        remove_member(message, name);
        AG__TRY(ag__json_set(message, "role", cJSON_CreateString(role->role)));
    }
    bool is_asked_for = false;
    AG__TRY(take_marks(message, is_untrained, &is_asked_for));
    list->has_marked_prompt |= is_asked_for && strcmp(role->role, "assistant") != 0;
    AG__TRY(normalize_content(message, role));
    return normalize_reasoning(message);
}

/* Takes over `message`, which is NULL if memory ran out. Returns its flag, or NULL. */
static bool *append(ag__message_list *list, cJSON *message) {
    if (!list->array) list->array = cJSON_CreateArray();
    if (list->array && message && cJSON_AddItemToArray(list->array, message))
        return AG__PUSH(&list->is_untrained);
    cJSON_Delete(message);
    return NULL;
}

ag_status ag__message_list_add(ag__message_list *list, const cJSON *messages) {
    bool   is_array = cJSON_IsArray(messages);
    size_t number   = 1;
    for (const cJSON *item = is_array ? messages->child : messages; item;
         item              = is_array ? item->next : NULL) {
        cJSON *message      = cJSON_Duplicate(item, true);
        bool  *is_untrained = append(list, message);
        if (!is_untrained) return AG__NO_MEMORY();
        ag_status status = normalize(list, message, is_untrained);
        if (status != AG_OK) return AG__CONTEXT(status, "message %zu", number);
        number++;
    }
    return AG_OK;
}

ag_status ag__message_list_add_text(ag__message_list *list, const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    bool   is_made = append(list, message) && cJSON_AddStringToObject(message, "role", role) &&
                   cJSON_AddStringToObject(message, "content", content);
    return is_made ? AG_OK : AG__NO_MEMORY();
}

void ag__message_list_clear(ag__message_list *list) {
    cJSON_Delete(list->array);
    list->array              = NULL;
    list->is_untrained.count = 0;
}

void ag__message_list_free(ag__message_list *list) {
    cJSON_Delete(list->array);
    free(list->is_untrained.items);
}
