/* Chooses the next token, in the order of transformers: repetition penalty, temperature, top-k, top-p,
 * then min-p. */
#include "base/dtype.h"
#include "base/options.h"
#include "base/random.h"
#include "text/generate/settings.h"
#include "text/heap.h"

#include <math.h>
#include <stdlib.h>

struct ag_sampler {
    ag_sampler_options options; /* with the defaults filled in */
    uint64_t           random;
    ag__heap           candidates;
    float             *penalized; /* a copy of the logits */
    float             *weights;   /* of all tokens */
    size_t             penalized_capacity, weights_capacity;
};

static ag_status check_options(const ag_sampler_options *options) {
    if (!(options->temperature >= 0 && isfinite(options->temperature)))
        return AG__FAIL(AG_ERR_INVALID, "temperature must be finite, and not below 0");
    if (!(options->top_p >= 0 && options->top_p <= 1))
        return AG__FAIL(AG_ERR_INVALID, "top_p must be from 0 to 1");
    if (!(options->min_p <= 1)) return AG__FAIL(AG_ERR_INVALID, "min_p must be at most 1");
    if (!(options->repetition_penalty >= 0 && isfinite(options->repetition_penalty)))
        return AG__FAIL(AG_ERR_INVALID, "repetition_penalty must be finite, and above 0");
    return AG_OK;
}

ag_status ag_sampler_create(const ag_sampler_options *given, ag_sampler **out) {
    ag_sampler_options options;
    if (!out) return AG__FAIL(AG_ERR_INVALID, "ag_sampler_create: the result is NULL");
    *out = NULL;
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_sampler_options"));
    AG__TRY(check_options(&options));
    if (options.tokenizer) AG__TRY(ag__sampling_defaults(&options));
    if (options.repetition_penalty == 0) options.repetition_penalty = 1;
    *out = calloc(1, sizeof **out);
    if (!*out) return AG__NO_MEMORY();
    **out = (ag_sampler){options, .random = options.seed};
    return AG_OK;
}

void ag_sampler_destroy(ag_sampler *sampler) {
    if (!sampler) return;
    free(sampler->candidates.items);
    free(sampler->penalized);
    free(sampler->weights);
    free(sampler);
}

/* A token of the history has its logit divided by the penalty, or multiplied if it is negative. That
 * happens once, however often it occurs. */
static ag_status penalize(ag_sampler *sampler, const float *logits, size_t n_logits, const int32_t *history,
                          size_t n_history) {
    if (!ag__grow(&sampler->penalized, &sampler->penalized_capacity, n_logits, sizeof *logits))
        return AG__NO_MEMORY();
    memcpy(sampler->penalized, logits, n_logits * sizeof *logits);
    float penalty = (float)sampler->options.repetition_penalty;
    for (const int32_t *id = history; id < history + n_history; id++)
        if (*id >= 0 && (size_t)*id < n_logits)
            sampler->penalized[*id] = logits[*id] < 0 ? logits[*id] * penalty : logits[*id] / penalty;
    return AG_OK;
}

/* A candidate's weight is exp((logit - largest logit) / temperature). Its key falls as that rises. */
static double weight_of(ag__heap_item candidate) {
    return ag__bits_float(~(uint32_t)candidate.key);
}

/* The weight below which top-k or top-p cannot keep a token. The tokens under (1 - top_p) sum / n weigh less
 * than 1 - top_p of the sum together, and half of that bound leaves room for rounding. For top-k the tokens
 * go in k groups, each of which has one that weighs at least the least of their maxima. */
static float least_kept_weight(const ag_sampler_options *options, const float *weights, size_t n,
                               double sum) {
    if (options->top_k == 0)
        return options->top_p > 0 ? (float)((1 - options->top_p) * sum / 2 / (double)n) : 0;
    size_t group = n / options->top_k;
    float  least = 1;
    for (const float *first = weights; group && first < weights + options->top_k * group; first += group) {
        float most = 0;
        for (size_t i = 0; i < group; i++)
            most = first[i] > most ? first[i] : most;
        least = most < least ? most : least;
    }
    return group ? least : 0;
}

