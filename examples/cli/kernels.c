/* `anegrad kernels`: the node types with the kernels that each becomes, or their check. */
#include "readings.h"

#include <anegrad/kernel.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { CONFIG_LIMIT_BYTES = 1 << 20 };

/* Unless --config gives one. The kernels' names do not depend on it. */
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

/* A model of one layer that has the type. */
static ag_status make_model(ag_device *device, const ag_check_options *given, const ag_node_type *type,
                            ag_model **model) {
    ag_graph *graph;
    ag_status status = ag_graph_create(&graph);
    if (status == AG_OK) status = ag_graph_add(graph, type->layer, type->name);
    if (status == AG_OK && type->layer != 0) status = ag_graph_add(graph, 0, "ffn");
    ag_model_options options = {.size = sizeof options, .registry = given->registry, .graph = graph};
    if (status == AG_OK)
        status = ag_model_create_from_json(device, given->config_json ? given->config_json : CONFIG, &options,
                                           model);
    ag_graph_destroy(graph);
    return status;
}

/* The ANE's kernels, whatever the machine. */
static int list_nodes(const cli_call *call, const ag_check_options *options, cli_readings *out) {
    ag_device *device = NULL;
    int        exit_status =
        cli_open_device(call, &(ag_device_options){.precision = "fp16", .name = "cpu"}, &device);
    if (exit_status == CLI_DONE) exit_status = cli_readings_begin(out, "nodes", '{');
    if (exit_status == CLI_DONE) {
        ag_status           status = AG_OK;
        const ag_node_type *type;
        for (size_t i = 0; status == AG_OK && (type = ag_registry_type(options->registry, i)); i++) {
            ag_model *model = NULL;
            status          = make_model(device, options, type, &model);
            if (status == AG_OK)
                status = list_node(model, (node_listing){type, out->as_json ? &out->json : NULL, 0});
            ag_model_destroy(model);
        }
        if (out->as_json) cli_json_close(&out->json, '}');
        exit_status = cli_readings_end(out, status);
    }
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
    for (size_t i = 0; status == AG_OK && (type = ag_registry_type(options.registry, i)); i++) {
        node_report report  = {out, type->name};
        options.report      = take_row;
        options.report_user = &report;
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

static int read_config(const char *path, char **text) {
    FILE *file = fopen(path, "rb");
    if (!file) return cli_fail("%s: cannot open: %s", path, strerror(errno));
    *text              = calloc(CONFIG_LIMIT_BYTES + 1, 1);
    size_t length      = *text ? fread(*text, 1, CONFIG_LIMIT_BYTES + 1, file) : 0;
    int    exit_status = !*text || ferror(file) ? cli_fail("%s: cannot read: %s", path, strerror(errno))
                         : length > CONFIG_LIMIT_BYTES ? cli_fail("%s: a config has at most 1 MiB", path)
                                                       : CLI_DONE;
    fclose(file);
    return exit_status;
}

static int check_on_device(const cli_call *call, const ag_device_options *device_options,
                           const ag_check_options *options, cli_readings *out) {
    ag_device *device      = NULL;
    int        exit_status = cli_open_device(call, device_options, &device);
    if (exit_status == CLI_DONE) exit_status = run_checks(device, options, out);
    ag_device_destroy(device);
    return exit_status;
}

int cli_kernels(const cli_call *call) {
    ag_device_options device_options = AG_INIT(ag_device_options);
    ag_check_options  options        = AG_INIT(ag_check_options);
    cli_readings      out            = {0};
    cli_list          plugins        = {0};
    const char       *config_path    = NULL;
    bool              check = false, skip_fp16 = false;
    const cli_flag    flags[] = {
           {"--check", NULL, "Check each node's gradients, decoding, ANE rules and fp16, and time it.",
            .on = &check},
           CLI_PLUGIN_FLAG(&plugins),
           {"--config", "FILE", "A config.json with the sizes and keys to use. Default: a small model.",
            .text = &config_path},
           {"--seq", "N", "Tokens in a sequence of the check. Default: 64.", .size = &options.seq, .min = 1},
           {"--batch", "N", "Sequences in the check. Default: 2.", .size = &options.batch, .min = 1},
           {"--skip-fp16", NULL, "Leave the run in fp16 out of the check.", .on = &skip_fp16},
           CLI_DEVICE_FLAGS(&device_options),
           CLI_JSON_FLAG(&out.as_json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;

    ag_registry *registry;
    char        *config = NULL;
    exit_status         = cli_load_plugins(&plugins, &registry);
    if (exit_status == CLI_DONE && config_path) exit_status = read_config(config_path, &config);
    options.registry    = registry;
    options.config_json = config;
    options.skip_fp16   = skip_fp16;
    if (exit_status == CLI_DONE)
        exit_status =
            check ? check_on_device(call, &device_options, &options, &out) : list_nodes(call, &options, &out);
    free(config);
    ag_registry_destroy(registry);
    return exit_status;
}
