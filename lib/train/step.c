/* One update. Gradients are summed over targets, times the loss scale, and divided by both at the end: so
 * every target weighs the same, however the windows are cut into micro-batches or shared out among
 * ranks. */
#include "base/clock.h"
#include "base/options.h"
#include "inference/feeds.h"
#include "model/tokens.h"
#include "train/trainer.h"

#include <math.h>

/* In fp16 the loss scale keeps the largest gradient that leaves the device between these two. The scale
 * itself bounds the logits' gradient, so it has to fit as well. */
#define LOW_PEAK 256.0
#define HIGH_PEAK 16384.0
#define MIN_LOSS_SCALE 0x1p-12
#define MAX_LOSS_SCALE 16384.0

enum { CALM_STEPS = 100, MAX_SKIPPED_IN_A_ROW = 10 };

typedef struct step {
    ag_trainer    *trainer;
    size_t         n_windows, n_targets, n_runs, run;
    const int32_t *tokens, *targets;
    double         loss_scale;
    bool           has_lowered_scale;
    /* Of the last attempt: */
    double    loss_sum, norm; /* the norm of the scaled sums */
    float     gradient_peak;
    ag__range range;
} step;

static int between_tasks(void *user, double fraction) {
    const step               *s       = user;
    const ag_trainer_options *options = &s->trainer->options;
    if (s->trainer->group && s->run + 1 == s->n_runs)
        ag__process_group_start_sums(s->trainer->group, s->trainer->exe);
    return options->progress &&
           options->progress(options->progress_user, ((double)s->run + fraction) / (double)s->n_runs);
}

/* Runs all micro-batches, or stops at the first whose activations overflow. */
static ag_status run_windows(step *s) {
    ag__executable *exe   = s->trainer->exe;
    size_t          batch = exe->spec.batch, seq = exe->spec.seq;
    AG__TRY(ag__executable_begin(exe, s->n_runs));
    *(float *)exe->bound.feeds[AG__LOSS_SCALE] = (float)s->loss_scale;
    s->loss_sum = s->gradient_peak = 0;
    s->range                       = AG__IN_RANGE;
    for (s->run = 0; s->run < s->n_runs && s->range == AG__IN_RANGE; s->run++) {
        size_t first = s->run * batch;
        ag__feed_sequences(exe, ag__min(batch, s->n_windows - first), seq, 0, s->tokens + first * seq,
                           s->targets + first * seq);
        ag__launch run = {.adds = s->run > 0, .progress = between_tasks, .user = s};
        AG__TRY(ag__executable_run(exe, &run));
        const float *losses = exe->bound.feeds[AG__LOSSES];
        for (size_t i = 0; i < exe->bound.plan->feed_size[AG__LOSSES]; i++)
            s->loss_sum += losses[i];
        s->range = ag__executable_check_range(exe, &s->gradient_peak);
    }
    return ag__executable_finish(exe);
}

/* Makes one rank's attempt that of all, so that each then takes the same decisions. A rank that has failed
 * still goes through the sums, which the others have begun. */
static ag_status share_attempt(step *s, ag_status own) {
    ag__process_group *group    = s->trainer->group;
    const ag_exchange *exchange = &group->exchange;
    double             began    = ag__now();
    AG__TRY(ag__process_group_finish_sums(group, s->n_windows > 0));
    AG__TRY(ag_exchange_agree(exchange, own));
    AG__TRY(exchange->combine(exchange->user, &s->loss_sum, 1, AG_SUM));
    if (s->trainer->exe->spec.traits.needs_scaling) {
        double worst[] = {s->range, s->gradient_peak};
        AG__TRY(exchange->combine(exchange->user, worst, AG__COUNT(worst), AG_MAX));
        AG__TRY(ag__process_group_share_shifts(group, s->trainer->exe->range_shifts));
        if (worst[0] == AG__OUT_OF_RANGE) /* for the message, which says where */
            ag_exchange_agree(exchange, s->range == AG__OUT_OF_RANGE ? AG_ERR_DIVERGED : AG_OK);
        s->range         = (ag__range)worst[0];
        s->gradient_peak = (float)worst[1];
    }
    ag__timeline_note(s->trainer->exe, "exchange", began);
    return AG_OK;
}

static ag_status attempt(step *s) {
    ag__executable    *exe    = s->trainer->exe;
    ag__process_group *group  = s->trainer->group;
    ag_status          status = run_windows(s);
    AG__TRY(group ? share_attempt(s, status) : status);

    double began = ag__now();
    if (s->range != AG__IN_RANGE) s->loss_sum = NAN;
    s->norm = s->range == AG__IN_RANGE ? ag__optimizer_measure(s->trainer->optimizer) : NAN;
    ag__timeline_note(exe, "gradient_norm", began);
    /* Processors of different kinds round the norm differently. */
    return group ? group->exchange.broadcast(group->exchange.user, &s->norm, sizeof s->norm, 0) : AG_OK;
}

/* The scale that the last attempt's gradients had room for. */
static double roomier_scale(const step *s) {
    if (s->has_lowered_scale || !(s->gradient_peak > 0 && s->gradient_peak < LOW_PEAK)) return s->loss_scale;
    return fmin(MAX_LOSS_SCALE, ldexp(s->loss_scale, ilogb(8 * LOW_PEAK / s->gradient_peak)));
}

/* Whether to go through the windows again. An overflow costs time, and never a step. */
static bool rescale(step *s) {
    if (s->range == AG__RESCALED) return true;
    if (!s->trainer->exe->spec.traits.needs_scaling || !isfinite(s->loss_sum)) return false;
    double before = s->loss_scale;
    if (isfinite(s->norm) && s->gradient_peak <= HIGH_PEAK) {
        if (s->trainer->progress.updates == 0) s->loss_scale = roomier_scale(s);
    } else if (s->loss_scale > MIN_LOSS_SCALE) {
        s->loss_scale /= 4;
        s->has_lowered_scale = true;
    } else {
        s->norm = INFINITY;
    }
    return s->loss_scale != before;
}

