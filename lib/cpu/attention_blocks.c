/* Causal attention in the manner of FlashAttention: a block of queries at a time, against only the keys that
 * it can see. Scores are held as [key][query], so the softmax runs down the vectors' lanes. The backward pass
 * makes the probabilities again, and so memory grows linearly with the sequence. */
#include "cpu/attention.h"
#include "cpu/gemm.h"

enum {
    BLOCK            = AG__QUERY_BLOCK,
    STEPS_IN_L1      = 128, /* k-groups of keys, whose weights stay there while the values pass */
    PREFETCH_COLUMNS = 128  /* of a row; past those the hardware has caught on */
};

/* The keys that a workspace holds. A thread's next task mostly wants the same. */
typedef struct packed_keys {
    uint64_t run;
    size_t   id, index, first_column;
    ag__left keys, values; /* the second only in the backward pass */
} packed_keys;

/* A block of queries of one head. */
typedef struct block {
    const ag__key_head  *h;
    const ag__attention *a;
    const packed_keys   *packed;
    size_t               head, query, count;
    ag__visible_keys     visible;
} block;

ag__key_head ag__key_head_of(const ag__job *job, size_t index, size_t column, size_t n_columns,
                             size_t thread) {
    const ag__attention *a = job->params;
    ag__key_head         h = {job, a, ag__workspace(job, thread), .index = index};
    h.keys                 = (ag__key_set){ag__layout_row_of(job, AG__LAYOUT_END, column),
                                           ag__layout_row_of(job, AG__LAYOUT_POSITION, column),
                                           column,
                                           n_columns,
                                           .capacity = a->capacity,
                                           .window   = a->window};
    int32_t sequence       = a->capacity ? *ag__layout_row_of(job, AG__LAYOUT_SEQUENCE, column) : -1;
    if (sequence >= 0) {
        h.cache_column  = (size_t)sequence * a->capacity;
        h.keys.n_cached = (size_t)*ag__layout_row_of(job, AG__LAYOUT_CACHED, column);
        h.keys.n_past   = ag__min(h.keys.n_cached, a->capacity);
    }
    return h;
}

/* ---- The workspace ---- */

static size_t take(size_t *end, size_t size_bytes) {
    size_t offset = *end;
    *end += ag__round_up(size_bytes, AG__LINE_BYTES);
    return offset;
}

/* In fp32 the GEMM reads a block's weights where they lie. */
static bool is_fp32(const ag__attention *a) {
    return a->gemm->dtype == AG__F32;
}

/* Rows are padded to whole tiles, and by a line, so that they do not all fall into one set of the cache. */
void ag__attention_lay_out(ag__attention *a, bool is_backward) {
    ag__attention_offsets *at            = &a->at;
    size_t                 element_bytes = ag__dtype_bytes(a->gemm->dtype);
    size_t n_keys = ag__round_up(a->seq + a->capacity, BLOCK), d = ag__round_up(a->head_dim, BLOCK);
    a->key_pitch_bytes = n_keys * element_bytes + AG__LINE_BYTES;
    take(&at->end, sizeof(packed_keys));
    at->k        = take(&at->end, d * a->key_pitch_bytes);
    at->k_packed = take(&at->end, ag__gemm_packed_bytes(a->gemm, d, n_keys));
    at->scores   = take(&at->end, n_keys * BLOCK * sizeof(float));
    at->p        = is_fp32(a) ? at->scores : take(&at->end, n_keys * BLOCK * element_bytes);
    at->right    = take(
           &at->end,
           ag__gemm_packed_bytes(a->gemm, is_fp32(a) ? d : ag__max(STEPS_IN_L1 * a->gemm->depth, d), BLOCK));
    at->v = at->v_packed = take(&at->end, d * a->key_pitch_bytes);
    at->partial          = take(&at->end, d * BLOCK * sizeof(float));
    at->runs             = take(&at->end, n_keys / AG__KEY_BLOCK * sizeof(ag__key_run));
    at->masked           = take(&at->end, n_keys * sizeof(ag__masked_key));
    if (!is_backward) return;
    at->dp         = take(&at->end, n_keys * BLOCK * sizeof(float));
    at->ds         = is_fp32(a) ? at->dp : take(&at->end, n_keys * BLOCK * element_bytes);
    at->cap_slopes = take(&at->end, a->soft_cap != 0 ? n_keys * BLOCK * sizeof(float) : 0);
}

