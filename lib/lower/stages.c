/* Cuts the whole model's function into stages, each one call of a kernel. Equal stages share a kernel. */
#include "lower/lowering.h"

#include <stdio.h>
#include <stdlib.h>

enum form { WIDE, COMPACT, N_FORMS }; /* fp32, or the device's precision */

typedef struct value_info {
    bool                is_live, is_wide, feeds_device;
    size_t              stage; /* from 1; 0 for a leaf */
    ag__id              next;  /* in its stage */
    const ag__terminal *source, *sink;
    size_t              slots[N_FORMS]; /* from 1 */
    /* While a stage is extracted: */
    size_t local_stage;
    ag__id local;
} value_info;

typedef struct stage {
    const ag__label *label;
    ag__id           first, last;
} stage;

typedef struct cutter {
    ag__lowering *l;
    value_info   *values;
    AG__LIST(stage) stages;       /* item 0 is unused */
    size_t *latest_of_label;      /* its last stage */
    size_t *gradient_written_end; /* for each parameter, in elements */
    AG__LIST(ag__binding) sites;  /* of the stage being extracted */
} cutter;

static ag__lane lane_of(const cutter *c, ag__id value) {
    return c->stages.items[c->values[value].stage].label->lane;
}

/* ---- Stages ---- */

static void mark_live(const cutter *c) {
    const ag__lowering *l = c->l;
    for (size_t i = 0; i < l->sources.count; i++)
        c->values[l->sources.items[i].value].source = &l->sources.items[i];
    for (size_t i = 0; i < l->wide.count; i++)
        c->values[l->wide.items[i]].is_wide = true;
    for (size_t i = 0; i < l->sinks.count; i++) {
        c->values[l->sinks.items[i].value].sink    = &l->sinks.items[i];
        c->values[l->sinks.items[i].value].is_live = true;
    }
    for (size_t id = l->whole->ops.count; id-- > 1;)
        for (size_t i = 0; c->values[id].is_live && i < l->whole->ops.items[id].n_operands; i++)
            c->values[l->whole->ops.items[id].operands[i]].is_live = true;
}

/* The stage that an op would like to join, or 0. The host's work is merged with what it did last, so that a
 * residual sum and the next norm are one call. */
static size_t wanted_stage(const cutter *c, ag__id id) {
    uint32_t         index = ag__op_at(c->l->whole, id)->label;
    const ag__label *label = &c->l->labels.items[index];
    if (label->lane != AG__LANE_HOST) return c->latest_of_label[index];
    size_t last = c->stages.count - 1;
    while (last > 0 && c->stages.items[last].label->is_aside)
        last--;
    const ag__label *other = c->stages.items[last].label;
    return last > 0 && other->lane == AG__LANE_HOST && strcmp(other->name, label->name) == 0 ? last : 0;
}

static ag_status assign_stage(cutter *c, ag__id id) {
    const ag__op *op    = ag__op_at(c->l->whole, id);
    size_t        index = wanted_stage(c, id);
    for (size_t i = 0; i < op->n_operands; i++)
        if (c->values[op->operands[i]].stage > index) index = 0;
    if (index == 0) {
        stage *made = AG__PUSH(&c->stages);
        if (!made) return AG__NO_MEMORY();
        *made = (stage){.label = &c->l->labels.items[op->label], .first = id};
        index = c->latest_of_label[op->label] = c->stages.count - 1;
    }
    stage *own = &c->stages.items[index];
    if (own->last) c->values[own->last].next = id;
    own->last           = id;
    c->values[id].stage = index;
    for (size_t i = 0; i < op->n_operands; i++)
        c->values[op->operands[i]].feeds_device |= own->label->lane == AG__LANE_DEVICE;
    return AG_OK;
}

/* ---- Values that cross a cut ---- */

static enum form form_for(const cutter *c, ag__id value, ag__lane reader) {
    const ag__device_traits *traits    = c->l->traits;
    const value_info        *info      = &c->values[value];
    bool                     from_host = lane_of(c, value) == AG__LANE_HOST;
    if (traits->own_ports)
        return lane_of(c, value) == AG__LANE_DEVICE || (reader != AG__LANE_HOST && info->feeds_device)
                   ? COMPACT
                   : WIDE;
    const ag__shape *shape = &ag__op_at(c->l->whole, value)->shape;
    if (traits->precision == AG__F32 || info->is_wide || ag__shape_width(shape) == 1 ||
        ag__shape_rows(shape) == 1)
        return WIDE;
    return from_host && reader == AG__LANE_HOST ? WIDE : COMPACT;
}

static ag__port port_for(const cutter *c, const ag__shape *shape, enum form form) {
    size_t width = ag__shape_width(shape);
    if (form == WIDE) return (ag__port){.dtype = AG__F32, .pitch = width};
    return (ag__port){.dtype = c->l->traits->precision,
                      .pitch = c->l->traits->own_ports ? ag__round_up(width, AG__ANE_ROW_ALIGN) : width};
}

