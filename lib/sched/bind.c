/* Sets a pass up: compiles a plan's kernels, and gives its ports their memory. */
#include "sched/executable.h"

#include <stdlib.h>

/* Plain buffers lie in one slab, for the sake of huge pages. The odd gap keeps buffers of equal size from
 * falling into the same sets of the cache. */
enum { BUFFER_ALIGN_BYTES = 128, BUFFER_GAP_BYTES = 5 * 128, N_SPARE_EVENTS = 8 };

static void *take(ag__bound_plan *bound, size_t count, size_t item_bytes) {
    return ag__arena_alloc(&bound->arena, count + 1, item_bytes);
}

/* ---- Taking down ---- */

static void drop_device_kernels(ag__executable *exe) {
    ag_device      *device = exe->runtime->device;
    ag__bound_plan *bound  = &exe->bound;
    for (size_t i = 0; bound->tasks && i < bound->plan->tasks.count; i++) {
        if (bound->tasks[i].call) device->ops->call_destroy(device, bound->tasks[i].call);
        bound->tasks[i].call = NULL;
    }
    for (size_t i = 0; bound->device_kernels && i < bound->plan->kernels.count; i++) {
        if (bound->device_kernels[i]) device->ops->kernel_destroy(device, bound->device_kernels[i]);
        bound->device_kernels[i] = NULL;
    }
    bound->has_calls = false;
}

static void unbind(ag__executable *exe) {
    ag__bound_plan *bound = &exe->bound;
    if (!bound->plan) return;
    drop_device_kernels(exe);
    for (size_t i = 0; bound->host_kernels && i < bound->plan->kernels.count; i++)
        ag__cpu_kernel_destroy(bound->host_kernels[i]);
    for (size_t i = 0; bound->buffers && i < bound->plan->buffers.count; i++)
        if (bound->plan->buffers.items[i].on_device)
            ag__buffer_destroy(exe->runtime->device, &bound->buffers[i]);
    ag__buffer_destroy(exe->runtime->device, &bound->slab);
    ag__plan_destroy(bound->plan);
    ag__arena_free(&bound->arena);
    *bound = (ag__bound_plan){0};
}

void ag__caches_free(ag_device *device, ag__caches *caches) {
    for (size_t i = 0; i < caches->count; i++)
        ag__buffer_destroy(device, &caches->buffers[i]);
    free(caches->buffers);
    *caches = (ag__caches){0};
}

void ag__executable_destroy(ag__executable *exe) {
    if (!exe) return;
    ag__queue_destroy(exe->queue);
    unbind(exe);
    ag__cpu_destroy(exe->queue_cpu);
    free(exe->events.items);
    free(exe->range_shifts);
    free(exe);
}

/* ---- Memory ---- */

static size_t slab_share(const ag__plan_buffer *buffer) {
    return buffer->on_device ? 0 : ag__round_up(buffer->size_bytes, BUFFER_ALIGN_BYTES) + BUFFER_GAP_BYTES;
}

static ag_status create_buffers(ag_device *device, ag__bound_plan *bound) {
    const ag__plan *plan       = bound->plan;
    size_t          slab_bytes = 0;
    for (size_t i = 0; i < plan->buffers.count; i++)
        slab_bytes = ag__size_add(slab_bytes, slab_share(&plan->buffers.items[i]));
    AG__TRY(ag__buffer_create(device, slab_bytes, false, &bound->slab));
    char *next = bound->slab.data;
    for (size_t i = 0; i < plan->buffers.count; i++) {
        const ag__plan_buffer *buffer = &plan->buffers.items[i];
        if (buffer->on_device)
            AG__TRY(ag__buffer_create(device, buffer->size_bytes, true, &bound->buffers[i]));
        else
            bound->buffers[i] = (ag__buffer){.data = next, .size_bytes = buffer->size_bytes};
        next += slab_share(buffer);
    }
    return AG_OK;
}

static ag_status create_caches(ag_device *device, const ag__plan *plan, ag__caches *caches) {
    if (!caches) return AG_OK;
    if (!caches->buffers) caches->buffers = calloc(plan->cache_bytes.count + 1, sizeof *caches->buffers);
    if (!caches->buffers) return AG__NO_MEMORY();
    for (; caches->count < plan->cache_bytes.count; caches->count++)
        AG__TRY(ag__buffer_create(device, plan->cache_bytes.items[caches->count], true,
                                  &caches->buffers[caches->count]));
    return AG_OK;
}

