/* Deals attention's blocks of queries into tasks, so that few heads or one sequence still fill many cores. */
#include "cpu/attention.h"
#include "cpu/isa/matmul.h"

#include <math.h>

enum {
    BLOCK = AG__QUERY_BLOCK,
    /* The backward pass is cut into about this many parts, whatever the number of threads, since the order of
     * its sums follows from them. Each part has sums of its own to clear and to add, which fewer blocks would
     * not repay. */
    BACKWARD_PARTS   = 32,
    BLOCKS_IN_PART   = 8,
    KEYS_IN_ADDITION = 32
};

static size_t count_blocks(const ag__attention *a) {
    return ag__ceil_div(a->seq, BLOCK);
}

/* `index` counts through the key heads of all sequences. */
static ag__key_head key_head_at(const ag__job *job, size_t index, size_t thread) {
    const ag__attention *a = job->params;
    return ag__key_head_of(job, index % a->n_key_heads, index / a->n_key_heads * a->seq, a->seq, thread);
}

/* ---- Forward. A task is one block of one head, and those that share keys are neighbours. ---- */

/* A late block sees more keys, so the first is followed by the last, the second by the last but one, and so
 * on. */
static size_t query_of_task(const ag__attention *a, size_t task) {
    size_t turn = task / a->group % count_blocks(a);
    return BLOCK * (turn % 2 ? count_blocks(a) - 1 - turn / 2 : turn / 2);
}

static void run_forward(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a = job->params;
    ag__key_head         h = key_head_at(job, task / a->group / count_blocks(a), thread);
    ag__attend_forward(&h, task % a->group, query_of_task(a, task));
}

/* A decoder's sequences start at any column, so a task has the blocks that start among its columns. */
static void run_cached(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a         = job->params;
    const int32_t       *sequences = ag__layout_row_of(job, AG__LAYOUT_SEQUENCE, 0);
    size_t               own = query_of_task(a, task), first = own;
    while (first > 0 && sequences[first - 1] == sequences[own])
        first--;
    for (size_t end; first < ag__min(own + BLOCK, a->seq); first = end) {
        for (end = ag__max(first, own) + 1; end < a->seq && sequences[end] == sequences[first];)
            end++;
        size_t query = first < own ? ag__round_up(own - first, BLOCK) : 0;
        if (end - first == 1 || first + query >= end) continue;
        ag__key_head h = ag__key_head_of(job, task / a->group / count_blocks(a), first, end - first, thread);
        ag__attend_forward(&h, task % a->group, query);
    }
}

/* ---- Backward. All blocks of a key head add to its dK and dV. ---- */

static size_t sums_floats(const ag__attention *a) {
    return a->seq * ag__key_sums_width(a);
}

/* The blocks are dealt to the parts back and forth, which gives each about as many keys. */
static void sum_part(const ag__key_head *h, size_t part, float *sums) {
    const ag__attention *a = h->a;
    memset(sums, 0, sums_floats(a) * sizeof *sums);
    for (size_t i = 0, n_blocks = count_blocks(a) * a->group; i < n_blocks; i++) {
        size_t place = i % (2 * a->n_parts), late = n_blocks - 1 - i;
        if (place == part || place == 2 * a->n_parts - 1 - part)
            ag__attend_backward(h, late % a->group, late / a->group * BLOCK, sums);
    }
}

/* `sums` starts at that key. */
static void store_sums(const ag__key_head *h, float *sums, size_t key, size_t n_keys) {
    size_t width = ag__key_sums_width(h->a);
    for (size_t i = 0; i < 2; i++)
        h->job->isa->transpose(ag__head_rows(h, AG__ATTENTION_DK + i, h->index, key),
                               (ag__rows){(char *)(sums + i * width / 2), width * sizeof *sums, AG__F32},
                               n_keys, h->a->head_dim);
}

/* With enough key heads, one thread has all parts of each. */
static void run_key_head(const ag__job *job, size_t task, size_t thread) {
    ag__key_head h    = key_head_at(job, task, thread);
    float       *sums = (float *)(void *)(h.workspace + h.a->at.end), *more = sums + sums_floats(h.a);
    sum_part(&h, 0, sums);
    for (size_t part = 1; part < h.a->n_parts; part++) {
        sum_part(&h, part, more);
        job->isa->add(sums, more, sums_floats(h.a));
    }
    for (size_t view = AG__ATTENTION_DK; view <= AG__ATTENTION_DV; view++)
        ag__prefetch(ag__head_rows(&h, view, h.index, 0), h.a->head_dim, ag__min(h.a->seq, 4 * BLOCK), true);
    store_sums(&h, sums, 0, h.a->seq);
}

/* Otherwise the parts go in waves, one for each thread, so that memory does not grow with their number. Slot
 * 0 carries a key head's total from wave to wave. */
static float *slot_at(const ag__job *job, size_t slot) {
    return (float *)(void *)ag__address(job, AG__ATTENTION_PARTIALS) + slot * sums_floats(job->params);
}

static void run_part(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a = job->params;
    ag__key_head         h = key_head_at(job, (a->first_part + task) / a->n_parts, thread);
    sum_part(&h, (a->first_part + task) % a->n_parts, slot_at(job, 1 + task));
}

/* Adds up a wave's parts in their order, on some of the keys. */
static void add_parts(const ag__job *job, size_t task, size_t thread) {
    const ag__attention *a   = job->params;
    size_t               key = task * KEYS_IN_ADDITION, n_keys = ag__min(KEYS_IN_ADDITION, a->seq - key);
    size_t               offset = key * ag__key_sums_width(a), count = n_keys * ag__key_sums_width(a);
    float               *total = slot_at(job, 0) + offset;
    for (size_t part = a->first_part; part < a->end_part; part++) {
        const float *sums = slot_at(job, 1 + part - a->first_part) + offset;
        if (part % a->n_parts == 0)
            memcpy(total, sums, count * sizeof *sums);
        else
            job->isa->add(total, sums, count);
        if ((part + 1) % a->n_parts != 0) continue;
        ag__key_head h = key_head_at(job, part / a->n_parts, thread);
        store_sums(&h, total, key, n_keys);
    }
}

