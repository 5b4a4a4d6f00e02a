/* Text, folders and JSONL; the hold-out, and the order of the windows. */
#include "support/text_fixtures.h"

#include "base/memory.h"
#include "base/string.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A token file whose ids are 0, 1, 2 and so on. */
static ag_status open_counting(size_t count, size_t seq, double val_fraction, ag_dataset **dataset) {
    uint16_t ids[1024] = {0};
    for (size_t i = 0; i < count; i++)
        ids[i] = (uint16_t)i;
    return open_data(scratch_file("counting.bin", ids, 2 * count),
                     (ag_dataset_options){.vocab_size = 1024, .seq = seq, .val_fraction = val_fraction},
                     dataset);
}

static void assert_text(const char *path, const char *expected) {
    enum { SEQ = 64 };
    ag_dataset *dataset;
    int32_t     tokens[SEQ], targets[SEQ];
    assert_ok(open_data(path, (ag_dataset_options){.seq = SEQ, .val_fraction = 1}, &dataset));
    assert_ok(ag_dataset_val_windows(dataset, 0, 1, tokens, targets));
    char text[SEQ + 2] = {(char)tokens[0]};
    for (size_t i = 0; i < SEQ && targets[i] != AG_NO_TARGET; i++)
        text[i + 1] = (char)targets[i];
    assert_string_equal(text, expected);
    ag_dataset_destroy(dataset);
}

static void too_little_data_says_what_is_needed(void **state) {
    (void)state;
    ag_dataset *dataset;
    assert_fails(open_counting(0, 32, 0, &dataset), AG_ERR_FILE, "counting.bin", "needs 33", "found 0");
    assert_fails(open_counting(1, 32, 0, &dataset), AG_ERR_FILE, "needs 33", "found 1");
    assert_fails(open_counting(32, 32, 0, &dataset), AG_ERR_FILE, "needs 33", "found 32");
    assert_fails(open_counting(33, 32, 0.1, &dataset), AG_ERR_FILE, "needs 33", "found 29",
                 "4 more are held out");
    assert_fails(open_counting(0, 32, 1, &dataset), AG_ERR_FILE, "needs 2", "found 0");
    assert_fails(open_counting(100, 32, 0.01, &dataset), AG_ERR_FILE, "held-out part needs 2", "found 1");
    assert_fails(open_data(scratch_text("empty.txt", ""), (ag_dataset_options){0}, &dataset), AG_ERR_FILE,
                 "found 0");
    assert_fails(open_data(scratch_path("absent.txt"), (ag_dataset_options){0}, &dataset), AG_ERR_FILE,
                 "absent.txt");

    int32_t tokens[3][32], targets[3][32];
    assert_ok(open_counting(33, 32, 0, &dataset));
    assert_ok(ag_dataset_train_windows(dataset, 1, 0, 3, tokens[0], targets[0]));
    assert_int_equal(tokens[2][0], 0);
    assert_int_equal(targets[2][31], 32);
    assert_fails(ag_dataset_val_windows(dataset, 0, 1, tokens[0], targets[0]), AG_ERR_INVALID, "the 0 that");
    ag_dataset_destroy(dataset);
}

static void held_out_windows_predict_each_token_but_the_first(void **state) {
    (void)state;
    enum { SEQ = 32 };
    static const struct {
        size_t count, percent;
    } cases[] = {{330, 10}, {320, 10}, {340, 10}, {90, 30}, {100, 2}, {100, 7}, {999, 33}, {65, 100}};
    for (size_t c = 0; c < AG__COUNT(cases); c++) {
        ag_dataset *dataset;
        assert_ok(open_counting(cases[c].count, SEQ, (double)cases[c].percent / 100, &dataset));
        size_t next = cases[c].count * (100 - cases[c].percent) / 100, last = cases[c].count - 1;
        assert_int_equal(describe(dataset).n_val_windows, ag__ceil_div(last - next, SEQ));
        for (size_t window = 0; next < last; window++) {
            int32_t tokens[SEQ], targets[SEQ];
            assert_ok(ag_dataset_val_windows(dataset, window, 1, tokens, targets));
            for (size_t i = 0; i < SEQ; i++, next++) {
                assert_int_equal(tokens[i], next < last ? next : 0);
                assert_int_equal(targets[i], next < last ? (int32_t)next + 1 : AG_NO_TARGET);
            }
        }
        ag_dataset_destroy(dataset);
    }
}

