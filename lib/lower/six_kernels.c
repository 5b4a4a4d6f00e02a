/* The default policy. The device runs each node's forward pass as one kernel, and its backward pass as
 * another, which is cut at attention. The host keeps the loss, whatever the device cannot run, and the
 * residual stream unless the device can add to fp32 memory. */
#include "lower/policy.h"

/* ---- Placement ---- */

static bool is_stream_norm(const ag__step_ir *step, ag__id id) {
    const ag__op *op = ag__op_at(step->func, id);
    return op->code == AG__OP_RMS_NORM && op->operands[0] == ag__call_of(step, id)->x;
}

/* A parameter's gradient is added up where it was computed, if that lane can add to fp32 memory. */
static ag__lane lane_of_gradient_output(const ag__step_ir *step, ag__id id) {
    const ag__op_info *gradient = ag__info(step, ag__op_at(step->func, id)->operands[0]);
    if (gradient->phase != AG__WEIGHT_GRADIENT) return AG__LANE_HOST;
    return gradient->lane == AG__LANE_DEVICE && !step->traits->accumulates ? AG__LANE_HOST : gradient->lane;
}

static ag__lane lane_of(const ag__step_ir *step, ag__id id) {
    const ag__op_info *info = ag__info(step, id);
    if (info->is_output && info->binding.kind == AG__BIND_GRADIENT) return lane_of_gradient_output(step, id);
    /* A device that adds to fp32 memory gives the stream straight from the block's last matmul. */
    if (id == ag__call_of(step, id)->sum && step->traits->accumulates) return AG__LANE_DEVICE;
    if (info->is_glue || ag__call_of(step, id)->kind == AG__CALL_LOSS) return AG__LANE_HOST;
    if (is_stream_norm(step, id) && step->traits->host_norm) return AG__LANE_HOST;
    /* The stream's gradient is kept in fp32, so its norm goes backward on the host even if it was fused. */
    if (info->primal &&
        (ag__info(step, info->primal)->lane == AG__LANE_HOST || is_stream_norm(step, info->primal)))
        return AG__LANE_HOST;
    if (info->phase == AG__WEIGHT_GRADIENT && step->traits->host_dw) return AG__LANE_QUEUE;
    return ag__device_supports(step->traits, ag__op_at(step->func, id)) ? AG__LANE_DEVICE : AG__LANE_HOST;
}

/* ---- Partition ---- */

/* Whether attention's backward pass, in the call of this op and after it, is in two parts. */
static bool has_two_halves(const ag__step_ir *step, ag__id id) {
    bool has_first = false;
    for (uint32_t call = ag__info(step, id)->call;
         id < step->func->ops.count && ag__info(step, id)->call == call; id++) {
        if (ag__info(step, id)->attention_part == AG__ATTENTION_SECOND) return true;
        has_first |= ag__info(step, id)->attention_part == AG__ATTENTION_FIRST;
    }
    return !has_first && step->traits->primitives_only;
}

static const char *backward_kernel_at(const ag__step_ir *step, ag__id id, ag__id previous) {
    const char *own = ag__call_of(step, id)->type->backward_kernel;
    if (!previous && ag__call_of(step, id)->has_attention && ag__info(step, id)->primal)
        return has_two_halves(step, id) ? "kSdpaBwd1" : "kSdpaBwd1+2";
    if (!previous) return own;
    ag__attention_part before = ag__info(step, previous)->attention_part,
                       part   = ag__info(step, id)->attention_part;
    if (before == AG__NOT_ATTENTION || before == part) return NULL;
    return part == AG__ATTENTION_SECOND ? "kSdpaBwd2" : own;
}

static const char *kernel_starting_at(const ag__step_ir *step, ag__id id, ag__id previous) {
    const ag__op_info *info = ag__info(step, id);
    if (info->phase == AG__BACKWARD) return backward_kernel_at(step, id, previous);
    if (previous) return NULL;
    if (info->phase == AG__WEIGHT_GRADIENT) return info->lane == AG__LANE_QUEUE ? "dW" : "kDW";
    return ag__call_of(step, id)->type->forward_kernel;
}

const ag__policy ag__six_kernels = {lane_of, kernel_starting_at, .fuses_backward = false};
