#include "device/device.h"

ag__device_traits ag__ane_traits(void) {
    return (ag__device_traits){AG__F16, AG__ANE_LIMITS, .host_norm = true, .host_dw = true,
                               .int8_inputs = true};
}

bool ag__device_supports(const ag__device_traits *traits, const ag__op *op) {
    if (ag__op_is(op->code, AG__HOST_ONLY)) return false;
    if (traits->primitives_only && ag__op_is(op->code, AG__NO_ANE_FORM)) return false;
    return !traits->max_extent || op->shape.rank != 4 || op->shape.dim[1] <= traits->max_extent;
}

ag_status ag__buffer_create(ag_device *device, size_t size_bytes, bool on_device, ag__buffer *buffer) {
    if (on_device && device->ops->buffer_create)
        return device->ops->buffer_create(device, size_bytes, buffer);
    *buffer = (ag__buffer){.data = ag__pages_alloc(size_bytes), .size_bytes = size_bytes};
    if (buffer->data) return AG_OK;
    return AG__FAIL(AG_ERR_MEMORY, "out of memory for a buffer of %zu MB", size_bytes >> 20);
}

ag_status ag__int8_buffer_create(ag_device *device, size_t n_rows, size_t pitch, ag__buffer *buffer) {
    return device->ops->int8_buffer_create ? device->ops->int8_buffer_create(device, n_rows, pitch, buffer)
                                           : ag__buffer_create(device, n_rows * pitch, true, buffer);
}

void ag__buffer_destroy(ag_device *device, ag__buffer *buffer) {
    if (buffer->handle)
        device->ops->buffer_destroy(device, buffer);
    else
        ag__pages_free(buffer->data);
    *buffer = (ag__buffer){0};
}
