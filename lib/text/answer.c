/* A model's answers to many prompts: scored against a data set's replies, or written beside their rows. */
#include "text/answer.h"

#include "base/file.h"
#include "base/options.h"
#include "text/data/dataset.h"
#include "text/data/prompts.h"
#include "text/generate/batching.h"
#include "text/jinja/builtin.h"

#include <stdlib.h>

typedef struct answering {
    ag_answer_options    options;
    ag_generator_options sampling;
    ag_answer_totals     totals;
    AG__LIST(ag__request) requests;

    /* For scores. A request's expected reply follows its prompt, in the arena. */
    ag__arena arena;
    AG__LIST(size_t) expected_lengths;

    /* For files. */
    ag__prompts prompts;
    ag__writer  writer;
} answering;

static ag_status start(answering *a, const ag_answer_options *options) {
    AG__TRY(ag__options_read(options, &a->options, sizeof a->options, "ag_answer_options"));
    return ag__options_read(a->options.sampling, &a->sampling, sizeof a->sampling, "ag_generator_options");
}

static ag_status finish(answering *a, ag_status status, ag_answer_totals *totals) {
    ag__result_write(totals, &a->totals, sizeof a->totals);
    free(a->requests.items);
    free(a->expected_lengths.items);
    ag__arena_free(&a->arena);
    ag__prompts_free(&a->prompts);
    return status;
}

static ag_status run(answering *a, ag_model *model, const ag_tokenizer *tokenizer, ag__completion_fn take) {
    const ag__requests requests = {a->requests.items, a->requests.count, take, a};
    return ag__complete_all(model, tokenizer, &requests, &a->sampling, a->options.batch, &a->totals);
}

static ag_status report(const answering *a, const ag__completion *c, ag_answer answer) {
    if (!a->options.on_answer) return AG_OK;
    char *prompt;
    AG__TRY(ag_tokenizer_decode(c->tokenizer, c->sequence.items, c->n_prompt, &prompt, NULL));
    answer.prompt     = prompt;
    answer.text       = c->text.data;
    bool is_cancelled = a->options.on_answer(a->options.on_answer_user, &answer);
    ag_free(prompt);
    return is_cancelled ? AG__FAIL(AG_ERR_CANCELLED, "the answers were cancelled") : AG_OK;
}

/* ---- Exact match ---- */

size_t ag__reply_length(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids) {
    for (size_t length = 0; length < n_ids; length++) {
        if (ids[length] == AG_NO_TARGET || ids[length] == ag_tokenizer_turn_end_id(tokenizer)) return length;
        if (ag__is_stop_id(tokenizer, ids[length])) return length;
    }
    return n_ids;
}

/* Each run of trained tokens is a reply, and all before it is its prompt. A reply with no end token, as with
 * a model of bytes, can only be compared at its own length. */
static ag_status add_replies(answering *a, const ag_tokenizer *tokenizer, int32_t *ids, size_t length) {
    ids[0] &= ~AG__EXAMPLE_FLAGS;
    for (size_t first = 1, end; first < length; first = end + 1) {
        for (end = first; end < length && ids[end] & AG__TRAINED; end++)
            ids[end] &= ~AG__EXAMPLE_FLAGS;
        if (end == first) continue;
        ag__request *request    = AG__PUSH(&a->requests);
        size_t      *n_expected = AG__PUSH(&a->expected_lengths);
        if (!request || !n_expected) return AG__NO_MEMORY();
        *n_expected = ag__reply_length(tokenizer, ids + first, end - first);
        *request    = (ag__request){ids, first,
                                    *n_expected + (*n_expected < end - first ? AG__SPARE_ANSWER_TOKENS : 0)};
    }
    return AG_OK;
}

static ag_status list_replies(answering *a, const ag_tokenizer *tokenizer, const ag_dataset *dataset) {
    if (dataset->info.n_cut || dataset->n_too_long)
        return AG__FAIL(AG_ERR_INVALID, "exact match needs whole examples, and these need a --seq of %zu",
                        dataset->info.longest_example);
    if (dataset->n_train_examples == dataset->info.n_examples)
        return AG__FAIL(AG_ERR_INVALID,
                        "exact match needs prompts with replies, and the held-out data has none");
    AG__TRY(ag__dataset_check_files(dataset));
    for (size_t i = dataset->n_train_examples; i < dataset->info.n_examples; i++) {
        ag__example example = ag__example_at(&dataset->examples, i);
        int32_t    *ids     = ag__arena_alloc(&a->arena, example.length, sizeof *ids);
        if (!ids) return AG__NO_MEMORY();
        ag__token_store_read(&dataset->parts[AG__EXAMPLE_PART], example.start, example.length, ids);
        AG__TRY(add_replies(a, tokenizer, ids, example.length));
    }
    return AG_OK;
}

