/* What a run needs of memory and disk, worked out before any weight is touched. */
#include "run/run.h"

#include "base/file.h"
#include "inference/memory.h"
#include "model/quantize.h"
#include "text/tokenizer/tokenizer.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Upper bounds for the small things on the disk. */
enum {
    HEADER_BYTES_PER_TENSOR = 192,
    BLOCK_BYTES             = 4096, /* a file's size is rounded up to this */
    STEP_LINE_BYTES         = 192,
    TIMINGS_LINE_BYTES      = 2048,
    REPORT_BYTES            = 40 << 10,
    TRACE_BYTES_PER_NODE    = 4096 /* for each batch of a step */
};

/* ---- Memory ---- */

/* Examples are packed, so a pass is no wider than its longest ones together. 0 stands for full windows. */
static size_t packed_tokens(const ag_run *run, size_t n_windows, size_t batch) {
    size_t seq = run->settings.trainer.seq, n_examples = run->data.n_examples, total = 0;
    if (!run->dataset || run->data.n_train_windows + run->data.n_val_windows > n_examples) return 0;
    for (size_t i = 0; i < n_windows && total < batch * seq; i++)
        total += ag__min(
            ag_dataset_length_quantile(run->dataset, 1 - (double)(i % n_examples) / (double)n_examples), seq);
    return run->data.n_pairs ? 2 * total : total;
}

static ag_status estimate_with(const ag_run *run, ag_trainer_options options, ag_estimate *estimate) {
    options.packed_tokens =
        packed_tokens(run, ag__ceil_div(run->settings.step_windows, run->n_ranks), options.batch);
    *estimate = (ag_estimate)AG_INIT(ag_estimate);
    return ag_trainer_estimate(run->model, &options, estimate);
}

static bool validates_beside_the_trainer(const ag_run *run) {
    const ag__run_settings *settings = &run->settings;
    bool holds_out = run->dataset ? run->data.n_val_windows > 0 : settings->val_fraction > 0;
    return holds_out && (settings->compares || settings->trainer.steps >= ag__run_first_validation(run));
}

/* The steps of DPO score too. */
static double validation_bytes(const ag_run *run) {
    size_t          batch = ag__run_val_batch(run), seq = run->settings.trainer.seq;
    size_t          n_windows = ag__max(run->data.n_val_windows, run->settings.step_windows);
    ag__plan_memory memory;
    if (!validates_beside_the_trainer(run) && run->settings.dpo_beta == 0) return 0;
    ag_status status =
        ag__score_memory_count(run->model, batch, seq, packed_tokens(run, n_windows, batch), &memory);
    return status == AG_OK ? (double)memory.activations : 0;
}

/* Of one window, forward and backward. The estimate is of the widest pass, and a typical example is shorter.
 */
static double window_flops(const ag_run *run) {
    size_t batch = run->settings.trainer.batch, seq = run->settings.trainer.seq;
    size_t widest = run->settings.trainer.packed_tokens;
    if (!widest) return run->plan.estimate.flops / (double)batch;
    double mean_tokens = fmin((double)run->data.n_tokens / (double)run->data.n_examples, (double)seq);
    return run->plan.estimate.flops * mean_tokens / (double)ag__min(widest, batch * seq);
}

/* What the run adds to the process. */
static double added_bytes(const ag_run *run, const ag_estimate *estimate) {
    double windows =
        2 * sizeof(int32_t) * (double)run->settings.step_windows * (double)run->settings.trainer.seq;
    double model = run->settings.trainer.steps ? (double)estimate->memory_bytes
                                               : sizeof(float) * (double)estimate->n_params;
    return model + windows + run->plan.validation_bytes;
}

