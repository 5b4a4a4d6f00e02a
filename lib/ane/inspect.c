#include "ane/inspect.h"

#include "ane/ane.h"
#include "ane/power.h"

#include <stdio.h>

typedef uint32_t (*gives_unsigned)(ag__object, void *);

static void describe_engine(const ag__ane_runtime *runtime, const ag__report *report) {
    void *pool = runtime->pool_push();
    if (ag__can_send(runtime, AG__MSG_ARCHITECTURE))
        ag__report_text(report, "engine",
                        ag__ns_text(runtime, AG__SEND_CLASS(runtime, ag__gives_object, AG__MSG_ARCHITECTURE)),
                        false);
    if (ag__can_send(runtime, AG__MSG_CORES))
        ag__report_number(report, "engine cores", AG__SEND_CLASS(runtime, gives_unsigned, AG__MSG_CORES),
                          NULL, NULL);
    runtime->pool_pop(pool);
}

static void describe_methods(const ag__ane_runtime *runtime, const ag__report *report) {
    for (size_t i = 0; i < AG__N_MESSAGES; i++) {
        const ag__method *method = &runtime->methods[i];
        if (!method->encoding && !method->problem[0]) continue;
        char name[256];
        snprintf(name, sizeof name, "%c[%s %s]", method->name[0], method->class_name, method->name + 1);
        ag__report_text(report, name, method->problem[0] ? method->problem : method->encoding,
                        method->problem[0]);
    }
}

bool ag__ane_describe(ag__report report) {
    ag__ane_runtime runtime;
    ag_status       status = ag__ane_runtime_open(&runtime);
    ag__report_text(&report, "chip", runtime.machine.chip, false);
    ag__report_text(&report, "macOS", runtime.machine.macos, false);
    if (runtime.machine.risks_panic) ag__report_text(&report, "risk", AG__ANE_PANIC_RISK, true);
    if (status != AG_OK) return runtime.machine.risks_panic;
    describe_engine(&runtime, &report);
    report.section = "framework";
    describe_methods(&runtime, &report);
    return runtime.machine.risks_panic;
}

void ag__ane_try_paths(ag_device *device, ag__report report) {
    ag__ane *ane = ag__ane_of(device);
    if (!ane) return;
    ag__ane_path chosen         = ane->path;
    bool         has_other_path = ane->has_other_path;
    ane->has_other_path         = false;
    for (ane->path = 0; ane->path < AG__N_PATHS; ane->path++) {
        double    error;
        bool      is_assumed;
        ag_status status = ag__ane_runtime_require(&ane->runtime, ane->path);
        if (status == AG_OK) status = ag__ane_smoke_test(ane, &error, &is_assumed, NULL);
        if (status == AG_OK)
            ag__report_number(&report, ag__ane_path_name(ane->path), 100 * error, "% error",
                              is_assumed ? "modelAttributes could not be read" : NULL);
        else
            ag__report_text(&report, ag__ane_path_name(ane->path), ag_last_error(), true);
    }
    ane->path           = chosen;
    ane->has_other_path = has_other_path;
}

void ag__ane_describe_faults(ag_device *device, ag__report report) {
    if (ag__ane_of(device)) ag__ane_report_faults(ag__ane_of(device), &report);
}

void ag__ane_describe_bundle(ag_device *device, ag__report report) {
    double error;
    bool   is_assumed;
    if (ag__ane_of(device) && ag__ane_smoke_test(ag__ane_of(device), &error, &is_assumed, &report) != AG_OK)
        ag__report_text(&report, "the small program", ag_last_error(), true);
}

void ag__ane_report_kernels(ag_device *device, const ag__report *report) {
    ag__ane *ane = ag__ane_of(device);
    if (ane) ane->kernel_report = report;
}

ag_status ag__ane_device_energy(ag_device *device, ag_status (*work)(void *user), void *user,
                                double *joules) {
    const ag__ane *ane = ag__ane_of(device);
    if (!ane) return AG__FAIL(AG_ERR_UNAVAILABLE, "only the Neural Engine has an energy counter");
    return ag__ane_energy(&ane->runtime, work, user, joules);
}
