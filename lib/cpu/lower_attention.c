/* Causal attention, in the manner of FlashAttention. A task is one head of one sequence, a block of queries
 * at a time, each against only the keys that it can see. Scores are held as [key][query], so the softmax runs
 * down the vectors' lanes. The backward pass makes the probabilities again, and so memory grows linearly with
 * the sequence. */
#include "cpu/compiler.h"
#include "cpu/gemm.h"
#include "cpu/visible_keys.h"
#include "ir/attention.h"

#include <math.h>

enum { Q, K, V, DY, PAST_K, PAST_V, LAYOUT, OUT, DK, DV, N_VIEWS }; /* OUT is y or dq */
enum { BLOCK = AG__QUERY_BLOCK };

/* Offsets into a thread's workspace. */
typedef struct offsets {
    size_t k, v;               /* [d][keys], in the matmul's element type */
    size_t k_packed, v_packed; /* as left operands, [keys][d] */
    size_t scores, dp;         /* [keys][BLOCK], fp32 */
    size_t cap_slopes;         /* the same */
    size_t p, ds;              /* [keys][BLOCK], in the matmul's element type */
    size_t right;              /* the right operand of the moment */
    size_t partial;            /* [d][BLOCK], fp32: a sum over the earlier runs of keys */
    size_t dk, dv;             /* [keys][d], fp32 */
    size_t runs, masked;       /* for ag__visible_keys */
} offsets;

typedef struct attention {
    const ag__gemm_isa *gemm;
    size_t              n_heads, group, head_dim, seq, max_keys, window;
    size_t              capacity, n_sequences; /* of the cache */
    float               scale, soft_cap;
    size_t              key_pitch_bytes;
    offsets             at;
} attention;

typedef struct head {
    const ag__job   *job;
    const attention *a;
    char            *workspace;
    size_t           row, kv_row, cache_column;
    ag__key_set      keys;
    ag__visible_keys visible; /* to the block of queries in hand */
} head;

static const int32_t *layout_row(const ag__job *job, enum ag__layout_row row, size_t column) {
    return (const int32_t *)(void *)ag__rows_from(ag__rows_of(job, LAYOUT), row, column).data;
}

static head head_of(const ag__job *job, size_t index, size_t column, size_t n_columns, size_t thread) {
    const attention *a = job->params;
    head             h = {job, a, ag__workspace(job, thread), index * a->head_dim,
                          .kv_row = index / a->group * a->head_dim};
    h.keys =
        (ag__key_set){layout_row(job, AG__LAYOUT_END, column), layout_row(job, AG__LAYOUT_POSITION, column),
                      column, n_columns, .window = a->window};
    h.visible.runs   = (ag__key_run *)(void *)(h.workspace + a->at.runs);
    h.visible.masked = (ag__masked_key *)(void *)(h.workspace + a->at.masked);
    return h;
}

static head head_of_task(const ag__job *job, size_t task, size_t thread) {
    const attention *a = job->params;
    return head_of(job, task % a->n_heads, task / a->n_heads * a->seq, a->seq, thread);
}

static ag__rows rows_at(const head *h, size_t view_index, size_t row, size_t query) {
    return ag__rows_from(ag__rows_of(h->job, view_index), row, h->keys.first_column + query);
}

static ag__rows cache_rows(const head *h, size_t view_index) {
    return ag__rows_from(ag__rows_of(h->job, view_index), h->kv_row, h->cache_column);
}

static void prefetch_rows(const head *h, size_t view_index, size_t row, bool is_written) {
    ag__prefetch(rows_at(h, view_index, row, 0), h->a->head_dim, h->keys.n_own, is_written);
}

static void prefetch_head(const head *h) {
    prefetch_rows(h, K, h->kv_row, false);
    prefetch_rows(h, V, h->kv_row, false);
    prefetch_rows(h, Q, h->row, false);
    prefetch_rows(h, DY, h->row, false);
    prefetch_rows(h, OUT, h->row, true);
}

static ag__rows scratch_rows(const head *h, size_t offset, size_t width, ag__dtype dtype) {
    return (ag__rows){h->workspace + offset, width * ag__dtype_bytes(dtype), dtype};
}

static float *floats_at(const head *h, size_t offset) {
    return (float *)(void *)(h->workspace + offset);
}

