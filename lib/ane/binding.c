/* A function on its buffers. A buffer goes straight into the request if it is a surface with the layout
 * that the program reports. Otherwise the port is staged: copied through a surface of the program's. */
#include "ane/ane.h"

#include <stdlib.h>

typedef ag__object (*request_factory)(ag__object, void *, ag__object inputs, ag__object input_indices,
                                      ag__object outputs, ag__object output_indices, ag__object weights,
                                      ag__object statistics, ag__object procedure);

typedef ag__object (*request_factory_with_events)(ag__object, void *, ag__object, ag__object, ag__object,
                                                  ag__object, ag__object, ag__object, ag__object,
                                                  ag__object events, ag__object transaction);

size_t ag__ane_port_size(const ag__func *func, size_t index) {
    size_t          n_inputs = func->inputs.count;
    const ag__port *port =
        index < n_inputs ? &func->inputs.items[index] : &func->outputs.items[index - n_inputs];
    ag__shape shape = ag__shape_of(func, port->value);
    return ag__shape_rows(&shape) * port->pitch;
}

ag_status ag__ane_binding_create(ag__ane_program *program, size_t index, const ag__buffer *buffers,
                                 ag__ane_binding **out) {
    size_t           size_bytes = ag__ane_n_ports(program->procedures[index].expanded) * sizeof *buffers;
    ag__ane_binding *binding    = calloc(1, sizeof *binding + size_bytes);
    *out                        = binding;
    if (!binding) return AG__NO_MEMORY();
    binding->ane       = program->ane;
    binding->program   = program;
    binding->procedure = &program->procedures[index];
    memcpy(binding->buffers, buffers, size_bytes);
    return AG_OK;
}

void ag__ane_binding_destroy(ag__ane_binding *binding) {
    if (!binding) return;
    ag__ane *ane = binding->ane;
    if (ane->worker.hung) {
        binding->next_orphan = ane->orphan_bindings;
        ane->orphan_bindings = binding;
        return;
    }
    ag__release(&ane->runtime, binding->request);
    free(binding);
}

/* ---- Making the request ---- */

static bool is_joined(const ag__ane_procedure *procedure) {
    return procedure->signature.n_outputs < procedure->expanded->outputs.count;
}

static bool needs_staging(const ag__ane_binding *binding, size_t port) {
    const ag__ane_signature *signature = &binding->procedure->signature;
    const ag__ane_layout    *layout    = &signature->ports[port];
    const ag__surface       *surface   = binding->buffers[port].handle;
    if (port < signature->n_inputs ? binding->program->variant == AG__VARIANT_UNIFORM
                                   : is_joined(binding->procedure))
        return true;
    return !surface || !ag__ane_layout_is_dense(layout) || surface->size_bytes < ag__ane_layout_bytes(layout);
}

static size_t staging_bytes(const ag__ane_binding *binding, size_t port) {
    const ag__ane_signature *signature  = &binding->procedure->signature;
    size_t                   size_bytes = ag__ane_layout_bytes(&signature->ports[port]);
    if (binding->program->variant == AG__VARIANT_UNIFORM && port < signature->n_inputs)
        for (size_t i = 0; i < signature->n_inputs; i++)
            size_bytes = ag__max(size_bytes, ag__ane_layout_bytes(&signature->ports[i]));
    return size_bytes;
}

/* lists[0] gets the surfaces of ports [first, end), and lists[1] their symbols. */
static void list_ports(const ag__ane_binding *binding, size_t first, size_t end, ag__object lists[2]) {
    const ag__ane_runtime   *runtime                     = &binding->ane->runtime;
    const ag__ane_procedure *procedure                   = binding->procedure;
    ag__object               wrappers[AG__ANE_MAX_PORTS] = {0}, symbols[AG__ANE_MAX_PORTS] = {0};
    size_t                   count = 0;
    for (size_t i = first; i < end; i++) {
        if (!procedure->signature.ports[i].used) continue;
        const ag__surface *surface = (binding->staged[i] ? procedure->staging : binding->buffers)[i].handle;
        wrappers[count]            = surface->wrapper;
        symbols[count++]           = ag__ns_number(runtime, procedure->signature.ports[i].symbol);
    }
    lists[0] = ag__ns_array(runtime, wrappers, count);
    lists[1] = ag__ns_array(runtime, symbols, count);
}

