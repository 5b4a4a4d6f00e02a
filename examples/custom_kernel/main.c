/* Checks the GeGLU node, then trains a small model that has it in every layer. */
#include <anegrad/kernel.h>

#include <stdio.h>
#include <stdlib.h>

extern const ag_node_type geglu_node;

enum { SEQ = 64, STEPS = 60 };

static const char CONFIG[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 128,"
    " \"intermediate_size\": 256, \"num_hidden_layers\": 2, \"num_attention_heads\": 2,"
    " \"graph_nodes\": {\"layers\": [\"attention\", \"geglu\"]}}";

static const char TEXT[] = "Write the forward pass once, and the backward pass comes for free. ";

static void must(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "custom_kernel: %s\n", ag_last_error());
    exit(1);
}

static void print_reading(void *user, const ag_reading *row) {
    fprintf(user, "%-20s %-32s", row->section, row->name);
    if (row->unit) fprintf(user, " %.4f %s", row->value, row->unit);
    fprintf(user, " %s\n", row->text ? row->text : "");
}

static void train(ag_model *model) {
    ag_trainer        *trainer;
    ag_trainer_options options = {.size = sizeof options, .seq = SEQ, .steps = STEPS, .warmup = 5};
    must(ag_trainer_create(model, &options, &trainer));
    for (size_t step = 0; step < STEPS; step++) {
        int32_t tokens[SEQ + 1];
        for (size_t i = 0; i <= SEQ; i++)
            tokens[i] = (unsigned char)TEXT[(7 * step + i) % (sizeof TEXT - 1)];
        ag_step_result result = AG_INIT(ag_step_result);
        must(ag_trainer_step(trainer, 1, tokens, tokens + 1, &result));
        if (step == 0 || result.step % 10 == 0) printf("step %2zu  loss %.3f\n", result.step, result.loss);
    }
    ag_trainer_destroy(trainer);
}

int main(void) {
    ag_device *device;
    must(ag_device_create(NULL, &device));
    ag_check_options check = {.size = sizeof check, .report = print_reading, .report_user = stdout};
    must(ag_node_check(device, &geglu_node, &check));

    ag_registry *registry;
    must(ag_registry_create(&registry));
    must(ag_registry_add(registry, &geglu_node));
    ag_model        *model;
    ag_model_options options = {.size = sizeof options, .registry = registry};
    must(ag_model_create_from_json(device, CONFIG, &options, &model));
    printf("\ntraining on %s, in %s\n", ag_device_name(device), ag_device_precision(device));
    train(model);

    ag_model_destroy(model);
    ag_registry_destroy(registry);
    ag_device_destroy(device);
    return 0;
}
