/* What `anegrad train` prints on stdout: the plan of a dry run, or the result of a real one. */
#include "command.h"

#include <math.h>
#include <string.h>

const char *train_product(const train_options *options) {
    return options->model.lora_rank || options->source.adapter ? "adapter" : "model";
}

static void put_device(cli_json *json, const ag_device *device) {
    cli_json_string(json, "device", ag_device_name(device));
    cli_json_string(json, "precision", ag_device_precision(device));
    cli_json_string(json, "isa", ag_device_isa(device));
}

static void put_sources(cli_json *json, const ag_dataset_info *data) {
    cli_json_string(json, "train_data", data ? data->train_source : NULL);
    cli_json_string(json, "val_data", data ? data->val_source : NULL);
    cli_json_string(json, "prompt_format", data ? data->prompt_format : NULL);
}

/* ---- The plan ---- */

static void print_plan_json(const train_options *options, const ag_device *device, const ag_run_info *info) {
    cli_json json = cli_json_begin(stdout);
    cli_json_size(&json, "parameters", info->estimate->n_params);
    cli_json_size(&json, "trainable_parameters", info->estimate->n_trainable);
    cli_json_number(&json, "peak_rss_mb", round(10 * info->memory_bytes / CLI_MIB) / 10);
    cli_json_number(&json, "activation_mb", (double)info->estimate->activation_bytes / CLI_MIB);
    cli_json_number(&json, "memory_limit_mb", round(info->memory_limit_bytes / CLI_MIB));
    cli_json_number(&json, "checkpoint_mb", info->checkpoint_bytes / CLI_MIB);
    cli_json_number(&json, "model_mb", info->model_bytes / CLI_MIB);
    cli_json_number(&json, "disk_mb", round(100 * info->disk_bytes / CLI_MIB) / 100);
    cli_json_number(&json, "steps", options->run.seconds > 0 ? NAN : (double)info->steps);
    cli_json_number(&json, "flops_per_step", info->step_flops);
    cli_json_size(&json, "seq", info->seq);
    cli_json_size(&json, "tokens_per_step", info->step_windows * info->seq);
    cli_json_number(&json, "data_tokens", info->data ? (double)info->data->n_tokens : NAN);
    cli_json_bool(&json, "fits", info->fits);
    put_device(&json, device);
    put_sources(&json, info->data);
    cli_json_end(&json);
}

void train_print_plan(const train_options *options, const ag_device *device, const ag_run_info *info) {
    if (options->json) {
        print_plan_json(options, device, info);
        return;
    }
    printf("device       %s, %s\n", ag_device_name(device), ag_device_precision(device));
    printf("parameters   %s, of which %s are trained\n", CLI_FIGURE(info->estimate->n_params, "count"),
           CLI_FIGURE(info->estimate->n_trainable, "count"));
    printf("peak memory  %s of %s, with %s of activations\n", CLI_FIGURE(info->memory_bytes, "bytes"),
           CLI_FIGURE(info->memory_limit_bytes, "bytes"),
           CLI_FIGURE(info->estimate->activation_bytes, "bytes"));
    printf("checkpoint   %s, and %.0f are kept\n", CLI_FIGURE(info->checkpoint_bytes, "bytes"),
           fmax((double)options->run.keep, 0));
    printf("result       %s\n", CLI_FIGURE(info->model_bytes, "bytes"));
    printf("disk         at least %s\n", CLI_FIGURE(info->disk_bytes, "bytes"));
    printf("step         %s%s tokens, %.4g GFLOP\n", info->data && info->data->n_examples ? "at most " : "",
           CLI_FIGURE(info->step_windows * info->seq, "count"), 1e-9 * info->step_flops);
    if (info->data)
        printf("data         %s tokens; an epoch is %s steps\n", CLI_FIGURE(info->data->n_tokens, "count"),
               CLI_FIGURE(ceil((double)info->data->n_train_windows / (double)info->step_windows), "count"));
}

/* ---- The result ---- */

