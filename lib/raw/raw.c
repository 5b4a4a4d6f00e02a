/* A device that computes in plain memory runs on the caller's buffers themselves. An fp16 device gets
 * padded copies, and a kernel that also tells whether it overflowed. */
#include "raw/raw.h"

#include "ane/share.h"
#include "base/options.h"
#include "cpu/kernel.h"
#include "device/device.h"
#include "ir/expand.h"
#include "mil/sentinel.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_OPS = 8192 }; /* the compilers recurse along chains of ops */

struct ag_kernel {
    ag_device *device;
    ag__func  *exact;             /* with the caller's ports */
    ag__func  *padded, *expanded; /* for an fp16 device: with its ports, then expanded, with a sentinel */
    void     **bound;             /* the caller's buffers, by port; the sentinel has none */

    ag__kernel *compiled;
    ag__buffer *buffers; /* the device's, by port; the sentinel's comes last */
    size_t      n_buffers;
    bool       *is_shared; /* by port: its device buffer is the caller's surface */
    ag__call   *call;

    ag__cpu_kernel *fallback;
    bool            fell_back; /* in the last run */
};

static size_t count_ports(const ag__func *func) {
    return func->inputs.count + func->outputs.count;
}

static const ag__shape *port_shape(const ag__func *func, size_t index) {
    return &ag__op_at(func, ag__port_at(func, index)->value)->shape;
}

static void lay_out_ports(ag__func *func, ag__dtype dtype, size_t row_align) {
    for (size_t i = 0; i < count_ports(func); i++) {
        ag__port *port = (ag__port *)ag__port_at(func, i);
        port->dtype    = dtype;
        port->pitch    = ag__round_up(ag__shape_width(port_shape(func, i)), row_align);
    }
}

/* ---- Compiling ---- */

static ag_status copy_func(const ag__func *from, ag__func **out) {
    AG__TRY(ag__func_create(from->name, out));
    ag__id *map = calloc(from->ops.count, sizeof *map);
    if (!map) return AG__NO_MEMORY();
    for (size_t i = 0; i < count_ports(from); i++) {
        const ag__port *port = ag__port_at(from, i);
        if (i < from->inputs.count)
            map[port->value] = ag__input(*out, port->name, *port_shape(from, i), port->dtype);
        else
            ag__output(*out, port->name, ag__func_copy_value(*out, from, port->value, map), port->dtype);
    }
    free(map);
    return ag__func_status(*out);
}

static ag_status make_expanded(ag_kernel *kernel) {
    AG__TRY(copy_func(kernel->exact, &kernel->padded));
    lay_out_ports(kernel->padded, AG__F16, kernel->device->traits.row_align);
    AG__TRY(ag__expand(kernel->padded, &kernel->expanded));
    ag__id sentinel = ag__overflow_sentinel(kernel->expanded);
    if (sentinel) ag__output(kernel->expanded, "sentinel", sentinel, AG__F16);
    AG__TRY(ag__func_status(kernel->expanded));
    lay_out_ports(kernel->expanded, AG__F16, kernel->device->traits.row_align);
    return AG_OK;
}

static ag_status create_buffers(ag_kernel *kernel) {
    for (size_t i = 0; i < count_ports(kernel->expanded); i++, kernel->n_buffers++) {
        size_t size_bytes = ag__port_bytes(kernel->expanded, ag__port_at(kernel->expanded, i));
        AG__TRY(ag__buffer_create(kernel->device, size_bytes, true, &kernel->buffers[i]));
    }
    return AG_OK;
}

