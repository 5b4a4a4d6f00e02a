/* A run's history: metrics.jsonl on disk, and a summary of fixed size for the caller and the report. */
#ifndef AG_RUN_METRICS_H
#define AG_RUN_METRICS_H

#include <anegrad/train.h>

#include "run/folder.h"

enum { AG__CURVE_POINTS = 512, AG__KEPT_SAMPLES = 4, AG__KEPT_TIMINGS = 48, AG__KEPT_ANSWERS = 3 };

typedef struct ag__curve_point {
    double step, value; /* means of `weight` entries */
    size_t weight;
} ag__curve_point;

/* When it is full, neighbouring points merge. Zeroed is empty. */
typedef struct ag__curve {
    ag__curve_point points[AG__CURVE_POINTS];
    size_t          count;
    unsigned        n_halvings;
    double          latest;
} ag__curve;

/* Widens [*low, *high] to hold the curve's values. */
void ag__curve_range(const ag__curve *curve, double *low, double *high);

typedef struct ag__sample_text {
    size_t step;
    char  *prompt, *text;
} ag__sample_text;

/* Zeroed is none. `before` and `after` may be NULL. */
typedef struct ag__answer {
    char *prompt, *expected, *before, *after;
} ag__answer;

typedef struct ag__task_timing {
    char   name[48], lane[16];
    double calls, milliseconds; /* in one step */
} ag__task_timing;

typedef struct ag__metrics {
    int      descriptor; /* -1 keeps the summary alone */
    ag__path path;
    size_t   kept_bytes; /* of the file as it was opened */
    bool     has_failed; /* to write a line */

    ag__curve       loss, val_loss, learning_rate;
    size_t          n_skipped;
    ag__sample_text samples[AG__KEPT_SAMPLES]; /* the first and the latest, oldest first */
    size_t          n_samples;
    ag__task_timing timings[AG__KEPT_TIMINGS]; /* slowest first */
    size_t          n_timings;

    ag__answer answers[AG__KEPT_ANSWERS];
    bool       has_initial_loss;
    double     initial_loss;
} ag__metrics;

/* Where a checkpoint stands in the file. */
typedef struct ag__metrics_mark {
    size_t step, size_bytes;
    double best_loss;
} ag__metrics_mark;

/* Reads the file back into the summary, as far as the mark. *has_later_best tells whether a validation after
 * the mark has replaced the best model. */
ag_status ag__metrics_open(ag__metrics *metrics, const char *path, ag__metrics_mark mark,
                           bool *has_later_best);
/* Cuts off what follows the mark: the lines of steps that were lost, and will be taken again. */
ag_status ag__metrics_cut(ag__metrics *metrics);
void      ag__metrics_close(ag__metrics *metrics);
/* Puts the lines on the disk, and returns their size. A file that was deleted is written again. */
size_t ag__metrics_sync(ag__metrics *metrics);

/* Each adds one whole line, or none. A line that cannot be written is no reason to stop a run. */
void ag__metrics_add_step(ag__metrics *metrics, const ag_step_result *result, double elapsed_seconds);
void ag__metrics_add_sample(ag__metrics *metrics, size_t step, const char *prompt, const char *text);
/* An answer at step 0 is the one from before training. */
void ag__metrics_add_answer(ag__metrics *metrics, size_t step, size_t index, const char *prompt,
                            const char *expected, const char *answer);
void ag__metrics_add_timings(ag__metrics *metrics, size_t step, const ag_trainer *trainer,
                             size_t n_timed_steps);

typedef enum ag__validation_kind {
    AG__VALIDATION,
    AG__BEST_VALIDATION,
    AG__INITIAL_VALIDATION,
    AG__FINAL_VALIDATION
} ag__validation_kind;

typedef struct ag__run_score {
    double loss;
    double preference_accuracy; /* NaN unless the run is DPO */
    size_t n_tokens;
} ag__run_score;

/* Fails if the line could not be written. */
ag_status ag__metrics_add_validation(ag__metrics *metrics, size_t step, const ag__run_score *score,
                                     ag__validation_kind kind);

#endif