/* Fills the heap with the tokens that may be kept. *sum is the weight of all tokens. */
static ag_status list_candidates(ag_sampler *sampler, const float *logits, size_t n, float largest,
                                 double *sum) {
    if (!ag__grow(&sampler->weights, &sampler->weights_capacity, n, sizeof *logits)) return AG__NO_MEMORY();
    float *weights = sampler->weights;
    double total = 0, temperature = sampler->options.temperature;
    for (size_t i = 0; i < n; i++) {
        double exponent = (logits[i] - largest) / temperature;
        weights[i]      = exponent > -200 ? expf((float)exponent) : 0;
        total += weights[i];
    }
    float least               = least_kept_weight(&sampler->options, weights, n, *sum = total);
    sampler->candidates.count = 0;
    for (size_t i = 0; i < n; i++)
        if (weights[i] > 0 && weights[i] >= least &&
            !ag__heap_push(&sampler->candidates, ~ag__float_bits(weights[i]), i))
            return AG__NO_MEMORY();
    return AG_OK;
}

/* A partial heapsort: the `count` likeliest end up last in the array, with the very likeliest at its end. */
static void take_likeliest(ag__heap *heap, size_t most, double enough, size_t *count, double *sum) {
    for (*count = 0, *sum = 0; heap->count > 0 && *count < most && (*count == 0 || *sum < enough); ++*count) {
        ag__heap_item likeliest  = ag__heap_pop(heap);
        heap->items[heap->count] = likeliest;
        *sum += weight_of(likeliest);
    }
}

/* Of the last `count` candidates, which weigh `sum`, keeps those that top-k and top-p allow. */
static void keep_top(ag_sampler *sampler, size_t *count, double *sum) {
    ag__heap *heap      = &sampler->candidates;
    size_t    end       = heap->count;
    double    top_p     = sampler->options.top_p;
    bool      has_top_p = top_p > 0 && top_p < 1;
    if (sampler->options.top_k == 0) {
        if (has_top_p) take_likeliest(heap, end, top_p * *sum, count, sum);
        return;
    }
    take_likeliest(heap, sampler->options.top_k, INFINITY, count, sum);
    double enough = top_p * *sum;
    while (has_top_p && *count > 1 && *sum - weight_of(heap->items[end - *count]) >= enough)
        *sum -= weight_of(heap->items[end - (*count)--]);
}

/* The likeliest token weighs 1, so min-p is a bound on the weight itself. */
static int32_t draw(ag_sampler *sampler, const ag__heap_item *kept, size_t count, double sum, int32_t id) {
    double min_p = sampler->options.min_p;
    for (size_t i = 0; i < count; i++)
        if (weight_of(kept[i]) < min_p) sum -= weight_of(kept[i]);
    double left = ag__random_uniform(&sampler->random) * sum;
    for (size_t i = 0; i < count && left >= 0; i++) {
        if (weight_of(kept[i]) < min_p) continue;
        id = (int32_t)kept[i].value;
        left -= weight_of(kept[i]);
    }
    return id;
}

ag_status ag_sampler_pick(ag_sampler *sampler, const float *logits, size_t n_logits, const int32_t *history,
                          size_t n_history, int32_t *id) {
    if (!sampler || !logits || !n_logits || n_logits > INT32_MAX || (n_history && !history) || !id)
        return AG__FAIL(AG_ERR_INVALID, "ag_sampler_pick: an argument is NULL, or there are no logits");
    if (sampler->options.repetition_penalty != 1 && n_history) {
        AG__TRY(penalize(sampler, logits, n_logits, history, n_history));
        logits = sampler->penalized;
    }
    size_t best    = 0;
    float  largest = logits[0];
    for (size_t i = 0; i < n_logits; i++)
        if (logits[i] > largest || isnan(logits[i])) largest = logits[best = i];
    if (!isfinite(largest)) return AG__FAIL(AG_ERR_DIVERGED, "the model's logits are not finite");
    *id = (int32_t)best;
    if (sampler->options.temperature == 0) return AG_OK;

    ag__heap *heap = &sampler->candidates;
    double    sum;
    AG__TRY(list_candidates(sampler, logits, n_logits, largest, &sum));
    size_t end = heap->count, n_kept = end;
    keep_top(sampler, &n_kept, &sum);
    *id = draw(sampler, heap->items + end - n_kept, n_kept, sum, *id);
    return AG_OK;
}
