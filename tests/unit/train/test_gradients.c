/* A step's gradients: against finite differences, across back ends, and however the windows are cut. */
#include "base/random.h"
#include "support/small_model.h"
#include "train/trainer.h"

#include <stdlib.h>

enum { N_TOKENS = 3 * SMALL_SEQ };

static const char EMBEDDING[] = "model.embed_tokens.weight";

/* The weights stay as they were. */
static small_model stepped(const small_setup *setup, ag_trainer_options options, size_t n_windows) {
    small_model m         = small_model_open(setup);
    options.learning_rate = AG_ZERO;
    small_model_train(&m, options);
    assert_false(small_model_step(&m, 0, n_windows).skipped);
    return m;
}

static double loss_at(const small_model *m, const char *name, const float *values, const float *direction,
                      double step) {
    size_t count = ag_model_param_size(m->model, name);
    float *moved = calloc(count, sizeof *moved), losses[N_TOKENS];
    double sum   = 0;
    REQUIRE(moved);
    for (size_t i = 0; i < count; i++)
        moved[i] = (float)(values[i] + step * direction[i]);
    assert_ok(ag_model_write_param(m->model, name, moved, count));
    assert_ok(ag_model_score(m->model, 3, SMALL_SEQ, small_tokens(), small_tokens() + 1, losses));
    for (size_t i = 0; i < N_TOKENS; i++)
        sum += losses[i];
    free(moved);
    return sum / N_TOKENS;
}

/* Half along the gradient, so that the slope stands out from fp32's noise, and half at random. */
static void expect_finite_difference(const small_model *m, const char *name) {
    size_t count  = ag_model_param_size(m->model, name);
    float *values = small_model_values(m, name), *gradient = small_model_gradient(m, name);
    float *direction = small_model_gradient(m, name);
    double length = 0, slope = 0, step = 0.01;
    for (size_t i = 0; i < count; i++)
        length = hypot(length, gradient[i]);
    for (size_t i = 0; i < count; i++) {
        direction[i] =
            (float)(gradient[i] / length + (ag__hash_word(2, i) & 1 ? 1 : -1) / sqrt((double)count));
        slope += (double)direction[i] * gradient[i];
    }
    double above    = loss_at(m, name, values, direction, step);
    double measured = (above - loss_at(m, name, values, direction, -step)) / (2 * step);
    if (!(fabs(measured - slope) <= 0.005 * length))
        FAIL("%s: the slope is %g, and measures %g", name, slope, measured);
    assert_ok(ag_model_write_param(m->model, name, values, count));
    free(values);
    free(gradient);
    free(direction);
}

/* bf16 keeps 8 bits and fp16 11, through some twenty roundings. */
static double tolerance_of(const small_setup *setup) {
    return strcmp(setup->precision, "bf16") == 0 ? 0.08 : strcmp(setup->precision, "fp16") == 0 ? 0.01 : 1e-5;
}

static void every_gradient_is_right_on_every_back_end(void **state) {
    (void)state;
    for (size_t rank = 0; rank <= 3; rank += 3) {
        small_model exact = stepped(&(small_setup){.lora_rank = rank}, (ag_trainer_options){.batch = 3}, 3);
        for (size_t i = 0; i < exact.model->graph->params.count; i++)
            if (exact.model->graph->params.items[i].trainable)
                expect_finite_difference(&exact, ag_model_param_name(exact.model, i));
        for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
            small_setup setup = SMALL_SETUPS[i];
            setup.lora_rank   = rank;
            small_model m = stepped(&setup, (ag_trainer_options){.batch = 2, .recompute = (i + rank) % 2}, 3);
            expect_same_gradients(&m, &exact, tolerance_of(&setup));
            small_model_close(&m);
        }
        small_model_close(&exact);
    }
}

