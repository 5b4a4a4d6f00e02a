/* Loading a checkpoint: its header is checked against the trainer, and then checkpoint_read.c reads its
 * tensors. */
#include "train/checkpoint.h"

#include "base/json.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_RANGE_SHIFT = 120 }; /* 2^shift stays a normal float */

/* ---- The header. ---- */

uint64_t ag__checkpoint_header_checksum(const ag__safetensors *file) {
    uint64_t     sum      = ag__checkpoint_hash_shapes(file->tensors, file->n_tensors);
    const cJSON *metadata = ag__json_get(file->header, "__metadata__"), *entry;
    cJSON_ArrayForEach (entry, metadata) {
        if (cJSON_IsString(entry) && entry->string && strcmp(entry->string, "header_checksum") != 0)
            sum += ag__checkpoint_hash_entry(entry->string, entry->valuestring);
    }
    return sum;
}

static const char *metadata_or_empty(const ag__safetensors *file, const char *key) {
    const char *value = ag__safetensors_metadata(file, key);
    return value ? value : "";
}

static bool states_checksum(const ag__safetensors *file, const char *key, uint64_t checksum) {
    ag__checksum_text text = ag__checkpoint_checksum_text(checksum);
    return strcmp(metadata_or_empty(file, key), text.digits) == 0;
}

static ag_status refuse_type(const ag__safetensors *file, const char *name) {
    return AG__FAIL(AG_ERR_FILE, "%s: damaged: %s has the wrong type", file->path, name);
}

static ag_status check_header(const ag__safetensors *file) {
    if (strcmp(metadata_or_empty(file, "format"), AG__CHECKPOINT_FORMAT) != 0)
        return AG__FAIL(AG_ERR_FILE, "%s: not an anegrad checkpoint", file->path);
    bool        intact   = states_checksum(file, "header_checksum", ag__checkpoint_header_checksum(file));
    const char *version  = metadata_or_empty(file, "version");
    bool        is_plain = strcmp(version, AG__CHECKPOINT_PLAIN_VERSION) == 0;
    if (!is_plain && strcmp(version, AG__CHECKPOINT_LEAN_VERSION) != 0)
        return AG__FAIL(intact ? AG_ERR_UNSUPPORTED : AG_ERR_FILE,
                        "%s: has format version \"%.20s\", but anegrad %s reads up to version %s", file->path,
                        version, ag_version(), AG__CHECKPOINT_LEAN_VERSION);
    if (!intact) return AG__FAIL(AG_ERR_FILE, "%s: damaged: the header fails its checksum", file->path);
    for (size_t i = 0; i < file->n_tensors; i++)
        if (file->tensors[i].foreign_dtype || (is_plain && file->tensors[i].dtype != AG__F32))
            return refuse_type(file, file->tensors[i].name);
    return AG_OK;
}

static ag_status open_checkpoint(const char *path, ag__safetensors *file) {
    AG__TRY(ag__safetensors_open(path, file));
    ag_status status = check_header(file);
    if (status != AG_OK) ag__safetensors_close(file);
    return status;
}

static ag_status parse_metadata(const ag__safetensors *file, const char *key, cJSON **out) {
    const char     *text   = metadata_or_empty(file, key);
    ag__json_source source = {.name = key};
    ag_status       status = ag__json_parse(&source, text, strlen(text), out);
    if (status != AG_OK) return AG__CONTEXT(status, "%s", file->path);
    return cJSON_IsObject(*out) ? AG_OK
                                : AG__FAIL(AG_ERR_FILE, "%s: \"%s\" is not an object", file->path, key);
}

/* ---- Is it this model's? ---- */

static void append_setting(ag__string *text, const cJSON *value) {
    if (value)
        ag__json_append(text, value, false);
    else
        ag__string_printf(text, "not set");
}

/* Fails on the first of `keys` that the two models do not agree on. */
static ag_status compare_settings(const cJSON *keys, const cJSON *saved, const cJSON *current) {
    const cJSON *key;
    cJSON_ArrayForEach (key, keys) {
        const cJSON *before = ag__json_get(saved, key->string), *now = ag__json_get(current, key->string);
        if (before == now || cJSON_Compare(before, now, true)) continue;
        ag__string text = {0};
        append_setting(&text, before);
        ag__string_printf(&text, " in the checkpoint but ");
        append_setting(&text, now);
        ag_status status = text.failed ? AG__NO_MEMORY()
                                       : AG__FAIL(AG_ERR_INVALID, "the model has changed: %s is %s now",
                                                  key->string, text.data);
        free(text.data);
        return status;
    }
    return AG_OK;
}

