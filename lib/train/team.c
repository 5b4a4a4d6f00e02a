/* The buckets go from the last parameter to the first, which is the order of the backward pass. They depend
 * on the graph alone, so ranks whose plans differ, in batch or in device, still make the same calls. */
#include "train/team.h"

#include <stdlib.h>

enum {
    SMALL_VALUES = 1 << 16, /* a gradient below this would be mostly latency as a sum of its own */
    COPY_VALUES  = 1 << 18, /* a bucket of copies is full from here on */
    PIECE_VALUES = 1 << 20
};

static bool is_small(const ag__param *param) {
    return param->trainable && ag__param_size(param) < SMALL_VALUES;
}

static ag_status add_bucket(ag__team *team, ag__bucket bucket) {
    ag__bucket *added = AG__PUSH(&team->buckets);
    if (!added) return AG__NO_MEMORY();
    *added = bucket;
    return AG_OK;
}

static ag_status add_pieces(ag__team *team, size_t index) {
    const ag__param *param = &team->graph->params.items[index];
    size_t           size  = ag__param_size(param);
    for (size_t at = 0; at < size; at += PIECE_VALUES)
        AG__TRY(add_bucket(team, (ag__bucket){index, index + 1, param->gradient + at,
                                              .n_values = ag__min(PIECE_VALUES, size - at)}));
    return AG_OK;
}

static ag_status lay_out(ag__team *team) {
    const ag__graph *graph    = team->graph;
    size_t           n_copied = 0;
    for (size_t i = 0; i < graph->params.count; i++)
        n_copied += is_small(&graph->params.items[i]) ? ag__param_size(&graph->params.items[i]) : 0;
    team->copies = calloc(n_copied + 1, sizeof *team->copies);
    team->shifts = calloc(graph->n_nodes, sizeof *team->shifts);
    if (!team->copies || !team->shifts) return AG__NO_MEMORY();

    ag__bucket open = {.end_param = graph->params.count, .values = team->copies, .is_copy = true};
    for (size_t i = graph->params.count; i-- > 0;) {
        const ag__param *param = &graph->params.items[i];
        if (is_small(param))
            open.n_values += ag__param_size(param);
        else if (param->trainable)
            AG__TRY(add_pieces(team, i));
        if (open.n_values < (i ? COPY_VALUES : 1)) continue;
        open.first_param = i;
        AG__TRY(add_bucket(team, open));
        open = (ag__bucket){.end_param = i, .values = open.values + open.n_values, .is_copy = true};
    }
    return AG_OK;
}

ag_status ag__team_create(const ag__graph *graph, const ag_exchange *exchange, ag__team **out) {
    ag__team *team = *out = calloc(1, sizeof *team);
    if (!team) return AG__NO_MEMORY();
    *team            = (ag__team){.exchange = *exchange, .graph = graph};
    ag_status status = lay_out(team);
    if (status == AG_OK) return AG_OK;
    ag__team_destroy(team);
    *out = NULL;
    return status;
}

void ag__team_destroy(ag__team *team) {
    if (!team) return;
    free(team->buckets.items);
    free(team->copies);
    free(team->shifts);
    free(team);
}

static bool holds(const ag__team *team, const ag__bucket *bucket, size_t param) {
    return !bucket->is_copy || is_small(&team->graph->params.items[param]);
}

static void copy(const ag__team *team, const ag__bucket *bucket, bool into_bucket) {
    float *place = bucket->values;
    for (size_t i = bucket->first_param; bucket->is_copy && i < bucket->end_param; i++) {
        const ag__param *param = &team->graph->params.items[i];
        if (!holds(team, bucket, i)) continue;
        memcpy(into_bucket ? place : param->gradient, into_bucket ? param->gradient : place,
               ag__param_size(param) * sizeof(float));
        place += ag__param_size(param);
    }
}

static void start_next(ag__team *team, bool has_gradients) {
    const ag__bucket *bucket = &team->buckets.items[team->n_started++];
    if (has_gradients)
        copy(team, bucket, true);
    else
        memset(bucket->values, 0, bucket->n_values * sizeof(float));
    team->exchange.start_sum(team->exchange.user, bucket->values, bucket->n_values);
}

static bool is_ready(const ag__team *team, const ag__bucket *bucket, const ag__pass *pass) {
    for (size_t i = bucket->first_param; i < bucket->end_param; i++)
        if (holds(team, bucket, i) && !ag__pass_is_gradient_done(pass, i)) return false;
    return true;
}

void ag__team_start_sums(ag__team *team, const ag__pass *pass) {
    while (team->n_started < team->buckets.count &&
           is_ready(team, &team->buckets.items[team->n_started], pass))
        start_next(team, true);
}

ag_status ag__team_finish_sums(ag__team *team, bool has_gradients) {
    while (team->n_started < team->buckets.count)
        start_next(team, has_gradients);
    team->n_started = 0;
    AG__TRY(team->exchange.finish_sums(team->exchange.user));
    for (size_t i = 0; i < team->buckets.count; i++)
        copy(team, &team->buckets.items[i], false);
    return AG_OK;
}

ag_status ag__team_share_shifts(ag__team *team, int *range_shifts) {
    for (size_t i = 0; i < team->graph->n_nodes; i++)
        team->shifts[i] = range_shifts[i];
    AG__TRY(team->exchange.combine(team->exchange.user, team->shifts, team->graph->n_nodes, AG_MAX));
    for (size_t i = 0; i < team->graph->n_nodes; i++)
        range_shifts[i] = (int)team->shifts[i];
    return AG_OK;
}
