/* The host's ops on token ids: the embedding and the loss. Ids are known to be in range. */
#include "cpu/compiler.h"

#include <math.h>

enum { TOKEN_BLOCK = 16, CHANNEL_BLOCK = 64, TASK_ELEMENTS = 32 * 1024 };

static const int32_t *ids_of(const ag__job *job, size_t view_index) {
    return (const int32_t *)(void *)ag__address(job, view_index);
}

static float *floats_of(const ag__job *job, size_t view_index) {
    return (float *)(void *)ag__address(job, view_index);
}

/* In each step the views are the op's operands, then its result. */

static void run_gather(const ag__job *job, size_t task, size_t thread) {
    ag__operand table = ag__weight_of(job, 0);
    size_t      width = job->views[0].shape.dim[3], first = task * TOKEN_BLOCK;
    size_t      count = ag__min(TOKEN_BLOCK, job->views[1].shape.dim[3] - first);
    ag__rows    rows  = {ag__workspace(job, thread), width * sizeof(float), AG__F32};
    for (size_t i = 0; i < count; i++) {
        ag__operand token = ag__operand_from(table, (size_t)ids_of(job, 1)[first + i], 0);
        job->isa->unpack(ag__rows_from(rows, i, 0), &token, 1, width);
    }
    job->isa->transpose(ag__rows_from(ag__rows_of(job, 2), 0, first), rows, count, width);
}

static size_t rows_per_task(size_t width) {
    return ag__ceil_div(TASK_ELEMENTS, ag__max(width, 1));
}

static void run_clear(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const ag__shape *shape = &job->views[0].shape;
    size_t           count = rows_per_task(shape->dim[3]);
    if (ag__accumulates(job, 0)) return;
    for (size_t row = task * count; row < ag__min((task + 1) * count, shape->dim[1]); row++)
        memset(ag__element(ag__rows_of(job, 0), row, 0), 0, shape->dim[3] * sizeof(float));
}

/* A task has some channels of all tokens, so a repeated token is always summed in the same order. */
static void run_scatter(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    float    block[TOKEN_BLOCK][CHANNEL_BLOCK];
    size_t   channel = task * CHANNEL_BLOCK, n_tokens = job->views[0].shape.dim[3];
    size_t   width   = ag__min(CHANNEL_BLOCK, job->views[0].shape.dim[1] - channel);
    ag__rows rows    = {(char *)block, sizeof block[0], AG__F32};
    double  *squares = job->views[2].squares, change = 0;
    for (size_t first = 0; first < n_tokens; first += TOKEN_BLOCK) {
        size_t count = ag__min(TOKEN_BLOCK, n_tokens - first);
        job->isa->transpose(rows, ag__rows_from(ag__rows_of(job, 0), channel, first), width, count);
        for (size_t i = 0; i < count; i++) {
            float *sum =
                (float *)(void *)ag__element(ag__rows_of(job, 2), (size_t)ids_of(job, 1)[first + i], channel);
            if (squares) change -= job->isa->sum_squares(sum, width);
            job->isa->add(sum, block[i], width);
            if (squares) change += job->isa->sum_squares(sum, width);
        }
    }
    if (squares) squares[task] = change;
}

/* The loss's steps cut the logits into tiles that fit in the cache. With many tokens, a thread keeps to those
 * that it has in the head's matmuls. */
typedef struct logit_tiles {
    size_t height, width, n_row_tasks, n_tasks;
} logit_tiles;

typedef struct logit_tile {
    size_t row, n_rows, col, n_cols;
} logit_tile;

static logit_tiles cut_logits(const ag__compiler *c, const ag__shape *shape, size_t min_height) {
    size_t n_cols      = shape->dim[3];
    size_t width       = ag__round_up(ag__ceil_div(n_cols, ag__column_parts(c, n_cols)), TOKEN_BLOCK);
    size_t height      = ag__max(rows_per_task(n_cols), min_height),
           n_row_tasks = ag__ceil_div(shape->dim[1], height);
    return (logit_tiles){height, width, n_row_tasks, n_row_tasks * ag__ceil_div(n_cols, width)};
}

static logit_tile logit_tile_of(const ag__job *job, size_t task) {
    const logit_tiles *t     = job->params;
    const ag__shape   *shape = &job->views[0].shape;
    size_t             row = task % t->n_row_tasks * t->height, col = task / t->n_row_tasks * t->width;
    return (logit_tile){row, ag__min(t->height, shape->dim[1] - row), col,
                        ag__min(t->width, shape->dim[3] - col)};
}

/* Each tile gives one row. */
static void run_log_sum_exp(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const logit_tiles *tiles = job->params;
    logit_tile         own   = logit_tile_of(job, task);
    job->isa->log_sum_exp(
        (float *)(void *)ag__element(ag__rows_of(job, 1), task % tiles->n_row_tasks, own.col),
        ag__rows_from(ag__rows_of(job, 0), own.row, own.col), own.n_rows, own.n_cols);
}

