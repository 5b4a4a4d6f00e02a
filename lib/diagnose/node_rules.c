/* The section of a node's check that holds its kernels, as the ANE would get them, against the rules of
 * every chip. It needs no ANE. */
#include "diagnose/node_check.h"

#include "ir/expand.h"
#include "mil/check.h"
#include "mil/emit.h"

#include <stdio.h>

/* One row for the first finding of each rule. */
static void report_warnings(const ag__node_check *check, const char *kernel, const ag__findings *findings) {
    bool is_reported[AG__N_RULES] = {false};
    if (findings->list.count == 0) ag__report_text(&check->report, kernel, "passes", false);
    for (size_t i = 0; i < findings->list.count; i++) {
        const ag__finding *finding = &findings->list.items[i];
        const ag__rule    *rule    = ag__rule_at(finding->rule);
        char               text[AG__MESSAGE_BYTES];
        snprintf(text, sizeof text, "passes, with a warning: %s [%s]", finding->message, rule->name);
        if (!is_reported[finding->rule]) ag__report_text(&check->report, kernel, text, false);
        is_reported[finding->rule] = true;
    }
}

static ag_status check_text(const ag__node_check *check, const ag__func *expanded, ag__mil_bundle *bundle) {
    ag__mil_program *program;
    ag__findings     findings;
    AG__TRY(ag__require_safe_slices(expanded, AG__ALL_CHIPS));
    AG__TRY(ag__mil_parse(bundle->text, bundle->length, &program));
    ag_status status = ag__mil_check(program, &bundle->files, AG__ALL_CHIPS, &findings);
    if (status == AG_OK) status = ag__findings_status(&findings);
    if (status == AG_OK) report_warnings(check, expanded->name, &findings);
    ag__findings_free(&findings);
    ag__mil_program_destroy(program);
    return status;
}

static ag_status check_kernel(const ag__node_check *check, const ag__func *func) {
    ag__func      *expanded;
    ag__mil_bundle bundle;
    AG__TRY(ag__expand(func, &expanded));
    ag_status status = ag__mil_emit((const ag__func *[]){expanded}, 1, NULL, &bundle);
    if (status == AG_OK) {
        status = check_text(check, expanded, &bundle);
        if (status != AG_OK) ag__prefix_error("%s", func->name);
    }
    ag__mil_bundle_free(&bundle);
    ag__func_destroy(expanded);
    return status;
}

/* A refusal is a finding, and the check goes on. */
static ag_status note(ag__node_check *check, const char *name, ag_status status) {
    if (status == AG_OK || status == AG_ERR_MEMORY) return status;
    ag__check_fault(check, AG_ERR_UNSUPPORTED, name, NAN, NULL);
    return AG_OK;
}

ag_status ag__check_rules(ag__node_check *check) {
    ag__plan_spec spec = {AG__TRAIN, check->options.batch, check->options.seq,
                          .traits =
                              check->device->traits.own_ports ? check->device->traits : ag__ane_traits()};
    ag__plan     *plan;
    check->report.section = "ANE rules";
    ag_status status      = note(check, "the plan", ag__plan_create(check->exact.model->graph, &spec, &plan));
    for (size_t i = 0; plan && status == AG_OK && i < plan->tasks.count; i++) {
        const ag__plan_kernel *kernel = &plan->kernels.items[plan->tasks.items[i].kernel];
        if (plan->tasks.items[i].node == check->node && kernel->lane == AG__LANE_DEVICE)
            status = note(check, kernel->func->name, check_kernel(check, kernel->func));
    }
    ag__plan_destroy(plan);
    return status;
}
