/* Reading a checkpoint's tensors. They do not come through the mapping, whose pages would stay resident
 * beside the trainer's own copy. */
#include "train/checkpoint.h"

#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    /* A parameter is read this many values at a time, which is whole pieces of each of its tensors. */
    STRETCH_VALUES = AG__CHECKPOINT_PIECE_BYTES,
    STRETCH_BYTES  = STRETCH_VALUES * sizeof(float),
    MAX_ARRAYS     = 1 + AG__MAX_STATES
};

ag_status ag__checkpoint_reader_open(const ag__safetensors *file, ag__checkpoint_reader *reader) {
    *reader = (ag__checkpoint_reader){file, .descriptor = open(file->path, O_RDONLY | O_CLOEXEC)};
    if (reader->descriptor < 0)
        return AG__FAIL(AG_ERR_FILE, "%s: cannot open: %s", file->path, strerror(errno));
    reader->buffer = malloc((size_t)MAX_ARRAYS * STRETCH_BYTES);
    if (reader->buffer) return AG_OK;
    close(reader->descriptor);
    return AG__NO_MEMORY();
}

void ag__checkpoint_reader_close(ag__checkpoint_reader *reader) {
    free(reader->buffer);
    close(reader->descriptor);
}

/* What is left of one tensor. */
typedef struct cursor {
    size_t   offset_bytes, left_bytes;
    uint64_t hash;
} cursor;

static cursor cursor_at(const ag__safetensors *file, const ag__stored_tensor *tensor) {
    return (cursor){(size_t)((const unsigned char *)tensor->data - file->mapping.data),
                    ag__checkpoint_tensor_bytes(tensor), ag__checkpoint_hash_name(tensor->name)};
}

/* Reads that many more pieces, or as many as are left. */
static ag_status read_pieces(const ag__checkpoint_reader *reader, cursor *at, char *to, size_t n_pieces) {
    for (; n_pieces > 0 && at->left_bytes > 0; n_pieces--) {
        size_t piece_bytes = ag__min(AG__CHECKPOINT_PIECE_BYTES, at->left_bytes);
        for (size_t done = 0; done < piece_bytes;) {
            ssize_t got =
                pread(reader->descriptor, to + done, piece_bytes - done, (off_t)(at->offset_bytes + done));
            if (got < 0 && errno == EINTR) continue;
            if (got <= 0)
                return AG__FAIL(AG_ERR_FILE, "%s: cannot read: %s", reader->file->path,
                                got ? strerror(errno) : "it was cut short");
            done += (size_t)got;
        }
        at->hash = ag__hash_bytes(at->hash, to, piece_bytes);
        at->offset_bytes += piece_bytes;
        at->left_bytes -= piece_bytes;
        to += piece_bytes;
    }
    return AG_OK;
}

ag_status ag__checkpoint_data_checksum(const ag__safetensors *file, uint64_t *checksum) {
    ag__checkpoint_reader reader;
    AG__TRY(ag__checkpoint_reader_open(file, &reader));
    ag_status status = AG_OK;
    *checksum        = 0;
    for (size_t i = 0; i < file->n_tensors && status == AG_OK; i++) {
        cursor at = cursor_at(file, &file->tensors[i]);
        while (at.left_bytes > 0 && status == AG_OK)
            status = read_pieces(&reader, &at, reader.buffer, 1);
        *checksum += at.hash;
    }
    ag__checkpoint_reader_close(&reader);
    return status;
}

static ag_status read_in_place(const ag__checkpoint_reader *reader, cursor *arrays, ag_trainer *trainer,
                               size_t index) {
    AG__TRY(read_pieces(reader, &arrays[0], trainer->model->graph->params.items[index].data, SIZE_MAX));
    for (size_t i = 0; i < ag__optimizer_rule_of(trainer->optimizer, index)->n_states; i++)
        AG__TRY(
            read_pieces(reader, &arrays[1 + i], ag__optimizer_state(trainer->optimizer, index, i), SIZE_MAX));
    return AG_OK;
}

static ag_status read_and_convert(const ag__checkpoint_reader *reader, cursor *arrays,
                                  const ag__optimizer_rule *rule, ag_trainer *trainer, size_t index) {
    const ag__param *param = &trainer->model->graph->params.items[index];
    ag__update_span  span  = {param, .weights = reader->buffer};
    for (; span.first < ag__param_size(param); span.first += span.count) {
        span.count = ag__min(STRETCH_VALUES, ag__param_size(param) - span.first);
        AG__TRY(read_pieces(reader, &arrays[0], span.weights, ag__dtype_bytes(rule->weight_dtype)));
        for (size_t i = 0; i < rule->n_states; i++) {
            span.states[i] = reader->buffer + (1 + i) * STRETCH_BYTES;
            AG__TRY(read_pieces(reader, &arrays[1 + i], span.states[i], rule->states[i].item_bytes));
        }
        ag__optimizer_import(trainer->optimizer, index, rule, span);
    }
    return AG_OK;
}

ag_status ag__checkpoint_read_state(ag__checkpoint_reader *reader, const ag__checkpoint_tensors *stored,
                                    ag_trainer *trainer) {
    const ag__graph         *graph = trainer->model->graph;
    const ag__stored_tensor *next  = stored->items;
    for (size_t index = 0; index < graph->params.count; index++) {
        if (!graph->params.items[index].trainable) continue;
        const ag__optimizer_rule *rule               = ag__adamw_rule(next->dtype);
        cursor                    arrays[MAX_ARRAYS] = {{0}};
        for (size_t i = 0; i <= rule->n_states; i++)
            arrays[i] = cursor_at(reader->file, ag__safetensors_find(reader->file, (next++)->name));
        bool converts = rule != ag__optimizer_rule_of(trainer->optimizer, index);
        AG__TRY(converts ? read_and_convert(reader, arrays, rule, trainer, index)
                         : read_in_place(reader, arrays, trainer, index));
        for (size_t i = 0; i <= rule->n_states; i++)
            reader->checksum += arrays[i].hash;
        reader->has_converted |= converts;
    }
    return AG_OK;
}
