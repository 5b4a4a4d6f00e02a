/* Turns options into a device and its traits. */
#include "ane/device.h"
#include "base/blas.h"
#include "base/options.h"
#include "cpu/cpu.h"
#include "cpu/device.h"
#include "mil/rewrite.h"

#include <stdlib.h>

enum { AUTO = -1 };
enum { ANE, CPU };
enum { FP32, BF16, FP16 };
enum { INPUTS, BAKED, STREAMED };

typedef struct choices {
    int             name, precision, dw_on_device, weights, fused, decodes;
    const ag__chip *chip;
} choices;

static ag_status read_choices(const ag_device_options *options, choices *out) {
    *out = (choices){AUTO, AUTO, AUTO, AUTO, AUTO, false, NULL};
    AG__TRY(ag__options_choice("device", options->name, (const char *[]){"ane", "cpu", NULL}, &out->name));
    AG__TRY(ag__options_choice("precision", options->precision,
                               (const char *[]){"fp32", "bf16", "fp16", NULL}, &out->precision));
    AG__TRY(
        ag__options_choice("dw", options->dw, (const char *[]){"cblas", "device", NULL}, &out->dw_on_device));
    AG__TRY(ag__options_choice("weights", options->weights,
                               (const char *[]){"inputs", "baked", "streamed", NULL}, &out->weights));
    AG__TRY(ag__options_choice("norm", options->norm, (const char *[]){"host", "fused", NULL}, &out->fused));
    AG__TRY(ag__options_choice("workload", options->workload, (const char *[]){"train", "decode", NULL},
                               &out->decodes));
    AG__TRY(ag__chip_named(options->chip, &out->chip));
    bool is_wide = out->precision == FP32 || out->precision == BF16;
    if (out->name == ANE && is_wide)
        return AG__FAIL(AG_ERR_INVALID, "the ANE computes in fp16 only, and the precision is %s",
                        options->precision);
    if (out->chip && (out->name == ANE || is_wide))
        return AG__FAIL(AG_ERR_INVALID, "chip %s is emulated by the CPU in fp16, so the %s cannot be %s",
                        options->chip, is_wide ? "precision" : "device",
                        is_wide ? options->precision : "ane");
    if (out->chip) out->precision = FP16;
    /* The engine takes 64 columns for each token, and reads weights more slowly than the CPU does. */
    bool decodes_on_cpu = out->decodes && out->name == AUTO && out->precision == AUTO;
    if (is_wide || out->chip || decodes_on_cpu) out->name = CPU;
    return AG_OK;
}

/* On the CPU, weight gradients stay on the device: cblas would only fight the kernels for the same cores. */
static ag__device_traits traits_of(const choices *chosen, int precision) {
    ag__device_traits on_cpu = {.precision = precision == BF16 ? AG__BF16 : AG__F32, .accumulates = true};
    ag__device_traits traits = precision == FP16 ? ag__ane_traits() : on_cpu;
    if (chosen->fused != AUTO) traits.host_norm = !chosen->fused;
    if (chosen->dw_on_device != AUTO) traits.host_dw = !chosen->dw_on_device;
    traits.bake         = precision == FP16 && chosen->weights == BAKED;
    traits.int8_inputs  = precision == FP16 && chosen->weights != STREAMED;
    traits.reads_blocks = precision != FP16 || traits.bake;
    traits.may_move_dw  = precision == FP16 && chosen->dw_on_device == AUTO;
    traits.overlaps     = chosen->chip != NULL;
    traits.chip         = chosen->chip;
    traits.rewrites     = ag__chip_rewrites(chosen->chip);
    return traits;
}

static ag_status open_device(ag_device *device, const choices *chosen) {
    if (chosen->name != CPU) {
        device->traits   = traits_of(chosen, FP16);
        ag_status status = ag__ane_device_open(device, chosen->name == AUTO);
        if (status == AG_OK || status == AG_ERR_MEMORY || chosen->name == ANE) return status;
    }
    /* bf16 pays only where the processor multiplies in it. */
    bool has_bf16  = strcmp(ag__cpu_isa_name(device->host), "avx512bf16") == 0;
    int  precision = chosen->precision != AUTO ? chosen->precision : has_bf16 ? BF16 : FP32;
    device->traits = traits_of(chosen, precision);
    return precision == FP16 ? ag__emulator_device_open(device) : ag__cpu_device_open(device);
}

ag_status ag_device_create(const ag_device_options *given, ag_device **out) {
    ag_device_options options = {0};
    choices           chosen;
    if (!out) return AG__FAIL(AG_ERR_INVALID, "ag_device_create: out is NULL");
    *out = NULL;
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_device_options"));
    AG__TRY(read_choices(&options, &chosen));

    ag_device *device = calloc(1, sizeof *device);
    if (!device) return AG__NO_MEMORY();
    device->log        = (ag__log){options.log, options.log_user};
    const char *isa    = options.isa && strcmp(options.isa, "auto") != 0 ? options.isa : NULL;
    ag_status   status = ag__cpu_create(isa, options.threads, &device->host);
    if (status == AG_OK) status = open_device(device, &chosen);
    if (status != AG_OK) {
        ag__cpu_destroy(device->host);
        free(device);
        return status;
    }
    if (device->traits.host_dw || device->traits.precision == AG__F16) {
        if (options.threads) ag__blas_limit_threads(options.threads);
        status = ag__blas_reserve((device->traits.precision == AG__F16 ? device->host->n_threads : 0) + 1);
    }
    if (status != AG_OK) {
        ag_device_destroy(device);
        return status;
    }
    *out = device;
    return AG_OK;
}

void ag_device_destroy(ag_device *device) {
    if (!device) return;
    device->ops->destroy(device);
    ag__cpu_destroy(device->host);
    free(device);
}

const char *ag_device_name(const ag_device *device) {
    return device->name;
}

const char *ag_device_precision(const ag_device *device) {
    return ag__dtype_name(device->traits.precision);
}

const char *ag_device_isa(const ag_device *device) {
    return ag__cpu_isa_name(device->host);
}

ag_status ag_device_measure_peak(ag_device *device, double *flops_per_s) {
    if (!device || !flops_per_s)
        return AG__FAIL(AG_ERR_INVALID, "ag_device_measure_peak: an argument is NULL");
    return device->ops->measure_peak(device, flops_per_s);
}
