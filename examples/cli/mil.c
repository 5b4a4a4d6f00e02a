/* anegrad mil fmt, check, cost, run and dump. */
#include "cli.h"

#include <anegrad/raw.h>

#include <string.h>

static const char program_help[] = "A .mil file, or a folder that holds model.mil.";

int cli_mil_fmt(const cli_call *call) {
    const char    *path    = NULL;
    const cli_flag flags[] = {{NULL, "FILE", program_help, .text = &path, .required = true}};
    int            exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;

    ag_mil   *mil;
    char     *text   = NULL;
    ag_status status = ag_mil_load(path, &mil);
    if (status == AG_OK) status = ag_mil_format(mil, &text);
    if (status == AG_OK) cli_write(stdout, text, strlen(text));
    ag_free(text);
    ag_mil_destroy(mil);
    return cli_exit_status(status);
}

typedef struct tally {
    size_t n_errors, n_warnings;
} tally;

static void print_finding(void *user, const ag_mil_finding *finding) {
    tally *counts = user;
    ++*(finding->is_error ? &counts->n_errors : &counts->n_warnings);
    cli_print(stdout, "%s:%zu: %s: %s [%s]. %s.\n", finding->path, finding->line,
              finding->is_error ? "error" : "warning", finding->message, finding->rule, finding->remedy);
}

static bool check_program(const char *path, const char *chip) {
    ag_mil   *mil;
    tally     counts = {0};
    ag_status status = ag_mil_load(path, &mil);
    if (status == AG_OK) status = ag_mil_check(mil, chip, print_finding, &counts);
    ag_mil_destroy(mil);
    fflush(stdout);
    if (status != AG_OK && counts.n_errors == 0)
        cli_exit_status(status);
    else
        cli_print(stderr, "%s: %zu error%s and %zu warning%s for %s\n", path, counts.n_errors,
                  counts.n_errors == 1 ? "" : "s", counts.n_warnings, counts.n_warnings == 1 ? "" : "s",
                  chip ? chip : "m1 to m5");
    return status == AG_OK;
}

/* An unknown chip is wrong usage, and is found before any file is read. */
static int check_chip_name(const cli_call *call, const char *chip) {
    if (!chip) return CLI_DONE;
    ag_device_options options = {.chip = chip, .threads = 1};
    ag_device        *device  = NULL;
    int               status  = cli_open_device(call, &options, &device);
    ag_device_destroy(device);
    return status;
}

