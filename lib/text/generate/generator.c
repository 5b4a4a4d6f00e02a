/* Generation: a decoder, a sampler, and the text of the tokens as they come. */
#include <anegrad/batch.h>
#include <anegrad/generate.h>

#include "base/clock.h"
#include "base/options.h"
#include "text/generate/completion.h"

#include <stdlib.h>

enum { CACHE_STEP = 64, MOST_RESERVED_TOKENS = 1024 };

struct ag_generator {
    ag_model            *model;
    ag_generator_options options;
    ag_sampler          *sampler;

    ag_decoder    *decoder;
    size_t         capacity;
    ag__completion completion;
    size_t         n_cached; /* how many of its tokens the decoder holds */
};

ag_status ag_generator_create(ag_model *model, const ag_tokenizer *tokenizer,
                              const ag_generator_options *options, ag_generator **out) {
    *out = NULL;
    ag_generator_options read;
    AG__TRY(ag__options_read(options, &read, sizeof read, "ag_generator_options"));
    if (read.max_tokens == 0) read.max_tokens = AG__DEFAULT_MAX_TOKENS;
    ag_sampler *sampler;
    AG__TRY(ag__sampler_for(&read, tokenizer, &sampler));
    *out = calloc(1, sizeof **out);
    if (!*out) {
        ag_sampler_destroy(sampler);
        return AG__NO_MEMORY();
    }
    **out = (ag_generator){model, read, sampler, .completion = {.model = model, .tokenizer = tokenizer}};
    return AG_OK;
}

void ag_generator_destroy(ag_generator *generator) {
    if (!generator) return;
    ag_decoder_destroy(generator->decoder);
    ag_sampler_destroy(generator->sampler);
    ag__completion_free(&generator->completion);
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
    const ag__ids *sequence = &g->completion.sequence;
    AG__TRY(reserve(g, sequence->count));
    ag_decoder_rewind(g->decoder, g->n_cached);
    AG__TRY(
        ag_decoder_feed(g->decoder, sequence->items + g->n_cached, sequence->count - g->n_cached, logits));
    g->n_cached = sequence->count;
    return AG_OK;
}

/* The prompt's last token is always fed again, for its logits. */
static ag_status set_prompt(ag_generator *g, const int32_t *prompt, size_t n_prompt) {
    ag__completion *c = &g->completion;
    g->n_cached =
        n_prompt ? ag__common_prefix(c->sequence.items, prompt, ag__min(g->n_cached, n_prompt - 1)) : 0;
    AG__TRY(ag__completion_start(c, prompt, n_prompt, g->options.max_tokens));
    return reserve(g, c->n_prompt + ag__min(g->options.max_tokens, MOST_RESERVED_TOKENS));
}

static ag_status decode(ag_generator *g, const float *logits) {
    ag__completion *c = &g->completion;
    for (;;) {
        size_t start = c->text.length;
        AG__TRY(ag__completion_advance(c, g->sampler, logits));
        bool is_cancelled =
            g->options.on_text &&
            g->options.on_text(g->options.on_text_user, c->text.data + start, c->text.length - start);
        if (c->is_done) return AG_OK;
        ag_status status = is_cancelled ? AG_ERR_CANCELLED : feed(g, &logits);
        if (status == AG_ERR_CANCELLED) return ag__completion_end(c);
        AG__TRY(status);
    }
}

ag_status ag_generator_run(ag_generator *generator, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result) {
    const ag__completion *c     = &generator->completion;
    double                began = ag__now();
    const float          *logits;
    AG__TRY(set_prompt(generator, prompt, n_prompt));
    size_t n_reused = generator->n_cached;
    AG__TRY(feed(generator, &logits));
    double prompted = ag__now();
    AG__TRY(decode(generator, logits));

    ag_generation generation = {
        .ids            = c->sequence.items + c->n_prompt,
        .n_ids          = c->sequence.count - c->n_prompt,
        .text           = c->text.data,
        .length         = c->text.length,
        .n_reused       = n_reused,
        .prompt_seconds = prompted - began,
        .decode_seconds = ag__now() - prompted,
    };
    ag__result_write(result, &generation, sizeof generation);
    return AG_OK;
}
