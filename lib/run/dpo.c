#include "run/dpo.h"

#include "base/options.h"
#include "inference/forward.h"
#include "text/data/dataset.h"

#include <math.h>
#include <stdlib.h>

#define DEFAULT_BETA 0.1

/* ---- Whether a run is DPO ---- */

static ag_status check_data(const ag_run *run) {
    const ag_dataset *data = run->dataset;
    if (data->n_paired_examples == 0)
        return AG__FAIL(AG_ERR_INVALID, "DPO needs preference pairs: rows with \"chosen\" and \"rejected\"");
    if (data->n_paired_examples < run->data.n_examples || data->parts[AG__TEXT_PART].count > 0)
        return AG__FAIL(AG_ERR_INVALID,
                        "the data mixes %zu preference pairs with other data, and DPO takes only pairs; "
                        "--objective sft trains on all of it, with each pair's chosen reply",
                        data->n_paired_examples);
    if (data->n_rejected_cut > 0)
        ag__notice(&run->log, "cut the rejected reply of %zu pair%s short; --seq %zu fits them all",
                   AG__COUNTED(data->n_rejected_cut),
                   ag__max(data->longest_rejected, run->data.longest_example));
    return AG_OK;
}

ag_status ag__dpo_choose(ag_run *run, const ag_run_options *options) {
    enum { SFT, DPO };
    static const char *const objectives[] = {"sft", "dpo", NULL};
    int                      objective    = run->data.n_pairs > 0 ? DPO : SFT;
    AG__TRY(ag__options_choice("objective", options->objective, objectives, &objective));
    if (!(options->dpo_beta >= 0 && isfinite(options->dpo_beta)))
        return AG__FAIL(AG_ERR_INVALID, "--dpo-beta must be finite and above 0");
    if (objective == SFT) {
        if (options->dpo_beta > 0)
            return AG__FAIL(AG_ERR_INVALID,
                            "--dpo-beta is for DPO on preference pairs, and this run is not that");
        if (run->data.n_pairs > 0)
            ag__notice(&run->log,
                       "training on the chosen reply of each preference pair; the rejected one is unused");
        return AG_OK;
    }
    if (!run->model->graph->lora.rank)
        return AG__FAIL(
            AG_ERR_INVALID,
            "preference pairs are trained by DPO, which compares an adapter with its base model: give "
            "--lora-rank, or --objective sft to train on the chosen replies alone");
    if (run->dataset) AG__TRY(check_data(run));
    run->settings.dpo_beta = options->dpo_beta > 0 ? options->dpo_beta : DEFAULT_BETA;
    ag__notice(&run->log, "training by DPO with beta %s; the reference is the model with its adapter off",
               ag__number_text(run->settings.dpo_beta).text);
    return AG_OK;
}

/* ---- Margins ---- */

/* Row 2i is pair i with its chosen reply, and row 2i + 1 the same with its rejected one. */
typedef struct pairs {
    size_t   count, seq;
    int32_t *tokens, *targets; /* [2 count][seq] */
    float   *values;           /* [2 count][seq]: each target's loss, and later its weight */
    size_t  *lengths;          /* [2 count] */
    double  *margins;          /* [count] */
} pairs;

static ag_status allocate(pairs *p, size_t capacity, size_t seq) {
    size_t n_rows = 2 * ag__max(capacity, 1);
    *p            = (pairs){.seq     = seq,
                            .tokens  = calloc(n_rows * seq, sizeof *p->tokens),
                            .targets = calloc(n_rows * seq, sizeof *p->targets),
                            .values  = calloc(n_rows * seq, sizeof *p->values),
                            .lengths = calloc(n_rows, sizeof *p->lengths),
                            .margins = calloc(n_rows / 2, sizeof *p->margins)};
    return p->tokens && p->targets && p->values && p->lengths && p->margins ? AG_OK : AG__NO_MEMORY();
}

static void release(pairs *p) {
    free(p->tokens);
    free(p->targets);
    free(p->values);
    free(p->lengths);
    free(p->margins);
}

static ag_status add_pair(const ag_run *run, pairs *p, uint64_t window, bool is_held_out) {
    const ag_dataset *data = run->dataset;
    size_t            seq = p->seq, at = 2 * p->count * seq;
    int32_t          *tokens = p->tokens + at, *targets = p->targets + at;
    p->margins[p->count++] = 0;
    if (is_held_out) {
        AG__TRY(ag_dataset_val_windows(data, window, 1, tokens, targets));
        return ag_dataset_val_rejected(data, window, 1, tokens + seq, targets + seq);
    }
    AG__TRY(ag_dataset_train_windows(data, run->settings.seed, window, 1, tokens, targets));
    return ag_dataset_train_rejected(data, run->settings.seed, window, 1, tokens + seq, targets + seq);
}

