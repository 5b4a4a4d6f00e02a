/* How a GGUF file holds a model's parameters: their names, and the changes that llama.cpp expects in their
 * values. It comes from the family's `gguf` object, which docs/export.md describes, and serves for writing
 * and for reading. */
#ifndef AG_MODEL_GGUF_LAYOUT_H
#define AG_MODEL_GGUF_LAYOUT_H

#include "base/gguf.h"
#include "model/model.h"

#define AG__GGUF_HEAD "output.weight"
#define AG__GGUF_ROPE_FACTORS "rope_freqs.weight"
#define AG__GGUF_ROPE_SHORT_FACTORS "rope_factors_short.weight"
#define AG__GGUF_ROPE_LONG_FACTORS "rope_factors_long.weight"

/* Zeroed is empty; cJSON_Delete(layout.json) ends it. */
typedef struct ag__gguf_layout {
    const ag__config *config;
    cJSON            *json;
    const char       *architecture;
} ag__gguf_layout;

/* Fails with AG_ERR_UNSUPPORTED if GGUF cannot hold the family, or the model has custom nodes. */
ag_status ag__gguf_layout_read(const ag__config *config, ag__gguf_layout *layout);
/* Whether the list `key` of the family's object has that string. */
bool ag__gguf_layout_lists(const ag__gguf_layout *layout, const char *key, const char *item);

/* The file holds (value + offset) factor. */
typedef struct ag__gguf_place {
    char  name[64];
    float offset, factor;
    /* Above 0, the rows of each head are interleaved: llama.cpp rotates neighbouring channels in some
     * architectures, where transformers pairs channel i with i + head_dim / 2. */
    size_t head_rows;
    /* A file may hold Q, K and V as one tensor of `fused_rows` rows. For other parameters that is 0. */
    char   fused_name[64];
    size_t fused_rows, first_fused_row;
} ag__gguf_place;

/* Fails with AG_ERR_UNSUPPORTED for a parameter that the architecture has no place for. */
ag_status ag__gguf_place_of(const ag__gguf_layout *layout, const char *param_name, ag__gguf_place *place);

/* The parameter's row that is stored as that row of the file. */
size_t ag__gguf_param_row(const ag__gguf_place *place, size_t file_row);
/* Turns rows of a parameter into the file's, or back. They are a whole number of heads. */
void ag__gguf_convert_rows(const ag__gguf_place *place, bool to_file, const float *from, size_t n_rows,
                           size_t cols, float *to);

/* Gives each parameter of the model its values from the file, whose bytes must outlive the model. */
ag_status ag__gguf_map_params(const ag__gguf_layout *layout, const ag__gguf *file, ag_model *model);

#endif
