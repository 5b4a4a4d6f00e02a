/* How much memory running a model takes, from its plan alone. Nothing large is allocated or read. */
#ifndef AG_INFERENCE_MEMORY_H
#define AG_INFERENCE_MEMORY_H

#include <anegrad/model.h>

#include "lower/plan.h"

/* In bytes. The parameters' own memory is not counted. */
typedef struct ag__plan_memory {
    size_t activations;   /* the buffers between kernels, and the scratch inside them */
    size_t caches;        /* keys and values */
    size_t weight_copies; /* in the device's precision */
    size_t released;      /* frozen weights whose mapped pages leave memory once they are copied */
} ag__plan_memory;

ag_status ag__plan_memory_count(const ag_model *model, const ag__plan *plan, ag__plan_memory *out);

/* For scoring in passes of at most batch x seq tokens. `packed_tokens` is the most that a pass really has, or
 * 0 for full rows. */
ag_status ag__score_memory_count(const ag_model *model, size_t batch, size_t seq, size_t packed_tokens,
                                 ag__plan_memory *out);
/* Whether the device already holds its copies of the weights. */
bool ag__has_weight_copies(const ag_model *model);

/* Fails with AG_ERR_MEMORY if the process has no room for a decoder whose widest plan is this. Memory is
 * allocated lazily, so without this the system would kill the process once the cache fills. */
ag_status ag__decoder_check_memory(const ag_model *model, ag__plan_spec spec);

#endif
