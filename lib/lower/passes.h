/* The passes of lowering, in the order in which plan.c runs them. Each is in the file of its name, and
 * records a failure in the step's function. */
#ifndef AG_LOWER_PASSES_H
#define AG_LOWER_PASSES_H

#include "lower/step.h"

void ag__build(ag__step_ir *step);              /* traces the nodes into the forward pass */
void ag__scale_ranges(ag__step_ir *step);       /* keeps each block's output within fp16 */
void ag__autodiff(ag__step_ir *step);           /* adds the backward pass */
void ag__recompute(ag__step_ir *step);          /* activation checkpointing */
void ag__legalize(ag__step_ir *step);           /* meets the device's limits on ops and ports */
void ag__place_ops(ag__step_ir *step);          /* gives each op a lane */
void ag__dequantize_weights(ag__step_ir *step); /* for the ops that cannot read blocks */
void ag__add_probes(ag__step_ir *step);         /* measures what leaves an fp16 device */
void ag__partition(ag__step_ir *step);          /* groups ops into kernels */
void ag__rematerialize(ag__step_ir *step);      /* computes cheap values again, in place of saving them */
void ag__outline(ag__step_ir *step);            /* makes the kernels' functions and the plan's tasks */
void ag__share_buffers(ag__step_ir *step);      /* lets activations whose lives do not overlap share memory */

/* print.c: the step's live ops or, once there are any, the plan's kernels and tasks. */
void ag__step_print(ag__step_ir *step, bool is_placed, ag__string *text);

/* loss.c: the node that follows the head unless the caller has another. */
extern const ag_node_type ag__cross_entropy_node;

#endif
