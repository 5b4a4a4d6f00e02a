/* Runs a plan on its lanes. The calling thread goes through the tasks in order: it submits the device's,
 * pushes the queue's and runs the host's. It waits only when a task needs a buffer that another lane still
 * has, so a weight gradient can run on into the next layers and the next micro-batch. */
#include "base/clock.h"
#include "sched/executable.h"

#include <math.h>
#include <stdio.h>

static const ag__plan_kernel *kernel_of(const ag__executable *exe, size_t task) {
    return &exe->bound.plan->kernels.items[exe->bound.plan->tasks.items[task].kernel];
}

/* For each of a task's outputs, whether it adds to what is there. */
static const bool *outputs_that_add(const ag__event *event) {
    const ag__bound_plan *bound = &event->exe->bound;
    return event->adds ? bound->tasks[event->task].is_gradient : bound->plan->tasks.items[event->task].adds;
}

static ag_status run_on_cpu(ag__event *event) {
    const ag__executable *exe      = event->exe;
    const ag__task       *task     = &exe->bound.plan->tasks.items[event->task];
    const ag__bound_task *bound    = &exe->bound.tasks[event->task];
    ag_device            *device   = exe->runtime->device;
    size_t                n_inputs = kernel_of(exe, event->task)->func->inputs.count, n_locked = 0;
    ag_status             status = AG_OK;

    event->span[0] = ag__now();
    while (n_locked < bound->n_ports && status == AG_OK) {
        status = ag__buffer_lock(device, &bound->buffers[n_locked], n_locked >= n_inputs);
        n_locked += status == AG_OK;
    }
    if (status == AG_OK)
        ag__cpu_run(exe->bound.host_kernels[task->kernel], bound->addresses, outputs_that_add(event));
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

static ag_status wait_for_device(ag__executable *exe, size_t task_number) {
    ag_device *device = exe->runtime->device;
    if (task_number <= exe->n_device_done || !device->ops->wait) return AG_OK;
    ag_status status   = device->ops->wait(device, exe->bound.tasks[task_number - 1].call);
    exe->n_device_done = status == AG_OK ? task_number : exe->n_device_submitted;
    return status;
}

/* The host and the device never hold a buffer together, even to read. The host's two threads may. */
static ag_status wait_for_buffers(ag__executable *exe, size_t task, ag__lane lane) {
    const ag__bound_task *bound    = &exe->bound.tasks[task];
    size_t                n_inputs = kernel_of(exe, task)->func->inputs.count, device_task = 0;
    uint64_t              ticket = 0;
    for (size_t i = 0; i < bound->n_ports; i++) {
        const ag__hazard *hazard = bound->hazards[i];
        if (!hazard) continue;
        bool is_exclusive = i >= n_inputs || (lane == AG__LANE_DEVICE && bound->buffers[i].handle);
        device_task       = ag__max(device_task, hazard->device_task);
        ticket = ag__max(ticket, ag__max(hazard->queue_write, is_exclusive ? hazard->queue_read : 0));
    }
    if (lane != AG__LANE_QUEUE && ticket) ag__queue_wait(exe->queue, ticket);
    return lane == AG__LANE_DEVICE ? AG_OK : wait_for_device(exe, device_task);
}

static void note_buffers(ag__executable *exe, size_t task, ag__lane lane) {
    const ag__bound_task *bound = &exe->bound.tasks[task];
    for (size_t i = 0; i < bound->n_ports; i++) {
        ag__hazard *hazard = bound->hazards[i];
        if (hazard && lane == AG__LANE_DEVICE)
            hazard->device_task = task + 1;
        else if (hazard)
            *(i < kernel_of(exe, task)->func->inputs.count ? &hazard->queue_read : &hazard->queue_write) =
                exe->last_ticket;
    }
}

static ag_status start_task(ag__executable *exe, size_t task, bool adds) {
    ag_device *device = exe->runtime->device;
    ag__lane   lane   = kernel_of(exe, task)->lane;
    AG__TRY(wait_for_buffers(exe, task, lane));
    ag__event *event = &exe->events.items[exe->events.count++];
    *event =
        (ag__event){exe->bound.plan->tasks.items[task].name, lane, .exe = exe, .task = task, .adds = adds};
    if (lane == AG__LANE_QUEUE) {
        exe->last_ticket = ag__queue_push(exe->queue, run_on_queue, event);
    } else if (lane == AG__LANE_DEVICE) {
        ag__call *call = exe->bound.tasks[task].call;
        ag_status status =
            exe->bound.plan->spec.traits.accumulates
                ? device->ops->submit_adding(device, call, outputs_that_add(event), event->span)
                : device->ops->submit(device, call, event->span);
        if (status != AG_OK) {
            exe->n_device_done = exe->n_device_submitted;
            return status;
        }
        exe->n_device_submitted = task + 1;
    } else {
        return run_on_cpu(event);
    }
    note_buffers(exe, task, lane);
    return AG_OK;
}

static void reset(ag__executable *exe) {
    const ag__plan *plan      = exe->bound.plan;
    size_t          n_hazards = plan->buffers.count + exe->runtime->graph->params.count + plan->caches.count;
    float          *scales    = exe->bound.feeds[AG__RANGE_SCALES];
    for (size_t i = 0; i < n_hazards; i++)
        exe->bound.hazards[i].device_task = 0;
    for (size_t i = 0; i < plan->feed_size[AG__RANGE_SCALES]; i++)
        scales[i] = ldexpf(1, i % 2 ? exe->range_shifts[i / 2] : -exe->range_shifts[i / 2]);
    memset(exe->bound.feeds[AG__PEAKS], 0, plan->feed_size[AG__PEAKS] * sizeof(float));
    exe->n_device_submitted = exe->n_device_done = 0;
    exe->runtime->device->overflow[0]            = '\0';
}

ag_status ag__executable_run(ag__executable *exe, const ag__launch *run) {
    size_t    n_tasks = run->n_tasks ? run->n_tasks : exe->bound.plan->tasks.count;
    ag_status status  = AG_OK;
    reset(exe);
    for (size_t task = 0; task < n_tasks && status == AG_OK; task++) {
        exe->n_started    = task;
        bool is_cancelled = run->progress && run->progress(run->user, (double)task / (double)n_tasks);
        status            = is_cancelled ? AG__FAIL(AG_ERR_CANCELLED, "the %s was cancelled",
                                         exe->bound.plan->spec.purpose == AG__TRAIN ? "step" : "call")
                                         : start_task(exe, task, run->adds);
    }
    ag_status last = wait_for_device(exe, exe->n_device_submitted);
    if (last != AG_OK) status = last;
    if (status != AG_OK && exe->queue) {
        ag__queue_wait(exe->queue, exe->last_ticket);
        exe->queue_status = AG_OK;
    }
    return status;
}

bool ag__executable_is_gradient_done(const ag__executable *exe, size_t param) {
    const ag__hazard *hazard = &exe->bound.hazards[exe->bound.plan->buffers.count + param];
    if (hazard->last_task > exe->n_started) return false;
    if (hazard->device_task > exe->n_device_done && exe->runtime->device->ops->wait) return false;
    return !hazard->queue_write || ag__queue_wait_for(exe->queue, hazard->queue_write, 0);
}

ag_status ag__executable_finish(ag__executable *exe) {
    if (exe->queue) ag__queue_wait(exe->queue, exe->last_ticket);
    ag_status status  = exe->queue_status;
    exe->queue_status = AG_OK;
    return status == AG_OK ? AG_OK : AG__FAIL(status, "%s", exe->queue_message);
}
