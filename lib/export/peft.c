/* An adapter's folder for PEFT. */
#include "export/saving.h"

#include <math.h>
#include <stdlib.h>

/* ---- adapter_config.json ---- */

static ag_status add_once(cJSON *list, const char *name, size_t length) {
    const cJSON *item;
    cJSON_ArrayForEach (item, list) {
        if (strlen(item->valuestring) == length && memcmp(item->valuestring, name, length) == 0) return AG_OK;
    }
    char *text  = ag__format("%.*s", (int)length, name);
    bool  added = text && cJSON_AddItemToArray(list, cJSON_CreateString(text));
    free(text);
    return added ? AG_OK : AG__NO_MEMORY();
}

/* Whether every module whose name ends with `leaf`, such as ".q_proj", is adapted. */
static bool adapts_all(const ag__graph *graph, const char *leaf, size_t leaf_length) {
    size_t counts[2] = {0}; /* of weights, and of As */
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param  = &graph->params.items[i];
        size_t           length = param->is_adapter ? ag__lora_module_length(param->name)
                                                    : ag__module_length(param->name, ".weight");
        counts[param->is_adapter] +=
            length >= leaf_length && memcmp(param->name + length - leaf_length, leaf, leaf_length) == 0;
    }
    return counts[0] == counts[1];
}

static const char *last_dot(const char *name, size_t length) {
    while (length > 0 && name[length - 1] != '.')
        length--;
    return length ? name + length - 1 : NULL;
}

/* A module is listed as "q_proj" if all of that name are adapted, and otherwise by its whole name. */
static ag_status add_target(const ag__graph *graph, const char *name, size_t length, cJSON *config) {
    const char *dot = last_dot(name, length), *end = name + length;
    if (dot && adapts_all(graph, dot, (size_t)(end - dot))) name = dot + 1;
    return add_once(cJSON_GetObjectItemCaseSensitive(config, "target_modules"), name, (size_t)(end - name));
}

/* The member `key` of the config, which is made if it is absent. NULL when memory runs out. */
static cJSON *member(cJSON *config, const char *key, cJSON *(*make)(void)) {
    if (!ag__json_get(config, key) && ag__json_set(config, key, make()) != AG_OK) return NULL;
    return cJSON_GetObjectItemCaseSensitive(config, key);
}

static ag_status add_pattern(cJSON *config, const char *key, const char *name, size_t length, double value) {
    cJSON    *patterns = member(config, key, cJSON_CreateObject);
    char     *module   = ag__format("^%.*s", (int)length, name);
    ag_status status =
        patterns && module ? ag__json_set(patterns, module, cJSON_CreateNumber(value)) : AG__NO_MEMORY();
    free(module);
    return status;
}

static ag_status add_module(const ag_model *model, const ag__param *a, cJSON *config) {
    const ag__lora *lora   = &model->graph->lora;
    size_t          length = ag__lora_module_length(a->name);
    size_t          rank   = ag__module_length(a->name, AG__EMBEDDING_A) ? a->cols : a->rows;
    AG__TRY(add_target(model->graph, a->name, length, config));
    if (rank != lora->rank) AG__TRY(add_pattern(config, "rank_pattern", a->name, length, (double)rank));
    double alpha = a->lora_scale * (double)rank;
    if (fabs(alpha - model->lora_alpha) > 1e-12 * fabs(alpha))
        AG__TRY(add_pattern(config, "alpha_pattern", a->name, length, alpha));
    return AG_OK;
}

static ag_status add_copy(const ag__param *copy, cJSON *config) {
    size_t      length  = ag__module_length(copy->name, AG__COPY);
    const char *dot     = last_dot(copy->name, length);
    cJSON      *modules = member(config, "modules_to_save", cJSON_CreateArray);
    return modules ? add_once(modules, copy->name, dot ? (size_t)(dot - copy->name) : length)
                   : AG__NO_MEMORY();
}

