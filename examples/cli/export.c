/* anegrad export: merges an adapter into its model, then loads the result and compares the logits. */
#include "cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PROBE_TOKENS = 16 };

static const char probe_text[] = "The quick brown fox jumps over the lazy dog, and 12 of its friends follow.";

typedef struct request {
    cli_model_source  source;
    ag_export_options options;
    const char       *out;
    bool              json;
} request;

/* The same tokens through both models. */
typedef struct probe {
    int32_t *ids;
    size_t   n_ids, vocab_size;
    float   *before, *after; /* logits: [n_ids][vocab_size] */
} probe;

static int make_probe(const ag_tokenizer *tokenizer, size_t vocab_size, probe *p) {
    ag_status status = ag_tokenizer_encode(tokenizer, probe_text, strlen(probe_text), 1, &p->ids, &p->n_ids);
    if (status != AG_OK) return cli_exit_status(status);
    if (p->n_ids > PROBE_TOKENS) p->n_ids = PROBE_TOKENS;
    for (size_t i = 0; i < p->n_ids; i++)
        p->ids[i] %= (int32_t)vocab_size;
    p->vocab_size = vocab_size;
    p->before     = calloc(PROBE_TOKENS * vocab_size, sizeof *p->before);
    p->after      = calloc(PROBE_TOKENS * vocab_size, sizeof *p->after);
    return p->before && p->after ? CLI_DONE : cli_fail("out of memory");
}

static ag_status record_logits(ag_model *model, const probe *p, float *all_logits) {
    ag_decoder *decoder = NULL;
    ag_status   status  = ag_decoder_create(model, PROBE_TOKENS, &decoder);
    for (size_t i = 0; i < p->n_ids && status == AG_OK; i++) {
        const float *logits;
        status = ag_decoder_feed(decoder, p->ids + i, 1, &logits);
        if (status == AG_OK) memcpy(all_logits + i * p->vocab_size, logits, p->vocab_size * sizeof *logits);
    }
    ag_decoder_destroy(decoder);
    return status;
}

static int write_folder(const cli_call *call, ag_device *device, const request *r, probe *p) {
    ag_model     *model       = NULL;
    ag_tokenizer *tokenizer   = NULL;
    int           exit_status = cli_open_model(call, device, &r->source, NULL, &model);
    if (!exit_status) exit_status = cli_exit_status(ag_tokenizer_load(r->source.folder, &tokenizer));
    if (!exit_status) exit_status = make_probe(tokenizer, ag_model_vocab_size(model), p);
    if (!exit_status) exit_status = cli_exit_status(record_logits(model, p, p->before));
    ag_export_options options = r->options;
    options.tokenizer         = tokenizer;
    if (!exit_status) exit_status = cli_exit_status(ag_model_export(model, r->out, &options));
    ag_tokenizer_destroy(tokenizer);
    ag_model_destroy(model);
    return exit_status;
}

static int reload(ag_device *device, const char *folder, const probe *p) {
    ag_model *model  = NULL;
    ag_status status = ag_model_load(device, folder, NULL, &model);
    if (status == AG_OK) status = record_logits(model, p, p->after);
    ag_model_destroy(model);
    return cli_exit_status(status);
}

static int report(const request *r, const probe *p) {
    double difference = 0, largest = 0;
    for (size_t i = 0; i < p->n_ids * p->vocab_size; i++) {
        if (!isfinite(p->before[i]) || !isfinite(p->after[i]))
            return cli_fail("%s was written, but its logits are not finite", r->out);
        difference = fmax(difference, fabs((double)p->after[i] - p->before[i]));
        largest    = fmax(largest, fabsf(p->before[i]));
    }
    if (!r->json) {
        printf("Wrote %s in %s. Reloaded, its logits on %zu tokens differ by at most %.3g (the largest is "
               "%.3g).\n",
               r->out, r->options.dtype, p->n_ids, difference, largest);
        return CLI_DONE;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_string(&json, "out", r->out);
    cli_json_string(&json, "dtype", r->options.dtype);
    cli_json_number(&json, "max_logit_difference", difference);
    cli_json_number(&json, "max_logit", largest);
    cli_json_size(&json, "tokens", p->n_ids);
    cli_json_end(&json);
    return CLI_DONE;
}

int cli_export(const cli_call *call) {
    request           r              = {.options = {sizeof r.options, .dtype = "fp32"}};
    ag_device_options device_options = AG_INIT(ag_device_options);

    const cli_flag flags[] = {
        CLI_MODEL_FLAGS(&r.source),
        {"--out", "DIR", "a new folder for the model, its tokenizer and its chat template", .text = &r.out,
         .required = true},
        {"--dtype", "fp32|bf16|fp16", "how the weights are stored (fp32)", .text = &r.options.dtype},
        CLI_DEVICE_FLAGS(&device_options),
        CLI_JSON_FLAG(&r.json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (!device_options.name && !device_options.precision) { /* so that the difference is the file's */
        device_options.name      = "cpu";
        device_options.precision = "fp32";
    }

    const char *inputs[] = {r.source.folder, r.source.adapter};
    if (ag_output_check(r.out, inputs, CLI_COUNT(inputs)) != AG_OK) return cli_fail("%s", ag_last_error());

    ag_device *device = NULL;
    probe      p      = {0};
    exit_status       = cli_open_device(call, &device_options, &device);
    if (!exit_status) exit_status = write_folder(call, device, &r, &p);
    if (!exit_status) exit_status = reload(device, r.out, &p);
    if (!exit_status) exit_status = report(&r, &p);
    ag_free(p.ids);
    free(p.before);
    free(p.after);
    ag_device_destroy(device);
    return exit_status;
}
