/* Cuts the step's function into stages, each one call of a kernel, and gives every value that crosses a cut a
 * buffer. Equal stages share a kernel, so all layers use one set. */
#include "lower/passes.h"

#include <stdio.h>
#include <stdlib.h>

/* How a value is stored between kernels. */
enum form { IN_FP32, IN_DEVICE_PRECISION, N_FORMS };

typedef struct value_info {
    bool   feeds_device;
    size_t stage;            /* from 1; 0 for an input or a constant */
    ag__id next;             /* in its stage */
    size_t buffers[N_FORMS]; /* from 1 */
    /* While a stage is extracted: */
    size_t local_stage;
    ag__id local;
} value_info;

/* The ops of one group that can run as one call. */
typedef struct stage {
    const ag__group *group;
    ag__id           first, last;
} stage;

typedef struct outliner {
    ag__step_ir *step;
    value_info  *values;
    AG__LIST(stage) stages;          /* item 0 is unused */
    size_t *latest_of_group;         /* its last stage */
    size_t *gradient_written_end;    /* for each parameter, in elements */
    AG__LIST(ag__binding) bindings;  /* of the stage being extracted */
    AG__LIST(const char *) families; /* their names */
} outliner;

static ag__lane lane_of(const outliner *o, ag__id value) {
    return ag__info(o->step, value)->lane;
}

/* ---- Stages ---- */

/* The stage that an op would like to join, or 0. The host's groups last all through the step, so a host op
 * joins only what the host did last, leaving aside weight gradients. */
static size_t wanted_stage(const outliner *o, uint32_t index) {
    const ag__group *group = &o->step->groups.items[index];
    if (group->lane != AG__LANE_HOST) return o->latest_of_group[index];
    size_t last = o->stages.count - 1;
    while (last > 0 && o->stages.items[last].group->is_weight_gradient)
        last--;
    return o->stages.items[last].group == group ? last : 0;
}

static ag_status assign_stage(outliner *o, ag__id id) {
    const ag__op *op    = ag__op_at(o->step->func, id);
    uint32_t      group = ag__info(o->step, id)->group;
    size_t        index = wanted_stage(o, group);
    for (size_t i = 0; i < op->n_operands; i++)
        if (o->values[op->operands[i]].stage > index) index = 0;
    if (index == 0) {
        stage *made = AG__PUSH(&o->stages);
        if (!made) return AG__NO_MEMORY();
        *made = (stage){.group = &o->step->groups.items[group], .first = id};
        index = o->latest_of_group[group] = o->stages.count - 1;
    }
    stage *own = &o->stages.items[index];
    if (own->last) o->values[own->last].next = id;
    own->last           = id;
    o->values[id].stage = index;
    return AG_OK;
}

/* ---- Values that cross a cut ---- */

/* The queue reads the device's form of a value where there is one. A recomputed op counts even if nothing
 * needs its result, or recomputing would change what its operands are rounded to. */
static void note_device_operands(outliner *o, ag__id id, bool is_live) {
    const ag__op *op = ag__op_at(o->step->func, id);
    if (!is_live && ag__info(o->step, id)->phase != AG__RECOMPUTED) return;
    for (size_t i = 0; i < op->n_operands; i++)
        o->values[op->operands[i]].feeds_device |= lane_of(o, id) == AG__LANE_DEVICE;
}

static enum form form_for(const outliner *o, ag__id value, ag__lane reader) {
    const ag__device_traits *traits = o->step->traits;
    ag__lane                 writer = lane_of(o, value);
    if (traits->own_ports)
        return writer == AG__LANE_DEVICE || (reader != AG__LANE_HOST && o->values[value].feeds_device)
                   ? IN_DEVICE_PRECISION
                   : IN_FP32;
    const ag__shape *shape   = &ag__op_at(o->step->func, value)->shape;
    bool             is_thin = ag__shape_width(shape) == 1 || ag__shape_rows(shape) == 1;
    if (traits->precision == AG__F32 || ag__info(o->step, value)->is_fp32 || is_thin) return IN_FP32;
    return writer == AG__LANE_HOST && reader == AG__LANE_HOST ? IN_FP32 : IN_DEVICE_PRECISION;
}

static ag__port port_for(const outliner *o, const ag__shape *shape, enum form form) {
    size_t width = ag__shape_width(shape);
    if (form == IN_FP32) return (ag__port){.dtype = AG__F32, .pitch = width};
    return (ag__port){.dtype = o->step->traits->precision, .pitch = ag__device_pitch(o->step->traits, width)};
}

