/* The loss over a data set's held-out windows, with every target weighing the same. */
#include "base/options.h"
#include "text/data/dataset.h"

#include <stdlib.h>

enum { DEFAULT_BATCH_TOKENS = 1024 };

typedef struct evaluation {
    size_t   batch, n_windows;
    int32_t *tokens, *targets; /* [batch][seq] */
    float   *losses;
    double   sum;
    size_t   n_targets;
} evaluation;

/* A short last batch is filled with windows that have no target, so that one plan serves all. */
static ag_status score_batch(ag_model *model, const ag_dataset *dataset, evaluation *e, size_t first) {
    size_t seq = dataset->seq, count = ag__min(e->batch, e->n_windows - first);
    double stride = (double)dataset->info.n_val_windows / (double)e->n_windows;
    for (size_t i = 0; i < count; i++) {
        size_t window = (size_t)((double)(first + i) * stride);
        AG__TRY(ag_dataset_val_windows(dataset, window, 1, e->tokens + i * seq, e->targets + i * seq));
    }
    for (size_t i = count * seq; i < e->batch * seq; i++) {
        e->tokens[i]  = 0;
        e->targets[i] = AG_NO_TARGET;
    }
    AG__TRY(ag_model_score(model, e->batch, seq, e->tokens, e->targets, e->losses));
    for (size_t i = 0; i < count * seq; i++) {
        e->sum += e->losses[i];
        e->n_targets += e->targets[i] != AG_NO_TARGET;
    }
    return AG_OK;
}

ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset, const ag_evaluate_options *options,
                            double *loss, size_t *n_targets) {
    ag_evaluate_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_evaluate_options"));
    evaluation e = {.n_windows =
                        ag__min(dataset->info.n_val_windows, read.max_windows ? read.max_windows : SIZE_MAX)};
    if (e.n_windows == 0) return AG__FAIL(AG_ERR_INVALID, "none of the data set is held out");
    size_t most      = read.batch ? read.batch : ag__max(1, DEFAULT_BATCH_TOKENS / dataset->seq);
    size_t n_batches = ag__ceil_div(e.n_windows, ag__min(e.n_windows, most));
    e.batch          = ag__ceil_div(e.n_windows, n_batches); /* evened out, to fill the last one least */
    size_t n_tokens  = ag__max(1, e.batch * dataset->seq);
    e.tokens         = calloc(n_tokens, sizeof *e.tokens);
    e.targets        = calloc(n_tokens, sizeof *e.targets);
    e.losses         = calloc(n_tokens, sizeof *e.losses);
    ag_status status = e.tokens && e.targets && e.losses ? AG_OK : AG__NO_MEMORY();
    for (size_t first = 0; status == AG_OK && first < e.n_windows; first += e.batch)
        status = score_batch(model, dataset, &e, first);
    free(e.tokens);
    free(e.targets);
    free(e.losses);
    AG__TRY(status);
    *loss = e.sum / (double)e.n_targets;
    if (n_targets) *n_targets = e.n_targets;
    return AG_OK;
}
