/* Orders a function's ops, chooses where each value lives, and runs the result. */
#include "cpu/compiler.h"
#include "cpu/isa/matmul.h"

#include <stdlib.h>

enum { ALIGN_BYTES = 128 };

void ag__add_step(ag__compiler *c, ag__step_fn run, size_t n_tasks, const ag__view *views, size_t n_views,
                  const void *params, size_t params_bytes) {
    ag__view *own_views  = ag__arena_alloc(&c->kernel->arena, n_views, sizeof *views);
    void     *own_params = ag__arena_alloc(&c->kernel->arena, 1, params_bytes + 1);
    ag__step *step       = own_views && own_params && !c->failed ? AG__PUSH(&c->kernel->steps) : NULL;
    if (!step) {
        c->failed = true;
        return;
    }
    if (params_bytes) memcpy(own_params, params, params_bytes);
    *step       = (ag__step){run,
                             n_tasks,
                             memcpy(own_views, views, n_views * sizeof *views),
                             n_views,
                             .params  = own_params,
                             .op_name = ag__op_name(c->op_in_hand)};
    size_t time = c->kernel->steps.count - 1;
    if (time > 0 && step[-1].has_epilogue) time--; /* an epilogue runs with its matmul */
    for (size_t i = 0; i < n_views; i++) {
        if (views[i].home != AG__IN_TEMPORARY) continue;
        ag__temporary *temporary = &c->temporaries.items[views[i].index];
        temporary->last_step     = time;
        temporary->first_step    = ag__min(temporary->first_step, temporary->last_step);
    }
}

ag__view ag__temporary_view(ag__compiler *c, ag__shape shape, ag__dtype dtype) {
    ag__view view            = ag__view_dense(shape, dtype);
    view.home                = AG__IN_TEMPORARY;
    view.index               = c->temporaries.count;
    ag__temporary *temporary = AG__PUSH(&c->temporaries);
    if (temporary)
        *temporary = (ag__temporary){
            .size_bytes = ag__round_up(ag__shape_size(&shape) * ag__dtype_bytes(dtype), ALIGN_BYTES),
            .first_step = SIZE_MAX};
    else
        c->failed = true;
    return view;
}

static ag__view copy_of(ag__compiler *c, ag__view view, ag__dtype dtype) {
    ag__view copy = ag__temporary_view(c, view.shape, dtype);
    ag__copy(c, copy, view);
    return copy;
}

ag__view ag__as_rows(ag__compiler *c, ag__view view) {
    if (ag__shape_width(&view.shape) == 1 || view.stride[view.shape.rank - 1] == 1) return view;
    return copy_of(c, view, view.dtype);
}

ag__view ag__as_type(ag__compiler *c, ag__view view, ag__dtype dtype) {
    return view.dtype == dtype ? view : copy_of(c, view, dtype);
}

ag__view ag__as_floats(ag__compiler *c, ag__view view) {
    return view.dtype == AG__F32 && ag__view_is_dense(&view) ? view : copy_of(c, view, AG__F32);
}

ag__view ag__as_shape(ag__compiler *c, ag__view view, ag__shape shape) {
    if (ag__view_reshape(&view, &shape)) return view;
    view = copy_of(c, view, view.dtype);
    ag__view_reshape(&view, &shape);
    return view;
}

static ag__view port_view(const ag__compiler *c, const ag__port *port, size_t index) {
    ag__shape shape = ag__shape_of(c->func, port->value), padded = shape;
    if (shape.rank) padded.dim[shape.rank - 1] = port->pitch;
    ag__view view = ag__view_dense(padded, port->dtype);
    view.shape    = shape;
    view.home     = AG__IN_PORT;
    view.index    = index;
    view.format   = port->format;
    return view;
}

static ag__view output_view(const ag__compiler *c, size_t index) {
    return port_view(c, &c->func->outputs.items[index], c->func->inputs.count + index);
}

ag__view ag__place(ag__compiler *c, ag__id id, ag__layout layout) {
    /* A single row or column is a statistic or one token: fp32 costs little there. */
    ag__shape shape   = ag__shape_of(c->func, id);
    bool      is_thin = ag__shape_width(&shape) == 1 || ag__shape_rows(&shape) == 1;
    ag__dtype dtype   = c->mode == AG__CPU_BF16 && layout == AG__ANY_ROWS && !is_thin ? AG__BF16 : AG__F32;
    for (size_t i = 0; i < c->func->outputs.count; i++) {
        if (c->func->outputs.items[i].value != id) continue;
        ag__view view       = output_view(c, i);
        bool     is_precise = view.dtype == AG__F32 || view.dtype == dtype;
        if (!is_precise && (layout != AG__ANY_ROWS || c->values[id].n_uses > 1)) continue;
        if (layout != AG__DENSE_FLOATS || ag__view_is_dense(&view)) return c->values[id].view = view;
    }
    return c->values[id].view = ag__temporary_view(c, shape, dtype);
}

