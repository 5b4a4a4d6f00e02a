/* An engine runs one graph on one device. It keeps the device's copies of the weights, which all
 * of the graph's passes share. */
#ifndef AG_SCHED_ENGINE_H
#define AG_SCHED_ENGINE_H

#include "graph/graph.h"
#include "sched/device.h"

/* Some rows of a parameter, in the device's precision. It lasts as long as the engine. */
typedef struct ag__weight {
    size_t             first_row, n_rows, pitch;
    ag__buffer         buffer;
    bool               is_stale;
    struct ag__weight *next; /* of the same parameter */
} ag__weight;

/* What passes were bound to. */
typedef struct ag__param_state {
    const void *data;
    ag__dtype   dtype;
    ag__weight *weights;
} ag__param_state;

typedef struct ag__engine {
    ag__graph       *graph;
    ag_device       *device;
    ag__param_state *params;
    uint64_t         layout_version; /* changes when a parameter moves: plans are made again */
    uint64_t         baked_version;  /* changes with a baked weight: kernels are compiled again */
    bool             has_stale_weights;
    struct ag__pass *scoring; /* kept for the next call of the same shape */
} ag__engine;

/* Cheap: nothing is copied or compiled until a pass runs. The graph and the device outlive it. */
ag_status ag__engine_create(ag__graph *graph, ag_device *device, ag__engine **out);
void      ag__engine_destroy(ag__engine *engine);

/* To be called after a parameter's values, address or dtype were changed from outside. */
void ag__engine_weights_changed(ag__engine *engine);

/* The device's copy of those rows, made if need be. It is filled by ag__engine_refresh. */
ag_status ag__engine_weight(ag__engine *engine, size_t param, size_t first_row, size_t n_rows, size_t pitch,
                            const ag__weight **out);
ag_status ag__engine_refresh(ag__engine *engine);

/* Brackets an update that writes the trained parameters and their copies in one pass. */
ag_status ag__engine_begin_update(ag__engine *engine);
void      ag__engine_end_update(ag__engine *engine);

/* Buffers: the device's own if `on_device` and it has such, and otherwise plain memory. */
ag_status ag__buffer_create(ag_device *device, size_t size_bytes, bool on_device, ag__buffer *buffer);
void      ag__buffer_destroy(ag_device *device, ag__buffer *buffer); /* accepts a zeroed one */

static inline ag_status ag__buffer_lock(ag_device *device, const ag__buffer *buffer, bool writes) {
    return buffer->handle ? device->ops->buffer_lock(device, buffer, writes) : AG_OK;
}

static inline void ag__buffer_unlock(ag_device *device, const ag__buffer *buffer, bool writes) {
    if (buffer->handle) device->ops->buffer_unlock(device, buffer, writes);
}

#endif
