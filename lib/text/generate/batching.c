/* Each sequence of the decoder is a slot. A slot whose completion ends takes the next prompt at once, and
 * starts from the cache of whichever slot shares the longest prefix with that prompt. */
#include "text/generate/batching.h"

#include <anegrad/batch.h>

#include "base/clock.h"

#include <stdlib.h>

enum {
    DEFAULT_SLOTS = 16,
    WAITING_PER_SLOT =
        16,           /* finished completions wait for earlier ones, which bounds how far ahead slots run */
    LEAST_PREFIX = 16 /* tokens that are worth a pass of their own, so that others can copy them */
};

typedef struct slot {
    ag__completion *completion; /* NULL while it is free */
    ag_sampler     *sampler;
    ag__ids         cached; /* what the decoder holds */
} slot;

typedef struct batcher {
    ag_model                   *model;
    const ag_tokenizer         *tokenizer;
    const ag__requests         *requests;
    const ag_generator_options *sampling;
    ag_answer_totals           *totals;

    ag_decoder     *decoder;
    size_t          n_slots, ring_size, n_started, n_taken;
    slot           *slots;
    ag__completion *ring;    /* request i is at i % ring_size */
    size_t         *lengths; /* with `tokens`, the next batch */
    ag__ids         tokens;
} batcher;

/* Where memory or the device's extents do not allow so many sequences, it takes fewer. */
static ag_status set_up(batcher *b, size_t batch) {
    ag_decoder_options options = {sizeof options, .should_stop = b->sampling->should_stop,
                                  .should_stop_user = b->sampling->should_stop_user};
    for (const ag__request *r = b->requests->items; r < b->requests->items + b->requests->count; r++)
        options.capacity = ag__max(options.capacity, ag__size_add(ag__max(r->n_prompt, 1), r->max_tokens));
    ag_status status;
    for (b->n_slots = ag__min(batch ? batch : DEFAULT_SLOTS, b->requests->count);; b->n_slots /= 2) {
        options.n_sequences = b->n_slots;
        status              = ag_decoder_create_with(b->model, &options, &b->decoder);
        if (b->n_slots == 1 || (status != AG_ERR_MEMORY && status != AG_ERR_UNSUPPORTED)) break;
    }
    AG__TRY(status);
    b->totals->batch = b->n_slots;
    b->ring_size     = b->n_slots * WAITING_PER_SLOT;
    b->slots         = calloc(b->n_slots, sizeof *b->slots);
    b->lengths       = calloc(b->n_slots, sizeof *b->lengths);
    b->ring          = calloc(b->ring_size, sizeof *b->ring);
    return b->slots && b->lengths && b->ring ? AG_OK : AG__NO_MEMORY();
}

/* Puts a slot's tokens up to `end` into the next batch. Slots must come in order. */
static ag_status add_tokens(batcher *b, slot *s, size_t end) {
    const int32_t *fresh   = s->completion->sequence.items + s->cached.count;
    size_t         n_fresh = b->lengths[s - b->slots] = end - s->cached.count;
    AG__TRY(ag__ids_append(&b->tokens, fresh, n_fresh));
    return ag__ids_append(&s->cached, fresh, n_fresh);
}

static ag_status feed(batcher *b, const float **logits) {
    const ag_batch batch = {sizeof batch, b->n_slots, b->lengths, .tokens = b->tokens.items};
    AG__TRY(ag_decoder_feed_batch(b->decoder, &batch, logits));
    memset(b->lengths, 0, b->n_slots * sizeof *b->lengths);
    b->tokens.count = 0;
    return AG_OK;
}

/* How many of the prompt's tokens a slot has, or is about to have. The last token of each sequence is left
 * out, since it must be fed to give logits. */
static size_t usable_prefix(const slot *s, const ag__ids *prompt) {
    size_t most   = prompt->count - 1;
    size_t cached = ag__common_prefix(s->cached.items, prompt->items, ag__min(s->cached.count, most));
    if (!s->completion) return cached;
    const ag__ids *own    = &s->completion->sequence;
    size_t         coming = ag__common_prefix(own->items, prompt->items, ag__min(own->count - 1, most));
    return coming >= cached + LEAST_PREFIX ? coming : cached;
}

