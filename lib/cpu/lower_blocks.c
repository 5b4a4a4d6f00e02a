/* Dequantising a whole weight, for a reader that cannot take its blocks. */
#include "cpu/compiler.h"

enum { TASK_VALUES = 1 << 15 };

typedef struct dequantizing {
    ag__block_format format;
    size_t           rows_per_task;
} dequantizing;

static void run_dequantize(const ag__job *job, size_t task, size_t thread) {
    const dequantizing *d     = job->params;
    const ag__shape    *shape = &job->views[1].shape;
    size_t              cols = shape->dim[3], row_bytes = ag__stored_bytes(d->format, AG__F32, cols);
    float              *values = ag__workspace(job, thread);
    for (size_t row = task * d->rows_per_task; row < ag__min((task + 1) * d->rows_per_task, shape->dim[1]);
         row++) {
        ag__dequantize(values, ag__address(job, 0) + row * row_bytes, d->format, cols);
        job->isa->convert(ag__element(ag__rows_of(job, 1), row, 0), job->views[1].dtype, values, AG__F32,
                          cols);
    }
}

void ag__lower_dequantize(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view     views[2] = {ag__need(c, op->operands[0]), ag__place(c, result, AG__ANY_ROWS)};
    size_t       cols     = ag__shape_width(&op->shape);
    dequantizing d        = {AG__DENSE, ag__ceil_div(TASK_VALUES, cols)};
    for (size_t i = 0; i < c->func->inputs.count; i++)
        if (c->func->inputs.items[i].value == op->operands[0]) d.format = c->func->inputs.items[i].format;
    if (d.format == AG__DENSE) {
        ag__copy(c, views[1], views[0]);
        return;
    }
    c->workspace_bytes = ag__max(c->workspace_bytes, cols * sizeof(float));
    ag__add_step(c, run_dequantize, ag__ceil_div(op->shape.dim[1], d.rows_per_task), views, 2, &d, sizeof d);
}
