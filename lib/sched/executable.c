/* An executable's life, and its choice of plan. */
#include "sched/executable.h"

#include <stdlib.h>

enum { N_SPARE_EVENTS = 8 }; /* for work between runs, such as the optimizer's */

ag_status ag__executable_create(ag__runtime *runtime, ag__caches *caches, ag__executable **out) {
    ag__executable *exe = *out = calloc(1, sizeof *exe);
    if (!exe) return AG__NO_MEMORY();
    exe->runtime      = runtime;
    exe->caches       = caches;
    exe->range_shifts = calloc(runtime->graph->n_nodes, sizeof *exe->range_shifts);
    if (exe->range_shifts &&
        ag__grow(&exe->events.items, &exe->events.capacity, N_SPARE_EVENTS, sizeof(ag__event)))
        return AG_OK;
    ag__executable_destroy(exe);
    *out = NULL;
    return AG__NO_MEMORY();
}

static void drop_plans(ag__executable *exe) {
    ag_device *device = exe->runtime->device;
    ag__unbind_plan(device, &exe->bound);
    for (size_t i = 0; i < AG__SPARE_PLANS; i++)
        ag__unbind_plan(device, &exe->spares[i]);
    for (size_t i = 0; i < exe->pool.count; i++)
        ag__buffer_destroy(device, &exe->pool.items[i].buffer);
    exe->pool.count = 0;
}

void ag__executable_destroy(ag__executable *exe) {
    if (!exe) return;
    ag__queue_destroy(exe->queue);
    drop_plans(exe);
    ag__cpu_destroy(exe->queue_cpu);
    free(exe->pool.items);
    free(exe->events.items);
    free(exe->range_shifts);
    free(exe);
}

void ag__caches_free(ag_device *device, ag__caches *caches) {
    for (size_t i = 0; i < caches->count; i++)
        ag__buffer_destroy(device, &caches->items[i].buffer);
    free(caches->items);
    *caches = (ag__caches){0};
}

void ag__executable_begin(ag__executable *exe) {
    for (size_t i = 0; i < exe->runtime->graph->n_nodes; i++)
        if (exe->range_shifts[i] < exe->runtime->graph->nodes[i].range_shift)
            exe->range_shifts[i] = exe->runtime->graph->nodes[i].range_shift;
    exe->events.count = 0;
}

static bool is_bound_to(const ag__bound_plan *bound, const ag__plan_spec *spec) {
    return bound->plan && ag__plan_spec_equal(&bound->plan->spec, spec);
}

/* Makes the selected plan the latest spare, and takes out the one for that spec, or else none. */
static void swap_in(ag__executable *exe, const ag__plan_spec *spec) {
    size_t index = 0;
    while (index + 1 < AG__SPARE_PLANS && !is_bound_to(&exe->spares[index], spec))
        index++;
    ag__bound_plan taken = exe->spares[index];
    memmove(exe->spares + 1, exe->spares, index * sizeof *exe->spares);
    exe->spares[0] = exe->bound;
    exe->bound     = taken;
    if (!is_bound_to(&exe->bound, spec)) ag__unbind_plan(exe->runtime->device, &exe->bound);
}

/* On the CPU the pool is one slab. When it must grow, it is cheaper to compile the other plans again than to
 * keep their slab beside the new one. */
static ag_status bind_new_plan(ag__executable *exe, const ag__plan_spec *spec) {
    if (spec->traits.own_ports && spec->is_packed && exe->widest.is_packed && !exe->pool.count)
        AG__TRY(ag__fill_pool(exe, exe->widest));
    ag__plan *plan;
    AG__TRY(ag__plan_create(exe->runtime->graph, spec, &plan));
    if (!spec->traits.own_ports && exe->pool.count &&
        exe->pool.items[0].buffer.size_bytes < ag__slab_bytes(plan))
        drop_plans(exe);
    return ag__bind_plan(exe, plan);
}

static bool must_fall_back(const ag_device *device, const ag__bound_plan *bound) {
    return bound->plan && ((bound->plan->has_fallback && device->traits.keeps_six_kernels) ||
                           (bound->plan->spec.traits.int8_inputs && !device->traits.int8_inputs));
}

static ag_status select_and_compile(ag__executable *exe, ag__plan_spec spec) {
    ag__runtime *runtime = exe->runtime;
    spec.traits          = runtime->device->traits;
    spec.skips_adapter   = runtime->graph->lora.is_off;
    if (exe->layout_version != runtime->layout_version || !is_bound_to(&exe->bound, &spec) ||
        must_fall_back(runtime->device, &exe->bound)) {
        /* The queue's jobs use the selected plan, and the shared memory. */
        AG__TRY(ag__executable_finish(exe));
        bool are_stale = exe->layout_version != runtime->layout_version;
        if (are_stale || must_fall_back(runtime->device, &exe->bound)) drop_plans(exe);
        exe->layout_version = runtime->layout_version;
        swap_in(exe, &spec);
        if (!exe->bound.plan) AG__TRY(bind_new_plan(exe, &spec));
    }
    return ag__bind_device_kernels(exe);
}

ag_status ag__executable_select(ag__executable *exe, ag__plan_spec spec) {
    AG__TRY(ag__runtime_try_int8(exe->runtime));
    ag_status status = select_and_compile(exe, spec);
    while (status == AG_ERR_UNSUPPORTED && must_fall_back(exe->runtime->device, &exe->bound))
        status = select_and_compile(exe, spec);
    AG__TRY(status);
    AG__TRY(ag__executable_use_frame(exe, 0));

    /* Each turn may start with a part of the last update. */
    size_t n_runs   = exe->runtime->device->traits.overlaps ? AG__MAX_FRAMES + 1 : 1;
    size_t n_events = exe->events.count + n_runs * exe->bound.plan->tasks.count + N_SPARE_EVENTS;
    if (n_events > exe->events.capacity) {
        AG__TRY(ag__executable_finish(exe)); /* its jobs point at their events */
        if (!ag__grow(&exe->events.items, &exe->events.capacity, n_events, sizeof(ag__event)))
            return AG__NO_MEMORY();
    }
    return ag__runtime_refresh(exe->runtime);
}

ag_status ag__executable_use_frame(ag__executable *exe, size_t index) {
    AG__TRY(ag__bind_frame(exe, index));
    exe->bound.frame = exe->bound.frames[index];
    exe->bound.feeds = exe->bound.frame->feeds;
    return AG_OK;
}
