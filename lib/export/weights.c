/* Writes a model's weights or its adapter as safetensors. Tensors stream out piece by piece, so a save needs
 * little memory. */
#include "export/saving.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_VALUES = 1 << 18 };

typedef struct saving {
    const ag_model         *model;
    const ag__save_options *options;
    bool                    is_adapter; /* writes the adapter alone, and not merged into the rest */
    ag__dtype               dtype;
    ag__arena               arena;
    ag__writer              writer;
    double                  update_squares, lost_squares; /* sums over the merged weights */
} saving;

static const char *join(saving *save, const char *first, size_t first_length, const char *second) {
    size_t second_length = strlen(second);
    char  *text          = ag__arena_alloc(&save->arena, first_length + second_length + 1, 1);
    if (!text) return NULL;
    memcpy(text, first, first_length);
    memcpy(text + first_length, second, second_length + 1);
    return text;
}

/* The LoRA factor `suffix` of a weight, in fp32; NULL if it has none. */
static ag_status read_factor(saving *save, const ag__param *weight, const char *suffix, float **values) {
    const char *name = join(save, weight->name, ag__module_length(weight->name, ".weight"), suffix);
    if (!name) return AG__NO_MEMORY();
    size_t count = ag_model_param_size(save->model, name);
    if (!count) return AG_OK;
    *values = malloc(count * sizeof **values);
    return *values ? ag_model_read_param(save->model, name, *values, count) : AG__NO_MEMORY();
}

static float rounded(float value, ag__dtype dtype) {
    if (dtype == AG__BF16) return ag__bf16_to_float(ag__float_to_bf16(value));
    return dtype == AG__F16 ? ag__f16_to_float(ag__float_to_f16(value)) : value;
}

/* row += scale * b A.   row, update [cols]   b [rank]   a [rank, cols] */
static void merge_row(saving *save, float *row, size_t cols, const float *a, const float *b, float *update) {
    const ag__lora *lora = &save->model->graph->lora;
    memset(update, 0, cols * sizeof *update);
    for (size_t r = 0; r < lora->rank; r++) {
        float weight = (float)lora->scale * b[r];
        for (size_t c = 0; c < cols; c++)
            update[c] += weight * a[r * cols + c];
    }
    double update_squares = 0, lost_squares = 0;
    for (size_t c = 0; c < cols; c++) {
        float  merged = row[c] + update[c];
        double lost   = (double)rounded(merged, save->dtype) - rounded(row[c], save->dtype) - update[c];
        update_squares += (double)update[c] * update[c];
        lost_squares += lost * lost;
        row[c] = merged;
    }
    save->update_squares += update_squares;
    save->lost_squares += lost_squares;
}

static ag_status check_range(const ag__param *param, const float *values, size_t count, ag__dtype dtype) {
    for (size_t i = 0; dtype == AG__F16 && i < count; i++)
        if (isinf(rounded(values[i], dtype)) && isfinite(values[i]))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "%s holds %g, which is too large for fp16: use bf16 or fp32",
                            param->name, values[i]);
    return AG_OK;
}

static ag_status write_rows(saving *save, const ag__param *param, const float *a, const float *b) {
    size_t cols = param->cols, row_bytes = cols * ag__dtype_bytes(param->dtype);
    size_t piece_rows = ag__min(ag__ceil_div(PIECE_VALUES, cols), param->rows);
    float *piece      = malloc((piece_rows + 1) * cols * sizeof *piece); /* and one row of scratch */
    if (!piece) return AG__NO_MEMORY();
    ag_status status = AG_OK;
    for (size_t first = 0; first < param->rows && status == AG_OK; first += piece_rows) {
        size_t      n_rows = ag__min(piece_rows, param->rows - first);
        const char *from   = (const char *)param->data + first * row_bytes;
        ag__dtype_convert(piece, AG__F32, from, param->dtype, n_rows * cols);
        if (param->is_mapped) ag__mapped_pages_release(from, n_rows * row_bytes);
        for (size_t i = 0; a && b && i < n_rows; i++)
            merge_row(save, piece + i * cols, cols, a, b + (first + i) * save->model->graph->lora.rank,
                      piece + piece_rows * cols);
        status = check_range(param, piece, n_rows * cols, save->dtype);
        if (save->options->should_stop && save->options->should_stop(save->options->should_stop_user))
            status = AG__FAIL(AG_ERR_CANCELLED, "the save was stopped");
        ag__safetensors_append(&save->writer, save->dtype, piece, AG__F32, n_rows * cols);
    }
    free(piece);
    return status;
}

static ag_status write_param(saving *save, const ag__param *param) {
    ag__param values = *param; /* one that was never drawn is drawn for the file alone */
    float    *a = NULL, *b = NULL;
    ag_status status = ag__param_realize(&values, save->model->seed);
    if (status == AG_OK && !save->is_adapter) status = read_factor(save, param, AG__LORA_A, &a);
    if (status == AG_OK && a) status = read_factor(save, param, AG__LORA_B, &b);
    if (status == AG_OK) status = write_rows(save, &values, a, b);
    if (!param->data) ag__pages_free(values.data);
    free(a);
    free(b);
    return status;
}

static ag_status write_header(saving *save, const char *path) {
    const ag__graph   *graph   = save->model->graph;
    ag__stored_tensor *tensors = ag__arena_alloc(&save->arena, graph->params.count, sizeof *tensors);
    const char        *prefix  = save->is_adapter ? AG__PEFT_PREFIX : "";
    size_t             count   = 0;
    if (!tensors) return AG__NO_MEMORY();
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param = &graph->params.items[i];
        if (param->is_adapter != save->is_adapter) continue;
        tensors[count]       = ag__param_layout(param);
        tensors[count].dtype = save->dtype;
        tensors[count].name  = join(save, prefix, strlen(prefix), param->name);
        if (!tensors[count++].name) return AG__NO_MEMORY();
    }
    return ag__safetensors_begin(&save->writer, path, tensors, count, (const char *[]){"format", "pt", NULL});
}

ag_status ag__saving_write_weights(ag__saving *whole, const char *path) {
    const ag__graph *graph = whole->model->graph;
    saving    save   = {whole->model, &whole->options, whole->format == AG__SAVE_PEFT, .dtype = whole->dtype};
    ag_status status = write_header(&save, path);
    for (size_t i = 0; i < graph->params.count && status == AG_OK && !save.writer.error_number; i++)
        if (graph->params.items[i].is_adapter == save.is_adapter)
            status = write_param(&save, &graph->params.items[i]);
    if (status == AG_OK) status = ag__writer_commit(&save.writer);
    ag__writer_discard(&save.writer);
    ag__arena_free(&save.arena);
    whole->update_squares = save.update_squares;
    whole->lost_squares   = save.lost_squares;
    return status;
}
