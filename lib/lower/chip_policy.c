/* The policy for a known chip. It differs from the six kernels in two ways, and the device falls back to
 * those if it cannot run the result. A node's backward pass is one kernel, so attention's probabilities never
 * leave the engine. And that kernel also computes the weight gradients, in the layers where the cost model
 * says it pays. Long sums, notches and scales are dealt with inside each kernel: see mil/rewrite.h. */
#include "lower/estimate.h"
#include "lower/policy.h"

#include <math.h>

/* The layers are spread evenly, so that cblas works on the others while the engine goes on. The lowest is
 * among them, since nothing is left to hide its weight gradients behind. A layer is two calls. */
static bool has_dw_on_device(const ag__step_ir *step, ag__id id) {
    size_t layer = (ag__info(step, id)->call + 1) / 2;
    return (layer + AG__DW_SHARES - 1) * step->plan->spec.dw_share % AG__DW_SHARES <
           step->plan->spec.dw_share;
}

static ag__lane lane_of(const ag__step_ir *step, ag__id id) {
    const ag__op_info *info = ag__info(step, id);
    const ag__op      *op   = ag__op_at(step->func, id);
    ag__lane           lane = ag__six_kernels.lane_of(step, id);
    if (info->is_output && info->binding.kind == AG__BIND_GRADIENT) { /* adding it up holds nobody back */
        const ag__op_info *gradient = ag__info(step, op->operands[0]);
        return gradient->lane == AG__LANE_DEVICE && gradient->phase == AG__WEIGHT_GRADIENT ? AG__LANE_QUEUE
                                                                                           : lane;
    }
    bool moves =
        lane == AG__LANE_QUEUE && has_dw_on_device(step, id) && ag__device_supports(step->traits, op);
    for (size_t i = 0; moves && i < op->n_operands; i++)
        moves = ag__info(step, op->operands[i])->lane != AG__LANE_QUEUE;
    return moves ? AG__LANE_DEVICE : lane;
}

static const char *kernel_starting_at(const ag__step_ir *step, ag__id id, ag__id previous) {
    if (ag__info(step, id)->phase != AG__BACKWARD)
        return ag__six_kernels.kernel_starting_at(step, id, previous);
    if (previous) return NULL;
    const ag__node_call *call = ag__call_of(step, id);
    return call->has_attention && ag__info(step, id)->primal ? "kAttnBwd" : call->type->backward_kernel;
}

const ag__policy ag__chip_policy = {lane_of, kernel_starting_at, .fuses_backward = true};

/* ---- Choosing the share of the weight gradients ---- */

/* The plan does not know how many passes a step will have, so one pass and two count alike. */
static ag_status time_with_share(ag__graph *graph, const ag__plan_spec *spec, double *ms,
                                 bool *waits_for_cblas) {
    ag__plan      *plan;
    ag__task_times times = {0};
    ag__lane_times alone = {0}, paired = {0};
    AG__TRY(ag__plan_create(graph, spec, &plan));
    ag_status status = ag__model_task_times(plan, &times);
    if (status == AG_OK)
        status = ag__simulate_step(graph, plan, &times, (ag__step_shape){1, true, false}, &alone);
    if (status == AG_OK)
        status = ag__simulate_step(graph, plan, &times, (ag__step_shape){2, true, false}, &paired);
    *ms              = alone.total_ms + paired.total_ms / 2;
    *waits_for_cblas = alone.queue_ms > alone.device_ms / 4;
    ag__task_times_free(&times);
    ag__plan_destroy(plan);
    return status;
}

ag_status ag__choose_policy(ag__step_ir *step) {
    ag__plan_spec *spec = &step->plan->spec;
    bool is_for_chip    = spec->traits.chip && !spec->traits.keeps_six_kernels && spec->purpose == AG__TRAIN;
    step->policy        = spec->policy ? spec->policy : is_for_chip ? &ag__chip_policy : &ag__six_kernels;
    step->plan->has_fallback = step->policy->fuses_backward;
    if (spec->policy || !is_for_chip || !spec->traits.may_move_dw) return AG_OK;

    ag__plan_spec trial = *spec;
    trial.policy        = &ag__chip_policy;
    trial.traits.bake   = false; /* which would read the weights */
    double best_ms      = INFINITY;
    bool   may_gain     = true;
    for (trial.dw_share = 0; may_gain && trial.dw_share <= AG__DW_SHARES; trial.dw_share++) {
        double    ms;
        ag_status status = time_with_share(step->graph, &trial, &ms, &may_gain);
        if (status != AG_OK)
            return status == AG_ERR_MEMORY ? status : AG_OK; /* lowering will say what is wrong */
        if (ms < best_ms) spec->dw_share = trial.dw_share;
        best_ms = fmin(best_ms, ms);
    }
    return AG_OK;
}
