/* Sets one plan up: compiles its kernels, and gives its ports their memory. */
#include "sched/executable.h"

#include <stdlib.h>

/* Plain buffers lie in one slab, for the sake of huge pages. The odd gap keeps buffers of equal size from
 * falling into the same sets of the cache. */
enum { BUFFER_ALIGN_BYTES = 128, BUFFER_GAP_BYTES = 5 * 128 };

static void *take(ag__bound_plan *bound, size_t count, size_t item_bytes) {
    return ag__arena_alloc(&bound->arena, count + 1, item_bytes);
}

/* ---- Taking down ---- */

static void drop_calls(ag_device *device, const ag__plan *plan, ag__frame *frame) {
    for (size_t i = 0; frame && i < plan->tasks.count; i++) {
        if (frame->tasks[i].call) device->ops->call_destroy(device, frame->tasks[i].call);
        frame->tasks[i].call = NULL;
    }
    if (frame) frame->has_calls = false;
}

static void drop_device_kernels(ag_device *device, ag__bound_plan *bound) {
    for (size_t i = 0; i < AG__MAX_FRAMES; i++)
        drop_calls(device, bound->plan, bound->frames[i]);
    for (size_t i = 0; bound->device_kernels && i < bound->plan->kernels.count; i++) {
        if (bound->device_kernels[i]) device->ops->kernel_destroy(device, bound->device_kernels[i]);
        bound->device_kernels[i] = NULL;
    }
    bound->has_kernels = false;
}

void ag__unbind_plan(ag_device *device, ag__bound_plan *bound) {
    if (!bound->plan) return;
    drop_device_kernels(device, bound);
    for (size_t i = 0; bound->host_kernels && i < bound->plan->kernels.count; i++)
        ag__cpu_kernel_destroy(bound->host_kernels[i]);
    ag__plan_destroy(bound->plan);
    ag__arena_free(&bound->arena);
    *bound = (ag__bound_plan){0};
}

/* ---- Memory ---- */

static size_t slab_share(const ag__plan_buffer *buffer) {
    return buffer->on_device ? 0 : ag__round_up(buffer->size_bytes, BUFFER_ALIGN_BYTES) + BUFFER_GAP_BYTES;
}

size_t ag__slab_bytes(const ag__plan *plan) {
    size_t slab_bytes = 0;
    for (size_t i = 0; i < plan->buffers.count; i++)
        slab_bytes = ag__size_add(slab_bytes, slab_share(&plan->buffers.items[i]));
    return slab_bytes;
}

/* The tightest of the pool's buffers that this plan has not taken yet, or else a new one. */
static ag_status borrow(ag__executable *exe, ag__plan_buffer wanted, ag__buffer *out) {
    ag__pooled_buffer *best = NULL;
    for (ag__pooled_buffer *old = exe->pool.items; old && old < exe->pool.items + exe->pool.count; old++)
        if (!old->is_taken && old->on_device == wanted.on_device &&
            old->buffer.size_bytes >= wanted.size_bytes &&
            (!best || old->buffer.size_bytes < best->buffer.size_bytes))
            best = old;
    if (!best) {
        best = AG__PUSH(&exe->pool);
        if (!best) return AG__NO_MEMORY();
        best->on_device = wanted.on_device;
        ag_status status =
            ag__buffer_create(exe->runtime->device, wanted.size_bytes, wanted.on_device, &best->buffer);
        exe->pool.count -= status != AG_OK;
        AG__TRY(status);
    }
    best->is_taken = true;
    *out           = best->buffer;
    return AG_OK;
}

ag_status ag__fill_pool(ag__executable *exe, ag__plan_spec spec) {
    size_t n_frames  = spec.traits.overlaps && spec.purpose == AG__TRAIN ? AG__MAX_FRAMES : 1;
    spec.traits.bake = false; /* which would read the weights */
    ag__plan *plan;
    AG__TRY(ag__plan_create(exe->runtime->graph, &spec, &plan));
    ag__buffer unused;
    ag_status  status = AG_OK;
    for (size_t frame = 0; frame < n_frames && status == AG_OK; frame++) {
        status = borrow(exe, (ag__plan_buffer){ag__slab_bytes(plan), false}, &unused);
        for (size_t i = 0; i < plan->buffers.count && status == AG_OK; i++)
            if (plan->buffers.items[i].on_device) status = borrow(exe, plan->buffers.items[i], &unused);
    }
    ag__plan_destroy(plan);
    return status;
}

