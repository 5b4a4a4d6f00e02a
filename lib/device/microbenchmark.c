#include "device/microbenchmark.h"

#include "base/clock.h"
#include "base/random.h"

#include <stdlib.h>

/* Uniform, with deviation `scale`. */
static void randomize(void *values, ag__dtype dtype, size_t count, double scale, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        ag__dtype_set(values, dtype, i, (float)(scale * sqrt(12) * (ag__random_uniform(&seed) - 0.5)));
}

/* A cyclic shift with a little noise keeps the values' size through any number of layers. */
static void randomize_weights(void *values, ag__dtype dtype, size_t channels, uint64_t seed) {
    randomize(values, dtype, channels * channels, 0.1 / sqrt((double)channels), seed);
    for (size_t row = 0; row < channels; row++)
        ag__dtype_set(values, dtype, row * channels + (row + 1) % channels, 1);
}

/* The int8 weights need no scaling, so each row's scale is 1. */
static ag__id int8_weight(ag__microbenchmark *self, ag__matmul_chain chain) {
    ag__func *f = self->func;
    size_t    n = chain.channels;
    if (!chain.baked) {
        ag__id values = ag__input(f, "w", ag__shape4(1, n, 1, n), AG__I8);
        return ag__mul(
            f, values,
            ag__reshape(f, ag__input(f, "s", ag__shape4(1, 1, 1, n), AG__F16), ag__shape4(1, n, 1, 1)));
    }
    float *ones = ag__arena_alloc(&f->arena, n, sizeof *ones);
    if (!ones) return ag__func_fail(f, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < n; i++)
        ones[i] = 1;
    ag__id values = ag__constant(f, ag__shape4(n, n, 1, 1), self->weights, AG__I8);
    return ag__mul(f, values, ag__constant(f, ag__shape4(n, 1, 1, 1), ones, AG__F32));
}

static ag_status build(ag__microbenchmark *self, ag__matmul_chain chain) {
    ag__dtype dtype = self->device->traits.precision;
    ag__shape shape = ag__shape4(1, chain.channels, 1, chain.channels);
    if (chain.baked) {
        self->weights = malloc(ag__shape_size(&shape) * ag__dtype_bytes(dtype));
        if (!self->weights) return AG__NO_MEMORY();
        randomize_weights(self->weights, chain.int8_weights ? AG__I8 : dtype, chain.channels, chain.seed);
    }
    AG__TRY(ag__func_create("bench", &self->func));
    ag__id x = ag__input(self->func, "x", ag__shape4(1, chain.channels, 1, chain.width), dtype);
    ag__id w = chain.int8_weights ? int8_weight(self, chain)
               : chain.baked      ? ag__constant(self->func, shape, self->weights, dtype)
                                  : ag__input(self->func, "w", shape, dtype);
    for (size_t i = 0; i < chain.depth; i++) {
        if (i > 0 && chain.int8_activations) x = ag__unary(self->func, AG__OP_ROUND_TO_INT8, x);
        x = chain.int8_weights && chain.baked ? ag__binary(self->func, AG__OP_CONV, x, w)
                                              : ag__binary(self->func, AG__OP_LINEAR, w, x);
    }
    ag__output(self->func, "y", x, dtype);
    return ag__func_status(self->func);
}

static ag_status make_buffers(ag__microbenchmark *self, ag__matmul_chain chain) {
    ag_device *device   = self->device;
    size_t     n_inputs = self->func->inputs.count;
    for (size_t i = 0; i <= n_inputs; i++) {
        const ag__port *port       = ag__port_at(self->func, i);
        size_t          size_bytes = ag__port_bytes(self->func, port);
        ag__buffer     *buffer     = &self->buffers[i];
        AG__TRY(port->dtype == AG__I8 ? ag__int8_buffer_create(device, chain.channels, port->pitch, buffer)
                                      : ag__buffer_create(device, size_bytes, true, buffer));
        if (i == n_inputs) break;
        AG__TRY(ag__buffer_lock(device, buffer, true));
        if (i == 0) randomize(buffer->data, port->dtype, chain.channels * chain.width, 1, chain.seed);
        if (i == 1) randomize_weights(buffer->data, port->dtype, chain.channels, chain.seed);
        for (size_t row = 0; i == 2 && row < chain.channels; row++)
            ag__dtype_set(buffer->data, port->dtype, row, 1);
        ag__buffer_unlock(device, buffer, true);
    }
    return AG_OK;
}

static ag_status assemble(ag__microbenchmark *self, ag__matmul_chain chain) {
    ag_device *device = self->device;
    AG__TRY(build(self, chain));
    AG__TRY(make_buffers(self, chain));
    ag__kernel *kernel;
    double      began = ag__now();
    AG__TRY(device->ops->compile(device, (const ag__func *[]){self->func}, 1, &kernel));
    self->compile_s = ag__now() - began;
    self->kernel    = kernel;
    return device->ops->call_create(device, kernel, self->buffers, &self->call);
}

ag_status ag__microbenchmark_make(ag_device *device, ag__matmul_chain chain, ag__microbenchmark *self) {
    *self            = (ag__microbenchmark){.device = device};
    ag_status status = assemble(self, chain);
    if (status != AG_OK) ag__microbenchmark_free(self);
    return status;
}

void ag__microbenchmark_free(ag__microbenchmark *self) {
    ag_device *device = self->device;
    if (self->call) device->ops->call_destroy(device, self->call);
    if (self->kernel) device->ops->kernel_destroy(device, self->kernel);
    for (size_t i = 0; i < AG__COUNT(self->buffers); i++)
        ag__buffer_destroy(device, &self->buffers[i]);
    ag__func_destroy(self->func);
    free(self->weights);
    *self = (ag__microbenchmark){.device = device};
}

static ag_status run(const ag__microbenchmark *self, size_t depth) {
    ag_device *device = self->device;
    double     span[2];
    for (size_t i = 0; i < depth; i++)
        AG__TRY(device->ops->submit(device, self->call, span));
    return device->ops->wait ? device->ops->wait(device, self->call) : AG_OK;
}

ag_status ag__microbenchmark_time(const ag__microbenchmark *self, size_t depth, double seconds,
                                  double *call_s) {
    double began = ag__now();
    for (int i = 0; i == 0 || (i < 3 && ag__now() - began < seconds); i++)
        AG__TRY(run(self, 1)); /* to wake it */
    size_t n_calls = 0;
    for (began = ag__now(); n_calls == 0 || ag__now() - began < seconds; n_calls += depth)
        AG__TRY(run(self, depth));
    *call_s = (ag__now() - began) / (double)n_calls;
    return AG_OK;
}

ag__matmul_chain ag__peak_chain(void) {
    return (ag__matmul_chain){.channels = 512, .width = 256, .depth = 64, .baked = true};
}

ag_status ag__measure_peak_chain(ag_device *device, double *flops_per_s) {
    ag__microbenchmark self;
    double             call_s;
    AG__TRY(ag__microbenchmark_make(device, ag__peak_chain(), &self));
    ag_status status = ag__microbenchmark_time(&self, 1, 0.1, &call_s);
    if (status == AG_OK) *flops_per_s = ag__func_flops(self.func) / call_s;
    ag__microbenchmark_free(&self);
    return status;
}