/* The cached columns, then the sequence's own, then a zero to fill the last k-group. */
static ag__rows gather_keys(const head *h, size_t offset, size_t view_index, size_t past_index) {
    const attention *a   = h->a;
    ag__rows         all = {h->workspace + offset, a->key_pitch_bytes, a->gemm->dtype};
    ag__rows         own = rows_at(h, view_index, h->kv_row, 0), past = cache_rows(h, past_index);
    size_t           n_past = h->keys.n_past;
    for (size_t row = 0; row < a->head_dim; row++) {
        if (n_past)
            h->job->isa->convert(ag__element(all, row, 0), all.dtype, ag__element(past, row, 0), past.dtype,
                                 n_past);
        h->job->isa->convert(ag__element(all, row, n_past), all.dtype, ag__element(own, row, 0), own.dtype,
                             h->keys.n_own);
        memset(ag__element(all, row, n_past + h->keys.n_own), 0, sizeof(uint32_t));
    }
    return all;
}

static ag__left pack_keys(const head *h, size_t offset, ag__rows keys) {
    return ag__gemm_pack_left(h->a->gemm, h->workspace + offset, keys, true, h->keys.n_past + h->keys.n_own,
                              h->a->head_dim);
}

/* ---- The three matmuls, each over the visible runs of keys ---- */

/* out[key][query] = keys^T queries; the columns past the last query are 0. */
static void score(const head *h, size_t offset, ag__left keys, ag__rows queries, size_t n_queries) {
    ag__block block = {.a = keys, .b = h->workspace + h->a->at.right, .n = BLOCK, .k = h->a->head_dim};
    block.c         = scratch_rows(h, offset, BLOCK, AG__F32);
    ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, queries, false, block.k, n_queries, BLOCK);
    for (const ag__key_run *run = h->visible.runs; run < h->visible.runs + h->visible.n_runs; run++) {
        block.a.data = keys.data + run->first / keys.panel_rows * keys.panel_bytes;
        block.m      = run->count;
        ag__gemm_block(h->a->gemm, &block);
        block.c = ag__rows_from(block.c, run->count, 0);
    }
}

/* out[d][query] = values[d][key] weights[key][query] */
static void weighted_sum(const head *h, ag__rows out, ag__rows values, ag__rows weights, size_t n_queries) {
    ag__block block = {.b = h->workspace + h->a->at.right, .m = h->a->head_dim, .n = n_queries};
    for (size_t i = 0; i < h->visible.n_runs; i++) {
        const ag__key_run *run = &h->visible.runs[i];
        block.a                = ag__gemm_left_in_place(h->a->gemm, ag__rows_from(values, 0, run->first));
        block.k                = run->count;
        block.addend           = block.c;
        block.c = i + 1 == h->visible.n_runs ? out : scratch_rows(h, h->a->at.partial, BLOCK, AG__F32);
        ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, weights, false, block.k, n_queries,
                            n_queries);
        ag__gemm_block(h->a->gemm, &block);
        weights = ag__rows_from(weights, run->count, 0);
    }
}

/* sums[key][d] += weights[key][query] x[d][query]^T */
static void accumulate_by_key(const head *h, ag__rows sums, ag__rows weights, ag__rows x, size_t n_queries) {
    size_t    d     = h->a->head_dim;
    ag__block block = {.b = h->workspace + h->a->at.right, .n = d, .k = n_queries};
    ag__gemm_pack_right(h->a->gemm, h->workspace + h->a->at.right, x, true, n_queries, d, d);
    for (const ag__key_run *run = h->visible.runs; run < h->visible.runs + h->visible.n_runs; run++) {
        block.a = ag__gemm_left_in_place(h->a->gemm, weights);
        block.m = run->count;
        block.c = block.addend = ag__rows_from(sums, run->first, 0);
        ag__gemm_block(h->a->gemm, &block);
        weights = ag__rows_from(weights, run->count, 0);
    }
}

/* ---- Blocks of queries ---- */

static float *cap_slopes(const head *h) {
    return h->a->soft_cap != 0 && h->job->views[DY].home ? floats_at(h, h->a->at.cap_slopes) : NULL;
}

/* Finds the block's keys, leaves the probabilities at `scores` in fp32, and returns the copy that matmuls
 * take. */
static ag__rows probabilities(head *h, ag__left keys, size_t query, size_t n_queries) {
    const attention *a      = h->a;
    float           *scores = floats_at(h, a->at.scores);
    ag__rows         p      = scratch_rows(h, a->at.p, BLOCK, a->gemm->dtype);
    ag__find_visible_keys(&h->keys, query, n_queries, &h->visible);
    score(h, a->at.scores, keys, rows_at(h, Q, h->row, query), n_queries);
    if (a->soft_cap != 0)
        h->job->isa->scaled_tanh(scores, cap_slopes(h), a->scale / a->soft_cap, h->visible.n_keys * BLOCK);
    h->job->isa->masked_softmax(scores, p, h->visible.n_keys, h->visible.masked, h->visible.n_masked,
                                a->soft_cap != 0 ? a->soft_cap : a->scale);
    return p;
}

