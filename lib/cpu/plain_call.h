/* A call on plain memory, as both CPU devices make it: a kernel and its ports' addresses. */
#ifndef AG_CPU_PLAIN_CALL_H
#define AG_CPU_PLAIN_CALL_H

#include "device/device.h"

#include <stdlib.h>

struct ag__call {
    const ag__kernel *kernel;
    void             *ports[];
};

static inline ag_status ag__plain_call_create(const ag__kernel *kernel, const ag__buffer *buffers,
                                              size_t n_ports, ag__call **out) {
    ag__call *call = *out = malloc(sizeof *call + n_ports * sizeof *call->ports);
    if (!call) return AG__NO_MEMORY();
    call->kernel = kernel;
    for (size_t i = 0; i < n_ports; i++)
        call->ports[i] = buffers[i].data;
    return AG_OK;
}

static inline void ag__plain_call_destroy(ag_device *device, ag__call *call) {
    (void)device;
    free(call);
}

#endif
