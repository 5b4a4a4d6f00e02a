/* An adapter's folder for mlx-lm, as model/adapter_mlx.c describes it. mlx-lm has one rank and one scale for
 * all modules. So a module of lower rank is padded with zeros, and one of another scale has that in its b. */
#include "export/saving.h"

#include <stdlib.h>

static size_t largest_rank(const ag__graph *graph) {
    size_t rank = 0;
    for (const ag__param *param = graph->params.items; param < graph->params.items + graph->params.count;
         param++)
        if (ag__module_length(param->name, AG__LORA_B) || ag__module_length(param->name, AG__EMBEDDING_B))
            rank = ag__max(rank, param->cols);
    return rank;
}

static double common_scale(const ag__graph *graph) {
    return graph->lora.scale != 0 ? graph->lora.scale : 1;
}

/* mlx-lm's name for the module of an A, then `suffix`. It is freed with free(). */
static char *name_in_mlx(const ag__graph *graph, const ag__param *a, const char *suffix) {
    const char *embedding = graph->params.items[0].name;
    size_t      length = ag__lora_module_length(a->name), trunk = strcspn(embedding, ".");
    if (strncmp(a->name, embedding, trunk + 1) != 0)
        return ag__format("%.*s%s", (int)length, a->name, suffix);
    return ag__format("model%.*s%s", (int)(length - trunk), a->name + trunk, suffix);
}

static ag_status check_fit(const ag_model *model) {
    const ag__graph *graph = model->graph;
    const char      *fault = model->config.has_custom_graph ? "custom nodes"
                             : ag__merge_unties(model)
                                 ? "an adapter on the embedding or the head of a model that ties them"
                             : graph->lora.n_copies ? "PEFT's \"modules_to_save\""
                                                    : NULL;
    if (!fault) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "mlx-lm's adapters cannot hold %s%s", fault,
                    model->config.has_custom_graph ? ""
                                                   : ": export the merged model, which mlx-lm loads too");
}

static ag_status make_config(const ag__saving *saving, cJSON **out) {
    const ag_model  *model  = saving->model;
    const ag__graph *graph  = model->graph;
    cJSON           *config = *out = cJSON_CreateObject(), *settings, *keys;
    if (!config) return AG__NO_MEMORY();
    AG__TRY(check_fit(model));
    AG__TRY(ag__json_set(config, "fine_tune_type", cJSON_CreateString("lora")));
    AG__TRY(ag__json_set(config, "model",
                         model->folder ? cJSON_CreateString(model->folder) : cJSON_CreateNull()));
    AG__TRY(ag__json_set(config, "num_layers", cJSON_CreateNumber((double)model->config.n_layers)));
    AG__TRY(ag__json_set(config, "lora_parameters", settings = cJSON_CreateObject()));
    AG__TRY(ag__json_set(settings, "rank", cJSON_CreateNumber((double)largest_rank(graph))));
    AG__TRY(ag__json_set(settings, "scale", ag__json_float(common_scale(graph))));
    AG__TRY(ag__json_set(settings, "dropout", ag__json_float(0)));
    AG__TRY(ag__json_set(settings, "keys", keys = cJSON_CreateArray()));
    for (const ag__param *a = graph->params.items; a < graph->params.items + graph->params.count; a++) {
        if (!ag__lora_module_length(a->name)) continue;
        char *module = name_in_mlx(graph, a, "");
        bool  added  = module && cJSON_AddItemToArray(keys, cJSON_CreateString(module));
        free(module);
        if (!added) return AG__NO_MEMORY();
    }
    return AG_OK;
}

static ag_status describe(ag__saving *saving, const ag__param *a, const char *suffix, size_t rows,
                          size_t cols, ag__stored_tensor *out) {
    char *name = name_in_mlx(saving->model->graph, a, suffix);
    *out       = (ag__stored_tensor){name ? ag__arena_string(&saving->files.arena, name, strlen(name)) : NULL,
                               saving->dtype, 2, .shape= {rows, cols}};
    free(name);
    return out->name ? AG_OK : AG__NO_MEMORY();
}

/* Writes the parameter, or its transpose, times `factor` into the top left corner of a tensor of zeros. */
static ag_status write_padded(ag__saving *saving, const ag__param *param, bool transposes, double factor,
                              const ag__stored_tensor *tensor) {
    size_t    rows = transposes ? param->cols : param->rows, cols = transposes ? param->rows : param->cols;
    float    *values = NULL, *padded = calloc(ag__stored_tensor_count(tensor), sizeof *padded);
    ag_status status = padded ? ag__read_matrix(saving->model, param, transposes, &values) : AG__NO_MEMORY();
    for (size_t row = 0; row < rows && status == AG_OK; row++)
        for (size_t col = 0; col < cols; col++)
            padded[row * tensor->shape[1] + col] = (float)(factor * values[row * cols + col]);
    if (status == AG_OK)
        status =
            ag__saving_append(saving, param->name, saving->dtype, padded, ag__stored_tensor_count(tensor));
    free(values);
    free(padded);
    return status;
}

/* Each B is declared right after its A. */
static ag_status write_weights(ag__saving *saving, const char *path) {
    const ag__graph   *graph = saving->model->graph;
    const ag__param   *end   = graph->params.items + graph->params.count;
    size_t             rank = largest_rank(graph), count = 0;
    ag__stored_tensor *tensors = ag__arena_alloc(&saving->files.arena, graph->params.count, sizeof *tensors);
    if (!tensors) return AG__NO_MEMORY();
    for (const ag__param *a = graph->params.items; a < end; a++) {
        if (!ag__lora_module_length(a->name)) continue;
        size_t n_inputs = ag__module_length(a->name, AG__LORA_A) ? a->cols : a->rows;
        AG__TRY(describe(saving, a, ".lora_a", n_inputs, rank, &tensors[count++]));
        AG__TRY(describe(saving, a, ".lora_b", rank, a[1].rows, &tensors[count++]));
    }
    AG__TRY(ag__saving_begin_adapter(saving, path, tensors, count, "mlx"));
    for (const ag__param *a = graph->params.items; a < end; a++) {
        if (!ag__lora_module_length(a->name)) continue;
        AG__TRY(write_padded(saving, a, ag__module_length(a->name, AG__LORA_A), 1, tensors++));
        AG__TRY(write_padded(saving, a + 1, true, a->lora_scale / common_scale(graph), tensors++));
    }
    return ag__writer_commit(&saving->writer);
}

const ag__folder_format ag__mlx_format = {AG__ADAPTER_CONFIG_FILE, AG__MLX_WEIGHTS_FILE, true, make_config,
                                          write_weights};
