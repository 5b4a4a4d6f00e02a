/* What lowering makes of the built-in nodes. No kernel runs here. */
#include "lower/plan.h"
#include "model/model.h"
#include "support/small_model.h"

static ag__plan *plan_of(const small_model *m, ag__plan_spec spec) {
    ag__plan *plan;
    spec.traits = m->device->traits;
    spec.batch  = spec.batch ? spec.batch : 1;
    spec.seq    = spec.seq ? spec.seq : 64;
    assert_ok(ag__plan_create(m->model->graph, &spec, &plan));
    return plan;
}

static const ag__func *func_of(const ag__plan *plan, const ag__task *task) {
    return plan->kernels.items[task->kernel].func;
}

#define EACH_TASK(task, plan)                                                                              \
    for (const ag__task *(task) = (plan)->tasks.items; (task) < (plan)->tasks.items + (plan)->tasks.count; \
         (task)++)

/* How often the kernel is called, always on the device and always as the same function. */
static size_t count_calls(const ag__plan *plan, const char *name) {
    size_t count = 0;
    EACH_TASK (task, plan) {
        if (strcmp(task->name, name) != 0) continue;
        assert_string_equal(func_of(plan, task)->name, name);
        assert_int_equal(plan->kernels.items[task->kernel].lane, AG__LANE_DEVICE);
        count++;
    }
    return count;
}

static void all_layers_share_the_six_kernels(void **state) {
    (void)state;
    static const char *const SIX[]  = {"kFwdAttn", "kFwdFFN", "kFFNBwd", "kSdpaBwd1", "kSdpaBwd2", "kQKVb"};
    static const char *const FIVE[] = {"kFwdAttn", "kFwdFFN", "kFFNBwd", "kSdpaBwd1+2", "kQKVb"};
    for (size_t i = 0; i < 5; i++) {
        small_setup setup = SMALL_SETUPS[i];
        size_t      n_kernels[2];
        for (size_t deep = 0; deep < 2; deep++) {
            setup.n_layers   = deep ? 7 : 3;
            small_model m    = small_model_open(&setup);
            ag__plan   *plan = plan_of(&m, (ag__plan_spec){.purpose = AG__TRAIN});
            bool        six  = m.device->traits.primitives_only;
            for (size_t k = 0; k < (six ? 6 : 5); k++)
                assert_int_equal(count_calls(plan, (six ? SIX : FIVE)[k]), setup.n_layers);
            n_kernels[deep] = plan->kernels.count;
            ag__plan_destroy(plan);
            small_model_close(&m);
        }
        assert_int_equal(n_kernels[0], n_kernels[1]);
    }
}

static ag_estimate estimate(const small_setup *setup, size_t seq, bool recompute) {
    small_model        m       = small_model_open(setup);
    ag_trainer_options options = {.size = sizeof options, .seq = seq, .recompute = recompute};
    ag_estimate        result  = AG_INIT(ag_estimate);
    assert_ok(ag_trainer_estimate(m.model, &options, &result));
    small_model_close(&m);
    return result;
}

static void activations_on_the_cpu_grow_linearly_with_the_sequence(void **state) {
    (void)state;
    for (size_t i = 0; i < 3; i++) {
        size_t short_bytes = estimate(&SMALL_SETUPS[i], 4096, false).activation_bytes;
        size_t long_bytes  = estimate(&SMALL_SETUPS[i], 32768, false).activation_bytes;
        assert_in_range(long_bytes, 5 * short_bytes, 8 * short_bytes);
    }
}

static void recomputing_trades_arithmetic_for_memory(void **state) {
    (void)state;
    small_setup setup = {.n_layers = 16};
    ag_estimate kept = estimate(&setup, 1024, false), recomputed = estimate(&setup, 1024, true);
    assert_true(recomputed.activation_bytes < kept.activation_bytes / 2);
    assert_true(recomputed.flops > kept.flops && recomputed.flops < kept.flops * 4 / 3);
}

static size_t buffer_bytes(const small_setup *setup) {
    small_model m     = small_model_open(setup);
    ag__plan   *plan  = plan_of(&m, (ag__plan_spec){.purpose = AG__SCORE});
    size_t      total = 0;
    for (size_t i = 0; i < plan->buffers.count; i++)
        total += plan->buffers.items[i].size_bytes;
    ag__plan_destroy(plan);
    small_model_close(&m);
    return total;
}

static void scoring_takes_no_more_memory_for_more_layers(void **state) {
    (void)state;
    assert_int_equal(buffer_bytes(&(small_setup){.n_layers = 3}),
                     buffer_bytes(&(small_setup){.n_layers = 12}));
}

static size_t count_gradient_writes(const ag__plan *plan, size_t param, bool adds) {
    size_t count = 0;
    EACH_TASK (task, plan)
        for (size_t i = 0; i < func_of(plan, task)->outputs.count; i++) {
            ag__binding binding = task->bindings[func_of(plan, task)->inputs.count + i];
            count += binding.kind == AG__BIND_GRADIENT && binding.index == param && task->adds[i] == adds;
        }
    return count;
}

