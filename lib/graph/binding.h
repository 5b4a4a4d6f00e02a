/* The memory outside a kernel that one of its ports stands for. */
#ifndef AG_GRAPH_BINDING_H
#define AG_GRAPH_BINDING_H

#include "base/dtype.h"

/* Host arrays that are filled before a plan runs, or read after it. N is batch x padded seq. T is
 * the number of selected columns in a packed pass, and otherwise N. */
typedef enum ag__feed {
    AG__TOKENS,    /* int32 [N] */
    AG__TARGETS,   /* int32 [T] */
    AG__POSITIONS, /* int32 [N]; 0 for padding */
    AG__COSINES,   /* [rows][N]: see rope.h */
    AG__SINES,
    AG__LAYOUT,       /* int32 [4][N]: see ir/attention.h */
    AG__SELECTED,     /* int32 [T]: the columns that go through the head */
    AG__LOSS_SCALE,   /* one for all, or [T] with the targets' weights */
    AG__RANGE_SCALES, /* [node][2]: 2^-shift and 2^shift */
    AG__LOSSES,       /* [T] */
    AG__LOGITS,       /* [vocabulary][columns] for each piece of the head */
    AG__HIDDEN,       /* [hidden size][N] */
    AG__PEAKS,        /* one for each of the plan's probes */
    AG__N_FEEDS
} ag__feed;

const char *ag__feed_name(ag__feed feed);
ag__dtype   ag__feed_dtype(ag__feed feed);

typedef enum ag__binding_kind {
    AG__BIND_BUFFER,   /* a buffer of the plan's, for activations */
    AG__BIND_PARAM,    /* the model's own copy */
    AG__BIND_WEIGHT,   /* the device's copy of those rows of the parameter */
    AG__BIND_GRADIENT, /* the parameter's */
    AG__BIND_FEED,
    AG__BIND_CACHE,
    AG__BIND_ROW_SCALES /* of the device's copy, where that is int8 */
} ag__binding_kind;

typedef struct ag__binding {
    ag__binding_kind kind;
    size_t           index;  /* of the buffer, parameter, feed or cache */
    size_t           offset; /* in elements, as if it were dense */
} ag__binding;

#endif
