/* The sums of squares of a kernel's gradients. The step that writes a gradient takes them, a tile at a time,
 * while the tile is in the cache. Each task has its own sum, so the total does not depend on which thread
 * ran it. */
#include "cpu/compiler.h"

void ag__plan_squares(ag__compiler *c, size_t view_index, bool is_sparse) {
    if (c->failed) return;
    ag__cpu_kernel *kernel = c->kernel;
    ag__step       *step   = &kernel->steps.items[kernel->steps.count - 1];
    ag__view       *view   = &step->views[view_index];
    if (view->home != AG__IN_PORT || view->index < kernel->n_inputs) return;
    const ag__port *port = &c->func->outputs.items[view->index - kernel->n_inputs];
    if (!port->is_gradient ||
        ag__shape_size(&view->shape) != ag__shape_size(&ag__op_at(c->func, port->value)->shape))
        return;

    view->squares         = ag__arena_alloc(&kernel->arena, step->n_tasks, sizeof *view->squares);
    ag__task_squares *own = view->squares ? AG__PUSH(&kernel->squares) : NULL;
    if (own)
        *own = (ag__task_squares){view->index - kernel->n_inputs, view->squares, step->n_tasks, is_sparse};
    c->failed |= !own;
}

void ag__add_squares(const ag__job *job, size_t view_index, size_t task, ag__rows tile, size_t n_rows,
                     size_t n_cols) {
    double *squares = job->views[view_index].squares, sum = 0;
    if (!squares) return;
    if (tile.pitch_bytes == n_cols * sizeof(float)) n_cols *= n_rows, n_rows = 1;
    for (size_t row = 0; row < n_rows; row++)
        sum += job->isa->sum_squares((const float *)(void *)ag__element(tile, row, 0), n_cols);
    squares[task] += sum;
}

void ag__clear_squares(const ag__cpu_kernel *kernel) {
    for (size_t i = 0; i < kernel->squares.count; i++)
        memset(kernel->squares.items[i].sums, 0, kernel->squares.items[i].n_tasks * sizeof(double));
}

ag__squares ag__cpu_squares(const ag__cpu_kernel *kernel, size_t output) {
    ag__squares found = {0};
    for (size_t i = 0; i < kernel->squares.count; i++) {
        const ag__task_squares *own = &kernel->squares.items[i];
        if (own->output != output) continue;
        found = (ag__squares){.is_known = true, .is_change = own->is_sparse};
        for (size_t task = 0; task < own->n_tasks; task++)
            found.sum += own->sums[task];
    }
    return found;
}
