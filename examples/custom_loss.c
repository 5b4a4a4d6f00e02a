/* Trains with a loss and a schedule of its own, on the open step. Each line of the file is one example.
 * usage: custom_loss MODEL_FOLDER TEXT_FILE OUT_FOLDER
 *
 * The loss is the focal loss, -(1 - p)^2 log p, which spends little on tokens that the model already
 * predicts. */
#include <anegrad/anegrad.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 20, EXAMPLES_PER_STEP = 4, MAX_TOKENS = 1024 };

static size_t  lengths[EXAMPLES_PER_STEP];
static int32_t tokens[EXAMPLES_PER_STEP * MAX_TOKENS];
static float   log_probs[EXAMPLES_PER_STEP * MAX_TOKENS], weights[EXAMPLES_PER_STEP * MAX_TOKENS];

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "custom_loss: %s\n", ag_last_error());
    exit(1);
}

/* Puts the next lines' tokens end to end, and returns their number. After the last line comes the first. */
static size_t read_examples(FILE *file, const ag_tokenizer *tokenizer) {
    size_t n_tokens = 0;
    for (size_t i = 0; i < EXAMPLES_PER_STEP; i++) {
        char     line[MAX_TOKENS - 8] = ""; /* room is left for tokens such as a BOS */
        int32_t *ids;
        if (!fgets(line, sizeof line, file)) {
            rewind(file);
            if (!fgets(line, sizeof line, file)) line[0] = '\0';
        }
        check(ag_tokenizer_encode(tokenizer, line, strlen(line), 1, &ids, &lengths[i]));
        for (size_t j = 0; j < lengths[i]; j++)
            tokens[n_tokens++] = ids[j];
        ag_free(ids);
    }
    return n_tokens;
}

/* Each target's weight is -dL/d(log p). Returns the sum of the losses. A token with no target has log p = 0.
 */
static double focal_loss(size_t n_tokens) {
    double loss = 0;
    for (size_t i = 0; i < n_tokens; i++) {
        double log_p = log_probs[i], p = exp(log_p);
        loss -= (1 - p) * (1 - p) * log_p;
        weights[i] = (float)((1 - p) * (1 - p) - 2 * p * (1 - p) * log_p);
    }
    return loss;
}

int main(int argc, char **argv) {
    FILE *file = argc == 4 ? fopen(argv[2], "r") : NULL;
    if (!file) {
        fputs("usage: custom_loss MODEL_FOLDER TEXT_FILE OUT_FOLDER\n", stderr);
        return 2;
    }
    ag_device    *device;
    ag_model     *model;
    ag_tokenizer *tokenizer;
    ag_trainer   *trainer;
    check(ag_device_create(NULL, &device));
    check(ag_model_load(device, argv[1], NULL, &model));
    check(ag_tokenizer_load(argv[1], &tokenizer));
    check(ag_trainer_create(model, &(ag_trainer_options){sizeof(ag_trainer_options), .seq = MAX_TOKENS},
                            &trainer));

    for (size_t step = 0; step < STEPS; step++) {
        size_t         n_tokens = read_examples(file, tokenizer);
        ag_batch       batch    = {sizeof batch, EXAMPLES_PER_STEP, lengths, tokens, .weights = weights};
        ag_step_result result   = AG_INIT(ag_step_result);
        check(ag_model_forward(model, &batch,
                               &(ag_forward_options){sizeof(ag_forward_options), .log_probs = log_probs}));
        double loss = focal_loss(n_tokens);
        check(ag_trainer_backward(trainer, &batch));
        check(
            ag_trainer_set_learning_rate(trainer, 1e-4 * (double)(STEPS - step) / STEPS)); /* linear decay */
        check(ag_trainer_update(trainer, &result));
        printf("step %zu  focal loss %.6f\n", result.step, loss / (double)result.n_targets);
    }

    check(ag_model_save(model, argv[3]));
    check(ag_tokenizer_save(tokenizer, argv[3]));
    ag_trainer_destroy(trainer);
    ag_tokenizer_destroy(tokenizer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    fclose(file);
    return 0;
}
