/* Looking at a machine: whether its Neural Engine works, and how fast a device is. */
#ifndef ANEGRAD_DIAGNOSE_H
#define ANEGRAD_DIAGNOSE_H

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One row of a report. A section's rows come together. Which rows there are may change with a release. */
typedef struct ag_reading {
    size_t      size;
    const char *section, *name;
    double      value; /* NaN if the row has no number */
    const char *unit;  /* of the value, or NULL */
    const char *text;  /* or NULL */
    size_t      failed;
} ag_reading;

/* Called on the caller's thread as each row becomes known. The row is valid until it returns. */
typedef void (*ag_reading_fn)(void *user, const ag_reading *reading);

/* Reports the chip, macOS, the framework's methods, each built-in kernel's error against the CPU, and
 * probes of disputed rules. The options' `name`, `precision` and `chip` are ignored. An absent or broken
 * Neural Engine is a finding, not a failure. */
AG_API ag_status ag_doctor(const ag_device_options *options, ag_reading_fn report, void *user);

/* Describes a program that Apple's compiler has made: a .hwx file, or a folder such as an E5 bundle. It works
 * on any machine. */
AG_API ag_status ag_doctor_bundle(const char *path, ag_reading_fn report, void *user);

/* Measures a device, spending about `seconds` on each timed figure; 0 takes 0.2. On the Neural Engine, the
 * text of a timed row is the cost model's estimate. */
AG_API ag_status ag_device_bench(ag_device *device, double seconds, ag_reading_fn report, void *user);

#ifdef __cplusplus
}
#endif
#endif
