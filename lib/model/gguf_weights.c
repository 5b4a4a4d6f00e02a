/* Gives a model's parameters their values from a GGUF file. */
#include "model/gguf_layout.h"
#include "model/weights.h"

#include <stdlib.h>

static ag_status refuse_type(const ag__gguf_tensor *tensor) {
    const char *name = ag__gguf_type_name(tensor->type_id);
    if (name)
        ag__set_error("the type %s", name);
    else
        ag__set_error("the unknown type %u", (unsigned)tensor->type_id);
    return AG__FAIL(
        AG_ERR_UNSUPPORTED,
        "tensor \"%.200s\" has %s, which is not supported. Use a Q4_0, Q4_K_M, Q5_K_M, Q6_K, Q8_0, "
        "F16 or BF16 file of this model",
        tensor->name, ag_last_error());
}

static ag_status check_tensor(const ag__param *param, size_t rows, const ag__gguf_tensor *tensor) {
    const size_t wanted[AG__GGUF_MAX_RANK] = {param->is_matrix ? param->cols : rows,
                                              param->is_matrix ? rows : 1, 1, 1};
    if (!tensor->type) return refuse_type(tensor);
    for (size_t axis = 0; axis < AG__GGUF_MAX_RANK; axis++) {
        size_t length = axis < tensor->rank ? tensor->shape[axis] : 1;
        if (length != wanted[axis])
            return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" has %zu values on axis %zu, but %s needs %zu",
                            tensor->name, length, axis, param->name, wanted[axis]);
    }
    return AG_OK;
}

/* A row is whole blocks, so putting the rows back in order loses nothing. */
static ag_status copy_rows(ag__param *param, const ag__gguf_place *place, const char *stored) {
    size_t row_bytes = ag__param_bytes(param, param->cols);
    char  *rows      = ag__pages_alloc(param->rows * row_bytes);
    if (!rows) return AG__NO_MEMORY();
    for (size_t row = 0; row < param->rows; row++)
        memcpy(rows + ag__gguf_param_row(place, row) * row_bytes, stored + row * row_bytes, row_bytes);
    ag__mapped_pages_release(stored, param->rows * row_bytes);
    param->data = rows;
    return AG_OK;
}

static ag_status convert_to_fp32(ag__param *param, const ag__gguf_place *place, const void *stored) {
    size_t count  = ag__param_size(param);
    float *values = malloc(count * sizeof *values);
    param->data   = values ? ag__pages_alloc(count * sizeof *values) : NULL;
    if (param->data) {
        if (param->format == AG__DENSE)
            ag__dtype_convert(values, AG__F32, stored, param->dtype, count);
        else
            ag__dequantize(values, stored, param->format, count);
        ag__gguf_convert_rows(place, false, values, param->rows, param->cols, param->data);
    }
    param->format = AG__DENSE;
    param->dtype  = AG__F32;
    free(values);
    return param->data ? AG_OK : AG__NO_MEMORY();
}

/* A parameter that the file holds as it is stays in the file. */
static ag_status map_param(ag__param *param, const ag__gguf_place *place, const ag__gguf_tensor *tensor) {
    bool is_fused = strcmp(tensor->name, place->name) != 0;
    AG__TRY(check_tensor(param, is_fused ? place->fused_rows : param->rows, tensor));
    size_t skipped = is_fused ? place->first_fused_row * param->cols : 0;
    if (!param->is_matrix && tensor->type->format != AG__DENSE)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "tensor \"%s\" is a vector, so it must not be quantized",
                        tensor->name);
    if (place->head_rows && param->rows % place->head_rows)
        return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" is not a whole number of heads", tensor->name);
    if (is_fused && place->first_fused_row + param->rows > place->fused_rows)
        return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" has too few rows for %s", tensor->name, param->name);
    param->dtype         = tensor->type->dtype;
    param->format        = tensor->type->format;
    const char *stored   = (const char *)tensor->data + ag__param_bytes(param, skipped);
    bool        converts = place->offset != 0 || place->factor != 1;
    param->needs_check   = converts || place->head_rows;
    if (converts) return convert_to_fp32(param, place, stored);
    if (place->head_rows) return copy_rows(param, place, stored);
    param->data      = (void *)stored;
    param->is_mapped = true;
    return AG_OK;
}

