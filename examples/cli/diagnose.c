/* `anegrad doctor` and `anegrad bench`: a report from the library, as tables or as JSON. */
#include "readings.h"

#include <string.h>

typedef struct printer {
    cli_readings rows;
    size_t       n_failed; /* outside the probes, which are meant to find what fails */
    bool         has_engine;
} printer;

static void take_row(void *user, const ag_reading *row) {
    printer *self = user;
    if (strcmp(row->name, "start-up") == 0) self->has_engine = !row->failed;
    if (row->failed && strcmp(row->section, "probes") != 0) self->n_failed++;
    cli_readings_add(&self->rows, row);
}

static const char *verdict(const printer *self) {
    if (!self->has_engine) return "The Neural Engine cannot be used here, so anegrad runs on the CPU.";
    if (self->n_failed)
        return "The Neural Engine works in part. Please send us the output of anegrad doctor --json.";
    return "The Neural Engine works: every kernel agrees with the CPU.";
}

int cli_doctor(const cli_call *call) {
    ag_device_options options = {.size = sizeof options, .log = cli_log};
    printer           out     = {0};
    const char       *bundle  = NULL;
    const cli_flag    flags[] = {
           {"--threads", "N", "CPU threads. Default: one for each core.", .size = &options.threads, .max = 1024},
           {"--bundle", "PATH", "Only describe this compiled program: a .hwx file or a folder.",
            .text = &bundle},
           CLI_JSON_FLAG(&out.rows.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (cli_readings_begin(&out.rows, "readings", '[') != CLI_DONE) return CLI_FAILED;
    if (bundle) {
        ag_status status = ag_doctor_bundle(bundle, take_row, &out);
        if (out.rows.as_json) cli_json_close(&out.rows.json, ']');
        return cli_readings_end(&out.rows, status);
    }
    ag_status status = ag_doctor(&options, take_row, &out);
    if (!out.rows.as_json) {
        if (status == AG_OK) printf("\n%s\n", verdict(&out));
        return cli_exit_status(status);
    }
    cli_json_close(&out.rows.json, ']');
    cli_json_bool(&out.rows.json, "ane", out.has_engine);
    cli_json_size(&out.rows.json, "failures", out.n_failed);
    return cli_readings_end(&out.rows, status);
}

static int run_bench(ag_device *device, double seconds, printer *out) {
    if (cli_readings_begin(&out->rows, "readings", '[') != CLI_DONE) return CLI_FAILED;
    if (!out->rows.as_json)
        printf("%s, %s, %s\n\n", ag_device_name(device), ag_device_precision(device), ag_device_isa(device));
    ag_status status = ag_device_bench(device, seconds, take_row, out);
    if (!out->rows.as_json) return cli_exit_status(status);
    cli_json_close(&out->rows.json, ']');
    cli_json_string(&out->rows.json, "device", ag_device_name(device));
    cli_json_string(&out->rows.json, "precision", ag_device_precision(device));
    cli_json_string(&out->rows.json, "isa", ag_device_isa(device));
    return cli_readings_end(&out->rows, status);
}

int cli_bench(const cli_call *call) {
    ag_device_options options = AG_INIT(ag_device_options);
    printer           out     = {0};
    double            seconds = 0;
    const cli_flag    flags[] = {
           {"--seconds", "S", "Seconds spent on each figure. Default: 0.2.", .number = &seconds, .min = 0.001,
            .max = 3600},
           CLI_DEVICE_FLAGS(&options),
           CLI_JSON_FLAG(&out.rows.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    ag_device *device = NULL;
    exit_status       = cli_open_device(call, &options, &device);
    if (exit_status == CLI_DONE) exit_status = run_bench(device, seconds, &out);
    ag_device_destroy(device);
    return exit_status;
}