static ag_status give_buffers(outliner *o, ag__id user) {
    const ag__op *op = ag__op_at(o->step->func, user);
    for (size_t i = 0; i < op->n_operands; i++) {
        value_info *value = &o->values[op->operands[i]];
        if (value->stage == 0 || value->stage == o->values[user].stage) continue;
        enum form form = form_for(o, op->operands[i], lane_of(o, user));
        if (value->buffers[form]) continue;
        const ag__shape *shape  = &ag__op_at(o->step->func, op->operands[i])->shape;
        ag__port         port   = port_for(o, shape, form);
        ag__plan_buffer *buffer = AG__PUSH(&o->step->plan->buffers);
        if (!buffer) return AG__NO_MEMORY();
        buffer->size_bytes   = ag__shape_rows(shape) * port.pitch * ag__dtype_bytes(port.dtype);
        buffer->on_device    = o->step->traits->own_ports && form == IN_DEVICE_PRECISION;
        value->buffers[form] = o->step->plan->buffers.count;
    }
    return AG_OK;
}

/* ---- One stage as a function ---- */

/* A device reads its own copy of a parameter if it cannot reach the model's, or wants it in bf16. The CPU's
 * weight gradients are not worth a copy. */
static bool reads_own_copy(const outliner *o, const ag__param *param, ag__dtype dtype,
                           const ag__group *group) {
    const ag__device_traits *traits = o->step->traits;
    if (group->lane != AG__LANE_DEVICE) return false;
    return traits->own_ports || (traits->precision == AG__BF16 && param->is_matrix && dtype != AG__BF16 &&
                                 !group->is_weight_gradient);
}

/* The port of one of the step's inputs or outputs. */
static ag__port outer_port(const outliner *o, ag__binding *binding, const ag__shape *shape,
                           const ag__group *group) {
    ag__plan *plan = o->step->plan;
    ag__port  port = port_for(o, shape, binding->kind == AG__BIND_CACHE ? IN_DEVICE_PRECISION : IN_FP32);
    if (binding->kind == AG__BIND_FEED) {
        size_t *size = &plan->feed_size[binding->index];
        *size        = ag__max(*size, binding->offset + ag__shape_size(shape));
        port.dtype   = ag__feed_dtype((ag__feed)binding->index);
    }
    if (binding->kind != AG__BIND_PARAM) return port;
    const ag__param *param = &o->step->graph->params.items[binding->index];
    port.format            = ag__format_in_plan(plan, param);
    if (port.format && (group->lane != AG__LANE_DEVICE || !o->step->traits->own_ports)) return port;
    port.dtype = plan->spec.purpose == AG__TRAIN && param->trainable
                     ? ag__trained_dtype(param, plan->spec.matrix_dtype)
                     : param->dtype;
    if (!reads_own_copy(o, param, port.dtype, group)) return port;
    binding->kind = AG__BIND_WEIGHT;
    return port_for(o, shape, IN_DEVICE_PRECISION);
}

/* Completes the port that was added last. */
static void finish_port(outliner *o, ag__func *func, ag__ports *ports, ag__port like, ag__binding binding) {
    ag__binding *added = func->status == AG_OK ? AG__PUSH(&o->bindings) : NULL;
    if (!added) {
        ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
        return;
    }
    *added                                     = binding;
    ports->items[ports->count - 1].pitch       = like.pitch;
    ports->items[ports->count - 1].format      = like.format;
    ports->items[ports->count - 1].is_gradient = binding.kind == AG__BIND_GRADIENT;
}

/* The scales come as one row, since a column would be padded to 64 times its size. */
static ag__id import_int8_weight(outliner *o, ag__func *func, ag__shape shape, ag__binding binding) {
    ag__shape row    = ag__shape4(1, 1, 1, shape.dim[1]);
    ag__id    values = ag__input(func, "", shape, AG__I8);
    finish_port(o, func, &func->inputs, port_for(o, &shape, IN_DEVICE_PRECISION), binding);
    ag__id scales = ag__input(func, "", row, AG__F16);
    binding.kind  = AG__BIND_ROW_SCALES;
    finish_port(o, func, &func->inputs, port_for(o, &row, IN_DEVICE_PRECISION), binding);
    return ag__mul(func, values, ag__reshape(func, scales, ag__shape4(1, shape.dim[1], 1, 1)));
}

