/* The whole-step IR, on which the passes work: one function for all of a step, and what is known of each of
 * its ops. A pass either fills in the ops' information, or rewrites the function into a new one. */
#ifndef AG_LOWER_STEP_H
#define AG_LOWER_STEP_H

#include "lower/plan.h"

enum { AG__MAX_HEAD_PIECES = 4096 };

typedef enum ag__call_kind {
    AG__CALL_EMBEDDING,
    AG__CALL_BLOCK,
    AG__CALL_SELECT, /* of a packed pass's trained columns, after the last node that needs the others */
    AG__CALL_HEAD,
    AG__CALL_LOSS
} ag__call_kind;

/* One use of a node. The head and the loss are called once for each piece of the tokens. */
typedef struct ag__node_call {
    ag__call_kind       kind;
    size_t              node; /* in the graph; the loss counts as the head's */
    const ag_node_type *type;
    size_t              batch, seq, first_column;
    bool                has_attention;
    ag__id              x, y;    /* x is 0 for the embedding */
    ag__id              sum;     /* of a block: x + y, the residual stream after it */
    ag__port           *outputs; /* all that the node gave, for a hand-written backward pass */
    size_t              n_outputs;
} ag__node_call;

typedef enum ag__phase {
    AG__FORWARD,
    AG__RECOMPUTED,     /* the forward pass again, just before the backward pass */
    AG__BACKWARD,       /* on the way to the gradient of the call's input */
    AG__WEIGHT_GRADIENT /* needed by a parameter's gradient alone, so off the critical path */
} ag__phase;

/* Attention's backward pass: from the probabilities to dV, then from the softmax to dQ and dK. */
typedef enum ag__attention_part {
    AG__NOT_ATTENTION,
    AG__ATTENTION_FIRST,
    AG__ATTENTION_SECOND
} ag__attention_part;

typedef struct ag__op_info {
    /* From the pass that made the op: */
    uint32_t           call;
    ag__phase          phase;
    ag__id             primal; /* the forward op whose gradient rule gave this one, or 0 */
    ag__attention_part attention_part;
    bool               is_glue;   /* between the nodes, such as the residual sum, and not inside one */
    bool               is_fp32;   /* it stays fp32 between kernels, if the device allows */
    bool               is_scaled; /* a block's output times its range scale */
    bool               is_output; /* of the step */
    ag__binding        binding;   /* of an input or an output */

    ag__lane lane;  /* from place */
    uint32_t group; /* from partition */
} ag__op_info;

/* Ops that are to be one kernel, as far as their dependencies allow. */
typedef struct ag__group {
    const char *name;
    ag__lane    lane;
    bool        is_weight_gradient;
} ag__group;

/* Errors are sticky, in `func`. */
typedef struct ag__step_ir {
    ag__graph               *graph;
    ag__plan                *plan;
    const ag__device_traits *traits;
    const struct ag__policy *policy;
    ag__func                *func;
    AG__LIST(ag__op_info) infos; /* by op */
    AG__LIST(ag__node_call) calls;
    AG__LIST(ag__id) shared_feeds; /* inputs that all calls read, such as RoPE's tables */
    AG__LIST(ag__group) groups;    /* group 0 is none */
    size_t failed_node;            /* the node in hand, which an error's message names */
} ag__step_ir;

static inline bool ag__step_is_ok(const ag__step_ir *step) {
    return step->func->status == AG_OK;
}

/* Returns its argument, having recorded an error if that is NULL. */
void *ag__step_allocated(ag__step_ir *step, void *memory);

/* Valid until the next op is tagged. After an error it may be value 0's. */
static inline ag__op_info *ag__info(const ag__step_ir *step, ag__id id) {
    return &step->infos.items[id < step->infos.count ? id : 0];
}

static inline ag__node_call *ag__call_of(const ag__step_ir *step, ag__id id) {
    return &step->calls.items[ag__info(step, id)->call];
}

/* Gives `info` to every op that has none yet, and returns `value`. */
ag__id ag__tag(ag__step_ir *step, ag__id value, ag__op_info info);
ag__id ag__step_input(ag__step_ir *step, ag__binding binding, ag__shape shape, ag__op_info info);
/* The one input for that part of a feed, made if need be. */
ag__id ag__step_shared_feed(ag__step_ir *step, ag__binding binding, ag__shape shape, ag__op_info info);
/* Makes an op, which must not be a leaf or an output already, an output of the step. */
void ag__step_output(ag__step_ir *step, ag__id value, ag__binding binding);
/* For each op, whether an output needs it. The caller frees the array. NULL after an error. */
bool *ag__step_find_live(ag__step_ir *step);

/* ---- Rewriting ----
 *
 *     ag__rewrite r;
 *     for (ag__id id = ag__rewrite_begin(&r, step); id; id = ag__rewrite_next(&r, id))
 *         r.map[id] = ...ag__rewrite_copy(&r, id), or new ops in step->func...;
 *     ag__rewrite_end(&r);
 *
 * In between, the step has a new function, and its calls still name values of the old one. */
typedef struct ag__rewrite {
    ag__step_ir *step;
    ag__func    *old;
    ag__op_info *old_infos;
    ag__id      *map; /* from old values to new ones; 0 where there is none yet */
} ag__rewrite;

ag__id ag__rewrite_begin(ag__rewrite *r, ag__step_ir *step);
ag__id ag__rewrite_next(const ag__rewrite *r, ag__id id); /* 0 at the end, or after an error */
/* An old value's place in the new function. It is copied there if need be, operands first. */
ag__id ag__rewrite_copy(ag__rewrite *r, ag__id id);
/* An old op and its information, with the new function's values in place of the old. */
ag__op      ag__rewrite_op(ag__rewrite *r, ag__id id);
ag__op_info ag__rewrite_info(const ag__rewrite *r, ag__id id);
void        ag__rewrite_end(ag__rewrite *r);

#endif
