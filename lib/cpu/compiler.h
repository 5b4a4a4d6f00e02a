/* The CPU compiler's inside. A kernel is a list of steps, and a step is a number of tasks for the pool.
 * Each lower_*.c turns one family of ops into steps. */
#ifndef AG_CPU_COMPILER_H
#define AG_CPU_COMPILER_H

#include "cpu/cpu.h"
#include "cpu/prefetch.h"

/* Where a value's elements are. Reshapes, transposes, slices and broadcasts only make new views. */
typedef struct ag__view {
    enum { AG__NOWHERE, AG__IN_PORT, AG__IN_TEMPORARY, AG__IN_CONSTANT } home;
    size_t           index; /* of the port or temporary */
    const char      *constant;
    size_t           offset_bytes;
    ag__dtype        dtype;
    ag__shape        shape;
    size_t           stride[AG__MAX_RANK]; /* in elements */
    ag__block_format format;  /* a weight in blocks is only read whole, by a matmul or a gather */
    double          *squares; /* in a step's view of a gradient: a sum for each task, or NULL */
} ag__view;

/* A step as its tasks see it. */
typedef struct ag__job {
    const ag__cpu        *cpu;
    const ag__isa        *isa;
    const void           *params;
    const ag__view       *views;
    void *const          *ports;
    const bool           *accumulate; /* by output; may be NULL */
    size_t                n_inputs;
    const struct ag__job *epilogue;
} ag__job;

typedef void (*ag__step_fn)(const ag__job *job, size_t task, size_t thread);

typedef struct ag__step {
    ag__step_fn run;
    size_t      n_tasks;
    ag__view   *views;
    size_t      n_views;
    const void *params;
    /* Epilogue fusion: a matmul can run the next step, an element-wise one, on each tile of its result while
     * that tile is in the cache. This is the view of the result, or NULL if the step takes no epilogue. */
    const ag__view *fusable_result;
    bool            has_epilogue;
    const char     *op_name;
} ag__step;

typedef struct ag__temporary {
    size_t size_bytes, first_step, last_step, offset_bytes;
} ag__temporary;

typedef struct ag__task_squares {
    size_t  output;
    double *sums;
    size_t  n_tasks;
    bool    is_sparse;
} ag__task_squares;

struct ag__cpu_kernel {
    ag__cpu *cpu;
    size_t   n_inputs, n_outputs;
    AG__LIST(ag__step) steps;
    AG__LIST(ag__task_squares) squares;
    ag__arena arena;
};

typedef struct ag__value {
    ag__view view;          /* nowhere until it has been computed */
    size_t   n_uses;        /* by live ops and by outputs */
    ag__id   fused_operand; /* an operand that is computed as part of this op, and never stored */
    bool     is_fused;
} ag__value;

/* Running out of memory is sticky: lowering goes on, and its result is dropped. */
typedef struct ag__compiler {
    ag__cpu        *cpu;
    const ag__func *func;
    ag__cpu_mode    mode;
    ag__cpu_kernel *kernel;
    ag__value      *values;
    AG__LIST(ag__temporary) temporaries;
    size_t     workspace_bytes, panel_bytes; /* for one thread */
    bool       failed;
    ag__opcode op_in_hand;
    /* The right operand that the threads last packed together. */
    struct ag__shared_operand {
        const ag__gemm_isa *gemm;
        size_t              key, first_k, block_cols;
        ag__view            view;
    } last_packed;
} ag__compiler;

/* ---- While running ---- */

static inline char *ag__address(const ag__job *job, size_t view_index) {
    const ag__view *view = &job->views[view_index];
    switch (view->home) {
    case AG__IN_PORT: return (char *)job->ports[view->index] + view->offset_bytes;
    case AG__IN_TEMPORARY: return job->cpu->temporaries.data + view->offset_bytes;
    case AG__IN_CONSTANT: return (char *)view->constant + view->offset_bytes;
    default: return NULL;
    }
}

/* Of a view of [1,R,1,C] that came through ag__as_rows. */
static inline ag__rows ag__rows_of(const ag__job *job, size_t view_index) {
    const ag__view *view = &job->views[view_index];
    return (ag__rows){ag__address(job, view_index), view->stride[1] * ag__dtype_bytes(view->dtype),
                      view->dtype};
}

/* The same for a weight, which may be in blocks. */
static inline ag__operand ag__weight_of(const ag__job *job, size_t view_index) {
    const ag__view *view   = &job->views[view_index];
    ag__operand     weight = {ag__rows_of(job, view_index), .format = view->format};
    if (view->format) weight.rows.pitch_bytes = ag__stored_bytes(view->format, AG__F32, view->shape.dim[3]);
    return weight;
}

/* Whether this run adds to the view, in place of storing. */
static inline bool ag__accumulates(const ag__job *job, size_t view_index) {
    const ag__view *view = &job->views[view_index];
    return job->accumulate && view->home == AG__IN_PORT && view->index >= job->n_inputs &&
           job->accumulate[view->index - job->n_inputs];
}

