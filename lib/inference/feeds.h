/* What one pass holds, column by column, and how that reaches an executable's feeds. */
#ifndef AG_INFERENCE_FEEDS_H
#define AG_INFERENCE_FEEDS_H

#include "ir/attention.h"
#include "sched/executable.h"

/* Zeroed is empty; free(columns.memory.items) ends it. */
typedef struct ag__columns {
    size_t   width;
    int32_t *tokens;
    int32_t *lengths;                 /* of the whole sequence that each token is part of */
    int32_t *layout[AG__LAYOUT_ROWS]; /* see ir/attention.h. The rows lie end to end */

    /* What goes through the head. In a pass that is not packed, that is every column in order. */
    size_t   n_selected;
    int32_t *selected, *targets;
    float   *weights;

    AG__LIST(int32_t) memory;
} ag__columns;

/* Makes all columns padding: token 0, which sees only itself and has no target. */
ag_status ag__columns_reset(ag__columns *columns, size_t width, size_t n_selected);

/* Fills the feeds of the executable's selected plan, whose shape must be the columns'. */
void ag__feed_columns(ag__executable *exe, const ag__columns *columns, double loss_scale);

#endif
