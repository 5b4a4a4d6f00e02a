#include "cpu/visible_keys.h"

#include "ir/attention.h"

typedef struct query_block {
    const ag__key_set *set;
    size_t             first, count, last_position;
} query_block;

static size_t position_of(const ag__key_set *set, size_t own) {
    return set->positions ? (size_t)set->positions[own] : own;
}

static size_t end_of(const ag__key_set *set, size_t own) {
    return set->ends ? (size_t)set->ends[own] - set->first_column : set->n_own;
}

static uint32_t bits_below(size_t count) {
    return count < AG__QUERY_BLOCK ? (1u << count) - 1 : UINT32_MAX;
}

/* A bit for each query that sees the key. */
static uint32_t queries_that_see(const query_block *q, size_t key) {
    const ag__key_set *set  = q->set;
    uint32_t           bits = bits_below(q->count);
    size_t             own  = key - set->n_past;
    if (key >= set->n_past) {
        bits &= bits_below(ag__max(end_of(set, own), q->first) - q->first);
        bits &= ~bits_below(ag__max(own, q->first) - q->first);
    }
    if (!set->window || !bits) return bits;
    size_t position =
        key < set->n_past ? ag__cached_position(key, set->n_cached, set->capacity) : position_of(set, own);
    for (size_t i = 0; q->last_position >= position + set->window && i < q->count; i++)
        if (position_of(set, q->first + i) >= position + set->window) bits &= ~(1u << i);
    return bits;
}

/* The first key from `key` on that may be seen. It steps over whole examples that end before the block. */
static size_t next_candidate(const query_block *q, size_t key) {
    const ag__key_set *set = q->set;
    if (key < set->n_past) return key;
    size_t own = key - set->n_past;
    if (!set->ends && set->window && q->first >= set->window) own = ag__max(own, q->first - set->window + 1);
    while (own < q->first && end_of(set, own) <= q->first)
        own = end_of(set, own);
    return set->n_past + own;
}

static void add_run(ag__visible_keys *out, size_t first, size_t count) {
    ag__key_run *last = out->n_runs ? &out->runs[out->n_runs - 1] : NULL;
    if (last && last->first + last->count == first)
        last->count += count;
    else
        out->runs[out->n_runs++] = (ag__key_run){first, count};
    out->n_keys += count;
}

/* The lanes past the last query see every key, so that they stay finite. */
static void add_if_seen(const query_block *q, size_t first, size_t end, ag__visible_keys *out) {
    size_t   n_masked = out->n_masked;
    uint32_t seen_by = 0, spare_lanes = ~bits_below(q->count);
    for (size_t key = first; key < end; key++) {
        uint32_t bits = queries_that_see(q, key);
        seen_by |= bits;
        if ((bits | spare_lanes) != UINT32_MAX)
            out->masked[n_masked++] =
                (ag__masked_key){(uint32_t)(out->n_keys + key - first), bits | spare_lanes};
    }
    if (!seen_by) return;
    out->n_masked = n_masked;
    add_run(out, first, end - first);
}

void ag__find_visible_keys(const ag__key_set *set, size_t first_query, size_t n_queries,
                           ag__visible_keys *out) {
    query_block q   = {set, first_query, n_queries, 0};
    size_t      end = set->n_past + first_query + n_queries, key = 0;
    for (size_t i = 0; set->window && i < n_queries; i++)
        q.last_position = ag__max(q.last_position, position_of(set, first_query + i));
    out->n_runs = out->n_keys = out->n_masked = 0;
    if (!set->window) { /* all queries see the cache and, in a plain sequence, all earlier blocks */
        key = (set->n_past + (set->ends ? 0 : first_query)) / AG__KEY_BLOCK * AG__KEY_BLOCK;
        if (key) add_run(out, 0, key);
    }
    for (; key < end; key += AG__KEY_BLOCK) {
        key = next_candidate(&q, key) / AG__KEY_BLOCK * AG__KEY_BLOCK;
        add_if_seen(&q, key, ag__min(key + AG__KEY_BLOCK, end), out);
    }
}
