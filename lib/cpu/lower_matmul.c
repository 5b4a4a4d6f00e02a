/* Linear layers, 1x1 convolutions and matmul, each as one batch of matrix products. */
#include "base/blas.h"
#include "cpu/matmul.h"

/* The view as a batch of matrices with five axes. Weights and activations are [1,rows,1,cols]. */
static ag__view as_matrices(ag__compiler *c, const ag__op *op, ag__view view) {
    if (!view.home) return view;
    ag__shape from = view.shape, to = {AG__MAX_RANK, {1, 1, 1, 1, 1}};
    if (op->code == AG__OP_MATMUL)
        memcpy(to.dim + AG__MAX_RANK - from.rank, from.dim, from.rank * sizeof from.dim[0]);
    else
        to = (ag__shape){AG__MAX_RANK, {1, 1, from.dim[0], from.dim[1], from.dim[2] * from.dim[3]}};
    return ag__as_shape(c, view, to);
}

static ag__view transposed_view(ag__view view) {
    return ag__view_transpose(view, (const size_t[]){0, 1, 2, COL, ROW});
}

static void need_operands(ag__compiler *c, const ag__op *op, ag__view *views, size_t *b_key) {
    bool     swaps = op->code == AG__OP_CONV || op->code == AG__OP_LINEAR_DW;
    ag__view a     = ag__need(c, op->operands[swaps]);
    if (op->code == AG__OP_CONV) a = ag__as_shape(c, a, ag__shape4(1, a.shape.dim[0], 1, a.shape.dim[1]));
    ag__id b = op->operands[!swaps];
    views[A] = as_matrices(c, op, a);
    views[B] = as_matrices(c, op, ag__need(c, b));
    if (op->code == AG__OP_LINEAR_DX || op->attrs.transpose_x) views[A] = transposed_view(views[A]);
    bool transposes_b = op->code == AG__OP_LINEAR_DW || op->attrs.transpose_y;
    if (transposes_b) views[B] = transposed_view(views[B]);
    *b_key = 2 * (size_t)b + transposes_b;
}

/* Makes one axis contiguous, with rows that do not overlap. Returns whether the matrix is stored transposed.
 */
static bool make_contiguous(ag__compiler *c, ag__view *view, const ag__dtype *dtype, const ag__view *result) {
    bool     transposed = view->stride[COL] != 1 && view->shape.dim[COL] > 1;
    ag__view stored     = transposed ? transposed_view(*view) : *view;
    if (dtype) stored = ag__as_type(c, stored, *dtype);
    stored = ag__as_rows(c, stored);
    if (stored.shape.dim[ROW] > 1 && stored.stride[ROW] < stored.shape.dim[COL]) {
        ag__view dense = ag__temporary_view(c, stored.shape, stored.dtype);
        ag__copy(c, dense, stored);
        stored = dense;
    }
    *view = transposed ? transposed_view(stored) : stored;
    for (size_t axis = 0; axis < ROW; axis++) {
        if (view->shape.dim[axis] == 1) view->stride[axis] = 0;
        view->shape.dim[axis] = result->shape.dim[axis];
    }
    return transposed;
}

/* Accelerate reaches Apple's matrix unit, which NEON cannot rival once a matmul is large. Integer dot
 * products hold out longer, since they need no widened weights. */
static bool goes_to_blas(const ag__compiler *c, const ag__matmul_shape *p, ag__block_format format) {
    size_t min_columns = c->cpu->isa->gemm_integer[format] && !c->func->keeps_activations ? 64 : 16;
    bool   is_large    = p->n >= min_columns && p->m * p->n * p->k >= 1 << 20;
    return c->mode == AG__CPU_CBLAS || (AG__HAS_ACCELERATE && c->mode == AG__CPU_EXACT && is_large);
}

void ag__lower_matmul(ag__compiler *c, const ag__op *op, ag__id result) {
    static const ag__dtype FP32 = AG__F32, BF16 = AG__BF16;
    ag__matmul_shape       p              = {0};
    ag__view               views[N_VIEWS] = {{0}};
    need_operands(c, op, views, &p.b_key);
    views[ADDEND] = as_matrices(c, op, ag__addend(c, result));
    p.m           = views[A].shape.dim[ROW];
    p.k           = views[A].shape.dim[COL];
    p.n           = views[B].shape.dim[COL];

    bool       uses_blas = goes_to_blas(c, &p, views[A].format);
    ag__layout layout    = op->code == AG__OP_CONV ? AG__DENSE_FLOATS
                           : uses_blas             ? AG__FLOAT_ROWS
                                                   : AG__ANY_ROWS;
    views[C]             = as_matrices(c, op, ag__place(c, result, layout));

    bool is_single = ag__batch_size(&views[C]) == 1;
    bool has_dots  = views[A].format == AG__DENSE || !c->func->keeps_activations;
    if (!uses_blas && has_dots && p.n <= AG__MAX_DOT_COLUMNS && views[A].stride[COL] == 1 && is_single &&
        op->code != AG__OP_LINEAR_DW) {
        views[B] = ag__as_rows(c, views[B]);
        ag__add_dots(c, p, views);
        return;
    }
    const ag__dtype *dtype = uses_blas ? &FP32 : c->mode == AG__CPU_BF16 ? &BF16 : NULL;
    if (views[A].format != AG__DENSE)
        p.a_transposed = op->code == AG__OP_LINEAR_DX;
    else
        p.a_transposed = make_contiguous(c, &views[A], uses_blas && is_single ? NULL : dtype, &views[C]);
    p.b_transposed = make_contiguous(c, &views[B], dtype, &views[C]);
    (uses_blas ? ag__add_blas : ag__add_gemm)(c, p, views);
}
