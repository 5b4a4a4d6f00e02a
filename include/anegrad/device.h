/* Devices: where kernels run, and in what precision. */
#ifndef ANEGRAD_DEVICE_H
#define ANEGRAD_DEVICE_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_device ag_device;

/* Every string also takes "auto" or NULL, which is its default. That depends on the machine and on the other
 * fields, and never on a timing. */
typedef struct ag_device_options {
    size_t      size;
    const char *name;      /* "ane" or "cpu". Default: the ANE where it works, and otherwise the CPU. */
    const char *precision; /* "fp32", "bf16" or "fp16". On the CPU, fp16 emulates the ANE's arithmetic. */
    const char *isa;       /* Such as "avx512", "avx2", "neon" or "portable". Default: the best. */
    /* Where cblas is used, a number also caps OpenBLAS, for the whole process. Default: one for each core. */
    size_t      threads;
    const char *dw; /* Weight gradients are computed by "cblas", beside the kernels, or on the "device". */
    const char *weights; /* In fp16, weights are the kernels' "inputs", or are "baked" in as constants. In
                          * both, quantized ones become int8. "streamed" keeps those in their blocks, and the
                          * host unpacks them for each use. */
    const char *norm;    /* A block's first norm runs on the "host", or is "fused" into the block's kernel. */
    ag_log_fn   log;     /* Receives the notices of the device, and of all that is made on it. */
    void       *log_user;
    /* Plans for this chip, such as "m1", "m3-ultra" or "m4-max", on any machine. The device is then the CPU
     * in fp16, which runs that chip's programs. Default: none. */
    const char *chip;
    /* "train" or "decode". To decode, auto takes the CPU, which is reported to be faster. Default: "train".
     */
    const char *workload;
} ag_device_options;

/* The caller owns *out, which is NULL on failure. A device outlives all that is made on it, and
 * they share its one-thread-at-a-time rule. */
AG_API ag_status ag_device_create(const ag_device_options *options, ag_device **out);
AG_API void      ag_device_destroy(ag_device *device); /* accepts NULL, as every _destroy does */

/* What the options resolved to. */
AG_API const char *ag_device_name(const ag_device *device);
AG_API const char *ag_device_precision(const ag_device *device);
AG_API const char *ag_device_isa(const ag_device *device);

/* Measures the device's best rate of multiply-adds, in FLOP/s. Takes a fraction of a second. */
AG_API ag_status ag_device_measure_peak(ag_device *device, double *flops_per_s);

#ifdef __cplusplus
}
#endif
#endif