static ag_status compile(ag_kernel *kernel) {
    ag_device *device = kernel->device;
    AG__TRY(ag__func_status(kernel->exact));
    if (kernel->exact->outputs.count == 0)
        return AG__FAIL(AG_ERR_INVALID, "%s: the kernel has no output", kernel->exact->name);
    if (kernel->exact->ops.count > MAX_OPS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: the kernel has more than %d ops", kernel->exact->name,
                        MAX_OPS);
    lay_out_ports(kernel->exact, AG__F32, 1);
    kernel->bound     = calloc(count_ports(kernel->exact) + 1, sizeof *kernel->bound);
    kernel->buffers   = calloc(count_ports(kernel->exact) + 1, sizeof *kernel->buffers);
    kernel->is_shared = calloc(count_ports(kernel->exact) + 1, sizeof *kernel->is_shared);
    if (!kernel->bound || !kernel->buffers || !kernel->is_shared) return AG__NO_MEMORY();
    if (device->traits.own_ports) AG__TRY(make_expanded(kernel));

    const ag__func *func = kernel->expanded ? kernel->expanded : kernel->exact;
    ag__kernel     *compiled;
    AG__TRY(device->ops->compile(device, &func, 1, &compiled));
    kernel->compiled = compiled;
    return kernel->expanded ? create_buffers(kernel) : AG_OK;
}

ag_status ag__raw_kernel_create(ag_device *device, ag__func *func, ag_kernel **out) {
    ag_kernel *kernel = *out = calloc(1, sizeof *kernel);
    if (!kernel) {
        ag__func_destroy(func);
        return AG__NO_MEMORY();
    }
    kernel->device   = device;
    kernel->exact    = func;
    ag_status status = compile(kernel);
    if (status == AG_OK) return AG_OK;
    ag_kernel_destroy(kernel);
    *out = NULL;
    return status;
}

static void drop_call(ag_kernel *kernel) {
    if (kernel->call) kernel->device->ops->call_destroy(kernel->device, kernel->call);
    kernel->call = NULL;
}

void ag_kernel_destroy(ag_kernel *kernel) {
    if (!kernel) return;
    drop_call(kernel);
    for (size_t i = 0; i < kernel->n_buffers; i++)
        ag__buffer_destroy(kernel->device, &kernel->buffers[i]);
    if (kernel->compiled) kernel->device->ops->kernel_destroy(kernel->device, kernel->compiled);
    ag__cpu_kernel_destroy(kernel->fallback);
    ag__func_destroy(kernel->expanded);
    ag__func_destroy(kernel->padded);
    ag__func_destroy(kernel->exact);
    free(kernel->buffers);
    free(kernel->bound);
    free(kernel->is_shared);
    free(kernel);
}

/* ---- Ports ---- */

int ag_kernel_port(const ag_kernel *kernel, size_t index, ag_port *port) {
    const ag__func *func = kernel->exact;
    if (index >= count_ports(func)) return 0;
    const ag__shape *shape = port_shape(func, index);
    ag_port          found = {.name      = ag__port_at(func, index)->name,
                              .is_output = index >= func->inputs.count,
                              .rank      = shape->rank,
                              .shape     = shape->dim,
                              .n_values  = ag__shape_size(shape)};
    if (kernel->expanded) {
        found.surface_row_bytes = ag__port_at(kernel->padded, index)->pitch * sizeof(uint16_t);
        found.surface_bytes     = kernel->buffers[index].size_bytes;
    }
    ag__result_write(port, &found, sizeof found);
    return 1;
}

static ag_status fail_on_name(const ag__func *func, const ag__ports *ports, const char *kind,
                              const char *name) {
    char   known[512] = "";
    size_t length     = 0;
    for (size_t i = 0; i < ports->count && length < sizeof known; i++)
        length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "",
                                   ports->items[i].name);
    return AG__FAIL(AG_ERR_INVALID, "%s: there is no %s called %s; it has %s", func->name, kind,
                    name ? name : "NULL", ports->count ? known : "none");
}

/* Gives a port the caller's surface, or with NULL a buffer of the device's again. */
static ag_status replace_buffer(ag_kernel *kernel, size_t index, void *surface) {
    size_t     size_bytes = kernel->buffers[index].size_bytes;
    ag__buffer buffer;
    AG__TRY(surface ? ag__ane_import_surface(kernel->device, surface, size_bytes, &buffer)
                    : ag__buffer_create(kernel->device, size_bytes, true, &buffer));
    drop_call(kernel);
    ag__buffer_destroy(kernel->device, &kernel->buffers[index]);
    kernel->buffers[index]   = buffer;
    kernel->is_shared[index] = surface != NULL;
    kernel->bound[index]     = NULL;
    return AG_OK;
}

