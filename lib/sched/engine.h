/* An engine runs one graph on one device. It keeps the device's copies of the weights, which all
 * of the graph's passes share. */
#ifndef AG_SCHED_ENGINE_H
#define AG_SCHED_ENGINE_H

#include "graph/graph.h"
#include "sched/device.h"

typedef struct ag__engine ag__engine;

/* Cheap: nothing is copied or compiled until a pass runs. The graph and the device outlive it. */
ag_status ag__engine_create(ag__graph *graph, ag_device *device, ag__engine **out);
void      ag__engine_destroy(ag__engine *engine);

/* To be called after a parameter's values, address or dtype were changed from outside. */
void ag__engine_weights_changed(ag__engine *engine);

#endif
