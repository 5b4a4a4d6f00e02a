/* What the writer and the reader of checkpoints share: the tensors, the checksums and the model's identity.
 */
#ifndef AG_TRAIN_CHECKPOINT_H
#define AG_TRAIN_CHECKPOINT_H

#include <anegrad/checkpoint.h>

#include "base/safetensors.h"
#include "train/trainer.h"

#define AG__CHECKPOINT_FORMAT "anegrad-checkpoint"
/* Version 1 is all fp32. Version 2 also has the tensors of lean rules, and is written only if it must be. */
#define AG__CHECKPOINT_PLAIN_VERSION "1"
#define AG__CHECKPOINT_LEAN_VERSION "2"

/* Tensors are hashed in pieces of this size, so it is a part of the format. */
enum { AG__CHECKPOINT_PIECE_BYTES = 1 << 20 };

/* Each trainable parameter and then its optimizer state. `data` points into the trainer. */
typedef struct ag__checkpoint_tensors {
    ag__stored_tensor *items;
    size_t             count;
    ag__arena          arena; /* freeing it ends the list */
} ag__checkpoint_tensors;

ag_status ag__checkpoint_list(const ag_trainer *trainer, ag__checkpoint_tensors *tensors);
/* The same for what a file of this trainer's parameters should hold. The type of each stored weight says
 * which rule's state goes with it. `data` is NULL. */
ag_status ag__checkpoint_list_stored(const ag_trainer *trainer, const ag__safetensors *file,
                                     ag__checkpoint_tensors *tensors);

static inline size_t ag__checkpoint_tensor_bytes(const ag__stored_tensor *tensor) {
    return ag__stored_tensor_count(tensor) * ag__dtype_bytes(tensor->dtype);
}

bool ag__checkpoint_is_lean(const ag__stored_tensor *tensors, size_t n_tensors);

/* A checksum is a sum of one hash for each part, so the order of the parts does not matter. The header's
 * parts are its tensors' shapes and its metadata, less "header_checksum". The data's parts are the
 * tensors: the hash of the name, continued by ag__hash_bytes over each piece. */
uint64_t ag__checkpoint_hash_name(const char *name);
uint64_t ag__checkpoint_hash_entry(const char *key, const char *value);
uint64_t ag__checkpoint_hash_shapes(const ag__stored_tensor *tensors, size_t n_tensors);

typedef struct ag__checksum_text {
    char digits[17];
} ag__checksum_text;

ag__checksum_text ag__checkpoint_checksum_text(uint64_t checksum);

/* The checksums that an open file's contents have, whatever it says that they are. */
uint64_t  ag__checkpoint_header_checksum(const ag__safetensors *file);
ag_status ag__checkpoint_data_checksum(const ag__safetensors *file, uint64_t *checksum);

/* Reads an open file's tensors, and sums their hashes (checkpoint_read.c). */
typedef struct ag__checkpoint_reader {
    const ag__safetensors *file;
    int                    descriptor;
    char                  *buffer;
    uint64_t               checksum;
    bool                   has_converted;
} ag__checkpoint_reader;

ag_status ag__checkpoint_reader_open(const ag__safetensors *file, ag__checkpoint_reader *reader);
void      ag__checkpoint_reader_close(ag__checkpoint_reader *reader);
/* Into the trainer, whose rules may differ from the file's. The file has been found to hold `stored`. */
ag_status ag__checkpoint_read_state(ag__checkpoint_reader *reader, const ag__checkpoint_tensors *stored,
                                    ag_trainer *trainer);

/* The settings that decide what a model computes, as an object that is freed with cJSON_Delete. */
ag_status ag__checkpoint_identity(const ag__graph *graph, cJSON **out);

/* Whether the model that wrote a checkpoint had its head tied to its embedding. */
ag_status ag__checkpoint_is_tied(const char *path, bool *is_tied);

#endif