static void measure_files(ag_run *run) {
    ag__run_plan    *plan  = &run->plan;
    const ag__graph *graph = run->model->graph;
    plan->model_bytes      = sizeof(float) * (double)plan->estimate.n_trainable;
    plan->checkpoint_bytes = (double)plan->estimate.checkpoint_bytes;
    plan->header_bytes     = 2 * BLOCK_BYTES;
    plan->small_file_bytes = 3 * BLOCK_BYTES; /* the configs, and the folder itself */
    for (size_t i = 0; i < graph->params.count; i++)
        plan->header_bytes +=
            graph->params.items[i].trainable || !graph->lora.rank ? HEADER_BYTES_PER_TENSOR : 0;
    for (size_t i = 0; i < run->tokenizer->files.count; i++)
        plan->small_file_bytes += (double)strlen(run->tokenizer->files.items[i].text) + BLOCK_BYTES;
    if (!graph->lora.rank) plan->model_bytes = sizeof(float) * (double)plan->estimate.n_params;
}

ag_status ag__run_make_plan(ag_run *run) {
    ag__run_plan *plan   = &run->plan;
    ag_status     status = estimate_with(run, run->settings.trainer, &plan->estimate);
    if (status == AG_ERR_MEMORY) /* even the kernels' scratch could not be reserved */
        return AG__FAIL(
            status,
            "this run needs more memory than the process can have: try a smaller --batch or a shorter --seq");
    AG__TRY(status);
    run->settings.trainer.packed_tokens = packed_tokens(
        run, ag__ceil_div(run->settings.step_windows, run->n_ranks), run->settings.trainer.batch);
    plan->validation_bytes = validation_bytes(run);
    plan->memory_bytes = fmax(ag__peak_memory(), ag__resident_memory() + added_bytes(run, &plan->estimate));
    plan->memory_limit_bytes = ag__memory_limit();
    plan->window_flops       = window_flops(run);
    measure_files(run);
    return AG_OK;
}

/* Ways to save memory, as bits. The lower ones cost the user less: the first two leave the result as it is.
 */
enum { SMALLER_BATCH = 1, RECOMPUTE = 2, LEAN = 4, STREAMED = 8, ALL_SAVINGS = 15 };

static bool estimate_saving(const ag_run *run, unsigned savings, ag_estimate *estimate) {
    ag_trainer_options options = run->settings.trainer;
    if (savings & SMALLER_BATCH) options.batch = 1;
    if (savings & RECOMPUTE) options.recompute = 1;
    if (savings & LEAN) options.lean = 1;
    bool *int8_inputs = &run->model->device->traits.int8_inputs, had_them = *int8_inputs;
    if (savings & STREAMED) *int8_inputs = false;
    ag_status status = estimate_with(run, options, estimate);
    *int8_inputs     = had_them;
    return status == AG_OK;
}

/* Those that the run does not make already. */
static unsigned savings_left(const ag_run *run) {
    const ag_trainer_options *options = &run->settings.trainer;
    const ag__device_traits  *traits  = &run->model->device->traits;
    return (traits->int8_inputs && !traits->bake ? STREAMED : 0) | (options->batch > 1 ? SMALLER_BATCH : 0) |
           (options->recompute ? 0 : RECOMPUTE) | (options->lean || run->model->graph->lora.rank ? 0 : LEAN);
}

/* The cheapest savings with which the run would fit if its frozen weights were in that format, or -1. */
static int savings_that_fit(const ag_run *run, ag__block_format format) {
    ag__graph       *graph = run->model->graph;
    ag__block_format own   = graph->quantize;
    ag_estimate      tried;
    int              found = -1;
    if (format != own) ag__mark_for_quantizing(graph, format);
    for (unsigned savings = format == own; found < 0 && savings <= ALL_SAVINGS; savings++)
        if (!(savings & ~savings_left(run)) && estimate_saving(run, savings, &tried) &&
            added_bytes(run, &tried) <= ag__available_memory())
            found = (int)savings;
    if (format != own) ag__mark_for_quantizing(graph, own);
    return found;
}

enum { REMEDY_BYTES = 160 };

