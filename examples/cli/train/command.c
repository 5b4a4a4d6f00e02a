/* `anegrad train` and `finetune`: opens what the flags name, gives it to an ag_run, and reports how that
 * ended. */
#include "command.h"

#include <stdlib.h>
#include <string.h>

enum { RESTART = -1 }; /* beside the exit statuses */

#define TRY(call)                                      \
    do {                                               \
        int try_status = (call);                       \
        if (try_status != CLI_DONE) return try_status; \
    } while (0)

typedef struct command {
    const cli_call *call;
    train_options   options;
    train_view      view;
    ag_device      *device;
    ag_model       *model;
    ag_run         *run;
    bool            has_begun;
    char            out[PATH_MAX]; /* for a restart, which comes after the run is destroyed */
} command;

/* Until the run has begun there is nothing to save, so a signal ends the process at once. */
static int on_event(void *user, const ag_run_event *event) {
    command *c = user;
    if (event->kind == AG_RUN_BEGAN) {
        c->has_begun = true;
        train_hold_off_sleep(true);
        train_defer_signals();
        train_open_view(&c->view, c->device, event->run);
    }
    if (c->has_begun) train_show_event(&c->view, event);
    return train_is_interrupted();
}

static int open_model(command *c) {
    train_options *options   = &c->options;
    options->device.log      = train_log;
    options->device.log_user = &c->view;
    if (options->run.exchange && train_reads_standard_input(options))
        return cli_fail("ranks cannot share standard input: give each the data as a file");
    TRY(cli_open_device(c->call, &options->device, &c->device));
    return cli_open_model(c->call, c->device, &options->source, &options->model, &c->model);
}

static int create_run(command *c) {
    const cli_model_source *source                        = &c->options.source;
    const char             *inputs[1 + CLI_LIST_CAPACITY] = {source->config};
    memcpy(inputs + 1, source->plugins.items, source->plugins.count * sizeof *inputs);

    char          *line    = train_command_line(c->call->argv);
    ag_run_options options = c->options.run;
    options.inputs         = inputs;
    options.n_inputs       = 1 + source->plugins.count;
    options.command        = line;
    options.on_event       = on_event;
    options.on_event_user  = c;
    ag_status status       = ag_run_create(c->model, &options, &c->run);
    free(line);
    return cli_exit_status(status);
}

/* Says what is left of a run that did not finish, and how to go on. */
static int end_early(command *c, ag_status reason, const ag_run_info *info) {
    const train_options *options     = &c->options;
    int                  exit_status = reason == AG_ERR_CANCELLED ? CLI_INTERRUPTED : CLI_FAILED;
    if (reason == AG_ERR_DIVERGED || c->view.is_silent) return exit_status;
    if (reason == AG_ERR_RESTART && !options->run.exchange && !train_reads_standard_input(options)) {
        train_say(&c->view, "restarting at step %zu", info->step);
        snprintf(c->out, sizeof c->out, "%s", info->out);
        return RESTART;
    }
    if (reason != AG_ERR_CANCELLED) train_say(&c->view, "stopped at step %zu", info->step);
    if (!info->has_folder) return exit_status;
    if (info->model_step)
        train_say(&c->view, "the %s of step %zu is in %s", train_product(options), info->model_step,
                  info->out);
    if (info->checkpoint) train_say(&c->view, "the last checkpoint is %s", info->checkpoint);
    if (info->checkpoint || !info->model_step) train_print_resume_command(c->call, options, info->out);
    return exit_status;
}

static int train(command *c) {
    const ag_exchange **exchange = &c->options.run.exchange;
    TRY(train_open_ranks(exchange));
    c->view.is_silent = *exchange && (*exchange)->rank;
    TRY(train_start_together(*exchange, open_model(c)));
    TRY(create_run(c));

    ag_status status = c->options.run.dry_run ? AG_OK : ag_run_train(c->run);
    if (status != AG_OK && !c->has_begun) return cli_exit_status(status);
    if (c->has_begun) train_close_view(&c->view, c->run);
    if (status != AG_OK) train_say(&c->view, "%s", ag_last_error());

    ag_run_info info = AG_INIT(ag_run_info);
    ag_run_describe(c->run, &info);
    if (status != AG_OK) return end_early(c, status, &info);
    if (c->view.is_silent) return CLI_DONE;
    if (c->options.run.dry_run)
        train_print_plan(&c->options, c->device, &info);
    else
        train_print_result(&c->options, c->device, c->run, &info);
    return CLI_DONE;
}

/* `preset` is NULL for `train`. */
static int run_command(const cli_call *call, const char *preset) {
    command *c = calloc(1, sizeof *c);
    if (!c) return cli_fail("out of memory");
    c->call               = call;
    c->options.run.preset = preset;
    int status;
    if (train_parse_options(call, &c->options, &status)) {
        train_catch_signals();
        status = train(c);
        /* Before a restart too, so that the device gives back its programs and the run its lock. */
        train_hold_off_sleep(false);
        ag_run_destroy(c->run);
        ag_model_destroy(c->model);
        ag_device_destroy(c->device);
        status = status == RESTART ? train_restart(call, &c->options, c->out) : train_disconnect(status);
    }
    free(c);
    return status;
}

int cli_train(const cli_call *call) {
    return run_command(call, NULL);
}

int cli_finetune(const cli_call *call) {
    return run_command(call, "finetune");
}
