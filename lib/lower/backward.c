/* A node's backward pass. One sweep carries the gradient to the node's input, through its backward
 * kernels. A second gives the parameters theirs, in a kernel that nothing waits for. Whatever forward
 * value these read becomes a tap when the function is cut. */
#include "ir/attention.h"
#include "ir/gradient.h"
#include "lower/lowering.h"

#include <stdlib.h>

typedef struct value_state {
    bool     varies;        /* with the input or with a trained parameter */
    bool     is_activation; /* depends on the tokens */
    ag__id   gradient;
    ag__id   remade; /* its twin in the kernel `remade_in` */
    uint32_t remade_in;
} value_state;

typedef struct sweep {
    ag__lowering   *l;
    const ag__span *span;
    value_state    *states; /* the span's ops, then its input, then a dummy for all other values */
    uint32_t        device_label;
} sweep;

static value_state *state_of(const sweep *s, ag__id value) {
    size_t count = s->span->end - s->span->begin;
    if (value >= s->span->begin && value < s->span->end) return &s->states[value - s->span->begin];
    return &s->states[value == s->span->x ? count : count + 1];
}

static const ag__param *trained_param(const ag__lowering *l, ag__binding site) {
    const ag__param *param = site.kind == AG__BIND_PARAM ? &l->graph->params.items[site.index] : NULL;
    return param && param->trainable ? param : NULL;
}

/* The span's next source that is a trained parameter, or NULL. */
static const ag__terminal *next_trained(const ag__lowering *l, const ag__span *span, size_t *index) {
    for (; *index < l->sources.count && l->sources.items[*index].value < span->end; ++*index)
        if (trained_param(l, l->sources.items[*index].site)) return &l->sources.items[(*index)++];
    return NULL;
}

/* Returns whether the span has attention. */
static bool classify(const sweep *s, bool wants_dx) {
    bool has_attention       = false;
    *state_of(s, s->span->x) = (value_state){.varies = wants_dx, .is_activation = true};
    const ag__terminal *source;
    for (size_t i = s->span->first_source; (source = next_trained(s->l, s->span, &i));)
        state_of(s, source->value)->varies = true;
    for (ag__id id = s->span->begin; id < s->span->end; id++) {
        const ag__op *op     = ag__op_at(s->l->whole, id);
        value_state  *state  = state_of(s, id);
        state->is_activation = op->code == AG__OP_GATHER;
        has_attention |= op->code == AG__OP_ATTENTION;
        for (size_t i = 0; i < op->n_operands; i++) {
            state->varies |= state_of(s, op->operands[i])->varies;
            state->is_activation |= state_of(s, op->operands[i])->is_activation;
        }
    }
    return has_attention;
}

/* ---- Taps ---- */

static bool is_projection(const ag__func *func, ag__id value) {
    const ag__op *op = ag__op_at(func, value);
    if (op->code != AG__OP_ADD) return op->code == AG__OP_LINEAR;
    ag__opcode added = ag__op_at(func, op->operands[1])->code;
    return (added == AG__OP_INPUT || added == AG__OP_LINEAR) && is_projection(func, op->operands[0]);
}

/* Element-wise values and views are made again in the backward kernel, which is cheaper than a tap. A
 * projection with its bias and adapter is one tap, where its parts would be several. */
static ag__id remade(const sweep *s, ag__id value) {
    ag__func    *whole = s->l->whole;
    ag__op       op    = *ag__op_at(whole, value);
    value_state *state = state_of(s, value);
    if (value < s->span->begin || !ag__op_is(op.code, AG__ELEMENTWISE | AG__VIEW) ||
        ag__lane_of(s->l, value) != AG__LANE_DEVICE || is_projection(whole, value))
        return value;
    if (state->remade_in == whole->label) return state->remade;
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = remade(s, op.operands[i]);
    state->remade_in     = whole->label;
    return state->remade = ag__emit(whole, op);
}

static ag__op with_remade_operands(const sweep *s, ag__id value) {
    ag__op op = *ag__op_at(s->l->whole, value);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = remade(s, op.operands[i]);
    return op;
}

/* ---- The sweeps ---- */

static void add_gradient(const sweep *s, ag__id value, ag__id share) {
    value_state *state = state_of(s, value);
    if (state->varies)
        state->gradient = state->gradient ? ag__add(s->l->whole, state->gradient, share) : share;
}

