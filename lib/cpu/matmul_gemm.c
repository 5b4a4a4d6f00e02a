/* A matmul by the instruction set's GEMM, on a grid of tasks.
 *
 * B is packed a block of columns at a time, and a task is a chunk of rows of A against one block. A long k is
 * cut into parts, with a step for each, which pass their sums on in fp32. A thread packs the blocks that it
 * uses, unless many threads use each: then they pack all of B together, in a step before. */
#include "cpu/gemm.h"
#include "cpu/matmul.h"

enum {
    SPLIT_COLUMN_BYTES = 2 * 1024,   /* of a packed column, where k goes in parts */
    CACHED_ELEMENTS    = 128 * 1024, /* an A this small is likely to be in the cache */
    MAX_BLOCK_BYTES    = 1024 * 1024,
    SWEEPS_IN_CACHE    = 8,
    TILES_IN_SWEEP     = 4,
    K_MULTIPLE         = 32,
    COLUMN_MULTIPLE    = 16, /* a line of the result */
    TASKS_PER_THREAD   = 4,  /* with fewer, a thread that has one more than the others holds them up */
    SHARING_THREADS    = 3,  /* from this many to a block, it is packed once for all of them */
    PACKED_K_PER_TASK  = 64
};

typedef struct gemm_step {
    ag__matmul_shape    shape;
    const ag__gemm_isa *gemm;
    size_t              first_k, depth; /* this step's part of the sum */
    size_t              cols_per_task, n_row_tasks, n_col_tasks, sweep_cols;
    size_t              block_bytes; /* of packed B */
} gemm_step;

/* ---- B ---- */

/* The whole of the block at `col`, as it is to be packed. */
static ag__packing block_of_b(const ag__job *job, size_t batch_index, size_t col) {
    const gemm_step *p = job->params;
    ag__operand      b = ag__matrix(job, B, p->shape.b_transposed, batch_index);
    size_t           n = ag__min(p->cols_per_task, p->shape.n - col);
    return (ag__packing){NULL, ag__operand_from(b, p->first_k, col), p->depth, n, n, 0, p->depth};
}

/* Packs a few stored rows while the next few arrive. Rows that lie a power of two apart would push each other
 * out of the cache if all were prefetched first. */
static void pack_steps(const ag__gemm_isa *gemm, ag__packing packing) {
    const size_t end = packing.end_k, step = packing.from.transposed ? end : K_MULTIPLE;
    for (size_t due = packing.first_k; packing.first_k < end; packing.first_k = packing.end_k) {
        packing.end_k      = ag__min(packing.first_k + step, end);
        size_t      count  = ag__min(packing.end_k + step, end) - due;
        ag__operand coming = ag__operand_from(packing.from, count ? due : 0, 0);
        ag__region  region = ag__region_of_operand(&coming, count, packing.n);
        for (size_t row = 0; row < region.n_rows; row++)
            ag__prefetch_row(&region, row);
        due += count;
        gemm->pack_right(&packing);
    }
}

static void *shared_block(const ag__job *job, size_t col) {
    const gemm_step *p = job->params;
    return ag__address(job, PACKED_B) + col / p->cols_per_task * p->block_bytes;
}

static size_t packing_tasks_per_block(const gemm_step *p) {
    return ag__ceil_div(p->depth, PACKED_K_PER_TASK);
}

static void run_shared_packing(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const gemm_step *p       = job->params;
    size_t           col     = task / packing_tasks_per_block(p) * p->cols_per_task;
    ag__packing      packing = block_of_b(job, 0, col);
    packing.to               = shared_block(job, col);
    packing.first_k          = task % packing_tasks_per_block(p) * PACKED_K_PER_TASK;
    packing.end_k            = ag__min(packing.first_k + PACKED_K_PER_TASK, packing.k);
    pack_steps(p->gemm, packing);
}

static const void *packed_b(const ag__job *job, size_t thread, size_t batch_index, size_t col) {
    if (job->views[PACKED_B].home) return shared_block(job, col);
    const gemm_step *p       = job->params;
    ag__packing      packing = block_of_b(job, batch_index, col);
    ag__rows         rows    = packing.from.rows;
    ag__panel_key    key = {job->cpu->n_runs, p->gemm,   rows.data, (size_t)(rows.data - ag__address(job, B)),
                            p->shape.b_key,   packing.n, packing.k, p->shape.b_transposed};
    if (ag__find_panel(ag__panels_of(job, thread), &key, p->block_bytes, &packing.to)) return packing.to;
    pack_steps(p->gemm, packing);
    return packing.to;
}

