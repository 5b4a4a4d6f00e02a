/* A model: its config, its graph, the memory of its parameters, and what runs them. */
#ifndef AG_MODEL_MODEL_H
#define AG_MODEL_MODEL_H

#include <anegrad/model.h>

#include "base/gguf.h"
#include "base/safetensors.h"
#include "graph/graph.h"
#include "model/adapter.h"
#include "model/config.h"
#include "sched/runtime.h"

struct ag_model {
    ag_device   *device;
    ag__graph   *graph;
    ag__runtime *runtime;
    bool         is_loaded;   /* its weights came from a folder or a GGUF file */
    bool         is_from_mlx; /* and that is a quantized folder of mlx-lm */
    bool         has_trainer;
    bool         was_untied; /* against its config, because its folder has a head of its own */

    ag_registry *registry; /* a copy of the one that it was made with, or NULL */
    ag__config   config;
    uint64_t     seed;
    double       lora_alpha; /* such that the graph's scale is alpha / rank */
    bool         is_prepared;
    bool         has_finite_weights; /* ag__model_check_weights has passed */
    char        *folder;             /* the folder or GGUF file that it was loaded from, or NULL */
    char        *generation_config;  /* the text of that folder's generation_config.json, or NULL */
    AG__LIST(ag__safetensors) files; /* that parameters are mapped from */
    ag__gguf    gguf;                /* likewise. It is closed if the weights are in safetensors files. */
    ag__adapter adapter;             /* that was loaded on top */
};

/* A model of the same config on the same device, with no adapter and no values yet. */
ag_status ag__model_create_like(const ag_model *model, bool unties_head, ag_model **out);

/* Drops the stored head of a model that `was_untied`, which must not have been prepared. */
ag_status ag__model_tie_head(ag_model *model);

/* Until this is called a parameter has its dtype but may have no `data`: nothing has been drawn or
 * read, so a model larger than memory can be planned. Call it before each use of the weights; after
 * the first time it costs nothing. */
ag_status ag__model_prepare(ag_model *model);

/* Prepares the model, and gives every trainable parameter memory of the model's own, in place of a mapped
 * file's. Its type is ag__trained_dtype's. */
ag_status ag__model_make_trainable(ag_model *model, ag__dtype matrix_dtype);

/* Fails, naming the file, if one that a parameter is still mapped from has been changed. Call it before
 * keeping or reporting a result. */
ag_status ag__model_check_files(const ag_model *model);

/* Fails, naming the tensor, if a weight that is still mapped from a file is not finite. That means reading
 * them all, so call it only once a result has come out non-finite. After passing once it costs nothing. */
ag_status ag__model_check_weights(ag_model *model);

#endif
