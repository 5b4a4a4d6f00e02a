/* Decoding, with a KV cache for each of several sequences.
 *
 * Prompts go through prefill passes, which stop after the last cache is written. The last token of each
 * sequence then goes through one decode pass, which gives the logits. The ANE's ports are 64 wide either way,
 * so there one plan does both.
 *
 * The decoder keeps its sequences' tokens, so it can fill a cache again whenever that is of no use: after a
 * rewind past what a sliding window's ring has kept, or when LongRoPE or the adapter switches. */
#include "base/options.h"
#include "cpu/cpu.h"
#include "inference/examples.h"
#include "inference/feeds.h"
#include "inference/forward.h"
#include "inference/memory.h"
#include "model/model.h"

#include <stdlib.h>

enum { PREFILL_TOKENS = 512, CPU_COLUMN_ALIGN = 16, MAX_SEQUENCES = 4096 };

typedef struct sequence {
    int32_t *tokens;
    size_t   n_tokens, n_before; /* the second is from before the call in hand */
    size_t   n_cached;           /* of those tokens */
    size_t   n_written;          /* positions that the cache has been given since it was last empty */
    bool     is_long;            /* its cached keys are past LongRoPE's switch */
} sequence;

struct ag_decoder {
    ag_model          *model;
    ag_decoder_options options;
    sequence          *sequences;
    int32_t           *tokens;
    float             *logits;
    bool               skips_adapter; /* as the caches were filled */
    ag__caches         caches;
    ag__executable    *exe;
    ag__columns        columns;
};

/* ---- Plans ---- */

/* One report says that the ANE fails at a softmax whose length is no power of two. Decoding's is over the
 * cache and the new columns, so the cache grows to make it one, if it can. */
static size_t capacity_for_softmax(const ag__plan_spec *spec) {
    size_t n_keys = 1, step = ag__max(1, spec->n_sequences * spec->traits.row_align);
    while (n_keys < spec->n_sequences * spec->cache_capacity + spec->seq)
        n_keys *= 2;
    bool fits = n_keys <= spec->traits.max_extent && (n_keys - spec->seq) % step == 0;
    return fits ? (n_keys - spec->seq) / spec->n_sequences : spec->cache_capacity;
}

static ag__plan_spec spec_for(const ag_decoder *d, size_t n_columns, bool gives_logits) {
    const ag__device_traits *traits = &d->model->device->traits;
    ag__plan_spec            spec = {AG__DECODE, 1, .cache_capacity = d->options.capacity, .traits = *traits,
                                     .is_packed = true};
    spec.n_sequences              = d->options.n_sequences;
    if (traits->own_ports) {
        spec.seq            = ag__device_pitch(traits, spec.n_sequences);
        spec.n_selected     = spec.n_sequences;
        spec.cache_capacity = capacity_for_softmax(&spec);
    } else {
        spec.seq = n_columns <= AG__MAX_DOT_COLUMNS ? n_columns : ag__round_up(n_columns, CPU_COLUMN_ALIGN);
        spec.n_selected = gives_logits ? spec.seq : 1;
    }
    return spec;
}

static size_t prefill_width(const ag_decoder *d) {
    return spec_for(d, ag__min(PREFILL_TOKENS, d->options.capacity * d->options.n_sequences), false).seq;
}

static ag_status set_up(ag_decoder *d) {
    size_t capacity = d->options.capacity, count = d->options.n_sequences;
    AG__TRY(ag__model_prepare(d->model));
    AG__TRY(ag__decoder_check_memory(d->model, spec_for(d, prefill_width(d), false)));
    d->sequences = calloc(count, sizeof *d->sequences);
    d->tokens    = calloc(count * capacity, sizeof *d->tokens);
    d->logits    = calloc(count * d->model->graph->vocab_size, sizeof *d->logits);
    if (!d->sequences || !d->tokens || !d->logits) return AG__NO_MEMORY();
    for (size_t i = 0; i < count; i++)
        d->sequences[i].tokens = d->tokens + i * capacity;
    return ag__executable_create(d->model->runtime, &d->caches, &d->exe);
}

