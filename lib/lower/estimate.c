#include "lower/estimate.h"

#include "mil/cost.h"

#include <math.h>
#include <stdlib.h>

/* For each trained value. AdamW reads the weight, its gradient and two moments, writes three of them back,
 * and writes the device's fp16 copy. */
enum { NORM_BYTES = 4, UPDATE_BYTES = 30 };

/* ---- Each task ---- */

/* An embedding's table and its gradient are touched only at the tokens' rows. */
static bool is_table(const ag__func *func, ag__id value) {
    const ag__op *op = ag__op_at(func, value);
    if (op->code == AG__OP_COPY) op = ag__op_at(func, op->operands[0]);
    for (ag__id id = value + 1; op->code == AG__OP_INPUT && id < func->ops.count; id++)
        if (ag__op_at(func, id)->code == AG__OP_GATHER && ag__op_at(func, id)->operands[0] == value)
            return true;
    return op->code == AG__OP_SCATTER;
}

/* A host kernel moves its ports, and writes each result in fp32. Its matmuls go to Accelerate, which moves
 * their data meanwhile. */
static double host_ms(const ag__func *func, const ag__chip *chip) {
    double bytes = 0;
    for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++)
        if (!is_table(func, ag__port_at(func, i)->value))
            bytes += (double)ag__port_bytes(func, ag__port_at(func, i));
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        if (op->n_operands && !ag__op_is(op->code, AG__VIEW) && !is_table(func, id))
            bytes += 4 * (double)ag__shape_size(&op->shape);
    }
    return fmax(bytes / (1e6 * chip->host_gb_per_s), ag__func_flops(func) / (1e9 * chip->sgemm_tflops));
}

ag_status ag__model_task_times(const ag__plan *plan, ag__task_times *out) {
    const ag__device_traits *traits    = &plan->spec.traits;
    double                  *by_kernel = calloc(plan->kernels.count + 1, sizeof *by_kernel);
    *out                               = (ag__task_times){calloc(plan->tasks.count + 1, sizeof(double)),
                                                          NORM_BYTES / (1e6 * traits->chip->host_gb_per_s),
                                                          UPDATE_BYTES / (1e6 * traits->chip->host_gb_per_s)};
    ag_status status                   = by_kernel && out->task_ms ? AG_OK : AG__NO_MEMORY();
    for (size_t i = 0; status == AG_OK && i < plan->kernels.count; i++) {
        const ag__plan_kernel *kernel = &plan->kernels.items[i];
        ag__cost               cost   = {0};
        if (kernel->lane == AG__LANE_DEVICE)
            status = ag__kernel_cost(kernel->func, traits->rewrites, traits->chip, &cost);
        by_kernel[i] = kernel->lane == AG__LANE_DEVICE ? ag__cost_ms(&cost, traits->chip->step_call_ms)
                                                       : host_ms(kernel->func, traits->chip);
    }
    for (size_t i = 0; status == AG_OK && i < plan->tasks.count; i++)
        out->task_ms[i] = by_kernel[plan->tasks.items[i].kernel];
    free(by_kernel);
    if (status != AG_OK) ag__task_times_free(out);
    return status;
}

void ag__task_times_free(ag__task_times *times) {
    free(times->task_ms);
    times->task_ms = NULL;
}

/* ---- The schedule. This follows sched/schedule.c, with times in place of waits. ---- */

/* When the other lanes are done with a buffer or a gradient. */
typedef struct use {
    double device, queue_read, queue_write;
} use;

typedef struct simulation {
    const ag__graph      *graph;
    const ag__plan       *plan;
    const ag__task_times *times;
    use                  *uses;         /* of the gradients, then of each pass's buffers */
    bool                 *needs_update; /* by parameter */
    double                now, device_free, queue_free;
    ag__lane_times        busy;
} simulation;

static void spend_on_update(simulation *s, double ms) {
    s->now += ms;
    s->busy.host_ms += ms;
    s->busy.update_ms += ms;
}

static void update(simulation *s, size_t param) {
    if (s->needs_update[param])
        spend_on_update(s, s->times->update_ms * (double)ag__param_size(&s->graph->params.items[param]));
    s->needs_update[param] = false;
}

