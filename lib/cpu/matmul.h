/* A matmul's step: C[m][n] = A[m][k] B[k][n] + addend. lower_matmul.c finds the operands, and chooses
 * between the GEMM, dot products and the BLAS. */
#ifndef AG_CPU_MATMUL_H
#define AG_CPU_MATMUL_H

#include "cpu/compiler.h"
#include "cpu/isa/matmul.h"

/* The step's views. Each is a batch of matrices with five axes. SUMS is C so far, where k goes in parts. */
enum { A, B, C, ADDEND, PACKED_B, SUMS, N_VIEWS };
enum { ROW = AG__MAX_RANK - 2, COL = AG__MAX_RANK - 1 };

typedef struct ag__matmul_shape {
    size_t m, n, k;
    bool   a_transposed, b_transposed;
    size_t b_key; /* identifies B: twice its id, plus 1 if the op transposes it */
} ag__matmul_shape;

void ag__add_gemm(ag__compiler *c, ag__matmul_shape shape, ag__view *views);
/* For a few columns. Neither operand is transposed, and there is no batch. */
void ag__add_dots(ag__compiler *c, ag__matmul_shape shape, ag__view *views);
/* B and C are fp32. So is A, if there is a batch. */
void ag__add_blas(ag__compiler *c, ag__matmul_shape shape, ag__view *views);

static inline size_t ag__batch_size(const ag__view *view) {
    return view->shape.dim[0] * view->shape.dim[1] * view->shape.dim[2];
}

/* One matrix of the batch. */
static inline ag__operand ag__matrix(const ag__job *job, size_t view_index, bool transposed,
                                     size_t batch_index) {
    const ag__view *view  = &job->views[view_index];
    size_t          bytes = ag__dtype_bytes(view->dtype);
    ag__rows rows = {ag__address(job, view_index), view->stride[transposed ? COL : ROW] * bytes, view->dtype};
    if (view->format != AG__DENSE)
        rows.pitch_bytes = view->shape.dim[transposed ? ROW : COL] / ag__block_values(view->format) *
                           ag__block_bytes(view->format);
    for (size_t axis = ROW; rows.data && batch_index && axis-- > 0; batch_index /= view->shape.dim[axis])
        rows.data += batch_index % view->shape.dim[axis] * view->stride[axis] * bytes;
    return (ag__operand){rows, transposed, view->format, 0};
}

static inline ag__rows ag__matmul_result(const ag__job *job, size_t batch_index) {
    return ag__matrix(job, C, false, batch_index).rows;
}

static inline ag__rows ag__matmul_addend(const ag__job *job, size_t batch_index) {
    return ag__matrix(job, ag__accumulates(job, C) ? C : ADDEND, false, batch_index).rows;
}

/* ---- What a thread keeps packed from task to task ---- */

enum {
    AG__SMALL_PANEL_BYTES = 64 * 1024,
    AG__MAX_COLUMN_BYTES  = 5 * 1024 /* of a packed column of B, or row of A. A longer k goes in parts. */
};

/* Says which block of B a thread has packed, and for which loops. Projections of one input share it. */
typedef struct ag__panel_key {
    uint64_t    run;
    const void *loops, *source;
    size_t      offset_bytes, value, n, k, transposed;
} ag__panel_key;

typedef struct ag__panels {
    ag__panel_key keys[2];
    /* The chunk of A that was packed ahead, into chunks[turn % 2]. */
    struct ag__chunk_key {
        uint64_t    run;
        const void *step, *source;
        size_t      first_col;
    } chunk_key;
    size_t turn;
    _Alignas(128) char chunks[2][AG__CHUNK_ROWS * AG__MAX_COLUMN_BYTES];
    char small[AG__SMALL_PANEL_BYTES]; /* a small block, such as LoRA's, does not push a large one out */
    char large[];
} ag__panels;

static inline ag__panels *ag__panels_of(const ag__job *job, size_t thread) {
    return ag__scratch_part(job->cpu, &job->cpu->panels, thread);
}

static inline void ag__reserve_panel(ag__compiler *c, size_t size_bytes) {
    c->panel_bytes = ag__max(c->panel_bytes, sizeof(ag__panels) + size_bytes);
}

/* Gives the place for a block of B. Returns false if the caller has yet to pack it there. */
static inline bool ag__find_panel(ag__panels *own, const ag__panel_key *key, size_t size_bytes,
                                  void **place) {
    bool is_small = size_bytes <= AG__SMALL_PANEL_BYTES;
    *place        = is_small ? own->small : own->large;
    if (memcmp(&own->keys[is_small], key, sizeof *key) == 0) return true;
    own->keys[is_small] = *key;
    return false;
}

#endif