static void attend(head *h) {
    const attention *a = h->a;
    prefetch_head(h);
    ag__left keys   = pack_keys(h, a->at.k_packed, gather_keys(h, a->at.k, K, PAST_K));
    ag__rows values = gather_keys(h, a->at.v, V, PAST_V);
    for (size_t query = 0; query < h->keys.n_own; query += BLOCK) {
        size_t   count = ag__min(BLOCK, h->keys.n_own - query);
        ag__rows p     = probabilities(h, keys, query, count);
        weighted_sum(h, rows_at(h, OUT, h->row, query), values, p, count);
    }
}

static void run_forward(const ag__job *job, size_t task, size_t thread) {
    head h = head_of_task(job, task, thread);
    attend(&h);
}

static ag__rows zeroed_sums(const head *h, size_t offset) {
    float *sums = floats_at(h, offset);
    for (size_t i = 0; i < h->a->seq * h->a->head_dim; i++)
        sums[i] = 0;
    return scratch_rows(h, offset, h->a->head_dim, AG__F32);
}

/* DK and DV have a head for each query head, in the order [member of the group][key head]. */
static void run_backward(const ag__job *job, size_t task, size_t thread) {
    head             h = head_of_task(job, task, thread);
    const attention *a = h.a;
    prefetch_head(&h);
    ag__rows k      = gather_keys(&h, a->at.k, K, PAST_K);
    ag__left keys   = pack_keys(&h, a->at.k_packed, k);
    ag__left values = pack_keys(&h, a->at.v_packed, rows_at(&h, V, h.kv_row, 0));
    ag__rows ds     = scratch_rows(&h, a->at.ds, BLOCK, a->gemm->dtype);
    ag__rows dk = zeroed_sums(&h, a->at.dk), dv = zeroed_sums(&h, a->at.dv);
    size_t   row = task % a->n_heads % a->group * (a->n_heads / a->group) * a->head_dim + h.kv_row;

    for (size_t query = 0; query < a->seq; query += BLOCK) {
        size_t   count = ag__min(BLOCK, a->seq - query);
        ag__rows dy    = rows_at(&h, DY, h.row, query);
        if (query + count == a->seq) prefetch_rows(&h, DK, row, true), prefetch_rows(&h, DV, row, true);
        ag__rows p = probabilities(&h, keys, query, count);
        score(&h, a->at.dp, values, dy, count);
        job->isa->softmax_backward(ds, floats_at(&h, a->at.scores), floats_at(&h, a->at.dp), cap_slopes(&h),
                                   h.visible.n_keys, a->scale);
        weighted_sum(&h, rows_at(&h, OUT, h.row, query), k, ds, count);
        accumulate_by_key(&h, dv, p, dy, count);
        accumulate_by_key(&h, dk, ds, rows_at(&h, Q, h.row, query), count);
    }

    job->isa->transpose(rows_at(&h, DK, row, 0), dk, a->seq, a->head_dim);
    job->isa->transpose(rows_at(&h, DV, row, 0), dv, a->seq, a->head_dim);
}

/* ---- Decoding ---- */

static void read_column(const head *h, float *to, size_t view_index, size_t row) {
    ag__rows from = rows_at(h, view_index, row, 0);
    size_t   d    = h->a->head_dim;
    if (from.pitch_bytes == ag__dtype_bytes(from.dtype))
        h->job->isa->convert(to, AG__F32, from.data, from.dtype, d);
    else
        h->job->isa->transpose((ag__rows){(char *)to, d * sizeof(float), AG__F32}, from, d, 1);
}

/* One new token. It reads the cache where it lies. */
static void attend_one_token(const head *h) {
    const ag__isa     *isa = h->job->isa;
    const ag__key_set *set = &h->keys;
    size_t             d = h->a->head_dim, n_past = set->n_past;
    float             *q = floats_at(h, 0), *k = q + d, *v = k + d, *p = v + d, cap = h->a->soft_cap;
    read_column(h, q, Q, h->row);
    read_column(h, k, K, h->kv_row);
    read_column(h, v, V, h->kv_row);

    p[n_past] = 0;
    for (size_t i = 0; i < d; i++) {
        q[i] *= h->a->scale;
        p[n_past] += q[i] * k[i];
    }
    isa->gemv_transposed(p, cache_rows(h, PAST_K), q, d, n_past);
    if (cap != 0) {
        isa->scaled_tanh(p, NULL, 1 / cap, n_past + 1);
        isa->scale(p, cap, n_past + 1);
    }
    for (size_t age = set->window; set->window && age <= n_past; age++)
        p[(set->n_cached - age) % set->capacity] = -INFINITY;
    isa->softmax(p, n_past + 1);
    for (size_t i = 0; i < d; i++)
        v[i] *= p[n_past];
    isa->gemv(rows_at(h, OUT, h->row, 0), cache_rows(h, PAST_V), p,
              (ag__rows){(char *)v, sizeof(float), AG__F32}, d, n_past);
}

