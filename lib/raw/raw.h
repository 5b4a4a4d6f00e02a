/* A raw kernel: one function, run on the caller's buffers. */
#ifndef AG_RAW_RAW_H
#define AG_RAW_RAW_H

#include <anegrad/raw.h>

#include "ir/ir.h"

/* Takes `func` over, even on failure. Its ports become dense fp32. */
ag_status ag__raw_kernel_create(ag_device *device, ag__func *func, ag_kernel **out);

#endif
