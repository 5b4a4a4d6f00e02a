/* The gradient of the update that is being gathered. */
#ifndef AG_TRAIN_BACKWARD_H
#define AG_TRAIN_BACKWARD_H

#include <anegrad/train.h>

#include "inference/packing.h"

/* The parameters' gradients are sums over the targets, times the loss scale. The examples are kept, because
 * in fp16 an overflow means going through all of them again at another scale. */
typedef struct ag__pending {
    ag__examples examples;
    double       divisor, seconds;
    ag__packer   packer;
    ag__columns  columns[AG__MAX_FRAMES]; /* of the passes in flight, taken over from the packer */

    double loss_scale, weight_scale; /* the second brings the targets' weights to at most 1, in fp16 */
    bool   has_lowered_scale;

    /* Of the attempt in hand: */
    size_t    n_run, n_passes;       /* examples whose gradients are in, and the passes that they took */
    double    loss_sum, flops, norm; /* the norm is of the scaled sums */
    float     gradient_peak;
    ag__range range;
} ag__pending;

/* Brings the gradients up to date with the examples. With `is_final` they are then summed over the ranks and
 * measured, and the call is collective. After a failure, the next call starts from the first example. */
ag_status ag__pending_run(ag_trainer *trainer, bool is_final);
/* After an update: keeps the scales that worked, for the next. */
void ag__pending_keep_scales(ag_trainer *trainer);

#endif
