#include "text/generate/completion.h"

#include <stdlib.h>

ag_status ag__sampler_for(const ag_generator_options *options, const ag_tokenizer *tokenizer,
                          ag_sampler **out) {
    const ag_sampler_options sampling = {
        sizeof sampling, options->temperature,        options->top_k, options->top_p,
        options->seed,   options->repetition_penalty, options->min_p, tokenizer};
    return ag_sampler_create(&sampling, out);
}

/* What stands before a document in a data set. */
static ag_status start_document(const ag_tokenizer *tokenizer, int32_t *id) {
    *id = tokenizer->before.count > 0 ? tokenizer->before.items[0] : tokenizer->end_of_text_id;
    for (size_t i = 0; *id == AG__NO_TOKEN && i < tokenizer->vocab_size; i++)
        if (ag__span_is(ag__token_bytes(tokenizer, (int32_t)i), "\n")) *id = (int32_t)i;
    return *id != AG__NO_TOKEN ? AG_OK
                               : AG__FAIL(AG_ERR_INVALID, "this tokenizer needs a prompt to start from");
}

ag_status ag__completion_start(ag__completion *c, const int32_t *prompt, size_t n_prompt, size_t max_tokens) {
    int32_t start;
    if (n_prompt == 0) {
        AG__TRY(start_document(c->tokenizer, &start));
        prompt   = &start;
        n_prompt = 1;
    }
    ag__ids copy = {0};
    AG__TRY(ag__ids_append(&copy, prompt, n_prompt));
    ag__completion_free(c);
    *c = (ag__completion){c->model,   c->tokenizer,
                          copy,       n_prompt,
                          max_tokens, .turn_end = ag__chat_open_turn_end(c->tokenizer, copy.items, n_prompt)};
    ag__string_append(&c->text, "", 0);
    return c->text.failed ? AG__NO_MEMORY() : AG_OK;
}

void ag__completion_free(ag__completion *c) {
    free(c->sequence.items);
    free(c->text.data);
    free(c->partial.data);
    *c = (ag__completion){c->model, .tokenizer = c->tokenizer};
}

/* Moves the characters that these bytes complete into the text. */
static ag_status add_bytes(ag__completion *c, ag__span bytes) {
    ag__span_append(&c->partial, bytes);
    size_t taken = ag__append_repaired(&c->text, ag__span_of_string(&c->partial), c->is_done);
    if (c->partial.failed || c->text.failed) return AG__NO_MEMORY();
    c->partial.length -= taken;
    memmove(c->partial.data, c->partial.data + taken, c->partial.length);
    return AG_OK;
}

ag_status ag__completion_end(ag__completion *c) {
    c->is_done = true;
    return add_bytes(c, ag__span_of(""));
}

ag_status ag__completion_advance(ag__completion *c, ag_sampler *sampler, const float *logits) {
    const ag_tokenizer *tokenizer = c->tokenizer;
    size_t  n_choices = ag__min(ag_model_vocab_size(c->model), tokenizer->is_bytes ? 256 : SIZE_MAX);
    int32_t id;
    AG__TRY(ag_sampler_pick(sampler, logits, n_choices, c->sequence.items, c->sequence.count, &id));
    AG__TRY(ag__ids_append(&c->sequence, &id, 1));
    c->has_stopped = id == c->turn_end || ag__is_stop_id(tokenizer, id);
    if (c->has_stopped) return ag__completion_end(c);
    c->is_done = c->sequence.count - c->n_prompt == c->max_tokens ||
                 c->sequence.count - 1 == ag_model_max_positions(c->model);
    return add_bytes(c, ag__token_bytes(tokenizer, id));
}
