/* The two devices that run on the CPU. Each call sets ops, state and name; the rest of the device is ready.
 */
#ifndef AG_CPU_DEVICE_H
#define AG_CPU_DEVICE_H

#include "cpu/kernel.h"
#include "device/device.h"

ag_status ag__cpu_device_open(ag_device *device);
ag_status ag__emulator_device_open(ag_device *device); /* the ANE's text and arithmetic, on the CPU */

#endif
