/* The memory of a model's parameters. One starts with no values or in a mapped file, and gets memory of
 * its own only when it is drawn, trained, quantized or overwritten, or lies misaligned or transposed in the
 * file. */
#include "model/weights.h"

#include "cpu/cpu.h"
#include "model/quantize.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

/* Both are whole blocks. */
enum { COPY_CHUNK_VALUES = 1 << 20, PIECE_VALUES = 2048 };

ag__stored_tensor ag__param_layout(const ag__param *param) {
    ag__stored_tensor layout = {param->name, AG__F32, param->is_matrix ? 2 : 1,
                                .shape = {param->rows, param->cols}};
    if (param->is_stored_transposed) layout.shape[0] = param->cols, layout.shape[1] = param->rows;
    return layout;
}

ag_status ag__param_map(ag__param *param, const ag__safetensors *file, const char *name) {
    const ag__stored_tensor layout = ag__param_layout(param), *tensor;
    AG__TRY(ag__safetensors_expect(file, name, layout.rank, layout.shape, &tensor));
    param->dtype = tensor->dtype;
    if (param->is_stored_transposed) {
        param->source = tensor->data;
    } else {
        param->data      = (void *)tensor->data;
        param->is_mapped = true;
    }
    return AG_OK;
}

/* A few stored rows at a time, so that each cache line of the result is filled at once. */
static void transpose_from_file(const ag__param *param, void *to, ag__dtype dtype) {
    enum { TILE = 32 };
    for (size_t first = 0; first < param->cols; first += TILE)
        for (size_t row = 0; row < param->rows; row++)
            for (size_t col = first; col < ag__min(first + TILE, param->cols); col++)
                ag__dtype_set(to, dtype, row * param->cols + col,
                              ag__dtype_get(param->source, param->dtype, col * param->rows + row));
    ag__mapped_pages_release(param->source, ag__param_size(param) * ag__dtype_bytes(param->dtype));
}

static ag_status allocate_as(const ag__param *param, ag__block_format format, ag__dtype dtype,
                             void **memory) {
    size_t size_bytes = ag__stored_bytes(format, dtype, ag__param_size(param));
    *memory           = ag__pages_alloc(size_bytes);
    if (*memory) return AG_OK;
    return AG__FAIL(AG_ERR_MEMORY, "out of memory: %s needs %zu MB", param->name, size_bytes >> 20);
}

static ag_status allocate(const ag__param *param, ag__dtype dtype, void **memory) {
    return allocate_as(param, AG__DENSE, dtype, memory);
}

ag_status ag__param_realize(ag__param *param, uint64_t seed) {
    if (param->data) return AG_OK;
    if (param->source) {
        AG__TRY(allocate(param, param->dtype, &param->data));
        transpose_from_file(param, param->data, param->dtype);
        return AG_OK;
    }
    void *drawn;
    AG__TRY(allocate(param, AG__F32, &drawn));
    ag__param_draw(param, seed, drawn);
    if (param->dtype == AG__F32) {
        param->data = drawn;
        return AG_OK;
    }
    ag_status status = allocate(param, param->dtype, &param->data);
    if (status == AG_OK) ag__dtype_convert(param->data, param->dtype, drawn, AG__F32, ag__param_size(param));
    ag__pages_free(drawn);
    return status;
}

void ag__param_read(const ag_model *model, const ag__param *param, size_t first, size_t count,
                    float *values) {
    const char *from = (const char *)param->data + ag__param_bytes(param, first);
    if (param->format)
        ag__dequantize(values, from, param->format, count);
    else if ((uintptr_t)from % ag__dtype_bytes(param->dtype) == 0)
        model->device->host->isa->convert(values, AG__F32, from, param->dtype, count);
    else
        ag__dtype_convert(values, AG__F32, from, param->dtype, count);
}

void ag__param_release(const ag__param *param, size_t first, size_t count) {
    if (param->is_mapped)
        ag__mapped_pages_release((const char *)param->data + ag__param_bytes(param, first),
                                 ag__param_bytes(param, count));
}

static void copy_chunk(const ag__param *param, size_t first, size_t count, char *to, ag__dtype dtype) {
    const char *from = (const char *)param->data + ag__param_bytes(param, first);
    if (!param->format) ag__dtype_convert(to, dtype, from, param->dtype, count);
    for (size_t done = 0; param->format && done < count; done += PIECE_VALUES) {
        float  values[PIECE_VALUES];
        size_t n = ag__min(count - done, PIECE_VALUES);
        ag__dequantize(values, from + ag__param_bytes(param, done), param->format, n);
        ag__dtype_convert(to + done * ag__dtype_bytes(dtype), dtype, values, AG__F32, n);
    }
}

