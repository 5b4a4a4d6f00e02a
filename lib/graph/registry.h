#ifndef AG_GRAPH_REGISTRY_H
#define AG_GRAPH_REGISTRY_H

#include "graph/graph.h"

const ag_node_type *ag__registry_find(const ag_registry *registry, const char *name); /* NULL if unknown */

/* Moves a type's strings into an arena, and gives it kernel names if it has none. */
ag_status ag__node_type_keep(ag_node_type *type, ag__arena *arena);

#endif
