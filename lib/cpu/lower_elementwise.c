/* Element-wise ops. All those of one shape that can run now become one step: a short program that is
 * interpreted a block at a time, so that its values stay in the L1 cache. */
#include "cpu/compiler.h"

#include <stdlib.h>

enum { SHORT_ROW = 512, TASK_ELEMENTS = 16384, MAX_REGISTERS = 96, MAX_VIEWS = 2 * MAX_REGISTERS };

typedef struct program {
    size_t          n_rows, n_cols, rows_per_task, cols_per_task, n_row_tasks;
    size_t          length, n_views, first_stored; /* views are loaded, then stored */
    size_t          result_view;                   /* in an epilogue, the matmul's result */
    ag__instruction code[MAX_REGISTERS];
} program;

/* ---- Running ---- */

/* The matrix that a view's last two axes make, from the given row of all its rows on. */
static ag__strided operand_at(const ag__job *job, size_t view_index, size_t row, size_t col) {
    const ag__view *view = &job->views[view_index];
    size_t          last = view->shape.rank - 1, bytes = ag__dtype_bytes(view->dtype),
           offset = col * view->stride[last];
    for (size_t axis = last; axis-- > 1; row /= view->shape.dim[axis])
        offset += row % view->shape.dim[axis] * view->stride[axis];
    offset += row * view->stride[0];
    return (ag__strided){{ag__address(job, view_index) + offset * bytes,
                          last ? view->stride[last - 1] * bytes : 0, view->dtype},
                         view->stride[last] * bytes,
                         view_index >= ((const program *)job->params)->first_stored &&
                             ag__accumulates(job, view_index)};
}

void ag__elementwise_tile(const ag__job *job, size_t row, size_t n_rows, size_t col, size_t n_cols,
                          size_t thread) {
    const program   *p      = job->params;
    const ag__shape *shape  = &job->views[0].shape;
    size_t           height = shape->rank > 1 ? shape->dim[shape->rank - 2] : 1;
    ag__strided      operands[MAX_VIEWS];
    for (size_t end = row + n_rows, count; row < end; row += count) {
        count           = ag__min(end - row, height - row % height);
        bool is_one_run = true; /* short rows that follow each other go as one */
        for (size_t i = 0; i < p->n_views; i++) {
            operands[i] = operand_at(job, i, row, col);
            is_one_run &= operands[i].rows.pitch_bytes == n_cols * operands[i].step_bytes;
        }
        job->isa->elementwise(p->code, p->length, operands, is_one_run ? 1 : count,
                              is_one_run ? count * n_cols : n_cols, ag__workspace(job, thread));
    }
}

size_t ag__elementwise_regions(const ag__job *job, size_t row, size_t n_rows, size_t col, size_t n_cols,
                               ag__region *out) {
    const program *p     = job->params;
    size_t         count = 0;
    for (size_t i = 0; i < p->n_views; i++) {
        const ag__view *view = &job->views[i];
        if (i == p->result_view || !view->stride[0] || view->stride[1] != 1) continue;
        ag__rows rows = {ag__address(job, i), view->stride[0] * ag__dtype_bytes(view->dtype), view->dtype};
        out[count++]  = ag__region_of(ag__rows_from(rows, row, col), n_rows, n_cols, i >= p->first_stored);
    }
    return count;
}

static void add_squares(const ag__job *job, size_t task, size_t row, size_t n_rows, size_t col,
                        size_t n_cols) {
    const program *p = job->params;
    for (size_t i = p->first_stored; i < p->n_views; i++)
        if (job->views[i].squares)
            ag__add_squares(job, i, task, operand_at(job, i, row, col).rows, n_rows, n_cols);
}

static void run_elementwise(const ag__job *job, size_t task, size_t thread) {
    const program *p = job->params;
    size_t row = task % p->n_row_tasks * p->rows_per_task, col = task / p->n_row_tasks * p->cols_per_task;
    size_t n_rows = ag__min(p->rows_per_task, p->n_rows - row),
           n_cols = ag__min(p->cols_per_task, p->n_cols - col);
    if (job->views[0].shape.rank != 2 || p->n_views > AG__MAX_EPILOGUE_VIEWS || n_cols > SHORT_ROW) {
        ag__elementwise_tile(job, row, n_rows, col, n_cols, thread);
        add_squares(job, task, row, n_rows, col, n_cols);
        return;
    }
    /* Short rows are prefetched a few rows ahead. */
    enum { AHEAD = 4 };
    ag__region regions[AG__MAX_EPILOGUE_VIEWS];
    size_t     n_regions = ag__elementwise_regions(job, row, n_rows, col, n_cols, regions);
    for (size_t done = 0; done < n_rows; done += AHEAD) {
        for (size_t r = 0; r < n_regions; r++)
            for (size_t next = done + AHEAD; next < ag__min(done + 2 * AHEAD, p->n_rows - row); next++)
                ag__prefetch_row(&regions[r], next);
        ag__elementwise_tile(job, row + done, ag__min(AHEAD, n_rows - done), col, n_cols, thread);
    }
    add_squares(job, task, row, n_rows, col, n_cols);
}

