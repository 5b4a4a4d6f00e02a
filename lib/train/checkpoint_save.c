/* Writing a checkpoint, straight from the trainer's memory. */
#include "train/checkpoint.h"

#include "base/encoding.h"
#include "base/json.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdlib.h>

/* An exponent of all ones carries into the sign. Packed moments are finite whatever their bits. */
static bool all_finite(const void *values, ag__dtype dtype, size_t count) {
    uint32_t carry = 0, exponent = dtype == AG__F16 ? 0x7c00 : 0x7f80, lowest_bit = exponent & -exponent;
    for (size_t i = 0; dtype == AG__F32 && i < count; i++)
        carry |= (ag__float_bits(((const float *)values)[i]) >> 16 & exponent) + lowest_bit;
    for (size_t i = 0; ag__dtype_bytes(dtype) == 2 && i < count; i++)
        carry |= (((const uint16_t *)values)[i] & exponent) + lowest_bit;
    return !(carry >> 15);
}

static ag_status checksum_data(const ag__checkpoint_tensors *tensors, uint64_t *checksum) {
    *checksum = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const ag__stored_tensor *tensor     = &tensors->items[i];
        size_t                   size_bytes = ag__checkpoint_tensor_bytes(tensor);
        uint64_t                 hash       = ag__checkpoint_hash_name(tensor->name);
        for (size_t at = 0; at < size_bytes; at += AG__CHECKPOINT_PIECE_BYTES) {
            const char *piece       = (const char *)tensor->data + at;
            size_t      piece_bytes = ag__min(AG__CHECKPOINT_PIECE_BYTES, size_bytes - at);
            if (!all_finite(piece, tensor->dtype, piece_bytes / ag__dtype_bytes(tensor->dtype)))
                return AG__FAIL(AG_ERR_DIVERGED, "%s is not finite, so no checkpoint was written",
                                tensor->name);
            hash = ag__hash_bytes(hash, piece, piece_bytes);
        }
        *checksum += hash;
    }
    return AG_OK;
}

static ag_status progress_text(const ag_trainer *trainer, char **out) {
    const ag__progress *progress = &trainer->progress;
    const ag__graph    *graph    = trainer->model->graph;
    ag__string          json     = {0};
    ag__string_printf(&json, "{\"steps\":%" PRIu64 ",\"updates\":%" PRIu64, progress->steps,
                      progress->updates);
    ag__string_printf(&json, ",\"skipped_in_a_row\":%" PRIu64, progress->skipped_in_a_row);
    ag__string_printf(&json, ",\"calm_steps\":%" PRIu64 ",\"loss_scale\":", progress->steps_at_scale);
    ag__json_append_number(&json, progress->loss_scale);
    ag__string_printf(&json, ",\"range_shifts\":[");
    for (size_t i = 0; i < graph->n_nodes; i++)
        ag__string_printf(&json, "%s%d", i ? "," : "", graph->nodes[i].range_shift);
    ag__string_printf(&json, "]}");
    return ag__string_finish(&json, out);
}

static ag_status identity_text(const ag__graph *graph, char **out) {
    cJSON *identity;
    AG__TRY(ag__checkpoint_identity(graph, &identity));
    ag__string json = {0};
    ag__json_append(&json, identity, false);
    cJSON_Delete(identity);
    return ag__string_finish(&json, out);
}

static ag_status write_file(const char *path, const ag__checkpoint_tensors *tensors, const char *identity,
                            const char *progress, const char *note) {
    uint64_t checksum;
    AG__TRY(checksum_data(tensors, &checksum));
    ag__checksum_text of_data = ag__checkpoint_checksum_text(checksum);
    const char       *version = ag__checkpoint_is_lean(tensors->items, tensors->count)
                                    ? AG__CHECKPOINT_LEAN_VERSION
                                    : AG__CHECKPOINT_PLAIN_VERSION;
    /* clang-format off */
    const char *metadata[] = {"header_checksum", NULL, /* of the entries below */
                              "data_checksum",   of_data.digits,
                              "format",          AG__CHECKPOINT_FORMAT,
                              "version",         version,
                              "model",           identity,
                              "progress",        progress,
                              "note",            note,
                              NULL};
    /* clang-format on */
    checksum = ag__checkpoint_hash_shapes(tensors->items, tensors->count);
    for (size_t i = 2; i + 1 < AG__COUNT(metadata); i += 2)
        checksum += ag__checkpoint_hash_entry(metadata[i], metadata[i + 1]);
    ag__checksum_text of_header = ag__checkpoint_checksum_text(checksum);
    metadata[1]                 = of_header.digits;
    return ag__safetensors_write(path, tensors->items, tensors->count, metadata);
}

/* Other bytes would be replaced on their way into the header, and the file would then fail its checksum. */
static ag_status check_note(const char *note) {
    size_t length = strlen(note);
    if (length > AG__CHECKPOINT_PIECE_BYTES)
        return AG__FAIL(AG_ERR_INVALID, "a checkpoint's note is at most 1 MiB, not %zu bytes", length);
    if (ag__utf8_valid_length(note, length) != length)
        return AG__FAIL(AG_ERR_INVALID, "a checkpoint's note must be UTF-8");
    return AG_OK;
}

ag_status ag_checkpoint_save(const ag_trainer *trainer, const char *path, const char *note) {
    if (!trainer || !path) return AG__FAIL(AG_ERR_INVALID, "ag_checkpoint_save needs a trainer and a path");
    if (!note) note = "";
    AG__TRY(check_note(note));
    ag__checkpoint_tensors tensors;
    AG__TRY(ag__checkpoint_list(trainer, &tensors));
    char     *identity = NULL, *progress = NULL;
    ag_status status = identity_text(trainer->model->graph, &identity);
    if (status == AG_OK) status = progress_text(trainer, &progress);
    if (status == AG_OK) status = write_file(path, &tensors, identity, progress, note);
    free(progress);
    free(identity);
    ag__arena_free(&tensors.arena);
    return status;
}
