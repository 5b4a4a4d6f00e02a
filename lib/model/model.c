/* Makes a model: config, then graph, then the files that its weights lie in. */
#include "model/weights.h"

#include "base/encoding.h"
#include "base/folder_save.h"
#include "base/gguf_open.h"
#include "base/options.h"
#include "graph/registry.h"
#include "model/gguf_config.h"
#include "model/quantize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static ag_status create_graph(const ag__config *config, const ag_registry *registry, ag__lora lora,
                              ag__graph **out) {
    ag__graph_spec spec = {config->settings,
                           registry,
                           config->nodes.items,
                           config->nodes.count,
                           .family        = &config->family,
                           .max_positions = config->max_positions,
                           .lora          = lora};
    return ag__graph_create(&spec, out);
}

static ag_status make_graph(ag_model *model, const ag_registry *registry, ag__lora lora) {
    return create_graph(&model->config, registry, lora, &model->graph);
}

static ag_status make_graph_for_adapter(ag_model *model, const ag_model_options *options) {
    ag__lora lora = {0};
    AG__TRY(make_graph(model, options->registry, lora)); /* the adapter's names are read against the base's */
    AG__TRY(ag__adapter_open(model, options->adapter, &lora));
    ag__graph_destroy(model->graph);
    ag_status status = make_graph(model, options->registry, lora);
    if (status == AG_ERR_INVALID)
        return AG__CONTEXT(AG_ERR_FILE, "%s: the adapter does not fit this model", options->adapter);
    return status == AG_OK ? ag__adapter_map(model) : status;
}

static ag_status check_lora_options(const ag_model_options *options) {
    bool has_settings = options->lora_alpha != 0 || options->lora_targets;
    if (options->adapter && (options->lora_rank || has_settings))
        return AG__FAIL(AG_ERR_INVALID, "an adapter that is loaded has its own LoRA rank, alpha and targets");
    if (has_settings && !options->lora_rank)
        return AG__FAIL(AG_ERR_INVALID, "a LoRA alpha or LoRA targets need a LoRA rank");
    if (options->lora_rank > AG__MOST_LORA_RANK)
        return AG__FAIL(AG_ERR_INVALID, "the LoRA rank is %zu, above the limit of %d", options->lora_rank,
                        AG__MOST_LORA_RANK);
    if (!isfinite(options->lora_alpha) || options->lora_alpha < 0)
        return AG__FAIL(AG_ERR_INVALID, "the LoRA alpha must be positive, not %g", options->lora_alpha);
    return AG_OK;
}

static ag_status make_graph_with_options(ag_model *model, const ag_model_options *options) {
    if (options->adapter) return make_graph_for_adapter(model, options);
    size_t rank       = options->lora_rank;
    model->lora_alpha = options->lora_alpha != 0 ? options->lora_alpha : 2 * (double)rank;
    ag__lora lora     = {rank, rank ? model->lora_alpha / (double)rank : 0, .targets = options->lora_targets};
    return make_graph(model, options->registry, lora);
}

static ag_status map_weights(ag_model *model, const ag__folder_tensors *tensors,
                             const ag__config *stored_config, const ag__graph *stored_graph) {
    return model->gguf.path ? ag__model_map_gguf(model, stored_config, stored_graph)
                            : ag__model_map_folder(model, tensors, stored_graph);
}

/* Maps the weights into a graph that is not the folder's own. The folder's graph tells a parameter that is
 * new from one whose tensor has been lost. */
static ag_status map_into_changed_graph(ag_model *model, const ag__folder_tensors *tensors,
                                        const cJSON *stored, const ag_registry *registry) {
    ag__config config;
    ag__graph *graph  = NULL;
    cJSON     *source = cJSON_Duplicate(stored, true);
    if (!source) return AG__NO_MEMORY();
    AG__TRY(ag__config_read(source, &(ag__config_reading){model->folder, &(ag__log){0}, .registry = registry},
                            &config));
    ag_status status = create_graph(&config, registry, (ag__lora){0}, &graph);
    if (status == AG_OK) status = map_weights(model, tensors, &config, graph);
    ag__graph_destroy(graph);
    ag__config_free(&config);
    return status;
}

