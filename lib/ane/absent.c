/* Stands for the rest of this folder in a build that has no Neural Engine. */
#include "ane/inspect.h"
#include "ane/share.h"

#ifdef __APPLE__
#define REASON "this build leaves the Neural Engine out (ANEGRAD_ANE is OFF)"
#else
#define REASON "the Neural Engine needs macOS on Apple silicon"
#endif

ag_status ag__ane_device_open(ag_device *device, bool may_fall_back) {
    (void)device, (void)may_fall_back;
    return AG__FAIL(AG_ERR_UNAVAILABLE, REASON);
}

bool ag__ane_describe(ag__report report) {
    (void)report;
    return false;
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

void ag__ane_describe_faults(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

void ag__ane_describe_bundle(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

void ag__ane_probe_int8(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

void ag__ane_probe_sharing(ag_device *device, ag__report report) {
    (void)device, (void)report;
}

ag_status ag__ane_import_surface(ag_device *device, void *surface, size_t size_bytes, ag__buffer *buffer) {
    (void)surface, (void)size_bytes, (void)buffer;
    return ag__ane_require_events(device, NULL);
}

ag_status ag__ane_require_events(ag_device *device, const ag__ane_events *events) {
    (void)device, (void)events;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "surfaces and events need the Neural Engine: " REASON);
}

ag_status ag__ane_run_between_events(ag_device *device, ag__call *call, const ag__ane_events *events) {
    (void)call;
    return ag__ane_require_events(device, events);
}
