/* A trainer's side of data-parallel training: its gradients, cut into buckets that are summed over the
 * ranks as the backward pass finishes them. */
#ifndef AG_TRAIN_PROCESS_GROUP_H
#define AG_TRAIN_PROCESS_GROUP_H

#include <anegrad/exchange.h>

#include "sched/executable.h"

/* One sum: a piece of a large gradient where it lies, or small gradients copied end to end. */
typedef struct ag__bucket {
    size_t first_param, end_param;
    float *values;
    size_t n_values;
    bool   is_copy;
} ag__bucket;

typedef struct ag__process_group {
    ag_exchange      exchange;
    const ag__graph *graph;
    AG__LIST(ag__bucket) buckets;
    size_t  n_started; /* buckets, in this attempt at a step */
    float  *copies;
    double *shifts; /* room for each node's range shift */
} ag__process_group;

/* The graph's trained parameters must have their gradients. */
ag_status ag__process_group_create(const ag__graph *graph, const ag_exchange *exchange,
                                   ag__process_group **out);
void      ag__process_group_destroy(ag__process_group *group);

/* Starts the sums that are ready. To be called between the tasks of a step's last pass. */
void ag__process_group_start_sums(ag__process_group *group, const ag__executable *exe);
/* Starts the others and waits for all. A rank without gradients of its own adds zeros. */
ag_status ag__process_group_finish_sums(ag__process_group *group, bool has_gradients);

/* Collective. Each node takes the largest of the ranks' shifts. */
ag_status ag__process_group_share_shifts(ag__process_group *group, int *range_shifts);

#endif
