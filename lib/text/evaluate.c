/* The loss over a data set's held-out windows, with every target weighing the same. */
#include "base/exchange.h"
#include "base/machine.h"
#include "base/options.h"
#include "inference/forward.h"
#include "inference/memory.h"
#include "model/model.h"
#include "text/data/dataset.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    BYTES_PER_CHUNK_TOKEN = 32, /* in the arrays here and in the packer */
    DEFAULT_BATCH_TOKENS  = 1024,
    CHUNK_TOKENS          = 1 << 18 /* in the padded windows that are read and packed together */
};

typedef struct evaluation {
    size_t   batch, chunk, n_windows; /* the first two are windows in a pass, and in a call */
    size_t   begin, end;              /* this rank's share of them */
    int32_t *tokens, *targets;        /* [chunk][seq] */
    float   *losses;
    double   sum;
    size_t   n_targets;
} evaluation;

static ag_status score_chunk(ag_model *model, const ag_dataset *dataset, evaluation *e, size_t first,
                             const ag_evaluate_options *options) {
    size_t seq = dataset->seq, count = ag__min(e->chunk, e->end - first);
    double stride = (double)dataset->info.n_val_windows / (double)e->n_windows;
    for (size_t i = 0; i < count; i++) {
        size_t window = (size_t)((double)(first + i) * stride);
        AG__TRY(ag_dataset_val_windows(dataset, window, 1, e->tokens + i * seq, e->targets + i * seq));
    }
    ag__rows_to_score rows = {count,
                              e->batch,
                              seq,
                              e->tokens,
                              e->targets,
                              e->losses,
                              options->should_stop,
                              options->should_stop_user};
    AG__TRY(ag__model_score_rows(model, &rows));
    for (size_t i = 0; i < count * seq; i++) {
        e->sum += e->losses[i];
        e->n_targets += e->targets[i] != AG_NO_TARGET;
    }
    return AG_OK;
}

/* Memory is allocated lazily, so without this the system would kill the process once a pass fills it. A model
 * that has scored or is training holds much of it already. */
static ag_status check_memory(const ag_model *model, const ag_dataset *dataset, const evaluation *e) {
    if (model->runtime->scorer || model->has_trainer) return AG_OK;
    size_t      seq = dataset->seq, n_text = dataset->parts[AG__TEXT_PART].count - dataset->n_train_tokens;
    size_t      n_examples = ag__min(e->chunk, dataset->info.n_examples - dataset->n_train_examples);
    size_t      n_tokens   = n_text + n_examples * ag__min(dataset->info.longest_example, seq);
    const char *remedy = e->batch > 1 ? "try a smaller --batch or a shorter --seq" : "try a shorter --seq";
    char        what[96];
    snprintf(what, sizeof what, "scoring %zu x %zu tokens at once", e->batch, seq);
    ag__plan_memory memory;
    ag_status       status =
        ag__score_memory_count(model, e->batch, seq, n_tokens < e->batch * seq ? n_tokens : 0, &memory);
    if (status == AG_ERR_MEMORY) /* even the kernels' scratch could not be reserved */
        return AG__FAIL(status, "%s needs more memory than the process can have: %s", what, remedy);
    AG__TRY(status);
    double copies  = ag__has_weight_copies(model) ? 0 : (double)memory.weight_copies;
    double working = (double)memory.activations + BYTES_PER_CHUNK_TOKEN * (double)e->chunk * (double)seq;
    return ag__memory_check(working + copies, what, copies > working ? "use a smaller model" : remedy);
}

static ag_status score_share(ag_model *model, const ag_dataset *dataset, evaluation *e,
                             const ag_evaluate_options *options) {
    size_t count = e->end - e->begin;
    if (count == 0) return AG_OK;
    size_t most      = options->batch ? options->batch : ag__max(1, DEFAULT_BATCH_TOKENS / dataset->seq);
    size_t n_batches = ag__ceil_div(count, ag__min(count, most));
    e->batch = ag__max(1, ag__ceil_div(count, n_batches)); /* evened out, to fill the last one least */
    e->chunk = ag__min(count, ag__round_up(ag__ceil_div(CHUNK_TOKENS, dataset->seq), e->batch));
    AG__TRY(check_memory(model, dataset, e));
    size_t n_tokens  = ag__max(1, e->chunk * dataset->seq);
    e->tokens        = calloc(n_tokens, sizeof *e->tokens);
    e->targets       = calloc(n_tokens, sizeof *e->targets);
    e->losses        = calloc(n_tokens, sizeof *e->losses);
    ag_status status = e->tokens && e->targets && e->losses ? AG_OK : AG__NO_MEMORY();
    for (size_t first = e->begin; status == AG_OK && first < e->end; first += e->chunk)
        status = score_chunk(model, dataset, e, first, options);
    free(e->tokens);
    free(e->targets);
    free(e->losses);
    return status;
}

static ag_status score_together(ag_model *model, const ag_dataset *dataset, evaluation *e,
                                const ag_evaluate_options *options) {
    ag_exchange exchange;
    AG__TRY(ag__exchange_read(options->exchange, &exchange));
    AG__TRY(exchange.broadcast(exchange.user, &e->n_windows, sizeof e->n_windows, 0));
    e->begin = e->n_windows * exchange.rank / exchange.n_ranks;
    e->end   = e->n_windows * (exchange.rank + 1) / exchange.n_ranks;
    AG__TRY(ag_exchange_agree(&exchange, score_share(model, dataset, e, options)));
    double totals[] = {e->sum, (double)e->n_targets};
    AG__TRY(exchange.combine(exchange.user, totals, AG__COUNT(totals), AG_SUM));
    e->sum       = totals[0];
    e->n_targets = (size_t)totals[1];
    return AG_OK;
}

static ag_status check_files(const ag_model *model, const ag_dataset *dataset) {
    AG__TRY(ag__model_check_files(model));
    return ag__dataset_check_files(dataset);
}

ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset, const ag_evaluate_options *options,
                            double *loss, size_t *n_targets) {
    ag_evaluate_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_evaluate_options"));
    size_t n_windows = ag__min(dataset->info.n_val_windows, read.max_windows ? read.max_windows : SIZE_MAX);
    if (n_windows == 0) return AG__FAIL(AG_ERR_INVALID, "none of the data set is held out");
    evaluation e = {.n_windows = n_windows, .end = n_windows};
    AG__TRY(read.exchange ? score_together(model, dataset, &e, &read)
                          : score_share(model, dataset, &e, &read));
    AG__TRY(ag_exchange_agree(read.exchange, check_files(model, dataset)));
    *loss = e.sum / (double)e.n_targets;
    if (n_targets) *n_targets = e.n_targets;
    return AG_OK;
}
