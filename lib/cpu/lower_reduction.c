/* Sums, means, maxima, softmax and largest magnitudes, on dense fp32 seen as [outer][count][inner]. */
#include "cpu/compiler.h"

enum { FROM, TO, N_VIEWS };
enum { TASK_ELEMENTS = 16384, TILE_COLS = 2048 };

typedef struct lines {
    size_t n_outer, count, inner;
    size_t outer_per_task, n_tiles;
    void (*run)(const ag__job *job, const struct lines *l, float *to, const float *from, size_t width);
    size_t result_count; /* 1 or count */
} lines;

/* Each of these takes `width` neighbouring lines, whose elements are l->inner apart. */

static void sum_lines(const ag__job *job, const lines *l, float *to, const float *from, size_t width) {
    bool adds = ag__accumulates(job, TO);
    if (l->inner == 1) {
        *to = job->isa->sum(from, l->count) + (adds ? *to : 0);
        return;
    }
    if (!adds) memcpy(to, from, width * sizeof *to);
    for (size_t i = !adds; i < l->count; i++)
        job->isa->add(to, from + i * l->inner, width);
}

static void mean_lines(const ag__job *job, const lines *l, float *to, const float *from, size_t width) {
    sum_lines(job, l, to, from, width);
    job->isa->scale(to, 1 / (float)l->count, width);
}

static void max_lines(const ag__job *job, const lines *l, float *to, const float *from, size_t width) {
    (void)job;
    memcpy(to, from, width * sizeof *to);
    for (size_t i = 1; i < l->count; i++)
        for (size_t j = 0; j < width; j++)
            to[j] = from[i * l->inner + j] > to[j] ? from[i * l->inner + j] : to[j];
}

static void softmax_lines(const ag__job *job, const lines *l, float *to, const float *from, size_t width) {
    if (l->inner == 1) {
        job->isa->softmax(memcpy(to, from, l->count * sizeof *to), l->count);
        return;
    }
    float    shift[TILE_COLS], ones[TILE_COLS];
    ag__rows x = {(char *)from, l->inner * sizeof *from, AG__F32};
    job->isa->log_sum_exp(shift, x, l->count, width);
    for (size_t i = 0; i < width; i++)
        ones[i] = 1;
    job->isa->scaled_exp((ag__rows){(char *)to, x.pitch_bytes, AG__F32}, x, shift, ones, l->count, width);
}

static void run_lines(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const lines *l     = job->params;
    size_t       first = task / l->n_tiles * l->outer_per_task, col = task % l->n_tiles * TILE_COLS;
    const float *from = (const float *)(void *)ag__address(job, FROM);
    float       *to   = (float *)(void *)ag__address(job, TO);
    for (size_t outer = first; outer < ag__min(first + l->outer_per_task, l->n_outer); outer++) {
        float *results = to + outer * l->result_count * l->inner + col;
        size_t width   = ag__min(TILE_COLS, l->inner - col);
        l->run(job, l, results, from + outer * l->count * l->inner + col, width);
        ag__add_squares(job, TO, task, (ag__rows){(char *)results, 0, AG__F32}, 1, width);
    }
}

static void add_lines(ag__compiler *c, ag__view to, ag__view from, lines l) {
    l.n_outer        = ag__shape_size(&from.shape) / (l.count * l.inner);
    l.n_tiles        = ag__ceil_div(l.inner, TILE_COLS);
    l.outer_per_task = ag__ceil_div(TASK_ELEMENTS, l.count * ag__min(l.inner, TILE_COLS));
    ag__add_step(c, run_lines, ag__ceil_div(l.n_outer, l.outer_per_task) * l.n_tiles, (ag__view[]){from, to},
                 N_VIEWS, &l, sizeof l);
}

void ag__sum_into(ag__compiler *c, ag__view to, ag__view from, size_t count, size_t inner) {
    add_lines(c, to, from, (lines){.count = count, .inner = inner, .run = sum_lines, .result_count = 1});
    ag__plan_squares(c, TO, false);
}

static void abs_max_lines(const ag__job *job, const lines *l, float *to, const float *from, size_t width) {
    (void)width;
    *to = job->isa->abs_max(from, l->count);
}

/* The largest magnitude in each row, then the largest of those. */
static void lower_abs_max(ag__compiler *c, ag__view x, ag__id result) {
    size_t   n_rows = ag__shape_rows(&x.shape);
    ag__view by_row = ag__temporary_view(c, (ag__shape){1, {n_rows}}, AG__F32);
    lines    l = {.count = ag__shape_width(&x.shape), .inner = 1, .run = abs_max_lines, .result_count = 1};
    add_lines(c, by_row, x, l);
    l.count = n_rows;
    add_lines(c, ag__place(c, result, AG__DENSE_FLOATS), by_row, l);
}

void ag__lower_reduction(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view x = ag__as_floats(c, ag__need(c, op->operands[0]));
    if (op->code == AG__OP_PEAK) {
        lower_abs_max(c, x, result);
        return;
    }
    size_t count = x.shape.dim[op->attrs.axis],
           inner = ag__view_dense(x.shape, AG__F32).stride[op->attrs.axis];
    ag__view to  = ag__place(c, result, AG__DENSE_FLOATS);
    if (op->code == AG__OP_REDUCE_SUM)
        ag__sum_into(c, to, x, count, inner);
    else if (op->code == AG__OP_REDUCE_MAX)
        add_lines(c, to, x, (lines){.count = count, .inner = inner, .run = max_lines, .result_count = 1});
    else if (op->code == AG__OP_REDUCE_MEAN)
        add_lines(c, to, x, (lines){.count = count, .inner = inner, .run = mean_lines, .result_count = 1});
    else
        add_lines(c, to, x,
                  (lines){.count = count, .inner = inner, .run = softmax_lines, .result_count = count});
}
