/* How examples are shared out among passes, and that packing changes no result. */
#include "base/random.h"
#include "support/small_model.h"
#include "train/trainer.h"

#include <stdlib.h>

enum { MAX_EXAMPLES = 24, MAX_LENGTH = 40 };

typedef struct examples {
    size_t   lengths[MAX_EXAMPLES];
    int32_t  tokens[MAX_EXAMPLES * MAX_LENGTH], targets[MAX_EXAMPLES * MAX_LENGTH];
    size_t   n_tokens;
    ag_batch batch;
} examples;

/* The first n_shared tokens are the same in all such examples. Those from n_prompt on are trained. */
static void add(examples *e, size_t length, size_t n_shared, size_t n_prompt) {
    for (size_t i = 0; i < length; i++, e->n_tokens++) {
        size_t own = i == n_shared ? e->batch.n_examples + 1 : ag__hash_word(e->batch.n_examples, i);
        e->tokens[e->n_tokens]  = i < n_shared ? 0 : (int32_t)(own % SMALL_VOCAB);
        e->targets[e->n_tokens] = i < n_prompt ? AG_NO_TARGET : small_tokens()[i + own % 2];
    }
    e->lengths[e->batch.n_examples] = length;
    e->batch =
        (ag_batch){sizeof(ag_batch), e->batch.n_examples + 1, e->lengths, e->tokens, .targets = e->targets};
}

static size_t count_passes(const small_model *m, const examples *e) {
    assert_ok(ag_trainer_backward(m->trainer, &e->batch));
    size_t n_passes = m->trainer->pending.n_passes;
    assert_ok(ag_trainer_update(m->trainer, NULL));
    return n_passes;
}

static void examples_take_as_few_passes_as_hold_them(void **state) {
    (void)state;
    small_model m = small_model_open(SMALL_SETUPS);
    small_model_train(&m, (ag_trainer_options){.seq = 20, .batch = 2});
    examples apart = {0}, sharing = {0};
    for (size_t i = 0; i < 6; i++) /* in this order, taking them as they come would need four */
        add(&apart, (size_t[]){10, 15, 20, 20, 25, 30}[i], 0, 0);
    assert_int_equal(count_passes(&m, &apart), 3);
    for (size_t i = 0; i < 5; i++)
        add(&sharing, 32, 30, 30);
    assert_int_equal(count_passes(&m, &sharing), 1);
    add(&sharing, 31, 30, 30);
    assert_int_equal(count_passes(&m, &sharing), 2);
    small_model_close(&m);
}

static void a_pass_is_as_wide_as_its_tokens_whatever_the_seq(void **state) {
    (void)state;
    static int32_t tokens[2 * 4096], targets[2 * 4096];
    small_model    m = small_model_open(SMALL_SETUPS);
    small_model_train(&m, (ag_trainer_options){.seq = 4096});
    for (size_t i = 0; i < AG__COUNT(tokens); i++) {
        tokens[i]  = small_tokens()[i % 4093];
        targets[i] = i % 4096 >= 17 && i % 4096 < 22 ? 1 : AG_NO_TARGET;
    }
    ag_step_result result = AG_INIT(ag_step_result);
    assert_ok(ag_trainer_step(m.trainer, 2, tokens, targets, &result));
    assert_int_equal(result.n_tokens, 44);
    assert_int_equal(result.n_targets, 10);
    const ag__plan *plan = m.trainer->exe->bound.plan;
    assert_int_equal(plan->padded_seq, 48);
    /* The head and the last FFN see 16 columns, and all before them 48. */
    for (const ag__task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        const ag__func *func = plan->kernels.items[task->kernel].func;
        if (strcmp(task->name, "kFwdFFN") == 0 || strcmp(task->name, "kHead") == 0)
            assert_int_equal(ag__shape_of(func, func->outputs.items[0].value).dim[3],
                             task->node >= 4 ? 16 : 48);
    }
    small_model_close(&m);
}

static void the_neural_engine_gets_few_shapes(void **state) {
    (void)state;
    ag__plan_spec limits = {AG__TRAIN, 3, 1000, .traits = ag__ane_traits()}, seen[16];
    size_t        n_seen = 0;
    for (size_t n_columns = 1; n_columns <= 3000; n_columns += 7)
        for (size_t n_selected = 1; n_selected <= n_columns; n_selected += 50) {
            ag__plan_spec spec  = ag__packed_spec(&limits, n_columns, n_selected);
            size_t        index = 0;
            assert_true(spec.seq >= n_columns && spec.n_selected >= n_selected && spec.seq % 64 == 0);
            while (index < n_seen && !ag__plan_spec_equal(&seen[index], &spec))
                index++;
            REQUIRE(index < AG__SPARE_PLANS);
            seen[index] = spec;
            n_seen += index == n_seen;
        }
}

