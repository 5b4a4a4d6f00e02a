/* Answering many prompts survives any allocation failing. */
#include "base/error.h"
#include "support/failing_malloc.h"
#include "support/small_model.h"

#include <anegrad/text.h>

static const char   *data, *out;
static ag_tokenizer *tokenizer;

static int count(void *n_answers, const ag_answer *answer) {
    return answer->index != (*(size_t *)n_answers)++;
}

static ag_status answer_and_score(void *model) {
    size_t                     n_answers = 0;
    const ag_dataset_options   reading   = {sizeof reading, tokenizer, .seq = 16, .val_fraction = 1};
    const ag_generator_options sampling  = {sizeof sampling, .max_tokens = 2};
    const ag_answer_options    options   = {sizeof options, 2, &sampling, count, &n_answers};
    AG__TRY(ag_model_answer_files(model, &data, 1, &reading, out, &options, NULL));
    assert_int_equal(n_answers, 3);

    ag_dataset *dataset;
    AG__TRY(ag_dataset_open(&data, 1, &reading, &dataset));
    n_answers        = 0;
    ag_status status = ag_model_exact_match(model, tokenizer, dataset, &options, NULL);
    ag_dataset_destroy(dataset);
    assert_true(status != AG_OK || n_answers == 3);
    return status;
}

static void answers_survive_any_allocation_failing(void **state) {
    (void)state;
    small_model m = small_model_open(&(small_setup){.vocab_size = 256, .n_layers = 1});
    data          = scratch_text("rows.jsonl", "{\"prompt\": \"one\", \"completion\": \"1\"}\n"
                                                        "{\"prompt\": \"once\", \"completion\": \"1\"}\n"
                                                        "{\"prompt\": \"two\", \"completion\": \"2\"}\n");
    out           = scratch_path("answers.jsonl");
    assert_ok(ag_tokenizer_load(NULL, &tokenizer));
    assert_ok(answer_and_score(m.model));
    fail_each_allocation(answer_and_score, m.model);
    ag_tokenizer_destroy(tokenizer);
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(answers_survive_any_allocation_failing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
