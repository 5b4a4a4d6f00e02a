/* Decides which activations are saved for the backward pass. A forward value that a backward kernel reads
 * must be written to memory and read back. An element-wise value or a view is cheaper to compute again, from
 * the matmuls' results, inside that kernel. Equal ops within a derived kernel are then merged. */
#include "lower/passes.h"

#include <stdlib.h>

typedef struct copy {
    ag__id   value;
    uint32_t group; /* that it was made for */
} copy;

typedef struct rematerializer {
    ag__rewrite r;
    copy       *copies;    /* by old value */
    AG__LIST(ag__id) made; /* the ops of the kernel in hand, and the constants that they use */
    uint32_t group;
} rematerializer;

/* The equal op that the kernel in hand already has, or else a new one. */
static ag__id emit_once(rematerializer *m, ag__op op, ag__op_info info) {
    ag__step_ir *step = m->r.step;
    for (size_t i = 0; i < m->made.count; i++)
        if (ag__op_equal(ag__op_at(step->func, m->made.items[i]), &op)) return m->made.items[i];
    ag__id *made = ag__step_allocated(step, AG__PUSH(&m->made));
    return made ? (*made = ag__tag(step, ag__emit(step->func, op), info)) : 0;
}

/* W x + B (A x) + bias is saved as one value, where its terms would be several. */
static bool is_projection(const ag__func *func, ag__id value) {
    const ag__op *op = ag__op_at(func, value);
    if (op->code != AG__OP_ADD) return op->code == AG__OP_LINEAR;
    ag__opcode added = ag__op_at(func, op->operands[1])->code;
    return (added == AG__OP_INPUT || added == AG__OP_LINEAR) && is_projection(func, op->operands[0]);
}

static bool is_cheap(const ag__rewrite *r, ag__id value, const ag__op_info *user) {
    const ag__op_info *info = &r->old_infos[value];
    return user->phase == AG__BACKWARD && (info->phase == AG__FORWARD || info->phase == AG__RECOMPUTED) &&
           info->call == user->call && info->lane == AG__LANE_DEVICE &&
           ag__op_is(ag__op_at(r->old, value)->code, AG__ELEMENTWISE | AG__VIEW) &&
           !is_projection(r->old, value);
}

/* An old value as the kernel in hand gets it. */
static ag__id value_in_kernel(rematerializer *m, ag__id value, ag__op_info user) {
    ag__op op = *ag__op_at(m->r.old, value);
    if (op.code == AG__OP_CONST && m->r.old_infos[value].primal)
        return emit_once(m, op, m->r.old_infos[value]);
    if (!is_cheap(&m->r, value, &user)) return m->r.map[value];
    if (m->copies[value].group == user.group) return m->copies[value].value;
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = value_in_kernel(m, op.operands[i], user);
    m->copies[value] = (copy){emit_once(m, op, user), user.group};
    return m->copies[value].value;
}

static void rewrite_gradient_op(rematerializer *m, ag__id id) {
    ag__op      op     = *ag__op_at(m->r.old, id);
    ag__op_info info   = ag__rewrite_info(&m->r, id);
    ag__id      primal = m->r.old_infos[id].primal;
    if (m->group != info.group) m->made.count = 0;
    m->group = info.group;
    /* The forward op's operands come first and in their own order, whichever of them its rule reads first. */
    for (size_t i = 0; i < ag__op_at(m->r.old, primal)->n_operands; i++)
        value_in_kernel(m, ag__op_at(m->r.old, primal)->operands[i], info);
    value_in_kernel(m, primal, info);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = value_in_kernel(m, op.operands[i], info);
    m->r.map[id] = emit_once(m, op, info);
}

void ag__rematerialize(ag__step_ir *step) {
    if (step->plan->spec.purpose != AG__TRAIN) return;
    rematerializer m = {.copies = ag__step_allocated(step, calloc(step->func->ops.count, sizeof(copy)))};
    for (ag__id id = ag__rewrite_begin(&m.r, step); id; id = ag__rewrite_next(&m.r, id)) {
        const ag__op_info *info = &m.r.old_infos[id];
        if (info->primal && info->lane != AG__LANE_HOST) rewrite_gradient_op(&m, id);
        ag__rewrite_copy(&m.r, id);
    }
    ag__rewrite_end(&m.r);
    free(m.copies);
    free(m.made.items);
}
