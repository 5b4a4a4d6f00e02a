#include "base/safetensors.h"

#include "base/json.h"
#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used as they lie in the file");

enum {
    LENGTH_BYTES       = 8,
    HEADER_LIMIT_BYTES = 100000000, /* the format's own */
    DATA_ALIGN_BYTES   = 64,
    SHAPE_TEXT_BYTES   = 24 * AG__STORED_MAX_RANK
};

static const char *const dtype_names[] = {
    [AG__F32] = "F32", [AG__BF16] = "BF16", [AG__F16] = "F16", [AG__I32] = "I32"};

size_t ag__stored_tensor_count(const ag__stored_tensor *tensor) {
    size_t count = 1;
    for (size_t i = 0; i < tensor->rank; i++)
        count = ag__size_mul(count, tensor->shape[i]);
    return count;
}

static size_t stored_bytes(const ag__stored_tensor *tensor) {
    return ag__size_mul(ag__stored_tensor_count(tensor), ag__dtype_bytes(tensor->dtype));
}

/* "768, 2048" */
static const char *shape_text(size_t rank, const size_t *shape, char text[SHAPE_TEXT_BYTES]) {
    size_t length = 0;
    text[0]       = '\0';
    for (size_t i = 0; i < rank; i++)
        length += (size_t)snprintf(text + length, SHAPE_TEXT_BYTES - length, i ? ", %zu" : "%zu", shape[i]);
    return text;
}

/* ---- Reading ---- */

/* A tensor's place among the data, in bytes. */
typedef struct extent {
    size_t begin, end;
} extent;

static bool read_sizes(const cJSON *array, size_t most, size_t *sizes, size_t *count) {
    const cJSON *item;
    *count = 0;
    cJSON_ArrayForEach (item, array) {
        if (*count == most || !ag__json_as_size(item, &sizes[(*count)++])) return false;
    }
    return cJSON_IsArray(array);
}

static ag_status read_entry(const cJSON *entry, ag__stored_tensor *tensor, extent *place) {
    size_t offsets[2], n_offsets;
    tensor->name          = entry->string;
    tensor->foreign_dtype = cJSON_GetStringValue(ag__json_get(entry, "dtype"));
    if (!tensor->foreign_dtype) return AG__FAIL(AG_ERR_FILE, "it has no \"dtype\"");
    if (!read_sizes(ag__json_get(entry, "shape"), AG__STORED_MAX_RANK, tensor->shape, &tensor->rank))
        return AG__FAIL(AG_ERR_FILE, "\"shape\" must list at most %d whole numbers", AG__STORED_MAX_RANK);
    if (!read_sizes(ag__json_get(entry, "data_offsets"), 2, offsets, &n_offsets) || n_offsets != 2 ||
        offsets[0] > offsets[1])
        return AG__FAIL(AG_ERR_FILE, "\"data_offsets\" must be [begin, end]");
    *place = (extent){offsets[0], offsets[1]};

    for (size_t i = 0; i < AG__COUNT(dtype_names) && tensor->foreign_dtype; i++) {
        if (strcmp(tensor->foreign_dtype, dtype_names[i]) != 0) continue;
        tensor->dtype         = (ag__dtype)i;
        tensor->foreign_dtype = NULL;
    }
    bool is_packed = tensor->foreign_dtype && strcmp(tensor->foreign_dtype, AG__PACKED_DTYPE) == 0;
    if (is_packed) tensor->dtype = AG__I32;
    if ((!tensor->foreign_dtype || is_packed) && stored_bytes(tensor) != place->end - place->begin)
        return AG__FAIL(AG_ERR_FILE, "its shape needs %zu bytes, but it has %zu", stored_bytes(tensor),
                        place->end - place->begin);
    return AG_OK;
}

static int compare_extents(const void *left, const void *right) {
    const extent *a = left, *b = right;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const ag__stored_tensor *)left)->name, ((const ag__stored_tensor *)right)->name);
}

static ag_status check_coverage(extent *places, size_t count, size_t data_bytes) {
    size_t covered = 0;
    qsort(places, count, sizeof *places, compare_extents);
    for (size_t i = 0; i < count; covered = places[i++].end)
        if (places[i].begin != covered)
            return AG__FAIL(AG_ERR_FILE, "tensors %s at byte %zu of the data",
                            places[i].begin < covered ? "overlap" : "leave a gap", places[i].begin);
    if (covered > data_bytes)
        return AG__FAIL(AG_ERR_FILE, "cut short: the header lists %zu bytes of data, and there are %zu",
                        covered, data_bytes);
    if (covered < data_bytes)
        return AG__FAIL(AG_ERR_FILE, "%zu stray bytes follow the last tensor", data_bytes - covered);
    return AG_OK;
}

