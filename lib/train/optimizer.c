#include "train/optimizer.h"

#include "cpu/cpu.h"

#include <math.h>
#include <stdlib.h>

/* A parameter's arrays are staggered, so that their streams use different sets of the cache. */
enum { CHUNK_ELEMENTS = 1 << 15, ALIGN_ELEMENTS = 32, STAGGER_ELEMENTS = 5 * ALIGN_ELEMENTS };

#define EPSILON 1e-8f

/* One task's rows of one parameter. */
typedef struct chunk {
    size_t param, first_row, n_rows;
    double sum_squares;
} chunk;

struct ag__optimizer {
    ag__runtime *runtime;
    ag__moments *moments;
    float       *memory;
    AG__LIST(chunk) chunks;
    ag__adamw settings;
    float     matrix_decay_factor;
};

static size_t array_elements(const ag__param *param) {
    return param->trainable ? ag__round_up(ag__param_size(param), ALIGN_ELEMENTS) + STAGGER_ELEMENTS : 0;
}

static ag_status lay_out(ag__optimizer *optimizer) {
    const ag__graph *graph = optimizer->runtime->graph;
    size_t           total = 0;
    for (size_t i = 0; i < graph->params.count; i++)
        total += 3 * array_elements(&graph->params.items[i]);
    float *next = optimizer->memory = ag__pages_alloc(ag__size_mul(total, sizeof(float)));
    if (!next)
        return AG__FAIL(AG_ERR_MEMORY, "out of memory for %zu MB of gradients and moments", total >> 18);

    for (size_t i = 0; i < graph->params.count; i++) {
        ag__param *param = &graph->params.items[i];
        if (!param->trainable) continue;
        size_t stride = array_elements(param), height = ag__ceil_div(CHUNK_ELEMENTS, param->cols);
        param->gradient       = next + STAGGER_ELEMENTS;
        optimizer->moments[i] = (ag__moments){param->gradient + stride, param->gradient + 2 * stride};
        next += 3 * stride;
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
    optimizer->moments = calloc(runtime->graph->params.count + 1, sizeof *optimizer->moments);
    ag_status status   = optimizer->moments ? lay_out(optimizer) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__optimizer_destroy(optimizer);
    *out = NULL;
    return status;
}

void ag__optimizer_destroy(ag__optimizer *optimizer) {
    if (!optimizer) return;
    for (size_t i = 0; i < optimizer->runtime->graph->params.count; i++)
        optimizer->runtime->graph->params.items[i].gradient = NULL;
    ag__pages_free(optimizer->memory);
    free(optimizer->moments);
    free(optimizer->chunks.items);
    free(optimizer);
}

ag__moments *ag__optimizer_moments(ag__optimizer *optimizer) {
    return optimizer->moments;
}

static void measure_chunk(const void *context, size_t task, size_t thread) {
    (void)thread;
    const ag__optimizer *optimizer = context;
    chunk               *own       = &optimizer->chunks.items[task];
    const ag__param     *param     = &optimizer->runtime->graph->params.items[own->param];
    own->sum_squares               = optimizer->runtime->device->host->isa->sum_squares(
                      param->gradient + own->first_row * param->cols, own->n_rows * param->cols);
}

double ag__optimizer_measure(ag__optimizer *optimizer) {
    ag__pool_run(optimizer->runtime->device->host->pool, optimizer->chunks.count, measure_chunk, optimizer);
    double total = 0;
    for (size_t i = 0; i < optimizer->chunks.count; i++)
        total += optimizer->chunks.items[i].sum_squares;
    return sqrt(total);
}

const ag__param *ag__optimizer_find_zero(const ag__optimizer *optimizer) {
    double total = 0;
    for (size_t i = 0; i < optimizer->chunks.count; i++) {
        const chunk     *own   = &optimizer->chunks.items[i];
        const ag__param *param = &optimizer->runtime->graph->params.items[own->param];
        total                  = own->sum_squares + (own->first_row ? total : 0);
        if (own->first_row + own->n_rows == param->rows && total == 0 && !param->is_adapter) return param;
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
    const chunk         *own       = &optimizer->chunks.items[task];
    const ag__param     *param     = &runtime->graph->params.items[own->param];
    const ag__moments   *moments   = &optimizer->moments[own->param];
    ag__dtype            dtype     = runtime->device->traits.precision;
    ag__adamw            settings  = optimizer->settings;
    if (param->is_matrix) settings.decay_factor = optimizer->matrix_decay_factor;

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
        size_t at = row * param->cols;
        runtime->device->host->isa->adamw(&settings, (float *)param->data + at, param->gradient + at,
                                          moments->first + at, moments->second + at, copy, dtype,
                                          n_rows * param->cols);
    }
}

ag_status ag__optimizer_update(ag__optimizer *optimizer, const ag_trainer_options *options, uint64_t count,
                               double learning_rate, double gradient_scale) {
    optimizer->matrix_decay_factor = (float)(1 - learning_rate * options->weight_decay);
    optimizer->settings            = (ag__adamw){
                   .gradient_scale  = (float)gradient_scale,
                   .beta1           = (float)options->beta1,
                   .beta2           = (float)options->beta2,
                   .epsilon         = EPSILON,
                   .decay_factor    = 1,
                   .step_size       = (float)(learning_rate / (1 - pow(options->beta1, (double)count))),
                   .bias_correction = (float)(1 / sqrt(1 - pow(options->beta2, (double)count))),
    };
    AG__TRY(ag__runtime_begin_update(optimizer->runtime));
    ag__pool_run(optimizer->runtime->device->host->pool, optimizer->chunks.count, update_chunk, optimizer);
    ag__runtime_end_update(optimizer->runtime);
    return AG_OK;
}