/* Each example goes in a batch of its own, so nothing is shared. */
static void backward_one_by_one(const small_model *m, const examples *e) {
    for (size_t i = 0, first = 0; i < e->batch.n_examples; first += e->lengths[i++]) {
        ag_batch one = {sizeof one, 1, e->lengths + i, e->tokens + first, .targets = e->targets + first};
        assert_ok(ag_trainer_backward(m->trainer, &one));
    }
}

static void random_examples_give_the_gradient_of_each_alone(void **state) {
    (void)state;
    small_model packed = small_model_open(&SMALL_SETUPS[1]), alone = small_model_open(SMALL_SETUPS);
    small_model_train(&packed, (ag_trainer_options){.seq = MAX_LENGTH, .batch = 3, .learning_rate = AG_ZERO});
    small_model_train(&alone, (ag_trainer_options){.seq = MAX_LENGTH, .learning_rate = AG_ZERO});
    for (uint64_t round = 0, seed = 1; round < 12; round++) {
        examples e = {0};
        for (size_t count = 1 + ag__random(&seed) % MAX_EXAMPLES; count > 0; count--) {
            size_t length = 1 + ag__random(&seed) % MAX_LENGTH, n_shared = ag__random(&seed) % MAX_LENGTH;
            add(&e, length, n_shared, ag__random(&seed) % length);
        }
        ag_step_result actual = AG_INIT(ag_step_result), expected = actual;
        assert_ok(ag_trainer_backward(packed.trainer, &e.batch));
        assert_ok(ag_trainer_update(packed.trainer, &actual));
        backward_one_by_one(&alone, &e);
        assert_ok(ag_trainer_update(alone.trainer, &expected));
        assert_float_equal(actual.loss, expected.loss, 1e-5);
        expect_same_gradients(&packed, &alone, 1e-4);
    }
    small_model_close(&packed);
    small_model_close(&alone);
}

static int cancel_halfway(void *is_armed, double fraction) {
    return *(const bool *)is_armed && fraction > 0.7;
}

static void a_backward_pass_that_fails_adds_nothing(void **state) {
    (void)state;
    for (size_t setup = 0; setup < 4; setup += 3) {
        bool        is_armed = false;
        small_model m        = small_model_open(&SMALL_SETUPS[setup]),
                    unbroken = small_model_open(&SMALL_SETUPS[setup]);
        small_model_train(
            &m, (ag_trainer_options){.seq = 30, .progress = cancel_halfway, .progress_user = &is_armed});
        small_model_train(&unbroken, (ag_trainer_options){.seq = 30});
        examples good = {0}, other = {0}, too_long = {0};
        add(&good, 21, 0, 5);
        add(&other, 13, 4, 0);
        add(&too_long, 31, 0, 0);
        assert_fails(ag_trainer_update(m.trainer, NULL), AG_ERR_INVALID, "no target");
        assert_ok(ag_trainer_backward(m.trainer, &good.batch));
        is_armed = true;
        assert_fails(ag_trainer_backward(m.trainer, &other.batch), AG_ERR_CANCELLED, "cancelled");
        is_armed = false;
        assert_fails(ag_trainer_backward(m.trainer, &too_long.batch), AG_ERR_INVALID, "31 tokens", "30");
        other.batch.weights = (const float[13]){[7] = INFINITY};
        assert_fails(ag_trainer_backward(m.trainer, &other.batch), AG_ERR_INVALID, "weight 7");
        assert_ok(ag_trainer_update(m.trainer, NULL));
        count_passes(&unbroken, &good);
        assert_true(small_model_fingerprint(&m) == small_model_fingerprint(&unbroken));
        assert_int_equal(ag_trainer_step_count(m.trainer), 1);
        small_model_close(&m);
        small_model_close(&unbroken);
    }
}

