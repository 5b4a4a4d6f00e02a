#include "fixture.h"

#include <stdio.h>
#include <string.h>

enum { MOST_VALUES = 8192, MOST_TENSORS = 64 };

ag_device *device;
char       notices[4096];

static void keep_notice(void *user, const char *message) {
    (void)user;
    snprintf(notices, sizeof notices, "%s", message);
}

int open_device(void **state) {
    (void)state;
    const ag_device_options options = {sizeof options, "cpu", "fp32", .threads = 1, .log = keep_notice};
    return ag_device_create(&options, &device) != AG_OK;
}

int close_device(void **state) {
    (void)state;
    ag_device_destroy(device);
    return 0;
}

const char *small_config(bool is_tied) {
    static char text[512];
    snprintf(text, sizeof text,
             "{\"model_type\": \"llama\", \"vocab_size\": 37, \"hidden_size\": 48, \"intermediate_size\": 21,"
             " \"num_hidden_layers\": 2, \"num_attention_heads\": 4, \"num_key_value_heads\": 2,"
             " \"head_dim\": 32, \"initializer_range\": 0.5, \"tie_word_embeddings\": %s}",
             is_tied ? "true" : "false");
    return text;
}

ag_model *small_model(bool is_tied, ag_model_options options) {
    ag_model *model;
    options.size = sizeof options;
    assert_ok(ag_model_create_from_json(device, small_config(is_tied), &options, &model));
    return model;
}

const char *small_folder(const char *name, bool is_tied) {
    ag_model *model = small_model(is_tied, (ag_model_options){0});
    assert_ok(ag_model_save(model, scratch_path(name)));
    ag_model_destroy(model);
    return scratch_path(name);
}

float *values_of(const ag_model *model, const char *name) {
    static float  rooms[2][MOST_VALUES];
    static size_t turn;
    float        *values = rooms[turn++ % 2];
    REQUIRE(ag_model_param_size(model, name) <= MOST_VALUES);
    assert_ok(ag_model_read_param(model, name, values, ag_model_param_size(model, name)));
    return values;
}

void fill_param(ag_model *model, const char *name, float value) {
    float *values = values_of(model, name);
    size_t count  = ag_model_param_size(model, name);
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    assert_ok(ag_model_write_param(model, name, values, count));
}

void assert_same_params(const ag_model *actual, const ag_model *expected) {
    assert_int_equal(actual->graph->params.count, expected->graph->params.count);
    const char *name;
    for (size_t i = 0; (name = ag_model_param_name(expected, i)); i++)
        if (relative_error(values_of(actual, name), values_of(expected, name),
                           ag_model_param_size(expected, name)) != 0)
            FAIL("%s differs", name);
}

void rewrite_tensors(const char *path, const char *dropped, const ag__stored_tensor *added) {
    ag__safetensors   file;
    ag__stored_tensor tensors[MOST_TENSORS];
    size_t            count = 0;
    assert_ok(ag__safetensors_open(path, &file));
    REQUIRE(file.n_tensors < MOST_TENSORS);
    if (added) tensors[count++] = *added;
    for (size_t i = 0; i < file.n_tensors; i++)
        if (!dropped || strcmp(file.tensors[i].name, dropped) != 0) tensors[count++] = file.tensors[i];
    assert_ok(ag__safetensors_write(path, tensors, count, NULL));
    ag__safetensors_close(&file);
}
