/* Line charts over a run's steps, as inline SVG. The page's style sheet gives them their colours. */
#ifndef CLI_TRAIN_CHART_H
#define CLI_TRAIN_CHART_H

#include "metrics.h"

typedef struct train_chart {
    const char        *label;
    const train_curve *line;
    const train_curve *dots; /* a second curve, with its points marked; may be NULL */
    double             steps;
    int                height;
    bool               from_zero;
} train_chart;

void train_write_chart(FILE *page, const train_chart *chart);

#endif
