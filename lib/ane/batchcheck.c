/* The check of a call's first run against the CPU, on the caller's own data. The self-check's seeded inputs
 * cannot show a fault that needs a real model's outliers or tiny values. */
#include "ane/ane.h"

#include "cpu/emulator.h"

#include <stdlib.h>

/* From here on the scheduler scales a value down, and runs the pass again. */
#define LARGEST_IN_RANGE 16384.0f

typedef struct check {
    const ag__func *func; /* expanded */
    size_t          n_inputs, n_ports;
    void          **engine, **cpu, **emulated; /* the ports' addresses; the inputs are shared */
} check;

static bool exceeds(const check *self, void *const *ports, size_t port, float limit) {
    const uint16_t *values  = ports[port];
    uint16_t        largest = 0;
    for (size_t i = 0, count = ag__ane_port_size(self->func, port); i < count; i++)
        if ((values[i] & 0x7fff) > largest) largest = values[i] & 0x7fff;
    return !(ag__f16_to_float(largest) <= limit);
}

static ag_status emulate(const ag__ane *ane, const check *self, bool *overflowed) {
    ag__emulator        *emulator;
    ag__emulator_kernel *kernel;
    AG__TRY(ag__emulator_create(ane->device->host, 0, &emulator));
    ag_status status = ag__emulator_compile(emulator, self->func, &kernel);
    if (status == AG_OK) {
        *overflowed = ag__emulator_run(kernel, self->emulated) != NULL;
        ag__emulator_kernel_destroy(kernel);
    }
    ag__emulator_destroy(emulator);
    return status;
}

static ag_status decide(const ag__ane *ane, const ag__kernel *kernel, const check *self,
                        ag__ane_verdict *out) {
    size_t worst = 0;
    double error = ag__ane_worst_error(self->func, self->engine, self->cpu, &worst);
    *out         = AG__AGREES;
    if (error <= AG__ANE_TOLERANCE) return AG_OK;

    bool is_too_large = false, is_shown = false;
    for (size_t port = self->n_inputs; port < self->n_ports; port++) {
        bool should = exceeds(self, self->cpu, port, LARGEST_IN_RANGE);
        is_too_large |= should;
        is_shown |= exceeds(self, self->engine, port, should ? LARGEST_IN_RANGE : 65504);
    }
    /* Whatever any fp16 device would lose is not this engine's fault. */
    bool overflowed = is_too_large;
    if (!overflowed) AG__TRY(emulate(ane, self, &overflowed));
    if (overflowed)
        *out = is_shown ? AG__OVERFLOW_SHOWS : AG__OVERFLOW_HIDES;
    else if (error > AG__ANE_TOLERANCE + 2 * ag__ane_worst_error(self->func, self->emulated, self->cpu, NULL))
        *out = AG__DISAGREES;

    const char *name = kernel->func->outputs.items[worst].name;
    if (overflowed || isinf(error))
        ag__set_error("on real data, output %s overflows%s", name, is_shown ? "" : " and leaves no trace");
    else
        ag__set_error("on real data, output %s is %.0f%% away from the CPU's", name, 100 * error);
    return AG_OK;
}

static ag_status replace_outputs(const ag__ane *ane, const ag__buffer *buffers, const check *self) {
    for (size_t i = self->n_inputs; i < self->n_ports; i++) {
        AG__TRY(ag__surface_lock(&ane->runtime, &buffers[i], true));
        memcpy(buffers[i].data, self->cpu[i], ag__ane_port_size(self->func, i) * sizeof(uint16_t));
        ag__surface_unlock(&ane->runtime, &buffers[i], true);
    }
    return AG_OK;
}

static ag_status set_up(check *self, const ag__buffer *buffers, ag__arena *arena) {
    self->engine = ag__arena_alloc(arena, 3 * self->n_ports, sizeof *self->engine);
    if (!self->engine) return AG__NO_MEMORY();
    self->cpu      = self->engine + self->n_ports;
    self->emulated = self->cpu + self->n_ports;
    for (size_t i = 0; i < self->n_ports; i++) {
        size_t count      = ag__ane_port_size(self->func, i);
        bool   is_input   = i < self->n_inputs;
        self->engine[i]   = buffers[i].data;
        self->cpu[i]      = is_input ? buffers[i].data : ag__arena_alloc(arena, count, sizeof(uint16_t));
        self->emulated[i] = is_input ? buffers[i].data : ag__arena_alloc(arena, count, sizeof(uint16_t));
        if (!self->cpu[i] || !self->emulated[i]) return AG__NO_MEMORY();
    }
    return AG_OK;
}

ag_status ag__ane_check_call(ag__ane *ane, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__ane_verdict *out) {
    if (!kernel->on_cpu)
        AG__TRY(ag__cpu_compile(ane->device->host, kernel->func, AG__CPU_EXACT, &kernel->on_cpu));
    const ag__func *func  = kernel->program->procedures[kernel->index].expanded;
    check           self  = {.func = func, .n_inputs = func->inputs.count, .n_ports = ag__ane_n_ports(func)};
    ag__arena       arena = {0};
    size_t          n_locked = 0;
    ag_status       status   = set_up(&self, buffers, &arena);
    while (status == AG_OK && n_locked < self.n_ports) {
        status = ag__surface_lock(&ane->runtime, &buffers[n_locked], false);
        n_locked += status == AG_OK;
    }
    if (status == AG_OK) {
        ag__cpu_run(kernel->on_cpu, self.cpu, NULL);
        status = decide(ane, kernel, &self, out);
    }
    while (n_locked-- > 0)
        ag__surface_unlock(&ane->runtime, &buffers[n_locked], false);
    if (status == AG_OK && (*out == AG__DISAGREES || *out == AG__OVERFLOW_HIDES))
        status = replace_outputs(ane, buffers, &self);
    ag__arena_free(&arena);
    return status;
}
