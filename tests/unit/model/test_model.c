/* Making models, and the memory of their parameters. */
#include "fixture.h"

#include <locale.h>

static const char huge_config[] = "{\"model_type\": \"llama\", \"vocab_size\": 16000000, \"hidden_size\": "
                                  "65536, \"intermediate_size\": 1000000,"
                                  " \"num_hidden_layers\": 8, \"num_attention_heads\": 512}";

static void a_stated_head_size_is_not_derived(void **state) {
    (void)state;
    ag_model        *model = small_model(true, (ag_model_options){.lora_rank = 3});
    const ag__param *query = ag__graph_param(model->graph, QUERY ".weight");
    REQUIRE(query && query->rows == 128 && query->cols == 48);
    assert_int_equal(ag_model_param_size(model, QUERY ".lora_A.weight"), 3 * 48);
    assert_int_equal(ag_model_param_size(model, QUERY ".lora_B.weight"), 128 * 3);
    assert_int_equal(ag_model_param_size(model, "model.layers.0.self_attn.k_proj.weight"), 64 * 48);
    ag_model_destroy(model);
}

static void weights_are_the_same_before_and_after_they_are_drawn(void **state) {
    (void)state;
    ag_model *lazy  = small_model(false, (ag_model_options){.seed = 5});
    ag_model *used  = small_model(false, (ag_model_options){.seed = 5});
    ag_model *other = small_model(false, (ag_model_options){.seed = 6});
    assert_ok(ag__model_prepare(used));
    assert_same_params(lazy, used);
    assert_null(ag__graph_param(lazy->graph, EMBEDDING)->data);
    REQUIRE(values_of(used, FINAL_NORM)[47] == 1);
    REQUIRE(relative_error(values_of(used, EMBEDDING), values_of(other, EMBEDDING), 37 * 48) > 1);
    ag_model_destroy(lazy);
    ag_model_destroy(used);
    ag_model_destroy(other);
}

static void parameters_are_checked_by_name_and_size(void **state) {
    (void)state;
    ag_model *model = small_model(true, (ag_model_options){0});
    float     values[48];
    assert_int_equal(ag_model_vocab_size(model), 37);
    assert_int_equal(ag_model_param_size(model, "lm_head.weight"), 0);
    assert_fails(ag_model_read_param(model, "norm", values, 48), AG_ERR_INVALID, "no parameter \"norm\"");
    assert_fails(ag_model_write_param(model, FINAL_NORM, values, 47), AG_ERR_INVALID, "48 values, not 47");
    fill_param(model, FINAL_NORM, 3);
    assert_ok(ag__model_make_trainable(model, AG__F32));
    REQUIRE(values_of(model, FINAL_NORM)[47] == 3);
    ag_model_destroy(model);
}

static void a_config_file_that_cannot_be_read_is_named(void **state) {
    (void)state;
    ag_model *model;
    assert_fails(ag_model_create(device, scratch_path("none.json"), NULL, &model), AG_ERR_FILE, "none.json",
                 "No such file");
    assert_fails(ag_model_create(device, scratch_text("cut.json", "{\n\"vocab_size\":"), NULL, &model),
                 AG_ERR_FILE, "cut.json:2:14", "cut short");
    assert_fails(ag_model_create(device, scratch_text("list.json", "[]"), NULL, &model), AG_ERR_FILE,
                 "list.json", "an array");
    assert_fails(ag_model_create(device, scratch_path(""), NULL, &model), AG_ERR_FILE, "directory");
    assert_null(model);
}

static void a_model_too_large_for_memory_has_shapes_but_does_not_run(void **state) {
    (void)state;
    ag_model *model;
    assert_ok(ag_model_create_from_json(device, huge_config, NULL, &model));
    assert_int_equal(ag_model_param_size(model, EMBEDDING), 16000000ull * 65536);
    assert_fails(ag__model_prepare(model), AG_ERR_MEMORY, "this machine has");
    ag_model_destroy(model);
}

static void a_decimal_comma_locale_changes_no_model(void **state) {
    (void)state;
    use_decimal_comma();
    a_model_too_large_for_memory_has_shapes_but_does_not_run(NULL);
    const char *folder = small_folder("comma", true);
    setlocale(LC_ALL, "C");
    ag_model *expected = small_model(true, (ag_model_options){0}), *loaded;
    assert_ok(ag_model_load(device, folder, NULL, &loaded));
    REQUIRE(cJSON_GetNumberValue(ag__json_get(loaded->config.settings, "initializer_range")) == 0.5);
    assert_same_params(loaded, expected);
    ag_model_destroy(loaded);
    ag_model_destroy(expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stated_head_size_is_not_derived),
        cmocka_unit_test(weights_are_the_same_before_and_after_they_are_drawn),
        cmocka_unit_test(parameters_are_checked_by_name_and_size),
        cmocka_unit_test(a_config_file_that_cannot_be_read_is_named),
        cmocka_unit_test(a_model_too_large_for_memory_has_shapes_but_does_not_run),
        cmocka_unit_test(a_decimal_comma_locale_changes_no_model),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
