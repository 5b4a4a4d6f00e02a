/* `anegrad kernels`: the built-in nodes with the kernels that each becomes, or their check. */
#include "readings.h"

#include <anegrad/kernel.h>

#include <string.h>

/* Any config would do: the kernels' names do not depend on it. */
static const char CONFIG[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 128,"
    " \"intermediate_size\": 256, \"num_hidden_layers\": 1, \"num_attention_heads\": 2}";

typedef struct node_listing {
    const ag_node_type *type;
    cli_json           *json; /* NULL for text */
    size_t              n_kernels;
} node_listing;

static void list_kernel(void *user, const ag_task *task) {
    node_listing *list = user;
    if (strcmp(task->node, list->type->name) != 0 || strcmp(task->lane, "device") != 0) return;
    if (list->json)
        cli_json_string(list->json, NULL, task->kernel);
    else
        printf(" %s", task->kernel);
    list->n_kernels++;
}

static ag_status list_node(ag_model *model, node_listing list) {
    if (list.json) {
        cli_json_open(list.json, list.type->name, '[');
    } else {
        printf("%-10s", list.type->name);
    }
    ag_status status = ag_trainer_plan(model, NULL, list_kernel, &list);
    if (list.json)
        cli_json_close(list.json, ']');
    else
        puts(list.n_kernels ? "" : " (runs on the host)");
    return status;
}

/* The ANE's kernels, whatever the machine. */
static int list_nodes(const cli_call *call, cli_readings *out) {
    ag_device *device = NULL;
    ag_model  *model  = NULL;
    int        exit_status =
        cli_open_device(call, &(ag_device_options){.precision = "fp16", .name = "cpu"}, &device);
    if (exit_status == CLI_DONE) exit_status = cli_readings_begin(out, "nodes", '{');
    if (exit_status == CLI_DONE) {
        ag_status           status = ag_model_create_from_json(device, CONFIG, NULL, &model);
        const ag_node_type *type;
        for (size_t i = 0; status == AG_OK && (type = ag_registry_type(NULL, i)); i++)
            status = list_node(model, (node_listing){type, out->as_json ? &out->json : NULL, 0});
        if (out->as_json) cli_json_close(&out->json, '}');
        exit_status = cli_readings_end(out, status);
    }
    ag_model_destroy(model);
    ag_device_destroy(device);
    return exit_status;
}

typedef struct node_report {
    cli_readings *out;
    const char   *node;
} node_report;

static void take_row(void *user, const ag_reading *reading) {
    const node_report *report = user;
    char               section[CLI_SECTION_BYTES];
    snprintf(section, sizeof section, "%s: %s", report->node, reading->section);
    ag_reading row = *reading;
    row.section    = section;
    cli_readings_add(report->out, &row);
}

static ag_status check_nodes(ag_device *device, ag_check_options options, cli_readings *out) {
    ag_status           status = AG_OK;
    const ag_node_type *type;
    for (size_t i = 0; status == AG_OK && (type = ag_registry_type(NULL, i)); i++) {
        node_report report  = {out, type->name};
        options.report      = take_row;
        options.report_user = &report;
        options.layer       = strcmp(type->name, "embedding") == 0 ? AG_EMBEDDING
                              : strcmp(type->name, "head") == 0    ? AG_HEAD
                                                                   : 0;
        status              = ag_node_check(device, type, &options);
    }
    return status;
}

static int run_checks(ag_device *device, const ag_check_options *options, cli_readings *out) {
    if (cli_readings_begin(out, "readings", '[') != CLI_DONE) return CLI_FAILED;
    ag_status status = check_nodes(device, *options, out);
    if (out->as_json) {
        cli_json_close(&out->json, ']');
        cli_json_string(&out->json, "device", ag_device_name(device));
        cli_json_string(&out->json, "precision", ag_device_precision(device));
    } else if (status == AG_OK) {
        printf("\nEvery node passes on %s, in %s.\n", ag_device_name(device), ag_device_precision(device));
    }
    return cli_readings_end(out, status);
}

int cli_kernels(const cli_call *call) {
    ag_device_options device_options = AG_INIT(ag_device_options);
    ag_check_options  options        = AG_INIT(ag_check_options);
    cli_readings      out            = {0};
    bool              check          = false;
    const cli_flag    flags[]        = {
                  {"--check", NULL, "check each node's gradients, decoding and ANE rules, and time it", .on = &check},
                  {"--seq", "N", "tokens in a window of the check (64)", .size = &options.seq, .min = 1},
                  {"--batch", "N", "windows of the check (2)", .size = &options.batch, .min = 1},
                  CLI_DEVICE_FLAGS(&device_options),
                  CLI_JSON_FLAG(&out.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (!check) return list_nodes(call, &out);
    ag_device *device = NULL;
    exit_status       = cli_open_device(call, &device_options, &device);
    if (exit_status == CLI_DONE) exit_status = run_checks(device, &options, &out);
    ag_device_destroy(device);
    return exit_status;
}
