/* Finds the op that is behind a numerical fault. The node's forward and backward ops are run one at a time on
 * the CPU, twice: in fp32, and with every result rounded to the precision in question. */
#include "diagnose/node_check.h"

#include "base/random.h"
#include "cpu/kernel.h"
#include "graph/builder.h"
#include "ir/gradient.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct value {
    float *exact, *rounded;
    double error;  /* relative, in the L2 norm */
    ag__id primal; /* the forward op whose gradient rule gave this one, or 0 */
    bool   is_ids; /* it holds int32 */
} value;

typedef struct op_run {
    const ag__node_check *check;
    ag__dtype             precision;
    ag_builder            builder;
    ag__id                x, dy;
    AG__LIST(value) values; /* by op */
} op_run;

/* ---- The ops ---- */

static void mark_new_ops(op_run *run, ag__id primal) {
    ag__func *func = run->builder.func;
    while (run->values.count < func->ops.count && func->status == AG_OK) {
        value *made = AG__PUSH(&run->values);
        if (made) made->primal = primal;
        if (!made) ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    }
}

static void add_backward_ops(op_run *run, ag__id y) {
    ag__func *func      = run->builder.func;
    ag__id   *gradients = ag__arena_alloc(&func->arena, func->ops.count, sizeof *gradients);
    if (!gradients) ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    if (!gradients) return;
    gradients[y] = run->dy = ag__input(func, "dy", ag__shape_of(func, y), AG__F32);
    mark_new_ops(run, 0);
    for (ag__id id = y; id > 0; id--) {
        ag__op op = *ag__op_at(func, id);
        for (size_t i = 0; gradients[id] && i < ag__n_differentiable_operands(&op); i++) {
            if (ag__op_at(func, op.operands[i])->code == AG__OP_CONST) continue;
            ag__id part = ag__gradient(func, &op, id, i, gradients[id]), *sum = &gradients[op.operands[i]];
            *sum = *sum ? ag__add(func, *sum, part) : part;
        }
        mark_new_ops(run, id);
    }
}

static ag_status trace(op_run *run) {
    ag__graph      *graph = run->check->exact.model->graph;
    const ag__node *node  = &graph->nodes[run->check->node];
    ag_builder     *b     = &run->builder;
    *b                    = (ag_builder){.user  = node->type.user,
                                         .graph = graph,
                                         .node  = node,
                                         .batch = run->check->options.batch,
                                         .seq   = run->check->options.seq};
    AG__TRY(ag__func_create("", &b->func));
    if (node->layer != AG_EMBEDDING)
        run->x = ag__input(b->func, "x", ag__shape4(1, graph->hidden_size, 1, run->check->n_tokens), AG__F32);
    node->type.forward(b);
    const ag__port *y = ag__find_port(&b->func->outputs, node->layer == AG_HEAD ? "logits" : "y");
    if (y && !node->type.backward) add_backward_ops(run, y->value);
    mark_new_ops(run, 0);
    return ag__func_status(b->func);
}

/* ---- Their inputs ---- */

/* The input is the first table's rows, as in the check itself, if that table is an embedding. */
static void fill_activation(const op_run *run, ag__id id, float *data, size_t count) {
    const ag__graph *graph = run->builder.graph;
    const ag__param *table = graph->params.items;
    size_t           n     = run->check->n_tokens;
    uint64_t         state = id;
    bool is_embedded = id == run->x && table->rows >= graph->vocab_size && table->cols == graph->hidden_size;
    for (size_t i = 0; i < count; i++)
        data[i] = is_embedded
                      ? ((const float *)table->data)[(size_t)run->check->tokens[i % n] * table->cols + i / n]
                      : (float)ag__random_normal(&state);
}

/* False for a feed that this file cannot fill. */
static bool fill_leaf(const op_run *run, ag__binding binding, value *leaf, size_t count) {
    const ag__graph *graph = run->builder.graph;
    size_t           n = run->check->n_tokens, seq = run->check->options.seq;
    if (binding.kind == AG__BIND_PARAM) {
        memcpy(leaf->exact, (const float *)graph->params.items[binding.index].data + binding.offset,
               count * sizeof(float));
        return true;
    }
    bool is_table = binding.index == AG__COSINES || binding.index == AG__SINES;
    leaf->is_ids  = binding.index == AG__TOKENS || binding.index == AG__POSITIONS;
    if (binding.kind != AG__BIND_FEED || !(is_table || leaf->is_ids)) return false;
    for (size_t i = 0; i < count; i++) {
        int32_t id = binding.index == AG__TOKENS ? run->check->tokens[i % n] : (int32_t)(i % seq);
        if (leaf->is_ids) memcpy(&leaf->exact[i], &id, sizeof id);
        float angle = is_table ? (float)id * graph->rope_rows.items[(binding.offset + i) / n].frequency : 0;
        if (is_table) leaf->exact[i] = binding.index == AG__COSINES ? cosf(angle) : sinf(angle);
    }
    return true;
}

static ag_status fill_input(const op_run *run, ag__id id, size_t count) {
    value *input = &run->values.items[id];
    if (id == run->x || id == run->dy) fill_activation(run, id, input->exact, count);
    for (size_t i = 0; i < run->builder.leaves.count; i++)
        if (run->builder.leaves.items[i].value == id &&
            !fill_leaf(run, run->builder.leaves.items[i].binding, input, count))
            return AG_ERR_UNSUPPORTED;
    memcpy(input->rounded, input->exact, count * sizeof(float));
    return AG_OK;
}

