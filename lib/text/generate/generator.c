/* Generation: a decoder, a sampler, and the text of the tokens as they come. */
#include <anegrad/batch.h>
#include <anegrad/generate.h>

#include "base/clock.h"
#include "base/options.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

enum { DEFAULT_MAX_TOKENS = 256, CACHE_STEP = 64, MOST_RESERVED_TOKENS = 1024 };

struct ag_generator {
    ag_model            *model;
    const ag_tokenizer  *tokenizer;
    ag_generator_options options;
    ag_sampler          *sampler;

    ag_decoder *decoder;
    size_t      capacity;
    ag__ids     sequence; /* the last prompt, and the tokens that followed */
    size_t      n_cached; /* how many of them the decoder holds */

    ag__string text;
    ag__string partial; /* the bytes of a character that is not whole yet */
};

ag_status ag_generator_create(ag_model *model, const ag_tokenizer *tokenizer,
                              const ag_generator_options *options, ag_generator **out) {
    *out = NULL;
    ag_generator_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_generator_options"));
    if (read.max_tokens == 0) read.max_tokens = DEFAULT_MAX_TOKENS;
    const ag_sampler_options sampling = {sizeof sampling, read.temperature,        read.top_k, read.top_p,
                                         read.seed,       read.repetition_penalty, read.min_p, tokenizer};
    ag_sampler              *sampler;
    AG__TRY(ag_sampler_create(&sampling, &sampler));
    *out = calloc(1, sizeof **out);
    if (!*out) {
        ag_sampler_destroy(sampler);
        return AG__NO_MEMORY();
    }
    **out = (ag_generator){model, tokenizer, read, .sampler = sampler};
    return AG_OK;
}

void ag_generator_destroy(ag_generator *generator) {
    if (!generator) return;
    ag_decoder_destroy(generator->decoder);
    ag_sampler_destroy(generator->sampler);
    free(generator->sequence.items);
    free(generator->text.data);
    free(generator->partial.data);
    free(generator);
}

/* A cache that is too small is replaced by one at least twice as large, and refilled. */
static ag_status reserve(ag_generator *g, size_t n_tokens) {
    if (g->decoder && n_tokens <= g->capacity) return AG_OK;
    size_t capacity = ag__round_up(ag__max(n_tokens, 2 * g->capacity), CACHE_STEP);
    ag_decoder_destroy(g->decoder);
    g->decoder                       = NULL;
    g->n_cached                      = 0;
    const ag_decoder_options options = {sizeof options, capacity, .should_stop = g->options.should_stop,
                                        .should_stop_user = g->options.should_stop_user};
    AG__TRY(ag_decoder_create_with(g->model, &options, &g->decoder));
    g->capacity = capacity;
    return AG_OK;
}

static ag_status feed(ag_generator *g, const float **logits) {
    AG__TRY(reserve(g, g->sequence.count));
    ag_decoder_rewind(g->decoder, g->n_cached);
    AG__TRY(ag_decoder_feed(g->decoder, g->sequence.items + g->n_cached, g->sequence.count - g->n_cached,
                            logits));
    g->n_cached = g->sequence.count;
    return AG_OK;
}

/* What stands before a document in a data set. */
static ag_status start_document(const ag_tokenizer *tokenizer, int32_t *id) {
    *id = tokenizer->before.count > 0 ? tokenizer->before.items[0] : tokenizer->end_of_text_id;
    for (size_t i = 0; *id == AG__NO_TOKEN && i < tokenizer->vocab_size; i++)
        if (ag__span_is(ag__token_bytes(tokenizer, (int32_t)i), "\n")) *id = (int32_t)i;
    return *id != AG__NO_TOKEN ? AG_OK
                               : AG__FAIL(AG_ERR_INVALID, "this tokenizer needs a prompt to start from");
}

