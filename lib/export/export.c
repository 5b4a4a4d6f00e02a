/* Exports a model for other programs, then loads the result and compares what the two compute. */
#include "export/probe.h"

#include "base/options.h"

/* A rounding error above this share of the adapter's effect on the logits gets a notice. */
static const double tolerable_error = 0.3;

static const char *const dtypes[] = {[AG__F32] = "fp32", [AG__BF16] = "bf16", [AG__F16] = "fp16", NULL};

static ag_status read_options(const ag_model *model, const ag_export_options *options, ag__saving *saving) {
    static const char *const              names[]   = {"transformers", "peft", "mlx-adapter", NULL};
    static const ag__folder_format *const formats[] = {&ag__transformers_format, &ag__peft_format,
                                                       &ag__mlx_format};
    int                                   dtype = AG__F32, format = 0;
    AG__TRY(ag__options_choice("dtype", options->dtype, dtypes, &dtype));
    AG__TRY(ag__options_choice("format", options->format, names, &format));
    if (formats[format] && formats[format]->is_adapter && !model->graph->lora.rank)
        return AG__FAIL(AG_ERR_INVALID, "the format %s holds an adapter, and the model has none",
                        names[format]);
    *saving = (ag__saving){model, formats[format], (ag__dtype)dtype,
                           .options = {options->tokenizer, .replaces = !options->tokenizer && format == 0,
                                       .should_stop      = options->should_stop,
                                       .should_stop_user = options->should_stop_user}};
    return AG_OK;
}

static ag_status reload(const ag__saving *saving, const char *path, ag_model **out) {
    const ag_model  *model      = saving->model;
    bool             is_adapter = saving->format->is_adapter;
    ag_model_options options    = {sizeof options, model->seed, model->registry,
                                   .adapter = is_adapter ? path : NULL};
    ag__log          log        = model->device->log;
    model->device->log          = (ag__log){0}; /* its notices would repeat those of the first load */
    ag_status status   = ag_model_load(model->device, is_adapter ? model->folder : path, &options, out);
    model->device->log = log;
    return status;
}

static ag_status check_written(const ag__saving *saving, ag__export_probe *probe, const char *path,
                               ag_export_result *result) {
    ag_model *reloaded = NULL;
    ag_status status   = reload(saving, path, &reloaded);
    if (status == AG_OK) status = ag__export_probe_reloaded(probe, saving, reloaded);
    ag_model_destroy(reloaded);
    if (status != AG_OK) return AG__CONTEXT(status, "%s was written, but could not be checked", path);
    ag__export_probe_compare(probe, result);
    if (result->rounding_error > tolerable_error)
        ag__notice(&saving->model->device->log,
                   "%s: rounding to %s erased much of the adapter's effect: the error in the logits is "
                   "%.0f%% of it. "
                   "Use %s",
                   path, dtypes[saving->dtype], 100 * result->rounding_error,
                   saving->dtype == AG__BF16 ? "fp16 or fp32" : "fp32");
    return AG_OK;
}

static ag_status run(ag__saving *saving, ag__export_probe *probe, const char *path,
                     ag_export_result *wanted) {
    const ag_model *model     = saving->model;
    bool            may_erase = model->graph->lora.rank && saving->dtype != AG__F32;
    bool            has_base  = !saving->format->is_adapter || model->is_loaded;
    bool            checks    = (wanted || may_erase) && has_base;
    AG__TRY(ag__saving_plan(saving, path));
    AG__TRY(ag__folder_save_check(&saving->files));
    if (checks) AG__TRY(ag__export_probe_model(probe, saving));
    AG__TRY(ag__saving_write(saving));
    ag_export_result result = {.size = sizeof result};
    if (checks) AG__TRY(check_written(saving, probe, path, &result));
    ag__result_write(wanted, &result, sizeof result);
    return AG_OK;
}

ag_status ag_model_export(const ag_model *model, const char *path, const ag_export_options *given) {
    ag_export_options options;
    ag__saving        saving;
    ag__export_probe  probe = {0};
    if (!model || !path) return AG__FAIL(AG_ERR_INVALID, "the model or the path is NULL");
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_export_options"));
    AG__TRY(read_options(model, &options, &saving));
    ag_status status = run(&saving, &probe, path, options.result);
    ag__export_probe_free(&probe);
    ag__saving_end(&saving);
    return status;
}
