/* Scoring and decoding, against each other and beside a trainer. */
#include "base/memory.h"
#include "support/small_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 200 };

typedef struct reader {
    ag_decoder *decoder;
    size_t      n_read;
    float       losses[LENGTH]; /* by scoring in fp32 */
    double      tolerance;      /* in nats */
} reader;

static reader reader_open(const small_model *m, const small_model *exact) {
    const char *precision = ag_device_precision(m->device);
    reader      r         = {.tolerance = strcmp(precision, "bf16") == 0   ? 0.08
                                          : strcmp(precision, "fp16") == 0 ? 0.01
                                                                           : 2e-5};
    assert_ok(ag_model_score(exact->model, 1, LENGTH, small_tokens(), small_tokens() + 1, r.losses));
    assert_ok(ag_decoder_create(m->model, LENGTH, &r.decoder));
    return r;
}

static void expect_feed(reader *r, size_t count) {
    const float *logits;
    double       sum = 0;
    assert_ok(ag_decoder_feed(r->decoder, small_tokens() + r->n_read, count, &logits));
    r->n_read += count;
    for (size_t i = 0; i < SMALL_VOCAB; i++)
        sum += exp((double)logits[i]);
    double loss = log(sum) - logits[small_tokens()[r->n_read]];
    if (!(fabs(loss - r->losses[r->n_read - 1]) <= r->tolerance))
        FAIL("after %zu tokens, the last %zu at once, the loss is %g, not %g", r->n_read, count, loss,
             r->losses[r->n_read - 1]);
}

static void rewind_to(reader *r, size_t n_tokens) {
    ag_decoder_rewind(r->decoder, n_tokens);
    r->n_read = ag__min(r->n_read, n_tokens);
}

/* A prefill pass takes 64 tokens, and the last token of a feed goes alone. */
static void decoding_equals_scoring_across_prefills_and_rewinds(void **state) {
    (void)state;
    small_model exact = small_model_open(SMALL_SETUPS);
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        small_model m = small_model_open(&SMALL_SETUPS[i]);
        reader      r = reader_open(&m, &exact);
        for (size_t prompt = 64; prompt <= 66; prompt++) {
            rewind_to(&r, 0);
            expect_feed(&r, prompt);
        }
        expect_feed(&r, 1);
        expect_feed(&r, 2);
        expect_feed(&r, LENGTH - r.n_read);
        rewind_to(&r, LENGTH + 5);
        assert_fails(ag_decoder_feed(r.decoder, small_tokens(), 1, NULL), AG_ERR_INVALID, "200 of its 200");

        rewind_to(&r, 63);
        assert_ok(ag_decoder_feed(r.decoder, small_tokens() + 1000, 9, NULL)); /* a wrong turn */
        rewind_to(&r, 63);
        expect_feed(&r, 3);
        rewind_to(&r, 0);
        expect_feed(&r, 1);
        ag_decoder_destroy(r.decoder);
        small_model_close(&m);
    }
    small_model_close(&exact);
}

static void copy_weights(const small_model *to, const small_model *from) {
    const char *name;
    for (size_t i = 0; (name = ag_model_param_name(from->model, i)); i++) {
        float *values = small_model_values(from, name);
        assert_ok(ag_model_write_param(to->model, name, values, ag_model_param_size(to->model, name)));
        free(values);
    }
}

static void scoring_and_decoding_follow_the_trainers_updates(void **state) {
    (void)state;
    for (size_t i = 0; i < 2 * AG__COUNT(SMALL_SETUPS); i++) {
        small_setup setup = SMALL_SETUPS[i / 2];
        setup.lora_rank   = i % 2 * 3;
        small_model m     = small_model_open(&setup),
                    exact = small_model_open(&(small_setup){.lora_rank = setup.lora_rank});
        reader r          = reader_open(&m, &exact);
        float  before[SMALL_SEQ], after[SMALL_SEQ];
        expect_feed(&r, 5);
        assert_ok(ag_model_score(m.model, 1, SMALL_SEQ, small_tokens(), small_tokens() + 1, before));

        small_model_train(&m, (ag_trainer_options){.learning_rate = 0.02});
        small_model_step(&m, 0, 1);
        copy_weights(&exact, &m);
        assert_ok(ag_model_score(exact.model, 1, LENGTH, small_tokens(), small_tokens() + 1, r.losses));
        assert_ok(ag_model_score(m.model, 1, SMALL_SEQ, small_tokens(), small_tokens() + 1, after));
        assert_true(relative_error(after, before, SMALL_SEQ) > 0.1);
        for (size_t j = 0; j < SMALL_SEQ; j++)
            assert_true(fabsf(after[j] - r.losses[j]) <= r.tolerance);
        rewind_to(&r, 0);
        expect_feed(&r, 5);
        ag_decoder_destroy(r.decoder);
        small_model_close(&m);
        small_model_close(&exact);
    }
}

