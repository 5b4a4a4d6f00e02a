/* Causal attention and its gradients, decomposed into the ops that are proven on the ANE.
 *
 * The g query heads that share a key head are stacked along the rows. So no key is repeated, dK and dV come
 * out summed over the group, and the only transpose is the proven [0,1,3,2]. Long sequences go in blocks of
 * queries, each against the keys up to its own end, so that no array of scores is S x S. */
#ifndef AG_IR_ATTENTION_H
#define AG_IR_ATTENTION_H

#include "ir/ir.h"

/* The rows of a layout, int32 [1,4,1,N], which says what each column of a packed pass is.
 *
 * Examples that start with the same tokens share those columns, so the columns form trees. They are in
 * depth-first order: query i sees key j if j <= i < END[j]. */
enum ag__layout_row {
    AG__LAYOUT_END,      /* one past the last column that continues this one */
    AG__LAYOUT_POSITION, /* in its example */
    AG__LAYOUT_SEQUENCE, /* when decoding: whose KV cache it uses, or -1. A sequence's columns are adjacent */
    AG__LAYOUT_CACHED,   /* when decoding: the tokens of that sequence before this pass */
    AG__LAYOUT_ROWS
};

/* Each sequence has `capacity` columns of a cache, as a ring. This is the position of the token in one of
 * them, which must be below both the capacity and n_cached. */
static inline size_t ag__cached_position(size_t column, size_t n_cached, size_t capacity) {
    return column + (n_cached - 1 - column) / capacity * capacity;
}

/* For an op that has a layout, these stand for it: ATTENTION_MASK ops of its own keys and of its cache. */
typedef struct ag__attention_masks {
    ag__id own, cached;
} ag__attention_masks;

/* In all of these, `op` is an attention op or one of its gradients, with operands that are values of `func`.
 */

/* The ATTENTION_MASK op for its own keys, or for its cache. */
ag__op ag__attention_mask(const ag__func *func, const ag__op *op, bool of_cache);

ag__id ag__attention_decompose(ag__func *func, const ag__op *op, ag__attention_masks masks);
/* dQ, dK and dV. */
void ag__attention_decompose_backward(ag__func *func, const ag__op *op, ag__attention_masks masks, ag__id dy,
                                      ag__id gradients[3]);

/* Whether the queries go in more than one block. */
bool ag__attention_is_blocked(const ag__func *func, const ag__op *op);

/* Where there is one block, the backward pass can also be had in the two halves that public projects have run
 * on hardware. */
typedef struct ag__attention_half {
    ag__id p, dp;     /* the probabilities and their gradient */
    ag__id cap_slope; /* of the soft cap, or 0 */
    ag__id dv;
} ag__attention_half;

ag__attention_half ag__attention_backward_first(ag__func *func, const ag__op *op, ag__attention_masks masks,
                                                ag__id dy);
void ag__attention_backward_second(ag__func *func, const ag__op *op, ag__attention_half first, ag__id *dq,
                                   ag__id *dk);

#endif
