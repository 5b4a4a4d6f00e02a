/* Loading and saving Hugging Face folders. */
#include "fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void assert_loads_as(const char *folder, bool is_tied) {
    ag_model *loaded, *expected = small_model(is_tied, (ag_model_options){0});
    assert_ok(ag_model_load(device, folder, NULL, &loaded));
    assert_same_params(loaded, expected);
    ag_model_destroy(loaded);
    ag_model_destroy(expected);
}

static void weights_stay_mapped_until_they_are_trained(void **state) {
    (void)state;
    ag_model *model, *expected = small_model(true, (ag_model_options){0});
    assert_ok(ag_model_load(device, small_folder("mapped", true), NULL, &model));
    const ag__param *param = ag__graph_param(model->graph, QUERY ".weight");
    assert_ok(ag__model_prepare(model));
    REQUIRE(model->is_loaded && param->is_mapped);
    assert_ok(ag_model_save(model, scratch_path("mapped"))); /* over the very file that it maps */
    assert_ok(ag__model_make_trainable(model, AG__F32));
    REQUIRE(!param->is_mapped);
    assert_same_params(model, expected);
    assert_loads_as(scratch_path("mapped"), true);
    ag_model_destroy(model);
    ag_model_destroy(expected);
}

static void a_tied_head_may_be_stored_or_not(void **state) {
    (void)state;
    const char       *folder = small_folder("tied", true), *path = scratch_path("tied/model.safetensors");
    ag_model         *model = small_model(true, (ag_model_options){0});
    static float      values[37 * 48];
    ag__stored_tensor head = {"lm_head.weight", AG__F32, 2, .shape = {37, 48}, .data = values};
    assert_loads_as(folder, true);

    notices[0] = '\0';
    rewrite_tensors(path, NULL, &head);
    ag_model *untied;
    assert_ok(ag_model_load(device, folder, NULL, &untied));
    assert_non_null(strstr(notices, "lm_head.weight differs"));
    assert_memory_equal(values_of(untied, head.name), values, sizeof values);
    assert_memory_equal(values_of(untied, EMBEDDING), values_of(model, EMBEDDING), sizeof values);
    ag_model_destroy(untied);

    notices[0] = '\0';
    assert_ok(ag_model_read_param(model, EMBEDDING, values, AG__COUNT(values)));
    rewrite_tensors(path, head.name, &head);
    assert_loads_as(folder, true);
    assert_string_equal(notices, "");

    rewrite_tensors(path, EMBEDDING, NULL);
    assert_loads_as(folder, true);
    ag_model_destroy(model);
}

static void an_untied_head_must_be_stored(void **state) {
    (void)state;
    ag_model   *model;
    const char *folder = small_folder("untied", false);
    assert_loads_as(folder, false);
    rewrite_tensors(scratch_path("untied/model.safetensors"), "lm_head.weight", NULL);
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, "\"lm_head.weight\" is missing",
                 "tie_word_embeddings");
}

static void tensors_must_match_the_config(void **state) {
    (void)state;
    static const float zeros[49];
    ag_model          *model;
    const char        *folder = small_folder("odd", true), *path = scratch_path("odd/model.safetensors");
    rewrite_tensors(path, NULL,
                    &(ag__stored_tensor){"model.rotary_emb.inv_freq", AG__F32, 1, {16}, .data = zeros});
    assert_loads_as(folder, true);
    rewrite_tensors(path, NULL, &(ag__stored_tensor){QUERY ".bias", AG__F32, 1, {4}, .data = zeros});
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, path, QUERY ".bias", "no place");
    rewrite_tensors(path, QUERY ".bias", NULL);
    rewrite_tensors(path, FINAL_NORM, &(ag__stored_tensor){FINAL_NORM, AG__F32, 1, {49}, .data = zeros});
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, FINAL_NORM, "[49]", "[48]");
    rewrite_tensors(path, FINAL_NORM, &(ag__stored_tensor){FINAL_NORM, AG__I32, 1, {48}, .data = zeros});
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_UNSUPPORTED, FINAL_NORM, "I32");
}

/* Adds a space to the header, which moves all the data to odd addresses. */
static void misalign(const char *path) {
    char    *bytes;
    size_t   size_bytes;
    uint64_t header_bytes;
    assert_ok(ag__file_read(path, SIZE_MAX, &bytes, &size_bytes));
    memcpy(&header_bytes, bytes, 8);
    memmove(bytes + 9 + header_bytes, bytes + 8 + header_bytes, size_bytes - 8 - header_bytes);
    bytes[8 + header_bytes++] = ' ';
    memcpy(bytes, &header_bytes, 8);
    assert_ok(ag__file_write(path, bytes, size_bytes + 1));
    free(bytes);
}

