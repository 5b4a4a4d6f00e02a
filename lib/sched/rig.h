/* One function on a device, on buffers of its own, to be timed. */
#ifndef AG_SCHED_RIG_H
#define AG_SCHED_RIG_H

#include "sched/device.h"

/* y = W ... W W x, with x [1,channels,1,width] and `depth` square weights. */
typedef struct ag__product_chain {
    size_t   channels, width, depth;
    bool     baked; /* the weight is a constant, so the ANE gets 1x1 convs; else an input, and matmuls */
    uint64_t seed;
} ag__product_chain;

typedef struct ag__rig {
    ag_device  *device;
    ag__func   *func;
    void       *weights;
    ag__kernel *kernel;
    ag__call   *call;
    ag__buffer  buffers[3];
    double      compile_s;
} ag__rig;

/* After a failure there is nothing to free. */
ag_status ag__rig_make(ag_device *device, ag__product_chain chain, ag__rig *rig);
void      ag__rig_free(ag__rig *rig);

/* Submits `depth` calls at a time and waits for them, for about `seconds`. Gives the mean time of a call. */
ag_status ag__rig_time(const ag__rig *rig, size_t depth, double seconds, double *call_s);

/* The chain on which public projects measured the ANE's peak, and a measure_peak that runs it. */
ag__product_chain ag__peak_chain(void);
ag_status         ag__measure_peak_chain(ag_device *device, double *flops_per_s);

#endif
