/* A save in progress, shared by the writers of each format. */
#ifndef AG_EXPORT_SAVING_H
#define AG_EXPORT_SAVING_H

#include "base/folder_save.h"
#include "export/save.h"
#include "model/weights.h"

typedef enum ag__save_format { AG__SAVE_TRANSFORMERS, AG__SAVE_PEFT } ag__save_format;

/* Set the first four fields and zero the rest. ag__saving_end ends it, whatever has failed. */
typedef struct ag__saving {
    const ag_model  *model;
    ag__save_format  format;
    ag__dtype        dtype;
    ag__save_options options;

    ag__folder_save files;
    double          update_squares, lost_squares; /* sums over the merged weights */
} ag__saving;

/* Writes all files, but does not put them in place: ag__folder_save_commit does. */
ag_status ag__saving_write(ag__saving *saving, const char *folder);
void      ag__saving_end(ag__saving *saving);

/* Writes the safetensors file: the adapter alone, or the weights with the adapter merged in. */
ag_status ag__saving_write_weights(ag__saving *saving, const char *path);

#endif
