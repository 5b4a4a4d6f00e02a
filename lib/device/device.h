/* The device interface: a device's traits and one vtable. Lowering and the scheduler never ask for its name.
 */
#ifndef AG_DEVICE_DEVICE_H
#define AG_DEVICE_DEVICE_H

#include <anegrad/device.h>

#include "ir/ir.h"
#include "mil/chip.h"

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

    /* For an int8 port. NULL where buffer_create serves. */
    ag_status (*int8_buffer_create)(ag_device *device, size_t n_rows, size_t pitch, ag__buffer *buffer);
    /* Finds out, once, which int8 forms work here, and sets the traits to those. It is called before planning
     * for weights in blocks. NULL where the traits are right from the start. */
    ag_status (*try_int8)(ag_device *device);

    /* `buffers` has the function's inputs, then its outputs, each laid out as its port says. The
     * array is copied. A call is destroyed before its kernel and its buffers. */
    ag_status (*call_create)(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out);
    void (*call_destroy)(ag_device *device, ag__call *call);

    /* Starts a call, or runs it at once. Calls run in the order of submission. span[0] and span[1]
     * get the times at which it began and ended, by the time that `wait` returns for it. */
    ag_status (*submit)(ag_device *device, ag__call *call, double *span);
    /* As `submit`, but an output whose flag in `adds` is set is added to what its buffer holds. NULL unless
     * the traits say that the device accumulates. */
    ag_status (*submit_adding)(ag_device *device, ag__call *call, const bool *adds, double *span);
    /* Of an output of the call that `submit_adding` has just run. NULL where that is. */
    ag__squares (*squares)(ag_device *device, const ag__call *call, size_t output);
    /* Returns once `call` and all before it are done; at once if they are. After a failure of either
     * function, no call is outstanding. NULL where `submit` does the work. */
    ag_status (*wait)(ag_device *device, ag__call *call);

    /* Adds the memory that these functions take inside once they are compiled, without touching any. NULL
     * where the CPU's compiler gives the figure, or the best guess at it. */
    ag_status (*count_memory)(const ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                              size_t *total_bytes);

    ag_status (*measure_peak)(ag_device *device, double *flops_per_s);
} ag__device_ops;

/* All that lowering knows of a device, so a plan can be made for one that is absent. */
typedef struct ag__device_traits {
    ag__dtype precision;

    /* The device's limits. Zero is no limit. */
    size_t row_align;       /* a port's rows, and so each sequence, are padded to a multiple of this */
    size_t max_extent;      /* of a matmul's axes */
    bool   own_ports;       /* every port is a buffer of the device's own, in its precision */
    bool   needs_scaling;   /* its range is small: the loss and each node's output are scaled */
    bool   primitives_only; /* composite ops are decomposed for it, and an op with no such form is refused */
    bool   accumulates;     /* it can add to an fp32 output in host memory: see submit_adding */

    bool reads_blocks; /* its linear layers take a weight in blocks. With own_ports, only a baked one */

    /* The user's choices. */
    bool host_norm; /* the norm of the residual stream runs on the host */
    bool host_dw;   /* weight gradients go to cblas, on the host's queue */
    bool bake;      /* weights are constants, so kernels are compiled again after they change */

    /* The ANE that the plan is for; NULL if it is none in particular. */
    const ag__chip *chip;
    unsigned        rewrites; /* that its kernels get: see mil/rewrite.h */
    bool overlaps;    /* two passes are in flight at once, and an update runs beside the next forward pass */
    bool may_move_dw; /* the user left the place of weight gradients open */
    /* Set by the device when it has failed at a function that has a fallback. Plans are then made again. */
    bool keeps_six_kernels;
    /* A frozen weight in blocks is an int8 input with a scale for each row: see ir/int8.h. The device clears
     * this when it has failed at that form, and plans are then made again. */
    bool int8_inputs;
} ag__device_traits;

enum {
    AG__ANE_ROW_ALIGN  = 64,   /* elements: the multiple that satisfies every report on port widths */
    AG__ANE_MAX_EXTENT = 16384 /* on M1 to M3 */
};

/* The ANE's limits, as initialisers of ag__device_traits. */
#define AG__ANE_LIMITS                                                                   \
    .row_align = AG__ANE_ROW_ALIGN, .max_extent = AG__ANE_MAX_EXTENT, .own_ports = true, \
    .needs_scaling = true, .primitives_only = true

ag__device_traits ag__ane_traits(void); /* under the default options */

/* The support query: whether a device with these traits can run the op. Placement gives the rest to the host.
 */
bool ag__device_supports(const ag__device_traits *traits, const ag__op *op);

/* The elements from one row of a port to the next. */
static inline size_t ag__device_pitch(const ag__device_traits *traits, size_t width) {
    return traits->row_align ? ag__round_up(width, traits->row_align) : width;
}

struct ag_device {
    const ag__device_ops *ops;
    void                 *state;
    const char           *name;
    ag__device_traits     traits;
    struct ag__cpu       *host; /* for the calling thread */
    ag__log               log;
    /* Where an fp16 value first overflowed, as "<kernel>: <op>", from a device that can tell. The
     * scheduler empties it before a pass. An overflow is not a failure: the scheduler rescales. */
    char overflow[256];
};

/* Buffers: the device's own if `on_device` and it has such, and otherwise plain memory. */
ag_status ag__buffer_create(ag_device *device, size_t size_bytes, bool on_device, ag__buffer *buffer);
ag_status ag__int8_buffer_create(ag_device *device, size_t n_rows, size_t pitch, ag__buffer *buffer);
void      ag__buffer_destroy(ag_device *device, ag__buffer *buffer); /* accepts a zeroed one */

static inline ag_status ag__buffer_lock(ag_device *device, const ag__buffer *buffer, bool writes) {
    return buffer->handle ? device->ops->buffer_lock(device, buffer, writes) : AG_OK;
}

static inline void ag__buffer_unlock(ag_device *device, const ag__buffer *buffer, bool writes) {
    if (buffer->handle) device->ops->buffer_unlock(device, buffer, writes);
}

#endif