/* In chunks, so that no tensor is in memory twice. */
static void copy_out(const ag__param *param, void *to, ag__dtype dtype) {
    for (size_t done = 0; done < ag__param_size(param); done += COPY_CHUNK_VALUES) {
        size_t count = ag__min(ag__param_size(param) - done, COPY_CHUNK_VALUES);
        copy_chunk(param, done, count, (char *)to + done * ag__dtype_bytes(dtype), dtype);
        ag__param_release(param, done, count);
    }
}

static void adopt(ag__param *param, void *memory, ag__dtype dtype) {
    if (!param->is_mapped) ag__pages_free(param->data);
    param->data      = memory;
    param->dtype     = dtype;
    param->is_mapped = false;
    param->format = param->quantize_to = AG__DENSE;
}

static ag_status make_dense(ag__param *param, ag__dtype dtype) {
    void *memory;
    AG__TRY(allocate(param, dtype, &memory));
    copy_out(param, memory, dtype);
    adopt(param, memory, dtype);
    return AG_OK;
}

/* Gives it blocks of its own: quantized ones, or a copy of those that lie misaligned in a file. */
static ag_status make_blocks(const ag_model *model, ag__param *param) {
    ag__block_format format = ag__param_final_format(param);
    void            *blocks;
    AG__TRY(allocate_as(param, format, param->dtype, &blocks));
    ag_status status = param->quantize_to ? ag__param_quantize(model, param, blocks) : AG_OK;
    if (status != AG_OK) {
        ag__pages_free(blocks);
        return status;
    }
    if (!param->quantize_to) memcpy(blocks, param->data, ag__param_final_bytes(param));
    ag__param_release(param, 0, ag__param_size(param));
    adopt(param, blocks, param->dtype);
    param->format = format;
    return AG_OK;
}

static bool is_own(const ag__param *param, ag__dtype dtype) {
    return param->data && !param->is_mapped && !param->format && param->dtype == dtype;
}

/* Whether a parameter needs new memory, and of which type. `matrix_dtype` is NULL except for training. */
static bool needs_memory(const ag__param *param, const ag__dtype *matrix_dtype, ag__dtype *dtype) {
    bool is_trained = matrix_dtype && param->trainable;
    *dtype          = is_trained ? ag__trained_dtype(param, *matrix_dtype) : param->dtype;
    if (is_trained) return !is_own(param, *dtype);
    size_t align_bytes = param->format ? AG__BLOCK_ALIGN_BYTES : ag__dtype_bytes(param->dtype);
    return !param->data || param->quantize_to || (uintptr_t)param->data % align_bytes != 0;
}

/* Allocation is lazy, so without this the system would kill the process halfway through. */
static ag_status check_fit(const ag__graph *graph, const ag__dtype *matrix_dtype) {
    size_t    needed = 0;
    ag__dtype dtype;
    for (const ag__param *param = graph->params.items; param < graph->params.items + graph->params.count;
         param++)
        if (needs_memory(param, matrix_dtype, &dtype))
            needed = ag__size_add(needed, matrix_dtype && param->trainable
                                              ? ag__stored_bytes(AG__DENSE, dtype, ag__param_size(param))
                                              : ag__param_final_bytes(param));
    size_t present = ag__size_mul((size_t)sysconf(_SC_PHYS_PAGES), (size_t)sysconf(_SC_PAGESIZE));
    if (needed <= present) return AG_OK;
    return AG__FAIL(AG_ERR_MEMORY, "the model's weights need %zu MB of memory, and this machine has %zu MB",
                    needed >> 20, present >> 20);
}

ag_status ag__param_check_finite(const ag_model *model, const ag__param *param) {
    const ag__isa *isa = model->device->host->isa;
    float          values[PIECE_VALUES];
    for (size_t done = 0; done < ag__param_size(param); done += PIECE_VALUES) {
        size_t count = ag__min(ag__param_size(param) - done, PIECE_VALUES), at = 0;
        ag__param_read(model, param, done, count, values);
        if (isfinite(isa->abs_max(values, count))) continue;
        while (isfinite(values[at]))
            at++;
        return AG__FAIL(AG_ERR_FILE, "the stored weights are not finite: tensor \"%s\" has %s in row %zu",
                        param->name, isnan(values[at]) ? "a NaN" : "an infinity", (done + at) / param->cols);
    }
    return AG_OK;
}

/* Reading a tensor maps its neighbours' pages too, and those add up to a tenth of a small quantized model.
 * For the same reason such a model copies its vectors. */
static void release_files(const ag_model *model) {
    for (size_t i = 0; i < model->files.count; i++)
        ag__mapped_pages_release(model->files.items[i].mapping.data,
                                 model->files.items[i].mapping.size_bytes);
    for (size_t i = 0; i < model->gguf.mappings.count; i++)
        ag__mapped_pages_release(model->gguf.mappings.items[i].data,
                                 model->gguf.mappings.items[i].size_bytes);
}