static void epochs_are_shuffled_tilings_at_changing_offsets(void **state) {
    (void)state;
    enum { SEQ = 8, N_TRAIN = 180, PER_EPOCH = 21 };
    ag_dataset *dataset;
    bool        was_target[N_TRAIN] = {0};
    size_t      n_in_order          = 0;
    assert_ok(open_counting(200, SEQ, 0.1, &dataset));
    assert_int_equal(describe(dataset).n_train_windows, PER_EPOCH);
    for (uint64_t epoch = 0; epoch < 100; epoch++) {
        int32_t tokens[PER_EPOCH * SEQ], targets[PER_EPOCH * SEQ];
        bool    is_seen[N_TRAIN] = {0};
        assert_ok(ag_dataset_train_windows(dataset, 5, epoch * PER_EPOCH, PER_EPOCH, tokens, targets));
        for (size_t i = 0; i < AG__COUNT(tokens); i++) {
            REQUIRE(targets[i] == tokens[i] + 1 && targets[i] < N_TRAIN && !is_seen[targets[i]]);
            is_seen[targets[i]] = was_target[targets[i]] = true;
            n_in_order += i > 0 && i % SEQ == 0 && tokens[i] > tokens[i - 1];
        }
    }
    for (size_t i = 1; i < N_TRAIN; i++)
        assert_true(was_target[i]);
    assert_in_range(n_in_order, 900, 1100); /* of 2,000 neighbours */
    ag_dataset_destroy(dataset);
}

static ag_dataset *open_seven_examples(char last_prompt) {
    ag__string rows = {0};
    for (int i = 0; i < 7; i++)
        ag__string_printf(&rows, "{'prompt': '%c', 'completion': '%d'}\n", i < 6 ? 'p' : last_prompt, i);
    ag_dataset *dataset;
    assert_ok(open_data(scratch_json("seven.jsonl", rows.data), (ag_dataset_options){.seq = 1}, &dataset));
    free(rows.data);
    return dataset;
}

/* With batches of 2, step 7 starts an epoch and step 8 is inside the third. */
static void the_order_depends_on_seed_and_step_alone(void **state) {
    (void)state;
    ag_dataset *unbroken = open_seven_examples('p'), *resumed = open_seven_examples('p');
    int32_t     tokens[28], order[28], again[28];
    for (size_t step = 0; step < 14; step++)
        assert_ok(ag_dataset_train_windows(unbroken, 3, 2 * step, 2, tokens, order + 2 * step));
    for (size_t step = 8; step >= 7; step--) {
        assert_ok(ag_dataset_train_windows(resumed, 3, 2 * step, 28 - 2 * step, tokens, again));
        assert_memory_equal(again, order + 2 * step, (28 - 2 * step) * sizeof *order);
    }
    for (size_t epoch = 0; epoch < 4; epoch++) {
        unsigned seen = 0;
        for (size_t i = 0; i < 7; i++)
            seen |= 1u << (order[7 * epoch + i] - '0');
        assert_int_equal(seen, 0x7F);
    }
    assert_memory_not_equal(order, order + 7, 7 * sizeof *order);
    assert_ok(ag_dataset_train_windows(resumed, 4, 0, 28, tokens, again));
    assert_memory_not_equal(again, order, sizeof order);

    ag_dataset *edited = open_seven_examples('q');
    assert_int_equal(describe(resumed).fingerprint, describe(unbroken).fingerprint);
    assert_int_not_equal(describe(edited).fingerprint, describe(unbroken).fingerprint);
    ag_dataset_destroy(unbroken);
    ag_dataset_destroy(resumed);
    ag_dataset_destroy(edited);
}

static void text_is_the_same_however_it_was_saved(void **state) {
    (void)state;
    static const char little[] = "\xFF\xFE\xE9\0\r\0\n\0z\0", big[] = "\xFE\xFF\0\xE9\0\n\0z";
    assert_text(scratch_text("bom.txt", "\xEF\xBB\xBF\u00E9\r\nz"), "\u00E9\nz");
    assert_text(scratch_text("cr.txt", "\u00E9\rz"), "\u00E9\nz");
    assert_text(scratch_file("little.txt", little, sizeof little - 1), "\u00E9\nz");
    assert_text(scratch_file("big.txt", big, sizeof big - 1), "\u00E9\nz");
    ag_dataset *dataset;
    assert_fails(open_data(scratch_text("latin.txt", "a\n\xE9z"), (ag_dataset_options){0}, &dataset),
                 AG_ERR_FILE, "latin.txt:2", "UTF-8");
}

static void a_folder_is_read_in_order_and_lists_what_it_skips(void **state) {
    (void)state;
    scratch_text("notes/z.md", "last");
    scratch_text("notes/b/inner.txt", "inner");
    scratch_text("notes/a.txt", "first\n");
    scratch_text("notes/empty.txt", "");
    scratch_json("notes/rows.JSONL", "{'text': 'row'}");
    scratch_text("notes/.git/HEAD", "hidden");
    scratch_text("notes/run/.anegrad-run", "");
    scratch_text("notes/run/report.html", "output");
    scratch_file("notes/photo.png", "\x89PNG\0\0", 6);
    scratch_file("notes/blob.bin", "a\0b\0", 4);
    REQUIRE(symlink("..", scratch_path("notes/b/up")) == 0 &&
            symlink("nowhere", scratch_path("notes/dead")) == 0);
    assert_text(scratch_path("notes"), "first\ninner\nrow\nlast");
    const char *skipped[] = {"notes/run:", "photo.png", "blob.bin", "b/up:", "notes/dead:"};
    for (size_t i = 0; i < AG__COUNT(skipped); i++)
        assert_non_null(strstr(notices(), skipped[i]));
    assert_int_equal(describe_path(scratch_path("notes"), NULL).n_skipped_files, AG__COUNT(skipped));

    ag_dataset *dataset;
    scratch_file("photos/photo.png", "\x89PNG\0\0", 6);
    assert_fails(open_data(scratch_path("photos"), (ag_dataset_options){0}, &dataset), AG_ERR_FILE,
                 "holds no text");
}

