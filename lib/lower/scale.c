/* Range scaling, for fp16. Each block computes its output times 2^-shift, and the host multiplies by 2^shift.
 * Both factors are inputs, so a new shift compiles nothing. This comes before autodiff, so that the backward
 * pass reads only scaled values. */
#include "lower/passes.h"

static ag__id range_factor(ag__step_ir *step, ag__op_info info, bool undoes) {
    size_t offset = 2 * step->calls.items[info.call].node + undoes;
    return ag__step_input(step, (ag__binding){AG__BIND_FEED, AG__RANGE_SCALES, offset},
                          ag__shape4(1, 1, 1, 1), info);
}

typedef struct scaler {
    ag__rewrite *r;
    ag__op_info  info;
    ag__id       factor;
} scaler;

static ag__id emit(const scaler *s, ag__op op) {
    return ag__tag(s->r->step, ag__emit(s->r->step->func, op), s->info);
}

static ag__id times_factor(const scaler *s, ag__id value) {
    return emit(s, (ag__op){.code = AG__OP_MUL, .n_operands = 2, .operands = {value, s->factor}});
}

/* Whether an old value is such an op of the block's own. */
static bool is_own(const scaler *s, ag__id value, ag__opcode code) {
    return ag__op_at(s->r->old, value)->code == code && s->r->old_infos[value].call == s->info.call;
}

/* An old value times the factor. In a gate, a * b, the factor goes on b, before the product can overflow. */
static ag__id scale_product(const scaler *s, ag__id value) {
    const ag__op *old = ag__op_at(s->r->old, value);
    if (!is_own(s, value, AG__OP_MUL) || ag__op_at(s->r->old, old->operands[1])->code == AG__OP_CONST)
        return times_factor(s, ag__rewrite_copy(s->r, value));
    ag__op op      = ag__rewrite_op(s->r, value);
    op.operands[1] = times_factor(s, op.operands[1]);
    return emit(s, op);
}

/* The same for a block's output. The factor goes on the input of the last linear layer, since that layer's
 * sums are what overflow in pretrained models. Of W h + B (A h) + bias, each term is scaled. */
static ag__id scale_output(const scaler *s, ag__id value) {
    ag__op op = *ag__op_at(s->r->old, value);
    if (is_own(s, value, AG__OP_LINEAR)) {
        op.operands[0] = ag__rewrite_copy(s->r, op.operands[0]);
        op.operands[1] = scale_product(s, op.operands[1]);
        ag__rewrite_copy(s->r, value); /* other ops, such as an adapter's, may read the unscaled input */
        return emit(s, op);
    }
    if (is_own(s, value, AG__OP_MUL) && ag__op_at(s->r->old, op.operands[1])->code == AG__OP_CONST) {
        op.operands[0] = scale_output(s, op.operands[0]);
        op.operands[1] = ag__rewrite_copy(s->r, op.operands[1]);
        return emit(s, op);
    }
    if (!is_own(s, value, AG__OP_ADD)) return scale_product(s, value);
    /* Only the first term is followed into further sums, so the work is linear in the node's size. */
    bool is_linear = is_own(s, op.operands[1], AG__OP_LINEAR);
    op.operands[0] = scale_output(s, op.operands[0]);
    op.operands[1] = is_linear ? scale_output(s, op.operands[1]) : scale_product(s, op.operands[1]);
    return emit(s, op);
}

/* A norm after the block would undo the factor, and its own result may not fit in fp16. So its input is what
 * is scaled, and the host runs the norm, with any bias or constant factor that follows it. Returns that
 * input, or the block's output itself if it ends in no norm. */
static ag__id value_to_scale(const scaler *s, const ag__node_call *call) {
    for (ag__id value = call->y;; value = ag__op_at(s->r->old, value)->operands[0]) {
        const ag__op *op = ag__op_at(s->r->old, value);
        if (is_own(s, value, AG__OP_RMS_NORM)) return op->operands[0] == call->x ? call->y : op->operands[0];
        bool is_affine = is_own(s, value, AG__OP_ADD) || is_own(s, value, AG__OP_MUL);
        if (!is_affine || ag__op_at(s->r->old, op->operands[1])->n_operands > 0) return call->y;
    }
}

/* The ops from the old value `first` up to `value`, on the host, with `restored` in place of `first`. */
static ag__id finish_on_host(const scaler *s, ag__id value, ag__id first, ag__id restored) {
    if (value == first) return restored;
    ag__op op        = ag__rewrite_op(s->r, value);
    op.operands[0]   = finish_on_host(s, ag__op_at(s->r->old, value)->operands[0], first, restored);
    ag__op_info glue = {.call = s->info.call, .is_glue = true};
    return ag__tag(s->r->step, ag__emit(s->r->step->func, op), glue);
}

/* Rewrites the block whose ops start at `first`. */
static void scale_block(ag__rewrite *r, ag__id first) {
    ag__step_ir   *step = r->step;
    scaler         s    = {r, {.call = r->old_infos[first].call}, 0};
    ag__node_call *call = &step->calls.items[s.info.call];
    ag__op_info    glue = {.call = s.info.call, .is_glue = true};
    s.factor            = range_factor(step, s.info, false);
    for (ag__id id = first; ag__op_at(r->old, id)->code == AG__OP_INPUT; id++)
        ag__rewrite_copy(r, id);
    ag__id unscaled                   = value_to_scale(&s, call);
    ag__id scaled                     = scale_output(&s, unscaled);
    ag__info(step, scaled)->is_scaled = true;
    for (ag__id id = first; id < call->sum; id++)
        ag__rewrite_copy(r, id);

    ag__id y          = ag__tag(step, ag__mul(step->func, scaled, range_factor(step, glue, true)), glue);
    y                 = finish_on_host(&s, call->y, unscaled, y);
    r->map[call->sum] = ag__tag(step, ag__add(step->func, r->map[call->x], y), r->old_infos[call->sum]);
}

void ag__scale_ranges(ag__step_ir *step) {
    if (!step->traits->needs_scaling) return;
    ag__rewrite r;
    for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id)) {
        if (!r.map[id] && step->calls.items[r.old_infos[id].call].kind == AG__CALL_BLOCK) scale_block(&r, id);
        ag__rewrite_copy(&r, id);
    }
    ag__rewrite_end(&r);
    for (ag__node_call *call = step->calls.items; call < step->calls.items + step->calls.count; call++)
        if (call->sum) call->y = ag__op_at(step->func, call->sum)->operands[1];
}
