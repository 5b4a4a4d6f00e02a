/* IR functions as one loaded program: expand, print, check, load, and read back the layouts. */
#include "ane/ane.h"

#include "ane/process.h"
#include "ir/expand.h"
#include "mil/check.h"

#include <stdio.h>
#include <stdlib.h>

enum { BYTES_PER_TIMEOUT = 64 << 20 }; /* compiling takes longer the more weights there are */

static ag__ane_program *allocate(ag__ane *ane, size_t n_funcs) {
    ag__ane_program *program = calloc(1, sizeof *program + n_funcs * sizeof(ag__ane_procedure));
    if (!program) return NULL;
    program->ane          = ane;
    program->n_procedures = n_funcs;
    return program;
}

ag_status ag__ane_program_create(ag__ane *ane, const ag__func *const *funcs, size_t n_funcs,
                                 ag__ane_program **out) {
    *out = allocate(ane, n_funcs);
    if (!*out) return AG__NO_MEMORY();
    for (size_t i = 0; i < n_funcs; i++)
        (*out)->procedures[i].source = funcs[i];
    return AG_OK;
}

ag_status ag__ane_program_rewrite(ag__ane_program *program, unsigned rewrites) {
    program->rewrites = rewrites;
    program->applied  = 0;
    for (size_t i = 0; i < program->n_procedures; i++) {
        ag__ane_procedure *procedure = &program->procedures[i];
        ag__func          *expanded;
        unsigned           applied;
        AG__TRY(ag__expand_and_rewrite(procedure->source, rewrites, &expanded, &applied));
        ag__func_destroy(procedure->expanded);
        procedure->expanded = expanded;
        program->applied |= applied;
    }
    return AG_OK;
}

ag_status ag__ane_probe_create(ag__ane *ane, ag__func **funcs, size_t n_funcs, ag__ane_program **out) {
    ag__ane_program *program = *out = allocate(ane, n_funcs);
    for (size_t i = 0; i < n_funcs; i++) {
        if (program)
            program->procedures[i].source = program->procedures[i].expanded = funcs[i];
        else
            ag__func_destroy(funcs[i]);
    }
    if (!program) return AG__NO_MEMORY();
    program->is_probe = true;
    return AG_OK;
}

void ag__ane_program_destroy(ag__ane_program *program) {
    if (!program) return;
    ag__ane_program_unload(program);
    if (program->ane->worker.hung) {
        program->next_orphan          = program->ane->orphan_programs;
        program->ane->orphan_programs = program;
        return;
    }
    ag__mil_bundle_free(&program->bundle);
    for (size_t i = 0; i < program->n_procedures; i++)
        ag__func_destroy(program->procedures[i].expanded);
    free(program);
}

static ag_status unload_on_worker(void *subject) {
    ag__ane_program *program = subject;
    ag__ane_model_unload(&program->ane->runtime, &program->model);
    return AG_OK;
}

void ag__ane_program_unload(ag__ane_program *program) {
    ag__ane    *ane = program->ane;
    ag__ane_job job = {unload_on_worker, program, ane->runtime.timeout_s, NULL};
    if (program->is_loaded) ane->n_live_programs--;
    program->is_loaded = false;
    if (ane->worker.hung || (program->model.object && ag__ane_worker_run(&ane->worker, job) != AG_OK)) return;
    for (size_t i = 0; i < program->n_procedures; i++)
        for (size_t port = 0; port < AG__ANE_MAX_PORTS; port++)
            ag__surface_destroy(&ane->runtime, &program->procedures[i].staging[port]);
}

/* ---- Printing ---- */

static ag_status check_rules(ag__mil_bundle *bundle, unsigned chips) {
    ag__mil_program *parsed;
    AG__TRY(ag__mil_parse(bundle->text, bundle->length, &parsed));
    ag_status status = ag__mil_require_rules(parsed, &bundle->files, chips);
    ag__mil_program_destroy(parsed);
    return status;
}

/* The rewrites that split a matmul slice only what is small enough, so their slices are not held against it.
 */
static ag_status require_safe_slices(const ag__ane_program *program, const ag__ane_procedure *procedure,
                                     unsigned chips) {
    if (!program->applied) return ag__require_safe_slices(procedure->expanded, chips);
    ag__func *plain;
    AG__TRY(ag__expand(procedure->source, &plain));
    ag_status status = ag__require_safe_slices(plain, chips);
    ag__func_destroy(plain);
    return status;
}

static ag_status print(ag__ane_program *program) {
    const ag__ane_machine *machine = &program->ane->runtime.machine;
    bool                   joined  = program->variant != AG__VARIANT_PLAIN;
    for (size_t i = 0; !program->is_probe && i < program->n_procedures; i++)
        AG__TRY(require_safe_slices(program, &program->procedures[i], machine->chips));
    /* macOS 27 refuses several weight files. */
    ag__mil_emit_options options = {.old_header = machine->macos_major > 0 && machine->macos_major < 15,
                                    .file_per_tensor =
                                        joined && (machine->macos_major < 27 || program->is_probe),
                                    .join_outputs  = joined,
                                    .affine_scales = program->rewrites & AG__INT8_BY_AFFINE};
    const ag__func     **funcs   = calloc(program->n_procedures + 1, sizeof(const ag__func *));
    if (!funcs) return AG__NO_MEMORY();
    for (size_t i = 0; i < program->n_procedures; i++)
        funcs[i] = program->procedures[i].expanded;
    ag_status status = ag__mil_emit(funcs, program->n_procedures, &options, &program->bundle);
    free(funcs);
    return status == AG_OK && !program->is_probe ? check_rules(&program->bundle, machine->chips) : status;
}

