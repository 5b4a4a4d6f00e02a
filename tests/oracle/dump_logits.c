/* Feeds tokens to a decoder and writes its logits to standard output as raw floats, for the oracles.
 * The first N_AT_ONCE go in together and give one row; each later token gives one more. */
#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

enum { FIRST_TOKEN = 5, MOST_TOKENS = 1024 };

static ag_status dump(ag_model *model, const int32_t *tokens, size_t n_tokens, size_t n_at_once) {
    ag_decoder *decoder = NULL;
    ag_status   status  = ag_decoder_create(model, n_tokens, &decoder);
    for (size_t at = 0, n = n_at_once; at < n_tokens && status == AG_OK; at += n, n = 1) {
        const float *logits;
        status = ag_decoder_feed(decoder, tokens + at, n, &logits);
        if (status == AG_OK) fwrite(logits, sizeof *logits, ag_model_vocab_size(model), stdout);
    }
    ag_decoder_destroy(decoder);
    return status;
}

int main(int argc, char **argv) {
    if (argc <= FIRST_TOKEN || argc > FIRST_TOKEN + MOST_TOKENS) {
        fputs("usage: dump_logits PRECISION MODEL ADAPTER|\"\" N_AT_ONCE TOKEN...\n", stderr);
        return 2;
    }
    int32_t tokens[MOST_TOKENS];
    for (int i = FIRST_TOKEN; i < argc; i++)
        tokens[i - FIRST_TOKEN] = (int32_t)strtol(argv[i], NULL, 10);

    const ag_device_options device_options = {sizeof device_options, "cpu", .precision = argv[1]};
    const ag_model_options  model_options  = {sizeof model_options, .adapter = *argv[3] ? argv[3] : NULL};
    ag_device              *device         = NULL;
    ag_model               *model          = NULL;
    ag_status               status         = ag_device_create(&device_options, &device);
    if (status == AG_OK) status = ag_model_load(device, argv[2], &model_options, &model);
    if (status == AG_OK)
        status = dump(model, tokens, (size_t)(argc - FIRST_TOKEN), strtoul(argv[4], NULL, 10));
    if (status != AG_OK) fprintf(stderr, "%s\n", ag_last_error());
    ag_model_destroy(model);
    ag_device_destroy(device);
    return status != AG_OK;
}
