#include "train/checkpoint.h"

#include "base/json.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>

/* Keys of config.json that tools add and rewrite, and that training does not depend on. */
static const char *const incidental_keys[] = {"_name_or_path",
                                              "architectures",
                                              "bos_token_id",
                                              "dtype",
                                              "eos_token_id",
                                              "pad_token_id",
                                              "torch_dtype",
                                              "use_cache",
                                              "max_position_embeddings",
                                              "transformers_version"};

/* A rule's packed bits are stored end to end, as a vector of 32-bit words. */
static bool add_state(ag__checkpoint_tensors *tensors, ag__stored_tensor tensor, const char *prefix,
                      size_t item_bytes, const void *data) {
    size_t name_bytes = strlen(prefix) + strlen(tensor.name) + 1;
    char  *name       = ag__arena_alloc(&tensors->arena, name_bytes, 1);
    if (!name) return false;
    snprintf(name, name_bytes, "%s%s", prefix, tensor.name);
    size_t n_words = ag__ceil_div(ag__stored_tensor_count(&tensor) * item_bytes, sizeof(int32_t));
    if (item_bytes == sizeof(float))
        tensor.dtype = AG__F32;
    else
        tensor = (ag__stored_tensor){.dtype = AG__I32, .rank = 1, .shape = {n_words}};
    tensor.name                      = name;
    tensor.data                      = data;
    tensors->items[tensors->count++] = tensor;
    return true;
}

static bool add_param(ag__checkpoint_tensors *tensors, const ag_trainer *trainer, size_t index,
                      const ag__safetensors *file) {
    const ag__param          *param  = &trainer->model->graph->params.items[index];
    const ag__stored_tensor  *stored = file ? ag__safetensors_find(file, param->name) : NULL;
    const ag__optimizer_rule *rule   = stored ? ag__adamw_rule(stored->dtype) : NULL;
    if (!rule) rule = ag__optimizer_rule_of(trainer->optimizer, index);
    ag__stored_tensor weights        = {.name  = param->name,
                                        .dtype = rule->weight_dtype,
                                        .rank  = param->is_matrix ? 2 : 1,
                                        .shape = {param->rows, param->cols},
                                        .data  = file ? NULL : param->data};
    tensors->items[tensors->count++] = weights;
    for (size_t i = 0; i < rule->n_states; i++)
        if (!add_state(tensors, weights, rule->states[i].prefix, rule->states[i].item_bytes,
                       file ? NULL : ag__optimizer_state(trainer->optimizer, index, i)))
            return false;
    return true;
}

static ag_status list(const ag_trainer *trainer, const ag__safetensors *file,
                      ag__checkpoint_tensors *tensors) {
    const ag__graph *graph = trainer->model->graph;
    *tensors               = (ag__checkpoint_tensors){0};
    AG__TRY(ag__runtime_finish_update(trainer->model->runtime));
    tensors->items =
        ag__arena_alloc(&tensors->arena, (1 + AG__MAX_STATES) * graph->params.count, sizeof *tensors->items);
    if (!tensors->items) return AG__NO_MEMORY();
    for (size_t i = 0; i < graph->params.count; i++) {
        if (!graph->params.items[i].trainable || add_param(tensors, trainer, i, file)) continue;
        ag__arena_free(&tensors->arena);
        return AG__NO_MEMORY();
    }
    return AG_OK;
}

ag_status ag__checkpoint_list(const ag_trainer *trainer, ag__checkpoint_tensors *tensors) {
    return list(trainer, NULL, tensors);
}

ag_status ag__checkpoint_list_stored(const ag_trainer *trainer, const ag__safetensors *file,
                                     ag__checkpoint_tensors *tensors) {
    return list(trainer, file, tensors);
}

bool ag__checkpoint_is_lean(const ag__stored_tensor *tensors, size_t n_tensors) {
    for (size_t i = 0; i < n_tensors; i++)
        if (tensors[i].dtype != AG__F32) return true;
    return false;
}

uint64_t ag__checkpoint_hash_name(const char *name) {
    return ag__hash_bytes(0, name, strlen(name));
}

uint64_t ag__checkpoint_hash_entry(const char *key, const char *value) {
    return ag__hash_bytes(ag__checkpoint_hash_name(key), value, strlen(value));
}

uint64_t ag__checkpoint_hash_shapes(const ag__stored_tensor *tensors, size_t n_tensors) {
    uint64_t sum = 0;
    for (size_t i = 0; i < n_tensors; i++) {
        uint64_t hash = ag__checkpoint_hash_name(tensors[i].name);
        for (size_t axis = 0; axis < tensors[i].rank; axis++)
            hash = ag__hash_word(hash, tensors[i].shape[axis]);
        sum += hash;
    }
    return sum;
}

ag__checksum_text ag__checkpoint_checksum_text(uint64_t checksum) {
    ag__checksum_text text;
    snprintf(text.digits, sizeof text.digits, "%016" PRIx64, checksum);
    return text;
}

/* Frozen weights are not stored. The first values of each tell one base model from another, whatever
 * type they are stored in, without reading gigabytes at every save. */
static uint64_t hash_frozen_weights(const ag__graph *graph) {
    uint64_t sum = 0;
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param = &graph->params.items[i];
        if (param->trainable) continue;
        float  values[256];
        size_t count = ag__min(ag__param_size(param), AG__COUNT(values));
        ag__param_values(param, 0, count, values);
        sum += ag__hash_bytes(ag__checkpoint_hash_name(param->name), values, count * sizeof *values);
    }
    return sum;
}

static ag_status add_adapter(const ag__graph *graph, cJSON *identity) {
    if (!graph->lora.rank) return AG_OK;
    double rank = (double)graph->lora.rank;
    AG__TRY(ag__json_set(identity, "lora_rank", cJSON_CreateNumber(rank)));
    AG__TRY(ag__json_set(identity, "lora_alpha", cJSON_CreateNumber(graph->lora.scale * rank)));
    return AG_OK;
}

static ag_status add_frozen_weights(const ag__graph *graph, cJSON *identity) {
    uint64_t hash = hash_frozen_weights(graph);
    if (!hash) return AG_OK; /* nothing is frozen */
    if (graph->quantize)
        AG__TRY(
            ag__json_set(identity, "--quantize", cJSON_CreateString(ag__block_format_name(graph->quantize))));
    return ag__json_set(identity, "frozen_weights",
                        cJSON_CreateString(ag__checkpoint_checksum_text(hash).digits));
}

ag_status ag__checkpoint_identity(const ag__graph *graph, cJSON **out) {
    *out = cJSON_Duplicate(graph->settings, true);
    if (!*out) return AG__NO_MEMORY();
    for (size_t i = 0; i < AG__COUNT(incidental_keys); i++)
        cJSON_DeleteItemFromObjectCaseSensitive(*out, incidental_keys[i]);
    ag_status status = add_adapter(graph, *out);
    if (status == AG_OK) status = add_frozen_weights(graph, *out);
    if (status != AG_OK) {
        cJSON_Delete(*out);
        *out = NULL;
    }
    return status;
}