/* ---- Compiling ---- */

typedef struct program_builder {
    program  program;
    ag__id   value_of[MAX_REGISTERS];
    ag__view views[MAX_VIEWS];
    size_t   n_views;
} program_builder;

/* Drops axes of extent 1, and joins neighbours that step evenly in every view. */
static void simplify_axes(ag__view *views, size_t n_views, bool keep_last_apart) {
    ag__shape shape = views[0].shape, simple = {0};
    for (size_t axis = 0; axis < shape.rank; axis++) {
        if (shape.dim[axis] == 1) continue;
        bool joins = simple.rank > 0 && !(keep_last_apart && axis + 1 == shape.rank);
        for (size_t i = 0; i < n_views && joins; i++)
            joins = views[i].stride[simple.rank - 1] == views[i].stride[axis] * shape.dim[axis];
        if (!joins) simple.dim[simple.rank++] = 1;
        simple.dim[simple.rank - 1] *= shape.dim[axis];
        for (size_t i = 0; i < n_views; i++)
            views[i].stride[simple.rank - 1] = views[i].stride[axis];
    }
    for (size_t i = 0; i < n_views; i++)
        views[i].shape = simple.rank ? simple : (ag__shape){1, {1}};
}

static bool is_same_memory(const ag__view *a, const ag__view *b) {
    return a->home == b->home && a->index == b->index && a->home != AG__IN_CONSTANT;
}

/* Makes the program the epilogue of the last step, if that is a matmul whose result the program reads
 * element for element. The views then become matrices of the result's shape. */
static bool fuse_as_epilogue(ag__compiler *c, program *p, ag__view *views) {
    ag__step *last = c->kernel->steps.count ? &c->kernel->steps.items[c->kernel->steps.count - 1] : NULL;
    if (!last || !last->fusable_result || p->n_views > AG__MAX_EPILOGUE_VIEWS) return false;
    ag__view  result = *last->fusable_result, matrices[AG__MAX_EPILOGUE_VIEWS];
    ag__shape shape  = {2, {ag__shape_rows(&result.shape), ag__shape_width(&result.shape)}};
    size_t    found  = p->n_views;
    if (ag__shape_size(&views[0].shape) != ag__shape_size(&shape) || !ag__view_reshape(&result, &shape))
        return false;
    for (size_t i = 0; i < p->n_views; i++) {
        matrices[i] = views[i];
        if (!ag__view_reshape(&matrices[i], &shape)) return false;
        if (!is_same_memory(&views[i], &result)) continue;
        if (i >= p->first_stored || views[i].offset_bytes != result.offset_bytes ||
            matrices[i].stride[0] != result.stride[0] || matrices[i].stride[1] != result.stride[1])
            return false;
        found = i;
    }
    if (found == p->n_views) return false;
    memcpy(views, matrices, p->n_views * sizeof *views);
    p->result_view            = found;
    return last->has_epilogue = true;
}

static void add_program(ag__compiler *c, program *p, ag__view *views, size_t n_views) {
    p->result_view = p->n_views = n_views;
    size_t parts =
        ag__shape_rows(&views[0].shape) > 1 ? ag__column_parts(c, ag__shape_width(&views[0].shape)) : 1;
    bool is_epilogue = fuse_as_epilogue(c, p, views);
    if (!is_epilogue) simplify_axes(views, n_views, parts > 1);
    p->n_rows          = ag__shape_rows(&views[0].shape);
    p->n_cols          = ag__shape_width(&views[0].shape);
    p->cols_per_task   = ag__min(ag__round_up(ag__ceil_div(p->n_cols, parts), 32), TASK_ELEMENTS);
    p->rows_per_task   = TASK_ELEMENTS / p->cols_per_task;
    p->n_row_tasks     = ag__ceil_div(p->n_rows, p->rows_per_task);
    c->workspace_bytes = ag__max(c->workspace_bytes, p->length * AG__REGISTER_BYTES);
    ag__add_step(c, run_elementwise, p->n_row_tasks * ag__ceil_div(p->n_cols, p->cols_per_task), views,
                 n_views, p, sizeof *p);
    for (size_t i = p->first_stored; !is_epilogue && i < n_views; i++)
        if (ag__view_is_dense(&views[i])) ag__plan_squares(c, i, false);
}

void ag__copy(ag__compiler *c, ag__view to, ag__view from) {
    program  p = {.length = 1, .first_stored = 1, .code = {{.code = AG__OP_INPUT, .x = 0, .stored_in = 1}}};
    ag__view views[] = {from, to};
    add_program(c, &p, views, 2);
}

