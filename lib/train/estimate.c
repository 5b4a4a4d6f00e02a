/* The cost model's estimate of a training step, for the caller. */
#include <anegrad/graph.h>

#include "base/options.h"
#include "lower/estimate.h"
#include "lower/policy.h"
#include "train/trainer.h"

enum { MAX_PASSES = 1 << 16 };

static ag_status estimate(ag__graph *graph, const ag__plan_spec *spec, ag__step_shape shape,
                          ag__lane_times *out) {
    ag__plan      *plan;
    ag__task_times times;
    AG__TRY(ag__plan_create(graph, spec, &plan));
    ag_status status = ag__model_task_times(plan, &times);
    if (status == AG_OK) status = ag__simulate_step(graph, plan, &times, shape, out);
    ag__task_times_free(&times);
    ag__plan_destroy(plan);
    return status;
}

ag_status ag_trainer_estimate_time(ag_model *model, const ag_trainer_options *options, size_t n_passes,
                                   ag_step_estimate *out) {
    if (!model || !out)
        return AG__FAIL(AG_ERR_INVALID, "ag_trainer_estimate_time: the model or the result is NULL");
    if (n_passes == 0 || n_passes > MAX_PASSES)
        return AG__FAIL(AG_ERR_INVALID, "a step to estimate has from 1 to %d passes, not %zu", MAX_PASSES,
                        n_passes);
    ag__plan_spec spec;
    AG__TRY(ag__trainer_spec(model, options, &spec));
    if (!spec.traits.chip)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "an estimate needs a known chip: name one in the device's options");
    if (spec.traits.bake) AG__TRY(ag__model_prepare(model));

    ag__lane_times planned, baseline;
    AG__TRY(estimate(model->graph, &spec, (ag__step_shape){n_passes, true, true}, &planned));
    spec.policy          = &ag__six_kernels;
    spec.traits.rewrites = 0;
    AG__TRY(estimate(model->graph, &spec, (ag__step_shape){n_passes, false, true}, &baseline));
    ag_step_estimate result = {.chip           = spec.traits.chip->name,
                               .n_tokens       = n_passes * spec.batch * spec.seq,
                               .ms             = planned.total_ms,
                               .engine_ms      = planned.device_ms,
                               .host_ms        = planned.host_ms,
                               .queue_ms       = planned.queue_ms,
                               .update_ms      = planned.update_ms,
                               .six_kernels_ms = baseline.total_ms};
    ag__result_write(out, &result, sizeof result);
    return AG_OK;
}
