/* anegrad export: writes a model or an adapter for another program, and says how the result compares. */
#include "guard.h"
#include "inference.h"

#include <string.h>
#include <strings.h>

static bool is_quantized(const ag_export_options *options) {
    return options->dtype[0] == 'q';
}

/* The name does not choose the format, since scripts count on the default. */
static const char *default_format(const char *out, const ag_export_options *options) {
    if (is_quantized(options)) return "gguf";
    const char *dot = strrchr(out, '.');
    if (dot && strcasecmp(dot, ".gguf") == 0)
        cli_log(NULL, "--out is named like a GGUF file, but this writes a folder for transformers: for a "
                      "file, add --format gguf");
    return "transformers";
}

static void report(const char *out, const ag_export_options *options, bool as_json) {
    const ag_export_result *result = options->result;
    if (!as_json) {
        cli_print(stdout,
                  "Wrote %s in %s. Reloaded, its logits on %zu tokens differ by at most %.3g (the largest is "
                  "%.3g).\n",
                  out, options->dtype, result->n_tokens, result->max_logit_difference, result->max_logit);
        if (is_quantized(options))
            cli_print(
                stdout,
                "It predicts the same token in %zu of those places, and its KL divergence is %.3g nats.\n",
                result->n_same_top_tokens, result->kl_divergence);
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_string(&json, "out", out);
    cli_json_string(&json, "format", options->format);
    cli_json_string(&json, "dtype", options->dtype);
    cli_json_number(&json, "max_logit_difference", result->max_logit_difference);
    cli_json_number(&json, "max_logit", result->max_logit);
    cli_json_number(&json, "rounding_error", result->rounding_error);
    cli_json_number(&json, "kl_divergence", result->kl_divergence);
    cli_json_size(&json, "same_top_tokens", result->n_same_top_tokens);
    cli_json_size(&json, "tokens", result->n_tokens);
    cli_json_end(&json);
}

/* A signal stops the export, which then removes what it had begun. */
static int write_out(const cli_call *call, const cli_inference *inference, const char *out,
                     ag_export_options *options) {
    static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction before;
    for (size_t i = 0; i < CLI_COUNT(stop_signals); i++)
        cli_catch_stop(stop_signals[i], &before);
    options->tokenizer   = inference->tokenizer;
    options->should_stop = cli_should_stop;
    ag_status status     = ag_model_export(inference->model, out, options);
    return status == AG_ERR_INVALID ? cli_usage_error(call, "%s", ag_last_error()) : cli_exit_status(status);
}

int cli_export(const cli_call *call) {
    cli_inference     inference = {0};
    ag_export_result  result    = AG_INIT(ag_export_result);
    ag_export_options options   = {sizeof options, .dtype = "fp32", .result = &result};
    const char       *out       = NULL;
    bool              as_json   = false;

    const cli_flag flags[] = {
        {"--out", "PATH", "A new folder, or for gguf a new file.", .text = &out, .required = true},
        {"--format", "transformers|gguf|peft|mlx-adapter",
         "The first two merge the adapter into the model. Default: transformers, or gguf if quantized.",
         .text = &options.format},
        {"--dtype", "fp32|bf16|fp16|q8_0|q4_0", "How the weights are stored. Default: fp32.",
         .text = &options.dtype},
        CLI_INFERENCE_FLAGS(&inference),
        CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (!options.format) options.format = default_format(out, &options);
    /* Merged into a base that is in 4 bits already, most of an adapter would round away again. */
    if (!inference.source.quantize && strcmp(options.dtype, "q4_0") == 0) inference.source.quantize = "none";
    if (!inference.device_options.name && !inference.device_options.precision) {
        inference.device_options.name = "cpu"; /* so that the difference in the logits is the file's alone */
        inference.device_options.precision = "fp32";
    }

    if (cli_find_base(&inference.source) != CLI_DONE) return CLI_FAILED;
    const char *inputs[] = {inference.source.folder, inference.source.adapter};
    if (ag_output_check(out, inputs, CLI_COUNT(inputs)) != AG_OK) return cli_fail("%s", ag_last_error());

    exit_status = cli_inference_open(call, &inference);
    if (exit_status == CLI_DONE) exit_status = write_out(call, &inference, out, &options);
    if (exit_status == CLI_DONE) report(out, &options, as_json);
    cli_inference_close(&inference);
    return exit_status;
}
