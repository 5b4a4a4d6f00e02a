/* A stand-in for Apple's frameworks on Linux. It behaves as public projects saw a Mac behave, and where
 * they disagree it takes the harsher side. Passing against it shows agreement with those reports, not
 * with a Mac. Misuse that would crash or corrupt on a Mac aborts here, with a message.
 *
 * The device's code is compiled unchanged, but with dlopen, dlsym and dlerror renamed to the three
 * functions below, which know Apple's paths. */
#ifndef STANDIN_H
#define STANDIN_H

void *standin_dlopen(const char *path, int flags);
void *standin_dlsym(void *library, const char *name);
char *standin_dlerror(void);

/* Replaces all settings, as in "macos=27,shuffle,fail_from=20"; settings.def lists them. Also empties
 * the compile cache, and zeroes the counts of events. The first settings are $ANEGRAD_STANDIN. */
void standin_configure(const char *text);

/* One of the counts in counts.def. */
long standin_count(const char *name);

/* Lets a call that hangs go on, and waits until it has done its work. */
void standin_end_hang(void);

/* What NSTemporaryDirectory() gives. */
const char *standin_folder(void);

#endif
