/* What the CPU's attention shares between its files:
 *
 *   attention_blocks.c   one block of queries, forward or backward
 *   attention_token.c    one new token against a cache
 *   lower_attention.c    the op, and the tasks that its blocks are dealt into
 *
 * No result depends on the number of threads. */
#ifndef AG_CPU_ATTENTION_H
#define AG_CPU_ATTENTION_H

#include "cpu/compiler.h"
#include "cpu/visible_keys.h"
#include "ir/attention.h"

/* The views of every step. AG__ATTENTION_OUT is y or dq. */
enum {
    AG__ATTENTION_Q,
    AG__ATTENTION_K,
    AG__ATTENTION_V,
    AG__ATTENTION_DY,
    AG__ATTENTION_PAST_K,
    AG__ATTENTION_PAST_V,
    AG__ATTENTION_LAYOUT,
    AG__ATTENTION_OUT,
    AG__ATTENTION_DK,
    AG__ATTENTION_DV,
    AG__ATTENTION_PARTIALS, /* what one step leaves for the next to add up */
    AG__ATTENTION_VIEWS
};

/* Offsets into a thread's workspace, which starts with a note of whose keys it holds. */
typedef struct ag__attention_offsets {
    size_t k, v;               /* [d][keys], in the matmul's element type */
    size_t k_packed, v_packed; /* as left operands, [keys][d] */
    size_t scores, dp;         /* [keys][AG__QUERY_BLOCK], fp32 */
    size_t cap_slopes;         /* the same */
    size_t p, ds;              /* the same, in the matmul's element type; in fp32 they are scores and dp */
    size_t right;              /* the right operand of the moment */
    size_t partial;            /* [d][AG__QUERY_BLOCK], fp32: a sum over the earlier keys */
    size_t runs, masked;       /* for ag__visible_keys */
    size_t end;
} ag__attention_offsets;

/* The params of every step. */
typedef struct ag__attention {
    const ag__gemm_isa   *gemm;
    size_t                id; /* of the op */
    size_t                n_heads, n_key_heads, group, head_dim, seq, window;
    size_t                capacity; /* of the cache */
    float                 scale, soft_cap;
    size_t                key_pitch_bytes;
    ag__attention_offsets at;
    size_t                n_parts;              /* into which the work on one key head of a sequence is cut */
    size_t                first_part, end_part; /* of all key heads' parts, those that a backward step has */
} ag__attention;

/* One key head of one sequence, on one thread. */
typedef struct ag__key_head {
    const ag__job       *job;
    const ag__attention *a;
    char                *workspace;
    size_t               index, cache_column;
    ag__key_set          keys;
} ag__key_head;

static inline const int32_t *ag__layout_row_of(const ag__job *job, enum ag__layout_row row, size_t column) {
    return (const int32_t *)(void *)ag__rows_from(ag__rows_of(job, AG__ATTENTION_LAYOUT), row, column).data;
}

/* A head's rows, from one of the sequence's own columns on. */
static inline ag__rows ag__head_rows(const ag__key_head *h, size_t view_index, size_t head, size_t column) {
    return ag__rows_from(ag__rows_of(h->job, view_index), head * h->a->head_dim,
                         h->keys.first_column + column);
}

static inline ag__rows ag__cache_rows(const ag__key_head *h, size_t view_index, size_t column) {
    return ag__rows_from(ag__rows_of(h->job, view_index), h->index * h->a->head_dim,
                         h->cache_column + column);
}

/* ---- attention_blocks.c ---- */

ag__key_head ag__key_head_of(const ag__job *job, size_t index, size_t column, size_t n_columns,
                             size_t thread);
void         ag__attention_lay_out(ag__attention *a, bool is_backward);

/* dK and dV of a key head are summed in fp32, as [keys][dK, then dV] with this many numbers in a row. */
static inline size_t ag__key_sums_width(const ag__attention *a) {
    return 2 * ag__round_up(a->head_dim, AG__QUERY_BLOCK);
}

/* For the block of queries from `query` on, of one member of the key head's group. */
void ag__attend_forward(const ag__key_head *h, size_t member, size_t query);
void ag__attend_backward(const ag__key_head *h, size_t member, size_t query, float *key_sums);

/* ---- attention_token.c ---- */

/* Adds the steps for those of a decoder's sequences that have one new token. */
void ag__lower_token_attention(ag__compiler *c, ag__attention a, ag__view views[AG__ATTENTION_VIEWS]);

#endif
