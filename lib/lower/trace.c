#include "lower/trace.h"

#include <stdlib.h>

static ag__id input_for(ag__step_ir *step, ag__binding binding, ag__shape shape, ag__op_info info) {
    const ag__node_call *call = &step->calls.items[info.call];
    if (binding.kind == AG__BIND_CACHE) {
        ag__plan_cache *cache = ag__step_allocated(step, AG__PUSH(&step->plan->caches));
        if (!cache) return 0;
        cache->size_bytes = ag__shape_size(&shape) * ag__dtype_bytes(step->traits->precision);
        binding.index     = step->plan->caches.count - 1;
    }
    if (binding.kind != AG__BIND_FEED) return ag__step_input(step, binding, shape, info);
    if (binding.index == AG__TARGETS)
        binding.offset = call->first_column;
    else if (call->batch * call->seq != step->plan->spec.batch * step->plan->padded_seq)
        return ag__func_fail(step->func, AG_ERR_UNSUPPORTED,
                             "a head that is run in pieces cannot use tokens or positions");
    return ag__step_shared_feed(step, binding, shape, info);
}

bool ag__trace_run(ag__trace *trace, ag__step_ir *step, ag__op_info info, const ag__port *inputs,
                   size_t n_inputs) {
    *trace = (ag__trace){.step = step};
    if (!ag__step_is_ok(step)) return false;
    const ag__node_call *call        = &step->calls.items[info.call];
    bool                 is_backward = info.phase == AG__BACKWARD;
    ag_builder          *b           = &trace->builder;
    b->user                          = call->type->user;
    b->graph                         = step->graph;
    b->node                          = &step->graph->nodes[call->node];
    b->batch                         = call->batch;
    b->seq                           = call->seq;
    b->cache_capacity                = step->plan->spec.cache_capacity;
    b->n_sequences                   = step->plan->spec.n_sequences;
    b->is_packed                     = step->plan->spec.is_packed;
    b->max_extent                    = step->traits->max_extent;
    if (ag__func_create(is_backward ? call->type->backward_kernel : call->type->forward_kernel, &b->func) !=
        AG_OK)
        return ag__step_allocated(step, NULL);

    for (size_t i = 0; i < n_inputs; i++)
        ag__input(b->func, inputs[i].name, ag__shape_of(step->func, inputs[i].value), AG__F32);
    (is_backward ? call->type->backward : call->type->forward)(b);
    trace->map = ag__step_allocated(step, calloc(b->func->ops.count, sizeof *trace->map));
    if (!trace->map) return false;
    if (ag__func_status(b->func) != AG_OK)
        return ag__func_fail(step->func, b->func->status, "%s", ag_last_error());

    for (size_t i = 0; i < n_inputs; i++)
        trace->map[b->func->inputs.items[i].value] = inputs[i].value;
    for (size_t i = 0; i < b->leaves.count; i++) {
        const ag__leaf *leaf    = &b->leaves.items[i];
        trace->map[leaf->value] = input_for(step, leaf->binding, ag__shape_of(b->func, leaf->value), info);
    }
    return ag__step_is_ok(step);
}

ag__id ag__trace_inline(ag__trace *trace, ag__id value, ag__op_info info) {
    ag__step_ir *step = trace->step;
    if (!value || !ag__step_is_ok(step)) return 0;
    if (trace->map[value]) return trace->map[value];
    ag__op op = *ag__op_at(trace->builder.func, value);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = ag__trace_inline(trace, op.operands[i], info);
    if (op.code == AG__OP_ATTENTION && info.phase == AG__FORWARD)
        step->calls.items[info.call].has_attention = true;
    if (op.name)
        op.name = ag__step_allocated(step, ag__arena_string(&step->func->arena, op.name, strlen(op.name)));
    return trace->map[value] = ag__tag(step, ag__emit(step->func, op), info);
}

ag__id ag__trace_output(ag__trace *trace, const char *name, ag__shape shape, ag__op_info info) {
    const ag__func *func = trace->builder.func;
    const ag__port *port = ag__find_port(&func->outputs, name);
    if (!port)
        return ag__func_fail(trace->step->func, AG_ERR_INVALID, "%s: there is no output \"%s\"", func->name,
                             name);
    const ag__op *op = ag__op_at(func, port->value);
    if (ag__shape_equal(&op->shape, &shape)) return ag__trace_inline(trace, port->value, info);
    return ag__func_fail(trace->step->func, AG_ERR_INVALID, "%s: output \"%s\" is a %s of %s, and must be %s",
                         func->name, name, ag__op_name(op->code), ag__shape_text(&op->shape).text,
                         ag__shape_text(&shape).text);
}

void ag__trace_end(ag__trace *trace) {
    ag__func_destroy(trace->builder.func);
    free(trace->builder.leaves.items);
    free(trace->map);
}
