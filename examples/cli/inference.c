#include "inference.h"

#include <signal.h>

static volatile sig_atomic_t is_interrupted;

int cli_inference_open(const cli_call *call, cli_inference *inference) {
    int exit_status = cli_open_device(call, &inference->device_options, &inference->device);
    if (exit_status == CLI_DONE)
        exit_status = cli_open_model(call, inference->device, &inference->source, NULL, &inference->model);
    if (exit_status != CLI_DONE) return exit_status;
    return cli_exit_status(ag_tokenizer_load(inference->source.folder, &inference->tokenizer));
}

void cli_inference_close(cli_inference *inference) {
    ag_generator_destroy(inference->generator);
    ag_tokenizer_destroy(inference->tokenizer);
    ag_model_destroy(inference->model);
    ag_device_destroy(inference->device);
}

static int on_text(void *stream, const char *text, size_t length) {
    if (stream) cli_write(stream, text, length);
    if (stream && (fflush(stream) != 0 || ferror(stream))) return 1;
    return is_interrupted;
}

int cli_inference_add_generator(cli_inference *inference, ag_generator_options options, bool is_silent) {
    if (options.top_p == 0) options.top_k = 1; /* the smallest nucleus; to the library, 0 is no limit */
    options.on_text      = on_text;
    options.on_text_user = is_silent ? NULL : stdout;
    return cli_exit_status(
        ag_generator_create(inference->model, inference->tokenizer, &options, &inference->generator));
}

static void on_interrupt(int signal_number) {
    (void)signal_number;
    is_interrupted = 1;
}

int cli_inference_generate(cli_inference *inference, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result) {
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = (int)(SA_RESTART | SA_RESETHAND)},
                     before;
    is_interrupted = 0;
    sigaction(SIGINT, &action, &before);
    ag_status status = ag_generator_run(inference->generator, prompt, n_prompt, result);
    sigaction(SIGINT, &before, NULL);
    return status == AG_OK && is_interrupted ? CLI_INTERRUPTED : cli_exit_status(status);
}
