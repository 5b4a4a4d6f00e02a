/* Any allocation may fail while data is read: the call then gives an error, and nothing leaks. */
#include "fixture.h"

#include "support/failing_malloc.h"

static ag_status read_folder(void *path) {
    ag_dataset_options options = {.tokenizer = chat_tokenizer(), .val_fraction = 0.5, .columns = "prompt=q"};
    ag_dataset        *dataset;
    ag_status          status = open_data(path, options, &dataset);
    if (status == AG_OK) {
        assert_int_equal(describe(dataset).n_train_windows, 3);
        assert_int_equal(describe(dataset).n_val_windows, 1);
    }
    ag_dataset_destroy(dataset);
    return status;
}

static void every_container_and_layout_survives(void **state) {
    (void)state;
    scratch_json(
        "set/train.json",
        "[{'instruction': 'a', 'output': 1.0, 'history': [['b', 'c']], 'enable_thinking': false, 'x': NaN},"
        "{'prompt': 'a', 'chosen': 'b', 'rejected': 'c'},"
        "{'functions': '[{\\'name\\': \\'f\\'}]', 'conversations': [{'from': 'human', 'value': ['a']}, "
        "{'from': 'function_call', 'value': {'name': 'f', 'arguments': {}}}]}]");
    scratch_text("set/valid.csv", "q;completion\na;b\n");
    scratch_text("set/test.parquet", "PAR1\x15");
    scratch_text("set/README.md", "a,b\nc,d\n");
    chat_tokenizer();
    fail_each_allocation(read_folder, (void *)scratch_path("set"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_container_and_layout_survives)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
