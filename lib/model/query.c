/* What a caller can ask about a model: its config, and its parameters' names and shapes. */
#include "model/model.h"

#include "base/options.h"

size_t ag_model_vocab_size(const ag_model *model) {
    return model ? model->graph->vocab_size : 0;
}

size_t ag_model_max_positions(const ag_model *model) {
    return model ? model->graph->max_positions : 0;
}

static const cJSON *setting(const ag_model *model, const char *key) {
    return model && key ? ag__setting(model->config.settings, key) : NULL;
}

double ag_model_config_number(const ag_model *model, const char *key, double fallback) {
    const cJSON *item = setting(model, key);
    if (cJSON_IsBool(item)) return cJSON_IsTrue(item);
    return item && cJSON_IsNumber(item) ? item->valuedouble : fallback;
}

const char *ag_model_config_string(const ag_model *model, const char *key) {
    return cJSON_GetStringValue(setting(model, key));
}

const char *ag_model_param_name(const ag_model *model, size_t index) {
    return model && index < model->graph->params.count ? model->graph->params.items[index].name : NULL;
}

size_t ag_model_param_size(const ag_model *model, const char *name) {
    const ag__param *param = model && name ? ag__graph_param(model->graph, name) : NULL;
    return param ? ag__param_size(param) : 0;
}

ag_status ag_model_param_info(const ag_model *model, const char *name, ag_param_info *info) {
    if (!model || !name || !info) return AG__FAIL(AG_ERR_INVALID, "the model, name or result is NULL");
    const ag__param *param = ag__graph_param(model->graph, name);
    if (!param) return AG__FAIL(AG_ERR_INVALID, "the model has no parameter \"%s\"", name);
    const ag_param_info current = {sizeof current, param->is_matrix ? 2 : 1, param->rows,
                                   param->cols,    param->trainable,         param->is_new};
    ag__result_write(info, &current, sizeof current);
    return AG_OK;
}
