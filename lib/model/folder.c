/* Maps a model's parameters from a Hugging Face folder: one safetensors file, or shards and their index.
 * Every parameter must be there and every tensor must have a use, or the config describes another model. */
#include "model/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INDEX_FILE AG__WEIGHTS_FILE ".index.json"
#define HEAD "lm_head.weight"
#define MLX_PREFIX "model."               /* which mlx-lm puts in place of a family's optional prefix */
#define OLD_BUFFER ".rotary_emb.inv_freq" /* which older files keep */

enum {
    INDEX_LIMIT_BYTES    = 16 << 20,
    MOST_SHARDS          = 4096,
    COMPARE_CHUNK_VALUES = 2048,
    RELEASE_VALUES       = 1 << 20,
    NAME_BYTES           = 512
};

/* ---- Listing the tensors ---- */

ag_status ag__model_open_file(ag_model *model, const char *path, const ag__safetensors **file) {
    for (size_t i = 0; i < model->files.count; i++) {
        *file = &model->files.items[i];
        if (strcmp((*file)->path, path) == 0) return AG_OK;
    }
    if (model->files.count == MOST_SHARDS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: more shards than the limit of %d", path, MOST_SHARDS);
    ag__safetensors *opened = AG__PUSH(&model->files);
    if (!opened) return AG__NO_MEMORY();
    *file            = opened;
    ag_status status = ag__safetensors_open(path, opened);
    if (status != AG_OK) model->files.count--;
    return status;
}

static ag_status add_tensor(ag__folder_tensors *tensors, size_t file, const ag__stored_tensor *tensor) {
    ag__folder_tensor *slot = AG__PUSH(tensors);
    if (!slot) return AG__NO_MEMORY();
    *slot = (ag__folder_tensor){file, tensor};
    return AG_OK;
}

static ag_status list_single_file(ag_model *model, const char *path, ag__folder_tensors *tensors) {
    const ag__safetensors *file;
    AG__TRY(ag__model_open_file(model, path, &file));
    for (size_t i = 0; i < file->n_tensors; i++)
        AG__TRY(add_tensor(tensors, (size_t)(file - model->files.items), &file->tensors[i]));
    return AG_OK;
}

static ag_status list_index_entry(ag_model *model, const char *index_path, const cJSON *entry,
                                  ag__folder_tensors *tensors) {
    const char *shard = cJSON_GetStringValue(entry);
    if (!shard || strchr(shard, '/'))
        return AG__FAIL(AG_ERR_FILE, "%s: \"%.200s\" must map to the name of a file in the same folder",
                        index_path, entry->string);
    char *path = ag__format("%s/%s", model->folder, shard);
    if (!path) return AG__NO_MEMORY();
    const ag__safetensors *file;
    ag_status              status = ag__model_open_file(model, path, &file);
    free(path);
    AG__TRY(status);
    const ag__stored_tensor *tensor = ag__safetensors_find(file, entry->string);
    if (tensor) return add_tensor(tensors, (size_t)(file - model->files.items), tensor);
    if (ag__module_length(entry->string, OLD_BUFFER)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%.200s\" is missing", file->path, entry->string);
}

static ag_status list_shards(ag_model *model, const char *index_path, ag__folder_tensors *tensors) {
    cJSON *index;
    AG__TRY(ag__json_read(index_path, INDEX_LIMIT_BYTES, &index));
    const cJSON *map = ag__json_get(index, "weight_map"), *entry;
    ag_status    status =
        cJSON_IsObject(map) ? AG_OK : AG__FAIL(AG_ERR_FILE, "%s: \"weight_map\" is missing", index_path);
    cJSON_ArrayForEach (entry, map) {
        if (status == AG_OK) status = list_index_entry(model, index_path, entry, tensors);
    }
    cJSON_Delete(index);
    return status;
}

static ag_status list_tensors(ag_model *model, const char *single_path, const char *index_path,
                              ag__folder_tensors *tensors) {
    if (ag__is_file(single_path)) return list_single_file(model, single_path, tensors);
    if (ag__is_file(index_path)) return list_shards(model, index_path, tensors);
    return AG__FAIL(AG_ERR_FILE,
                    "%s: no " AG__WEIGHTS_FILE " or " INDEX_FILE "; weights in .bin files are not read",
                    model->folder);
}

/* ---- A tied head ---- */

static void embedding_name(const ag_model *model, char name[NAME_BYTES]) {
    snprintf(name, NAME_BYTES, "%s.weight", model->config.family.embedding_name);
}

/* The tensor for a parameter, under its whole name or without the family's optional prefix; or NULL. */
static const ag__stored_tensor *find_tensor(const ag_model *model, const ag__folder_tensors *tensors,
                                            const char *name) {
    const char *prefix = model->config.family.optional_prefix;
    const char *short_name =
        prefix && strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : name;
    for (size_t i = 0; i < tensors->count; i++) {
        const ag__stored_tensor *tensor = tensors->items[i].tensor;
        if (strcmp(tensor->name, name) == 0 || strcmp(tensor->name, short_name) == 0) return tensor;
    }
    return NULL;
}

static bool have_equal_values(const ag__stored_tensor *a, const ag__stored_tensor *b) {
    size_t count = ag__stored_tensor_count(a);
    bool   equal = !a->foreign_dtype && !b->foreign_dtype && count == ag__stored_tensor_count(b);
    for (size_t done = 0; equal && done < count; done += COMPARE_CHUNK_VALUES) {
        uint32_t bits[2][COMPARE_CHUNK_VALUES]; /* of floats */
        size_t   n = ag__min(count - done, COMPARE_CHUNK_VALUES);
        for (size_t side = 0; side < 2; side++) {
            const ag__stored_tensor *tensor     = side ? b : a;
            size_t                   item_bytes = ag__dtype_bytes(tensor->dtype);
            const char              *from       = (const char *)tensor->data + done * item_bytes;
            ag__dtype_convert(bits[side], AG__F32, from, tensor->dtype, n);
            if ((done + n) % RELEASE_VALUES == 0)
                ag__mapped_pages_release(from - (RELEASE_VALUES - n) * item_bytes,
                                         RELEASE_VALUES * item_bytes);
        }
        equal = memcmp(bits[0], bits[1], n * sizeof bits[0][0]) == 0;
    }
    return equal;
}

/* The tensor NAME.`end`, for a tensor NAME.weight; or NULL. */
static const ag__stored_tensor *find_companion(const ag_model *model, const ag__folder_tensors *tensors,
                                               const ag__stored_tensor *weight, const char *end) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s.%s", (int)ag__module_length(weight->name, ".weight"), weight->name,
             end);
    return find_tensor(model, tensors, name);
}

