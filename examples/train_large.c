/* Trains one layer of width 768 on windows of 512 tokens, and shows where the time goes.
 * usage: train_large [TEXT_FILE_OR_FOLDER]      With no argument it learns this file. */
#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 512, STEPS = 100 };

static const char CONFIG[] = "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 768,"
                             " \"intermediate_size\": 2048, \"num_hidden_layers\": 1,"
                             " \"num_attention_heads\": 12, \"tie_word_embeddings\": true}";

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "train_large: %s\n", ag_last_error());
    exit(1);
}

/* Work on the two lanes may overlap, so the rows can add up to more than the step. */
static void print_breakdown(const ag_trainer *trainer) {
    ag_timing timing = AG_INIT(ag_timing);
    printf("\n%-16s %-7s %s\n", "task", "lane", "ms per step");
    for (size_t i = 0; ag_trainer_timing(trainer, i, &timing); i++)
        printf("%-16s %-7s %8.2f\n", timing.name, timing.lane, 1e3 * timing.seconds / STEPS);
}

int main(int argc, char **argv) {
    const char        *path = argc > 1 ? argv[1] : __FILE__;
    ag_dataset        *data;
    ag_dataset_options data_options = AG_INIT(ag_dataset_options);
    data_options.seq                = SEQ;
    check(ag_dataset_open(&path, 1, &data_options, &data));

    ag_device         *device;
    ag_model          *model;
    ag_trainer        *trainer;
    ag_trainer_options options = AG_INIT(ag_trainer_options);
    options.seq                = SEQ;
    options.steps              = STEPS;
    options.warmup             = 10;
    check(ag_device_create(NULL, &device));
    check(ag_model_create_from_json(device, CONFIG, NULL, &model));
    check(ag_trainer_create(model, &options, &trainer));

    double seconds = 0, flops = 0, peak;
    for (size_t step = 0; step < STEPS; step++) {
        int32_t        tokens[SEQ], targets[SEQ];
        ag_step_result result = AG_INIT(ag_step_result);
        check(ag_dataset_train_windows(data, 1, step, 1, tokens, targets));
        check(ag_trainer_step(trainer, 1, tokens, targets, &result));
        seconds += result.seconds;
        flops += result.flops;
        if (step == 0 || result.step % 20 == 0) printf("step %3zu  loss %.3f\n", result.step, result.loss);
    }

    print_breakdown(trainer);
    check(ag_device_measure_peak(device, &peak));
    printf("\n%.1f ms per step on the %s in %s: %.3f TFLOPS sustained, %.0f%% of its peak of %.3f\n",
           1e3 * seconds / STEPS, ag_device_name(device), ag_device_precision(device),
           1e-12 * flops / seconds, 100 * flops / seconds / peak, 1e-12 * peak);

    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    ag_dataset_destroy(data);
    return 0;
}
