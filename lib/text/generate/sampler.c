#include "text/generate/sampler.h"

#include "base/dtype.h"
#include "base/random.h"

/* A candidate's key falls as its weight, exp((logit - largest) / temperature), rises. */
static double weight_of(ag__heap_item candidate) {
    return ag__bits_float(~(uint32_t)candidate.key);
}

/* Heapsort, cut short: the `count` likeliest end up last in the array, the very likeliest at its end. */
static void take_likeliest(ag__heap *heap, size_t most, double enough, size_t *count, double *sum) {
    for (*count = 0, *sum = 0; heap->count > 0 && *count < most && (*count == 0 || *sum < enough); ++*count) {
        ag__heap_item likeliest  = ag__heap_pop(heap);
        heap->items[heap->count] = likeliest;
        *sum += weight_of(likeliest);
    }
}

/* Of the last `count` candidates, which weigh `sum`, keeps those that top-k and top-p allow. */
static void narrow(ag__sampler *sampler, size_t *count, double *sum) {
    ag__heap *heap      = &sampler->candidates;
    size_t    end       = heap->count;
    bool      has_top_p = sampler->top_p > 0 && sampler->top_p < 1;
    if (sampler->top_k == 0) {
        if (has_top_p) take_likeliest(heap, end, sampler->top_p * *sum, count, sum);
        return;
    }
    take_likeliest(heap, sampler->top_k, INFINITY, count, sum);
    double enough = sampler->top_p * *sum;
    while (has_top_p && *count > 1 && *sum - weight_of(heap->items[end - *count]) >= enough)
        *sum -= weight_of(heap->items[end - (*count)--]);
}

ag_status ag__sample(ag__sampler *sampler, const float *logits, size_t count, int32_t *id) {
    size_t best = 0;
    for (size_t i = 0; i < count; i++)
        if (logits[i] > logits[best] || isnan(logits[i])) best = i;
    if (!isfinite(logits[best])) return AG__FAIL(AG_ERR_DIVERGED, "the model's logits are not finite");
    *id = (int32_t)best;
    if (sampler->temperature == 0) return AG_OK;

    ag__heap *heap = &sampler->candidates;
    double    sum  = 0;
    heap->count    = 0;
    for (size_t i = 0; i < count; i++) {
        float weight = expf((float)fmax((logits[i] - logits[best]) / sampler->temperature, -200));
        if (weight > 0 && !ag__heap_push(heap, ~ag__float_bits(weight), i)) return AG__NO_MEMORY();
        sum += weight;
    }
    size_t end = heap->count, n_kept = end;
    narrow(sampler, &n_kept, &sum);
    double left = ag__random_uniform(&sampler->random) * sum;
    for (size_t i = end - n_kept; i < end && left >= 0; i++) {
        *id = (int32_t)heap->items[i].value;
        left -= weight_of(heap->items[i]);
    }
    return AG_OK;
}
