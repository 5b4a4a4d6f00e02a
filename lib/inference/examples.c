#include "inference/examples.h"

#include "base/options.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_TOKENS = INT32_MAX };

/* Kernels trust their ids, so each entry point checks them. `targets` may be NULL. */
static ag_status check_ids(const ag__graph *graph, const int32_t *tokens, const int32_t *targets,
                           size_t count) {
    if (count > MAX_TOKENS) return AG__FAIL(AG_ERR_UNSUPPORTED, "a batch has at most %d tokens", MAX_TOKENS);
    if (count && !tokens) return AG__FAIL(AG_ERR_INVALID, "the tokens are NULL");
    for (size_t i = 0; i < count; i++) {
        bool is_bad_token = (size_t)tokens[i] >= graph->vocab_size;
        if (is_bad_token ||
            (targets && targets[i] != AG_NO_TARGET && (size_t)targets[i] >= graph->vocab_size))
            return AG__FAIL(AG_ERR_INVALID, "%s %zu is %d, outside the vocabulary of %zu",
                            is_bad_token ? "token" : "target", i, is_bad_token ? tokens[i] : targets[i],
                            graph->vocab_size);
    }
    return AG_OK;
}

ag_status ag__batch_read(const ag_batch *given, ag_batch *batch) {
    if (!given) return AG__FAIL(AG_ERR_INVALID, "the batch is NULL");
    AG__TRY(ag__options_read(given, batch, sizeof *batch, "ag_batch"));
    if (batch->n_examples && !batch->lengths) return AG__FAIL(AG_ERR_INVALID, "the batch has no lengths");
    if (!(batch->divisor >= 0) || isinf(batch->divisor))
        return AG__FAIL(AG_ERR_INVALID, "the batch's divisor must be finite and not negative");
    return AG_OK;
}

ag_status ag__batch_check(const ag__graph *graph, const ag_batch *batch, size_t *n_tokens) {
    *n_tokens = 0;
    for (size_t i = 0; i < batch->n_examples; i++)
        *n_tokens = ag__size_add(*n_tokens, batch->lengths[i]);
    AG__TRY(check_ids(graph, batch->tokens, batch->targets, *n_tokens));
    for (size_t i = 0; batch->weights && i < *n_tokens; i++)
        if (!isfinite(batch->weights[i])) return AG__FAIL(AG_ERR_INVALID, "weight %zu is not finite", i);
    return AG_OK;
}

static ag_status reserve(ag__examples *e, size_t n_examples, size_t n_tokens) {
    size_t total    = e->ids.count + n_tokens + 1;
    bool has_memory = ag__grow(&e->list.items, &e->list.capacity, ag__size_add(e->list.count + 1, n_examples),
                               sizeof(ag__example)) &&
                      ag__grow(&e->ids.items, &e->ids.capacity, total, sizeof(int32_t)) &&
                      ag__grow(&e->tokens.items, &e->tokens.capacity, total, sizeof(ag__token));
    return has_memory ? AG_OK : AG__NO_MEMORY();
}

/* Adds the batch's `length` tokens from `first` on. */
static ag__example *add(ag__examples *e, const ag__graph *graph, const ag_batch *batch, size_t first,
                        size_t length) {
    ag__example *example = &e->list.items[e->list.count++];
    *example             = (ag__example){.first = e->ids.count, .whole_length = length};
    for (size_t i = 0; i < length; i++) {
        int32_t next                 = i + 1 < length ? batch->tokens[first + i + 1] : AG_NO_TARGET;
        int32_t target               = batch->targets ? batch->targets[first + i] : next;
        e->ids.items[e->ids.count++] = batch->tokens[first + i];
        e->tokens.items[e->tokens.count++] =
            (ag__token){target, batch->weights ? batch->weights[first + i] : 1};
        if (target != AG_NO_TARGET) example->length = i + 1, example->n_targets++;
    }
    if (e->runs_every_token || graph->token_use.mixing_node) example->length = length;
    return example;
}

/* `seq` is the length of every example if the batch has no lengths. */
static ag_status add_all(ag__examples *e, ag__graph *graph, const ag_batch *batch, size_t seq,
                         size_t n_tokens, double *divisor) {
    AG__TRY(ag__find_token_use(graph));
    AG__TRY(reserve(e, batch->n_examples, n_tokens));
    size_t n_before = e->list.count, n_targets = 0;
    for (size_t i = 0, first = 0; i < batch->n_examples; i++) {
        ag__example *example = add(e, graph, batch, first, batch->lengths ? batch->lengths[i] : seq);
        first += example->whole_length;
        n_targets += example->n_targets;
        if (!batch->lengths) example->whole_length = example->length; /* the rest is padding */
        ag_status status = ag__check_positions(graph, example->length);
        if (status == AG_OK) continue;
        ag__examples_truncate(e, n_before);
        return status;
    }
    if (divisor) *divisor += batch->divisor != 0 ? batch->divisor : (double)n_targets;
    return AG_OK;
}

ag_status ag__examples_add_batch(ag__examples *examples, ag__graph *graph, const ag_batch *given,
                                 double *divisor) {
    ag_batch batch;
    size_t   n_tokens;
    AG__TRY(ag__batch_read(given, &batch));
    AG__TRY(ag__batch_check(graph, &batch, &n_tokens));
    return add_all(examples, graph, &batch, 0, n_tokens, divisor);
}

ag_status ag__examples_add_rows(ag__examples *examples, ag__graph *graph, size_t n_rows, size_t seq,
                                const int32_t *tokens, const int32_t *targets, double *divisor) {
    size_t n_tokens = ag__size_mul(n_rows, seq);
    AG__TRY(check_ids(graph, tokens, targets, n_tokens));
    ag_batch batch = {.n_examples = n_rows, .tokens = tokens, .targets = targets};
    return add_all(examples, graph, &batch, seq, n_tokens, divisor);
}

void ag__examples_truncate(ag__examples *examples, size_t count) {
    if (count >= examples->list.count) return;
    examples->ids.count = examples->tokens.count = examples->list.items[count].first;
    examples->list.count                         = count;
}

void ag__examples_free(ag__examples *examples) {
    free(examples->list.items);
    free(examples->ids.items);
    free(examples->tokens.items);
}
