/* anegrad eval: a model's cross-entropy on some data. */
#include "data_flags.h"
#include "inference.h"

#include <math.h>

typedef struct request {
    cli_inference       inference;
    cli_data_flags      data;
    ag_dataset_options  reading;
    ag_evaluate_options scoring;
    bool                json;
} request;

static void report(const request *r, const ag_dataset *dataset, double loss, size_t n_targets) {
    const ag_device *device = r->inference.device;
    ag_dataset_info  info   = AG_INIT(ag_dataset_info);
    ag_dataset_describe(dataset, &info);
    if (info.n_pairs > 0) cli_log(NULL, "of each preference pair, only the chosen reply is scored");
    if (!r->json) {
        printf("loss %.4f, perplexity %.2f, over %zu tokens (%s, %s)\n", loss, exp(loss), n_targets,
               ag_device_name(device), ag_device_precision(device));
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_number(&json, "loss", loss);
    cli_json_size(&json, "tokens", n_targets);
    cli_json_string(&json, "device", ag_device_name(device));
    cli_json_string(&json, "precision", ag_device_precision(device));
    cli_json_string(&json, "data", info.val_source);
    cli_json_string(&json, "prompt_format", info.prompt_format);
    cli_json_end(&json);
}

static int score(request *r) {
    cli_data_flags_apply(&r->data, &r->reading);
    r->reading.tokenizer              = r->inference.tokenizer;
    r->reading.vocab_size             = ag_model_vocab_size(r->inference.model);
    r->reading.recorded_prompt_format = ag_tokenizer_prompt_format(r->inference.tokenizer);

    ag_dataset *dataset;
    double      loss;
    size_t      n_targets;
    ag_status   status = ag_dataset_open(r->data.paths.items, r->data.paths.count, &r->reading, &dataset);
    if (status == AG_OK)
        status = ag_model_evaluate(r->inference.model, dataset, &r->scoring, &loss, &n_targets);
    bool is_finite = status != AG_OK || isfinite(loss);
    if (status == AG_OK && is_finite) report(r, dataset, loss, n_targets);
    ag_dataset_destroy(dataset);
    return is_finite ? cli_exit_status(status)
                     : cli_fail("the loss is not finite: the model overflows on this data, in %s",
                                ag_device_precision(r->inference.device));
}

int cli_eval(const cli_call *call) {
    request r = {.reading = {sizeof r.reading, .val_fraction = 1, .log = cli_log},
                 .scoring = {.size = sizeof r.scoring}};

    const cli_flag flags[] = {
        CLI_DATA_FLAGS(&r.data, true),
        CLI_SPLIT_FLAG(&r.data, "test, or else validation"),
        {"--seq", "N", "The sequence length: tokens in a window. Default: 256.", .size = &r.reading.seq,
         .min = 1, .max = 1 << 24},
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
    cli_inference_close(&r.inference);
    return exit_status;
}
