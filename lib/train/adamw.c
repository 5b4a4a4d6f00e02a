/* AdamW. Its state is the running mean of each gradient and of its square. Only matrices decay. */
#include "train/optimizer.h"

#include <math.h>

#define EPSILON 1e-8f

static void update(const ag__isa *isa, const ag__update *update, const ag__update_span *span) {
    const ag_trainer_options *options  = update->options;
    const ag__param          *param    = span->param;
    ag__adamw                 settings = {
                        .gradient_scale = (float)update->gradient_scale,
                        .beta1          = (float)options->beta1,
                        .beta2          = (float)options->beta2,
                        .epsilon        = EPSILON,
                        .decay_factor = param->is_matrix ? (float)(1 - update->learning_rate * options->weight_decay) : 1,
                        .step_size = (float)(update->learning_rate / (1 - pow(options->beta1, (double)update->count))),
                        .bias_correction = (float)(1 / sqrt(1 - pow(options->beta2, (double)update->count))),
    };
    isa->adamw(&settings, (float *)param->data + span->first, param->gradient + span->first, span->states[0],
               span->states[1], span->copy, span->copy_dtype, span->count);
}

const ag__optimizer_rule ag__adamw_rule = {
    "adamw", 2, {{"adamw.first.", AG__F32}, {"adamw.second.", AG__F32}}, update};