ag_status ag_decoder_create_with(ag_model *model, const ag_decoder_options *given, ag_decoder **out) {
    ag_decoder_options options;
    if (out) *out = NULL;
    if (!model || !out) return AG__FAIL(AG_ERR_INVALID, "ag_decoder_create: the model or the result is NULL");
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_decoder_options"));
    options.n_sequences = options.n_sequences ? options.n_sequences : 1;
    if (options.capacity == 0 || options.capacity > INT32_MAX)
        return AG__FAIL(AG_ERR_INVALID, "a decoder cannot hold %zu tokens", options.capacity);
    if (options.n_sequences > MAX_SEQUENCES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "a decoder has at most %d sequences", MAX_SEQUENCES);
    ag_decoder *decoder = calloc(1, sizeof *decoder);
    if (!decoder) return AG__NO_MEMORY();
    *decoder         = (ag_decoder){.model = model, .options = options};
    ag_status status = set_up(decoder);
    if (status == AG_OK)
        *out = decoder;
    else
        ag_decoder_destroy(decoder);
    return status;
}

ag_status ag_decoder_create(ag_model *model, size_t capacity, ag_decoder **out) {
    return ag_decoder_create_with(
        model, &(ag_decoder_options){sizeof(ag_decoder_options), .capacity = capacity}, out);
}

void ag_decoder_destroy(ag_decoder *decoder) {
    if (!decoder) return;
    ag__executable_destroy(decoder->exe);
    ag__caches_free(decoder->model->device, &decoder->caches);
    free(decoder->columns.memory.items);
    free(decoder->sequences);
    free(decoder->tokens);
    free(decoder->logits);
    free(decoder);
}

/* ---- Rewinding and copying ---- */

/* A ring has lost the keys that later ones took the place of. */
static void rewind_sequence(const ag_decoder *d, sequence *s, size_t n_tokens) {
    s->n_tokens = ag__min(s->n_tokens, n_tokens);
    s->n_cached = ag__min(s->n_cached, n_tokens);
    for (size_t i = 0; i < d->caches.count; i++) {
        const ag__plan_cache *cache = &d->caches.items[i].shape;
        bool                  wraps = cache->window && s->n_written > cache->capacity;
        if (wraps && s->n_written - s->n_cached > cache->capacity - cache->window + 1) s->n_cached = 0;
    }
    if (s->n_cached == 0) s->n_written = 0;
}

void ag_decoder_rewind(ag_decoder *decoder, size_t n_tokens) {
    if (decoder) rewind_sequence(decoder, decoder->sequences, n_tokens);
}

static ag_status copy_cache(const ag_decoder *d, const ag__cache *cache, size_t from, size_t to,
                            size_t n_columns) {
    size_t element_bytes = ag__dtype_bytes(d->model->device->traits.precision);
    size_t ring_bytes    = cache->shape.capacity * element_bytes;
    AG__TRY(ag__buffer_lock(d->model->device, &cache->buffer, true));
    for (size_t at = 0; at < cache->shape.size_bytes; at += d->options.n_sequences * ring_bytes) {
        char *row = (char *)cache->buffer.data + at;
        memcpy(row + to * ring_bytes, row + from * ring_bytes,
               ag__min(n_columns * element_bytes, ring_bytes));
    }
    ag__buffer_unlock(d->model->device, &cache->buffer, true);
    return AG_OK;
}

