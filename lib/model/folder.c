/* Maps a model's parameters from a Hugging Face folder: one safetensors file, or shards and their index.
 * Every parameter must be there and every tensor must have a use, or the config describes another model. */
#include "model/weights.h"

#include <stdlib.h>
#include <string.h>

#define INDEX_FILE AG__WEIGHTS_FILE ".index.json"
#define EMBEDDING "model.embed_tokens.weight"
#define HEAD "lm_head.weight"

enum { INDEX_LIMIT_BYTES = 16 << 20, MOST_SHARDS = 4096, COMPARE_PIECE_VALUES = 1 << 20 };

typedef struct loader {
    ag_model *model;
    ag__param spare_head; /* a head that is stored although it is tied */
} loader;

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

static ag_status map_tensor(loader *load, const ag__safetensors *file, const char *name) {
    const ag__graph *graph = load->model->graph;
    if (ag__module_length(name, ".rotary_emb.inv_freq")) return AG_OK; /* older files keep this buffer */
    ag__param *param = ag__graph_param(graph, name);
    if (param && !param->is_adapter) return ag__param_map(param, file, name);
    const ag__param *embedding = ag__graph_param(graph, EMBEDDING);
    if (!embedding || !load->model->config.is_tied || strcmp(name, HEAD) != 0)
        return AG__FAIL(AG_ERR_FILE,
                        "%s: tensor \"%.200s\" has no place in the model that config.json describes",
                        file->path, name);
    load->spare_head = *embedding;
    return ag__param_map(&load->spare_head, file, name);
}

static ag_status map_single_file(loader *load, const char *path) {
    const ag__safetensors *file;
    AG__TRY(ag__model_open_file(load->model, path, &file));
    for (size_t i = 0; i < file->n_tensors; i++)
        AG__TRY(map_tensor(load, file, file->tensors[i].name));
    return AG_OK;
}

static ag_status map_index_entry(loader *load, const char *index_path, const cJSON *entry) {
    const char *shard = cJSON_GetStringValue(entry);
    if (!shard || strchr(shard, '/'))
        return AG__FAIL(AG_ERR_FILE, "%s: \"%.200s\" must map to the name of a file in the same folder",
                        index_path, entry->string);
    char *path = ag__format("%s/%s", load->model->folder, shard);
    if (!path) return AG__NO_MEMORY();
    const ag__safetensors *file;
    ag_status              status = ag__model_open_file(load->model, path, &file);
    free(path);
    return status == AG_OK ? map_tensor(load, file, entry->string) : status;
}

static ag_status map_shards(loader *load, const char *index_path) {
    cJSON *index;
    AG__TRY(ag__json_read(index_path, INDEX_LIMIT_BYTES, &index));
    const cJSON *map = ag__json_get(index, "weight_map"), *entry;
    ag_status    status =
        cJSON_IsObject(map) ? AG_OK : AG__FAIL(AG_ERR_FILE, "%s: \"weight_map\" is missing", index_path);
    cJSON_ArrayForEach (entry, map) {
        if (status == AG_OK) status = map_index_entry(load, index_path, entry);
    }
    cJSON_Delete(index);
    return status;
}

static bool same_mapped_values(const ag__param *a, const ag__param *b) {
    size_t count = ag__param_size(a), item_bytes = ag__dtype_bytes(a->dtype);
    bool   same = a->dtype == b->dtype;
    for (size_t done = 0; same && done < count; done += COMPARE_PIECE_VALUES) {
        size_t      size_bytes = ag__min(count - done, COMPARE_PIECE_VALUES) * item_bytes;
        const char *left       = (const char *)a->data + done * item_bytes;
        const char *right      = (const char *)b->data + done * item_bytes;
        same                   = memcmp(left, right, size_bytes) == 0;
        ag__mapped_pages_release(left, size_bytes);
        ag__mapped_pages_release(right, size_bytes);
    }
    return same;
}

static void settle_tied_head(const loader *load, const char *path) {
    ag__param *embedding = ag__graph_param(load->model->graph, EMBEDDING);
    if (!embedding->data)
        *embedding = load->spare_head;
    else if (!same_mapped_values(embedding, &load->spare_head))
        ag__notice(&load->model->device->log,
                   "%s: " HEAD
                   " differs from the embedding, and is ignored because of \"tie_word_embeddings\"",
                   path);
}

static ag_status map_from(ag_model *model, const char *single_path, const char *index_path) {
    bool        is_single = ag__is_file(single_path) || !ag__is_file(index_path);
    const char *path      = is_single ? single_path : index_path;
    loader      load      = {.model = model};
    if (!ag__is_file(path))
        return AG__FAIL(AG_ERR_FILE,
                        "%s: no " AG__WEIGHTS_FILE " or " INDEX_FILE
                        "; weights in .bin or .gguf files are not read",
                        model->folder);
    AG__TRY(is_single ? map_single_file(&load, path) : map_shards(&load, path));
    if (load.spare_head.data) settle_tied_head(&load, path);
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (param->data || param->is_adapter) continue;
        return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%s\" is missing%s", path, param->name,
                        strcmp(param->name, HEAD) == 0 ? ", and \"tie_word_embeddings\" is not set" : "");
    }
    return AG_OK;
}

ag_status ag__model_map_folder(ag_model *model) {
    char     *single_path = ag__format("%s/" AG__WEIGHTS_FILE, model->folder);
    char     *index_path  = ag__format("%s/" INDEX_FILE, model->folder);
    ag_status status = single_path && index_path ? map_from(model, single_path, index_path) : AG__NO_MEMORY();
    free(single_path);
    free(index_path);
    return status;
}
