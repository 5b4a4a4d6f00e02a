/* The ANE's int8 on the CPU, which needs it to check the engine and to take over from it. */
#include "cpu/compiler.h"

enum { ROWS_PER_TASK = 64 };

/* views[0] is dense fp32. views[1] is int8, or fp32 that is to be rounded, with evenly spaced rows. */
static void widen_or_round(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const ag__view *from   = &job->views[1];
    const void     *source = ag__address(job, 1);
    size_t          width = ag__shape_width(&from->shape), n_rows = ag__shape_rows(&from->shape);
    size_t          pitch = from->shape.rank > 1 ? from->stride[from->shape.rank - 2] : width;
    for (size_t row = task * ROWS_PER_TASK; row < ag__min((task + 1) * ROWS_PER_TASK, n_rows); row++) {
        float *to = (float *)ag__address(job, 0) + row * width;
        if (from->dtype == AG__I8)
            for (size_t i = 0; i < width; i++)
                to[i] = AG__I8_UNIT * (float)((const int8_t *)source)[row * pitch + i];
        else
            for (size_t i = 0; i < width; i++)
                to[i] = AG__I8_UNIT * (float)ag__float_to_i8(((const float *)source)[row * width + i]);
    }
}

static ag__view as_fixed_point(ag__compiler *c, ag__view from) {
    ag__view views[2] = {ag__temporary_view(c, from.shape, AG__F32), from};
    ag__add_step(c, widen_or_round, ag__ceil_div(ag__shape_rows(&from.shape), ROWS_PER_TASK), views, 2, NULL,
                 0);
    return views[0];
}

ag__view ag__widen_int8(ag__compiler *c, ag__view leaf) {
    return leaf.dtype == AG__I8 ? as_fixed_point(c, leaf) : leaf;
}

void ag__lower_round_to_int8(ag__compiler *c, const ag__op *op, ag__id result) {
    c->values[result].view = as_fixed_point(c, ag__as_floats(c, ag__need(c, op->operands[0])));
}
