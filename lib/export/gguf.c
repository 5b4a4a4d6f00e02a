#include "export/gguf.h"

#include "model/quantize.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { PIECE_VALUES = 1 << 18 };

/* ---- The plan ---- */

static ag_status add_weight(ag__gguf_export *job, ag__merged weight) {
    ag__gguf_source *source = AG__PUSH(&job->sources);
    if (!source) return AG__NO_MEMORY();
    source->weight = weight;
    return ag__gguf_place_of(&job->layout, weight.name, &source->place);
}

static ag_status list_weights(ag__gguf_export *job) {
    const ag_model  *model  = job->saving->model;
    ag__merged_list *merged = &job->saving->merged;
    AG__TRY(ag__merge_list(model, merged));
    for (size_t i = 0; i < merged->count; i++)
        AG__TRY(add_weight(job, merged->items[i]));
    const ag__param *tied = ag__merge_unties(model) ? NULL : ag__tied_embedding(model->graph);
    if (!tied || !cJSON_IsTrue(ag__json_get(job->layout.json, "needs_head"))) return AG_OK;
    return add_weight(job, (ag__merged){AG__HEAD_MODULE ".weight", .weight = tied});
}

/* Without a head of its own, llama.cpp uses the embedding. */
static bool serves_as_head(const ag__gguf_export *job, const ag__gguf_source *source) {
    for (size_t i = 0; i < job->sources.count; i++)
        if (strcmp(job->sources.items[i].place.name, AG__GGUF_HEAD) == 0)
            return source == &job->sources.items[i];
    return strcmp(source->place.name, "token_embd.weight") == 0;
}

static const ag__gguf_type *matrix_type(const ag__gguf_export *job, const ag__gguf_source *source) {
    const ag__saving *saving = job->saving;
    const ag__param  *weight = source->weight.weight;
    ag__block_format  format =
        ag__quantized_format(saving->model->graph, weight, serves_as_head(job, source), saving->blocks);
    if (format) return ag__gguf_type_of_blocks(format);
    return ag__gguf_type_of(saving->blocks && !ag__is_too_ragged(weight) ? AG__F32 : saving->dtype);
}

static void note_ragged_rows(const ag__gguf_export *job) {
    const ag__param *first = NULL;
    size_t           count = 0;
    for (size_t i = 0; job->saving->blocks && i < job->sources.count; i++) {
        const ag__param *weight = job->sources.items[i].weight.weight;
        if (weight && ag__is_too_ragged(weight) && count++ == 0) first = weight;
    }
    if (first) ag__note_ragged(&job->saving->model->device->log, count, first, "stored in fp16");
}

/* llama.cpp takes vectors in fp32 only. */
static ag__gguf_tensor tensor_of(const ag__gguf_export *job, const ag__gguf_source *source) {
    const ag__param *weight = source->weight.weight;
    if (weight && weight->is_matrix)
        return (ag__gguf_tensor){source->place.name, matrix_type(job, source), 2,
                                 .shape = {weight->cols, weight->rows}};
    return (ag__gguf_tensor){source->place.name, ag__gguf_type_of(AG__F32), 1,
                             .shape = {weight ? weight->rows : source->n_factors}};
}

static bool exists(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

static bool is_free_for(const char *path, const ag__string *text) {
    char  *old = NULL;
    size_t length;
    bool   is_free =
        !exists(path) || (ag__is_file(path) && ag__file_read(path, text->length, &old, &length) == AG_OK &&
                          strcmp(old, text->data) == 0);
    free(old);
    return is_free;
}

/* It is called "Modelfile", or where another file has that name, "<the GGUF file>.Modelfile". */
static ag_status plan_modelfile(ag__gguf_export *job) {
    const char    *slash = strrchr(job->path, '/'), *name = slash ? slash + 1 : job->path;
    const ag__log *log = &job->saving->model->device->log;
    if (!*name || strcmp(name, "Modelfile") == 0 || ag__is_folder(job->path))
        return AG__FAIL(AG_ERR_INVALID, "%s: a GGUF export is one file, so give it a name such as model.gguf",
                        job->path);
    if (exists(job->path))
        return AG__FAIL(AG_ERR_FILE, "%s is there already: export to a new file", job->path);
    AG__TRY(ag__modelfile_make(job->saving->options.tokenizer, name, log, &job->modelfile));
    job->modelfile_path = ag__format("%.*sModelfile", (int)(name - job->path), job->path);
    if (!job->modelfile_path) return AG__NO_MEMORY();
    if (is_free_for(job->modelfile_path, &job->modelfile)) return AG_OK;
    char *other = ag__format("%s.Modelfile", job->path);
    if (other) ag__notice(log, "%s is there already, so the new one is %s", job->modelfile_path, other);
    free(job->modelfile_path);
    job->modelfile_path = other;
    if (!other) return AG__NO_MEMORY();
    return is_free_for(other, &job->modelfile)
               ? AG_OK
               : AG__FAIL(AG_ERR_FILE, "%s is there already: remove it, or export to a new file", other);
}

ag_status ag__gguf_export_plan(ag__gguf_export *job) {
    if (!job->saving->options.tokenizer)
        return AG__FAIL(AG_ERR_INVALID, "a GGUF export needs the model's tokenizer");
    AG__TRY(ag__gguf_layout_read(&job->saving->model->config, &job->layout));
    AG__TRY(plan_modelfile(job));
    AG__TRY(ag__gguf_describe_model(job));
    AG__TRY(list_weights(job));
    AG__TRY(ag__gguf_describe_tokenizer(job));
    job->tensors = ag__arena_alloc(&job->arena, job->sources.count, sizeof *job->tensors);
    if (!job->tensors) return AG__NO_MEMORY();
    for (size_t i = 0; i < job->sources.count; i++)
        job->tensors[i] = tensor_of(job, &job->sources.items[i]);
    note_ragged_rows(job);
    return AG_OK;
}

/* ---- Writing ---- */

/* `room` has space for the values, which is more than their blocks need. */
static ag_status append_blocks(ag__saving *saving, const char *name, ag__block_format format,
                               const float *values, size_t count, void *room) {
    if (!ag__quantize(room, format, values, count))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s holds a value that is not finite, or is too large for %s",
                        name, ag__block_format_name(format));
    ag__writer_write(&saving->writer, room, ag__stored_bytes(format, AG__F32, count));
    return saving->writer.error_number ? ag__writer_commit(&saving->writer) : ag__saving_go_on(saving);
}

