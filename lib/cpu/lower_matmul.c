/* Linear layers, 1x1 convolutions and matmul, as C[m][n] = A[m][k] B[k][n] + addend.
 *
 * B is packed a block of columns at a time, sized to stay in the L2 cache, and a task is a few rows
 * of A against one block. Where k is too long for that, a task is many rows, and walks along k with its
 * partial sums in fp32. */
#include "base/blas.h"
#include "cpu/compiler.h"
#include "cpu/gemm.h"

enum {
    A,
    B,
    C,
    ADDEND,
    N_VIEWS,
};

enum {
    ROW                  = AG__MAX_RANK - 2, /* the axes before it are the batch */
    COL                  = AG__MAX_RANK - 1,
    B_BLOCK_K_GROUPS     = 128 * 1024, /* of packed B: half of a 1 MB cache */
    SMALL_BYTES          = 64 * 1024,
    MAX_UNSPLIT_K_GROUPS = 1280, /* the longest k that is not split into blocks */
    SPLIT_K_GROUPS       = 512,

    CHUNK_ROWS      = 32,         /* of A, in one chunk */
    CACHED_ELEMENTS = 128 * 1024, /* an A this small is likely to be in the cache */
    GEMV_ELEMENTS   = 32 * 1024   /* of A, in one task */
};

typedef struct matmul {
    const ag__gemm_isa *gemm;
    size_t              m, n, k;
    bool                a_transposed, b_transposed;
    size_t              rows_per_task, cols_per_task, k_per_block, n_row_tasks, n_col_tasks;
    size_t              b_key; /* identifies B: twice its id, plus 1 if the op transposes it */
} matmul;

/* Says which block of B a thread has packed. Projections of one input share it. */
typedef struct panel_key {
    uint64_t    run;
    const void *source;
    size_t      offset_bytes, value, n, k, transposed;
} panel_key;

/* A thread's panels. A small block, such as LoRA's, does not push a large one out. */
typedef struct panels {
    panel_key keys[2];
    /* The chunk of A that was packed ahead, into chunks[turn % 2]. */
    uint64_t    chunk_run;
    const void *chunk_step, *chunk_source;
    size_t      turn;
    _Alignas(128) uint32_t chunks[2][CHUNK_ROWS * MAX_UNSPLIT_K_GROUPS];
    char small[SMALL_BYTES];
    char large[];
} panels;

/* ---- Running ---- */

/* One matrix of the batch, as it is stored. */
static ag__rows matrix(const ag__job *job, size_t view_index, bool transposed, size_t batch_index) {
    const ag__view *view  = &job->views[view_index];
    size_t          bytes = ag__dtype_bytes(view->dtype);
    ag__rows rows = {ag__address(job, view_index), view->stride[transposed ? COL : ROW] * bytes, view->dtype};
    for (size_t axis = ROW; rows.data && batch_index && axis-- > 0; batch_index /= view->shape.dim[axis])
        rows.data += batch_index % view->shape.dim[axis] * view->stride[axis] * bytes;
    return rows;
}

static ag__rows addend_of(const ag__job *job, size_t batch_index) {
    return matrix(job, ag__accumulates(job, C) ? C : ADDEND, false, batch_index);
}

static ag__rows part_of(ag__rows stored, bool transposed, size_t row, size_t col) {
    return transposed ? ag__rows_from(stored, col, row) : ag__rows_from(stored, row, col);
}

static const void *packed_b(const ag__job *job, size_t thread, ag__rows b, size_t k, size_t n) {
    const matmul *p        = job->params;
    panels       *own      = ag__scratch_part(job->cpu, &job->cpu->panels, thread);
    bool          is_small = ag__gemm_packed_bytes(p->gemm, k, n) <= SMALL_BYTES;
    char         *packed   = is_small ? own->small : own->large;
    size_t        offset   = (size_t)(b.data - ag__address(job, B));
    panel_key     key      = {job->cpu->n_runs, b.data, offset, p->b_key, n, k, p->b_transposed};
    if (memcmp(&own->keys[is_small], &key, sizeof key) == 0) return packed;
    ag__prefetch(b, p->b_transposed ? n : k, p->b_transposed ? k : n, false);
    ag__gemm_pack_right(p->gemm, packed, b, p->b_transposed, k, n, n);
    own->keys[is_small] = key;
    return packed;
}

