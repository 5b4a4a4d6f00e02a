/* What the commands share. Progress and errors go to stderr, results to stdout. */
#ifndef CLI_H
#define CLI_H

#include <anegrad/anegrad.h>

#include <stdbool.h>
#include <stdio.h>

#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CLI_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Exit statuses. */
enum { CLI_DONE = 0, CLI_FAILED = 1, CLI_USAGE = 2, CLI_INTERRUPTED = 130 };

typedef struct cli_call {
    const char *name, *summary; /* of the command */
    char      **arguments;      /* those after its name, NULL-terminated */
    char      **argv;           /* the whole command line, as main got it */
} cli_call;

/* Each command is one function in one file, and returns its exit status. */
#define CLI_COMMAND(name, function, summary) int function(const cli_call *call);
#include "commands.def"
#undef CLI_COMMAND

/* ---- Messages. Each is one line on stderr. ---- */

int  cli_fail(const char *format, ...) CLI_PRINTF(1);                              /* returns CLI_FAILED */
int  cli_usage_error(const cli_call *call, const char *format, ...) CLI_PRINTF(2); /* returns CLI_USAGE */
int  cli_exit_status(ag_status status);        /* prints ag_last_error() unless it is AG_OK */
void cli_log(void *user, const char *message); /* an ag_log_fn */
void cli_divert_messages(ag_log_fn to);        /* errors go there, with a NULL user; NULL prints them again */

/* For output that holds users' text. On stderr or a terminal, control codes other than line ends and tabs
 * are escaped. Piped results stay exact. */
void cli_write(FILE *stream, const char *text, size_t length);
void cli_print(FILE *stream, const char *format, ...) CLI_PRINTF(2);

/* As ag_format_figure. The text lasts to the end of the enclosing block. */
#define CLI_FIGURE(value, unit) ag_format_figure((double)(value), unit, (char[40]){0}, 40)
#define CLI_MIB 1048576.0

/* Finds what a misspelt word was meant to be: set `word`, offer each candidate, then read `best`. */
typedef struct cli_suggestion {
    const char *word;
    const char *best; /* NULL if none is close */
    size_t      distance;
} cli_suggestion;

void cli_suggest(cli_suggestion *suggestion, const char *candidate);

/* ---- Flags ----
 *
 *     size_t         seq     = 256;
 *     const cli_flag flags[] = {
 *         {"--data", "PATH", "text to score", .text = &data, .required = true},
 *         {"--seq", "N", "tokens in a sequence. Default: 256.", .size = &seq, .min = 1},
 *         CLI_DEVICE_FLAGS(&device),
 *         CLI_JSON_FLAG(&json),
 *     };
 *     int exit_status;
 *     if (!cli_parse(call, flags, CLI_COUNT(flags), &exit_status)) return exit_status;
 */

enum { CLI_LIST_CAPACITY = 4096 };

typedef struct cli_list {
    const char *items[CLI_LIST_CAPACITY];
    size_t      count;
} cli_list;

typedef struct cli_flag {
    const char *name;  /* "--seq"; NULL for an argument that stands alone */
    const char *value; /* its value in the help, such as "N"; NULL for a switch. "a|b|c" lists the choices */
    const char *help;  /* a default reads "Default: 100." */

    /* Exactly one of these gets the value, and is left alone if the flag is absent. */
    bool        *on;
    const char **text;
    cli_list    *list; /* the flag may be repeated, and takes all values up to the next flag */
    size_t      *size;
    uint64_t    *seed;
    double      *number;

    double min, max; /* of a size or number, inclusive; a max of 0 is no limit */
    bool   required;
    bool  *given; /* if not NULL, set when the flag is present */
} cli_flag;

/* False when the command should return *exit_status at once: after --help, or a usage error. */
bool cli_parse(const cli_call *call, const cli_flag *flags, size_t n_flags, int *exit_status);

/* clang-format off */
#define CLI_JSON_FLAG(json) {"--json", NULL, "Print the result as one JSON object.", .on = (json)}

