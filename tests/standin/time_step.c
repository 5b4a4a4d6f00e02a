/* Times training steps on a stand-in that sleeps for the cost model's time in place of computing, and prints
 * them as JSON beside the schedule that the model predicts for this host.
 *
 * usage: ANEGRAD_STANDIN=modelled_time time_step CONFIG BATCH SEQ ACCUM [TRACE]
 * The prediction takes the engine's times from the model. It takes each host task's time from earlier
 * steps than those that are timed, run in the same order, since the order decides what is in the caches. */
#include "lower/estimate.h"
#include "train/trainer.h"

#include <stdio.h>
#include <stdlib.h>

enum { N_STEPS = 3 };

typedef struct job {
    ag_trainer *trainer;
    size_t      n_rows;
    int32_t    *tokens;
} job;

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "%s\n", ag_last_error());
    exit(1);
}

static double step_ms(const job *self) {
    ag_step_result result = AG_INIT(ag_step_result);
    check(ag_trainer_step(self->trainer, self->n_rows, self->tokens, self->tokens + 1, &result));
    return 1e3 * result.seconds;
}

/* Adds a share of the last step's host times. An event that is no task is the gradient's norm or the update.
 */
static void add_host_times(const ag_trainer *trainer, size_t n_passes, size_t n_trained,
                           ag__task_times *times) {
    for (size_t i = 0; i < trainer->exe->events.count; i++) {
        const ag__event *event = &trainer->exe->events.items[i];
        double           ms    = 1e3 * (event->span[1] - event->span[0]) / N_STEPS;
        if (!event->exe)
            *(strcmp(event->name, "gradient_norm") == 0 ? &times->norm_ms : &times->update_ms) +=
                ms / (double)n_trained;
        else if (event->lane != AG__LANE_DEVICE)
            times->task_ms[event->task] += ms / (double)n_passes;
    }
}

typedef struct outcome {
    double         ms;
    ag__lane_times predicted;
} outcome;

static outcome time_steps(const job *self, size_t n_passes, bool overlaps) {
    const ag_model *model     = self->trainer->model;
    const ag__plan *plan      = self->trainer->exe->bound.plan;
    size_t          n_trained = 0;
    for (size_t i = 0; i < model->graph->params.count; i++)
        n_trained += ag__param_size(&model->graph->params.items[i]);
    ag__task_times times;
    check(ag__model_task_times(plan, &times));
    times.norm_ms = times.update_ms = 0;
    for (size_t i = 0; i < plan->tasks.count; i++)
        if (ag__task_lane(plan, i) != AG__LANE_DEVICE) times.task_ms[i] = 0;

    model->device->traits.overlaps = overlaps;
    step_ms(self);
    for (int i = 0; i < N_STEPS; i++) {
        step_ms(self);
        add_host_times(self->trainer, n_passes, n_trained, &times);
    }
    outcome out = {0};
    check(ag__simulate_step(model->graph, plan, &times, (ag__step_shape){n_passes, overlaps, true},
                            &out.predicted));
    for (int i = 0; i < N_STEPS; i++)
        out.ms += step_ms(self) / N_STEPS;
    ag__task_times_free(&times);
    return out;
}

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    size_t             accum   = strtoul(argv[4], NULL, 10);
    ag_device_options  on      = {.size = sizeof on, .name = "ane", .threads = 1};
    ag_trainer_options options = {
        .size = sizeof options, .batch = strtoul(argv[2], NULL, 10), .seq = strtoul(argv[3], NULL, 10)};
    job self    = {.n_rows = accum * options.batch};
    self.tokens = calloc(self.n_rows * options.seq + 1, sizeof *self.tokens);
    if (!self.tokens) return 1;
    for (size_t i = 0; i <= self.n_rows * options.seq; i++)
        self.tokens[i] = (int32_t)(i * i % 251);
    ag_device *device;
    ag_model  *model;
    check(ag_device_create(&on, &device));
    check(ag_model_create(device, argv[1], NULL, &model));
    check(ag_trainer_create(model, &options, &self.trainer));
    step_ms(&self); /* it computes, and is checked against the CPU */

    outcome serial = time_steps(&self, accum, false), overlapped = time_steps(&self, accum, true);
    if (argc > 5) check(ag_trainer_write_trace(self.trainer, argv[5]));
    printf("{\"source\": \"stand-in\", \"ms\": %.1f, \"predicted_ms\": %.1f, \"serial_ms\": %.1f, "
           "\"predicted_serial_ms\": %.1f, \"engine_ms\": %.1f, \"host_ms\": %.1f, \"queue_ms\": %.1f}\n",
           overlapped.ms, overlapped.predicted.total_ms, serial.ms, serial.predicted.total_ms,
           overlapped.predicted.device_ms, overlapped.predicted.host_ms, overlapped.predicted.queue_ms);
    ag_trainer_destroy(self.trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    free(self.tokens);
    return 0;
}