static ag_status prepare(ag_model *model, const ag__dtype *matrix_dtype) {
    AG__TRY(check_fit(model->graph, matrix_dtype));
    ag__note_conversions(model, matrix_dtype != NULL);
    for (size_t i = 0; i < model->graph->params.count; i++) {
        ag__param *param = &model->graph->params.items[i];
        ag__dtype  dtype;
        bool is_trained = matrix_dtype && param->trainable, is_quantized = param->quantize_to && !is_trained;
        bool was_in_file = param->is_mapped || (param->source && !param->data);
        AG__TRY(ag__param_realize(param, model->seed));
        bool leaves_file = model->graph->quantize && param->is_mapped && !param->is_matrix;
        if (needs_memory(param, matrix_dtype, &dtype) || leaves_file) {
            AG__TRY(ag__param_final_format(param) && !is_trained ? make_blocks(model, param)
                                                                 : make_dense(param, dtype));
            ag__runtime_weights_changed(model->runtime);
        }
        param->quantize_to = AG__DENSE;
        if (was_in_file && !param->is_mapped) param->needs_check = !is_quantized; /* quantizing checks it */
        if (param->needs_check) AG__TRY(ag__param_check_finite(model, param));
        param->needs_check = false;
    }
    if (model->graph->quantize) release_files(model);
    model->is_prepared = true;
    return AG_OK;
}

ag_status ag__model_prepare(ag_model *model) {
    AG__TRY(ag__runtime_finish_update(model->runtime));
    return model->is_prepared ? AG_OK : prepare(model, NULL);
}

ag_status ag__model_make_trainable(ag_model *model, ag__dtype matrix_dtype) {
    return prepare(model, &matrix_dtype);
}

static bool maps_from(const ag__graph *graph, const ag__mapping *file) {
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param  = &graph->params.items[i];
        const void      *source = param->is_mapped ? param->data : param->data ? NULL : param->source;
        if ((uintptr_t)source - (uintptr_t)file->data < file->size_bytes) return true;
    }
    return false;
}

ag_status ag__model_check_files(const ag_model *model) {
    for (size_t i = 0; i < model->files.count; i++)
        if (maps_from(model->graph, &model->files.items[i].mapping))
            AG__TRY(ag__mapping_check(&model->files.items[i].mapping));
    for (size_t i = 0; i < model->gguf.mappings.count; i++)
        if (maps_from(model->graph, &model->gguf.mappings.items[i]))
            AG__TRY(ag__mapping_check(&model->gguf.mappings.items[i]));
    const ag__mapping *adapter = &model->adapter.file.mapping;
    return maps_from(model->graph, adapter) ? ag__mapping_check(adapter) : AG_OK;
}

ag_status ag__model_check_weights(ag_model *model) {
    for (size_t i = 0; !model->has_finite_weights && i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (!param->is_mapped) continue; /* it was checked as it was copied */
        ag_status status = ag__param_check_finite(model, param);
        ag__param_release(param, 0, ag__param_size(param));
        AG__TRY(status);
    }
    model->has_finite_weights = true;
    return AG_OK;
}

static ag_status find(const ag_model *model, const char *name, const float *values, size_t n_values,
                      ag__param **param) {
    if (!model || !name || !values) return AG__FAIL(AG_ERR_INVALID, "the model, name or values are NULL");
    *param = ag__graph_param(model->graph, name);
    if (!*param) return AG__FAIL(AG_ERR_INVALID, "the model has no parameter \"%s\"", name);
    if (ag__param_size(*param) == n_values) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID, "%s has %zu values, not %zu", name, ag__param_size(*param), n_values);
}

ag_status ag_model_read_param(const ag_model *model, const char *name, float *values, size_t n_values) {
    ag__param *param;
    AG__TRY(find(model, name, values, n_values, &param));
    if (model->runtime)
        AG__TRY(ag__runtime_finish_update(model->runtime)); /* a model being loaded has none */
    if (param->data)
        copy_out(param, values, AG__F32);
    else if (param->source)
        transpose_from_file(param, values, AG__F32);
    else
        ag__param_draw(param, model->seed, values);
    ag__param_round(param, values);
    return AG_OK;
}

ag_status ag_model_write_param(ag_model *model, const char *name, const float *values, size_t n_values) {
    ag__param *param;
    AG__TRY(find(model, name, values, n_values, &param));
    AG__TRY(ag__runtime_finish_update(model->runtime));
    if (!param->gradient && !is_own(param, AG__F32)) { /* a trainer keeps the type that it chose */
        void *memory;
        AG__TRY(allocate(param, AG__F32, &memory));
        adopt(param, memory, AG__F32);
    }
    param->needs_check = false;
    param->quantize_to = AG__DENSE;
    ag__dtype_convert(param->data, param->dtype, values, AG__F32, n_values);
    ag__runtime_weights_changed(model->runtime);
    return AG_OK;
}
