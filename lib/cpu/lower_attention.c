/* Causal attention. A task is one head of one sequence, a block of queries at a time, each against only the
 * keys that it can see. Scores are held as [key][query], so the softmax runs down the vectors' lanes.
 * The backward pass makes the probabilities again, and so memory grows linearly with the sequence. */
#include "cpu/compiler.h"
#include "cpu/gemm.h"

#include <math.h>

enum { Q, K, V, DY, PAST_K, PAST_V, MASK, OUT, DK, DV, N_VIEWS }; /* OUT is y or dq */
enum { BLOCK = AG__QUERY_BLOCK };

/* Offsets into a thread's workspace. */
typedef struct layout {
    size_t k, v;               /* [d][keys], in the matmul's element type */
    size_t k_packed, v_packed; /* as left operands, [keys][d] */
    size_t scores, dp;         /* [keys][BLOCK], fp32 */
    size_t p, ds;              /* [keys][BLOCK], in the matmul's element type */
    size_t right;              /* the right operand of the moment */
    size_t dk, dv;             /* [keys][d], fp32 */
} layout;

typedef struct attention {
    const ag__gemm_isa *gemm;
    size_t              n_heads, group, head_dim, seq, max_keys;
    size_t              key_pitch_bytes;
    layout              at;
} attention;

typedef struct head {
    const ag__job   *job;
    const attention *a;
    char            *workspace;
    size_t           row, kv_row, col, n_past;
    float            scale;
} head;

static size_t count_past(const ag__job *job) {
    const char *mask = ag__address(job, MASK);
    size_t      low = 0, high = mask ? job->views[MASK].shape.dim[3] : 0;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ag__dtype_get(mask, job->views[MASK].dtype, middle) == 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static head head_of(const ag__job *job, size_t task, size_t thread) {
    const attention *a     = job->params;
    size_t           index = task % a->n_heads;
    return (head){job,
                  a,
                  ag__workspace(job, thread),
                  index * a->head_dim,
                  index / a->group * a->head_dim,
                  task / a->n_heads * a->seq,
                  count_past(job),
                  1 / sqrtf((float)a->head_dim)};
}

static ag__rows rows_at(const head *h, size_t view_index, size_t row, size_t query) {
    return ag__rows_from(ag__rows_of(h->job, view_index), row, h->col + query);
}

static void prefetch_rows(const head *h, size_t view_index, size_t row, bool is_written) {
    ag__prefetch(rows_at(h, view_index, row, 0), h->a->head_dim, h->a->seq, is_written);
}

static void prefetch_head(const head *h) {
    prefetch_rows(h, K, h->kv_row, false);
    prefetch_rows(h, V, h->kv_row, false);
    prefetch_rows(h, Q, h->row, false);
    prefetch_rows(h, DY, h->row, false);
    prefetch_rows(h, OUT, h->row, true);
}

static ag__rows by_key(const head *h, size_t offset, size_t width, ag__dtype dtype) {
    return (ag__rows){h->workspace + offset, width * ag__dtype_bytes(dtype), dtype};
}

/* The cached columns, then the sequence's own, then a zero to fill the last k-group. */
static ag__rows gather_keys(const head *h, size_t offset, size_t view_index, size_t past_index) {
    const attention *a   = h->a;
    ag__rows         all = {h->workspace + offset, a->key_pitch_bytes, a->gemm->dtype};
    ag__rows         own = rows_at(h, view_index, h->kv_row, 0), past = rows_at(h, past_index, h->kv_row, 0);
    for (size_t row = 0; row < a->head_dim; row++) {
        if (h->n_past)
            h->job->isa->convert(ag__element(all, row, 0), all.dtype, ag__element(past, row, 0), past.dtype,
                                 h->n_past);
        h->job->isa->convert(ag__element(all, row, h->n_past), all.dtype, ag__element(own, row, 0), own.dtype,
                             a->seq);
        memset(ag__element(all, row, h->n_past + a->seq), 0, sizeof(uint32_t));
    }
    return all;
}

static ag__left pack_keys(const head *h, size_t offset, ag__rows keys) {
    return ag__gemm_pack_left(h->a->gemm, h->workspace + offset, keys, true, h->n_past + h->a->seq,
                              h->a->head_dim);
}

/* out[key][query] = keys^T queries; the columns past the last query are 0. */
static void score(const head *h, size_t offset, ag__left keys, size_t n_keys, ag__rows queries,
                  size_t n_queries) {
    ag__block block = {
        .a = keys, .b = h->workspace + h->a->at.right, .m = n_keys, .n = BLOCK, .k = h->a->head_dim};
    block.c = by_key(h, offset, BLOCK, AG__F32);
    ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, queries, false, block.k, n_queries, BLOCK);
    ag__gemm_block(h->a->gemm, &block);
}

