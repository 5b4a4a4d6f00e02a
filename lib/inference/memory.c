#include "inference/memory.h"

#include "base/machine.h"
#include "cpu/cpu.h"
#include "graph/token_use.h"
#include "inference/packing.h"
#include "model/model.h"

#include <stdio.h>
#include <stdlib.h>

static ag_status count_weight_copies(const ag__graph *graph, const ag__plan *plan, ag__plan_memory *out) {
    size_t *counted_end = calloc(graph->params.count + 1, sizeof *counted_end);
    if (!counted_end) return AG__NO_MEMORY();
    for (size_t t = 0; t < plan->tasks.count; t++) {
        const ag__task *task = &plan->tasks.items[t];
        const ag__func *func = plan->kernels.items[task->kernel].func;
        for (size_t i = 0; i < func->inputs.count; i++) {
            ag__binding binding = task->bindings[i];
            if (binding.kind != AG__BIND_WEIGHT || binding.offset < counted_end[binding.index]) continue;
            counted_end[binding.index] = binding.offset + 1;
            out->weight_copies += ag__port_bytes(func, &func->inputs.items[i]);
            const ag__param *param = &graph->params.items[binding.index];
            if (param->is_mapped && !param->trainable && binding.offset == 0)
                out->released += ag__param_final_bytes(param);
        }
    }
    free(counted_end);
    return AG_OK;
}

/* A baked kernel holds its own copy of each weight that it reads, so the backward pass has a second one.
 * While a kernel is compiled, its weights are also in its expanded form and in its blob file. */
static size_t baked_bytes(const ag__plan *plan) {
    size_t total = 0, largest = 0;
    for (size_t t = 0; t < plan->tasks.count; t++) {
        const ag__task *task = &plan->tasks.items[t];
        const ag__func *func = plan->kernels.items[task->kernel].func;
        size_t          own  = 0;
        for (size_t i = 0; i < func->inputs.count; i++)
            if (task->bindings[i].kind == AG__BIND_WEIGHT)
                own += ag__port_bytes(func, &func->inputs.items[i]);
        total += own;
        largest = ag__max(largest, own);
    }
    return total + largest;
}

/* What one lane's kernels need inside. Compiling for the CPU is quick, and its memory is never touched. */
static ag_status count_on_cpu(const ag_device *device, const ag__func *const *funcs, size_t n_funcs,
                              ag__lane lane, ag__cpu *cpu) {
    ag__cpu_mode mode = lane == AG__LANE_QUEUE                                            ? AG__CPU_CBLAS
                        : lane == AG__LANE_DEVICE && device->traits.precision == AG__BF16 ? AG__CPU_BF16
                                                                                          : AG__CPU_EXACT;
    for (size_t i = 0; i < n_funcs; i++) {
        ag__cpu_kernel *kernel;
        AG__TRY(ag__cpu_compile(cpu, funcs[i], mode, &kernel));
        ag__cpu_kernel_destroy(kernel);
    }
    return AG_OK;
}

/* The kernels of the device and the host share one scratch, where both run on the CPU. The queue has its own.
 */
static ag_status count_scratch(const ag_device *device, const ag__plan *plan, size_t *total_bytes) {
    static const ag__lane lanes[] = {AG__LANE_DEVICE, AG__LANE_HOST, AG__LANE_QUEUE};
    const ag__func      **funcs   = calloc(plan->tasks.count, sizeof(void *));
    ag__cpu              *cpus[2] = {0};
    const char           *isa     = ag__cpu_isa_name(device->host);
    ag_status status = funcs ? ag__cpu_create(isa, device->host->n_threads, &cpus[0]) : AG__NO_MEMORY();
    if (status == AG_OK) status = ag__cpu_create(isa, 1, &cpus[1]);
    for (size_t l = 0; status == AG_OK && l < AG__COUNT(lanes); l++) {
        size_t n_funcs = 0;
        bool   by_task = device->traits.bake && lanes[l] == AG__LANE_DEVICE; /* layers then share no kernel */
        for (size_t i = 0; i < (by_task ? plan->tasks.count : plan->kernels.count); i++) {
            const ag__plan_kernel *kernel = &plan->kernels.items[by_task ? plan->tasks.items[i].kernel : i];
            if (kernel->lane == lanes[l]) funcs[n_funcs++] = kernel->func;
        }
        status = lanes[l] == AG__LANE_DEVICE && device->ops->count_memory
                     ? device->ops->count_memory(device, funcs, n_funcs, total_bytes)
                     : count_on_cpu(device, funcs, n_funcs, lanes[l], cpus[lanes[l] == AG__LANE_QUEUE]);
    }
    for (size_t i = 0; i < AG__COUNT(cpus); i++) {
        if (cpus[i])
            *total_bytes +=
                cpus[i]->temporaries.size_bytes + cpus[i]->workspaces.size_bytes + cpus[i]->panels.size_bytes;
        ag__cpu_destroy(cpus[i]);
    }
    free(funcs);
    return status;
}

ag_status ag__plan_memory_count(const ag_model *model, const ag__plan *plan, ag__plan_memory *out) {
    *out = (ag__plan_memory){0};
    for (size_t i = 0; i < plan->buffers.count; i++)
        out->activations += plan->buffers.items[i].size_bytes;
    for (size_t feed = 0; feed < AG__N_FEEDS; feed++)
        out->activations += plan->feed_size[feed] * sizeof(float);
    for (size_t i = 0; i < plan->caches.count; i++)
        out->caches += plan->caches.items[i].size_bytes;
    if (model->device->traits.bake)
        out->weight_copies = baked_bytes(plan);
    else
        AG__TRY(count_weight_copies(model->graph, plan, out));
    return count_scratch(model->device, plan, &out->activations);
}

static ag_status count_for_spec(const ag_model *model, ag__plan_spec spec, ag__plan_memory *out) {
    spec.traits.bake = false; /* which would read the weights */
    ag__plan *plan;
    AG__TRY(ag__plan_create(model->graph, &spec, &plan));
    ag_status status = ag__plan_memory_count(model, plan, out);
    ag__plan_destroy(plan);
    return status;
}

ag_status ag__score_memory_count(const ag_model *model, size_t batch, size_t seq, size_t packed_tokens,
                                 ag__plan_memory *out) {
    ag__plan_spec spec = {AG__SCORE, batch, seq, .traits = model->device->traits};
    AG__TRY(ag__plan_check_shape(&spec));
    AG__TRY(ag__find_token_use(model->graph));
    size_t n_tokens = ag__min(packed_tokens, batch * seq);
    if (n_tokens && !model->graph->token_use.mixing_node) spec = ag__packed_spec(&spec, n_tokens, n_tokens);
    return count_for_spec(model, spec, out);
}

bool ag__has_weight_copies(const ag_model *model) {
    for (size_t i = 0; i < model->graph->params.count; i++)
        if (model->runtime->params[i].weights || model->runtime->params[i].int8_weights) return true;
    return false;
}

/* Mapped weights are left out, since the system can drop their pages and read them again. */
ag_status ag__decoder_check_memory(const ag_model *model, ag__plan_spec spec) {
    ag__plan_memory memory;
    AG__TRY(count_for_spec(model, spec, &memory));
    char what[64];
    snprintf(what, sizeof what, "running the model on %zu tokens", spec.n_sequences * spec.cache_capacity);
    size_t copies = ag__has_weight_copies(model) ? 0 : memory.weight_copies;
    return ag__memory_check((double)memory.activations + (double)memory.caches + (double)copies, what,
                            memory.caches > copies ? "use a shorter text" : "use a smaller model");
}