/* Fills an ag_device_options. */
#define CLI_DEVICE_FLAGS(options)                                                                           \
    {"--device", "auto|ane|cpu", "Where the kernels run. Default: auto.", .text = &(options)->name},        \
    {"--precision", "auto|fp32|bf16|fp16", "On the CPU, fp16 emulates the ANE's arithmetic. Default: auto.", \
     .text = &(options)->precision},                                                                        \
    {"--threads", "N", "CPU threads. Default: one for each core.", .size = &(options)->threads, .max = 1024}, \
    {"--isa", "NAME", "Instruction set, such as avx2, neon or portable. Default: the best here.",            \
     .text = &(options)->isa},                                                                              \
    {"--dw", "auto|cblas|device", "Where weight gradients are computed. Default: auto.",                   \
     .text = &(options)->dw},                                                                               \
    {"--weights", "auto|inputs|baked|streamed", "In fp16, how weights reach kernels. Default: auto.",      \
     .text = &(options)->weights},                                                                          \
    {"--norm", "auto|host|fused", "Where a block's first RMSNorm runs. Default: auto.",                    \
     .text = &(options)->norm}

/* These fill a cli_model_source. */
#define CLI_MODEL_FLAGS(source)                                                                             \
    {"--model", "PATH", "A model's folder or GGUF file. Default: the adapter's base.", .text = &(source)->folder},                          \
    {"--adapter", "DIR", "A LoRA adapter from PEFT or mlx-lm, to load on top.", .text = &(source)->adapter}, \
    {"--quantize", "q8_0|q4_0|none", "Quantize the frozen weights on loading. Default: as --adapter was"    \
     " trained, or none.", .text = &(source)->quantize},                                                    \
    CLI_PLUGIN_FLAG(&(source)->plugins)
#define CLI_PLUGIN_FLAG(plugins)                                                                            \
    {"--plugin", "FILE", "A shared library that adds node types or model families. It can be repeated.",    \
     .list = (plugins)}
#define CLI_CONFIG_FLAG(source)                                                                            \
    {"--config", "FILE", "A config.json for a new model, or with --model,"                                 \
     " keys that replace the folder's.", .text = &(source)->config}
/* clang-format on */

/* ---- Devices and models. Both return an exit status, and have printed the message if it is not 0. ---- */

typedef struct cli_model_source {
    const char *config, *folder, *adapter, *quantize;
    cli_list    plugins;
    char        found_folder[4096];
} cli_model_source;

/* Where only an adapter was given, sets the folder to its base model. */
int cli_find_base(cli_model_source *source);

/* The options' `size` is filled in, and notices go to cli_log unless they name another function. */
int cli_open_device(const cli_call *call, const ag_device_options *options, ag_device **device);
/* *registry is NULL if there is no plug-in. The caller destroys it, whatever the status. */
int cli_load_plugins(const cli_list *plugins, ag_registry **registry);
/* The config or the folder must be set. `options` may be NULL; the source gives its adapter and plug-ins. */
int cli_open_model(const cli_call *call, ag_device *device, const cli_model_source *source,
                   const ag_model_options *options, ag_model **model);

/* ---- JSON output: one object on one line, written as it goes, so begin once nothing can fail. ----
 * Inside an array `key` is NULL. */

typedef struct cli_json {
    FILE *stream;
    bool  needs_comma;
} cli_json;

cli_json cli_json_begin(FILE *stream);
void     cli_json_end(cli_json *json);
void     cli_json_open(cli_json *json, const char *key, char bracket);   /* '{' or '[' */
void     cli_json_close(cli_json *json, char bracket);                   /* '}' or ']' */
void     cli_json_number(cli_json *json, const char *key, double value); /* null if it is not finite */
void     cli_json_size(cli_json *json, const char *key, uint64_t value);
void     cli_json_bool(cli_json *json, const char *key, bool value);
void     cli_json_string(cli_json *json, const char *key, const char *text); /* null for NULL */
/* Text may hold NULs. A byte that is not UTF-8 becomes U+FFFD. */
void cli_json_text(cli_json *json, const char *key, const char *text, size_t length);
void cli_json_ids(cli_json *json, const char *key, const int32_t *ids, size_t n_ids);

#endif
