/* Times whole training steps on random tokens, and prints one JSON object with their breakdown.
 * usage: bench_step [--simulate] CONFIG_OR_FOLDER BATCH SEQ STEPS PRECISION [LORA_RANK [THREADS]]
 *
 * With --simulate it prints an object for each of 1, 8, 16 and 32 simulated threads, or for 1 and THREADS:
 * see simulation.h. */
#include "bench/bench.h"
#include "bench/simulation.h"

#include "device/device.h"

typedef struct job {
    const char *source, *precision;
    size_t      batch, seq, n_steps, lora_rank, n_threads;
} job;

typedef struct run {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
    int32_t    *tokens;
} run;

static run open_run(const job *j, size_t n_threads) {
    ag_device_options device = {
        .size = sizeof device, .name = "cpu", .precision = j->precision, .threads = n_threads};
    ag_model_options   model   = {.size = sizeof model, .lora_rank = j->lora_rank};
    ag_trainer_options options = {.size = sizeof options, .batch = j->batch, .seq = j->seq};
    run                r;
    bench_check(ag_device_create(&device, &r.device));
    r.model = bench_model(r.device, j->source, &model);
    bench_check(ag_trainer_create(r.model, &options, &r.trainer));
    r.tokens = bench_tokens(r.model, j->batch * j->seq + 1);
    return r;
}

static void close_run(run *r) {
    free(r->tokens);
    ag_trainer_destroy(r->trainer);
    ag_model_destroy(r->model);
    ag_device_destroy(r->device);
}

static void measure(const job *j) {
    enum { MAX_TASKS = 64 };
    run            r       = open_run(j, j->n_threads);
    size_t         n_steps = j->n_steps;
    double        *seconds = calloc(n_steps * (MAX_TASKS + 1), sizeof *seconds), before[MAX_TASKS] = {0};
    ag_step_result result = AG_INIT(ag_step_result);
    ag_timing      timing = AG_INIT(ag_timing);
    for (size_t step = 0; step < n_steps; step++) {
        bench_check(ag_trainer_step(r.trainer, j->batch, r.tokens, r.tokens + 1, &result));
        seconds[step] = result.seconds;
        for (size_t i = 0; i < MAX_TASKS && ag_trainer_timing(r.trainer, i, &timing); i++) {
            seconds[(i + 1) * n_steps + step] = timing.seconds - before[i];
            before[i]                         = timing.seconds;
        }
    }
    printf("{\"ms_per_step\": %.2f, \"flops\": %.4g, \"ms\": {", 1e3 * bench_median(seconds, n_steps),
           result.flops);
    for (size_t i = 0; i < MAX_TASKS && ag_trainer_timing(r.trainer, i, &timing); i++)
        printf("%s\"%s\": %.2f", i ? ", " : "", timing.name,
               1e3 * bench_median(seconds + (i + 1) * n_steps, n_steps));
    printf("}}\n");
    free(seconds);
    close_run(&r);
}

/* Returns the seconds of a step. `alone` is those of one thread, or 0 if this is that. */
static double simulate(const job *j, size_t n_threads, double alone) {
    run        r = open_run(j, n_threads);
    simulation best;
    bench_check(ag_trainer_step(r.trainer, j->batch, r.tokens, r.tokens + 1, NULL)); /* which sets up */
    simulation_create(&best, r.device->host);
    for (size_t step = 0; step < j->n_steps; step++) {
        simulation_start(&best);
        bench_check(ag_trainer_step(r.trainer, j->batch, r.tokens, r.tokens + 1, NULL));
        simulation_stop(&best);
    }
    double least = simulation_finish(&best);
    printf("{\"simulation\": true, \"threads\": %zu, \"ms_per_step\": %.2f, \"speedup\": %.2f, "
           "\"assumed_barrier_us\": %.1f, \"ops\": {",
           n_threads, 1e3 * least, alone > 0 ? alone / least : 1,
           1e6 * simulation_barrier_seconds(n_threads));
    for (const simulation_part *part = best.parts; part < best.parts + best.n_parts; part++)
        printf("%s\"%s\": {\"ms\": %.2f, \"work_ms\": %.2f, \"rounds\": %zu}", part > best.parts ? ", " : "",
               part->name, 1e3 * part->elapsed, 1e3 * part->work, part->n_rounds);
    printf("}}\n");
    fflush(stdout);
    close_run(&r);
    return least;
}

int main(int argc, char **argv) {
    bool simulates = argc > 1 && strcmp(argv[1], "--simulate") == 0;
    argc -= simulates, argv += simulates;
    if (argc < 6 || bench_number(argv[4]) == 0) return 2;
    job j = {argv[1],
             argv[5],
             bench_number(argv[2]),
             bench_number(argv[3]),
             bench_number(argv[4]),
             argc > 6 ? bench_number(argv[6]) : 0,
             argc > 7 ? bench_number(argv[7]) : 0};
    if (!simulates) {
        measure(&j);
        return 0;
    }
    double alone = simulate(&j, 1, 0);
    for (size_t n_threads = 8; n_threads <= 32 && !j.n_threads; n_threads *= 2)
        simulate(&j, n_threads, alone);
    if (j.n_threads) simulate(&j, j.n_threads, alone);
    return 0;
}
