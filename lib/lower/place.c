/* Asks the policy for each op's lane. Inputs and constants have none: each kernel that needs one takes it. */
#include "lower/passes.h"
#include "lower/policy.h"

void ag__place_ops(ag__step_ir *step) {
    for (ag__id id = 1; id < step->func->ops.count; id++)
        if (ag__op_at(step->func, id)->n_operands) ag__info(step, id)->lane = step->policy->lane_of(step, id);
}
