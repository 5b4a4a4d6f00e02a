/* Which file of a folder is used for what. */
#include "fixture.h"

static const ag_dataset_options bytes = {0};

/* A file with one row, whose completion is `mark`. */
static const char *write_row(const char *folder, const char *name, const char *mark) {
    char *path       = ag__format("%s/%s", folder, name),
         *row        = ag__format("{'prompt': '.', 'completion': '%s'}", mark);
    const char *full = scratch_json(path, row);
    free(path);
    free(row);
    return full;
}

static void assert_parts(const char *path, ag_dataset_options options, const char *training,
                         const char *held_out) {
    ag_dataset *dataset;
    assert_ok(open_data(path, options, &dataset));
    assert_string_equal(show_training(dataset), training);
    assert_string_equal(show_held_out(dataset), held_out);
    ag_dataset_destroy(dataset);
}

static void each_split_has_its_use(void **state) {
    (void)state;
    static const char *const names[][3] = {
        {"train.jsonl", "valid.jsonl", "test.jsonl"},
        {"Train.json", "DEV.json", "Test.json"},
        {"data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl",
         "data/test-00000-of-00001.jsonl"},
        {"chats_train.jsonl", "chats_val.jsonl", "test_chats.jsonl"},
        {"train/rows.jsonl", "validation/rows.jsonl", "test/rows.jsonl"},
    };
    for (size_t i = 0; i < AG__COUNT(names); i++) {
        const char folder[] = {(char)('a' + i), '\0'};
        write_row(folder, names[i][0], "train");
        write_row(folder, names[i][1], "valid");
        write_row(folder, names[i][2], "test");
        write_row(folder, "all.jsonl", "all");
        write_row(folder, "README.md", "readme");
        assert_parts(scratch_path(folder), (ag_dataset_options){.val_fraction = 0.5}, ".[train]", ".[valid]");
        assert_notice("training data: ");
        assert_notice("validation data: ");
        assert_notice("not used: ");
        assert_notice("all.jsonl: it is in none of the folder's splits");
        assert_string_equal(show_path(scratch_path(folder), bytes), ".[test]");
        assert_string_equal(show_path(scratch_path(folder), (ag_dataset_options){.split = "validation"}),
                            ".[valid]");
        assert_string_equal(show_path(scratch_path(folder), (ag_dataset_options){.split = "train"}),
                            ".[train]");
    }
}

static void text_and_tokens_have_splits_too(void **state) {
    (void)state;
    scratch_text("wiki/wiki.train.raw", "abc");
    scratch_text("wiki/wiki.valid.raw", "de");
    scratch_text("wiki/wiki.test.raw", "fg");
    assert_parts(scratch_path("wiki"), (ag_dataset_options){.seq = 2}, "a[bc]", "d[e]");
    scratch_file("tokens/train.bin", "a\0b\0c\0", 6);
    scratch_file("tokens/val.bin", "d\0e\0", 4);
    scratch_text("tokens/README.md", "About these tokens");
    assert_parts(scratch_path("tokens"), (ag_dataset_options){.seq = 2}, "a[bc]", "d[e]");
    assert_string_equal(show_path(scratch_path("tokens"), bytes), "d[e]");
}

static void the_test_split_is_never_trained_on(void **state) {
    (void)state;
    ag_dataset *dataset;
    write_row("lone", "test.jsonl", "test");
    assert_fails(open_data(scratch_path("lone"), bytes, &dataset), AG_ERR_FILE, "no train split",
                 "name it alone");
    assert_parts(scratch_path("lone/test.jsonl"), bytes, ".[test]", "");
    assert_notice("looks like a test split");
    write_row("lone", "rows.jsonl", "rows");
    assert_parts(scratch_path("lone"), bytes, ".[rows]", "");

    /* As the shell lists a folder. A test file that is broken does not matter. */
    const char *paths[] = {scratch_text("listed/README.md", "About"),
                           scratch_text("listed/test.jsonl", "\xff"),
                           write_row("listed", "train.jsonl", "train")};
    assert_ok(ag_dataset_open(paths, 3, NULL, &dataset));
    assert_string_equal(show_training(dataset), ".[train]");
    assert_int_equal(describe(dataset).n_files, 1);
    ag_dataset_destroy(dataset);
    assert_parts(scratch_path("listed"), bytes, ".[train]", "");
    assert_fails(refusal(scratch_path("listed"), bytes), AG_ERR_FILE, "test.jsonl:1");
    assert_fails(refusal(scratch_path("listed"), (ag_dataset_options){.split = "validation"}), AG_ERR_FILE,
                 "no validation split");
}

