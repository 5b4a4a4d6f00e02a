#ifndef AG_GRAPH_REGISTRY_H
#define AG_GRAPH_REGISTRY_H

#include "graph/graph.h"

struct ag_registry {
    AG__LIST(ag_node_type) types;
    AG__LIST(ag_family) families;
    ag__arena arena;
};

/* A registry with the same node types and families. NULL gives NULL. Destroy *out even on failure. */
ag_status ag__registry_copy(const ag_registry *registry, ag_registry **out);

const ag_node_type *ag__registry_find(const ag_registry *registry, const char *name); /* NULL if unknown */

/* Moves a type's strings into an arena, and gives it kernel names if it has none. */
ag_status ag__node_type_keep(ag_node_type *type, ag__arena *arena);

/* The family's own node for "embedding", "attention", "ffn" or "head", or NULL. `family` may be NULL. */
const ag_node_type *ag__family_node(const ag_family *family, const char *name);
/* Moves a family's strings and node types into an arena, and fills in its defaults. */
ag_status ag__family_keep(ag_family *family, ag__arena *arena);
/* Parses one of a family's JSON objects. NULL text gives an empty object. */
ag_status ag__family_json(const ag_family *family, const char *text, cJSON **out);
/* Checks a node type that a caller gave, and copies it into *type. A `name` replaces the type's own. */
ag_status ag__node_type_read(const ag_node_type *given, const char *name, ag_node_type *type);

#endif