ag_status ag_kernel_bind_surface(ag_kernel *kernel, const char *name, void *surface) {
    const ag__func *func = kernel->exact;
    if (!surface) return AG__FAIL(AG_ERR_INVALID, "%s: the surface is NULL", func->name);
    for (size_t i = 0; name && i < count_ports(func); i++) {
        if (strcmp(ag__port_at(func, i)->name, name) != 0) continue;
        ag_status status = replace_buffer(kernel, i, surface);
        return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s: %s", func->name, name);
    }
    return AG__FAIL(AG_ERR_INVALID, "%s: there is no port called %s", func->name, name ? name : "NULL");
}

static ag_status bind_port(ag_kernel *kernel, bool is_output, const char *name, void *values,
                           size_t n_values) {
    const ag__func  *func  = kernel->exact;
    const ag__ports *ports = is_output ? &func->outputs : &func->inputs;
    for (size_t i = 0; name && i < ports->count; i++) {
        if (strcmp(ports->items[i].name, name) != 0) continue;
        size_t           index = i + (is_output ? func->inputs.count : 0);
        const ag__shape *shape = port_shape(func, index);
        if (n_values != ag__shape_size(shape))
            return AG__FAIL(AG_ERR_INVALID, "%s: %s is %s, which is %zu values, not %zu", func->name, name,
                            ag__shape_text(shape).text, ag__shape_size(shape), n_values);
        if (kernel->is_shared[index]) AG__TRY(replace_buffer(kernel, index, NULL));
        kernel->bound[index] = values;
        if (kernel->expanded) return AG_OK;
        kernel->buffers[index] = (ag__buffer){.data = values, .size_bytes = n_values * sizeof(float)};
        drop_call(kernel);
        return AG_OK;
    }
    return fail_on_name(func, ports, is_output ? "output" : "input", name);
}

ag_status ag_kernel_bind_input(ag_kernel *kernel, const char *name, const float *values, size_t n_values) {
    return bind_port(kernel, false, name, (float *)values, n_values);
}

ag_status ag_kernel_bind_output(ag_kernel *kernel, const char *name, float *values, size_t n_values) {
    return bind_port(kernel, true, name, values, n_values);
}

/* The caller's memory behind a port. */
static void memory_of(const ag_kernel *kernel, size_t index, uintptr_t *begin, uintptr_t *end) {
    bool is_shared = kernel->is_shared[index];
    *begin         = (uintptr_t)(is_shared ? kernel->buffers[index].data : kernel->bound[index]);
    *end           = *begin + (is_shared ? kernel->buffers[index].size_bytes
                                         : ag__shape_size(port_shape(kernel->exact, index)) * sizeof(float));
}

static ag_status check_bindings(const ag_kernel *kernel) {
    const ag__func *func = kernel->exact;
    for (size_t i = 0; i < count_ports(func); i++) {
        uintptr_t begin, end, other_begin, other_end;
        memory_of(kernel, i, &begin, &end);
        if (!begin)
            return AG__FAIL(AG_ERR_INVALID, "%s: no buffer is bound to %s", func->name,
                            ag__port_at(func, i)->name);
        for (size_t j = 0; i >= func->inputs.count && j < i; j++) {
            memory_of(kernel, j, &other_begin, &other_end);
            if (other_begin < end && begin < other_end)
                return AG__FAIL(AG_ERR_INVALID, "%s: the buffers of %s and %s overlap", func->name,
                                ag__port_at(func, j)->name, ag__port_at(func, i)->name);
        }
    }
    return AG_OK;
}

/* ---- Running ---- */

/* *events may be NULL, and is set to NULL once they have been dealt with. */
static ag_status run_on_device(ag_kernel *kernel, const ag__ane_events **events) {
    ag_device *device = kernel->device;
    double     times[2];
    if (!kernel->call) {
        ag__call *call;
        AG__TRY(device->ops->call_create(device, kernel->compiled, kernel->buffers, &call));
        kernel->call = call;
    }
    const ag__ane_events *pending = *events;
    *events                       = NULL;
    if (pending) return ag__ane_run_between_events(device, kernel->call, pending);
    AG__TRY(device->ops->submit(device, kernel->call, times));
    return device->ops->wait ? device->ops->wait(device, kernel->call) : AG_OK;
}