static ag__rows by_query(const block *b, size_t offset, ag__dtype dtype) {
    return (ag__rows){b->h->workspace + offset, BLOCK * ag__dtype_bytes(dtype), dtype};
}

static ag__rows by_key(const ag__key_head *h, size_t offset) {
    return (ag__rows){h->workspace + offset, h->a->key_pitch_bytes, h->a->gemm->dtype};
}

static float *floats_at(const block *b, size_t offset) {
    return (float *)(void *)(b->h->workspace + offset);
}

static ag__rows rows_of(const block *b, size_t view_index) {
    return ag__head_rows(b->h, view_index, b->head, b->query);
}

/* ---- Keys and values ---- */

/* The cached columns, then the sequence's own, then a zero to fill the last k-group. */
static ag__rows gather(const ag__key_head *h, size_t offset, size_t view_index, size_t past_index) {
    ag__rows all = by_key(h, offset), own = ag__head_rows(h, view_index, h->index, 0);
    ag__rows past   = ag__cache_rows(h, past_index, 0);
    size_t   n_past = h->keys.n_past;
    for (size_t row = 0; row < h->a->head_dim; row++) {
        if (n_past)
            h->job->isa->convert(ag__element(all, row, 0), all.dtype, ag__element(past, row, 0), past.dtype,
                                 n_past);
        h->job->isa->convert(ag__element(all, row, n_past), all.dtype, ag__element(own, row, 0), own.dtype,
                             h->keys.n_own);
        memset(ag__element(all, row, n_past + h->keys.n_own), 0, sizeof(uint32_t));
    }
    return all;
}

static ag__left pack(const ag__key_head *h, size_t offset, ag__rows rows) {
    return ag__gemm_pack_left(h->a->gemm, h->workspace + offset, rows, true, h->keys.n_past + h->keys.n_own,
                              h->a->head_dim);
}

/* The backward pass gathers the values in the keys' place first, since it needs them only packed. */
static const packed_keys *pack_keys(const ag__key_head *h) {
    const ag__attention *a    = h->a;
    packed_keys         *held = (void *)h->workspace;
    if (held->run == h->job->cpu->n_runs && held->id == a->id && held->index == h->index &&
        held->first_column == h->keys.first_column)
        return held;
    *held = (packed_keys){h->job->cpu->n_runs, a->id, h->index, .first_column = h->keys.first_column};
    for (size_t view = AG__ATTENTION_V; view >= AG__ATTENTION_K; view--)
        ag__prefetch(ag__head_rows(h, view, h->index, 0), a->head_dim,
                     ag__min(h->keys.n_own, PREFETCH_COLUMNS), false);
    bool     is_backward = h->job->views[AG__ATTENTION_DY].home;
    ag__rows values      = gather(h, is_backward ? a->at.k : a->at.v, AG__ATTENTION_V, AG__ATTENTION_PAST_V);
    if (is_backward) held->values = pack(h, a->at.v_packed, values);
    held->keys = pack(h, a->at.k_packed, gather(h, a->at.k, AG__ATTENTION_K, AG__ATTENTION_PAST_K));
    return held;
}

/* ---- The three matmuls, each over the visible runs of keys ---- */

/* out[key][query] = keys^T queries; the columns past the last query are 0. */
static void score(const block *b, size_t offset, ag__left keys, ag__rows queries) {
    char     *right   = b->h->workspace + b->a->at.right;
    ag__block product = {
        .a = keys, .b = right, .n = BLOCK, .k = b->a->head_dim, .c = by_query(b, offset, AG__F32)};
    ag__gemm_pack_right(b->a->gemm, right, queries, false, product.k, b->count, BLOCK);
    for (const ag__key_run *run = b->visible.runs; run < b->visible.runs + b->visible.n_runs; run++) {
        product.a.data = keys.data + run->first / keys.panel_rows * keys.panel_bytes;
        product.m      = run->count;
        ag__gemm_block(b->a->gemm, &product);
        product.c = ag__rows_from(product.c, run->count, 0);
    }
}

