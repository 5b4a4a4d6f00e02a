/* AdamW over a graph's trained parameters. It owns their gradients and moments. */
#ifndef AG_TRAIN_OPTIMIZER_H
#define AG_TRAIN_OPTIMIZER_H

#include <anegrad/train.h>

#include "sched/runtime.h"

/* The running means of a gradient and of its square; NULL for a frozen parameter. */
typedef struct ag__moments {
    float *first, *second;
} ag__moments;

typedef struct ag__optimizer ag__optimizer;

/* Sets each trained parameter's `gradient`, until the optimizer is destroyed. */
ag_status    ag__optimizer_create(ag__runtime *runtime, ag__optimizer **out);
void         ag__optimizer_destroy(ag__optimizer *optimizer);
ag__moments *ag__optimizer_moments(ag__optimizer *optimizer); /* one for each of the graph's parameters */

/* The L2 norm of all gradients. */
double ag__optimizer_measure(ag__optimizer *optimizer);
/* As of that measurement, the first parameter whose gradient is all zero, or NULL. Adapters do not count:
 * A has no gradient while B is zero. */
const ag__param *ag__optimizer_find_zero(const ag__optimizer *optimizer);

/* Update number `count`, from 1, with the gradients times `gradient_scale`. The device's copies of the
 * weights are written in the same pass. */
ag_status ag__optimizer_update(ag__optimizer *optimizer, const ag_trainer_options *options, uint64_t count,
                               double learning_rate, double gradient_scale);

#endif