/* The chunk of A that starts at (row, k), if there is one. */
static ag__region chunk_at(const matmul *p, ag__rows a, size_t row, size_t k) {
    if (row >= p->m || k >= p->k) return (ag__region){0};
    size_t height = ag__min(CHUNK_ROWS, p->m - row), length = ag__min(p->k_per_block, p->k - k);
    return ag__region_of(part_of(a, p->a_transposed, row, k), p->a_transposed ? length : height,
                         p->a_transposed ? height : length, false);
}

/* One chunk's rows of a result or an addend, starting one tile further down. */
static ag__region one_tile_ahead(const matmul *p, ag__rows rows, size_t row, size_t n_cols, bool is_written) {
    size_t distance = p->gemm->tile_rows;
    if (row + distance >= p->m) return (ag__region){0};
    return ag__region_of(ag__rows_from(rows, distance, 0), ag__min(CHUNK_ROWS, p->m - row - distance), n_cols,
                         is_written);
}

/* Sets the block's left operand, and has the next one packed beside it if it is transposed. */
static void prepare_chunk(const ag__job *job, size_t thread, ag__rows a, ag__block *block) {
    const matmul       *p    = job->params;
    const ag__gemm_isa *gemm = p->gemm;
    panels             *own  = ag__scratch_part(job->cpu, &job->cpu->panels, thread);
    if (!p->a_transposed && a.dtype == gemm->dtype && block->k % gemm->depth == 0 &&
        block->m % gemm->tile_rows == 0)
        block->a = ag__gemm_left_in_place(gemm, a);
    else if (own->chunk_run == job->cpu->n_runs && own->chunk_step == p && own->chunk_source == a.data)
        block->a = ag__gemm_left_packed(gemm, own->chunks[own->turn % 2], block->k);
    else
        block->a =
            ag__gemm_pack_left(gemm, own->chunks[own->turn % 2], a, p->a_transposed, block->m, block->k);
    if (!p->a_transposed || p->m * p->k <= CACHED_ELEMENTS) return;
    own->turn++;
    own->chunk_run        = job->cpu->n_runs;
    own->chunk_step       = p;
    own->chunk_source     = block->ahead[0].data;
    block->pack_next_into = own->chunks[own->turn % 2];
    block->next_dtype     = a.dtype;
}

static void run_gemm(const ag__job *job, size_t task, size_t thread) {
    const matmul *p           = job->params;
    size_t        first_row   = task % p->n_row_tasks * p->rows_per_task;
    size_t        col         = task / p->n_row_tasks % p->n_col_tasks * p->cols_per_task;
    size_t        batch_index = task / p->n_row_tasks / p->n_col_tasks;
    size_t        end_row     = ag__min(first_row + p->rows_per_task, p->m);

    ag__rows a      = matrix(job, A, p->a_transposed, batch_index);
    ag__rows b      = matrix(job, B, p->b_transposed, batch_index);
    ag__rows c      = ag__rows_from(matrix(job, C, false, batch_index), first_row, col);
    ag__rows addend = ag__rows_from(addend_of(job, batch_index), first_row, col);
    ag__rows sums   = {ag__workspace(job, thread), p->cols_per_task * sizeof(float), AG__F32};

    ag__region ahead[AG__MAX_REGIONS];
    ag__block  block = {.n = ag__min(p->cols_per_task, p->n - col), .ahead = ahead};
    for (size_t k = 0; k < p->k; k += block.k) {
        block.k = ag__min(p->k_per_block, p->k - k);
        block.b = packed_b(job, thread, part_of(b, p->b_transposed, k, col), block.k, block.n);

        bool is_last = k + block.k == p->k;
        for (size_t row = first_row; row < end_row; row += block.m) {
            block.m = ag__min(CHUNK_ROWS, end_row - row);

            block.c                = ag__rows_from(is_last ? c : sums, row - first_row, 0);
            block.addend           = ag__rows_from(k == 0 ? addend : sums, row - first_row, 0);
            block.n_ahead          = 0;
            ahead[block.n_ahead++] = row + block.m < end_row || is_last
                                         ? chunk_at(p, a, row + block.m, k)
                                         : chunk_at(p, a, first_row, k + block.k);
            if (is_last) ahead[block.n_ahead++] = one_tile_ahead(p, block.c, row, block.n, true);
            if (k == 0 && addend.data != c.data)
                ahead[block.n_ahead++] = one_tile_ahead(p, block.addend, row, block.n, false);
            if (job->epilogue)
                block.n_ahead +=
                    ag__elementwise_regions(job->epilogue, row, block.m, col, block.n, ahead + block.n_ahead);
            prepare_chunk(job, thread, part_of(a, p->a_transposed, row, k), &block);
            ag__gemm_block(p->gemm, &block);
            if (job->epilogue) ag__elementwise_tile(job->epilogue, row, block.m, col, block.n, thread);
        }
    }
}

