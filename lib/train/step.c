/* The training step: a backward pass over any number of batches, then one update. The gradient is divided by
 * the number of targets only at the end, so every target weighs the same, however the examples are cut into
 * passes or shared out among ranks. */
#include "base/clock.h"
#include "base/options.h"
#include "train/trainer.h"

#include <math.h>

enum { MAX_SKIPPED_IN_A_ROW = 10 };

/* Linear warm-up, then a cosine down to a tenth, unless the caller has set the rate. */
static double learning_rate(const ag_trainer *trainer) {
    const ag_trainer_options *options = &trainer->options;
    double                    at = (double)trainer->progress.steps, warmup = (double)options->warmup;
    if (trainer->has_fixed_rate) return trainer->fixed_rate;
    if (at < warmup) return options->learning_rate * (at + 1) / warmup;
    double progress = fmin(1, (at - warmup) / fmax(1, (double)options->steps - warmup));
    return options->learning_rate * (0.1 + 0.45 * (1 + cos(3.14159265358979323846 * progress)));
}

ag_status ag_trainer_set_learning_rate(ag_trainer *trainer, double rate) {
    if (!trainer || !isfinite(rate)) return AG__FAIL(AG_ERR_INVALID, "the learning rate must be finite");
    trainer->has_fixed_rate = rate >= 0;
    trainer->fixed_rate     = rate;
    return AG_OK;
}

/* What turns the parameters' sums into the loss's gradient. */
static double gradient_scale(const ag__pending *p, double divisor) {
    return p->weight_scale / (divisor * p->loss_scale);
}

/* ---- Gathering examples ---- */

/* How far the pending update had got, so that a call that fails can leave it as it was. */
typedef struct mark {
    size_t n_examples;
    double divisor, time;
} mark;

static mark mark_of(const ag_trainer *trainer) {
    return (mark){trainer->pending.examples.list.count, trainer->pending.divisor, ag__now()};
}

static ag_status undo(ag_trainer *trainer, mark before, ag_status status) {
    ag__pending *p = &trainer->pending;
    ag__examples_truncate(&p->examples, before.n_examples);
    p->divisor = before.divisor;
    if (p->n_run > before.n_examples) p->n_run = 0;
    return status;
}

static ag_status check_adapter(const ag_trainer *trainer) {
    if (!trainer->model->graph->lora.is_off) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID,
                    "the adapter is switched off, so it cannot be trained: see ag_model_use_adapter");
}

ag_status ag_trainer_backward(ag_trainer *trainer, const ag_batch *batch) {
    if (!trainer) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_backward: the trainer is NULL");
    ag__pending *p      = &trainer->pending;
    mark         before = mark_of(trainer);
    AG__TRY(check_adapter(trainer));
    AG__TRY(ag__examples_add_batch(&p->examples, trainer->model->graph, batch, &p->divisor));
    trainer->gradient_scale = 0;
    ag_status status        = ag__pending_run(trainer, false);
    if (status != AG_OK) return undo(trainer, before, status);
    if (p->n_passes && p->divisor > 0) trainer->gradient_scale = gradient_scale(p, p->divisor);
    p->seconds += ag__now() - before.time;
    return AG_OK;
}

/* ---- The update ---- */

enum { DIVISOR, N_TARGETS, N_TOKENS, N_TOTALS };

/* Collective. `own` is this rank's status so far. */
static ag_status add_up(const ag_trainer *trainer, ag_status own, double totals[N_TOTALS]) {
    const ag_exchange  *exchange = trainer->group ? &trainer->group->exchange : NULL;
    const ag__examples *examples = &trainer->pending.examples;
    AG__TRY(ag_exchange_agree(exchange, own == AG_OK ? check_adapter(trainer) : own));
    totals[DIVISOR] = trainer->pending.divisor;
    for (size_t i = 0; i < examples->list.count; i++) {
        totals[N_TARGETS] += (double)examples->list.items[i].n_targets;
        totals[N_TOKENS] += (double)examples->list.items[i].length;
    }
    if (exchange) AG__TRY(exchange->combine(exchange->user, totals, N_TOTALS, AG_SUM));
    return totals[N_TARGETS] > 0 ? AG_OK : AG__FAIL(AG_ERR_INVALID, "the step has no target to train on");
}