static ag_status load_weights(ag_model *model, const cJSON *stored, const ag_model_options *options) {
    ag__folder_tensors tensors = {0};
    ag_status          status  = model->gguf.path ? AG_OK : ag__model_open_folder(model, &tensors);
    if (status == AG_OK) status = make_graph_with_options(model, options);
    if (status == AG_OK)
        status = options->config || options->graph
                     ? map_into_changed_graph(model, &tensors, stored, options->registry)
                     : map_weights(model, &tensors, &model->config, NULL);
    free(tensors.items);
    return status;
}

static ag_status read_config(ag_model *model, const cJSON *given, const char *name,
                             const ag_model_options *options) {
    cJSON *changes = NULL;
    if (options->config) AG__TRY(ag__json_read(options->config, AG__CONFIG_LIMIT_BYTES, &changes));
    const ag__config_reading reading = {
        changes ? options->config : name, &model->device->log,     .is_handwritten = !model->is_loaded,
        .registry                    = options->registry,    .graph = options->graph, .changes = changes};
    cJSON    *source = cJSON_Duplicate(given, true);
    ag_status status = source ? ag__config_read(source, &reading, &model->config) : AG__NO_MEMORY();
    cJSON_Delete(changes);
    return status;
}

/* Takes over `source`. */
static ag_status assemble(ag_model *model, cJSON *source, const char *name, const ag_model_options *options) {
    ag_status status = read_config(model, source, name, options);
    if (status == AG_OK)
        status =
            model->is_loaded ? load_weights(model, source, options) : make_graph_with_options(model, options);
    cJSON_Delete(source);
    AG__TRY(status);
    AG__TRY(ag__adapter_meet_base(model));
    AG__TRY(ag__model_choose_format(model, options->quantize));
    if (options->train_only) AG__TRY(ag_model_train_only(model, options->train_only));
    return ag__runtime_create(model->graph, model->device, &model->runtime);
}

static ag_status from_config_file(ag_model *model, const char *path, const ag_model_options *options) {
    cJSON *source;
    AG__TRY(ag__json_read(path, AG__CONFIG_LIMIT_BYTES, &source));
    ag_status status = model->is_loaded ? ag__mlx_take_settings(source, &model->is_from_mlx) : AG_OK;
    if (status == AG_OK) return assemble(model, source, path, options);
    cJSON_Delete(source);
    return AG__CONTEXT(status, "%s", path);
}

static ag_status from_config_text(ag_model *model, const char *text, const ag_model_options *options) {
    cJSON *source;
    AG__TRY(ag__json_parse(&(ag__json_source){.name = "config"}, text, strlen(text), &source));
    return assemble(model, source, "config", options);
}

static ag_status keep_generation_config(ag_model *model) {
    char *path = ag__format("%s/generation_config.json", model->folder);
    if (!path) return AG__NO_MEMORY();
    size_t    length;
    ag_status status = ag__is_file(path)
                           ? ag__text_read(path, AG__CONFIG_LIMIT_BYTES, &model->generation_config, &length)
                           : AG_OK;
    free(path);
    return status;
}

static ag_status from_folder(ag_model *model, const char *folder, const ag_model_options *options) {
    if (!ag__is_folder(folder))
        return AG__FAIL(
            AG_ERR_FILE,
            "%s: %s; a model is a GGUF file, or a folder on disk with config.json and safetensors files",
            folder, ag__is_file(folder) ? "not a folder" : "no such folder");
    char *path       = ag__format("%s/config.json", folder),
         *adapter    = ag__format("%s/" AG__ADAPTER_CONFIG_FILE, folder);
    ag_status status = path && adapter ? keep_generation_config(model) : AG__NO_MEMORY();
    if (status == AG_OK && !ag__is_file(path) && ag__is_file(adapter))
        status = AG__FAIL(AG_ERR_FILE,
                          "%s: holds a LoRA adapter, not a model: load it on top of its base model", folder);
    if (status == AG_OK) status = from_config_file(model, path, options);
    free(path);
    free(adapter);
    return status;
}

static ag_status from_path(ag_model *model, const char *path, const ag_model_options *options) {
    cJSON *source;
    model->is_loaded = true;
    model->folder    = ag__format("%s", path);
    if (!model->folder) return AG__NO_MEMORY();
    if (ag__is_folder(path)) ag__folder_save_recover(path);
    AG__TRY(ag__gguf_open(path, &model->gguf));
    if (!model->gguf.path) return from_folder(model, path, options);
    AG__TRY(ag__gguf_read_config(&model->gguf, options->registry, &source));
    return assemble(model, source, model->gguf.path, options);
}

typedef ag_status model_source(ag_model *model, const char *argument, const ag_model_options *options);

