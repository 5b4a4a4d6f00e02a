/* What the scheduler knows of a device: its traits and one vtable. Never its name. */
#ifndef AG_SCHED_DEVICE_H
#define AG_SCHED_DEVICE_H

#include <anegrad/device.h>

#include "cpu/kernel.h"

/* Memory that kernels and the host both reach. It starts zeroed, and `data` never moves. */
typedef struct ag__buffer {
    void  *data;
    size_t size_bytes;
    void  *handle; /* the device's; NULL for plain memory, which needs no locking */
} ag__buffer;

typedef struct ag__kernel ag__kernel; /* a compiled function */
typedef struct ag__call   ag__call;   /* a kernel bound to its buffers */

typedef struct ag__device_ops {
    void (*destroy)(ag_device *device); /* frees `state` */

    /* Compiles a plan's distinct functions together, so that they can share programs. The functions
     * outlive the kernels; their constants are read now. On failure no kernel is left. */
    ag_status (*compile)(ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                         ag__kernel **kernels);
    void (*kernel_destroy)(ag_device *device, ag__kernel *kernel);

    /* All four are NULL where plain memory serves. The host locks a buffer while it touches it, from
     * any thread, and never while a submitted call uses it. */
    ag_status (*buffer_create)(ag_device *device, size_t size_bytes, ag__buffer *buffer);
    void (*buffer_destroy)(ag_device *device, ag__buffer *buffer);
    ag_status (*buffer_lock)(ag_device *device, const ag__buffer *buffer, bool writes);
    void (*buffer_unlock)(ag_device *device, const ag__buffer *buffer, bool writes);

    /* `buffers` has the function's inputs, then its outputs, each laid out as its port says. The
     * array is copied. A call is destroyed before its kernel and its buffers. */
    ag_status (*call_create)(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out);
    void (*call_destroy)(ag_device *device, ag__call *call);

    /* Starts a call, or runs it at once. Calls run in the order of submission. span[0] and span[1]
     * get the times at which it began and ended, by the time that `wait` returns for it. */
    ag_status (*submit)(ag_device *device, ag__call *call, double *span);
    /* Returns once `call` and all before it are done; at once if they are. After a failure of either
     * function, no call is outstanding. NULL where `submit` does the work. */
    ag_status (*wait)(ag_device *device, ag__call *call);

    ag_status (*measure_peak)(ag_device *device, double *flops_per_s);
} ag__device_ops;

/* What lowering must respect. */
typedef struct ag__device_traits {
    ag__dtype precision;
    bool      narrow; /* the ANE's form: fp16 ports, padded rows, limited extents, loss and range scaling */
    bool      expand; /* attention's backward pass comes in two kernels, in primitive ops */
    bool      host_norm; /* the RMSNorm of the residual stream runs on the host */
    bool      host_dw;   /* weight gradients go to cblas, on the host lane's queue */
    bool      bake;      /* weights are constants, so kernels are compiled again after they change */
} ag__device_traits;

ag__device_traits ag__ane_traits(void); /* under the default options */

enum {
    AG__NARROW_ROW_ALIGN  = 64,   /* elements: the multiple that satisfies every report on port widths */
    AG__NARROW_MAX_EXTENT = 16384 /* of a matmul's axes, on M1 to M3 */
};

struct ag_device {
    const ag__device_ops *ops;
    void                 *state;
    const char           *name;
    ag__device_traits     traits;
    ag__cpu              *host; /* for the calling thread */
    ag__log               log;
    /* Where an fp16 value first overflowed, as "<kernel>: <op>", from a device that can tell. The
     * scheduler empties it before a pass. An overflow is not a failure: the scheduler rescales. */
    char overflow[256];
};

/* Each sets ops, state and name; the rest of the device is ready by then. */
ag_status ag__cpu_device_open(ag_device *device);
ag_status ag__emulator_device_open(ag_device *device); /* the ANE's text and arithmetic, on the CPU */
/* With may_fall_back, work that the ANE fails at later moves to the CPU; without, it is an error. */
ag_status ag__ane_device_open(ag_device *device, bool may_fall_back);

#endif
