#include "text/data/layout.h"

#include <stdlib.h>

typedef enum layout { NO_LAYOUT, CHAT, PROMPT, PAIR, TEXT, ALPACA } layout;

/* ---- Which layout a row has. ---- */

/* A table that mixes layouts leaves the other layouts' cells empty, so filled members decide first. */
typedef enum evidence { RENAMED, FILLED, PRESENT } evidence;

static bool has(const ag__members *m, ag__member member, evidence needed) {
    const cJSON *item = m->items[member];
    if (!item || needed == PRESENT) return item;
    return needed == RENAMED ? m->is_renamed[member] : !m->is_from_table || !ag__json_is_empty(item);
}

static layout find_layout(const ag__members *m) {
    for (evidence e = RENAMED; e <= PRESENT; e++) {
        bool is_pair = has(m, AG__CHOSEN, e) || has(m, AG__REJECTED, e);
        if (e != RENAMED) is_pair = has(m, AG__CHOSEN, e) && has(m, AG__REJECTED, e);
        bool has_pair = m->items[AG__CHOSEN] && m->items[AG__REJECTED];
        if (is_pair && !has(m, AG__COMPLETION, e)) return PAIR;
        if (has(m, AG__MESSAGES, e)) return e == RENAMED && has_pair ? PAIR : CHAT;
        if (has(m, AG__COMPLETION, e)) return PROMPT;
        if (has(m, AG__TEXT, e)) return TEXT;
        if (has(m, AG__INSTRUCTION, e) && has(m, AG__OUTPUT, e)) return ALPACA;
        if (has(m, AG__PROMPT, e)) return has_pair && !m->items[AG__COMPLETION] ? PAIR : PROMPT;
        if (has(m, AG__INSTRUCTION, e) || (e == RENAMED && has(m, AG__OUTPUT, e)))
            return has_pair ? PAIR : ALPACA;
    }
    return NO_LAYOUT;
}

static ag_status no_layout(const cJSON *object) {
    enum { MAX_NAMES_BYTES = 200 };
    ag__string names = {0};
    for (const cJSON *item = object->child; item && names.length < MAX_NAMES_BYTES; item = item->next)
        ag__string_printf(&names, "%s\"%.40s\"%s", names.length ? ", " : "", item->string,
                          cJSON_IsNull(item) ? " (null)" : "");
    const cJSON *list = object->child;
    while (list && !(cJSON_IsArray(list) && cJSON_IsObject(list->child) && !ag__is_message(list->child)))
        list = list->next;
    ag__set_error("a row needs \"text\", \"messages\", \"prompt\" and \"completion\", or \"instruction\" and "
                  "\"output\", but this one has %s; %s",
                  names.data ? names.data : "no members",
                  list ? "if the rows are inside one of those, save that array as the whole file"
                       : "give other names with --columns, as in prompt=question,completion=answer");
    free(names.data);
    return AG_ERR_INVALID;
}

bool ag__has_layout(ag__columns *columns, const cJSON *object, bool is_from_table) {
    ag__members m;
    if (ag__members_find(columns, object, is_from_table, &m) != AG_OK) return true; /* reading will say why */
    const cJSON *messages = m.items[AG__MESSAGES];
    layout       found    = find_layout(&m);
    if (found == PAIR || (found == TEXT && cJSON_IsString(m.items[AG__TEXT])) ||
        (found == CHAT && (cJSON_IsString(messages) || ag__is_message(messages->child))) ||
        (found == PROMPT && m.items[AG__PROMPT] && (columns->takes_prompts || m.items[AG__COMPLETION])) ||
        (found == ALPACA && m.items[AG__INSTRUCTION] && (columns->takes_prompts || m.items[AG__OUTPUT])))
        return true;
    no_layout(object);
    return false;
}

/* ---- Reading members. ---- */

static cJSON *take(ag__layout_reader *r, ag__member member) {
    cJSON *item              = r->members.items[member];
    r->members.items[member] = NULL;
    return item;
}