ag__object ag__ane_binding_request(const ag__ane_binding *binding, ag__object events) {
    const ag__ane_runtime   *runtime   = &binding->ane->runtime;
    const ag__ane_signature *signature = &binding->procedure->signature;
    ag__object               in[2], out[2], procedure = ag__ns_number(runtime, signature->procedure);
    list_ports(binding, 0, signature->n_inputs, in);
    list_ports(binding, signature->n_inputs, signature->n_inputs + signature->n_outputs, out);
    if (events)
        return AG__SEND_CLASS(runtime, request_factory_with_events, AG__MSG_REQUEST_WITH_EVENTS, in[0], in[1],
                              out[0], out[1], NULL, NULL, procedure, events, NULL);
    return AG__SEND_CLASS(runtime, request_factory, AG__MSG_REQUEST, in[0], in[1], out[0], out[1], NULL, NULL,
                          procedure);
}

ag_status ag__ane_binding_prepare(ag__ane_binding *binding) {
    if (binding->generation == binding->program->generation) return AG_OK;
    const ag__ane_runtime   *runtime   = &binding->ane->runtime;
    const ag__ane_signature *signature = &binding->procedure->signature;
    size_t                   n_ports   = signature->n_inputs + signature->n_outputs;
    for (size_t i = 0; i < n_ports; i++) {
        ag__buffer *staging = &binding->procedure->staging[i];
        binding->staged[i]  = signature->ports[i].used && needs_staging(binding, i);
        size_t int8_pitch   = signature->ports[i].element_bytes == 1 ? signature->ports[i].row_stride : 0;
        if (binding->staged[i] && !staging->handle)
            AG__TRY(ag__surface_create_as(runtime, staging_bytes(binding, i), int8_pitch, staging));
    }
    void      *pool    = runtime->pool_push();
    ag__object request = ag__ane_binding_request(binding, NULL);
    ag__release(runtime, binding->request);
    binding->request = ag__retain(runtime, request);
    runtime->pool_pop(pool);
    if (!request) return AG__FAIL(AG_ERR_DEVICE, "the framework gave no request");
    binding->generation = binding->program->generation;
    return AG_OK;
}

/* ---- On the worker ---- */

/* Copies between one of the call's buffers and a port's staging surface, from its element `first` on. */
static ag_status stage(const ag__ane_binding *binding, size_t index, size_t port, size_t first) {
    const ag__ane_runtime   *runtime   = &binding->ane->runtime;
    const ag__ane_procedure *procedure = binding->procedure;
    const ag__buffer        *own = &binding->buffers[index], *staging = &procedure->staging[port];
    bool                     is_input = index < procedure->signature.n_inputs;
    AG__TRY(ag__surface_lock(runtime, own, !is_input));
    ag_status status = ag__surface_lock(runtime, staging, is_input);
    if (status == AG_OK) {
        ag__ane_layout_copy(&procedure->signature.ports[port], staging->data, first,
                            ag__ane_port_size(procedure->expanded, index), own->data, is_input);
        ag__surface_unlock(runtime, staging, is_input);
    }
    ag__surface_unlock(runtime, own, !is_input);
    return status;
}

static ag_status evaluate(void *subject) {
    const ag__ane_binding *binding  = subject;
    const ag__func        *func     = binding->procedure->expanded;
    size_t                 n_inputs = func->inputs.count, first = 0;
    for (size_t i = 0; i < n_inputs; i++)
        if (binding->staged[i]) AG__TRY(stage(binding, i, i, 0));
    AG__TRY(ag__ane_model_evaluate(&binding->ane->runtime, &binding->program->model, binding->request));
    if (atomic_load(&binding->ane->worker.halted)) return AG_OK; /* too late: the buffers have moved on */
    bool joined = is_joined(binding->procedure);
    for (size_t i = n_inputs; i < ag__ane_n_ports(func); i++) {
        size_t port = joined ? n_inputs : i;
        if (binding->staged[port]) AG__TRY(stage(binding, i, port, first));
        if (joined) first += ag__ane_port_size(func, i);
    }
    return AG_OK;
}

ag__ane_job ag__ane_binding_job(ag__ane_binding *binding, double *times) {
    return (ag__ane_job){evaluate, binding, binding->ane->runtime.timeout_s, times};
}

ag_status ag__ane_binding_abandon(const ag__ane_binding *binding) {
    const ag__ane_signature *signature = &binding->procedure->signature;
    ag_status                status    = AG_OK;
    for (size_t i = 0; i < signature->n_inputs + signature->n_outputs; i++)
        if (!binding->staged[i] &&
            ag__surface_abandon(&binding->buffers[i], i >= signature->n_inputs) != AG_OK)
            status = AG_ERR_DEVICE;
    return status;
}