/* Quantizing comes last, since it changes the model. Q8_0 changes it least. */
static bool find_sure_remedy(const ag_run *run, char *text) {
    ag__block_format own = run->model->graph->quantize, format = own;
    bool             has_frozen =
        !run->model->is_prepared && run->plan.estimate.n_trainable < run->plan.estimate.n_params;
    int savings = savings_that_fit(run, format);
    while (savings < 0 && has_frozen && format < AG__Q4_0)
        savings = savings_that_fit(run, ++format);
    if (savings < 0) return false;
    const char *items[6];
    size_t      count = 0, length = (size_t)snprintf(text, REMEDY_BYTES, "it would fit with");
    if (format != own) items[count++] = format == AG__Q8_0 ? "--quantize q8_0" : "--quantize q4_0";
    if (savings & STREAMED) items[count++] = "--weights streamed";
    if (savings & LEAN) items[count++] = "--lean";
    if (savings & RECOMPUTE) items[count++] = "--recompute";
    if (savings & SMALLER_BATCH) items[count++] = "a smaller --batch";
    if (savings & SMALLER_BATCH) items[count++] = "a larger --accum";
    for (size_t i = 0; i < count; i++)
        length += (size_t)snprintf(text + length, REMEDY_BYTES - length, "%s %s",
                                   i == 0           ? ""
                                   : i + 1 == count ? " and"
                                                    : ",",
                                   items[i]);
    return true;
}

static const char *likely_remedy(const ag_run *run) {
    const ag_estimate *own = &run->plan.estimate;
    ag_estimate        tried;
    if (added_bytes(run, own) - (double)own->activation_bytes < ag__available_memory())
        return "try a shorter --seq";
    if (savings_left(run) & LEAN && estimate_saving(run, LEAN, &tried) &&
        added_bytes(run, &tried) - (double)tried.activation_bytes < ag__available_memory())
        return "try --lean and a shorter --seq";
    bool could_adapt = run->model->is_loaded && own->n_trainable == own->n_params;
    return could_adapt ? "try --lora-rank, alone or with --quantize q4_0, or a smaller model"
                       : "try a smaller model";
}

bool ag__run_fits_memory(const ag_run *run) {
    return added_bytes(run, &run->plan.estimate) <= ag__available_memory();
}

ag_status ag__run_check_memory(const ag_run *run) {
    double added = added_bytes(run, &run->plan.estimate);
    char   remedy[REMEDY_BYTES];
    if (ag__run_fits_memory(run)) return AG_OK;
    return ag__memory_check(added, "this run", find_sure_remedy(run, remedy) ? remedy : likely_remedy(run));
}

/* ---- The disk ---- */

double ag__run_checkpoint_size(const ag_run *run) {
    return run->plan.checkpoint_bytes + 3 * run->plan.header_bytes;
}

double ag__run_model_size(const ag_run *run) {
    return run->plan.model_bytes + run->plan.header_bytes + run->plan.small_file_bytes;
}

/* What is still to come. */
typedef struct outlook {
    double n_steps;
    double n_regular_saves; /* those before the last step that are sure to fall due */
} outlook;

/* Under a time budget the steps are not known, so this assumes a fast machine: 2 ms, and 1 TFLOP/s. */
static outlook look_ahead(const ag_run *run, const ag__run_state *start) {
    const ag__run_settings *settings = &run->settings;
    double                  seconds  = fmax(settings->budget_seconds - start->seconds, 0);
    double  step_seconds             = 2e-3 + run->plan.window_flops * (double)settings->step_windows / 1e12;
    double  first = (double)start->step, every = (double)settings->save_every;
    outlook ahead = {fmax((double)settings->trainer.steps - first, 0), 0};
    if (settings->budget_seconds > 0) ahead.n_steps = fmin(ahead.n_steps, ceil(seconds / step_seconds));
    if (settings->keep && ahead.n_steps > 0)
        ahead.n_regular_saves = settings->save_every
                                    ? floor((first + ahead.n_steps - 1) / every) - floor(first / every)
                                    : floor(seconds / AG__RUN_SAVE_SECONDS);
    return ahead;
}

static double log_bytes(const ag_run *run, outlook ahead) {
    double n_batches = ceil((double)run->settings.step_windows / (double)run->settings.trainer.batch);
    double trace =
        run->settings.trace ? TRACE_BYTES_PER_NODE * (double)run->model->graph->n_nodes * n_batches : 0;
    return STEP_LINE_BYTES * ahead.n_steps + TIMINGS_LINE_BYTES * (ahead.n_regular_saves + 1) + REPORT_BYTES +
           trace;
}

