/* Runs a node's callback on a function of its own, and copies the result into the step's, from the outputs
 * back. So the order of ops follows the maths, and not the order in which C evaluated arguments. */
#ifndef AG_LOWER_TRACE_H
#define AG_LOWER_TRACE_H

#include "graph/builder.h"
#include "lower/step.h"

typedef struct ag__trace {
    ag__step_ir *step;
    ag_builder   builder;
    ag__id      *map; /* from the callback's values to the step's */
} ag__trace;

/* Runs the forward or, by info.phase, the backward callback of info.call. `inputs` name values of the step.
 * Call ag__trace_end whatever happens. */
bool ag__trace_run(ag__trace *trace, ag__step_ir *step, ag__op_info info, const ag__port *inputs,
                   size_t n_inputs);
/* Copies what one of the callback's values needs into the step. The new ops get `info`. */
ag__id ag__trace_inline(ag__trace *trace, ag__id value, ag__op_info info);
/* The same for an output, which must be there and have that shape. */
ag__id ag__trace_output(ag__trace *trace, const char *name, ag__shape shape, ag__op_info info);
void   ag__trace_end(ag__trace *trace);

#endif
