/* What eval, generate and chat share. */
#ifndef CLI_INFERENCE_H
#define CLI_INFERENCE_H

#include "cli.h"

/* The flags fill the first two fields; the others start as zero. */
typedef struct cli_inference {
    ag_device_options device_options;
    cli_model_source  source;
    ag_device        *device;
    ag_model         *model;
    ag_tokenizer     *tokenizer;
    ag_generator     *generator;
} cli_inference;

/* clang-format off */
#define CLI_INFERENCE_FLAGS(inference) \
    CLI_MODEL_FLAGS(&(inference)->source), CLI_DEVICE_FLAGS(&(inference)->device_options)

/* Fills an ag_generator_options. The defaults are text, for the help. */
#define CLI_SAMPLING_FLAGS(options, default_max_tokens, default_temperature)                                  \
    {"--max-tokens", "N", "the most new tokens (" default_max_tokens ")", .size = &(options)->max_tokens,     \
     .min = 1},                                                                                               \
    {"--temperature", "T", "0 is greedy (" default_temperature ")", .number = &(options)->temperature},       \
    {"--top-k", "N", "sample among the N likeliest tokens (all)", .size = &(options)->top_k},                 \
    {"--top-p", "P", "sample among the likeliest that sum to P (1)", .number = &(options)->top_p, .max = 1},  \
    {"--seed", "N", "for the sampling (0)", .seed = &(options)->seed}
/* clang-format on */

/* Opens the device, the model and its tokenizer. Returns an exit status; close it whatever that is. */
int  cli_inference_open(const cli_call *call, cli_inference *inference);
void cli_inference_close(cli_inference *inference);

/* Adds the generator. Unless `is_silent`, its text goes to stdout as it comes. */
int cli_inference_add_generator(cli_inference *inference, ag_generator_options options, bool is_silent);
/* Ctrl-C ends the text early, and then the exit status is CLI_INTERRUPTED with *result filled. */
int cli_inference_generate(cli_inference *inference, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result);

#endif
