/* Stands for the rest of this folder in a build that has no Neural Engine. */
#include "ane/inspect.h"

#ifdef __APPLE__
#define REASON "this build leaves the Neural Engine out (ANEGRAD_ANE is OFF)"
#else
#define REASON "the Neural Engine needs macOS on Apple silicon"
#endif

ag_status ag__ane_device_open(ag_device *device, bool may_fall_back) {
    (void)device, (void)may_fall_back;
    return AG__FAIL(AG_ERR_UNAVAILABLE, REASON);
}

void ag__ane_describe(ag__report report) {
    (void)report;
}

void ag__ane_try_paths(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

void ag__ane_report_kernels(ag_device *device, const ag__report *report) {
    (void)device, (void)report;
}

void ag__ane_probe(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

ag_status ag__ane_device_energy(ag_device *device, ag_status (*work)(void *user), void *user,
                                double *joules) {
    (void)device, (void)work, (void)user, (void)joules;
    return AG__FAIL(AG_ERR_UNAVAILABLE, REASON);
}
