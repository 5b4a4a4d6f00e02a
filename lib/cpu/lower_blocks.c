/* Dequantising a whole weight, for a reader that cannot take its blocks. */
#include "cpu/compiler.h"

enum { TASK_VALUES = 1 << 15 };

/* A row at a time through fp32, since blocks do not unpack to fp16. */
static void run_dequantize(const ag__job *job, size_t task, size_t thread) {
    const ag__shape *shape = &job->views[1].shape;
    size_t           count = *(const size_t *)job->params, cols = shape->dim[3];
    ag__rows values = {ag__workspace(job, thread), cols * sizeof(float), AG__F32}, to = ag__rows_of(job, 1);
    for (size_t row = task * count; row < ag__min((task + 1) * count, shape->dim[1]); row++) {
        ag__operand from = ag__operand_from(ag__weight_of(job, 0), row, 0);
        job->isa->unpack(values, &from, 1, cols);
        job->isa->convert(ag__element(to, row, 0), to.dtype, values.data, AG__F32, cols);
    }
}

void ag__lower_dequantize(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view weight        = ag__as_rows(c, ag__need(c, op->operands[0]));
    ag__view views[2]      = {weight, ag__place(c, result, AG__ANY_ROWS)};
    size_t   rows_per_task = ag__ceil_div(TASK_VALUES, op->shape.dim[3]);
    c->workspace_bytes     = ag__max(c->workspace_bytes, op->shape.dim[3] * sizeof(float));
    ag__add_step(c, run_dequantize, ag__ceil_div(op->shape.dim[1], rows_per_task), views, 2, &rows_per_task,
                 sizeof rows_per_task);
}
