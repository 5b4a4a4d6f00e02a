#include "text/data/version_1.h"

#include "text/data/builder.h"

#include <stdlib.h>
#include <strings.h>

ag_status ag__version_1_identify(ag__data_file *file, const ag__stream *stream) {
    const char *dot = strrchr(file->path, '.');
    if (stream->is_gzip) return AG__FAIL(AG_ERR_FILE, "%s: this run began before gzip was read", file->path);
    if (dot && (strcasecmp(dot, ".jsonl") == 0 || strcasecmp(dot, ".ndjson") == 0 ||
                (file->folder_length == 0 && strcasecmp(dot, ".json") == 0)))
        file->kind = AG__JSON_FILE;
    return AG_OK;
}

ag_status ag__version_1_select(const ag__file_group *group) {
    bool has_text = false;
    EACH_FILE (file, group) {
        has_text |= !file->problem && file->kind != AG__TOKEN_FILE;
        if (file->problem) ag__group_skip(group, file, NULL);
    }
    EACH_FILE (file, group)
        if (has_text && file->kind == AG__TOKEN_FILE)
            ag__group_skip(group, file, "a binary file among text; name it to read it as tokens");
    return AG_OK;
}

static ag_status read_string(const cJSON *object, const char *key, ag__span *text) {
    const cJSON *item = ag__json_get(object, key);
    if (!cJSON_IsString(item))
        return AG__BAD_ROW("\"%s\" must be a string, as it was when this run began", key);
    *text = (ag__span){item->valuestring, ag__json_restore_nul(item->valuestring)};
    return AG_OK;
}

static ag_status encode_completion(ag__dataset_builder *b, const cJSON *object) {
    const ag_tokenizer *tokenizer = b->encoder.tokenizer;
    ag__span            prompt, completion;
    AG__TRY(read_string(object, "prompt", &prompt));
    AG__TRY(read_string(object, "completion", &completion));
    AG__TRY(ag__ids_append(&b->ids, tokenizer->before.items, tokenizer->before.count));
    AG__TRY(ag__encode(&b->encoder, prompt, AG__TEXT_STARTS, &b->ids));
    size_t first = b->ids.count;
    AG__TRY(
        ag__encode(&b->encoder, completion, prompt.length ? AG__TEXT_CONTINUES : AG__TEXT_STARTS, &b->ids));
    if (tokenizer->end_of_text_id != AG__NO_TOKEN)
        AG__TRY(ag__ids_append(&b->ids, &tokenizer->end_of_text_id, 1));
    for (size_t i = first; i < b->ids.count; i++)
        b->ids.items[i] |= AG__TRAINED;
    b->layouts.counts.n_raw++;
    b->is_format_default = false; /* no notice: a stored run cannot take another format */
    return b->ids.count ? AG_OK : ag__ids_append(&b->ids, &(int32_t){0}, 1);
}

static ag_status encode_messages(ag__dataset_builder *b, const cJSON *array, ag__message *messages,
                                 bool *is_dated) {
    size_t count = 0;
    for (const cJSON *item = array->child; item; item = item->next, count++) {
        AG__TRY(read_string(item, "role", &messages[count].role));
        AG__TRY(read_string(item, "content", &messages[count].content));
        if (ag__json_get(item, "reasoning_content"))
            AG__TRY(read_string(item, "reasoning_content", &messages[count].reasoning));
    }
    b->dataset->info.n_chats++;
    AG__TRY(ag__chat_encode_example(&b->encoder, messages, count, false, is_dated, &b->ids));
    return *is_dated ? ag__chat_encode_example(&b->encoder, messages, count, true, is_dated, &b->undated_ids)
                     : AG_OK;
}

ag_status ag__version_1_add_row(void *user, cJSON *object) {
    ag__dataset_builder *b        = user;
    const cJSON         *array    = ag__json_get(object, "messages");
    bool                 is_dated = false;
    b->ids.count = b->undated_ids.count = 0;
    if (array) {
        ag__message *messages = calloc((size_t)cJSON_GetArraySize(array) + 1, sizeof *messages);
        ag_status    status   = messages ? encode_messages(b, array, messages, &is_dated) : AG__NO_MEMORY();
        free(messages);
        AG__TRY(status);
    } else if (ag__json_get(object, "completion") || !ag__json_get(object, "text")) {
        AG__TRY(encode_completion(b, object));
    } else {
        ag__span text;
        AG__TRY(read_string(object, "text", &text));
        return ag__dataset_builder_add_text(b, text, true);
    }
    if (b->ids.count > 0) b->ids.items[0] |= AG__STARTS_EXAMPLE;
    return ag__dataset_builder_commit(b, AG__EXAMPLE_PART, &b->ids, is_dated ? &b->undated_ids : &b->ids);
}
