/* anegrad generate: continues a prompt. */
#include "inference.h"

#include <string.h>
#include <unistd.h>

/* The first new token comes with the prompt. */
static void report(const cli_inference *inference, const ag_generation *result, size_t n_prompt,
                   bool as_json) {
    double      rate      = (double)(result->n_ids - 1) / result->decode_seconds;
    const char *device    = ag_device_name(inference->device),
               *precision = ag_device_precision(inference->device);
    if (!as_json) {
        puts("");
        fflush(stdout);
        fprintf(stderr, "%zu prompt tokens in %.2f s, then %zu new at %.1f tokens/s (%s, %s)\n", n_prompt,
                result->prompt_seconds, result->n_ids, result->n_ids > 1 ? rate : 0, device, precision);
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_text(&json, "text", result->text, result->length);
    cli_json_ids(&json, "ids", result->ids, result->n_ids);
    cli_json_number(&json, "prompt_seconds", result->prompt_seconds);
    cli_json_number(&json, "tokens_per_s", rate);
    cli_json_string(&json, "device", device);
    cli_json_string(&json, "precision", precision);
    cli_json_end(&json);
}

/* A model that was tuned on chats often ends a raw prompt at once, or rambles. */
static void hint_at_chat(const cli_inference *inference, const int32_t *prompt, size_t n_prompt,
                         const ag_generation *result) {
    const char *format   = ag_tokenizer_prompt_format(inference->tokenizer);
    int32_t     turn_end = ag_tokenizer_turn_end_id(inference->tokenizer);
    for (size_t i = 0; i < n_prompt; i++)
        if (prompt[i] == turn_end) return; /* it is a chat that was written out by hand */
    if (format && strcmp(format, "chat") == 0)
        cli_log(NULL,
                "this model was tuned on chats, and generate takes its prompt raw: \"anegrad chat --prompt\" "
                "puts it in the chat format");
    else if (!format && turn_end >= 0 && (result->length == 0 || inference->source.adapter))
        cli_log(
            NULL,
            "generate takes its prompt raw: if this model was tuned on chats, use \"anegrad chat --prompt\"");
}

static int continue_prompt(cli_inference *inference, const char *prompt, bool as_json) {
    int32_t *ids;
    size_t   n_ids;
    if (ag_tokenizer_encode(inference->tokenizer, prompt, strlen(prompt), 1, &ids, &n_ids) != AG_OK)
        return cli_fail("--prompt: %s", ag_last_error());
    if (!as_json && isatty(STDOUT_FILENO)) cli_write(stdout, prompt, strlen(prompt));
    ag_generation result      = AG_INIT(ag_generation);
    int           exit_status = cli_inference_generate(inference, ids, n_ids, &result);
    if (exit_status == CLI_DONE || (exit_status == CLI_INTERRUPTED && !as_json && result.n_ids))
        report(inference, &result, n_ids, as_json);
    if (exit_status == CLI_DONE) hint_at_chat(inference, ids, n_ids, &result);
    ag_free(ids);
    return exit_status;
}

int cli_generate(const cli_call *call) {
    cli_inference  inference = {.sampling.temperature = 0.8};
    const char    *prompt    = "";
    bool           as_json   = false;
    const cli_flag flags[]   = {
          {"--prompt", "TEXT", "Raw text to continue. Default: none, which starts a new document.",
           .text = &prompt},
          CLI_SAMPLING_FLAGS(&inference, "256", "0.8"),
          CLI_INFERENCE_FLAGS(&inference),
          CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    exit_status = cli_inference_open(call, &inference);
    if (exit_status == CLI_DONE) exit_status = cli_inference_add_generator(&inference, as_json);
    if (exit_status == CLI_DONE) exit_status = continue_prompt(&inference, prompt, as_json);
    cli_inference_close(&inference);
    return exit_status;
}