static void mixed_types_after_an_odd_header_are_aligned_for_use(void **state) {
    (void)state;
    static const char half_norm[] = "model.layers.0.input_layernorm.weight";
    const uint16_t    bits[48]    = {0x3f80, ag__float_to_bf16(1e5f)};
    const char       *folder = small_folder("mixed", true), *path = scratch_path("mixed/model.safetensors");
    rewrite_tensors(path, FINAL_NORM, &(ag__stored_tensor){FINAL_NORM, AG__BF16, 1, {48}, .data = bits});
    rewrite_tensors(path, half_norm, &(ag__stored_tensor){half_norm, AG__F16, 1, {48}, .data = bits});
    misalign(path);

    ag_model *model, *expected = small_model(true, (ag_model_options){0});
    assert_ok(ag_model_load(device, folder, NULL, &model));
    assert_ok(ag__model_prepare(model));
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        assert_int_equal((uintptr_t)param->data % ag__dtype_bytes(param->dtype), 0);
    }
    REQUIRE(values_of(model, FINAL_NORM)[0] == 1 && values_of(model, FINAL_NORM)[1] == 99840);
    REQUIRE(values_of(model, half_norm)[0] == 1.875f);
    assert_memory_equal(values_of(model, EMBEDDING), values_of(expected, EMBEDDING), sizeof(float[37][48]));

    const ag_export_options options = {sizeof options, .dtype = "fp16"};
    assert_fails(ag_model_export(model, scratch_path("half"), &options), AG_ERR_UNSUPPORTED, FINAL_NORM,
                 "too large for fp16");
    assert_false(ag__is_folder(scratch_path("half"))); /* nothing is left */
    ag_model_destroy(model);
    ag_model_destroy(expected);
}

/* Splits the folder "sharded" into three shards, each behind a symbolic link as in the hub's cache. */
static const char *sharded_folder(void) {
    const char *folder = small_folder("sharded", true), *whole = scratch_path("sharded/model.safetensors");
    ag__safetensors file;
    ag__string      index = {0};
    assert_ok(ag__safetensors_open(whole, &file));
    for (size_t shard = 0; shard < 3; shard++) {
        size_t first = file.n_tensors * shard / 3, end = file.n_tensors * (shard + 1) / 3;
        char   blob[32], link[32];
        snprintf(blob, sizeof blob, "blob%zu", shard);
        snprintf(link, sizeof link, "sharded/part%zu.safetensors", shard);
        assert_ok(ag__safetensors_write(scratch_path(blob), file.tensors + first, end - first, NULL));
        assert_int_equal(symlink(scratch_path(blob), scratch_path(link)), 0);
        for (size_t i = first; i < end; i++)
            ag__string_printf(&index, "%s\"%s\": \"part%zu.safetensors\"", i ? "," : "{\"weight_map\": {",
                              file.tensors[i].name, shard);
    }
    ag__string_printf(&index, "}}");
    scratch_text("sharded/model.safetensors.index.json", index.data);
    free(index.data);
    ag__safetensors_close(&file);
    assert_int_equal(unlink(whole), 0);
    return folder;
}

static void shards_are_those_of_the_index(void **state) {
    (void)state;
    static const float      zeros[48];
    const ag__stored_tensor stray  = {FINAL_NORM, AG__F32, 1, {48}, .data = zeros};
    const char             *folder = sharded_folder();
    ag_model               *model;
    struct stat             info;
    assert_ok(ag__safetensors_write(scratch_path("sharded/stray.safetensors"), &stray, 1, NULL));
    rewrite_tensors(scratch_path("blob0"), NULL, &stray); /* the index places it in the last shard */
    assert_loads_as(folder, true);

    REQUIRE(stat(scratch_path("blob2"), &info) == 0 &&
            truncate(scratch_path("blob2"), info.st_size - 8) == 0);
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, "part2.safetensors", "cut short");
    assert_int_equal(unlink(scratch_path("blob1")), 0);
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, "part1.safetensors",
                 "No such file");
    scratch_text("sharded/model.safetensors.index.json",
                 "{\"weight_map\": {\"" EMBEDDING "\": \"../blob0\"}}");
    assert_fails(ag_model_load(device, folder, NULL, &model), AG_ERR_FILE, "index.json", "same folder");
}

static void what_is_no_model_folder_is_explained(void **state) {
    (void)state;
    ag_model *model;
    assert_fails(ag_model_load(device, "Qwen/Qwen3-0.6B", NULL, &model), AG_ERR_FILE, "no such folder");
    const char *config = scratch_text("bare/config.json", small_config(true));
    assert_fails(ag_model_load(device, config, NULL, &model), AG_ERR_FILE, "not a folder");
    assert_fails(ag_model_load(device, scratch_path("bare"), NULL, &model), AG_ERR_FILE,
                 "no model.safetensors");
    scratch_text("lora/adapter_config.json", "{}");
    assert_fails(ag_model_load(device, scratch_path("lora"), NULL, &model), AG_ERR_FILE, "a LoRA adapter");
}

static void saving_keeps_the_generation_config(void **state) {
    (void)state;
    static const char stops[] = "{\"eos_token_id\": [0, 9]}";
    ag_model         *model;
    char             *text;
    size_t            length;
    scratch_text("stops/generation_config.json", stops);
    assert_ok(ag_model_load(device, small_folder("stops", true), NULL, &model));
    assert_ok(ag_model_save(model, scratch_path("new/nested")));
    assert_ok(ag__file_read(scratch_path("new/nested/generation_config.json"), 99, &text, &length));
    assert_string_equal(text, stops);
    free(text);
    ag_model_destroy(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_stay_mapped_until_they_are_trained),
        cmocka_unit_test(a_tied_head_may_be_stored_or_not),
        cmocka_unit_test(an_untied_head_must_be_stored),
        cmocka_unit_test(tensors_must_match_the_config),
        cmocka_unit_test(mixed_types_after_an_odd_header_are_aligned_for_use),
        cmocka_unit_test(shards_are_those_of_the_index),
        cmocka_unit_test(what_is_no_model_folder_is_explained),
        cmocka_unit_test(saving_keeps_the_generation_config),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
