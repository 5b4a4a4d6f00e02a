/* Runs a node's callback on a function of its own, and copies the result into the whole model's, from the
 * outputs back. So the order of ops follows the maths, and not the order in which C evaluated arguments. */
#include "lower/lowering.h"

#include <stdlib.h>

static ag__id source_for(ag__lowering *l, ag__binding site, ag__shape shape) {
    if (site.kind == AG__BIND_FEED) return ag__shared_feed(l, (ag__feed)site.index, shape);
    if (site.kind == AG__BIND_CACHE) {
        size_t *size_bytes = AG__PUSH(&l->plan->cache_bytes);
        if (!size_bytes) return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
        *size_bytes = ag__shape_size(&shape) * ag__dtype_bytes(l->traits->precision);
        site.index  = l->plan->cache_bytes.count - 1;
    }
    return ag__source(l, site, shape);
}

bool ag__trace_run(ag__lowering *l, ag__trace *trace, const ag__span *span, bool is_backward,
                   const ag__port *inputs, size_t n_inputs) {
    const ag__node *node   = &l->graph->nodes[span->node];
    const char     *kernel = is_backward ? node->type.backward_kernel : node->type.forward_kernel;
    ag_builder     *b      = &trace->builder;
    *trace                 = (ag__trace){.stream = span->x};
    *b                     = (ag_builder){
                            .user = node->type.user, .graph = l->graph, .node = node, .batch = span->batch, .seq = span->seq};
    b->cache_capacity = l->plan->spec.cache_capacity;
    b->max_extent     = l->traits->own_ports ? AG__ANE_MAX_EXTENT : 0;
    if (l->whole->status != AG_OK) return false;
    if (ag__func_create(kernel, &b->func) != AG_OK)
        return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");

    for (size_t i = 0; i < n_inputs; i++)
        ag__input(b->func, inputs[i].name, ag__shape_of(l->whole, inputs[i].value), AG__F32);
    (is_backward ? node->type.backward : node->type.forward)(b);
    trace->map = calloc(b->func->ops.count, sizeof *trace->map);
    if (!trace->map) return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
    if (ag__func_status(b->func) != AG_OK)
        return ag__func_fail(l->whole, b->func->status, "%s", ag_last_error());

    for (size_t i = 0; i < n_inputs; i++)
        trace->map[b->func->inputs.items[i].value] = inputs[i].value;
    for (size_t i = 0; i < b->leaves.count; i++) {
        const ag__leaf *leaf    = &b->leaves.items[i];
        trace->map[leaf->value] = source_for(l, leaf->site, ag__shape_of(b->func, leaf->value));
    }
    ag__begin_kernel(l, AG__LANE_DEVICE, kernel);
    trace->device_label = l->whole->label;
    return l->whole->status == AG_OK;
}

ag__id ag__trace_output(ag__lowering *l, const ag__trace *trace, const char *name, ag__shape shape) {
    const ag__func *func = trace->builder.func;
    const ag__port *port = ag__find_port(&func->outputs, name);
    if (!port)
        return ag__func_fail(l->whole, AG_ERR_INVALID, "%s: there is no output \"%s\"", func->name, name);
    const ag__op *op = ag__op_at(func, port->value);
    if (ag__shape_equal(&op->shape, &shape)) return port->value;
    return ag__func_fail(l->whole, AG_ERR_INVALID, "%s: output \"%s\" is a %s of %s, and must be %s",
                         func->name, name, ag__op_name(op->code), ag__shape_text(&op->shape).text,
                         ag__shape_text(&shape).text);
}

/* The name of the host's kernel for an op that the device does not run; otherwise NULL. */
static const char *host_kernel_for(const ag__lowering *l, const ag__trace *trace, const ag__op *op) {
    if (op->code == AG__OP_GATHER) return "residual";
    if (op->code == AG__OP_RMS_NORM && op->operands[0] == trace->stream && l->traits->host_norm)
        return "residual";
    bool is_too_tall = op->shape.rank == 4 && op->shape.dim[1] > AG__ANE_MAX_EXTENT;
    return l->traits->own_ports && is_too_tall ? "loss" : NULL;
}

ag__id ag__trace_inline(ag__lowering *l, ag__trace *trace, ag__id value) {
    if (!value || l->whole->status != AG_OK) return 0;
    if (trace->map[value]) return trace->map[value];
    ag__op op = *ag__op_at(trace->builder.func, value);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = ag__trace_inline(l, trace, op.operands[i]);
    if (op.name) op.name = ag__arena_string(&l->whole->arena, op.name, strlen(op.name));
    if (!op.name && ag__op_at(trace->builder.func, value)->name)
        return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");

    const char *host_kernel = host_kernel_for(l, trace, &op);
    if (host_kernel)
        ag__begin_kernel(l, AG__LANE_HOST, host_kernel);
    else
        l->whole->label = trace->device_label;
    return trace->map[value] = ag__emit(l->whole, op);
}

void ag__trace_end(ag__trace *trace) {
    ag__func_destroy(trace->builder.func);
    free(trace->builder.leaves.items);
    free(trace->map);
}
