/* Sets a node's check up, runs its sections, and times the node. */
#include "diagnose/node_check.h"

#include "base/clock.h"
#include "base/options.h"
#include "base/random.h"
#include "cpu/cpu.h"
#include "graph/registry.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEED = 1, SMALL_VOCABULARY = 256, MOST_TOKENS = 1 << 24 };

/* Grouped heads, Q/K norms and biases, so that a node which reads the config shows all of its forms. */
static const char SMALL_CONFIG[] =
    "{\"model_type\": \"qwen3\", \"vocab_size\": 256, \"hidden_size\": 128, \"intermediate_size\": 192,"
    " \"num_attention_heads\": 4, \"num_key_value_heads\": 2, \"head_dim\": 64, \"attention_bias\": true}";

void ag__check_fault(ag__node_check *check, ag_status status, const char *name, double value,
                     const char *unit) {
    char text[AG__MESSAGE_BYTES];
    snprintf(text, sizeof text, "%s", ag_last_error());
    if (check->verdict == AG_OK) {
        check->verdict = status;
        memcpy(check->fault, text, sizeof text);
    }
    const ag__report *report = &check->report;
    report->write(report->user,
                  &(ag_reading){sizeof(ag_reading), report->section, name, value, unit, text, 1});
}

/* ---- The model ---- */

/* A second embedding, added to the stream after a residual node. Its gradient is the one that goes round
 * the node, so the difference between the two embeddings' is the node's own dx. */
static void declare_bypass(ag_builder *b) {
    ag_declare_linear(b, AG__BYPASS, ag_config_size(b, "vocab_size"), ag_config_size(b, "hidden_size"), 0);
}

static void bypass(ag_builder *b) {
    ag_output(b, "y", ag_embed(b, AG__BYPASS));
}

static const ag_node_type BYPASS = {sizeof(ag_node_type), AG__BYPASS, declare_bypass, .forward = bypass};

/* The head is untied, so that all of the embedding's gradient has come through the node. */
static ag_status reduce_config(cJSON *config, const char *type, int64_t layer) {
    AG__TRY(ag__json_set(config, "num_hidden_layers", cJSON_CreateNumber(1)));
    AG__TRY(ag__json_set(config, "tie_word_embeddings", cJSON_CreateFalse()));
    if (layer == 0) AG__TRY(ag__json_set(config, "vocab_size", cJSON_CreateNumber(SMALL_VOCABULARY)));
    cJSON *nodes = cJSON_CreateObject();
    AG__TRY(ag__json_set(config, AG__NODES_KEY, nodes));
    AG__TRY(ag__json_set(nodes, "layers",
                         cJSON_CreateArray())); /* a family may count its layers by another key */
    if (layer == 0)
        return ag__json_set(nodes, "0", cJSON_CreateStringArray((const char *[]){type, BYPASS.name}, 2));
    return ag__json_set(nodes, layer == AG_HEAD ? "head" : "embedding", cJSON_CreateString(type));
}

static ag_status write_config(ag__node_check *check, const char *type) {
    const char *given = check->options.config_json ? check->options.config_json : SMALL_CONFIG;
    cJSON      *config;
    AG__TRY(ag__json_parse(&(ag__json_source){.name = "config"}, given, strlen(given), &config));
    ag_status  status = cJSON_IsObject(config) ? reduce_config(config, type, check->options.layer)
                                               : AG__FAIL(AG_ERR_FILE, "config: not a JSON object");
    ag__string text   = {0};
    if (status == AG_OK) ag__json_append(&text, config, false);
    cJSON_Delete(config);
    return status == AG_OK ? ag__string_finish(&text, &check->config_json) : status;
}

/* Initial weights hide mistakes: gains are 1, biases are 0 and matmuls give small results. These give every
 * activation a size of about 1. */
static void draw_weights(const ag_model *model) {
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param  = &model->graph->params.items[i];
        float           *values = param->data;
        uint64_t         state  = ag__hash_word(SEED, i);
        double           scale  = param->node == 0 ? 1 : 1 / sqrt((double)param->cols);
        for (size_t j = 0; j < ag__param_size(param); j++)
            values[j] =
                (float)(param->is_matrix ? scale * ag__random_normal(&state)
                                         : param->init_value + (ag__random_uniform(&state) - 0.5) / 2);
    }
    ag__runtime_weights_changed(model->runtime);
}

static ag_status make_model(const ag__node_check *check, ag_device *device, ag_model **model) {
    ag_model_options options = {.size = sizeof options, .registry = check->registry};
    AG__TRY(ag_model_create_from_json(device, check->config_json, &options, model));
    AG__TRY(ag__model_make_trainable(*model, AG__F32));
    draw_weights(*model);
    return AG_OK;
}