static void the_caller_sets_the_rate_and_the_divisor(void **state) {
    (void)state;
    small_model m = small_model_open(SMALL_SETUPS);
    small_model_train(&m, (ag_trainer_options){.seq = 30, .learning_rate = 0.5});
    examples e = {0};
    add(&e, 20, 0, 0);
    ag_step_result mean = AG_INIT(ag_step_result), sum = mean;
    assert_ok(ag_trainer_set_learning_rate(m.trainer, 0));
    assert_ok(ag_trainer_backward(m.trainer, &e.batch));
    assert_ok(ag_trainer_update(m.trainer, &mean));
    e.batch.divisor = 1;
    assert_ok(ag_trainer_set_learning_rate(m.trainer, -1));
    assert_ok(ag_trainer_backward(m.trainer, &e.batch));
    assert_ok(ag_trainer_update(m.trainer, &sum));
    assert_true(mean.learning_rate == 0 && sum.learning_rate > 0.49);
    assert_float_equal(sum.loss / mean.loss, 20, 1e-5);
    assert_float_equal(sum.gradient_norm / mean.gradient_norm, 20, 1e-5);
    assert_fails(ag_trainer_set_learning_rate(m.trainer, NAN), AG_ERR_INVALID, "finite");
    small_model_close(&m);
}

static void log_probs_of(const small_model *m, const examples *e, float *out) {
    assert_ok(ag_model_forward(m->model, &e->batch,
                               &(ag_forward_options){sizeof(ag_forward_options), .log_probs = out}));
}

static void an_adapter_that_is_off_gives_the_base_model(void **state) {
    (void)state;
    small_model base    = small_model_open(SMALL_SETUPS),
                adapted = small_model_open(&(small_setup){.lora_rank = 3});
    examples e          = {0};
    float    expected[20], on[20], off[20], on_again[20];
    add(&e, 20, 0, 0);
    small_model_train(&adapted, (ag_trainer_options){.seq = 20});
    log_probs_of(&base, &e, expected);
    log_probs_of(&adapted, &e, on);
    ag_model_use_adapter(adapted.model, 0);
    log_probs_of(&adapted, &e, off);
    assert_fails(ag_trainer_backward(adapted.trainer, &e.batch), AG_ERR_INVALID, "switched off");
    ag_model_use_adapter(adapted.model, 1);
    log_probs_of(&adapted, &e, on_again);
    assert_true(relative_error(off, expected, 20) < 1e-6 && relative_error(on, expected, 20) > 1e-2);
    assert_memory_equal(on, on_again, sizeof on);
    small_model_close(&base);
    small_model_close(&adapted);
}

static void add_mean_of_tokens(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "y", ag_mul(b, ag_tanh(b, x), ag_mean(b, ag_sigmoid(b, x), 3)));
}

static void count_notice(void *count, const char *message) {
    *(size_t *)count += strstr(message, "\"ffn\" mixes tokens") != NULL;
}

/* In fp16 rows are padded to 64 columns, whose sigmoids would swamp the mean. */
static void a_node_that_mixes_tokens_sees_each_example_and_no_padding(void **state) {
    (void)state;
    float expected[9 + 5], actual[9 + 5];
    for (size_t setup = 0; setup < 4; setup += 3) {
        small_model m                         = small_model_open(&SMALL_SETUPS[setup]);
        size_t      n_notices                 = 0;
        m.device->log                         = (ag__log){count_notice, &n_notices};
        m.model->graph->nodes[2].type.forward = add_mean_of_tokens;
        examples both = {0}, first = {0};
        add(&both, 9, 3, 2);
        add(&both, 5, 3, 2);
        add(&first, 9, 3, 2);
        if (setup == 0) log_probs_of(&m, &both, expected);
        log_probs_of(&m, &both, actual);
        assert_true(relative_error(actual, expected, 9 + 5) < 2e-3);
        log_probs_of(&m, &first, actual);
        assert_true(relative_error(actual, expected, 9) < 2e-3);
        assert_int_equal(n_notices, 1);
        small_model_close(&m);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(examples_take_as_few_passes_as_hold_them),
        cmocka_unit_test(a_pass_is_as_wide_as_its_tokens_whatever_the_seq),
        cmocka_unit_test(the_neural_engine_gets_few_shapes),
        cmocka_unit_test(random_examples_give_the_gradient_of_each_alone),
        cmocka_unit_test(a_backward_pass_that_fails_adds_nothing),
        cmocka_unit_test(the_caller_sets_the_rate_and_the_divisor),
        cmocka_unit_test(an_adapter_that_is_off_gives_the_base_model),
        cmocka_unit_test(a_node_that_mixes_tokens_sees_each_example_and_no_padding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
