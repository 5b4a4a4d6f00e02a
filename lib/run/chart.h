/* Line charts over a run's steps, as inline SVG. The page's style sheet gives them their colours. */
#ifndef AG_RUN_CHART_H
#define AG_RUN_CHART_H

#include "base/string.h"
#include "run/metrics.h"

typedef struct ag__chart {
    const char      *label;
    const ag__curve *line;
    const ag__curve *dots; /* a second curve, with its points marked; may be NULL */
    double           steps;
    int              height;
    bool             from_zero;
} ag__chart;

/* The thread must be in the C locale. */
void ag__write_chart(ag__string *page, const ag__chart *chart);

#endif
