/* What eval, generate and chat share. */
#ifndef CLI_INFERENCE_H
#define CLI_INFERENCE_H

#include "cli.h"

/* The flags fill the fields before `device`. The others start as zero. */
typedef struct cli_inference {
    ag_device_options    device_options;
    cli_model_source     source;
    ag_generator_options sampling;
    bool                 has_top_p, has_min_p;

    ag_device    *device;
    ag_model     *model;
    ag_tokenizer *tokenizer;
    ag_generator *generator;
} cli_inference;

/* clang-format off */
#define CLI_INFERENCE_FLAGS(inference) \
    CLI_MODEL_FLAGS(&(inference)->source), CLI_DEVICE_FLAGS(&(inference)->device_options)

/* The defaults are text, for the help. */
#define CLI_SAMPLING_FLAGS(inference, default_max_tokens, default_temperature)                              \
    {"--max-tokens", "N", "The most new tokens. Default: " default_max_tokens ".",                          \
     .size = &(inference)->sampling.max_tokens, .min = 1},                                                  \
    {"--temperature", "T", "The temperature; 0 is greedy. Default: " default_temperature ".",               \
     .number = &(inference)->sampling.temperature},                                                         \
    {"--top-k", "N", "Sample among the N likeliest tokens. Default: all.",                                  \
     .size = &(inference)->sampling.top_k},                                                                 \
    {"--top-p", "P", "Sample among the likeliest tokens whose probabilities sum to P. Default: 1.",         \
     .number = &(inference)->sampling.top_p, .max = 1, .given = &(inference)->has_top_p},                   \
    {"--min-p", "P", "Drop tokens less likely than P times the likeliest. Default: the model's, or 0.",     \
     .number = &(inference)->sampling.min_p, .max = 1, .given = &(inference)->has_min_p},                   \
    {"--repetition-penalty", "R", "Above 1, discourages repeated tokens. Default: the model's, or 1.",      \
     .number = &(inference)->sampling.repetition_penalty, .min = 1e-3},                                     \
    {"--seed", "N", "The seed for sampling. Default: 0.", .seed = &(inference)->sampling.seed}
/* clang-format on */

/* Opens the device, the model and its tokenizer. Returns an exit status; close it whatever that is. */
int  cli_inference_open(const cli_call *call, cli_inference *inference);
void cli_inference_close(cli_inference *inference);

/* The sampling flags, as the library takes them. */
ag_generator_options cli_inference_sampling(const cli_inference *inference);
/* Adds the generator. Unless `is_silent`, its text goes to stdout as it comes. */
int cli_inference_add_generator(cli_inference *inference, bool is_silent);
/* Ctrl-C ends the text early. The exit status is then CLI_INTERRUPTED, and *result has the tokens so far. */
int cli_inference_generate(cli_inference *inference, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result);

#endif
