/* The doctor's probes of sharing with Metal: y = 2 x, on a surface that Metal also holds, between two events.
 */
#include "ane/inspect.h"

#include "ane/ane.h"

#define METAL "/System/Library/Frameworks/Metal.framework/Metal"

enum { CHANNELS = 128, WIDTH = 64, N_VALUES = CHANNELS * WIDTH };

typedef ag__object (*wraps_memory)(ag__object, void *, void *bytes, unsigned long length,
                                   unsigned long options, void *deallocator);

typedef struct probe {
    ag__ane    *ane;
    ag__func   *func;
    ag__kernel *kernel;
    ag__call   *call;
    ag__buffer  owned, buffers[2]; /* the first buffer is `owned`, imported as a caller's surface would be */
    ag__object  gpu, gpu_buffer, event;
} probe;

static ag_status make_call(probe *self) {
    ag_device *device = self->ane->device;
    AG__TRY(ag__func_create("probe", &self->func));
    ag__id x = ag__input(self->func, "x", ag__shape4(1, CHANNELS, 1, WIDTH), AG__F16);
    ag__output(self->func, "y", ag__scale(self->func, x, 2), AG__F16);
    AG__TRY(ag__func_status(self->func));
    AG__TRY(device->ops->compile(device, (const ag__func *[]){self->func}, 1, &self->kernel));
    AG__TRY(ag__buffer_create(device, N_VALUES * sizeof(uint16_t), true, &self->owned));
    AG__TRY(ag__buffer_create(device, N_VALUES * sizeof(uint16_t), true, &self->buffers[1]));
    const ag__surface *surface = self->owned.handle;
    AG__TRY(ag__ane_import_surface(device, surface->reference, self->owned.size_bytes, &self->buffers[0]));
    return device->ops->call_create(device, self->kernel, self->buffers, &self->call);
}

static ag_status run(probe *self, float value, const ag__ane_events *events) {
    ag_device *device = self->ane->device;
    AG__TRY(ag__buffer_lock(device, &self->owned, true));
    for (size_t i = 0; i < N_VALUES; i++)
        ag__dtype_set(self->owned.data, AG__F16, i, value);
    ag__buffer_unlock(device, &self->owned, true);
    AG__TRY(ag__ane_run_between_events(device, self->call, events));
    AG__TRY(ag__buffer_lock(device, &self->buffers[1], false));
    float result = ag__dtype_get(self->buffers[1].data, AG__F16, N_VALUES - 1);
    ag__buffer_unlock(device, &self->buffers[1], false);
    return result == 2 * value ? AG_OK : AG__FAIL(AG_ERR_DEVICE, "the result is wrong");
}

static ag_status own_surface(probe *self) {
    AG__TRY(make_call(self));
    return run(self, 1, &(ag__ane_events){0});
}

/* These objects come retained. */
static ag_status metal_buffer(probe *self) {
    const ag__ane_runtime *runtime = &self->ane->runtime;
    ag__object (*create_gpu)(void);
    AG__TRY(ag__ane_runtime_find(METAL, "MTLCreateSystemDefaultDevice", &create_gpu));
    void *pool = runtime->pool_push();
    self->gpu  = create_gpu();
    if (ag__responds_to(runtime, self->gpu, AG__MSG_METAL_BUFFER))
        self->gpu_buffer = AG__SEND(runtime, wraps_memory, self->gpu, AG__MSG_METAL_BUFFER, self->owned.data,
                                    ((const ag__surface *)self->owned.handle)->size_bytes, 0, NULL);
    if (ag__responds_to(runtime, self->gpu, AG__MSG_METAL_EVENT))
        self->event = AG__SEND(runtime, ag__gives_object, self->gpu, AG__MSG_METAL_EVENT);
    runtime->pool_pop(pool);
    if (!self->gpu_buffer) return AG__FAIL(AG_ERR_UNAVAILABLE, "Metal gave no buffer over the surface");
    return run(self, 2, &(ag__ane_events){0});
}

static ag_status shared_events(probe *self) {
    const ag__ane_runtime *runtime = &self->ane->runtime;
    ag__ane_events         events  = {self->event, self->event, 1, 2};
    if (!self->event) return AG__FAIL(AG_ERR_UNAVAILABLE, "Metal gave no shared event");
    AG__TRY(ag__ane_require_events(self->ane->device, &events));
    ag__ane_event_set(runtime, self->event, 1);
    AG__TRY(run(self, 3, &events));
    if (!ag__ane_event_reaches(runtime, self->event, 2, 1))
        return AG__FAIL(AG_ERR_DEVICE, "the event was not signalled");
    const char *reason = ag__ane_why_host_waits(self->ane, self->call, &events);
    return reason ? AG__FAIL(AG_ERR_UNSUPPORTED, "they work through the host only: %s", reason) : AG_OK;
}

void ag__ane_probe_sharing(ag_device *device, ag__report report) {
    static const struct {
        const char *name;
        ag_status (*try)(probe *self);
    } STEPS[]  = {{"a port on the caller's own IOSurface", own_surface},
                  {"a Metal buffer over that surface", metal_buffer},
                  {"shared events on the engine", shared_events}};
    probe self = {.ane = ag__ane_of(device)};
    if (!self.ane || self.ane->worker.hung) return;
    ag_status status = AG_OK;
    for (size_t i = 0; i < AG__COUNT(STEPS); i++) {
        status = status == AG_OK ? STEPS[i].try(&self) : AG__FAIL(status, "not tried");
        ag__report_text(&report, STEPS[i].name, status == AG_OK ? "works" : ag_last_error(), status != AG_OK);
    }
    device->ops->call_destroy(device, self.call);
    if (self.kernel) device->ops->kernel_destroy(device, self.kernel);
    ag__release(&self.ane->runtime, self.event);
    ag__release(&self.ane->runtime, self.gpu_buffer);
    ag__release(&self.ane->runtime, self.gpu);
    for (size_t i = 0; i < AG__COUNT(self.buffers); i++)
        ag__buffer_destroy(device, &self.buffers[i]);
    ag__buffer_destroy(device, &self.owned);
    ag__func_destroy(self.func);
}
