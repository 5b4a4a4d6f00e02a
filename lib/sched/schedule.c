/* Runs a plan on its lanes. The calling thread goes through the tasks in order: it submits the device's,
 * pushes the queue's and runs the host's. It waits only when a task needs a buffer that another lane still
 * has, so a weight gradient can run on into the next layers and the next pass.
 *
 * The tasks fall into turns: the host's work, then the device's. While the device is busy with one turn, the
 * host takes the same turn of a second pass, or updates the weights that the next turn reads. The order
 * depends on the plan alone, so results repeat bit for bit. lower/estimate.c plays the same order through. */
#include "base/clock.h"
#include "sched/executable.h"

#include <math.h>
#include <stdio.h>

static const ag__plan_kernel *kernel_of(const ag__executable *exe, size_t task) {
    return &exe->bound.plan->kernels.items[exe->bound.plan->tasks.items[task].kernel];
}

/* For each of a task's outputs, whether it adds to what is there. */
static const bool *outputs_that_add(const ag__event *event) {
    return event->adds ? event->frame->tasks[event->task].is_gradient
                       : event->exe->bound.plan->tasks.items[event->task].adds;
}

/* The writers of one gradient never run at once, so any lane may call this as its task ends. */
static void record_gradients(const ag__event *event) {
    const ag__executable *exe    = event->exe;
    const ag__task       *task   = &exe->bound.plan->tasks.items[event->task];
    const ag__bound_task *bound  = &event->frame->tasks[event->task];
    const ag__func       *func   = kernel_of(exe, event->task)->func;
    ag_device            *device = exe->runtime->device;
    for (size_t i = 0; i < func->outputs.count; i++) {
        if (!bound->is_gradient[i]) continue;
        size_t      port    = func->inputs.count + i;
        ag__squares squares = event->lane == AG__LANE_DEVICE
                                  ? device->ops->squares(device, bound->call, i)
                                  : ag__cpu_squares(exe->bound.host_kernels[task->kernel], i);
        squares.is_change &= outputs_that_add(event)[i];
        ag__runtime_gradient_written(exe->runtime, task->bindings[port].index, task->bindings[port].offset,
                                     bound->buffers[port].size_bytes / sizeof(float), squares);
    }
}

static ag_status run_on_cpu(ag__event *event) {
    const ag__executable *exe      = event->exe;
    const ag__task       *task     = &exe->bound.plan->tasks.items[event->task];
    const ag__bound_task *bound    = &event->frame->tasks[event->task];
    ag_device            *device   = exe->runtime->device;
    size_t                n_inputs = kernel_of(exe, event->task)->func->inputs.count, n_locked = 0;
    ag_status             status = AG_OK;

    event->span[0] = ag__now();
    while (n_locked < bound->n_ports && status == AG_OK) {
        status = ag__buffer_lock(device, &bound->buffers[n_locked], n_locked >= n_inputs);
        n_locked += status == AG_OK;
    }
    if (status == AG_OK) {
        ag__cpu_run(exe->bound.host_kernels[task->kernel], bound->addresses, outputs_that_add(event));
        record_gradients(event);
    }
    while (n_locked-- > 0)
        ag__buffer_unlock(device, &bound->buffers[n_locked], n_locked >= n_inputs);
    event->span[1] = ag__now();
    return status;
}

static void run_on_queue(void *argument) {
    ag__event *event  = argument;
    ag_status  status = run_on_cpu(event);
    if (status == AG_OK || event->exe->queue_status != AG_OK) return;
    event->exe->queue_status = status;
    snprintf(event->exe->queue_message, sizeof event->exe->queue_message, "%s", ag_last_error());
}

static ag_status wait_for_device(ag__executable *exe, uint64_t ticket, ag__call *call) {
    ag_device *device = exe->runtime->device;
    if (ticket <= exe->n_device_done || !device->ops->wait) return AG_OK;
    ag_status status   = device->ops->wait(device, call);
    exe->n_device_done = status == AG_OK ? ticket : exe->n_device_submitted;
    return status;
}

/* The host and the device never hold a buffer together, even to read. The host's two threads may. */
static ag_status wait_for_buffers(ag__executable *exe, const ag__bound_task *bound, size_t n_inputs,
                                  ag__lane lane) {
    ag__hazard latest = {0};
    uint64_t   ticket = 0;
    for (size_t i = 0; i < bound->n_ports; i++) {
        const ag__hazard *hazard = bound->hazards[i];
        if (!hazard) continue;
        bool is_exclusive = i >= n_inputs || (lane == AG__LANE_DEVICE && bound->buffers[i].handle);
        if (hazard->device_ticket > latest.device_ticket) latest = *hazard;
        ticket = ag__max(ticket, ag__max(hazard->queue_write, is_exclusive ? hazard->queue_read : 0));
    }
    if (lane != AG__LANE_QUEUE && ticket) ag__queue_wait(exe->queue, ticket);
    return lane == AG__LANE_DEVICE ? AG_OK : wait_for_device(exe, latest.device_ticket, latest.device_call);
}

static void record_buffers(const ag__executable *exe, const ag__bound_task *bound, size_t n_inputs,
                           ag__lane lane) {
    for (size_t i = 0; i < bound->n_ports; i++) {
        ag__hazard *hazard = bound->hazards[i];
        if (hazard && lane == AG__LANE_DEVICE) {
            hazard->device_ticket = exe->n_device_submitted;
            hazard->device_call   = bound->call;
        } else if (hazard) {
            *(i < n_inputs ? &hazard->queue_read : &hazard->queue_write) = exe->last_ticket;
        }
    }
}

