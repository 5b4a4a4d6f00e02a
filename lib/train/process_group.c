/* The buckets go from the last parameter to the first, which is the order of the backward pass. They depend
 * on the graph alone, so ranks whose plans differ, in batch or in device, still make the same calls. */
#include "train/process_group.h"

#include <stdlib.h>

enum {
    SMALL_VALUES = 1 << 16, /* a gradient below this would be mostly latency as a sum of its own */
    COPY_VALUES  = 1 << 18, /* a bucket of copies is full from here on */
    PIECE_VALUES = 1 << 20
};

static bool is_small(const ag__param *param) {
    return param->trainable && ag__param_size(param) < SMALL_VALUES;
}

static ag_status add_bucket(ag__process_group *group, ag__bucket bucket) {
    ag__bucket *added = AG__PUSH(&group->buckets);
    if (!added) return AG__NO_MEMORY();
    *added = bucket;
    return AG_OK;
}

static ag_status add_pieces(ag__process_group *group, size_t index) {
    const ag__param *param = &group->graph->params.items[index];
    size_t           size  = ag__param_size(param);
    for (size_t at = 0; at < size; at += PIECE_VALUES)
        AG__TRY(add_bucket(group, (ag__bucket){index, index + 1, param->gradient + at,
                                               .n_values = ag__min(PIECE_VALUES, size - at)}));
    return AG_OK;
}

static ag_status lay_out(ag__process_group *group) {
    const ag__graph *graph    = group->graph;
    size_t           n_copied = 0;
    for (size_t i = 0; i < graph->params.count; i++)
        n_copied += is_small(&graph->params.items[i]) ? ag__param_size(&graph->params.items[i]) : 0;
    group->copies = calloc(n_copied + 1, sizeof *group->copies);
    group->shifts = calloc(graph->n_nodes, sizeof *group->shifts);
    if (!group->copies || !group->shifts) return AG__NO_MEMORY();

    ag__bucket open = {.end_param = graph->params.count, .values = group->copies, .is_copy = true};
    for (size_t i = graph->params.count; i-- > 0;) {
        const ag__param *param = &graph->params.items[i];
        if (is_small(param))
            open.n_values += ag__param_size(param);
        else if (param->trainable)
            AG__TRY(add_pieces(group, i));
        if (open.n_values < (i ? COPY_VALUES : 1)) continue;
        open.first_param = i;
        AG__TRY(add_bucket(group, open));
        open = (ag__bucket){.end_param = i, .values = open.values + open.n_values, .is_copy = true};
    }
    return AG_OK;
}

ag_status ag__process_group_create(const ag__graph *graph, const ag_exchange *exchange,
                                   ag__process_group **out) {
    ag__process_group *group = *out = calloc(1, sizeof *group);
    if (!group) return AG__NO_MEMORY();
    *group           = (ag__process_group){.exchange = *exchange, .graph = graph};
    ag_status status = lay_out(group);
    if (status == AG_OK) return AG_OK;
    ag__process_group_destroy(group);
    *out = NULL;
    return status;
}

void ag__process_group_destroy(ag__process_group *group) {
    if (!group) return;
    free(group->buckets.items);
    free(group->copies);
    free(group->shifts);
    free(group);
}

static bool holds(const ag__process_group *group, const ag__bucket *bucket, size_t param) {
    return !bucket->is_copy || is_small(&group->graph->params.items[param]);
}

static void copy(const ag__process_group *group, const ag__bucket *bucket, bool into_bucket) {
    float *place = bucket->values;
    for (size_t i = bucket->first_param; bucket->is_copy && i < bucket->end_param; i++) {
        const ag__param *param = &group->graph->params.items[i];
        if (!holds(group, bucket, i)) continue;
        memcpy(into_bucket ? place : param->gradient, into_bucket ? param->gradient : place,
               ag__param_size(param) * sizeof(float));
        place += ag__param_size(param);
    }
}

static void start_next(ag__process_group *group, bool has_gradients) {
    const ag__bucket *bucket = &group->buckets.items[group->n_started++];
    if (has_gradients)
        copy(group, bucket, true);
    else
        memset(bucket->values, 0, bucket->n_values * sizeof(float));
    group->exchange.start_sum(group->exchange.user, bucket->values, bucket->n_values);
}

static bool is_ready(const ag__process_group *group, const ag__bucket *bucket, const ag__executable *exe) {
    for (size_t i = bucket->first_param; i < bucket->end_param; i++)
        if (holds(group, bucket, i) && !ag__executable_is_gradient_done(exe, i)) return false;
    return true;
}

void ag__process_group_start_sums(ag__process_group *group, const ag__executable *exe) {
    while (group->n_started < group->buckets.count &&
           is_ready(group, &group->buckets.items[group->n_started], exe))
        start_next(group, true);
}

ag_status ag__process_group_finish_sums(ag__process_group *group, bool has_gradients) {
    while (group->n_started < group->buckets.count)
        start_next(group, has_gradients);
    group->n_started = 0;
    AG__TRY(group->exchange.finish_sums(group->exchange.user));
    for (size_t i = 0; i < group->buckets.count; i++)
        copy(group, &group->buckets.items[i], false);
    return AG_OK;
}

ag_status ag__process_group_share_shifts(ag__process_group *group, int *range_shifts) {
    for (size_t i = 0; i < group->graph->n_nodes; i++)
        group->shifts[i] = range_shifts[i];
    AG__TRY(group->exchange.combine(group->exchange.user, group->shifts, group->graph->n_nodes, AG_MAX));
    for (size_t i = 0; i < group->graph->n_nodes; i++)
        range_shifts[i] = (int)group->shifts[i];
    return AG_OK;
}
