/* Exports a model for other programs, then loads the result and compares what the two compute. */
#include "export/gguf.h"
#include "export/probe.h"

#include "base/options.h"

#include <math.h>

/* A rounding error above this share of the adapter's effect on the logits gets a notice. Blocks add noise of
 * their own, with or without an adapter, so there only the loss of this share of the effect counts. */
static const double tolerable_error = 0.3;

/* The block formats follow the dtypes, in their own order. */
static const char *const dtypes[] = {[AG__F32]            = "fp32",
                                     [AG__BF16]           = "bf16",
                                     [AG__F16]            = "fp16",
                                     [AG__F16 + AG__Q8_0] = "q8_0",
                                     [AG__F16 + AG__Q4_0] = "q4_0",
                                     NULL};

static ag_status read_options(const ag_model *model, const ag_export_options *options, ag__saving *saving) {
    static const char *const              names[]   = {"transformers", "peft", "mlx-adapter", "gguf", NULL};
    static const ag__folder_format *const formats[] = {&ag__transformers_format, &ag__peft_format,
                                                       &ag__mlx_format, NULL};
    int                                   dtype     = AG__F32;
    AG__TRY(ag__options_choice("dtype", options->dtype, dtypes, &dtype));
    ag__block_format blocks = dtype > AG__F16 ? (ag__block_format)(dtype - AG__F16) : AG__DENSE;
    int              format = blocks ? (int)AG__COUNT(formats) - 1 : 0;
    AG__TRY(ag__options_choice("format", options->format, names, &format));
    if (blocks && formats[format])
        return AG__FAIL(AG_ERR_INVALID, "the format %s cannot hold %s: only gguf can", names[format],
                        dtypes[dtype]);
    if (formats[format] && formats[format]->is_adapter && !model->graph->lora.rank)
        return AG__FAIL(AG_ERR_INVALID, "the format %s holds an adapter, and the model has none",
                        names[format]);
    *saving = (ag__saving){model, formats[format], blocks ? AG__F16 : (ag__dtype)dtype,
                           .options = {options->tokenizer, .replaces = !options->tokenizer && format == 0,
                                       .should_stop      = options->should_stop,
                                       .should_stop_user = options->should_stop_user},
                           .blocks  = blocks};
    return AG_OK;
}

/* An export in progress: to a folder, or where the saving has no folder format, to a GGUF file. */
typedef struct exporting {
    const char      *path;
    ag__saving       saving;
    ag__gguf_export  gguf;
    ag__export_probe probe;
} exporting;

static ag_status reload_folder(const ag__saving *saving, const char *path, ag_model **out) {
    const ag_model  *model      = saving->model;
    bool             is_adapter = saving->format->is_adapter;
    ag_model_options options    = {sizeof options, model->seed, model->registry,
                                   .adapter = is_adapter ? path : NULL}; /* which records `quantize` */
    ag__log          log        = model->device->log;
    model->device->log          = (ag__log){0}; /* its notices would repeat those of the first load */
    ag_status status   = ag_model_load(model->device, is_adapter ? model->folder : path, &options, out);
    model->device->log = log;
    return status;
}

static ag_status check_written(exporting *e, ag_export_result *result) {
    const ag__saving *saving   = &e->saving;
    const char       *path     = e->path;
    ag_model         *reloaded = NULL;
    ag_status         status =
        saving->format ? reload_folder(saving, path, &reloaded) : ag__gguf_export_reload(&e->gguf, &reloaded);
    if (status == AG_OK) status = ag__export_probe_reloaded(&e->probe, saving, reloaded);
    ag_model_destroy(reloaded);
    if (status != AG_OK) return AG__CONTEXT(status, "%s was written, but could not be checked", path);
    ag__export_probe_compare(&e->probe, result);
    double kept = ag__export_probe_effect_kept(&e->probe);
    if (saving->blocks && kept < 1 - tolerable_error)
        ag__notice(
            &saving->model->device->log,
            "%s: rounding to %s erased much of the adapter's effect: about %.0f%% of it is left. Use %s",
            path, ag__block_format_name(saving->blocks), 100 * fmax(kept, 0),
            saving->blocks == AG__Q4_0 ? "q8_0" : "fp16");
    if (!saving->blocks && result->rounding_error > tolerable_error)
        ag__notice(&saving->model->device->log,
                   "%s: rounding to %s erased much of the adapter's effect: the error in the logits is "
                   "%.0f%% of it. "
                   "Use %s",
                   path, dtypes[saving->dtype], 100 * result->rounding_error,
                   saving->dtype == AG__BF16 ? "fp16 or fp32" : "fp32");
    return AG_OK;
}

static ag_status run(exporting *e, ag_export_result *wanted) {
    ag__saving     *saving    = &e->saving;
    const ag_model *model     = saving->model;
    bool            may_erase = model->graph->lora.rank && saving->dtype != AG__F32;
    bool            can_load  = !saving->format || !saving->format->is_adapter || model->is_loaded;
    bool            checks    = (wanted || may_erase) && can_load;
    AG__TRY(saving->format ? ag__saving_plan(saving, e->path) : ag__gguf_export_plan(&e->gguf));
    if (saving->format) AG__TRY(ag__folder_save_check(&saving->files));
    if (checks) AG__TRY(ag__export_probe_model(&e->probe, saving));
    AG__TRY(saving->format ? ag__saving_write(saving) : ag__gguf_export_write(&e->gguf));
    ag_export_result result = {.size = sizeof result};
    if (checks) AG__TRY(check_written(e, &result));
    ag__result_write(wanted, &result, sizeof result);
    return AG_OK;
}

ag_status ag_model_export(const ag_model *model, const char *path, const ag_export_options *given) {
    ag_export_options options;
    exporting         e = {path, .gguf = {&e.saving, .path = path}};
    if (!model || !path) return AG__FAIL(AG_ERR_INVALID, "the model or the path is NULL");
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_export_options"));
    AG__TRY(read_options(model, &options, &e.saving));
    ag_status status = run(&e, options.result);
    ag__export_probe_free(&e.probe);
    ag__gguf_export_end(&e.gguf);
    ag__saving_end(&e.saving);
    return status;
}