static ag_status start_task(ag__executable *exe, const ag__frame *frame, size_t task, bool adds) {
    ag_device            *device   = exe->runtime->device;
    const ag__bound_task *bound    = &frame->tasks[task];
    ag__lane              lane     = kernel_of(exe, task)->lane;
    size_t                n_inputs = kernel_of(exe, task)->func->inputs.count;
    AG__TRY(wait_for_buffers(exe, bound, n_inputs, lane));
    ag__event *event = &exe->events.items[exe->events.count++];
    *event           = (ag__event){exe->bound.plan->tasks.items[task].name,
                                   lane,
                                   .exe   = exe,
                                   .frame = frame,
                                   .task  = task,
                                   .adds  = adds};
    if (lane == AG__LANE_QUEUE) {
        exe->last_ticket = ag__queue_push(exe->queue, run_on_queue, event);
    } else if (lane == AG__LANE_DEVICE) {
        ag_status status =
            exe->bound.plan->spec.traits.accumulates
                ? device->ops->submit_adding(device, bound->call, outputs_that_add(event), event->span)
                : device->ops->submit(device, bound->call, event->span);
        if (status != AG_OK) {
            exe->n_device_done = exe->n_device_submitted;
            return status;
        }
        record_gradients(event);
        exe->n_device_submitted++;
        exe->last_call = bound->call;
    } else {
        return run_on_cpu(event);
    }
    record_buffers(exe, bound, n_inputs, lane);
    return AG_OK;
}

/* Applies a deferred update to the parameters that these tasks use. */
static ag_status update_params_of(ag__executable *exe, size_t first, size_t end) {
    ag__runtime *runtime = exe->runtime;
    size_t       n_left  = runtime->deferred.n_params;
    if (n_left == 0) return AG_OK;
    double began = ag__now();
    for (size_t task = first; task < end; task++) {
        const ag__binding *bindings = exe->bound.plan->tasks.items[task].bindings;
        for (size_t i = 0; i < ag__task_port_count(exe->bound.plan, task); i++)
            if (ag__binds_param(bindings[i])) AG__TRY(ag__runtime_update_param(runtime, bindings[i].index));
    }
    if (runtime->deferred.n_params < n_left)
        exe->events.items[exe->events.count++] =
            (ag__event){runtime->deferred.name, AG__LANE_HOST, .span = {began, ag__now()}};
    return AG_OK;
}

static void reset(const ag__executable *exe, const ag__frame *frame) {
    const ag__plan *plan   = exe->bound.plan;
    float          *scales = frame->feeds[AG__RANGE_SCALES];
    for (size_t i = 0; i < plan->feed_size[AG__RANGE_SCALES]; i++)
        scales[i] = ldexpf(1, i % 2 ? exe->range_shifts[i / 2] : -exe->range_shifts[i / 2]);
    memset(frame->feeds[AG__PEAKS], 0, plan->feed_size[AG__PEAKS] * sizeof(float));
}

static size_t count_tasks(const ag__executable *exe, const ag__launch *run) {
    return run->n_tasks ? run->n_tasks : exe->bound.plan->tasks.count;
}

/* The first pass is always ahead of the second, so it is the one that stores each gradient. */
static ag_status run_turn(ag__executable *exe, const ag__launch *run, size_t first, size_t end) {
    size_t n_frames = run->is_pair ? 2 : 1;
    AG__TRY(update_params_of(exe, first, end));
    for (size_t i = 0; i < n_frames; i++) {
        for (size_t task = first; task < end; task++) {
            size_t n_done  = first * n_frames + i * (end - first) + task - first;
            exe->n_started = i + 1 == n_frames ? task : first;
            if (run->progress &&
                run->progress(run->user, (double)n_done / (double)(n_frames * count_tasks(exe, run))))
                return AG__FAIL(AG_ERR_CANCELLED, "the %s was cancelled",
                                exe->bound.plan->spec.purpose == AG__TRAIN ? "step" : "call");
            AG__TRY(start_task(exe, exe->bound.frames[i], task, run->adds || i > 0));
        }
    }
    return AG_OK;
}

ag_status ag__executable_run(ag__executable *exe, const ag__launch *run) {
    ag_status status = AG_OK;
    reset(exe, exe->bound.frames[0]);
    if (run->is_pair) reset(exe, exe->bound.frames[1]);
    exe->runtime->device->overflow[0] = '\0';
    for (size_t first = 0, end; first < count_tasks(exe, run) && status == AG_OK; first = end) {
        end    = ag__min(ag__plan_turn_end(exe->bound.plan, first), count_tasks(exe, run));
        status = run_turn(exe, run, first, end);
    }
    ag_status last = wait_for_device(exe, exe->n_device_submitted, exe->last_call);
    if (last != AG_OK) status = last;
    if (status != AG_OK && exe->queue) {
        ag__queue_wait(exe->queue, exe->last_ticket);
        exe->queue_status = AG_OK;
    }
    return status;
}

bool ag__executable_is_gradient_done(const ag__executable *exe, size_t param) {
    const ag__hazard *hazard = &exe->bound.hazards[param];
    if (hazard->last_task > exe->n_started) return false;
    if (hazard->device_ticket > exe->n_device_done && exe->runtime->device->ops->wait) return false;
    return !hazard->queue_write || ag__queue_wait_for(exe->queue, hazard->queue_write, 0);
}

ag_status ag__executable_finish(ag__executable *exe) {
    if (exe->queue) ag__queue_wait(exe->queue, exe->last_ticket);
    ag_status status  = exe->queue_status;
    exe->queue_status = AG_OK;
    return status == AG_OK ? AG_OK : AG__FAIL(status, "%s", exe->queue_message);
}