static float element(ag__rows rows, size_t row, size_t col) {
    return ag__dtype_get(ag__element(rows, row, col), rows.dtype, 0);
}

static void run_loss(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    logit_tile own = logit_tile_of(job, task);
    for (size_t col = own.col; col < own.col + own.n_cols; col++) {
        int32_t target = ids_of(job, 2)[col];
        floats_of(job, 3)[col] =
            target < 0 ? 0 : floats_of(job, 1)[col] - element(ag__rows_of(job, 0), (size_t)target, col);
    }
}

/* scale (softmax - one-hot), and 0 where there is no target */
static void run_loss_dx(const ag__job *job, size_t task, size_t thread) {
    logit_tile     own        = logit_tile_of(job, task);
    const int32_t *targets    = ids_of(job, 2) + own.col;
    size_t         scale_step = job->views[3].shape.dim[3] > 1;
    const float   *shift = floats_of(job, 1) + own.col, *scales = floats_of(job, 3) + own.col * scale_step;
    ag__rows       logits = ag__rows_from(ag__rows_of(job, 0), own.row, own.col);
    ag__rows       out    = ag__rows_from(ag__rows_of(job, 4), own.row, own.col);
    float         *factor = ag__workspace(job, thread);
    for (size_t col = 0; col < own.n_cols; col++)
        factor[col] = targets[col] < 0 ? 0 : scales[col * scale_step];
    job->isa->scaled_exp(out, logits, shift, factor, own.n_rows, own.n_cols);
    for (size_t col = 0; col < own.n_cols; col++) {
        size_t row = (size_t)targets[col] - own.row;
        if (targets[col] >= 0 && row < own.n_rows)
            ag__dtype_set(ag__element(out, row, col), out.dtype, 0,
                          factor[col] * expm1f(element(logits, row, col) - shift[col]));
    }
}

/* The log-sum-exp of the tiles' results is that of the whole. */
static void lower_log_sum_exp(ag__compiler *c, ag__view x, ag__id result) {
    logit_tiles tiles = cut_logits(c, &x.shape, 128);
    ag__view    to    = tiles.n_row_tasks == 1
                            ? ag__place(c, result, AG__FLOAT_ROWS)
                            : ag__temporary_view(c, ag__shape4(1, tiles.n_row_tasks, 1, x.shape.dim[3]), AG__F32);
    ag__add_step(c, run_log_sum_exp, tiles.n_tasks, (ag__view[]){x, to}, 2, &tiles, sizeof tiles);
    if (tiles.n_row_tasks > 1) lower_log_sum_exp(c, to, result);
}

void ag__lower_token_op(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view views[AG__MAX_OPERANDS + 1] = {{0}};
    for (size_t i = 0; i < op->n_operands; i++) {
        views[i] = ag__as_rows(c, ag__need(c, op->operands[i]));
        if (i > 0 && views[i].dtype != AG__I32) views[i] = ag__as_floats(c, views[i]);
    }
    if (op->code == AG__OP_LOG_SUM_EXP) {
        lower_log_sum_exp(c, views[0], result);
        return;
    }
    bool      needs_floats = op->code == AG__OP_SCATTER || op->code == AG__OP_LOSS;
    ag__view *out          = &views[op->n_operands];
    *out                   = ag__place(c, result, needs_floats ? AG__FLOAT_ROWS : AG__ANY_ROWS);

    size_t      n_rows = op->shape.dim[1], n_cols = op->shape.dim[3];
    size_t      n_tasks, n_floats                 = 0;
    logit_tiles tiles = {0};
    ag__step_fn run;
    if (op->code == AG__OP_GATHER) {
        run = run_gather, n_tasks = ag__ceil_div(n_cols, TOKEN_BLOCK), n_floats = TOKEN_BLOCK * n_rows;
    } else if (op->code == AG__OP_SCATTER) {
        ag__add_step(c, run_clear, ag__ceil_div(n_rows, rows_per_task(n_cols)), out, 1, NULL, 0);
        run = run_scatter, n_tasks = ag__ceil_div(n_cols, CHANNEL_BLOCK);
    } else if (op->code == AG__OP_LOSS_DX) {
        tiles = cut_logits(c, &views[0].shape, 1);
        run = run_loss_dx, n_tasks = tiles.n_tasks, n_floats = n_cols;
    } else {
        tiles = cut_logits(c, &views[0].shape, views[0].shape.dim[1]);
        run = run_loss, n_tasks = tiles.n_tasks;
    }
    c->workspace_bytes = ag__max(c->workspace_bytes, n_floats * sizeof(float));
    ag__add_step(c, run, n_tasks, views, op->n_operands + 1, &tiles, sizeof tiles);
    if (op->code == AG__OP_SCATTER) ag__plan_squares(c, op->n_operands, true);
}
