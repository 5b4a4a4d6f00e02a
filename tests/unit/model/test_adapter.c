/* LoRA adapters: new ones, PEFT's folders, and merging. */
#include "fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ag_status load_adapter(const char *folder, ag_model **model) {
    const ag_model_options options = {sizeof options, .adapter = folder};
    return ag_model_create_from_json(device, small_config(true), &options, model);
}

static void a_new_adapter_alone_is_trained_and_starts_at_zero(void **state) {
    (void)state;
    ag_model *model       = small_model(true, (ag_model_options){.lora_rank = 3});
    size_t    n_trainable = 0;
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        REQUIRE(param->trainable == param->is_adapter);
        n_trainable += param->trainable;
    }
    assert_int_equal(n_trainable, 2 * 7 * 2);
    REQUIRE(model->graph->lora.scale == 2);
    REQUIRE(values_of(model, QUERY AG__LORA_A)[5] != 0 && values_of(model, QUERY AG__LORA_B)[5] == 0);
    ag_model_destroy(model);
}

static void options_that_contradict_are_refused(void **state) {
    (void)state;
    const struct {
        ag_model_options options;
        const char      *message;
    } cases[] = {
        {{sizeof(ag_model_options), .lora_alpha = 8}, "need a LoRA rank"},
        {{sizeof(ag_model_options), .lora_rank = 2, .lora_alpha = NAN}, "alpha"},
        {{sizeof(ag_model_options), .lora_rank = 2, .adapter = "a"}, "its own"},
        {{sizeof(ag_model_options), .lora_rank = 2, .lora_targets = "q_proj,z_proj"}, "z_proj"},
    };
    ag_model *model;
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(ag_model_create_from_json(device, small_config(true), &cases[i].options, &model),
                     AG_ERR_INVALID, cases[i].message);
}

static void an_adapter_comes_back_as_it_was_saved(void **state) {
    (void)state;
    ag_model *loaded,
        *model = small_model(
            true, (ag_model_options){.lora_rank = 3, .lora_alpha = 12, .lora_targets = "down_proj," QUERY});
    fill_param(model, QUERY AG__LORA_B, 0.25f);
    assert_ok(ag_model_save(model, scratch_path("saved")));
    assert_false(ag__is_file(scratch_path("saved/model.safetensors")));
    assert_ok(load_adapter(scratch_path("saved"), &loaded));
    assert_same_params(loaded, model);
    REQUIRE(loaded->graph->lora.rank == 3 && loaded->graph->lora.scale == 4);

    cJSON     *config;
    ag__string targets = {0};
    assert_ok(ag__json_read(scratch_path("saved/adapter_config.json"), 9999, &config));
    ag__json_append(&targets, ag__json_get(config, "target_modules"), false);
    assert_string_equal(targets.data, "[\"down_proj\",\"" QUERY "\"]");
    free(targets.data);
    cJSON_Delete(config);
    ag_model_destroy(loaded);
    ag_model_destroy(model);
}

static const char *adapter_with(const char *members) {
    ag_model *model = small_model(true, (ag_model_options){.lora_rank = 4, .lora_targets = "q_proj"});
    char      config[256];
    assert_ok(ag_model_save(model, scratch_path("edited")));
    ag_model_destroy(model);
    snprintf(config, sizeof config, "{\"peft_type\": \"LORA\", %s}", members);
    scratch_text("edited/adapter_config.json", config);
    return scratch_path("edited");
}

