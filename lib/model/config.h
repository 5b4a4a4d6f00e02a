/* A Hugging Face config.json, read as transformers reads it. What would change the maths and is not
 * supported is refused by name. */
#ifndef AG_MODEL_CONFIG_H
#define AG_MODEL_CONFIG_H

#include "base/dtype.h"
#include "base/json.h"
#include "graph/graph.h"

#define AG__NODES_KEY "graph_nodes"

enum { AG__CONFIG_LIMIT_BYTES = 1 << 20 };

typedef enum ag__rope_type {
    AG__ROPE_DEFAULT,
    AG__ROPE_LINEAR,
    AG__ROPE_LLAMA3,
    AG__ROPE_YARN,
    AG__ROPE_LONGROPE
} ag__rope_type;

/* RoPE's settings for one kind of layer, with their defaults filled in. */
typedef struct ag__rope {
    ag__rope_type  type;
    const cJSON   *given; /* the config's object for them, or NULL */
    double         theta, factor, rotated_fraction;
    double         original_positions;                /* the context length before scaling */
    double         attention_factor;                  /* multiplies the cosines and sines */
    double         low_freq_factor, high_freq_factor; /* llama3's */
    double         beta_fast, beta_slow;              /* YaRN's */
    bool           truncates;                         /* YaRN's */
    const cJSON   *short_factors, *long_factors;      /* LongRoPE's lists */
    ag__rope_table table;
} ag__rope;

/* Zeroed is empty. Once it is read it must not move, since its nodes point into it. */
typedef struct ag__config {
    cJSON    *source;   /* as it was given */
    cJSON    *settings; /* the same under the usual keys, with defaults filled in: what nodes read */
    ag_family family;
    cJSON    *family_keys, *renamed_keys; /* the family's two JSON objects, parsed */
    size_t    n_layers, head_dim;
    size_t    max_positions; /* where positions are learnt; otherwise 0, and the model has RoPE */
    bool      is_tied;
    ag__rope  rope[2]; /* the second is for the sliding-window layers, if has_sliding_rope */
    bool      has_sliding_rope;
    AG__LIST(ag__node_spec) nodes; /* the embedding first, the head last */
    bool      has_custom_graph;    /* they are not those of a stock model */
    ag__arena arena;
} ag__config;

typedef struct ag__config_reading {
    const char    *name; /* of the file, for messages */
    const ag__log *log;
    /* A person wrote it, so a key that looks misspelt is an error. Beside weights it is only a notice:
     * they were trained with that key ignored. */
    bool               is_handwritten;
    const ag_registry *registry; /* may be NULL. Its nodes may read keys that we do not know. */
    const ag_graph    *graph;    /* if not NULL, replaces the config's nodes */
    const cJSON       *changes;  /* if not NULL, a handwritten object whose keys replace the config's */
} ag__config_reading;

/* Takes over `source`, even on failure. */
ag_status ag__config_read(cJSON *source, const ag__config_reading *reading, ag__config *config);
void      ag__config_free(ag__config *config);
/* Gives the head a weight of its own, whatever the config says. */
ag_status ag__config_untie(ag__config *config);

/* The config.json for weights stored as `dtype`: explicit where readers' defaults differ, and with
 * RoPE in both spellings. *out is freed with cJSON_Delete, even on failure. */
ag_status ag__config_export(const ag__config *config, ag__dtype dtype, cJSON **out);

/* ---- Parts of reading. Their messages lack the file's name. ---- */

ag_status ag__config_check_keys(const ag__config *config, const ag__config_reading *reading);
/* The key of `object` that is `wanted` misspelt, or NULL. */
const char *ag__config_misspelling(const ag__config *config, const cJSON *object, const char *wanted);

/* Finds the family that "model_type" names. */
ag_status ag__config_read_family(ag__config *config, const ag_registry *registry);
/* Makes the settings from the source: renames the family's keys, and adds its defaults. */
ag_status ag__config_make_settings(ag__config *config);
/* Whether the family lists a key among its own. */
bool ag__config_family_has(const ag__config *config, const char *key);
/* What the family calls one of the usual keys. */
const char *ag__config_key_name(const ag__config *config, const char *key);
/* Checks "layer_types" and "sliding_window". */
ag_status ag__config_check_windows(const ag__config *config);
bool      ag__config_layer_slides(const ag__config *config, size_t layer);

/* Lists the nodes, once the number of layers is known. */
ag_status ag__config_read_nodes(ag__config *config);
ag_status ag__config_set_graph(ag__config *config, const ag_graph *graph);
/* A custom graph is saved under a "model_type" of our own, so that no other program runs it as a stock
 * model. Reading puts the family's back. */
ag_status ag__config_mark_custom(cJSON *json);
ag_status ag__config_unmark_custom(cJSON *source);

/* Reads RoPE's settings and makes their tables, once the size of a head is known. */
ag_status ag__rope_read(ag__config *config, const ag__config_reading *reading);
/* Writes the settings as both transformers 4 and transformers 5 read them. */
ag_status ag__rope_write(const ag__config *config, cJSON *json);
/* Sets rope->table, with rows in the arena. */
ag_status ag__rope_make_table(ag__rope *rope, size_t head_dim, ag__arena *arena);

#endif
