/* `anegrad graph`: the plan of a training step, as a table, as JSON or as a Graphviz drawing. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KERNELS = 256, NAME_BYTES = 96 };

typedef struct kernel_total {
    char   name[NAME_BYTES], lane[8];
    size_t calls;
    double flops;
} kernel_total;

typedef struct printer {
    enum { AS_TABLE, AS_JSON, AS_DOT } form;
    cli_json         json;
    kernel_total     kernels[MOST_KERNELS];
    size_t           n_kernels, n_tasks, n_buffers, buffer_bytes;
    double           flops;
    size_t           accum;
    ag_step_estimate estimate; /* its chip is NULL if there is none */
} printer;

static bool is_buffer(const ag_task_port *port) {
    return strcmp(port->kind, "buffer") == 0;
}

/* "layer 3 attention", or "head". */
typedef struct place_text {
    char text[40];
} place_text;

static place_text place_of(const ag_task *task) {
    place_text  place;
    const char *layer = task->prefix + strcspn(task->prefix, "0123456789");
    if (*layer)
        snprintf(place.text, sizeof place.text, "layer %lu %.20s", strtoul(layer, NULL, 10), task->node);
    else
        snprintf(place.text, sizeof place.text, "%.20s", task->node);
    return place;
}

static void count(printer *self, const ag_task *task) {
    self->n_tasks++;
    self->flops += task->flops;
    for (size_t i = task->n_inputs; i < task->n_inputs + task->n_outputs; i++) {
        if (!is_buffer(task->ports[i]) || task->ports[i]->buffer < self->n_buffers) continue;
        self->n_buffers++;
        self->buffer_bytes += task->ports[i]->buffer_bytes;
    }
    size_t index = 0;
    while (index < self->n_kernels && strcmp(self->kernels[index].name, task->kernel) != 0)
        index++;
    if (index == MOST_KERNELS) return;
    kernel_total *total = &self->kernels[index];
    self->n_kernels += index == self->n_kernels;
    snprintf(total->name, sizeof total->name, "%s", task->kernel);
    snprintf(total->lane, sizeof total->lane, "%s", task->lane);
    total->calls++;
    total->flops += task->flops;
}

/* ---- A table ---- */

static void print_ports(const ag_task_port *const *ports, size_t n_ports) {
    size_t      n_params = 0;
    const char *kind     = NULL;
    for (size_t i = 0; i < n_ports; i++) {
        if (is_buffer(ports[i])) {
            printf(" b%zu", ports[i]->buffer);
        } else if (strcmp(ports[i]->kind, "feed") == 0) {
            printf(" <%s>", ports[i]->name);
        } else {
            kind = ports[i]->kind;
            n_params++;
        }
    }
    if (kind) printf(" (%zu %s%s)", n_params, kind, n_params == 1 ? "" : "s");
}

static void print_task(const ag_task *task) {
    if (task->index == 0)
        printf("%4s  %-20s %-17s %-6s %10s  %s\n", "task", "node", "kernel", "lane", "MFLOP", "buffers");
    printf("%4zu  %-20s %-17s %-6s %10.1f ", task->index, place_of(task).text, task->kernel, task->lane,
           task->flops / 1e6);
    print_ports(task->ports, task->n_inputs);
    fputs(" ->", stdout);
    print_ports(task->ports + task->n_inputs, task->n_outputs);
    putchar('\n');
}

static void print_estimate(const ag_step_estimate *step) {
    printf("\nAn update of %zu tokens takes an estimated %.1f ms on %s, or %.1f ms for each 256 tokens.\n",
           step->n_tokens, step->ms, step->chip, step->ms * 256 / (double)step->n_tokens);
    printf("  engine %8.1f ms %5.1f%%  and idle for %.1f ms\n", step->engine_ms,
           100 * step->engine_ms / step->ms, step->ms - step->engine_ms);
    printf("  host   %8.1f ms %5.1f%%  of which the update is %.1f ms\n", step->host_ms,
           100 * step->host_ms / step->ms, step->update_ms);
    printf("  queue  %8.1f ms %5.1f%%  weight gradients on the host\n", step->queue_ms,
           100 * step->queue_ms / step->ms);
    printf("The six kernels, one pass at a time, would take an estimated %.1f ms.\n", step->six_kernels_ms);
}