/* out[d][query] = values[d][key] weights[key][query] */
static void weighted_sum(const head *h, ag__rows out, ag__rows values, ag__rows weights, size_t n_keys,
                         size_t n_queries) {
    ag__block block = {
        .b = h->workspace + h->a->at.right, .m = h->a->head_dim, .n = n_queries, .k = n_keys, .c = out};
    block.a = ag__gemm_left_in_place(h->a->gemm, values);
    ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, weights, false, n_keys, n_queries,
                        n_queries);
    ag__gemm_block(h->a->gemm, &block);
}

/* sums[key][d] += weights[key][query] x[d][query]^T */
static void accumulate_by_key(const head *h, ag__rows sums, ag__rows weights, ag__rows x, size_t n_keys,
                              size_t n_queries) {
    size_t    d     = h->a->head_dim;
    ag__block block = {
        .b = h->workspace + h->a->at.right, .m = n_keys, .n = d, .k = n_queries, .c = sums, .addend = sums};
    block.a = ag__gemm_left_in_place(h->a->gemm, weights);
    ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, x, true, n_queries, d, d);
    ag__gemm_block(h->a->gemm, &block);
}

static float *floats_at(const head *h, size_t offset) {
    return (float *)(void *)(h->workspace + offset);
}

/* Leaves them at `scores` in fp32, and returns the copy that matmuls take. */
static ag__rows probabilities(const head *h, ag__left keys, size_t query, size_t n_queries) {
    size_t   n_keys = h->n_past + query + n_queries;
    ag__rows p      = by_key(h, h->a->at.p, BLOCK, h->a->gemm->dtype);
    score(h, h->a->at.scores, keys, n_keys, rows_at(h, Q, h->row, query), n_queries);
    h->job->isa->causal_softmax(floats_at(h, h->a->at.scores), p, n_keys, h->n_past + query, h->scale);
    return p;
}

static void run_forward(const ag__job *job, size_t task, size_t thread) {
    head             h = head_of(job, task, thread);
    const attention *a = h.a;
    prefetch_head(&h);
    ag__left keys   = pack_keys(&h, a->at.k_packed, gather_keys(&h, a->at.k, K, PAST_K));
    ag__rows values = gather_keys(&h, a->at.v, V, PAST_V);
    for (size_t query = 0; query < a->seq; query += BLOCK) {
        size_t   count = ag__min(BLOCK, a->seq - query);
        ag__rows p     = probabilities(&h, keys, query, count);
        weighted_sum(&h, rows_at(&h, OUT, h.row, query), values, p, h.n_past + query + count, count);
    }
}

static ag__rows zeroed_sums(const head *h, size_t offset) {
    float *sums = floats_at(h, offset);
    for (size_t i = 0; i < h->a->seq * h->a->head_dim; i++)
        sums[i] = 0;
    return by_key(h, offset, h->a->head_dim, AG__F32);
}

