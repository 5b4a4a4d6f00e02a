/* anegrad eval: a model's cross-entropy on some data, and how many of its answers are right. */
#include "data_flags.h"
#include "inference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { KEPT_MISSES = 100, SHOWN_MISSES = 10, SHOWN_PROMPT_BYTES = 200 };

typedef struct miss {
    size_t index;
    char  *prompt, *expected, *answer;
} miss;

typedef struct request {
    cli_inference       inference;
    cli_data_flags      data;
    ag_dataset_options  reading;
    ag_evaluate_options scoring;
    bool                json, exact_match;

    ag_answer_totals answers;
    miss             misses[KEPT_MISSES];
    size_t           n_misses;
} request;

static int keep_miss(void *user, const ag_answer *answer) {
    request *r = user;
    if (answer->is_match || r->n_misses == KEPT_MISSES) return 0;
    miss *kept = &r->misses[r->n_misses++];
    *kept = (miss){answer->index, strdup(answer->prompt), strdup(answer->expected), strdup(answer->text)};
    return !kept->prompt || !kept->expected || !kept->answer;
}

/* On one line. The question is at the end of a prompt, so a long one loses its start. */
static void print_field(const char *name, const char *text, size_t most_bytes) {
    size_t length = strlen(text), first = length > most_bytes ? length - most_bytes : 0;
    while ((text[first] & 0xC0) == 0x80)
        first++;
    printf("  %-9s %s", name, first ? "..." : "");
    for (char piece[256]; first < length; fputs(piece, stdout))
        first += ag_escape(text + first, length - first, 0, piece, sizeof piece);
    putchar('\n');
}

static void print_matches(const request *r) {
    size_t n_answers = r->answers.n_answers, n_wrong = n_answers - r->answers.n_matches;
    printf("exact match %.1f%%: %zu of %zu replies\n", 100 * (double)r->answers.n_matches / (double)n_answers,
           r->answers.n_matches, n_answers);
    for (size_t i = 0; i < r->n_misses && i < SHOWN_MISSES; i++) {
        printf("\nreply %zu:\n", r->misses[i].index + 1);
        print_field("prompt", r->misses[i].prompt, SHOWN_PROMPT_BYTES);
        print_field("expected", r->misses[i].expected, SIZE_MAX);
        print_field("answer", r->misses[i].answer, SIZE_MAX);
    }
    if (n_wrong > SHOWN_MISSES)
        printf("\nThere are %zu more misses. --json lists the first %d.\n", n_wrong - SHOWN_MISSES,
               KEPT_MISSES);
}

static void write_matches(cli_json *json, const request *r) {
    cli_json_number(json, "exact_match", (double)r->answers.n_matches / (double)r->answers.n_answers);
    cli_json_size(json, "examples", r->answers.n_answers);
    cli_json_open(json, "misses", '[');
    for (const miss *m = r->misses; m < r->misses + r->n_misses; m++) {
        cli_json_open(json, NULL, '{');
        cli_json_size(json, "index", m->index);
        cli_json_string(json, "prompt", m->prompt);
        cli_json_string(json, "expected", m->expected);
        cli_json_string(json, "answer", m->answer);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void report(const request *r, const ag_dataset *dataset, double loss, size_t n_targets) {
    const ag_device *device = r->inference.device;
    ag_dataset_info  info   = AG_INIT(ag_dataset_info);
    ag_dataset_describe(dataset, &info);
    if (info.n_pairs > 0) cli_log(NULL, "of each preference pair, only the chosen reply is scored");
    if (!r->json) {
        printf("loss %.4f, perplexity %.2f, over %zu tokens (%s, %s)\n", loss, exp(loss), n_targets,
               ag_device_name(device), ag_device_precision(device));
        if (r->exact_match) print_matches(r);
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_number(&json, "loss", loss);
    cli_json_size(&json, "tokens", n_targets);
    cli_json_string(&json, "device", ag_device_name(device));
    cli_json_string(&json, "precision", ag_device_precision(device));
    cli_json_string(&json, "data", info.val_source);
    cli_json_string(&json, "prompt_format", info.prompt_format);
    if (r->exact_match) write_matches(&json, r);
    cli_json_end(&json);
}

static int score(request *r) {
    cli_data_flags_apply(&r->data, &r->reading);
    r->reading.tokenizer              = r->inference.tokenizer;
    r->reading.vocab_size             = ag_model_vocab_size(r->inference.model);
    r->reading.recorded_prompt_format = ag_tokenizer_prompt_format(r->inference.tokenizer);
    if (r->exact_match) r->reading.max_seq = SIZE_MAX;

    ag_dataset *dataset;
    double      loss;
    size_t      n_targets;
    ag_status   status = ag_dataset_open(r->data.paths.items, r->data.paths.count, &r->reading, &dataset);
    if (status == AG_OK)
        status = ag_model_evaluate(r->inference.model, dataset, &r->scoring, &loss, &n_targets);
    bool                    is_finite = status != AG_OK || isfinite(loss);
    const ag_answer_options answering = {sizeof answering, r->scoring.batch, NULL, keep_miss, r};
    if (status == AG_OK && is_finite && r->exact_match)
        status = ag_model_exact_match(r->inference.model, r->inference.tokenizer, dataset, &answering,
                                      &r->answers);
    if (status == AG_OK && is_finite) report(r, dataset, loss, n_targets);
    ag_dataset_destroy(dataset);
    return is_finite ? cli_exit_status(status)
                     : cli_fail("the loss is not finite: the model overflows on this data, in %s",
                                ag_device_precision(r->inference.device));
}

int cli_eval(const cli_call *call) {
    request r = {.answers = AG_INIT(ag_answer_totals),
                 .reading = {sizeof r.reading, .val_fraction = 1, .log = cli_log},
                 .scoring = {.size = sizeof r.scoring}};

    const cli_flag flags[] = {
        CLI_DATA_FLAGS(&r.data, true),
        CLI_SPLIT_FLAG(&r.data, "test, or else validation"),
        {"--exact-match", NULL, "Also generate each reply greedily, and count those that are right.",
         .on = &r.exact_match},
        {"--seq", "N", "Tokens in a window. Default: 256, or with --exact-match the longest example.",
         .size = &r.reading.seq, .min = 1, .max = 1 << 24},
        {"--batch", "N", "Windows to score at once. Default: as many as hold 1,024 tokens.",
         .size = &r.scoring.batch, .min = 1},
        {"--val-fraction", "F", "Score only the part that train holds out with this flag. Default: 1.",
         .number = &r.reading.val_fraction, .max = 1},
        CLI_INFERENCE_FLAGS(&r.inference),
        CLI_JSON_FLAG(&r.json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (r.reading.val_fraction == 0) return cli_usage_error(call, "--val-fraction 0 leaves nothing to score");

    exit_status = cli_inference_open(call, &r.inference);
    if (exit_status == CLI_DONE) exit_status = score(&r);
    for (size_t i = 0; i < r.n_misses; i++) {
        free(r.misses[i].prompt);
        free(r.misses[i].expected);
        free(r.misses[i].answer);
    }
    cli_inference_close(&r.inference);
    return exit_status;
}