ag_status ag_decoder_copy(ag_decoder *d, size_t from, size_t to, size_t n_tokens) {
    if (!d || from >= d->options.n_sequences || to >= d->options.n_sequences)
        return AG__FAIL(AG_ERR_INVALID, "ag_decoder_copy: the decoder has no such sequence");
    sequence source = d->sequences[from], *target = &d->sequences[to];
    if (n_tokens > source.n_tokens)
        return AG__FAIL(AG_ERR_INVALID, "sequence %zu has %zu tokens, not %zu", from, source.n_tokens,
                        n_tokens);
    rewind_sequence(d, &source, n_tokens);
    source.tokens = memmove(target->tokens, source.tokens, n_tokens * sizeof(int32_t));
    *target       = (sequence){source.tokens, .n_tokens = n_tokens};
    for (size_t i = 0; from != to && i < d->caches.count; i++)
        AG__TRY(copy_cache(d, &d->caches.items[i], from, to, source.n_cached));
    *target = source;
    return AG_OK;
}

/* ---- Feeding ---- */

/* The tokens of a sequence that this kind of pass has still to run. */
static size_t count_due(const sequence *s, bool is_decode, size_t n_held_back) {
    if (s->n_tokens == s->n_before) return 0;
    return s->n_tokens - s->n_cached - (is_decode ? 0 : n_held_back);
}

static size_t put_sequence(ag_decoder *d, size_t index, size_t column, size_t count) {
    sequence    *s = &d->sequences[index];
    ag__columns *c = &d->columns;
    for (size_t i = 0; i < count; i++) {
        c->tokens[column + i]                      = s->tokens[s->n_cached + i];
        c->lengths[column + i]                     = (int32_t)s->n_tokens;
        c->layout[AG__LAYOUT_END][column + i]      = (int32_t)(column + count);
        c->layout[AG__LAYOUT_POSITION][column + i] = (int32_t)(s->n_cached + i);
        c->layout[AG__LAYOUT_SEQUENCE][column + i] = (int32_t)index;
        c->layout[AG__LAYOUT_CACHED][column + i]   = (int32_t)s->n_cached;
    }
    s->n_written = ag__max(s->n_written, s->n_cached + count);
    return column + count;
}

static void read_logits(const ag_decoder *d, size_t n_columns) {
    size_t         vocab_size = d->model->graph->vocab_size, width = d->exe->bound.plan->spec.n_selected;
    ag__rows       feed      = {d->exe->bound.feeds[AG__LOGITS], width * sizeof(float), AG__F32};
    const int32_t *sequences = d->columns.layout[AG__LAYOUT_SEQUENCE];
    for (size_t column = 0, count; column < n_columns; column += count) {
        for (count = 1;
             column + count < n_columns && sequences[column + count] == sequences[column] + (int32_t)count;)
            count++;
        float *to = d->logits + (size_t)sequences[column] * vocab_size;
        if (width == 1)
            memcpy(to, feed.data, vocab_size * sizeof *to);
        else
            d->model->device->host->isa->transpose((ag__rows){(char *)to, vocab_size * sizeof *to, AG__F32},
                                                   ag__rows_from(feed, 0, column), vocab_size, count);
    }
}

/* Runs one pass over what is due, and says whether there was any. */
static ag_status run_pass(ag_decoder *d, bool is_decode, size_t n_held_back, bool *has_run) {
    size_t n_columns = 0, n_sequences = d->options.n_sequences;
    for (size_t i = 0; i < n_sequences; i++)
        n_columns += count_due(&d->sequences[i], is_decode, n_held_back);
    if (!is_decode) n_columns = ag__min(n_columns, prefill_width(d));
    *has_run = n_columns > 0;
    if (!*has_run) return AG_OK;

    ag__plan_spec spec = spec_for(d, n_columns, is_decode);
    ag__executable_begin(d->exe);
    AG__TRY(ag__executable_select(d->exe, spec));
    AG__TRY(ag__columns_reset(&d->columns, d->exe->bound.plan->padded_seq, 0));
    for (size_t i = 0, column = 0; i < n_sequences; i++)
        column = put_sequence(
            d, i, column, ag__min(n_columns - column, count_due(&d->sequences[i], is_decode, n_held_back)));
    ag__feed_columns(d->exe, &d->columns, 1);
    size_t n_tasks = is_decode ? 0 : d->exe->bound.plan->n_cache_tasks;
    if (is_decode || n_tasks) AG__TRY(ag__executable_run_in_range(d->exe, n_tasks));
    for (size_t column = 0; column < n_columns; column++)
        d->sequences[d->columns.layout[AG__LAYOUT_SEQUENCE][column]].n_cached++;
    if (is_decode) read_logits(d, n_columns);
    return AG_OK;
}

