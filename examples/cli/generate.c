/* anegrad generate: continues a prompt, or answers a file of them. */
#include "data_flags.h"
#include "guard.h"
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

typedef struct many_prompts {
    cli_data_flags data;
    const char    *out;
    size_t         batch;
} many_prompts;

static int show_progress(void *unused, const ag_answer *answer) {
    (void)unused;
    fprintf(stderr, "%zu answered\r", answer->index + 1);
    return 0;
}

static void report_many(const cli_inference *inference, const char *out, const ag_answer_totals *totals,
                        bool as_json) {
    double rate = (double)totals->n_new_tokens / totals->seconds;
    if (totals->n_cut)
        fprintf(stderr, "anegrad: %zu of the answers were cut short: see --max-tokens\n", totals->n_cut);
    if (!as_json) {
        cli_print(stdout, "%zu answers in %s: %zu new tokens at %.1f tokens/s, %zu at a time\n",
                  totals->n_answers, out, totals->n_new_tokens, rate, totals->batch);
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_string(&json, "out", out);
    cli_json_size(&json, "examples", totals->n_answers);
    cli_json_size(&json, "cut", totals->n_cut);
    cli_json_size(&json, "prompt_tokens", totals->n_prompt_tokens);
    cli_json_size(&json, "reused_tokens", totals->n_reused);
    cli_json_size(&json, "tokens", totals->n_new_tokens);
    cli_json_number(&json, "tokens_per_s", rate);
    cli_json_size(&json, "batch", totals->batch);
    cli_json_string(&json, "device", ag_device_name(inference->device));
    cli_json_string(&json, "precision", ag_device_precision(inference->device));
    cli_json_end(&json);
}

static int answer_many(const cli_inference *inference, const many_prompts *many, bool as_json) {
    const char     *models[] = {inference->source.folder, inference->source.adapter};
    const cli_list *paths    = &many->data.paths;
    if (ag_output_check(many->out, paths->items, paths->count) != AG_OK ||
        ag_output_check(many->out, models, CLI_COUNT(models)) != AG_OK)
        return cli_fail("%s", ag_last_error());
    if (access(many->out, F_OK) == 0)
        return cli_fail("%s exists already: remove it, or choose another --out", many->out);

    ag_dataset_options reading = {sizeof reading, inference->tokenizer, .log = cli_log,
                                  .is_cancelled = cli_should_stop};
    cli_data_flags_apply(&many->data, &reading);
    ag_generator_options sampling = cli_inference_sampling(inference);
    ag_answer_options    options  = {sizeof options, many->batch, &sampling,
                                     .on_answer = isatty(STDERR_FILENO) ? show_progress : NULL};
    ag_answer_totals     totals   = AG_INIT(ag_answer_totals);
    struct sigaction     before;
    cli_catch_stop(SIGINT, &before);
    cli_catch_stop(SIGTERM, &before);
    ag_status status = ag_model_answer_files(inference->model, paths->items, paths->count, &reading,
                                             many->out, &options, &totals);
    if (status == AG_OK) report_many(inference, many->out, &totals, as_json);
    if (status != AG_ERR_CANCELLED) return cli_exit_status(status);
    if (totals.n_answers) cli_fail("stopped: %s has the first %zu answers", many->out, totals.n_answers);
    return CLI_INTERRUPTED;
}

int cli_generate(const cli_call *call) {
    cli_inference  inference = {.sampling.temperature = 0.8};
    many_prompts   many      = {0};
    const char    *prompt    = NULL;
    bool           as_json   = false;
    const cli_flag flags[]   = {
          {"--prompt", "TEXT", "Raw text to continue. Default: none, which starts a new document.",
           .text = &prompt},
          CLI_DATA_FLAGS(&many.data, false),
          CLI_SPLIT_FLAG(&many.data, "test, or else validation"),
          {"--out", "FILE", "With --data, a new JSONL file for the rows and their answers.", .text = &many.out},
          {"--batch", "N", "With --data, how many prompts to answer at once. Default: 16.", .size = &many.batch,
           .min = 1, .max = 4096},
          CLI_SAMPLING_FLAGS(&inference, "256", "0.8"),
          CLI_INFERENCE_FLAGS(&inference),
          CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    const cli_data_flags *data = &many.data;
    if (data->paths.count && (prompt || !many.out))
        return cli_usage_error(call, "--data needs --out, and takes the place of --prompt");
    if (!data->paths.count && (many.out || many.batch || data->split || data->columns ||
                               data->prompt_format || data->template_args.count))
        return cli_usage_error(call, "--out, --batch and the flags for reading rows need --data");
    exit_status = cli_inference_open(call, &inference);
    if (exit_status == CLI_DONE && many.out) exit_status = answer_many(&inference, &many, as_json);
    if (exit_status == CLI_DONE && !many.out) exit_status = cli_inference_add_generator(&inference, as_json);
    if (exit_status == CLI_DONE && !many.out)
        exit_status = continue_prompt(&inference, prompt ? prompt : "", as_json);
    cli_inference_close(&inference);
    return exit_status;
}
