#include "lower/step.h"

#include <stdlib.h>

void *ag__step_allocated(ag__step_ir *step, void *memory) {
    if (!memory) ag__func_fail(step->func, AG_ERR_MEMORY, "out of memory");
    return memory;
}

ag__id ag__tag(ag__step_ir *step, ag__id value, ag__op_info info) {
    while (step->infos.count < step->func->ops.count) {
        ag__op_info *added = ag__step_allocated(step, AG__PUSH(&step->infos));
        if (!added) return 0;
        *added = info;
    }
    return value;
}

ag__id ag__step_input(ag__step_ir *step, ag__binding binding, ag__shape shape, ag__op_info info) {
    ag__tag(step, 0, info);
    info.binding = binding;
    return ag__tag(step, ag__emit(step->func, (ag__op){.code = AG__OP_INPUT, .shape = shape}), info);
}

ag__id ag__step_shared_feed(ag__step_ir *step, ag__binding binding, ag__shape shape, ag__op_info info) {
    for (size_t i = 0; i < step->shared_feeds.count; i++) {
        ag__id      old = step->shared_feeds.items[i];
        ag__binding at  = ag__info(step, old)->binding;
        if (at.index == binding.index && at.offset == binding.offset &&
            ag__shape_equal(&ag__op_at(step->func, old)->shape, &shape))
            return old;
    }
    ag__id  value = ag__step_input(step, binding, shape, info);
    ag__id *added = value ? ag__step_allocated(step, AG__PUSH(&step->shared_feeds)) : NULL;
    return added ? (*added = value) : 0;
}

void ag__step_output(ag__step_ir *step, ag__id value, ag__binding binding) {
    if (!ag__step_is_ok(step)) return;
    ag__info(step, value)->is_output = true;
    ag__info(step, value)->binding   = binding;
}

bool *ag__step_find_live(ag__step_ir *step) {
    const ag__func *func = step->func;
    bool           *is_live =
        ag__step_is_ok(step) ? ag__step_allocated(step, calloc(func->ops.count, sizeof(bool))) : NULL;
    for (ag__id id = (ag__id)func->ops.count; is_live && id-- > 1;) {
        is_live[id] |= ag__info(step, id)->is_output;
        for (size_t i = 0; is_live[id] && i < ag__op_at(func, id)->n_operands; i++)
            is_live[ag__op_at(func, id)->operands[i]] = true;
    }
    return is_live;
}

/* ---- Rewriting ---- */

ag__id ag__rewrite_begin(ag__rewrite *r, ag__step_ir *step) {
    *r = (ag__rewrite){.step = step};
    if (!ag__step_is_ok(step)) return 0;
    size_t       count = step->func->ops.count, room = count + count / 2;
    ag__func    *fresh = NULL;
    ag__op_info *infos = malloc(room * sizeof *infos);
    ag__id      *map   = calloc(count, sizeof *map);
    if (!infos || !map || ag__func_create("", &fresh) != AG_OK ||
        !ag__grow(&fresh->ops.items, &fresh->ops.capacity, room, sizeof(ag__op))) {
        ag__func_destroy(fresh);
        free(infos);
        free(map);
        return ag__func_fail(step->func, AG_ERR_MEMORY, "out of memory");
    }
    *r                   = (ag__rewrite){step, step->func, step->infos.items, map};
    fresh->arena         = r->old->arena; /* names and constants stay where they are */
    r->old->arena        = (ag__arena){0};
    fresh->keeps_order   = r->old->keeps_order;
    infos[0]             = (ag__op_info){0};
    step->func           = fresh;
    step->infos.items    = infos;
    step->infos.count    = 1;
    step->infos.capacity = room;
    return ag__rewrite_next(r, 0);
}

ag__id ag__rewrite_next(const ag__rewrite *r, ag__id id) {
    return ag__step_is_ok(r->step) && id + 1 < r->old->ops.count ? id + 1 : 0;
}

ag__op ag__rewrite_op(ag__rewrite *r, ag__id id) {
    ag__op op = *ag__op_at(r->old, id);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = ag__rewrite_copy(r, op.operands[i]);
    return op;
}

ag__op_info ag__rewrite_info(const ag__rewrite *r, ag__id id) {
    ag__op_info info = r->old_infos[id];
    info.primal      = r->map[info.primal];
    return info;
}

ag__id ag__rewrite_copy(ag__rewrite *r, ag__id id) {
    if (!id || r->map[id] || !ag__step_is_ok(r->step)) return r->map[id];
    ag__id copy       = ag__emit(r->step->func, ag__rewrite_op(r, id));
    return r->map[id] = ag__tag(r->step, copy, ag__rewrite_info(r, id));
}

void ag__rewrite_end(ag__rewrite *r) {
    ag__step_ir *step = r->step;
    if (!r->map) return;
    for (ag__node_call *call = step->calls.items; call < step->calls.items + step->calls.count; call++) {
        call->x   = r->map[call->x];
        call->y   = r->map[call->y];
        call->sum = r->map[call->sum];
        for (size_t i = 0; i < call->n_outputs; i++)
            call->outputs[i].value = r->map[call->outputs[i].value];
    }
    for (size_t i = 0; i < step->shared_feeds.count; i++)
        step->shared_feeds.items[i] = r->map[step->shared_feeds.items[i]];
    ag__func_destroy(r->old);
    free(r->old_infos);
    free(r->map);
}
