/* Lowering: a row of passes turns a graph into a plan. */
#include "lower/passes.h"
#include "lower/policy.h"

#include <stdlib.h>

typedef struct pass {
    const char *name;
    void (*run)(ag__step_ir *step);
} pass;

static const pass PASSES[] = {
    {"build", ag__build},
    {"scale", ag__scale_ranges},
    {"autodiff", ag__autodiff},
    {"recompute", ag__recompute},
    {"legalize", ag__legalize},
    {"place", ag__place_ops},
    {"dequantize", ag__dequantize_weights},
    {"probe", ag__add_probes},
    {"partition", ag__partition},
    {"rematerialize", ag__rematerialize},
    {"outline", ag__outline},
    {"buffers", ag__share_buffers},
};

static ag_status run_passes(ag__step_ir *step, size_t n_passes, ag__string *text) {
    bool is_placed = false;
    for (size_t i = 0; i < n_passes && ag__step_is_ok(step); i++) {
        PASSES[i].run(step);
        is_placed |= PASSES[i].run == ag__place_ops;
    }
    if (text) ag__step_print(step, is_placed, text);
    ag_status status = ag__func_status(step->func);
    if (status == AG_OK || status == AG_ERR_MEMORY) return status;
    return AG__CONTEXT(status, "node \"%s\"", step->graph->nodes[step->failed_node].type.name);
}

bool ag__plan_spec_equal(const ag__plan_spec *a, const ag__plan_spec *b) {
    return a->purpose == b->purpose && a->batch == b->batch && a->seq == b->seq &&
           a->cache_capacity == b->cache_capacity && a->recompute == b->recompute && a->policy == b->policy &&
           a->is_packed == b->is_packed && a->n_selected == b->n_selected &&
           a->is_weighted == b->is_weighted && a->n_sequences == b->n_sequences &&
           a->skips_loss == b->skips_loss && a->gives_logits == b->gives_logits &&
           a->hidden_end == b->hidden_end && a->skips_adapter == b->skips_adapter &&
           a->matrix_dtype == b->matrix_dtype && a->traits.int8_inputs == b->traits.int8_inputs;
}

/* Padding would enter the sums of a node that mixes tokens. Its ports are still padded, but no op sees that.
 */
size_t ag__padded_seq(const ag__graph *graph, const ag__plan_spec *spec) {
    return graph->token_use.mixing_node && !spec->is_packed ? spec->seq
                                                            : ag__device_pitch(&spec->traits, spec->seq);
}

ag_status ag__plan_check_shape(const ag__plan_spec *spec) {
    size_t padded_seq = ag__device_pitch(&spec->traits, spec->seq),
           n_tokens   = ag__size_mul(spec->batch, padded_seq);
    if (!spec->batch || !spec->seq)
        return AG__FAIL(AG_ERR_INVALID, "the batch and the sequence must be at least 1");
    size_t limit = spec->traits.max_extent ? spec->traits.max_extent : (size_t)1 << 24;
    if (spec->seq > limit || n_tokens > limit)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "%zu windows of %zu tokens are more than the %zu tokens that %s takes at once: use a "
                        "smaller batch, and accumulate",
                        spec->batch, spec->seq, limit, spec->traits.max_extent ? "the ANE" : "a kernel");
    size_t longest = limit - (spec->traits.max_extent ? padded_seq : 0);
    if (ag__size_mul(spec->cache_capacity, spec->n_sequences) > longest)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "a context of %zu tokens is more than this device's %zu",
                        ag__size_mul(spec->cache_capacity, spec->n_sequences), longest);
    return AG_OK;
}

static ag_status lower(ag__graph *graph, ag__plan *plan, size_t n_passes, ag__string *text) {
    ag__step_ir step = {.graph = graph, .plan = plan, .traits = &plan->spec.traits};
    AG__TRY(ag__plan_check_shape(&plan->spec));
    AG__TRY(ag__find_token_use(graph));
    plan->padded_seq = ag__padded_seq(graph, &plan->spec);
    AG__TRY(ag__choose_policy(&step));
    AG__TRY(ag__func_create("", &step.func));
    ag__tag(&step, 0, (ag__op_info){0});
    ag_status status = run_passes(&step, n_passes, text);
    plan->arena      = step.func->arena; /* the kernels borrow masks and names from it */
    step.func->arena = (ag__arena){0};
    ag__func_destroy(step.func);
    free(step.infos.items);
    free(step.calls.items);
    free(step.shared_feeds.items);
    free(step.groups.items);
    return status;
}

static ag_status create(ag__graph *graph, const ag__plan_spec *spec, size_t n_passes, ag__string *text,
                        ag__plan **out) {
    ag__plan *plan = *out = calloc(1, sizeof *plan);
    if (!plan) return AG__NO_MEMORY();
    plan->spec       = *spec;
    ag_status status = lower(graph, plan, n_passes, text);
    if (status == AG_OK) return AG_OK;
    ag__plan_destroy(plan);
    *out = NULL;
    return status;
}

ag_status ag__plan_create(ag__graph *graph, const ag__plan_spec *spec, ag__plan **out) {
    return create(graph, spec, AG__COUNT(PASSES), NULL, out);
}

ag_status ag__plan_check(ag__graph *graph, const ag__plan_spec *spec) {
    size_t n_passes = 1;
    while (PASSES[n_passes - 1].run != ag__autodiff)
        n_passes++;
    ag__plan *plan;
    AG__TRY(create(graph, spec, n_passes, NULL, &plan));
    ag__plan_destroy(plan);
    return AG_OK;
}

static ag_status refuse_pass(const char *name) {
    ag__string names = {0};
    for (size_t i = 0; i < AG__COUNT(PASSES); i++)
        ag__string_printf(&names, "%s%s", i ? ", " : "", PASSES[i].name);
    ag__set_error("there is no pass \"%s\": the passes are %s", name, names.failed ? "..." : names.data);
    free(names.data);
    return AG_ERR_INVALID;
}

ag_status ag__plan_print_after(ag__graph *graph, const ag__plan_spec *spec, const char *name,
                               ag__string *text) {
    size_t index = 0;
    while (index < AG__COUNT(PASSES) && strcmp(PASSES[index].name, name) != 0)
        index++;
    if (index == AG__COUNT(PASSES)) return refuse_pass(name);
    ag__plan *plan;
    AG__TRY(create(graph, spec, index + 1, text, &plan));
    ag__plan_destroy(plan);
    return AG_OK;
}

void ag__plan_destroy(ag__plan *plan) {
    if (!plan) return;
    for (size_t i = 0; i < plan->kernels.count; i++)
        ag__func_destroy(plan->kernels.items[i].func);
    free(plan->kernels.items);
    free(plan->tasks.items);
    free(plan->buffers.items);
    free(plan->caches.items);
    free(plan->probes.items);
    ag__arena_free(&plan->arena);
    free(plan);
}
