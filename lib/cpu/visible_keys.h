/* Which keys a block of queries sees: causally, within its own example, and within the sliding window. */
#ifndef AG_CPU_VISIBLE_KEYS_H
#define AG_CPU_VISIBLE_KEYS_H

#include "cpu/isa/isa.h"

enum { AG__KEY_BLOCK = 16 }; /* keys are taken or left in such blocks, which are whole panels of a matmul */

/* One sequence's columns, or all of a packed pass's. Its keys are the cache's columns, then its own. */
typedef struct ag__key_set {
    const int32_t *ends, *positions; /* of its own columns, as in a layout; NULL for a plain sequence */
    size_t         first_column;     /* which the ends count from */
    size_t         n_own;
    size_t n_past, n_cached, capacity; /* the cache's filled columns, its tokens so far, and its size */
    size_t window;                     /* 0 for none */
} ag__key_set;

typedef struct ag__key_run {
    size_t first, count;
} ag__key_run;

/* The runs of keys that some query sees. Scores are held for these alone, end to end. */
typedef struct ag__visible_keys {
    ag__key_run    *runs;
    ag__masked_key *masked; /* those among them that some query does not see */
    size_t          n_runs, n_keys, n_masked;
} ag__visible_keys;

/* For at most AG__QUERY_BLOCK queries. The caller gives `out` room for a run for each block of keys, and a
 * masked key for each key. */
void ag__find_visible_keys(const ag__key_set *set, size_t first_query, size_t n_queries,
                           ag__visible_keys *out);

#endif
