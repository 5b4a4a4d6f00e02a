/* Any allocation may fail: the call then gives an error, and nothing leaks. */
#include "support/text_fixtures.h"

#include "support/failing_malloc.h"

typedef struct inputs {
    const char *model, *data, *tokens;
} inputs;

static ag_status read_data(void *user) {
    const inputs *in = user;
    ag_tokenizer *tokenizer;
    ag_dataset   *dataset = NULL, *saved = NULL;
    int32_t      *ids = NULL;
    size_t        n_ids;
    char         *text   = NULL;
    ag_status     status = ag_tokenizer_load(in->model, &tokenizer);

    ag_dataset_options options = {.tokenizer = tokenizer, .seq = 32, .val_fraction = 1};
    if (status == AG_OK) status = open_data(in->data, options, &dataset);
    if (status == AG_OK) status = ag_dataset_save(dataset, in->tokens);
    if (status == AG_OK) status = open_data(in->tokens, options, &saved);
    if (status == AG_OK)
        status = ag_tokenizer_encode_chat(tokenizer, (const char *[]){"user"}, (const char *[]){"n\u0303"}, 1,
                                          &ids, &n_ids);
    if (status == AG_OK) status = ag_tokenizer_decode(tokenizer, ids, n_ids, &text, NULL);
    if (status == AG_OK) {
        assert_int_equal(describe(saved).n_tokens, 34);
        assert_string_equal(text, "<|im_start|>user\n\u00F1<|im_end|>\n<|im_start|>assistant\n");
    }
    ag_free(text);
    ag_free(ids);
    ag_dataset_destroy(saved);
    ag_dataset_destroy(dataset);
    ag_tokenizer_destroy(tokenizer);
    return status;
}

static void loading_and_reading_survive(void **state) {
    (void)state;
    write_chat_folder("model", CHATML);
    scratch_text("data/a.txt", "low low");
    scratch_json("data/b/rows.jsonl",
                 "{'text': 'a'}\n{'prompt': 'b', 'completion': 'c'}\n{'messages': ["
                 "{'role': 'user', 'content': 'de'}, {'role': 'assistant', 'content': 'fgh'}]}");
    inputs in = {write_byte_level("model", "'normalizer': {'type': 'NFC'},", PAIR_MERGES),
                 scratch_path("data"), scratch_path("data.tokens")};
    fail_each_allocation(read_data, &in);
}

static ag_status train_tokenizer(void *path) {
    ag_tokenizer *tokenizer;
    ag_status     status = ag_tokenizer_train(path, 1, NULL, &tokenizer);
    if (status == AG_OK) assert_int_equal(ag_tokenizer_vocab_size(tokenizer), 260);
    ag_tokenizer_destroy(tokenizer);
    return status;
}

static void training_a_tokenizer_survives(void **state) {
    (void)state;
    const char *path = scratch_text("words.txt", "low low lower");
    fail_each_allocation(train_tokenizer, &path);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loading_and_reading_survive),
        cmocka_unit_test(training_a_tokenizer_survives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
