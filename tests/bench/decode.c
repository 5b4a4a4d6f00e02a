/* Times generation from an empty context, as llama-bench does, and prints one JSON object. "decode" feeds one
 * token of each sequence at a time, and "prefill" all of them at once. Each feed asks for its last logits.
 * usage: bench_decode MODEL decode|prefill TOKENS [SEQUENCES [RUNS]] */
#include "base/memory.h"
#include "bench/bench.h"
#include "cpu/cpu.h"
#include "device/device.h"

enum { MAX_RUNS = 15, MAX_SEQUENCES = 256, WARMING_FEEDS = 2 };

static double time_feeds(ag_decoder *decoder, ag_batch batch, size_t n_feeds) {
    const float *logits;
    for (size_t i = 0; i < batch.n_examples; i++)
        bench_check(ag_decoder_copy(decoder, i, i, 0));
    double began = ag__now();
    for (size_t i = 0; i < n_feeds; i++, batch.tokens += batch.n_examples * batch.lengths[0])
        bench_check(ag_decoder_feed_batch(decoder, &batch, &logits));
    return ag__now() - began;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    size_t n_tokens = bench_number(argv[3]), n_sequences = argc > 4 ? bench_number(argv[4]) : 1;
    size_t n_runs  = argc > 5 ? bench_number(argv[5]) : 3,
           n_feeds = strcmp(argv[2], "prefill") == 0 ? 1 : n_tokens;
    if (!n_tokens || !n_sequences || n_sequences > MAX_SEQUENCES || !n_runs || n_runs > MAX_RUNS) return 2;
    ag_device         *device;
    ag_decoder        *decoder;
    ag_decoder_options options = {.size = sizeof options, .capacity = n_tokens, .n_sequences = n_sequences};
    bench_check(
        ag_device_create(&(ag_device_options){.size = sizeof(ag_device_options), .name = "cpu"}, &device));
    ag_model *model  = bench_model(device, argv[1], NULL);
    int32_t  *tokens = bench_tokens(model, n_tokens * n_sequences);
    bench_check(ag_decoder_create_with(model, &options, &decoder));

    size_t lengths[MAX_SEQUENCES];
    for (size_t i = 0; i < n_sequences; i++)
        lengths[i] = n_tokens / n_feeds;
    ag_batch batch = {.size = sizeof batch, .n_examples = n_sequences, .lengths = lengths, .tokens = tokens};
    double   rates[MAX_RUNS];
    time_feeds(decoder, batch, ag__min(n_feeds, WARMING_FEEDS));
    for (size_t run = 0; run < n_runs; run++)
        rates[run] = (double)(n_tokens * n_sequences) / time_feeds(decoder, batch, n_feeds);
    printf("{\"tokens_per_s\": %.1f, \"threads\": %zu}\n", bench_median(rates, n_runs),
           device->host->n_threads);
    free(tokens);
    ag_decoder_destroy(decoder);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return 0;
}
