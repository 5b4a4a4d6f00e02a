/* The device's vtable. A call that fails has changed nothing but its outputs, and those behind it were
 * skipped, so recovery is: load the program again or give the engine up, then submit them all again. */
#include "ane/ane.h"

#include "base/clock.h"
#include "device/microbenchmark.h"

#include <stdio.h>
#include <stdlib.h>

enum { CHECKS_ON_REAL_DATA = 8 }; /* enough for the scheduler to scale an overflow away */

static ag_status start(ag__ane *ane, ag__call *call, double *times);

/* ---- Calls on the CPU ---- */

/* A buffer may stand at several inputs, and read locks nest. */
static ag_status run_on_cpu(ag__ane *ane, ag__call *call, double *times) {
    ag__kernel *kernel = call->kernel;
    if (!kernel->on_cpu)
        AG__TRY(ag__cpu_compile(ane->device->host, kernel->func, AG__CPU_EXACT, &kernel->on_cpu));
    size_t    n_inputs = kernel->func->inputs.count, n_locked = 0;
    double    began  = ag__now();
    ag_status status = AG_OK;
    while (status == AG_OK && n_locked < ag__ane_n_ports(kernel->func)) {
        status = ag__surface_lock(&ane->runtime, &call->buffers[n_locked], n_locked >= n_inputs);
        n_locked += status == AG_OK;
    }
    if (status == AG_OK) ag__cpu_run(kernel->on_cpu, call->ports, NULL);
    for (size_t i = 0; i < n_locked; i++)
        ag__surface_unlock(&ane->runtime, &call->buffers[i], i >= n_inputs);
    if (times) {
        times[0] = began;
        times[1] = ag__now();
    }
    return status;
}

/* ---- Recovery ---- */

/* Programs may not survive the Mac's sleep, so loading again is worth a try. A call that has never run
 * gets one more, in the safest variant: unlike the self-check's, its buffers may be larger than its ports. */
static ag_status reload(ag__ane *ane, ag__call *call) {
    ag__ane_program *program   = call->kernel->program;
    bool             is_second = ++call->n_failures > 1;
    if (ane->worker.hung || (is_second && (call->has_run || program->variant == AG__VARIANT_UNIFORM)))
        return AG_ERR_DEVICE;
    if (is_second) program->variant = AG__VARIANT_UNIFORM;
    ag__notice(&ane->device->log, "loading %s again%s: %s", call->kernel->func->name,
               is_second ? ", with equal surfaces" : "", ag_last_error());
    AG__TRY(ag__ane_program_load(program));
    return ag__ane_self_check(program);
}

static ag_status recover(ag__ane *ane) {
    ag__ane_job jobs[AG__QUEUE_DEPTH];
    size_t      n_jobs = ag__ane_worker_take_back(&ane->worker, jobs);
    ag__call   *failed = ((ag__ane_binding *)jobs[0].subject)->owner;
    if (ane->worker.hung && ag__ane_binding_abandon(failed->binding) != AG_OK) {
        ane->may_fall_back = false;
        ag__prefix_error("a call hangs");
    }
    ag_status status = reload(ane, failed);
    if (status != AG_OK) AG__TRY(ag__ane_give_up(ane, failed->kernel->func->name, status));
    for (size_t i = 0; i < n_jobs; i++)
        AG__TRY(start(ane, ((ag__ane_binding *)jobs[i].subject)->owner, jobs[i].times));
    return AG_OK;
}

static ag_status retire_oldest(ag__ane *ane) {
    const ag__ane_binding *binding = ane->worker.slots[ane->worker.first].job.subject;
    if (ag__ane_worker_retire(&ane->worker) != AG_OK) return recover(ane);
    ag__call *call   = binding->owner;
    call->n_failures = 0;
    call->has_run    = true;
    return AG_OK;
}

ag_status ag__ane_drain(ag__ane *ane) {
    while (ane->worker.n_pending > 0)
        AG__TRY(retire_oldest(ane));
    return AG_OK;
}

/* ---- Starting a call ---- */

static ag_status start(ag__ane *ane, ag__call *call, double *times) {
    while (ane->worker.n_pending > (ag__ane_runs_on_engine(ane, call) ? AG__QUEUE_DEPTH - 1 : 0))
        AG__TRY(retire_oldest(ane));
    if (ane->failure[0] && !ane->may_fall_back) return AG__FAIL(AG_ERR_DEVICE, "%s", ane->failure);
    if (!ag__ane_runs_on_engine(ane, call)) return run_on_cpu(ane, call, times);
    ag_status status = ag__ane_binding_prepare(call->binding);
    if (status == AG_OK)
        status = ag__ane_worker_push(&ane->worker, ag__ane_binding_job(call->binding, times));
    if (status == AG_OK) return AG_OK;
    AG__TRY(ag__ane_drain(ane));
    if (!ane->failure[0]) AG__TRY(ag__ane_give_up(ane, call->kernel->func->name, status));
    return run_on_cpu(ane, call, times);
}

/* Waits for the call that was just started, and compares it with the CPU. */
static ag_status check_on_real_data(ag__ane *ane, ag__call *call) {
    ag__ane_verdict verdict;
    AG__TRY(ag__ane_drain(ane));
    if (!ag__ane_runs_on_engine(ane, call)) return AG_OK;
    AG__TRY(ag__ane_check_call(ane, call->kernel, call->buffers, &verdict));
    call->checks_left = verdict == AG__AGREES ? 0 : call->checks_left - 1;
    if (verdict != AG__DISAGREES && (verdict != AG__OVERFLOW_HIDES || call->checks_left > 0)) return AG_OK;
    call->checks_left = CHECKS_ON_REAL_DATA;
    ag_status status  = ag__ane_kernel_fall_back(ane, call->kernel);
    if (status != AG_OK) snprintf(ane->failure, sizeof ane->failure, "%s", ag_last_error());
    return status;
}

