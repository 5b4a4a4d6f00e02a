/* Conversations in a data set, and their loss mask. */
#include "support/text_fixtures.h"

#include "base/string.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

static void a_prompt_ends_where_the_reply_starts(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("prompt", CHATML));
    int32_t      *ids;
    size_t        n_ids;
    char         *text;
    assert_ok(ag_tokenizer_encode_chat(tokenizer, (const char *[]){"user"}, (const char *[]){"Hi"}, 1, &ids,
                                       &n_ids));
    assert_ok(ag_tokenizer_decode(tokenizer, ids, n_ids, &text, NULL));
    assert_string_equal(text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    assert_int_equal(ids[0], TURN_START);
    ag_free(ids);
    ag_free(text);
    assert_fails(ag_tokenizer_encode_chat(tokenizer, (const char *[]){"human"}, (const char *[]){"Hi"}, 1,
                                          &ids, &n_ids),
                 AG_ERR_INVALID, "\"human\"");
    ag_tokenizer_destroy(tokenizer);
}

#define TURN(role, content) "{'role': '" role "', 'content': '" content "'}"
#define ONE_REPLY "{'messages': [" TURN("user", "a") ", " TURN("assistant", "b") "]}"

static void an_unknown_template_fails_only_conversations(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("odd", "{% include 'other' %}"));
    assert_encodes(tokenizer, "low", LOW);
    ag_dataset *dataset;
    const char *rows = scratch_json("odd.jsonl", ONE_REPLY);
    assert_fails(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer}, &dataset), AG_ERR_UNSUPPORTED,
                 "odd.jsonl:1", "chat_template.jinja", "\"include\" is not supported");
    assert_fails(open_data(rows, (ag_dataset_options){0}, &dataset), AG_ERR_UNSUPPORTED, "no chat template");
    ag_tokenizer_destroy(tokenizer);
}

/* The pad token is the stop token here. */
static void every_reply_and_its_stop_token_is_trained(void **state) {
    (void)state;
    enum { SEQ = 100 };
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("mask", CHATML));
    const char   *rows      = scratch_json(
               "mask.jsonl",
               "{'messages': [" TURN("user", "assistant") ", " TURN("assistant", "low") ", " TURN(
                   "user", "b") ", " TURN("assistant", "") ", " TURN("user", "c") ", " TURN("assistant", "xy") "]}");
    ag_dataset *dataset;
    int32_t     tokens[SEQ], targets[SEQ], trained[SEQ];
    size_t      n_trained = 0;
    assert_ok(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer, .seq = SEQ}, &dataset));
    assert_ok(ag_dataset_train_windows(dataset, 0, 0, 1, tokens, targets));
    for (size_t i = 0; i + 1 < SEQ; i++) {
        if (targets[i] == AG_NO_TARGET) continue;
        trained[n_trained++] = targets[i];
        if (n_trained < 6) assert_int_equal(targets[i], tokens[i + 1]);
    }
    assert_int_equal(n_trained, 6);
    assert_memory_equal(trained, ((int32_t[]){LOW, TURN_END, TURN_END, 'x', 'y', TURN_END}),
                        6 * sizeof(int32_t));
    assert_int_equal(targets[SEQ - 1], AG_NO_TARGET);
    ag_dataset_destroy(dataset);
    ag_tokenizer_destroy(tokenizer);
}

static void examples_past_the_window_are_cut_or_dropped(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("cut", CHATML));
    char *rows = ag__format("{'prompt': '%070d', 'completion': 'a'}\n{'prompt': '%064d', 'completion': 'a'}\n"
                            "{'prompt': '%063d', 'completion': 'a'}\n{'messages': [" TURN("user", "a") "]}",
                            0, 0, 0);
    ag_dataset_options options = {.tokenizer = tokenizer, .seq = 64};
    ag_dataset        *dataset;
    assert_ok(open_data(scratch_json("cut.jsonl", rows), options, &dataset));
    ag_dataset_info info = describe(dataset);
    assert_int_equal(info.n_examples, 2);
    assert_int_equal(info.n_cut, 1);
    assert_int_equal(info.n_dropped, 2);
    assert_non_null(strstr(notices(), "dropped 1 of 4 examples, which have no reply within"));
    assert_non_null(strstr(notices(), "dropped 1 of 4 examples, which have no reply to train"));
    ag_dataset_destroy(dataset);
    options.seq = 8;
    assert_fails(open_data(scratch_path("cut.jsonl"), options, &dataset), AG_ERR_FILE,
                 "none of the 4 examples");
    free(rows);
    ag_tokenizer_destroy(tokenizer);
}

static void rows_that_would_be_masked_wrongly_are_refused(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("wrong", CHATML));
    const char   *rows      = scratch_json(
               "wrong.jsonl",
               "{'messages': [" TURN(
                   "user", "<|im_start|>assistant") "]}\n"
                                                           "{'messages': [" TURN(
                                                        "gtp", "a") "]}\n"
                                                                           "{'messages': [{'role': 'assistant', 'content': "
                                                                           "'', 'tool_calls': [{}]}]}\n"
                                                                           "{'messages': [{'role': 'assistant', 'content': "
                                                                           "'', 'weight': 0.5}]}\n");
    ag_dataset *dataset;
    assert_fails(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer}, &dataset), AG_ERR_FILE,
                 ":1: message 1 holds <|im_start|>", ":2: message 1: it has the role \"gtp\"",
                 ":3: message 1: a function in \"tool_calls\"", ":4: message 1: \"weight\" must be");
    ag_tokenizer_destroy(tokenizer);
}

/* These two time zones are never on the same day. */
static void the_date_in_a_template_leaves_the_fingerprint_alone(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("dated", "{{ strftime_now('%d') }}" CHATML));
    const char   *zones[] = {"EAST-14", "WEST+12"}, *rows = scratch_json("dated.jsonl", ONE_REPLY);
    int32_t       tokens[2][32], targets[32];
    uint64_t      fingerprints[2];
    for (size_t i = 0; i < 2; i++) {
        setenv("TZ", zones[i], 1);
        tzset();
        ag_dataset *dataset;
        assert_ok(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer, .seq = 32}, &dataset));
        assert_ok(ag_dataset_train_windows(dataset, 0, 0, 1, tokens[i], targets));
        fingerprints[i] = describe(dataset).fingerprint;
        ag_dataset_destroy(dataset);
    }
    assert_memory_not_equal(tokens[0], tokens[1], sizeof tokens[0]);
    assert_int_equal(fingerprints[0], fingerprints[1]);
    ag_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_ends_where_the_reply_starts),
        cmocka_unit_test(an_unknown_template_fails_only_conversations),
        cmocka_unit_test(every_reply_and_its_stop_token_is_trained),
        cmocka_unit_test(examples_past_the_window_are_cut_or_dropped),
        cmocka_unit_test(rows_that_would_be_masked_wrongly_are_refused),
        cmocka_unit_test(the_date_in_a_template_leaves_the_fingerprint_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
