/* Sets a pass up: compiles a plan's kernels, and gives its ports their memory. */
#include "sched/pass.h"

#include <math.h>
#include <stdlib.h>

/* Plain slots lie in one slab, for the sake of huge pages. The odd gap keeps buffers of equal size from
 * falling into the same sets of the cache. */
enum { SLOT_ALIGN_BYTES = 128, SLOT_GAP_BYTES = 5 * 128, N_SPARE_EVENTS = 8 };

static void *take(ag__binding *bound, size_t count, size_t item_bytes) {
    return ag__arena_alloc(&bound->arena, count + 1, item_bytes);
}

/* ---- Taking down ---- */

static void drop_device_kernels(ag__pass *pass) {
    ag_device   *device = pass->engine->device;
    ag__binding *bound  = &pass->bound;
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

static void unbind(ag__pass *pass) {
    ag__binding *bound = &pass->bound;
    if (!bound->plan) return;
    drop_device_kernels(pass);
    for (size_t i = 0; bound->host_kernels && i < bound->plan->kernels.count; i++)
        ag__cpu_kernel_destroy(bound->host_kernels[i]);
    for (size_t i = 0; bound->slots && i < bound->plan->slots.count; i++)
        if (bound->plan->slots.items[i].on_device) ag__buffer_destroy(pass->engine->device, &bound->slots[i]);
    ag__buffer_destroy(pass->engine->device, &bound->slab);
    ag__plan_destroy(bound->plan);
    ag__arena_free(&bound->arena);
    *bound = (ag__binding){0};
}

void ag__caches_free(ag_device *device, ag__caches *caches) {
    for (size_t i = 0; i < caches->count; i++)
        ag__buffer_destroy(device, &caches->buffers[i]);
    free(caches->buffers);
    *caches = (ag__caches){0};
}

void ag__pass_destroy(ag__pass *pass) {
    if (!pass) return;
    ag__queue_destroy(pass->queue);
    unbind(pass);
    ag__cpu_destroy(pass->queue_cpu);
    free(pass->events.items);
    free(pass->range_shifts);
    free(pass);
}

/* ---- Memory ---- */

static size_t slab_share(const ag__slot *slot) {
    return slot->on_device ? 0 : ag__round_up(slot->size_bytes, SLOT_ALIGN_BYTES) + SLOT_GAP_BYTES;
}

static ag_status create_slots(ag_device *device, ag__binding *bound) {
    const ag__plan *plan       = bound->plan;
    size_t          slab_bytes = 0;
    for (size_t i = 0; i < plan->slots.count; i++)
        slab_bytes = ag__size_add(slab_bytes, slab_share(&plan->slots.items[i]));
    AG__TRY(ag__buffer_create(device, slab_bytes, false, &bound->slab));
    char *next = bound->slab.data;
    for (size_t i = 0; i < plan->slots.count; i++) {
        const ag__slot *slot = &plan->slots.items[i];
        if (slot->on_device)
            AG__TRY(ag__buffer_create(device, slot->size_bytes, true, &bound->slots[i]));
        else
            bound->slots[i] = (ag__buffer){.data = next, .size_bytes = slot->size_bytes};
        next += slab_share(slot);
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

static ag_status bind_port(ag__pass *pass, const ag__func *func, size_t index, ag__site site,
                           ag__bound_task *task) {
    ag__binding     *bound   = &pass->bound;
    const ag__graph *graph   = pass->engine->graph;
    const ag__port  *port    = ag__port_at(func, index);
    ag__buffer      *buffer  = &task->buffers[index];
    size_t           n_slots = bound->plan->slots.count;
    char            *base    = NULL;
    switch (site.kind) {
    case AG__AT_SLOT:
        *buffer              = bound->slots[site.index];
        task->hazards[index] = &bound->hazards[site.index];
        break;
    case AG__AT_CACHE:
        *buffer              = pass->caches->buffers[site.index];
        task->hazards[index] = &bound->hazards[n_slots + graph->params.count + site.index];
        break;
    case AG__AT_WEIGHT: {
        const ag__weight *weight;
        AG__TRY(
            ag__engine_weight(pass->engine, site.index, site.offset / graph->params.items[site.index].cols,
                              ag__shape_rows(&ag__op_at(func, port->value)->shape), port->pitch, &weight));
        *buffer = weight->buffer;
        break;
    }
    case AG__AT_GRADIENT:
        base                                          = (char *)graph->params.items[site.index].gradient;
        task->hazards[index]                          = &bound->hazards[n_slots + site.index];
        task->hazards[index]->last_task               = (size_t)(task - bound->tasks) + 1;
        task->is_gradient[index - func->inputs.count] = true;
        break;
    case AG__AT_PARAM: base = graph->params.items[site.index].data; break;
    case AG__AT_FEED: base = bound->feeds[site.index]; break;
    }
    if (base)
        *buffer = (ag__buffer){.data       = base + site.offset * ag__dtype_bytes(port->dtype),
                               .size_bytes = ag__port_bytes(func, port)};
    task->addresses[index] = buffer->data;
    return AG_OK;
}

static ag_status bind_task(ag__pass *pass, const ag__task *task, ag__bound_task *bound_task) {
    const ag__func *func    = pass->bound.plan->kernels.items[task->kernel].func;
    size_t          n_ports = func->inputs.count + func->outputs.count;
    *bound_task             = (ag__bound_task){
                    .n_ports     = n_ports,
                    .buffers     = take(&pass->bound, n_ports, sizeof(ag__buffer)),
                    .addresses   = take(&pass->bound, n_ports, sizeof(void *)),
                    .hazards     = take(&pass->bound, n_ports, sizeof(void *)),
                    .is_gradient = take(&pass->bound, func->outputs.count, sizeof(bool)),
    };
    if (!bound_task->buffers || !bound_task->addresses || !bound_task->hazards || !bound_task->is_gradient)
        return AG__NO_MEMORY();
    for (size_t i = 0; i < n_ports; i++)
        AG__TRY(bind_port(pass, func, i, task->sites[i], bound_task));
    return AG_OK;
}

/* ---- Kernels ---- */

static ag_status compile_on_host(ag__pass *pass, size_t index) {
    const ag__plan_kernel *kernel = &pass->bound.plan->kernels.items[index];
    ag__cpu               *host   = pass->engine->device->host;
    ag__cpu_kernel       **out    = &pass->bound.host_kernels[index];
    if (kernel->lane == AG__LANE_DEVICE) return AG_OK;
    if (kernel->lane != AG__LANE_QUEUE) {
        bool is_bf16 = kernel->lane == AG__LANE_DIRECT && pass->spec.traits.precision == AG__BF16;
        return ag__cpu_compile(host, kernel->func, is_bf16 ? AG__CPU_BF16 : AG__CPU_EXACT, out);
    }
    if (!pass->queue_cpu) AG__TRY(ag__cpu_create(ag__cpu_isa_name(host), 1, &pass->queue_cpu));
    if (!pass->queue) AG__TRY(ag__queue_create("anegrad.dw", &pass->queue));
    return ag__cpu_compile(pass->queue_cpu, kernel->func, AG__CPU_CBLAS, out);
}

static ag_status compile_on_device(ag__pass *pass) {
    ag_device       *device  = pass->engine->device;
    ag__binding     *bound   = &pass->bound;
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
    bound->baked_version = pass->engine->baked_version;
    return status;
}

/* ---- The whole ---- */

static ag_status bind_plan(ag__pass *pass) {
    ag__engine  *engine = pass->engine;
    ag__binding *bound  = &pass->bound;
    ag__plan    *plan;
    AG__TRY(ag__plan_create(engine->graph, &pass->spec, &plan));
    bound->plan           = plan;
    bound->layout_version = engine->layout_version;
    bound->device_kernels = take(bound, plan->kernels.count, sizeof(void *));
    bound->host_kernels   = take(bound, plan->kernels.count, sizeof(void *));
    bound->tasks          = take(bound, plan->tasks.count, sizeof *bound->tasks);
    bound->slots          = take(bound, plan->slots.count, sizeof *bound->slots);
    bound->hazards = take(bound, plan->slots.count + engine->graph->params.count + plan->cache_bytes.count,
                          sizeof *bound->hazards);
    if (!bound->device_kernels || !bound->host_kernels || !bound->tasks || !bound->slots || !bound->hazards)
        return AG__NO_MEMORY();
    for (size_t feed = 0; feed < AG__N_FEEDS; feed++) {
        bound->feeds[feed] = take(bound, plan->feed_size[feed], sizeof(float));
        if (!bound->feeds[feed]) return AG__NO_MEMORY();
    }
    AG__TRY(create_slots(engine->device, bound));
    AG__TRY(create_caches(engine->device, plan, pass->caches));
    for (size_t i = 0; i < plan->tasks.count; i++)
        AG__TRY(bind_task(pass, &plan->tasks.items[i], &bound->tasks[i]));
    for (size_t i = 0; i < plan->kernels.count; i++)
        AG__TRY(compile_on_host(pass, i));
    ag__pass_feed_positions(pass, 0);
    return AG_OK;
}

static ag_status catch_up(ag__pass *pass) {
    ag__binding *bound = &pass->bound;
    if (bound->plan && bound->layout_version == pass->engine->layout_version) return AG_OK;
    unbind(pass);
    ag_status status = bind_plan(pass);
    if (status != AG_OK) unbind(pass);
    return status;
}

ag_status ag__pass_create(ag__engine *engine, ag__plan_spec spec, ag__caches *caches, ag__pass **out) {
    ag__pass *pass = *out = calloc(1, sizeof *pass);
    if (!pass) return AG__NO_MEMORY();
    spec.traits        = engine->device->traits;
    *pass              = (ag__pass){.engine = engine, .spec = spec, .caches = caches};
    pass->range_shifts = calloc(engine->graph->n_nodes, sizeof *pass->range_shifts);
    ag_status status   = pass->range_shifts ? catch_up(pass) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__pass_destroy(pass);
    *out = NULL;
    return status;
}

ag_status ag__pass_begin(ag__pass *pass, size_t n_runs) {
    ag__binding *bound = &pass->bound;
    AG__TRY(catch_up(pass));
    if (!bound->has_calls || bound->baked_version != pass->engine->baked_version) {
        drop_device_kernels(pass);
        AG__TRY(compile_on_device(pass));
    }
    for (size_t i = 0; i < pass->engine->graph->n_nodes; i++)
        if (pass->range_shifts[i] < pass->engine->graph->nodes[i].range_shift)
            pass->range_shifts[i] = pass->engine->graph->nodes[i].range_shift;
    pass->events.count = 0;
    size_t n_events    = ag__size_add(ag__size_mul(n_runs, bound->plan->tasks.count), N_SPARE_EVENTS);
    if (!ag__grow(&pass->events.items, &pass->events.capacity, n_events, sizeof(ag__event)))
        return AG__NO_MEMORY();
    return ag__engine_refresh(pass->engine);
}

/* ---- Feeds ---- */

static void feed_ids(const ag__pass *pass, ag__feed feed, size_t n_windows, size_t length, const int32_t *ids,
                     int32_t padding) {
    int32_t *to     = pass->bound.feeds[feed];
    size_t   stride = pass->bound.plan->padded_seq;
    for (size_t i = 0; i < pass->bound.plan->feed_size[feed]; i++)
        to[i] =
            i / stride < n_windows && i % stride < length ? ids[i / stride * length + i % stride] : padding;
}

void ag__pass_feed_windows(ag__pass *pass, size_t n_windows, size_t length, const int32_t *tokens,
                           const int32_t *targets) {
    feed_ids(pass, AG__TOKENS, n_windows, length, tokens, 0);
    if (targets) feed_ids(pass, AG__TARGETS, n_windows, length, targets, AG_NO_TARGET);
}

/* The angle is rounded to fp32, as transformers rounds it. */
void ag__pass_feed_positions(ag__pass *pass, size_t first) {
    const ag__plan *plan    = pass->bound.plan;
    float          *cosines = pass->bound.feeds[AG__COSINES], *sines = pass->bound.feeds[AG__SINES];
    size_t          width = plan->spec.batch * plan->padded_seq;
    for (size_t i = 0; i < plan->feed_size[AG__COSINES]; i++) {
        float angle =
            (float)(first + i % width % plan->padded_seq) * pass->engine->graph->rope_frequencies[i / width];
        cosines[i] = cosf(angle);
        sines[i]   = sinf(angle);
    }
}
