/* A save in progress, shared by the writers of each format. */
#ifndef AG_EXPORT_SAVING_H
#define AG_EXPORT_SAVING_H

#include "base/folder_save.h"
#include "export/merge.h"
#include "export/save.h"

typedef struct ag__saving ag__saving;

/* A kind of folder: a config, and one safetensors file. */
typedef struct ag__folder_format {
    const char *config_name, *weights_name;
    bool        is_adapter;
    ag_status (*make_config)(const ag__saving *saving, cJSON **out); /* *out is freed even on failure */
    ag_status (*write_weights)(ag__saving *saving, const char *path);
} ag__folder_format;

extern const ag__folder_format ag__transformers_format, ag__peft_format, ag__mlx_format;

/* Set the first five fields and zero the rest. ag__saving_end ends it, whatever has failed. */
struct ag__saving {
    const ag_model          *model;
    const ag__folder_format *format; /* NULL for GGUF */
    ag__dtype                dtype;
    ag__save_options         options;
    ag__block_format         blocks; /* for GGUF. A matrix that cannot be in blocks then has the dtype. */

    ag__folder_save files;
    ag__writer      writer; /* of the weights */
    ag__merged_list merged;
};

/* Lists a folder's files in `files`. Nothing is written yet. */
ag_status ag__saving_plan(ag__saving *saving, const char *folder);
ag_status ag__saving_write(ag__saving *saving);
void      ag__saving_end(ag__saving *saving);

/* As ag__safetensors_begin, for an adapter. It records how the base was quantized on loading. */
ag_status ag__saving_begin_adapter(ag__saving *saving, const char *path, const ag__stored_tensor *tensors,
                                   size_t n_tensors, const char *format);
/* Fails with AG_ERR_CANCELLED if the caller asks to stop. */
ag_status ag__saving_go_on(const ag__saving *saving);
/* Appends values to the weights' file as `dtype`. It fails if one is too large for that. */
ag_status ag__saving_append(ag__saving *saving, const char *name, ag__dtype dtype, const float *values,
                            size_t count);

#endif
