/* The doctor. The device checks every kernel that it compiles, so the doctor uses a small model as a
 * user would, and reports what the device saw. */
#include <anegrad/train.h>

#include "ane/inspect.h"
#include "base/options.h"
#include "cpu/kernel.h"
#include "mil/compiled.h"

#include <stdlib.h>
#include <sys/utsname.h>

enum { SEQ = 64, BATCH = 2, VOCAB = 256 };

/* Grouped heads and Q/K norms, so that every form of the built-in kernels comes up. */
static const char CONFIG[] =
    "{\"model_type\": \"qwen3\", \"vocab_size\": 256, \"hidden_size\": 256,"
    " \"intermediate_size\": 384, \"num_hidden_layers\": 2, \"num_attention_heads\": 4,"
    " \"num_key_value_heads\": 2, \"head_dim\": 64, \"max_position_embeddings\": 512,"
    " \"tie_word_embeddings\": true}";

typedef ag_status (*exercise)(ag_model *model, const int32_t *tokens);

static ag_status train(ag_model *model, const int32_t *tokens) {
    ag_trainer_options options = {.size = sizeof options, .seq = SEQ, .batch = BATCH};
    ag_trainer        *trainer;
    AG__TRY(ag_trainer_create(model, &options, &trainer));
    ag_status status = ag_trainer_step(trainer, BATCH, tokens, tokens + 1, NULL);
    ag_trainer_destroy(trainer);
    return status;
}

static ag_status generate(ag_model *model, const int32_t *tokens) {
    ag_decoder  *decoder;
    const float *logits;
    AG__TRY(ag_decoder_create(model, 2 * (size_t)SEQ, &decoder));
    ag_status status = ag_decoder_feed(decoder, tokens, SEQ, &logits);
    if (status == AG_OK) status = ag_decoder_feed(decoder, tokens + SEQ, 1, &logits);
    ag_decoder_destroy(decoder);
    return status;
}

/* What goes wrong becomes a row. */
static void report_kernels(ag_device *device, const ag__report *report, exercise use) {
    int32_t tokens[BATCH * SEQ + 1];
    for (size_t i = 0; i < AG__COUNT(tokens); i++)
        tokens[i] = (int32_t)(i * i % VOCAB);
    ag_model *model = NULL;
    ag__ane_report_kernels(device, report);
    ag_status status = ag_model_create_from_json(device, CONFIG, NULL, &model);
    if (status == AG_OK) status = use(model, tokens);
    if (status != AG_OK) ag__report_text(report, "the whole", ag_last_error(), true);
    ag_model_destroy(model);
    ag__ane_report_kernels(device, NULL);
}

static void describe_host(const ag__report *report) {
    struct utsname system;
    ag__report_text(report, "anegrad", ag_version(), false);
    if (uname(&system) == 0) {
        ag__report_text(report, "system", system.sysname, false);
        ag__report_text(report, "processor", system.machine, false);
    }
    ag__report_text(report, "instruction set", ag__cpu_isa_at(0), false);
}

static void examine(ag_device *device, ag_device_options options, ag__report report) {
    ag__ane_try_paths(device, report);
    report.section = "known faults";
    ag__ane_describe_faults(device, report);
    report.section = "compiled bundle";
    ag__ane_describe_bundle(device, report);
    report.section = "kernels for this chip";
    if (device->traits.chip) report_kernels(device, &report, train);
    report.section                   = "training kernels";
    device->traits.keeps_six_kernels = true;
    report_kernels(device, &report, train);
    report.section = "decoding kernels";
    report_kernels(device, &report, generate);
    report.section  = "baked kernels";
    options.weights = "baked";
    ag_device *baked;
    ag_status  status = ag_device_create(&options, &baked);
    if (status == AG_OK) baked->traits.keeps_six_kernels = true;
    if (status == AG_OK)
        report_kernels(baked, &report, train);
    else
        ag__report_text(&report, "the whole", ag_last_error(), true);
    ag_device_destroy(baked);
    report.section = "probes"; /* last, since a refused program can stall the compiler */
    ag__ane_probe(device, report);
    ag__ane_probe_int8(device, report);
    ag__ane_probe_sharing(device, report);
}

ag_status ag_doctor(const ag_device_options *options, ag_reading_fn report, void *user) {
    if (!report) return AG__FAIL(AG_ERR_INVALID, "ag_doctor needs a function to report to");
    ag_device_options chosen;
    AG__TRY(ag__options_read(options, &chosen, sizeof chosen, "ag_device_options"));
    chosen.size      = sizeof chosen;
    chosen.name      = "ane";
    chosen.precision = chosen.chip = NULL;
    ag__report rows                = {report, user, "machine"};
    describe_host(&rows);
    bool is_risky = ag__ane_describe(rows);
    rows.section  = "neural engine";
    if (is_risky && !getenv("ANEGRAD_ANE_RISK_PANIC")) {
        ag__report_text(&rows, "start-up", "not tried; set ANEGRAD_ANE_RISK_PANIC=1 to take that risk", true);
        return AG_OK;
    }
    ag_device *device;
    ag_status  status = ag_device_create(&chosen, &device);
    if (status != AG_OK && status != AG_ERR_UNAVAILABLE) return status;
    ag__report_text(&rows, "start-up", status == AG_OK ? "works" : ag_last_error(), status != AG_OK);
    if (status == AG_OK) examine(device, chosen, rows);
    ag_device_destroy(device);
    return AG_OK;
}

ag_status ag_doctor_bundle(const char *path, ag_reading_fn report, void *user) {
    if (!path || !report) return AG__FAIL(AG_ERR_INVALID, "ag_doctor_bundle needs a path and a function");
    return ag__compiled_describe(path, &(ag__report){report, user, "compiled bundle"});
}
