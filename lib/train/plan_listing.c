/* Shows a training plan to the caller. */
#include <anegrad/graph.h>

#include "train/trainer.h"

#include <stdlib.h>

typedef struct listing {
    const ag__graph     *graph;
    const ag__plan      *plan;
    size_t              *writers; /* for each buffer */
    ag_task_port        *ports;
    const ag_task_port **pointers;
} listing;

static void locate(const listing *list, ag__binding binding, ag_task_port *port) {
    if (binding.kind == AG__BIND_BUFFER) {
        port->kind         = "buffer";
        port->buffer       = binding.index;
        port->buffer_bytes = list->plan->buffers.items[binding.index].size_bytes;
        port->writer       = list->writers[binding.index];
    } else if (binding.kind == AG__BIND_FEED) {
        port->kind = "feed";
        port->name = ag__feed_name((ag__feed)binding.index);
    } else {
        port->kind = binding.kind == AG__BIND_GRADIENT ? "gradient" : "weight";
        port->name = list->graph->params.items[binding.index].name;
    }
}

static ag_task describe(const listing *list, size_t index) {
    const ag__task        *task   = &list->plan->tasks.items[index];
    const ag__plan_kernel *kernel = &list->plan->kernels.items[task->kernel];
    const ag__func        *func   = kernel->func;
    for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++) {
        ag__shape       shape = ag__shape_of(func, ag__port_at(func, i)->value);
        ag_task_port   *port  = &list->ports[i];
        const ag__port *own   = ag__port_at(func, i);
        *port                 = (ag_task_port){.size = sizeof *port, .dtype = ag__port_type_name(own)};
        for (size_t axis = 0; axis < 4; axis++)
            port->shape[axis] = axis + shape.rank < 4 ? 1 : shape.dim[axis + shape.rank - 4];
        if (i >= func->inputs.count && task->bindings[i].kind == AG__BIND_BUFFER)
            list->writers[task->bindings[i].index] = index;
        locate(list, task->bindings[i], port);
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
    listing list       = {graph, plan, calloc(plan->buffers.count + 1, sizeof(size_t)),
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

static ag_status spec_to_show(ag_model *model, const ag_trainer_options *options, ag__plan_spec *spec) {
    AG__TRY(ag__trainer_spec(model, options, spec));
    return spec->traits.bake ? ag__model_prepare(model) : AG_OK;
}

ag_status ag_trainer_print_ir(ag_model *model, const ag_trainer_options *options, const char *pass,
                              char **text) {
    if (text) *text = NULL;
    if (!model || !pass || !text) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_print_ir: an argument is NULL");
    ag__plan_spec spec;
    ag__string    printed = {0};
    AG__TRY(spec_to_show(model, options, &spec));
    ag_status status = ag__plan_print_after(model->graph, &spec, pass, &printed);
    if (status == AG_OK) status = ag__string_finish(&printed, text);
    free(printed.data);
    return status;
}

ag_status ag_trainer_plan(ag_model *model, const ag_trainer_options *options, ag_task_fn visit, void *user) {
    if (!model || !visit)
        return AG__FAIL(AG_ERR_INVALID, "ag_trainer_plan: the model or the callback is NULL");
    ag__plan_spec spec;
    ag__plan     *plan;
    AG__TRY(spec_to_show(model, options, &spec));
    AG__TRY(ag__plan_create(model->graph, &spec, &plan));
    ag_status status = list_tasks(model->graph, plan, visit, user);
    ag__plan_destroy(plan);
    return status;
}
