/* `anegrad train`: the flags, the signals and the terminal around an ag_run.
 *
 * A function that returns an int returns an exit status, and has printed its message if that is not 0. */
#ifndef CLI_TRAIN_COMMAND_H
#define CLI_TRAIN_COMMAND_H

#include "../data_flags.h"

#include <limits.h>

/* `run` points into the other fields. */
typedef struct train_options {
    cli_model_source   source;
    cli_data_flags     data;
    ag_device_options  device;
    ag_model_options   model;
    ag_trainer_options trainer;
    ag_dataset_options reading;
    ag_run_options     run;
    bool               json;
} train_options;

/* ---- options.c ---- */

/* False when the command should return *exit_status at once. */
bool train_parse_options(const cli_call *call, train_options *options, int *exit_status);
/* Reads a span such as "90s", "8h" or "1h30m". Each number needs its unit: s, m, h or d. */
bool train_parse_duration(const char *text, double *seconds);
bool train_reads_standard_input(const train_options *options);

/* ---- results.c: all that goes to stdout. ---- */

const char *train_product(const train_options *options); /* "adapter" or "model" */
void        train_print_plan(const train_options *options, const ag_device *device, const ag_run_info *info);
void        train_print_result(const train_options *options, const ag_device *device, const ag_run *run,
                               const ag_run_info *info);

/* ---- view.c: the progress on stderr. ---- */

/* Zeroed shows nothing yet. */
typedef struct train_view {
    bool   is_silent; /* on all ranks but 0 */
    bool   is_live, has_unicode, has_colour;
    double opened_at, shown_at;
    size_t first_step, shown_step;
    char   activity[32]; /* such as "validating"; empty while training */
} train_view;

void train_open_view(train_view *view, const ag_device *device, const ag_run *run);
void train_show_event(train_view *view, const ag_run_event *event);
void train_close_view(train_view *view, const ag_run *run); /* leaves the last picture on the screen */
void train_say(const train_view *view, const char *format, ...) CLI_PRINTF(2);
void train_log(void *view, const char *message); /* an ag_log_fn */

/* ---- ranks.c: under mpirun, several copies of the command are one run. ---- */

/* *exchange is NULL for a process that is alone. */
int train_open_ranks(const ag_exchange **exchange);
/* Takes this rank's outcome of a part of the set-up, and fails if any rank's did. */
int train_start_together(const ag_exchange *exchange, int exit_status);

/* These two are in ranks_mpi.c or ranks_absent.c. */
int train_connect(size_t n_launched, const ag_exchange **exchange);
int train_disconnect(int exit_status);

/* ---- process.c: signals, sleep and restarts. ---- */

double train_now(void); /* seconds from an arbitrary start */
/* A signal ends the process at once, until train_defer_signals makes it a request to stop. */
void train_catch_signals(void);
void train_defer_signals(void);
bool train_is_interrupted(void);
void train_hold_off_sleep(bool hold);

/* The command line as a shell takes it, to be freed with free(). NULL when memory runs out. */
char *train_command_line(char *const *arguments);
/* `out` is the run's folder. */
void train_print_resume_command(const cli_call *call, const train_options *options, const char *out);
/* Replaces the process by the same command with --resume. Returns only if that fails. */
int train_restart(const cli_call *call, const train_options *options, const char *out);

#endif
