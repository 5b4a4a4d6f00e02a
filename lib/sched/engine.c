#include "sched/engine.h"

#include "base/file.h"
#include "cpu/cpu.h"
#include "sched/pass.h"

#include <stdlib.h>

enum { TASK_ELEMENTS = 1 << 16 };

ag_status ag__buffer_create(ag_device *device, size_t size_bytes, bool on_device, ag__buffer *buffer) {
    if (on_device && device->ops->buffer_create)
        return device->ops->buffer_create(device, size_bytes, buffer);
    *buffer = (ag__buffer){.data = ag__pages_alloc(size_bytes), .size_bytes = size_bytes};
    if (buffer->data) return AG_OK;
    return AG__FAIL(AG_ERR_MEMORY, "out of memory for a buffer of %zu MB", size_bytes >> 20);
}

void ag__buffer_destroy(ag_device *device, ag__buffer *buffer) {
    if (buffer->handle)
        device->ops->buffer_destroy(device, buffer);
    else
        ag__pages_free(buffer->data);
    *buffer = (ag__buffer){0};
}

ag_status ag__engine_create(ag__graph *graph, ag_device *device, ag__engine **out) {
    ag__engine      *engine = calloc(1, sizeof *engine);
    ag__param_state *params = calloc(graph->params.count + 1, sizeof *params);
    *out                    = NULL;
    if (!engine || !params) {
        free(engine);
        free(params);
        return AG__NO_MEMORY();
    }
    *engine = (ag__engine){.graph = graph, .device = device, .params = params};
    *out    = engine;
    return AG_OK;
}

void ag__engine_destroy(ag__engine *engine) {
    if (!engine) return;
    ag__pass_destroy(engine->scoring);
    for (size_t i = 0; i < engine->graph->params.count; i++)
        for (ag__weight *weight = engine->params[i].weights, *next; weight; weight = next) {
            next = weight->next;
            ag__buffer_destroy(engine->device, &weight->buffer);
            free(weight);
        }
    free(engine->params);
    free(engine);
}

void ag__engine_weights_changed(ag__engine *engine) {
    for (size_t i = 0; i < engine->graph->params.count; i++) {
        const ag__param *param = &engine->graph->params.items[i];
        ag__param_state *state = &engine->params[i];
        if (state->data != param->data || state->dtype != param->dtype) engine->layout_version++;
        state->data  = param->data;
        state->dtype = param->dtype;
        for (ag__weight *weight = state->weights; weight; weight = weight->next)
            weight->is_stale = engine->has_stale_weights = true;
    }
    if (engine->device->traits.bake) engine->baked_version++;
}

ag_status ag__engine_weight(ag__engine *engine, size_t param, size_t first_row, size_t n_rows, size_t pitch,
                            const ag__weight **out) {
    ag__weight **link = &engine->params[param].weights;
    while (*link && ((*link)->first_row != first_row || (*link)->n_rows != n_rows))
        link = &(*link)->next;
    if (!*link) {
        ag__weight *weight = calloc(1, sizeof *weight);
        if (!weight) return AG__NO_MEMORY();
        *weight = (ag__weight){.first_row = first_row, .n_rows = n_rows, .pitch = pitch, .is_stale = true};
        size_t    size_bytes = n_rows * pitch * ag__dtype_bytes(engine->device->traits.precision);
        ag_status status     = ag__buffer_create(engine->device, size_bytes, true, &weight->buffer);
        if (status != AG_OK) {
            free(weight);
            return status;
        }
        *link                     = weight;
        engine->has_stale_weights = true;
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

ag_status ag__engine_refresh(ag__engine *engine) {
    for (size_t i = 0; engine->has_stale_weights && i < engine->graph->params.count; i++)
        for (ag__weight *weight = engine->params[i].weights; weight; weight = weight->next)
            if (weight->is_stale) AG__TRY(refresh(engine->device, &engine->graph->params.items[i], weight));
    engine->has_stale_weights = false;
    return AG_OK;
}

/* Unlocks the trained parameters' copies, up to `end`. */
static void unlock_until(ag__engine *engine, const ag__weight *end) {
    for (size_t i = 0; i < engine->graph->params.count; i++)
        for (ag__weight *weight = engine->params[i].weights; weight; weight = weight->next) {
            if (weight == end) return;
            if (engine->graph->params.items[i].trainable)
                ag__buffer_unlock(engine->device, &weight->buffer, true);
        }
}

ag_status ag__engine_begin_update(ag__engine *engine) {
    for (size_t i = 0; i < engine->graph->params.count; i++)
        for (ag__weight *weight = engine->params[i].weights; weight; weight = weight->next) {
            if (!engine->graph->params.items[i].trainable) continue;
            ag_status status = ag__buffer_lock(engine->device, &weight->buffer, true);
            if (status == AG_OK) continue;
            unlock_until(engine, weight);
            return status;
        }
    return AG_OK;
}

void ag__engine_end_update(ag__engine *engine) {
    unlock_until(engine, NULL);
    if (engine->device->traits.bake && engine->graph->lora.rank == 0) engine->baked_version++;
}