static void trained_weights_get_one_gradient_and_frozen_ones_none(void **state) {
    (void)state;
    for (size_t i = 0; i < 2 * AG__COUNT(SMALL_SETUPS); i++) {
        small_setup setup = SMALL_SETUPS[i / 2];
        setup.lora_rank   = i % 2 * 3;
        small_model m     = small_model_open(&setup);
        ag__plan   *plan  = plan_of(&m, (ag__plan_spec){.purpose = AG__TRAIN});
        for (size_t p = 0; p < m.model->graph->params.count; p++) {
            const char *name       = ag_model_param_name(m.model, p);
            bool        is_trained = !setup.lora_rank || strstr(name, "lora_");
            assert_int_equal(count_gradient_writes(plan, p, false), is_trained);
            assert_int_equal(count_gradient_writes(plan, p, true),
                             is_trained && strstr(name, "embed_tokens"));
        }
        ag__plan_destroy(plan);
        small_model_close(&m);
    }
}

static void expect_own_buffers(const ag__plan *plan, const ag__task *task) {
    const ag__func *func = func_of(plan, task);
    for (size_t i = 0; i < func->inputs.count + func->outputs.count; i++) {
        if (task->bindings[i].kind != AG__BIND_BUFFER) continue;
        assert_true(ag__port_bytes(func, ag__port_at(func, i)) <=
                    plan->buffers.items[task->bindings[i].index].size_bytes);
        for (size_t j = 0; j < i; j++)
            assert_false(task->bindings[j].kind == AG__BIND_BUFFER &&
                         task->bindings[j].index == task->bindings[i].index);
    }
}

static void each_port_of_a_task_has_a_buffer_of_its_own_that_holds_it(void **state) {
    (void)state;
    static const ag__plan_spec SPECS[] = {
        {.purpose = AG__TRAIN, .batch = 3, .seq = 70},
        {.purpose = AG__TRAIN, .seq = 1, .recompute = true},
        {.purpose = AG__DECODE, .cache_capacity = 128, .is_packed = true, .n_selected = 2, .n_sequences = 2},
        {.purpose = AG__TRAIN, .seq = 128, .is_packed = true, .n_selected = 64, .is_weighted = true}};
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_model m = small_model_open(&SMALL_SETUPS[i]);
        for (size_t s = 0; s < AG__COUNT(SPECS); s++) {
            ag__plan *plan = plan_of(&m, SPECS[s]);
            EACH_TASK (task, plan)
                expect_own_buffers(plan, task);
            ag__plan_destroy(plan);
        }
        small_model_close(&m);
    }
}

static void shapes_beyond_the_device_are_refused_with_the_limit(void **state) {
    (void)state;
    small_model   m    = small_model_open(&(small_setup){.precision = "fp16"});
    ag__plan_spec spec = {.purpose = AG__TRAIN, .batch = 257, .seq = 1, .traits = m.device->traits};
    ag__plan     *plan;
    assert_fails(ag__plan_create(m.model->graph, &spec, &plan), AG_ERR_UNSUPPORTED, "257 windows", "16384");
    assert_null(plan);
    spec.seq = SIZE_MAX;
    assert_fails(ag__plan_create(m.model->graph, &spec, &plan), AG_ERR_UNSUPPORTED, "16384");
    spec.seq = 0;
    assert_fails(ag__plan_create(m.model->graph, &spec, &plan), AG_ERR_INVALID, "at least 1");
    small_model_close(&m);
}

static void attending_head(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "logits", ag_linear(b, "model.embed_tokens", ag_attention(b, x, x, x, 1)));
}

/* It would attend across the windows of a batch. */
static void a_head_cannot_use_attention(void **state) {
    (void)state;
    small_model   m     = small_model_open(SMALL_SETUPS);
    ag__graph    *graph = m.model->graph;
    ag__plan_spec spec  = {.purpose = AG__SCORE, .batch = 2, .seq = 4};
    ag__plan     *plan;
    graph->nodes[graph->n_nodes - 1].type.forward = attending_head;
    assert_fails(ag__plan_create(graph, &spec, &plan), AG_ERR_UNSUPPORTED, "ag_attention", "head");
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_layers_share_the_six_kernels),
        cmocka_unit_test(activations_on_the_cpu_grow_linearly_with_the_sequence),
        cmocka_unit_test(recomputing_trades_arithmetic_for_memory),
        cmocka_unit_test(scoring_takes_no_more_memory_for_more_layers),
        cmocka_unit_test(trained_weights_get_one_gradient_and_frozen_ones_none),
        cmocka_unit_test(each_port_of_a_task_has_a_buffer_of_its_own_that_holds_it),
        cmocka_unit_test(shapes_beyond_the_device_are_refused_with_the_limit),
        cmocka_unit_test(a_head_cannot_use_attention),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