ag__id ag__sibling(const ag__compiler *c, const ag__op *op, ag__opcode code) {
    for (ag__id id = 1; id < c->func->ops.count; id++) {
        const ag__op    *other = ag__op_at(c->func, id);
        const ag__value *value = &c->values[id];
        if (other->code == code && value->n_uses && !value->view.home &&
            memcmp(other->operands, op->operands, op->n_operands * sizeof op->operands[0]) == 0 &&
            ag__attrs_equal(&other->attrs, &op->attrs))
            return id;
    }
    return 0;
}

ag__view ag__addend(ag__compiler *c, ag__id result) {
    const ag__op *op = ag__op_at(c->func, result);
    if (op->code != AG__OP_ADD) return (ag__view){0};
    return ag__as_rows(c, ag__need(c, op->operands[op->operands[0] == c->values[result].fused_operand]));
}

/* With short runs of each row, the hardware prefetches much of the other threads' columns. Sharing out rows
 * avoids that, and lets a fast thread take over a slow one's work, but has every thread fetch all of an
 * input. */
size_t ag__column_parts(const ag__compiler *c, size_t n_cols) {
    enum { LEAST_COLUMNS = 512 };
    return n_cols >= LEAST_COLUMNS * c->cpu->n_threads ? c->cpu->n_threads : 1;
}

const ag__gemm_isa *ag__gemm_of(const ag__compiler *c) {
    const ag__isa *isa = c->cpu->isa;
    return c->mode == AG__CPU_BF16 && isa->gemm_bf16 ? isa->gemm_bf16 : isa->gemm_f32;
}

/* ---- Ops that need no routine of their own ---- */

static void lower_constant(ag__compiler *c, const ag__op *op, ag__id id) {
    ag__view view = ag__view_dense(op->shape, op->data_dtype);
    view.constant = op->data;
    view.format   = op->data_format;
    if (!op->data) {
        float *number = ag__arena_alloc(&c->kernel->arena, 1, sizeof *number);
        if (number) *number = (float)op->attrs.number;
        c->failed |= !number;
        view = (ag__view){.shape = op->shape, .dtype = AG__F32, .constant = (const char *)number};
    }
    view.home          = AG__IN_CONSTANT;
    c->values[id].view = ag__widen_int8(c, view);
}

static void lower_view(ag__compiler *c, const ag__op *op, ag__id id) {
    ag__view x         = ag__need(c, op->operands[0]);
    c->values[id].view = op->code == AG__OP_RESHAPE     ? ag__as_shape(c, x, op->shape)
                         : op->code == AG__OP_TRANSPOSE ? ag__view_transpose(x, op->attrs.index)
                                                        : ag__view_slice(x, op->attrs.index, &op->shape);
}

static void lower_concat(ag__compiler *c, const ag__op *op, ag__id id) {
    for (size_t i = 0; i < op->n_operands; i++)
        ag__need(c, op->operands[i]);
    ag__view whole               = ag__place(c, id, AG__ANY_ROWS);
    size_t   begin[AG__MAX_RANK] = {0};
    for (size_t i = 0; i < op->n_operands; i++) {
        ag__view part = ag__need(c, op->operands[i]);
        ag__copy(c, ag__view_slice(whole, begin, &part.shape), part);
        begin[op->attrs.axis] += part.shape.dim[op->attrs.axis];
    }
}

typedef void (*lower_fn)(ag__compiler *c, const ag__op *op, ag__id result);