/* An empty member counts as absent. JSON text is parsed, and must then pass `is_kind`. */
static ag_status take_nested(ag__layout_reader *r, ag__member member, cJSON_bool (*is_kind)(const cJSON *),
                             cJSON **out) {
    cJSON *item = take(r, member);
    if (!ag__json_is_empty(item)) AG__TRY(ag__parse_nested_json(item));
    *out = ag__json_is_empty(item) ? NULL : item;
    if (!*out || is_kind(item)) return AG_OK;
    return AG__BAD_ROW("\"%s\" must be %s, not %s", item->string,
                       is_kind == cJSON_IsArray ? "an array" : "an object", ag__json_kind(item));
}

/* A number counts as its text, as it does in a table. */
static ag_status append_text(ag__string *text, const cJSON *item, ag__member member) {
    if (!item)
        return AG__BAD_ROW("\"%s\" is missing or null; --columns %s=NAME reads it under another name",
                           ag__member_name(member), ag__member_name(member));
    if (item->valuestring)
        ag__span_append(text, ag__span_of(item->valuestring));
    else if (cJSON_IsNumber(item))
        ag__json_append_number(text, item->valuedouble);
    else
        return AG__BAD_ROW("\"%s\" must be a string, not %s",
                           item->string ? item->string : ag__member_name(member), ag__json_kind(item));
    return text->failed ? AG__NO_MEMORY() : AG_OK;
}

static ag__span with_nuls(char *text) {
    return (ag__span){text, ag__json_restore_nul(text)};
}

/* A prompt or reply may be a list of messages, which a table holds as JSON text. */
static ag_status take_turns(ag__layout_reader *r, ag__member member, cJSON **out) {
    *out             = take(r, member);
    const char *text = r->members.is_from_table ? cJSON_GetStringValue(*out) : NULL;
    if (!text || strncmp(text, "[{", 2) != 0) return AG_OK;
    bool has_role = strstr(text, "\"role\":") || strstr(text, "\"from\":") || strstr(text, "'role':");
    return has_role ? ag__parse_nested_json(*out) : AG_OK;
}

static bool is_turns(const cJSON *item) {
    return cJSON_IsArray(item) || ag__is_message(item);
}

/* In a row of text, a number under these names is a class or a measurement, and only false is a mark. */
static ag_status is_marked_out(ag__layout_reader *r, layout found, bool *is_out) {
    for (ag__member member = AG__LABEL; member <= AG__WEIGHT; member++) {
        const cJSON *item = take(r, member);
        double       value;
        bool         is_boolean;
        if (ag__json_is_empty(item)) continue;
        bool is_mark = ag__mark_value(item, &value, &is_boolean);
        if (found == TEXT && !is_boolean) continue;
        if (member == AG__WEIGHT && (!is_mark || (value != 0 && value != 1)))
            return AG__BAD_ROW("a \"%s\" other than 0 or 1 is not supported; --columns %s= ignores it",
                               item->string, ag__member_name(member));
        *is_out |= is_mark && value == 0;
    }
    return AG_OK;
}

static ag_status refuse_members(ag__layout_reader *r, ag__member first, ag__member last, const char *reason) {
    for (ag__member member = first; member <= last; member++) {
        const cJSON *item = r->members.items[member];
        if (!ag__json_is_empty(item))
            return AG__BAD_ROW("\"%s\" %s; --columns %s= ignores it", item->string, reason,
                               ag__member_name(member));
    }
    return AG_OK;
}

/* ---- Conversations. ---- */

/* What an example is made of. A NULL prompt stands for the text in the reader's `prompt`, if there is any. */
typedef struct parts {
    cJSON     *prompt, *replies[AG__N_REPLIES];
    ag__member reply_members[AG__N_REPLIES];
    bool       has_prompt_text;
} parts;

static ag_status add_turn(ag__message_list *list, const char *role, const cJSON *item, ag__member member) {
    if (is_turns(item)) return ag__message_list_add(list, item);
    ag__string text   = {0};
    ag_status  status = append_text(&text, item, member);
    if (status == AG_OK) status = ag__message_list_add_text(list, role, text.data);
    free(text.data);
    return status;
}

static const cJSON *first_turn(const cJSON *turns) {
    return cJSON_IsArray(turns) ? turns->child : turns;
}

static bool has_role(const cJSON *message, const char *role) {
    const char *found = ag__message_role(message);
    return found && strcmp(found, role) == 0;
}