static ag_status take_gradients(const ag__node_check *check, ag__checked_model *checked) {
    size_t             batch   = check->options.batch;
    ag_trainer_options options = {
        .size = sizeof options, .seq = check->options.seq, .batch = batch, .learning_rate = AG_ZERO};
    ag_step_result result = AG_INIT(ag_step_result);
    AG__TRY(ag_trainer_create(checked->model, &options, &checked->trainer));
    AG__TRY(ag_trainer_step(checked->trainer, batch, check->tokens, check->tokens + 1, &result));
    checked->loss = result.loss;
    if (!result.skipped) return AG_OK;
    return AG__FAIL(AG_ERR_DIVERGED, "with node \"%s\", the %s is not finite in %s",
                    checked->model->graph->nodes[check->node].type.name,
                    isfinite(result.loss) ? "gradient" : "loss", ag_device_precision(checked->model->device));
}

static ag_status draw_tokens(ag__node_check *check) {
    check->tokens = calloc(check->n_tokens + 1, sizeof *check->tokens);
    check->losses = calloc(check->n_tokens, sizeof *check->losses);
    if (!check->tokens || !check->losses) return AG__NO_MEMORY();
    uint64_t state = SEED;
    for (size_t i = 0; i <= check->n_tokens; i++)
        check->tokens[i] = (int32_t)(ag__random(&state) % ag_model_vocab_size(check->exact.model));
    return AG_OK;
}

static ag_status set_up(ag__node_check *check, const ag_node_type *type) {
    const ag_registry *given = check->options.registry;
    AG__TRY(given ? ag__registry_copy(given, &check->registry) : ag_registry_create(&check->registry));
    if (!type->name || type != ag__registry_find(given, type->name))
        AG__TRY(ag_registry_add(check->registry, type));
    AG__TRY(ag_registry_add(check->registry, &BYPASS));
    AG__TRY(write_config(check, type->name));
    ag_device_options exact = {.size      = sizeof exact,
                               .name      = "cpu",
                               .precision = "fp32",
                               .dw        = "cblas",
                               .threads   = check->device->host->n_threads};
    AG__TRY(ag_device_create(&exact, &check->exact_device));
    AG__TRY(make_model(check, check->exact_device, &check->exact.model));
    AG__TRY(draw_tokens(check));
    ag_status status = take_gradients(check, &check->exact);
    if (status != AG_ERR_DIVERGED) return status;
    ag__check_name_op(check, check->exact_device);
    return AG_ERR_INVALID;
}

/* ---- Time ---- */

static ag_status time_tasks(ag__executable *exe, double seconds, double *best_s) {
    double began = ag__now();
    for (size_t run = 0; run == 0 || ag__now() - began < seconds; run++) {
        ag__executable_begin(exe);
        AG__TRY(ag__executable_run(exe, &(ag__launch){0}));
        AG__TRY(ag__executable_finish(exe));
        for (size_t i = 0; i < exe->events.count; i++) {
            const ag__event *event = &exe->events.items[i];
            double           taken = event->span[1] - event->span[0];
            if (run == 0 || taken < best_s[event->task]) best_s[event->task] = taken;
        }
    }
    return AG_OK;
}

/* The host's part is left out, since it is merged with that of the neighbouring nodes. */
static ag_status report_times(ag__node_check *check) {
    ag__executable *exe    = check->tested.trainer->exe;
    double         *best_s = calloc(exe->bound.plan->tasks.count, sizeof *best_s);
    ag_status       status = best_s ? time_tasks(exe, check->options.seconds, best_s) : AG__NO_MEMORY();
    check->report.section  = "time";
    for (size_t i = 0; status == AG_OK && i < exe->bound.plan->tasks.count; i++) {
        const ag__task        *task   = &exe->bound.plan->tasks.items[i];
        const ag__plan_kernel *kernel = &exe->bound.plan->kernels.items[task->kernel];
        if (task->node != check->node || kernel->lane == AG__LANE_HOST) continue;
        char where[80];
        snprintf(where, sizeof where, "%s, %s", ag_device_name(check->device),
                 ag_device_precision(check->device));
        ag__report_number(&check->report, task->name, 1e3 * best_s[i], "ms",
                          kernel->lane == AG__LANE_QUEUE ? "host, fp32" : where);
    }
    free(best_s);
    return status;
}

/* ---- The whole ---- */

