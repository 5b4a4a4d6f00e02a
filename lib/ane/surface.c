#include "ane/surface.h"

#include <stdlib.h>
#include <sys/mman.h>

enum {
    PAGE_BYTES     = 16384, /* the engine maps whole pages */
    SMALLEST_BYTES = 65536, /* above every minimum that has been reported */
    LOCK_READ_ONLY = 1,
    INT8_PIXELS    = 0x4c303038 /* 'L008' */
};

static void create_objects(const ag__ane_runtime *runtime, ag__surface *surface) {
    void      *pool       = runtime->pool_push();
    ag__object properties = ag__ns_dictionary(runtime), size = ag__ns_number(runtime, surface->size_bytes);
    size_t     width = surface->int8_pitch ? surface->int8_pitch : surface->size_bytes;
    ag__ns_set(runtime, properties, "IOSurfaceWidth", ag__ns_number(runtime, width));
    ag__ns_set(runtime, properties, "IOSurfaceHeight", ag__ns_number(runtime, surface->size_bytes / width));
    ag__ns_set(runtime, properties, "IOSurfaceBytesPerElement", ag__ns_number(runtime, 1));
    ag__ns_set(runtime, properties, "IOSurfaceBytesPerRow", ag__ns_number(runtime, width));
    ag__ns_set(runtime, properties, "IOSurfaceAllocSize", size);
    ag__ns_set(runtime, properties, "IOSurfacePixelFormat",
               ag__ns_number(runtime, surface->int8_pitch ? INT8_PIXELS : 0));
    surface->reference = runtime->surface_create(properties);
    if (surface->reference)
        surface->wrapper = ag__retain(
            runtime, AG__SEND_CLASS(runtime, ag__maps_object, AG__MSG_WRAP_SURFACE, surface->reference));
    runtime->pool_pop(pool);
}

/* A new surface is not known to be zero, and the engine reads the padding. */
static ag_status map_and_zero(const ag__ane_runtime *runtime, ag__buffer *buffer) {
    ag__surface *surface = buffer->handle;
    if (!surface->wrapper)
        return AG__FAIL(AG_ERR_MEMORY, "cannot make an IOSurface of %zu bytes", surface->size_bytes);
    AG__TRY(ag__surface_lock(runtime, buffer, true));
    buffer->data = runtime->surface_address(surface->reference);
    if (buffer->data) memset(buffer->data, 0, surface->size_bytes);
    ag__surface_unlock(runtime, buffer, true);
    return buffer->data ? AG_OK : AG__FAIL(AG_ERR_MEMORY, "cannot map an IOSurface");
}

ag_status ag__surface_create(const ag__ane_runtime *runtime, size_t size_bytes, ag__buffer *buffer) {
    return ag__surface_create_as(runtime, size_bytes, 0, buffer);
}

ag_status ag__surface_create_as(const ag__ane_runtime *runtime, size_t size_bytes, size_t int8_pitch,
                                ag__buffer *buffer) {
    *buffer              = (ag__buffer){0};
    ag__surface *surface = size_bytes < SIZE_MAX / 4 ? calloc(1, sizeof *surface) : NULL;
    if (!surface) return AG__NO_MEMORY();
    surface->size_bytes = ag__max(ag__round_up(size_bytes, PAGE_BYTES), SMALLEST_BYTES);
    surface->int8_pitch = int8_pitch;
    *buffer             = (ag__buffer){.size_bytes = size_bytes, .handle = surface};
    create_objects(runtime, surface);
    ag_status status = map_and_zero(runtime, buffer);
    if (status != AG_OK) ag__surface_destroy(runtime, buffer);
    return status;
}

ag_status ag__surface_import(const ag__ane_runtime *runtime, void *reference, size_t size_bytes,
                             ag__buffer *buffer) {
    *buffer         = (ag__buffer){0};
    size_t capacity = runtime->surface_size(reference);
    if (capacity < size_bytes)
        return AG__FAIL(AG_ERR_INVALID, "the IOSurface has %zu bytes, and the port needs %zu", capacity,
                        size_bytes);
    ag__surface *surface = calloc(1, sizeof *surface);
    if (!surface) return AG__NO_MEMORY();
    runtime->cf_retain(reference);
    void *pool = runtime->pool_push();
    *surface   = (ag__surface){.reference   = reference,
                               .wrapper     = ag__retain(runtime, AG__SEND_CLASS(runtime, ag__maps_object,
                                                                                 AG__MSG_WRAP_SURFACE, reference)),
                               .size_bytes  = capacity,
                               .is_imported = true};
    runtime->pool_pop(pool);
    *buffer = (ag__buffer){runtime->surface_address(reference), size_bytes, surface};
    if (surface->wrapper && buffer->data) return AG_OK;
    ag__surface_destroy(runtime, buffer);
    return AG__FAIL(AG_ERR_DEVICE, "the framework does not take this IOSurface");
}

void ag__surface_destroy(const ag__ane_runtime *runtime, ag__buffer *buffer) {
    ag__surface *surface = buffer->handle;
    if (!surface) return;
    if (!surface->abandoned) {
        ag__release(runtime, surface->wrapper);
        if (surface->reference) runtime->cf_release(surface->reference);
    }
    free(surface);
    *buffer = (ag__buffer){0};
}

ag_status ag__surface_lock(const ag__ane_runtime *runtime, const ag__buffer *buffer, bool writes) {
    const ag__surface *surface = buffer->handle;
    if (!surface || surface->abandoned) return AG_OK;
    int32_t result = runtime->surface_lock(surface->reference, writes ? 0 : LOCK_READ_ONLY, NULL);
    return result == 0 ? AG_OK : AG__FAIL(AG_ERR_DEVICE, "IOSurfaceLock failed with 0x%x", (unsigned)result);
}

void ag__surface_unlock(const ag__ane_runtime *runtime, const ag__buffer *buffer, bool writes) {
    const ag__surface *surface = buffer->handle;
    if (surface && !surface->abandoned)
        runtime->surface_unlock(surface->reference, writes ? 0 : LOCK_READ_ONLY, NULL);
}

ag_status ag__surface_abandon(const ag__buffer *buffer, bool is_output) {
    ag__surface *surface = buffer->handle;
    if (!surface) return AG_OK;
    surface->abandoned = true;
    if (is_output && (surface->is_imported || mmap(buffer->data, surface->size_bytes, PROT_READ | PROT_WRITE,
                                                   MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) == MAP_FAILED))
        return AG__FAIL(AG_ERR_DEVICE, "its outputs cannot be taken back from the engine");
    return AG_OK;
}
