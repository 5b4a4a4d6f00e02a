/* Lowering's inside. The whole model first becomes one IR function, in which each op has a label that says
 * where it runs (forward.c, backward.c). That function is then cut along its labels into kernels
 * (stages.c), and the values that cross the cuts get buffers (slots.c). */
#ifndef AG_LOWER_LOWERING_H
#define AG_LOWER_LOWERING_H

#include "graph/builder.h"
#include "lower/plan.h"

typedef struct ag__label {
    ag__lane    lane;
    const char *name;
    size_t      node;
    bool        is_aside; /* weight gradients: nothing in the plan waits for them */
} ag__label;

/* An input or an output of the whole function. */
typedef struct ag__terminal {
    ag__id      value;
    ag__binding site;
} ag__terminal;

/* Errors are sticky, in `whole`. */
typedef struct ag__lowering {
    ag__graph               *graph;
    ag__plan                *plan;
    const ag__device_traits *traits;
    ag__func                *whole;
    size_t                   node; /* the one being lowered */
    AG__LIST(ag__label) labels;
    AG__LIST(ag__terminal) sources, sinks;
    AG__LIST(ag__id) wide; /* values that stay fp32 between kernels, if the device allows */
    ag__id feeds[AG__N_FEEDS];
} ag__lowering;

/* A node's ops in the whole function. */
typedef struct ag__span {
    size_t node;
    ag__id begin, end;
    size_t first_source;
    ag__id x, y;
    size_t batch, seq;
    /* For a hand-written backward pass: the forward function's outputs, as values of the whole. */
    ag__port *taps;
    size_t    n_taps;
} ag__span;

/* ---- lowering.c ---- */

/* New ops go to a new kernel of that name; for the host, to the last one if it has that name. */
void ag__begin_kernel(ag__lowering *l, ag__lane lane, const char *name);
/* New ops are weight gradients, and run where the traits say. */
void     ag__begin_weight_gradients(ag__lowering *l);
ag__lane ag__lane_of(const ag__lowering *l, ag__id value);

ag__id ag__source(ag__lowering *l, ag__binding site, ag__shape shape);
/* A whole feed, in a form that the device can read. */
ag__id ag__shared_feed(ag__lowering *l, ag__feed feed, ag__shape shape);
void   ag__sink(ag__lowering *l, ag__binding site, ag__id value);
void   ag__keep_wide(ag__lowering *l, ag__id value);
/* In fp16, has the host measure a value that comes from the device. New ops must be the host's. */
void ag__watch_value(ag__lowering *l, ag__id value, bool is_gradient);

/* ---- trace.c ---- */

/* One run of a node's callback. */
typedef struct ag__trace {
    ag_builder builder;
    ag__id    *map; /* from the callback's values to those of the whole */
    ag__id     stream;
    uint32_t   device_label;
} ag__trace;

/* `inputs` name values of the whole function. Call ag__trace_end whatever happens. */
bool ag__trace_run(ag__lowering *l, ag__trace *trace, const ag__span *span, bool is_backward,
                   const ag__port *inputs, size_t n_inputs);
/* The callback's value for an output, which must be there and have that shape; else 0. */
ag__id ag__trace_output(ag__lowering *l, const ag__trace *trace, const char *name, ag__shape shape);
/* Copies what one of the callback's values needs into the whole function. */
ag__id ag__trace_inline(ag__lowering *l, ag__trace *trace, ag__id value);
void   ag__trace_end(ag__trace *trace);

/* ---- forward.c, backward.c, stages.c, slots.c ---- */

void ag__lower_graph(ag__lowering *l);
/* Sinks the gradients of the span's parameters. Returns `carried`, which may be 0, plus the gradient of its
 * input; or 0 if that is not wanted. */
ag__id ag__lower_backward(ag__lowering *l, const ag__span *span, ag__id dy, ag__id carried, bool wants_dx);
/* Fills the plan's kernels and tasks. Each value that crosses a cut has a slot of its own. */
ag_status ag__cut_stages(ag__lowering *l);
/* Lets values whose lives do not overlap share a slot. */
ag_status ag__share_slots(ag__plan *plan);

#endif
