/* Reverse-mode automatic differentiation, one call at a time. It knows no lane and no kernel.
 *
 * Each piece of the head goes backward as soon as its loss is known, so that the next piece can reuse the
 * logits' memory. The blocks follow, as far down as the first that has a trained parameter. */
#include "ir/attention.h"
#include "ir/gradient.h"
#include "lower/passes.h"
#include "lower/trace.h"

#include <stdlib.h>

typedef struct value_state {
    bool   requires_grad;
    bool   is_activation; /* it depends on the tokens */
    ag__id gradient;
} value_state;

/* One call, with values of the new function. */
typedef struct backward {
    ag__step_ir *step;
    uint32_t     call;
    ag__id       x, y, begin, end; /* its forward ops are those from begin up to end */
    value_state *states;           /* of those ops, then of x, then a dummy for all other values */
} backward;

static value_state *state_of(const backward *b, ag__id value) {
    if (value >= b->begin && value < b->end) return &b->states[value - b->begin];
    return &b->states[b->end - b->begin + (value != b->x)];
}

/* The trained parameter that an op reads in, or NULL. */
static const ag__param *trained_param(const ag__step_ir *step, const ag__op *op, const ag__op_info *info) {
    if (op->code != AG__OP_INPUT || info->binding.kind != AG__BIND_PARAM) return NULL;
    const ag__param *param = &step->graph->params.items[info->binding.index];
    return param->trainable ? param : NULL;
}

static const ag__param *trained_at(const backward *b, ag__id id) {
    return trained_param(b->step, ag__op_at(b->step->func, id), ag__info(b->step, id));
}

static void output_gradient(const backward *b, ag__id param, ag__id gradient) {
    ag__binding binding = ag__info(b->step, param)->binding;
    ag__id      copy    = ag__unary(b->step->func, AG__OP_COPY, gradient);
    binding.kind        = AG__BIND_GRADIENT;
    ag__tag(b->step, 0, (ag__op_info){.call = b->call, .phase = AG__WEIGHT_GRADIENT, .is_glue = true});
    ag__step_output(b->step, copy, binding);
}

/* The gradient of the stream before a block: what goes round it, plus what comes through it. */
static ag__id add_residual(const backward *b, ag__id around, ag__id through) {
    if (!around || !through) return around ? around : through;
    ag__op_info glue = {.call = b->call, .phase = AG__BACKWARD, .is_glue = true};
    return ag__tag(b->step, ag__add(b->step->func, around, through), glue);
}

/* ---- A derived backward pass ---- */

static void classify(const backward *b, bool wants_dx) {
    *state_of(b, b->x) = (value_state){.requires_grad = wants_dx, .is_activation = true};
    for (ag__id id = b->begin; id < b->end; id++) {
        const ag__op *op     = ag__op_at(b->step->func, id);
        value_state  *state  = state_of(b, id);
        state->requires_grad = trained_at(b, id);
        state->is_activation = op->code == AG__OP_GATHER;
        for (size_t i = 0; i < ag__n_differentiable_operands(op); i++) {
            state->requires_grad |= state_of(b, op->operands[i])->requires_grad;
            state->is_activation |= state_of(b, op->operands[i])->is_activation;
        }
    }
}

static void accumulate(const backward *b, ag__id value, ag__id share, ag__op_info info) {
    value_state *state = state_of(b, value);
    if (!state->requires_grad) return;
    state->gradient =
        ag__tag(b->step, state->gradient ? ag__add(b->step->func, state->gradient, share) : share, info);
}

/* Attention's three gradients come from one pass over the scores, so they are made together. For a
 * device that takes primitive ops only, a short sequence's rule has two parts, between which a kernel may
 * end. Legalization sees to the other forms. */
static void differentiate_attention(const backward *b, ag__id id, const ag__op *op, ag__id dy) {
    ag__op_info info = {
        .call = b->call, .phase = AG__BACKWARD, .primal = id, .attention_part = AG__ATTENTION_FIRST};
    ag__id shares[3];
    if (b->step->traits->primitives_only && !op->attrs.has_layout &&
        !ag__attention_is_blocked(b->step->func, op)) {
        ag__attention_half first =
            ag__attention_backward_first(b->step->func, op, (ag__attention_masks){0}, dy);
        shares[2]           = ag__tag(b->step, first.dv, info);
        info.attention_part = AG__ATTENTION_SECOND;
        ag__attention_backward_second(b->step->func, op, first, &shares[0], &shares[1]);
    } else {
        for (size_t i = 0; i < 3; i++)
            shares[i] = ag__gradient(b->step->func, op, id, i, dy);
    }
    ag__tag(b->step, 0, info);
    info.attention_part = AG__NOT_ATTENTION;
    for (size_t i = 0; i < 3; i++)
        accumulate(b, op->operands[i], shares[i], info);
}

