/* Activation checkpointing. Each call on the residual stream runs its forward pass again just before its
 * backward pass, which then reads the new values. So only the stream is kept from the first forward pass. */
#include "lower/passes.h"

/* Makes all later uses of a call's forward values go to new copies. The feeds that calls share need no copy.
 */
static void run_again(ag__rewrite *r, uint32_t call) {
    ag__id first = 1;
    while (r->old_infos[first].call != call)
        first++;
    for (ag__id id = first; r->old_infos[id].call == call && r->old_infos[id].phase == AG__FORWARD; id++) {
        const ag__op_info *info = &r->old_infos[id];
        bool is_shared = ag__op_at(r->old, id)->code == AG__OP_INPUT && info->binding.kind == AG__BIND_FEED &&
                         info->binding.index != AG__RANGE_SCALES;
        if (is_shared || id == r->step->calls.items[call].sum) continue;
        r->map[id]                     = 0;
        ag__id copy                    = ag__rewrite_copy(r, id);
        ag__info(r->step, copy)->phase = AG__RECOMPUTED;
    }
}

void ag__recompute(ag__step_ir *step) {
    if (!step->plan->spec.recompute || step->plan->spec.purpose != AG__TRAIN) return;
    uint32_t    done         = UINT32_MAX;
    ag__id      stream_start = 0;
    ag__rewrite r;
    for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id)) {
        const ag__op_info *info = &r.old_infos[id];
        ag__call_kind      kind = step->calls.items[info->call].kind;
        if (info->phase != AG__FORWARD && info->call != done &&
            (kind == AG__CALL_BLOCK || kind == AG__CALL_EMBEDDING))
            run_again(&r, done = info->call);
        ag__rewrite_copy(&r, id);
        if (id == step->calls.items[0].y) stream_start = r.map[id];
    }
    if (stream_start) r.map[step->calls.items[0].y] = stream_start; /* the first block read this one */
    ag__rewrite_end(&r);
}
