/* What the doctor and the benchmark may ask of the Neural Engine. Every build has these. */
#ifndef AG_ANE_INSPECT_H
#define AG_ANE_INSPECT_H

#include "base/report.h"
#include "device/device.h"

/* The machine and the framework's methods. Takes no lock, and runs nothing. Returns whether using the engine
 * here is reported to risk a kernel panic. */
bool ag__ane_describe(ag__report report);

/* These leave a device that is not the Neural Engine alone. */

/* Runs a small program by each path. */
void ag__ane_try_paths(ag_device *device, ag__report report);
/* The faults that were found at start-up. */
void ag__ane_describe_faults(ag_device *device, ag__report report);
/* The files and ports of the small program, once it is compiled. */
void ag__ane_describe_bundle(ag_device *device, ag__report report);
/* Reports each kernel that is compiled from now on, and goes on past those that fail. `report` stays
 * alive until NULL replaces it. */
void ag__ane_report_kernels(ag_device *device, const ag__report *report);
/* Tries the forms on which public reports disagree, or that none covers. */
void ag__ane_probe(ag_device *device, ag__report report);
/* Tries each form of int8. */
void ag__ane_probe_int8(ag_device *device, ag__report report);
/* Tries a surface and events that are shared with Metal. */
void ag__ane_probe_sharing(ag_device *device, ag__report report);

/* Runs work(user) and gives the joules that the engine took, or else AG_ERR_UNAVAILABLE. */
ag_status ag__ane_device_energy(ag_device *device, ag_status (*work)(void *user), void *user, double *joules);

#endif
