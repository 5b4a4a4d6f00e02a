/* Decoding several sequences at once, against the forward pass over each whole sequence. */
#include "base/random.h"
#include "lower/plan.h"
#include "model/model.h"
#include "support/small_model.h"

enum { N_SEQUENCES = 3, CAPACITY = 300, WINDOW = 7 };

/* The first layer's attention, with a window whose ring of 128 columns wraps round. */
static void windowed(ag_builder *b) {
    ag_val               n       = ag_rms_norm(b, "input_layernorm", ag_input(b, "x"), 1e-6);
    ag_val               q       = ag_rope(b, ag_linear(b, "self_attn.q_proj", n));
    ag_val               k       = ag_rope(b, ag_linear(b, "self_attn.k_proj", n));
    ag_attention_options options = {sizeof options, 4, WINDOW, .scale = 0.9, .soft_cap = 3};
    ag_val               a       = ag_attention_with(b, q, k, ag_linear(b, "self_attn.v_proj", n), &options);
    ag_output(b, "y", ag_linear(b, "self_attn.o_proj", a));
}

static small_model open_windowed(const small_setup *setup) {
    small_model m                         = small_model_open(setup);
    m.model->graph->nodes[1].type.forward = windowed;
    return m;
}

typedef struct trial {
    small_model tested, exact;
    ag_decoder *decoder;
    double      bound;
    uint64_t    seed;
    int32_t     tokens[N_SEQUENCES][CAPACITY];
    size_t      lengths[N_SEQUENCES];
    size_t      n_until_stop; /* 0 never stops */
} trial;

static int should_stop(void *user) {
    trial *t = user;
    return t->n_until_stop && --t->n_until_stop == 0;
}

static void expect_last_logits(const trial *t, size_t sequence, const float *actual) {
    static float all[CAPACITY * SMALL_VOCAB];
    ag_batch     whole = {sizeof whole, 1, &t->lengths[sequence], .tokens = t->tokens[sequence]};
    assert_ok(ag_model_forward(t->exact.model, &whole,
                               &(ag_forward_options){sizeof(ag_forward_options), .logits = all}));
    double error = relative_error(actual, all + (t->lengths[sequence] - 1) * SMALL_VOCAB, SMALL_VOCAB);
    if (!(error <= t->bound))
        FAIL("sequence %zu is off by %g at %zu tokens", sequence, error, t->lengths[sequence]);
}

static void feed(trial *t, size_t first, size_t second, size_t third) {
    size_t       counts[] = {first, second, third}, n_tokens = 0;
    int32_t      tokens[N_SEQUENCES * CAPACITY];
    const float *logits;
    for (size_t i = 0; i < N_SEQUENCES; i++)
        for (size_t j = 0; j < counts[i]; j++)
            tokens[n_tokens++] = t->tokens[i][t->lengths[i] + j] =
                (int32_t)(ag__random(&t->seed) % SMALL_VOCAB);
    bool     is_stopped = t->n_until_stop > 0;
    ag_batch batch      = {sizeof batch, N_SEQUENCES, counts, .tokens = tokens};
    assert_int_equal(ag_decoder_feed_batch(t->decoder, &batch, &logits),
                     is_stopped ? AG_ERR_CANCELLED : AG_OK);
    for (size_t i = 0; !is_stopped && i < N_SEQUENCES; i++) {
        t->lengths[i] += counts[i];
        if (counts[i]) expect_last_logits(t, i, logits + i * SMALL_VOCAB);
    }
}

static void copy(trial *t, size_t from, size_t to, size_t n_tokens) {
    assert_ok(ag_decoder_copy(t->decoder, from, to, n_tokens));
    memmove(t->tokens[to], t->tokens[from], n_tokens * sizeof(int32_t));
    t->lengths[to] = n_tokens;
}

static void sequences_grow_copy_and_rewind_apart(void **state) {
    (void)state;
    static const double BOUNDS[] = {1e-5, 1e-5, 5e-2, 1e-2};
    for (size_t setup = 0; setup < AG__COUNT(BOUNDS); setup++) {
        trial t = {open_windowed(&SMALL_SETUPS[setup]), open_windowed(SMALL_SETUPS), .bound = BOUNDS[setup]};
        ag_decoder_options options = {sizeof options, CAPACITY, N_SEQUENCES, should_stop, &t};
        assert_ok(ag_decoder_create_with(t.tested.model, &options, &t.decoder));
        feed(&t, 1, 70, 0);
        feed(&t, 1, 1, 1);
        copy(&t, 1, 2, 50);
        feed(&t, 0, 0, 1);
        feed(&t, 200, 60, 3);
        copy(&t, 0, 0, 190); /* the ring still has these */
        feed(&t, 1, 1, 0);
        copy(&t, 0, 1, 100); /* and has lost these */
        t.n_until_stop = 5;
        feed(&t, 90, 9, 9);
        feed(&t, 2, 1, 1);
        assert_fails(ag_decoder_copy(t.decoder, 2, 3, 0), AG_ERR_INVALID, "no such sequence");
        assert_fails(ag_decoder_copy(t.decoder, 2, 0, 56), AG_ERR_INVALID, "has 55 tokens");
        ag_decoder_destroy(t.decoder);
        small_model_close(&t.tested);
        small_model_close(&t.exact);
    }
}

static void a_windowed_cache_stays_small(void **state) {
    (void)state;
    small_model   m    = open_windowed(SMALL_SETUPS);
    ag__plan_spec spec = {AG__DECODE, 1, 1, 10000, .is_packed = true, .n_selected = 1, .n_sequences = 1};
    ag__plan     *plan;
    assert_ok(ag__plan_create(m.model->graph, &spec, &plan));
    assert_int_equal(plan->caches.items[0].capacity, 128);
    assert_true(plan->caches.items[2].capacity >= 10000);
    ag__plan_destroy(plan);
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sequences_grow_copy_and_rewind_apart),
        cmocka_unit_test(a_windowed_cache_stays_small),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
