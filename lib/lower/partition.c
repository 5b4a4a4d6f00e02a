/* Puts each op in a group, which becomes a kernel. The policy says where the device's kernels start. The host
 * has four groups for the whole step, so that a residual sum and the next node's norm are one call. */
#include "lower/passes.h"
#include "lower/policy.h"

enum { RESIDUAL = 1, LOSS, NORM_BACKWARD, DEQUANTIZE, N_PHASES = AG__WEIGHT_GRADIENT + 1 };

static uint32_t add_group(ag__step_ir *step, ag__group wanted) {
    ag__group *group = ag__step_allocated(step, AG__PUSH(&step->groups));
    if (!group) return 0;
    *group = wanted;
    return (uint32_t)step->groups.count - 1;
}

/* Joining the pieces of a vocabulary that is too large for the device counts as part of the loss. */
static uint32_t host_group(const ag__step_ir *step, ag__id id) {
    if (ag__op_at(step->func, id)->code == AG__OP_DEQUANTIZE) return DEQUANTIZE;
    const ag__op_info *info    = ag__info(step, id);
    bool               is_back = info->phase == AG__BACKWARD || info->phase == AG__WEIGHT_GRADIENT;
    const ag__shape   *shape   = &ag__op_at(step->func, is_back ? info->primal : id)->shape;
    bool               is_tall = step->traits->max_extent && shape->dim[1] > step->traits->max_extent;
    if (ag__call_of(step, id)->kind == AG__CALL_LOSS || is_tall) return LOSS;
    return is_back ? NORM_BACKWARD : RESIDUAL;
}

static void assign_groups(ag__step_ir *step) {
    ag__id previous[N_PHASES] = {0};
    for (ag__id id = 1; id < step->func->ops.count; id++) {
        ag__op_info *info = ag__info(step, id);
        if (ag__op_at(step->func, id)->n_operands == 0) continue;
        if (info->lane == AG__LANE_HOST) {
            info->group = host_group(step, id);
            continue;
        }
        if (step->policy->fuses_backward && info->phase == AG__WEIGHT_GRADIENT &&
            info->lane == AG__LANE_DEVICE)
            info->phase = AG__BACKWARD;
        const ag__op_info *last    = ag__info(step, previous[info->phase]);
        bool               is_next = last->call == info->call && last->lane == info->lane;
        const char *name = step->policy->kernel_starting_at(step, id, is_next ? previous[info->phase] : 0);
        info->group      = name
                               ? add_group(step, (ag__group){name, info->lane, info->phase == AG__WEIGHT_GRADIENT})
                               : last->group;
        previous[info->phase] = id;
    }
}

/* Nothing waits for a call's weight gradients, so they move behind the rest of its backward pass. */
static void defer_weight_gradients(ag__step_ir *step) {
    ag__id      first_deferred = 0;
    ag__rewrite r;
    for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id)) {
        const ag__op_info *info = &r.old_infos[id];
        if (info->is_output && info->binding.kind == AG__BIND_GRADIENT) {
            for (; first_deferred && first_deferred < id; first_deferred++)
                ag__rewrite_copy(&r, first_deferred);
            first_deferred = 0;
        } else if (step->groups.items[info->group].is_weight_gradient) {
            first_deferred = first_deferred ? first_deferred : id;
            continue;
        }
        ag__rewrite_copy(&r, id);
    }
    ag__rewrite_end(&r);
}

void ag__partition(ag__step_ir *step) {
    static const char *const HOST_NAMES[] = {"", [RESIDUAL] = "residual", [LOSS] = "loss",
                                             [NORM_BACKWARD] = "norm_backward", [DEQUANTIZE] = "dequantize"};
    for (size_t i = 0; i < AG__COUNT(HOST_NAMES); i++)
        add_group(step, (ag__group){.name = HOST_NAMES[i], .lane = AG__LANE_HOST});
    if (!ag__step_is_ok(step)) return;
    assign_groups(step);
    defer_weight_gradients(step);
}
