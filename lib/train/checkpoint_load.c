/* Reading a checkpoint. Only the header is read through the mapping: mapped tensors would stay resident
 * beside the trainer's own copy. */
#include "train/checkpoint.h"

#include "base/json.h"
#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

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

static ag_status check_header(const ag__safetensors *file) {
    if (strcmp(metadata_or_empty(file, "format"), AG__CHECKPOINT_FORMAT) != 0)
        return AG__FAIL(AG_ERR_FILE, "%s: not an anegrad checkpoint", file->path);
    bool        intact  = states_checksum(file, "header_checksum", ag__checkpoint_header_checksum(file));
    const char *version = metadata_or_empty(file, "version");
    if (strcmp(version, AG__CHECKPOINT_VERSION) != 0)
        return AG__FAIL(intact ? AG_ERR_UNSUPPORTED : AG_ERR_FILE,
                        "%s: has format version \"%.20s\", but anegrad %s reads version %s", file->path,
                        version, ag_version(), AG__CHECKPOINT_VERSION);
    if (!intact) return AG__FAIL(AG_ERR_FILE, "%s: damaged: the header fails its checksum", file->path);
    for (size_t i = 0; i < file->n_tensors; i++)
        if (file->tensors[i].foreign_dtype || file->tensors[i].dtype != AG__F32)
            return AG__FAIL(AG_ERR_FILE, "%s: damaged: %s is not fp32", file->path, file->tensors[i].name);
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

static ag_status check_tensors(const ag__safetensors *file, const ag__checkpoint_tensors *wanted) {
    for (size_t i = 0; i < wanted->count; i++) {
        const ag__stored_tensor *tensor = &wanted->items[i], *stored;
        if (ag__safetensors_expect(file, tensor->name, tensor->rank, tensor->shape, &stored) != AG_OK)
            return AG__CONTEXT(AG_ERR_INVALID, "the model has changed");
    }
    if (file->n_tensors == wanted->count) return AG_OK;
    size_t extra = file->n_tensors - 1; /* from the end, where the weights sort after their moments */
    while (extra > 0 && is_listed(wanted, file->tensors[extra].name))
        extra--;
    return AG__FAIL(AG_ERR_INVALID, "%s: the model has changed: it no longer trains %s", file->path,
                    file->tensors[extra].name);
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

/* ---- The tensors. ---- */

/* Reads a tensor piece by piece, and adds its hash to *checksum. The pieces land `stride_bytes` apart, so
 * a stride of 0 takes them all through one buffer. */
static ag_status read_tensor(const ag__safetensors *file, int descriptor, const ag__stored_tensor *tensor,
                             char *to, size_t stride_bytes, uint64_t *checksum) {
    size_t   start      = (size_t)((const unsigned char *)tensor->data - file->mapping.data);
    size_t   size_bytes = ag__stored_tensor_count(tensor) * sizeof(float);
    uint64_t hash       = ag__checkpoint_hash_name(tensor->name);
    for (size_t at = 0; at < size_bytes; at += AG__CHECKPOINT_PIECE_BYTES, to += stride_bytes) {
        size_t piece_bytes = ag__min(AG__CHECKPOINT_PIECE_BYTES, size_bytes - at);
        for (size_t done = 0; done < piece_bytes;) {
            ssize_t got = pread(descriptor, to + done, piece_bytes - done, (off_t)(start + at + done));
            if (got < 0 && errno == EINTR) continue;
            if (got <= 0)
                return AG__FAIL(AG_ERR_FILE, "%s: cannot read: %s", file->path,
                                got ? strerror(errno) : "it was cut short");
            done += (size_t)got;
        }
        hash = ag__hash_bytes(hash, to, piece_bytes);
    }
    *checksum += hash;
    return AG_OK;
}

static ag_status open_descriptor(const ag__safetensors *file, int *descriptor) {
    *descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    return *descriptor >= 0 ? AG_OK
                            : AG__FAIL(AG_ERR_FILE, "%s: cannot open: %s", file->path, strerror(errno));
}

ag_status ag__checkpoint_data_checksum(const ag__safetensors *file, uint64_t *checksum) {
    int descriptor;
    AG__TRY(open_descriptor(file, &descriptor));
    char     *piece  = malloc(AG__CHECKPOINT_PIECE_BYTES);
    ag_status status = piece ? AG_OK : AG__NO_MEMORY();
    *checksum        = 0;
    for (size_t i = 0; i < file->n_tensors && status == AG_OK; i++)
        status = read_tensor(file, descriptor, &file->tensors[i], piece, 0, checksum);
    free(piece);
    close(descriptor);
    return status;
}

static ag_status check_data(const ag__safetensors *file) {
    uint64_t checksum;
    AG__TRY(ag__checkpoint_data_checksum(file, &checksum));
    if (states_checksum(file, "data_checksum", checksum)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: damaged: the tensors fail their checksum", file->path);
}

static ag_status load_tensors(const ag__safetensors *file, const ag__checkpoint_tensors *tensors,
                              ag__runtime *runtime) {
    int descriptor;
    AG__TRY(open_descriptor(file, &descriptor));
    ag_status status   = AG_OK;
    uint64_t  checksum = 0;
    for (size_t i = 0; i < tensors->count && status == AG_OK; i++)
        status = read_tensor(file, descriptor, ag__safetensors_find(file, tensors->items[i].name),
                             (char *)tensors->items[i].data, AG__CHECKPOINT_PIECE_BYTES, &checksum);
    close(descriptor);
    ag__runtime_weights_changed(runtime);
    if (status == AG_OK && states_checksum(file, "data_checksum", checksum)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: changed while it was being loaded, and has spoilt the trainer's state",
                    file->path);
}

static ag_status load(const ag__safetensors *file, const cJSON *json, ag_trainer *trainer) {
    ag__graph   *graph    = trainer->model->graph;
    ag__progress progress = trainer->progress;
    const cJSON *shifts   = ag__json_get(json, "range_shifts");
    AG__TRY(check_identity(file, graph));

    ag__checkpoint_tensors tensors;
    AG__TRY(ag__checkpoint_list(trainer, &tensors));
    ag_status status = check_tensors(file, &tensors);
    if (status == AG_OK && !(read_progress(json, &progress) && are_range_shifts(shifts, graph->n_nodes)))
        status = AG__FAIL(AG_ERR_FILE, "%s: damaged: \"progress\" is not that of a trainer", file->path);
    if (status == AG_OK) status = check_data(file);
    if (status == AG_OK) {
        trainer->progress = progress;
        set_range_shifts(shifts, graph->nodes);
        status = load_tensors(file, &tensors, trainer->model->runtime);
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
