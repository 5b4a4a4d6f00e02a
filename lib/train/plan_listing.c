/* Shows a training plan to the caller. */
#include <anegrad/graph.h>

#include "train/trainer.h"

#include <stdlib.h>

typedef struct listing {
    const ag__graph     *graph;
    const ag__plan      *plan;
    size_t              *writers; /* for each slot */
    ag_task_port        *ports;
    const ag_task_port **pointers;
} listing;

static void locate(const listing *list, ag__binding site, ag_task_port *port) {
    static const char *const FEEDS[AG__N_FEEDS] = {[AG__TOKENS]       = "tokens",
                                                   [AG__TARGETS]      = "targets",
                                                   [AG__COSINES]      = "cos",
                                                   [AG__SINES]        = "sin",
                                                   [AG__CACHE_MASK]   = "cache mask",
                                                   [AG__CACHE_SPAN]   = "cache span",
                                                   [AG__LOSS_SCALE]   = "loss scale",
                                                   [AG__RANGE_SCALES] = "range scale",
                                                   [AG__LOSSES]       = "losses",
                                                   [AG__LOGITS]       = "logits",
                                                   [AG__PEAKS]        = "peak"};
    if (site.kind == AG__BIND_BUFFER) {
        port->kind         = "buffer";
        port->buffer       = site.index;
        port->buffer_bytes = list->plan->slots.items[site.index].size_bytes;
        port->writer       = list->writers[site.index];
    } else if (site.kind == AG__BIND_FEED) {
        port->kind = "feed";
        port->name = FEEDS[site.index];
    } else {
        port->kind = site.kind == AG__BIND_GRADIENT ? "gradient" : "weight";
        port->name = list->graph->params.items[site.index].name;
    }
}

static ag_task describe(const listing *list, size_t index) {
    const ag__task        *task   = &list->plan->tasks.items[index];
    const ag__plan_kernel *kernel = &list->plan->kernels.items[task->kernel];
    const ag__func        *func   = kernel->func;
    for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++) {
        ag__shape     shape = ag__shape_of(func, ag__port_at(func, i)->value);
        ag_task_port *port  = &list->ports[i];
        *port = (ag_task_port){.size = sizeof *port, .dtype = ag__dtype_name(ag__port_at(func, i)->dtype)};
        for (size_t axis = 0; axis < 4; axis++)
            port->shape[axis] = axis + shape.rank < 4 ? 1 : shape.dim[axis + shape.rank - 4];
        if (i >= func->inputs.count && task->sites[i].kind == AG__BIND_BUFFER)
            list->writers[task->sites[i].index] = index;
        locate(list, task->sites[i], port);
        list->pointers[i] = port;
    }
    return (ag_task){.size      = sizeof(ag_task),
                     .index     = index,
                     .kernel    = func->name,
                     .lane      = ag__lane_name(kernel->lane),
                     .node      = list->graph->nodes[task->node].type.name,
                     .prefix    = list->graph->nodes[task->node].prefix,
                     .flops     = ag__func_flops(func),
                     .n_inputs  = func->inputs.count,
                     .n_outputs = func->outputs.count,
                     .ports     = list->pointers};
}

static ag_status list_tasks(const ag__graph *graph, const ag__plan *plan, ag_task_fn visit, void *user) {
    size_t most_ports = 1;
    for (size_t i = 0; i < plan->kernels.count; i++) {
        const ag__func *func = plan->kernels.items[i].func;
        most_ports           = ag__max(most_ports, func->inputs.count + func->outputs.count);
    }
    listing list       = {graph, plan, calloc(plan->slots.count + 1, sizeof(size_t)),
                          calloc(most_ports, sizeof(ag_task_port)), calloc(most_ports, sizeof(void *))};
    bool    has_memory = list.writers && list.ports && list.pointers;
    for (size_t i = 0; has_memory && i < plan->tasks.count; i++) {
        ag_task task = describe(&list, i);
        visit(user, &task);
    }
    free(list.writers);
    free(list.ports);
    free(list.pointers);
    return has_memory ? AG_OK : AG__NO_MEMORY();
}

ag_status ag_trainer_plan(ag_model *model, const ag_trainer_options *options, ag_task_fn visit, void *user) {
    if (!model || !visit)
        return AG__FAIL(AG_ERR_INVALID, "ag_trainer_plan: the model or the callback is NULL");
    ag__plan_spec spec;
    ag__plan     *plan;
    AG__TRY(ag__trainer_spec(model, options, &spec));
    if (spec.traits.bake) AG__TRY(ag__model_prepare(model));
    AG__TRY(ag__plan_create(model->graph, &spec, &plan));
    ag_status status = list_tasks(model->graph, plan, visit, user);
    ag__plan_destroy(plan);
    return status;
}
