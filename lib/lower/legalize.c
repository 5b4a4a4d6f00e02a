/* Rewrites what the device's limits do not allow, where that changes which values cross between kernels.
 * Composite ops inside a kernel are decomposed later, when the device compiles it (ir/expand.h). */
#include "ir/attention.h"
#include "lower/passes.h"

#include <stdlib.h>

/* A device that has its own ports cannot read the host's arrays, so the host copies those that nodes use.
 * Token ids stay with the host. */
static bool needs_copy(const ag__rewrite *r, ag__id id) {
    const ag__op_info *info = &r->old_infos[id];
    return ag__op_at(r->old, id)->code == AG__OP_INPUT && !info->is_glue &&
           info->binding.kind == AG__BIND_FEED && ag__feed_dtype((ag__feed)info->binding.index) == AG__F32;
}

static void copy_feed(ag__rewrite *r, ag__id id) {
    ag__op_info glue = {r->old_infos[id].call, r->old_infos[id].phase, .is_glue = true};
    ag__id      copy = ag__unary(r->step->func, AG__OP_COPY, ag__rewrite_copy(r, id));
    r->map[id]       = ag__tag(r->step, copy, glue);
}

/* ---- Attention with a layout ----
 * A device that takes primitive ops only cannot follow a layout. The host turns it into masks, once for all
 * layers, and attention becomes matmuls and a softmax that take those. */

typedef struct legalizer {
    ag__rewrite r;
    AG__LIST(ag__id) masks;
} legalizer;

/* The mask for an old attention op. */
static ag__id shared_mask(legalizer *l, ag__id attention, bool of_cache, ag__id layout) {
    ag__step_ir *step = l->r.step;
    ag__op       mask = ag__attention_mask(l->r.old, ag__op_at(l->r.old, attention), of_cache);
    mask.operands[0]  = layout;
    for (size_t i = 0; i < l->masks.count; i++)
        if (ag__op_equal(ag__op_at(step->func, l->masks.items[i]), &mask)) return l->masks.items[i];
    ag__id     *made = ag__step_allocated(step, AG__PUSH(&l->masks));
    ag__op_info glue = {.call = ag__info(step, layout)->call, .is_glue = true};
    return made ? (*made = ag__tag(step, ag__emit(step->func, mask), glue)) : 0;
}

static ag__attention_masks masks_for(legalizer *l, ag__id attention) {
    const ag__op       *op     = ag__op_at(l->r.old, attention);
    ag__id              layout = ag__rewrite_copy(&l->r, op->operands[op->n_operands - 1]);
    ag__attention_masks masks  = {.own = shared_mask(l, attention, false, layout)};
    if (op->code == AG__OP_CACHED_ATTENTION) masks.cached = shared_mask(l, attention, true, layout);
    return masks;
}

static bool is_layout(const ag__rewrite *r, ag__id id) {
    ag__binding binding = r->old_infos[id].binding;
    return ag__op_at(r->old, id)->code == AG__OP_INPUT && binding.kind == AG__BIND_FEED &&
           binding.index == AG__LAYOUT;
}

/* All masks are made where the layout comes in, so that the host's work cuts no kernel in two. */
static void make_masks(legalizer *l, ag__id layout) {
    for (ag__id id = layout; id < l->r.old->ops.count; id++)
        if (ag__op_at(l->r.old, id)->attrs.has_layout) masks_for(l, id);
}

/* dQ, dK and dV follow each other from `id` on. */
static void decompose_gradients(legalizer *l, ag__id id) {
    ag__step_ir        *step  = l->r.step;
    ag__op              op    = ag__rewrite_op(&l->r, id);
    ag__op_info         info  = ag__rewrite_info(&l->r, id);
    ag__attention_masks masks = masks_for(l, id);
    ag__id             *made  = &l->r.map[id];
    if (ag__attention_is_blocked(step->func, &op)) {
        ag__attention_decompose_backward(step->func, &op, masks, op.operands[3], made);
    } else {
        ag__attention_half first = ag__attention_backward_first(step->func, &op, masks, op.operands[3]);
        made[2]                  = ag__tag(step, first.dv, info);
        info.attention_part      = AG__ATTENTION_SECOND;
        ag__attention_backward_second(step->func, &op, first, &made[0], &made[1]);
    }
    ag__tag(step, 0, info);
}

static void decompose(legalizer *l, ag__id id) {
    ag__step_ir        *step  = l->r.step;
    ag__op              op    = ag__rewrite_op(&l->r, id);
    ag__op_info         info  = ag__rewrite_info(&l->r, id);
    ag__attention_masks masks = masks_for(l, id);
    l->r.map[id]              = ag__tag(step, ag__attention_decompose(step->func, &op, masks), info);
}

void ag__legalize(ag__step_ir *step) {
    if (!step->traits->own_ports && !step->traits->primitives_only) return;
    legalizer l = {0};
    for (ag__id id = ag__rewrite_begin(&l.r, step); id; id = ag__rewrite_next(&l.r, id)) {
        const ag__op *op = ag__op_at(l.r.old, id);
        if (step->traits->own_ports && needs_copy(&l.r, id)) copy_feed(&l.r, id);
        if (step->traits->primitives_only && is_layout(&l.r, id)) make_masks(&l, id);
        if (step->traits->primitives_only && op->attrs.has_layout && !l.r.map[id])
            (op->code == AG__OP_ATTENTION_DQ ? decompose_gradients : decompose)(&l, id);
        ag__rewrite_copy(&l.r, id);
    }
    ag__rewrite_end(&l.r);
    free(l.masks.items);
}
