/* The section of a node's check that estimates its kernels' times on the ANE. It needs no ANE. */
#include "diagnose/node_check.h"

#include "lower/estimate.h"
#include "mil/rewrite.h"

#include <stdio.h>

ag_status ag__check_cost(ag__node_check *check) {
    ag__plan_spec spec = {AG__TRAIN, check->options.batch, check->options.seq,
                          .traits =
                              check->device->traits.own_ports ? check->device->traits : ag__ane_traits()};
    if (!spec.traits.chip) {
        AG__TRY(ag__chip_named("m4", &spec.traits.chip));
        spec.traits.rewrites = ag__chip_rewrites(spec.traits.chip);
    }
    ag__plan      *plan;
    ag__task_times times  = {0};
    ag_status      status = ag__plan_create(check->exact.model->graph, &spec, &plan);
    if (status == AG_OK) status = ag__model_task_times(plan, &times);

    char text[64];
    snprintf(text, sizeof text, "an estimate for %s", spec.traits.chip->name);
    check->report.section = "ANE time";
    for (size_t i = 0; status == AG_OK && i < plan->tasks.count; i++)
        if (plan->tasks.items[i].node == check->node && ag__task_lane(plan, i) == AG__LANE_DEVICE)
            ag__report_number(&check->report, plan->tasks.items[i].name, times.task_ms[i], "ms", text);
    ag__task_times_free(&times);
    ag__plan_destroy(plan);
    return status == AG_ERR_MEMORY ? status : AG_OK; /* the rules have reported any other failure */
}
