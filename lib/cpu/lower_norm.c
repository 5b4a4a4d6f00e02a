/* RMSNorm, LayerNorm and RoPE. A task is one group of channels on a tile of tokens. */
#include "cpu/compiler.h"

enum { MIN_TASK_ELEMENTS = 4096 };

typedef struct tiling {
    size_t    group, n_groups, groups_per_task, n_group_tasks;
    size_t    n_cols, width;
    ag__attrs attrs;
} tiling;

static tiling make_tiling(const ag__op *op, const ag__view *x, size_t group, size_t width) {
    tiling s = {
        .group = group, .n_groups = x->shape.dim[1] / group, .n_cols = x->shape.dim[3], .width = width};
    s.groups_per_task = ag__ceil_div(MIN_TASK_ELEMENTS, group * ag__min(width, s.n_cols));
    s.n_group_tasks   = ag__ceil_div(s.n_groups, s.groups_per_task);
    s.attrs           = op->attrs;
    return s;
}

static size_t count_tasks(const tiling *s) {
    return s->n_group_tasks * ag__ceil_div(s->n_cols, s->width);
}

typedef struct tile {
    size_t first_group, end_group, col, n_cols;
} tile;

static tile tile_of(const tiling *s, size_t task) {
    size_t first = task % s->n_group_tasks * s->groups_per_task, col = task / s->n_group_tasks * s->width;
    return (tile){first, ag__min(first + s->groups_per_task, s->n_groups), col,
                  ag__min(s->width, s->n_cols - col)};
}

/* ---- The norms ---- */

enum { X, GAIN, DY, ADDEND, OUT, DGAIN_PARTIALS, N_NORM_VIEWS };

static void run_norm(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const tiling *s        = job->params;
    tile          own      = tile_of(s, task);
    float        *partials = (float *)(void *)ag__address(job, DGAIN_PARTIALS);
    for (size_t group = own.first_group; group < own.end_group; group++) {
        size_t   row  = group * s->group;
        ag__norm norm = {
            .x           = ag__rows_from(ag__rows_of(job, X), row, own.col),
            .dy          = ag__rows_from(ag__rows_of(job, DY), row, own.col),
            .addend      = ag__rows_from(ag__rows_of(job, ADDEND), row, own.col),
            .out         = ag__rows_from(ag__rows_of(job, OUT), row, own.col),
            .gain        = (const float *)(void *)ag__address(job, GAIN),
            .dgain       = partials ? partials + (own.col / s->width * s->n_groups + group) * s->group : NULL,
            .n_rows      = s->group,
            .n_cols      = own.n_cols,
            .epsilon     = (float)s->attrs.number,
            .gain_offset = (float)s->attrs.gain_offset,
            .is_centered = s->attrs.centered,
        };
        (norm.dy.data ? job->isa->norm_backward : job->isa->norm)(&norm);
    }
}

/* dx and dgain come from one pass where both are wanted. */
void ag__lower_norm(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view views[N_NORM_VIEWS] = {{0}};
    views[X]                     = ag__as_rows(c, ag__need(c, op->operands[0]));
    views[GAIN]                  = ag__as_floats(c, ag__need(c, op->operands[1]));
    if (op->code != AG__OP_RMS_NORM) views[DY] = ag__as_rows(c, ag__need(c, op->operands[2]));
    views[ADDEND] = ag__addend(c, result);
    if (op->code != AG__OP_RMS_NORM_DGAIN) views[OUT] = ag__place(c, result, AG__ANY_ROWS);

    size_t n_cols     = views[X].shape.dim[3];
    size_t n_parts    = ag__round_up(ag__ceil_div(n_cols, AG__NORM_COLS), c->cpu->n_threads);
    size_t width      = ag__round_up(ag__ceil_div(n_cols, n_parts), 32);
    tiling s          = make_tiling(op, &views[X], views[GAIN].shape.dim[1], width);
    size_t n_partials = s.n_groups * ag__ceil_div(s.n_cols, s.width);
    ag__id dgain      = op->code == AG__OP_RMS_NORM         ? 0
                        : op->code == AG__OP_RMS_NORM_DGAIN ? result
                                                            : ag__sibling(c, op, AG__OP_RMS_NORM_DGAIN);
    if (dgain) views[DGAIN_PARTIALS] = ag__temporary_view(c, ag__shape4(1, n_partials, 1, s.group), AG__F32);
    ag__add_step(c, run_norm, count_tasks(&s), views, N_NORM_VIEWS, &s, sizeof s);
    if (dgain)
        ag__sum_into(c, ag__place(c, dgain, AG__DENSE_FLOATS), views[DGAIN_PARTIALS], n_partials, s.group);
}

/* ---- RoPE ---- */

enum { ROPE_X, COSINE, SINE, ROPE_Y, N_ROPE_VIEWS };

static void run_rope(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const tiling *s   = job->params;
    tile          own = tile_of(s, task);
    ag__prefetch(ag__rows_from(ag__rows_of(job, ROPE_Y), own.first_group * s->group, own.col),
                 own.n_cols > 1 ? (own.end_group - own.first_group) * s->group : 0, own.n_cols, true);
    size_t n_pairs = job->views[COSINE].shape.dim[1];
    for (size_t head = own.first_group; head < own.end_group; head++) {
        ag__rows x = ag__rows_from(ag__rows_of(job, ROPE_X), head * s->group, own.col);
        ag__rows y = ag__rows_from(ag__rows_of(job, ROPE_Y), head * s->group, own.col);
        job->isa->rope(y, x, ag__rows_from(ag__rows_of(job, COSINE), 0, own.col),
                       ag__rows_from(ag__rows_of(job, SINE), 0, own.col), (float)s->attrs.number, n_pairs,
                       own.n_cols);
        for (size_t row = 2 * n_pairs; row < s->group; row++) /* the channels that are not rotated */
            job->isa->convert(ag__element(y, row, 0), y.dtype, ag__element(x, row, 0), x.dtype, own.n_cols);
    }
}

void ag__lower_rope(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view views[N_ROPE_VIEWS];
    for (size_t i = 0; i < ROPE_Y; i++)
        views[i] = ag__as_rows(c, ag__need(c, op->operands[i]));
    views[ROPE_Y]   = ag__place(c, result, AG__ANY_ROWS);
    size_t n_cols   = op->shape.dim[3],
           head_dim = ag__rope_head_dim(op, op->shape.dim[1], views[COSINE].shape.dim[1]);
    /* Where there are fewer heads than threads, the tokens are shared too. */
    size_t n_parts =
        ag__max(ag__column_parts(c, n_cols), ag__ceil_div(c->cpu->n_threads * head_dim, op->shape.dim[1]));
    tiling s = make_tiling(op, &views[ROPE_X], head_dim, ag__round_up(ag__ceil_div(n_cols, n_parts), 32));
    ag__add_step(c, run_rope, count_tasks(&s), views, N_ROPE_VIEWS, &s, sizeof s);
}
