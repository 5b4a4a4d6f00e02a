/* Start-up and clean-up. That the framework loads proves nothing, so a small program has to run. */
#include "ane/ane.h"

#include "ane/process.h"
#include "base/options.h"
#include "mil/compiled.h"

#include <stdio.h>
#include <stdlib.h>

/* Processes have failed after about 119 programs. On macOS 27, 300 were loaded and freed with no harm. */
enum { PROGRAM_BUDGET = 100, FIRST_UNLIMITED_MACOS = 27 };

/* The daemon keeps the binary where only root can read it, so this is all that a process gets to see. */
static void describe_bundle(const ag__ane_program *program, const ag__report *report) {
    const ag__ane_signature *signature = &program->procedures[0].signature;
    if (ag__compiled_describe(program->model.folder, report) != AG_OK)
        ag__report_text(report, "files", ag_last_error(), false);
    for (size_t i = 0; i < signature->n_inputs + signature->n_outputs; i++) {
        const ag__ane_layout *port = &signature->ports[i];
        char                  name[AG__NAME_BYTES + 8], text[160];
        snprintf(name, sizeof name, "port %s", port->name);
        snprintf(text, sizeof text, "symbol %zu, [%zu,%zu,%zu,%zu], rows %zu bytes apart", port->symbol,
                 port->batches, port->channels, port->height, port->width, port->row_stride);
        ag__report_number(report, name, (double)ag__ane_layout_bytes(port), "bytes", text);
    }
}

ag_status ag__ane_smoke_test(ag__ane *ane, double *error, bool *layout_is_assumed, const ag__report *bundle) {
    ag__func *func;
    AG__TRY(ag__func_create("the start-up check", &func));
    ag__id x = ag__input(func, "x", ag__shape4(1, 128, 1, 64), AG__F16);
    ag__id w = ag__input(func, "w", ag__shape4(1, 192, 1, 128), AG__F16);
    ag__output(func, "y", ag__binary(func, AG__OP_LINEAR, w, x), AG__F16);
    ag__ane_program *program = NULL;
    ag_status        status  = ag__func_status(func);
    if (status == AG_OK) status = ag__ane_program_create(ane, (const ag__func *[]){func}, 1, &program);
    if (status == AG_OK) status = ag__ane_load_and_validate(program, AG__VARIANT_PLAIN, 0);
    if (status == AG_OK) {
        *error             = program->procedures[0].error;
        *layout_is_assumed = program->is_assumed;
    }
    if (status == AG_OK && bundle) describe_bundle(program, bundle);
    ag__ane_program_destroy(program);
    ag__func_destroy(func);
    return status;
}

static ag_status read_budget(ag__ane *ane) {
    const char *text = getenv("ANEGRAD_ANE_PROGRAMS");
    ane->program_budget =
        ane->runtime.machine.macos_major < FIRST_UNLIMITED_MACOS ? PROGRAM_BUDGET : SIZE_MAX;
    if (!text) return AG_OK;
    char *end;
    long  budget = strtol(text, &end, 10);
    if (end == text || *end || budget < 0)
        return AG__FAIL(AG_ERR_INVALID,
                        "ANEGRAD_ANE_PROGRAMS is \"%s\"; it takes a number, or 0 for no limit", text);
    ane->program_budget = budget ? (size_t)budget : SIZE_MAX;
    return AG_OK;
}

static ag_status try_path(ag__ane *ane, ag__ane_path path) {
    AG__TRY(ag__ane_runtime_require(&ane->runtime, path));
    if (!ane->holds_lock) AG__TRY(ag__ane_lock(&ane->runtime, &ane->device->log));
    ane->holds_lock = true;
    ane->path       = path;
    double error;
    bool   layout_is_assumed;
    return ag__ane_smoke_test(ane, &error, &layout_is_assumed, NULL);
}

static ag_status choose_path(ag__ane *ane) {
    int only = -1;
    AG__TRY(ag__options_choice("ANEGRAD_ANE_PATH", getenv("ANEGRAD_ANE_PATH"),
                               (const char *const[]){"client", "memory", NULL}, &only));
    if (only >= 0) return try_path(ane, (ag__ane_path)only);
    bool      has_client = ag__ane_runtime_require(&ane->runtime, AG__CLIENT_PATH) == AG_OK;
    ag_status status     = try_path(ane, AG__CLIENT_PATH);
    if (status == AG_OK)
        ane->has_other_path = ag__ane_runtime_require(&ane->runtime, AG__MEMORY_PATH) == AG_OK;
    /* The lock and the pool are the same for both paths. */
    bool is_busy = has_client && status == AG_ERR_UNAVAILABLE;
    if (status == AG_OK || status == AG_ERR_MEMORY || is_busy || ane->worker.hung) return status;
    char first_message[AG__MESSAGE_BYTES];
    snprintf(first_message, sizeof first_message, "%s", ag_last_error());
    status = try_path(ane, AG__MEMORY_PATH);
    if (status == AG_OK)
        ag__notice(&ane->device->log, "the Neural Engine works by the memory path only: %s", first_message);
    else if (strcmp(first_message, ag_last_error()) != 0)
        ag__set_error("%s; by the memory path: %s", first_message, ag_last_error());
    return status;
}

static ag_status start(ag__ane *ane) {
    AG__TRY(ag__ane_runtime_open(&ane->runtime));
    AG__TRY(read_budget(ane));
    if (ane->runtime.machine.risks_panic && ane->may_fall_back)
        return AG__FAIL(AG_ERR_UNAVAILABLE, AG__ANE_PANIC_RISK "; --device ane takes that risk");
    if (ane->runtime.machine.risks_panic) ag__notice(&ane->device->log, AG__ANE_PANIC_RISK);
    AG__TRY(ag__queue_create("anegrad.ane", &ane->worker.queue));
    AG__TRY(choose_path(ane));
    return ag__ane_find_faults(ane);
}

ag_status ag__ane_open(ag_device *device, bool may_fall_back, ag__ane **out) {
    ag__ane *ane = calloc(1, sizeof *ane);
    *out         = ane;
    if (!ane) return AG__NO_MEMORY();
    ane->device        = device;
    ane->may_fall_back = may_fall_back;
    ag_status status   = start(ane);
    if (status == AG_OK) return AG_OK;
    if (status != AG_ERR_MEMORY && status != AG_ERR_INVALID)
        status = AG__CONTEXT(AG_ERR_UNAVAILABLE, "the Neural Engine cannot be used on %s, macOS %s",
                             ane->runtime.machine.chip, ane->runtime.machine.macos);
    ag__ane_close(ane);
    *out = NULL;
    return status;
}

/* While a call hangs, all that it can reach stays, and so does the lock. */
void ag__ane_close(ag__ane *ane) {
    free(ane->cached_fallbacks.items);
    while (ag__ane_worker_revive(&ane->worker) && ane->orphan_bindings) {
        ag__ane_binding *binding = ane->orphan_bindings;
        ane->orphan_bindings     = binding->next_orphan;
        ag__ane_binding_destroy(binding);
    }
    while (!ane->worker.hung && ane->orphan_programs) {
        ag__ane_program *program = ane->orphan_programs;
        ane->orphan_programs     = program->next_orphan;
        ag__ane_program_destroy(program);
    }
    if (ane->worker.hung) {
        ag__queue_abandon(ane->worker.queue);
        return;
    }
    ag__queue_destroy(ane->worker.queue);
    if (ane->holds_lock) ag__ane_unlock();
    free(ane);
}
