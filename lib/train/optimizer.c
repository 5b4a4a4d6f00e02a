#include "train/optimizer.h"

#include <math.h>
#include <stdlib.h>

/* A parameter's arrays are staggered, so that their streams use different sets of the cache. */
enum { CHUNK_ELEMENTS = 1 << 15, ALIGN_BYTES = 128, STAGGER_BYTES = 5 * ALIGN_BYTES };

/* One task's rows of one parameter. */
typedef struct chunk {
    size_t param, first_row, n_rows;
    double sum_squares;
} chunk;

typedef struct param_states {
    const ag__optimizer_rule *rule;
    void                     *arrays[AG__MAX_STATES];
    size_t                    first_chunk, n_chunks;
} param_states;

struct ag__optimizer {
    ag__runtime  *runtime;
    param_states *states;
    char         *memory;
    AG__LIST(chunk) chunks;
    ag__update update;      /* the last */
    size_t     first_chunk; /* of those that the pool is updating */
};

size_t ag__optimizer_value_bytes(const ag__optimizer_rule *rule) {
    size_t size_bytes = ag__dtype_bytes(rule->weight_dtype);
    for (size_t i = 0; i < rule->n_states; i++)
        size_bytes += rule->states[i].item_bytes;
    return size_bytes;
}

static size_t array_bytes(const ag__param *param, size_t item_bytes) {
    return ag__round_up(ag__param_size(param) * item_bytes, ALIGN_BYTES) + STAGGER_BYTES;
}

static void *take_array(char **next, const ag__param *param, size_t item_bytes) {
    char *array = *next + STAGGER_BYTES;
    *next += array_bytes(param, item_bytes);
    return array;
}

/* The `count` values of a span that follow its first `skipped`. */
static ag__update_span part_of(const ag__optimizer_rule *rule, ag__update_span span, size_t skipped,
                               size_t count) {
    span.first += skipped;
    span.count   = count;
    span.weights = (char *)span.weights + skipped * ag__dtype_bytes(rule->weight_dtype);
    for (size_t i = 0; i < rule->n_states; i++)
        span.states[i] = (char *)span.states[i] + skipped * rule->states[i].item_bytes;
    return span;
}

static ag__update_span span_of(const ag__optimizer *optimizer, size_t index, size_t first, size_t count) {
    const ag__param *param = &optimizer->runtime->graph->params.items[index];
    ag__update_span  whole = {param, .weights = param->data};
    memcpy(whole.states, optimizer->states[index].arrays, sizeof whole.states);
    return part_of(optimizer->states[index].rule, whole, first, count);
}

static ag_status lay_out(ag__optimizer *optimizer) {
    const ag__graph *graph = optimizer->runtime->graph;
    size_t           total = 0;
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param = &graph->params.items[i];
        if (!param->trainable) continue;
        const ag__optimizer_rule *rule = ag__adamw_rule(param->dtype);
        total                          = ag__size_add(total, array_bytes(param, sizeof(float)));
        for (size_t state = 0; state < rule->n_states; state++)
            total = ag__size_add(total, array_bytes(param, rule->states[state].item_bytes));
    }
    char *next = optimizer->memory = ag__pages_alloc(total);
    if (!next)
        return AG__FAIL(AG_ERR_MEMORY, "out of memory for %zu MB of gradients and moments", total >> 20);

    for (size_t i = 0; i < graph->params.count; i++) {
        ag__param *param = &graph->params.items[i];
        if (!param->trainable) continue;
        size_t                    height = ag__ceil_div(CHUNK_ELEMENTS, param->cols);
        const ag__optimizer_rule *rule = optimizer->states[i].rule = ag__adamw_rule(param->dtype);
        param->gradient                                            = take_array(&next, param, sizeof(float));
        for (size_t state = 0; state < rule->n_states; state++)
            optimizer->states[i].arrays[state] = take_array(&next, param, rule->states[state].item_bytes);
        ag__update_span whole = span_of(optimizer, i, 0, ag__param_size(param));
        if (rule->start) rule->start(&whole);
        optimizer->states[i].first_chunk = optimizer->chunks.count;
        optimizer->states[i].n_chunks    = ag__ceil_div(param->rows, height);
        for (size_t row = 0; row < param->rows; row += height) {
            chunk *made = AG__PUSH(&optimizer->chunks);
            if (!made) return AG__NO_MEMORY();
            *made = (chunk){.param = i, .first_row = row, .n_rows = ag__min(height, param->rows - row)};
        }
    }
    return AG_OK;
}

