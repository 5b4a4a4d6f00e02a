/* Times whole training steps on random tokens, and prints one JSON object with their breakdown.
 * usage: bench_step CONFIG_OR_FOLDER BATCH SEQ STEPS PRECISION [LORA_RANK [THREADS]] */
#include "bench/bench.h"

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    size_t batch = bench_number(argv[2]), seq = bench_number(argv[3]), n_steps = bench_number(argv[4]);
    ag_device_options device_options = {.size = sizeof device_options, .name = "cpu", .precision = argv[5]};
    device_options.threads           = argc > 7 ? bench_number(argv[7]) : 0;
    ag_model_options   model_options = {.size      = sizeof model_options,
                                        .lora_rank = argc > 6 ? bench_number(argv[6]) : 0};
    ag_trainer_options options       = {.size = sizeof options, .batch = batch, .seq = seq};
    ag_device         *device;
    ag_trainer        *trainer;
    bench_check(ag_device_create(&device_options, &device));
    ag_model *model = bench_model(device, argv[1], &model_options);
    bench_check(ag_trainer_create(model, &options, &trainer));

    enum { MAX_TASKS = 64 };
    int32_t       *tokens  = bench_tokens(model, batch * seq + 1);
    double        *seconds = calloc(n_steps * (MAX_TASKS + 1), sizeof *seconds), before[MAX_TASKS] = {0};
    ag_step_result result = AG_INIT(ag_step_result);
    ag_timing      timing = AG_INIT(ag_timing);
    for (size_t step = 0; step < n_steps; step++) {
        bench_check(ag_trainer_step(trainer, batch, tokens, tokens + 1, &result));
        seconds[step] = result.seconds;
        for (size_t i = 0; i < MAX_TASKS && ag_trainer_timing(trainer, i, &timing); i++) {
            seconds[(i + 1) * n_steps + step] = timing.seconds - before[i];
            before[i]                         = timing.seconds;
        }
    }
    printf("{\"ms_per_step\": %.2f, \"flops\": %.4g, \"ms\": {", 1e3 * bench_median(seconds, n_steps),
           result.flops);
    for (size_t i = 0; i < MAX_TASKS && ag_trainer_timing(trainer, i, &timing); i++)
        printf("%s\"%s\": %.2f", i ? ", " : "", timing.name,
               1e3 * bench_median(seconds + (i + 1) * n_steps, n_steps));
    printf("}}\n");
    free(seconds);
    free(tokens);
    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return 0;
}
