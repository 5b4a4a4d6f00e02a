/* The order of a whole pass: the nodes forward, the head and the loss, then the nodes backward. */
#include "lower/lowering.h"

#include <stdlib.h>

enum {
    MAX_LOGITS = 40 << 20,
    MAX_PIECES = 4096
}; /* the head takes as many tokens as have that many logits */

/* ---- One node ---- */

static ag__id range_scale(ag__lowering *l, size_t which) {
    return ag__source(l, (ag__binding){AG__BIND_FEED, AG__RANGE_SCALES, 2 * l->node + which},
                      ag__shape4(1, 1, 1, 1));
}

/* A callback's value times `factor`, which is applied as early as the last linear layer allows: before
 * its product, and before the gate that feeds it. Those are what overflow in pretrained models. */
static ag__id inline_scaled(ag__lowering *l, ag__trace *trace, ag__id value, ag__id factor,
                            bool past_linear) {
    ag__op op = *ag__op_at(trace->builder.func, value);
    if (op.code == AG__OP_ADD && !past_linear) {
        op.operands[0] = inline_scaled(l, trace, op.operands[0], factor, false);
        bool is_linear = ag__op_at(trace->builder.func, op.operands[1])->code == AG__OP_LINEAR;
        op.operands[1] =
            inline_scaled(l, trace, op.operands[1], factor, !is_linear); /* so the walk stays a chain */
    } else if (op.code == AG__OP_LINEAR && !past_linear) {
        op.operands[0] = ag__trace_inline(l, trace, op.operands[0]);
        op.operands[1] = inline_scaled(l, trace, op.operands[1], factor, true);
        op.name        = ag__op_at(l->whole, ag__trace_inline(l, trace, value))->name;
    } else if (op.code == AG__OP_MUL &&
               ag__op_at(trace->builder.func, op.operands[1])->code != AG__OP_CONST) {
        op.operands[0]  = ag__trace_inline(l, trace, op.operands[0]);
        op.operands[1]  = ag__trace_inline(l, trace, op.operands[1]);
        l->whole->label = trace->device_label;
        op.operands[1]  = ag__mul(l->whole, op.operands[1], factor);
    } else {
        op = (ag__op){
            .code = AG__OP_MUL, .n_operands = 2, .operands = {ag__trace_inline(l, trace, value), factor}};
    }
    l->whole->label = trace->device_label;
    return ag__emit(l->whole, op);
}

static void keep_taps(ag__lowering *l, ag__trace *trace, ag__span *span) {
    const ag__ports *outputs = &trace->builder.func->outputs;
    span->taps               = ag__arena_alloc(&l->whole->arena, outputs->count, sizeof *span->taps);
    if (!span->taps) ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; span->taps && i < outputs->count; i++) {
        span->taps[span->n_taps]         = outputs->items[i];
        span->taps[span->n_taps++].value = ag__trace_inline(l, trace, outputs->items[i].value);
    }
}

static void write_caches(ag__lowering *l, ag__trace *trace, size_t first_cache) {
    for (size_t i = 0; i < trace->builder.leaves.count; i++) {
        const ag__leaf *leaf = &trace->builder.leaves.items[i];
        if (leaf->site.kind != AG__BIND_CACHE) continue;
        ag__op write      = {.code       = AG__OP_CACHE_WRITE,
                             .n_operands = 2,
                             .shape      = ag__shape_of(trace->builder.func, leaf->value)};
        write.operands[0] = ag__trace_inline(l, trace, leaf->written);
        write.operands[1] = ag__shared_feed(l, AG__CACHE_SPAN, ag__shape4(1, 1, 1, 2));
        ag__begin_kernel(l, AG__LANE_HOST, "residual");
        ag__sink(l, (ag__binding){AG__BIND_CACHE, first_cache++, 0}, ag__emit(l->whole, write));
    }
}

/* `x` is 0 for the first node. A run that only remakes the taps is not watched. */
static ag__span lower_node(ag__lowering *l, size_t node, ag__id x, size_t batch, size_t seq,
                           bool is_watched) {
    ag__func *whole = l->whole;
    bool is_head = node + 1 == l->graph->n_nodes, is_scaled = l->traits->own_ports && node > 0 && !is_head;
    ag__span span = {node,   (ag__id)whole->ops.count, .first_source = l->sources.count,
                     .x = x, .batch = batch,           .seq = seq};
    if (whole->status != AG_OK) return span;
    l->node            = node;
    size_t first_cache = l->plan->cache_bytes.count;
    ag__begin_kernel(l, AG__LANE_HOST, "residual");
    ag__id factor = is_scaled ? ag__unary(whole, AG__OP_COPY, range_scale(l, 0)) : 0;

    ag__trace trace;
    if (ag__trace_run(l, &trace, &span, false, &(ag__port){.name = "x", .value = x}, x != 0)) {
        size_t channels = is_head ? l->graph->vocab_size : l->graph->hidden_size;
        ag__id y =
            ag__trace_output(l, &trace, is_head ? "logits" : "y", ag__shape4(1, channels, 1, batch * seq));
        span.y = y && is_scaled ? inline_scaled(l, &trace, y, factor, false) : ag__trace_inline(l, &trace, y);
        if (l->graph->nodes[node].type.backward) keep_taps(l, &trace, &span);
        write_caches(l, &trace, first_cache);
    }
    ag__trace_end(&trace);
    if (is_scaled) {
        ag__begin_kernel(l, AG__LANE_HOST, "residual");
        if (is_watched) ag__watch_value(l, span.y, false);
        span.y = ag__mul(whole, span.y, range_scale(l, 1));
    }
    span.end = (ag__id)whole->ops.count;
    return span;
}

