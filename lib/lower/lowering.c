#include "lower/lowering.h"

#include <stdlib.h>

static void *checked(ag__lowering *l, void *pushed) {
    if (!pushed) ag__func_fail(l->whole, AG_ERR_MEMORY, "out of memory");
    return pushed;
}

static void begin(ag__lowering *l, ag__label label) {
    ag__label *slot = checked(l, AG__PUSH(&l->labels));
    if (!slot) return;
    *slot           = label;
    l->whole->label = (uint32_t)(l->labels.count - 1);
}

void ag__begin_kernel(ag__lowering *l, ag__lane lane, const char *name) {
    begin(l, (ag__label){lane, name, l->node, false});
}

void ag__begin_weight_gradients(ag__lowering *l) {
    ag__lane lane = l->traits->host_dw     ? AG__LANE_QUEUE
                    : l->traits->own_ports ? AG__LANE_DEVICE
                                           : AG__LANE_DIRECT;
    begin(l, (ag__label){lane, lane == AG__LANE_QUEUE ? "dW" : "kDW", l->node, true});
}

ag__lane ag__lane_of(const ag__lowering *l, ag__id value) {
    return l->labels.items[ag__op_at(l->whole, value)->label].lane;
}

ag__id ag__source(ag__lowering *l, ag__binding site, ag__shape shape) {
    ag__id        value  = ag__emit(l->whole, (ag__op){.code = AG__OP_INPUT, .shape = shape});
    ag__terminal *source = value ? checked(l, AG__PUSH(&l->sources)) : NULL;
    if (source) *source = (ag__terminal){value, site};
    return value;
}

ag__id ag__shared_feed(ag__lowering *l, ag__feed feed, ag__shape shape) {
    if (l->feeds[feed] && ag__shape_equal(&ag__op_at(l->whole, l->feeds[feed])->shape, &shape))
        return l->feeds[feed];
    if (l->feeds[feed])
        return ag__func_fail(l->whole, AG_ERR_UNSUPPORTED,
                             "a head that is run in pieces cannot use tokens or positions");
    ag__id value = ag__source(l, (ag__binding){AG__BIND_FEED, feed, 0}, shape);
    if (l->traits->own_ports && (feed == AG__COSINES || feed == AG__SINES || feed == AG__CACHE_MASK)) {
        ag__begin_kernel(l, AG__LANE_HOST, "residual");
        value = ag__unary(l->whole, AG__OP_COPY, value);
    }
    return l->feeds[feed] = value;
}

void ag__sink(ag__lowering *l, ag__binding site, ag__id value) {
    ag__terminal *sink = value ? checked(l, AG__PUSH(&l->sinks)) : NULL;
    if (sink) *sink = (ag__terminal){value, site};
}

void ag__keep_wide(ag__lowering *l, ag__id value) {
    ag__id *slot = checked(l, AG__PUSH(&l->wide));
    if (slot) *slot = value;
}

void ag__watch_value(ag__lowering *l, ag__id value, bool is_gradient) {
    if (!l->traits->own_ports || !value || ag__lane_of(l, value) != AG__LANE_DEVICE) return;
    ag__watch *watch = checked(l, AG__PUSH(&l->plan->watches));
    if (!watch) return;
    *watch = (ag__watch){l->node, is_gradient};
    ag__sink(l, (ag__binding){AG__BIND_FEED, AG__PEAKS, l->plan->watches.count - 1},
             ag__unary(l->whole, AG__OP_PEAK, value));
}

static ag_status check_shape(const ag__plan *plan) {
    const ag__plan_spec *spec     = &plan->spec;
    size_t               n_tokens = ag__size_mul(spec->batch, plan->padded_seq);
    if (!spec->batch || !spec->seq)
        return AG__FAIL(AG_ERR_INVALID, "the batch and the sequence must be at least 1");
    size_t limit = spec->traits.own_ports ? AG__ANE_MAX_EXTENT : (size_t)1 << 24;
    if (spec->seq > limit || n_tokens > limit)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "%zu windows of %zu tokens are more than the %zu tokens that %s takes at once: use a "
                        "smaller batch, and accumulate",
                        spec->batch, spec->seq, limit, spec->traits.own_ports ? "the ANE" : "a kernel");
    if (spec->cache_capacity > limit - (spec->traits.own_ports ? plan->padded_seq : 0))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "a context of %zu tokens is more than this device's %zu",
                        spec->cache_capacity, limit - (spec->traits.own_ports ? plan->padded_seq : 0));
    return AG_OK;
}

static ag_status lower(ag__lowering *l) {
    AG__TRY(check_shape(l->plan));
    AG__TRY(ag__func_create("", &l->whole));
    ag__begin_kernel(l, AG__LANE_HOST, "");
    AG__TRY(ag__func_status(l->whole));
    ag__lower_graph(l);
    ag_status status = ag__func_status(l->whole);
    if (status != AG_OK) return AG__CONTEXT(status, "node \"%s\"", l->graph->nodes[l->node].type.name);
    AG__TRY(ag__cut_stages(l));
    return ag__share_slots(l->plan);
}

ag_status ag__plan_create(ag__graph *graph, const ag__plan_spec *spec, ag__plan **out) {
    ag__plan *plan = *out = calloc(1, sizeof *plan);
    if (!plan) return AG__NO_MEMORY();
    plan->spec       = *spec;
    plan->padded_seq = spec->traits.own_ports ? ag__round_up(spec->seq, AG__ANE_ROW_ALIGN) : spec->seq;

    ag__lowering l      = {.graph = graph, .plan = plan, .traits = &plan->spec.traits};
    ag_status    status = lower(&l);
    if (l.whole) {
        plan->arena    = l.whole->arena; /* the kernels borrow masks and names from it */
        l.whole->arena = (ag__arena){0};
    }
    ag__func_destroy(l.whole);
    free(l.labels.items);
    free(l.sources.items);
    free(l.sinks.items);
    free(l.wide.items);
    if (status == AG_OK) return AG_OK;
    ag__plan_destroy(plan);
    *out = NULL;
    return status;
}

void ag__plan_destroy(ag__plan *plan) {
    if (!plan) return;
    for (size_t i = 0; i < plan->kernels.count; i++)
        ag__func_destroy(plan->kernels.items[i].func);
    free(plan->kernels.items);
    free(plan->tasks.items);
    free(plan->slots.items);
    free(plan->cache_bytes.items);
    free(plan->watches.items);
    ag__arena_free(&plan->arena);
    free(plan);
}