static ag_status give_slots(cutter *c, ag__id user) {
    const ag__op *op = ag__op_at(c->l->whole, user);
    for (size_t i = 0; i < op->n_operands; i++) {
        value_info *info = &c->values[op->operands[i]];
        if (info->stage == 0 || info->stage == c->values[user].stage) continue;
        enum form form = form_for(c, op->operands[i], lane_of(c, user));
        if (info->slots[form]) continue;
        const ag__shape *shape = &ag__op_at(c->l->whole, op->operands[i])->shape;
        ag__port         port  = port_for(c, shape, form);
        ag__slot        *slot  = AG__PUSH(&c->l->plan->slots);
        if (!slot) return AG__NO_MEMORY();
        *slot             = (ag__slot){ag__shape_rows(shape) * port.pitch * ag__dtype_bytes(port.dtype),
                                       c->l->traits->own_ports && form == COMPACT};
        info->slots[form] = c->l->plan->slots.count;
    }
    return AG_OK;
}

/* ---- One stage as a function ---- */

/* The port of a source or a sink. A parameter that the device cannot read as it is moves to its own copy. */
static ag__port terminal_port(const cutter *c, ag__binding *site, const ag__shape *shape, ag__lane lane) {
    const ag__lowering *l    = c->l;
    ag__port            port = port_for(c, shape, site->kind == AG__BIND_CACHE ? COMPACT : WIDE);
    if (site->kind == AG__BIND_FEED) {
        size_t *size = &l->plan->feed_size[site->index];
        *size        = ag__max(*size, site->offset + ag__shape_size(shape));
        if (site->index == AG__TOKENS || site->index == AG__TARGETS || site->index == AG__CACHE_SPAN)
            port.dtype = AG__I32;
    }
    if (site->kind != AG__BIND_PARAM) return port;
    const ag__param *param = &l->graph->params.items[site->index];
    port.dtype             = l->plan->spec.purpose == AG__TRAIN && param->trainable ? AG__F32 : param->dtype;
    bool wants_bf16        = l->traits->precision == AG__BF16 && param->is_matrix && port.dtype != AG__BF16;
    if (lane != AG__LANE_DEVICE || !(l->traits->own_ports || wants_bf16)) return port;
    site->kind = AG__BIND_WEIGHT;
    return port_for(c, shape, COMPACT);
}

/* Completes the port that was added last. */
static void finish_port(cutter *c, ag__func *func, ag__ports *ports, size_t pitch, ag__binding site) {
    ag__binding *slot = func->status == AG_OK ? AG__PUSH(&c->sites) : NULL;
    if (!slot) {
        ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
        return;
    }
    *slot                                = site;
    ports->items[ports->count - 1].pitch = pitch;
}

/* A value from outside the stage, as a constant or an input. */
static ag__id import_value(cutter *c, ag__func *func, ag__id value, ag__lane lane) {
    const value_info *info = &c->values[value];
    const ag__op     *op   = ag__op_at(c->l->whole, value);
    if (op->code == AG__OP_CONST) return ag__emit(func, *op);
    ag__binding site;
    ag__port    port;
    if (info->source) {
        site = info->source->site;
        port = terminal_port(c, &site, &op->shape, lane);
    } else {
        enum form form = form_for(c, value, lane);
        site           = (ag__binding){AG__BIND_BUFFER, info->slots[form] - 1, 0};
        port           = port_for(c, &op->shape, form);
    }
    const ag__param *param = site.kind == AG__BIND_WEIGHT ? &c->l->graph->params.items[site.index] : NULL;
    if (param && c->l->traits->bake && !param->is_adapter)
        return ag__constant(func, op->shape,
                            (char *)param->data + site.offset * ag__dtype_bytes(param->dtype), param->dtype);
    ag__id input = ag__input(func, "", op->shape, port.dtype);
    finish_port(c, func, &func->inputs, port.pitch, site);
    return input;
}

static void export_value(cutter *c, ag__func *func, ag__id value) {
    const value_info *info  = &c->values[value];
    const ag__shape  *shape = &ag__op_at(c->l->whole, value)->shape;
    for (enum form form = WIDE; form < N_FORMS; form++) {
        if (!info->slots[form]) continue;
        ag__port port = port_for(c, shape, form);
        ag__output(func, "", info->local, port.dtype);
        finish_port(c, func, &func->outputs, port.pitch,
                    (ag__binding){AG__BIND_BUFFER, info->slots[form] - 1, 0});
    }
    if (!info->sink) return;
    ag__binding site = info->sink->site;
    ag__port    port = terminal_port(c, &site, shape, AG__LANE_HOST);
    ag__output(func, "", info->local, port.dtype);
    finish_port(c, func, &func->outputs, port.pitch, site);
}

