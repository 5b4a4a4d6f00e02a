/* The gradient exchange, with threads for ranks. The transport takes a bucket's values at the moment that
 * its sum is started, so a bucket that is offered too early gives a wrong gradient. */
#include "support/support.h"

#include "base/random.h"

#include <anegrad/anegrad.h>

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N_RANKS = 3, SEQ = 9, N_WINDOWS = 7, VOCAB = 37, MAX_SUMS = 64, MAX_VALUES = 1 << 20 };

/* The FFN's matrices are summed where they lie, and the others in buckets of copies. */
#define CONFIG(more)                                                                                    \
    "{\"model_type\": \"qwen2\", \"vocab_size\": 37, \"hidden_size\": 60, \"intermediate_size\": 1100," \
    " \"num_hidden_layers\": 2, \"num_attention_heads\": 6, \"num_key_value_heads\": 2,"                \
    " \"tie_word_embeddings\": true, \"initializer_range\": 0.1" more "}"

typedef struct rank {
    struct world *world;
    size_t        index;
    /* What it is to do: */
    const char *config, *precision, *dw;
    size_t      lora_rank, recompute, lean, first_window, n_windows;
    double      learning_rate, cancel_from;
    /* What it has: */
    ag_device     *device;
    ag_model      *model;
    ag_trainer    *trainer;
    ag_step_result result;
    ag_status      status;
    char           message[256];
    /* The transport's: */
    float *sums[MAX_SUMS], *taken;
    size_t sum_sizes[MAX_SUMS], n_sums, n_taken;
    void  *shown;
    double fraction, first_sum_at;
} rank;

typedef struct world {
    rank            ranks[N_RANKS], alone;
    int32_t         tokens[N_WINDOWS * SEQ], targets[N_WINDOWS * SEQ];
    pthread_mutex_t mutex;
    pthread_cond_t  wake;
    size_t          n_arrivals;
} world;

/* ---- The transport. ---- */

static void meet(world *w) {
    pthread_mutex_lock(&w->mutex);
    size_t round = w->n_arrivals++ / N_RANKS;
    pthread_cond_broadcast(&w->wake);
    while (w->n_arrivals / N_RANKS == round)
        pthread_cond_wait(&w->wake, &w->mutex);
    pthread_mutex_unlock(&w->mutex);
}

static void start_sum(void *user, float *values, size_t n_values) {
    rank *r = user;
    if (r->n_sums == MAX_SUMS || r->n_taken + n_values > MAX_VALUES) abort();
    if (r->n_sums == 0) r->first_sum_at = r->fraction;
    memcpy(r->taken + r->n_taken, values, n_values * sizeof *values);
    r->n_taken += n_values;
    r->sums[r->n_sums]        = values;
    r->sum_sizes[r->n_sums++] = n_values;
}

static ag_status finish_sums(void *user) {
    rank       *r   = user;
    const rank *all = r->world->ranks;
    meet(r->world);
    for (size_t sum = 0, at = 0; sum < r->n_sums; sum++)
        for (size_t i = 0; i < r->sum_sizes[sum]; i++, at++)
            r->sums[sum][i] = all[0].taken[at] + all[1].taken[at] + all[2].taken[at];
    r->n_sums = r->n_taken = 0;
    meet(r->world);
    return AG_OK;
}

static ag_status combine(void *user, double *values, size_t n_values, ag_combination how) {
    rank *r  = user;
    r->shown = memcpy(r->taken, values, n_values * sizeof *values);
    meet(r->world);
    for (size_t i = 0; i < n_values; i++)
        for (size_t other = 0; other < N_RANKS; other++) {
            double value = ((const double *)r->world->ranks[other].shown)[i];
            values[i]    = other == 0 ? value : how == AG_SUM ? values[i] + value : fmax(values[i], value);
        }
    meet(r->world);
    return AG_OK;
}

