#include "model/weights.h"

#include "base/folder_save.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_ADAPTER_TENSORS = 16384 };

const char *ag__adapter_name(ag__adapter *adapter, const char *name, size_t length, const char *suffix) {
    size_t suffix_bytes = strlen(suffix) + 1;
    char  *text         = ag__arena_alloc(&adapter->arena, length + suffix_bytes, 1);
    if (!text) return NULL;
    memcpy(text, name, length);
    memcpy(text + length, suffix, suffix_bytes);
    return text;
}

ag_status ag__adapter_add(ag__adapter *adapter, const ag__lora *lora, ag__adapter_tensor tensor) {
    ag__adapter_tensor *added = tensor.param ? AG__PUSH(&adapter->tensors) : NULL;
    if (!added) return AG__NO_MEMORY();
    *added        = tensor;
    size_t length = ag__lora_module_length(tensor.param);
    if (length) {
        const char      *name   = ag__adapter_name(adapter, tensor.param, length, "");
        ag__lora_module *module = name ? AG__PUSH(&adapter->modules) : NULL;
        if (!module) return AG__NO_MEMORY();
        *module = (ag__lora_module){name, lora->rank, lora->scale};
    } else if (ag__module_length(tensor.param, AG__COPY)) {
        const char **copy = AG__PUSH(&adapter->copies);
        if (!copy) return AG__NO_MEMORY();
        *copy = tensor.param;
    }
    return AG_OK;
}

static ag_status read_folder(ag_model *model, const char *config_path, const cJSON *config, ag__lora *lora) {
    ag__adapter *adapter = &model->adapter;
    bool         is_mlx  = !ag__json_get(config, "peft_type") &&
                  (ag__json_get(config, "lora_parameters") || ag__json_get(config, "fine_tune_type"));
    ag_status status = is_mlx ? ag__mlx_check(config) : ag__peft_check(config);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", config_path);

    const char *path = ag__adapter_name(adapter, adapter->folder, strlen(adapter->folder),
                                        is_mlx ? "/" AG__MLX_WEIGHTS_FILE : "/" AG__ADAPTER_WEIGHTS_FILE);
    AG__TRY(path ? ag__safetensors_open(path, &adapter->file) : AG__NO_MEMORY());
    if (adapter->file.n_tensors > MOST_ADAPTER_TENSORS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: more tensors than the limit of %d", path,
                        MOST_ADAPTER_TENSORS);
    status =
        is_mlx ? ag__mlx_read(config, model->graph, adapter, lora) : ag__peft_read(config, adapter, lora);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", config_path);
    return adapter->modules.count ? AG_OK : AG__FAIL(AG_ERR_FILE, "%s: holds no lora_A tensor", path);
}

static bool exists(const char *model) {
    return ag__is_folder(model) || ag__is_file(model);
}

/* A relative path was written from the folder that training ran in, which is often above the adapter. */
static ag_status find_folder(const char *adapter, const char *name, char **out) {
    char *above = name[0] == '/' ? NULL : realpath(adapter, NULL), *slash;
    *out        = ag__format("%s", name);
    while (*out && !exists(*out) && above && (slash = strrchr(above, '/'))) {
        *slash = '\0';
        free(*out);
        *out = ag__format("%s/%s", above, name);
    }
    free(above);
    if (!*out) return AG__NO_MEMORY();
    if (exists(*out)) return AG_OK;
    free(*out);
    *out = NULL;
    return AG__FAIL(AG_ERR_FILE, "%s: its base model is \"%s\", and there is no such folder or file", adapter,
                    name);
}

ag_status ag_adapter_find_base(const char *adapter, char **folder) {
    if (!adapter || !folder) return AG__FAIL(AG_ERR_INVALID, "ag_adapter_find_base: an argument is NULL");
    *folder = NULL;
    ag__folder_save_recover(adapter);
    char       *path   = ag__format("%s/" AG__ADAPTER_CONFIG_FILE, adapter);
    cJSON      *config = NULL;
    ag_status   status = path ? ag__json_read(path, AG__CONFIG_LIMIT_BYTES, &config) : AG__NO_MEMORY();
    const char *name   = cJSON_GetStringValue(ag__json_get(config, "base_model_name_or_path"));
    if (!name) name = cJSON_GetStringValue(ag__json_get(config, "model")); /* mlx-lm's key */
    if (status == AG_OK)
        status = name && name[0] ? find_folder(adapter, name, folder)
                                 : AG__FAIL(AG_ERR_FILE, "%s: names no base model", path);
    cJSON_Delete(config);
    free(path);
    return status;
}

