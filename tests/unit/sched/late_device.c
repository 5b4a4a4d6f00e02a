#include "late_device.h"

#include "cpu/kernel.h"
#include "support/support.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_PORTS = 64, PATIENCE = 200000 /* naps */ };

/* A buffer's handle. */
typedef struct users {
    atomic_int n_readers, n_writers, n_calls;
} users;

typedef struct late_call {
    ag__call *inner;
    double   *span;
    users    *ports[MAX_PORTS];
    size_t    n_ports;
} late_call;

static ag_status buffer_create(ag_device *device, size_t size_bytes, ag__buffer *buffer) {
    (void)device;
    *buffer = (ag__buffer){calloc(1, size_bytes), size_bytes, calloc(1, sizeof(users))};
    REQUIRE(buffer->data && buffer->handle);
    return AG_OK;
}

static void buffer_destroy(ag_device *device, ag__buffer *buffer) {
    (void)device;
    free(buffer->data);
    free(buffer->handle);
}

/* The queue is slow, too. */
static ag_status delay_queue(late_device *late) {
    size_t number = ++late->n_queue_locks;
    for (int nap = 0; number == 1 && late->n_submits < late->hold_queue_until && nap < PATIENCE; nap++)
        usleep(100);
    if (number == 1) late->n_submits_at_release = late->n_submits;
    if (number % 8 == 0) usleep(200);
    return number == late->failing_queue_lock ? AG__FAIL(AG_ERR_DEVICE, "the lock broke") : AG_OK;
}

static ag_status buffer_lock(ag_device *device, const ag__buffer *buffer, bool writes) {
    late_device *late = device->state;
    users       *own  = buffer->handle;
    if (!pthread_equal(pthread_self(), late->caller)) AG__TRY(delay_queue(late));
    late->n_clashes += own->n_calls || own->n_writers || (writes && own->n_readers);
    ++*(writes ? &own->n_writers : &own->n_readers);
    late->n_locked++;
    return AG_OK;
}

static void buffer_unlock(ag_device *device, const ag__buffer *buffer, bool writes) {
    users *own = buffer->handle;
    --*(writes ? &own->n_writers : &own->n_readers);
    ((late_device *)device->state)->n_locked--;
}

static ag_status call_create(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out) {
    late_call *call = calloc(1, sizeof *call);
    REQUIRE(call);
    call->n_ports = ag__cpu_kernel_ports((ag__cpu_kernel *)kernel);
    REQUIRE(call->n_ports <= MAX_PORTS);
    for (size_t i = 0; i < call->n_ports; i++) {
        call->ports[i] = buffers[i].handle;
        REQUIRE(call->ports[i]);
    }
    *out = (ag__call *)call;
    return ((late_device *)device->state)->cpu->call_create(device, kernel, buffers, &call->inner);
}

static void call_destroy(ag_device *device, ag__call *call) {
    late_device *late = device->state;
    late->n_clashes += late->n_pending;
    late->cpu->call_destroy(device, ((late_call *)call)->inner);
    free(call);
}

static void retire(ag_device *device, size_t count, bool runs) {
    late_device *late = device->state;
    for (size_t i = 0; i < count; i++) {
        late_call *call = late->pending[i];
        if (runs) late->cpu->submit(device, call->inner, call->span);
        for (size_t port = 0; port < call->n_ports; port++)
            call->ports[port]->n_calls--;
    }
    late->n_pending -= count;
    memmove(late->pending, late->pending + count, late->n_pending * sizeof(void *));
}

static ag_status give_up(ag_device *device) {
    retire(device, ((late_device *)device->state)->n_pending, false);
    return AG__FAIL(AG_ERR_DEVICE, "the device broke");
}

static ag_status submit(ag_device *device, ag__call *given, double *span) {
    late_device *late = device->state;
    late_call   *call = (late_call *)given;
    if (++late->n_submits == late->failing_submit) return give_up(device);
    for (size_t i = 0; i < call->n_ports; i++) {
        call->ports[i]->n_calls++;
        late->n_clashes += call->ports[i]->n_readers || call->ports[i]->n_writers;
    }
    REQUIRE(late->n_pending < LATE_MAX_PENDING);
    call->span                       = span;
    late->pending[late->n_pending++] = call;
    return AG_OK;
}

static ag_status wait_for(ag_device *device, ag__call *call) {
    late_device *late = device->state;
    if (++late->n_waits == late->failing_wait) return give_up(device);
    size_t count = late->n_pending;
    while (count > 0 && late->pending[count - 1] != (late_call *)call)
        count--;
    retire(device, count, true);
    return AG_OK;
}

void late_device_install(ag_device *device, late_device *late, bool host_dw) {
    static ag__device_ops ops;
    device->traits = (ag__device_traits){AG__F16, AG__ANE_LIMITS, .host_norm = true, .host_dw = host_dw};
    if (!late) return;
    late->cpu          = device->ops;
    late->caller       = pthread_self();
    ops                = *device->ops;
    ops.buffer_create  = buffer_create;
    ops.buffer_destroy = buffer_destroy;
    ops.buffer_lock    = buffer_lock;
    ops.buffer_unlock  = buffer_unlock;
    ops.call_create    = call_create;
    ops.call_destroy   = call_destroy;
    ops.submit         = submit;
    ops.wait           = wait_for;
    device->ops        = &ops;
    device->state      = late;
}
