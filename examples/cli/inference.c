#include "inference.h"

#include "guard.h"

int cli_inference_open(const cli_call *call, cli_inference *inference) {
    inference->device_options.workload = "decode";
    int exit_status                    = cli_find_base(&inference->source);
    if (exit_status == CLI_DONE)
        exit_status = cli_open_device(call, &inference->device_options, &inference->device);
    if (exit_status == CLI_DONE)
        exit_status = cli_open_model(call, inference->device, &inference->source, NULL, &inference->model);
    if (exit_status != CLI_DONE) return exit_status;
    return cli_exit_status(ag_tokenizer_load_for_adapter(inference->source.folder, inference->source.adapter,
                                                         &inference->tokenizer));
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
    return cli_should_stop(NULL);
}

/* To the library, 0 means a field's default. */
ag_generator_options cli_inference_sampling(const cli_inference *inference) {
    ag_generator_options options = inference->sampling;
    options.size                 = sizeof options;
    if (inference->has_top_p && options.top_p == 0) options.top_k = 1;
    if (inference->has_min_p && options.min_p == 0) options.min_p = -1;
    options.should_stop = cli_should_stop;
    return options;
}

int cli_inference_add_generator(cli_inference *inference, bool is_silent) {
    ag_generator_options options = cli_inference_sampling(inference);
    options.on_text              = on_text;
    options.on_text_user         = is_silent ? NULL : stdout;
    return cli_exit_status(
        ag_generator_create(inference->model, inference->tokenizer, &options, &inference->generator));
}

int cli_inference_generate(cli_inference *inference, const int32_t *prompt, size_t n_prompt,
                           ag_generation *result) {
    struct sigaction before;
    *result = (ag_generation)AG_INIT(ag_generation);
    cli_catch_stop(SIGINT, &before);
    ag_status status = ag_generator_run(inference->generator, prompt, n_prompt, result);
    sigaction(SIGINT, &before, NULL);
    size_t most = ag_model_max_positions(inference->model);
    if (status == AG_OK && most && n_prompt + result->n_ids > most)
        cli_fail("the text ends here, since this model has only %zu positions", most);
    bool has_failed = status != AG_OK && status != AG_ERR_CANCELLED;
    return cli_should_stop(NULL) && !has_failed ? CLI_INTERRUPTED : cli_exit_status(status);
}
