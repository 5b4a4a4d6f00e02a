/* `anegrad doctor` and `anegrad bench`: a report from the library, as tables or as JSON. */
#include "cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_COLUMNS = 44 };

/* Tables appear row by row, so a crash shows where it happened. JSON is held back until the end. */
typedef struct printer {
    bool     as_json;
    cli_json json;
    char    *held;
    size_t   held_bytes;
    char     section[64];
    size_t   n_failed; /* outside the probes, which are meant to find what fails */
    bool     has_engine;
} printer;

static void print_row(const ag_reading *row) {
    printf("  %-*s", NAME_COLUMNS, row->name);
    if (strlen(row->name) > NAME_COLUMNS) printf("\n  %*s", NAME_COLUMNS, "");
    if (row->failed) fputs(" FAILS:", stdout);
    if (!isnan(row->value)) printf(fabs(row->value) < 1000 ? " %.3g" : " %.0f", row->value);
    if (row->unit) printf("%s%s", row->unit[0] == '%' ? "" : " ", row->unit);
    if (row->text) printf(isnan(row->value) ? " %s" : " (%s)", row->text);
    putchar('\n');
    fflush(stdout);
}

static void write_row(cli_json *json, const ag_reading *row) {
    cli_json_open(json, NULL, '{');
    cli_json_string(json, "section", row->section);
    cli_json_string(json, "name", row->name);
    cli_json_number(json, "value", row->value);
    cli_json_string(json, "unit", row->unit);
    cli_json_string(json, "text", row->text);
    cli_json_bool(json, "failed", row->failed);
    cli_json_close(json, '}');
}

static void take_row(void *user, const ag_reading *row) {
    printer *self = user;
    if (strcmp(row->name, "start-up") == 0) self->has_engine = !row->failed;
    if (row->failed && strcmp(row->section, "probes") != 0) self->n_failed++;
    if (self->as_json) {
        write_row(&self->json, row);
        return;
    }
    if (strcmp(self->section, row->section) != 0)
        printf("%s%s\n", self->section[0] ? "\n" : "", row->section);
    snprintf(self->section, sizeof self->section, "%s", row->section);
    print_row(row);
}

static int begin(printer *self) {
    if (!self->as_json) return CLI_DONE;
    FILE *stream = open_memstream(&self->held, &self->held_bytes);
    if (!stream) return cli_fail("out of memory");
    self->json = cli_json_begin(stream);
    cli_json_open(&self->json, "readings", '[');
    return CLI_DONE;
}

/* The list of readings has been closed. */
static int finish_json(printer *self, ag_status status) {
    cli_json_end(&self->json);
    bool is_whole = fclose(self->json.stream) == 0;
    if (is_whole && status == AG_OK) fwrite(self->held, 1, self->held_bytes, stdout);
    free(self->held);
    return is_whole ? cli_exit_status(status) : cli_fail("out of memory");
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
    const cli_flag    flags[] = {
           {"--threads", "N", "CPU threads (one per core)", .size = &options.threads, .max = 1024},
           CLI_JSON_FLAG(&out.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (begin(&out) != CLI_DONE) return CLI_FAILED;
    ag_status status = ag_doctor(&options, take_row, &out);
    if (!out.as_json) {
        if (status == AG_OK) printf("\n%s\n", verdict(&out));
        return cli_exit_status(status);
    }
    cli_json_close(&out.json, ']');
    cli_json_bool(&out.json, "ane", out.has_engine);
    cli_json_size(&out.json, "failures", out.n_failed);
    return finish_json(&out, status);
}

static int run_bench(ag_device *device, double seconds, printer *out) {
    if (begin(out) != CLI_DONE) return CLI_FAILED;
    if (!out->as_json)
        printf("%s, %s, %s\n\n", ag_device_name(device), ag_device_precision(device), ag_device_isa(device));
    ag_status status = ag_device_bench(device, seconds, take_row, out);
    if (!out->as_json) return cli_exit_status(status);
    cli_json_close(&out->json, ']');
    cli_json_string(&out->json, "device", ag_device_name(device));
    cli_json_string(&out->json, "precision", ag_device_precision(device));
    cli_json_string(&out->json, "isa", ag_device_isa(device));
    return finish_json(out, status);
}

int cli_bench(const cli_call *call) {
    ag_device_options options = AG_INIT(ag_device_options);
    printer           out     = {0};
    double            seconds = 0;
    const cli_flag    flags[] = {
           {"--seconds", "S", "time spent on each figure (0.2)", .number = &seconds, .min = 0.001, .max = 3600},
           CLI_DEVICE_FLAGS(&options),
           CLI_JSON_FLAG(&out.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    ag_device *device = NULL;
    exit_status       = cli_open_device(call, &options, &device);
    if (exit_status == CLI_DONE) exit_status = run_bench(device, seconds, &out);
    ag_device_destroy(device);
    return exit_status;
}