/* As in pretrained models, one block's output is far beyond 65504. */
static void outputs_too_large_for_fp16_are_rescaled(void **state) {
    (void)state;
    static const char *const NAMES[] = {"model.layers.0.mlp.up_proj.weight",
                                        "model.layers.0.mlp.down_proj.weight"};
    small_model              exact   = small_model_open(SMALL_SETUPS),
                m                    = small_model_open(&(small_setup){.precision = "fp16"});
    for (size_t n = 0; n < AG__COUNT(NAMES); n++) {
        float *values = small_model_values(&exact, NAMES[n]);
        size_t count  = ag_model_param_size(exact.model, NAMES[n]);
        for (size_t i = 0; i < count; i++)
            values[i] *= 700;
        assert_ok(ag_model_write_param(exact.model, NAMES[n], values, count));
        free(values);
    }
    copy_weights(&m, &exact);
    reader r = reader_open(&m, &exact);
    expect_feed(&r, 7);
    ag_decoder_destroy(r.decoder);

    small_model_train(&m, (ag_trainer_options){0});
    small_model_train(&exact, (ag_trainer_options){0});
    ag_step_result actual = small_model_step(&m, 0, 1), expected = small_model_step(&exact, 0, 1);
    assert_false(actual.skipped);
    assert_true(fabs(actual.loss - expected.loss) < r.tolerance);
    assert_true(fabs(actual.gradient_norm / expected.gradient_norm - 1) < 0.02);
    small_model_close(&m);
    small_model_close(&exact);
}

static void bad_requests_leave_the_model_usable(void **state) {
    (void)state;
    small_model   m     = small_model_open(SMALL_SETUPS);
    reader        r     = reader_open(&m, &m);
    const int32_t bad[] = {1, SMALL_VOCAB};
    float         losses[2];
    ag_decoder   *other;
    expect_feed(&r, 3);
    assert_fails(ag_decoder_feed(r.decoder, bad, 2, NULL), AG_ERR_INVALID, "token 1 is 37");
    assert_fails(ag_decoder_feed(r.decoder, bad, 0, NULL), AG_ERR_INVALID, "no token");
    assert_fails(ag_decoder_feed(r.decoder, bad, SIZE_MAX, NULL), AG_ERR_INVALID, "no room");
    assert_fails(ag_decoder_create(m.model, 0, &other), AG_ERR_INVALID, "0 tokens");
    assert_fails(ag_decoder_create(m.model, INT32_MAX, &other), AG_ERR_UNSUPPORTED, "context");
    assert_fails(ag_model_score(m.model, 1, 2, small_tokens(), bad, losses), AG_ERR_INVALID,
                 "target 1 is 37");
    assert_fails(ag_model_score(m.model, 0, 2, bad, bad, losses), AG_ERR_INVALID, "at least 1");
    assert_fails(ag_model_score(m.model, SIZE_MAX, 2, bad, bad, losses), AG_ERR_UNSUPPORTED, "windows");
    expect_feed(&r, 1);
    assert_ok(ag_model_score(m.model, 1, 2, small_tokens(), small_tokens() + 1, losses));
    assert_true(relative_error(losses, r.losses, 2) < 1e-6);
    ag_decoder_destroy(r.decoder);
    small_model_close(&m);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_equals_scoring_across_prefills_and_rewinds),
        cmocka_unit_test(scoring_and_decoding_follow_the_trainers_updates),
        cmocka_unit_test(outputs_too_large_for_fp16_are_rescaled),
        cmocka_unit_test(bad_requests_leave_the_model_usable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
