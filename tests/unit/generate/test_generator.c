/* Sampling and generation, on a model whose answers the test dictates. */
#include "support/text_fixtures.h"

#include <anegrad/batch.h>

#include "base/memory.h"
#include "base/string.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { VOCAB_SIZE = 300, MAX_HELD = 4096 };

/* These definitions stand in for the library's. After `n` tokens the model predicts script[n % length]. */
struct ag_model {
    const int32_t *script;
    size_t         length, n_fed;
    int32_t        held[MAX_HELD];
};

struct ag_decoder {
    ag_model *model;
    size_t    count, capacity;
    float     logits[VOCAB_SIZE];
};

size_t ag_model_vocab_size(const ag_model *model) {
    (void)model;
    return VOCAB_SIZE;
}

size_t ag_model_max_positions(const ag_model *model) {
    (void)model;
    return 0;
}

ag_status ag_decoder_create_with(ag_model *model, const ag_decoder_options *options, ag_decoder **out) {
    size_t capacity = options->capacity;
    *out            = calloc(1, sizeof **out);
    REQUIRE(*out && capacity <= MAX_HELD);
    **out = (ag_decoder){model, .capacity = capacity};
    return AG_OK;
}

void ag_decoder_destroy(ag_decoder *decoder) {
    free(decoder);
}

ag_status ag_decoder_feed(ag_decoder *decoder, const int32_t *tokens, size_t n_tokens, const float **logits) {
    ag_model *model = decoder->model;
    REQUIRE(n_tokens > 0 && decoder->count + n_tokens <= decoder->capacity);
    memcpy(model->held + decoder->count, tokens, n_tokens * sizeof *tokens);
    decoder->count += n_tokens;
    model->n_fed += n_tokens;
    memset(decoder->logits, 0, sizeof decoder->logits);
    decoder->logits[model->script[decoder->count % model->length]] = 100;
    *logits                                                        = decoder->logits;
    return AG_OK;
}

void ag_decoder_rewind(ag_decoder *decoder, size_t n_tokens) {
    REQUIRE(n_tokens <= decoder->count);
    decoder->count = n_tokens;
}

#define SCRIPT(...) \
    { (const int32_t[]){__VA_ARGS__}, .length = sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t) }

/* Writes each piece with a bar after it, and cancels at a "!". */
static int collect(void *pieces, const char *text, size_t length) {
    ag__string_printf(pieces, "%.*s|", (int)length, text);
    return memchr(text, '!', length) != NULL;
}

/* The prompt is the script's first token. */
static void assert_generates(ag_model *model, const char *folder, size_t max_tokens, size_t n_ids,
                             const char *pieces, const char *text) {
    ag__string           streamed  = {0};
    ag_tokenizer        *tokenizer = load_tokenizer(folder);
    ag_generator_options options   = {sizeof options, max_tokens, .on_text = collect,
                                      .on_text_user = &streamed};
    ag_generator        *generator;
    ag_generation        result = AG_INIT(ag_generation);
    assert_ok(ag_generator_create(model, tokenizer, &options, &generator));
    assert_ok(ag_generator_run(generator, model->script, 1, &result));
    assert_string_equal(streamed.data, pieces);
    assert_string_equal(result.text, text);
    assert_memory_equal(result.ids, model->script + 1, n_ids * sizeof *result.ids);
    assert_int_equal(result.n_ids, n_ids);
    ag_generator_destroy(generator);
    ag_tokenizer_destroy(tokenizer);
    free(streamed.data);
}

static void generation_stops_on_each_id_of_the_list(void **state) {
    (void)state;
    const char *folder = write_byte_level("stops", "", PAIR_MERGES);
    scratch_json("stops/config.json", "{'eos_token_id': 5}");
    assert_generates(&(ag_model)SCRIPT('>', 9, 5, 'z'), folder, 9, 2, "\t||", "\t");
    scratch_json("stops/generation_config.json", "{'eos_token_id': [0, 9]}");
    assert_generates(&(ag_model)SCRIPT('>', LOW, 9, 'z'), folder, 9, 2, "low||", "low");
    assert_generates(&(ag_model)SCRIPT('>', LOW, 0, 'z'), folder, 9, 2, "low||", "low");
}

