/* Where an op cannot read a weight in blocks, the host dequantizes that weight into a buffer just before the
 * node that needs it. The buffer is an activation like any other, so the layers share it, and the model stays
 * quantized in memory. That serves the ANE when it takes no int8, and a custom node's own ops. */
#include "lower/passes.h"

#include <stdlib.h>

typedef struct dense_weight {
    ag__binding binding;
    size_t      n_rows;
    ag__id      value; /* in the new function */
} dense_weight;

typedef struct dequantizer {
    ag__rewrite r;
    AG__LIST(dense_weight) weights; /* of the run of ops in hand */
} dequantizer;

static bool reads_blocks(const ag__rewrite *r, ag__id user, size_t operand) {
    ag__opcode code = ag__op_at(r->old, user)->code;
    if (operand != 0 || (code != AG__OP_LINEAR && code != AG__OP_LINEAR_DX && code != AG__OP_GATHER))
        return false;
    return r->old_infos[user].lane != AG__LANE_DEVICE || r->step->traits->reads_blocks ||
           r->step->traits->int8_inputs;
}

static bool needs_dense(const ag__rewrite *r, ag__id user, size_t operand) {
    ag__id      value   = ag__op_at(r->old, user)->operands[operand];
    ag__binding binding = r->old_infos[value].binding;
    return ag__op_at(r->old, value)->code == AG__OP_INPUT && binding.kind == AG__BIND_PARAM &&
           ag__format_in_plan(r->step->plan, &r->step->graph->params.items[binding.index]) != AG__DENSE &&
           !reads_blocks(r, user, operand);
}

/* The dense form of an old input, made if need be. */
static ag__id dense_value(dequantizer *d, ag__id input, ag__id first_of_run) {
    ag__step_ir *step   = d->r.step;
    dense_weight wanted = {d->r.old_infos[input].binding, ag__op_at(d->r.old, input)->shape.dim[1], 0};
    for (size_t i = 0; i < d->weights.count; i++) {
        const dense_weight *old = &d->weights.items[i];
        if (old->binding.index == wanted.binding.index && old->binding.offset == wanted.binding.offset &&
            old->n_rows == wanted.n_rows)
            return old->value;
    }
    const ag__op_info *first = &d->r.old_infos[first_of_run];
    ag__op_info        glue  = {first->call, first->phase, .is_glue = true, .lane = AG__LANE_HOST};
    wanted.value =
        ag__tag(step, ag__unary(step->func, AG__OP_DEQUANTIZE, ag__rewrite_copy(&d->r, input)), glue);
    dense_weight *added = ag__step_allocated(step, AG__PUSH(&d->weights));
    if (added) *added = wanted;
    return wanted.value;
}

static size_t node_of(const ag__rewrite *r, ag__id id) {
    return r->step->calls.items[r->old_infos[id].call].node;
}

/* A run is the neighbouring ops of one node: its forward pass, or its backward pass with what that computes
 * again, or all pieces of the head. Its weights come first, so that they cut no kernel in two. Returns its
 * last op. */
static ag__id rewrite_run(dequantizer *d, ag__id first) {
    ag__rewrite *r    = &d->r;
    ag__id       last = first;
    while (last + 1 < r->old->ops.count && node_of(r, last + 1) == node_of(r, first))
        last++;
    d->weights.count = 0;
    for (ag__id id = first; id <= last; id++)
        for (size_t i = 0; i < ag__op_at(r->old, id)->n_operands; i++)
            if (needs_dense(r, id, i)) dense_value(d, ag__op_at(r->old, id)->operands[i], first);
    for (ag__id id = first; id <= last; id++) {
        if (r->map[id]) continue;
        ag__op op = ag__rewrite_op(r, id);
        for (size_t i = 0; i < op.n_operands; i++)
            if (needs_dense(r, id, i))
                op.operands[i] = dense_value(d, ag__op_at(r->old, id)->operands[i], first);
        r->map[id] = ag__tag(r->step, ag__emit(r->step->func, op), ag__rewrite_info(r, id));
    }
    return last;
}

static bool has_work(const ag__rewrite *r) {
    for (ag__id id = 1; id < r->old->ops.count; id++)
        for (size_t i = 0; i < ag__op_at(r->old, id)->n_operands; i++)
            if (needs_dense(r, id, i)) return true;
    return false;
}

void ag__dequantize_weights(ag__step_ir *step) {
    if (!has_work(&(ag__rewrite){step, step->func, step->infos.items, NULL})) return;
    dequantizer d = {0};
    for (ag__id id = ag__rewrite_begin(&d.r, step); id; id = ag__rewrite_next(&d.r, id))
        id = rewrite_run(&d, id);
    ag__rewrite_end(&d.r);
    free(d.weights.items);
}
