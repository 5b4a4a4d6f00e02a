/* Where a model's parameters get their values: drawn, mapped from a folder or a GGUF file, or from a PEFT
 * adapter. */
#ifndef AG_MODEL_WEIGHTS_H
#define AG_MODEL_WEIGHTS_H

#include "model/model.h"

#define AG__WEIGHTS_FILE "model.safetensors"

/* ---- One parameter ---- */

/* Its initial values, which depend on the seed and its name alone. */
void ag__param_draw(const ag__param *param, uint64_t seed, float *values);

/* Its name, rank and shape in a file. */
ag__stored_tensor ag__param_layout(const ag__param *param);

/* Points it at the tensor `name` of a file, if the shapes agree. */
ag_status ag__param_map(ag__param *param, const ag__safetensors *file, const char *name);

/* Draws it, or transposes it from its file, if it has no values yet. Mapped values may still be misaligned.
 */
ag_status ag__param_realize(ag__param *param, uint64_t seed);

/* As ag__param_values, with the model's fastest instructions. The values are whole blocks. */
void ag__param_read(const ag_model *model, const ag__param *param, size_t first, size_t count, float *values);
/* Lets those values leave memory, if they are mapped from a file. */
void ag__param_release(const ag__param *param, size_t first, size_t count);
/* Fails, naming the tensor and the row, if a value in `data` is not finite. */
ag_status ag__param_check_finite(const ag_model *model, const ag__param *param);

/* ---- Folders ---- */

/* Opens a file that then lives as long as the model. *file lasts until the next call. */
ag_status ag__model_open_file(ag_model *model, const char *path, const ag__safetensors **file);

/* The tensors in a model's folder. free(items) ends it. */
typedef struct ag__folder_tensor {
    size_t                   file; /* among the model's */
    const ag__stored_tensor *tensor;
} ag__folder_tensor;
typedef AG__LIST(ag__folder_tensor) ag__folder_tensors;

/* Opens the weight files. If the config ties a head that is stored with other values, it unties it. */
ag_status ag__model_open_folder(ag_model *model, ag__folder_tensors *tensors);
/* Maps all parameters but the adapter's. Where the model's graph was changed, `stored_graph` is the one that
 * the folder was saved with, and otherwise NULL. A parameter that it lacks is new, and is left to be drawn.
 */
ag_status ag__model_map_folder(ag_model *model, const ag__folder_tensors *tensors,
                               const ag__graph *stored_graph);

/* Tensors that a changed graph has no use for. */
typedef struct ag__dropped_tensors {
    size_t      count;
    const char *first;
} ag__dropped_tensors;

/* Reports those, and the parameters that are new. Fails if any other parameter is still without values. */
ag_status ag__model_end_mapping(ag_model *model, const ag__graph *stored_graph, ag__dropped_tensors dropped);

/* ---- Quantized folders of mlx-lm ---- */

/* A matrix is three tensors: NAME.weight with its integers, NAME.scales and NAME.biases. */
typedef struct ag__mlx_matrix {
    const ag__stored_tensor *integers, *scales, *biases;
} ag__mlx_matrix;

/* Takes mlx-lm's quantization settings out of a config, and sets *is_quantized if it had them. */
ag_status ag__mlx_take_settings(cJSON *config, bool *is_quantized);
bool      ag__mlx_is_packed(const ag__stored_tensor *tensor);
/* Copies the integers into blocks of the parameter's own. The caller adds the file to a message. */
ag_status ag__mlx_load_matrix(ag__param *param, ag__mlx_matrix matrix);

/* ---- GGUF files ---- */

/* As ag__model_map_folder, from model->gguf. `stored_config` is the file's, without any changes. */
ag_status ag__model_map_gguf(ag_model *model, const ag__config *stored_config, const ag__graph *stored_graph);

#endif
