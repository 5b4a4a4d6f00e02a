/* Gives a model's parameters their values from a GGUF file. */
#include "model/gguf_layout.h"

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

static ag_status check_tensor(const ag__param *param, const ag__gguf_tensor *tensor) {
    const size_t wanted[AG__GGUF_MAX_RANK] = {param->is_matrix ? param->cols : param->rows,
                                              param->is_matrix ? param->rows : 1, 1, 1};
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
static ag_status copy_matrix(ag__param *param, const ag__gguf_place *place, const char *stored) {
    size_t row_bytes = ag__param_bytes(param, param->cols);
    char  *rows      = ag__pages_alloc(param->rows * row_bytes);
    if (!rows) return AG__NO_MEMORY();
    for (size_t row = 0; row < param->rows; row++)
        memcpy(rows + ag__gguf_param_row(place, row) * row_bytes, stored + row * row_bytes, row_bytes);
    if (ag_mapped_file_at(stored)) ag__mapped_pages_release(stored, param->rows * row_bytes);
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
    AG__TRY(check_tensor(param, tensor));
    param->dtype  = tensor->type->dtype;
    param->format = tensor->type->format;
    bool converts =
        place->offset != 0 || place->factor != 1 || (!param->is_matrix && param->format != AG__DENSE);
    param->needs_check = converts || place->head_rows;
    if (converts) return convert_to_fp32(param, place, tensor->data);
    if (place->head_rows) return copy_matrix(param, place, tensor->data);
    param->data      = (void *)tensor->data;
    param->is_mapped = true;
    return AG_OK;
}

ag_status ag__gguf_map_params(const ag__gguf_layout *layout, const ag__gguf *file, ag_model *model) {
    ag__graph *graph = model->graph;
    for (ag__param *param = graph->params.items; param < graph->params.items + graph->params.count; param++) {
        ag__gguf_place place;
        if (param->is_adapter) continue;
        AG__TRY(ag__gguf_place_of(layout, param->name, &place));
        const ag__gguf_tensor *tensor = ag__gguf_find_tensor(file, place.name);
        if (!tensor) return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" is missing", place.name);
        AG__TRY(map_param(param, &place, tensor));
    }
    ag__runtime_weights_changed(model->runtime);
    return AG_OK;
}
