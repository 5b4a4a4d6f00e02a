/* Model families. A family is one "model_type" of config.json: its keys, its nodes and its tensor names.
 * The files in kernels/families are written against this header, and so is a plug-in's family. */
#ifndef ANEGRAD_FAMILY_H
#define ANEGRAD_FAMILY_H

#include "kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Flags of a family. */
#define AG_FAMILY_WHOLE_HEADS 1       /* transformers requires the heads to divide the hidden size */
#define AG_FAMILY_LEARNED_POSITIONS 2 /* there is no RoPE, and max_position_embeddings is a hard limit */

/* Only model_type and architecture are required. With no more than those, a family is laid out like Llama. */
typedef struct ag_family {
    size_t      size;
    const char *model_type;
    const char *architecture; /* the class in transformers, for a saved config */
    uint64_t    flags;

    /* A JSON object of the family's own keys and their defaults. A null is a key with no default. Biases,
     * sliding windows and partial rotation are refused unless their keys are listed here. */
    const char *keys;
    /* A JSON object that maps a usual key to the family's name for it, as in {"hidden_size": "n_embd"}, or to
     * null if the family lacks it. Nodes read the usual keys. */
    const char *renamed_keys;
    /* Works out further settings with ag_config_set_*, and refuses a config with ag_builder_fail. */
    void (*configure)(ag_builder *b);
    void *user; /* for ag_builder_user in `configure` */

    /* What "embedding", "attention", "ffn" and "head" mean in this family. The types' own names are not used.
     * Default: the built-in nodes, whose options `configure` can set. */
    const ag_node_type *embedding, *attention, *ffn, *head;

    const char *layer_prefix; /* Comes before a layer's number. Default: "model.layers.". */
    const char
        *embedding_name; /* The token table, which a tied head shares. Default: "model.embed_tokens". */
    const char *optional_prefix; /* The start of tensor names that some files leave out. */
    const char
        *ignored_tensors; /* Comma-separated ends of the names of stored buffers that are not weights. */
    const char *gguf;     /* A JSON object that says how GGUF holds the family. NULL if it cannot. */
} ag_family;

/* The family, its strings and its node types are copied. */
AG_API ag_status ag_registry_add_family(ag_registry *registry, const ag_family *family);
/* The built-in families, then those of the registry, which may be NULL. NULL past the last. The result lasts
 * until the registry changes. */
AG_API const ag_family *ag_registry_family(const ag_registry *registry, size_t index);

/* For `configure` only. They change what nodes read, and not the config that is saved. A key with dots makes
 * the objects and lists that it goes through. A list is filled in order, from item 0. */
AG_API void ag_config_set_number(ag_builder *b, const char *key, double value);
AG_API void ag_config_set_flag(ag_builder *b, const char *key, int value);
AG_API void ag_config_set_string(ag_builder *b, const char *key, const char *value);

#ifdef __cplusplus
}
#endif
#endif