static ag_status score(void *user, size_t index, const ag__completion *c) {
    answering         *a       = user;
    const ag__request *request = &a->requests.items[index];
    char              *expected;
    size_t             length;
    AG__TRY(ag_tokenizer_decode(c->tokenizer, request->prompt + request->n_prompt,
                                a->expected_lengths.items[index], &expected, &length));
    ag__span wanted   = ag__python_strip((ag__span){expected, length}, AG__STRIP_BOTH);
    ag__span given    = ag__python_strip(ag__span_of_string(&c->text), AG__STRIP_BOTH);
    bool     is_match = ag__span_equal(given, wanted);
    a->totals.n_matches += is_match;
    ag_status status =
        report(a, c, (ag_answer){sizeof(ag_answer), index, .expected = expected, .is_match = is_match});
    ag_free(expected);
    return status;
}

ag_status ag_model_exact_match(ag_model *model, const ag_tokenizer *tokenizer, const ag_dataset *dataset,
                               const ag_answer_options *options, ag_answer_totals *totals) {
    if (!model || !tokenizer || !dataset)
        return AG__FAIL(AG_ERR_INVALID, "ag_model_exact_match: an argument is NULL");
    answering a      = {0};
    ag_status status = start(&a, options);
    if (status == AG_OK) status = list_replies(&a, tokenizer, dataset);
    if (status == AG_OK) status = run(&a, model, tokenizer, score);
    return finish(&a, status, totals);
}

/* ---- Files of prompts ---- */

static ag_status write_row(void *user, size_t index, const ag__completion *c) {
    answering  *a    = user;
    const char *row  = a->prompts.items[index].row;
    ag__string  line = {0};
    ag__string_append(&line, row, strlen(row) - 1);
    ag__string_printf(&line, ",\"" AG__ANSWER_KEY "\":");
    ag__json_append_string(&line, c->text.data, c->text.length);
    ag__string_printf(&line, "}\n");
    if (!line.failed) ag__writer_write(&a->writer, line.data, line.length);
    free(line.data);
    if (line.failed) return AG__NO_MEMORY();
    if (a->writer.error_number) return AG__FILE_ERROR(a->writer.path, "write", a->writer.error_number);
    return report(a, c, (ag_answer){sizeof(ag_answer), .index = index});
}

static ag_status write_answers(answering *a, ag_model *model, const ag_tokenizer *tokenizer,
                               const char *out) {
    size_t max_tokens = a->sampling.max_tokens ? a->sampling.max_tokens : AG__DEFAULT_MAX_TOKENS;
    for (const ag__prompt *p = a->prompts.items; p < a->prompts.items + a->prompts.count; p++) {
        ag__request *request = AG__PUSH(&a->requests);
        if (!request) return AG__NO_MEMORY();
        *request = (ag__request){p->ids.items, p->ids.count, max_tokens};
    }
    AG__TRY(ag__writer_open(&a->writer, out));
    ag_status status = run(a, model, tokenizer, write_row);
    if (status == AG_OK || (status == AG_ERR_CANCELLED && a->totals.n_answers))
        AG__TRY(ag__writer_commit(&a->writer));
    else
        ag__writer_discard(&a->writer);
    return status;
}

ag_status ag_model_answer_files(ag_model *model, const char *const *paths, size_t n_paths,
                                const ag_dataset_options *reading, const char *out,
                                const ag_answer_options *options, ag_answer_totals *totals) {
    ag_dataset_options read;
    AG__TRY(ag__options_read(reading, &read, sizeof read, "ag_dataset_options"));
    if (!model || !paths || !n_paths || !out || !read.tokenizer)
        return AG__FAIL(AG_ERR_INVALID,
                        "ag_model_answer_files: an argument is NULL, or there is no tokenizer");
    answering a      = {0};
    ag_status status = start(&a, options);
    if (status == AG_OK)
        status = ag__prompts_read(paths, n_paths, &read, ag_model_max_positions(model), &a.prompts);
    if (status == AG_OK) status = write_answers(&a, model, read.tokenizer, out);
    return finish(&a, status, totals);
}