static ag_status find_tensor(const ag__gguf_layout *layout, const ag__gguf *file, const char *param_name,
                             ag__gguf_place *place, const ag__gguf_tensor **tensor) {
    AG__TRY(ag__gguf_place_of(layout, param_name, place));
    *tensor = ag__gguf_find_tensor(file, place->name);
    if (!*tensor && place->fused_rows) *tensor = ag__gguf_find_tensor(file, place->fused_name);
    return *tensor ? AG_OK : AG__FAIL(AG_ERR_FILE, "tensor \"%s\" is missing", place->name);
}

ag_status ag__gguf_map_params(const ag__gguf_layout *layout, const ag__gguf *file, ag_model *model) {
    ag__graph *graph = model->graph;
    for (ag__param *param = graph->params.items; param < graph->params.items + graph->params.count; param++) {
        ag__gguf_place         place;
        const ag__gguf_tensor *tensor;
        if (param->is_adapter) continue;
        AG__TRY(find_tensor(layout, file, param->name, &place, &tensor));
        AG__TRY(map_param(param, &place, tensor));
    }
    ag__runtime_weights_changed(model->runtime);
    return AG_OK;
}

/* ---- Loading a model ---- */

/* The config has taken in RoPE's factors, and a head that is a copy of the embedding. */
static bool is_in_config(const ag__config *config, const char *name) {
    return strcmp(name, AG__GGUF_ROPE_FACTORS) == 0 || strcmp(name, AG__GGUF_ROPE_SHORT_FACTORS) == 0 ||
           strcmp(name, AG__GGUF_ROPE_LONG_FACTORS) == 0 ||
           (config->is_tied && strcmp(name, AG__GGUF_HEAD) == 0);
}

static ag_status map_stored_params(ag_model *model, const ag__gguf_layout *layout, const ag__graph *graph,
                                   bool *is_used, ag__dropped_tensors *dropped) {
    const ag__gguf *file = &model->gguf;
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param       *stored = &graph->params.items[i];
        ag__gguf_place         place;
        const ag__gguf_tensor *tensor;
        if (stored->is_adapter) continue;
        AG__TRY(find_tensor(layout, file, stored->name, &place, &tensor));
        is_used[tensor - file->tensors] = true;
        ag__param *param                = ag__graph_param(model->graph, stored->name);
        if (param)
            AG__TRY(map_param(param, &place, tensor));
        else if (dropped->count++ == 0)
            dropped->first = tensor->name;
    }
    for (size_t i = 0; i < file->n_tensors; i++)
        if (!is_used[i] && !is_in_config(layout->config, file->tensors[i].name))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "tensor \"%.200s\" has no place in a %s model",
                            file->tensors[i].name, layout->config->family.model_type);
    return AG_OK;
}

ag_status ag__model_map_gguf(ag_model *model, const ag__config *stored_config,
                             const ag__graph *stored_graph) {
    ag__gguf_layout     layout;
    ag__dropped_tensors dropped = {0};
    ag_status           status  = ag__gguf_layout_read(stored_config, &layout);
    bool               *is_used = calloc(model->gguf.n_tensors + 1, sizeof *is_used);
    if (status == AG_OK && !is_used) status = AG__NO_MEMORY();
    if (status == AG_OK)
        status =
            map_stored_params(model, &layout, stored_graph ? stored_graph : model->graph, is_used, &dropped);
    free(is_used);
    cJSON_Delete(layout.json);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", model->gguf.path);
    return ag__model_end_mapping(model, stored_graph, dropped);
}
