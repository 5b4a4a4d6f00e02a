/* The passes that have no gradients: scoring windows, and decoding with a KV cache. */
#include "inference/feeds.h"
#include "model/tokens.h"

#include <stdlib.h>

ag_status ag_model_score(ag_model *model, size_t batch, size_t seq, const int32_t *tokens,
                         const int32_t *targets, float *losses) {
    if (!model || !tokens || !targets || !losses)
        return AG__FAIL(AG_ERR_INVALID, "ag_model_score: an argument is NULL");
    ag__runtime *runtime = model->runtime;
    AG__TRY(ag__model_prepare(model));
    if (!runtime->scoring || runtime->scoring->spec.batch != batch || runtime->scoring->spec.seq != seq) {
        ag__executable_destroy(runtime->scoring);
        AG__TRY(ag__executable_create(runtime,
                                      (ag__plan_spec){.purpose = AG__SCORE, .batch = batch, .seq = seq}, NULL,
                                      &runtime->scoring));
    }
    ag__executable *exe = runtime->scoring;
    AG__TRY(ag__check_tokens(model, tokens, targets, batch * seq, NULL));
    AG__TRY(ag__executable_begin(exe, 1));
    ag__feed_sequences(exe, batch, seq, 0, tokens, targets);
    AG__TRY(ag__executable_run_in_range(exe, 0));
    for (size_t window = 0; window < batch; window++)
        memcpy(losses + window * seq,
               (float *)exe->bound.feeds[AG__LOSSES] + window * exe->bound.plan->padded_seq,
               seq * sizeof *losses);
    return AG_OK;
}

/* ---- Decoding ---- */

enum { PREFILL_TOKENS = AG__ANE_ROW_ALIGN };

/* A prompt goes through the prefill pass, as far as the last cache, and its last token through the decode
 * pass. The ANE's ports are 64 wide either way, so there one pass does both. */
struct ag_decoder {
    ag_model       *model;
    size_t          capacity, n_tokens;
    ag__caches      caches;
    ag__executable *decode, *prefill;
};

static ag_status create_pass(ag_decoder *decoder, size_t seq, ag__executable **out) {
    ag__plan_spec spec = {AG__DECODE, 1, seq,
                          .cache_capacity = ag__round_up(decoder->capacity, AG__ANE_ROW_ALIGN)};
    return ag__executable_create(decoder->model->runtime, spec, &decoder->caches, out);
}

ag_status ag_decoder_create(ag_model *model, size_t capacity, ag_decoder **out) {
    if (out) *out = NULL;
    if (!model || !out) return AG__FAIL(AG_ERR_INVALID, "ag_decoder_create: the model or the result is NULL");
    if (capacity == 0 || capacity > INT32_MAX)
        return AG__FAIL(AG_ERR_INVALID, "a decoder cannot hold %zu tokens", capacity);
    AG__TRY(ag__model_prepare(model));
    ag_decoder *decoder = calloc(1, sizeof *decoder);
    if (!decoder) return AG__NO_MEMORY();
    *decoder         = (ag_decoder){.model = model, .capacity = capacity};
    bool      narrow = model->device->traits.own_ports;
    ag_status status = create_pass(decoder, narrow ? PREFILL_TOKENS : 1, &decoder->decode);
    if (status == AG_OK && !narrow) status = create_pass(decoder, PREFILL_TOKENS, &decoder->prefill);
    if (status == AG_OK)
        *out = decoder;
    else
        ag_decoder_destroy(decoder);
    return status;
}

void ag_decoder_destroy(ag_decoder *decoder) {
    if (!decoder) return;
    ag__executable_destroy(decoder->decode);
    ag__executable_destroy(decoder->prefill);
    ag__caches_free(decoder->model->device, &decoder->caches);
    free(decoder);
}

static ag_status append(ag__executable *exe, size_t position, const int32_t *tokens, size_t count,
                        bool wants_logits) {
    AG__TRY(ag__executable_begin(exe, 1));
    const ag__plan *plan = exe->bound.plan;
    if (!wants_logits && plan->n_cache_tasks == 0) return AG_OK;
    ag__feed_sequences(exe, 1, count, position, tokens, NULL);
    float   *mask = exe->bound.feeds[AG__CACHE_MASK];
    int32_t *span = exe->bound.feeds[AG__CACHE_SPAN];
    for (size_t i = 0; i < plan->feed_size[AG__CACHE_MASK]; i++)
        mask[i] = i < position ? 0 : AG__MASKED;
    if (plan->feed_size[AG__CACHE_SPAN]) span[0] = (int32_t)position, span[1] = (int32_t)count;
    return ag__executable_run_in_range(exe, wants_logits ? 0 : plan->n_cache_tasks);
}

ag_status ag_decoder_feed(ag_decoder *decoder, const int32_t *tokens, size_t n_tokens, const float **logits) {
    if (!decoder || !tokens || !n_tokens)
        return AG__FAIL(AG_ERR_INVALID, "ag_decoder_feed: there is no decoder or no token");
    if (n_tokens > decoder->capacity - decoder->n_tokens)
        return AG__FAIL(AG_ERR_INVALID,
                        "the decoder holds %zu of its %zu tokens, and has no room for %zu more",
                        decoder->n_tokens, decoder->capacity, n_tokens);
    AG__TRY(ag__check_tokens(decoder->model, tokens, NULL, n_tokens, NULL));
    size_t n_prefilled = logits ? n_tokens - 1 : n_tokens;
    for (size_t done = 0, count; done < n_tokens; done += count) {
        bool is_last        = done == n_prefilled;
        count               = is_last ? 1 : ag__min(PREFILL_TOKENS, n_prefilled - done);
        ag__executable *exe = count > 1 && decoder->prefill ? decoder->prefill : decoder->decode;
        AG__TRY(append(exe, decoder->n_tokens + done, tokens + done, count, is_last));
    }
    AG__TRY(ag__model_check_files(decoder->model));
    decoder->n_tokens += n_tokens;
    if (logits) *logits = decoder->decode->bound.feeds[AG__LOGITS];
    return AG_OK;
}

void ag_decoder_rewind(ag_decoder *decoder, size_t n_tokens) {
    if (decoder) decoder->n_tokens = ag__min(decoder->n_tokens, n_tokens);
}