static void differentiate(const backward *b, ag__id id, ag__id dy) {
    ag__op op = *ag__op_at(b->step->func, id);
    if (op.code == AG__OP_ATTENTION) {
        differentiate_attention(b, id, &op, dy);
        return;
    }
    for (size_t i = 0; i < ag__n_differentiable_operands(&op); i++) {
        const value_state *operand = state_of(b, op.operands[i]);
        if (!operand->requires_grad) continue;
        ag__op_info info = {b->call, operand->is_activation ? AG__BACKWARD : AG__WEIGHT_GRADIENT,
                            .primal = id};
        accumulate(b, op.operands[i], ag__gradient(b->step->func, &op, id, i, dy), info);
    }
}

static ag__id derive(backward *b, ag__id dy, ag__id around, bool wants_dx) {
    b->states = ag__step_allocated(b->step, calloc(b->end - b->begin + 2, sizeof *b->states));
    if (!b->states) return 0;
    classify(b, wants_dx);
    accumulate(b, b->y, dy, (ag__op_info){0});
    for (ag__id id = b->end; id-- > b->begin && ag__step_is_ok(b->step);)
        if (state_of(b, id)->gradient) differentiate(b, id, state_of(b, id)->gradient);
    ag__id dx = wants_dx ? add_residual(b, around, state_of(b, b->x)->gradient) : 0;
    for (ag__id id = b->begin; id < b->end; id++)
        if (trained_at(b, id) && state_of(b, id)->gradient) output_gradient(b, id, state_of(b, id)->gradient);
    free(b->states);
    return dx;
}

/* ---- A hand-written backward pass ---- */

static void output_written_gradients(const backward *b, ag__trace *trace) {
    const char *prefix = b->step->graph->nodes[b->step->calls.items[b->call].node].prefix;
    for (ag__id id = b->begin; id < b->end; id++) {
        const ag__param *param = trained_at(b, id);
        if (!param || ag__info(b->step, id)->binding.offset) continue; /* a later piece of a tall weight */
        ag__id gradient =
            ag__trace_output(trace, param->name + strlen(prefix), ag__shape4(1, param->rows, 1, param->cols),
                             (ag__op_info){.call = b->call, .phase = AG__WEIGHT_GRADIENT});
        output_gradient(b, id, gradient);
    }
}

static ag__id run_written(const backward *b, const ag__id *map, ag__id dy, ag__id around, bool wants_dx) {
    const ag__node_call *call   = &b->step->calls.items[b->call];
    ag__port            *inputs = ag__step_allocated(b->step, calloc(call->n_outputs + 2, sizeof *inputs));
    if (!inputs) return 0;
    size_t n_inputs    = 0;
    inputs[n_inputs++] = (ag__port){.name = "dy", .value = dy};
    if (b->x) inputs[n_inputs++] = (ag__port){.name = "x", .value = b->x};
    for (size_t i = 0; i < call->n_outputs; i++) {
        inputs[n_inputs]         = call->outputs[i];
        inputs[n_inputs++].value = map[call->outputs[i].value];
    }

    ag__op_info info = {.call = b->call, .phase = AG__BACKWARD};
    ag__trace   trace;
    ag__id      dx = 0;
    if (ag__trace_run(&trace, b->step, info, inputs, n_inputs)) {
        if (b->x) dx = ag__trace_output(&trace, "dx", ag__shape_of(b->step->func, b->x), info);
        output_written_gradients(b, &trace);
    }
    ag__trace_end(&trace);
    free(inputs);
    return wants_dx ? add_residual(b, around, dx) : 0;
}

/* A hand-written pass knows nothing of the adapters that ag_linear adds. */
static bool is_written(const backward *b) {
    for (ag__id id = b->begin; id < b->end; id++)
        if (trained_at(b, id) && trained_at(b, id)->is_adapter) return false;
    return b->step->calls.items[b->call].type->backward;
}