/* A value from outside the stage, as a constant or an input. */
static ag__id import_value(outliner *o, ag__func *func, ag__id value, const ag__group *group) {
    const ag__op *op = ag__op_at(o->step->func, value);
    if (op->code == AG__OP_CONST) return ag__emit(func, *op);
    ag__binding binding = ag__info(o->step, value)->binding;
    ag__port    port;
    if (op->code == AG__OP_INPUT) {
        port = outer_port(o, &binding, &op->shape, group);
    } else {
        enum form form = form_for(o, value, group->lane);
        binding        = (ag__binding){AG__BIND_BUFFER, o->values[value].buffers[form] - 1, 0};
        port           = port_for(o, &op->shape, form);
    }
    const ag__param *param =
        binding.kind == AG__BIND_WEIGHT ? &o->step->graph->params.items[binding.index] : NULL;
    if (param && o->step->traits->bake && !param->is_adapter)
        return ag__emit(func, (ag__op){.code  = AG__OP_CONST,
                                       .shape = op->shape,
                                       .data  = (char *)param->data + ag__param_bytes(param, binding.offset),
                                       .data_dtype  = param->format ? AG__F32 : param->dtype,
                                       .data_format = param->format});
    if (param && o->step->traits->int8_inputs && ag__format_in_plan(o->step->plan, param))
        return import_int8_weight(o, func, op->shape, binding);
    ag__id input = ag__input(func, "", op->shape, port.dtype);
    finish_port(o, func, &func->inputs, port, binding);
    return input;
}

static void export_value(outliner *o, ag__func *func, ag__id id, const ag__group *group) {
    const value_info *value = &o->values[id];
    const ag__shape  *shape = &ag__op_at(o->step->func, id)->shape;
    for (enum form form = IN_FP32; form < N_FORMS; form++) {
        if (!value->buffers[form]) continue;
        ag__port port = port_for(o, shape, form);
        ag__output(func, "", value->local, port.dtype);
        finish_port(o, func, &func->outputs, port,
                    (ag__binding){AG__BIND_BUFFER, value->buffers[form] - 1, 0});
    }
    if (!ag__info(o->step, id)->is_output) return;
    ag__binding binding = ag__info(o->step, id)->binding;
    ag__port    port    = outer_port(o, &binding, shape, group);
    ag__output(func, "", value->local, port.dtype);
    finish_port(o, func, &func->outputs, port, binding);
}

static ag_status extract(outliner *o, size_t index, ag__func *func) {
    const stage *own  = &o->stages.items[index];
    o->bindings.count = 0;
    for (ag__id id = own->first; id; id = o->values[id].next) {
        ag__op op = *ag__op_at(o->step->func, id);
        for (size_t i = 0; i < op.n_operands; i++) {
            value_info *operand = &o->values[op.operands[i]];
            if (operand->local_stage != index)
                operand->local = import_value(o, func, op.operands[i], own->group);
            operand->local_stage = index;
            op.operands[i]       = operand->local;
        }
        o->values[id].local_stage = index;
        o->values[id].local       = ag__emit(func, op);
    }
    for (ag__id id = own->first; id; id = o->values[id].next)
        export_value(o, func, id, own->group);
    return ag__func_status(func);
}

/* ---- Kernels and tasks ---- */

/* Groups that people see under one name are a family. Its number counts from 1; 0 is for want of memory. */
static size_t family_of(outliner *o, const char *name) {
    for (size_t i = 0; i < o->families.count; i++)
        if (strcmp(o->families.items[i], name) == 0) return i + 1;
    const char **added = AG__PUSH(&o->families);
    if (added) *added = name;
    return added ? o->families.count : 0;
}

/* Finds the plan's kernel that equals `func`, or adds one. Takes over the function. */
static ag_status intern(ag__plan *plan, ag__func *func, ag__lane lane, size_t *index) {
    size_t n_relatives = 0, length = strlen(func->name);
    for (*index = 0; *index < plan->kernels.count; ++*index) {
        const ag__plan_kernel *old = &plan->kernels.items[*index];
        if (old->func->family != func->family) continue;
        n_relatives++;
        if (old->lane != lane || !ag__func_equal(old->func, func)) continue;
        ag__func_destroy(func);
        return AG_OK;
    }
    ag__plan_kernel *kernel = func->family ? AG__PUSH(&plan->kernels) : NULL;
    if (!kernel) {
        ag__func_destroy(func);
        return AG__NO_MEMORY();
    }
    if (n_relatives) snprintf(func->name + length, sizeof func->name - length, "_%zu", n_relatives + 1);
    *kernel = (ag__plan_kernel){func, lane};
    return AG_OK;
}

