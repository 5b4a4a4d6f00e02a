#include "graph/adapter.h"

#include "graph/builder.h"

#include <math.h>
#include <stdio.h>

typedef struct whole_name {
    char text[512];
} whole_name;

size_t ag__module_length(const char *name, const char *suffix) {
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length > suffix_length && strcmp(name + length - suffix_length, suffix) == 0
               ? length - suffix_length
               : 0;
}

size_t ag__lora_module_length(const char *name) {
    return ag__max(ag__module_length(name, AG__LORA_A), ag__module_length(name, AG__EMBEDDING_A));
}

static bool is_head(const ag_builder *b) {
    return b->node == b->graph->nodes + b->graph->n_nodes - 1;
}

static whole_name name_in_adapter(const ag_builder *b, const char *name, const char *suffix,
                                  const char *last_suffix) {
    whole_name whole;
    snprintf(whole.text, sizeof whole.text, "%s%s.weight", b->node->prefix, name);
    const ag__param *weight  = is_head(b) ? ag__graph_param(b->graph, whole.text) : NULL;
    bool             is_tied = weight && weight->node == 0;
    snprintf(whole.text, sizeof whole.text, "%s%s%s%s", is_tied ? "" : b->node->prefix,
             is_tied ? AG__HEAD_MODULE : name, suffix, last_suffix);
    return whole;
}

ag__param *ag__adapter_param(const ag_builder *b, const char *name, const char *suffix,
                             const char *last_suffix) {
    if (!b->graph || !b->graph->lora.rank || b->graph->lora.is_off) return NULL;
    return ag__graph_param(b->graph, name_in_adapter(b, name, suffix, last_suffix).text);
}

/* ---- Targets ---- */

/* As in PEFT, a target is a module's whole name or its end, from a dot on. */
static bool is_named_by(const char *module, size_t module_length, const char *target, size_t length) {
    return length <= module_length && memcmp(module + module_length - length, target, length) == 0 &&
           (length == module_length || module[module_length - length - 1] == '.');
}

static bool is_all_linear(const char *target, size_t length) {
    return length == strlen(AG__ALL_LINEAR) && memcmp(target, AG__ALL_LINEAR, length) == 0;
}

/* Its rank is 0 if the module is not adapted. */
static ag__lora_module find_module(const ag_builder *b, const char *module) {
    const ag__lora *lora = &b->graph->lora;
    for (size_t i = 0; i < lora->n_modules; i++)
        if (strcmp(lora->modules[i].name, module) == 0) return lora->modules[i];
    bool        is_block = b->node != b->graph->nodes && !is_head(b);
    const char *list     = lora->n_modules ? "" : lora->targets ? lora->targets : AG__ALL_LINEAR, *target;
    for (size_t length; ag__next_item(&list, &target, &length);)
        if (is_all_linear(target, length) ? is_block : is_named_by(module, strlen(module), target, length))
            return (ag__lora_module){module, lora->rank, lora->scale};
    return (ag__lora_module){0};
}

static bool has_adapter_for(const ag__graph *graph, const char *target, size_t length) {
    for (size_t i = 0; i < graph->params.count; i++) {
        const char *name          = graph->params.items[i].name;
        size_t      module_length = ag__lora_module_length(name);
        if (module_length &&
            (is_all_linear(target, length) || is_named_by(name, module_length, target, length)))
            return true;
    }
    return false;
}

ag_status ag__check_lora_targets(const ag__graph *graph) {
    const char *list = graph->lora.targets, *target;
    size_t      length, n_targets = 0;
    if (!graph->lora.rank || !list) return AG_OK;
    for (; ag__next_item(&list, &target, &length); n_targets++)
        if (!has_adapter_for(graph, target, length))
            return AG__FAIL(
                AG_ERR_INVALID,
                "the LoRA target \"%.*s\" is not a projection, the embedding or the head of this model",
                (int)length, target);
    return n_targets ? AG_OK : AG__FAIL(AG_ERR_INVALID, "the list of LoRA targets is empty");
}

/* ---- Declarations ---- */

void ag__declare_copy(ag_builder *b, const char *name, const char *suffix, ag__param original) {
    const ag__lora *lora = &b->graph->lora;
    if (!lora->n_copies) return;
    whole_name copy     = name_in_adapter(b, name, suffix, AG__COPY);
    original.is_adapter = true;
    for (size_t i = 0; i < lora->n_copies; i++)
        if (strcmp(lora->copies[i], copy.text) == 0) ag__graph_add_param(b, copy.text, original);
}

static ag__param factor(size_t rows, size_t cols, ag__init init, double value, double scale) {
    return (ag__param){.rows       = rows,
                       .cols       = cols,
                       .is_matrix  = true,
                       .is_adapter = true,
                       .lora_scale = scale,
                       .init       = init,
                       .init_value = (float)value};
}

/* They start as in PEFT, with one factor zero so that the model is unchanged. The first node's weights
 * are embedding tables. */
void ag__declare_lora(ag_builder *b, const char *name, size_t out, size_t in) {
    if (b->func->status != AG_OK || !b->graph->lora.rank) return;
    whole_name      whole  = name_in_adapter(b, name, "", "");
    ag__lora_module module = find_module(b, whole.text);
    if (!module.rank) return;
    if (b->node != b->graph->nodes) {
        ag__graph_add_param(b, name_in_adapter(b, name, AG__LORA_A, "").text,
                            factor(module.rank, in, AG__INIT_UNIFORM, 1 / sqrt((double)in), module.scale));
        ag__graph_add_param(b, name_in_adapter(b, name, AG__LORA_B, "").text,
                            factor(out, module.rank, AG__INIT_FILL, 0, module.scale));
    } else {
        ag__graph_add_param(b, name_in_adapter(b, name, AG__EMBEDDING_A, "").text,
                            factor(out, module.rank, AG__INIT_FILL, 0, module.scale));
        ag__graph_add_param(b, name_in_adapter(b, name, AG__EMBEDDING_B, "").text,
                            factor(in, module.rank, AG__INIT_NORMAL, 1, module.scale));
    }
}
