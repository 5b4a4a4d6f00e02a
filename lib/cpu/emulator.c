/* Compiling for the emulator: rearrangements become strides where they can, and the other results
 * share one block of temporaries by liveness. */
#include "cpu/emulator_plan.h"

#include <stdlib.h>

enum { PLACE_ALIGN = 32 }; /* elements */

ag_status ag__emulator_create(const ag__cpu *cpu, unsigned faults, ag__emulator **out) {
    *out = calloc(1, sizeof **out);
    if (!*out) return AG__NO_MEMORY();
    (*out)->cpu    = cpu;
    (*out)->faults = faults;
    for (size_t half = 0; half < AG__COUNT((*out)->sigmoid); half++)
        (*out)->sigmoid[half] =
            ag__float_to_f16(ag__engine_sigmoid(ag__f16_to_float((uint16_t)half), faults));
    return AG_OK;
}

void ag__emulator_destroy(ag__emulator *emulator) {
    if (!emulator) return;
    ag__pages_free(emulator->temporaries);
    ag__pages_free(emulator->scratch);
    free(emulator);
}

size_t ag__emulator_shared_bytes(const ag__emulator *emulator) {
    return emulator->temporaries_bytes + emulator->scratch_bytes;
}

/* ---- Strides ---- */

static ag__emulated_value own_memory(ag__id id, const ag__shape *shape, size_t pitch) {
    ag__emulated_value value  = {.home = id, .last_use = id};
    size_t             stride = 1;
    for (size_t axis = shape->rank; axis-- > 0;) {
        value.stride[axis] = stride;
        stride *= axis + 1 == shape->rank ? pitch : shape->dim[axis];
    }
    return value;
}

/* Strides for `to` over the memory of `from`. They exist unless a new axis spans two old ones that
 * are not evenly spaced. */
static bool restride(const ag__shape *from, const size_t *from_stride, const ag__shape *to,
                     size_t *to_stride) {
    size_t source = from->rank, left = 1, stride = 1; /* `left` elements, `stride` apart, are not yet used */
    for (size_t axis = to->rank; axis-- > 0;) {
        while (left % to->dim[axis] != 0 && source > 0) {
            if (from->dim[--source] == 1) continue;
            if (left == 1) stride = from_stride[source];
            if (from_stride[source] != stride * left) return false;
            left *= from->dim[source];
        }
        to_stride[axis] = stride;
        stride *= to->dim[axis];
        left /= to->dim[axis];
    }
    return true;
}

static bool make_view(const ag__emulator_kernel *kernel, const ag__op *op, ag__emulated_value *view) {
    if (!ag__op_is(op->code, AG__VIEW) && op->code != AG__OP_COPY) return false;
    if (ag__is_width_slice(op)) return false;
    const ag__emulated_value *from = &kernel->values[op->operands[0]];
    *view                          = *from;
    if (op->code == AG__OP_RESHAPE)
        return restride(&ag__op_at(kernel->func, op->operands[0])->shape, from->stride, &op->shape,
                        view->stride);
    for (size_t axis = 0; axis < op->shape.rank; axis++) {
        if (op->code == AG__OP_TRANSPOSE) view->stride[axis] = from->stride[op->attrs.index[axis]];
        if (op->code == AG__OP_SLICE) view->offset += op->attrs.index[axis] * from->stride[axis];
    }
    return true;
}

static ag_status describe_constant(ag__emulator_kernel *kernel, const ag__op *op, ag__emulated_value *value) {
    value->is_int8 = op->data && op->data_dtype == AG__I8;
    if (value->is_int8) return AG_OK;
    if (op->data && op->data_dtype == AG__F16) {
        value->constant = op->data;
        return AG_OK;
    }
    size_t    count  = op->data ? ag__shape_size(&op->shape) : 1;
    uint16_t *halves = ag__arena_alloc(&kernel->arena, count, sizeof *halves);
    if (!halves) return AG__NO_MEMORY();
    value->constant = halves;
    if (op->data) {
        ag__dtype_convert(halves, AG__F16, op->data, op->data_dtype, count);
    } else {
        *halves = ag__float_to_f16((float)op->attrs.number);
        memset(value->stride, 0, sizeof value->stride);
    }
    return AG_OK;
}

static ag_status require_halves(const ag__func *func, const ag__ports *ports) {
    for (size_t i = 0; i < ports->count; i++)
        if (ports->items[i].dtype != AG__F16 && (ports->items[i].dtype != AG__I8 || ports != &func->inputs))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: port %s is %s, not fp16", func->name,
                            ports->items[i].name, ag__dtype_name(ports->items[i].dtype));
    return AG_OK;
}