static ag_status add_task(outliner *o, const stage *own, size_t kernel) {
    ag__plan       *plan     = o->step->plan;
    const ag__func *func     = plan->kernels.items[kernel].func;
    ag__binding    *bindings = ag__arena_alloc(&o->step->func->arena, o->bindings.count, sizeof *bindings);
    bool           *adds     = ag__arena_alloc(&o->step->func->arena, func->outputs.count, sizeof *adds);
    ag__task       *task     = bindings && adds ? AG__PUSH(&plan->tasks) : NULL;
    if (!task) return AG__NO_MEMORY();
    *task = (ag__task){own->group->name, ag__call_of(o->step, own->first)->node, kernel, bindings, adds};
    plan->flops += ag__func_flops(func);
    for (const ag__op *op = func->ops.items; op < func->ops.items + func->ops.count; op++)
        if (op->attrs.has_layout) plan->attention_flops += ag__op_flops(func, op);
    for (size_t i = 0; i < o->bindings.count; i++) {
        bindings[i] = o->bindings.items[i];
        if (i < func->inputs.count) continue;
        if (bindings[i].kind == AG__BIND_CACHE) plan->n_cache_tasks = plan->tasks.count;
        if (bindings[i].kind != AG__BIND_GRADIENT) continue;
        size_t *written_end = &o->gradient_written_end[bindings[i].index];
        size_t  end         = bindings[i].offset + ag__port_bytes(func, ag__port_at(func, i)) / sizeof(float);
        adds[i - func->inputs.count] = bindings[i].offset < *written_end;
        *written_end                 = ag__max(*written_end, end);
    }
    return AG_OK;
}

static ag_status outline(outliner *o, const bool *is_live) {
    const ag__func *whole = o->step->func;
    for (ag__id id = 1; id < whole->ops.count; id++) {
        note_device_operands(o, id, is_live[id]);
        if (is_live[id] && ag__op_at(whole, id)->n_operands) AG__TRY(assign_stage(o, id));
    }
    for (ag__id id = 1; id < whole->ops.count; id++)
        if (o->values[id].stage) AG__TRY(give_buffers(o, id));
    for (size_t index = 1; index < o->stages.count; index++) {
        const stage *own = &o->stages.items[index];
        ag__func    *func;
        size_t       kernel;
        AG__TRY(ag__func_create(own->group->name, &func));
        func->family      = family_of(o, own->group->name);
        func->keeps_order = whole->keeps_order;
        /* Rounding them moves a pretrained model's gradients by a tenth. Scoring must agree with training. */
        func->keeps_activations = o->step->plan->spec.purpose != AG__DECODE;
        func->has_fallback =
            o->step->plan->has_fallback && ag__info(o->step, own->first)->phase == AG__BACKWARD;
        ag_status status = extract(o, index, func);
        if (status != AG_OK) {
            ag__func_destroy(func);
            return status;
        }
        AG__TRY(intern(o->step->plan, func, own->group->lane, &kernel));
        AG__TRY(add_task(o, own, kernel));
    }
    return AG_OK;
}

void ag__outline(ag__step_ir *step) {
    outliner o             = {.step = step, .values = calloc(step->func->ops.count, sizeof *o.values)};
    o.latest_of_group      = calloc(step->groups.count, sizeof *o.latest_of_group);
    o.gradient_written_end = calloc(step->graph->params.count + 1, sizeof *o.gradient_written_end);
    bool *is_live          = ag__step_find_live(step);
    bool  has_memory =
        AG__PUSH(&o.stages) && o.values && o.latest_of_group && o.gradient_written_end && is_live;
    ag_status status = has_memory ? outline(&o, is_live) : AG__NO_MEMORY();
    if (status != AG_OK) ag__func_fail(step->func, status, "%s", ag_last_error());
    free(is_live);
    free(o.values);
    free(o.latest_of_group);
    free(o.gradient_written_end);
    free(o.stages.items);
    free(o.bindings.items);
    free(o.families.items);
}
