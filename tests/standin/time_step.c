/* Times training steps on a stand-in that sleeps for the cost model's time in place of computing, and prints
 * them as JSON beside the schedule that the model predicts for this host.
 *
 * usage: time_step CONFIG BATCH SEQ ACCUM [TRACE]
 * The prediction takes the engine's times from the model. It takes the host's from steps that run with no
 * overlap, so the overlapped steps that are timed have no part in it. */
#include "lower/estimate.h"
#include "standin/standin.h"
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

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    size_t             accum = strtoul(argv[4], NULL, 10), n_trained = 0;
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
    standin_configure("modelled_time");
    check(ag_device_create(&on, &device));
    check(ag_model_create(device, argv[1], NULL, &model));
    check(ag_trainer_create(model, &options, &self.trainer));
    for (size_t i = 0; i < model->graph->params.count; i++)
        n_trained += ag__param_size(&model->graph->params.items[i]);
    step_ms(&self); /* it computes, and is checked against the CPU */

    const ag__plan *plan = self.trainer->exe->bound.plan;
    ag__task_times  times;
    check(ag__model_task_times(plan, &times));
    times.norm_ms = times.update_ms = 0;
    for (size_t i = 0; i < plan->tasks.count; i++)
        if (ag__task_lane(plan, i) != AG__LANE_DEVICE) times.task_ms[i] = 0;
    double serial_ms = 0, overlapped_ms = 0;
    device->traits.overlaps = false;
    step_ms(&self);
    for (int i = 0; i < N_STEPS; i++) {
        serial_ms += step_ms(&self) / N_STEPS;
        add_host_times(self.trainer, accum, n_trained, &times);
    }
    device->traits.overlaps = true;
    step_ms(&self);
    for (int i = 0; i < N_STEPS; i++)
        overlapped_ms += step_ms(&self) / N_STEPS;
    if (argc > 5) check(ag_trainer_write_trace(self.trainer, argv[5]));

    ag__lane_times serial, overlapped;
    check(ag__simulate_step(model->graph, plan, &times, (ag__step_shape){accum, false, true}, &serial));
    check(ag__simulate_step(model->graph, plan, &times, (ag__step_shape){accum, true, true}, &overlapped));
    printf("{\"source\": \"stand-in\", \"ms\": %.1f, \"predicted_ms\": %.1f, \"serial_ms\": %.1f, "
           "\"predicted_serial_ms\": %.1f, \"engine_ms\": %.1f, \"host_ms\": %.1f, \"queue_ms\": %.1f}\n",
           overlapped_ms, overlapped.total_ms, serial_ms, serial.total_ms, overlapped.device_ms,
           overlapped.host_ms, overlapped.queue_ms);
    ag__task_times_free(&times);
    ag_trainer_destroy(self.trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    free(self.tokens);
    return 0;
}
