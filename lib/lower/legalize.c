/* Rewrites what the device's limits do not allow, where that changes which values cross between kernels.
 * Composite ops inside a kernel are decomposed later, when the device compiles it (ir/expand.h). */
#include "lower/passes.h"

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

void ag__legalize(ag__step_ir *step) {
    if (!step->traits->own_ports) return;
    ag__rewrite r;
    for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id)) {
        if (needs_copy(&r, id)) copy_feed(&r, id);
        ag__rewrite_copy(&r, id);
    }
    ag__rewrite_end(&r);
}