static ag__mlx_matrix find_mlx_matrix(const ag_model *model, const ag__folder_tensors *tensors,
                                      const ag__stored_tensor *weight) {
    return (ag__mlx_matrix){weight, find_companion(model, tensors, weight, "scales"),
                            find_companion(model, tensors, weight, "biases")};
}

static bool are_equal_mlx_matrices(ag__mlx_matrix a, ag__mlx_matrix b) {
    size_t count = ag__stored_tensor_count(a.integers);
    return ag__mlx_is_packed(a.integers) && ag__mlx_is_packed(b.integers) && a.scales && a.biases &&
           b.scales && b.biases && have_equal_values(a.scales, b.scales) &&
           have_equal_values(a.biases, b.biases) && count == ag__stored_tensor_count(b.integers) &&
           memcmp(a.integers->data, b.integers->data, count * sizeof(uint32_t)) == 0;
}

/* As in transformers, the tensors outweigh the flag. */
static ag_status untie_stored_head(ag_model *model, const ag__folder_tensors *tensors) {
    char name[NAME_BYTES];
    embedding_name(model, name);
    const ag__stored_tensor *head      = find_tensor(model, tensors, HEAD),
                            *embedding = find_tensor(model, tensors, name);
    if (!model->config.is_tied || !head || !embedding || have_equal_values(head, embedding)) return AG_OK;
    if (are_equal_mlx_matrices(find_mlx_matrix(model, tensors, head),
                               find_mlx_matrix(model, tensors, embedding)))
        return AG_OK;
    ag__notice(&model->device->log,
               "%s: " HEAD
               " differs from the embedding, so it is used although \"tie_word_embeddings\" is set",
               model->folder);
    model->was_untied = true;
    return ag__config_untie(&model->config);
}

ag_status ag__model_open_folder(ag_model *model, ag__folder_tensors *tensors) {
    char     *single_path = ag__format("%s/" AG__WEIGHTS_FILE, model->folder);
    char     *index_path  = ag__format("%s/" INDEX_FILE, model->folder);
    ag_status status =
        single_path && index_path ? list_tensors(model, single_path, index_path, tensors) : AG__NO_MEMORY();
    free(single_path);
    free(index_path);
    return status == AG_OK ? untie_stored_head(model, tensors) : status;
}

/* ---- Mapping ---- */

static bool is_ignored(const ag_family *family, const char *name) {
    const char *list = family->ignored_tensors, *end;
    for (size_t length; list && ag__next_item(&list, &end, &length);)
        if (strlen(name) >= length && strncmp(name + strlen(name) - length, end, length) == 0) return true;
    return ag__module_length(name, OLD_BUFFER) > 0;
}

/* The parameter that a tensor stands for in a graph, or NULL. */
static ag__param *param_for(const ag_model *model, const ag__graph *graph, const char *name) {
    char       whole[NAME_BYTES];
    ag__param *param = ag__graph_param(graph, name);
    if (!param && model->config.family.optional_prefix) {
        bool has_other = model->is_from_mlx && strncmp(name, MLX_PREFIX, strlen(MLX_PREFIX)) == 0;
        snprintf(whole, sizeof whole, "%s%s", model->config.family.optional_prefix,
                 name + (has_other ? strlen(MLX_PREFIX) : 0));
        param = ag__graph_param(graph, whole);
    }
    if (!param && model->config.is_tied && strcmp(name, HEAD) == 0) { /* equal to the embedding, or alone */
        embedding_name(model, whole);
        param = ag__graph_param(graph, whole);
    }
    return param && !param->is_adapter ? param : NULL;
}