static void with_validation_data_nothing_more_is_held_out(void **state) {
    (void)state;
    const char *held = write_row("own", "held.jsonl", "held"), *rows = write_row("own", "rows.jsonl", "rows");
    ag_dataset_options options = {.val_fraction = 0.5, .val_paths = &held, .n_val_paths = 1};
    assert_parts(rows, options, ".[rows]", ".[held]");
    assert_parts(scratch_path("own"), options, ".[rows]", ".[held]");
    write_row("both", "train.jsonl", "train");
    write_row("both", "valid.jsonl", "valid");
    assert_parts(scratch_path("both"), options, ".[train]", ".[held]");

    ag_dataset *first, *second;
    assert_ok(open_data(rows, options, &first));
    assert_string_equal(describe(first).train_source, rows);
    assert_string_equal(describe(first).val_source, held);
    assert_ok(ag_dataset_save(first, scratch_path("own.tokens")));
    assert_string_equal(show_path(scratch_path("own.tokens"), bytes), ".[rows]");
    held = scratch_path("both");
    assert_ok(open_data(rows, options, &second));
    assert_string_equal(show_held_out(second), ".[valid]");
    assert_int_not_equal(describe(first).fingerprint, describe(second).fingerprint);
    ag_dataset_destroy(first);
    ag_dataset_destroy(second);
    held = scratch_text("empty.jsonl", "");
    assert_fails(open_data(rows, options, &first), AG_ERR_FILE, "empty.jsonl, has nothing to score");
}

static void what_describes_a_data_set_is_not_trained_on(void **state) {
    (void)state;
    scratch_text("hub/README.md", "A data set");
    scratch_text("hub/LICENSE", "Terms");
    scratch_json("hub/dataset_info.json", "{'features': {}}");
    scratch_text("hub/data/rows.parquet", "PAR1\x15");
    assert_fails(refusal(scratch_path("hub"), bytes), AG_ERR_FILE, "rows.parquet: this is a Parquet file");
    write_row("hub", "data/rows.jsonl", "rows");
    assert_string_equal(show_path(scratch_path("hub"), bytes), ".[rows]");
    scratch_text("hub/README.md", "---\npretty_name: Rows\n---\n");
    scratch_text("hub/load.py", "import datasets");
    assert_string_equal(show_path(scratch_path("hub"), bytes), ".[rows]");

    scratch_text("packed/README.md", "A data set");
    scratch_text("packed/rows.zip", "PK\3\4");
    assert_fails(refusal(scratch_path("packed"), bytes), AG_ERR_FILE, "rows.zip: this is a zip archive");

    scratch_text("table/README.md", "A data set");
    scratch_text("table/rows.csv", "question,answer\nQ,A\n");
    assert_fails(refusal(scratch_path("table"), bytes), AG_ERR_FILE, "rows.csv", "--columns");
    assert_string_equal(show_path(scratch_path("table"),
                                  (ag_dataset_options){.columns = "prompt=question,completion=answer"}),
                        "Q[A]");
}

static void notes_that_hold_some_json_or_a_table_still_train(void **state) {
    (void)state;
    scratch_text("notes/README.md", "Read me.");
    scratch_text("notes/budget.csv", "month,sum\nMay,3\n");
    scratch_text("notes/dev.md", "Dev.");
    scratch_text("notes/latin.csv", "caf\xE9");
    scratch_json("notes/list.json", "[{'name': 'a'}]");
    scratch_json("notes/settings.json", "{'prompt': '$'}");
    scratch_text("notes/test.c", "int a;");
    scratch_text("notes/train_times.txt", "9:05");
    assert_string_equal(show_path(scratch_path("notes"), bytes),
                        "R[ead me./Dev./{\"prompt\": \"$\"}/int a;/9:05]");
    assert_notice("budget.csv: a row needs");
    assert_notice("list.json: a row needs");
    assert_notice("latin.csv:1: invalid UTF-8");
    assert_notice("read 1 JSON file of no known layout as running text");
    assert_null(strstr(notices(), "settings.json: a row needs"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_split_has_its_use),
        cmocka_unit_test(text_and_tokens_have_splits_too),
        cmocka_unit_test(the_test_split_is_never_trained_on),
        cmocka_unit_test(with_validation_data_nothing_more_is_held_out),
        cmocka_unit_test(what_describes_a_data_set_is_not_trained_on),
        cmocka_unit_test(notes_that_hold_some_json_or_a_table_still_train),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