/* The file says which modules are adapted, so the config's list of them may be a pattern or anything. */
ag_status ag__adapter_open(ag_model *model, const char *folder, ag__lora *lora) {
    ag__adapter *adapter = &model->adapter;
    ag__adapter_free(adapter);
    ag__folder_save_recover(folder);
    adapter->folder  = ag__adapter_name(adapter, folder, strlen(folder), "");
    const char *path = ag__adapter_name(adapter, folder, strlen(folder), "/" AG__ADAPTER_CONFIG_FILE);
    if (!adapter->folder || !path) return AG__NO_MEMORY();
    cJSON *config;
    AG__TRY(ag__json_read(path, AG__CONFIG_LIMIT_BYTES, &config));
    ag_status status = read_folder(model, path, config, lora);
    cJSON_Delete(config);
    lora->modules     = adapter->modules.items;
    lora->n_modules   = adapter->modules.count;
    lora->copies      = adapter->copies.items;
    lora->n_copies    = adapter->copies.count;
    model->lora_alpha = lora->scale * (double)lora->rank;
    return status;
}

void ag__adapter_free(ag__adapter *adapter) {
    ag__safetensors_close(&adapter->file);
    free(adapter->tensors.items);
    free(adapter->modules.items);
    free(adapter->copies.items);
    ag__arena_free(&adapter->arena);
    *adapter = (ag__adapter){0};
}

/* ---- Values ---- */

static ag_status read_transposed(ag__param *param, const ag__safetensors *file, const char *name) {
    const ag__stored_tensor *stored;
    AG__TRY(ag__safetensors_expect(file, name, 2, (size_t[]){param->cols, param->rows}, &stored));
    float *values = ag__pages_alloc(ag__param_size(param) * sizeof *values);
    if (!values) return AG__NO_MEMORY();
    for (size_t col = 0; col < param->cols; col++)
        for (size_t row = 0; row < param->rows; row++)
            values[row * param->cols + col] =
                ag__dtype_get(stored->data, stored->dtype, col * param->rows + row);
    param->data  = values;
    param->dtype = AG__F32;
    return AG_OK;
}

static ag_status map_tensors(ag_model *model, bool replaces_base) {
    const ag__adapter *adapter = &model->adapter;
    for (size_t i = 0; i < adapter->tensors.count; i++) {
        const ag__adapter_tensor *tensor = &adapter->tensors.items[i];
        if (tensor->replaces_base != replaces_base) continue;
        ag__param *param = ag__graph_param(model->graph, tensor->param);
        if (!param && replaces_base && strcmp(tensor->param, AG__HEAD_MODULE ".weight") == 0)
            param = ag__tied_embedding(model->graph);
        if (!param)
            return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%.200s\" has no place in this model",
                            adapter->file.path, tensor->stored->name);
        if (param->data && !param->is_mapped) ag__pages_free(param->data);
        param->data        = NULL;
        param->source      = NULL;
        param->format      = AG__DENSE;
        param->is_mapped   = false;
        bool is_transposed = tensor->is_transposed || param->is_stored_transposed;
        AG__TRY(
            (is_transposed ? read_transposed : ag__param_map)(param, &adapter->file, tensor->stored->name));
    }
    return AG_OK;
}

ag_status ag__adapter_map(ag_model *model) {
    AG__TRY(map_tensors(model, false));
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (param->is_adapter && !param->data)
            return AG__FAIL(AG_ERR_FILE, "%s: the tensor for \"%s\" is missing", model->adapter.file.path,
                            param->name);
    }
    return AG_OK;
}

/* ---- Merges ---- */

/* A sum, so that the order of the parameters does not matter. */
ag_status ag__adapter_fingerprint(const ag_model *model, char text[17]) {
    uint64_t sum = 0;
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (!param->is_adapter || ag__module_length(param->name, AG__COPY)) continue;
        size_t    count  = ag__param_size(param);
        float    *values = malloc(count * sizeof *values);
        ag_status status = values ? ag_model_read_param(model, param->name, values, count) : AG__NO_MEMORY();
        if (status == AG_OK) sum += ag__hash_bytes(0, values, count * sizeof *values);
        free(values);
        AG__TRY(status);
    }
    snprintf(text, 17, "%016" PRIx64, sum);
    return AG_OK;
}

const char *ag__merged_adapters(const ag_model *model) {
    const char *list =
        model->files.count ? ag__safetensors_metadata(model->files.items, AG__MERGED_KEY) : NULL;
    return list ? list : "";
}

ag_status ag__adapter_meet_base(ag_model *model) {
    char fingerprint[17];
    AG__TRY(map_tensors(model, true));
    if (!model->adapter.folder || !*ag__merged_adapters(model)) return AG_OK;
    AG__TRY(ag__adapter_fingerprint(model, fingerprint));
    if (strstr(ag__merged_adapters(model), fingerprint))
        ag__notice(&model->device->log,
                   "%s is already merged into %s, so it is now applied twice: leave the adapter out, or use "
                   "the base "
                   "model that it was trained on",
                   model->adapter.folder, model->folder);
    return AG_OK;
}
