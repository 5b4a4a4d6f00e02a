#include "support/text_fixtures.h"

#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

static char logged[4096];

const char *scratch_json(const char *name, const char *json) {
    char *copy = strdup(json);
    REQUIRE(copy);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    const char *path = scratch_text(name, copy);
    free(copy);
    return path;
}

static const char *in_folder(const char *folder, const char *name) {
    static char path[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

const char *write_byte_level(const char *folder, const char *members, const char *merges) {
    ag__string json = {0}, spelling = {0};
    ag__string_printf(&json, "{%s 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},",
                      members);
    ag__string_printf(
        &json, "'added_tokens': [{'content': '<|endoftext|>', 'special': true},"
               "{'content': '<|im_start|>', 'special': true}, {'content': '<|im_end|>', 'special': true},"
               "{'content': '<plan>'}, {'content': '<plan>x'}],");
    ag__string_printf(&json, "'model': {'type': 'BPE', 'merges': %s, 'vocab': {", merges);
    for (int byte = 0; byte < 256; byte++) {
        size_t at = spelling.length = 0;
        ag__byte_level_spell(&spelling, (ag__span){&(char){(char)byte}, 1});
        ag__string_printf(&json, "'\\u%04x': %d, ", ag__span_next(ag__span_of_string(&spelling), &at), byte);
    }
    ag__string_printf(&json, "'lo': %d, 'low': %d, '\xC4\xA0low': %d}}}", LO, LOW, SPACE_LOW);
    scratch_json(in_folder(folder, "tokenizer.json"), json.data);
    free(json.data);
    free(spelling.data);
    return scratch_path(folder);
}

const char *write_chat_folder(const char *folder, const char *template) {
    scratch_text(in_folder(folder, "chat_template.jinja"), template);
    scratch_json(in_folder(folder, "tokenizer_config.json"),
                 "{'eos_token': '<|im_end|>', 'pad_token': '<|im_end|>'}");
    return write_byte_level(folder, "", PAIR_MERGES);
}

ag_tokenizer *load_tokenizer(const char *path) {
    ag_tokenizer *tokenizer;
    assert_ok(ag_tokenizer_load(path, &tokenizer));
    return tokenizer;
}

void check_encoding(const ag_tokenizer *tokenizer, const char *text, const int32_t *expected, size_t count) {
    int32_t *ids;
    size_t   n_ids;
    assert_ok(ag_tokenizer_encode(tokenizer, text, strlen(text), 1, &ids, &n_ids));
    if (n_ids != count) FAIL("\"%s\" has %zu tokens, not %zu", text, n_ids, count);
    for (size_t i = 0; i < count; i++)
        if (ids[i] != expected[i]) FAIL("token %zu of \"%s\" is %d, not %d", i, text, ids[i], expected[i]);
    ag_free(ids);
}

static void log_notice(void *user, const char *message) {
    (void)user;
    size_t length = strlen(logged);
    snprintf(logged + length, sizeof logged - length, "%s\n", message);
}

ag_status open_data(const char *path, ag_dataset_options options, ag_dataset **dataset) {
    logged[0]    = '\0';
    options.size = sizeof options;
    options.log  = log_notice;
    return ag_dataset_open(&path, 1, &options, dataset);
}

const char *notices(void) {
    return logged;
}

ag_dataset_info describe(const ag_dataset *dataset) {
    ag_dataset_info info = AG_INIT(ag_dataset_info);
    ag_dataset_describe(dataset, &info);
    return info;
}

ag_dataset_info describe_path(const char *path, const ag_tokenizer *tokenizer) {
    ag_dataset *dataset;
    assert_ok(open_data(path, (ag_dataset_options){.tokenizer = tokenizer, .val_fraction = 1}, &dataset));
    ag_dataset_info info = describe(dataset);
    ag_dataset_destroy(dataset);
    return info;
}
