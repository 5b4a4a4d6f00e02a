/* The ANE makes no NaN, so an overflow in fp16 can go unseen. The host therefore takes the largest magnitude
 * of each block's output, and of each gradient, as it leaves the device. The range scales and the loss scale
 * follow these measurements. */
#include "lower/passes.h"

#include <stdlib.h>

static bool needs_probe(const ag__op_info *value) {
    return value->lane == AG__LANE_DEVICE &&
           (value->phase == AG__BACKWARD || (value->phase == AG__FORWARD && value->is_scaled));
}

static void add_probe(ag__step_ir *step, ag__id value, ag__op_info reader) {
    ag__probe *probe = ag__step_allocated(step, AG__PUSH(&step->plan->probes));
    if (!probe) return;
    *probe = (ag__probe){ag__call_of(step, value)->node, ag__info(step, value)->phase == AG__BACKWARD};
    ag__op_info info = {reader.call, reader.phase, reader.primal, .is_glue = true, .lane = AG__LANE_HOST};
    ag__step_output(step, ag__tag(step, ag__unary(step->func, AG__OP_PEAK, value), info),
                    (ag__binding){AG__BIND_FEED, AG__PEAKS, step->plan->probes.count - 1});
}

void ag__add_probes(ag__step_ir *step) {
    if (!step->traits->needs_scaling) return;
    bool       *is_probed = ag__step_allocated(step, calloc(step->func->ops.count, sizeof(bool)));
    ag__rewrite r;
    for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id)) {
        const ag__op *op = ag__op_at(r.old, id);
        for (size_t i = 0; r.old_infos[id].lane == AG__LANE_HOST && i < op->n_operands; i++) {
            ag__id value = op->operands[i];
            if (is_probed[value] || !needs_probe(&r.old_infos[value])) continue;
            is_probed[value] = true;
            add_probe(step, r.map[value], ag__rewrite_info(&r, id));
        }
        ag__rewrite_copy(&r, id);
    }
    ag__rewrite_end(&r);
    free(is_probed);
}
