/* Builds the forward pass: the embedding, the blocks on the residual stream, then the head and the loss. */
#include "lower/passes.h"
#include "lower/trace.h"

enum {
    MAX_LOGITS  = 40 << 20, /* that the head makes at a time */
    PIECE_ALIGN = 64        /* tokens */
};

static ag__op_info glue_of_last_call(const ag__step_ir *step) {
    return (ag__op_info){.call = (uint32_t)step->calls.count - 1, .is_glue = true};
}

static ag__id keep_fp32(ag__step_ir *step, ag__id value) {
    ag__info(step, value)->is_fp32 = true;
    return value;
}

/* ---- One call ---- */

static void keep_outputs(ag__trace *trace, ag__node_call *call, ag__op_info info) {
    const ag__ports *outputs = &trace->builder.func->outputs;
    call->outputs            = ag__step_allocated(
                   trace->step, ag__arena_alloc(&trace->step->func->arena, outputs->count, sizeof *call->outputs));
    for (size_t i = 0; call->outputs && i < outputs->count; i++) {
        call->outputs[call->n_outputs]         = outputs->items[i];
        call->outputs[call->n_outputs++].value = ag__trace_inline(trace, outputs->items[i].value, info);
    }
}

static void write_caches(ag__trace *trace, ag__op_info info) {
    ag__step_ir *step = trace->step;
    for (size_t i = 0; i < trace->builder.leaves.count; i++) {
        const ag__leaf *leaf = &trace->builder.leaves.items[i];
        if (leaf->site.kind != AG__BIND_CACHE) continue;
        ag__id cache = trace->map[leaf->value];
        ag__op write = {
            .code = AG__OP_CACHE_WRITE, .n_operands = 2, .shape = ag__shape_of(step->func, cache)};
        write.operands[0] = ag__trace_inline(trace, leaf->written, info);
        write.operands[1] = ag__step_shared_feed(step, (ag__binding){AG__BIND_FEED, AG__CACHE_SPAN, 0},
                                                 ag__shape4(1, 1, 1, 2), glue_of_last_call(step));
        ag__id written    = ag__tag(step, ag__emit(step->func, write), glue_of_last_call(step));
        ag__step_output(step, written, ag__info(step, cache)->binding);
    }
}

/* Ops that are made from here on belong to this call. NULL after an error. */
static ag__node_call *begin_call(ag__step_ir *step, ag__node_call wanted) {
    ag__node_call *call = ag__step_is_ok(step) ? ag__step_allocated(step, AG__PUSH(&step->calls)) : NULL;
    if (!call) return NULL;
    if (!wanted.type) wanted.type = &step->graph->nodes[wanted.node].type;
    step->failed_node = wanted.node;
    *call             = wanted;
    return call;
}

/* Traces the last call on `x`, and returns its result. */
static ag__id trace_call(ag__step_ir *step, ag__id x) {
    ag__node_call *call    = &step->calls.items[step->calls.count - 1];
    ag__op_info    info    = {.call = (uint32_t)step->calls.count - 1};
    bool           is_head = call->kind == AG__CALL_HEAD, is_loss = call->kind == AG__CALL_LOSS;
    size_t         channels = is_loss ? 1 : is_head ? step->graph->vocab_size : step->graph->hidden_size;
    ag__trace      trace;
    call->x = x;
    if (ag__trace_run(&trace, step, info, &(ag__port){.name = "x", .value = x}, x != 0)) {
        call->y = ag__trace_output(&trace, is_head ? "logits" : "y",
                                   ag__shape4(1, channels, 1, call->batch * call->seq), info);
        if (call->type->backward) keep_outputs(&trace, call, info);
        write_caches(&trace, info);
    }
    ag__trace_end(&trace);
    return call->y;
}

/* ---- The residual stream ---- */

static ag__id build_stream(ag__step_ir *step) {
    ag__id stream = 0;
    for (size_t node = 0; node + 1 < step->graph->n_nodes; node++) {
        ag__node_call *call =
            begin_call(step, (ag__node_call){.kind  = node ? AG__CALL_BLOCK : AG__CALL_EMBEDDING,
                                             .node  = node,
                                             .batch = step->plan->spec.batch,
                                             .seq   = step->plan->padded_seq});
        if (!call) return 0;
        ag__id y = trace_call(step, stream);
        if (node) call->sum = ag__tag(step, ag__add(step->func, stream, y), glue_of_last_call(step));
        stream = keep_fp32(step, node ? call->sum : y);
    }
    return stream;
}

/* ---- The head ---- */

/* The logits of `count` tokens, from token `first` on. */
static ag__id build_head(ag__step_ir *step, ag__id stream, size_t first, size_t count) {
    ag__node_call head = {AG__CALL_HEAD, step->graph->n_nodes - 1, .batch = 1, .seq = count,
                          .first_column = first};
    if (!begin_call(step, head)) return 0;
    ag__id x = ag__tag(step, ag__slice(step->func, stream, 3, first, count), glue_of_last_call(step));
    return keep_fp32(step, trace_call(step, keep_fp32(step, x)));
}

/* The head takes the tokens in pieces, so that each piece can reuse the memory of the last one's logits. */
static void build_loss(ag__step_ir *step, ag__id stream) {
    size_t n_tokens = step->plan->spec.batch * step->plan->padded_seq;
    size_t n_pieces = ag__ceil_div(n_tokens * step->graph->vocab_size, MAX_LOGITS);
    size_t width = ag__round_up(ag__ceil_div(n_tokens, ag__min(n_pieces, AG__MAX_HEAD_PIECES)), PIECE_ALIGN);
    for (size_t first = 0; first < n_tokens; first += width) {
        size_t        count  = ag__min(width, n_tokens - first);
        ag__id        logits = build_head(step, stream, first, count);
        ag__node_call loss   = {AG__CALL_LOSS, step->graph->n_nodes - 1, &ag__cross_entropy_node, .batch = 1,
                                .seq = count,  .first_column = first};
        if (!begin_call(step, loss)) return;
        ag__step_output(step, trace_call(step, logits), (ag__binding){AG__BIND_FEED, AG__LOSSES, first});
    }
}

/* Where the host joins the pieces of a large vocabulary, it need not join the other columns. */
static ag__id first_column(ag__step_ir *step, ag__id value) {
    ag__op op = *ag__op_at(step->func, value);
    if (op.code != AG__OP_CONCAT || op.attrs.axis != 1 || ag__device_supports(step->traits, &op))
        return ag__slice(step->func, value, 3, 0, 1);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = first_column(step, op.operands[i]);
    return ag__emit(step->func, op);
}

/* Decoding has the first token's logits where training has the loss. */
static void build_logits(ag__step_ir *step, ag__id stream) {
    ag__id logits = build_head(step, stream, 0, step->plan->padded_seq);
    if (!begin_call(step, (ag__node_call){AG__CALL_LOSS, step->graph->n_nodes - 1, .x = logits})) return;
    ag__id column = ag__unary(step->func, AG__OP_COPY, first_column(step, logits));
    ag__step_output(step, ag__tag(step, column, glue_of_last_call(step)),
                    (ag__binding){AG__BIND_FEED, AG__LOGITS, 0});
}

void ag__build(ag__step_ir *step) {
    ag__id stream = build_stream(step);
    (step->plan->spec.purpose == AG__DECODE ? build_logits : build_loss)(step, stream);
}
