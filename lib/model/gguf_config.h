/* The config.json that a GGUF file's metadata stands for. It undoes what export/gguf_model.c does. */
#ifndef AG_MODEL_GGUF_CONFIG_H
#define AG_MODEL_GGUF_CONFIG_H

#include "model/gguf_layout.h"

/* The family is the one whose `gguf` object names the file's architecture. *out is freed with cJSON_Delete,
 * and is NULL on failure. */
ag_status ag__gguf_read_config(ag__gguf *file, const ag_registry *registry, cJSON **out);

/* ---- Parts of reading. Their messages lack the file's name. ---- */

typedef struct ag__gguf_reading {
    ag__gguf       *file;
    cJSON          *config;              /* so far */
    ag__gguf_layout layout;              /* with no `config` */
    cJSON          *keys, *renamed_keys; /* the family's */
    size_t          n_layers;
    double          head_dim, context_length;
} ag__gguf_reading;

/* ag__gguf_number, for a key of the architecture. */
static inline ag_status ag__gguf_read_number(const ag__gguf_reading *r, const char *name, double *value) {
    return ag__gguf_number(r->file, r->layout.architecture, name, value);
}

ag_status ag__gguf_read_rope(const ag__gguf_reading *r);

#endif
