/* Turns the shared flags into a device and a model. */
#include "cli.h"

#include <anegrad/kernel.h>

int cli_open_device(const cli_call *call, const ag_device_options *options, ag_device **device) {
    ag_device_options filled = *options;
    filled.size              = sizeof filled;
    if (!filled.log) filled.log = cli_log;
    ag_status status = ag_device_create(&filled, device);
    return status == AG_ERR_INVALID ? cli_usage_error(call, "%s", ag_last_error()) : cli_exit_status(status);
}

int cli_load_plugins(const cli_list *plugins, ag_registry **registry) {
    *registry        = NULL;
    ag_status status = plugins->count ? ag_registry_create(registry) : AG_OK;
    for (size_t i = 0; i < plugins->count && status == AG_OK; i++)
        status = ag_registry_load_plugin(*registry, plugins->items[i]);
    return cli_exit_status(status);
}

int cli_find_base(cli_model_source *source) {
    if (source->folder || source->config || !source->adapter) return CLI_DONE;
    char *folder;
    if (ag_adapter_find_base(source->adapter, &folder) != AG_OK)
        return cli_fail("%s; name the base model with --model", ag_last_error());
    snprintf(source->found_folder, sizeof source->found_folder, "%s", folder);
    ag_free(folder);
    source->folder = source->found_folder;
    cli_print(stderr, "anegrad: the base model is %s\n", source->folder);
    return CLI_DONE;
}

static int make_model(const cli_call *call, ag_device *device, const cli_model_source *source,
                      ag_model_options options, ag_model **model) {
    options.size     = sizeof options;
    options.quantize = source->quantize;
    if (source->adapter) options.adapter = source->adapter;
    if (source->folder) options.config = source->config;
    ag_status status = source->folder ? ag_model_load(device, source->folder, &options, model)
                                      : ag_model_create(device, source->config, &options, model);
    return status == AG_ERR_INVALID ? cli_usage_error(call, "%s", ag_last_error()) : cli_exit_status(status);
}

int cli_open_model(const cli_call *call, ag_device *device, const cli_model_source *source,
                   const ag_model_options *options, ag_model **model) {
    *model = NULL;
    if (!source->config && !source->folder)
        return cli_usage_error(call, "no model was given: name its folder or GGUF file with --model");
    ag_model_options filled = options ? *options : (ag_model_options){0};
    ag_registry     *registry;
    int              exit_status = cli_load_plugins(&source->plugins, &registry);
    if (registry) filled.registry = registry;
    if (exit_status == CLI_DONE) exit_status = make_model(call, device, source, filled, model);
    ag_registry_destroy(registry);
    return exit_status;
}