static ag_status extract(cutter *c, size_t index, ag__func *func) {
    const stage *own = &c->stages.items[index];
    c->sites.count   = 0;
    for (ag__id id = own->first; id; id = c->values[id].next) {
        ag__op op = *ag__op_at(c->l->whole, id);
        for (size_t i = 0; i < op.n_operands; i++) {
            value_info *operand = &c->values[op.operands[i]];
            if (operand->local_stage != index)
                operand->local = import_value(c, func, op.operands[i], own->label->lane);
            operand->local_stage = index;
            op.operands[i]       = operand->local;
        }
        c->values[id].local_stage = index;
        c->values[id].local       = ag__emit(func, op);
    }
    for (ag__id id = own->first; id; id = c->values[id].next)
        export_value(c, func, id);
    return ag__func_status(func);
}

/* Takes over the function. */
static ag_status intern(ag__plan *plan, ag__func *func, ag__lane lane, size_t *index) {
    size_t n_namesakes = 0, length = strlen(func->name);
    for (*index = 0; *index < plan->kernels.count; ++*index) {
        const ag__plan_kernel *old = &plan->kernels.items[*index];
        if (strncmp(old->func->name, func->name, length) != 0 ||
            (old->func->name[length] && old->func->name[length] != '_'))
            continue;
        n_namesakes++;
        if (old->lane != lane || !ag__func_equal(old->func, func)) continue;
        ag__func_destroy(func);
        return AG_OK;
    }
    ag__plan_kernel *kernel = AG__PUSH(&plan->kernels);
    if (!kernel) {
        ag__func_destroy(func);
        return AG__NO_MEMORY();
    }
    if (n_namesakes) snprintf(func->name + length, sizeof func->name - length, "_%zu", n_namesakes + 1);
    *kernel = (ag__plan_kernel){func, lane};
    return AG_OK;
}

static ag_status add_task(cutter *c, const ag__label *label, size_t kernel) {
    ag__plan       *plan  = c->l->plan;
    const ag__func *func  = plan->kernels.items[kernel].func;
    ag__binding    *sites = ag__arena_alloc(&c->l->whole->arena, c->sites.count, sizeof *sites);
    bool           *adds  = ag__arena_alloc(&c->l->whole->arena, func->outputs.count, sizeof *adds);
    ag__task       *task  = sites && adds ? AG__PUSH(&plan->tasks) : NULL;
    if (!task) return AG__NO_MEMORY();
    *task = (ag__task){label->name, label->node, kernel, sites, adds};
    plan->flops += ag__func_flops(func);
    for (size_t i = 0; i < c->sites.count; i++) {
        sites[i] = c->sites.items[i];
        if (i < func->inputs.count) continue;
        if (sites[i].kind == AG__BIND_CACHE) plan->n_cache_tasks = plan->tasks.count;
        if (sites[i].kind != AG__BIND_GRADIENT) continue;
        size_t *written_end          = &c->gradient_written_end[sites[i].index];
        adds[i - func->inputs.count] = sites[i].offset < *written_end;
        *written_end                 = ag__max(*written_end,
                                               sites[i].offset + ag__port_bytes(func, ag__port_at(func, i)) / sizeof(float));
    }
    return AG_OK;
}

static ag_status cut(cutter *c) {
    const ag__func *whole = c->l->whole;
    mark_live(c);
    for (ag__id id = 1; id < whole->ops.count; id++)
        if (c->values[id].is_live && ag__op_at(whole, id)->n_operands) AG__TRY(assign_stage(c, id));
    for (ag__id id = 1; id < whole->ops.count; id++)
        if (c->values[id].stage) AG__TRY(give_slots(c, id));
    for (size_t index = 1; index < c->stages.count; index++) {
        const ag__label *label = c->stages.items[index].label;
        ag__func        *func;
        size_t           kernel;
        AG__TRY(ag__func_create(label->name, &func));
        ag_status status = extract(c, index, func);
        if (status != AG_OK) {
            ag__func_destroy(func);
            return status;
        }
        AG__TRY(intern(c->l->plan, func, label->lane, &kernel));
        AG__TRY(add_task(c, label, kernel));
    }
    return AG_OK;
}

ag_status ag__cut_stages(ag__lowering *l) {
    cutter c               = {.l = l, .values = calloc(l->whole->ops.count, sizeof *c.values)};
    c.latest_of_label      = calloc(l->labels.count, sizeof *c.latest_of_label);
    c.gradient_written_end = calloc(l->graph->params.count + 1, sizeof *c.gradient_written_end);
    stage    *unused       = AG__PUSH(&c.stages);
    ag_status status =
        c.values && c.latest_of_label && c.gradient_written_end && unused ? cut(&c) : AG__NO_MEMORY();
    free(c.values);
    free(c.latest_of_label);
    free(c.gradient_written_end);
    free(c.stages.items);
    free(c.sites.items);
    return status;
}
