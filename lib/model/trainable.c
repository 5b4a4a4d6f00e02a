/* Freezing parameters by name. */
#include "model/model.h"

#include <string.h>

static bool contains(const char *name, const char *item, size_t length) {
    for (; *name; name++)
        if (strncmp(name, item, length) == 0) return true;
    return false;
}

static bool is_listed(const char *name, const char *list) {
    const char *item;
    for (size_t length; ag__next_item(&list, &item, &length);)
        if (contains(name, item, length)) return true;
    return false;
}

/* A model with an adapter saves the adapter alone, so nothing else in it may change. */
static bool can_train(const ag__graph *graph, const ag__param *param) {
    return !graph->lora.rank || param->is_adapter;
}

static ag_status check_item(const ag__graph *graph, const char *item, size_t length, bool is_to_train) {
    bool is_found = false;
    for (size_t i = 0; i < graph->params.count; i++) {
        if (!contains(graph->params.items[i].name, item, length)) continue;
        if (!is_to_train || can_train(graph, &graph->params.items[i])) return AG_OK;
        is_found = true;
    }
    if (is_found)
        return AG__FAIL(AG_ERR_INVALID,
                        "\"%.*s\" matches no parameter of the LoRA adapter, and only those can be trained",
                        (int)length, item);
    return AG__FAIL(AG_ERR_INVALID, "no parameter has \"%.*s\" in its name; names look like %s", (int)length,
                    item, graph->params.count ? graph->params.items[graph->params.count / 2].name : "none");
}

static ag_status check_list(const ag_model *model, const char *list, bool is_to_train) {
    if (!model || !list) return AG__FAIL(AG_ERR_INVALID, "the model or the list of names is NULL");
    if (model->has_trainer)
        return AG__FAIL(AG_ERR_INVALID, "what is trained cannot change while the model has a trainer");
    const char *item;
    size_t      length, n_items = 0;
    for (; ag__next_item(&list, &item, &length); n_items++)
        AG__TRY(check_item(model->graph, item, length, is_to_train));
    return n_items ? AG_OK : AG__FAIL(AG_ERR_INVALID, "the list of parameters' names is empty");
}

ag_status ag_model_train_only(ag_model *model, const char *list) {
    AG__TRY(check_list(model, list, true));
    for (size_t i = 0; i < model->graph->params.count; i++) {
        ag__param *param = &model->graph->params.items[i];
        param->trainable = can_train(model->graph, param) && is_listed(param->name, list);
    }
    return AG_OK;
}

ag_status ag_model_freeze(ag_model *model, const char *list) {
    AG__TRY(check_list(model, list, false));
    ag__param *params = model->graph->params.items;
    size_t     count = model->graph->params.count, n_left = 0;
    for (size_t i = 0; i < count; i++)
        n_left += params[i].trainable && !is_listed(params[i].name, list);
    if (!n_left) return AG__FAIL(AG_ERR_INVALID, "freezing \"%s\" would leave nothing to train", list);
    for (size_t i = 0; i < count; i++)
        params[i].trainable = params[i].trainable && !is_listed(params[i].name, list);
    return AG_OK;
}