/* ---- A ---- */

/* The whole of the chunk at `row`. It has no rows if it lies past the end. */
static ag__packing chunk_of_a(const gemm_step *p, ag__operand a, size_t row) {
    if (row >= p->shape.m) return (ag__packing){0};
    size_t height = ag__min(AG__CHUNK_ROWS, p->shape.m - row);
    return (ag__packing){NULL, ag__operand_from(a, row, p->first_k), p->depth, height, height, 0, p->depth};
}

static struct ag__chunk_key key_of(const ag__job *job, const ag__packing *chunk) {
    return (struct ag__chunk_key){job->cpu->n_runs, job->params, chunk->from.rows.data,
                                  chunk->from.first_col};
}

/* Sets the block's left operand, and has the next one packed beside it if it is transposed. */
static void prepare_chunk(const ag__job *job, size_t thread, ag__packing *chunk, ag__packing *next,
                          ag__block *block) {
    const gemm_step     *p    = job->params;
    const ag__gemm_isa  *gemm = p->gemm;
    ag__panels          *own  = ag__panels_of(job, thread);
    struct ag__chunk_key key  = key_of(job, chunk);
    chunk->to                 = own->chunks[own->turn % 2];
    block->unpacked = block->next = NULL;
    if (!chunk->from.transposed) {
        bool is_ready = chunk->from.format == AG__DENSE && chunk->from.rows.dtype == gemm->dtype &&
                        chunk->k % gemm->depth == 0 && chunk->n % gemm->tile_rows == 0;
        if (is_ready)
            block->a = ag__gemm_left_in_place(gemm, chunk->from.rows);
        else
            block->unpacked = chunk;
        own->chunk_key.step = NULL;
        return;
    }
    if (memcmp(&own->chunk_key, &key, sizeof key) == 0) chunk->first_k = chunk->end_k;
    block->a            = gemm->pack_left(chunk);
    own->chunk_key.step = NULL;
    if (!next->n || p->shape.m * p->shape.k <= CACHED_ELEMENTS) return;
    own->chunk_key = key_of(job, next);
    next->to       = own->chunks[++own->turn % 2];
    block->next    = next;
}

/* ---- A task ---- */

static void run_gemm(const ag__job *job, size_t task, size_t thread) {
    const gemm_step *p           = job->params;
    size_t           row         = task % p->n_row_tasks * AG__CHUNK_ROWS;
    size_t           col         = task / p->n_row_tasks % p->n_col_tasks * p->cols_per_task;
    size_t           batch_index = task / p->n_row_tasks / p->n_col_tasks;
    bool             is_last     = p->first_k + p->depth == p->shape.k;

    ag__operand a     = ag__matrix(job, A, p->shape.a_transposed, batch_index);
    ag__packing chunk = chunk_of_a(p, a, row), next = chunk_of_a(p, a, row + AG__CHUNK_ROWS);
    ag__rows    sums = ag__matrix(job, SUMS, false, batch_index).rows;
    ag__region  ahead[AG__MAX_REGIONS];
    ag__block   block = {.b          = packed_b(job, thread, batch_index, col),
                         .m          = chunk.n,
                         .n          = ag__min(p->cols_per_task, p->shape.n - col),
                         .k          = p->depth,
                         .sweep_cols = p->sweep_cols,
                         .c = ag__rows_from(is_last ? ag__matmul_result(job, batch_index) : sums, row, col),
                         .addend =
                             ag__rows_from(p->first_k ? sums : ag__matmul_addend(job, batch_index), row, col),
                         .ahead = ahead};
    if (next.n) ahead[block.n_ahead++] = ag__region_of_operand(&next.from, next.n, next.k);
    if (job->epilogue)
        block.n_ahead +=
            ag__elementwise_regions(job->epilogue, row, block.m, col, block.n, ahead + block.n_ahead);
    prepare_chunk(job, thread, &chunk, &next, &block);
    p->gemm->multiply(&block);
    ag__add_squares(job, C, task, block.c, block.m, block.n);
    if (job->epilogue) ag__elementwise_tile(job->epilogue, row, block.m, col, block.n, thread);
}

/* ---- Compiling ---- */

static size_t column_bytes(const ag__gemm_isa *gemm, size_t k) {
    return gemm->packed_bytes(k, AG__CHUNK_ROWS) / AG__CHUNK_ROWS;
}

