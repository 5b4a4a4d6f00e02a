/* Creates a run: settles its options, claims its folder, reads its data and checks that it can finish. */
#include "run/run.h"

#include "base/exchange.h"
#include "base/options.h"
#include "run/dpo.h"
#include "run/overlap.h"
#include "text/data/dataset.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEQ = 1 << 20, MAX_BATCH = 1 << 16, MAX_SAMPLE_TOKENS = 4096 };

/* ---- Events ---- */

void ag__run_send(ag_run *run, ag_run_event event) {
    event.size = sizeof event;
    event.run  = run;
    event.step = run->state.step;
    if (run->on_event && run->on_event(run->on_event_user, &event)) run->wants_to_stop = true;
}

void ag__run_work_on(ag_run *run, const char *activity) {
    run->activity = activity;
    ag__run_should_stop(run);
}

int ag__run_should_stop(void *user) {
    ag_run *run = user;
    ag__run_send(run, (ag_run_event){.kind = AG_RUN_WORKING, .name = run->activity});
    return run->wants_to_stop;
}

static int between_kernels(void *run, double fraction) {
    (void)fraction;
    return ag__run_should_stop(run);
}

ag_status ag__run_agree(const ag_run *run, ag_status own) {
    if (own == AG_OK || !run->exchange) return ag_exchange_agree(run->exchange, own);
    char message[AG__MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", ag_last_error());
    ag_exchange_agree(run->exchange, own);
    return AG__FAIL(own, "%s", message);
}

/* ---- Options ---- */

/* A caller's options, with the structs that they point to copied. */
typedef struct given {
    ag_run_options     run;
    ag_trainer_options trainer;
    ag_dataset_options data;
} given;

static ag_status check_options(const given *options) {
    const ag_run_options *o = &options->run;
    if ((o->n_data && !o->data) || (o->n_inputs && !o->inputs))
        return AG__FAIL(AG_ERR_INVALID, "ag_run_create: a list of paths is NULL");
    if (o->dataset && (o->n_data || o->val_fraction != 0))
        return AG__FAIL(AG_ERR_INVALID,
                        "a run with an open data set takes no data paths and no val_fraction");
    if (!o->dataset && !o->n_data && (!o->dry_run || o->epochs > 0))
        return AG__FAIL(AG_ERR_INVALID, "no data was given");
    if (o->dataset && options->trainer.seq && options->trainer.seq != o->dataset->seq)
        return AG__FAIL(AG_ERR_INVALID, "the trainer's seq is %zu, but the data set's is %zu",
                        options->trainer.seq, o->dataset->seq);
    if (o->val_fraction != AG_ZERO && !(o->val_fraction >= 0 && o->val_fraction < 1))
        return AG__FAIL(AG_ERR_INVALID, "--val-fraction must be at least 0 and below 1");
    if (o->epochs != AG_ZERO && !(o->epochs >= 0 && isfinite(o->epochs)))
        return AG__FAIL(AG_ERR_INVALID, "--epochs must be finite and not negative");
    if (o->epochs != 0 && options->trainer.steps)
        return AG__FAIL(AG_ERR_INVALID, "give --steps or --epochs, not both");
    if (!(o->seconds >= 0 && isfinite(o->seconds)))
        return AG__FAIL(AG_ERR_INVALID, "--time must be finite and not negative");
    if (o->keep < AG_ZERO) return AG__FAIL(AG_ERR_INVALID, "--keep must not be negative");
    if (o->sample_tokens < AG_ZERO || o->sample_tokens > MAX_SAMPLE_TOKENS)
        return AG__FAIL(AG_ERR_INVALID, "--sample-tokens must be from 0 to %d", MAX_SAMPLE_TOKENS);
    if (options->trainer.seq > MAX_SEQ || options->trainer.batch > MAX_BATCH || o->accum > MAX_BATCH ||
        options->trainer.steps > AG__RUN_MAX_STEPS)
        return AG__FAIL(AG_ERR_INVALID,
                        "the limits are %d for --seq, %d for --batch and --accum, and %d steps", MAX_SEQ,
                        MAX_BATCH, AG__RUN_MAX_STEPS);
    return AG_OK;
}

static size_t count_or(int64_t value, size_t fallback) {
    return value == 0 ? fallback : value == AG_ZERO ? 0 : (size_t)value;
}

static size_t default_seq(const ag_model *model) {
    size_t limit = ag_model_max_positions(model);
    return limit ? ag__min(limit, 256) : 256;
}

static ag_status keep_string(ag_run *run, const char *text, const char **kept) {
    *kept = text ? ag__arena_string(&run->strings, text, strlen(text)) : NULL;
    return *kept || !text ? AG_OK : AG__NO_MEMORY();
}

static ag_status resolve_settings(ag_run *run, const given *options) {
    const ag_run_options *o        = &options->run;
    ag__run_settings     *settings = &run->settings;
    ag_trainer_options   *trainer  = &settings->trainer;
    size_t                batch    = ag__max(options->trainer.batch, 1);

    static const char *const presets[] = {"finetune", NULL};
    int                      preset    = -1;
    AG__TRY(ag__options_choice("preset", o->preset, presets, &preset));
    if (preset == 0 && !o->dataset && !o->n_data)
        return AG__FAIL(AG_ERR_INVALID, "the finetune preset needs data");
    settings->compares = run->folder.writes_card = preset == 0;
    settings->eval_every                         = o->eval_every;
    settings->accum                              = ag__max(o->accum, 1);

    *trainer               = options->trainer;
    trainer->size          = sizeof *trainer;
    trainer->batch         = ag__ceil_div(batch, run->n_ranks);
    trainer->progress      = between_kernels;
    trainer->progress_user = run;
    if (!trainer->seq) trainer->seq = o->dataset ? o->dataset->seq : default_seq(run->model);
    if (!trainer->steps && o->epochs == 0) trainer->steps = o->seconds > 0 ? AG__RUN_MAX_STEPS : 1000;
    if (!trainer->warmup) trainer->warmup = AG__RUN_DEFAULT_WARMUP;

    settings->step_windows   = batch * settings->accum;
    settings->save_every     = o->save_every;
    settings->keep           = count_or(o->keep, 3);
    settings->val_windows    = o->val_windows;
    settings->sample_tokens  = count_or(o->sample_tokens, 100);
    settings->seed           = run->model->seed;
    settings->val_fraction   = o->dataset ? NAN : o->val_fraction == 0 ? 0.1 : fmax(o->val_fraction, 0);
    settings->budget_seconds = o->seconds;
    settings->resume         = o->resume != 0;
    settings->dry_run        = o->dry_run != 0;
    settings->fits_warmup    = o->seconds > 0 && !options->trainer.warmup;
    AG__TRY(keep_string(run, o->sample_prompt, &settings->sample_prompt));
    AG__TRY(keep_string(run, o->trace, &settings->trace));
    return keep_string(run, o->command, &settings->command);
}

static ag_status set_schedule(ag_run *run, const ag_run_options *options) {
    ag__run_settings *settings = &run->settings;
    double            epochs = settings->compares ? ag__preset_choose_epochs(run, options) : options->epochs;
    if (epochs > 0) {
        double windows = ceil(epochs * (double)run->data.n_train_windows * (1 - 0x1p-50));
        double steps   = ceil(windows / (double)settings->step_windows);
        if (steps > AG__RUN_MAX_STEPS)
            return AG__FAIL(AG_ERR_INVALID, "--epochs %s comes to more than %d steps",
                            ag__number_text(epochs).text, AG__RUN_MAX_STEPS);
        settings->trainer.steps = (size_t)steps;
    }
    run->state.steps  = settings->trainer.steps;
    run->state.warmup = count_or(settings->trainer.warmup, 0);
    if (settings->compares) AG__TRY(ag__preset_choose_recipe(run, options, epochs));
    run->state.next_validation = ag__run_first_validation(run);
    return AG_OK;
}

/* ---- The folder ---- */

static ag_status check_outputs(ag_run *run, const given *options) {
    const ag_run_options *o   = &options->run;
    const char           *out = run->folder.path, *trace = o->trace, *tokenizer = o->tokenizer;
    const ag__inputs      groups[] = {
             {o->data, o->n_data, true},
             {options->data.val_paths, options->data.n_val_paths, true},
             {o->inputs, o->n_inputs, false},
             {(const char *[]){run->model->folder, run->model->adapter.folder}, 2, false}};
    for (size_t i = 0; i < AG__COUNT(groups); i++)
        AG__TRY(ag__check_run_outputs(out, trace, groups[i]));
    /* A tokenizer may lie in the run's folder, since its files are saved as they are. */
    run->settings.tokenizer_is_in_out =
        tokenizer && (ag__is_same_file(tokenizer, out) ||
                      ag__is_same_file(tokenizer, ag__run_path(&run->folder, "tokenizer.json").text));
    return ag__check_run_outputs(out, trace,
                                 (ag__inputs){&tokenizer, !run->settings.tokenizer_is_in_out, false});
}

/* Before the data is read, so that a refusal comes at once. */
static ag_status open_folder(ag_run *run, const given *options, ag__run_origin *origin) {
    run->folder.resumes = run->settings.resume;
    run->folder.log     = &run->log;
    AG__TRY(ag__run_folder_name(&run->folder, options->run.out));
    if (run->rank) return AG_OK;
    if (!run->settings.dry_run) AG__TRY(ag__run_folder_inspect(&run->folder));
    AG__TRY(check_outputs(run, options));
    if (!run->settings.dry_run) AG__TRY(ag__run_folder_claim(&run->folder));
    return ag__run_find_origin(run, origin);
}

/* ---- Creating ---- */

/* A folder with no run in it must not hold a model's files. The data decides what some of ours will hold. */
static ag_status check_model_files(const ag_run *run, const ag__run_origin *origin) {
    bool has_own_files = origin->has_checkpoint || ag__run_folder_has_weights(&run->folder);
    return run->rank || run->settings.dry_run || has_own_files ? AG_OK : ag__run_check_model_files(run);
}

static ag_status open_run(ag_run *run, const given *options, ag__run_origin *origin) {
    AG__TRY(check_options(options));
    AG__TRY(resolve_settings(run, options));
    AG__TRY(open_folder(run, options, origin));
    AG__TRY(ag__run_open_tokenizer(run, &options->run));
    return check_model_files(run, origin);
}

/* Version 0.1.0 kept the head tied whatever the folder held. A prepared model may be in use, so it is left
 * as it is, and the checkpoint is refused. */
static ag_status restore_tied_head(ag_run *run, const ag__run_origin *origin) {
    if (!origin->ignores_stored_head || !run->model->was_untied || run->model->is_prepared) return AG_OK;
    ag__notice(&run->log, "this run began with the head tied to the embedding, so it stays tied; a new run "
                          "would use the stored lm_head.weight");
    return ag__model_tie_head(run->model);
}

static ag_status plan_run(ag_run *run, const given *options, const ag__run_origin *origin) {
    AG__TRY(restore_tied_head(run, origin));
    AG__TRY(ag__run_open_data(run, &options->run, origin));
    AG__TRY(check_model_files(run, origin));
    AG__TRY(ag__dpo_choose(run, &options->run));
    AG__TRY(set_schedule(run, &options->run));
    AG__TRY(ag__run_make_plan(run));
    return run->settings.compares ? ag__preset_fit_memory(run) : AG_OK;
}

/* A dry run is told of each shortage, and goes on. */
static ag_status admit(ag_run *run, ag_status check) {
    if (check == AG_OK || !run->settings.dry_run) return check;
    ag__notice(&run->log, "%s", ag_last_error());
    run->plan.fits = false;
    return AG_OK;
}

static ag_status check_machine(ag_run *run, const ag__run_origin *origin) {
    run->plan.fits = true;
    AG__TRY(admit(run, ag__run_check_memory(run)));
    return run->rank ? AG_OK : admit(run, ag__run_check_disk(run, origin));
}

static ag_status set_up(ag_run *run, given *options) {
    ag__run_origin origin = {0};
    AG__TRY(ag__run_agree(run, open_run(run, options, &origin)));
    if (run->exchange) AG__TRY(run->exchange->broadcast(run->exchange->user, &origin, sizeof origin, 0));
    AG__TRY(ag__run_agree(run, plan_run(run, options, &origin)));
    AG__TRY(ag__run_compare_ranks(run));
    return ag__run_agree(run, check_machine(run, &origin));
}

static ag_status read_options(const ag_run_options *caller, given *options) {
    AG__TRY(ag__options_read(caller, &options->run, sizeof options->run, "ag_run_options"));
    AG__TRY(ag__options_read(options->run.trainer, &options->trainer, sizeof options->trainer,
                             "ag_trainer_options"));
    AG__TRY(ag__options_read(options->run.data_options, &options->data, sizeof options->data,
                             "ag_dataset_options"));
    options->run.data_options = &options->data;
    options->run.trainer      = &options->trainer;
    return AG_OK;
}

static ag_status join_ranks(ag_run *run, const ag_exchange *exchange) {
    run->n_ranks = 1;
    if (exchange) {
        AG__TRY(ag__exchange_read(exchange, &run->own_exchange));
        run->own_exchange.size = sizeof run->own_exchange;
        run->exchange          = &run->own_exchange;
        run->rank              = run->exchange->rank;
        run->n_ranks           = run->exchange->n_ranks;
    }
    if (run->rank == 0) run->log = run->model->device->log;
    return ag_exchange_compare(run->exchange, "anegrad's version", ag_version());
}

ag_status ag_run_create(ag_model *model, const ag_run_options *caller, ag_run **out) {
    if (out) *out = NULL;
    if (!model || !out) return AG__FAIL(AG_ERR_INVALID, "ag_run_create: the model or the result is NULL");
    given options;
    AG__TRY(read_options(caller, &options));
    ag_run *run = calloc(1, sizeof *run);
    if (!run) return AG__NO_MEMORY();
    run->model               = model;
    run->on_event            = options.run.on_event;
    run->on_event_user       = options.run.on_event_user;
    run->folder.lock         = -1;
    run->metrics.descriptor  = -1;
    run->speed.started_at    = ag__awake_seconds();
    run->val_loss            = NAN;
    run->preference_accuracy = NAN;
    run->state =
        (ag__run_state){.loss = NAN, .best_loss = NAN, .smooth_loss = NAN, .lowest_smooth_loss = NAN};
    ag_status status = join_ranks(run, options.run.exchange);
    if (status == AG_OK) status = set_up(run, &options);
    if (status == AG_OK)
        *out = run;
    else
        ag_run_destroy(run);
    return status;
}

void ag_run_destroy(ag_run *run) {
    if (!run) return;
    ag__metrics_close(&run->metrics);
    ag__run_folder_close(&run->folder);
    ag_trainer_destroy(run->trainer);
    ag_dataset_destroy(run->own_dataset);
    ag_tokenizer_destroy(run->own_tokenizer);
    ag__arena_free(&run->strings);
    free(run->targets);
    free(run->tokens);
    free(run);
}
