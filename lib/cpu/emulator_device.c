/* fp16 on the CPU. A kernel is expanded, printed as MIL and checked against the rules, as for the ANE.
 * The emulator then runs what was parsed back from that text. For a named chip, it has that chip's faults. */
#include "cpu/device.h"

#include "base/clock.h"
#include "cpu/emulator.h"
#include "cpu/plain_call.h"
#include "device/microbenchmark.h"
#include "mil/check.h"
#include "mil/emit.h"
#include "mil/import.h"

#include <stdio.h>
#include <stdlib.h>

struct ag__kernel {
    const ag__func      *source;
    ag__func            *reread;
    ag__emulator_kernel *compiled;
};

static void destroy(ag_device *device) {
    ag__emulator_destroy(device->state);
}

static ag_status read_back(ag__mil_bundle *bundle, unsigned chips, ag__func **out) {
    ag__mil_program *program;
    AG__TRY(ag__mil_parse(bundle->text, bundle->length, &program));
    ag_status status = ag__mil_require_rules(program, &bundle->files, chips);
    if (status == AG_OK) status = ag__mil_import(program->functions, &bundle->files, out);
    ag__mil_program_destroy(program);
    return status;
}

static ag_status through_text(const ag__device_traits *traits, const ag__func *func, ag__func **out) {
    ag__mil_bundle bundle;
    AG__TRY(ag__mil_emit_kernel(func, traits->rewrites, &bundle));
    ag_status status = read_back(&bundle, traits->chip ? traits->chip->generation : AG__ALL_CHIPS, out);
    ag__mil_bundle_free(&bundle);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s, as written for the ANE", func->name);
}

static void kernel_destroy(ag_device *device, ag__kernel *kernel) {
    (void)device;
    if (!kernel) return;
    ag__emulator_kernel_destroy(kernel->compiled);
    ag__func_destroy(kernel->reread);
    free(kernel);
}

static ag_status compile_one(ag_device *device, const ag__func *func, ag__kernel **out) {
    ag__kernel *kernel = *out = calloc(1, sizeof *kernel);
    if (!kernel) return AG__NO_MEMORY();
    kernel->source = func;
    AG__TRY(through_text(&device->traits, func, &kernel->reread));
    return ag__emulator_compile(device->state, kernel->reread, &kernel->compiled);
}

static ag_status compile(ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                         ag__kernel **kernels) {
    ag_status status  = AG_OK;
    size_t    n_begun = 0;
    for (; n_begun < n_funcs && status == AG_OK; n_begun++)
        status = compile_one(device, funcs[n_begun], &kernels[n_begun]);
    for (size_t i = 0; status != AG_OK && i < n_begun; i++) {
        kernel_destroy(device, kernels[i]);
        kernels[i] = NULL;
    }
    return status;
}

static size_t constant_bytes(const ag__func *func) {
    size_t total = 0;
    for (const ag__op *op = func->ops.items; op < func->ops.items + func->ops.count; op++)
        if (op->code == AG__OP_CONST && op->data)
            total += ag__shape_size(&op->shape) * ag__dtype_bytes(op->data_dtype);
    return total;
}

static ag_status count_memory(const ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                              size_t *total_bytes) {
    ag__emulator *emulator;
    AG__TRY(ag__emulator_create(device->host, 0, &emulator));
    ag_device trial  = {.state = emulator, .traits = device->traits};
    ag_status status = AG_OK;
    for (size_t i = 0; status == AG_OK && i < n_funcs; i++) {
        ag__kernel *kernel;
        status = compile_one(&trial, funcs[i], &kernel);
        if (status == AG_OK) *total_bytes += constant_bytes(kernel->reread);
        kernel_destroy(&trial, kernel);
    }
    *total_bytes += ag__emulator_shared_bytes(emulator);
    ag__emulator_destroy(emulator);
    return status;
}

static ag_status call_create(ag_device *device, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__call **out) {
    (void)device;
    size_t n_ports = kernel->source->inputs.count + kernel->source->outputs.count;
    return ag__plain_call_create(kernel, buffers, n_ports, out);
}

static ag_status submit(ag_device *device, ag__call *call, double *span) {
    span[0]               = ag__now();
    const ag__op *culprit = ag__emulator_run(call->kernel->compiled, call->ports);
    span[1]               = ag__now();
    if (culprit && !device->overflow[0])
        snprintf(device->overflow, sizeof device->overflow, "%s: %s (%s %s)", call->kernel->source->name,
                 culprit->name, ag__op_name(culprit->code), ag__shape_text(&culprit->shape).text);
    return AG_OK;
}

ag_status ag__emulator_device_open(ag_device *device) {
    static const ag__device_ops ops = {
        .destroy        = destroy,
        .compile        = compile,
        .kernel_destroy = kernel_destroy,
        .call_create    = call_create,
        .call_destroy   = ag__plain_call_destroy,
        .submit         = submit,
        .count_memory   = count_memory,
        .measure_peak   = ag__measure_peak_chain,
    };
    ag__emulator *emulator;
    AG__TRY(ag__emulator_create(device->host, device->traits.chip ? ag__chip_faults(device->traits.chip) : 0,
                                &emulator));
    device->ops   = &ops;
    device->state = emulator;
    device->name  = "cpu";
    return AG_OK;
}