/* Alpaca's history is a list of [question, answer]. */
static ag_status add_history(ag__message_list *list, const cJSON *history) {
    for (const cJSON *item = history ? history->child : NULL; item; item = item->next) {
        if (cJSON_IsObject(item)) {
            AG__TRY(ag__message_list_add(list, item));
            continue;
        }
        if (!cJSON_IsArray(item) || cJSON_GetArraySize(item) != 2)
            return AG__BAD_ROW("\"%s\" must hold pairs of a question and an answer", history->string);
        AG__TRY(add_turn(list, "user", item->child, AG__HISTORY));
        AG__TRY(add_turn(list, "assistant", item->child->next, AG__HISTORY));
    }
    return AG_OK;
}

static ag_status add_system(ag__message_list *list, const cJSON *system, const cJSON *first) {
    if (ag__json_is_empty(system)) return AG_OK;
    if (!has_role(first, "system")) return add_turn(list, "system", system, AG__SYSTEM);
    if (cJSON_Compare(system, ag__json_get(first, "content"), true) ||
        cJSON_Compare(system, ag__json_get(first, "value"), true))
        return AG_OK;
    return AG__BAD_ROW("\"%s\" differs from the system message that the conversation starts with",
                       system->string);
}

static ag_status take_arguments(ag__layout_reader *r) {
    cJSON *given, *documents;
    AG__TRY(take_nested(r, AG__TEMPLATE_ARGS, cJSON_IsObject, &given));
    AG__TRY(take_nested(r, AG__DOCUMENTS, cJSON_IsArray, &documents));
    const cJSON *thinking = take(r, AG__ENABLE_THINKING);
    if (!given && !documents && ag__json_is_empty(thinking)) return AG_OK;
    r->arguments = given ? cJSON_Duplicate(given, true) : cJSON_CreateObject();
    if (!r->arguments) return AG__NO_MEMORY();
    if (documents) AG__TRY(ag__json_set(r->arguments, "documents", cJSON_Duplicate(documents, true)));
    if (ag__json_is_empty(thinking) || ag__json_get(given, "enable_thinking")) return AG_OK;
    double value;
    bool   is_boolean;
    if (!ag__mark_value(thinking, &value, &is_boolean))
        return AG__BAD_ROW("\"%s\" must be true or false", thinking->string);
    return ag__json_set(r->arguments, "enable_thinking", cJSON_CreateBool(value != 0));
}

static ag_status take_tools(ag__layout_reader *r, cJSON **tools) {
    AG__TRY(take_nested(r, AG__TOOLS, cJSON_IsArray, tools));
    if (*tools) return AG_OK;
    AG__TRY(take_nested(r, AG__FUNCTIONS, cJSON_IsArray, tools));
    return *tools ? ag__wrap_functions(*tools) : AG_OK;
}

/* Where a pair holds two whole conversations, their prompt is the turns that they share. */
static void untrain_shared_turns(ag__message_list lists[AG__N_REPLIES]) {
    if (!lists[0].array || !lists[1].array) return;
    const cJSON *a = lists[0].array->child, *b = lists[1].array->child;
    for (size_t i = 0; a->next && b->next && cJSON_Compare(a, b, true); a = a->next, b = b->next, i++)
        lists[0].is_untrained.items[i] = lists[1].is_untrained.items[i] = true;
}

static ag_status make_chat(ag__layout_reader *r, const parts *p, ag__row *row) {
    cJSON       *history, *tools;
    const cJSON *system = take(r, AG__SYSTEM);
    AG__TRY(take_nested(r, AG__HISTORY, cJSON_IsArray, &history));
    AG__TRY(take_tools(r, &tools));
    AG__TRY(take_arguments(r));
    for (size_t i = 0; i < row->n_replies; i++) {
        ag__message_list *list       = &r->lists[i];
        bool              has_prompt = p->prompt || p->has_prompt_text;
        AG__TRY(add_system(list, system, first_turn(has_prompt ? p->prompt : p->replies[i])));
        AG__TRY(add_history(list, history));
        size_t first = row->n_replies > 1 ? 0 : list->is_untrained.count;
        if (p->prompt) AG__TRY(ag__message_list_add(list, p->prompt));
        if (p->has_prompt_text) AG__TRY(ag__message_list_add_text(list, "user", r->prompt.data));
        for (size_t turn = first; turn < list->is_untrained.count; turn++)
            list->is_untrained.items[turn] = true;
        AG__TRY(add_turn(list, "assistant", p->replies[i], p->reply_members[i]));
        if (!list->array) return AG__BAD_ROW("the conversation has no messages");
        row->chats[i] = (ag__conversation){.messages     = list->array,
                                           .is_untrained = list->is_untrained.items,
                                           .tools        = tools,
                                           .arguments    = r->arguments};
    }
    untrain_shared_turns(r->lists);
    row->kind = AG__CHAT_ROW;
    return AG_OK;
}

