/* anegrad inside another program, which keeps its own data, its own loop and its own output.
 * Two models learn side by side: one to count up, and one to count down. */
#include <anegrad/anegrad.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCAB = 50, WIDTH = 64, SEQ = 16, BATCH = 4, STEPS = 120, SHOWN = 8 };

static const char CONFIG[] = "{\"model_type\": \"llama\", \"vocab_size\": 50, \"hidden_size\": 64,"
                             " \"intermediate_size\": 128, \"num_hidden_layers\": 1,"
                             " \"num_attention_heads\": 2}";

typedef struct learner {
    const char *name;
    int32_t     stride;    /* from one token to the next */
    double      cancel_at; /* the share of a step at which to give it up */
    ag_model   *model;
    ag_trainer *trainer;
} learner;

/* The library never prints or exits: what a failure means is up to its host. */
static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "embed: %s\n", ag_last_error());
    exit(1);
}

static void on_notice(void *stream, const char *message) {
    fprintf(stream, "notice: %s\n", message);
}

/* An application would move a progress bar here, and ask whether its Cancel button was pressed. */
static int on_progress(void *user, double fraction) {
    const learner *l = user;
    return fraction >= l->cancel_at;
}

static void open_learner(learner *l, ag_device *device) {
    ag_trainer_options options = AG_INIT(ag_trainer_options);
    options.seq                = SEQ;
    options.batch              = BATCH;
    options.steps              = STEPS;
    options.warmup             = 10;
    options.learning_rate      = 5e-3;
    options.progress           = on_progress;
    options.progress_user      = l;
    check(ag_model_create_from_json(device, CONFIG, NULL, &l->model));
    check(ag_trainer_create(l->model, &options, &l->trainer));
}

/* The tokens come from the host's own buffers: no file, tokenizer or data set is involved. */
static ag_status take_step(const learner *l, int step, ag_step_result *result) {
    int32_t tokens[BATCH * SEQ], targets[BATCH * SEQ];
    for (int i = 0; i < BATCH * SEQ; i++) {
        tokens[i]  = (7 * step + i * l->stride) % VOCAB;
        targets[i] = (tokens[i] + l->stride) % VOCAB;
    }
    return ag_trainer_step(l->trainer, BATCH, tokens, targets, result);
}

static void cancel_a_step(learner *l) {
    l->cancel_at     = 0.5;
    ag_status status = take_step(l, 0, NULL);
    l->cancel_at     = INFINITY;
    if (status != AG_ERR_CANCELLED) check(status);
    printf("%-4s %s, and changed nothing\n", l->name, ag_last_error());
}

static double gradient_norm(const learner *l, const char *name) {
    float  gradient[WIDTH * WIDTH];
    double sum = 0;
    check(ag_trainer_read_gradient(l->trainer, name, gradient, WIDTH * WIDTH));
    for (int i = 0; i < WIDTH * WIDTH; i++)
        sum += (double)gradient[i] * gradient[i];
    return sqrt(sum);
}

static void count_from(const learner *l, int32_t token) {
    ag_decoder *decoder;
    check(ag_decoder_create(l->model, SHOWN, &decoder));
    printf("%-4s counts", l->name);
    for (int i = 0; i < SHOWN; i++) {
        const float *logits;
        printf(" %d", token);
        check(ag_decoder_feed(decoder, &token, 1, &logits));
        for (int32_t other = 0; other < VOCAB; other++)
            if (logits[other] > logits[token]) token = other;
    }
    printf("\n");
    ag_decoder_destroy(decoder);
}

int main(void) {
    ag_device        *device;
    ag_device_options options = AG_INIT(ag_device_options);
    options.threads           = 1; /* the other cores stay the host's */
    options.log               = on_notice;
    options.log_user          = stdout;
    check(ag_device_create(&options, &device));

    learner learners[2] = {{.name = "up", .stride = 1, .cancel_at = INFINITY},
                           {.name = "down", .stride = VOCAB - 1, .cancel_at = INFINITY}};
    for (learner *l = learners; l < learners + 2; l++)
        open_learner(l, device);
    cancel_a_step(&learners[0]);

    for (int step = 0; step < STEPS; step++)
        for (learner *l = learners; l < learners + 2; l++) {
            ag_step_result result = AG_INIT(ag_step_result);
            check(take_step(l, step, &result));
            if (result.step == 1 || result.step % 40 == 0)
                printf("%-4s step %3zu  loss %.3f  |dWo| %.4f\n", l->name, result.step, result.loss,
                       gradient_norm(l, "model.layers.0.self_attn.o_proj.weight"));
        }

    for (learner *l = learners; l < learners + 2; l++) {
        count_from(l, 20);
        ag_trainer_destroy(l->trainer);
        ag_model_destroy(l->model);
    }
    ag_device_destroy(device);
    return 0;
}