static void begin_device_kernel(sweep *s, const char *name) {
    ag__begin_kernel(s->l, AG__LANE_DEVICE, name);
    s->device_label = s->l->whole->label;
}

/* The backward pass of the stream's norm is the host's even where the forward pass is fused. */
static bool is_hosts(const sweep *s, ag__id value) {
    const ag__op *op = ag__op_at(s->l->whole, value);
    return ag__lane_of(s->l, value) == AG__LANE_HOST ||
           (op->code == AG__OP_RMS_NORM && op->operands[0] == s->span->x);
}

static void host_gradients(const sweep *s, ag__id value, ag__id dy) {
    ag__op op = *ag__op_at(s->l->whole, value);
    ag__begin_kernel(s->l, AG__LANE_HOST, op.shape.dim[1] > AG__ANE_MAX_EXTENT ? "loss" : "norm_backward");
    ag__watch_value(s->l, dy, true);
    for (size_t i = 0; i < op.n_operands; i++)
        if (state_of(s, op.operands[i])->varies)
            add_gradient(s, op.operands[i], ag__gradient(s->l->whole, &op, value, i, dy));
}

/* The cut that gives kSdpaBwd1, kSdpaBwd2 and the node's last kernel. */
static void attention_gradients(sweep *s, ag__id value, ag__id dy) {
    ag__func *whole = s->l->whole;
    ag__op    op    = with_remade_operands(s, value);
    ag__id    shares[3];
    if (s->l->traits->primitives_only) {
        ag__attention_half first = ag__attention_backward_first(whole, &op, dy);
        begin_device_kernel(s, "kSdpaBwd2");
        op = with_remade_operands(s, value);
        ag__attention_backward_second(whole, &op, first, &shares[0], &shares[1]);
        shares[2] = first.dv;
    } else {
        for (size_t i = 0; i < 3; i++)
            shares[i] = ag__gradient(whole, &op, value, i, dy);
    }
    begin_device_kernel(s, s->l->graph->nodes[s->span->node].type.backward_kernel);
    for (size_t i = 0; i < 3; i++)
        add_gradient(s, ag__op_at(whole, value)->operands[i], shares[i]);
}

static void sweep_activations(sweep *s) {
    ag__func *whole = s->l->whole;
    for (ag__id id = s->span->end; id-- > s->span->begin && whole->status == AG_OK;) {
        ag__op op    = *ag__op_at(whole, id);
        ag__id dy    = state_of(s, id)->gradient;
        whole->label = s->device_label;
        if (!dy || !state_of(s, id)->is_activation) continue;
        if (is_hosts(s, id)) {
            host_gradients(s, id, dy);
        } else if (op.code == AG__OP_ATTENTION) {
            attention_gradients(s, id, dy);
        } else {
            ag__op twin = with_remade_operands(s, id);
            for (size_t i = 0; i < op.n_operands; i++)
                if (state_of(s, op.operands[i])->varies && state_of(s, op.operands[i])->is_activation)
                    add_gradient(s, op.operands[i], ag__gradient(whole, &twin, remade(s, id), i, dy));
        }
    }
}

static void sweep_parameters(const sweep *s) {
    for (ag__id id = s->span->end; id-- > s->span->begin;) {
        ag__op             op    = *ag__op_at(s->l->whole, id);
        const value_state *state = state_of(s, id);
        if (!state->gradient || (state->is_activation && (is_hosts(s, id) || op.code == AG__OP_ATTENTION)))
            continue;
        for (size_t i = 0; i < op.n_operands; i++)
            if (state_of(s, op.operands[i])->varies && !state_of(s, op.operands[i])->is_activation)
                add_gradient(s, op.operands[i], ag__gradient(s->l->whole, &op, id, i, state->gradient));
    }
}

/* Where the device's lane cannot add to fp32 memory, the host does. */
static void sink_gradient(ag__lowering *l, ag__binding param, ag__id gradient) {
    ag__lane lane = ag__lane_of(l, gradient);
    if (lane == AG__LANE_HOST || lane == AG__LANE_DEVICE || ag__op_at(l->whole, gradient)->n_operands == 0)
        ag__begin_kernel(l, AG__LANE_HOST, "norm_backward");
    else
        l->whole->label = ag__op_at(l->whole, gradient)->label;
    ag__op copy = {.code = AG__OP_COPY, .n_operands = 1, .operands = {gradient}};
    ag__sink(l, (ag__binding){AG__BIND_GRADIENT, param.index, param.offset}, ag__emit(l->whole, copy));
}