static ag_status run_passes(ag_decoder *d, bool wants_logits) {
    for (bool has_run = true; has_run;)
        AG__TRY(run_pass(d, false, wants_logits, &has_run));
    bool unused;
    if (wants_logits) AG__TRY(run_pass(d, true, 0, &unused));
    return ag__model_check_files(d->model);
}

static ag_status check_room(const ag_decoder *d, const ag_batch *batch) {
    if (batch->n_examples > d->options.n_sequences)
        return AG__FAIL(AG_ERR_INVALID, "the batch has %zu examples, and the decoder only %zu sequences",
                        batch->n_examples, d->options.n_sequences);
    for (size_t i = 0; i < batch->n_examples; i++) {
        size_t n_tokens = d->sequences[i].n_tokens;
        if (batch->lengths[i] > d->options.capacity - n_tokens)
            return AG__FAIL(AG_ERR_INVALID,
                            "the decoder holds %zu of its %zu tokens, and has no room for %zu more", n_tokens,
                            d->options.capacity, batch->lengths[i]);
        AG__TRY(ag__check_positions(d->model->graph, n_tokens + batch->lengths[i]));
    }
    return AG_OK;
}

static void append(ag_decoder *d, const ag_batch *batch) {
    size_t switch_length = ag__rope_switch_length(d->model->graph);
    for (size_t i = 0, first = 0; i < d->options.n_sequences; i++) {
        sequence *s = &d->sequences[i];
        s->n_before = s->n_tokens;
        for (size_t j = 0; i < batch->n_examples && j < batch->lengths[i]; j++)
            s->tokens[s->n_tokens++] = batch->tokens[first++];
        bool is_long = switch_length && s->n_tokens > switch_length;
        if (is_long != s->is_long || d->skips_adapter != d->model->graph->lora.is_off)
            s->n_cached = s->n_written = 0;
        s->is_long = is_long;
    }
    d->skips_adapter = d->model->graph->lora.is_off;
}

ag_status ag_decoder_feed_batch(ag_decoder *d, const ag_batch *given, const float **logits) {
    ag_batch batch;
    size_t   n_tokens;
    if (!d) return AG__FAIL(AG_ERR_INVALID, "ag_decoder_feed: the decoder is NULL");
    AG__TRY(ag__batch_read(given, &batch));
    AG__TRY(check_room(d, &batch));
    AG__TRY(ag__batch_check(d->model->graph, &batch, &n_tokens));
    append(d, &batch);
    d->exe->stop     = (ag__stop){d->options.should_stop, d->options.should_stop_user};
    ag_status status = run_passes(d, logits != NULL);
    status           = ag__model_explain(d->model, status, logits ? d->logits : NULL,
                                         batch.n_examples * d->model->graph->vocab_size);
    for (size_t i = 0; status != AG_OK && i < batch.n_examples; i++)
        rewind_sequence(d, &d->sequences[i], d->sequences[i].n_before);
    if (status == AG_OK && logits) *logits = d->logits;
    return status;
}

ag_status ag_decoder_feed(ag_decoder *decoder, const int32_t *tokens, size_t n_tokens, const float **logits) {
    if (!decoder || !tokens || !n_tokens)
        return AG__FAIL(AG_ERR_INVALID, "ag_decoder_feed: there is no decoder or no token");
    ag_batch batch = {.size = sizeof batch, .n_examples = 1, .lengths = &n_tokens, .tokens = tokens};
    return ag_decoder_feed_batch(decoder, &batch, logits);
}
