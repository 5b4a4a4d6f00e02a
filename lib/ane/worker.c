#include "ane/worker.h"

#include "base/clock.h"

#include <stdio.h>

static void run_slot(void *argument) {
    ag__ane_slot   *slot   = argument;
    ag__ane_worker *worker = slot->worker;
    if (atomic_load(&worker->halted)) return;
    slot->began  = ag__now();
    slot->status = slot->job.run(slot->job.subject);
    slot->ended  = ag__now();
    if (slot->status == AG_OK) return;
    snprintf(worker->message, sizeof worker->message, "%s", ag_last_error());
    atomic_store(&worker->halted, true);
}

static size_t position(const ag__ane_worker *worker, size_t age) {
    return (worker->first + age) % AG__QUEUE_DEPTH;
}

ag_status ag__ane_worker_push(ag__ane_worker *worker, ag__ane_job job) {
    if (worker->hung) return AG__FAIL(AG_ERR_DEVICE, "an earlier call to the Neural Engine never came back");
    ag__ane_slot *slot = &worker->slots[position(worker, worker->n_pending++)];
    *slot              = (ag__ane_slot){.job = job, .worker = worker};
    slot->ticket = worker->last_ticket = ag__queue_push(worker->queue, run_slot, slot);
    return AG_OK;
}

ag_status ag__ane_worker_retire(ag__ane_worker *worker) {
    const ag__ane_slot *slot = &worker->slots[worker->first];
    if (!ag__queue_wait_for(worker->queue, slot->ticket, slot->job.timeout_s)) {
        atomic_store(&worker->halted, true);
        worker->hung = true;
        return AG__FAIL(AG_ERR_DEVICE, "the Neural Engine did not answer within %ld s",
                        (long)slot->job.timeout_s);
    }
    if (slot->status != AG_OK) return AG__FAIL(slot->status, "%s", worker->message);
    if (slot->job.times) {
        slot->job.times[0] = slot->began;
        slot->job.times[1] = slot->ended;
    }
    worker->first = position(worker, 1);
    worker->n_pending--;
    return AG_OK;
}

size_t ag__ane_worker_take_back(ag__ane_worker *worker, ag__ane_job *jobs) {
    if (!worker->hung) {
        ag__queue_wait(worker->queue, worker->last_ticket);
        atomic_store(&worker->halted, false);
    }
    size_t n_jobs = worker->n_pending;
    for (size_t i = 0; i < n_jobs; i++)
        jobs[i] = worker->slots[position(worker, i)].job;
    worker->n_pending = 0;
    return n_jobs;
}

size_t ag__ane_worker_depth_of(const ag__ane_worker *worker, const void *subject) {
    size_t depth = worker->n_pending;
    while (depth > 0 && worker->slots[position(worker, depth - 1)].job.subject != subject)
        depth--;
    return depth;
}

ag_status ag__ane_worker_run(ag__ane_worker *worker, ag__ane_job job) {
    AG__TRY(ag__ane_worker_push(worker, job));
    ag_status status = ag__ane_worker_retire(worker);
    if (status != AG_OK) ag__ane_worker_take_back(worker, &job);
    return status;
}

bool ag__ane_worker_revive(ag__ane_worker *worker) {
    if (worker->hung && ag__queue_wait_for(worker->queue, worker->last_ticket, 0.1)) {
        worker->hung = false;
        atomic_store(&worker->halted, false);
    }
    return !worker->hung;
}