ag_status ag__optimizer_create(ag__runtime *runtime, ag__optimizer **out) {
    ag__optimizer *optimizer = *out = calloc(1, sizeof *optimizer);
    if (!optimizer) return AG__NO_MEMORY();
    optimizer->runtime = runtime;
    optimizer->states  = calloc(runtime->graph->params.count + 1, sizeof *optimizer->states);
    ag_status status   = optimizer->states ? lay_out(optimizer) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__optimizer_destroy(optimizer);
    *out = NULL;
    return status;
}

void ag__optimizer_destroy(ag__optimizer *optimizer) {
    if (!optimizer) return;
    ag__runtime *runtime = optimizer->runtime;
    if (ag__runtime_finish_update(runtime) != AG_OK)
        ag__notice(&runtime->device->log, "the last update has not reached every weight: %s",
                   ag_last_error());
    runtime->deferred = (ag__deferred_update){0};
    ag__runtime_gradients_changed(runtime);
    for (size_t i = 0; i < runtime->graph->params.count; i++) {
        runtime->graph->params.items[i].gradient = NULL;
        runtime->params[i].awaits_update         = false;
    }
    ag__pages_free(optimizer->memory);
    free(optimizer->states);
    free(optimizer->chunks.items);
    free(optimizer);
}

const ag__optimizer_rule *ag__optimizer_rule_of(const ag__optimizer *optimizer, size_t param) {
    return optimizer->states[param].rule;
}

void *ag__optimizer_state(const ag__optimizer *optimizer, size_t param, size_t state) {
    return optimizer->states[param].arrays[state];
}

void ag__optimizer_import(ag__optimizer *optimizer, size_t param, const ag__optimizer_rule *rule,
                          ag__update_span from) {
    enum { BLOCK = 1024 };
    const ag__isa   *isa = optimizer->runtime->device->host->isa;
    float            weights[BLOCK], first[BLOCK], second[BLOCK];
    ag__adamw_arrays values = {weights, first, second};
    for (size_t done = 0; done < from.count; done += BLOCK) {
        ag__update_span source = part_of(rule, from, done, ag__min(BLOCK, from.count - done));
        ag__update_span target = span_of(optimizer, param, source.first, source.count);
        rule->unpack(isa, &source, values);
        optimizer->states[param].rule->pack(isa, &target, values);
    }
}

/* Whether the kernels that wrote a gradient have left no sum of its squares. */
static bool needs_measuring(const ag__optimizer *optimizer, size_t index) {
    const ag__param *param = &optimizer->runtime->graph->params.items[index];
    return param->trainable && optimizer->runtime->params[index].n_squared != ag__param_size(param);
}

static void measure_chunk(const void *context, size_t task, size_t thread) {
    (void)thread;
    const ag__optimizer *optimizer = context;
    chunk               *own       = &optimizer->chunks.items[task];
    const ag__param     *param     = &optimizer->runtime->graph->params.items[own->param];
    if (needs_measuring(optimizer, own->param))
        own->sum_squares = optimizer->runtime->device->host->isa->sum_squares(
            param->gradient + own->first_row * param->cols, own->n_rows * param->cols);
}