/* ---- Running them ---- */

static ag_status run_op(const op_run *run, ag__id id) {
    ag__op          op = *ag__op_at(run->builder.func, id);
    ag__func       *func;
    ag__cpu_kernel *kernel;
    void           *exact[AG__MAX_OPERANDS + 1], *rounded[AG__MAX_OPERANDS + 1];
    AG__TRY(ag__func_create("", &func));
    for (size_t i = 0; i <= op.n_operands; i++) {
        ag__id       source = i < op.n_operands ? op.operands[i] : id;
        const value *port   = &run->values.items[source];
        exact[i] = port->exact, rounded[i] = port->rounded;
        if (i < op.n_operands)
            op.operands[i] = ag__input(func, "", ag__shape_of(run->builder.func, source),
                                       port->is_ids ? AG__I32 : AG__F32);
    }
    ag__output(func, "", ag__emit(func, op), AG__F32);
    ag_status status = ag__cpu_compile(run->check->exact_device->host, func, AG__CPU_EXACT, &kernel);
    if (status == AG_OK) {
        ag__cpu_run(kernel, exact, NULL);
        ag__cpu_run(kernel, rounded, NULL);
    }
    ag__cpu_kernel_destroy(kernel);
    ag__func_destroy(func);
    return status;
}

/* The error is NaN or infinite if either run is not finite. */
static ag_status evaluate(const op_run *run, ag__id id) {
    ag__func *func  = run->builder.func;
    value    *v     = &run->values.items[id];
    size_t    count = ag__shape_size(&ag__op_at(func, id)->shape);
    v->exact        = ag__arena_alloc(&func->arena, 2 * count, sizeof(float));
    if (!v->exact) return AG__NO_MEMORY();
    v->rounded = v->exact + count;
    AG__TRY(ag__op_at(func, id)->code == AG__OP_INPUT ? fill_input(run, id, count) : run_op(run, id));
    if (v->is_ids || ag__op_at(func, id)->code == AG__OP_CONST) return AG_OK;

    double missed = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t stored;
        ag__dtype_set(&stored, run->precision, 0, v->rounded[i]);
        v->rounded[i] = ag__dtype_get(&stored, run->precision, 0);
        missed += pow((double)v->rounded[i] - v->exact[i], 2);
        squares += (double)v->exact[i] * v->exact[i];
    }
    v->error = missed == 0 ? 0 : sqrt(missed / fmax(squares, 1e-60));
    return AG_OK;
}

static void describe(const op_run *run, ag__id id, const char *verdict, char *text, size_t size_bytes) {
    ag__id        primal = run->values.items[id].primal;
    const ag__op *op     = ag__op_at(run->builder.func, primal ? primal : id);
    snprintf(text, size_bytes, "%s%s%s%s(%s) %s", primal ? "the gradient of " : "", ag__op_name(op->code),
             op->name ? " " : "", op->name ? op->name : "", ag__shape_text(&op->shape).text, verdict);
}

static ag_status find(op_run *run, bool *is_finite, char *text, size_t size_bytes) {
    AG__TRY(trace(run));
    double largest_rise = 0;
    for (ag__id id = 1; id < run->values.count; id++) {
        AG__TRY(evaluate(run, id));
        const ag__op *op    = ag__op_at(run->builder.func, id);
        double        error = run->values.items[id].error, before = 0;
        if (!isfinite(error)) {
            *is_finite = false;
            describe(run, id, "is the first value that is not finite", text, size_bytes);
            return AG_OK;
        }
        for (size_t i = 0; i < op->n_operands; i++)
            before = fmax(before, run->values.items[op->operands[i]].error);
        /* After the first gross error, later ones only follow from it. */
        if (op->n_operands == 0 || error - before <= largest_rise || largest_rise > 0.05) continue;
        char verdict[96];
        largest_rise = error - before;
        snprintf(verdict, sizeof verdict, "loses the most: the error goes from %.2g%% to %.2g%% there",
                 100 * before, 100 * error);
        describe(run, id, verdict, text, size_bytes);
    }
    return AG_OK;
}

void ag__check_name_op(const ag__node_check *check, const ag_device *device) {
    char   fault[AG__MESSAGE_BYTES], text[512] = "";
    op_run run       = {check, .precision = device->traits.precision};
    bool   is_finite = true;
    snprintf(fault, sizeof fault, "%s", ag_last_error());
    if (find(&run, &is_finite, text, sizeof text) != AG_OK) text[0] = '\0';
    /* The device sees overflows inside an op's ANE form, and in a hand-written backward pass. */
    if (is_finite && device->overflow[0])
        snprintf(text, sizeof text, "the first overflow is in %s", device->overflow);
    ag__set_error("%s%s%s", fault, text[0] ? "; " : "", text);
    ag__func_destroy(run.builder.func);
    free(run.builder.leaves.items);
    free(run.values.items);
}

bool ag__check_has_corners(const ag__node_check *check) {
    op_run run         = {.check = check};
    bool   has_corners = false;
    for (ag__id id = 1, end = trace(&run) == AG_OK ? (ag__id)run.values.count : 0; id < end; id++) {
        ag__opcode code = ag__op_at(run.builder.func, id)->code;
        has_corners |= ag__op_is(code, AG__NO_ANE_FORM) && code != AG__OP_EXP && code != AG__OP_LOG;
    }
    ag__func_destroy(run.builder.func);
    free(run.builder.leaves.items);
    free(run.values.items);
    return has_corners;
}