static ag_status create(ag_device *device, model_source *fill, const char *argument,
                        const ag_model_options *given, ag_model **out) {
    ag_model_options options;
    if (out) *out = NULL;
    if (!device || !argument || !out) return AG__FAIL(AG_ERR_INVALID, "the device, source or result is NULL");
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_model_options"));
    AG__TRY(check_lora_options(&options));
    if (options.config && fill != from_path)
        return AG__FAIL(AG_ERR_INVALID, "the option `config` changes a model that is loaded from a folder");
    ag_model *model = calloc(1, sizeof *model);
    if (!model) return AG__NO_MEMORY();
    model->device    = device;
    model->seed      = options.seed;
    ag_status status = ag__registry_copy(options.registry, &model->registry);
    if (status == AG_OK) status = fill(model, argument, &options);
    if (status == AG_OK)
        *out = model;
    else
        ag_model_destroy(model);
    return status;
}

ag_status ag_model_create(ag_device *device, const char *config_path, const ag_model_options *options,
                          ag_model **out) {
    return create(device, from_config_file, config_path, options, out);
}

ag_status ag_model_create_from_json(ag_device *device, const char *config_json,
                                    const ag_model_options *options, ag_model **out) {
    return create(device, from_config_text, config_json, options, out);
}

ag_status ag_model_load(ag_device *device, const char *folder, const ag_model_options *options,
                        ag_model **out) {
    return create(device, from_path, folder, options, out);
}

static ag_status fill_like(ag_model *copy, const ag_model *model, bool unties_head) {
    AG__TRY(ag__registry_copy(model->registry, &copy->registry));
    const ag__config_reading reading = {"config", &(ag__log){0}, .registry = copy->registry};
    cJSON                   *source  = cJSON_Duplicate(model->config.source, true);
    AG__TRY(source ? ag__config_read(source, &reading, &copy->config) : AG__NO_MEMORY());
    if (unties_head) AG__TRY(ag__config_untie(&copy->config));
    AG__TRY(make_graph(copy, copy->registry, (ag__lora){0}));
    return ag__runtime_create(copy->graph, copy->device, &copy->runtime);
}

ag_status ag__model_create_like(const ag_model *model, bool unties_head, ag_model **out) {
    *out = calloc(1, sizeof **out);
    if (!*out) return AG__NO_MEMORY();
    (*out)->device   = model->device;
    ag_status status = fill_like(*out, model, unties_head);
    if (status == AG_OK) return AG_OK;
    ag_model_destroy(*out);
    *out = NULL;
    return status;
}

/* Each parameter of `from` gives its values to its namesake, or frees them. */
static void move_params(ag__graph *from, ag__graph *to) {
    for (size_t i = 0; i < from->params.count; i++) {
        ag__param *param = &from->params.items[i], *namesake = ag__graph_param(to, param->name);
        if (namesake) {
            param->name = namesake->name;
            *namesake   = *param;
        } else if (!param->is_mapped) {
            ag__pages_free(param->data);
        }
    }
}

ag_status ag__model_tie_head(ag_model *model) {
    ag__graph *tied;
    AG__TRY(ag__json_set(model->config.settings, "tie_word_embeddings", cJSON_CreateTrue()));
    AG__TRY(create_graph(&model->config, model->registry, model->graph->lora, &tied));
    ag__runtime_destroy(model->runtime);
    move_params(model->graph, tied);
    ag__mark_for_quantizing(tied, model->graph->quantize);
    ag__graph_destroy(model->graph);
    model->graph          = tied;
    model->runtime        = NULL;
    model->config.is_tied = true;
    model->was_untied     = false;
    return ag__runtime_create(model->graph, model->device, &model->runtime);
}

void ag_model_destroy(ag_model *model) {
    if (!model) return;
    ag__runtime_destroy(model->runtime);
    for (size_t i = 0; model->graph && i < model->graph->params.count; i++)
        if (!model->graph->params.items[i].is_mapped) ag__pages_free(model->graph->params.items[i].data);
    ag__graph_destroy(model->graph);
    for (size_t i = 0; i < model->files.count; i++)
        ag__safetensors_close(&model->files.items[i]);
    ag__gguf_close(&model->gguf);
    ag__adapter_free(&model->adapter);
    ag__config_free(&model->config);
    ag_registry_destroy(model->registry);
    free(model->files.items);
    free(model->generation_config);
    free(model->folder);
    free(model);
}
