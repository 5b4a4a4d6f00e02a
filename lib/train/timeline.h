/* Where a trainer's time goes: totals by kind of task, and the last step as a Chrome trace. */
#ifndef AG_TRAIN_TIMELINE_H
#define AG_TRAIN_TIMELINE_H

#include <anegrad/train.h>

#include "sched/executable.h"

enum { AG__MAX_TIMINGS = 128 };

typedef struct ag__timeline {
    ag_timing totals[AG__MAX_TIMINGS];
    size_t    n_totals;
} ag__timeline;

/* Adds the host's own work since `began` to the executable's events, which have a few places to spare. */
void ag__timeline_note(ag__executable *exe, const char *name, double began);
/* Adds the executable's events to the totals. */
void ag__timeline_add(ag__timeline *timeline, const ag__executable *exe);

#endif
