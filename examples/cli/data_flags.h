/* The flags that say how data is read, for every command that opens a data set. */
#ifndef CLI_DATA_FLAGS_H
#define CLI_DATA_FLAGS_H

#include "cli.h"

/* Zeroed is no flag given. */
typedef struct cli_data_flags {
    cli_list    paths, val_paths, template_args;
    const char *split, *columns, *prompt_format;
} cli_data_flags;

/* clang-format off */
#define CLI_DATA_FLAGS(data, is_required)                                                                  \
    {"--data", "PATH", "Files and folders of text, rows (JSONL, JSON, CSV) or tokens; - is standard input.", \
     .list = &(data)->paths, .required = (is_required)},                                                   \
    {"--columns", "LIST", "Other names for a row's members, as in prompt=question,completion=answer.",     \
     .text = &(data)->columns},                                                                            \
    {"--prompt-format", "auto|chat|raw",                                                                   \
     "How prompt and completion rows are encoded. Default: as the model was tuned, or else raw"            \
     " (in finetune, chat).",                                                                              \
     .text = &(data)->prompt_format},                                                                      \
    {"--template-arg", "KEY=VALUE", "A variable for the chat template, such as enable_thinking=false.",    \
     .list = &(data)->template_args}

/* For a command that trains. */
#define CLI_VAL_DATA_FLAG(data)                                                                            \
    {"--val-data", "PATH", "Validation data. With it, nothing more is held out.", .list = &(data)->val_paths}

/* For a command that reads one split. */
#define CLI_SPLIT_FLAG(data, default_words)                                                                \
    {"--split", "train|validation|test", "Which split of a folder to read. Default: " default_words ".",   \
     .text = &(data)->split}
/* clang-format on */

/* The options borrow from `data`. */
static inline void cli_data_flags_apply(const cli_data_flags *data, ag_dataset_options *options) {
    options->val_paths       = data->val_paths.items;
    options->n_val_paths     = data->val_paths.count;
    options->split           = data->split;
    options->columns         = data->columns;
    options->prompt_format   = data->prompt_format;
    options->template_args   = data->template_args.items;
    options->n_template_args = data->template_args.count;
}

#endif