/* DK and DV have a head for each query head, in the order [member of the group][key head]. */
static void run_backward(const ag__job *job, size_t task, size_t thread) {
    head             h = head_of(job, task, thread);
    const attention *a = h.a;
    prefetch_head(&h);
    ag__rows k      = gather_keys(&h, a->at.k, K, PAST_K);
    ag__left keys   = pack_keys(&h, a->at.k_packed, k);
    ag__left values = pack_keys(&h, a->at.v_packed, rows_at(&h, V, h.kv_row, 0));
    ag__rows ds     = by_key(&h, a->at.ds, BLOCK, a->gemm->dtype);
    ag__rows dk = zeroed_sums(&h, a->at.dk), dv = zeroed_sums(&h, a->at.dv);
    size_t   row = task % a->n_heads % a->group * (a->n_heads / a->group) * a->head_dim + h.kv_row;

    for (size_t query = 0; query < a->seq; query += BLOCK) {
        size_t   count = ag__min(BLOCK, a->seq - query), n_keys = query + count;
        ag__rows dy = rows_at(&h, DY, h.row, query);
        if (n_keys == a->seq) prefetch_rows(&h, DK, row, true), prefetch_rows(&h, DV, row, true);
        ag__rows p = probabilities(&h, keys, query, count);
        score(&h, a->at.dp, values, n_keys, dy, count);
        job->isa->softmax_backward(ds, floats_at(&h, a->at.scores), floats_at(&h, a->at.dp), n_keys, h.scale);
        weighted_sum(&h, rows_at(&h, OUT, h.row, query), k, ds, n_keys, count);
        accumulate_by_key(&h, dv, p, dy, n_keys, count);
        accumulate_by_key(&h, dk, ds, rows_at(&h, Q, h.row, query), n_keys, count);
    }

    job->isa->transpose(rows_at(&h, DK, row, 0), dk, a->seq, a->head_dim);
    job->isa->transpose(rows_at(&h, DV, row, 0), dv, a->seq, a->head_dim);
}

/* One new token, whose q, k and v are dense fp32. It reads the cache where it lies. */
static void run_one_token(const ag__job *job, size_t task, size_t thread) {
    head           h    = head_of(job, task, thread);
    const ag__isa *isa  = job->isa;
    size_t         d    = h.a->head_dim;
    const float   *q    = (float *)(void *)ag__address(job, Q) + h.row,
                *k      = (float *)(void *)ag__address(job, K) + h.kv_row;
    const float *v      = (float *)(void *)ag__address(job, V) + h.kv_row;
    float       *scaled = floats_at(&h, 0), *own = scaled + d, *p = own + d;

    p[h.n_past] = 0;
    for (size_t i = 0; i < d; i++) {
        scaled[i] = q[i] * h.scale;
        p[h.n_past] += scaled[i] * k[i];
    }
    isa->gemv_transposed(p, rows_at(&h, PAST_K, h.kv_row, 0), scaled, d, h.n_past);
    isa->softmax(p, h.n_past + 1);
    for (size_t i = 0; i < d; i++)
        own[i] = p[h.n_past] * v[i];
    isa->gemv(rows_at(&h, OUT, h.row, 0), rows_at(&h, PAST_V, h.kv_row, 0), p,
              (ag__rows){(char *)own, sizeof(float), AG__F32}, d, h.n_past);
}

/* ---- Compiling ---- */

static size_t take(size_t *end, size_t size_bytes) {
    size_t offset = *end;
    *end += ag__round_up(size_bytes, AG__LINE_BYTES);
    return offset;
}

