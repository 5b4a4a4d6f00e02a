/* LoRA adapters in PEFT's format. A layer computes W x + (alpha / rank) B A x. */
#include "model/weights.h"

#include "base/folder_save.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

size_t ag__module_length(const char *name, const char *suffix) {
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length > suffix_length && strcmp(name + length - suffix_length, suffix) == 0
               ? length - suffix_length
               : 0;
}

/* ---- Reading ---- */

static bool is_set(const cJSON *item) {
    if (cJSON_IsArray(item) || cJSON_IsObject(item)) return item->child != NULL;
    return item && !cJSON_IsFalse(item) && !(cJSON_IsString(item) && strcmp(item->valuestring, "none") == 0);
}

static ag_status refuse_variants(const cJSON *config) {
    static const char *const variants[] = {"use_dora",
                                           "use_qalora",
                                           "bias",
                                           "lora_bias",
                                           "rank_pattern",
                                           "alpha_pattern",
                                           "modules_to_save",
                                           "arrow_config",
                                           "fan_in_fan_out",
                                           "trainable_token_indices",
                                           "layer_replication",
                                           "target_parameters",
                                           "alora_invocation_tokens"};
    const char              *type       = "";
    AG__TRY(ag__json_string(config, "peft_type", &type));
    if (strcmp(type, "LORA") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"peft_type\" \"%.200s\" is not supported; only LORA is",
                        type);
    for (size_t i = 0; i < AG__COUNT(variants); i++)
        if (is_set(ag__json_get(config, variants[i])))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not supported; only plain LoRA is", variants[i]);
    const char *init = cJSON_GetStringValue(ag__json_get(config, "init_lora_weights"));
    if (!init || strcmp(init, "gaussian") == 0 || strcmp(init, "eva") == 0 || strcmp(init, "orthogonal") == 0)
        return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "the \"init_lora_weights\" \"%.200s\" changes the base weights, which is not supported",
                    init);
}

static ag_status read_scale(const cJSON *config, ag__lora *lora, double *alpha) {
    bool is_rank_stabilized = false;
    lora->rank              = 8; /* PEFT's defaults */
    *alpha                  = 8;
    AG__TRY(refuse_variants(config));
    AG__TRY(ag__json_size(config, "r", &lora->rank));
    AG__TRY(ag__json_number(config, "lora_alpha", alpha));
    AG__TRY(ag__json_bool(config, "use_rslora", &is_rank_stabilized));
    if (lora->rank == 0 || lora->rank > AG__MOST_LORA_RANK)
        return AG__FAIL(AG_ERR_FILE, "\"r\" must be from 1 to %d, not %zu", AG__MOST_LORA_RANK, lora->rank);
    if (is_rank_stabilized) *alpha *= sqrt((double)lora->rank);
    lora->scale = *alpha / (double)lora->rank;
    return AG_OK;
}

static ag_status read_config(const char *path, ag__lora *lora, double *alpha) {
    cJSON *config;
    AG__TRY(ag__json_read(path, AG__CONFIG_LIMIT_BYTES, &config));
    ag_status status = read_scale(config, lora, alpha);
    cJSON_Delete(config);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", path);
}

/* The parameter that a tensor of an adapter's file stands for, or NULL if it is not a LoRA factor. */
static const char *param_name(const ag__stored_tensor *tensor) {
    if (strncmp(tensor->name, AG__PEFT_PREFIX, strlen(AG__PEFT_PREFIX)) != 0) return NULL;
    const char *name = tensor->name + strlen(AG__PEFT_PREFIX);
    return ag__module_length(name, AG__LORA_A) || ag__module_length(name, AG__LORA_B) ? name : NULL;
}

