/* Sending the rows of a report to the caller. */
#ifndef AG_BASE_REPORT_H
#define AG_BASE_REPORT_H

#include <anegrad/diagnose.h>

#include <math.h>
#include <stdbool.h>

typedef struct ag__report {
    ag_reading_fn write;
    void         *user;
    const char   *section;
} ag__report;

static inline void ag__report_number(const ag__report *report, const char *name, double value,
                                     const char *unit, const char *text) {
    report->write(report->user,
                  &(ag_reading){sizeof(ag_reading), report->section, name, value, unit, text, 0});
}

static inline void ag__report_text(const ag__report *report, const char *name, const char *text,
                                   bool failed) {
    report->write(report->user,
                  &(ag_reading){sizeof(ag_reading), report->section, name, NAN, NULL, text, failed});
}

#endif
