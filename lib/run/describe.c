/* What a run tells its caller. */
#include "run/run.h"

#include "base/options.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

double ag__run_elapsed(const ag_run *run) {
    return run->speed.earlier_seconds + ag__awake_seconds() - run->speed.started_at;
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static double median_step_seconds(const ag__run_speed *speed, size_t n_steps) {
    float  sorted[AG__RUN_TIMED_STEPS];
    size_t count = ag__min(n_steps, AG__RUN_TIMED_STEPS);
    if (!count) return NAN;
    memcpy(sorted, speed->step_seconds, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_floats);
    return ((double)sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
}

/* Steps of one size are judged by their median, which a few slow ones do not move. */
static double tokens_per_second(const ag__run_speed *speed, size_t n_steps, double median_seconds) {
    return speed->total_tokens /
           (speed->steps_differ ? speed->total_seconds : (double)n_steps * median_seconds);
}

/* Once there are enough steps to spread them over, validations and saves are counted in. */
static double seconds_left(const ag_run *run, size_t n_steps) {
    const ag__run_state *state  = &run->state;
    double               budget = run->settings.budget_seconds, pace = run->speed.recent_seconds;
    if (n_steps == 0) return NAN;
    if (n_steps > 500) pace = (ag__awake_seconds() - run->speed.started_at) / (double)n_steps;
    bool is_timed = budget > 0 && state->steps < run->settings.trainer.steps && state->step < state->steps;
    return is_timed ? fmax(budget - ag__run_elapsed(run), 0) : (double)(state->steps - state->step) * pace;
}

void ag_run_describe(const ag_run *run, ag_run_info *out) {
    if (!run) return;
    const ag__run_state *state   = &run->state;
    const ag__run_plan  *plan    = &run->plan;
    size_t               n_steps = state->step - run->first_step;
    double               median  = median_step_seconds(&run->speed, n_steps);

    ag_run_info info = {
        .size                = sizeof info,
        .out                 = run->folder.path,
        .has_folder          = ag__run_folder_is_held(&run->folder),
        .estimate            = &plan->estimate,
        .data                = run->dataset ? &run->data : NULL,
        .seq                 = run->settings.trainer.seq,
        .step_windows        = run->settings.step_windows,
        .fits                = plan->fits,
        .memory_bytes        = plan->memory_bytes,
        .memory_limit_bytes  = plan->memory_limit_bytes,
        .checkpoint_bytes    = plan->checkpoint_bytes,
        .model_bytes         = plan->model_bytes,
        .disk_bytes          = plan->disk_bytes,
        .step_flops          = plan->window_flops * (double)run->settings.step_windows,
        .step                = state->step,
        .steps               = state->steps,
        .skipped_steps       = run->metrics.n_skipped,
        .first_step          = run->first_step,
        .checkpoint_step     = run->saves.checkpoint_step,
        .model_step          = run->saves.model_step,
        .best_step           = state->best_step,
        .checkpoint          = run->saves.checkpoint_step ? run->saves.checkpoint.text : NULL,
        .seconds             = ag__run_elapsed(run),
        .seconds_left        = seconds_left(run, n_steps),
        .step_seconds        = median,
        .tokens_per_s        = tokens_per_second(&run->speed, n_steps, median),
        .peak_memory_bytes   = ag__peak_memory(),
        .loss                = state->loss,
        .smooth_loss         = state->smooth_loss,
        .sample_val_loss     = run->metrics.val_loss.latest,
        .best_val_loss       = state->best_loss,
        .val_loss            = run->val_loss,
        .val_tokens          = run->val_tokens,
        .learning_rate       = run->metrics.learning_rate.latest,
        .preference_accuracy = run->preference_accuracy,
    };
    info.initial_val_loss = run->metrics.has_initial_loss ? run->metrics.initial_loss : NAN;
    if (!run->metrics.val_loss.count) info.sample_val_loss = NAN;
    if (!run->metrics.learning_rate.count) info.learning_rate = NAN;
    ag__result_write(out, &info, sizeof info);
}

size_t ag_run_read_curve(const ag_run *run, const char *name, double *steps, double *values,
                         size_t capacity) {
    if (!run || !name) return 0;
    const ag__curve *curve = strcmp(name, "loss") == 0       ? &run->metrics.loss
                             : strcmp(name, "val_loss") == 0 ? &run->metrics.val_loss
                             : strcmp(name, "lr") == 0       ? &run->metrics.learning_rate
                                                             : NULL;
    for (size_t i = 0; curve && i < ag__min(curve->count, capacity); i++) {
        if (steps) steps[i] = curve->points[i].step;
        if (values) values[i] = curve->points[i].value;
    }
    return curve ? curve->count : 0;
}

const char *ag_format_figure(double value, const char *unit, char *text, size_t capacity) {
    static const struct {
        const char *name;
        ag__short_text (*format)(double value);
    } units[] = {{"count", ag__count_text},
                 {"bytes", ag__bytes_text},
                 {"seconds", ag__duration_text},
                 {"loss", ag__loss_text}};

    ag__short_text figure = ag__number_text(value);
    for (size_t i = 0; unit && i < AG__COUNT(units); i++)
        if (strcmp(unit, units[i].name) == 0) figure = units[i].format(value);
    if (text) snprintf(text, capacity, "%s", isfinite(value) ? figure.text : "-");
    return text;
}
