/* A matmul with a few columns, as in decoding. A task is some bands of A, which is read where it lies. */
#include "cpu/matmul.h"

enum { TASK_BYTES = 64 * 1024 };

typedef struct dots_step {
    ag__matmul_shape    shape;
    const ag__dots_isa *dots;
    size_t              bands_per_task, packed_bytes;
} dots_step;

static void run_dots(const ag__job *job, size_t task, size_t thread) {
    const dots_step *p     = job->params;
    size_t           first = task * p->bands_per_task;
    ag__rows         b     = ag__matrix(job, B, false, 0).rows;
    ag__panel_key key = {job->cpu->n_runs, p->dots, b.data, 0, p->shape.b_key, p->shape.n, p->shape.k, false};
    void         *packed;
    if (!ag__find_panel(ag__panels_of(job, thread), &key, p->packed_bytes, &packed))
        p->dots->pack(packed, b, p->shape.k, p->shape.n);
    p->dots->multiply(&(ag__dots){ag__matrix(job, A, false, 0), packed, p->shape.m, p->shape.n, p->shape.k,
                                  ag__matmul_result(job, 0), ag__matmul_addend(job, 0), first,
                                  ag__min(first + p->bands_per_task, ag__count_bands(p->shape.m))});
}

void ag__add_dots(ag__compiler *c, ag__matmul_shape shape, ag__view *views) {
    const ag__isa *isa = c->cpu->isa;
    dots_step      p   = {shape, .dots = views[A].format == AG__DENSE ? isa->dots_f32 : isa->dots_integer};
    size_t         n_bands = ag__count_bands(shape.m),
           row_bytes       = ag__stored_bytes(views[A].format, views[A].dtype, shape.k);
    size_t n_tasks         = ag__ceil_div(shape.m * row_bytes, TASK_BYTES);
    if (shape.m * row_bytes > TASK_BYTES / 2) n_tasks = ag__round_up(n_tasks, c->cpu->n_threads);
    p.bands_per_task = ag__ceil_div(n_bands, n_tasks);
    p.packed_bytes   = p.dots->packed_bytes(shape.k, shape.n);
    ag__reserve_panel(c, p.packed_bytes);
    ag__add_step(c, run_dots, ag__ceil_div(n_bands, p.bands_per_task), views, N_VIEWS, &p, sizeof p);
}
