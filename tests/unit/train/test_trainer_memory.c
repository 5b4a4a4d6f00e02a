/* A step allocates nothing, and everything before it survives any allocation failing. */
#include "base/error.h"
#include "base/memory.h"
#include "device/device.h"
#include "support/failing_malloc.h"
#include "support/small_model.h"

#include <anegrad/exchange.h>

static ag_status score(small_model *m) {
    float losses[SMALL_SEQ];
    return ag_model_score(m->model, 1, SMALL_SEQ, small_tokens(), small_tokens() + 1, losses);
}

/* Baked weights are the exception: they are compiled again after each update. */
static void only_the_first_step_score_and_feed_allocate(void **state) {
    (void)state;
    for (const small_setup *setup = SMALL_SETUPS; !setup->weights; setup++) {
        small_model m = small_model_open(setup);
        ag_decoder *decoder;
        long        before = count_allocations();
        small_model_train(&m, (ag_trainer_options){.batch = 2});
        assert_ok(ag_decoder_create(m.model, 16, &decoder));
        for (size_t round = 0; round < 3; round++) {
            small_model_step(&m, round, 3);
            assert_ok(score(&m));
            assert_ok(ag_decoder_feed(decoder, small_tokens(), 4, NULL));
            assert_int_equal(count_allocations() > before, round == 0);
            before = count_allocations();
        }
        ag_decoder_destroy(decoder);
        small_model_close(&m);
    }
}

static ag_status train(small_model *m) {
    ag_trainer_options options  = {.size = sizeof options, .seq = 2};
    ag_estimate        estimate = AG_INIT(ag_estimate);
    AG__TRY(ag_trainer_estimate(m->model, &options, &estimate));
    AG__TRY(ag_trainer_create(m->model, &options, &m->trainer));
    return ag_trainer_step(m->trainer, 1, small_tokens(), small_tokens() + 1, NULL);
}

/* The exchange of a rank that is the only one. */
static void start_sum(void *user, float *values, size_t n_values) {
    (void)user, (void)values, (void)n_values;
}

static ag_status finish_sums(void *user) {
    (void)user;
    return AG_OK;
}

static ag_status combine(void *user, double *values, size_t n_values, ag_combination how) {
    (void)user, (void)values, (void)n_values, (void)how;
    return AG_OK;
}

static ag_status broadcast(void *user, void *bytes, size_t size_bytes, size_t from_rank) {
    (void)user, (void)bytes, (void)size_bytes, (void)from_rank;
    return AG_OK;
}

static ag_status join_and_train(small_model *m) {
    ag_exchange exchange = {sizeof exchange, 0, 1, NULL, start_sum, finish_sums, combine, broadcast};
    AG__TRY(ag_trainer_create(m->model, &(ag_trainer_options){sizeof(ag_trainer_options), .seq = 2},
                              &m->trainer));
    AG__TRY(ag_trainer_join(m->trainer, &exchange));
    return ag_trainer_step(m->trainer, 1, small_tokens(), small_tokens() + 1, NULL);
}

static ag_status decode(small_model *m) {
    ag_decoder *decoder;
    AG__TRY(ag_decoder_create(m->model, 4, &decoder));
    ag_status status = ag_decoder_feed(decoder, small_tokens(), 3, NULL);
    ag_decoder_destroy(decoder);
    return status;
}

typedef struct use {
    small_setup setup;
    ag_status (*run)(small_model *m);
    /* fp16's plans, buffers and queue on the plain CPU. The emulator allocates thousands of times for each
     * plan, in the same code whatever the plan, so it is tried on the shortest. */
    bool has_fp16_traits;
} use;

static ag_status open_and_use(void *argument) {
    const use  *u = argument;
    small_model m;
    ag_status   status = small_model_try(&u->setup, &m);
    if (status == AG_OK && u->has_fp16_traits)
        m.device->traits = (ag__device_traits){AG__F16, AG__ANE_LIMITS, .host_norm = true, .host_dw = true};
    if (status == AG_OK) status = u->run(&m);
    small_model_close(&m);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    use uses[] = {
        {{.n_layers = 1}, train, false},
        {{.n_layers = 1}, join_and_train, false},
        {{.n_layers = 1}, score, false},
        {{.n_layers = 1}, decode, false},
        {{.n_layers = 1, .lora_rank = 2}, train, true},
        {{.n_layers = 1}, train, true},
        {{.n_layers = 1}, decode, true},
        {{.n_layers = 1, .precision = "fp16", .weights = "baked"}, score, false},
    };
    for (size_t i = 0; i < AG__COUNT(uses); i++)
        fail_each_allocation(open_and_use, &uses[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_first_step_score_and_feed_allocate),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
