/* A stand-in for Apple's frameworks on Linux. It behaves as public projects saw a Mac behave, and where
 * they disagree it takes the harsher side. Passing against it shows agreement with those reports, not
 * with a Mac. Misuse that would crash or corrupt on a Mac aborts here, with a message.
 *
 * The device's code is compiled unchanged, but with dlopen, dlsym and dlerror renamed to the three
 * functions below, which know Apple's paths. Its nanosleep is renamed too, so that long waits pass at once.
 */
#ifndef STANDIN_H
#define STANDIN_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

void *standin_dlopen(const char *path, int flags);
void *standin_dlsym(void *library, const char *name);
char *standin_dlerror(void);
int   standin_nanosleep(const struct timespec *wait, struct timespec *left);

/* Replaces all settings, as in "macos=27,shuffle,fail_from=20"; settings.def lists them. Also empties
 * the compile cache, and zeroes the counts of events. The first settings are $ANEGRAD_STANDIN. */
void standin_configure(const char *text);

/* One of the counts in counts.def. */
long standin_count(const char *name);

/* Lets a call that hangs go on, and waits until it has done its work. */
void standin_end_hang(void);

/* What an embedder would get from IOSurface and Metal. */
void    *standin_surface_create(size_t size_bytes, void **address);
void     standin_surface_release(void *object);
void    *standin_event_create(void);
void     standin_event_set(void *event, uint64_t value);
uint64_t standin_event_value(void *event);
void     standin_event_release(void *event);

/* What NSTemporaryDirectory() gives. */
const char *standin_folder(void);

#endif