static ag_status write_rows(ag__saving *saving, const ag__gguf_source *source, const ag__gguf_type *type) {
    size_t rows = source->weight.weight->rows, cols = source->weight.weight->cols;
    size_t piece_rows =
        ag__min(ag__round_up(ag__ceil_div(PIECE_VALUES, cols), ag__max(source->place.head_rows, 1)), rows);
    float *piece = malloc(2 * piece_rows * cols * sizeof *piece);
    if (!piece) return AG__NO_MEMORY();
    float    *converted = piece + piece_rows * cols;
    ag_status status    = AG_OK;
    for (size_t first = 0; first < rows && status == AG_OK; first += piece_rows) {
        size_t n_rows = ag__min(piece_rows, rows - first);
        ag__merged_read(&source->weight, first, n_rows, piece);
        ag__gguf_convert_rows(&source->place, true, piece, n_rows, cols, converted);
        status =
            type->format
                ? append_blocks(saving, source->weight.name, type->format, converted, n_rows * cols, piece)
                : ag__saving_append(saving, source->weight.name, type->dtype, converted, n_rows * cols);
    }
    free(piece);
    return status;
}

static ag_status write_source(ag__saving *saving, ag__gguf_source *source, const ag__gguf_type *type) {
    if (source->factors)
        return ag__saving_append(saving, source->place.name, type->dtype, source->factors, source->n_factors);
    ag_status status = ag__merged_open(saving->model, &source->weight);
    if (status == AG_OK) status = write_rows(saving, source, type);
    ag__merged_close(&source->weight);
    return status;
}

static ag_status make_parent(const char *path) {
    const char *slash = strrchr(path, '/');
    if (!slash || slash == path) return AG_OK;
    char     *parent = ag__format("%.*s", (int)(slash - path), path);
    ag_status status = parent ? ag__folder_make(parent) : AG__NO_MEMORY();
    free(parent);
    return status;
}

ag_status ag__gguf_export_write(ag__gguf_export *job) {
    ag__saving *saving = job->saving;
    AG__TRY(make_parent(job->path));
    AG__TRY(ag__gguf_begin(&saving->writer, job->path, &job->metadata, job->tensors, job->sources.count));
    for (size_t i = 0; i < job->sources.count; i++) {
        AG__TRY(write_source(saving, &job->sources.items[i], job->tensors[i].type));
        ag__gguf_end_tensor(&saving->writer, &job->tensors[i]);
    }
    AG__TRY(ag__model_check_files(saving->model));
    AG__TRY(ag__writer_commit(&saving->writer));
    return ag__file_write(job->modelfile_path, job->modelfile.data, job->modelfile.length);
}

ag_status ag__gguf_export_reload(ag__gguf_export *job, ag_model **out) {
    const ag_model *model = job->saving->model;
    ag__gguf        file;
    AG__TRY(ag__file_map(job->path, &job->written));
    AG__TRY(ag__gguf_parse(job->path, job->written.data, job->written.size_bytes, &file));
    ag_status status = ag__model_create_like(model, ag__merge_unties(model), out);
    if (status == AG_OK) status = ag__gguf_map_params(&job->layout, &file, *out);
    ag__gguf_close(&file);
    return status;
}

void ag__gguf_export_end(ag__gguf_export *job) {
    ag__file_unmap(&job->written);
    cJSON_Delete(job->layout.json);
    free(job->metadata.bytes.data);
    free(job->sources.items);
    free(job->modelfile_path);
    free(job->modelfile.data);
    ag__arena_free(&job->arena);
}
