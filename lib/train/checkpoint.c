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

static bool add_tensor(ag__checkpoint_tensors *tensors, const char *prefix, const ag__param *param,
                       ag__dtype dtype, const void *data) {
    size_t name_bytes = strlen(prefix) + strlen(param->name) + 1;
    char  *name       = ag__arena_alloc(&tensors->arena, name_bytes, 1);
    if (!name) return false;
    snprintf(name, name_bytes, "%s%s", prefix, param->name);
    tensors->items[tensors->count++] = (ag__stored_tensor){.name  = name,
                                                           .dtype = dtype,
                                                           .rank  = param->is_matrix ? 2 : 1,
                                                           .shape = {param->rows, param->cols},
                                                           .data  = data};
    return true;
}

ag_status ag__checkpoint_list(const ag_trainer *trainer, ag__checkpoint_tensors *tensors) {
    const ag__graph          *graph = trainer->model->graph;
    const ag__optimizer_rule *rule  = ag__trainer_rule(&trainer->options);
    *tensors                        = (ag__checkpoint_tensors){.per_param = 1 + rule->n_states};
    AG__TRY(ag__runtime_finish_update(trainer->model->runtime));
    tensors->items =
        ag__arena_alloc(&tensors->arena, tensors->per_param * graph->params.count, sizeof *tensors->items);
    if (!tensors->items) return AG__NO_MEMORY();
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param = &graph->params.items[i];
        if (!param->trainable) continue;
        bool has_memory = add_tensor(tensors, "", param, AG__F32, param->data);
        for (size_t state = 0; has_memory && state < rule->n_states; state++)
            has_memory = add_tensor(tensors, rule->states[state].prefix, param, rule->states[state].dtype,
                                    ag__optimizer_state(trainer->optimizer, i, state));
        if (!has_memory) {
            ag__arena_free(&tensors->arena);
            return AG__NO_MEMORY();
        }
    }
    return AG_OK;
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
        ag__dtype_convert(values, AG__F32, param->data, param->dtype, count);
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
