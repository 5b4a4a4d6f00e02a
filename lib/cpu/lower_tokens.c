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

/* Each task takes the rows that fit in its cache, and gives one row. */
static void run_log_sum_exp(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const ag__shape *shape = &job->views[0].shape;
    size_t           count = *(const size_t *)job->params, row = task * count;
    job->isa->log_sum_exp((float *)(void *)ag__element(ag__rows_of(job, 1), task, 0),
                          ag__rows_from(ag__rows_of(job, 0), row, 0), ag__min(count, shape->dim[1] - row),
                          shape->dim[3]);
}

static float element(ag__rows rows, size_t row, size_t col) {
    return ag__dtype_get(ag__element(rows, row, col), rows.dtype, 0);
}

static void run_loss(const ag__job *job, size_t task, size_t thread) {
    (void)task, (void)thread;
    for (size_t col = 0; col < job->views[0].shape.dim[3]; col++) {
        int32_t target = ids_of(job, 2)[col];
        floats_of(job, 3)[col] =
            target < 0 ? 0 : floats_of(job, 1)[col] - element(ag__rows_of(job, 0), (size_t)target, col);
    }
}

/* scale (softmax - one-hot), and 0 where there is no target */
static void run_loss_dx(const ag__job *job, size_t task, size_t thread) {
    const ag__shape *shape  = &job->views[0].shape;
    size_t           n_cols = shape->dim[3], first = task * rows_per_task(n_cols);
    size_t           count   = ag__min(rows_per_task(n_cols), shape->dim[1] - first);
    const int32_t   *targets = ids_of(job, 2);
    const float     *shift = floats_of(job, 1), *scales = floats_of(job, 3);
    size_t           scale_step = job->views[3].shape.dim[3] > 1;
    ag__rows         logits = ag__rows_of(job, 0), out = ag__rows_of(job, 4);
    float           *factor = ag__workspace(job, thread);
    for (size_t col = 0; col < n_cols; col++)
        factor[col] = targets[col] < 0 ? 0 : scales[col * scale_step];
    job->isa->scaled_exp(ag__rows_from(out, first, 0), ag__rows_from(logits, first, 0), shift, factor, count,
                         n_cols);
    for (size_t col = 0; col < n_cols; col++) {
        size_t row = (size_t)targets[col];
        if (targets[col] >= 0 && row >= first && row < first + count)
            ag__dtype_set(ag__element(out, row, col), out.dtype, 0,
                          factor[col] * expm1f(element(logits, row, col) - shift[col]));
    }
}

/* The log-sum-exp of the tasks' results is that of the whole. */
static void lower_log_sum_exp(ag__compiler *c, ag__view x, ag__id result) {
    size_t count = ag__max(rows_per_task(x.shape.dim[3]), 128), n_tasks = ag__ceil_div(x.shape.dim[1], count);
    ag__view to = n_tasks == 1 ? ag__place(c, result, AG__FLOAT_ROWS)
                               : ag__temporary_view(c, ag__shape4(1, n_tasks, 1, x.shape.dim[3]), AG__F32);
    ag__add_step(c, run_log_sum_exp, n_tasks, (ag__view[]){x, to}, 2, &count, sizeof count);
    if (n_tasks > 1) lower_log_sum_exp(c, to, result);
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
    size_t      n_row_tasks = ag__ceil_div(n_rows, rows_per_task(n_cols));
    size_t      n_tasks = 1, n_floats = 0;
    ag__step_fn run = run_loss;
    if (op->code == AG__OP_GATHER) {
        run = run_gather, n_tasks = ag__ceil_div(n_cols, TOKEN_BLOCK), n_floats = TOKEN_BLOCK * n_rows;
    } else if (op->code == AG__OP_SCATTER) {
        ag__add_step(c, run_clear, n_row_tasks, out, 1, NULL, 0);
        run = run_scatter, n_tasks = ag__ceil_div(n_cols, CHANNEL_BLOCK);
    } else if (op->code == AG__OP_LOSS_DX) {
        run = run_loss_dx, n_tasks = n_row_tasks, n_floats = n_cols;
    }
    c->workspace_bytes = ag__max(c->workspace_bytes, n_floats * sizeof(float));
    ag__add_step(c, run, n_tasks, views, op->n_operands + 1, NULL, 0);
    if (op->code == AG__OP_SCATTER) ag__plan_squares(c, op->n_operands, true);
}