static void run_gemv(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const matmul *p   = job->params;
    size_t        row = task * p->rows_per_task;
    job->isa->gemv(ag__rows_from(matrix(job, C, false, 0), row, 0),
                   ag__rows_from(matrix(job, A, false, 0), row, 0),
                   (const float *)(const void *)ag__address(job, B), ag__rows_from(addend_of(job, 0), row, 0),
                   ag__min(p->rows_per_task, p->m - row), p->k);
}

static size_t batch_size(const ag__view *view) {
    return view->shape.dim[0] * view->shape.dim[1] * view->shape.dim[2];
}

/* BLAS wants a pitch of at least a row, even where there is only one row. */
static int blas_pitch(ag__rows rows, size_t width) {
    return (int)ag__max(rows.pitch_bytes / sizeof(float), width);
}

static void run_blas(const ag__job *job, size_t task, size_t thread) {
    (void)task, (void)thread;
    const matmul *p = job->params;
    for (size_t i = 0; i < batch_size(&job->views[C]); i++) {
        ag__rows a = matrix(job, A, p->a_transposed, i), b = matrix(job, B, p->b_transposed, i);
        ag__rows c = matrix(job, C, false, i), addend = addend_of(job, i);
        for (size_t row = 0; addend.data && addend.data != c.data && row < p->m; row++)
            job->isa->convert(ag__element(c, row, 0), AG__F32, ag__element(addend, row, 0), addend.dtype,
                              p->n);
        cblas_sgemm(CblasRowMajor, p->a_transposed ? CblasTrans : CblasNoTrans,
                    p->b_transposed ? CblasTrans : CblasNoTrans, (int)p->m, (int)p->n, (int)p->k, 1,
                    (void *)a.data, blas_pitch(a, p->a_transposed ? p->m : p->k), (void *)b.data,
                    blas_pitch(b, p->b_transposed ? p->k : p->n), addend.data ? 1 : 0, (void *)c.data,
                    blas_pitch(c, p->n));
    }
}

/* ---- Compiling ---- */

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

static size_t even_part(size_t total, size_t largest, size_t multiple) {
    return ag__round_up(ag__ceil_div(total, ag__ceil_div(total, largest)), multiple);
}

static void add_gemm(ag__compiler *c, matmul *p, const ag__view *views) {
    size_t n_threads = c->cpu->n_threads, depth = p->gemm->depth,
           parts = batch_size(&views[C]) > 1 ? 1 : ag__column_parts(c, p->n);

    bool is_unsplit = ag__gemm_k_groups(p->gemm, p->k) <= MAX_UNSPLIT_K_GROUPS;
    p->k_per_block  = is_unsplit ? p->k : even_part(p->k, SPLIT_K_GROUPS * depth, 32);

    size_t widest    = B_BLOCK_K_GROUPS / ag__gemm_k_groups(p->gemm, p->k_per_block) / 32 * 32;
    p->cols_per_task = ag__round_up(ag__ceil_div(p->n, ag__round_up(ag__ceil_div(p->n, widest), parts)), 32);
    p->n_col_tasks   = ag__ceil_div(p->n, p->cols_per_task);
    p->rows_per_task = CHUNK_ROWS;
    if (!is_unsplit) {
        size_t n_row_tasks = ag__ceil_div(p->m * p->cols_per_task, B_BLOCK_K_GROUPS);
        while (n_row_tasks * p->n_col_tasks % n_threads)
            n_row_tasks++;
        p->rows_per_task = ag__round_up(ag__ceil_div(p->m, n_row_tasks), CHUNK_ROWS);
    }
    p->n_row_tasks = ag__ceil_div(p->m, p->rows_per_task);

    size_t sums_bytes = is_unsplit ? 0 : p->rows_per_task * p->cols_per_task * sizeof(float);

    c->workspace_bytes = ag__max(c->workspace_bytes, sums_bytes);
    c->panel_bytes     = ag__max(
            c->panel_bytes, sizeof(panels) + ag__gemm_packed_bytes(p->gemm, p->k_per_block, p->cols_per_task));
    ag__add_step(c, run_gemm, batch_size(&views[C]) * p->n_col_tasks * p->n_row_tasks, views, N_VIEWS, p,
                 sizeof *p);
    ag__step *step = c->failed ? NULL : &c->kernel->steps.items[c->kernel->steps.count - 1];
    if (step && is_unsplit && batch_size(&views[C]) == 1) step->fusable_result = &step->views[C];
}

