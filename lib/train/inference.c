/* The passes that have no gradients: scoring windows, and decoding with a KV cache. */
#include "sched/pass.h"
#include "train/tokens.h"

#include <stdlib.h>

ag_status ag_model_score(ag_model *model, size_t batch, size_t seq, const int32_t *tokens,
                         const int32_t *targets, float *losses) {
    if (!model || !tokens || !targets || !losses)
        return AG__FAIL(AG_ERR_INVALID, "ag_model_score: an argument is NULL");
    ag__engine *engine = model->engine;
    AG__TRY(ag__model_prepare(model));
    if (!engine->scoring || engine->scoring->spec.batch != batch || engine->scoring->spec.seq != seq) {
        ag__pass_destroy(engine->scoring);
        AG__TRY(ag__pass_create(engine, (ag__plan_spec){.purpose = AG__SCORE, .batch = batch, .seq = seq},
                                NULL, &engine->scoring));
    }
    ag__pass *pass = engine->scoring;
    AG__TRY(ag__check_tokens(model, tokens, targets, batch * seq, NULL));
    AG__TRY(ag__pass_begin(pass, 1));
    ag__pass_feed_windows(pass, batch, seq, tokens, targets);
    AG__TRY(ag__pass_run_in_range(pass, 0));
    for (size_t window = 0; window < batch; window++)
        memcpy(losses + window * seq,
               (float *)pass->bound.feeds[AG__LOSSES] + window * pass->bound.plan->padded_seq,
               seq * sizeof *losses);
    return AG_OK;
}

/* ---- Decoding ---- */

enum { PREFILL_TOKENS = AG__NARROW_ROW_ALIGN };

/* A prompt goes through the prefill pass, as far as the last cache, and its last token through the decode
 * pass. The ANE's ports are 64 wide either way, so there one pass does both. */
struct ag_decoder {
    ag_model  *model;
    size_t     capacity, n_tokens;
    ag__caches caches;
    ag__pass  *decode, *prefill;
};

static ag_status create_pass(ag_decoder *decoder, size_t seq, ag__pass **out) {
    ag__plan_spec spec = {AG__DECODE, 1, seq,
                          .cache_capacity = ag__round_up(decoder->capacity, AG__NARROW_ROW_ALIGN)};
    return ag__pass_create(decoder->model->engine, spec, &decoder->caches, out);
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
    bool      narrow = model->device->traits.narrow;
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
    ag__pass_destroy(decoder->decode);
    ag__pass_destroy(decoder->prefill);
    ag__caches_free(decoder->model->device, &decoder->caches);
    free(decoder);
}

static ag_status append(ag__pass *pass, size_t position, const int32_t *tokens, size_t count,
                        bool wants_logits) {
    AG__TRY(ag__pass_begin(pass, 1));
    const ag__plan *plan = pass->bound.plan;
    if (!wants_logits && plan->n_cache_tasks == 0) return AG_OK;
    ag__pass_feed_windows(pass, 1, count, tokens, NULL);
    ag__pass_feed_positions(pass, position);
    float   *mask = pass->bound.feeds[AG__CACHE_MASK];
    int32_t *span = pass->bound.feeds[AG__CACHE_SPAN];
    for (size_t i = 0; i < plan->feed_size[AG__CACHE_MASK]; i++)
        mask[i] = i < position ? 0 : AG__MASKED;
    if (plan->feed_size[AG__CACHE_SPAN]) span[0] = (int32_t)position, span[1] = (int32_t)count;
    return ag__pass_run_in_range(pass, wants_logits ? 0 : plan->n_cache_tasks);
}

ag_status ag_decoder_feed(ag_decoder *decoder, const int32_t *tokens, size_t n_tokens, const float **logits) {
    if (!decoder || !tokens || !n_tokens)
        return AG__FAIL(AG_ERR_INVALID, "ag_decoder_feed: there is no decoder or no token");
    if (n_tokens > decoder->capacity - decoder->n_tokens)
        return AG__FAIL(AG_ERR_INVALID,
                        "the decoder holds %zu of its %zu tokens, and has no room for %zu more",
                        decoder->n_tokens, decoder->capacity, n_tokens);
    AG__TRY(ag__check_tokens(decoder->model, tokens, NULL, n_tokens, NULL));
    for (size_t done = 0, count; done < n_tokens; done += count) {
        bool is_last   = done + 1 == n_tokens;
        count          = is_last ? 1 : ag__min(PREFILL_TOKENS, n_tokens - 1 - done);
        ag__pass *pass = count > 1 && decoder->prefill ? decoder->prefill : decoder->decode;
        AG__TRY(append(pass, decoder->n_tokens + done, tokens + done, count, is_last));
    }
    decoder->n_tokens += n_tokens;
    if (logits) *logits = decoder->decode->bound.feeds[AG__LOGITS];
    return AG_OK;
}

void ag_decoder_rewind(ag_decoder *decoder, size_t n_tokens) {
    if (decoder) decoder->n_tokens = ag__min(decoder->n_tokens, n_tokens);
}
