/* Data from memory, data that a stored run began with, data that changes, and the examples' lengths. */
#include "fixture.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static void text_in_memory_reads_as_its_file_does(void **state) {
    (void)state;
    static const char  table[] = "prompt,completion\nQ,A\n";
    ag_dataset_options options = {sizeof options, .val_fraction = 1};
    ag_dataset        *dataset;
    assert_ok(ag_dataset_from_text("rows.csv", table, strlen(table), &options, &dataset));
    assert_string_equal(show_held_out(dataset), "Q[A]");
    assert_int_equal(describe(dataset).fingerprint,
                     describe_path(scratch_text("rows.csv", table), NULL).fingerprint);
    ag_dataset_destroy(dataset);
    assert_ok(ag_dataset_from_text(NULL, "prose, and no end", 5, &options, &dataset));
    assert_string_equal(show_held_out(dataset), "p[rose]");
    ag_dataset_destroy(dataset);
    assert_fails(ag_dataset_from_text("mine.jsonl", "\n{", 2, &options, &dataset), AG_ERR_FILE,
                 "mine.jsonl:2:");
    assert_fails(ag_dataset_from_text("none", NULL, 0, &options, &dataset), AG_ERR_FILE,
                 "none: too few tokens");
}

static void ids_in_memory_are_text_or_examples(void **state) {
    (void)state;
    int32_t            ids[]   = {'a', 'b', 'c', 'd', 'e'};
    const uint8_t      mask[]  = {0, 0, 1, 1, 1};
    const size_t       sizes[] = {3, 2};
    ag_dataset_options options = {sizeof options, .val_fraction = 1};
    ag_dataset        *dataset;
    assert_ok(ag_dataset_from_ids(ids, mask, 5, sizes, 2, &options, &dataset));
    assert_string_equal(show_held_out(dataset), "ab[c] | d[e]");
    ag_dataset_destroy(dataset);
    assert_ok(ag_dataset_from_ids(ids, NULL, 5, sizes, 2, &options, &dataset));
    assert_string_equal(show_held_out(dataset), "a[bc] | d[e]");
    ag_dataset_destroy(dataset);
    assert_fails(ag_dataset_from_ids(ids, NULL, 4, sizes, 2, &options, &dataset), AG_ERR_INVALID,
                 "add up to 5");
    assert_fails(ag_dataset_from_ids(ids, mask, 5, NULL, 0, &options, &dataset), AG_ERR_INVALID,
                 "no loss mask");

    int32_t tokens[4], targets[4];
    ids[4] = 70000;
    assert_fails(ag_dataset_from_ids(ids, NULL, 5, NULL, 0, &options, &dataset), AG_ERR_INVALID,
                 "ids[4] is 70000");
    options.vocab_size = 70001;
    options.seq        = 4;
    assert_ok(ag_dataset_from_ids(ids, NULL, 5, NULL, 0, &options, &dataset));
    assert_ok(ag_dataset_val_windows(dataset, 0, 1, tokens, targets));
    assert_memory_equal(targets, ids + 1, sizeof targets);
    ag_dataset_destroy(dataset);
}

static void lengths_say_which_seq_would_fit(void **state) {
    (void)state;
    ag__string rows = {0};
    for (int length = 1; length <= 100; length++)
        ag__string_printf(&rows, "{'prompt': '%0*d', 'completion': 'ab'}\n", length, 0);
    const char *path = scratch_json("lengths.jsonl", rows.data);
    ag_dataset *dataset;
    assert_ok(open_data(path, (ag_dataset_options){.seq = 50}, &dataset));
    assert_notice("cut 1 of 100 examples short, at a window of 50 tokens; --seq 101 fits them all");
    assert_notice("dropped 50 of 100");
    assert_int_equal(ag_dataset_length_quantile(dataset, 0), 2);
    assert_int_equal(ag_dataset_length_quantile(dataset, 0.07), 8);
    assert_int_equal(ag_dataset_length_quantile(dataset, 0.9), 91);
    assert_int_equal(ag_dataset_length_quantile(dataset, 1), 101);
    ag_dataset_destroy(dataset);
    assert_ok(open_data(path, (ag_dataset_options){.seq = 101}, &dataset));
    assert_string_equal(notices(), "");
    ag_dataset_destroy(dataset);
    free(rows.data);
}