/* A head has a task for each of the cache's sequences, and they take the pass's sequences in turn. */
static void run_cached(const ag__job *job, size_t task, size_t thread) {
    const attention *a         = job->params;
    const int32_t   *sequences = layout_row(job, AG__LAYOUT_SEQUENCE, 0);
    for (size_t column = 0, end, turn = 0; column < a->seq; column = end, turn++) {
        for (end = column + 1; end < a->seq && sequences[end] == sequences[column];)
            end++;
        if (turn % a->n_sequences != task % a->n_sequences) continue;
        head h = head_of(job, task / a->n_sequences, column, end - column, thread);
        if (sequences[column] >= 0) {
            h.cache_column  = (size_t)sequences[column] * a->capacity;
            h.keys.n_cached = (size_t)*layout_row(job, AG__LAYOUT_CACHED, column);
            h.keys.n_past   = ag__min(h.keys.n_cached, a->capacity);
        }
        h.keys.capacity = a->capacity;
        if (end - column == 1)
            attend_one_token(&h);
        else
            attend(&h);
    }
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
    a->at.partial            = take(&end, d * BLOCK * sizeof(float));
    a->at.runs               = take(&end, n_keys / AG__KEY_BLOCK * sizeof(ag__key_run));
    a->at.masked             = take(&end, n_keys * sizeof(ag__masked_key));
    if (!is_backward) return end;
    a->at.dp         = take(&end, n_keys * BLOCK * sizeof(float));
    a->at.ds         = take(&end, n_keys * BLOCK * element_bytes);
    a->at.dk         = take(&end, n_keys * d * sizeof(float));
    a->at.dv         = take(&end, n_keys * d * sizeof(float));
    a->at.cap_slopes = take(&end, a->soft_cap != 0 ? n_keys * BLOCK * sizeof(float) : 0);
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

static attention attention_of(const ag__compiler *c, const ag__op *op) {
    ag__shape q = ag__shape_of(c->func, op->operands[0]), k = ag__shape_of(c->func, op->operands[1]);
    attention a = {.gemm = ag__gemm_of(c), .n_heads = op->attrs.heads, .group = q.dim[1] / k.dim[1]};
    a.head_dim  = q.dim[1] / a.n_heads;
    a.seq       = q.dim[3] / op->attrs.batch;
    a.window    = op->attrs.window;
    a.capacity  = op->attrs.capacity;
    a.max_keys  = a.seq + a.capacity;
    a.scale     = op->attrs.number != 0 ? (float)op->attrs.number : 1 / sqrtf((float)a.head_dim);
    a.soft_cap  = (float)op->attrs.soft_cap;
    if (a.capacity)
        a.n_sequences = ag__min(a.seq, ag__shape_of(c->func, op->operands[3]).dim[3] / a.capacity);
    return a;
}

void ag__lower_attention(ag__compiler *c, const ag__op *op, ag__id result) {
    bool is_cached           = op->code == AG__OP_CACHED_ATTENTION,
         is_backward         = !is_cached && op->code != AG__OP_ATTENTION;
    attention a              = attention_of(c, op);
    ag__view  views[N_VIEWS] = {{0}};
    for (size_t i = 0; i < op->n_operands; i++) {
        ag__view view = ag__as_rows(c, ag__need(c, op->operands[i]));
        if (op->attrs.has_layout && i + 1 == op->n_operands)
            views[LAYOUT] = view;
        else if (is_cached && i >= DY)
            views[PAST_K + i - DY] = view;
        else
            views[i] =
                c->mode == AG__CPU_BF16 && !(is_cached && a.seq == 1) ? ag__as_type(c, view, AG__BF16) : view;
    }
    c->workspace_bytes = ag__max(c->workspace_bytes, lay_out(&a, is_backward));
    if (is_backward) {
        lower_backward(c, op, &a, views);
        return;
    }
    views[OUT] = ag__place(c, result, AG__ANY_ROWS);
    ag__add_step(c, is_cached ? run_cached : run_forward,
                 (is_cached ? a.n_sequences : op->attrs.batch) * a.n_heads, views, N_VIEWS, &a, sizeof a);
}
