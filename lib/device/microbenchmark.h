/* One function on a device, on buffers of its own, to be timed. */
#ifndef AG_DEVICE_MICROBENCHMARK_H
#define AG_DEVICE_MICROBENCHMARK_H

#include "device/device.h"

/* y = W ... W W x, with x [1,channels,1,width] and `depth` square weights. */
typedef struct ag__matmul_chain {
    size_t   channels, width, depth;
    bool     baked; /* the weight is a constant, so the ANE gets 1x1 convs; else an input, and matmuls */
    bool     int8_weights, int8_activations; /* for an fp16 device. The second is between the layers */
    uint64_t seed;
} ag__matmul_chain;

typedef struct ag__microbenchmark {
    ag_device  *device;
    ag__func   *func;
    void       *weights;
    ag__kernel *kernel;
    ag__call   *call;
    ag__buffer  buffers[4];
    double      compile_s;
} ag__microbenchmark;

/* After a failure there is nothing to free. */
ag_status ag__microbenchmark_make(ag_device *device, ag__matmul_chain chain, ag__microbenchmark *self);
void      ag__microbenchmark_free(ag__microbenchmark *self);

/* Submits `depth` calls at a time and waits for them, for about `seconds`. Gives the mean time of a call. */
ag_status ag__microbenchmark_time(const ag__microbenchmark *self, size_t depth, double seconds,
                                  double *call_s);

/* The chain on which public projects measured the ANE's peak, and a measure_peak that runs it. */
ag__matmul_chain ag__peak_chain(void);
ag_status        ag__measure_peak_chain(ag_device *device, double *flops_per_s);

#endif
