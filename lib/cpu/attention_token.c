/* One new token against a cache, which is read where it lies, and once for all heads of a group. The cache is
 * cut into chunks, as in Flash-Decoding. One step gives each chunk's softmax by itself, and the next joins
 * them with the token's own key. */
#include "cpu/attention.h"

#include <math.h>

enum {
    LONGEST_CHUNK = 256, /* keys */
    CHUNK_ALIGN   = AG__QUERY_BLOCK,
    WEIGHTS_PITCH = LONGEST_CHUNK + 16 /* so that the heads' rows fall into different sets of the cache */
};

/* Chunks come in pairs, which two threads can share equally however many key heads there are. */
static size_t most_chunks(size_t n_keys) {
    return 2 * ag__ceil_div(n_keys, 2 * LONGEST_CHUNK);
}

static size_t chunk_keys(size_t n_keys) {
    return n_keys <= LONGEST_CHUNK / 2 ? LONGEST_CHUNK
                                       : ag__round_up(ag__ceil_div(n_keys, most_chunks(n_keys)), CHUNK_ALIGN);
}

/* What a chunk leaves for a group of heads: their sums of exp(score - shift) times the values, then each
 * one's shift, and then each one's sum of exp(score - shift). */
static size_t partial_floats(const ag__attention *a) {
    return ag__round_up(a->group * (a->head_dim + 2), AG__LINE_BYTES / sizeof(float));
}

static float *partial_of(const ag__key_head *h, size_t chunk) {
    const ag__attention *a    = h->a;
    size_t               head = h->cache_column / a->capacity * a->n_key_heads + h->index;
    return (float *)(void *)ag__address(h->job, AG__ATTENTION_PARTIALS) +
           (head * most_chunks(a->capacity) + chunk) * partial_floats(a);
}

static void read_column(const ag__key_head *h, float *to, size_t view_index, size_t head, size_t n_heads) {
    ag__rows from  = ag__head_rows(h, view_index, head, 0);
    size_t   count = n_heads * h->a->head_dim;
    if (from.pitch_bytes == ag__dtype_bytes(from.dtype))
        h->job->isa->convert(to, AG__F32, from.data, from.dtype, count);
    else
        h->job->isa->transpose((ag__rows){(char *)to, count * sizeof(float), AG__F32}, from, count, 1);
}

/* Puts the group's scaled queries at the start of the workspace. */
static float *read_queries(const ag__key_head *h) {
    float *q = (float *)(void *)h->workspace;
    read_column(h, q, AG__ATTENTION_Q, h->index * h->a->group, h->a->group);
    h->job->isa->scale(q, h->a->scale, h->a->group * h->a->head_dim);
    return q;
}

static size_t query_floats(const ag__attention *a) {
    return ag__round_up(a->group * a->head_dim, AG__LINE_BYTES / sizeof(float));
}

static void cap_scores(const ag__key_head *h, float *scores, size_t count) {
    if (h->a->soft_cap == 0) return;
    h->job->isa->scaled_tanh(scores, NULL, 1 / h->a->soft_cap, count);
    h->job->isa->scale(scores, h->a->soft_cap, count);
}

/* ---- The chunks ---- */

static void attend_chunk(const ag__key_head *h, size_t first, size_t count, float *partial) {
    const ag__attention *a   = h->a;
    const ag__key_set   *set = &h->keys;
    float               *q = read_queries(h), *shifts = partial + a->group * a->head_dim;
    ag__cached_heads     heads = {q, q + query_floats(a), a->group, a->head_dim, count, WEIGHTS_PITCH};
    h->job->isa->cached_scores(&heads, ag__cache_rows(h, AG__ATTENTION_PAST_K, first));
    for (size_t member = 0; member < a->group; member++) {
        float *scores = heads.weights + member * WEIGHTS_PITCH;
        cap_scores(h, scores, count);
        for (size_t age = set->window; set->window && age <= set->n_past; age++) {
            size_t column = (set->n_cached - age) % set->capacity;
            if (column >= first && column < first + count) scores[column - first] = -INFINITY;
        }
        shifts[a->group + member] = h->job->isa->shifted_exp(scores, count, &shifts[member]);
    }
    heads.vectors = partial;
    h->job->isa->cached_sums(&heads, ag__cache_rows(h, AG__ATTENTION_PAST_V, first));
}

static bool is_alone(const ag__job *job, size_t column) {
    const ag__attention *a         = job->params;
    const int32_t       *sequences = ag__layout_row_of(job, AG__LAYOUT_SEQUENCE, 0);
    return (column == 0 || sequences[column - 1] != sequences[column]) &&
           (column + 1 == a->seq || sequences[column + 1] != sequences[column]);
}

