/* Builds the forward pass: the embedding, the blocks on the residual stream, then the head and the loss. */
#include "ir/attention.h"
#include "lower/passes.h"
#include "lower/trace.h"

enum {
    /* The head makes this many logits at a time. Each piece adds to all of the head's gradient, so one that
     * is trained takes larger pieces. Full sequences always do. */
    MAX_LOGITS        = 40 << 20,
    MAX_FROZEN_LOGITS = 12 << 20,
    MIN_FROZEN_TOKENS = 192, /* fewer would leave the matmul waiting for the weights */
    PIECE_ALIGN       = 64   /* tokens */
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

/* The attention op that reads a cache, which says how it is laid out. */
static const ag__op *reader_of(const ag__func *func, ag__id cache) {
    const ag__op *op = ag__op_at(func, cache);
    while (op->code != AG__OP_CACHED_ATTENTION || (op->operands[3] != cache && op->operands[4] != cache))
        op++;
    return op;
}

static void write_caches(ag__trace *trace, ag__op_info info) {
    ag__step_ir *step = trace->step;
    for (size_t i = 0; i < trace->builder.leaves.count && ag__step_is_ok(step); i++) {
        const ag__leaf *leaf = &trace->builder.leaves.items[i];
        if (leaf->binding.kind != AG__BIND_CACHE) continue;
        const ag__op *reader                             = reader_of(trace->builder.func, leaf->value);
        ag__binding   binding                            = ag__info(step, trace->map[leaf->value])->binding;
        step->plan->caches.items[binding.index].capacity = reader->attrs.capacity;
        step->plan->caches.items[binding.index].window   = reader->attrs.window;

        ag__op write = {
            .code = AG__OP_CACHE_WRITE, .n_operands = 2, .attrs.capacity = reader->attrs.capacity};
        write.shape       = ag__shape_of(trace->builder.func, leaf->value);
        write.operands[0] = ag__trace_inline(trace, leaf->written, info);
        write.operands[1] = trace->map[reader->operands[reader->n_operands - 1]];
        ag__step_output(step, ag__tag(step, ag__emit(step->func, write), glue_of_last_call(step)), binding);
    }
}

/* Copies a value into a feed. */
static void give(ag__step_ir *step, ag__id value, ag__feed feed, size_t offset) {
    ag__id copy = ag__tag(step, ag__unary(step->func, AG__OP_COPY, value), glue_of_last_call(step));
    ag__step_output(step, copy, (ag__binding){AG__BIND_FEED, feed, offset});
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

/* What follows the last node that looks across tokens, such as the last layer's FFN, runs on the trained
 * tokens alone. Hidden states are wanted for all. */
static bool selects_before(const ag__step_ir *step, size_t node) {
    const ag__plan_spec *spec = &step->plan->spec;
    return spec->is_packed && spec->purpose != AG__DECODE &&
           node == ag__max(step->graph->token_use.first_per_token, spec->hidden_end);
}

static ag__id select_columns(ag__step_ir *step, ag__id stream, size_t node) {
    static const ag_node_type SELECT = {.size = sizeof SELECT, .name = "select"};
    ag__node_call *call = begin_call(step, (ag__node_call){AG__CALL_SELECT, node, &SELECT, .x = stream});
    if (!call) return 0;
    ag__id columns =
        ag__step_input(step, (ag__binding){AG__BIND_FEED, AG__SELECTED, 0},
                       ag__shape4(1, 1, 1, step->plan->spec.n_selected), glue_of_last_call(step));
    call->y = ag__tag(step, ag__binary(step->func, AG__OP_GATHER_COLUMNS, stream, columns),
                      glue_of_last_call(step));
    return keep_fp32(step, call->y);
}

static ag__id build_stream(ag__step_ir *step) {
    ag__node_call next = {AG__CALL_EMBEDDING, .batch = step->plan->spec.batch, .seq = step->plan->padded_seq};
    ag__id        stream = 0;
    for (; next.node + 1 < step->graph->n_nodes; next.kind = AG__CALL_BLOCK) {
        ag__node_call *call = begin_call(step, next);
        if (!call) return 0;
        ag__id y = trace_call(step, stream);
        if (stream) call->sum = ag__tag(step, ag__add(step->func, stream, y), glue_of_last_call(step));
        stream = keep_fp32(step, stream ? call->sum : y);
        if (++next.node == step->plan->spec.hidden_end) give(step, stream, AG__HIDDEN, 0);
        if (!selects_before(step, next.node)) continue;
        stream   = select_columns(step, stream, next.node);
        next.seq = step->plan->spec.n_selected;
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

static bool trains_vocabulary(const ag__step_ir *step) {
    for (size_t i = 0; step->plan->spec.purpose == AG__TRAIN && i < step->graph->params.count; i++)
        if (step->graph->params.items[i].trainable &&
            step->graph->params.items[i].rows == step->graph->vocab_size)
            return true;
    return false;
}

static size_t piece_width(const ag__step_ir *step, size_t n_tokens) {
    size_t vocab_size = step->graph->vocab_size, most_logits = MAX_LOGITS;
    if (step->plan->spec.is_packed && !trains_vocabulary(step))
        most_logits = ag__min(MAX_LOGITS, ag__max(MAX_FROZEN_LOGITS, MIN_FROZEN_TOKENS * vocab_size));
    size_t n_pieces = ag__min(ag__ceil_div(n_tokens * vocab_size, most_logits), AG__MAX_HEAD_PIECES);
    return ag__round_up(ag__ceil_div(n_tokens, n_pieces), PIECE_ALIGN);
}

/* The head takes the tokens in pieces, so that each piece can reuse the memory of the last one's logits. */
static void build_loss(ag__step_ir *step, ag__id stream) {
    const ag__plan_spec *spec     = &step->plan->spec;
    size_t               n_tokens = ag__shape_of(step->func, stream).dim[3];
    size_t               width = step->plan->head_columns = piece_width(step, n_tokens);
    for (size_t first = 0; first < n_tokens; first += width) {
        size_t        count  = ag__min(width, n_tokens - first);
        ag__id        logits = build_head(step, stream, first, count);
        ag__node_call loss   = {AG__CALL_LOSS, step->graph->n_nodes - 1, &ag__cross_entropy_node, .batch = 1,
                                .seq = count,  .first_column = first};
        if (!begin_call(step, loss)) return;
        if (spec->gives_logits) give(step, logits, AG__LOGITS, first * step->graph->vocab_size);
        if (!spec->skips_loss)
            ag__step_output(step, trace_call(step, logits), (ag__binding){AG__BIND_FEED, AG__LOSSES, first});
    }
}

/* Where the host joins the pieces of a large vocabulary, it need not join the other columns. */
static ag__id first_columns(ag__step_ir *step, ag__id value) {
    ag__op op = *ag__op_at(step->func, value);
    if (op.code != AG__OP_CONCAT || op.attrs.axis != 1 || ag__device_supports(step->traits, &op))
        return ag__slice(step->func, value, 3, 0, step->plan->spec.n_selected);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = first_columns(step, op.operands[i]);
    return ag__emit(step->func, op);
}

/* Decoding has the first columns' logits where training has the loss. */
static void build_logits(ag__step_ir *step, ag__id stream) {
    ag__id logits = build_head(step, stream, 0, step->plan->padded_seq);
    if (!begin_call(step, (ag__node_call){AG__CALL_LOSS, step->graph->n_nodes - 1, .x = logits})) return;
    give(step, first_columns(step, logits), AG__LOGITS, 0);
}

void ag__build(ag__step_ir *step) {
    ag__id stream = build_stream(step);
    (step->plan->spec.purpose == AG__DECODE ? build_logits : build_loss)(step, stream);
}
