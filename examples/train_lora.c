/* A LoRA run with validation, checkpoints and a report. Run it again, and it goes on where it stopped.
 * usage: train_lora MODEL_FOLDER DATA OUT_FOLDER */
#include <anegrad/anegrad.h>

#include <stdio.h>

static int on_event(void *user, const ag_run_event *event) {
    (void)user;
    if (event->kind == AG_RUN_STEPPED) printf("step %zu  loss %.4f\n", event->step, event->result->loss);
    if (event->kind == AG_RUN_VALIDATED) printf("%s %.4f\n", event->name, event->value);
    return 0; /* non-zero would save the work and stop */
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: train_lora MODEL_FOLDER DATA OUT_FOLDER\n", stderr);
        return 2;
    }
    const char        *data    = argv[2];
    ag_model_options   lora    = {sizeof lora, .seed = 1, .lora_rank = 16};
    ag_trainer_options recipe  = {sizeof recipe, .seq = 512, .warmup = 5};
    ag_run_options     options = {sizeof options, .out = argv[3], .resume = 1, .data = &data, .n_data = 1};
    options.trainer            = &recipe;
    options.accum              = 4;
    options.epochs             = 2;
    options.on_event           = on_event;

    ag_device *device = NULL;
    ag_model  *model  = NULL;
    ag_run    *run    = NULL;
    int        failed = ag_device_create(NULL, &device) || ag_model_load(device, argv[1], &lora, &model) ||
                 ag_run_create(model, &options, &run) || ag_run_train(run);
    if (failed) fprintf(stderr, "train_lora: %s\n", ag_last_error());
    ag_run_destroy(run);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return failed;
}
