/* Makes a graph by running its nodes' declarations. */
#include "graph/adapter.h"
#include "graph/builder.h"
#include "graph/registry.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_NAME_BYTES = 200 };

ag__param *ag__graph_param(const ag__graph *graph, const char *name) {
    for (size_t i = graph->params.count; i-- > 0;)
        if (strcmp(graph->params.items[i].name, name) == 0) return &graph->params.items[i];
    return NULL;
}

void ag__param_values(const ag__param *param, size_t first, size_t count, float *values) {
    const char *data = param->data;
    if (!param->format) {
        ag__dtype_convert(values, AG__F32, data + ag__param_bytes(param, first), param->dtype, count);
        return;
    }
    size_t block_values = ag__block_values(param->format);
    for (size_t at = first, n; at < first + count; at += n) {
        float  block[AG__SUPERBLOCK_VALUES];
        size_t skipped = at % block_values;
        n              = ag__min(block_values - skipped, first + count - at);
        ag__dequantize(block, data + ag__param_bytes(param, at - skipped), param->format, block_values);
        memcpy(values + (at - first), block + skipped, n * sizeof *values);
    }
}

/* ---- Declarations ---- */

void ag__graph_add_param(ag_builder *b, const char *whole, ag__param param) {
    size_t           length = strlen(whole);
    const char      *fault  = !b->is_declaring             ? "is declared outside a node's `declare`"
                              : length > MAX_NAME_BYTES    ? "has too long a name"
                              : !param.rows || !param.cols ? "has a size of 0"
                              : ag__size_mul(param.rows, param.cols) > (size_t)1 << 40 ? "has more than 2^40 values"
                                                                                       : NULL;
    const ag__param *old    = fault ? NULL : ag__graph_param(b->graph, whole);
    if (old && (old->rows != param.rows || old->cols != param.cols || old->is_matrix != param.is_matrix))
        fault = "is declared again in another shape";
    if (fault)
        ag__func_fail(b->func, AG_ERR_INVALID, "\"%s\" [%zu,%zu] %s", whole, param.rows, param.cols, fault);
    if (!fault && old && old->node == 0 && old->is_matrix &&
        b->node == b->graph->nodes + b->graph->n_nodes - 1)
        b->graph->tied_param = (size_t)(old - b->graph->params.items) + 1;
    if (fault || old) return;

    param.name      = ag__arena_string(&b->graph->arena, whole, length);
    param.node      = (size_t)(b->node - b->graph->nodes);
    param.trainable = param.is_adapter || b->graph->lora.rank == 0;
    /* Unless a file says otherwise. Matrices are drawn in bf16, so a frozen one can stay in it. */
    param.dtype     = param.is_matrix && !param.trainable ? AG__BF16 : AG__F32;
    ag__param *slot = param.name ? AG__PUSH(&b->graph->params) : NULL;
    if (slot)
        *slot = param;
    else
        ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
}

bool ag__next_item(const char **list, const char **item, size_t *length) {
    *item   = *list + strspn(*list, ", ");
    *length = strcspn(*item, ", ");
    *list   = *item + *length;
    return *length > 0;
}

static void declare(ag_builder *b, const char *name, const char *suffix, ag__param param) {
    if (!ag__builder_has_name(b, "a declaration", name)) return;
    char whole[MAX_NAME_BYTES + 2];
    snprintf(whole, sizeof whole, "%s%s%s", b->is_declaring ? b->node->prefix : "", name, suffix);
    ag__graph_add_param(b, whole, param);
    if (b->func->status == AG_OK) ag__declare_copy(b, name, suffix, param);
}

static ag__param matrix(size_t rows, size_t cols, ag__init init, double value) {
    return (ag__param){
        .rows = rows, .cols = cols, .is_matrix = true, .init = init, .init_value = (float)value};
}

static ag__param vector(size_t channels, double value) {
    return (ag__param){.rows = channels, .cols = 1, .init = AG__INIT_FILL, .init_value = (float)value};
}

