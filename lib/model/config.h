/* A Hugging Face config.json, read as transformers reads it. What would change the maths and is not
 * supported is refused by name. */
#ifndef AG_MODEL_CONFIG_H
#define AG_MODEL_CONFIG_H

#include "base/dtype.h"
#include "base/json.h"
#include "graph/graph.h"

#define AG__NODES_KEY "graph_nodes"

enum { AG__CONFIG_LIMIT_BYTES = 1 << 20 };

typedef enum ag__rope_type { AG__ROPE_DEFAULT, AG__ROPE_LINEAR, AG__ROPE_LLAMA3 } ag__rope_type;

typedef struct ag__rope {
    ag__rope_type type;
    double        theta, factor;
    double        low_freq_factor, high_freq_factor, original_positions; /* llama3's */
} ag__rope;

/* Zeroed is empty. */
typedef struct ag__config {
    cJSON      *source;   /* as it was given */
    cJSON      *settings; /* the same with all defaults filled in: what nodes read */
    const char *architecture;
    size_t      n_layers, head_dim;
    bool        is_tied;
    ag__rope    rope;
    AG__LIST(ag__node_spec) nodes; /* the embedding first, the head last */
    bool      has_custom_graph;    /* they are not those of a stock model */
    ag__arena arena;
} ag__config;

typedef struct ag__config_reading {
    const char    *name; /* of the file, for messages */
    const ag__log *log;
    /* A person wrote it, so a key that looks misspelt is an error. Beside weights it is only a notice:
     * they were trained with that key ignored. */
    bool            is_handwritten;
    bool            has_custom_nodes; /* which may read keys that we do not know */
    const ag_graph *graph;            /* if not NULL, replaces the config's nodes */
} ag__config_reading;

/* Takes over `source`, even on failure. */
ag_status ag__config_read(cJSON *source, const ag__config_reading *reading, ag__config *config);
void      ag__config_free(ag__config *config);

/* The config.json for weights stored as `dtype`: explicit where readers' defaults differ, and with
 * RoPE in both spellings. *out is freed with cJSON_Delete, even on failure. */
ag_status ag__config_export(const ag__config *config, ag__dtype dtype, cJSON **out);

/* ---- Parts of reading. Their messages lack the file's name. ---- */

ag_status ag__config_check_keys(const cJSON *source, const ag__config_reading *reading);
/* The key of `object` that is `wanted` misspelt, or NULL. */
const char *ag__config_misspelling(const cJSON *object, const char *wanted);

/* Lists the nodes, once the number of layers is known. */
ag_status ag__config_read_nodes(ag__config *config);
bool      ag__config_has_node(const ag__config *config, const char *type);
ag_status ag__config_set_graph(cJSON *source, const ag_graph *graph);
/* A custom graph is saved under a "model_type" of our own, so that no other program runs it as a stock
 * model. Reading puts the family's back. */
ag_status ag__config_mark_custom(cJSON *json);
ag_status ag__config_unmark_custom(cJSON *source);

ag_status ag__rope_read(const cJSON *source, const ag__config_reading *reading, ag__rope *rope);
/* Sets rope_theta and rope_scaling, for transformers 4, and rope_parameters, for transformers 5. */
ag_status ag__rope_write(const ag__rope *rope, cJSON *config);
/* Radians per position, for each of the head_dim / 2 pairs of channels. */
void ag__rope_frequencies(const ag__rope *rope, size_t head_dim, float *frequencies);

#endif
