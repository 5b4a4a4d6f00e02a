/* A matmul by cblas_sgemm. A weight that is not fp32 is widened a strip of its stored rows at a time: all
 * threads widen the strip, and then one calls the BLAS, which has threads of its own. */
#include "base/blas.h"
#include "cpu/matmul.h"

enum { STRIP = PACKED_B }; /* the view that a widened strip takes */
enum { STRIP_ELEMENTS = 1 << 20, MIN_STRIP_ROWS = 128, TASK_ROWS = 16 };

typedef struct blas_step {
    ag__matmul_shape shape;
    size_t           first, height, width; /* the strip, in stored rows and columns of A */
} blas_step;

static ag__rows strip_of(const ag__job *job) {
    return (ag__rows){ag__address(job, STRIP), ((const blas_step *)job->params)->width * sizeof(float),
                      AG__F32};
}

static void run_widen(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const blas_step *p   = job->params;
    size_t           row = task * TASK_ROWS;
    ag__operand      a   = ag__matrix(job, A, p->shape.a_transposed, 0);
    a.rows               = ag__rows_from(a.rows, p->first + row, 0);
    job->isa->unpack(ag__rows_from(strip_of(job), row, 0), &a, ag__min(TASK_ROWS, p->height - row), p->width);
}

/* BLAS wants a pitch of at least a row, even where there is only one row. */
static int blas_pitch(ag__rows rows, size_t width) {
    return (int)ag__max(rows.pitch_bytes / sizeof(float), width);
}

/* A strip gives some rows of C. That of a transposed A gives some terms of all of them. */
static void run_blas(const ag__job *job, size_t task, size_t thread) {
    (void)task, (void)thread;
    const blas_step        *p = job->params;
    const ag__matmul_shape *s = &p->shape;
    size_t m = s->a_transposed ? s->m : p->height, first_row = s->a_transposed ? 0 : p->first;
    size_t k = s->a_transposed ? p->height : s->k, first_k = s->a_transposed ? p->first : 0;
    for (size_t i = 0; i < ag__batch_size(&job->views[C]); i++) {
        ag__rows a = job->views[STRIP].home ? strip_of(job) : ag__matrix(job, A, s->a_transposed, i).rows;
        ag__rows b = ag__operand_from(ag__matrix(job, B, s->b_transposed, i), first_k, 0).rows;
        ag__rows c = ag__rows_from(ag__matmul_result(job, i), first_row, 0);
        ag__rows addend = first_k ? c : ag__rows_from(ag__matmul_addend(job, i), first_row, 0);
        for (size_t row = 0; addend.data && addend.data != c.data && row < m; row++)
            job->isa->convert(ag__element(c, row, 0), AG__F32, ag__element(addend, row, 0), addend.dtype,
                              s->n);
        cblas_sgemm(CblasRowMajor, s->a_transposed ? CblasTrans : CblasNoTrans,
                    s->b_transposed ? CblasTrans : CblasNoTrans, (int)m, (int)s->n, (int)k, 1, (void *)a.data,
                    blas_pitch(a, p->width), (void *)b.data, blas_pitch(b, s->b_transposed ? k : s->n),
                    addend.data ? 1 : 0, (void *)c.data, blas_pitch(c, s->n));
    }
}

void ag__add_blas(ag__compiler *c, ag__matmul_shape shape, ag__view *views) {
    size_t    n_rows = shape.a_transposed ? shape.k : shape.m;
    blas_step p      = {shape, 0, n_rows, shape.a_transposed ? shape.m : shape.k};
    bool      widens = views[A].dtype != AG__F32 || views[A].format != AG__DENSE;
    if (widens) {
        p.height =
            ag__ceil_div(n_rows, ag__ceil_div(n_rows, ag__max(STRIP_ELEMENTS / p.width, MIN_STRIP_ROWS)));
        views[STRIP] = ag__temporary_view(c, ag__shape4(1, p.height, 1, p.width), AG__F32);
    }
    for (; p.first < n_rows; p.first += p.height) {
        p.height = ag__min(p.height, n_rows - p.first);
        if (widens)
            ag__add_step(c, run_widen, ag__ceil_div(p.height, TASK_ROWS), views, N_VIEWS, &p, sizeof p);
        ag__add_step(c, run_blas, 1, views, N_VIEWS, &p, sizeof p);
    }
}
