/* anegrad eval: a model's loss on some data. */
#include "inference.h"

#include <math.h>

static void report(const ag_device *device, double loss, size_t n_targets, bool as_json) {
    if (!as_json) {
        printf("loss %.4f, perplexity %.2f, over %zu tokens (%s, %s)\n", loss, exp(loss), n_targets,
               ag_device_name(device), ag_device_precision(device));
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_number(&json, "loss", loss);
    cli_json_size(&json, "tokens", n_targets);
    cli_json_string(&json, "device", ag_device_name(device));
    cli_json_string(&json, "precision", ag_device_precision(device));
    cli_json_end(&json);
}

int cli_eval(const cli_call *call) {
    cli_inference       inference = {0};
    ag_dataset_options  reading   = {sizeof reading, .val_fraction = 1, .log = cli_log};
    ag_evaluate_options scoring   = AG_INIT(ag_evaluate_options);
    cli_list            data      = {0};
    bool                as_json   = false;
    const cli_flag      flags[]   = {
               {"--data", "PATH", "files and folders of text, JSONL or tokens", .list = &data, .required = true},
               {"--seq", "N", "tokens in a window (256)", .size = &reading.seq, .min = 1, .max = 1 << 24},
               {"--batch", "N", "windows scored at once (as many as hold 1,024 tokens)", .size = &scoring.batch,
                .min = 1},
               {"--val-fraction", "F", "score only the part that train holds out (1)",
                .number = &reading.val_fraction, .max = 1},
               CLI_INFERENCE_FLAGS(&inference),
               CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (reading.val_fraction == 0) return cli_usage_error(call, "--val-fraction 0 leaves nothing to score");

    exit_status = cli_inference_open(call, &inference);
    if (exit_status == CLI_DONE) {
        ag_dataset *dataset;
        double      loss;
        size_t      n_targets;
        reading.tokenizer  = inference.tokenizer;
        reading.vocab_size = ag_model_vocab_size(inference.model);
        ag_status status   = ag_dataset_open(data.items, data.count, &reading, &dataset);
        if (status == AG_OK)
            status = ag_model_evaluate(inference.model, dataset, &scoring, &loss, &n_targets);
        if (status == AG_OK) report(inference.device, loss, n_targets, as_json);
        ag_dataset_destroy(dataset);
        exit_status = cli_exit_status(status);
    }
    cli_inference_close(&inference);
    return exit_status;
}
