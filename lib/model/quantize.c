#include "model/quantize.h"

#include "base/options.h"
#include "base/units.h"
#include "cpu/cpu.h"
#include "model/weights.h"

#include <stdatomic.h>

enum {
    PIECE_VALUES = 2048,    /* whole blocks of every format */
    TASK_VALUES  = 1 << 16, /* whole pieces */
    ROUND_VALUES = 1 << 22  /* after these, the file's pages are let go */
};

/* ---- Choosing ---- */

bool ag__is_too_ragged(const ag__param *weight) {
    return weight->is_matrix && weight->cols % AG__BLOCK_VALUES != 0;
}

void ag__note_ragged(const ag__log *log, size_t count, const ag__param *first, const char *what) {
    ag__notice(log, "%zu %s %s, since blocks need rows of a multiple of %d values: %s has %zu", count,
               count == 1 ? "matrix is" : "matrices are", what, AG__BLOCK_VALUES, first->name, first->cols);
}

/* The head's errors go straight into the logits. A table of positions is too small to be worth any. */
ag__block_format ag__quantized_format(const ag__graph *graph, const ag__param *weight, bool is_head,
                                      ag__block_format wanted) {
    bool is_positions = weight->node == 0 && weight->rows != graph->vocab_size;
    if (!wanted || !weight->is_matrix || ag__is_too_ragged(weight) || is_positions) return AG__DENSE;
    return is_head ? AG__Q8_0 : wanted;
}

/* The format to convert a parameter to, or AG__DENSE to leave it. */
static ag__block_format smaller_format(const ag__graph *graph, const ag__param *param,
                                       ag__block_format wanted) {
    bool is_head = (size_t)(param - graph->params.items) + 1 == graph->tied_param ||
                   (param->node + 1 == graph->n_nodes && param->rows == graph->vocab_size);
    ag__block_format format =
        param->is_adapter ? AG__DENSE : ag__quantized_format(graph, param, is_head, wanted);
    size_t count = ag__param_size(param);
    return format && ag__stored_bytes(format, AG__F32, count) < ag__param_bytes(param, count) ? format
                                                                                              : AG__DENSE;
}

void ag__mark_for_quantizing(ag__graph *graph, ag__block_format wanted) {
    graph->quantize = wanted;
    for (size_t i = 0; i < graph->params.count; i++)
        graph->params.items[i].quantize_to = smaller_format(graph, &graph->params.items[i], wanted);
}

static void note_ragged_params(const ag_model *model) {
    const ag__param *first = NULL;
    size_t           count = 0;
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (!param->is_adapter && ag__is_too_ragged(param) && count++ == 0) first = param;
    }
    if (first) ag__note_ragged(&model->device->log, count, first, "not quantized");
}

ag_status ag__model_choose_format(ag_model *model, const char *option) {
    static const char *const names[] = {[AG__DENSE] = "none", [AG__Q8_0] = "q8_0", [AG__Q4_0] = "q4_0", NULL};
    const ag__adapter       *adapter = &model->adapter;
    const char              *recorded =
        adapter->folder ? ag__safetensors_metadata(&adapter->file, AG__QUANTIZE_KEY) : NULL;
    int format = -1;
    AG__TRY(ag__options_choice("quantize", option, names, &format));
    if (format < 0 && recorded) {
        format = (int)ag__block_format_named(recorded);
        if (!ag__can_quantize_to((ag__block_format)format))
            return AG__FAIL(
                AG_ERR_UNSUPPORTED,
                "%s: it was trained on a base in \"%.40s\", which this release cannot make: give --quantize",
                adapter->file.path, recorded);
        ag__notice(
            &model->device->log,
            "%s was trained with --quantize %s, so its base is quantized again; --quantize none leaves the "
            "base as it is stored",
            adapter->folder, names[format]);
    }
    if (format <= AG__DENSE) return AG_OK;
    ag__mark_for_quantizing(model->graph, (ag__block_format)format);
    note_ragged_params(model);
    return AG_OK;
}

/* ---- Converting ---- */

typedef struct conversion {
    const ag_model  *model;
    const ag__param *param;
    char            *blocks;
    size_t           first, end; /* values */
    atomic_bool     *has_failed;
} conversion;

static void convert(const void *context, size_t task, size_t thread) {
    (void)thread;
    const conversion *c     = context;
    ag__block_format  to    = c->param->quantize_to;
    size_t            first = c->first + task * TASK_VALUES, end = ag__min(first + TASK_VALUES, c->end);
    float             values[PIECE_VALUES];
    for (size_t at = first; at < end; at += PIECE_VALUES) {
        size_t count = ag__min(PIECE_VALUES, end - at);
        ag__param_read(c->model, c->param, at, count, values);
        if (!ag__quantize(c->blocks + ag__stored_bytes(to, AG__F32, at), to, values, count))
            atomic_store(c->has_failed, true);
    }
}

ag_status ag__param_quantize(const ag_model *model, const ag__param *param, void *blocks) {
    atomic_bool has_failed = false;
    conversion  c          = {model, param, blocks, .has_failed = &has_failed};
    for (; c.first < ag__param_size(param) && !atomic_load(&has_failed); c.first = c.end) {
        c.end = ag__min(c.first + ROUND_VALUES, ag__param_size(param));
        ag__pool_run(model->device->host->pool, ag__ceil_div(c.end - c.first, TASK_VALUES), convert, &c);
        ag__param_release(param, c.first, c.end - c.first);
    }
    if (!atomic_load(&has_failed)) return AG_OK;
    AG__TRY(ag__param_check_finite(model, param));
    return AG__FAIL(AG_ERR_UNSUPPORTED, "tensor \"%s\" has a value that is too large for %s", param->name,
                    ag__block_format_name(param->quantize_to));
}

void ag__param_round(const ag__param *param, float *values) {
    ag__q8_0 room; /* the larger block */
    for (float *x = values; param->quantize_to && x < values + ag__param_size(param); x += AG__BLOCK_VALUES)
        if (ag__quantize(&room, param->quantize_to, x, AG__BLOCK_VALUES))
            ag__dequantize(x, &room, param->quantize_to, AG__BLOCK_VALUES);
}

/* ---- Notices ---- */

void ag__note_conversions(const ag_model *model, bool for_training) {
    size_t n_quantized = 0, n_twice = 0, n_spared = 0, n_widened = 0, before = 0, after = 0;
    for (size_t i = 0; i < model->graph->params.count; i++) {
        const ag__param *param = &model->graph->params.items[i];
        if (for_training && param->trainable) {
            n_widened += param->format != AG__DENSE;
            n_spared += param->quantize_to && !param->format;
        } else if (param->quantize_to) {
            n_quantized++;
            n_twice += param->format != AG__DENSE;
            before += ag__param_bytes(param, ag__param_size(param));
            after += ag__param_final_bytes(param);
        }
    }
    const ag__log *log = &model->device->log;
    if (n_quantized)
        ag__notice(log, "quantizing %zu matrices for %s, from %s to %s%s", n_quantized,
                   ag__block_format_name(model->graph->quantize), ag__bytes_text((double)before).text,
                   ag__bytes_text((double)after).text,
                   n_twice ? "; some were quantized already, so their errors add up" : "");
    if (n_spared)
        ag__notice(log,
                   "%zu matrices are trained, so --quantize leaves them as they are stored; with --lora-rank "
                   "they would be frozen and quantized",
                   n_spared);
    if (n_widened)
        ag__notice(log,
                   "%zu quantized matrices are trained, so they are dequantized, and the model is saved "
                   "unquantized; with --lora-rank they would stay as they are",
                   n_widened);
}
