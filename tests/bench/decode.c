/* Times decoding from an empty context, as llama-bench's "tg" does, and prints one JSON object.
 * usage: bench_decode CONFIG_OR_FOLDER TOKENS */
#include "bench/bench.h"

enum { N_RUNS = 4 }; /* the first warms up */

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    size_t      n_tokens = bench_number(argv[2]);
    ag_device  *device;
    ag_decoder *decoder;
    bench_check(
        ag_device_create(&(ag_device_options){.size = sizeof(ag_device_options), .name = "cpu"}, &device));
    ag_model *model  = bench_model(device, argv[1], NULL);
    int32_t  *tokens = bench_tokens(model, n_tokens);
    bench_check(ag_decoder_create(model, n_tokens, &decoder));

    double rates[N_RUNS];
    for (size_t run = 0; run < N_RUNS; run++) {
        double began = ag__now();
        ag_decoder_rewind(decoder, 0);
        for (size_t i = 0; i < n_tokens; i++)
            bench_check(ag_decoder_feed(decoder, &tokens[i], 1, NULL));
        rates[run] = (double)n_tokens / (ag__now() - began);
    }
    printf("{\"tokens_per_s\": %.1f}\n", bench_median(rates + 1, N_RUNS - 1));
    free(tokens);
    ag_decoder_destroy(decoder);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return 0;
}