static void update_params_of(simulation *s, size_t first, size_t end) {
    for (size_t task = first; task < end; task++)
        for (size_t i = 0; i < ag__task_port_count(s->plan, task); i++)
            if (ag__binds_param(s->plan->tasks.items[task].bindings[i]))
                update(s, s->plan->tasks.items[task].bindings[i].index);
}

static use *use_of(const simulation *s, size_t pass, ag__binding binding) {
    if (binding.kind == AG__BIND_GRADIENT) return &s->uses[binding.index];
    if (binding.kind != AG__BIND_BUFFER) return NULL;
    return &s->uses[s->graph->params.count + pass * s->plan->buffers.count + binding.index];
}

static void start_task(simulation *s, size_t pass, size_t index) {
    const ag__task *task     = &s->plan->tasks.items[index];
    ag__lane        lane     = ag__task_lane(s->plan, index);
    size_t          n_inputs = s->plan->kernels.items[task->kernel].func->inputs.count;
    size_t          n_ports  = ag__task_port_count(s->plan, index);
    for (size_t i = 0; i < n_ports; i++) {
        const use *last = use_of(s, pass, task->bindings[i]);
        if (last && lane != AG__LANE_DEVICE) s->now = fmax(s->now, last->device);
        if (last && lane != AG__LANE_QUEUE) s->now = fmax(s->now, last->queue_write);
        if (last && lane != AG__LANE_QUEUE && (i >= n_inputs || lane == AG__LANE_DEVICE))
            s->now = fmax(s->now, last->queue_read);
    }
    double  ms      = s->times->task_ms[index];
    double *free_at = lane == AG__LANE_DEVICE  ? &s->device_free
                      : lane == AG__LANE_QUEUE ? &s->queue_free
                                               : &s->now;
    *free_at        = fmax(*free_at, s->now) + ms;
    *(lane == AG__LANE_DEVICE  ? &s->busy.device_ms
      : lane == AG__LANE_QUEUE ? &s->busy.queue_ms
                               : &s->busy.host_ms) += ms;
    for (size_t i = 0; lane != AG__LANE_HOST && i < n_ports; i++) {
        use *last = use_of(s, pass, task->bindings[i]);
        if (last)
            *(lane == AG__LANE_DEVICE ? &last->device
              : i < n_inputs          ? &last->queue_read
                                      : &last->queue_write) = *free_at;
    }
}

static void run_together(simulation *s, size_t n_passes) {
    for (size_t first = 0, end; first < s->plan->tasks.count; first = end) {
        end = ag__plan_turn_end(s->plan, first);
        update_params_of(s, first, end);
        for (size_t pass = 0; pass < n_passes; pass++)
            for (size_t task = first; task < end; task++)
                start_task(s, pass, task);
    }
    s->now = fmax(s->now, s->device_free);
}

ag_status ag__simulate_step(const ag__graph *graph, const ag__plan *plan, const ag__task_times *times,
                            ag__step_shape shape, ag__lane_times *out) {
    size_t     n_params = graph->params.count;
    simulation s        = {.graph = graph, .plan = plan, .times = times};
    s.uses              = calloc(n_params + 2 * plan->buffers.count + 1, sizeof *s.uses);
    s.needs_update      = calloc(n_params + 1, sizeof *s.needs_update);
    ag_status status    = s.uses && s.needs_update ? AG_OK : AG__NO_MEMORY();

    /* The step begins with the last one's update. */
    for (size_t i = 0; status == AG_OK && i < n_params; i++) {
        s.needs_update[i] = shape.updates && graph->params.items[i].trainable;
        if (s.needs_update[i])
            spend_on_update(&s, times->norm_ms * (double)ag__param_size(&graph->params.items[i]));
        if (!shape.overlaps) update(&s, i);
    }
    for (size_t done = 0, together; status == AG_OK && done < shape.n_passes; done += together) {
        together = shape.overlaps ? ag__min(2, shape.n_passes - done) : 1;
        run_together(&s, together);
    }
    *out          = s.busy;
    out->total_ms = fmax(s.now, s.queue_free);
    free(s.uses);
    free(s.needs_update);
    return status;
}