static ag_status bind_port(ag__executable *exe, const ag__func *func, size_t index, ag__binding binding,
                           ag__bound_task *task) {
    ag__bound_plan  *bound     = &exe->bound;
    const ag__graph *graph     = exe->runtime->graph;
    const ag__port  *port      = ag__port_at(func, index);
    ag__buffer      *buffer    = &task->buffers[index];
    size_t           n_buffers = bound->plan->buffers.count;
    char            *base      = NULL;
    switch (binding.kind) {
    case AG__BIND_BUFFER:
        *buffer              = bound->buffers[binding.index];
        task->hazards[index] = &bound->hazards[binding.index];
        break;
    case AG__BIND_CACHE:
        *buffer              = exe->caches->buffers[binding.index];
        task->hazards[index] = &bound->hazards[n_buffers + graph->params.count + binding.index];
        break;
    case AG__BIND_WEIGHT: {
        const ag__weight *weight;
        AG__TRY(ag__runtime_weight(
            exe->runtime, binding.index, binding.offset / graph->params.items[binding.index].cols,
            ag__shape_rows(&ag__op_at(func, port->value)->shape), port->pitch, &weight));
        *buffer = weight->buffer;
        break;
    }
    case AG__BIND_GRADIENT:
        base                                          = (char *)graph->params.items[binding.index].gradient;
        task->hazards[index]                          = &bound->hazards[n_buffers + binding.index];
        task->hazards[index]->last_task               = (size_t)(task - bound->tasks) + 1;
        task->is_gradient[index - func->inputs.count] = true;
        break;
    case AG__BIND_PARAM: base = graph->params.items[binding.index].data; break;
    case AG__BIND_FEED: base = bound->feeds[binding.index]; break;
    }
    if (base)
        *buffer = (ag__buffer){.data       = base + binding.offset * ag__dtype_bytes(port->dtype),
                               .size_bytes = ag__port_bytes(func, port)};
    task->addresses[index] = buffer->data;
    return AG_OK;
}

static ag_status bind_task(ag__executable *exe, const ag__task *task, ag__bound_task *bound_task) {
    const ag__func *func    = exe->bound.plan->kernels.items[task->kernel].func;
    size_t          n_ports = func->inputs.count + func->outputs.count;
    *bound_task             = (ag__bound_task){
                    .n_ports     = n_ports,
                    .buffers     = take(&exe->bound, n_ports, sizeof(ag__buffer)),
                    .addresses   = take(&exe->bound, n_ports, sizeof(void *)),
                    .hazards     = take(&exe->bound, n_ports, sizeof(void *)),
                    .is_gradient = take(&exe->bound, func->outputs.count, sizeof(bool)),
    };
    if (!bound_task->buffers || !bound_task->addresses || !bound_task->hazards || !bound_task->is_gradient)
        return AG__NO_MEMORY();
    for (size_t i = 0; i < n_ports; i++)
        AG__TRY(bind_port(exe, func, i, task->bindings[i], bound_task));
    return AG_OK;
}

/* ---- Kernels ---- */

static ag_status compile_on_host(ag__executable *exe, size_t index) {
    const ag__plan_kernel *kernel = &exe->bound.plan->kernels.items[index];
    ag__cpu               *host   = exe->runtime->device->host;
    ag__cpu_kernel       **out    = &exe->bound.host_kernels[index];
    if (kernel->lane == AG__LANE_DEVICE) return AG_OK;
    if (kernel->lane == AG__LANE_HOST) return ag__cpu_compile(host, kernel->func, AG__CPU_EXACT, out);
    if (!exe->queue_cpu) AG__TRY(ag__cpu_create(ag__cpu_isa_name(host), 1, &exe->queue_cpu));
    if (!exe->queue) AG__TRY(ag__queue_create("anegrad.dw", &exe->queue));
    return ag__cpu_compile(exe->queue_cpu, kernel->func, AG__CPU_CBLAS, out);
}