static bool is_candidate(const ag__compiler *c, ag__id id, const ag__shape *shape) {
    const ag__op    *op    = ag__op_at(c->func, id);
    const ag__value *value = &c->values[id];
    return value->n_uses && !value->view.home && !value->fused_operand &&
           ag__op_is(op->code, AG__ELEMENTWISE) && ag__shape_equal(&op->shape, shape);
}

/* Computes what the chain that ends in `id` reads from outside itself. */
static void need_sources(ag__compiler *c, ag__id id, const ag__shape *shape, bool *in_chain) {
    in_chain[id] = true;
    for (ag__id user = id; user > 0; user--) {
        const ag__op *op = ag__op_at(c->func, user);
        for (size_t i = 0; in_chain[user] && i < op->n_operands; i++)
            if (is_candidate(c, op->operands[i], shape))
                in_chain[op->operands[i]] = true;
            else
                ag__need(c, op->operands[i]);
    }
}

static int register_of(const program_builder *d, ag__id id) {
    for (size_t i = 0; i < d->program.length; i++)
        if (d->value_of[i] == id) return (int)i;
    return -1;
}

static uint8_t append(program_builder *d, ag__id id, ag__instruction op) {
    op.stored_in                       = -1;
    d->value_of[d->program.length]     = id;
    d->program.code[d->program.length] = op;
    return (uint8_t)d->program.length++;
}

/* SiLU and its slope share it. */
static uint8_t sigmoid_of(program_builder *d, uint8_t x) {
    for (size_t i = 0; i < d->program.length; i++)
        if (d->program.code[i].code == AG__OP_SIGMOID && d->program.code[i].x == x) return (uint8_t)i;
    return append(d, 0, (ag__instruction){.code = AG__OP_SIGMOID, .x = x, .y = x});
}

static void add_if_ready(ag__compiler *c, program_builder *d, ag__id id) {
    const ag__op *op = ag__op_at(c->func, id);
    for (size_t i = 0; i < op->n_operands; i++)
        if (!c->values[op->operands[i]].view.home && register_of(d, op->operands[i]) < 0) return;
    uint8_t operands[3] = {0};
    for (size_t i = 0; i < op->n_operands; i++) {
        if (register_of(d, op->operands[i]) < 0) {
            append(d, op->operands[i], (ag__instruction){.code = AG__OP_INPUT, .x = (uint8_t)d->n_views});
            d->views[d->n_views++] = ag__view_broadcast(c->values[op->operands[i]].view, &op->shape);
        }
        operands[i] = (uint8_t)register_of(d, op->operands[i]);
    }
    if (op->n_operands == 1)
        operands[1] = op->code == AG__OP_SILU || op->code == AG__OP_SILU_SLOPE ? sigmoid_of(d, operands[0])
                                                                               : operands[0];
    append(d, id,
           (ag__instruction){op->code, (float)op->attrs.number, operands[0], operands[1], operands[2], 0});
}

/* Stores the results that are used outside the program. The others are never stored. */
static void add_stores(ag__compiler *c, program_builder *d) {
    size_t n_inner_uses[MAX_REGISTERS] = {0};
    d->program.first_stored            = d->n_views;
    for (size_t i = d->program.length; i-- > 0;) {
        ag__instruction *op = &d->program.code[i];
        ag__id           id = d->value_of[i];
        if (op->code == AG__OP_INPUT || id == 0) continue;
        n_inner_uses[op->x]++;
        if (ag__op_at(c->func, id)->n_operands > 1) n_inner_uses[op->y]++;
        if (ag__op_at(c->func, id)->n_operands > 2) n_inner_uses[op->z]++;
        if (c->values[id].n_uses == n_inner_uses[i]) {
            c->values[id].n_uses = 0;
            continue;
        }
        op->stored_in          = (int16_t)d->n_views;
        d->views[d->n_views++] = ag__place(c, id, AG__ANY_ROWS);
    }
}

void ag__lower_elementwise(ag__compiler *c, ag__id id) {
    ag__shape        shape    = ag__shape_of(c->func, id);
    bool            *in_chain = calloc(id + 1, sizeof *in_chain);
    program_builder *d        = malloc(sizeof *d);
    if (in_chain && d) {
        need_sources(c, id, &shape, in_chain);
    } else {
        c->failed = true;
        ag__place(c, id, AG__ANY_ROWS);
    }
    /* A chain that is too long for one program takes several. */
    while (d && !c->values[id].view.home) {
        d->program.length = d->n_views = 0;
        for (ag__id other = 1; other < c->func->ops.count && d->program.length + 4 <= MAX_REGISTERS;
             other++) {
            const ag__op *op = ag__op_at(c->func, other);
            if (op->code == AG__OP_CONST) ag__need(c, other);
            if (is_candidate(c, other, &shape)) add_if_ready(c, d, other);
        }
        if (d->program.length == 0) break; /* only after memory ran out */
        add_stores(c, d);
        add_program(c, &d->program, d->views, d->n_views);
    }
    free(d);
    free(in_chain);
}
