/* Gives activations their memory by liveness: a buffer is used again once its last reader has run. */
#include "lower/passes.h"

#include <stdlib.h>

typedef struct life {
    size_t last_task, shared_buffer;
} life;

static size_t count_ports(const ag__plan *plan, const ag__task *task) {
    const ag__func *func = plan->kernels.items[task->kernel].func;
    return func->inputs.count + func->outputs.count;
}

/* What the queue reads is kept until its next job is due, so that the kernels need not wait for this one. */
static void find_last_uses(const ag__plan *plan, life *lives) {
    size_t next_queued = plan->tasks.count;
    for (size_t t = plan->tasks.count; t-- > 0;) {
        const ag__task *task      = &plan->tasks.items[t];
        bool            is_queued = plan->kernels.items[task->kernel].lane == AG__LANE_QUEUE;
        for (size_t i = 0; i < count_ports(plan, task); i++) {
            if (task->bindings[i].kind != AG__BIND_BUFFER) continue;
            life *own      = &lives[task->bindings[i].index];
            own->last_task = ag__max(own->last_task, is_queued ? next_queued : t);
        }
        if (is_queued) next_queued = t;
    }
}

/* The tightest free buffer that is less than twice too large; of equals, the one freed last, which is
 * likeliest to be in a cache. n_shared if there is none. */
static size_t find_free(const ag__plan_buffer *shared, const size_t *busy_until, size_t n_shared,
                        ag__plan_buffer wanted, size_t task) {
    size_t best = n_shared;
    for (size_t i = 0; i < n_shared; i++) {
        if (busy_until[i] >= task || shared[i].on_device != wanted.on_device ||
            shared[i].size_bytes < wanted.size_bytes || shared[i].size_bytes / 2 > wanted.size_bytes)
            continue;
        if (best == n_shared || shared[i].size_bytes < shared[best].size_bytes ||
            (shared[i].size_bytes == shared[best].size_bytes && busy_until[i] > busy_until[best]))
            best = i;
    }
    return best;
}

void ag__share_buffers(ag__step_ir *step) {
    ag__plan        *plan     = step->plan;
    size_t           n_values = plan->buffers.count + 1, n_shared = 0;
    life            *lives      = calloc(n_values, sizeof *lives);
    size_t          *busy_until = calloc(n_values, sizeof *busy_until);
    ag__plan_buffer *shared     = calloc(n_values, sizeof *shared);
    bool             has_memory = lives && busy_until && shared;
    if (has_memory) find_last_uses(plan, lives);
    for (size_t t = 0; has_memory && t < plan->tasks.count; t++) {
        const ag__task *task = &plan->tasks.items[t];
        for (size_t i = 0; i < count_ports(plan, task); i++) {
            ag__binding *binding = (ag__binding *)&task->bindings[i];
            if (binding->kind != AG__BIND_BUFFER) continue;
            life *own = &lives[binding->index];
            if (i >= plan->kernels.items[task->kernel].func->inputs.count) {
                own->shared_buffer =
                    find_free(shared, busy_until, n_shared, plan->buffers.items[binding->index], t);
                if (own->shared_buffer == n_shared) shared[n_shared++] = plan->buffers.items[binding->index];
                busy_until[own->shared_buffer] = own->last_task;
            }
            binding->index = own->shared_buffer;
        }
    }
    if (n_shared) memcpy(plan->buffers.items, shared, n_shared * sizeof *shared);
    plan->buffers.count = n_shared;
    free(lives);
    free(busy_until);
    free(shared);
    if (!has_memory) ag__step_allocated(step, NULL);
}
