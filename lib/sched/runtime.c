#include "sched/runtime.h"

#include "base/file.h"
#include "cpu/cpu.h"
#include "ir/int8.h"

#include <stdlib.h>

enum { TASK_ELEMENTS = 1 << 16 };

ag_status ag__runtime_create(ag__graph *graph, ag_device *device, ag__runtime **out) {
    ag__runtime     *runtime = calloc(1, sizeof *runtime);
    ag__param_state *params  = calloc(graph->params.count + 1, sizeof *params);
    *out                     = NULL;
    if (!runtime || !params) {
        free(runtime);
        free(params);
        return AG__NO_MEMORY();
    }
    *runtime = (ag__runtime){.graph = graph, .device = device, .params = params};
    *out     = runtime;
    return AG_OK;
}

static void destroy_weights(ag_device *device, ag__weight *weight) {
    for (ag__weight *next; weight; weight = next) {
        next = weight->next;
        ag__buffer_destroy(device, &weight->buffer);
        ag__buffer_destroy(device, &weight->scales);
        free(weight);
    }
}

void ag__runtime_destroy(ag__runtime *runtime) {
    if (!runtime) return;
    if (runtime->scorer) runtime->scorer_destroy(runtime->scorer);
    for (size_t i = 0; i < runtime->graph->params.count; i++) {
        destroy_weights(runtime->device, runtime->params[i].weights);
        destroy_weights(runtime->device, runtime->params[i].int8_weights);
    }
    free(runtime->params);
    free(runtime);
}

void ag__runtime_weights_changed(ag__runtime *runtime) {
    for (size_t i = 0; i < runtime->graph->params.count; i++) {
        const ag__param *param = &runtime->graph->params.items[i];
        ag__param_state *state = &runtime->params[i];
        if (state->data != param->data || state->dtype != param->dtype || state->format != param->format)
            runtime->layout_version++;
        state->data   = param->data;
        state->dtype  = param->dtype;
        state->format = param->format;
        for (ag__weight *weight = state->weights; weight; weight = weight->next)
            weight->is_stale = runtime->has_stale_weights = true;
        for (ag__weight *weight = state->int8_weights; weight; weight = weight->next)
            weight->is_stale = runtime->has_stale_weights = true;
    }
    if (runtime->device->traits.bake) runtime->baked_version++;
}

ag_status ag__runtime_try_int8(ag__runtime *runtime) {
    ag_device *device = runtime->device;
    for (size_t i = 0; device->ops->try_int8 && i < runtime->graph->params.count; i++)
        if (runtime->graph->params.items[i].format) return device->ops->try_int8(device);
    return AG_OK;
}

static ag_status create_buffers(ag_device *device, ag__weight *weight, bool is_int8) {
    size_t element_bytes = ag__dtype_bytes(device->traits.precision);
    if (!is_int8)
        return ag__buffer_create(device, weight->n_rows * weight->pitch * element_bytes, true,
                                 &weight->buffer);
    AG__TRY(ag__int8_buffer_create(device, weight->n_rows, weight->pitch, &weight->buffer));
    return ag__buffer_create(device, ag__device_pitch(&device->traits, weight->n_rows) * element_bytes, true,
                             &weight->scales);
}

ag_status ag__runtime_weight(ag__runtime *runtime, size_t param, size_t first_row, size_t n_rows,
                             size_t pitch, bool is_int8, const ag__weight **out) {
    ag__weight **link = is_int8 ? &runtime->params[param].int8_weights : &runtime->params[param].weights;
    while (*link && ((*link)->first_row != first_row || (*link)->n_rows != n_rows))
        link = &(*link)->next;
    if (!*link) {
        ag__weight *weight = calloc(1, sizeof *weight);
        if (!weight) return AG__NO_MEMORY();
        *weight = (ag__weight){.first_row = first_row, .n_rows = n_rows, .pitch = pitch, .is_stale = true};
        ag_status status = create_buffers(runtime->device, weight, is_int8);
        if (status != AG_OK) {
            destroy_weights(runtime->device, weight);
            return status;
        }
        *link                      = weight;
        runtime->has_stale_weights = true;
    }
    *out = *link;
    return AG_OK;
}

typedef struct conversion {
    const ag__cpu *cpu;
    ag__rows       to, from;
    size_t         n_rows, n_cols, rows_per_task;
} conversion;

static void convert_rows(const void *context, size_t task, size_t thread) {
    (void)thread;
    const conversion *c = context;
    for (size_t row = task * c->rows_per_task; row < ag__min((task + 1) * c->rows_per_task, c->n_rows); row++)
        ag__cpu_convert(c->cpu, ag__element(c->to, row, 0), c->to.dtype, ag__element(c->from, row, 0),
                        c->from.dtype, c->n_cols);
}

static ag_status refresh(ag_device *device, const ag__param *param, ag__weight *weight) {
    ag__dtype  dtype  = device->traits.precision;
    ag__rows   master = {param->data, param->cols * ag__dtype_bytes(param->dtype), param->dtype};
    conversion c      = {device->host,
                         {weight->buffer.data, weight->pitch * ag__dtype_bytes(dtype), dtype},
                         ag__rows_from(master, weight->first_row, 0),
                         weight->n_rows,
                         param->cols,
                         ag__ceil_div(TASK_ELEMENTS, param->cols)};
    AG__TRY(ag__buffer_lock(device, &weight->buffer, true));
    ag__pool_run(device->host->pool, ag__ceil_div(c.n_rows, c.rows_per_task), convert_rows, &c);
    ag__buffer_unlock(device, &weight->buffer, true);
    if (param->is_mapped) ag__mapped_pages_release(c.from.data, c.n_rows * c.from.pitch_bytes);
    weight->is_stale = false;
    return AG_OK;
}

