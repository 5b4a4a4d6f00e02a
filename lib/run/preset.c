/* The "finetune" preset: settings that suit a data set of examples. It fills in only what was not given, and
 * each choice that shapes the result depends only on the data and the options, so a resumed run makes the
 * same ones. */
#include "run/run.h"

#include "base/string.h"
#include "text/data/dataset.h"

#include <math.h>
#include <stdlib.h>

enum {
    WANTED_STEPS     = 120, /* small data is repeated until it gives about this many */
    MOST_EPOCHS      = 10,
    PASS_TOKENS      = 1024, /* wider passes are no faster, and take more memory */
    N_VALIDATIONS    = 5,
    MOST_VAL_WINDOWS = 200
};

#define LORA_LEARNING_RATE 1e-3
#define ROOMY_SHARE 0.75 /* of the memory; a laptop's system and other programs need the rest */

/* Larger data can afford fewer, less noisy steps. */
static size_t windows_in_a_step(size_t n_windows) {
    return n_windows < 64 ? 2 : n_windows < 2000 ? 4 : n_windows < 20000 ? 8 : 16;
}

static void choose_shape(ag_run *run, const ag_run_options *given) {
    ag__run_settings *settings = &run->settings;
    size_t            wanted   = windows_in_a_step(run->data.n_train_windows);
    size_t            batch = given->trainer->batch, accum = given->accum;
    if (!batch) {
        batch = ag__max(wanted / ag__max(accum, 1), 1);
        while (!accum && batch > 1 && batch * settings->trainer.seq > PASS_TOKENS)
            batch /= 2;
    }
    if (!accum) accum = ag__ceil_div(wanted, batch);
    settings->trainer.batch = ag__ceil_div(batch, run->n_ranks);
    settings->step_windows  = batch * accum;
    settings->accum         = accum;
}

double ag__preset_choose_epochs(ag_run *run, const ag_run_options *given) {
    choose_shape(run, given);
    if (given->epochs != 0 || given->trainer->steps) return given->epochs;
    double steps_in_an_epoch = (double)run->data.n_train_windows / (double)run->settings.step_windows;
    return fmin(fmax(round(WANTED_STEPS / steps_in_an_epoch), 1), MOST_EPOCHS);
}

/* In the form of flags, so that each is easy to change. */
static ag_status log_choices(const ag_run *run, double epochs) {
    const ag__run_settings   *settings = &run->settings;
    const ag_trainer_options *trainer  = &settings->trainer;
    ag__string                flags    = {0};
    if (run->model->graph->lora.rank && !run->model->adapter.folder)
        ag__string_printf(&flags, " --lora-rank %zu", run->model->graph->lora.rank);
    if (run->data.prompt_format) ag__string_printf(&flags, " --prompt-format %s", run->data.prompt_format);
    ag__string_printf(&flags, " --seq %zu --batch %zu --accum %zu", trainer->seq,
                      settings->step_windows / settings->accum, settings->accum);
    if (epochs > 0) ag__string_printf(&flags, " --epochs %s", ag__number_text(epochs).text);
    if (trainer->learning_rate > 0)
        ag__string_printf(&flags, " --lr %s", ag__number_text(trainer->learning_rate).text);
    if (!settings->fits_warmup) ag__string_printf(&flags, " --warmup %zu", run->state.warmup);
    if (run->data.n_val_windows) ag__string_printf(&flags, " --eval-every %zu", settings->eval_every);
    if (!flags.failed)
        ag__notice(&run->log, "for %zu %s, with %zu more held out, the run takes %zu step%s with%s",
                   run->data.n_train_windows, run->data.n_examples ? "examples" : "windows of text",
                   run->data.n_val_windows, trainer->steps, trainer->steps == 1 ? "" : "s", flags.data);
    free(flags.data);
    return flags.failed ? AG__NO_MEMORY() : AG_OK;
}

ag_status ag__preset_choose_recipe(ag_run *run, const ag_run_options *given, double epochs) {
    ag__run_settings   *settings           = &run->settings;
    ag_trainer_options *trainer            = &settings->trainer;
    bool                is_lora_on_replies = run->model->graph->lora.rank && !run->data.n_pairs;
    if (trainer->learning_rate == 0 && is_lora_on_replies) trainer->learning_rate = LORA_LEARNING_RATE;
    if (!given->trainer->warmup && !settings->fits_warmup) {
        run->state.warmup = ag__min(ag__max(trainer->steps / 10, 1), AG__RUN_DEFAULT_WARMUP);
        trainer->warmup   = (int64_t)run->state.warmup;
    }
    if (!settings->eval_every)
        settings->eval_every = ag__max(ag__ceil_div(trainer->steps, N_VALIDATIONS), 10);
    if (!settings->val_windows) settings->val_windows = MOST_VAL_WINDOWS;
    if (!given->sample_tokens && !given->sample_prompt && run->data.n_examples) settings->sample_tokens = 0;
    return log_choices(run, epochs);
}

/* Recomputing takes longer, so it has to save a tenth of the memory. Ranks must all have the same plan. */
ag_status ag__preset_fit_memory(ag_run *run) {
    double plain = run->plan.memory_bytes, limit = run->plan.memory_limit_bytes;
    bool   is_roomy = plain <= ROOMY_SHARE * limit && ag__run_fits_memory(run);
    if (is_roomy || run->settings.trainer.recompute || run->n_ranks > 1) return AG_OK;
    run->settings.trainer.recompute = 1;
    AG__TRY(ag__run_make_plan(run));
    if (run->plan.memory_bytes > 0.9 * plain) {
        run->settings.trainer.recompute = 0;
        return ag__run_make_plan(run);
    }
    ag__notice(&run->log, "the run would need %s of the %s of memory, so it takes --recompute, and needs %s",
               ag__bytes_text(plain).text, ag__bytes_text(limit).text,
               ag__bytes_text(run->plan.memory_bytes).text);
    return AG_OK;
}
