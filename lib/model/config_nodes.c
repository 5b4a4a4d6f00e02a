/* A config's "graph_nodes", which says what the graph is made of, and the ag_graph that writes it:
 *
 *     {"embedding": "embedding", "layers": ["attention", "ffn"], "3": ["attention"], "head": "head"}
 *
 * Every member is optional. A layer's number overrides "layers". */
#include "model/config.h"

#include <anegrad/graph.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BASE_TYPE_KEY "base_model_type"
#define CUSTOM_TYPE "anegrad"

enum { MOST_NODES_IN_A_LAYER = 16 };

typedef struct layer_key {
    char text[24];
} layer_key;

static layer_key key_of(size_t layer) {
    layer_key key;
    snprintf(key.text, sizeof key.text, "%zu", layer);
    return key;
}

/* ---- Reading ---- */

static ag_status check_member(const cJSON *member, size_t n_layers) {
    const char *key = member->string;
    if (strcmp(key, "embedding") == 0 || strcmp(key, "head") == 0)
        return cJSON_IsString(member) ? AG_OK : AG__FAIL(AG_ERR_FILE, "\"%s\" must name a node type", key);
    size_t layer = strtoul(key, NULL, 10);
    if (strcmp(key, "layers") != 0 && (layer >= n_layers || strcmp(key, key_of(layer).text) != 0))
        return AG__FAIL(
            AG_ERR_FILE,
            "unknown key \"%.200s\"; the choices are embedding, layers, head and a layer's number, "
            "from 0 to %zu",
            key, n_layers - 1);
    bool         is_list = cJSON_IsArray(member);
    const cJSON *type;
    cJSON_ArrayForEach (type, member) {
        is_list = is_list && cJSON_IsString(type);
    }
    if (!is_list)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be a list of node types, such as [\"attention\", \"ffn\"]",
                        key);
    if (cJSON_GetArraySize(member) <= MOST_NODES_IN_A_LAYER) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" has %d nodes, above the limit of %d", key,
                    cJSON_GetArraySize(member), MOST_NODES_IN_A_LAYER);
}

static ag_status append(ag__config *config, const char *type, const char *prefix, int64_t layer) {
    ag__node_spec *node = prefix ? AG__PUSH(&config->nodes) : NULL;
    if (!node) return AG__NO_MEMORY();
    bool slides = config->has_sliding_rope && layer >= 0 && ag__config_layer_slides(config, (size_t)layer);
    *node = (ag__node_spec){type, prefix, layer, config->max_positions ? NULL : &config->rope[slides].table};
    return AG_OK;
}

static ag_status append_end(ag__config *config, const cJSON *graph, const char *end) {
    const cJSON *type = ag__json_get(graph, end);
    config->has_custom_graph |= type && strcmp(type->valuestring, end) != 0;
    return append(config, type ? type->valuestring : end, "",
                  strcmp(end, "head") == 0 ? AG_HEAD : AG_EMBEDDING);
}

static ag_status append_layer(ag__config *config, const cJSON *graph, size_t layer) {
    size_t size_bytes = strlen(config->family.layer_prefix) + sizeof(layer_key);
    char  *prefix     = ag__arena_alloc(&config->arena, size_bytes, 1);
    if (prefix) snprintf(prefix, size_bytes, "%s%zu.", config->family.layer_prefix, layer);
    const cJSON *types = ag__json_get(graph, key_of(layer).text), *type;
    if (!types) types = ag__json_get(graph, "layers");
    if (!types) {
        AG__TRY(append(config, "attention", prefix, (int64_t)layer));
        return append(config, "ffn", prefix, (int64_t)layer);
    }
    config->has_custom_graph |= cJSON_GetArraySize(types) != 2 ||
                                strcmp(types->child->valuestring, "attention") != 0 ||
                                strcmp(types->child->next->valuestring, "ffn") != 0;
    cJSON_ArrayForEach (type, types) {
        AG__TRY(append(config, type->valuestring, prefix, (int64_t)layer));
    }
    return AG_OK;
}

