/* What nodes know of a token's position: RoPE's tables of cosines and sines, and learnt positions.
 *
 * A table has one row for each pair of channels that it rotates. The rows of all of a model's tables are
 * stacked in the feeds AG__COSINES and AG__SINES, and equal tables share their rows. */
#ifndef AG_GRAPH_ROPE_H
#define AG_GRAPH_ROPE_H

#include "base/error.h"

struct ag__graph;

/* Rows are compared as bytes, so there is no padding. */
typedef struct ag__rope_row {
    float    frequency;      /* radians per position */
    float    long_frequency; /* takes its place in a sequence of more than switch_length tokens (LongRoPE) */
    uint32_t switch_length;  /* 0 for never */
    float    scale;          /* of the cosine and the sine */
} ag__rope_row;

typedef struct ag__rope_table {
    const ag__rope_row *rows;
    size_t              n_rows, head_dim;
    double              theta;
} ag__rope_table;

/* theta^(-2 pair / rotary_dim), rounded where transformers rounds, since a last bit grows with the position.
 */
float ag__rope_frequency(double theta, size_t pair, size_t rotary_dim);

/* Fills the first n_rows of the feeds, which are [n_rows][n_tokens]. `lengths` has the length of the sequence
 * that each token belongs to. */
void ag__rope_fill(const struct ag__graph *graph, size_t n_rows, const int32_t *positions,
                   const int32_t *lengths, size_t n_tokens, float *cosines, float *sines);

/* The length above which LongRoPE rotates a whole sequence by other angles, or 0. Keys that were cached
 * below it are of no use above it. */
size_t ag__rope_switch_length(const struct ag__graph *graph);

/* Fails if a sequence of that many tokens is longer than the model's table of learnt positions. */
ag_status ag__check_positions(const struct ag__graph *graph, size_t length);

#endif