/* The gradient of a small weight over many tokens is summed by each thread over its own, and then over the
 * threads. That moves less between their caches than sharing the activations would. */
static bool add_gemm_by_tokens(ag__compiler *c, matmul *p, ag__view *views) {
    size_t parts = ag__column_parts(c, p->k);
    if (parts == 1 || p->a_transposed || !p->b_transposed || p->k % (32 * parts) || views[ADDEND].home ||
        2 * parts * p->m * p->n > (p->m + p->n) * p->k || batch_size(&views[C]) > 1 ||
        views[C].dtype != AG__F32 || !ag__view_is_dense(&views[C]))
        return false;
    ag__view total = views[C];
    p->k /= parts;
    views[A].shape.dim[0] = views[B].shape.dim[0] = parts;
    views[A].stride[0] = views[B].stride[0] = views[A].shape.dim[COL] = views[B].shape.dim[ROW] = p->k;
    views[C] = ag__temporary_view(c, (ag__shape){AG__MAX_RANK, {parts, 1, 1, p->m, p->n}}, AG__F32);
    add_gemm(c, p, views);
    ag__sum_into(c, total, views[C], parts, p->m * p->n);
    return true;
}

/* Accelerate reaches Apple's matrix unit, which NEON cannot rival once a matmul is large. */
static bool goes_to_blas(const ag__compiler *c, const matmul *p) {
#ifdef __APPLE__
    if (c->mode == AG__CPU_EXACT && p->n >= 16 && p->m * p->n * p->k >= 1 << 20) return true;
#endif
    (void)p;
    return c->mode == AG__CPU_CBLAS;
}

void ag__lower_matmul(ag__compiler *c, const ag__op *op, ag__id result) {
    static const ag__dtype FP32 = AG__F32, BF16 = AG__BF16;
    matmul                 p = {.gemm = ag__gemm_of(c)};
    ag__view               views[N_VIEWS];
    need_operands(c, op, views, &p.b_key);
    views[ADDEND] = as_matrices(c, op, ag__addend(c, result));
    p.m           = views[A].shape.dim[ROW];
    p.k           = views[A].shape.dim[COL];
    p.n           = views[B].shape.dim[COL];

    bool       uses_blas = goes_to_blas(c, &p);
    ag__layout layout    = op->code == AG__OP_CONV ? AG__DENSE_FLOATS
                           : uses_blas             ? AG__FLOAT_ROWS
                                                   : AG__ANY_ROWS;
    views[C]             = as_matrices(c, op, ag__place(c, result, layout));

    if (!uses_blas && p.n == 1 && views[A].stride[COL] == 1 && batch_size(&views[C]) == 1) {
        views[B]        = ag__as_floats(c, views[B]);
        p.rows_per_task = ag__round_up(ag__ceil_div(GEMV_ELEMENTS, p.k), 16);
        ag__add_step(c, run_gemv, ag__ceil_div(p.m, p.rows_per_task), views, N_VIEWS, &p, sizeof p);
        return;
    }
    const ag__dtype *dtype = uses_blas ? &FP32 : c->mode == AG__CPU_BF16 ? &BF16 : NULL;
    p.a_transposed         = make_contiguous(c, &views[A], dtype, &views[C]);
    p.b_transposed         = make_contiguous(c, &views[B], dtype, &views[C]);
    if (uses_blas)
        ag__add_step(c, run_blas, 1, views, N_VIEWS, &p, sizeof p);
    else if (!add_gemm_by_tokens(c, &p, views))
        add_gemm(c, &p, views);
}