/* mlx-lm stores no matrix transposed. */
static ag_status map_from_mlx(const ag_model *model, const ag__folder_tensors *tensors,
                              const ag__safetensors *file, const ag__stored_tensor *tensor,
                              ag__param *param) {
    if (param->data) return AG_OK; /* a tied head, stored again */
    if (ag__mlx_is_packed(tensor)) {
        ag_status status = ag__mlx_load_matrix(param, find_mlx_matrix(model, tensors, tensor));
        return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s: tensor \"%s\"", file->path, tensor->name);
    }
    bool is_stored_transposed   = param->is_stored_transposed;
    param->is_stored_transposed = false;
    ag_status status            = ag__param_map(param, file, tensor->name);
    param->is_stored_transposed = is_stored_transposed;
    return status;
}

/* Whether these are the scales or biases of a quantized matrix, which is judged by its own name. */
static bool is_mlx_companion(const ag_model *model, const ag__folder_tensors *tensors, const char *name) {
    char   weight[NAME_BYTES];
    size_t length = ag__module_length(name, ".scales") + ag__module_length(name, ".biases");
    if (!model->is_from_mlx || !length) return false;
    snprintf(weight, sizeof weight, "%.*s.weight", (int)length, name);
    const ag__stored_tensor *tensor = find_tensor(model, tensors, weight);
    return tensor && ag__mlx_is_packed(tensor);
}

static ag_status map_tensors(ag_model *model, const ag__folder_tensors *tensors,
                             const ag__graph *stored_graph, ag__dropped_tensors *dropped) {
    for (size_t i = 0; i < tensors->count; i++) {
        const ag__safetensors   *file   = &model->files.items[tensors->items[i].file];
        const ag__stored_tensor *tensor = tensors->items[i].tensor;
        const char              *name   = tensor->name;
        ag__param               *param  = param_for(model, model->graph, name);
        if (param) {
            AG__TRY(model->is_from_mlx ? map_from_mlx(model, tensors, file, tensor, param)
                                       : ag__param_map(param, file, name));
        } else if (stored_graph && param_for(model, stored_graph, name)) {
            if (dropped->count++ == 0) dropped->first = name;
        } else if (!is_ignored(&model->config.family, name) && !is_mlx_companion(model, tensors, name)) {
            return AG__FAIL(AG_ERR_FILE,
                            "%s: tensor \"%.200s\" has no place in the model that config.json describes",
                            file->path, name);
        }
    }
    return AG_OK;
}

/* One line for each node that has new parameters. */
static ag_status list_new_params(const ag_model *model) {
    const ag__graph *graph = model->graph;
    for (size_t i = 0; i < graph->params.count;) {
        ag__string line = {0};
        for (size_t node = graph->params.items[i].node;
             i < graph->params.count && graph->params.items[i].node == node; i++) {
            const ag__param *param = &graph->params.items[i];
            if (!param->is_new) continue;
            ag__string_printf(&line, "%s%s [%zu", line.length ? ", " : "", param->name, param->rows);
            if (param->is_matrix) ag__string_printf(&line, ",%zu", param->cols);
            ag__string_printf(&line, "]%s",
                              param->init == AG__INIT_FILL && param->init_value == 0 ? " (zero)" : "");
        }
        if (line.data && !line.failed) ag__notice(&model->device->log, "new parameters: %s", line.data);
        free(line.data);
        if (line.failed) return AG__NO_MEMORY();
    }
    return AG_OK;
}

ag_status ag__model_map_folder(ag_model *model, const ag__folder_tensors *tensors,
                               const ag__graph *stored_graph) {
    ag__dropped_tensors dropped = {0};
    AG__TRY(map_tensors(model, tensors, stored_graph, &dropped));
    return ag__model_end_mapping(model, stored_graph, dropped);
}

ag_status ag__model_end_mapping(ag_model *model, const ag__graph *stored_graph, ag__dropped_tensors dropped) {
    if (dropped.count)
        ag__notice(&model->device->log, "%s: the new graph does not use %zu of its tensors, such as %s",
                   model->folder, dropped.count, dropped.first);
    for (size_t i = 0; i < model->graph->params.count; i++) {
        ag__param *param = &model->graph->params.items[i];
        if (param->data || param->source || param->is_adapter) continue;
        param->is_new = stored_graph && !ag__graph_param(stored_graph, param->name);
        if (!param->is_new)
            return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%s\" is missing%s", model->folder, param->name,
                            strcmp(param->name, HEAD) == 0 ? ", and \"tie_word_embeddings\" is not set" : "");
        if (model->graph->lora.rank)
            return AG__FAIL(
                AG_ERR_UNSUPPORTED,
                "%s is new, and a LoRA adapter has no place for it: train the new parameters first, then "
                "add LoRA to the saved model",
                param->name);
    }
    return list_new_params(model);
}