static bool holds(const ag__plan *plan, const ag__frame *frame, const ag__buffer *buffer) {
    for (size_t i = 0; frame && i < plan->buffers.count; i++)
        if (frame->buffers[i].data == buffer->data) return true;
    return frame && frame->slab.data == buffer->data;
}

static ag_status borrow_buffers(ag__executable *exe, ag__frame *frame) {
    const ag__plan *plan = exe->bound.plan;
    for (size_t i = 0; i < exe->pool.count; i++)
        exe->pool.items[i].is_taken = holds(plan, exe->bound.frames[0], &exe->pool.items[i].buffer);
    AG__TRY(borrow(exe, (ag__plan_buffer){ag__slab_bytes(plan), false}, &frame->slab));
    char *next = frame->slab.data;
    for (size_t i = 0; i < plan->buffers.count; i++) {
        const ag__plan_buffer *buffer = &plan->buffers.items[i];
        if (buffer->on_device)
            AG__TRY(borrow(exe, *buffer, &frame->buffers[i]));
        else
            frame->buffers[i] = (ag__buffer){.data = next, .size_bytes = buffer->size_bytes};
        next += slab_share(buffer);
    }
    return AG_OK;
}

static ag_status create_caches(ag_device *device, const ag__plan *plan, ag__caches *caches) {
    while (caches && caches->count < plan->caches.count) {
        ag__cache *cache = AG__PUSH(caches);
        if (!cache) return AG__NO_MEMORY();
        cache->shape     = plan->caches.items[caches->count - 1];
        ag_status status = ag__buffer_create(device, cache->shape.size_bytes, true, &cache->buffer);
        caches->count -= status != AG_OK;
        AG__TRY(status);
    }
    return AG_OK;
}

static ag_status bind_port(ag__executable *exe, ag__frame *frame, const ag__func *func, size_t index,
                           ag__binding binding, ag__bound_task *task) {
    ag__bound_plan  *bound  = &exe->bound;
    const ag__graph *graph  = exe->runtime->graph;
    const ag__port  *port   = ag__port_at(func, index);
    ag__buffer      *buffer = &task->buffers[index];
    char            *base   = NULL;
    switch (binding.kind) {
    case AG__BIND_BUFFER:
        *buffer              = frame->buffers[binding.index];
        task->hazards[index] = &frame->hazards[binding.index];
        break;
    case AG__BIND_CACHE:
        *buffer              = exe->caches->items[binding.index].buffer;
        task->hazards[index] = &bound->hazards[graph->params.count + binding.index];
        break;
    case AG__BIND_WEIGHT:
    case AG__BIND_ROW_SCALES: { /* which follow their weight */
        const ag__weight *weight;
        bool              is_scales = binding.kind == AG__BIND_ROW_SCALES;
        const ag__port   *matrix    = port - is_scales;
        AG__TRY(ag__runtime_weight(exe->runtime, binding.index,
                                   binding.offset / graph->params.items[binding.index].cols,
                                   ag__shape_rows(&ag__op_at(func, matrix->value)->shape), matrix->pitch,
                                   matrix->dtype == AG__I8, &weight));
        *buffer = is_scales ? weight->scales : weight->buffer;
        break;
    }
    case AG__BIND_GRADIENT:
        base                                          = (char *)graph->params.items[binding.index].gradient;
        task->hazards[index]                          = &bound->hazards[binding.index];
        task->hazards[index]->last_task               = (size_t)(task - frame->tasks) + 1;
        task->is_gradient[index - func->inputs.count] = true;
        break;
    case AG__BIND_PARAM: base = graph->params.items[binding.index].data; break;
    case AG__BIND_FEED: base = frame->feeds[binding.index]; break;
    }
    if (base)
        *buffer = (ag__buffer){.data = base + ag__stored_bytes(port->format, port->dtype, binding.offset),
                               .size_bytes = ag__port_bytes(func, port)};
    task->addresses[index] = buffer->data;
    return AG_OK;
}