static ag__id carry(ag__lowering *l, ag__id carried, ag__id dx) {
    ag__begin_kernel(l, AG__LANE_HOST, "norm_backward");
    ag__watch_value(l, dx, true);
    return carried && dx ? ag__add(l->whole, carried, dx) : carried ? carried : dx;
}

static ag__id derive(ag__lowering *l, const ag__span *span, ag__id dy, ag__id carried, bool wants_dx) {
    sweep s = {.l = l, .span = span, .states = calloc(span->end - span->begin + 2, sizeof *s.states)};
    if (!s.states) return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
    bool has_attention = classify(&s, wants_dx);
    begin_device_kernel(&s, !has_attention               ? l->graph->nodes[span->node].type.backward_kernel
                            : l->traits->primitives_only ? "kSdpaBwd1"
                                                         : "kSdpaBwd1+2");
    l->whole->share_from = l->whole->ops.count;
    add_gradient(&s, span->y, dy);
    sweep_activations(&s);
    ag__id result = wants_dx ? carry(l, carried, state_of(&s, span->x)->gradient) : 0;

    ag__begin_weight_gradients(l);
    sweep_parameters(&s);
    l->whole->share_from = 0;
    const ag__terminal *source;
    for (size_t i = span->first_source; (source = next_trained(l, span, &i));)
        if (state_of(&s, source->value)->gradient)
            sink_gradient(l, source->site, state_of(&s, source->value)->gradient);
    free(s.states);
    return result;
}

/* ---- A hand-written backward pass ---- */

static void sink_written_gradients(ag__lowering *l, const ag__span *span, ag__trace *trace) {
    size_t              prefix_length = strlen(l->graph->nodes[span->node].prefix);
    const ag__terminal *source;
    for (size_t i = span->first_source; (source = next_trained(l, span, &i));) {
        ag__binding      site  = source->site;
        const ag__param *param = trained_param(l, site);
        if (site.offset) continue; /* a later piece of a tall weight */
        ag__id value    = ag__trace_output(l, trace, param->name + prefix_length,
                                           ag__shape4(1, param->rows, 1, param->cols));
        ag__id gradient = ag__trace_inline(l, trace, value);
        if (gradient) sink_gradient(l, site, gradient);
    }
}

static ag__id run_written(ag__lowering *l, const ag__span *span, ag__id dy, ag__id carried, bool wants_dx) {
    ag__port *inputs = calloc(span->n_taps + 2, sizeof *inputs);
    if (!inputs) return ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
    size_t n_inputs    = 0;
    inputs[n_inputs++] = (ag__port){.name = "dy", .value = dy};
    if (span->x) inputs[n_inputs++] = (ag__port){.name = "x", .value = span->x};
    for (size_t i = 0; i < span->n_taps; i++)
        inputs[n_inputs++] = span->taps[i];

    ag__trace trace;
    ag__id    dx = 0;
    if (ag__trace_run(l, &trace, span, true, inputs, n_inputs)) {
        if (span->x)
            dx = ag__trace_inline(l, &trace,
                                  ag__trace_output(l, &trace, "dx", ag__shape_of(l->whole, span->x)));
        /* What only the parameters' gradients need is set aside, as it is when they are derived. */
        ag__begin_weight_gradients(l);
        trace.device_label = l->whole->label;
        sink_written_gradients(l, span, &trace);
    }
    ag__trace_end(&trace);
    free(inputs);
    return wants_dx ? carry(l, carried, dx) : 0;
}

/* A hand-written pass knows nothing of the adapters that ag_linear adds. */
static bool is_written(const ag__lowering *l, const ag__span *span) {
    size_t first = span->first_source;
    return l->graph->nodes[span->node].type.backward &&
           !(l->graph->lora.rank && next_trained(l, span, &first));
}

ag__id ag__lower_backward(ag__lowering *l, const ag__span *span, ag__id dy, ag__id carried, bool wants_dx) {
    if (l->whole->status != AG_OK) return 0;
    l->node = span->node;
    return (is_written(l, span) ? run_written : derive)(l, span, dy, carried, wants_dx);
}
