/* The registry's model families. */
#include "graph/registry.h"

#include "base/json.h"
#include "base/options.h"
#include "builtin.h"

#include <string.h>

enum { N_ROLES = 4 };

static const char *const ROLES[N_ROLES] = {"embedding", "attention", "ffn", "head"};

const ag_family *ag_registry_family(const ag_registry *registry, size_t index) {
    static const ag_family *const BUILT_IN[] = {
#define AG_FAMILY(name) &ag__##name##_family,
#include "families.def"
#undef AG_FAMILY
    };
    size_t n_built_in = sizeof BUILT_IN / sizeof(const ag_family *);
    if (index < n_built_in) return BUILT_IN[index];
    index -= n_built_in;
    return registry && index < registry->families.count ? &registry->families.items[index] : NULL;
}

const ag_node_type *ag__family_node(const ag_family *family, const char *name) {
    if (!family) return NULL;
    const ag_node_type *nodes[N_ROLES] = {family->embedding, family->attention, family->ffn, family->head};
    for (size_t i = 0; i < N_ROLES; i++)
        if (strcmp(name, ROLES[i]) == 0) return nodes[i];
    return NULL;
}

/* It takes the names of the built-in node that it replaces, and of that node's kernels. */
static ag_status keep_node(const ag_node_type **node, const char *role, ag__arena *arena) {
    if (!*node) return AG_OK;
    const ag_node_type *built_in = ag__registry_find(NULL, role);
    ag_node_type       *copy     = ag__arena_alloc(arena, 1, sizeof *copy);
    if (!copy) return AG__NO_MEMORY();
    AG__TRY(ag__node_type_read(*node, role, copy));
    if (!copy->forward_kernel) copy->forward_kernel = built_in->forward_kernel;
    if (!copy->backward_kernel) copy->backward_kernel = built_in->backward_kernel;
    *node = copy;
    return ag__node_type_keep(copy, arena);
}

ag_status ag__family_keep(ag_family *family, ag__arena *arena) {
    if (!family->layer_prefix) family->layer_prefix = "model.layers.";
    if (!family->embedding_name) family->embedding_name = "model.embed_tokens";
    const char **strings[] = {&family->model_type,      &family->architecture,    &family->keys,
                              &family->renamed_keys,    &family->layer_prefix,    &family->embedding_name,
                              &family->optional_prefix, &family->ignored_tensors, &family->gguf};
    for (size_t i = 0; i < AG__COUNT(strings); i++)
        if (*strings[i] && !(*strings[i] = ag__arena_string(arena, *strings[i], strlen(*strings[i]))))
            return AG__NO_MEMORY();
    const ag_node_type **nodes[N_ROLES] = {&family->embedding, &family->attention, &family->ffn,
                                           &family->head};
    for (size_t i = 0; i < N_ROLES; i++)
        AG__TRY(keep_node(nodes[i], ROLES[i], arena));
    return AG_OK;
}

ag_status ag__family_json(const ag_family *family, const char *text, cJSON **out) {
    if (!text) text = "{}";
    AG__TRY(ag__json_parse(&(ag__json_source){.name = family->model_type}, text, strlen(text), out));
    if (cJSON_IsObject(*out)) return AG_OK;
    cJSON_Delete(*out);
    *out = NULL;
    return AG__FAIL(AG_ERR_FILE, "%s: it is not a JSON object", family->model_type);
}

static ag_status check_json(const ag_family *family, const char *field, const char *text, bool holds_names) {
    cJSON       *json;
    const cJSON *item;
    ag_status    status = ag__family_json(family, text, &json);
    if (status == AG_ERR_MEMORY) return status;
    cJSON_ArrayForEach (item, json) {
        if (holds_names && !cJSON_IsString(item) && !cJSON_IsNull(item))
            status = AG__FAIL(AG_ERR_INVALID, "\"%s\" must map to a string or null", item->string);
    }
    cJSON_Delete(json);
    return status == AG_OK ? AG_OK : AG__CONTEXT(AG_ERR_INVALID, "the family's `%s`", field);
}

ag_status ag_registry_add_family(ag_registry *registry, const ag_family *given) {
    ag_family family;
    if (!registry || !given)
        return AG__FAIL(AG_ERR_INVALID, "ag_registry_add_family: the registry or the family is NULL");
    AG__TRY(ag__options_read(given, &family, sizeof family, "ag_family"));
    if (!family.model_type || !family.architecture)
        return AG__FAIL(AG_ERR_INVALID, "a family needs a model_type and an architecture");
    if (family.flags & ~(uint64_t)(AG_FAMILY_WHOLE_HEADS | AG_FAMILY_LEARNED_POSITIONS))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the family \"%s\" has flags that this release lacks",
                        family.model_type);
    const ag_family *other;
    for (size_t i = 0; (other = ag_registry_family(registry, i)); i++)
        if (strcmp(other->model_type, family.model_type) == 0)
            return AG__FAIL(AG_ERR_INVALID, "there is already a family \"%s\"", family.model_type);
    AG__TRY(check_json(&family, "keys", family.keys, false));
    AG__TRY(check_json(&family, "renamed_keys", family.renamed_keys, true));
    AG__TRY(check_json(&family, "gguf", family.gguf, false));

    AG__TRY(ag__family_keep(&family, &registry->arena));
    ag_family *slot = AG__PUSH(&registry->families);
    if (!slot) return AG__NO_MEMORY();
    *slot = family;
    return AG_OK;
}
