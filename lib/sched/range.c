/* Keeps each node's output inside fp16. The ANE makes no NaN and may turn an infinity into 0, so what counts
 * is a large value, well before the ceiling of 32768 that a matmul's partial sums have. */
#include "sched/executable.h"

#include <math.h>

#define LARGEST_OUTPUT 16384.0f

enum { MAX_SHIFT = 14, SHIFT_STEP = 2 }; /* 2^-14 is fp16's smallest normal number */

ag__range ag__executable_check_range(ag__executable *exe, float *gradient_peak) {
    const ag__plan *plan  = exe->bound.plan;
    const float    *peaks = exe->bound.feeds[AG__PEAKS];
    for (size_t i = 0; i < plan->probes.count; i++) {
        const ag__probe *probe = &plan->probes.items[i];
        if (probe->is_gradient) *gradient_peak = fmaxf(*gradient_peak, peaks[i]);
        if (probe->is_gradient || peaks[i] <= LARGEST_OUTPUT) continue;

        /* What follows the first overflow means nothing. */
        int *shift = &exe->range_shifts[probe->node];
        if (*shift + SHIFT_STEP <= MAX_SHIFT) {
            *shift += SHIFT_STEP;
            return AG__RESCALED;
        }
        const ag__node *node  = &exe->runtime->graph->nodes[probe->node];
        const char     *first = exe->runtime->device->overflow;
        *shift                = node->range_shift;
        ag__set_error("node \"%s\" of %s overflows fp16, however it is scaled%s%s%s", node->type.name,
                      node->prefix, *first ? "; first in " : "", first,
                      exe->bound.plan->spec.traits.host_norm ? "" : "; try the norm on the host");
        return AG__OUT_OF_RANGE;
    }
    return AG__IN_RANGE;
}

static int is_asked_to_stop(void *user, double fraction) {
    (void)fraction;
    const ag__executable *exe = user;
    return exe->stop.ask && exe->stop.ask(exe->stop.user);
}

ag_status ag__executable_run_in_range(ag__executable *exe, size_t n_tasks) {
    float     unused = 0;
    ag__range range  = AG__RESCALED;
    while (range == AG__RESCALED) {
        exe->events.count = 0;
        AG__TRY(ag__executable_run(
            exe, &(ag__launch){.n_tasks = n_tasks, .progress = is_asked_to_stop, .user = exe}));
        range = ag__executable_check_range(exe, &unused);
    }
    return range == AG__IN_RANGE ? AG_OK : AG_ERR_DIVERGED;
}
