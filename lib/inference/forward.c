/* The forward pass with no gradients: log-probabilities, logits and hidden states. */
#include "inference/forward.h"

#include "base/options.h"
#include "cpu/cpu.h"
#include "inference/packing.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

enum { DEFAULT_MAX_TOKENS = 1024 };

/* Kept by the model, so that a call like the last one compiles and allocates nothing. */
struct ag__scorer {
    ag__executable *exe;
    ag__examples    examples;
    ag__packer      packer;
};

static void destroy_scorer(struct ag__scorer *scorer) {
    ag__executable_destroy(scorer->exe);
    ag__examples_free(&scorer->examples);
    ag__packer_free(&scorer->packer);
    free(scorer);
}

/* Gives the model's list of examples, emptied. */
static ag_status begin(ag_model *model, ag__stop stop, bool runs_every_token, ag__examples **examples) {
    ag__runtime *runtime    = model->runtime;
    runtime->scorer_destroy = destroy_scorer;
    if (!runtime->scorer) runtime->scorer = calloc(1, sizeof *runtime->scorer);
    if (!runtime->scorer) return AG__NO_MEMORY();
    if (!runtime->scorer->exe) AG__TRY(ag__executable_create(runtime, NULL, &runtime->scorer->exe));
    runtime->scorer->exe->stop    = stop;
    *examples                     = &runtime->scorer->examples;
    (*examples)->runs_every_token = runs_every_token;
    ag__examples_truncate(*examples, 0);
    return AG_OK;
}

void ag_model_use_adapter(ag_model *model, int is_on) {
    if (model) model->graph->lora.is_off = !is_on && model->graph->lora.rank;
}

ag_status ag__model_explain(ag_model *model, ag_status status, const float *results, size_t count) {
    bool is_suspect =
        status == AG_ERR_DIVERGED ||
        (status == AG_OK && results && !isfinite(model->device->host->isa->abs_max(results, count)));
    if (is_suspect) AG__TRY(ag__model_check_weights(model));
    return status;
}

/* A feed of [n_rows][width] has a token in each column, and the caller wants one in each row. */
static void read_column(float *to, const float *feed, size_t n_rows, size_t width) {
    for (size_t row = 0; row < n_rows; row++)
        to[row] = feed[row * width];
}

/* The logits are in pieces, each [vocabulary][its columns]. */
static void read_logits(float *to, const ag__executable *exe, size_t n_selected, size_t selected) {
    size_t vocab_size = exe->runtime->graph->vocab_size, piece = exe->bound.plan->head_columns;
    size_t first = selected / piece * piece;
    read_column(to, (const float *)exe->bound.feeds[AG__LOGITS] + first * vocab_size + selected - first,
                vocab_size, ag__min(piece, n_selected - first));
}

static void read_results(const ag__packer *p, const ag__executable *exe, const ag_forward_options *out) {
    const ag__graph *graph  = exe->runtime->graph;
    const float     *losses = exe->bound.feeds[AG__LOSSES], *hidden = exe->bound.feeds[AG__HIDDEN];
    for (size_t m = p->first_member; m < p->end_member; m++) {
        const ag__example *example = p->members.items[m].example;
        for (size_t token = example->first; token < example->first + example->length; token++) {
            ag__token_place place = p->places.items[token];
            if (out->log_probs && place.selected >= 0) out->log_probs[token] = 0 - losses[place.selected];
            if (out->logits)
                read_logits(out->logits + token * graph->vocab_size, exe, p->columns.n_selected,
                            (size_t)place.selected);
            if (out->hidden)
                read_column(out->hidden + token * graph->hidden_size, hidden + place.column,
                            graph->hidden_size, p->columns.width);
        }
    }
}