static void put_comparison(cli_json *json, const ag_run *run, const ag_run_info *info) {
    cli_json_number(json, "initial_val_loss", info->initial_val_loss);
    cli_json_open(json, "answers", '[');
    ag_run_answer answer = AG_INIT(ag_run_answer);
    for (size_t i = 0; ag_run_read_answer(run, i, &answer); i++) {
        cli_json_open(json, NULL, '{');
        cli_json_string(json, "prompt", answer.prompt);
        cli_json_string(json, "expected", answer.expected);
        cli_json_string(json, "before", answer.before);
        cli_json_string(json, "after", answer.after);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

/* On one line. A long prompt loses its start, and a long answer its end. */
static void print_excerpt(const char *label, const char *text, bool keeps_end) {
    enum { MOST_BYTES = 160 };
    if (!text) return;
    size_t length = strlen(text), skipped = keeps_end && length > MOST_BYTES ? length - MOST_BYTES : 0;
    while ((text[skipped] & 0xc0) == 0x80) /* inside a character */
        skipped++;
    char   line[4 * MOST_BYTES + 1];
    size_t taken =
        ag_escape(text + skipped, length - skipped, false, line, keeps_end ? sizeof line : MOST_BYTES);
    printf("  %-9s %s%s%s\n", label, skipped ? "..." : "", line, skipped + taken < length ? "..." : "");
}

static void print_comparison(const ag_run *run, const ag_run_info *info) {
    if (isnan(info->initial_val_loss)) return;
    ag_run_answer answer = AG_INIT(ag_run_answer);
    for (size_t i = 0; ag_run_read_answer(run, i, &answer); i++) {
        print_excerpt("prompt", answer.prompt, true);
        print_excerpt("expected", answer.expected, false);
        print_excerpt("before", answer.before, false);
        print_excerpt("after", answer.after, false);
        putchar('\n');
    }
    printf("held-out loss %s before, %s after%s\n", CLI_FIGURE(info->initial_val_loss, "loss"),
           CLI_FIGURE(info->val_loss, "loss"),
           info->val_loss < info->initial_val_loss ? "" : ": training did not help on the held-out data");
}

static void print_result_json(const train_options *options, const ag_device *device, const ag_run *run,
                              const ag_run_info *info) {
    cli_json json = cli_json_begin(stdout);
    cli_json_size(&json, "steps", info->step);
    cli_json_number(&json, "loss", info->loss);
    cli_json_number(&json, "val_loss", info->val_loss);
    cli_json_number(&json, "ms_per_step", round(1e6 * info->step_seconds) / 1e3);
    cli_json_number(&json, "tokens_per_s", round(10 * info->tokens_per_s) / 10);
    cli_json_number(&json, "peak_rss_mb", round(10 * info->peak_memory_bytes / CLI_MIB) / 10);
    put_device(&json, device);
    cli_json_size(&json, "val_tokens", info->val_tokens);
    cli_json_size(&json, "skipped_steps", info->skipped_steps);
    cli_json_number(&json, "best_step", info->best_step ? (double)info->best_step : NAN);
    cli_json_number(&json, "best_val_loss", info->best_val_loss);
    if (!isnan(info->preference_accuracy))
        cli_json_number(&json, "preference_accuracy", info->preference_accuracy);
    cli_json_string(&json, "out", info->out);
    if (options->run.preset) put_comparison(&json, run, info);
    put_sources(&json, info->data);
    cli_json_end(&json);
}

void train_print_result(const train_options *options, const ag_device *device, const ag_run *run,
                        const ag_run_info *info) {
    if (options->json) {
        print_result_json(options, device, run, info);
        return;
    }
    print_comparison(run, info);
    printf("%s step%s in %s", CLI_FIGURE(info->step, "count"), info->step == 1 ? "" : "s",
           CLI_FIGURE(info->seconds, "seconds"));
    if (info->step) printf(": training loss %s in the last step", CLI_FIGURE(info->loss, "loss"));
    if (info->val_tokens)
        printf("%s held-out loss %s over %s tokens", info->step ? "," : ":",
               CLI_FIGURE(info->val_loss, "loss"), CLI_FIGURE(info->val_tokens, "count"));
    if (!isnan(info->preference_accuracy))
        printf(", preference accuracy %.1f%%", 100 * info->preference_accuracy);
    cli_print(stdout, "\n%-8s %s\n", train_product(options), info->out);
    if (info->best_step && info->best_step < info->step)
        cli_print(stdout,
                  "best     %s/best, from step %zu: %s on the held-out sample, where the last step has %s\n",
                  info->out, info->best_step, CLI_FIGURE(info->best_val_loss, "loss"),
                  CLI_FIGURE(info->sample_val_loss, "loss"));
    cli_print(stdout, "report   %s/report.html\n", info->out);
}