static double squares_of(const ag__optimizer *optimizer, size_t index) {
    const param_states *states = &optimizer->states[index];
    /* A sparse change can take a sum just below zero. */
    if (!needs_measuring(optimizer, index)) return fabs(optimizer->runtime->params[index].gradient_squares);
    double total = 0;
    for (size_t i = 0; i < states->n_chunks; i++)
        total += optimizer->chunks.items[states->first_chunk + i].sum_squares;
    return total;
}

double ag__optimizer_measure(ag__optimizer *optimizer) {
    const ag__graph *graph      = optimizer->runtime->graph;
    bool             needs_pass = false;
    for (size_t i = 0; i < graph->params.count; i++)
        needs_pass |= needs_measuring(optimizer, i);
    if (needs_pass)
        ag__pool_run(optimizer->runtime->device->host->pool, optimizer->chunks.count, measure_chunk,
                     optimizer);
    double total = 0;
    for (size_t i = 0; i < graph->params.count; i++)
        if (graph->params.items[i].trainable) total += squares_of(optimizer, i);
    return sqrt(total);
}

const ag__param *ag__optimizer_find_zero(const ag__optimizer *optimizer) {
    const ag__graph *graph = optimizer->runtime->graph;
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param = &graph->params.items[i];
        if (param->trainable && !param->is_adapter && squares_of(optimizer, i) == 0) return param;
    }
    return NULL;
}

static const ag__weight *weight_with_row(const ag__weight *weight, size_t row) {
    while (weight && (row < weight->first_row || row >= weight->first_row + weight->n_rows))
        weight = weight->next;
    return weight;
}

static void update_chunk(const void *context, size_t task, size_t thread) {
    (void)thread;
    const ag__optimizer *optimizer = context;
    const ag__runtime   *runtime   = optimizer->runtime;
    const chunk         *own       = &optimizer->chunks.items[optimizer->first_chunk + task];
    const ag__param     *param     = &runtime->graph->params.items[own->param];
    ag__dtype            dtype     = runtime->device->traits.precision;

    /* As many rows at once as lie end to end in the device's copy. */
    for (size_t row = own->first_row, end = row + own->n_rows, n_rows; row < end; row += n_rows) {
        const ag__weight *weight = weight_with_row(runtime->params[own->param].weights, row);
        char             *copy   = NULL;
        n_rows                   = end - row;
        if (weight) {
            copy = (char *)weight->buffer.data +
                   (row - weight->first_row) * weight->pitch * ag__dtype_bytes(dtype);
            n_rows =
                weight->pitch == param->cols ? ag__min(n_rows, weight->first_row + weight->n_rows - row) : 1;
        }
        ag__update_span span = span_of(optimizer, own->param, row * param->cols, n_rows * param->cols);
        span.copy            = (ag__rows){copy, 0, dtype};
        optimizer->states[own->param].rule->update(runtime->device->host->isa, &optimizer->update, &span);
    }
}

static void update_chunks(ag__optimizer *optimizer, size_t first, size_t count) {
    optimizer->first_chunk = first;
    ag__pool_run(optimizer->runtime->device->host->pool, count, update_chunk, optimizer);
}

static void update_param(void *user, size_t param) {
    ag__optimizer *optimizer = user;
    update_chunks(optimizer, optimizer->states[param].first_chunk, optimizer->states[param].n_chunks);
}

ag_status ag__optimizer_update(ag__optimizer *optimizer, const ag__update *update) {
    ag__runtime *runtime = optimizer->runtime;
    optimizer->update    = *update;
    if (runtime->device->traits.overlaps &&
        !runtime->device->traits.bake) { /* baking needs all weights first */
        ag__runtime_defer_update(runtime, (ag__deferred_update){AG__UPDATE_NAME, update_param, optimizer, 0});
        return AG_OK;
    }
    AG__TRY(ag__runtime_begin_update(runtime));
    update_chunks(optimizer, 0, optimizer->chunks.count);
    ag__runtime_end_update(runtime);
    return AG_OK;
}