static void variants_of_lora_are_honoured_or_refused(void **state) {
    (void)state;
    static const char *const refused[][2] = {
        {"\"use_dora\": true", "use_dora"},
        {"\"bias\": \"all\"", "bias"},
        {"\"init_lora_weights\": \"pissa\"", "pissa"},
    };
    ag_model *model;
    for (size_t i = 0; i < AG__COUNT(refused); i++)
        assert_fails(load_adapter(adapter_with(refused[i][0]), &model), AG_ERR_UNSUPPORTED,
                     "adapter_config.json", refused[i][1]);
    static const char *const wrong[][2] = {
        {"\"r\": 4, \"alpha_pattern\": {\"q_(\": 2}", "regular expression"},
        {"\"r\": 4, \"alpha_pattern\": {\"q_proj\": \"2\"}", "a number"},
        {"\"r\": 4, \"rank_pattern\": {\"q_proj\": 0.5}", "from 1 to"},
        {"\"r\": 4, \"rank_pattern\": {\"1.self_attn.q_proj\": 3}", "[3, 48]"},
    };
    for (size_t i = 0; i < AG__COUNT(wrong); i++)
        assert_fails(load_adapter(adapter_with(wrong[i][0]), &model), AG_ERR_FILE, wrong[i][1]);
    assert_ok(load_adapter(adapter_with("\"r\": 4, \"lora_alpha\": 6, \"use_rslora\": true"), &model));
    REQUIRE(model->graph->lora.scale == 3);
    ag_model_destroy(model);
}

static void an_adapter_must_fit_its_model(void **state) {
    (void)state;
    static const float zeros[4 * 48];
    const char        *path = scratch_path("edited/adapter_model.safetensors");
    ag_model          *model;
    assert_fails(load_adapter(adapter_with("\"r\": 5"), &model), AG_ERR_FILE, path, "[4, 48]", "[5, 48]");
    const char *folder = adapter_with("\"r\": 4");
    rewrite_tensors(path, AG__PEFT_PREFIX QUERY AG__LORA_B, NULL);
    assert_fails(load_adapter(folder, &model), AG_ERR_FILE, QUERY AG__LORA_B, "missing");
    rewrite_tensors(path, NULL,
                    &(ag__stored_tensor){AG__PEFT_PREFIX "model.layers.2.self_attn.q_proj" AG__LORA_A,
                                         AG__F32, 2, .shape = {4, 48}, .data = zeros});
    assert_fails(load_adapter(folder, &model), AG_ERR_FILE, "model.layers.2.self_attn.q_proj");
}

static float exported_weight(const ag_model *model, const char *dtype) {
    const ag_export_options options = {sizeof options, .dtype = dtype};
    ag_model               *merged;
    notices[0] = '\0';
    assert_ok(ag_model_export(model, scratch_path("merged"), &options));
    assert_ok(ag_model_load(device, scratch_path("merged"), NULL, &merged));
    assert_int_equal(ag_model_param_size(merged, QUERY ".weight"), 128 * 48);
    float last = values_of(merged, QUERY ".weight")[128 * 48 - 1];
    ag_model_destroy(merged);
    return last;
}

static void a_small_update_survives_in_fp32_and_its_loss_in_bf16_is_reported(void **state) {
    (void)state;
    ag_model *model = small_model(true, (ag_model_options){.lora_rank = 2, .lora_targets = "q_proj"});
    fill_param(model, QUERY ".weight", 1);
    fill_param(model, QUERY AG__LORA_A, 0.25f);
    fill_param(model, QUERY AG__LORA_B, 0.001f);
    REQUIRE(exported_weight(model, NULL) == 1.001f && !*notices);
    REQUIRE(exported_weight(model, "bf16") == 1);
    assert_non_null(strstr(notices, "rounding to bf16 erased"));
    fill_param(model, QUERY AG__LORA_B, 0.5f);
    REQUIRE(exported_weight(model, "bf16") == 1.5f && !*notices);
    ag_model_destroy(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_adapter_alone_is_trained_and_starts_at_zero),
        cmocka_unit_test(options_that_contradict_are_refused),
        cmocka_unit_test(an_adapter_comes_back_as_it_was_saved),
        cmocka_unit_test(variants_of_lora_are_honoured_or_refused),
        cmocka_unit_test(an_adapter_must_fit_its_model),
        cmocka_unit_test(a_small_update_survives_in_fp32_and_its_loss_in_bf16_is_reported),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