/* Rows are padded to whole tiles, and by a line, so that they do not all fall into one set of the cache. */
static size_t lay_out(attention *a, bool is_backward) {
    size_t end = 0, element_bytes = ag__dtype_bytes(a->gemm->dtype);
    size_t n_keys = ag__round_up(a->max_keys, BLOCK), d = ag__round_up(a->head_dim, BLOCK);
    a->key_pitch_bytes = n_keys * element_bytes + AG__LINE_BYTES;
    a->at.k            = take(&end, d * a->key_pitch_bytes);
    a->at.k_packed     = take(&end, ag__gemm_packed_bytes(a->gemm, d, n_keys));
    a->at.scores       = take(&end, n_keys * BLOCK * sizeof(float));
    a->at.p            = take(&end, n_keys * BLOCK * element_bytes);
    a->at.right        = take(&end, ag__gemm_packed_bytes(a->gemm, ag__max(n_keys, d), BLOCK));
    a->at.v = a->at.v_packed = take(&end, d * a->key_pitch_bytes);
    if (!is_backward) return end;
    a->at.dp = take(&end, n_keys * BLOCK * sizeof(float));
    a->at.ds = take(&end, n_keys * BLOCK * element_bytes);
    a->at.dk = take(&end, n_keys * d * sizeof(float));
    a->at.dv = take(&end, n_keys * d * sizeof(float));
    return end;
}

/* Where one of the three gradients goes; one that nobody wants is still written. */
static ag__view gradient_view(ag__compiler *c, ag__id id, ag__shape shape, bool is_direct) {
    return id && is_direct ? ag__place(c, id, AG__ANY_ROWS) : ag__temporary_view(c, shape, AG__F32);
}

static void lower_backward(ag__compiler *c, const ag__op *op, const attention *a, ag__view *views) {
    ag__shape shape  = views[Q].shape;
    ag__id    ids[2] = {ag__sibling(c, op, AG__OP_ATTENTION_DK), ag__sibling(c, op, AG__OP_ATTENTION_DV)};
    views[OUT]       = gradient_view(c, ag__sibling(c, op, AG__OP_ATTENTION_DQ), shape, true);
    for (size_t i = 0; i < 2; i++)
        views[DK + i] = gradient_view(c, ids[i], shape, a->group == 1);
    ag__add_step(c, run_backward, op->attrs.batch * a->n_heads, views, N_VIEWS, a, sizeof *a);
    for (size_t i = 0; i < 2 && a->group > 1; i++)
        if (ids[i])
            ag__sum_into(c, ag__place(c, ids[i], AG__DENSE_FLOATS), views[DK + i], a->group,
                         ag__shape_size(&shape) / a->group);
}

void ag__lower_attention(ag__compiler *c, const ag__op *op, ag__id result) {
    bool      is_cached = op->code == AG__OP_CACHED_ATTENTION, is_backward = op->n_operands == 4;
    ag__shape q = ag__shape_of(c->func, op->operands[0]), k = ag__shape_of(c->func, op->operands[1]);
    attention a       = {.gemm = ag__gemm_of(c), .n_heads = op->attrs.heads, .group = q.dim[1] / k.dim[1]};
    a.head_dim        = q.dim[1] / a.n_heads;
    a.seq             = q.dim[3] / op->attrs.batch;
    a.max_keys        = a.seq + (is_cached ? ag__shape_of(c->func, op->operands[3]).dim[3] : 0);
    bool is_one_token = is_cached && a.seq == 1;

    ag__view views[N_VIEWS] = {{0}};
    for (size_t i = 0; i < op->n_operands; i++) {
        ag__view view = ag__as_rows(c, ag__need(c, op->operands[i]));
        if (is_cached && i >= DY)
            views[PAST_K + i - DY] = view;
        else if (is_one_token)
            views[i] = ag__as_floats(c, view);
        else
            views[i] = c->mode == AG__CPU_BF16 ? ag__as_type(c, view, AG__BF16) : view;
    }
    size_t bytes = is_one_token ? (2 * a.head_dim + a.max_keys) * sizeof(float) : lay_out(&a, is_backward);
    c->workspace_bytes = ag__max(c->workspace_bytes, bytes);
    if (is_backward) {
        lower_backward(c, op, &a, views);
        return;
    }
    views[OUT] = ag__place(c, result, AG__ANY_ROWS);
    ag__add_step(c, is_one_token ? run_one_token : run_forward, op->attrs.batch * a.n_heads, views, N_VIEWS,
                 &a, sizeof a);
}