/* Adds one model's share of each margin. A target's loss is minus its log-probability. */
static ag_status add_log_ratios(ag_run *run, pairs *p, bool is_reference) {
    ag_model_use_adapter(run->model, !is_reference);
    ag_status status = ag__model_score_rows(
        run->model, &(ag__rows_to_score){2 * p->count, ag__run_val_batch(run), p->seq, p->tokens, p->targets,
                                         p->values, ag__run_should_stop, run});
    ag_model_use_adapter(run->model, true);
    AG__TRY(status);
    for (size_t i = 0; i < p->count; i++) {
        const float *chosen = p->values + 2 * i * p->seq, *rejected = chosen + p->seq;
        double       ratio = 0;
        for (size_t t = 0; t < p->seq; t++)
            ratio += (double)rejected[t] - chosen[t];
        p->margins[i] += run->settings.dpo_beta * (is_reference ? -ratio : ratio);
    }
    return AG_OK;
}

enum { LOSS, N_RIGHT, N_TARGETS, N_TOTALS };

/* A tie, as before any training, counts as half right. */
static ag_status score_pairs(ag_run *run, pairs *p, double totals[N_TOTALS]) {
    AG__TRY(add_log_ratios(run, p, true));
    AG__TRY(add_log_ratios(run, p, false));
    for (size_t i = 0; i < p->count; i++) {
        double margin = p->margins[i];
        totals[LOSS] += log1p(exp(-fabs(margin))) + (margin < 0 ? -margin : 0);
        totals[N_RIGHT] += margin > 0 ? 1 : margin == 0 ? 0.5 : 0;
    }
    for (size_t i = 0; i < 2 * p->count * p->seq; i++)
        totals[N_TARGETS] += p->targets[i] != AG_NO_TARGET;
    return AG_OK;
}

static ag_status add_up_ranks(const ag_run *run, ag_status own, double totals[N_TOTALS]) {
    AG__TRY(ag__run_agree(run, own));
    return run->exchange ? run->exchange->combine(run->exchange->user, totals, N_TOTALS, AG_SUM) : AG_OK;
}

/* ---- Training ---- */

/* -d loss / d log p is beta sigmoid(-margin) for each token of the chosen reply, and minus that for each of
 * the rejected one. */
static ag_status backward(ag_run *run, pairs *p) {
    for (size_t row = 0; row < 2 * p->count; row++) {
        double margin = p->margins[row / 2], weight = run->settings.dpo_beta / (1 + exp(margin));
        if (!isfinite(margin)) return AG__FAIL(AG_ERR_DIVERGED, "a reply's log-probability is not finite");
        p->lengths[row] = p->seq;
        for (size_t t = 0; t < p->seq; t++)
            p->values[row * p->seq + t] = (float)(row % 2 ? -weight : weight);
    }
    return ag_trainer_backward(run->trainer,
                               &(ag_batch){sizeof(ag_batch), 2 * p->count, p->lengths, p->tokens, p->targets,
                                           p->values, .divisor = (double)p->count});
}

static ag_status add_gradient(ag_run *run, uint64_t first, size_t count, double totals[N_TOTALS]) {
    pairs     p;
    ag_status status = allocate(&p, count, run->settings.trainer.seq);
    for (size_t i = 0; i < count && status == AG_OK; i++)
        status = add_pair(run, &p, first + i, false);
    if (status == AG_OK) status = score_pairs(run, &p, totals);
    if (status == AG_OK) status = backward(run, &p);
    release(&p);
    return status;
}

ag_status ag__dpo_step(ag_run *run, uint64_t first, size_t count, ag_step_result *result) {
    double totals[N_TOTALS] = {0};
    AG__TRY(add_up_ranks(run, count > 0 ? add_gradient(run, first, count, totals) : AG_OK, totals));
    AG__TRY(ag_trainer_update(run->trainer, result));
    result->loss = totals[LOSS] / (double)run->settings.step_windows;
    return AG_OK;
}

/* ---- Validation ---- */

static ag_status score_share(ag_run *run, size_t n_windows, double totals[N_TOTALS]) {
    size_t    end = n_windows * (run->rank + 1) / run->n_ranks, capacity = run->settings.step_windows;
    double    stride = (double)run->data.n_val_windows / (double)n_windows;
    pairs     p;
    ag_status status = allocate(&p, capacity, run->settings.trainer.seq);
    for (size_t i = n_windows * run->rank / run->n_ranks; i < end && status == AG_OK; i++) {
        status = add_pair(run, &p, (size_t)((double)i * stride), true);
        if (status != AG_OK || (p.count < capacity && i + 1 < end)) continue;
        status  = score_pairs(run, &p, totals);
        p.count = 0;
    }
    release(&p);
    return status;
}

ag_status ag__dpo_evaluate(ag_run *run, size_t n_windows, ag__run_score *score) {
    double totals[N_TOTALS] = {0};
    n_windows               = ag__min(n_windows, run->data.n_val_windows);
    if (run->exchange)
        AG__TRY(run->exchange->broadcast(run->exchange->user, &n_windows, sizeof n_windows, 0));
    AG__TRY(add_up_ranks(run, score_share(run, n_windows, totals), totals));
    *score = (ag__run_score){.loss                = totals[LOSS] / (double)n_windows,
                             .preference_accuracy = totals[N_RIGHT] / (double)n_windows,
                             .n_tokens            = (size_t)totals[N_TARGETS]};
    return AG_OK;
}