static ag_status broadcast(void *user, void *bytes, size_t size_bytes, size_t from_rank) {
    rank *r  = user;
    r->shown = bytes;
    meet(r->world);
    if (r->index != from_rank) memcpy(bytes, r->world->ranks[from_rank].shown, size_bytes);
    meet(r->world);
    return AG_OK;
}

/* ---- The ranks. ---- */

static int on_progress(void *user, double fraction) {
    rank *r     = user;
    r->fraction = fraction;
    return r->cancel_from > 0 && fraction >= r->cancel_from;
}

static void *note_status(rank *r, ag_status status) {
    r->status = status;
    snprintf(r->message, sizeof r->message, "%s", status == AG_OK ? "" : ag_last_error());
    return NULL;
}

static void *join(void *user) {
    rank       *r        = user;
    ag_exchange exchange = {sizeof exchange, r->index,    N_RANKS, r,
                            start_sum,       finish_sums, combine, broadcast};
    return note_status(r, ag_trainer_join(r->trainer, &exchange));
}

static void *step(void *user) {
    rank  *r  = user;
    size_t at = r->first_window * SEQ;
    r->result = (ag_step_result)AG_INIT(ag_step_result);
    return note_status(r, ag_trainer_step(r->trainer, r->n_windows, r->world->tokens + at,
                                          r->world->targets + at, &r->result));
}

static void on_all(world *w, void *(*work)(void *), ag_status expected, const char *words) {
    pthread_t threads[N_RANKS];
    for (size_t i = 0; i < N_RANKS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, work, &w->ranks[i]) == 0);
    for (size_t i = 0; i < N_RANKS; i++)
        pthread_join(threads[i], NULL);
    for (const rank *r = w->ranks; r < w->ranks + N_RANKS; r++)
        if (r->status != expected || !strstr(r->message, words))
            FAIL("rank %zu has status %d and \"%s\", not %d and \"%s\"", r->index, r->status, r->message,
                 expected, words);
}

/* Rank 1 has no window, and rank 2 several micro-batches. Windows have from one to all of their targets. */
static world *plan_world(rank like) {
    world *w = calloc(1, sizeof *w);
    REQUIRE(w);
    pthread_mutex_init(&w->mutex, NULL);
    pthread_cond_init(&w->wake, NULL);
    uint64_t seed = 5;
    for (size_t i = 0; i < N_WINDOWS * SEQ; i++) {
        w->tokens[i]  = (int32_t)(ag__random(&seed) % (VOCAB - 1));
        w->targets[i] = i % SEQ <= 2 * (i / SEQ) ? (int32_t)(ag__random(&seed) % VOCAB) : AG_NO_TARGET;
    }
    like.world  = w;
    like.config = like.config ? like.config : CONFIG("");
    w->alone = w->ranks[0] = w->ranks[1] = w->ranks[2] = like;
    w->alone.n_windows                                 = N_WINDOWS;
    w->ranks[0].n_windows = w->ranks[2].first_window = 2;
    w->ranks[2].n_windows                            = N_WINDOWS - 2;
    return w;
}

/* Each rank draws other weights, which joining has to replace. Frozen ones have to agree. */
static void open_rank(rank *r, size_t index) {
    ag_device_options  device  = {sizeof device, "cpu", r->precision, .threads = 1, .dw = r->dw};
    ag_model_options   model   = {sizeof model, .seed = r->lora_rank ? 0 : index, .lora_rank = r->lora_rank};
    ag_trainer_options trainer = {sizeof trainer,
                                  .seq           = SEQ,
                                  .batch         = 2,
                                  .warmup        = AG_ZERO,
                                  .learning_rate = r->learning_rate,
                                  .recompute     = r->recompute,
                                  .lean          = r->lean,
                                  .progress      = on_progress,
                                  .progress_user = r};
    r->index                   = index;
    r->taken                   = malloc(MAX_VALUES * sizeof *r->taken);
    REQUIRE(r->taken);
    assert_ok(ag_device_create(&device, &r->device));
    assert_ok(ag_model_create_from_json(r->device, r->config, &model, &r->model));
    assert_ok(ag_trainer_create(r->model, &trainer, &r->trainer));
}