/* out[d][query] = values[d][key] weights[key][query] */
static void weighted_sum(const block *b, ag__rows values, ag__rows weights) {
    const ag__attention *a       = b->a;
    char                *right   = b->h->workspace + a->at.right;
    ag__block            product = {.m = a->head_dim, .n = b->count};
    size_t               n_left  = b->visible.n_keys;
    for (const ag__key_run *run = b->visible.runs; n_left > 0; run++)
        for (size_t done = 0; done < run->count; done += product.k) {
            product.k = ag__min(STEPS_IN_L1 * a->gemm->depth, run->count - done);
            n_left -= product.k;
            product.a      = ag__gemm_left_in_place(a->gemm, ag__rows_from(values, 0, run->first + done));
            product.b      = is_fp32(a) ? weights.data : right;
            product.addend = product.c;
            product.c      = n_left ? by_query(b, a->at.partial, AG__F32) : rows_of(b, AG__ATTENTION_OUT);
            if (!is_fp32(a))
                ag__gemm_pack_right(a->gemm, right, weights, false, product.k, b->count, b->count);
            ag__gemm_block(a->gemm, &product);
            weights = ag__rows_from(weights, product.k, 0);
        }
}

/* sums[key][d] += weights[key][query] x[d][query]^T */
static void accumulate_by_key(const block *b, float *sums, ag__rows weights, ag__rows x) {
    char     *right   = b->h->workspace + b->a->at.right;
    ag__rows  all     = {(char *)sums, ag__key_sums_width(b->a) * sizeof(float), AG__F32};
    ag__block product = {.b = right, .n = b->a->head_dim, .k = b->count};
    ag__gemm_pack_right(b->a->gemm, right, x, true, b->count, product.n, product.n);
    for (const ag__key_run *run = b->visible.runs; run < b->visible.runs + b->visible.n_runs; run++) {
        product.a = ag__gemm_left_in_place(b->a->gemm, weights);
        product.m = run->count;
        product.c = product.addend = ag__rows_from(all, run->first, 0);
        ag__gemm_block(b->a->gemm, &product);
        weights = ag__rows_from(weights, run->count, 0);
    }
}

/* ---- A block ---- */

static float *cap_slopes(const block *b) {
    return b->a->soft_cap != 0 && b->h->job->views[AG__ATTENTION_DY].home ? floats_at(b, b->a->at.cap_slopes)
                                                                          : NULL;
}

/* Finds the block's keys, and leaves its probabilities at `scores` and at `p`. */
static block start_block(const ag__key_head *h, size_t member, size_t query) {
    const ag__attention *a = h->a;
    block                b = {h,
                              a,
                              pack_keys(h),
                              h->index * a->group + member,
                              query,
                              .count = ag__min(BLOCK, h->keys.n_own - query)};
    b.visible.runs         = (ag__key_run *)(void *)(h->workspace + a->at.runs);
    b.visible.masked       = (ag__masked_key *)(void *)(h->workspace + a->at.masked);
    ag__find_visible_keys(&h->keys, query, b.count, &b.visible);
    score(&b, a->at.scores, b.packed->keys, rows_of(&b, AG__ATTENTION_Q));
    ag__prefetch(rows_of(&b, AG__ATTENTION_DY), a->head_dim, b.count, false);
    ag__prefetch(rows_of(&b, AG__ATTENTION_OUT), a->head_dim, b.count, true);

    float *scores = floats_at(&b, a->at.scores);
    if (a->soft_cap != 0)
        h->job->isa->scaled_tanh(scores, cap_slopes(&b), a->scale / a->soft_cap, b.visible.n_keys * BLOCK);
    h->job->isa->masked_softmax(scores, by_query(&b, a->at.p, a->gemm->dtype), b.visible.n_keys,
                                b.visible.masked, b.visible.n_masked,
                                a->soft_cap != 0 ? a->soft_cap : a->scale);
    return b;
}

void ag__attend_forward(const ag__key_head *h, size_t member, size_t query) {
    block b = start_block(h, member, query);
    weighted_sum(&b, by_key(h, h->a->at.v), by_query(&b, h->a->at.p, h->a->gemm->dtype));
}

void ag__attend_backward(const ag__key_head *h, size_t member, size_t query, float *key_sums) {
    const ag__attention *a  = h->a;
    block                b  = start_block(h, member, query);
    ag__rows             ds = by_query(&b, a->at.ds, a->gemm->dtype), dy = rows_of(&b, AG__ATTENTION_DY);
    score(&b, a->at.dp, b.packed->values, dy);
    h->job->isa->softmax_backward(ds, floats_at(&b, a->at.scores), floats_at(&b, a->at.dp), cap_slopes(&b),
                                  b.visible.n_keys, a->scale);
    weighted_sum(&b, by_key(h, a->at.k), ds);
    accumulate_by_key(&b, key_sums, ds, rows_of(&b, AG__ATTENTION_Q));
    accumulate_by_key(&b, key_sums + ag__key_sums_width(a) / 2, by_query(&b, a->at.p, a->gemm->dtype), dy);
}
