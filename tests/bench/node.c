/* Times whole steps with the built-in feed-forward node and with the example's GeGLU, in turn, so that both
 * meet the same noise. Prints one JSON object of medians.
 * usage: bench_node CONFIG BATCH SEQ STEPS PRECISION */
#include <anegrad/kernel.h>

#include "bench/bench.h"
#include "model/model.h"

extern const ag_node_type geglu_node;

static ag_model *model_with(ag_device *device, const char *path, const char *type) {
    ag_model    *stock = bench_model(device, path, NULL);
    ag_registry *registry;
    ag_graph    *graph;
    bench_check(ag_registry_create(&registry));
    bench_check(ag_registry_add(registry, &geglu_node));
    bench_check(ag_graph_create(&graph));
    for (int64_t layer = 0; layer < (int64_t)stock->config.n_layers; layer++) {
        bench_check(ag_graph_add(graph, layer, "attention"));
        bench_check(ag_graph_add(graph, layer, type));
    }
    ag_model_options options = {.size = sizeof options, .registry = registry, .graph = graph};
    ag_model        *model   = bench_model(device, path, &options);
    ag_graph_destroy(graph);
    ag_registry_destroy(registry);
    ag_model_destroy(stock);
    return model;
}

/* In the node's own two kernels, since the trainer was made. */
static double kernel_seconds(const ag_trainer *trainer) {
    ag_timing timing  = AG_INIT(ag_timing);
    double    seconds = 0;
    for (size_t i = 0; ag_trainer_timing(trainer, i, &timing); i++)
        if (strstr(timing.name, "FFN") || strstr(timing.name, "geglu")) seconds += timing.seconds;
    return seconds;
}

int main(int argc, char **argv) {
    static const char *const types[] = {"ffn", "geglu"};
    if (argc != 6) return 2;
    size_t batch = bench_number(argv[2]), seq = bench_number(argv[3]), n_steps = bench_number(argv[4]);
    ag_device_options  device_options = {.size = sizeof device_options, .name = "cpu", .precision = argv[5]};
    ag_trainer_options options        = {.size = sizeof options, .batch = batch, .seq = seq};
    ag_device         *device;
    ag_model          *models[2];
    ag_trainer        *trainers[2];
    bench_check(ag_device_create(&device_options, &device));
    for (size_t i = 0; i < 2; i++) {
        models[i] = model_with(device, argv[1], types[i]);
        bench_check(ag_trainer_create(models[i], &options, &trainers[i]));
    }

    int32_t *tokens  = bench_tokens(models[0], batch * seq + 1);
    double  *seconds = calloc(4 * n_steps, sizeof *seconds); /* [steps, kernels][type][step] */
    for (size_t turn = 0; turn < 2 * n_steps; turn++) {
        size_t         i = turn % 2, at = i * n_steps + turn / 2;
        ag_step_result result = AG_INIT(ag_step_result);
        double         before = kernel_seconds(trainers[i]);
        bench_check(ag_trainer_step(trainers[i], batch, tokens, tokens + 1, &result));
        seconds[at]               = result.seconds;
        seconds[2 * n_steps + at] = kernel_seconds(trainers[i]) - before;
    }
    for (size_t i = 0; i < 2; i++) {
        printf("%s\"%s\": {\"ms_per_step\": %.2f, \"ms_in_its_kernels\": %.2f}", i ? ", " : "{", types[i],
               1e3 * bench_median(seconds + i * n_steps, n_steps),
               1e3 * bench_median(seconds + (2 + i) * n_steps, n_steps));
        ag_trainer_destroy(trainers[i]);
        ag_model_destroy(models[i]);
    }
    puts("}");
    free(seconds);
    free(tokens);
    ag_device_destroy(device);
    return 0;
}