/* Keeps the scales of a step that succeeded. */
static void keep_scales(const step *s) {
    ag_trainer   *trainer  = s->trainer;
    ag__progress *progress = &trainer->progress;
    if (!trainer->exe->spec.traits.needs_scaling) return;
    double next              = progress->steps_at_scale >= CALM_STEPS ? roomier_scale(s) : s->loss_scale;
    progress->steps_at_scale = next == progress->loss_scale ? progress->steps_at_scale + 1 : 0;
    progress->loss_scale     = next;
    for (size_t i = 0; i < trainer->model->graph->n_nodes; i++)
        trainer->model->graph->nodes[i].range_shift = trainer->exe->range_shifts[i];

    const ag__param *lost = trainer->has_noted_underflow ? NULL : ag__optimizer_find_zero(trainer->optimizer);
    if (!lost) return;
    ag__notice(&trainer->model->device->log, "the gradient of %s is all zero: it may be too small for fp16",
               lost->name);
    trainer->has_noted_underflow = true;
}

/* Linear warm-up, then a cosine down to a tenth. `index` counts from 0. */
static double learning_rate(const ag_trainer_options *options, uint64_t index) {
    double at = (double)index, warmup = (double)options->warmup;
    if (at < warmup) return options->learning_rate * (at + 1) / warmup;
    double progress = fmin(1, (at - warmup) / fmax(1, (double)options->steps - warmup));
    return options->learning_rate * (0.1 + 0.45 * (1 + cos(3.14159265358979323846 * progress)));
}

static ag_status update(const step *s, const ag_step_result *result, double gradient_scale) {
    ag_trainer *trainer = s->trainer;
    double      began = ag__now(), clip = trainer->options.clip;
    if (clip > 0) gradient_scale *= fmin(1, clip / (result->gradient_norm + 1e-6));
    AG__TRY(ag__optimizer_update(trainer->optimizer, &trainer->options, trainer->progress.updates + 1,
                                 result->learning_rate, gradient_scale));
    ag__timeline_note(trainer->exe, "adamw", began);
    trainer->progress.updates++;
    keep_scales(s);
    return AG_OK;
}

static ag_status count_targets(step *s) {
    const ag_trainer  *trainer  = s->trainer;
    const ag_exchange *exchange = trainer->group ? &trainer->group->exchange : NULL;
    ag_status          status   = s->n_windows && (!s->tokens || !s->targets)
                                      ? AG__FAIL(AG_ERR_INVALID, "ag_trainer_step: an argument is NULL")
                                      : ag__check_tokens(trainer->model, s->tokens, s->targets,
                                                         s->n_windows * trainer->exe->spec.seq, &s->n_targets);
    AG__TRY(ag_exchange_agree(exchange, status));
    double n_targets = (double)s->n_targets;
    if (exchange) AG__TRY(exchange->combine(exchange->user, &n_targets, 1, AG_SUM));
    s->n_targets = (size_t)n_targets;
    return s->n_targets ? AG_OK : AG__FAIL(AG_ERR_INVALID, "the step has no target to train on");
}

ag_status ag_trainer_step(ag_trainer *trainer, size_t n_windows, const int32_t *tokens,
                          const int32_t *targets, ag_step_result *out) {
    if (!trainer) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_step: an argument is NULL");
    double          began = ag__now();
    ag__executable *exe   = trainer->exe;
    step s       = {trainer, n_windows, .n_runs = ag__ceil_div(n_windows, exe->spec.batch), .tokens = tokens,
                    .targets = targets};
    s.loss_scale = exe->spec.traits.needs_scaling ? trainer->progress.loss_scale : 1;
    AG__TRY(count_targets(&s));

    trainer->gradient_scale = 0;
    memset(exe->range_shifts, 0, trainer->model->graph->n_nodes * sizeof *exe->range_shifts);
    do {
        AG__TRY(attempt(&s));
    } while (rescale(&s));

    double         gradient_scale = 1 / ((double)s.n_targets * s.loss_scale);
    ag_step_result result         = {
                .size          = sizeof result,
                .step          = trainer->progress.steps + 1,
                .n_targets     = s.n_targets,
                .skipped       = !isfinite(s.norm) || !isfinite(s.loss_sum),
                .loss          = s.loss_sum / (double)s.n_targets,
                .gradient_norm = s.norm * gradient_scale,
                .learning_rate = learning_rate(&trainer->options, trainer->progress.steps),
                .loss_scale    = s.loss_scale,
                .flops         = exe->bound.plan->flops * (double)s.n_runs,
    };
    if (!result.skipped) AG__TRY(update(&s, &result, gradient_scale));
    if (s.range == AG__OUT_OF_RANGE) ag__notice(&trainer->model->device->log, "%s", ag_last_error());
    trainer->gradient_scale            = gradient_scale;
    trainer->progress.steps            = result.step;
    trainer->progress.skipped_in_a_row = result.skipped ? trainer->progress.skipped_in_a_row + 1 : 0;
    ag__timeline_add(&trainer->timeline, exe);
    result.seconds = ag__now() - began;
    ag__result_write(out, &result, sizeof result);
    if (trainer->progress.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW) return AG_OK;
    return AG__FAIL(AG_ERR_DIVERGED, "the %s has not been finite for %d steps in a row",
                    isfinite(s.loss_sum) ? "gradient" : "loss", MAX_SKIPPED_IN_A_ROW);
}