static ag_status check_identity(const ag__safetensors *file, const ag__graph *graph) {
    cJSON    *saved = NULL, *current = NULL;
    ag_status status = parse_metadata(file, "model", &saved);
    if (status == AG_OK) status = ag__checkpoint_identity(graph, &current);
    if (status == AG_OK) status = compare_settings(saved, saved, current);
    if (status == AG_OK) status = compare_settings(current, saved, current);
    cJSON_Delete(current);
    cJSON_Delete(saved);
    return status == AG_ERR_INVALID ? AG__CONTEXT(status, "%s", file->path) : status;
}

ag_status ag__checkpoint_is_tied(const char *path, bool *is_tied) {
    ag__safetensors file;
    cJSON          *saved = NULL;
    AG__TRY(open_checkpoint(path, &file));
    ag_status status = parse_metadata(&file, "model", &saved);
    if (status == AG_OK) *is_tied = cJSON_IsTrue(ag__json_get(saved, "tie_word_embeddings"));
    cJSON_Delete(saved);
    ag__safetensors_close(&file);
    return status;
}

static bool is_listed(const ag__checkpoint_tensors *tensors, const char *name) {
    for (size_t i = 0; i < tensors->count; i++)
        if (strcmp(tensors->items[i].name, name) == 0) return true;
    return false;
}

/* The checksums do not cover types, and a weight's type decides which state is looked for. So a weight that
 * fits the model, with a state that does not fit the weight, is damage. */
static ag_status check_tensor(const ag__safetensors *file, const ag__graph *graph,
                              const ag__stored_tensor *wanted) {
    const ag__stored_tensor *stored = ag__safetensors_find(file, wanted->name);
    if (stored && stored->dtype != wanted->dtype) return refuse_type(file, wanted->name);
    if (stored && stored->rank == wanted->rank &&
        memcmp(stored->shape, wanted->shape, wanted->rank * sizeof *wanted->shape) == 0)
        return AG_OK;
    if (!ag__graph_param(graph, wanted->name))
        return AG__FAIL(AG_ERR_FILE, "%s: damaged: %s %s", file->path, wanted->name,
                        stored ? "has the wrong shape" : "is missing");
    ag__safetensors_expect(file, wanted->name, wanted->rank, wanted->shape, &stored); /* for its message */
    return AG__CONTEXT(AG_ERR_INVALID, "the model has changed");
}

static ag_status check_tensors(const ag__safetensors *file, const ag__graph *graph,
                               const ag__checkpoint_tensors *wanted) {
    for (size_t i = 0; i < wanted->count; i++)
        AG__TRY(check_tensor(file, graph, &wanted->items[i]));
    if (file->n_tensors == wanted->count) return AG_OK;
    size_t extra = file->n_tensors - 1; /* from the end, where the weights sort after their moments */
    while (extra > 0 && is_listed(wanted, file->tensors[extra].name))
        extra--;
    const char *name = file->tensors[extra].name;
    if (strncmp(name, AG__STATE_PREFIX, strlen(AG__STATE_PREFIX)) == 0)
        return AG__FAIL(AG_ERR_FILE, "%s: damaged: %s goes with no weight", file->path, name);
    return AG__FAIL(AG_ERR_INVALID, "%s: the model has changed: it no longer trains %s", file->path, name);
}

/* ---- The trainer's progress. ---- */

static bool read_count(const cJSON *json, const char *key, uint64_t *count) {
    size_t value;
    if (!ag__json_as_size(ag__json_get(json, key), &value)) return false;
    *count = value;
    return true;
}

static bool read_progress(const cJSON *json, ag__progress *progress) {
    int exponent;
    progress->loss_scale = cJSON_GetNumberValue(ag__json_get(json, "loss_scale"));
    return read_count(json, "steps", &progress->steps) && read_count(json, "updates", &progress->updates) &&
           read_count(json, "skipped_in_a_row", &progress->skipped_in_a_row) &&
           read_count(json, "calm_steps", &progress->steps_at_scale) &&
           progress->updates <= progress->steps && frexp(progress->loss_scale, &exponent) == 0.5;
}

