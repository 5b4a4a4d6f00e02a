/* Sharing with Metal: the caller's own IOSurfaces as buffers, and shared events around a call. Every build
 * has these. On a device that is not the Neural Engine they give AG_ERR_UNSUPPORTED. */
#ifndef AG_ANE_SHARE_H
#define AG_ANE_SHARE_H

#include "device/device.h"

/* Retains an IOSurfaceRef of at least that size, until ag__buffer_destroy. */
ag_status ag__ane_import_surface(ag_device *device, void *surface, size_t size_bytes, ag__buffer *buffer);

/* Each event is an id<MTLSharedEvent>, or NULL. */
typedef struct ag__ane_events {
    void    *wait, *signal;
    uint64_t wait_value, signal_value;
} ag__ane_events;

/* Fails unless the device is the Neural Engine and the objects are shared events. */
ag_status ag__ane_require_events(ag_device *device, const ag__ane_events *events);

/* Runs a call once the one event has reached its value, signals the other, and returns. The engine does the
 * waiting and signalling where it can, and the host otherwise. A failure signals too, so that the GPU does
 * not wait for ever. With a NULL call it only signals. */
ag_status ag__ane_run_between_events(ag_device *device, ag__call *call, const ag__ane_events *events);

#endif