static void release(ag__checked_model *checked) {
    ag_trainer_destroy(checked->trainer);
    ag_model_destroy(checked->model);
    *checked = (ag__checked_model){0};
}

/* *has_run is false if the device could not take a step, which is a fault. */
static ag_status compare_with(ag__node_check *check, ag_device *device, const char *section, bool *has_run) {
    check->report.section = section;
    ag_status status      = make_model(check, device, &check->tested.model);
    if (status == AG_OK) status = take_gradients(check, &check->tested);
    *has_run = status == AG_OK;
    if (status == AG_OK) return ag__check_device(check);
    if (status == AG_ERR_DIVERGED) ag__check_name_op(check, device);
    if (status != AG_ERR_UNSUPPORTED && status != AG_ERR_DEVICE && status != AG_ERR_INVALID &&
        status != AG_ERR_DIVERGED)
        return status;
    ag__check_fault(check, status == AG_ERR_UNSUPPORTED ? status : AG_ERR_DEVICE, "a step", NAN, NULL);
    return AG_OK;
}

static ag_status run_on_device(ag__node_check *check) {
    bool has_run;
    AG__TRY(compare_with(check, check->device, "device against CPU", &has_run));
    return has_run ? report_times(check) : AG_OK;
}

/* The ANE's arithmetic, emulated, so that a node which passes here is fit for it on any machine. */
static ag_status run_in_fp16(ag__node_check *check) {
    ag_device_options options = {.size      = sizeof options,
                                 .name      = "cpu",
                                 .precision = "fp16",
                                 .threads   = check->device->host->n_threads};
    ag_device        *device;
    bool              has_run;
    release(&check->tested);
    AG__TRY(ag_device_create(&options, &device));
    ag_status status = compare_with(check, device, "fp16 against fp32", &has_run);
    release(&check->tested);
    ag_device_destroy(device);
    return status;
}

static ag_status run(ag__node_check *check, const ag_node_type *type) {
    AG__TRY(set_up(check, type));
    AG__TRY(ag__check_differences(check));
    AG__TRY(ag__check_decoding(check));
    AG__TRY(ag__check_rules(check));
    AG__TRY(ag__check_cost(check));
    AG__TRY(run_on_device(check));
    if (!check->options.skip_fp16 && check->device->traits.precision != AG__F16) AG__TRY(run_in_fp16(check));
    return check->verdict == AG_OK ? AG_OK
                                   : AG__FAIL(check->verdict, "node \"%s\": %s", type->name, check->fault);
}

static void ignore_reading(void *user, const ag_reading *reading) {
    (void)user;
    (void)reading;
}

static ag_status read_options(ag__node_check *check, const ag_node_type *type,
                              const ag_check_options *given) {
    ag_check_options *options = &check->options;
    AG__TRY(ag__options_read(given, options, sizeof *options, "ag_check_options"));
    ag_node_type whole_type;
    AG__TRY(ag__options_read(type, &whole_type, sizeof whole_type, "ag_node_type"));
    if (options->layer == 0) options->layer = whole_type.layer;
    options->batch   = options->batch ? options->batch : 2;
    options->seq     = options->seq ? options->seq : 64;
    options->seconds = options->seconds != 0 ? options->seconds : 0.1;
    check->n_tokens  = ag__size_mul(options->batch, options->seq);
    check->node      = options->layer != AG_EMBEDDING;
    check->report =
        (ag__report){options->report ? options->report : ignore_reading, options->report_user, ""};
    if (options->layer != 0 && options->layer != AG_EMBEDDING && options->layer != AG_HEAD)
        return AG__FAIL(AG_ERR_INVALID, "the layer of a check must be 0, AG_EMBEDDING or AG_HEAD");
    if (!(options->seconds > 0 && isfinite(options->seconds)))
        return AG__FAIL(AG_ERR_INVALID, "the seconds of a check must be finite and not negative");
    if (check->n_tokens <= MOST_TOKENS) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "a check takes at most %d tokens", MOST_TOKENS);
}

ag_status ag_node_check(ag_device *device, const ag_node_type *type, const ag_check_options *options) {
    if (!device || !type) return AG__FAIL(AG_ERR_INVALID, "ag_node_check: the device or the type is NULL");
    ag__node_check check  = {.device = device};
    ag_status      status = read_options(&check, type, options);
    if (status == AG_OK) status = run(&check, type);
    release(&check.tested);
    release(&check.exact);
    ag_device_destroy(check.exact_device);
    ag_registry_destroy(check.registry);
    free(check.config_json);
    free(check.tokens);
    free(check.losses);
    return status;
}