static ag_status compile_on_device(ag__executable *exe) {
    ag_device       *device  = exe->runtime->device;
    ag__bound_plan  *bound   = &exe->bound;
    const ag__plan  *plan    = bound->plan;
    const ag__func **funcs   = calloc(plan->kernels.count, sizeof(void *));
    ag__kernel     **kernels = calloc(plan->kernels.count, sizeof(void *));
    size_t           count   = 0;
    for (size_t i = 0; funcs && i < plan->kernels.count; i++)
        if (plan->kernels.items[i].lane == AG__LANE_DEVICE) funcs[count++] = plan->kernels.items[i].func;
    ag_status status = !funcs || !kernels ? AG__NO_MEMORY()
                       : count            ? device->ops->compile(device, funcs, count, kernels)
                                          : AG_OK;
    for (size_t i = plan->kernels.count; status == AG_OK && i-- > 0;)
        if (plan->kernels.items[i].lane == AG__LANE_DEVICE) bound->device_kernels[i] = kernels[--count];
    free(funcs);
    free(kernels);

    for (size_t i = 0; status == AG_OK && i < plan->tasks.count; i++) {
        ag__kernel *kernel = bound->device_kernels[plan->tasks.items[i].kernel];
        if (kernel)
            status = device->ops->call_create(device, kernel, bound->tasks[i].buffers, &bound->tasks[i].call);
    }
    bound->has_calls     = status == AG_OK;
    bound->baked_version = exe->runtime->baked_version;
    return status;
}

/* ---- The whole ---- */

static ag_status bind_plan(ag__executable *exe) {
    ag__runtime    *runtime = exe->runtime;
    ag__bound_plan *bound   = &exe->bound;
    ag__plan       *plan;
    AG__TRY(ag__plan_create(runtime->graph, &exe->spec, &plan));
    bound->plan           = plan;
    bound->layout_version = runtime->layout_version;
    bound->device_kernels = take(bound, plan->kernels.count, sizeof(void *));
    bound->host_kernels   = take(bound, plan->kernels.count, sizeof(void *));
    bound->tasks          = take(bound, plan->tasks.count, sizeof *bound->tasks);
    bound->buffers        = take(bound, plan->buffers.count, sizeof *bound->buffers);
    bound->hazards = take(bound, plan->buffers.count + runtime->graph->params.count + plan->cache_bytes.count,
                          sizeof *bound->hazards);
    if (!bound->device_kernels || !bound->host_kernels || !bound->tasks || !bound->buffers || !bound->hazards)
        return AG__NO_MEMORY();
    for (size_t feed = 0; feed < AG__N_FEEDS; feed++) {
        bound->feeds[feed] = take(bound, plan->feed_size[feed], sizeof(float));
        if (!bound->feeds[feed]) return AG__NO_MEMORY();
    }
    AG__TRY(create_buffers(runtime->device, bound));
    AG__TRY(create_caches(runtime->device, plan, exe->caches));
    for (size_t i = 0; i < plan->tasks.count; i++)
        AG__TRY(bind_task(exe, &plan->tasks.items[i], &bound->tasks[i]));
    for (size_t i = 0; i < plan->kernels.count; i++)
        AG__TRY(compile_on_host(exe, i));
    return AG_OK;
}

static ag_status catch_up(ag__executable *exe) {
    ag__bound_plan *bound = &exe->bound;
    if (bound->plan && bound->layout_version == exe->runtime->layout_version) return AG_OK;
    unbind(exe);
    ag_status status = bind_plan(exe);
    if (status != AG_OK) unbind(exe);
    return status;
}

ag_status ag__executable_create(ag__runtime *runtime, ag__plan_spec spec, ag__caches *caches,
                                ag__executable **out) {
    ag__executable *exe = *out = calloc(1, sizeof *exe);
    if (!exe) return AG__NO_MEMORY();
    spec.traits       = runtime->device->traits;
    *exe              = (ag__executable){.runtime = runtime, .spec = spec, .caches = caches};
    exe->range_shifts = calloc(runtime->graph->n_nodes, sizeof *exe->range_shifts);
    ag_status status  = exe->range_shifts ? catch_up(exe) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__executable_destroy(exe);
    *out = NULL;
    return status;
}

ag_status ag__executable_begin(ag__executable *exe, size_t n_runs) {
    ag__bound_plan *bound = &exe->bound;
    AG__TRY(catch_up(exe));
    if (!bound->has_calls || bound->baked_version != exe->runtime->baked_version) {
        drop_device_kernels(exe);
        AG__TRY(compile_on_device(exe));
    }
    for (size_t i = 0; i < exe->runtime->graph->n_nodes; i++)
        if (exe->range_shifts[i] < exe->runtime->graph->nodes[i].range_shift)
            exe->range_shifts[i] = exe->runtime->graph->nodes[i].range_shift;
    exe->events.count = 0;
    size_t n_events   = ag__size_add(ag__size_mul(n_runs, bound->plan->tasks.count), N_SPARE_EVENTS);
    if (!ag__grow(&exe->events.items, &exe->events.capacity, n_events, sizeof(ag__event)))
        return AG__NO_MEMORY();
    return ag__runtime_refresh(exe->runtime);
}