static world *open_world(world *w) {
    open_rank(&w->alone, 0);
    for (size_t i = 0; i < N_RANKS; i++)
        open_rank(&w->ranks[i], i);
    return w;
}

static void close_world(world *w) {
    for (size_t i = 0; i <= N_RANKS; i++) {
        rank *r = i < N_RANKS ? &w->ranks[i] : &w->alone;
        ag_trainer_destroy(r->trainer);
        ag_model_destroy(r->model);
        ag_device_destroy(r->device);
        free(r->taken);
    }
    pthread_cond_destroy(&w->wake);
    pthread_mutex_destroy(&w->mutex);
    free(w);
}

/* Takes a step alone and one together. Gradients agree to `bound`, and the ranks' weights in every bit. */
static void check_step(world *w, double bound) {
    step(&w->alone);
    assert_ok(w->alone.status);
    on_all(w, step, AG_OK, "");
    float      *expected = w->alone.taken, *actual = w->ranks[0].taken;
    const char *name;
    for (const rank *r = w->ranks; r < w->ranks + N_RANKS; r++) {
        assert_int_equal(r->result.step, w->alone.result.step);
        assert_int_equal(r->result.n_targets, w->alone.result.n_targets);
        assert_true(fabs(r->result.loss - w->alone.result.loss) < bound);
        assert_true(r->result.loss_scale == w->ranks[0].result.loss_scale);
        for (size_t i = 0; (name = ag_model_param_name(r->model, i)); i++) {
            size_t size = ag_model_param_size(r->model, name);
            if (r->lora_rank && !strstr(name, "lora_")) continue;
            assert_ok(ag_trainer_read_gradient(w->alone.trainer, name, expected, size));
            assert_ok(ag_trainer_read_gradient(r->trainer, name, actual, size));
            if (!(relative_error(actual, expected, size) <= bound))
                FAIL("%s is off by %g on rank %zu", name, relative_error(actual, expected, size), r->index);
            assert_ok(ag_model_read_param(w->ranks[0].model, name, expected, size));
            assert_ok(ag_model_read_param(r->model, name, actual, size));
            assert_memory_equal(actual, expected, size * sizeof *actual);
        }
    }
}

/* Gives rank 0 moments, and an adapter a B that is not zero, before it joins. */
static void step_ahead(world *w) {
    rank ahead      = w->ranks[0];
    ahead.n_windows = N_WINDOWS;
    step(&ahead);
    step(&w->alone);
    assert_ok(ahead.status);
}

/* ---- The tests. ---- */

static void ranks_with_different_plans_match_one_trainer(void **state) {
    (void)state;
    for (size_t lora_rank = 0; lora_rank <= 3; lora_rank += 3) {
        world *w              = plan_world((rank){.precision = "fp32", .lora_rank = lora_rank});
        w->ranks[2].dw        = "cblas";
        w->ranks[2].recompute = true;
        step_ahead(open_world(w));
        on_all(w, join, AG_OK, "");
        check_step(w, 1e-4);
        check_step(w, 1e-4);
        close_world(w);
    }
}

/* Ranks that rounded differently would drift apart, which check_step would see in their weights. */
static void lean_ranks_keep_the_same_bits(void **state) {
    (void)state;
    world *w = open_world(plan_world((rank){.precision = "fp32", .lean = 1}));
    step_ahead(w);
    on_all(w, join, AG_OK, "");
    check_step(w, 1e-4);
    check_step(w, 1e-2); /* some of the lone trainer's weights have now rounded the other way */
    close_world(w);
}

static void sums_start_during_the_last_backward_pass(void **state) {
    (void)state;
    world *w = open_world(plan_world((rank){.precision = "fp32"}));
    on_all(w, join, AG_OK, "");
    on_all(w, step, AG_OK, "");
    assert_true(w->ranks[0].first_sum_at > 0.2 && w->ranks[0].first_sum_at < 0.7);
    assert_true(w->ranks[2].first_sum_at > 2 / 3.0 && w->ranks[2].first_sum_at < 0.9);
    close_world(w);
}