/* ---- The whole step ---- */

typedef struct call_range {
    ag__id begin, end;
    bool   trains; /* it has a trained parameter */
} call_range;

typedef struct autodiff {
    ag__step_ir *step;
    call_range  *ranges;
    ag__id      *map; /* from the values that the calls name to the new function's */
} autodiff;

/* Outputs the gradients of a call's parameters. Returns that of its input, plus `around`, if it is wanted. */
static ag__id go_backward(const autodiff *a, size_t index, ag__id dy, ag__id around, bool wants_dx) {
    const ag__node_call *call = &a->step->calls.items[index];
    if (!dy || !ag__step_is_ok(a->step)) return 0;
    backward b = {a->step, (uint32_t)index, a->map[call->x], a->map[call->y], .end = a->ranges[index].end};
    b.begin    = (ag__id)ag__min(b.end, ag__max(a->ranges[index].begin, b.x + 1));
    a->step->failed_node = call->node;
    return is_written(&b) ? run_written(&b, a->map, dy, around, wants_dx) : derive(&b, dy, around, wants_dx);
}

/* The first call on the stream that has a trained parameter; the first of the head's if there is none. */
static size_t first_trained(const autodiff *a) {
    size_t index = 0;
    while (a->step->calls.items[index].kind != AG__CALL_HEAD && !a->ranges[index].trains)
        index++;
    return index;
}

/* Goes back through a loss and the piece of the head before it. */
static ag__id go_back_from_loss(const autodiff *a, size_t loss) {
    const ag__node_call *call        = &a->step->calls.items[loss];
    bool                 is_weighted = a->step->plan->spec.is_weighted;
    size_t               n_scales    = is_weighted ? call->seq : 1;
    ag__op_info          glue        = {.call = (uint32_t)loss, .phase = AG__BACKWARD, .is_glue = true};
    ag__id               seed        = ag__step_input(
                             a->step, (ag__binding){AG__BIND_FEED, AG__LOSS_SCALE, is_weighted ? call->first_column : 0},
                             ag__shape4(1, 1, 1, n_scales), glue);
    ag__id dlogits = go_backward(a, loss, seed, 0, true);
    return go_backward(a, loss - 1, dlogits, 0, a->step->calls.items[first_trained(a)].kind != AG__CALL_HEAD);
}

static void go_back_through_stream(const autodiff *a, const ag__id *pieces, size_t n_pieces) {
    ag__step_ir *step = a->step;
    if (!ag__step_is_ok(step) || !pieces[0]) return;
    size_t      n_calls = step->calls.count, lowest = first_trained(a);
    ag__op_info glue     = {.call = (uint32_t)n_calls - 2, .phase = AG__BACKWARD, .is_glue = true};
    ag__id      gradient = ag__tag(step, ag__concat(step->func, pieces, n_pieces, 3), glue);
    for (size_t index = n_calls - 2 * n_pieces; index-- > lowest;)
        gradient =
            go_backward(a, index, gradient, step->calls.items[index].sum ? gradient : 0, index > lowest);
}

void ag__autodiff(ag__step_ir *step) {
    if (step->plan->spec.purpose != AG__TRAIN) return;
    call_range *ranges = ag__step_allocated(step, calloc(step->calls.count, sizeof *ranges));
    ag__id      pieces[AG__MAX_HEAD_PIECES] = {0};
    size_t      n_pieces                    = 0;
    ag__rewrite r;
    ag__id      id = ag__rewrite_begin(&r, step);
    autodiff    a  = {step, ranges, r.map};
    for (; id; id = ag__rewrite_next(&r, id)) {
        uint32_t    call  = r.old_infos[id].call;
        call_range *range = &ranges[call];
        range->end        = ag__rewrite_copy(&r, id) + 1;
        range->begin      = range->begin ? range->begin : range->end - 1;
        range->trains |= trained_param(step, ag__op_at(r.old, id), &r.old_infos[id]) != NULL;
        bool is_last = id + 1 == r.old->ops.count || r.old_infos[id + 1].call != call;
        if (is_last && step->calls.items[call].kind == AG__CALL_LOSS)
            pieces[n_pieces++] = go_back_from_loss(&a, call);
    }
    go_back_through_stream(&a, pieces, n_pieces);
    ag__rewrite_end(&r);
    free(ranges);
}