/* ---- The vtable ---- */

static ag_status submit(ag_device *device, ag__call *call, double *times) {
    AG__TRY(start(device->state, call, times));
    return call->checks_left ? check_on_real_data(device->state, call) : AG_OK;
}

static ag_status wait_for(ag_device *device, ag__call *call) {
    ag__ane *ane = device->state;
    if (!call->binding) return AG_OK;
    while (ag__ane_worker_depth_of(&ane->worker, call->binding) > 0)
        AG__TRY(retire_oldest(ane));
    return AG_OK;
}

static void call_destroy(ag_device *device, ag__call *call) {
    if (!call) return;
    wait_for(device, call);
    ag__ane_binding_destroy(call->binding);
    free(call->buffers);
    free(call);
}

static ag_status bind_call(const ag__ane *ane, ag__call *call, const ag__buffer *buffers) {
    const ag__kernel *kernel  = call->kernel;
    size_t            n_ports = ag__ane_n_ports(kernel->func);
    call->buffers             = calloc(n_ports, sizeof *buffers);
    if (!call->buffers) return AG__NO_MEMORY();
    for (size_t i = 0; i < n_ports; i++) {
        call->buffers[i] = buffers[i];
        call->ports[i]   = buffers[i].data;
    }
    if (!kernel->program || ane->failure[0]) return AG_OK;
    AG__TRY(ag__ane_binding_create(kernel->program, kernel->index, buffers, &call->binding));
    call->binding->owner = call;
    call->checks_left    = kernel->needs_check ? CHECKS_ON_REAL_DATA : 0;
    return ag__ane_binding_prepare(call->binding);
}

static ag_status call_create(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out) {
    ag__call *call = calloc(1, sizeof *call + ag__ane_n_ports(kernel->func) * sizeof(void *));
    *out           = NULL;
    if (!call) return AG__NO_MEMORY();
    call->kernel     = kernel;
    ag_status status = bind_call(device->state, call, buffers);
    if (status == AG_OK)
        *out = call;
    else
        call_destroy(device, call);
    return status;
}

static ag_status compile(ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                         ag__kernel **kernels) {
    ag__ane *ane = device->state;
    AG__TRY(ag__ane_drain(ane));
    if (ane->failure[0] && !ane->may_fall_back) return AG__FAIL(AG_ERR_DEVICE, "%s", ane->failure);
    return ag__ane_compile(ane, funcs, n_funcs, kernels);
}

static void kernel_destroy(ag_device *device, ag__kernel *kernel) {
    ag__ane_drain(device->state);
    ag__ane_kernel_destroy(kernel);
}

static const ag__ane_runtime *runtime_of(const ag_device *device) {
    return &((const ag__ane *)device->state)->runtime;
}

static ag_status buffer_create(ag_device *device, size_t size_bytes, ag__buffer *buffer) {
    return ag__surface_create(runtime_of(device), size_bytes, buffer);
}

static ag_status int8_buffer_create(ag_device *device, size_t n_rows, size_t pitch, ag__buffer *buffer) {
    return ag__surface_create_as(runtime_of(device), n_rows * pitch, pitch, buffer);
}

static ag_status try_int8(ag_device *device) {
    ag__ane *ane = device->state;
    if (ane->has_tried_int8) return AG_OK;
    AG__TRY(ag__ane_drain(ane));
    return ag__ane_try_int8(ane);
}

static void buffer_destroy(ag_device *device, ag__buffer *buffer) {
    ag__surface_destroy(runtime_of(device), buffer);
}

static ag_status buffer_lock(ag_device *device, const ag__buffer *buffer, bool writes) {
    return ag__surface_lock(runtime_of(device), buffer, writes);
}

static void buffer_unlock(ag_device *device, const ag__buffer *buffer, bool writes) {
    ag__surface_unlock(runtime_of(device), buffer, writes);
}

static void destroy(ag_device *device) {
    ag__ane_close(device->state);
}

static const ag__device_ops ops = {
    .destroy            = destroy,
    .compile            = compile,
    .kernel_destroy     = kernel_destroy,
    .buffer_create      = buffer_create,
    .buffer_destroy     = buffer_destroy,
    .buffer_lock        = buffer_lock,
    .buffer_unlock      = buffer_unlock,
    .int8_buffer_create = int8_buffer_create,
    .try_int8           = try_int8,
    .call_create        = call_create,
    .call_destroy       = call_destroy,
    .submit             = submit,
    .wait               = wait_for,
    .measure_peak       = ag__measure_peak_chain,
};

ag__ane *ag__ane_of(const ag_device *device) {
    return device->ops == &ops ? device->state : NULL;
}

ag_status ag__ane_device_open(ag_device *device, bool may_fall_back) {
    ag__ane  *ane;
    ag_status status = ag__ane_open(device, may_fall_back, &ane);
    if (status != AG_OK && status != AG_ERR_MEMORY && may_fall_back)
        ag__notice(&device->log, "running on the CPU: %s", ag_last_error());
    AG__TRY(status);
    device->traits.overlaps = true;
    device->traits.chip     = ane->runtime.machine.model;
    device->traits.rewrites = ag__rewrites_for(device->traits.chip, ane->faults);
    device->ops             = &ops;
    device->state           = ane;
    device->name            = "ane" AG__ANE_LABEL;
    return AG_OK;
}
