/* The host's ops that follow a list of columns or a layout: picking the trained tokens, writing the KV cache,
 * and making attention's masks. Indices are known to be in range. */
#include "cpu/compiler.h"
#include "ir/attention.h"

enum { X, INDICES, OUT, N_VIEWS };
enum { TASK_ROWS = 32 };

typedef struct row_range {
    size_t first, end;
} row_range;

static row_range rows_of_task(const ag__job *job, size_t task) {
    return (row_range){task * TASK_ROWS, ag__min((task + 1) * TASK_ROWS, job->views[OUT].shape.dim[1])};
}

static const int32_t *index_row(const ag__job *job, size_t row) {
    return (const int32_t *)(void *)ag__element(ag__rows_of(job, INDICES), row, 0);
}

static float *float_row(const ag__job *job, size_t view_index, size_t row) {
    return (float *)(void *)ag__element(ag__rows_of(job, view_index), row, 0);
}

static void run_gather(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const int32_t *columns = index_row(job, 0);
    for (row_range rows = rows_of_task(job, task); rows.first < rows.end; rows.first++) {
        const float *from = float_row(job, X, rows.first);
        float       *to   = float_row(job, OUT, rows.first);
        for (size_t i = 0; i < job->views[OUT].shape.dim[3]; i++)
            to[i] = from[columns[i]];
    }
}

static void run_scatter(const ag__job *job, size_t task, size_t thread) {
    (void)thread;
    const int32_t *columns = index_row(job, 0);
    for (row_range rows = rows_of_task(job, task); rows.first < rows.end; rows.first++) {
        const float *from = float_row(job, X, rows.first);
        float *to = memset(float_row(job, OUT, rows.first), 0, job->views[OUT].shape.dim[3] * sizeof *to);
        for (size_t i = 0; i < job->views[X].shape.dim[3]; i++)
            to[columns[i]] += from[i];
    }
}

/* One token's keys are a column of the cache, so they are converted together and then stored one by one. */
static void write_column(const ag__job *job, ag__rows cache, ag__rows x, size_t n_rows, size_t thread) {
    size_t   element_bytes = ag__dtype_bytes(cache.dtype);
    ag__rows token         = {ag__workspace(job, thread), n_rows * element_bytes, cache.dtype};
    if (x.pitch_bytes == ag__dtype_bytes(x.dtype))
        job->isa->convert(token.data, token.dtype, x.data, x.dtype, n_rows);
    else
        job->isa->transpose(token, x, n_rows, 1);
    for (size_t row = 0; row < n_rows; row++)
        if (element_bytes == 2)
            memcpy(ag__element(cache, row, 0), ag__element(token, 0, row), 2);
        else
            memcpy(ag__element(cache, row, 0), ag__element(token, 0, row), 4);
}

/* A sequence's tokens are stored together, as far as the end of its ring. */
static void run_cache_write(const ag__job *job, size_t task, size_t thread) {
    const ag__attrs *attrs     = job->params;
    const int32_t   *sequences = index_row(job, AG__LAYOUT_SEQUENCE),
                  *positions   = index_row(job, AG__LAYOUT_POSITION);
    size_t    n_columns        = job->views[X].shape.dim[3];
    row_range rows   = n_columns > 1 ? rows_of_task(job, task) : (row_range){0, job->views[X].shape.dim[1]};
    size_t    n_rows = rows.end - rows.first;
    for (size_t column = 0, count; column < n_columns; column += count) {
        size_t place = (size_t)positions[column] % attrs->capacity,
               most  = ag__min(n_columns - column, attrs->capacity - place);
        for (count = 1; count < most && sequences[column + count] == sequences[column];)
            count++;
        if (sequences[column] < 0) continue;
        ag__rows x     = ag__rows_from(ag__rows_of(job, X), rows.first, column);
        ag__rows cache = ag__rows_from(ag__rows_of(job, OUT), rows.first,
                                       (size_t)sequences[column] * attrs->capacity + place);
        if (count == 1) write_column(job, cache, x, n_rows, thread);
        for (size_t row = 0; count > 1 && row < n_rows; row++)
            job->isa->convert(ag__element(cache, row, 0), cache.dtype, ag__element(x, row, 0), x.dtype,
                              count);
    }
}

static bool is_in_window(size_t query_position, size_t key_position, size_t window) {
    return !window || query_position < key_position + window;
}

static void open_own_keys(const ag__job *job, size_t query, float *mask) {
    const ag__attrs *attrs = job->params;
    const int32_t   *ends = index_row(job, AG__LAYOUT_END), *positions = index_row(job, AG__LAYOUT_POSITION);
    for (size_t key = 0; key <= query; key++)
        if (query < (size_t)ends[key] &&
            is_in_window((size_t)positions[query], (size_t)positions[key], attrs->window))
            mask[key] = 0;
}

static void open_cached_keys(const ag__job *job, size_t query, float *mask) {
    const ag__attrs *attrs    = job->params;
    int32_t          sequence = index_row(job, AG__LAYOUT_SEQUENCE)[query];
    size_t           position = (size_t)index_row(job, AG__LAYOUT_POSITION)[query];
    size_t           n_cached = (size_t)index_row(job, AG__LAYOUT_CACHED)[query];
    for (size_t key = 0; sequence >= 0 && key < ag__min(n_cached, attrs->capacity); key++)
        if (!attrs->window ||
            is_in_window(position, ag__cached_position(key, n_cached, attrs->capacity), attrs->window))
            mask[(size_t)sequence * attrs->capacity + key] = 0;
}

static void run_mask(const ag__job *job, size_t task, size_t thread) {
    const ag__attrs *attrs  = job->params;
    ag__rows         out    = ag__rows_of(job, OUT);
    size_t           n_keys = job->views[OUT].shape.dim[3];
    float           *mask   = ag__workspace(job, thread);
    for (row_range rows = rows_of_task(job, task); rows.first < rows.end; rows.first++) {
        for (size_t key = 0; key < n_keys; key++)
            mask[key] = AG__MASKED;
        (attrs->capacity ? open_cached_keys : open_own_keys)(job, rows.first, mask);
        job->isa->convert(ag__element(out, rows.first, 0), out.dtype, mask, AG__F32, n_keys);
    }
}

void ag__lower_column_op(ag__compiler *c, const ag__op *op, ag__id result) {
    bool     moves_floats   = op->code == AG__OP_GATHER_COLUMNS || op->code == AG__OP_SCATTER_COLUMNS;
    ag__view views[N_VIEWS] = {[INDICES] = ag__need(c, op->operands[op->n_operands - 1])};
    if (op->n_operands == 2) views[X] = ag__as_rows(c, ag__need(c, op->operands[0]));
    if (moves_floats) views[X] = ag__as_type(c, views[X], AG__F32);
    views[OUT] = ag__place(c, result, moves_floats ? AG__FLOAT_ROWS : AG__ANY_ROWS);

    bool        is_write = op->code == AG__OP_CACHE_WRITE;
    ag__step_fn run      = is_write                            ? run_cache_write
                           : !moves_floats                     ? run_mask
                           : op->code == AG__OP_GATHER_COLUMNS ? run_gather
                                                               : run_scatter;
    c->workspace_bytes   = ag__max(c->workspace_bytes, op->shape.dim[is_write ? 1 : 3] * sizeof(float));
    ag__add_step(c, run,
                 is_write && views[X].shape.dim[3] == 1 ? 1 : ag__ceil_div(op->shape.dim[1], TASK_ROWS),
                 views, N_VIEWS, &op->attrs, sizeof op->attrs);
}