/* The order of a sum depends on this alone, and so not on the cache or the threads. */
static size_t choose_depth(const ag__gemm_isa *gemm, size_t k) {
    if (column_bytes(gemm, k) <= AG__MAX_COLUMN_BYTES) return k;
    size_t longest = SPLIT_COLUMN_BYTES / column_bytes(gemm, K_MULTIPLE) * K_MULTIPLE;
    return ag__round_up(ag__ceil_div(k, ag__ceil_div(k, longest)), K_MULTIPLE);
}

/* A wider block reads and packs A less often. Floating point reads B slowly enough to take each sweep from L3
 * once for a chunk, so its block may be twice the L2 cache. Integers need it all in L2. */
static size_t block_budget(const ag__cpu *cpu, const gemm_step *p) {
    return p->gemm->dtype == AG__I32 ? cpu->cache_bytes / 2 : ag__min(2 * cpu->cache_bytes, MAX_BLOCK_BYTES);
}

/* A sweep stays in L2 for a whole chunk. It is also too short a run of each row for the hardware to prefetch
 * on into another thread's columns, which costs most where the cores share no cache. */
static size_t choose_sweep(const ag__cpu *cpu, const gemm_step *p) {
    size_t n_cols = ag__min(ag__ceil_div(cpu->cache_bytes / SWEEPS_IN_CACHE, column_bytes(p->gemm, p->depth)),
                            TILES_IN_SWEEP * p->gemm->tile_cols);
    return p->gemm->dtype != AG__I32 && n_cols < p->cols_per_task ? n_cols : 0;
}

static size_t block_cols(size_t n, size_t n_blocks) {
    return ag__round_up(ag__ceil_div(n, n_blocks), COLUMN_MULTIPLE);
}

/* Tasks go in waves, one for each thread, and the last wave may leave most of them idle. Finds the number of
 * blocks from `least` to twice that with the shortest time, counted in columns. */
static size_t fill_waves(const gemm_step *p, size_t least, size_t n_chunks, size_t n_threads) {
    const size_t n          = p->shape.n,
                 chunk_cost = p->shape.a_transposed ? 32 : 8; /* of reading it, or packing it */
    size_t best = least, shortest = SIZE_MAX;
    for (size_t n_blocks = least; n_blocks <= 2 * least; n_blocks++) {
        size_t cols = block_cols(n, n_blocks), n_tasks = n_chunks * ag__ceil_div(n, cols);
        size_t time = ag__ceil_div(n_tasks, n_threads) * (cols + chunk_cost);
        if (time < shortest) best = n_blocks, shortest = time;
    }
    return best;
}

/* Blocks are as wide as the cache allows, and narrower where there would be too few tasks. Threads that have
 * their own columns have equal work, and one packing then serves all projections of an input, thin ones too.
 */
static void choose_grid(const ag__compiler *c, gemm_step *p, size_t n_matrices) {
    const size_t m = p->shape.m, n = p->shape.n, n_threads = c->cpu->n_threads,
                 budget = block_budget(c->cpu, p);
    size_t widest   = ag__max(budget / column_bytes(p->gemm, p->depth) / COLUMN_MULTIPLE * COLUMN_MULTIPLE,
                              p->gemm->tile_cols);
    size_t n_blocks = ag__ceil_div(n, widest),
           n_chunks = ag__max(n_matrices * ag__ceil_div(m, AG__CHUNK_ROWS), 1);
    size_t parts    = n_matrices == 1 ? ag__column_parts(c, n) : 1;
    if (parts < n_threads) {
        n_blocks = ag__max(n_blocks, ag__min(ag__ceil_div(TASKS_PER_THREAD * n_threads, n_chunks),
                                             n / (2 * p->gemm->tile_cols)));
        n_blocks = fill_waves(p, n_blocks, n_chunks, n_threads);
    }
    p->cols_per_task = block_cols(n, ag__round_up(n_blocks, parts));
    p->n_col_tasks   = ag__ceil_div(n, p->cols_per_task);
    p->block_bytes   = p->gemm->packed_bytes(p->depth, p->cols_per_task);
    p->sweep_cols    = choose_sweep(c->cpu, p);
    p->n_row_tasks   = ag__ceil_div(m, AG__CHUNK_ROWS);
}

/* Packs all of the step's B, if that takes no more room than the threads' own blocks would. The next
 * projection of the same input uses it too. */
