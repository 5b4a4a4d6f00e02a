/* The Neural Engine as a device. */
#ifndef AG_ANE_DEVICE_H
#define AG_ANE_DEVICE_H

#include "device/device.h"

/* Sets ops, state and name; the rest of the device is ready. With may_fall_back, work that the ANE fails at
 * later moves to the CPU. Without it, that is an error. */
ag_status ag__ane_device_open(ag_device *device, bool may_fall_back);

#endif