static lower_fn lowering_of(ag__opcode code) {
    switch (code) {
    case AG__OP_CONST: return lower_constant;
    case AG__OP_RESHAPE:
    case AG__OP_TRANSPOSE:
    case AG__OP_SLICE: return lower_view;
    case AG__OP_CONCAT: return lower_concat;
    case AG__OP_REDUCE_SUM:
    case AG__OP_REDUCE_MEAN:
    case AG__OP_REDUCE_MAX:
    case AG__OP_SOFTMAX:
    case AG__OP_PEAK: return ag__lower_reduction;
    case AG__OP_MATMUL:
    case AG__OP_CONV:
    case AG__OP_LINEAR:
    case AG__OP_LINEAR_DX:
    case AG__OP_LINEAR_DW: return ag__lower_matmul;
    case AG__OP_RMS_NORM:
    case AG__OP_RMS_NORM_DX:
    case AG__OP_RMS_NORM_DGAIN: return ag__lower_norm;
    case AG__OP_ROUND_TO_INT8: return ag__lower_round_to_int8;
    case AG__OP_ROPE: return ag__lower_rope;
    case AG__OP_ATTENTION:
    case AG__OP_ATTENTION_DQ:
    case AG__OP_ATTENTION_DK:
    case AG__OP_ATTENTION_DV:
    case AG__OP_CACHED_ATTENTION: return ag__lower_attention;
    case AG__OP_GATHER_COLUMNS:
    case AG__OP_SCATTER_COLUMNS:
    case AG__OP_CACHE_WRITE:
    case AG__OP_ATTENTION_MASK: return ag__lower_column_op;
    case AG__OP_DEQUANTIZE: return ag__lower_dequantize;
    default: return ag__lower_token_op;
    }
}

ag__view ag__need(ag__compiler *c, ag__id id) {
    const ag__value *value = &c->values[id];
    if (value->view.home) return value->view;
    const ag__op *op    = ag__op_at(c->func, value->fused_operand ? value->fused_operand : id);
    ag__opcode    outer = c->op_in_hand;
    c->op_in_hand       = op->code;
    if (ag__op_is(op->code, AG__ELEMENTWISE))
        ag__lower_elementwise(c, id);
    else
        lowering_of(op->code)(c, op, id);
    c->op_in_hand = outer;
    return value->view;
}

/* ---- The whole function ---- */

/* An add after a matmul, or after the backward pass of a norm, is fused into it. A gradient that is
 * only copied out is written, or accumulated, straight into its port. */
static bool can_fuse(const ag__compiler *c, const ag__op *op, ag__id operand) {
    const ag__op *inner = ag__op_at(c->func, operand);
    if (c->values[operand].n_uses != 1) return false;
    for (size_t i = 0; i < op->n_operands; i++)
        if (!ag__shape_equal(&ag__op_at(c->func, op->operands[i])->shape, &op->shape)) return false;
    bool is_matmul = lowering_of(inner->code) == ag__lower_matmul && inner->code != AG__OP_CONV;
    if (op->code == AG__OP_ADD) return is_matmul || inner->code == AG__OP_RMS_NORM_DX;
    return op->code == AG__OP_COPY && (is_matmul || inner->code == AG__OP_SCATTER);
}

/* The larger of two products goes last: it has the arithmetic to hide the result's way to memory, and an
 * epilogue's. LoRA's thin one does not. */
static bool is_better_fused(const ag__func *func, ag__id id, ag__id other) {
    if (!other) return true;
    double flops       = ag__op_flops(func, ag__op_at(func, id)),
           other_flops = ag__op_flops(func, ag__op_at(func, other));
    return flops != other_flops ? flops > other_flops : id > other;
}

static void analyse(ag__compiler *c) {
    const ag__func *func = c->func;
    for (size_t i = 0; i < func->inputs.count; i++)
        c->values[func->inputs.items[i].value].view =
            ag__widen_int8(c, port_view(c, &func->inputs.items[i], i));
    for (size_t i = 0; i < func->outputs.count; i++)
        c->values[func->outputs.items[i].value].n_uses++;
    for (size_t id = func->ops.count; id-- > 1;)
        for (size_t i = 0; c->values[id].n_uses && i < func->ops.items[id].n_operands; i++)
            c->values[func->ops.items[id].operands[i]].n_uses++;
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op    = ag__op_at(func, id);
        ag__value    *value = &c->values[id];
        for (size_t i = 0; value->n_uses && i < op->n_operands; i++)
            if (can_fuse(c, op, op->operands[i]) &&
                is_better_fused(func, op->operands[i], value->fused_operand))
                value->fused_operand = op->operands[i];
        if (value->fused_operand) c->values[value->fused_operand].is_fused = true;
    }
}

/* Element-wise ops wait until something needs them, so that as many as possible share a pass. A gain's
 * gradient waits for the pass that gives its norm's. A copy does not wait: a later one may add to it. */
static void lower(ag__compiler *c) {
    const ag__func *func = c->func;
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__value *value = &c->values[id];
        ag__opcode       code  = ag__op_at(func, id)->code;
        bool             waits =
            (ag__op_is(code, AG__ELEMENTWISE) && !value->fused_operand) || code == AG__OP_RMS_NORM_DGAIN;
        if (value->n_uses && !value->is_fused && (!waits || code == AG__OP_COPY)) ag__need(c, id);
    }
    for (size_t i = 0; i < func->outputs.count; i++) {
        ag__id   id   = func->outputs.items[i].value;
        ag__view view = ag__need(c, id), port = output_view(c, i);
        if (view.home != AG__IN_PORT || view.index != port.index) ag__copy(c, port, view);
    }
}

