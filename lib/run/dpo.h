/* Direct preference optimization (Rafailov et al., 2023). For a pair of a chosen and a rejected reply,
 *
 *     margin = beta [(log p(chosen) - log q(chosen)) - (log p(rejected) - log q(rejected))]
 *     loss   = -log sigmoid(margin)
 *
 * where p is the model, q is the model with its adapter off, and a reply's log-probability is the sum over
 * its tokens. The two replies run as two examples that start alike, so their prompt is computed once. */
#ifndef AG_RUN_DPO_H
#define AG_RUN_DPO_H

#include "run/run.h"

/* Sets settings.dpo_beta, to 0 for a run that is not DPO, once the data is open. */
ag_status ag__dpo_choose(ag_run *run, const ag_run_options *options);

/* Collective. One update on this rank's `count` pairs, from window `first` of the seed's order. The result's
 * loss is the mean over all ranks' pairs. */
ag_status ag__dpo_step(ag_run *run, uint64_t first, size_t count, ag_step_result *result);

/* Collective. Scores that many held-out pairs, evenly spread. */
ag_status ag__dpo_evaluate(ag_run *run, size_t n_windows, ag__run_score *score);

#endif