static void a_turn_of_a_chat_stops_at_its_end(void **state) {
    (void)state;
    const char *folder = write_chat_folder("turns", CHATML);
    scratch_json("turns/generation_config.json", "{'eos_token_id': 259}");
    assert_generates(&(ag_model)SCRIPT(TURN_START, 'a', TURN_END), folder, 3, 2, "a||", "a");
    assert_generates(&(ag_model)SCRIPT('>', 'a', TURN_END, '>'), folder, 3, 3, "a|<|im_end|>|>|",
                     "a<|im_end|>>");
}

static void only_whole_characters_are_streamed(void **state) {
    (void)state;
    ag_model compass = SCRIPT('>', 0xF0, 0x9F, 0xA7, 0xAD);
    assert_generates(&compass, NULL, 4, 4, "|||\U0001F9ED|", "\U0001F9ED");
    assert_generates(&compass, NULL, 2, 2, "|\uFFFD|", "\uFFFD");
    assert_generates(&(ag_model)SCRIPT('>', 0xF0, 0x9F, 'a', 0xA7), NULL, 4, 4, "||\uFFFDa|\uFFFD|",
                     "\uFFFDa\uFFFD");
}

static void the_callback_can_end_a_run(void **state) {
    (void)state;
    assert_generates(&(ag_model)SCRIPT('>', 'a', '!', 'b'), NULL, 9, 2, "a|!|", "a!");
}

static void a_later_prompt_reuses_the_cache_which_grows(void **state) {
    (void)state;
    ag_model             model     = SCRIPT('a', 'b', 'c');
    ag_tokenizer        *tokenizer = load_tokenizer(NULL);
    ag_generator_options options   = {sizeof options, .max_tokens = 1500};
    ag_generator        *generator;
    ag_generation        result = AG_INIT(ag_generation);
    assert_ok(ag_generator_create(&model, tokenizer, &options, &generator));
    assert_ok(ag_generator_run(generator, NULL, 0, &result));
    assert_int_equal(model.held[0], '\n');
    for (size_t i = 1; i < 1500; i++)
        REQUIRE(model.held[i] == model.script[i % 3] && result.ids[i - 1] == model.held[i]);

    model.n_fed = 0;
    assert_ok(ag_generator_run(generator, (int32_t[]){'\n', 'b', 'c', 'X', 'b'}, 5, &result));
    assert_int_equal(result.n_reused, 3);
    assert_int_equal(model.n_fed, 2 + 1499);
    assert_int_equal(model.held[3], 'X');
    assert_ok(ag_generator_run(generator, (int32_t[]){'\n', 'b'}, 2, &result));
    assert_int_equal(result.n_reused, 1);
    ag_generator_destroy(generator);
    ag_tokenizer_destroy(tokenizer);
}

static void samples_follow_temperature_top_k_top_p_and_min_p(void **state) {
    (void)state;
    enum { DRAWS = 40000 };
    const float logits[] = {logf(0.1f), logf(0.4f), -INFINITY, logf(0.2f), logf(0.3f)};
    static const struct {
        double temperature;
        size_t top_k;
        double top_p, min_p, weights[5];
    } cases[] = {
        {0, 0, 0, 0, {0, 1, 0, 0, 0}},      {1, 0, 0, 0, {1, 4, 0, 2, 3}},
        {0.5, 0, 1, 0, {1, 16, 0, 4, 9}},   {1, 2, 0, 0, {0, 4, 0, 0, 3}},
        {1, 99, 0, 0, {1, 4, 0, 2, 3}},     {1, 0, 0.75, 0, {0, 4, 0, 2, 3}},
        {1, 3, 0.75, 0, {0, 4, 0, 0, 3}},   {1, 0, 1e-9, 0, {0, 1, 0, 0, 0}},
        {1e-300, 0, 0, 0, {0, 1, 0, 0, 0}}, {1, 0, 0, 0.3, {0, 4, 0, 2, 3}},
        {0.5, 0, 0, 0.3, {0, 16, 0, 0, 9}}, {1, 0, 0.75, 0.3, {0, 4, 0, 2, 3}},
        {1, 0, 0, 1, {0, 1, 0, 0, 0}},
    };
    for (size_t c = 0; c < AG__COUNT(cases); c++) {
        const ag_sampler_options options = {sizeof options, cases[c].temperature,
                                            cases[c].top_k, cases[c].top_p,
                                            .seed = c,      .min_p = cases[c].min_p};
        ag_sampler              *sampler;
        assert_ok(ag_sampler_create(&options, &sampler));
        double counts[5] = {0}, total = 0;
        for (int32_t draw = 0, id; draw < DRAWS; draw++) {
            assert_ok(ag_sampler_pick(sampler, logits, 5, NULL, 0, &id));
            counts[id]++;
        }
        for (size_t i = 0; i < 5; i++)
            total += cases[c].weights[i];
        for (size_t i = 0; i < 5; i++) {
            double p = cases[c].weights[i] / total;
            if (fabs(counts[i] - DRAWS * p) > 4 * sqrt(DRAWS * p * (1 - p))) /* four standard deviations */
                FAIL("case %zu drew token %zu %g times, not about %g", c, i, counts[i], DRAWS * p);
        }
        assert_fails(ag_sampler_pick(sampler, (float[]){0, NAN, 1}, 3, NULL, 0, &(int32_t){0}),
                     AG_ERR_DIVERGED, "not finite");
        ag_sampler_destroy(sampler);
    }
}