static ag_status make_config(const ag__saving *saving, cJSON **out) {
    const ag_model  *model  = saving->model;
    const ag__graph *graph  = model->graph;
    cJSON           *config = *out = cJSON_CreateObject();
    if (!config) return AG__NO_MEMORY();
    AG__TRY(ag__json_set(config, "peft_type", cJSON_CreateString("LORA")));
    AG__TRY(ag__json_set(config, "task_type", cJSON_CreateString("CAUSAL_LM")));
    AG__TRY(ag__json_set(config, "base_model_name_or_path",
                         model->folder ? cJSON_CreateString(model->folder) : cJSON_CreateNull()));
    AG__TRY(ag__json_set(config, "r", cJSON_CreateNumber((double)graph->lora.rank)));
    AG__TRY(ag__json_set(config, "lora_alpha", cJSON_CreateNumber(model->lora_alpha)));
    AG__TRY(ag__json_set(config, "lora_dropout", ag__json_float(0)));
    AG__TRY(ag__json_set(config, "bias", cJSON_CreateString("none")));
    AG__TRY(ag__json_set(config, "inference_mode", cJSON_CreateTrue()));
    AG__TRY(ag__json_set(config, "target_modules", cJSON_CreateArray()));
    for (const ag__param *param = graph->params.items; param < graph->params.items + graph->params.count;
         param++) {
        if (ag__lora_module_length(param->name)) AG__TRY(add_module(model, param, config));
        if (ag__module_length(param->name, AG__COPY)) AG__TRY(add_copy(param, config));
        if (param->is_stored_transposed) AG__TRY(ag__json_set(config, "fan_in_fan_out", cJSON_CreateTrue()));
    }
    return AG_OK;
}

/* ---- adapter_model.safetensors ---- */

static bool is_transposed(const ag__param *param) {
    return param->is_stored_transposed || ag__module_length(param->name, AG__EMBEDDING_A);
}

static ag_status describe(ag__saving *saving, const ag__param *param, ag__stored_tensor *out) {
    size_t copied = ag__module_length(param->name, AG__COPY);
    char  *name =
        ag__format(AG__PEFT_PREFIX "%.*s", (int)(copied ? copied : strlen(param->name)), param->name);
    bool swaps = is_transposed(param);
    *out =
        (ag__stored_tensor){name ? ag__arena_string(&saving->files.arena, name, strlen(name)) : NULL,
                            saving->dtype, param->is_matrix ? 2 : 1,
                            .shape = {swaps ? param->cols : param->rows, swaps ? param->rows : param->cols}};
    free(name);
    return out->name ? AG_OK : AG__NO_MEMORY();
}

/* The base's weights that a loaded adapter replaced go out again as they came, after the adapter's own. */
static ag_status write_weights(ag__saving *saving, const char *path) {
    const ag__graph   *graph  = saving->model->graph;
    const ag__adapter *loaded = &saving->model->adapter;
    ag__stored_tensor *tensors =
        ag__arena_alloc(&saving->files.arena, graph->params.count + loaded->tensors.count, sizeof *tensors);
    size_t count = 0;
    if (!tensors) return AG__NO_MEMORY();
    for (size_t i = 0; i < graph->params.count; i++)
        if (graph->params.items[i].is_adapter)
            AG__TRY(describe(saving, &graph->params.items[i], &tensors[count++]));
    size_t n_own = count;
    for (size_t i = 0; i < loaded->tensors.count; i++)
        if (loaded->tensors.items[i].replaces_base) tensors[count++] = *loaded->tensors.items[i].stored;
    AG__TRY(ag__saving_begin_adapter(saving, path, tensors, count, "pt"));

    for (const ag__param *param = graph->params.items; param < graph->params.items + graph->params.count;
         param++) {
        if (!param->is_adapter) continue;
        float    *values;
        ag_status status = ag__read_matrix(saving->model, param, is_transposed(param), &values);
        if (status == AG_OK)
            status = ag__saving_append(saving, param->name, saving->dtype, values, ag__param_size(param));
        free(values);
        AG__TRY(status);
    }
    for (const ag__stored_tensor *kept = tensors + n_own; kept < tensors + count; kept++)
        ag__safetensors_append(&saving->writer, kept->dtype, kept->data, kept->dtype,
                               ag__stored_tensor_count(kept));
    return ag__writer_commit(&saving->writer);
}

const ag__folder_format ag__peft_format = {AG__ADAPTER_CONFIG_FILE, AG__ADAPTER_WEIGHTS_FILE, true,
                                           make_config, write_weights};