/* A task is a column, a key head and a part. The parts take the chunks in turn. */
static void run_chunks(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a      = job->params;
    size_t               column = task / a->n_parts / a->n_key_heads;
    if (!is_alone(job, column)) return;
    ag__key_head h      = ag__key_head_of(job, task / a->n_parts % a->n_key_heads, column, 1, thread);
    size_t       n_past = h.keys.n_past, size = chunk_keys(n_past);
    for (size_t chunk = task % a->n_parts; chunk * size < n_past; chunk += a->n_parts)
        attend_chunk(&h, chunk * size, ag__min(size, n_past - chunk * size), partial_of(&h, chunk));
}

/* ---- Joining them ---- */

static void join_head(const ag__key_head *h, size_t member, float own_score, const float *restrict v,
                      float *restrict sum) {
    const ag__attention *a = h->a;
    size_t               d = a->head_dim, n_chunks = ag__ceil_div(h->keys.n_past, chunk_keys(h->keys.n_past));
    size_t               at_shift = a->group * d + member;
    float                shift    = own_score;
    for (size_t chunk = 0; chunk < n_chunks; chunk++)
        if (partial_of(h, chunk)[at_shift] > shift) shift = partial_of(h, chunk)[at_shift];
    float total = expf(own_score - shift);
    for (size_t i = 0; i < d; i++)
        sum[i] = total * v[i];
    for (size_t chunk = 0; chunk < n_chunks; chunk++) {
        const float *partial = partial_of(h, chunk);
        float        factor  = expf(partial[at_shift] - shift);
        total += factor * partial[at_shift + a->group];
        for (size_t i = 0; i < d; i++)
            sum[i] += factor * partial[member * d + i];
    }
    h->job->isa->scale(sum, 1 / total, d);
}

static void join_key_head(const ag__key_head *h) {
    const ag__attention *a = h->a;
    size_t               d = a->head_dim, count = a->group * d;
    float               *q = read_queries(h), *k = q + query_floats(a), *v = k + d;
    read_column(h, k, AG__ATTENTION_K, h->index, 1);
    read_column(h, v, AG__ATTENTION_V, h->index, 1);
    for (size_t member = 0; member < a->group; member++, q += d) {
        for (size_t i = 0; i < d; i++)
            q[i] *= k[i];
        float own_score = h->job->isa->sum(q, d);
        cap_scores(h, &own_score, 1);
        join_head(h, member, own_score, v, q);
    }
    ag__rows out = ag__head_rows(h, AG__ATTENTION_OUT, h->index * a->group, 0);
    if (out.pitch_bytes == ag__dtype_bytes(out.dtype))
        h->job->isa->convert(out.data, out.dtype, h->workspace, AG__F32, count);
    else
        h->job->isa->transpose(out, (ag__rows){h->workspace, count * sizeof(float), AG__F32}, 1, count);
}

/* A task is a key head, since the columns of its rows share lines. One token's is too little work to share.
 */
static void run_join(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a = job->params;
    for (size_t index = task; index < (a->seq == 1 ? a->n_key_heads : task + 1); index++)
        for (size_t column = 0; column < a->seq; column++) {
            if (!is_alone(job, column)) continue;
            ag__key_head h = ag__key_head_of(job, index, column, 1, thread);
            join_key_head(&h);
        }
}

void ag__lower_token_attention(ag__compiler *c, ag__attention a, ag__view views[AG__ATTENTION_VIEWS]) {
    size_t n_sequences = views[AG__ATTENTION_PAST_K].shape.dim[3] / a.capacity;
    size_t n_partials  = n_sequences * a.n_key_heads * most_chunks(a.capacity);
    size_t n_floats    = query_floats(&a) + ag__max(a.group * WEIGHTS_PITCH, 2 * a.head_dim);
    c->workspace_bytes = ag__max(c->workspace_bytes, n_floats * sizeof(float));
    a.n_parts =
        ag__min(most_chunks(a.capacity), ag__ceil_div(c->cpu->n_threads, ag__min(n_sequences, a.seq)));
    views[AG__ATTENTION_PARTIALS] =
        ag__temporary_view(c, ag__shape4(1, n_partials, 1, partial_floats(&a)), AG__F32);
    ag__add_step(c, run_chunks, a.seq * a.n_key_heads * a.n_parts, views, AG__ATTENTION_VIEWS, &a, sizeof a);
    ag__add_step(c, run_join, a.seq == 1 ? 1 : a.n_key_heads, views, AG__ATTENTION_VIEWS, &a, sizeof a);
}