static bool are_range_shifts(const cJSON *shifts, size_t n_nodes) {
    if (!cJSON_IsArray(shifts) || (size_t)cJSON_GetArraySize(shifts) != n_nodes) return false;
    const cJSON *shift;
    cJSON_ArrayForEach (shift, shifts) {
        if (!cJSON_IsNumber(shift) || fabs(shift->valuedouble) > MAX_RANGE_SHIFT) return false;
    }
    return true;
}

static void set_range_shifts(const cJSON *shifts, ag__node *nodes) {
    const cJSON *shift;
    cJSON_ArrayForEach (shift, shifts) {
        (nodes++)->range_shift = (int)shift->valuedouble;
    }
}

/* ---- The whole. ---- */

static ag_status check_data(const ag__safetensors *file) {
    uint64_t checksum;
    AG__TRY(ag__checkpoint_data_checksum(file, &checksum));
    if (states_checksum(file, "data_checksum", checksum)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: damaged: the tensors fail their checksum", file->path);
}

static ag_status load_tensors(const ag__safetensors *file, const ag__checkpoint_tensors *stored,
                              ag_trainer *trainer) {
    ag__checkpoint_reader reader;
    AG__TRY(ag__checkpoint_reader_open(file, &reader));
    ag_status status = ag__checkpoint_read_state(&reader, stored, trainer);
    ag__checkpoint_reader_close(&reader);
    ag__runtime_weights_changed(trainer->model->runtime);
    if (status != AG_OK || !states_checksum(file, "data_checksum", reader.checksum))
        return AG__FAIL(AG_ERR_FILE,
                        "%s: changed while it was being loaded, and has spoilt the trainer's state",
                        file->path);
    if (reader.has_converted)
        ag__notice(&trainer->model->device->log,
                   "%s was saved %s, so its weights and moments have been converted", file->path,
                   !ag__checkpoint_is_lean(file->tensors, file->n_tensors) ? "without --lean"
                   : trainer->options.lean ? "with --lean in another precision"
                                           : "with --lean");
    return AG_OK;
}

static ag_status load(const ag__safetensors *file, const cJSON *json, ag_trainer *trainer) {
    ag__graph   *graph    = trainer->model->graph;
    ag__progress progress = trainer->progress;
    const cJSON *shifts   = ag__json_get(json, "range_shifts");
    AG__TRY(check_identity(file, graph));

    ag__checkpoint_tensors tensors;
    AG__TRY(ag__checkpoint_list_stored(trainer, file, &tensors));
    ag_status status = check_tensors(file, graph, &tensors);
    if (status == AG_OK && !(read_progress(json, &progress) && are_range_shifts(shifts, graph->n_nodes)))
        status = AG__FAIL(AG_ERR_FILE, "%s: damaged: \"progress\" is not that of a trainer", file->path);
    if (status == AG_OK) status = check_data(file);
    if (status == AG_OK) status = load_tensors(file, &tensors, trainer);
    if (status == AG_OK) {
        trainer->progress = progress;
        set_range_shifts(shifts, graph->nodes);
    }
    ag__arena_free(&tensors.arena);
    return status;
}

ag_status ag_checkpoint_load(ag_trainer *trainer, const char *path) {
    if (!trainer || !path) return AG__FAIL(AG_ERR_INVALID, "ag_checkpoint_load needs a trainer and a path");
    ag__safetensors file;
    AG__TRY(open_checkpoint(path, &file));
    cJSON    *progress = NULL;
    ag_status status   = parse_metadata(&file, "progress", &progress);
    if (status == AG_OK) status = load(&file, progress, trainer);
    cJSON_Delete(progress);
    ag__safetensors_close(&file);
    return status;
}

ag_status ag_checkpoint_read_note(const char *path, char **note) {
    if (!path || !note) return AG__FAIL(AG_ERR_INVALID, "ag_checkpoint_read_note needs a path and a result");
    *note = NULL;
    ag__safetensors file;
    AG__TRY(open_checkpoint(path, &file));
    *note = ag__format("%s", metadata_or_empty(&file, "note"));
    ag__safetensors_close(&file);
    return *note ? AG_OK : AG__NO_MEMORY();
}