void ag_declare_linear_with(ag_builder *b, const char *name, size_t out, size_t in,
                            const ag_linear_options *given) {
    ag_linear_options options;
    if (!ag__builder_options(b, given, &options, sizeof options, "ag_linear_options")) return;
    double deviation =
        options.init_std != 0 ? options.init_std : ag_config_number(b, "initializer_range", 0.02);
    ag__param weight = deviation == AG_ZERO ? matrix(out, in, AG__INIT_FILL, 0)
                                            : matrix(out, in, AG__INIT_NORMAL, deviation);
    if (!(weight.init_value >= 0 && isfinite(weight.init_value)))
        ag__func_fail(b->func, AG_ERR_INVALID, "init_std must be positive, 0 or AG_ZERO, not %g", deviation);
    weight.is_stored_transposed = options.is_stored_transposed != 0;
    declare(b, name, ".weight", weight);
    if (options.has_bias) declare(b, name, ".bias", vector(out, 0));
    ag__declare_lora(b, name, out, in);
}

void ag_declare_linear(ag_builder *b, const char *name, size_t out, size_t in, int has_bias) {
    ag_declare_linear_with(b, name, out, in,
                           &(ag_linear_options){sizeof(ag_linear_options), .has_bias = has_bias});
}

void ag_declare_layer_norm(ag_builder *b, const char *name, size_t channels) {
    ag_declare_norm(b, name, channels);
    declare(b, name, ".bias", vector(channels, 0));
}

void ag_declare_norm(ag_builder *b, const char *name, size_t channels) {
    declare(b, name, ".weight", vector(channels, 1));
}

void ag_declare_vector(ag_builder *b, const char *name, size_t channels, double value) {
    declare(b, name, "", vector(channels, value));
}

/* ---- The graph ---- */

static ag_status add_node(ag_builder *b, const ag__graph_spec *spec, size_t index) {
    const ag__node_spec *wanted = &spec->nodes[index];
    const ag_node_type  *type   = ag__family_node(spec->family, wanted->type);
    if (!type) type = ag__registry_find(spec->registry, wanted->type);
    if (!type)
        return AG__FAIL(
            AG_ERR_UNSUPPORTED,
            "the model needs the node type \"%s\", which is not registered: load the plug-in that has it",
            wanted->type);
    ag__node *node = &b->graph->nodes[index];
    *node          = (ag__node){.type   = *type,
                                .prefix = ag__arena_string(&b->graph->arena, wanted->prefix, strlen(wanted->prefix)),
                                .layer  = wanted->layer,
                                .rope   = wanted->rope};
    if (!node->prefix) return AG__NO_MEMORY();
    AG__TRY(ag__node_type_keep(&node->type, &b->graph->arena));

    b->node = node;
    b->user = type->user;
    if (type->declare) type->declare(b);
    ag_status status = ag__func_status(b->func);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "node \"%s\"", type->name);
}

static ag_status fill(ag_builder *b, const ag__graph_spec *spec) {
    ag__graph  *graph    = b->graph;
    const char *targets  = spec->lora.targets;
    graph->settings      = spec->settings;
    graph->n_nodes       = spec->n_nodes;
    graph->nodes         = ag__arena_alloc(&graph->arena, spec->n_nodes, sizeof *graph->nodes);
    graph->lora          = spec->lora;
    graph->lora.targets  = targets ? ag__arena_string(&graph->arena, targets, strlen(targets)) : NULL;
    graph->max_positions = spec->max_positions;
    if (!graph->nodes || (targets && !graph->lora.targets)) return AG__NO_MEMORY();

    graph->vocab_size  = ag_config_size(b, "vocab_size");
    graph->hidden_size = ag_config_size(b, "hidden_size");
    AG__TRY(ag__func_status(b->func));
    for (size_t i = 0; i < spec->n_nodes; i++)
        AG__TRY(add_node(b, spec, i));
    return ag__check_lora_targets(graph);
}

ag_status ag__graph_create(const ag__graph_spec *spec, ag__graph **out) {
    *out = NULL;
    if (spec->n_nodes < 2) return AG__FAIL(AG_ERR_INVALID, "a graph needs an embedding and a head");
    ag_builder b      = {.graph = calloc(1, sizeof *b.graph), .is_declaring = true};
    ag_status  status = b.graph ? ag__func_create("", &b.func) : AG__NO_MEMORY();
    if (status == AG_OK) status = fill(&b, spec);
    ag__func_destroy(b.func);
    free(b.leaves.items);
    if (status == AG_OK)
        *out = b.graph;
    else
        ag__graph_destroy(b.graph);
    return status;
}

void ag__graph_destroy(ag__graph *graph) {
    if (!graph) return;
    free(graph->params.items);
    free(graph->rope_rows.items);
    ag__arena_free(&graph->arena);
    free(graph);
}
