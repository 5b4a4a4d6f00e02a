/* The CPU behind the device vtable. It shares the host's threads, and a call runs as it is submitted. */
#include "cpu/device.h"
#include "base/clock.h"
#include "cpu/cpu.h"
#include "cpu/plain_call.h"

static ag__cpu_mode mode_of(const ag_device *device) {
    return device->traits.precision == AG__BF16 ? AG__CPU_BF16 : AG__CPU_EXACT;
}

static void destroy(ag_device *device) {
    (void)device;
}

static void kernel_destroy(ag_device *device, ag__kernel *kernel) {
    (void)device;
    ag__cpu_kernel_destroy((ag__cpu_kernel *)kernel);
}

static ag_status compile(ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                         ag__kernel **kernels) {
    for (size_t i = 0; i < n_funcs; i++) {
        ag__cpu_kernel *kernel;
        ag_status       status = ag__cpu_compile(device->host, funcs[i], mode_of(device), &kernel);
        kernels[i]             = (ag__kernel *)kernel;
        if (status == AG_OK) continue;
        while (i-- > 0) {
            kernel_destroy(device, kernels[i]);
            kernels[i] = NULL;
        }
        return status;
    }
    return AG_OK;
}

static ag_status call_create(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out) {
    (void)device;
    return ag__plain_call_create(kernel, buffers, ag__cpu_kernel_ports((ag__cpu_kernel *)kernel), out);
}

static ag_status submit_adding(ag_device *device, ag__call *call, const bool *adds, double *span) {
    (void)device;
    span[0] = ag__now();
    ag__cpu_run((const ag__cpu_kernel *)call->kernel, call->ports, adds);
    span[1] = ag__now();
    return AG_OK;
}

static ag__squares squares(ag_device *device, const ag__call *call, size_t output) {
    (void)device;
    return ag__cpu_squares((const ag__cpu_kernel *)call->kernel, output);
}

static ag_status submit(ag_device *device, ag__call *call, double *span) {
    return submit_adding(device, call, NULL, span);
}

static ag_status measure_peak(ag_device *device, double *flops_per_s) {
    *flops_per_s = ag__cpu_measure_peak(device->host, mode_of(device));
    return AG_OK;
}

ag_status ag__cpu_device_open(ag_device *device) {
    static const ag__device_ops OPS = {
        .destroy        = destroy,
        .compile        = compile,
        .kernel_destroy = kernel_destroy,
        .call_create    = call_create,
        .call_destroy   = ag__plain_call_destroy,
        .submit         = submit,
        .submit_adding  = submit_adding,
        .squares        = squares,
        .measure_peak   = measure_peak,
    };
    device->ops  = &OPS;
    device->name = "cpu";
    return AG_OK;
}
