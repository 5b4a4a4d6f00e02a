/* Turns the shared flags into a device and a model. */
#include "cli.h"

int cli_open_device(const cli_call *call, const ag_device_options *options, ag_device **device) {
    ag_device_options filled = *options;
    filled.size              = sizeof filled;
    if (!filled.log) filled.log = cli_log;
    ag_status status = ag_device_create(&filled, device);
    return status == AG_ERR_INVALID ? cli_usage_error(call, "%s", ag_last_error()) : cli_exit_status(status);
}

int cli_open_model(const cli_call *call, ag_device *device, const cli_model_source *source,
                   const ag_model_options *options, ag_model **model) {
    *model = NULL;
    if (source->config && source->folder) return cli_usage_error(call, "give --config or --model, not both");
    if (!source->config && !source->folder)
        return cli_usage_error(call, "no model was given: name its folder with --model");
    ag_model_options filled = options ? *options : (ag_model_options){0};
    filled.size             = sizeof filled;
    if (source->adapter) filled.adapter = source->adapter;
    ag_status status = source->config ? ag_model_create(device, source->config, &filled, model)
                                      : ag_model_load(device, source->folder, &filled, model);
    return status == AG_ERR_INVALID ? cli_usage_error(call, "%s", ag_last_error()) : cli_exit_status(status);
}
