/* Checkpoints: all that a trainer needs to go on as if it had never stopped, in one safetensors file
 * that any device can load. docs/training.md describes the format. */
#ifndef ANEGRAD_CHECKPOINT_H
#define ANEGRAD_CHECKPOINT_H

#include "train.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the trainable weights, the optimizer's state and `note`. The note is the caller's own metadata, such
 * as its place in the data: UTF-8 text, or NULL. The save is atomic, so a crash or a failure leaves what was
 * at `path` before. A state that is not finite is refused with AG_ERR_DIVERGED. */
AG_API ag_status ag_checkpoint_save(const ag_trainer *trainer, const char *path, const char *note);

/* Checks the whole file, then loads it into the trainer and its model. The trainer keeps its own options.
 * Damage is AG_ERR_FILE, another model is AG_ERR_INVALID and a later format is AG_ERR_UNSUPPORTED; none
 * of these changes anything. */
AG_API ag_status ag_checkpoint_load(ag_trainer *trainer, const char *path);

/* Reads and checks the header alone. *note is freed with ag_free. */
AG_API ag_status ag_checkpoint_read_note(const char *path, char **note);

#ifdef __cplusplus
}
#endif
#endif