static void print_totals(const printer *self, const ag_device *device) {
    printf("\n%-17s %-6s %6s %12s %6s\n", "kernel", "lane", "calls", "MFLOP", "share");
    for (const kernel_total *total = self->kernels; total < self->kernels + self->n_kernels; total++)
        printf("%-17s %-6s %6zu %12.1f %5.1f%%\n", total->name, total->lane, total->calls, total->flops / 1e6,
               100 * total->flops / self->flops);
    printf("\n%zu tasks, %.3g GFLOP, %zu buffers of %s in all. The device is %s, in %s.\n", self->n_tasks,
           self->flops / 1e9, self->n_buffers, CLI_FIGURE(self->buffer_bytes, "bytes"),
           ag_device_name(device), ag_device_precision(device));
    if (self->estimate.chip) print_estimate(&self->estimate);
}

/* ---- JSON ---- */

static void write_ports(cli_json *json, const char *key, const ag_task_port *const *ports, size_t n_ports) {
    cli_json_open(json, key, '[');
    for (size_t i = 0; i < n_ports; i++) {
        cli_json_open(json, NULL, '{');
        cli_json_string(json, "kind", ports[i]->kind);
        if (is_buffer(ports[i])) {
            cli_json_size(json, "buffer", ports[i]->buffer);
            cli_json_size(json, "writer", ports[i]->writer);
        } else {
            cli_json_string(json, "name", ports[i]->name);
        }
        cli_json_string(json, "dtype", ports[i]->dtype);
        cli_json_open(json, "shape", '[');
        for (size_t axis = 0; axis < 4; axis++)
            cli_json_size(json, NULL, ports[i]->shape[axis]);
        cli_json_close(json, ']');
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void write_task(cli_json *json, const ag_task *task) {
    if (task->index == 0) {
        *json = cli_json_begin(stdout);
        cli_json_open(json, "tasks", '[');
    }
    cli_json_open(json, NULL, '{');
    cli_json_string(json, "kernel", task->kernel);
    cli_json_string(json, "lane", task->lane);
    cli_json_string(json, "node", task->node);
    cli_json_string(json, "prefix", task->prefix);
    cli_json_number(json, "flops", task->flops);
    write_ports(json, "inputs", task->ports, task->n_inputs);
    write_ports(json, "outputs", task->ports + task->n_inputs, task->n_outputs);
    cli_json_close(json, '}');
}

static void write_lane(cli_json *json, const char *name, double ms, double total_ms) {
    cli_json_open(json, name, '{');
    cli_json_number(json, "ms", ms);
    cli_json_number(json, "share", ms / total_ms);
    cli_json_close(json, '}');
}

static void write_estimate(cli_json *json, const ag_step_estimate *step) {
    cli_json_string(json, "chip", step->chip);
    cli_json_size(json, "tokens", step->n_tokens);
    cli_json_number(json, "estimated_ms", step->ms);
    cli_json_open(json, "lanes", '{');
    write_lane(json, "engine", step->engine_ms, step->ms);
    write_lane(json, "host", step->host_ms, step->ms);
    write_lane(json, "queue", step->queue_ms, step->ms);
    cli_json_close(json, '}');
    cli_json_number(json, "engine_idle_ms", step->ms - step->engine_ms);
    cli_json_number(json, "update_ms", step->update_ms);
    cli_json_number(json, "six_kernels_ms", step->six_kernels_ms);
}

static void write_totals(printer *self, const ag_device *device) {
    cli_json_close(&self->json, ']');
    cli_json_number(&self->json, "flops", self->flops);
    cli_json_size(&self->json, "buffers", self->n_buffers);
    cli_json_number(&self->json, "buffer_mb", (double)self->buffer_bytes / CLI_MIB);
    cli_json_string(&self->json, "device", ag_device_name(device));
    cli_json_string(&self->json, "precision", ag_device_precision(device));
    if (self->estimate.chip) write_estimate(&self->json, &self->estimate);
    cli_json_end(&self->json);
}

/* ---- A drawing. Names of nodes and kernels are identifiers, so they need no escapes. ---- */

/* One edge for all that a task reads of another's, drawn at the first such port. What does not come from
 * the task just before, such as a saved activation, is grey. */
static void draw_edge(const ag_task *task, size_t first) {
    size_t writer = task->ports[first]->writer, size_bytes = 0;
    for (size_t i = 0; i < task->n_inputs; i++) {
        if (!is_buffer(task->ports[i]) || task->ports[i]->writer != writer) continue;
        if (i < first) return;
        size_bytes += task->ports[i]->buffer_bytes;
    }
    printf("  t%zu -> t%zu [label=\" %s\"%s];\n", writer, task->index, CLI_FIGURE(size_bytes, "bytes"),
           writer + 1 == task->index ? ", weight=20" : ", color=gray60, fontcolor=gray45");
}

static void draw_task(const ag_task *task) {
    if (task->index == 0)
        puts("digraph plan {\n"
             "  graph [fontname=Helvetica, ranksep=0.2, labelloc=t, label=\"blue: device lane    sand: host "
             "lane\"];\n"
             "  node [fontname=Helvetica, fontsize=11, shape=box, style=\"rounded,filled\"];\n"
             "  edge [fontname=Helvetica, fontsize=9, arrowsize=0.7];");
    printf("  t%zu [fillcolor=\"%s\", label=<<b>%s</b><br/>%s", task->index,
           strcmp(task->lane, "device") == 0 ? "#bcd9f5" : "#f5e9cf", task->kernel, place_of(task).text);
    if (task->flops > 0) printf("<br/>%.1f MFLOP", task->flops / 1e6);
    puts(">];");
    for (size_t i = 0; i < task->n_inputs; i++)
        if (is_buffer(task->ports[i])) draw_edge(task, i);
}

/* ---- The command ---- */

static void take_task(void *user, const ag_task *task) {
    printer *self = user;
    count(self, task);
    if (self->form == AS_TABLE) print_task(task);
    if (self->form == AS_JSON) write_task(&self->json, task);
    if (self->form == AS_DOT) draw_task(task);
}

static int print_plan(ag_device *device, ag_model *model, const ag_trainer_options *options, printer *self) {
    self->estimate.size = sizeof self->estimate;
    ag_status status    = ag_trainer_estimate_time(model, options, self->accum, &self->estimate);
    if (status == AG_OK || status == AG_ERR_UNSUPPORTED)
        status = ag_trainer_plan(model, options, take_task, self);
    if (status != AG_OK) return cli_exit_status(status);
    if (self->form == AS_TABLE) print_totals(self, device);
    if (self->form == AS_JSON) write_totals(self, device);
    if (self->form == AS_DOT) puts("}");
    return CLI_DONE;
}

static int print_ir(const cli_call *call, ag_model *model, const ag_trainer_options *options,
                    const char *pass) {
    char     *text;
    ag_status status = ag_trainer_print_ir(model, options, pass, &text);
    if (status == AG_ERR_INVALID) return cli_usage_error(call, "%s", ag_last_error());
    if (status == AG_OK) fputs(text, stdout);
    ag_free(text);
    return cli_exit_status(status);
}

int cli_graph(const cli_call *call) {
    cli_model_source   source         = {0};
    ag_device_options  device_options = AG_INIT(ag_device_options);
    ag_model_options   model_options  = AG_INIT(ag_model_options);
    ag_trainer_options options        = AG_INIT(ag_trainer_options);
    bool               dot = false, json = false, recompute = false;
    const char        *pass    = NULL;
    size_t             accum   = 1;
    const cli_flag     flags[] = {
            CLI_CONFIG_FLAG(&source),
            CLI_MODEL_FLAGS(&source),
            {"--seq", "N", "Tokens in a sequence. Default: 256.", .size = &options.seq, .min = 1},
            {"--batch", "N", "Sequences that go through the kernels at once. Default: 1.", .size = &options.batch,
             .min = 1},
            {"--lora-rank", "N", "Plan a LoRA run of this rank.", .size = &model_options.lora_rank},
            {"--recompute", NULL, "Plan with activation checkpointing.", .on = &recompute},
            {"--after", "PASS", "Print the IR after a lowering pass, such as build, autodiff or place.",
             .text = &pass},
            {"--chip", "NAME",
             "Plan for this chip, such as m1, m3-ultra or m4-max, and estimate an update's time.",
             .text = &device_options.chip},
            {"--accum", "N", "Batches in the update that is estimated. Default: 1.", .size = &accum, .min = 1,
             .max = 65536},
            {"--dot", NULL, "Print a drawing for Graphviz: pipe it to dot -Tsvg.", .on = &dot},
            CLI_DEVICE_FLAGS(&device_options),
            CLI_JSON_FLAG(&json),
    };
    int exit_status;
    if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
    if (dot + json + (pass != NULL) > 1)
        return cli_usage_error(call, "give only one of --dot, --json and --after");
    if (cli_find_base(&source) != CLI_DONE) return CLI_FAILED;
    options.recompute = recompute;

    printer    out    = {.form = dot ? AS_DOT : json ? AS_JSON : AS_TABLE, .accum = accum};
    ag_device *device = NULL;
    ag_model  *model  = NULL;
    exit_status       = cli_open_device(call, &device_options, &device);
    if (exit_status == CLI_DONE) exit_status = cli_open_model(call, device, &source, &model_options, &model);
    if (exit_status == CLI_DONE)
        exit_status =
            pass ? print_ir(call, model, &options, pass) : print_plan(device, model, &options, &out);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return exit_status;
}