static void a_tied_weight_gets_the_sum_of_both_gradients(void **state) {
    (void)state;
    small_model untied = small_model_open(&(small_setup){.untied = true});
    size_t      count  = ag_model_param_size(untied.model, EMBEDDING);
    float      *table  = small_model_values(&untied, EMBEDDING);
    assert_ok(ag_model_write_param(untied.model, "lm_head.weight", table, count));
    small_model_train(&untied, (ag_trainer_options){0});
    small_model_step(&untied, 0, 2);
    float *sum  = small_model_gradient(&untied, EMBEDDING),
          *head = small_model_gradient(&untied, "lm_head.weight");
    for (size_t i = 0; i < count; i++)
        sum[i] += head[i];
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_model tied = stepped(&SMALL_SETUPS[i], (ag_trainer_options){0}, 2);
        float      *both = small_model_gradient(&tied, EMBEDDING);
        assert_true(relative_error(both, sum, count) <= tolerance_of(&SMALL_SETUPS[i]));
        free(both);
        small_model_close(&tied);
    }
    free(table);
    free(sum);
    free(head);
    small_model_close(&untied);
}

static void expect_norm_without_a_pass(small_setup setup, ag_trainer_options options, size_t n_windows) {
    small_model m = small_model_open(&setup);
    small_model_train(&m, options);
    small_model_step(&m, 1, n_windows); /* whose sums must not be left in the next one's */
    double norm = small_model_step(&m, 0, n_windows).gradient_norm, exact = 0;
    for (size_t i = 0; i < m.model->graph->params.count; i++) {
        const ag__param *param = &m.model->graph->params.items[i];
        if (!param->trainable) continue;
        float *gradient = small_model_gradient(&m, param->name);
        for (size_t j = 0; j < ag__param_size(param); j++)
            exact = hypot(exact, gradient[j]);
        free(gradient);
        if (!m.device->traits.host_dw && m.model->runtime->params[i].n_squared != ag__param_size(param))
            FAIL("%s: %s was read again for its norm", setup.precision, param->name);
    }
    if (!(fabs(norm - exact) < 1e-6 * exact))
        FAIL("%s: the norm is %.9g, not %.9g", setup.precision, norm, exact);
    small_model_close(&m);
}

/* In one pass and in several, which add to the gradients. The last has enough tokens for each thread to keep
 * its own. */
static void the_kernels_that_write_the_gradients_find_their_norm(void **state) {
    (void)state;
    for (size_t i = 0; i < 5; i++) /* all but baked weights */
        for (size_t kind = 0; kind < 3; kind++) {
            small_setup setup = SMALL_SETUPS[i];
            setup.untied      = kind == 1;
            setup.lora_rank   = kind == 2 ? 3 : 0;
            expect_norm_without_a_pass(setup, (ag_trainer_options){.batch = 2}, (i + kind) % 2 ? 2 : 5);
        }
    expect_norm_without_a_pass((small_setup){"fp32", .threads = 2},
                               (ag_trainer_options){.seq = 8, .batch = 56}, 56);
}

/* Windows with 10, 90, no and 30 targets. */
static void every_target_weighs_the_same(void **state) {
    (void)state;
    enum { SEQ = 90, WINDOWS = 4, TARGETS = 130 };
    static const size_t COUNTS[WINDOWS] = {10, 90, 0, 30};
    int32_t             targets[WINDOWS * SEQ];
    float               losses[WINDOWS * SEQ], alone[SEQ];
    small_model         whole = small_model_open(SMALL_SETUPS);
    double              mean  = 0;
    for (size_t i = 0; i < AG__COUNT(targets); i++)
        targets[i] = i % SEQ < COUNTS[i / SEQ] ? small_tokens()[i + 1] : AG_NO_TARGET;
    assert_ok(ag_model_score(whole.model, WINDOWS, SEQ, small_tokens(), targets, losses));
    for (size_t i = 0; i < AG__COUNT(losses); i++) {
        assert_true(targets[i] == AG_NO_TARGET ? losses[i] == 0 : losses[i] > 0);
        mean += (double)losses[i] / TARGETS;
    }
    for (size_t at = 0; at < AG__COUNT(losses); at += SEQ) {
        assert_ok(ag_model_score(whole.model, 1, SEQ, small_tokens() + at, targets + at, alone));
        assert_true(relative_error(alone, losses + at, SEQ) < 1e-6);
    }

    for (size_t batch = WINDOWS; batch > 0; batch--) {
        small_model cut = small_model_open(&SMALL_SETUPS[batch % 2]), *m = batch == WINDOWS ? &whole : &cut;
        ag_step_result result = AG_INIT(ag_step_result);
        small_model_train(m, (ag_trainer_options){.seq = SEQ, .batch = batch});
        assert_ok(ag_trainer_step(m->trainer, WINDOWS, small_tokens(), targets, &result));
        assert_int_equal(result.n_targets, TARGETS);
        assert_true(fabs(result.loss - mean) < 1e-6 * mean);
        expect_same_gradients(m, &whole, 1e-5);
        small_model_close(&cut);
    }
    small_model_close(&whole);
}

