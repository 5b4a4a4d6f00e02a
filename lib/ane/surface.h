/* Buffers that are IOSurfaces: flat memory that the host and the engine share. */
#ifndef AG_ANE_SURFACE_H
#define AG_ANE_SURFACE_H

#include "ane/runtime.h"
#include "device/device.h"

/* The `handle` of such a buffer. */
typedef struct ag__surface {
    void      *reference;   /* IOSurfaceRef */
    ag__object wrapper;     /* what a request takes */
    size_t     size_bytes;  /* as allocated */
    size_t     int8_pitch;  /* of one that is made for an int8 port; else 0 */
    bool       is_imported; /* the caller made it, and may have it mapped elsewhere */
    bool       abandoned;   /* a call that hung may still use it */
} ag__surface;

ag_status ag__surface_create(const ag__ane_runtime *runtime, size_t size_bytes, ag__buffer *buffer);
/* With an `int8_pitch` it is a picture of that width with 8-bit pixels, as incoai/splash gives an int8 port.
 */
ag_status ag__surface_create_as(const ag__ane_runtime *runtime, size_t size_bytes, size_t int8_pitch,
                                ag__buffer *buffer);
/* Retains the caller's IOSurfaceRef, and leaves its contents alone. */
ag_status ag__surface_import(const ag__ane_runtime *runtime, void *reference, size_t size_bytes,
                             ag__buffer *buffer);
/* These three accept a buffer that is no surface, and leave it alone. */
void      ag__surface_destroy(const ag__ane_runtime *runtime, ag__buffer *buffer);
ag_status ag__surface_lock(const ag__ane_runtime *runtime, const ag__buffer *buffer, bool writes);
void      ag__surface_unlock(const ag__ane_runtime *runtime, const ag__buffer *buffer, bool writes);

/* Leaves the surface to a call that hung: it is never locked or freed again. If the call writes to
 * it, the host gets fresh pages at the same address, which a late result cannot reach. That cannot be
 * done to an imported surface, and is then an error. */
ag_status ag__surface_abandon(const ag__buffer *buffer, bool is_output);

#endif
