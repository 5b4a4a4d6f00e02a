#include "export/merge.h"

#include <stdio.h>
#include <stdlib.h>

static const ag__param *find(const ag__graph *graph, const char *name, size_t length, const char *suffix) {
    char whole[512];
    snprintf(whole, sizeof whole, "%.*s%s", (int)length, name, suffix);
    return length && graph->lora.rank ? ag__graph_param(graph, whole) : NULL;
}

static ag__merged merged_of(const ag__graph *graph, const char *name, const ag__param *original) {
    const ag__param *copy   = find(graph, name, strlen(name), AG__COPY);
    size_t           module = ag__module_length(name, ".weight");
    ag__merged       tensor = {name, copy ? copy : original, .a = find(graph, name, module, AG__LORA_A),
                               .b = find(graph, name, module, AG__LORA_B)};
    if (!tensor.a) tensor.a = find(graph, name, module, AG__EMBEDDING_A);
    if (!tensor.b) tensor.b = find(graph, name, module, AG__EMBEDDING_B);
    return tensor;
}

bool ag__merge_unties(const ag_model *model) {
    const ag__param *table = ag__tied_embedding(model->graph);
    if (!table) return false;
    ag__merged embedding = merged_of(model->graph, table->name, table);
    ag__merged head      = merged_of(model->graph, AG__HEAD_MODULE ".weight", table);
    return embedding.a || head.a || embedding.weight != table || head.weight != table;
}

static ag_status push(ag__merged_list *list, ag__merged tensor) {
    ag__merged *added = AG__PUSH(list);
    if (!added) return AG__NO_MEMORY();
    *added = tensor;
    return AG_OK;
}

ag_status ag__merge_list(const ag_model *model, ag__merged_list *list) {
    AG__TRY(ag__runtime_finish_update(model->runtime));
    const ag__graph *graph = model->graph;
    for (const ag__param *param = graph->params.items; param < graph->params.items + graph->params.count;
         param++)
        if (!param->is_adapter) AG__TRY(push(list, merged_of(graph, param->name, param)));
    if (!ag__merge_unties(model)) return AG_OK;
    return push(list, merged_of(graph, AG__HEAD_MODULE ".weight", ag__tied_embedding(graph)));
}

ag_status ag__read_matrix(const ag_model *model, const ag__param *param, bool transposes, float **out) {
    size_t count  = ag__param_size(param);
    float *values = malloc(count * sizeof *values);
    *out          = transposes ? malloc(count * sizeof *values) : values;
    ag_status status =
        values && *out ? ag_model_read_param(model, param->name, values, count) : AG__NO_MEMORY();
    if (!transposes) return status;
    for (size_t row = 0; row < param->rows && status == AG_OK; row++)
        for (size_t col = 0; col < param->cols; col++)
            (*out)[col * param->rows + row] = values[row * param->cols + col];
    free(values);
    return status;
}

ag_status ag__merged_open(const ag_model *model, ag__merged *tensor) {
    const ag__param *weight = tensor->weight;
    if (!weight->data || weight->quantize_to) AG__TRY(ag__read_matrix(model, weight, false, &tensor->values));
    if (!tensor->a) return AG_OK;
    bool is_table  = ag__module_length(tensor->a->name, AG__EMBEDDING_A);
    tensor->rank   = tensor->b->cols;
    tensor->update = malloc(weight->cols * sizeof *tensor->update);
    if (!tensor->update) return AG__NO_MEMORY();
    AG__TRY(ag__read_matrix(model, is_table ? tensor->a : tensor->b, false, &tensor->left));
    return ag__read_matrix(model, is_table ? tensor->b : tensor->a, is_table, &tensor->right);
}

/* The update is summed first, so that its small terms are not lost against the weight. */
static void add_update(const ag__merged *tensor, size_t row, float *restrict out) {
    size_t cols            = tensor->weight->cols;
    float *restrict update = tensor->update;
    memset(update, 0, cols * sizeof *update);
    for (size_t r = 0; r < tensor->rank; r++) {
        float weight = (float)tensor->a->lora_scale * tensor->left[row * tensor->rank + r];
        for (size_t col = 0; col < cols; col++)
            update[col] += weight * tensor->right[r * cols + col];
    }
    for (size_t col = 0; col < cols; col++)
        out[col] += update[col];
}

void ag__merged_read(const ag__merged *tensor, size_t first_row, size_t n_rows, float *out) {
    const ag__param *weight = tensor->weight;
    size_t           cols   = weight->cols;
    if (tensor->values) {
        memcpy(out, tensor->values + first_row * cols, n_rows * cols * sizeof *out);
    } else {
        ag__param_values(weight, first_row * cols, n_rows * cols, out);
        ag__param_release(weight, first_row * cols, n_rows * cols);
    }
    for (size_t i = 0; tensor->a && i < n_rows; i++)
        add_update(tensor, first_row + i, out + i * cols);
}

void ag__merged_close(ag__merged *tensor) {
    free(tensor->values);
    free(tensor->left);
    free(tensor->right);
    free(tensor->update);
    *tensor = (ag__merged){tensor->name, tensor->weight, .a = tensor->a, .b = tensor->b};
}