static ag_status read_entries(ag__safetensors *file, const char *data, size_t data_bytes, extent *places) {
    const cJSON *entry;
    cJSON_ArrayForEach (entry, file->header) {
        if (strcmp(entry->string, "__metadata__") == 0) continue;
        ag__stored_tensor *tensor = &file->tensors[file->n_tensors];
        extent            *place  = &places[file->n_tensors++];
        if (read_entry(entry, tensor, place) != AG_OK)
            return AG__CONTEXT(AG_ERR_FILE, "tensor \"%.200s\"", entry->string);
        tensor->data = data + ag__min(place->begin, data_bytes);
    }
    qsort(file->tensors, file->n_tensors, sizeof *file->tensors, compare_names);
    return check_coverage(places, file->n_tensors, data_bytes);
}

static ag_status read_header_length(const char *bytes, size_t size_bytes, uint64_t *header_bytes) {
    static const char lfs[] = "version https://git-lfs";
    if (size_bytes >= sizeof lfs && memcmp(bytes, lfs, sizeof lfs - 1) == 0)
        return AG__FAIL(AG_ERR_FILE, "a Git LFS pointer, not the weights: run \"git lfs pull\"");
    if (size_bytes <= LENGTH_BYTES) return AG__FAIL(AG_ERR_FILE, "cut short: only %zu bytes", size_bytes);
    memcpy(header_bytes, bytes, LENGTH_BYTES);
    if (bytes[LENGTH_BYTES] != '{' || *header_bytes > HEADER_LIMIT_BYTES)
        return AG__FAIL(AG_ERR_FILE, "not a safetensors file: no JSON header of at most %d bytes",
                        HEADER_LIMIT_BYTES);
    if (*header_bytes > size_bytes - LENGTH_BYTES) return AG__FAIL(AG_ERR_FILE, "cut short in its header");
    return AG_OK;
}

static ag_status read_contents(ag__safetensors *file, const char *bytes, size_t size_bytes) {
    uint64_t header_bytes;
    AG__TRY(read_header_length(bytes, size_bytes, &header_bytes));
    AG__TRY(ag__json_parse(&(ag__json_source){.name = "header"}, bytes + LENGTH_BYTES, header_bytes,
                           &file->header));
    size_t  room = (size_t)cJSON_GetArraySize(file->header) + 1, start = LENGTH_BYTES + header_bytes;
    extent *places   = calloc(room, sizeof *places);
    file->tensors    = calloc(room, sizeof *file->tensors);
    ag_status status = places && file->tensors ? read_entries(file, bytes + start, size_bytes - start, places)
                                               : AG__NO_MEMORY();
    free(places);
    return status;
}

ag_status ag__safetensors_parse(const char *name, const void *bytes, size_t size_bytes,
                                ag__safetensors *file) {
    *file            = (ag__safetensors){.path = ag__format("%s", name)};
    ag_status status = file->path ? read_contents(file, bytes, size_bytes) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__safetensors_close(file);
    return AG__CONTEXT(status, "%s", name);
}

ag_status ag__safetensors_open(const char *path, ag__safetensors *file) {
    ag__mapping mapping;
    *file = (ag__safetensors){0};
    AG__TRY(ag__file_map(path, &mapping));
    ag_status status = ag__safetensors_parse(path, mapping.data, mapping.size_bytes, file);
    if (status == AG_OK)
        file->mapping = mapping;
    else
        ag__file_unmap(&mapping);
    return status;
}

void ag__safetensors_close(ag__safetensors *file) {
    ag__file_unmap(&file->mapping);
    cJSON_Delete(file->header);
    free(file->tensors);
    free(file->path);
    *file = (ag__safetensors){0};
}

const ag__stored_tensor *ag__safetensors_find(const ag__safetensors *file, const char *name) {
    const ag__stored_tensor key = {.name = name};
    return file->n_tensors ? bsearch(&key, file->tensors, file->n_tensors, sizeof key, compare_names) : NULL;
}

