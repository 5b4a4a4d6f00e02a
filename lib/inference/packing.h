/* Sequence packing: shares examples out among passes, and lays each pass out.
 *
 * Examples go side by side, with no padding between them, into as few passes as hold them. Those that begin
 * with the same tokens share those columns, and only columns that have a target go through the head. The
 * result is a function of the examples and the limits alone, so runs repeat bit for bit.
 *
 * Rows that are all full, with every token trained, gain nothing from that. They go `batch` at a time in the
 * order given, and so do the examples of a graph that mixes tokens in its own way. */
#ifndef AG_INFERENCE_PACKING_H
#define AG_INFERENCE_PACKING_H

#include "inference/examples.h"
#include "inference/feeds.h"

typedef struct ag__member {
    const ag__example *example;
    const int32_t     *ids;
    bool               is_long; /* past LongRoPE's switch, where the same tokens have other keys */
    size_t             pass;
} ag__member;

/* Where one of the examples' tokens is in its pass. */
typedef struct ag__token_place {
    int32_t column, selected; /* the second is -1 if the head does not see it */
} ag__token_place;

/* Zeroed is empty. Its memory is used again from step to step. */
typedef struct ag__packer {
    ag__runtime        *runtime;
    const ag__examples *examples;
    ag__plan_spec       limits; /* the purpose, and the batch and seq of the widest pass */
    bool                is_packed;
    size_t              n_passes;
    AG__LIST(ag__member) members; /* by pass */
    AG__LIST(size_t) scratch;

    /* The pass that was laid out last: */
    size_t        n_laid_out, first_member, end_member;
    ag__plan_spec spec;
    ag__columns   columns;
    AG__LIST(ag__token_place) places; /* by the examples' tokens; set for that pass's members */
    double n_visible_pairs;           /* of a query and a key, if it is packed */
} ag__packer;

/* Shares out the examples from number `first` on. They must not change while the packer uses them. */
ag_status ag__packer_start(ag__packer *packer, ag__runtime *runtime, const ag__examples *examples,
                           size_t first, const ag__plan_spec *limits);
/* Lays out the next of the n_passes. */
ag_status ag__packer_lay_out_next(ag__packer *packer);
/* Does that, selects its plan and fills the feeds. */
ag_status ag__packer_feed_next(ag__packer *packer, ag__executable *exe, double loss_scale);
/* The matrix arithmetic of that pass. */
double ag__packer_flops(const ag__packer *packer, const ag__executable *exe);
void   ag__packer_free(ag__packer *packer);

/* The shape of a packed pass that holds so many columns, of which so many are selected for the head. */
ag__plan_spec ag__packed_spec(const ag__plan_spec *limits, size_t n_columns, size_t n_selected);

#endif
