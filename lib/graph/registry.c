#include "graph/registry.h"

#include "base/error.h"
#include "base/options.h"
#include "builtin.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_NAME_BYTES = 48 };

const ag_node_type *ag_registry_type(const ag_registry *registry, size_t index) {
    static const ag_node_type *const BUILT_IN[] = {&ag__embedding_node, &ag__attention_node, &ag__ffn_node,
                                                   &ag__head_node};
    enum { N_BUILT_IN = 4 };
    if (index < N_BUILT_IN) return BUILT_IN[index];
    return registry && index - N_BUILT_IN < registry->types.count ? &registry->types.items[index - N_BUILT_IN]
                                                                  : NULL;
}

const ag_node_type *ag__registry_find(const ag_registry *registry, const char *name) {
    const ag_node_type *type;
    for (size_t i = 0; (type = ag_registry_type(registry, i)); i++)
        if (strcmp(type->name, name) == 0) break;
    return type;
}

static const char *keep(ag__arena *arena, const char *given, const char *name, const char *suffix) {
    char text[MAX_NAME_BYTES + 16];
    snprintf(text, sizeof text, "%s%s", given ? given : name, given ? "" : suffix);
    return ag__arena_string(arena, text, strlen(text));
}

ag_status ag__node_type_keep(ag_node_type *type, ag__arena *arena) {
    type->forward_kernel  = keep(arena, type->forward_kernel, type->name, "_forward");
    type->backward_kernel = keep(arena, type->backward_kernel, type->name, "_backward");
    type->name            = keep(arena, type->name, NULL, NULL);
    return type->name && type->forward_kernel && type->backward_kernel ? AG_OK : AG__NO_MEMORY();
}

ag_status ag_registry_create(ag_registry **out) {
    if (!out) return AG__FAIL(AG_ERR_INVALID, "ag_registry_create: out is NULL");
    *out = calloc(1, sizeof **out);
    return *out ? AG_OK : AG__NO_MEMORY();
}

void ag_registry_destroy(ag_registry *registry) {
    if (!registry) return;
    free(registry->types.items);
    free(registry->families.items);
    ag__arena_free(&registry->arena);
    free(registry);
}

/* These names become folders, MIL identifiers and JSON strings. */
static ag_status check_name(const char *name) {
    size_t length = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_");
    if (length > 0 && length <= MAX_NAME_BYTES && name[length] == '\0') return AG_OK;
    return AG__FAIL(AG_ERR_INVALID,
                    "\"%s\" cannot name a node type or kernel: use 1 to %d letters, digits and underscores",
                    name, MAX_NAME_BYTES);
}

ag_status ag__node_type_read(const ag_node_type *given, const char *name, ag_node_type *type) {
    AG__TRY(ag__options_read(given, type, sizeof *type, "ag_node_type"));
    if (name) type->name = name;
    if (!type->name || !type->forward)
        return AG__FAIL(AG_ERR_INVALID, "a node type needs a name and a forward function");
    if (type->layer != 0 && type->layer != AG_EMBEDDING && type->layer != AG_HEAD)
        return AG__FAIL(AG_ERR_INVALID, "the layer of a node type must be 0, AG_EMBEDDING or AG_HEAD");
    AG__TRY(check_name(type->name));
    if (type->forward_kernel) AG__TRY(check_name(type->forward_kernel));
    return type->backward_kernel ? check_name(type->backward_kernel) : AG_OK;
}

static ag_status append_type(ag_registry *registry, ag_node_type type) {
    AG__TRY(ag__node_type_keep(&type, &registry->arena));
    ag_node_type *slot = AG__PUSH(&registry->types);
    if (!slot) return AG__NO_MEMORY();
    *slot = type;
    return AG_OK;
}

ag_status ag_registry_add(ag_registry *registry, const ag_node_type *given) {
    ag_node_type type;
    if (!registry || !given)
        return AG__FAIL(AG_ERR_INVALID, "ag_registry_add: the registry or the type is NULL");
    AG__TRY(ag__node_type_read(given, NULL, &type));
    if (ag__registry_find(registry, type.name))
        return AG__FAIL(AG_ERR_INVALID, "there is already a node type \"%s\"", type.name);
    return append_type(registry, type);
}

ag_status ag__registry_copy(const ag_registry *registry, ag_registry **out) {
    *out = NULL;
    if (!registry) return AG_OK;
    AG__TRY(ag_registry_create(out));
    for (size_t i = 0; i < registry->types.count; i++)
        AG__TRY(append_type(*out, registry->types.items[i]));
    for (size_t i = 0; i < registry->families.count; i++)
        AG__TRY(ag_registry_add_family(*out, &registry->families.items[i]));
    return AG_OK;
}
