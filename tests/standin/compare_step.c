/* One LoRA step of a model on the stand-in, against fp32 on the CPU. Prints the two losses and the errors of
 * the gradients as JSON.
 *
 * usage: compare_step MODEL SEQ TOKEN...
 * Each SEQ + 1 tokens are one step, and the last step is compared. The earlier ones change no weight. */
#include <anegrad/anegrad.h>

#include "base/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct side {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
    double      loss;
} side;

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "%s\n", ag_last_error());
    exit(1);
}

static void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count, item_bytes);
    if (!memory) exit(1);
    return memory;
}

static void print_notice(void *user, const char *message) {
    (void)user;
    fprintf(stderr, "%s\n", message);
}

/* B starts as zeros, which would make A's gradient zero. It gets the size that a short run gives it. */
static void randomize_adapter(ag_model *model) {
    const char *name;
    uint64_t    seed = 1;
    for (size_t i = 0; (name = ag_model_param_name(model, i)); i++) {
        if (!strstr(name, "lora_B")) continue;
        size_t count  = ag_model_param_size(model, name);
        float *values = allocate(count, sizeof *values);
        for (size_t j = 0; j < count; j++)
            values[j] = (float)(0.003 * ag__random_normal(&seed));
        check(ag_model_write_param(model, name, values, count));
        free(values);
    }
}

static side run(const char *precision, const char *folder, size_t seq, const int32_t *tokens,
                size_t n_tokens) {
    ag_device_options device = {
        .size = sizeof device, .precision = precision, .threads = 1, .log = print_notice};
    ag_model_options   model   = {.size = sizeof model, .lora_rank = 16};
    ag_trainer_options options = {.size = sizeof options, .seq = seq, .batch = 1, .learning_rate = 1e-30};
    ag_step_result     result  = AG_INIT(ag_step_result);
    side               self;
    check(ag_device_create(&device, &self.device));
    check(ag_model_load(self.device, folder, &model, &self.model));
    randomize_adapter(self.model);
    check(ag_trainer_create(self.model, &options, &self.trainer));
    for (size_t first = 0; first + seq < n_tokens; first += seq + 1)
        check(ag_trainer_step(self.trainer, 1, tokens + first, tokens + first + 1, &result));
    self.loss = result.loss;
    return self;
}

static void take_down(const side *self) {
    ag_trainer_destroy(self->trainer);
    ag_model_destroy(self->model);
    ag_device_destroy(self->device);
}

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    size_t   seq = strtoul(argv[2], NULL, 10), n_tokens = (size_t)argc - 3;
    int32_t *tokens = allocate(n_tokens, sizeof *tokens);
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] = (int32_t)strtol(argv[3 + i], NULL, 10);
    side exact  = run("fp32", argv[1], seq, tokens, n_tokens),
         engine = run(NULL, argv[1], seq, tokens, n_tokens);

    double      total_error = 0, total_size = 0, worst = 0;
    const char *name, *worst_name = "";
    for (size_t i = 0; (name = ag_model_param_name(exact.model, i)); i++) {
        if (!strstr(name, "lora_")) continue;
        size_t count  = ag_model_param_size(exact.model, name);
        float *values = allocate(2 * count, sizeof *values);
        double error = 0, size = 0;
        check(ag_trainer_read_gradient(exact.trainer, name, values, count));
        check(ag_trainer_read_gradient(engine.trainer, name, values + count, count));
        for (size_t j = 0; j < count; j++) {
            error += pow((double)values[count + j] - values[j], 2);
            size += pow(values[j], 2);
        }
        free(values);
        total_error += error;
        total_size += size;
        if (error <= worst * size) continue;
        worst      = error / size;
        worst_name = name;
    }
    printf("{\"device\": \"%s\", \"loss\": %.6f, \"exact_loss\": %.6f, \"gradient_error\": %.5f, "
           "\"worst_error\": %.5f, \"worst\": \"%s\"}\n",
           ag_device_name(engine.device), engine.loss, exact.loss, sqrt(total_error / total_size),
           sqrt(worst), worst_name);
    take_down(&engine);
    take_down(&exact);
    free(tokens);
    return 0;
}