/* ---- Prompts and replies. ---- */

/* Where a pair holds two whole texts, their prompt is the words that they share. */
static void split_shared_text(ag__row *row) {
    ag__span *a = &row->completions[0], *b = &row->completions[1];
    size_t    length = 0;
    for (size_t i = 0; i < a->length && i < b->length && a->data[i] == b->data[i]; i++)
        if (a->data[i] == ' ' || a->data[i] == '\n') length = i;
    row->text = ag__span_slice(*a, 0, length);
    *a        = ag__span_slice(*a, length, a->length);
    *b        = ag__span_slice(*b, length, b->length);
}

static ag_status make_raw(ag__layout_reader *r, const parts *p, ag__row *row) {
    AG__TRY(
        refuse_members(r, AG__SYSTEM, AG__DOCUMENTS,
                       "has no place in a raw prompt: it needs a chat template and --prompt-format chat"));
    for (size_t i = 0; i < row->n_replies; i++) {
        AG__TRY(append_text(&r->completions[i], p->replies[i], p->reply_members[i]));
        row->completions[i] = with_nuls(r->completions[i].data);
    }
    if (p->has_prompt_text)
        row->text = with_nuls(r->prompt.data);
    else
        split_shared_text(row);
    row->kind = AG__RAW_ROW;
    return AG_OK;
}

static ag_status take_prompt(ag__layout_reader *r, bool is_instruction, parts *p) {
    cJSON *prompt;
    AG__TRY(take_turns(r, is_instruction ? AG__INSTRUCTION : AG__PROMPT, &prompt));
    p->has_prompt_text = is_instruction || !is_turns(prompt);
    p->prompt          = p->has_prompt_text ? NULL : prompt;
    if (p->prompt) return AG_OK;
    AG__TRY(append_text(&r->prompt, prompt, is_instruction ? AG__INSTRUCTION : AG__PROMPT));
    /* An input goes with an instruction, or with a prompt if the user has named it. */
    const cJSON *input = is_instruction || r->members.is_renamed[AG__INPUT] ? take(r, AG__INPUT) : NULL;
    if (ag__json_is_empty(input)) return AG_OK;
    if (r->prompt.length > 0) ag__span_append(&r->prompt, ag__span_of("\n\n"));
    return append_text(&r->prompt, input, AG__INPUT);
}

static bool share_first_word(const char *a, const char *b) {
    if (!a || !b) return false;
    size_t start = strspn(a, " \n");
    return strncmp(a, b, start + strcspn(a + start, " \n") + 1) == 0;
}

/* A pair's prompt is its messages, prompt or instruction, unless each side holds the prompt itself. */
static ag_status take_pair_prompt(ag__layout_reader *r, bool is_instruction, parts *p) {
    if (is_turns(p->replies[0]) && !has_role(first_turn(p->replies[0]), "assistant")) {
        take(r, AG__PROMPT);
        take(r, AG__MESSAGES);
        return AG_OK;
    }
    AG__TRY(take_nested(r, AG__MESSAGES, cJSON_IsArray, &p->prompt));
    if (p->prompt && has_role(p->prompt->child->prev, "assistant"))
        return AG__BAD_ROW("\"%s\" ends with a reply, and so do \"chosen\" and \"rejected\"; --columns "
                           "messages= or chosen= ignores one of them",
                           p->prompt->string);
    if (p->prompt) return AG_OK;
    if (is_instruction || r->members.items[AG__PROMPT]) return take_prompt(r, is_instruction, p);
    if (share_first_word(cJSON_GetStringValue(p->replies[0]), cJSON_GetStringValue(p->replies[1])))
        return AG_OK;
    return AG__BAD_ROW("the preference pair has no \"prompt\"; give its name with --columns prompt=NAME");
}

