/* Runs the pending examples forward and backward, again and again in fp16 until the scales suit them. So an
 * overflow costs time, and never a step. */
#include "base/clock.h"
#include "train/trainer.h"

#include <math.h>

/* In fp16 the loss scale keeps the largest gradient that leaves the device between these two. The scale
 * itself bounds the logits' gradient, so it has to fit as well. */
#define LOW_PEAK 256.0
#define HIGH_PEAK 16384.0
#define MIN_LOSS_SCALE 0x1p-12
#define MAX_LOSS_SCALE 16384.0

enum { STEPS_BEFORE_GROWTH = 100 }; /* at one loss scale */

static bool is_scaled(const ag_trainer *trainer) {
    return trainer->model->device->traits.needs_scaling;
}

/* ---- One attempt ---- */

typedef struct attempt {
    ag_trainer *trainer;
    bool        is_final;

    /* The passes that have been fed and have not run yet, and how many of the packer's came before them. */
    size_t        n_fed, n_before;
    ag__plan_spec spec;
} attempt;

static int between_tasks(void *user, double fraction) {
    const attempt            *a       = user;
    const ag_trainer_options *options = &a->trainer->options;
    size_t                    total   = a->trainer->pending.packer.n_passes;
    if (a->trainer->group && a->is_final && a->n_before + a->n_fed == total)
        ag__process_group_start_sums(a->trainer->group, a->trainer->exe);
    return options->progress &&
           options->progress(options->progress_user,
                             ((double)a->n_before + fraction * (double)a->n_fed) / (double)total);
}

static ag_status run_fed_passes(attempt *a) {
    ag__pending    *p      = &a->trainer->pending;
    ag__executable *exe    = a->trainer->exe;
    ag__launch      launch = {
             .adds = p->n_passes > 0, .is_pair = a->n_fed == 2, .progress = between_tasks, .user = a};
    p->n_passes += a->n_fed;
    AG__TRY(ag__executable_run(exe, &launch));
    for (size_t frame = 0; frame < a->n_fed && p->range == AG__IN_RANGE; frame++) {
        AG__TRY(ag__executable_use_frame(exe, frame));
        const float *losses = exe->bound.feeds[AG__LOSSES];
        for (size_t i = 0; i < p->columns[frame].n_selected; i++)
            p->loss_sum += (double)p->columns[frame].weights[i] * losses[i];
        p->range = ag__executable_check_range(exe, &p->gradient_peak);
    }
    a->n_before += a->n_fed;
    a->n_fed = 0;
    return AG_OK;
}

/* On a device that overlaps, a pass waits for the next, and the two run together if they have one plan. */
static ag_status take_next_pass(attempt *a) {
    ag__pending    *p      = &a->trainer->pending;
    ag__packer     *packer = &p->packer;
    ag__executable *exe    = a->trainer->exe;
    AG__TRY(ag__packer_lay_out_next(packer));
    if (a->n_fed && !ag__plan_spec_equal(&a->spec, &packer->spec)) AG__TRY(run_fed_passes(a));
    if (p->range != AG__IN_RANGE) return AG_OK;
    a->spec = packer->spec;
    AG__TRY(a->n_fed ? ag__executable_use_frame(exe, a->n_fed) : ag__executable_select(exe, packer->spec));
    ag__feed_columns(exe, &packer->columns, p->loss_scale / p->weight_scale);
    p->flops += ag__packer_flops(packer, exe);

    ag__columns spare      = p->columns[a->n_fed];
    p->columns[a->n_fed++] = packer->columns;
    packer->columns        = spare;
    bool waits             = a->trainer->model->device->traits.overlaps && a->n_fed < AG__MAX_FRAMES &&
                 packer->n_laid_out < packer->n_passes;
    return waits ? AG_OK : run_fed_passes(a);
}

/* Runs the examples that are new, or stops at the first pass whose activations overflow. */
static ag_status run_examples(attempt *a) {
    ag_trainer  *trainer = a->trainer;
    ag__pending *p       = &trainer->pending;
    if (p->n_run == 0) {
        p->n_passes = 0;
        p->loss_sum = p->flops = p->gradient_peak = 0;
        p->range                                  = AG__IN_RANGE;
        ag__executable_begin(trainer->exe);
    }
    ag__plan_spec limits = ag__trainer_limits(trainer->model, &trainer->options);
    ag_status status = ag__packer_start(&p->packer, trainer->model->runtime, &p->examples, p->n_run, &limits);
    a->n_fed = a->n_before = 0;
    while (status == AG_OK && p->range == AG__IN_RANGE && p->packer.n_laid_out < p->packer.n_passes)
        status = take_next_pass(a);
    /* The gradients are about to be summed over the ranks, even if no pass has run. */
    ag_status updated = ag__runtime_finish_update(trainer->model->runtime);
    p->n_run          = p->examples.list.count;
    ag_status queued  = ag__executable_finish(trainer->exe);
    return status != AG_OK ? status : queued != AG_OK ? queued : updated;
}

/* Makes one rank's attempt that of all, so that each then takes the same decisions. A rank that has failed
 * still goes through the sums, which the others have begun. */