static ag_status apply(ag_trainer *trainer, const ag_step_result *result, double scale) {
    double began = ag__now(), clip = trainer->options.clip;
    if (clip > 0) scale *= fmin(1, clip / (result->gradient_norm + 1e-6));
    ag__update update = {&trainer->options, trainer->progress.updates + 1, result->learning_rate, scale};
    AG__TRY(ag__optimizer_update(trainer->optimizer, &update));
    ag__timeline_note(trainer->exe, AG__UPDATE_NAME, began);
    trainer->progress.updates++;
    ag__pending_keep_scales(trainer);
    return AG_OK;
}

static ag_status finish_step(ag_trainer *trainer, ag_status own, ag_step_result *result) {
    ag__pending *p                = &trainer->pending;
    double       totals[N_TOTALS] = {0};
    AG__TRY(add_up(trainer, own, totals));
    trainer->gradient_scale = 0;
    AG__TRY(ag__pending_run(trainer, true));
    p->n_run = 0; /* the gradients may now be all ranks', so a second try must start again */

    double scale = gradient_scale(p, totals[DIVISOR]);
    *result      = (ag_step_result){
             .size          = sizeof *result,
             .step          = trainer->progress.steps + 1,
             .n_targets     = (size_t)totals[N_TARGETS],
             .skipped       = !isfinite(p->norm) || !isfinite(p->loss_sum),
             .loss          = p->loss_sum / totals[DIVISOR],
             .gradient_norm = p->norm * scale,
             .learning_rate = learning_rate(trainer),
             .loss_scale    = p->loss_scale,
             .flops         = p->flops,
             .n_tokens      = (size_t)totals[N_TOKENS],
    };
    if (p->range == AG__OUT_OF_RANGE) ag__notice(&trainer->model->device->log, "%s", ag_last_error());
    /* All ranks have the same weights, and so the same status. */
    AG__TRY(result->skipped ? ag__model_check_weights(trainer->model) : apply(trainer, result, scale));
    trainer->gradient_scale = scale;
    return AG_OK;
}

static ag_status update(ag_trainer *trainer, mark before, ag_status own, ag_step_result *out) {
    ag__pending   *p = &trainer->pending;
    ag_step_result result;
    ag_status      status = finish_step(trainer, own, &result);
    if (status != AG_OK) return undo(trainer, before, status);

    trainer->progress.steps            = result.step;
    trainer->progress.skipped_in_a_row = result.skipped ? trainer->progress.skipped_in_a_row + 1 : 0;
    ag__timeline_add(&trainer->timeline, trainer->exe);
    ag__examples_truncate(&p->examples, 0);
    result.seconds = p->seconds + ag__now() - before.time;
    p->divisor = p->seconds = 0;
    ag__result_write(out, &result, sizeof result);
    if (trainer->progress.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW) return AG_OK;
    return AG__FAIL(AG_ERR_DIVERGED, "the %s has not been finite for %d steps in a row",
                    isfinite(result.loss) ? "gradient" : "loss", MAX_SKIPPED_IN_A_ROW);
}

ag_status ag_trainer_update(ag_trainer *trainer, ag_step_result *result) {
    if (!trainer) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_update: the trainer is NULL");
    return update(trainer, mark_of(trainer), AG_OK, result);
}

/* The passes run inside the update, so that the sums over the ranks can overlap the last one. */
ag_status ag_trainer_step(ag_trainer *trainer, size_t n_windows, const int32_t *tokens,
                          const int32_t *targets, ag_step_result *result) {
    if (!trainer) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_step: an argument is NULL");
    mark      before = mark_of(trainer);
    ag_status own =
        n_windows && (!tokens || !targets)
            ? AG__FAIL(AG_ERR_INVALID, "ag_trainer_step: an argument is NULL")
            : ag__examples_add_rows(&trainer->pending.examples, trainer->model->graph, n_windows,
                                    trainer->options.seq, tokens, targets, &trainer->pending.divisor);
    return update(trainer, before, own, result);
}
