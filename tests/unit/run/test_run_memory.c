/* A run survives any allocation failing. The trainer has a test of its own, so this run takes no step. */
#include "base/folder_save.h"
#include "support/failing_malloc.h"
#include "support/small_model.h"

#include <anegrad/run.h>

static const char *data, *out;

static ag_status train(void *model) {
    ag_trainer_options recipe  = {sizeof recipe, .seq = 2};
    ag_run_options     options = {sizeof options, .out = out, .resume = 1, .data = &data, .n_data = 1};
    options.trainer            = &recipe;
    options.epochs = options.val_fraction = AG_ZERO;
    options.command                       = "a program";
    AG__TRY(ag__saved_model_remove(out));
    ag_run   *run;
    ag_status status = ag_run_create(model, &options, &run);
    if (status == AG_OK) status = ag_run_train(run);
    ag_run_destroy(run);
    return status;
}

static void a_run_survives_any_allocation_failing(void **state) {
    (void)state;
    small_model m = small_model_open(&(small_setup){.vocab_size = 256, .n_layers = 1});
    data          = scratch_text("text.txt", "some text");
    out           = scratch_path("out");
    assert_ok(train(m.model));
    fail_each_allocation(train, m.model);
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_run_survives_any_allocation_failing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
