/* Stands for the rest of this folder in a build that has no Neural Engine. */
#include "sched/device.h"

#ifdef __APPLE__
#define REASON "this build leaves the Neural Engine out (ANEGRAD_ANE is OFF)"
#else
#define REASON "the Neural Engine needs macOS on Apple silicon"
#endif

ag_status ag__ane_device_open(ag_device *device, bool may_fall_back) {
    (void)device;
    (void)may_fall_back;
    return AG__FAIL(AG_ERR_UNAVAILABLE, REASON);
}
