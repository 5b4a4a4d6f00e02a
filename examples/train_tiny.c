/* Trains a two-layer byte model and prints a sample.      usage: train_tiny [TEXT_FILE_OR_FOLDER]
 * With no argument it learns this file. */
#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 64, BATCH = 8, STEPS = 400 };

static const char CONFIG[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 128,"
    " \"intermediate_size\": 384, \"num_hidden_layers\": 2, \"num_attention_heads\": 4,"
    " \"tie_word_embeddings\": true}";

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "train_tiny: %s\n", ag_last_error());
    exit(1);
}

static void train(ag_model *model, const ag_dataset *data) {
    ag_trainer        *trainer;
    ag_trainer_options options = AG_INIT(ag_trainer_options);
    options.seq                = SEQ;
    options.batch              = BATCH;
    options.steps              = STEPS;
    options.learning_rate      = 3e-3;
    check(ag_trainer_create(model, &options, &trainer));

    for (size_t step = 0; step < STEPS; step++) {
        int32_t        tokens[BATCH * SEQ], targets[BATCH * SEQ];
        ag_step_result result = AG_INIT(ag_step_result);
        check(ag_dataset_train_windows(data, 1, step * BATCH, BATCH, tokens, targets));
        check(ag_trainer_step(trainer, BATCH, tokens, targets, &result));
        if (step == 0 || result.step % 50 == 0)
            printf("step %3zu  loss %.3f  %.1f ms\n", result.step, result.loss, 1e3 * result.seconds);
    }
    ag_trainer_destroy(trainer);
}

static void sample(ag_model *model) {
    ag_tokenizer        *bytes;
    ag_generator        *generator;
    ag_generation        generation = AG_INIT(ag_generation);
    ag_generator_options options    = AG_INIT(ag_generator_options);
    options.temperature             = 0.7;
    check(ag_tokenizer_load(NULL, &bytes));
    check(ag_generator_create(model, bytes, &options, &generator));
    check(ag_generator_run(generator, (const int32_t[]){'\n'}, 1, &generation));
    printf("\n%s\n", generation.text);
    ag_generator_destroy(generator);
    ag_tokenizer_destroy(bytes);
}

int main(int argc, char **argv) {
    const char        *path = argc > 1 ? argv[1] : __FILE__;
    ag_dataset        *data;
    ag_dataset_options data_options = AG_INIT(ag_dataset_options);
    data_options.seq                = SEQ;
    check(ag_dataset_open(&path, 1, &data_options, &data));

    ag_device *device;
    ag_model  *model;
    check(ag_device_create(NULL, &device));
    check(ag_model_create_from_json(device, CONFIG, NULL, &model));
    printf("training on the %s, in %s\n", ag_device_name(device), ag_device_precision(device));
    train(model, data);
    sample(model);

    ag_model_destroy(model);
    ag_device_destroy(device);
    ag_dataset_destroy(data);
    return 0;
}