static ag__view share_b(ag__compiler *c, const gemm_step *p, ag__view *views) {
    size_t n_blocks = p->n_col_tasks, n_threads = c->cpu->n_threads;
    if (ag__min(n_threads / n_blocks, p->n_row_tasks) < SHARING_THREADS ||
        n_blocks * p->block_bytes <= AG__SMALL_PANEL_BYTES || ag__batch_size(&views[C]) > 1)
        return (ag__view){0};
    struct ag__shared_operand *last = &c->last_packed;
    if (last->gemm == p->gemm && last->key == p->shape.b_key && last->first_k == p->first_k &&
        last->block_cols == p->cols_per_task)
        return last->view;
    ag__view packing_views[N_VIEWS] = {[B] = views[B]};
    packing_views[PACKED_B] =
        ag__temporary_view(c, ag__shape4(1, n_blocks, 1, p->block_bytes / sizeof(float)), AG__F32);
    ag__add_step(c, run_shared_packing, n_blocks * packing_tasks_per_block(p), packing_views, N_VIEWS, p,
                 sizeof *p);
    *last = (struct ag__shared_operand){p->gemm, p->shape.b_key, p->first_k, p->cols_per_task,
                                        packing_views[PACKED_B]};
    return last->view;
}

/* Only A x has the groups of a weight in blocks along k, as the integer GEMM needs them. */
static const ag__gemm_isa *choose_gemm(const ag__compiler *c, const ag__matmul_shape *shape,
                                       ag__block_format format) {
    const ag__gemm_isa *integer = c->func->keeps_activations ? NULL : c->cpu->isa->gemm_integer[format];
    return integer && !shape->a_transposed && !shape->b_transposed ? integer : ag__gemm_of(c);
}

static void add_grid(ag__compiler *c, ag__matmul_shape shape, ag__view *views) {
    size_t    n_matrices = ag__batch_size(&views[C]);
    gemm_step p          = {shape, .gemm = choose_gemm(c, &shape, views[A].format)};
    p.depth              = choose_depth(p.gemm, shape.k);
    choose_grid(c, &p, n_matrices);
    if (p.depth < shape.k)
        views[SUMS] = views[C].dtype == AG__F32 ? views[C] : ag__temporary_view(c, views[C].shape, AG__F32);
    for (; p.first_k < shape.k; p.first_k += p.depth) {
        p.depth         = ag__min(p.depth, shape.k - p.first_k);
        views[PACKED_B] = share_b(c, &p, views);
        ag__reserve_panel(c, views[PACKED_B].home ? 0 : p.block_bytes);
        ag__add_step(c, run_gemm, n_matrices * p.n_col_tasks * p.n_row_tasks, views, N_VIEWS, &p, sizeof p);
    }
    ag__plan_squares(c, C, false);
    ag__step *step = c->failed ? NULL : &c->kernel->steps.items[c->kernel->steps.count - 1];
    if (step && n_matrices == 1) step->fusable_result = &step->views[C];
}

/* The gradient of a small weight over many tokens is summed by each thread over its own, and then over the
 * threads. That moves less between their caches than sharing the activations would. */
static bool add_grid_by_tokens(ag__compiler *c, ag__matmul_shape s, ag__view *views) {
    size_t parts = ag__column_parts(c, s.k);
    if (parts == 1 || s.a_transposed || !s.b_transposed || s.k % (32 * parts) || views[ADDEND].home ||
        2 * parts * s.m * s.n > (s.m + s.n) * s.k || ag__batch_size(&views[C]) > 1 ||
        views[C].dtype != AG__F32 || !ag__view_is_dense(&views[C]) || views[A].format != AG__DENSE)
        return false;
    ag__view total = views[C];
    s.k /= parts;
    views[A].shape.dim[0] = views[B].shape.dim[0] = parts;
    views[A].stride[0] = views[B].stride[0] = views[A].shape.dim[COL] = views[B].shape.dim[ROW] = s.k;
    views[C] = ag__temporary_view(c, (ag__shape){AG__MAX_RANK, {parts, 1, 1, s.m, s.n}}, AG__F32);
    add_grid(c, s, views);
    ag__sum_into(c, total, views[C], parts, s.m * s.n);
    return true;
}

void ag__add_gemm(ag__compiler *c, ag__matmul_shape shape, ag__view *views) {
    if (!add_grid_by_tokens(c, shape, views)) add_grid(c, shape, views);
}