static ag_status share_attempt(ag_trainer *trainer, ag_status own) {
    ag__pending       *p        = &trainer->pending;
    const ag_exchange *exchange = &trainer->group->exchange;
    double             began    = ag__now();
    ag__runtime_gradients_changed(trainer->model->runtime);
    AG__TRY(ag__process_group_finish_sums(trainer->group, p->n_passes > 0));
    AG__TRY(ag_exchange_agree(exchange, own));
    AG__TRY(exchange->combine(exchange->user, &p->loss_sum, 1, AG_SUM));
    if (is_scaled(trainer)) {
        double worst[] = {p->range, p->gradient_peak};
        AG__TRY(exchange->combine(exchange->user, worst, AG__COUNT(worst), AG_MAX));
        AG__TRY(ag__process_group_share_shifts(trainer->group, trainer->exe->range_shifts));
        if (worst[0] == AG__OUT_OF_RANGE) /* for the message, which says where */
            ag_exchange_agree(exchange, p->range == AG__OUT_OF_RANGE ? AG_ERR_DIVERGED : AG_OK);
        p->range         = (ag__range)worst[0];
        p->gradient_peak = (float)worst[1];
    }
    ag__timeline_note(trainer->exe, "exchange", began);
    return AG_OK;
}

static ag_status measure(ag_trainer *trainer) {
    ag__pending *p     = &trainer->pending;
    double       began = ag__now();
    if (p->range != AG__IN_RANGE) p->loss_sum = NAN;
    p->norm = p->range == AG__IN_RANGE ? ag__optimizer_measure(trainer->optimizer) : NAN;
    ag__timeline_note(trainer->exe, "gradient_norm", began);
    if (!trainer->group) return AG_OK;
    /* Processors of different kinds round the norm differently. */
    return trainer->group->exchange.broadcast(trainer->group->exchange.user, &p->norm, sizeof p->norm, 0);
}

/* ---- Scales ---- */

/* The loss scale that would bring the last attempt's largest gradient well above LOW_PEAK. */
static double larger_scale(const ag__pending *p) {
    if (p->has_lowered_scale || !(p->gradient_peak > 0 && p->gradient_peak < LOW_PEAK)) return p->loss_scale;
    return fmin(MAX_LOSS_SCALE, ldexp(p->loss_scale, ilogb(8 * LOW_PEAK / p->gradient_peak)));
}

/* After a measurement: whether the loss scale has changed. */
static bool rescale(ag_trainer *trainer) {
    ag__pending *p      = &trainer->pending;
    double       before = p->loss_scale;
    if (!is_scaled(trainer) || !isfinite(p->loss_sum)) return false;
    if (isfinite(p->norm) && p->gradient_peak <= HIGH_PEAK) {
        if (trainer->progress.updates == 0) p->loss_scale = larger_scale(p);
    } else if (p->loss_scale > MIN_LOSS_SCALE) {
        p->loss_scale /= 4;
        p->has_lowered_scale = true;
    } else {
        p->norm = INFINITY;
    }
    return p->loss_scale != before;
}

/* The power of two at or above the largest weight, on all ranks if the gradients are about to be summed. */
static ag_status choose_weight_scale(ag_trainer *trainer, bool is_final) {
    ag__pending *p       = &trainer->pending;
    double       largest = 0;
    for (size_t i = 0; i < p->examples.tokens.count; i++)
        if (p->examples.tokens.items[i].target != AG_NO_TARGET)
            largest = fmax(largest, fabsf(p->examples.tokens.items[i].weight));
    if (trainer->group && is_final)
        AG__TRY(trainer->group->exchange.combine(trainer->group->exchange.user, &largest, 1, AG_MAX));
    double scale = largest > 0 ? exp2(ceil(log2(largest))) : 1;
    if (scale != p->weight_scale) p->n_run = 0;
    p->weight_scale = scale;
    return AG_OK;
}

static ag_status run_until_in_range(ag_trainer *trainer, bool is_final) {
    ag__pending *p = &trainer->pending;
    attempt      a = {.trainer = trainer, .is_final = is_final};
    if (is_scaled(trainer)) AG__TRY(choose_weight_scale(trainer, is_final));
    for (;; p->n_run = 0) {
        ag_status status = run_examples(&a);
        AG__TRY(trainer->group && is_final ? share_attempt(trainer, status) : status);
        /* Ranks must agree on the loss scale, so among several it waits for the update. */
        bool is_measured = is_final || (is_scaled(trainer) && !trainer->group && p->n_passes > 0);
        if (is_measured) AG__TRY(measure(trainer));
        if (p->range != AG__RESCALED && !(is_measured && rescale(trainer))) return AG_OK;
    }
}

ag_status ag__pending_run(ag_trainer *trainer, bool is_final) {
    ag__pending *p = &trainer->pending;
    if (p->n_run == 0) {
        p->loss_scale        = is_scaled(trainer) ? trainer->progress.loss_scale : 1;
        p->weight_scale      = 1;
        p->has_lowered_scale = false;
        memset(trainer->exe->range_shifts, 0, trainer->model->graph->n_nodes * sizeof(int));
    }
    ag_status status = run_until_in_range(trainer, is_final);
    if (status != AG_OK) p->n_run = 0;
    return status;
}

void ag__pending_keep_scales(ag_trainer *trainer) {
    ag__progress *progress = &trainer->progress;
    if (!is_scaled(trainer)) return;
    double next = progress->steps_at_scale >= STEPS_BEFORE_GROWTH ? larger_scale(&trainer->pending)
                                                                  : trainer->pending.loss_scale;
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