static void documents_are_parted_by_the_end_of_text_token(void **state) {
    (void)state;
    write_byte_level("bpe", "", PAIR_MERGES);
    ag_tokenizer      *tokenizer = load_tokenizer(scratch_path("bpe/tokenizer.json"));
    const char        *rows = scratch_json("two.jsonl", "{'text': 'a low'}\n{'text': ''}\n{'text': 'lo'}\n");
    ag_dataset_options options = {.tokenizer = tokenizer, .seq = 4};
    ag_dataset        *dataset;
    int32_t            tokens[4], targets[4];
    assert_ok(open_data(rows, options, &dataset));
    assert_ok(ag_dataset_train_windows(dataset, 0, 0, 1, tokens, targets));
    assert_memory_equal(targets, ((int32_t[]){SPACE_LOW, END_OF_TEXT, LO, END_OF_TEXT}), sizeof targets);
    ag_dataset_destroy(dataset);
    options.vocab_size = 256;
    assert_fails(open_data(rows, options, &dataset), AG_ERR_FILE, "two.jsonl:1", "token 258", "256 ids");
    ag_tokenizer_destroy(tokenizer);
}

#define HARMLESS_LINES                                                                                    \
    "\xEF\xBB\xBF{'text': 'a'}\r\n\r\n{'text': '\\ud83e\\udded', 'id': 4}\r\n \n{'text': 'b'}\n{'text': " \
    "'c'}"

static void bad_rows_are_all_reported_with_their_lines(void **state) {
    (void)state;
    assert_text(scratch_json("good.jsonl", HARMLESS_LINES), "a\n\U0001F9ED\nb\nc");
    ag_dataset *dataset;
    const char *rows =
        scratch_json("bad.jsonl", HARMLESS_LINES
                     "\n{'text': 'cut\n{'text': 'd'}\n"
                     "{'messages': [{'role': 'user', 'content': null}]}\n{'input': 'e'}\n{'prompt': 'f'}");
    assert_fails(open_data(rows, (ag_dataset_options){0}, &dataset), AG_ERR_FILE,
                 "bad.jsonl:7:", "bad.jsonl:9: message 1: \"content\" must be a string, not null",
                 "bad.jsonl:10: a row needs", "bad.jsonl:11: \"completion\" is missing");
    assert_null(strstr(ag_last_error(), "bad.jsonl:8"));
    assert_fails(open_data(scratch_json("list.json", "['a']"), (ag_dataset_options){0}, &dataset),
                 AG_ERR_FILE, "list.json:1", "not a string");
}

static void a_row_may_be_longer_than_a_read(void **state) {
    (void)state;
    char *rows = ag__format("{'text': '%0200000d'}\n{'text': '%070000d\\u0000'}", 0, 0);
    assert_int_equal(describe_path(scratch_json("long.jsonl", rows), NULL).n_tokens, 200000 + 1 + 70001);
    free(rows);
}

static void many_tokens_move_to_a_temporary_file(void **state) {
    (void)state;
    enum { COUNT = 9000001, SEQ = 4999 };
    char *text = malloc(COUNT);
    REQUIRE(text);
    for (size_t i = 0; i < COUNT; i++)
        text[i] = (char)('!' + i % 89);
    const char        *path    = scratch_file("large.txt", text, COUNT);
    ag_dataset_options options = {.seq = SEQ, .val_fraction = 1};
    ag_dataset        *dataset;
    assert_ok(open_data(path, options, &dataset));
    for (size_t window = 0; window < COUNT / SEQ; window++) {
        static int32_t tokens[SEQ], targets[SEQ];
        assert_ok(ag_dataset_val_windows(dataset, window, 1, tokens, targets));
        for (size_t i = 0; i < SEQ; i++)
            REQUIRE(targets[i] == text[window * SEQ + i + 1]);
    }
    ag_dataset_destroy(dataset);
    setenv("TMPDIR", scratch_path("absent"), 1);
    assert_fails(open_data(path, options, &dataset), AG_ERR_FILE, "absent", "TMPDIR");
    unsetenv("TMPDIR");
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(too_little_data_says_what_is_needed),
        cmocka_unit_test(held_out_windows_predict_each_token_but_the_first),
        cmocka_unit_test(epochs_are_shuffled_tilings_at_changing_offsets),
        cmocka_unit_test(the_order_depends_on_seed_and_step_alone),
        cmocka_unit_test(text_is_the_same_however_it_was_saved),
        cmocka_unit_test(a_folder_is_read_in_order_and_lists_what_it_skips),
        cmocka_unit_test(documents_are_parted_by_the_end_of_text_token),
        cmocka_unit_test(bad_rows_are_all_reported_with_their_lines),
        cmocka_unit_test(a_row_may_be_longer_than_a_read),
        cmocka_unit_test(many_tokens_move_to_a_temporary_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
