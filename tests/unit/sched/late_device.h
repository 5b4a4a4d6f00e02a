/* A device that is as asynchronous as the vtable allows: a call runs only when it is waited for, and its
 * buffers must be locked. So a missing wait gives wrong numbers every time. The CPU does the arithmetic. */
#ifndef TEST_LATE_DEVICE_H
#define TEST_LATE_DEVICE_H

#include "device/device.h"

#include <pthread.h>
#include <stdatomic.h>

enum { LATE_MAX_PENDING = 256 };

typedef struct late_device {
    /* Settings. Submissions, waits and the queue's locks each count from 1, and 0 is never. */
    size_t failing_submit, failing_wait, failing_queue_lock;
    /* The queue's first job stands still until this many calls have been submitted. */
    size_t hold_queue_until;

    atomic_size_t n_submits, n_waits, n_queue_locks, n_locked, n_clashes;
    atomic_size_t n_submits_at_release;

    const ag__device_ops *cpu;
    pthread_t             caller;
    struct late_call     *pending[LATE_MAX_PENDING];
    size_t                n_pending;
} late_device;

/* Turns a CPU device, on which nothing has run, into one with the ANE's traits. `late` has its settings,
 * and outlives the device. NULL gives the same traits and arithmetic, but runs each call at once. */
void late_device_install(ag_device *device, late_device *late, bool host_dw);

#endif