ag_status ag__config_read_nodes(ag__config *config) {
    const cJSON *graph = ag__json_get(config->source, AG__NODES_KEY), *member;
    if (graph && !cJSON_IsObject(graph))
        return AG__FAIL(AG_ERR_FILE, "\"" AG__NODES_KEY
                                     "\" must be an object, such as {\"layers\": [\"attention\", \"ffn\"]}");
    cJSON_ArrayForEach (member, graph) {
        ag_status status = check_member(member, config->n_layers);
        if (status != AG_OK) return AG__CONTEXT(status, "\"" AG__NODES_KEY "\"");
    }
    AG__TRY(append_end(config, graph, "embedding"));
    for (size_t layer = 0; layer < config->n_layers; layer++)
        AG__TRY(append_layer(config, graph, layer));
    return append_end(config, graph, "head");
}

/* ---- The saved model_type ---- */

ag_status ag__config_mark_custom(cJSON *json) {
    AG__TRY(ag__json_set(json, BASE_TYPE_KEY, cJSON_Duplicate(ag__json_get(json, "model_type"), false)));
    return ag__json_set(json, "model_type", cJSON_CreateString(CUSTOM_TYPE));
}

ag_status ag__config_unmark_custom(cJSON *source) {
    const char *type = cJSON_GetStringValue(ag__json_get(source, "model_type"));
    if (!type || strcmp(type, CUSTOM_TYPE) != 0) return AG_OK;
    if (!cJSON_IsString(ag__json_get(source, BASE_TYPE_KEY)) || !ag__json_get(source, AG__NODES_KEY))
        return AG__FAIL(AG_ERR_FILE, "the \"model_type\" \"" CUSTOM_TYPE "\" needs \"" BASE_TYPE_KEY
                                     "\" and \"" AG__NODES_KEY "\"");
    return ag__json_set(source, "model_type", cJSON_DetachItemFromObjectCaseSensitive(source, BASE_TYPE_KEY));
}

/* ---- Node by node ---- */

struct ag_graph {
    cJSON *nodes;
    size_t n_layers;
};

ag_status ag_graph_create(ag_graph **out) {
    if (!out) return AG__FAIL(AG_ERR_INVALID, "ag_graph_create: out is NULL");
    ag_graph *graph = calloc(1, sizeof *graph);
    if (graph) graph->nodes = cJSON_CreateObject();
    *out = graph && graph->nodes ? graph : NULL;
    if (*out) return AG_OK;
    free(graph);
    return AG__NO_MEMORY();
}

void ag_graph_destroy(ag_graph *graph) {
    if (!graph) return;
    cJSON_Delete(graph->nodes);
    free(graph);
}

ag_status ag_graph_add(ag_graph *graph, int64_t layer, const char *type) {
    if (!graph || !type) return AG__FAIL(AG_ERR_INVALID, "ag_graph_add: the graph or the type is NULL");
    if (layer == AG_EMBEDDING || layer == AG_HEAD) {
        const char *end = layer == AG_HEAD ? "head" : "embedding";
        if (ag__json_get(graph->nodes, end))
            return AG__FAIL(AG_ERR_INVALID, "the graph already has its %s", end);
        return ag__json_set(graph->nodes, end, cJSON_CreateString(type));
    }
    if (layer < 0 || (size_t)layer > graph->n_layers)
        return AG__FAIL(AG_ERR_INVALID, "\"%s\" cannot go in layer %" PRId64 ": the next new layer is %zu",
                        type, layer, graph->n_layers);
    layer_key key   = key_of((size_t)layer);
    cJSON    *types = cJSON_GetObjectItemCaseSensitive(graph->nodes, key.text);
    if (types) return cJSON_AddItemToArray(types, cJSON_CreateString(type)) ? AG_OK : AG__NO_MEMORY();
    AG__TRY(ag__json_set(graph->nodes, key.text, cJSON_CreateStringArray(&type, 1)));
    graph->n_layers++;
    return AG_OK;
}

ag_status ag__config_set_graph(ag__config *config, const ag_graph *graph) {
    if (!graph->n_layers) return AG__FAIL(AG_ERR_INVALID, "the graph that was given has no layer");
    AG__TRY(ag__json_set(config->source, ag__config_key_name(config, "num_hidden_layers"),
                         cJSON_CreateNumber((double)graph->n_layers)));
    return ag__json_set(config->source, AG__NODES_KEY, cJSON_Duplicate(graph->nodes, true));
}