static void windows_of_one_token_train(void **state) {
    (void)state;
    small_model exact    = stepped(SMALL_SETUPS, (ag_trainer_options){.seq = 1, .batch = 2}, 2);
    float      *expected = small_model_gradient(&exact, EMBEDDING);
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_model m      = stepped(&SMALL_SETUPS[i], (ag_trainer_options){.seq = 1}, 2);
        float      *actual = small_model_gradient(&m, EMBEDDING);
        assert_true(relative_error(actual, expected, ag_model_param_size(m.model, EMBEDDING)) <=
                    tolerance_of(&SMALL_SETUPS[i]));
        free(actual);
        small_model_close(&m);
    }
    free(expected);
    small_model_close(&exact);
}

/* The ANE takes such a head in pieces. The second step shows that the optimizer updated each of them. */
static void a_vocabulary_beyond_the_anes_extents_trains(void **state) {
    (void)state;
    small_model models[2];
    double      losses[2];
    for (size_t i = 0; i < 2; i++) {
        models[i] = small_model_open(
            &(small_setup){.precision = i ? "fp16" : "fp32", .n_layers = 1, .vocab_size = 16411});
        small_model_train(&models[i], (ag_trainer_options){.learning_rate = 0.02});
        small_model_step(&models[i], 0, 1);
        if (i) expect_same_gradients(&models[1], &models[0], 0.01);
    }
    for (size_t i = 0; i < 2; i++) {
        losses[i] = small_model_step(&models[i], 0, 1).loss;
        small_model_close(&models[i]);
    }
    assert_true(fabs(losses[1] - losses[0]) < 2e-3 * losses[0]);
}

/* 2610 tokens have more logits than the head takes at once, and 270 have not. */
static void a_head_that_runs_in_pieces_gives_the_same_gradients(void **state) {
    (void)state;
    small_setup setup   = {.n_layers = 1, .vocab_size = 16411};
    small_model pieces  = stepped(&setup, (ag_trainer_options){.batch = 290}, 290);
    small_model whole   = stepped(&setup, (ag_trainer_options){.batch = 30}, 290);
    size_t      n_heads = 0;
    for (size_t i = 0; i < pieces.trainer->exe->bound.plan->tasks.count; i++)
        n_heads += strcmp(pieces.trainer->exe->bound.plan->tasks.items[i].name, "kHead") == 0;
    assert_true(n_heads > 1);
    expect_same_gradients(&pieces, &whole, 1e-5);
    small_model_close(&pieces);
    small_model_close(&whole);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_gradient_is_right_on_every_back_end),
        cmocka_unit_test(a_tied_weight_gets_the_sum_of_both_gradients),
        cmocka_unit_test(the_kernels_that_write_the_gradients_find_their_norm),
        cmocka_unit_test(every_target_weighs_the_same),
        cmocka_unit_test(windows_of_one_token_train),
        cmocka_unit_test(a_vocabulary_beyond_the_anes_extents_trains),
        cmocka_unit_test(a_head_that_runs_in_pieces_gives_the_same_gradients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