static ag_status bind_task(ag__executable *exe, ag__frame *frame, const ag__task *task,
                           ag__bound_task *bound_task) {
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
        AG__TRY(bind_port(exe, frame, func, i, task->bindings[i], bound_task));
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
    bound->has_kernels   = status == AG_OK;
    bound->baked_version = exe->runtime->baked_version;
    return status;
}

static ag_status create_calls(ag__executable *exe, ag__frame *frame) {
    ag_device      *device = exe->runtime->device;
    const ag__plan *plan   = exe->bound.plan;
    for (size_t i = 0; !frame->has_calls && i < plan->tasks.count; i++) {
        ag__kernel *kernel = exe->bound.device_kernels[plan->tasks.items[i].kernel];
        if (kernel && !frame->tasks[i].call)
            AG__TRY(device->ops->call_create(device, kernel, frame->tasks[i].buffers, &frame->tasks[i].call));
    }
    frame->has_calls = true;
    return AG_OK;
}

/* ---- The whole ---- */

ag_status ag__bind_device_kernels(ag__executable *exe) {
    if (exe->bound.has_kernels && exe->bound.baked_version == exe->runtime->baked_version) return AG_OK;
    drop_device_kernels(exe->runtime->device, &exe->bound);
    return compile_on_device(exe);
}

static ag_status create_frame(ag__executable *exe, ag__frame **out) {
    ag__bound_plan *bound = &exe->bound;
    const ag__plan *plan  = bound->plan;
    ag__frame      *frame = ag__arena_alloc(&bound->arena, 1, sizeof *frame);
    if (!frame) return AG__NO_MEMORY();
    frame->tasks   = take(bound, plan->tasks.count, sizeof *frame->tasks);
    frame->buffers = take(bound, plan->buffers.count, sizeof *frame->buffers);
    frame->hazards = take(bound, plan->buffers.count, sizeof *frame->hazards);
    if (!frame->tasks || !frame->buffers || !frame->hazards) return AG__NO_MEMORY();
    for (size_t feed = 0; feed < AG__N_FEEDS; feed++) {
        frame->feeds[feed] = take(bound, plan->feed_size[feed], sizeof(float));
        if (!frame->feeds[feed]) return AG__NO_MEMORY();
    }
    AG__TRY(borrow_buffers(exe, frame));
    for (size_t i = 0; i < plan->tasks.count; i++)
        AG__TRY(bind_task(exe, frame, &plan->tasks.items[i], &frame->tasks[i]));
    *out = frame;
    return AG_OK;
}

ag_status ag__bind_frame(ag__executable *exe, size_t index) {
    if (!exe->bound.frames[index]) AG__TRY(create_frame(exe, &exe->bound.frames[index]));
    return create_calls(exe, exe->bound.frames[index]);
}

static ag_status bind_all(ag__executable *exe) {
    ag__runtime    *runtime = exe->runtime;
    ag__bound_plan *bound   = &exe->bound;
    const ag__plan *plan    = bound->plan;
    bound->device_kernels   = take(bound, plan->kernels.count, sizeof(void *));
    bound->host_kernels     = take(bound, plan->kernels.count, sizeof(void *));
    bound->hazards = take(bound, runtime->graph->params.count + plan->caches.count, sizeof *bound->hazards);
    if (!bound->device_kernels || !bound->host_kernels || !bound->hazards) return AG__NO_MEMORY();
    AG__TRY(create_caches(runtime->device, plan, exe->caches));
    AG__TRY(create_frame(exe, &bound->frames[0]));
    for (size_t i = 0; i < plan->kernels.count; i++)
        AG__TRY(compile_on_host(exe, i));
    return AG_OK;
}

ag_status ag__bind_plan(ag__executable *exe, ag__plan *plan) {
    exe->bound.plan  = plan;
    ag_status status = bind_all(exe);
    if (status != AG_OK) ag__unbind_plan(exe->runtime->device, &exe->bound);
    return status;
}