/* ---- The head ---- */

static bool trains(const ag__lowering *l, const ag__span *span, size_t end_source) {
    for (size_t i = span->first_source; i < end_source; i++) {
        ag__binding site = l->sources.items[i].site;
        if (site.kind == AG__BIND_PARAM && l->graph->params.items[site.index].trainable) return true;
    }
    return false;
}

/* Scores some tokens, and goes straight back through the head, so that the next piece can reuse the
 * logits' memory. Returns the gradient of those columns of the stream. */
static ag__id lower_loss_piece(ag__lowering *l, ag__id stream, size_t first, size_t count, bool wants_dx) {
    ag__func *whole = l->whole;
    ag__begin_kernel(l, AG__LANE_HOST, "residual");
    ag__id x = ag__slice(whole, stream, 3, first, count);
    ag__keep_wide(l, x);
    ag__span head = lower_node(l, l->graph->n_nodes - 1, x, 1, count, true);
    ag__keep_wide(l, head.y);

    ag__begin_kernel(l, AG__LANE_HOST, "loss");
    ag__op loss      = {.code = AG__OP_LOSS, .n_operands = 3, .operands = {head.y}};
    loss.operands[1] = ag__unary(whole, AG__OP_LOG_SUM_EXP, head.y);
    loss.operands[2] =
        ag__source(l, (ag__binding){AG__BIND_FEED, AG__TARGETS, first}, ag__shape4(1, 1, 1, count));
    ag__sink(l, (ag__binding){AG__BIND_FEED, AG__LOSSES, first}, ag__emit(whole, loss));
    if (l->plan->spec.purpose != AG__TRAIN) return 0;

    loss.code                        = AG__OP_LOSS_DX;
    loss.operands[loss.n_operands++] = ag__shared_feed(l, AG__LOSS_SCALE, ag__shape4(1, 1, 1, 1));
    return ag__lower_backward(l, &head, ag__emit(whole, loss), 0, wants_dx);
}

static ag__id lower_loss(ag__lowering *l, ag__id stream, bool wants_dx) {
    size_t n_tokens = l->plan->spec.batch * l->plan->padded_seq;
    size_t n_pieces = ag__min(ag__ceil_div(n_tokens * l->graph->vocab_size, MAX_LOGITS), MAX_PIECES);
    size_t width    = ag__round_up(ag__ceil_div(n_tokens, n_pieces), AG__ANE_ROW_ALIGN);
    ag__id gradients[MAX_PIECES] = {0};
    n_pieces                     = 0;
    for (size_t first = 0; first < n_tokens; first += width)
        gradients[n_pieces++] =
            lower_loss_piece(l, stream, first, ag__min(width, n_tokens - first), wants_dx);
    ag__begin_kernel(l, AG__LANE_HOST, "norm_backward");
    return gradients[0] ? ag__concat(l->whole, gradients, n_pieces, 3) : 0;
}

/* Taken from each piece of a vocabulary that the host joins, so that it does not join the other columns. */
static ag__id first_column(ag__lowering *l, ag__id value) {
    ag__op op = *ag__op_at(l->whole, value);
    if (op.code != AG__OP_CONCAT || op.attrs.axis != 1 || ag__lane_of(l, value) != AG__LANE_HOST)
        return ag__slice(l->whole, value, 3, 0, 1);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = first_column(l, op.operands[i]);
    return ag__emit(l->whole, op);
}

static void lower_logits(ag__lowering *l, ag__id stream) {
    ag__span head = lower_node(l, l->graph->n_nodes - 1, stream, 1, l->plan->padded_seq, true);
    ag__keep_wide(l, head.y);
    ag__begin_kernel(l, AG__LANE_HOST, "loss");
    ag__sink(l, (ag__binding){AG__BIND_FEED, AG__LOGITS, 0},
             ag__unary(l->whole, AG__OP_COPY, first_column(l, head.y)));
}

/* ---- The whole pass ---- */

void ag__lower_graph(ag__lowering *l) {
    const ag__plan_spec *spec    = &l->plan->spec;
    size_t               n_nodes = l->graph->n_nodes - 1, first_trained = n_nodes;
    ag__span            *spans = calloc(n_nodes, sizeof *spans);
    if (!spans) {
        ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
        return;
    }
    ag__id stream = 0;
    for (size_t node = 0; node < n_nodes; node++) {
        spans[node] = lower_node(l, node, stream, spec->batch, l->plan->padded_seq, true);
        if (first_trained == n_nodes && trains(l, &spans[node], l->sources.count)) first_trained = node;
        ag__begin_kernel(l, AG__LANE_HOST, "residual");
        stream = node ? ag__add(l->whole, stream, spans[node].y) : spans[node].y;
        ag__keep_wide(l, stream);
    }

    ag__id gradient = 0;
    if (spec->purpose == AG__DECODE)
        lower_logits(l, stream);
    else
        gradient = lower_loss(l, stream, first_trained < n_nodes);
    for (size_t node = n_nodes; gradient && node-- > first_trained;) {
        ag__span span = spans[node];
        if (spec->recompute) span = lower_node(l, node, span.x, span.batch, span.seq, false);
        gradient = ag__lower_backward(l, &span, gradient, gradient, node > first_trained);
    }
    free(spans);
}