int cli_mil_check(const cli_call *call) {
    cli_list       paths   = {0};
    const char    *chip    = NULL;
    const cli_flag flags[] = {
        {NULL, "FILE", program_help, .list = &paths, .required = true},
        {"--chip", "NAME",
         "Apply only this chip's rules, such as m1's or m4-max's. Default: those of every chip.",
         .text = &chip},
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;

    if ((exit_status = check_chip_name(call, chip))) return exit_status;

    bool passed = true;
    for (size_t i = 0; i < paths.count; i++)
        passed &= check_program(paths.items[i], chip);
    return passed ? CLI_DONE : CLI_FAILED;
}

static void print_estimate(const ag_mil_estimate *estimate, const char *chip, bool as_json) {
    if (!as_json) {
        printf("%.3f ms on %s, by estimate: %.3f for the call, %.3f for its ports, %.3f for matmuls (%.3g "
               "GFLOP) and "
               "%.3f for other ops\n",
               estimate->ms, chip, estimate->call_ms, estimate->transfer_ms, estimate->matmul_ms,
               estimate->flops / 1e9, estimate->vector_ms);
        return;
    }
    cli_json json = cli_json_begin(stdout);
    cli_json_string(&json, "chip", chip);
    cli_json_number(&json, "ms", estimate->ms);
    cli_json_number(&json, "call_ms", estimate->call_ms);
    cli_json_number(&json, "transfer_ms", estimate->transfer_ms);
    cli_json_number(&json, "matmul_ms", estimate->matmul_ms);
    cli_json_number(&json, "vector_ms", estimate->vector_ms);
    cli_json_number(&json, "flops", estimate->flops);
    cli_json_end(&json);
}

int cli_mil_cost(const cli_call *call) {
    const char    *path = NULL, *chip = NULL, *function = NULL;
    bool           as_json = false;
    const cli_flag flags[] = {
        {NULL, "FILE", program_help, .text = &path, .required = true},
        {"--chip", "NAME", "The chip, such as m1, m3-ultra or m4-max.", .text = &chip, .required = true},
        {"--function", "NAME", "The function to estimate. Default: main, or the only one.",
         .text = &function},
        CLI_JSON_FLAG(&as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if ((exit_status = check_chip_name(call, chip))) return exit_status;

    ag_mil         *mil;
    ag_mil_estimate estimate = AG_INIT(ag_mil_estimate);
    ag_status       status   = ag_mil_load(path, &mil);
    if (status == AG_OK) status = ag_mil_cost(mil, function, chip, &estimate);
    if (status == AG_OK) print_estimate(&estimate, chip, as_json);
    ag_mil_destroy(mil);
    return cli_exit_status(status);
}

/* bf16 is coarser than any type that a program declares, so it is used only when asked for. */
static int open_device_for_programs(const cli_call *call, ag_device_options options, ag_device **device) {
    int  exit_status = cli_open_device(call, &options, device);
    bool chosen      = options.precision && strcmp(options.precision, "auto") != 0;
    if (exit_status != CLI_DONE || chosen || strcmp(ag_device_precision(*device), "bf16") != 0)
        return exit_status;
    ag_device_destroy(*device);
    options.name      = "cpu";
    options.precision = "fp32";
    return cli_open_device(call, &options, device);
}

int cli_mil_run(const cli_call *call) {
    const char       *path = NULL, *in = NULL, *out = NULL, *function = NULL;
    ag_device_options options = AG_INIT(ag_device_options);
    const cli_flag    flags[] = {
           {NULL, "FILE", program_help, .text = &path, .required = true},
           {"--in", "FILE", "A safetensors file with a tensor named for each input.", .text = &in,
            .required = true},
           {"--out", "FILE", "The safetensors file to write the outputs to.", .text = &out, .required = true},
           {"--function", "NAME", "The function to run. Default: main, or the only one.", .text = &function},
           CLI_DEVICE_FLAGS(&options),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    ag_device *device = NULL;
    if ((exit_status = open_device_for_programs(call, options, &device))) return exit_status;

    ag_mil    *mil;
    ag_kernel *kernel = NULL;
    ag_status  status = ag_mil_load(path, &mil);
    if (status == AG_OK) status = ag_kernel_create_from_mil(device, mil, function, &kernel);
    if (status == AG_OK) status = ag_kernel_run_files(kernel, in, out);
    exit_status = cli_exit_status(status);
    if (status == AG_OK)
        cli_print(stderr, "wrote %s (%s, %s)\n", out, ag_device_name(device), ag_device_precision(device));
    ag_kernel_destroy(kernel);
    ag_mil_destroy(mil);
    ag_device_destroy(device);
    return exit_status;
}

static void print_path(void *user, const char *path) {
    (void)user;
    cli_print(stdout, "%s\n", path);
}

int cli_mil_dump(const cli_call *call) {
    cli_model_source  source        = {0};
    ag_model_options  model_options = AG_INIT(ag_model_options);
    ag_device_options options       = {.name = "cpu", .precision = "fp16"};
    const char       *out           = NULL;
    size_t            seq = 256, batch = 1;
    const cli_flag    flags[] = {
           CLI_CONFIG_FLAG(&source),
           CLI_MODEL_FLAGS(&source),
           {"--out", "DIR", "Where to write a folder for each kernel.", .text = &out, .required = true},
           {"--seq", "N", "Tokens in a sequence. Default: 256.", .size = &seq, .min = 1},
           {"--batch", "N", "Sequences that go through the kernels at once. Default: 1.", .size = &batch,
            .min = 1},
           {"--lora-rank", "N", "Write the kernels of a LoRA run of this rank.",
            .size = &model_options.lora_rank},
           {"--chip", "NAME", "Write the plan for this chip, such as m4. Default: the six kernels.",
            .text = &options.chip},
           {"--dw", "auto|cblas|device", "Where weight gradients are computed.", .text = &options.dw},
           {"--weights", "auto|inputs|baked|streamed", "How weights reach the kernels.",
            .text = &options.weights},
           {"--norm", "auto|host|fused", "Where a block's first RMSNorm runs.", .text = &options.norm},
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (cli_find_base(&source) != CLI_DONE) return CLI_FAILED;

    ag_device *device = NULL;
    ag_model  *model  = NULL;
    exit_status       = cli_open_device(call, &options, &device);
    if (exit_status == CLI_DONE) exit_status = cli_open_model(call, device, &source, &model_options, &model);
    if (exit_status == CLI_DONE)
        exit_status = cli_exit_status(ag_mil_dump(model, batch, seq, out, print_path, NULL));
    ag_model_destroy(model);
    ag_device_destroy(device);
    return exit_status;
}
