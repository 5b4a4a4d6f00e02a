/* The trainer's state. A checkpoint holds the trainable parameters, the optimizer's state and the progress.
 */
#ifndef AG_TRAIN_TRAINER_H
#define AG_TRAIN_TRAINER_H

#include <anegrad/train.h>

#include "model/model.h"
#include "train/backward.h"
#include "train/optimizer.h"
#include "train/process_group.h"
#include "train/timeline.h"

typedef struct ag__progress {
    uint64_t steps;   /* taken, the skipped ones included: the place in the schedule */
    uint64_t updates; /* applied: AdamW's bias correction */
    uint64_t skipped_in_a_row;
    uint64_t steps_at_scale; /* since the loss scale last changed */
    double   loss_scale;     /* a power of two; it has no effect except in fp16 */
} ag__progress;

struct ag_trainer {
    ag_model          *model;
    ag_trainer_options options; /* with defaults filled in, and real zeros for AG_ZERO */
    ag__progress       progress;
    bool               has_fixed_rate;
    double             fixed_rate;
    ag__pending        pending;

    ag__executable    *exe;
    ag__optimizer     *optimizer;
    ag__process_group *group; /* NULL for a trainer that is alone */
    ag__timeline       timeline;
    double gradient_scale; /* turns the last step's sums into the mean loss's gradient; 0 before one */
    bool   has_noted_underflow;
};

/* The widest pass, for options whose defaults are filled in. */
ag__plan_spec ag__trainer_limits(const ag_model *model, const ag_trainer_options *options);
/* The plan that a trainer with these options would run. */
ag_status ag__trainer_spec(const ag_model *model, const ag_trainer_options *given, ag__plan_spec *spec);

#endif
