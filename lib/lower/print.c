/* The IR as text, for people who work on the passes. */
#include "base/c_locale.h"
#include "lower/passes.h"

#include <stdlib.h>

static void print_op(const ag__func *func, ag__id id, ag__string *text) {
    const ag__op *op = ag__op_at(func, id);
    ag__string_printf(text, "  %%%u = %s", id, ag__op_name(op->code));
    for (size_t i = 0; i < op->n_operands; i++)
        ag__string_printf(text, "%s%%%u%s", i ? ", " : "(", op->operands[i],
                          i + 1 == op->n_operands ? ")" : "");
    if (op->attrs.number != 0 || (op->code == AG__OP_CONST && !op->data))
        ag__string_printf(text, " %g", op->attrs.number);
    if (op->name) ag__string_printf(text, " \"%s\"", op->name);
    ag__string_printf(text, " : %s", ag__shape_text(&op->shape).text);
}

static void print_binding(const ag__graph *graph, ag__binding binding, ag__string *text) {
    if (binding.kind == AG__BIND_BUFFER || binding.kind == AG__BIND_CACHE)
        ag__string_printf(text, " %s%zu", binding.kind == AG__BIND_CACHE ? "cache" : "b", binding.index);
    else if (binding.kind == AG__BIND_FEED)
        ag__string_printf(text, " <%s>", ag__feed_name((ag__feed)binding.index));
    else
        ag__string_printf(text, " %s%s", graph->params.items[binding.index].name,
                          binding.kind == AG__BIND_GRADIENT ? ".grad" : "");
    if (binding.offset) ag__string_printf(text, "+%zu", binding.offset);
}

static void print_ops(ag__step_ir *step, bool is_placed, ag__string *text) {
    static const char *const PHASES[] = {"forward", "forward again", "backward", "weight gradients"};
    static const char *const LANES[]  = {"host", "queue", "device"};
    bool                    *is_live  = ag__step_find_live(step);
    const ag__op_info       *last     = NULL;
    for (ag__id id = 1; is_live && id < step->func->ops.count; id++) {
        const ag__op_info   *info = ag__info(step, id);
        const ag__node_call *call = ag__call_of(step, id);
        if (!is_live[id]) continue;
        if (!last || last->call != info->call || last->phase != info->phase)
            ag__string_printf(text, "%s%s, %s:\n", step->graph->nodes[call->node].prefix, call->type->name,
                              PHASES[info->phase]);
        last = info;
        print_op(step->func, id, text);
        if (info->is_output || ag__op_at(step->func, id)->code == AG__OP_INPUT) {
            ag__string_printf(text, info->is_output ? " ->" : " <-");
            print_binding(step->graph, info->binding, text);
        }
        if (is_placed && ag__op_at(step->func, id)->n_operands)
            ag__string_printf(text, " @%s", LANES[info->lane]);
        if (info->group) ag__string_printf(text, " %s", step->groups.items[info->group].name);
        ag__string_printf(text, "\n");
    }
    free(is_live);
}

static void print_kernel(const ag__plan_kernel *kernel, ag__string *text) {
    const ag__func *func = kernel->func;
    ag__string_printf(text, "kernel %s @%s:\n", func->name, ag__lane_name(kernel->lane));
    for (ag__id id = 1; id < func->ops.count; id++) {
        print_op(func, id, text);
        for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++)
            if (ag__port_at(func, i)->value == id)
                ag__string_printf(text, " %s %s", i < func->inputs.count ? "<-" : "->",
                                  ag__port_type_name(ag__port_at(func, i)));
        ag__string_printf(text, "\n");
    }
}

static void print_plan(const ag__graph *graph, const ag__plan *plan, ag__string *text) {
    for (size_t i = 0; i < plan->kernels.count; i++)
        print_kernel(&plan->kernels.items[i], text);
    ag__string_printf(text, "tasks:\n");
    for (const ag__task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        const ag__func *func = plan->kernels.items[task->kernel].func;
        ag__string_printf(text, "  %s", func->name);
        for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++) {
            if (i == func->inputs.count) ag__string_printf(text, " ->");
            print_binding(graph, task->bindings[i], text);
        }
        ag__string_printf(text, "\n");
    }
}

void ag__step_print(ag__step_ir *step, bool is_placed, ag__string *text) {
    locale_t locale;
    if (!ag__step_is_ok(step)) return;
    if (!ag__c_locale_enter(&locale)) {
        ag__step_allocated(step, NULL);
        return;
    }
    if (step->plan->tasks.count)
        print_plan(step->graph, step->plan, text);
    else
        print_ops(step, is_placed, text);
    ag__c_locale_leave(locale);
}