/* Every file here is read differently today. The fingerprint is the one that anegrad 0.1.0 gives. */
static void a_stored_run_keeps_its_tokens(void **state) {
    (void)state;
    scratch_text("old/README.md", "About");
    scratch_text("old/rows.csv", "text\nab\n");
    scratch_file("old/rows.gz", "\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x04\0\x43\xbe\xb7\xe8\x01\0\0\0", 21);
    scratch_json("old/test.jsonl",
                 "{'text': '<plan>c'}\n{'prompt': '<plan>d', 'completion': 'e', 'label': false}");
    scratch_json("old/train.json", "[{'text': 'f'}]");
    ag_dataset_options options = {.tokenizer = bos_tokenizer(), .val_fraction = 1, .reader_version = 1};
    ag_dataset        *dataset;
    assert_ok(open_data(scratch_path("old"), options, &dataset));
    assert_string_equal(show_held_out(dataset), "A[bout$^text/ab/$^^c$^[{\"text\": \"f\"}]] | ^^d[e$]");
    assert_int_equal(describe(dataset).fingerprint, 0xb4c1412c2aa94dffu);
    assert_int_equal(describe(dataset).reader_version, 1);
    assert_notice("a new run would read the data differently");
    ag_dataset_destroy(dataset);

    ag_tokenizer *chatml = load_tokenizer(write_chat_folder("chatml", CHATML));
    const char   *chat =
        scratch_json("chat.jsonl", "{'system': 'S', 'messages': [{'role': 'user', 'content': 'Q'}, "
                                   "{'role': 'assistant', 'content': 'A', 'loss': false}]}");
    options.tokenizer = chatml;
    assert_string_equal(show_path(chat, options), "<user/Q>/<assistant/[A>]");
    assert_notice("differently");
    assert_string_equal(show_path(scratch_text("same.txt", "ab"), options), "a[b]");
    assert_string_equal(notices(), "");
    options.columns = "text=a";
    assert_fails(refusal(chat, options), AG_ERR_INVALID, "start a new run");
    options.reader_version = 3;
    assert_fails(refusal(chat, options), AG_ERR_UNSUPPORTED, "version 3");
    ag_tokenizer_destroy(chatml);
}

static void a_token_file_that_changes_is_named(void **state) {
    (void)state;
    static const uint16_t ids[4096] = {0};
    for (int is_cut = 0; is_cut < 2; is_cut++) {
        const char *path = scratch_file("changing.bin", ids, sizeof ids);
        ag_dataset *dataset;
        int32_t     tokens[4], targets[4];
        REQUIRE(utimensat(AT_FDCWD, path, (struct timespec[2]){{.tv_sec = 1}, {.tv_sec = 1}}, 0) == 0);
        assert_ok(open_data(path, (ag_dataset_options){.seq = 4, .val_fraction = 0.5}, &dataset));
        int descriptor = open(path, O_WRONLY | (is_cut ? O_TRUNC : 0));
        REQUIRE(descriptor >= 0 && (is_cut || write(descriptor, "a", 1) == 1) && close(descriptor) == 0);
        assert_fails(ag_dataset_train_windows(dataset, 0, 0, 1, tokens, targets), AG_ERR_FILE, "changing.bin",
                     "changed");
        assert_fails(ag_dataset_val_windows(dataset, 0, 1, tokens, targets), AG_ERR_FILE, "changing.bin");
        ag_dataset_destroy(dataset);
    }
}

static int cancel_at_zero(void *calls_left) {
    return --*(int *)calls_left <= 0;
}

static void opening_can_be_cancelled(void **state) {
    (void)state;
    static char text[1 << 20];
    memset(text, 'a', sizeof text);
    const char *path = scratch_file("folder/long.txt", text, sizeof text), *folder = scratch_path("folder");
    for (int i = 0; i < 2; i++) {
        int                calls_left = 5;
        ag_dataset_options options    = {sizeof options, .log_user = &calls_left,
                                         .is_cancelled = cancel_at_zero};
        ag_dataset        *dataset;
        assert_fails(ag_dataset_open(i ? &path : &folder, 1, &options, &dataset), AG_ERR_CANCELLED,
                     "cancelled");
        assert_int_equal(calls_left, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_in_memory_reads_as_its_file_does),
        cmocka_unit_test(ids_in_memory_are_text_or_examples),
        cmocka_unit_test(lengths_say_which_seq_would_fit),
        cmocka_unit_test(a_stored_run_keeps_its_tokens),
        cmocka_unit_test(a_token_file_that_changes_is_named),
        cmocka_unit_test(opening_can_be_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