static ag_status describe_values(ag__emulator_kernel *kernel) {
    const ag__func     *func   = kernel->func;
    ag__emulated_value *values = kernel->values;
    for (size_t i = 0; i < func->inputs.count; i++) {
        const ag__port *port     = &func->inputs.items[i];
        values[port->value]      = own_memory(port->value, &ag__op_at(func, port->value)->shape, port->pitch);
        values[port->value].port = i;
        values[port->value].is_int8 = port->dtype == AG__I8;
    }
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        if (ag__op_is(op->code, AG__COMPOSITE | AG__HOST_ONLY))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: %s is not a MIL op", func->name, ag__op_name(op->code));
        if (op->code != AG__OP_INPUT && !make_view(kernel, op, &values[id]))
            values[id] = own_memory(id, &op->shape, ag__shape_width(&op->shape));
        if (op->code == AG__OP_CONST) AG__TRY(describe_constant(kernel, op, &values[id]));
        for (size_t i = 0; i < op->n_operands; i++)
            values[values[op->operands[i]].home].last_use = id;
    }
    for (size_t i = 0; i < func->outputs.count; i++)
        values[values[func->outputs.items[i].value].home].last_use = (ag__id)func->ops.count;
    return AG_OK;
}

/* ---- Memory ---- */

typedef struct occupant {
    size_t begin, end;
    ag__id last_use;
} occupant;

/* First fit. `live` is sorted by address, and has room for one more. */
static size_t occupy(occupant *live, size_t *n_live, ag__id id, ag__id last_use, size_t count) {
    size_t kept = 0, begin = 0, at = 0;
    for (size_t i = 0; i < *n_live; i++)
        if (live[i].last_use >= id) live[kept++] = live[i];
    for (; at < kept && live[at].begin - begin < count; at++)
        begin = live[at].end;
    memmove(live + at + 1, live + at, (kept - at) * sizeof *live);
    live[at] = (occupant){begin, ag__size_add(begin, count), last_use};
    *n_live  = kept + 1;
    return begin;
}

/* A block that must grow is replaced only once its successor exists, so earlier kernels stay whole. */
static void *enlarged(void *block, size_t *size_bytes, size_t needed_bytes, ag_status *status) {
    if (needed_bytes <= *size_bytes) return block;
    void *larger = ag__pages_alloc(needed_bytes);
    if (!larger) {
        *status = AG__NO_MEMORY();
        return block;
    }
    ag__pages_free(block);
    *size_bytes = needed_bytes;
    return larger;
}

static ag_status place_values(ag__emulator *emulator, ag__emulator_kernel *kernel) {
    const ag__func *func = kernel->func;
    occupant       *live = calloc(func->ops.count, sizeof *live);
    if (!live) return AG__NO_MEMORY();
    size_t n_live = 0, n_halves = 0, n_floats = 0;
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op       *op    = ag__op_at(func, id);
        ag__emulated_value *value = &kernel->values[id];
        if (value->home != id || (op->n_operands == 0 && !value->is_int8)) continue;
        size_t count = ag__round_up(ag__min(ag__emulated_size(kernel, id), PTRDIFF_MAX), PLACE_ALIGN);
        value->place = occupy(live, &n_live, id, value->last_use, count);
        n_halves     = ag__max(n_halves, ag__size_add(value->place, count));
        n_floats     = ag__max(n_floats, ag__emulator_scratch_floats(func, op));
    }
    free(live);
    ag_status status      = AG_OK;
    emulator->temporaries = enlarged(emulator->temporaries, &emulator->temporaries_bytes,
                                     ag__size_mul(n_halves, sizeof(uint16_t)), &status);
    emulator->scratch =
        enlarged(emulator->scratch, &emulator->scratch_bytes, ag__size_mul(n_floats, sizeof(float)), &status);
    return status;
}

ag_status ag__emulator_compile(ag__emulator *emulator, const ag__func *func, ag__emulator_kernel **out) {
    *out = NULL;
    AG__TRY(ag__func_status(func));
    AG__TRY(require_halves(func, &func->inputs));
    AG__TRY(require_halves(func, &func->outputs));
    ag__emulator_kernel *kernel = calloc(1, sizeof *kernel);
    if (!kernel) return AG__NO_MEMORY();
    kernel->emulator = emulator;
    kernel->func     = func;
    kernel->values   = ag__arena_alloc(&kernel->arena, func->ops.count, sizeof *kernel->values);

    ag_status status = kernel->values ? describe_values(kernel) : AG__NO_MEMORY();
    if (status == AG_OK) status = place_values(emulator, kernel);
    if (status == AG_OK)
        *out = kernel;
    else
        ag__emulator_kernel_destroy(kernel);
    return status;
}

void ag__emulator_kernel_destroy(ag__emulator_kernel *kernel) {
    if (!kernel) return;
    ag__arena_free(&kernel->arena);
    free(kernel);
}