static ag_status read_example(ag__layout_reader *r, layout found, ag__row *row) {
    parts p              = {.reply_members = {found == PAIR     ? AG__CHOSEN
                                              : found == ALPACA ? AG__OUTPUT
                                                                : AG__COMPLETION,
                                              AG__REJECTED}};
    bool  is_instruction = found == ALPACA || (found == PAIR && !r->members.items[AG__PROMPT] &&
                                              r->members.items[AG__INSTRUCTION]);
    row->n_replies       = found == PAIR ? 2 : 1;
    for (size_t i = 0; i < row->n_replies; i++)
        AG__TRY(take_turns(r, p.reply_members[i], &p.replies[i]));
    cJSON no_reply = {.type = cJSON_String, .valuestring = (char[1]){0}};
    if (!p.replies[0] && r->columns->takes_prompts) p.replies[0] = &no_reply;
    AG__TRY(found == PAIR ? take_pair_prompt(r, is_instruction, &p) : take_prompt(r, is_instruction, &p));
    r->counts.n_pairs += found == PAIR;
    r->counts.n_empty_replies += ag__json_is_empty(p.replies[0]);
    if (p.prompt || is_turns(p.replies[0])) return make_chat(r, &p, row);

    bool is_formatted = r->turn_end.length > 0 && p.has_prompt_text &&
                        ag__span_find(ag__span_of_string(&r->prompt), 0, r->turn_end) != SIZE_MAX;
    if (p.has_prompt_text && !is_formatted &&
        (is_instruction ? r->has_chat_instructions : r->has_chat_prompts)) {
        r->counts.n_chat_instructions += is_instruction;
        return make_chat(r, &p, row);
    }
    r->counts.n_formatted += is_formatted;
    r->counts.n_raw += !is_formatted;
    return make_raw(r, &p, row);
}

static ag_status read_layout(ag__layout_reader *r, layout found, ag__row *row) {
    if (found == TEXT) {
        AG__TRY(append_text(&r->prompt, take(r, AG__TEXT), AG__TEXT));
        row->kind = AG__TEXT_ROW;
        row->text = with_nuls(r->prompt.data);
        return AG_OK;
    }
    AG__TRY(refuse_members(r, AG__MEDIA, AG__OWN_TEMPLATE, "is not supported"));
    if (found != CHAT) return read_example(r, found, row);
    parts p = {0};
    AG__TRY(take_nested(r, AG__MESSAGES, cJSON_IsArray, &p.replies[0]));
    if (!p.replies[0]) return AG__BAD_ROW("the conversation has no messages");
    take(r, AG__PROMPT); /* published sets repeat the first question there */
    row->n_replies = 1;
    return make_chat(r, &p, row);
}

ag_status ag__layout_read(ag__layout_reader *r, cJSON *object, bool is_from_table, ag__row *row) {
    *row             = (ag__row){.kind = AG__LEFT_OUT_ROW};
    r->prompt.length = 0;
    for (size_t i = 0; i < AG__N_REPLIES; i++) {
        ag__message_list_clear(&r->lists[i]);
        r->completions[i].length = 0;
    }
    cJSON_Delete(r->arguments);
    r->arguments = NULL;

    AG__TRY(ag__members_find(r->columns, object, is_from_table, &r->members));
    layout found  = find_layout(&r->members);
    bool   is_out = false;
    if (found == NO_LAYOUT) return no_layout(object);
    if (!r->columns->takes_prompts) AG__TRY(is_marked_out(r, found, &is_out));
    r->counts.n_left_out += is_out;
    if (is_out) return AG_OK;
    AG__TRY(read_layout(r, found, row));
    for (size_t member = 0; member < AG__LABEL; member++)
        r->counts.n_unread[member] += !ag__json_is_empty(r->members.items[member]);
    return AG_OK;
}

void ag__layout_reader_free(ag__layout_reader *reader) {
    for (size_t i = 0; i < AG__N_REPLIES; i++) {
        ag__message_list_free(&reader->lists[i]);
        free(reader->completions[i].data);
    }
    free(reader->prompt.data);
    cJSON_Delete(reader->arguments);
}
