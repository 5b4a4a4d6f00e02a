#include "text/data/prompts.h"

#include "base/options.h"
#include "text/data/builder.h"

#include <stdlib.h>

typedef struct reader {
    ag__dataset_builder builder; /* for its layouts, its encoder and its choice of prompt format */
    ag__prompts        *prompts;
    size_t              most_tokens;
    bool                is_table;
} reader;

/* Numbers are printed as the file had them, so that a long id keeps its digits. */
static void keep_number_text(cJSON *item) {
    if (cJSON_IsNumber(item) && item->valuestring) item->type = cJSON_Raw;
    for (cJSON *child = item->child; child; child = child->next)
        keep_number_text(child);
}

static ag_status print_row(const cJSON *object, char **out) {
    cJSON *copy = cJSON_Duplicate(object, true);
    if (!copy) return AG__NO_MEMORY();
    cJSON_DeleteItemFromObjectCaseSensitive(copy, AG__ANSWER_KEY);
    keep_number_text(copy);
    char       *printed = cJSON_PrintUnformatted(copy);
    ag__string  text    = {.failed = !printed};
    const char *rest    = printed ? printed : "";
    for (const char *nul; (nul = strstr(rest, "\xC0\x80")); rest = nul + 2) /* see base/json.h */
        ag__string_printf(&text, "%.*s\\u0000", (int)(nul - rest), rest);
    ag__string_append(&text, rest, strlen(rest));
    cJSON_free(printed);
    cJSON_Delete(copy);
    return ag__string_finish(&text, out);
}

/* A conversation's last reply, if it has one, is what the model is to give. */
static ag_status encode_row(ag__dataset_builder *b, const ag__row *row, ag__ids *ids) {
    if (row->kind != AG__CHAT_ROW) {
        AG__TRY(ag__encode(&b->encoder, row->text, AG__TEXT_STARTS, ids));
        return ag__add_bos(b->encoder.tokenizer, ids, 0);
    }
    cJSON *messages = b->layouts.lists[AG__CHOSEN_REPLY].array, *last = messages->child->prev;
    if (strcmp(ag__message_role(last), "assistant") == 0)
        cJSON_Delete(cJSON_DetachItemViaPointer(messages, last));
    if (!messages->child) return AG__BAD_ROW("the conversation has nothing to answer");
    ag__conversation conversation = row->chats[AG__CHOSEN_REPLY];
    conversation.defaults         = b->template_args;
    b->dataset->info.n_chats++;
    return ag__chat_encode_prompt(b->encoder.tokenizer, &conversation, ids);
}

static ag_status take_object(void *user, cJSON *object) {
    reader     *r      = user;
    ag__prompt *prompt = AG__PUSH(r->prompts);
    ag__row     row;
    if (!prompt) return AG__NO_MEMORY();
    AG__TRY(print_row(object, &prompt->row));
    AG__TRY(ag__layout_read(&r->builder.layouts, object, r->is_table, &row));
    AG__TRY(encode_row(&r->builder, &row, &prompt->ids));
    if (!r->most_tokens || prompt->ids.count <= r->most_tokens) return AG_OK;
    return AG__BAD_ROW("the prompt has %zu tokens, and the model has only %zu positions", prompt->ids.count,
                       r->most_tokens);
}

static ag_status take_line(reader *r, ag__span line) {
    if (line.length && line.data[line.length - 1] == '\r') line.length--;
    if (line.length == 0) return AG_OK;
    char     *text   = strndup(line.data, line.length);
    cJSON    *object = cJSON_CreateObject();
    ag_status status =
        text && object ? ag__json_set(object, "prompt", cJSON_CreateString(text)) : AG__NO_MEMORY();
    if (status == AG_OK) status = take_object(r, object);
    cJSON_Delete(object);
    free(text);
    return status == AG_OK ? AG_OK
                           : AG__CONTEXT(status, "%s: prompt %zu", r->builder.name, r->prompts->count);
}

static ag_status take_lines(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    *taken = 0;
    for (size_t end = fresh; end < text.length + is_end; end++) {
        if (end < text.length && text.data[end] != '\n') continue;
        AG__TRY(take_line(user, ag__span_slice(text, *taken, end)));
        *taken = ag__min(end + 1, text.length);
    }
    return AG_OK;
}

static ag_status read_file(reader *r, ag__data_file *file) {
    const ag__caller *caller = &r->builder.context->caller;
    r->builder.name          = ag__data_file_name(file);
    r->is_table              = file->kind == AG__TABLE_FILE;
    if (file->kind == AG__TOKEN_FILE)
        return AG__FAIL(AG_ERR_FILE, "%s: a token file has no rows to answer", r->builder.name);
    if (file->kind == AG__TEXT_FILE) return ag__data_file_read_text(file, caller, take_lines, r);
    return ag__data_file_read_objects(file, caller, take_object, r);
}

static ag_status read_files(reader *r, ag__corpus *corpus, const char *const *paths, size_t n_paths,
                            const char *split_name) {
    int split = -1;
    AG__TRY(ag__options_choice("split", split_name, (const char *[]){"train", "validation", "test", NULL},
                               &split));
    AG__TRY(ag__corpus_list(corpus, paths, n_paths, &(ag__split_choice){.split = (ag__split)(split + 1)},
                            r->builder.context));
    for (ag__data_file *file = corpus->files.items; file < corpus->files.items + corpus->files.count;
         file++) {
        if (file->use != AG__MAIN_DATA) continue;
        if (corpus->has_splits) ag__notice(&r->builder.context->caller.log, "reading: %s", file->path);
        AG__TRY(read_file(r, file));
    }
    if (r->prompts->count == 0) return AG__FAIL(AG_ERR_FILE, "%s: there is no prompt to answer", paths[0]);
    r->builder.layouts.counts.n_empty_replies = 0;
    return ag__dataset_builder_finish(&r->builder);
}

ag_status ag__prompts_read(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                           size_t most_tokens, ag__prompts *out) {
    ag__read_context context = {.caller = {{options->log, options->log_user}, options->is_cancelled}};
    AG__TRY(ag__columns_parse(options->columns, &context.columns));
    context.columns.takes_prompts = true;
    ag_dataset *empty             = calloc(1, sizeof *empty);
    if (!empty) return AG__NO_MEMORY();
    reader     r      = {.prompts = out, .most_tokens = most_tokens};
    ag__corpus corpus = {0};
    ag_status  status = ag__dataset_builder_start(&r.builder, empty, options, &context);
    if (status == AG_OK) status = read_files(&r, &corpus, paths, n_paths, options->split);
    ag__corpus_free(&corpus);
    ag__dataset_builder_free(&r.builder);
    ag_dataset_destroy(empty);
    return status;
}

void ag__prompts_free(ag__prompts *prompts) {
    for (size_t i = 0; i < prompts->count; i++) {
        free(prompts->items[i].ids.items);
        free(prompts->items[i].row);
    }
    free(prompts->items);
}