static ag_status run(ag_model *model, const ag__plan_spec *limits, const ag_forward_options *out) {
    struct ag__scorer *s        = model->runtime->scorer;
    size_t             n_tokens = s->examples.ids.count;
    AG__TRY(ag__model_prepare(model));
    if (out->log_probs) memset(out->log_probs, 0, n_tokens * sizeof(float));
    ag_status status = ag__packer_start(&s->packer, model->runtime, &s->examples, 0, limits);
    for (size_t pass = 0; status == AG_OK && pass < s->packer.n_passes; pass++) {
        ag__executable_begin(s->exe);
        status = ag__packer_feed_next(&s->packer, s->exe, 1);
        if (status == AG_OK) status = ag__executable_run_in_range(s->exe, 0);
        if (status == AG_OK) read_results(&s->packer, s->exe, out);
    }
    return ag__model_explain(model, status, out->log_probs ? out->log_probs : out->logits, n_tokens);
}

/* One past the node after which the stream has been through that many layers. */
static ag_status find_hidden_end(const ag__graph *graph, int64_t n_layers, size_t *end) {
    int64_t n_in_all = graph->n_nodes > 2 ? graph->nodes[graph->n_nodes - 2].layer + 1 : 0;
    if (n_layers < AG_ZERO || n_layers > n_in_all)
        return AG__FAIL(AG_ERR_INVALID, "hidden_layers is %lld, and the model has %lld layers",
                        (long long)n_layers, (long long)n_in_all);
    n_layers = n_layers == 0 ? n_in_all : n_layers == AG_ZERO ? 0 : n_layers;
    for (*end = 1; *end + 1 < graph->n_nodes && graph->nodes[*end].layer < n_layers;)
        ++*end;
    return AG_OK;
}

ag_status ag_model_forward(ag_model *model, const ag_batch *batch, const ag_forward_options *given) {
    ag_forward_options options;
    if (!model) return AG__FAIL(AG_ERR_INVALID, "ag_model_forward: the model is NULL");
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_forward_options"));
    if (!options.log_probs && !options.logits && !options.hidden)
        return AG__FAIL(AG_ERR_INVALID, "ag_model_forward: give an array for log_probs, logits or hidden");
    ag__plan_spec limits = {AG__SCORE, 1, options.max_tokens ? options.max_tokens : DEFAULT_MAX_TOKENS,
                            .skips_loss = !options.log_probs, .gives_logits = options.logits != NULL};
    if (options.hidden) AG__TRY(find_hidden_end(model->graph, options.hidden_layers, &limits.hidden_end));

    ag__examples *examples;
    AG__TRY(begin(model, (ag__stop){0}, options.logits || options.hidden, &examples));
    AG__TRY(ag__examples_add_batch(examples, model->graph, batch, NULL));
    for (size_t i = 0; i < examples->list.count; i++)
        while (limits.seq < examples->list.items[i].length)
            limits.seq *= 2; /* so that a device sees few widths */
    return run(model, &limits, &options);
}

ag_status ag__model_score_rows(ag_model *model, const ag__rows_to_score *rows) {
    ag__plan_spec limits = {AG__SCORE, rows->batch, rows->seq, .traits = model->device->traits};
    ag__examples *examples;
    AG__TRY(ag__plan_check_shape(&limits));
    AG__TRY(begin(model, (ag__stop){rows->should_stop, rows->should_stop_user}, false, &examples));
    AG__TRY(ag__examples_add_rows(examples, model->graph, rows->n_rows, rows->seq, rows->tokens,
                                  rows->targets, NULL));
    AG__TRY(run(model, &limits, &(ag_forward_options){.log_probs = rows->losses}));
    for (size_t i = 0; i < examples->ids.count; i++)
        rows->losses[i] = 0 - rows->losses[i];
    return AG_OK;
}

ag_status ag_model_score(ag_model *model, size_t batch, size_t seq, const int32_t *tokens,
                         const int32_t *targets, float *losses) {
    if (!model || !tokens || !targets || !losses)
        return AG__FAIL(AG_ERR_INVALID, "ag_model_score: an argument is NULL");
    return ag__model_score_rows(model,
                                &(ag__rows_to_score){batch, batch, seq, tokens, targets, .losses = losses});
}
