/* Evaluation, on a model whose losses the test dictates. */
#include "support/text_fixtures.h"

#include "inference/forward.h"
#include "model/model.h"

/* This stands in for the library's: the loss of a target is its id. */
ag_status ag__model_score_rows(ag_model *model, const ag__rows_to_score *rows) {
    (void)model;
    for (size_t i = 0; i < rows->n_rows * rows->seq; i++)
        rows->losses[i] = rows->targets[i] == AG_NO_TARGET ? 0 : (float)rows->targets[i];
    return AG_OK;
}

/* 90 targets at loss 4 fill a window, and 10 at loss 2 make a short one. */
static void validation_weighs_every_target_alike(void **state) {
    (void)state;
    ag_model model = {.graph = &(ag__graph){0}, .runtime = &(ag__runtime){0}, .has_trainer = true};
    uint16_t ids[101];
    for (size_t i = 0; i < 101; i++)
        ids[i] = i <= 90 ? 4 : 2;
    const char *path = scratch_file("losses.bin", ids, sizeof ids);
    for (size_t batch = 1; batch <= 3; batch++) {
        ag_dataset         *dataset;
        ag_evaluate_options options = {sizeof options, .batch = batch};
        double              loss;
        size_t              n_targets;
        assert_ok(
            open_data(path, (ag_dataset_options){.seq = batch < 3 ? 90 : 30, .val_fraction = 1}, &dataset));
        assert_ok(ag_model_evaluate(&model, dataset, &options, &loss, &n_targets));
        assert_true(loss == 3.8);
        assert_int_equal(n_targets, 100);
        options.max_windows = 1;
        assert_ok(ag_model_evaluate(&model, dataset, &options, &loss, NULL));
        assert_true(loss == 4);
        ag_dataset_destroy(dataset);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(validation_weighs_every_target_alike)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