/* The newest counts for at least its estimate, so that a disk that admitted a run also lets it resume. */
static double stored_checkpoint_bytes(const ag_run *run, const ag__step_list *steps) {
    double total = 0;
    for (size_t i = 0; i < steps->count; i++) {
        struct stat info;
        if (stat(ag__run_checkpoint_path(&run->folder, steps->items[i]).text, &info) != 0) continue;
        total += fmax((double)info.st_size, i + 1 == steps->count ? ag__run_checkpoint_size(run) : 0);
    }
    return total;
}

/* The folder is at its largest in one of two moments, since older checkpoints and an interim model make way:
 *
 *     a regular save    two checkpoints, and best/
 *     the end           one checkpoint, best/ and the model
 *
 * Replacing best/ takes no more than the end does. The model of a run that is extended stays until the end.
 */
static double added_disk_bytes(const ag_run *run, const ag__run_origin *origin, const ag__step_list *stored,
                               size_t *n_checkpoints) {
    outlook ahead      = look_ahead(run, &origin->state);
    double  checkpoint = ag__run_checkpoint_size(run), model = ag__run_model_size(run);
    bool    had_best = ag__is_folder(ag__run_path(&run->folder, AG__RUN_BEST).text);
    bool    has_best = run->data.n_val_windows &&
                    (double)origin->state.step + ahead.n_steps >= (double)ag__run_first_validation(run);
    bool model_makes_way = ag__run_folder_has_weights(&run->folder) &&
                           (!stored->count || origin->state.has_interim_model || ahead.n_steps == 0);

    *n_checkpoints =
        ahead.n_regular_saves > 0 ? 2 : stored->count || (run->settings.keep && ahead.n_steps > 0);
    double end    = *n_checkpoints ? checkpoint + model : model;
    double peak   = fmax((double)*n_checkpoints * checkpoint, end);
    double reused = stored_checkpoint_bytes(run, stored) + (had_best + model_makes_way) * model;
    return fmax(peak + (has_best || had_best) * model - reused, 0) + log_bytes(run, ahead);
}

static ag_status refuse(const ag_run *run, const ag__step_list *stored, int number, const char *reason) {
    if (!stored->count)
        return AG__FAIL(AG_ERR_FILE, "%s: %s: %s", run->folder.path, strerror(number), reason);
    return AG__FAIL(AG_ERR_FILE, "%s: %s: %s; the last checkpoint is %s", run->folder.path, strerror(number),
                    reason, ag__run_checkpoint_path(&run->folder, stored->items[stored->count - 1]).text);
}

ag_status ag__run_check_disk(ag_run *run, const ag__run_origin *origin) {
    static const char *const contents[] = {"the model", "the model with one checkpoint",
                                           "the run, with an old checkpoint beside a new one,"};
    ag__step_list            stored;
    AG__TRY(ag__run_list_checkpoints(&run->folder, &stored));
    size_t n_checkpoints;
    run->plan.disk_bytes = added_disk_bytes(run, origin, &stored, &n_checkpoints);
    double available = ag__free_disk(run->folder.path), limit = ag__file_size_limit();
    double largest =
        n_checkpoints ? ag__run_checkpoint_size(run) : run->plan.model_bytes + run->plan.header_bytes;

    char      reason[256];
    ag_status status = AG_OK;
    if (run->plan.disk_bytes > available) {
        snprintf(reason, sizeof reason, "the disk has %s of space left, but %s needs %s%s",
                 ag__bytes_text(available).text, contents[n_checkpoints],
                 ag__bytes_text(run->plan.disk_bytes).text,
                 stored.count    ? " more"
                 : n_checkpoints ? "; --keep 0 saves the model alone"
                                 : "");
        status = refuse(run, &stored, ENOSPC, reason);
    } else if (largest > limit) {
        snprintf(reason, sizeof reason, "\"ulimit -f\" allows files of %s, but %s needs %s",
                 ag__bytes_text(limit).text, n_checkpoints ? "a checkpoint" : "the model",
                 ag__bytes_text(largest).text);
        status = refuse(run, &stored, EFBIG, reason);
    }
    free(stored.items);
    return status;
}