const char *ag__safetensors_metadata(const ag__safetensors *file, const char *key) {
    return cJSON_GetStringValue(ag__json_get(ag__json_get(file->header, "__metadata__"), key));
}

ag_status ag__safetensors_expect(const ag__safetensors *file, const char *name, size_t rank,
                                 const size_t *shape, const ag__stored_tensor **out) {
    const ag__stored_tensor *tensor = ag__safetensors_find(file, name);
    char                     found[SHAPE_TEXT_BYTES], wanted[SHAPE_TEXT_BYTES];
    *out = NULL;
    if (!tensor) return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%s\" is missing", file->path, name);
    if (tensor->foreign_dtype || tensor->dtype == AG__I32)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: tensor \"%s\" is %s; only F32, F16 and BF16 are supported",
                        file->path, name, tensor->foreign_dtype ? tensor->foreign_dtype : "I32");
    if (tensor->rank != rank || (rank && memcmp(tensor->shape, shape, rank * sizeof *shape) != 0))
        return AG__FAIL(AG_ERR_FILE, "%s: tensor \"%s\" has shape [%s], where [%s] is needed", file->path,
                        name, shape_text(tensor->rank, tensor->shape, found),
                        shape_text(rank, shape, wanted));
    *out = tensor;
    return AG_OK;
}

/* ---- Writing ---- */

static void append_header(ag__string *json, const ag__stored_tensor *tensors, size_t n_tensors,
                          const char *const *metadata) {
    ag__string_printf(json, "{\"__metadata__\":{");
    for (size_t i = 0; metadata && metadata[i]; i++) {
        if (i) ag__string_append(json, i % 2 ? ":" : ",", 1);
        ag__json_append_string(json, metadata[i], strlen(metadata[i]));
    }
    ag__string_printf(json, "}");
    for (size_t i = 0, offset = 0; i < n_tensors; offset += stored_bytes(&tensors[i++])) {
        const ag__stored_tensor *tensor = &tensors[i];
        char                     shape[SHAPE_TEXT_BYTES];
        ag__string_printf(json, ",");
        ag__json_append_string(json, tensor->name, strlen(tensor->name));
        ag__string_printf(json, ":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
                          dtype_names[tensor->dtype], shape_text(tensor->rank, tensor->shape, shape), offset,
                          offset + stored_bytes(tensor));
    }
    size_t used = LENGTH_BYTES + json->length + 1;
    ag__string_printf(json, "}%*s", (int)(ag__round_up(used, DATA_ALIGN_BYTES) - used), "");
}

ag_status ag__safetensors_begin(ag__writer *writer, const char *path, const ag__stored_tensor *tensors,
                                size_t n_tensors, const char *const *metadata) {
    ag__string json = {0};
    *writer         = (ag__writer){.descriptor = -1};
    append_header(&json, tensors, n_tensors, metadata);
    ag_status status = json.failed ? AG__NO_MEMORY() : ag__writer_open(writer, path);
    if (status == AG_OK) {
        uint64_t header_bytes = json.length;
        ag__writer_write(writer, &header_bytes, LENGTH_BYTES);
        ag__writer_write(writer, json.data, json.length);
    }
    free(json.data);
    return status;
}

void ag__safetensors_append(ag__writer *writer, ag__dtype stored_dtype, const void *values, ag__dtype dtype,
                            size_t count) {
    if (dtype == stored_dtype) {
        ag__writer_write(writer, values, count * ag__dtype_bytes(dtype));
        return;
    }
    uint32_t piece[8192];
    for (size_t done = 0; done < count && !writer->error_number; done += AG__COUNT(piece)) {
        size_t n = ag__min(count - done, AG__COUNT(piece));
        ag__dtype_convert(piece, stored_dtype, (const char *)values + done * ag__dtype_bytes(dtype), dtype,
                          n);
        ag__writer_write(writer, piece, n * ag__dtype_bytes(stored_dtype));
    }
}

ag_status ag__safetensors_write(const char *path, const ag__stored_tensor *tensors, size_t n_tensors,
                                const char *const *metadata) {
    ag__writer writer;
    AG__TRY(ag__safetensors_begin(&writer, path, tensors, n_tensors, metadata));
    for (size_t i = 0; i < n_tensors; i++)
        ag__writer_write(&writer, tensors[i].data, stored_bytes(&tensors[i]));
    return ag__writer_commit(&writer);
}