/* The bound is that of fp16's rounding, in other micro-batches. */
static void fp16_scales_are_decided_together(void **state) {
    (void)state;
    world *w = open_world(plan_world((rank){.precision = "fp16"}));
    on_all(w, join, AG_OK, "");
    check_step(w, 1e-2);
    assert_true(w->ranks[1].result.loss_scale == w->alone.result.loss_scale);
    assert_true(w->ranks[1].result.loss_scale != 256); /* the first, which a rank with no window would keep */
    close_world(w);
}

static void one_rank_failing_fails_the_step_everywhere_and_changes_nothing(void **state) {
    (void)state;
    world *w = open_world(plan_world((rank){.precision = "fp32"}));
    on_all(w, join, AG_OK, "");
    w->ranks[2].cancel_from = 0.95;
    on_all(w, step, AG_ERR_CANCELLED, "rank 2: ");
    w->ranks[2].cancel_from = 0;

    int32_t token      = w->tokens[3 * SEQ];
    w->tokens[3 * SEQ] = VOCAB;
    on_all(w, step, AG_ERR_INVALID, "rank 2: token 9 is 37");
    w->tokens[3 * SEQ] = token;
    check_step(w, 1e-4);

    w->ranks[0].n_windows = w->ranks[2].n_windows = 0;
    on_all(w, step, AG_ERR_INVALID, "no target");
    close_world(w);
}

static void a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all(void **state) {
    (void)state;
    world *w = open_world(plan_world((rank){.precision = "fp32"}));
    float  gain[60], spoilt[60] = {NAN};
    on_all(w, join, AG_OK, "");
    assert_ok(ag_model_read_param(w->ranks[2].model, "model.norm.weight", gain, 60));
    assert_ok(ag_model_write_param(w->ranks[2].model, "model.norm.weight", spoilt, 60));
    on_all(w, step, AG_OK, "");
    for (const rank *r = w->ranks; r < w->ranks + N_RANKS; r++)
        assert_true(r->result.skipped);
    assert_ok(ag_model_read_param(w->ranks[0].model, "model.norm.weight", spoilt, 60));
    assert_memory_equal(spoilt, gain, sizeof gain);
    close_world(w);
}

static void a_mismatch_names_the_rank_and_the_setting(void **state) {
    (void)state;
    const struct {
        rank        odd;
        const char *message;
    } cases[] = {
        {{.config = CONFIG(", \"rope_theta\": 500")}, "rank 2: rope_theta is set, but not on rank 0"},
        {{.precision = "bf16"}, "rank 2: the precision is bf16, but fp32 on rank 0"},
        {{.learning_rate = 0.5}, "rank 2: the learning rate is 0.5, but 0.001 on rank 0"},
        {{.lean = 1}, "rank 2: lean is 1, but 0 on rank 0"},
        {{.lora_rank = 2, .learning_rate = 0.001}, "rank 2: the hash of the trained parameters"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        world *w              = plan_world((rank){.precision = "fp32"});
        w->ranks[2]           = cases[i].odd;
        w->ranks[2].world     = w;
        w->ranks[2].config    = cases[i].odd.config ? cases[i].odd.config : CONFIG("");
        w->ranks[2].precision = cases[i].odd.precision ? cases[i].odd.precision : "fp32";
        on_all(open_world(w), join, AG_ERR_INVALID, cases[i].message);
        close_world(w);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_with_different_plans_match_one_trainer),
        cmocka_unit_test(lean_ranks_keep_the_same_bits),
        cmocka_unit_test(sums_start_during_the_last_backward_pass),
        cmocka_unit_test(fp16_scales_are_decided_together),
        cmocka_unit_test(one_rank_failing_fails_the_step_everywhere_and_changes_nothing),
        cmocka_unit_test(a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all),
        cmocka_unit_test(a_mismatch_names_the_rank_and_the_setting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