static ag_status reuse_prefix(batcher *b, slot *to, const ag__ids *prompt) {
    slot  *from   = to;
    size_t length = usable_prefix(to, prompt);
    for (slot *s = b->slots; s < b->slots + b->n_slots; s++) {
        size_t usable = usable_prefix(s, prompt);
        if (usable > length) from = s, length = usable;
    }
    if (from->completion && from->cached.count < length) {
        AG__TRY(add_tokens(b, from, length));
        AG__TRY(feed(b, NULL));
    }
    AG__TRY(ag_decoder_copy(b->decoder, (size_t)(from - b->slots), (size_t)(to - b->slots), length));
    b->totals->n_reused += length;
    to->cached.count = 0;
    return ag__ids_append(&to->cached, prompt->items, length);
}

static ag_status start_next(batcher *b, slot *s) {
    const ag__request   *request  = &b->requests->items[b->n_started];
    ag__completion      *c        = &b->ring[b->n_started % b->ring_size];
    ag_generator_options sampling = *b->sampling;
    sampling.seed += b->n_started++;
    *c = (ag__completion){b->model, .tokenizer = b->tokenizer};
    AG__TRY(ag__completion_start(c, request->prompt, request->n_prompt, request->max_tokens));
    ag_sampler_destroy(s->sampler);
    s->sampler = NULL;
    AG__TRY(ag__sampler_for(&sampling, b->tokenizer, &s->sampler));
    AG__TRY(reuse_prefix(b, s, &c->sequence));
    s->completion = c;
    b->totals->n_prompt_tokens += c->n_prompt;
    return AG_OK;
}

static ag_status step(batcher *b) {
    slot *end = b->slots + b->n_slots;
    for (slot *s = b->slots; s < end; s++)
        if (!s->completion && b->n_started < ag__min(b->requests->count, b->n_taken + b->ring_size))
            AG__TRY(start_next(b, s));
    for (slot *s = b->slots; s < end; s++)
        if (s->completion) AG__TRY(add_tokens(b, s, s->completion->sequence.count));
    const float *logits;
    AG__TRY(feed(b, &logits));
    for (slot *s = b->slots; s < end; s++, logits += ag_model_vocab_size(b->model)) {
        if (!s->completion) continue;
        AG__TRY(ag__completion_advance(s->completion, s->sampler, logits));
        b->totals->n_new_tokens++;
        if (s->completion->is_done) s->completion = NULL;
    }
    for (; b->n_taken < b->n_started && b->ring[b->n_taken % b->ring_size].is_done; b->n_taken++) {
        ag__completion *c = &b->ring[b->n_taken % b->ring_size];
        AG__TRY(b->requests->take(b->requests->user, b->n_taken, c));
        b->totals->n_answers++;
        b->totals->n_cut += !c->has_stopped;
        ag__completion_free(c);
    }
    return AG_OK;
}

ag_status ag__complete_all(ag_model *model, const ag_tokenizer *tokenizer, const ag__requests *requests,
                           const ag_generator_options *sampling, size_t batch, ag_answer_totals *totals) {
    if (requests->count == 0) return AG_OK;
    batcher   b      = {model, tokenizer, requests, sampling, .totals = totals};
    double    began  = ag__now();
    ag_status status = set_up(&b, batch);
    while (status == AG_OK && b.n_taken < requests->count)
        status = step(&b);
    totals->seconds += ag__now() - began;
    for (size_t i = 0; b.ring && i < b.ring_size; i++)
        ag__completion_free(&b.ring[i]);
    for (size_t i = 0; b.slots && i < b.n_slots; i++) {
        ag_sampler_destroy(b.slots[i].sampler);
        free(b.slots[i].cached.items);
    }
    ag_decoder_destroy(b.decoder);
    free(b.slots);
    free(b.ring);
    free(b.lengths);
    free(b.tokens.items);
    return status;
}
