/* A run's history: metrics.jsonl on disk, and a summary of fixed size for the view and the report. */
#ifndef CLI_TRAIN_METRICS_H
#define CLI_TRAIN_METRICS_H

#include "../cli.h"

enum { TRAIN_CURVE_POINTS = 512, TRAIN_KEPT_SAMPLES = 4, TRAIN_KEPT_TIMINGS = 48 };

typedef struct train_point {
    double step, value; /* means of `weight` entries */
    size_t weight;
} train_point;

/* When it is full, neighbouring points merge. Zeroed is empty. */
typedef struct train_curve {
    train_point points[TRAIN_CURVE_POINTS];
    size_t      count;
    unsigned    n_halvings;
} train_curve;

/* Widens [*low, *high] to hold the curve's values. */
void train_curve_range(const train_curve *curve, double *low, double *high);

typedef struct train_sample_text {
    size_t step;
    char  *prompt, *text;
} train_sample_text;

typedef struct train_timing {
    char   name[48], lane[16];
    double calls, milliseconds; /* in one step */
} train_timing;

typedef struct train_metrics {
    FILE             *file; /* NULL keeps the summary alone */
    train_curve       loss, val_loss, learning_rate;
    size_t            n_skipped;
    train_sample_text samples[TRAIN_KEPT_SAMPLES]; /* the first and the latest, oldest first */
    size_t            n_samples;
    train_timing      timings[TRAIN_KEPT_TIMINGS]; /* slowest first */
    size_t            n_timings;
} train_metrics;

/* Reads the file back into the summary as far as a save, at which it had `saved_bytes`, and cuts off the
 * rest: the lines of steps that were lost and will be taken again. */
int  train_metrics_open(train_metrics *metrics, const char *path, size_t saved_step, size_t saved_bytes);
void train_metrics_close(train_metrics *metrics);
/* Puts the lines on the disk and returns their size. */
size_t train_metrics_sync(train_metrics *metrics);

/* Each adds one line. */
void train_metrics_step(train_metrics *metrics, const ag_step_result *result, double elapsed_seconds);
void train_metrics_validation(train_metrics *metrics, size_t step, double loss, size_t n_tokens,
                              bool is_final);
void train_metrics_sample(train_metrics *metrics, size_t step, const char *prompt, const char *text);
void train_metrics_timings(train_metrics *metrics, size_t step, const ag_trainer *trainer,
                           size_t n_timed_steps);

#endif
