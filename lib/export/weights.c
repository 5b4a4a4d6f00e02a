/* A model folder for transformers, with the adapter merged in. Tensors stream out piece by piece, so a save
 * needs little memory. */
#include "export/saving.h"

#include "model/quantize.h"

#include <math.h>
#include <stdlib.h>

enum { PIECE_VALUES = 1 << 18 };

ag_status ag__saving_go_on(const ag__saving *saving) {
    const ag__save_options *options = &saving->options;
    bool                    stops   = options->should_stop && options->should_stop(options->should_stop_user);
    return stops ? AG__FAIL(AG_ERR_CANCELLED, "stopped on request") : AG_OK;
}

ag_status ag__saving_begin_adapter(ag__saving *saving, const char *path, const ag__stored_tensor *tensors,
                                   size_t n_tensors, const char *format) {
    ag__block_format base  = saving->model->graph->quantize;
    const char *metadata[] = {"format", format, base ? AG__QUANTIZE_KEY : NULL, ag__block_format_name(base),
                              NULL};
    return ag__safetensors_begin(&saving->writer, path, tensors, n_tensors, metadata);
}

ag_status ag__saving_append(ag__saving *saving, const char *name, ag__dtype dtype, const float *values,
                            size_t count) {
    for (size_t i = 0; dtype == AG__F16 && i < count; i++)
        if (fabsf(values[i]) >= 65520 && isfinite(values[i]))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "%s holds %g, which is too large for fp16: use bf16 or fp32",
                            name, values[i]);
    ag__safetensors_append(&saving->writer, dtype, values, AG__F32, count);
    return saving->writer.error_number ? ag__writer_commit(&saving->writer) : ag__saving_go_on(saving);
}

/* A weight that is stored transposed is read whole, and goes out a column at a time. */
static ag_status write_tensor(ag__saving *saving, const ag__merged *tensor) {
    size_t rows = tensor->weight->rows, cols = tensor->weight->cols;
    bool   transposes = tensor->weight->is_stored_transposed;
    size_t piece_rows = transposes ? rows : ag__min(ag__ceil_div(PIECE_VALUES, cols), rows);
    float *piece      = malloc(piece_rows * (cols + 1) * sizeof *piece);
    if (!piece) return AG__NO_MEMORY();
    float    *column = piece + piece_rows * cols;
    ag_status status = AG_OK;
    for (size_t first = 0; first < rows && status == AG_OK; first += piece_rows) {
        size_t n_rows = ag__min(piece_rows, rows - first);
        ag__merged_read(tensor, first, n_rows, piece);
        if (!transposes)
            status = ag__saving_append(saving, tensor->name, saving->dtype, piece, n_rows * cols);
    }
    for (size_t col = 0; transposes && col < cols && status == AG_OK; col++) {
        for (size_t row = 0; row < rows; row++)
            column[row] = piece[row * cols + col];
        status = ag__saving_append(saving, tensor->name, saving->dtype, column, rows);
    }
    free(piece);
    return status;
}

/* The adapters that are in these weights, so that applying one of them again is noticed. */
static ag_status list_merged_adapters(const ag_model *model, char **list) {
    char        fingerprint[17] = "";
    const char *earlier         = ag__merged_adapters(model);
    if (model->graph->lora.rank) AG__TRY(ag__adapter_fingerprint(model, fingerprint));
    *list = ag__format("%s%s%s", earlier, *earlier && *fingerprint ? " " : "", fingerprint);
    return *list ? AG_OK : AG__NO_MEMORY();
}

static ag_status write_header(ag__saving *saving, const char *path) {
    size_t             count   = saving->merged.count;
    ag__stored_tensor *tensors = ag__arena_alloc(&saving->files.arena, count + 1, sizeof *tensors);
    if (!tensors) return AG__NO_MEMORY();
    for (size_t i = 0; i < count; i++) {
        const ag__param *weight = saving->merged.items[i].weight;
        tensors[i]              = ag__param_layout(weight);
        tensors[i].name         = saving->merged.items[i].name;
        tensors[i].dtype        = saving->dtype;
    }
    char *adapters;
    AG__TRY(list_merged_adapters(saving->model, &adapters));
    const char *metadata[] = {"format", "pt", *adapters ? AG__MERGED_KEY : NULL, adapters, NULL};
    ag_status   status     = ag__safetensors_begin(&saving->writer, path, tensors, count, metadata);
    free(adapters);
    return status;
}

static ag_status write_weights(ag__saving *saving, const char *path) {
    AG__TRY(ag__merge_list(saving->model, &saving->merged));
    AG__TRY(write_header(saving, path));
    for (ag__merged *tensor = saving->merged.items; tensor < saving->merged.items + saving->merged.count;
         tensor++) {
        ag_status status = ag__merged_open(saving->model, tensor);
        if (status == AG_OK) status = write_tensor(saving, tensor);
        ag__merged_close(tensor);
        AG__TRY(status);
    }
    return ag__writer_commit(&saving->writer);
}

static ag_status make_config(const ag__saving *saving, cJSON **out) {
    AG__TRY(ag__config_export(&saving->model->config, saving->dtype, out));
    return ag__merge_unties(saving->model) ? ag__json_set(*out, "tie_word_embeddings", cJSON_CreateFalse())
                                           : AG_OK;
}

const ag__folder_format ag__transformers_format = {"config.json", AG__WEIGHTS_FILE, false, make_config,
                                                   write_weights};
