/* Dequantising a whole weight, for a reader that cannot take its blocks. */
#include "cpu/compiler.h"

enum { TASK_VALUES = 1 << 15 };

static void run_dequantize(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const ag__shape *shape = &job->views[1].shape;
    size_t           count = *(const size_t *)job->params, first = task * count;
    ag__operand      from = ag__operand_from(ag__weight_of(job, 0), first, 0);
    job->isa->unpack(ag__rows_from(ag__rows_of(job, 1), first, 0), &from,
                     ag__min(count, shape->dim[1] - first), shape->dim[3]);
}

void ag__lower_dequantize(ag__compiler *c, const ag__op *op, ag__id result) {
    ag__view weight        = ag__as_rows(c, ag__need(c, op->operands[0]));
    ag__view views[2]      = {weight, ag__place(c, result, AG__ANY_ROWS)};
    size_t   rows_per_task = ag__ceil_div(TASK_VALUES, op->shape.dim[3]);
    ag__add_step(c, run_dequantize, ag__ceil_div(op->shape.dim[1], rows_per_task), views, 2, &rows_per_task,
                 sizeof rows_per_task);
}
