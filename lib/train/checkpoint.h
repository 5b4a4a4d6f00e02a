/* What the writer and the reader of checkpoints share: the tensors, the checksums and the model's identity.
 */
#ifndef AG_TRAIN_CHECKPOINT_H
#define AG_TRAIN_CHECKPOINT_H

#include <anegrad/checkpoint.h>

#include "base/safetensors.h"
#include "train/trainer.h"

#define AG__CHECKPOINT_FORMAT "anegrad-checkpoint"
#define AG__CHECKPOINT_VERSION "1"

/* Tensors are hashed in pieces of this size, so it is a part of the format. */
enum { AG__CHECKPOINT_PIECE_BYTES = 1 << 20 };

/* Each trainable parameter and then its optimizer state. `data` points into the trainer. */
typedef struct ag__checkpoint_tensors {
    ag__stored_tensor *items;
    size_t             count, per_param;
    ag__arena          arena; /* freeing it ends the list */
} ag__checkpoint_tensors;

ag_status ag__checkpoint_list(const ag_trainer *trainer, ag__checkpoint_tensors *tensors);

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

/* The settings that decide what a model computes, as an object that is freed with cJSON_Delete. */
ag_status ag__checkpoint_identity(const ag__graph *graph, cJSON **out);

/* Whether the model that wrote a checkpoint had its head tied to its embedding. */
ag_status ag__checkpoint_is_tied(const char *path, bool *is_tied);

#endif