/* The prompt's last token is always fed again, for its logits. */
static ag_status set_prompt(ag_generator *g, const int32_t *prompt, size_t n_prompt) {
    int32_t start;
    if (n_prompt == 0) {
        AG__TRY(start_document(g->tokenizer, &start));
        prompt   = &start;
        n_prompt = 1;
    }
    size_t n_shared = 0;
    while (n_shared < ag__min(g->n_cached, n_prompt - 1) && g->sequence.items[n_shared] == prompt[n_shared])
        n_shared++;
    ag__ids copy = {0}; /* the prompt may be the last result's ids */
    AG__TRY(ag__ids_append(&copy, prompt, n_prompt));
    free(g->sequence.items);
    g->sequence = copy;
    g->n_cached = n_shared;
    return reserve(g, n_prompt + ag__min(g->options.max_tokens, MOST_RESERVED_TOKENS));
}

static bool is_stop(const ag_tokenizer *tokenizer, int32_t id) {
    for (size_t i = 0; i < tokenizer->stop_ids.count; i++)
        if (tokenizer->stop_ids.items[i] == id) return true;
    return false;
}

/* Adds bytes to the text, and passes on the characters that they complete. */
static ag_status emit(ag_generator *g, ag__span bytes, bool is_last, bool *is_cancelled) {
    size_t start = g->text.length;
    ag__span_append(&g->partial, bytes);
    ag__string_append(&g->text, "", 0);
    size_t taken = ag__append_repaired(&g->text, ag__span_of_string(&g->partial), is_last);
    if (g->partial.failed || g->text.failed) return AG__NO_MEMORY();
    g->partial.length -= taken;
    memmove(g->partial.data, g->partial.data + taken, g->partial.length);
    if (g->options.on_text && !*is_cancelled)
        *is_cancelled =
            g->options.on_text(g->options.on_text_user, g->text.data + start, g->text.length - start);
    return AG_OK;
}

static ag_status decode(ag_generator *g, const float *logits) {
    size_t  n_choices    = ag__min(ag_model_vocab_size(g->model), g->tokenizer->is_bytes ? 256 : SIZE_MAX);
    int32_t turn_end     = ag__chat_open_turn_end(g->tokenizer, g->sequence.items, g->sequence.count), id;
    bool    is_cancelled = false;
    for (size_t n_new = 1;; n_new++) {
        AG__TRY(ag_sampler_pick(g->sampler, logits, n_choices, g->sequence.items, g->sequence.count, &id));
        AG__TRY(ag__ids_append(&g->sequence, &id, 1));
        bool stops   = id == turn_end || is_stop(g->tokenizer, id),
             is_last = stops || n_new == g->options.max_tokens ||
                       g->sequence.count - 1 == ag_model_max_positions(g->model);
        AG__TRY(emit(g, stops ? ag__span_of("") : ag__token_bytes(g->tokenizer, id), is_last, &is_cancelled));
        if (is_last) return AG_OK;
        ag_status status = is_cancelled ? AG_ERR_CANCELLED : feed(g, &logits);
        if (status == AG_ERR_CANCELLED) return emit(g, ag__span_of(""), true, &(bool){true});
        AG__TRY(status);
    }
}

ag_status ag_generator_run(ag_generator *generator, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result) {
    double       began = ag__now();
    const float *logits;
    generator->text.length = generator->partial.length = 0;
    generator->text.failed = generator->partial.failed = false;
    AG__TRY(set_prompt(generator, prompt, n_prompt));
    size_t n_before = generator->sequence.count, n_reused = generator->n_cached;
    AG__TRY(feed(generator, &logits));
    double prompted = ag__now();
    AG__TRY(decode(generator, logits));

    ag_generation generation = {
        .ids            = generator->sequence.items + n_before,
        .n_ids          = generator->sequence.count - n_before,
        .text           = generator->text.data,
        .length         = generator->text.length,
        .n_reused       = n_reused,
        .prompt_seconds = prompted - began,
        .decode_seconds = ag__now() - prompted,
    };
    ag__result_write(result, &generation, sizeof generation);
    return AG_OK;
}