/* Each temporary takes the lowest place that no other holds during its life. Returns the room needed. */
static size_t place_temporaries(ag__compiler *c) {
    size_t total_bytes = 0;
    for (size_t i = 0; i < c->temporaries.count; i++) {
        ag__temporary *new = &c->temporaries.items[i];
        for (size_t j = 0; j < i;) {
            const ag__temporary *old = &c->temporaries.items[j++];
            if (old->last_step < new->first_step || new->last_step < old->first_step) continue;
            size_t old_end = old->offset_bytes + old->size_bytes;
            if (old_end <= new->offset_bytes || new->offset_bytes + new->size_bytes <= old->offset_bytes)
                continue;
            new->offset_bytes = old_end;
            j                 = 0;
        }
        total_bytes = ag__max(total_bytes, new->offset_bytes + new->size_bytes);
    }
    for (size_t s = 0; s < c->kernel->steps.count; s++)
        for (size_t i = 0; i < c->kernel->steps.items[s].n_views; i++) {
            ag__view *view = &c->kernel->steps.items[s].views[i];
            if (view->home == AG__IN_TEMPORARY)
                view->offset_bytes += c->temporaries.items[view->index].offset_bytes;
        }
    return total_bytes;
}

static bool reserve_memory(ag__compiler *c) {
    ag__cpu *cpu = c->cpu;
    return ag__scratch_reserve(&cpu->temporaries, place_temporaries(c)) &&
           ag__scratch_reserve(&cpu->workspaces,
                               ag__round_up(c->workspace_bytes, ALIGN_BYTES) * cpu->n_threads) &&
           ag__scratch_reserve(&cpu->panels, ag__round_up(c->panel_bytes, ALIGN_BYTES) * cpu->n_threads);
}

ag_status ag__cpu_compile(ag__cpu *cpu, const ag__func *func, ag__cpu_mode mode, ag__cpu_kernel **out) {
    *out = NULL;
    AG__TRY(ag__func_status(func));
    ag__compiler c = {.cpu = cpu, .func = func, .mode = mode, .op_in_hand = AG__OP_COPY};
    c.kernel       = calloc(1, sizeof *c.kernel);
    c.values       = calloc(func->ops.count, sizeof *c.values);
    if (c.kernel && c.values) {
        *c.kernel =
            (ag__cpu_kernel){.cpu = cpu, .n_inputs = func->inputs.count, .n_outputs = func->outputs.count};
        analyse(&c);
        lower(&c);
        if (!c.failed && reserve_memory(&c)) *out = c.kernel;
    }
    free(c.values);
    free(c.temporaries.items);
    if (*out) return AG_OK;
    ag__cpu_kernel_destroy(c.kernel);
    return AG__FAIL(AG_ERR_MEMORY, "%s: out of memory", func->name);
}

void ag__cpu_kernel_destroy(ag__cpu_kernel *kernel) {
    if (!kernel) return;
    free(kernel->steps.items);
    free(kernel->squares.items);
    ag__arena_free(&kernel->arena);
    free(kernel);
}

size_t ag__cpu_kernel_ports(const ag__cpu_kernel *kernel) {
    return kernel->n_inputs + kernel->n_outputs;
}

typedef struct running_step {
    ag__job     job;
    ag__step_fn run;
} running_step;

static void run_task(const void *context, size_t task, size_t thread) {
    const running_step *step = context;
    step->run(&step->job, task, thread);
}

void ag__cpu_run(const ag__cpu_kernel *kernel, void *const *ports, const bool *accumulate) {
    ag__cpu *cpu = kernel->cpu;
    cpu->n_runs++;
    ag__clear_squares(kernel);
    for (size_t i = 0; i < kernel->steps.count; i++) {
        const ag__step *step    = &kernel->steps.items[i];
        running_step    running = {
               {cpu, cpu->isa, step->params, step->views, ports, accumulate, kernel->n_inputs, NULL}, step->run};
        ag__job epilogue = running.job;
        if (step->has_epilogue) {
            epilogue.params      = kernel->steps.items[++i].params;
            epilogue.views       = kernel->steps.items[i].views;
            running.job.epilogue = &epilogue;
        }
        cpu->running_op = step->op_name;
        ag__pool_run(cpu->pool, step->n_tasks, run_task, &running);
    }
    cpu->running_op = NULL;
}
