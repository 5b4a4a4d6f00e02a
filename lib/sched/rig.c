#include "sched/rig.h"

#include "base/clock.h"
#include "base/random.h"

#include <stdlib.h>

/* Uniform, with deviation `scale`. */
static void draw(void *values, ag__dtype dtype, size_t count, double scale, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        ag__dtype_set(values, dtype, i, (float)(scale * sqrt(12) * (ag__random_uniform(&seed) - 0.5)));
}

/* A cyclic shift with a little noise keeps the values' size through any number of layers. */
static void draw_weights(void *values, ag__dtype dtype, size_t channels, uint64_t seed) {
    draw(values, dtype, channels * channels, 0.1 / sqrt((double)channels), seed);
    for (size_t row = 0; row < channels; row++)
        ag__dtype_set(values, dtype, row * channels + (row + 1) % channels, 1);
}

static ag_status build(ag__rig *rig, ag__product_chain chain) {
    ag__dtype dtype = rig->device->traits.precision;
    ag__shape shape = ag__shape4(1, chain.channels, 1, chain.channels);
    if (chain.baked) {
        rig->weights = malloc(ag__shape_size(&shape) * ag__dtype_bytes(dtype));
        if (!rig->weights) return AG__NO_MEMORY();
        draw_weights(rig->weights, dtype, chain.channels, chain.seed);
    }
    AG__TRY(ag__func_create("bench", &rig->func));
    ag__id x = ag__input(rig->func, "x", ag__shape4(1, chain.channels, 1, chain.width), dtype);
    ag__id w = chain.baked ? ag__constant(rig->func, shape, rig->weights, dtype)
                           : ag__input(rig->func, "w", shape, dtype);
    for (size_t i = 0; i < chain.depth; i++)
        x = ag__binary(rig->func, AG__OP_LINEAR, w, x);
    ag__output(rig->func, "y", x, dtype);
    return ag__func_status(rig->func);
}

static ag_status make_buffer(ag_device *device, size_t size_bytes, ag__buffer *buffer) {
    if (device->ops->buffer_create) return device->ops->buffer_create(device, size_bytes, buffer);
    *buffer = (ag__buffer){ag__pages_alloc(size_bytes), size_bytes, NULL};
    return buffer->data ? AG_OK : AG__NO_MEMORY();
}

static ag_status make_buffers(ag__rig *rig, ag__product_chain chain) {
    ag_device *device   = rig->device;
    ag__dtype  dtype    = device->traits.precision;
    size_t     n_inputs = rig->func->inputs.count;
    for (size_t i = 0; i <= n_inputs; i++) {
        bool        is_weight = i == 1 && !chain.baked;
        size_t      count     = chain.channels * (is_weight ? chain.channels : chain.width);
        ag__buffer *buffer    = &rig->buffers[i];
        AG__TRY(make_buffer(device, count * ag__dtype_bytes(dtype), buffer));
        if (i == n_inputs) break;
        if (buffer->handle) AG__TRY(device->ops->buffer_lock(device, buffer, true));
        if (is_weight)
            draw_weights(buffer->data, dtype, chain.channels, chain.seed);
        else
            draw(buffer->data, dtype, count, 1, chain.seed);
        if (buffer->handle) device->ops->buffer_unlock(device, buffer, true);
    }
    return AG_OK;
}

static ag_status assemble(ag__rig *rig, ag__product_chain chain) {
    ag_device *device = rig->device;
    AG__TRY(build(rig, chain));
    AG__TRY(make_buffers(rig, chain));
    ag__kernel *kernel;
    double      began = ag__now();
    AG__TRY(device->ops->compile(device, (const ag__func *[]){rig->func}, 1, &kernel));
    rig->compile_s = ag__now() - began;
    rig->kernel    = kernel;
    return device->ops->call_create(device, kernel, rig->buffers, &rig->call);
}

ag_status ag__rig_make(ag_device *device, ag__product_chain chain, ag__rig *rig) {
    *rig             = (ag__rig){.device = device};
    ag_status status = assemble(rig, chain);
    if (status != AG_OK) ag__rig_free(rig);
    return status;
}

void ag__rig_free(ag__rig *rig) {
    ag_device *device = rig->device;
    if (rig->call) device->ops->call_destroy(device, rig->call);
    if (rig->kernel) device->ops->kernel_destroy(device, rig->kernel);
    for (size_t i = 0; i < AG__COUNT(rig->buffers); i++) {
        if (!device->ops->buffer_destroy)
            ag__pages_free(rig->buffers[i].data);
        else if (rig->buffers[i].data)
            device->ops->buffer_destroy(device, &rig->buffers[i]);
    }
    ag__func_destroy(rig->func);
    free(rig->weights);
    *rig = (ag__rig){.device = device};
}

static ag_status run(const ag__rig *rig, size_t depth) {
    ag_device *device = rig->device;
    double     span[2];
    for (size_t i = 0; i < depth; i++)
        AG__TRY(device->ops->submit(device, rig->call, span));
    return device->ops->wait ? device->ops->wait(device, rig->call) : AG_OK;
}

ag_status ag__rig_time(const ag__rig *rig, size_t depth, double seconds, double *call_s) {
    double began = ag__now();
    for (int i = 0; i == 0 || (i < 3 && ag__now() - began < seconds); i++)
        AG__TRY(run(rig, 1)); /* to wake it */
    size_t n_calls = 0;
    for (began = ag__now(); n_calls == 0 || ag__now() - began < seconds; n_calls += depth)
        AG__TRY(run(rig, depth));
    *call_s = (ag__now() - began) / (double)n_calls;
    return AG_OK;
}

ag__product_chain ag__peak_chain(void) {
    return (ag__product_chain){.channels = 512, .width = 256, .depth = 64, .baked = true};
}

ag_status ag__measure_peak_chain(ag_device *device, double *flops_per_s) {
    ag__rig rig;
    double  call_s;
    AG__TRY(ag__rig_make(device, ag__peak_chain(), &rig));
    ag_status status = ag__rig_time(&rig, 1, 0.1, &call_s);
    if (status == AG_OK) *flops_per_s = ag__func_flops(rig.func) / call_s;
    ag__rig_free(&rig);
    return status;
}