static size_t count_parts(const ag__attention *a, size_t n_key_heads) {
    size_t wanted = n_key_heads < BACKWARD_PARTS ? ag__max(2, BACKWARD_PARTS / n_key_heads) : 1;
    return ag__min(wanted, ag__max(a->group, a->group * count_blocks(a) / BLOCKS_IN_PART));
}

/* A gradient that nobody wants is still written. */
static ag__view gradient_view(ag__compiler *c, const ag__op *op, ag__opcode code, ag__shape shape) {
    ag__id id = ag__sibling(c, op, code);
    return id ? ag__place(c, id, AG__ANY_ROWS) : ag__temporary_view(c, shape, AG__F32);
}

static void lower_backward(ag__compiler *c, const ag__op *op, ag__attention a, ag__view *views) {
    size_t n_key_heads       = op->attrs.batch * a.n_key_heads;
    views[AG__ATTENTION_OUT] = gradient_view(c, op, AG__OP_ATTENTION_DQ, views[AG__ATTENTION_Q].shape);
    views[AG__ATTENTION_DK]  = gradient_view(c, op, AG__OP_ATTENTION_DK, views[AG__ATTENTION_K].shape);
    views[AG__ATTENTION_DV]  = gradient_view(c, op, AG__OP_ATTENTION_DV, views[AG__ATTENTION_V].shape);
    a.n_parts                = count_parts(&a, n_key_heads);
    if (a.n_parts == 1 || n_key_heads % c->cpu->n_threads == 0) {
        c->workspace_bytes =
            ag__max(c->workspace_bytes, a.at.end + ag__min(a.n_parts, 2) * sums_floats(&a) * sizeof(float));
        ag__add_step(c, run_key_head, n_key_heads, views, AG__ATTENTION_VIEWS, &a, sizeof a);
        return;
    }
    size_t n_parts = n_key_heads * a.n_parts, wave = ag__min(n_parts, c->cpu->n_threads);
    views[AG__ATTENTION_PARTIALS] =
        ag__temporary_view(c, ag__shape4(1, 1 + wave, 1, sums_floats(&a)), AG__F32);
    for (; a.first_part < n_parts; a.first_part = a.end_part) {
        a.end_part = ag__min(a.first_part + wave, n_parts);
        ag__add_step(c, run_part, a.end_part - a.first_part, views, AG__ATTENTION_VIEWS, &a, sizeof a);
        ag__add_step(c, add_parts, ag__ceil_div(a.seq, KEYS_IN_ADDITION), views, AG__ATTENTION_VIEWS, &a,
                     sizeof a);
    }
}

/* ---- The op ---- */

static ag__attention attention_of(const ag__compiler *c, const ag__op *op, ag__id id) {
    ag__shape q = ag__shape_of(c->func, op->operands[0]), k = ag__shape_of(c->func, op->operands[1]);
    const ag__gemm_isa *strips =
        ag__gemm_of(c)->dtype == AG__F32 ? c->cpu->isa->strips_f32 : c->cpu->isa->strips_bf16;
    ag__attention a = {strips, id, .n_heads = op->attrs.heads, .group = q.dim[1] / k.dim[1]};
    a.n_key_heads   = a.n_heads / a.group;
    a.head_dim      = q.dim[1] / a.n_heads;
    a.seq           = q.dim[3] / op->attrs.batch;
    a.window        = op->attrs.window;
    a.capacity      = op->attrs.capacity;
    a.scale         = op->attrs.number != 0 ? (float)op->attrs.number : 1 / sqrtf((float)a.head_dim);
    a.soft_cap      = (float)op->attrs.soft_cap;
    return a;
}

void ag__lower_attention(ag__compiler *c, const ag__op *op, ag__id result) {
    bool is_cached                           = op->code == AG__OP_CACHED_ATTENTION,
         is_backward                         = !is_cached && op->code != AG__OP_ATTENTION;
    ag__attention a                          = attention_of(c, op, result);
    bool          has_blocks                 = !is_cached || a.seq > 1;
    ag__view      views[AG__ATTENTION_VIEWS] = {{0}};
    for (size_t i = 0; i < op->n_operands; i++) {
        ag__view view = ag__as_rows(c, ag__need(c, op->operands[i]));
        if (op->attrs.has_layout && i + 1 == op->n_operands)
            views[AG__ATTENTION_LAYOUT] = view;
        else if (is_cached && i >= AG__ATTENTION_DY)
            views[AG__ATTENTION_PAST_K + i - AG__ATTENTION_DY] = view;
        else
            views[i] = c->mode == AG__CPU_BF16 && has_blocks ? ag__as_type(c, view, AG__BF16) : view;
    }
    if (has_blocks) ag__attention_lay_out(&a, is_backward);
    c->workspace_bytes = ag__max(c->workspace_bytes, a.at.end);
    if (is_backward) {
        lower_backward(c, op, a, views);
        return;
    }
    views[AG__ATTENTION_OUT] = ag__place(c, result, AG__ANY_ROWS);
    if (has_blocks)
        ag__add_step(c, is_cached ? run_cached : run_forward, op->attrs.batch * a.n_heads * count_blocks(&a),
                     views, AG__ATTENTION_VIEWS, &a, sizeof a);
    if (is_cached) ag__lower_token_attention(c, a, views);
}