static bool all_finite(const uint16_t *halves, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; i++)
        finite &= (halves[i] & 0x7c00) != 0x7c00;
    return finite;
}

/* Converts a port between the caller's buffer and the device's, and records a value that is not finite. */
static ag_status exchange(ag_kernel *kernel, size_t index) {
    ag_device        *device   = kernel->device;
    const ag__buffer *buffer   = &kernel->buffers[index];
    bool              is_input = index < kernel->exact->inputs.count, finite = true;
    bool              is_sentinel = index == count_ports(kernel->exact);
    const ag__shape  *shape       = port_shape(is_sentinel ? kernel->expanded : kernel->exact, index);
    size_t            width = ag__shape_width(shape), pitch = ag__port_at(kernel->expanded, index)->pitch;

    if (kernel->is_shared[index]) return AG_OK;
    AG__TRY(ag__buffer_lock(device, buffer, is_input));
    for (size_t row = 0, n_rows = ag__shape_rows(shape); row < n_rows; row++) {
        uint16_t *halves = (uint16_t *)buffer->data + row * pitch;
        float    *floats = kernel->bound[index];
        if (is_input)
            ag__cpu_convert(device->host, halves, AG__F16, floats + row * width, AG__F32, width);
        else if (floats)
            ag__cpu_convert(device->host, floats + row * width, AG__F32, halves, AG__F16, width);
        finite &= all_finite(halves, width);
    }
    ag__buffer_unlock(device, buffer, is_input);

    if (!finite && !device->overflow[0])
        snprintf(device->overflow, sizeof device->overflow, "%s: %s", kernel->exact->name,
                 is_sentinel ? "an intermediate value" : ag__port_at(kernel->exact, index)->name);
    return AG_OK;
}

static ag_status run_in_fp16(ag_kernel *kernel, const ag__ane_events **events) {
    ag_device *device   = kernel->device;
    size_t     n_inputs = kernel->exact->inputs.count;
    device->overflow[0] = '\0';
    for (size_t i = 0; i < n_inputs; i++)
        AG__TRY(exchange(kernel, i));
    if (!device->overflow[0]) AG__TRY(run_on_device(kernel, events));
    for (size_t i = n_inputs; i < kernel->n_buffers && !device->overflow[0]; i++)
        AG__TRY(exchange(kernel, i));

    for (size_t i = 0; device->overflow[0] && i < kernel->n_buffers; i++)
        if (kernel->is_shared[i])
            return AG__FAIL(AG_ERR_DIVERGED,
                            "%s is out of fp16's range, and a kernel on a surface has no fp32 fallback",
                            device->overflow);
    if (device->overflow[0] && !kernel->fell_back)
        ag__notice(&device->log, "%s is out of fp16's range, so the kernel runs in fp32 on the CPU",
                   device->overflow);
    kernel->fell_back   = device->overflow[0] != '\0';
    device->overflow[0] = '\0';
    if (!kernel->fell_back) return AG_OK;
    if (!kernel->fallback)
        AG__TRY(ag__cpu_compile(device->host, kernel->exact, AG__CPU_EXACT, &kernel->fallback));
    ag__cpu_run(kernel->fallback, kernel->bound, NULL);
    return AG_OK;
}

static ag_status run(ag_kernel *kernel, const ag__ane_events **events) {
    AG__TRY(check_bindings(kernel));
    return kernel->expanded ? run_in_fp16(kernel, events) : run_on_device(kernel, events);
}

ag_status ag_kernel_run(ag_kernel *kernel) {
    const ag__ane_events *none = NULL;
    return run(kernel, &none);
}

ag_status ag_kernel_run_with_events(ag_kernel *kernel, const ag_kernel_events *given) {
    ag_kernel_events chosen;
    AG__TRY(ag__options_read(given, &chosen, sizeof chosen, "ag_kernel_events"));
    const ag__ane_events  events  = {chosen.wait_event, chosen.signal_event, chosen.wait_value,
                                     chosen.signal_value};
    const ag__ane_events *pending = &events;
    AG__TRY(ag__ane_require_events(kernel->device, &events));
    ag_status status = run(kernel, &pending);
    if (pending) ag__ane_run_between_events(kernel->device, NULL, pending);
    return status;
}
