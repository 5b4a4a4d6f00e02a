/* Runs a pass on its lanes. The calling thread goes through the tasks in order: it submits the device's,
 * pushes the queue's and runs the host's. It waits only when a task needs a buffer that another lane still
 * has, so a weight gradient can run on into the next layers and the next micro-batch. */
#include "base/clock.h"
#include "sched/pass.h"

#include <math.h>
#include <stdio.h>

static const ag__plan_kernel *kernel_of(const ag__pass *pass, size_t task) {
    return &pass->bound.plan->kernels.items[pass->bound.plan->tasks.items[task].kernel];
}

static ag_status run_on_cpu(ag__event *event) {
    const ag__pass       *pass     = event->pass;
    const ag__task       *task     = &pass->bound.plan->tasks.items[event->task];
    const ag__bound_task *bound    = &pass->bound.tasks[event->task];
    ag_device            *device   = pass->engine->device;
    size_t                n_inputs = kernel_of(pass, event->task)->func->inputs.count, n_locked = 0;
    ag_status             status = AG_OK;

    event->span[0] = ag__now();
    while (n_locked < bound->n_ports && status == AG_OK) {
        status = ag__buffer_lock(device, &bound->buffers[n_locked], n_locked >= n_inputs);
        n_locked += status == AG_OK;
    }
    if (status == AG_OK)
        ag__cpu_run(pass->bound.host_kernels[task->kernel], bound->addresses,
                    event->adds ? bound->is_gradient : task->adds);
    while (n_locked-- > 0)
        ag__buffer_unlock(device, &bound->buffers[n_locked], n_locked >= n_inputs);
    event->span[1] = ag__now();
    return status;
}

static void run_on_queue(void *argument) {
    ag__event *event  = argument;
    ag_status  status = run_on_cpu(event);
    if (status == AG_OK || event->pass->queue_status != AG_OK) return;
    event->pass->queue_status = status;
    snprintf(event->pass->queue_message, sizeof event->pass->queue_message, "%s", ag_last_error());
}

static ag_status wait_for_device(ag__pass *pass, size_t task_number) {
    ag_device *device = pass->engine->device;
    if (task_number <= pass->n_device_done || !device->ops->wait) return AG_OK;
    ag_status status    = device->ops->wait(device, pass->bound.tasks[task_number - 1].call);
    pass->n_device_done = status == AG_OK ? task_number : pass->n_device_submitted;
    return status;
}

/* The host and the device never hold a buffer together, even to read. The host's two threads may. */
static ag_status wait_for_buffers(ag__pass *pass, size_t task, ag__lane lane) {
    const ag__bound_task *bound    = &pass->bound.tasks[task];
    size_t                n_inputs = kernel_of(pass, task)->func->inputs.count, device_task = 0;
    uint64_t              ticket = 0;
    for (size_t i = 0; i < bound->n_ports; i++) {
        const ag__hazard *hazard = bound->hazards[i];
        if (!hazard) continue;
        bool is_exclusive = i >= n_inputs || (lane == AG__LANE_DEVICE && bound->buffers[i].handle);
        device_task       = ag__max(device_task, hazard->device_task);
        ticket = ag__max(ticket, ag__max(hazard->queue_write, is_exclusive ? hazard->queue_read : 0));
    }
    if (lane != AG__LANE_QUEUE && ticket) ag__queue_wait(pass->queue, ticket);
    return lane == AG__LANE_DEVICE ? AG_OK : wait_for_device(pass, device_task);
}

static void note_buffers(ag__pass *pass, size_t task, ag__lane lane) {
    const ag__bound_task *bound = &pass->bound.tasks[task];
    for (size_t i = 0; i < bound->n_ports; i++) {
        ag__hazard *hazard = bound->hazards[i];
        if (hazard && lane == AG__LANE_DEVICE)
            hazard->device_task = task + 1;
        else if (hazard)
            *(i < kernel_of(pass, task)->func->inputs.count ? &hazard->queue_read : &hazard->queue_write) =
                pass->last_ticket;
    }
}

static ag_status start_task(ag__pass *pass, size_t task, bool adds) {
    ag_device *device = pass->engine->device;
    ag__lane   lane   = kernel_of(pass, task)->lane;
    AG__TRY(wait_for_buffers(pass, task, lane));
    ag__event *event = &pass->events.items[pass->events.count++];
    *event =
        (ag__event){pass->bound.plan->tasks.items[task].name, lane, .pass = pass, .task = task, .adds = adds};
    if (lane == AG__LANE_QUEUE) {
        pass->last_ticket = ag__queue_push(pass->queue, run_on_queue, event);
    } else if (lane == AG__LANE_DEVICE) {
        ag_status status = device->ops->submit(device, pass->bound.tasks[task].call, event->span);
        if (status != AG_OK) {
            pass->n_device_done = pass->n_device_submitted;
            return status;
        }
        pass->n_device_submitted = task + 1;
    } else {
        return run_on_cpu(event);
    }
    note_buffers(pass, task, lane);
    return AG_OK;
}

static void reset(ag__pass *pass) {
    const ag__plan *plan = pass->bound.plan;
    size_t n_hazards     = plan->slots.count + pass->engine->graph->params.count + plan->cache_bytes.count;
    float *scales        = pass->bound.feeds[AG__RANGE_SCALES];
    for (size_t i = 0; i < n_hazards; i++)
        pass->bound.hazards[i].device_task = 0;
    for (size_t i = 0; i < plan->feed_size[AG__RANGE_SCALES]; i++)
        scales[i] = ldexpf(1, i % 2 ? pass->range_shifts[i / 2] : -pass->range_shifts[i / 2]);
    memset(pass->bound.feeds[AG__PEAKS], 0, plan->feed_size[AG__PEAKS] * sizeof(float));
    pass->n_device_submitted = pass->n_device_done = 0;
    pass->engine->device->overflow[0]              = '\0';
}

ag_status ag__pass_run(ag__pass *pass, const ag__run *run) {
    size_t    n_tasks = run->n_tasks ? run->n_tasks : pass->bound.plan->tasks.count;
    ag_status status  = AG_OK;
    reset(pass);
    for (size_t task = 0; task < n_tasks && status == AG_OK; task++) {
        pass->n_started   = task;
        bool is_cancelled = run->progress && run->progress(run->user, (double)task / (double)n_tasks);
        status            = is_cancelled ? AG__FAIL(AG_ERR_CANCELLED, "the step was cancelled")
                                         : start_task(pass, task, run->adds);
    }
    ag_status last = wait_for_device(pass, pass->n_device_submitted);
    if (last != AG_OK) status = last;
    if (status != AG_OK && pass->queue) {
        ag__queue_wait(pass->queue, pass->last_ticket);
        pass->queue_status = AG_OK;
    }
    return status;
}

bool ag__pass_is_gradient_done(const ag__pass *pass, size_t param) {
    const ag__hazard *hazard = &pass->bound.hazards[pass->bound.plan->slots.count + param];
    if (hazard->last_task > pass->n_started) return false;
    if (hazard->device_task > pass->n_device_done && pass->engine->device->ops->wait) return false;
    return !hazard->queue_write || ag__queue_wait_for(pass->queue, hazard->queue_write, 0);
}

ag_status ag__pass_finish(ag__pass *pass) {
    if (pass->queue) ag__queue_wait(pass->queue, pass->last_ticket);
    ag_status status   = pass->queue_status;
    pass->queue_status = AG_OK;
    return status == AG_OK ? AG_OK : AG__FAIL(status, "%s", pass->queue_message);
}