/* ---- Loading ---- */

static ag_status assume_signature(ag__ane_procedure *procedure, ag__ane_variant variant) {
    const ag__func    *func      = procedure->expanded;
    ag__ane_signature *signature = &procedure->signature;
    bool               joined    = variant != AG__VARIANT_PLAIN;
    *signature =
        (ag__ane_signature){.n_inputs = func->inputs.count, .n_outputs = joined ? 1 : func->outputs.count};
    if (signature->n_inputs == 0 || signature->n_inputs + signature->n_outputs > AG__ANE_MAX_PORTS)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "%zu inputs and %zu outputs: a request needs an input, and holds %d tensors",
                        func->inputs.count, func->outputs.count, AG__ANE_MAX_PORTS);
    for (size_t i = 0; i < signature->n_inputs; i++) {
        const ag__port *port = &func->inputs.items[i];
        signature->ports[i] =
            ag__ane_layout_assume(port->name, i, ag__shape_of(func, port->value), port->dtype);
    }
    for (size_t i = 0; i < signature->n_outputs; i++) {
        const ag__port *port  = &func->outputs.items[i];
        ag__shape       shape = joined ? ag__mil_joined_shape(func) : ag__shape_of(func, port->value);
        signature->ports[signature->n_inputs + i] = ag__ane_layout_assume(port->name, i, shape, port->dtype);
    }
    return AG_OK;
}

/* Most public projects never read the attributes, so a lone function may do without: the self-check
 * judges the assumption. The order of several functions cannot be guessed. */
static ag_status read_signatures(ag__ane_program *program) {
    const ag__ane_runtime *runtime    = &program->ane->runtime;
    void                  *pool       = runtime->pool_push();
    ag__object             attributes = ag__ane_model_attributes(runtime, &program->model);
    ag_status              status     = AG_OK;
    for (size_t i = 0; status == AG_OK && i < program->n_procedures; i++)
        status =
            ag__ane_signature_read(runtime, attributes, ag__mil_function_name(i, program->n_procedures).text,
                                   &program->procedures[i].signature);
    runtime->pool_pop(pool);
    program->is_assumed = status != AG_OK;
    return program->n_procedures == 1 ? AG_OK : status;
}

static ag_status load_on_worker(void *subject) {
    ag__ane_program *program = subject;
    AG__TRY(ag__ane_model_load(&program->ane->runtime, program->path, &program->bundle, &program->model));
    ag_status status = read_signatures(program);
    if (status != AG_OK) unload_on_worker(program);
    return status;
}

static ag_status load_by(ag__ane_program *program, ag__ane_path path) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < program->bundle.files.list.count; i++)
        size_bytes += program->bundle.files.list.items[i].contents.length;
    for (size_t i = 0; i < program->n_procedures; i++)
        AG__TRY(assume_signature(&program->procedures[i], program->variant));
    ag__ane *ane       = program->ane;
    double   timeout_s = ane->runtime.timeout_s * (2 + (double)size_bytes / BYTES_PER_TIMEOUT);
    program->path      = path;
    ag__ane_count(1, 0);
    return ag__ane_worker_run(&ane->worker, (ag__ane_job){load_on_worker, program, timeout_s, NULL});
}

static ag_status load_by_either_path(ag__ane_program *program) {
    ag__ane  *ane    = program->ane;
    ag_status status = load_by(program, ane->path);
    if (status == AG_OK || status == AG_ERR_UNAVAILABLE || status == AG_ERR_MEMORY || ane->worker.hung ||
        !ane->has_other_path)
        return status;
    char first_message[AG__MESSAGE_BYTES];
    snprintf(first_message, sizeof first_message, "%s", ag_last_error());
    ag__ane_path other = ane->path == AG__CLIENT_PATH ? AG__MEMORY_PATH : AG__CLIENT_PATH;
    status             = load_by(program, other);
    if (status == AG_OK)
        ane->path = other;
    else if (strcmp(first_message, ag_last_error()) != 0)
        ag__set_error("%s; by the %s path: %s", first_message, ag__ane_path_name(other), ag_last_error());
    return status;
}

ag_status ag__ane_program_load(ag__ane_program *program) {
    ag__ane *ane = program->ane;
    ag__ane_program_unload(program);
    if (ane->worker.hung) return AG__FAIL(AG_ERR_DEVICE, "a call to the Neural Engine never came back");
    ag_status status = print(program);
    if (status == AG_OK) status = load_by_either_path(program);
    if (!ane->worker.hung) ag__mil_bundle_free(&program->bundle);
    if (status != AG_OK) return status;
    program->is_loaded = true;
    program->generation++;
    ane->n_live_programs++;
    return AG_OK;
}