/* The file says which modules are adapted, so "target_modules" may be a list, a pattern or anything. */
static ag_status list_targets(const ag__safetensors *file, char **targets) {
    for (size_t i = 0; i < file->n_tensors; i++)
        if (!param_name(&file->tensors[i]))
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "%s: tensor \"%.200s\" is not a LoRA factor of a linear layer", file->path,
                            file->tensors[i].name);
    ag__string list = {0};
    for (size_t i = 0; i < file->n_tensors; i++) {
        const char *name   = param_name(&file->tensors[i]);
        size_t      length = ag__module_length(name, AG__LORA_A);
        if (length) ag__string_printf(&list, "%s%.*s", list.length ? "," : "", (int)length, name);
    }
    AG__TRY(ag__string_finish(&list, targets));
    return **targets ? AG_OK : AG__FAIL(AG_ERR_FILE, "%s: holds no lora_A tensor", file->path);
}

ag_status ag__adapter_open(ag_model *model, const char *folder, ag__lora *lora, char **targets) {
    ag__folder_save_recover(folder);
    const ag__safetensors *file;
    char                  *config_path  = ag__format("%s/" AG__ADAPTER_CONFIG_FILE, folder);
    char                  *weights_path = ag__format("%s/" AG__ADAPTER_WEIGHTS_FILE, folder);
    ag_status              status =
        config_path && weights_path ? read_config(config_path, lora, &model->lora_alpha) : AG__NO_MEMORY();
    *targets = NULL;
    if (status == AG_OK) status = ag__model_open_file(model, weights_path, &file);
    if (status == AG_OK) status = list_targets(file, targets);
    lora->targets = *targets;
    free(config_path);
    free(weights_path);
    return status;
}

ag_status ag__adapter_map(ag_model *model) {
    const ag__safetensors *file = &model->files.items[model->files.count - 1];
    for (size_t i = 0; i < file->n_tensors; i++) {
        ag__param *param = ag__graph_param(model->graph, param_name(&file->tensors[i]));
        if (!param)
            return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%.200s\" has no place in this model", file->path,
                            file->tensors[i].name);
        AG__TRY(ag__param_map(param, file, file->tensors[i].name));
    }
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (param->is_adapter && !param->data)
            return AG__FAIL(AG_ERR_FILE, "%s: tensor \"" AG__PEFT_PREFIX "%s\" is missing", file->path,
                            param->name);
    }
    return AG_OK;
}

/* ---- Writing ---- */

/* The modules called `leaf` (such as ".q_proj") that have a parameter `suffix`, before index `end`. */
static size_t count_modules(const ag__graph *graph, size_t end, const char *leaf, size_t leaf_length,
                            const char *suffix) {
    size_t count = 0;
    for (size_t i = 0; i < end; i++) {
        const char *name   = graph->params.items[i].name;
        size_t      length = ag__module_length(name, suffix);
        count += length >= leaf_length && memcmp(name + length - leaf_length, leaf, leaf_length) == 0;
    }
    return count;
}

/* Lists a module as "q_proj", once, if all of that name are adapted; otherwise by its whole name. */
static ag_status add_target(const ag__graph *graph, size_t index, cJSON *targets) {
    const char *name = graph->params.items[index].name, *end = name + ag__module_length(name, AG__LORA_A);
    const char *leaf = end - 1;
    while (leaf > name && *leaf != '.')
        leaf--;
    size_t length = (size_t)(end - leaf), all = graph->params.count;
    if (*leaf == '.' && count_modules(graph, all, leaf, length, AG__LORA_A) ==
                            count_modules(graph, all, leaf, length, ".weight")) {
        if (count_modules(graph, index, leaf, length, AG__LORA_A)) return AG_OK;
        name = leaf + 1;
    }
    char *target = ag__format("%.*s", (int)(end - name), name);
    bool  added  = target && cJSON_AddItemToArray(targets, cJSON_CreateString(target));
    free(target);
    return added ? AG_OK : AG__NO_MEMORY();
}

ag_status ag__adapter_config(const ag_model *model, cJSON **out) {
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
    cJSON *targets = cJSON_CreateArray();
    AG__TRY(ag__json_set(config, "target_modules", targets));
    for (size_t i = 0; i < graph->params.count; i++)
        if (ag__module_length(graph->params.items[i].name, AG__LORA_A))
            AG__TRY(add_target(graph, i, targets));
    return AG_OK;
}