/* Logits fall with the rank, and ranks are scattered over the ids. A long, light tail follows a flat head. */
static void top_k_and_top_p_keep_exactly_the_likeliest_of_many(void **state) {
    (void)state;
    enum { N = 1009, HEAD = 20, STRIDE = 389, DRAWS = 600 };
    static float logits[N];
    for (size_t rank = 0; rank < N; rank++)
        logits[rank * STRIDE % N] = (rank < HEAD ? 0.0f : -8.0f) - 1e-4f * (float)rank;
    /* The tail weighs 0.32, so 0.6 of the total is reached by 13 of the head. */
    static const struct {
        size_t top_k, n_kept;
        double top_p;
    } cases[] = {{1, 1, 0}, {7, 7, 0}, {HEAD, HEAD, 1}, {0, 13, 0.6}, {10, 6, 0.55}};
    for (size_t c = 0; c < AG__COUNT(cases); c++) {
        const ag_sampler_options options = {sizeof options, 1, cases[c].top_k, cases[c].top_p, .seed = c};
        ag_sampler              *sampler;
        bool                     is_drawn[N] = {0};
        assert_ok(ag_sampler_create(&options, &sampler));
        for (int32_t draw = 0, id; draw < DRAWS; draw++) {
            assert_ok(ag_sampler_pick(sampler, logits, N, NULL, 0, &id));
            is_drawn[id] = true;
        }
        for (size_t rank = 0; rank < N; rank++)
            assert_int_equal(is_drawn[rank * STRIDE % N], rank < cases[c].n_kept);
        ag_sampler_destroy(sampler);
    }
}

static void a_repeated_token_is_penalized_once_whatever_its_sign(void **state) {
    (void)state;
    const ag_sampler_options options   = {sizeof options, .repetition_penalty = 2};
    const int32_t            history[] = {0, 0, 7, -1};
    ag_sampler              *sampler;
    int32_t                  id;
    assert_ok(ag_sampler_create(&options, &sampler));
    const float cases[][3] = {
        {4, 1.5f, 0}, {4, 2.5f, 1}, {-1, -1.5f, 1}, {-1, -2.5f, 0}}; /* two logits, the winner */
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        assert_ok(ag_sampler_pick(sampler, cases[i], 2, history, AG__COUNT(history), &id));
        assert_int_equal(id, (int)cases[i][2]);
    }
    ag_sampler_destroy(sampler);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(generation_stops_on_each_id_of_the_list),
        cmocka_unit_test(a_turn_of_a_chat_stops_at_its_end),
        cmocka_unit_test(only_whole_characters_are_streamed),
        cmocka_unit_test(the_callback_can_end_a_run),
        cmocka_unit_test(a_later_prompt_reuses_the_cache_which_grows),
        cmocka_unit_test(top_k_and_top_p_keep_exactly_the_likeliest_of_many),
        cmocka_unit_test(a_repeated_token_is_penalized_once_whatever_its_sign),
        cmocka_unit_test(samples_follow_temperature_top_k_top_p_and_min_p),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