static inline void *ag__workspace(const ag__job *job, size_t thread) {
    return ag__scratch_part(job->cpu, &job->cpu->workspaces, thread);
}

/* ---- Views (view.c) ---- */

ag__view ag__view_dense(ag__shape shape, ag__dtype dtype);
bool     ag__view_is_dense(const ag__view *view);
ag__view ag__view_broadcast(ag__view view, const ag__shape *shape);
ag__view ag__view_slice(ag__view view, const size_t *begin, const ag__shape *shape);
ag__view ag__view_transpose(ag__view view, const size_t *permutation);
bool     ag__view_reshape(ag__view *view, const ag__shape *shape); /* false if it would take a copy */

/* ---- While compiling (compile.c) ---- */

/* The views and the params are copied. */
void     ag__add_step(ag__compiler *c, ag__step_fn run, size_t n_tasks, const ag__view *views, size_t n_views,
                      const void *params, size_t params_bytes);
ag__view ag__temporary_view(ag__compiler *c, ag__shape shape, ag__dtype dtype);

/* Computes a value, unless that is done. */
ag__view ag__need(ag__compiler *c, ag__id id);
/* The view itself where it will do, and otherwise a copy. */
ag__view ag__as_rows(ag__compiler *c, ag__view view); /* the last axis is contiguous */
ag__view ag__as_type(ag__compiler *c, ag__view view, ag__dtype dtype);
ag__view ag__as_floats(ag__compiler *c, ag__view view); /* dense fp32 */
ag__view ag__as_shape(ag__compiler *c, ag__view view, ag__shape shape);

typedef enum ag__layout { AG__ANY_ROWS, AG__FLOAT_ROWS, AG__DENSE_FLOATS } ag__layout;

/* Chooses where a value goes: straight into an output if one will do. The caller adds the steps. */
ag__view ag__place(ag__compiler *c, ag__id id, ag__layout layout);
/* A live op with that code and the operands of `op`, which is still to be computed; or 0. */
ag__id ag__sibling(const ag__compiler *c, const ag__op *op, ag__opcode code);
/* The other operand of the ADD `result`, into which an op was fused. Nowhere if it is no such ADD. */
ag__view ag__addend(ag__compiler *c, ag__id result);

/* The number of parts into which steps split the tokens. With many tokens each thread keeps its own, so that
 * activations stay in its cache from step to step. */
size_t ag__column_parts(const ag__compiler *c, size_t n_cols);
/* The instructions for this kernel's matmuls. */
const ag__gemm_isa *ag__gemm_of(const ag__compiler *c);

/* ---- Gradients' sums of squares (squares.c) ---- */

/* Says that the last step's tasks give ag__add_squares all that they write to this view. A sparse step adds
 * the change that it makes to the view's `squares` instead. It does nothing unless the view is a gradient. */
void ag__plan_squares(ag__compiler *c, size_t view_index, bool is_sparse);
void ag__add_squares(const ag__job *job, size_t view_index, size_t task, ag__rows tile, size_t n_rows,
                     size_t n_cols);
void ag__clear_squares(const ag__cpu_kernel *kernel);

/* ---- Lowering. `result` is the op's own id, or that of the op into which it was fused. ---- */

void ag__lower_elementwise(ag__compiler *c, ag__id id);
void ag__copy(ag__compiler *c, ag__view to, ag__view from);
/* Runs an element-wise step on one tile. */
void ag__elementwise_tile(const ag__job *job, size_t row, size_t n_rows, size_t col, size_t n_cols,
                          size_t thread);
/* Lists the memory that it will touch there, apart from the matmul's result. Returns the number of regions.
 */
size_t ag__elementwise_regions(const ag__job *job, size_t row, size_t n_rows, size_t col, size_t n_cols,
                               ag__region *out);
enum { AG__MAX_EPILOGUE_VIEWS = 8 };
void ag__lower_matmul(ag__compiler *c, const ag__op *op, ag__id result);
void ag__lower_norm(ag__compiler *c, const ag__op *op, ag__id result);
void ag__lower_rope(ag__compiler *c, const ag__op *op, ag__id result);
void ag__lower_attention(ag__compiler *c, const ag__op *op, ag__id result);
void ag__lower_reduction(ag__compiler *c, const ag__op *op, ag__id result);
/* `from` is dense fp32, seen as [outer][count][inner]; `to` is dense fp32 too, and may accumulate. */
void ag__sum_into(ag__compiler *c, ag__view to, ag__view from, size_t count, size_t inner);
/* A port or a constant in fp32 if it is int8, and otherwise itself. */
ag__view ag__widen_int8(ag__compiler *c, ag__view leaf);
void     ag__lower_round_to_int8(ag__compiler *c, const ag__op *op, ag__id result);
void     ag__lower_column_op(ag__compiler *c, const ag__op *op, ag__id result);
void     ag__lower_dequantize(ag__compiler *c, const ag__op *op, ag__id result);
void     ag__lower_token_op(ag__compiler *c, const ag__op *op, ag__id result);

#endif