typedef struct rounding {
    const ag__param  *param;
    const ag__weight *weight;
} rounding;

static void round_row(const void *context, size_t row, size_t thread) {
    (void)thread;
    const ag__param  *param  = ((const rounding *)context)->param;
    const ag__weight *weight = ((const rounding *)context)->weight;
    const char       *blocks =
        (char *)param->data + ag__param_bytes(param, (weight->first_row + row) * param->cols);
    float scale =
        ag__int8_row((int8_t *)weight->buffer.data + row * weight->pitch, blocks, param->format, param->cols);
    ag__dtype_set(weight->scales.data, AG__F16, row, scale);
}

static ag_status refresh_int8(ag_device *device, const ag__param *param, ag__weight *weight) {
    AG__TRY(ag__buffer_lock(device, &weight->buffer, true));
    ag_status status = ag__buffer_lock(device, &weight->scales, true);
    if (status == AG_OK) {
        ag__pool_run(device->host->pool, weight->n_rows, round_row, &(rounding){param, weight});
        ag__buffer_unlock(device, &weight->scales, true);
    }
    ag__buffer_unlock(device, &weight->buffer, true);
    if (param->is_mapped)
        ag__mapped_pages_release((char *)param->data +
                                     ag__param_bytes(param, weight->first_row * param->cols),
                                 ag__param_bytes(param, weight->n_rows * param->cols));
    weight->is_stale = status != AG_OK;
    return status;
}

/* No plan reads the int8 copies of a parameter that has left its blocks. */
ag_status ag__runtime_refresh(ag__runtime *runtime) {
    for (size_t i = 0; runtime->has_stale_weights && i < runtime->graph->params.count; i++) {
        const ag__param *param = &runtime->graph->params.items[i];
        for (ag__weight *weight = runtime->params[i].weights; weight; weight = weight->next)
            if (weight->is_stale) AG__TRY(refresh(runtime->device, param, weight));
        for (ag__weight *weight = runtime->params[i].int8_weights; weight; weight = weight->next)
            if (weight->is_stale && param->format) AG__TRY(refresh_int8(runtime->device, param, weight));
    }
    runtime->has_stale_weights = false;
    return AG_OK;
}

/* A tall weight's pieces come in order. Any write that breaks the pattern leaves the sum unknown. */
void ag__runtime_gradient_written(ag__runtime *runtime, size_t param, size_t first, size_t count,
                                  ag__squares squares) {
    ag__param_state *state = &runtime->params[param];
    if (first == 0 && !squares.is_change) state->gradient_squares = 0, state->n_squared = 0;
    bool follows = squares.is_change ? first + count <= state->n_squared : first == state->n_squared;
    state->gradient_squares += squares.sum;
    state->n_squared = squares.is_known && follows ? ag__max(state->n_squared, first + count) : 0;
}

void ag__runtime_gradients_changed(ag__runtime *runtime) {
    for (size_t i = 0; i < runtime->graph->params.count; i++)
        runtime->params[i].n_squared = 0;
}

/* Unlocks the trained parameters' copies, up to `end`. */
static void unlock_until(ag__runtime *runtime, const ag__weight *end) {
    for (size_t i = 0; i < runtime->graph->params.count; i++)
        for (ag__weight *weight = runtime->params[i].weights; weight; weight = weight->next) {
            if (weight == end) return;
            if (runtime->graph->params.items[i].trainable)
                ag__buffer_unlock(runtime->device, &weight->buffer, true);
        }
}

ag_status ag__runtime_begin_update(ag__runtime *runtime) {
    for (size_t i = 0; i < runtime->graph->params.count; i++)
        for (ag__weight *weight = runtime->params[i].weights; weight; weight = weight->next) {
            if (!runtime->graph->params.items[i].trainable) continue;
            ag_status status = ag__buffer_lock(runtime->device, &weight->buffer, true);
            if (status == AG_OK) continue;
            unlock_until(runtime, weight);
            return status;
        }
    return AG_OK;
}

void ag__runtime_end_update(ag__runtime *runtime) {
    unlock_until(runtime, NULL);
    if (runtime->device->traits.bake && runtime->graph->lora.rank == 0) runtime->baked_version++;
}

void ag__runtime_defer_update(ag__runtime *runtime, ag__deferred_update update) {
    runtime->deferred = update;
    for (size_t i = 0; i < runtime->graph->params.count; i++) {
        runtime->params[i].awaits_update = runtime->graph->params.items[i].trainable;
        runtime->deferred.n_params += runtime->params[i].awaits_update;
    }
}

ag_status ag__runtime_update_param(ag__runtime *runtime, size_t param) {
    ag__param_state *state = &runtime->params[param];
    if (!state->awaits_update) return AG_OK;
    ag_status         status   = AG_OK;
    const ag__weight *unlocked = state->weights;
    while (unlocked && (status = ag__buffer_lock(runtime->device, &unlocked->buffer, true)) == AG_OK)
        unlocked = unlocked->next;
    if (status == AG_OK) {
        runtime->deferred.apply(runtime->deferred.user, param);
        runtime->deferred.n_params--;
        state->awaits_update = false;
    }
    for (const ag__weight *weight = state->weights; weight != unlocked; weight = weight->next)
        ag__buffer_unlock(runtime->device, &weight->buffer, true);
    return status;
}

ag_status ag__runtime_finish_update(ag__runtime *runtime) {
    for (size_t i = 0; runtime->deferred.n_params && i < runtime->graph->params.count; i++)
        AG__TRY(ag__runtime_update_param(runtime, i));
    return AG_OK;
}
