/* A tokenizer's settings, an adapter's files, and the limits on split patterns. */
#include "support/text_fixtures.h"

#include "text/tokenizer/encoder.h"
#include "text/tokenizer/regex.h"

#include <stdlib.h>

#define ADDS_BOS_AND_EOS                                                                                     \
    "'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'b': {'ids': [260]}, 'e': {'ids': " \
    "[259]}}, 'single': [{'SpecialToken': {'id': 'b'}}, {'Sequence': {}}, {'SpecialToken': {'id': 'e'}}]},"

static void a_stored_run_gets_the_tokenizer_without_its_settings(void **state) {
    (void)state;
    ag_tokenizer *plain = load_tokenizer(write_chat_folder("stored", CHATML)), *old;
    assert_ok(ag__tokenizer_load_v1(plain, &old));
    assert_null(old);

    scratch_json("stored/tokenizer_config.json",
                 "{'eos_token': '<|im_end|>', 'added_tokens_decoder': {'264': {'content': '<\\u0000>'}, "
                 "'265': {'content': '<n>'}}}");
    ag_tokenizer *current = load_tokenizer(scratch_path("stored"));
    assert_encodes(current, "<n>", N_TOKENS + 1);
    assert_ok(ag__tokenizer_load_v1(current, &old));
    assert_encodes(old, "<n>", '<', 'n', '>');
    assert_int_equal(ag__tokenizer_fingerprint(old), ag__tokenizer_fingerprint(plain));
    assert_int_equal(old->end_of_text_id, TURN_END);
    assert_non_null(old->chat.v1_markers);

    assert_ok(ag_tokenizer_save(current, scratch_path("copy")));
    ag_tokenizer *alone = load_tokenizer(scratch_path("copy/tokenizer.json"));
    assert_int_equal(ag__tokenizer_fingerprint(alone), ag__tokenizer_fingerprint(current));
    ag_tokenizer *all[] = {plain, old, current, alone};
    for (size_t i = 0; i < AG__COUNT(all); i++)
        ag_tokenizer_destroy(all[i]);
}

static void bad_settings_name_their_file(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'added_tokens_decoder': []}", "must be an object"},
        {"{'added_tokens_decoder': {'7': 'a'}}", "\"7\" must be an object"},
        {"{'eos_token': 2}", "\"eos_token\" must be a token"}};
    ag_tokenizer *tokenizer;
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        scratch_json("bad/tokenizer_config.json", cases[i][0]);
        assert_fails(ag_tokenizer_load(write_byte_level("bad", "", "[]"), &tokenizer), AG_ERR_FILE,
                     "tokenizer_config.json", cases[i][1]);
    }
}

static void check_adapted(const char *adapter, const char *template, int32_t stop_id, int32_t first_id) {
    ag_tokenizer *loaded;
    assert_ok(ag_tokenizer_load_for_adapter(scratch_path("base"), scratch_path(adapter), &loaded));
    char *saved = ag__format("%s-saved", scratch_path(adapter));
    assert_ok(ag_tokenizer_save(loaded, saved));
    ag_tokenizer *both[] = {loaded, load_tokenizer(saved)};
    for (size_t i = 0; i < AG__COUNT(both); i++) {
        size_t   n_ids;
        int32_t *ids;
        assert_string_equal(both[i]->chat.source, template);
        assert_int_equal(ag_tokenizer_stop_ids(both[i], &n_ids)[0], stop_id);
        assert_ok(ag_tokenizer_encode(both[i], "low", 3, 0, &ids, &n_ids));
        assert_int_equal(ids[0], first_id);
        ag_free(ids);
        ag_tokenizer_destroy(both[i]);
    }
    free(saved);
}

static void an_adapters_files_come_before_the_bases(void **state) {
    (void)state;
    write_byte_level("base", "", PAIR_MERGES);
    scratch_json("base/tokenizer_config.json", "{'chat_template': 'base'}");
    scratch_json("base/generation_config.json", "{'eos_token_id': 1}");
    scratch_text("bare/adapter_config.json", "{}");
    check_adapted("bare", "base", 1, LOW);
    scratch_text("templated/chat_template.jinja", "own");
    scratch_json("templated/generation_config.json", "{'eos_token_id': 2}");
    check_adapted("templated", "own", 2, LOW);
    write_byte_level("whole", "", "[]");
    check_adapted("whole", "base", 1, 'l');
    scratch_text("base/chat_template.jinja", "base file");
    write_byte_level("configured", "", "[]");
    scratch_json("configured/tokenizer_config.json", "{'chat_template': 'own config'}");
    check_adapted("configured", "own config", 1, 'l');
}

static void no_bos_or_eos_is_doubled(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_byte_level("ends", ADDS_BOS_AND_EOS, PAIR_MERGES));
    assert_encodes(tokenizer, "", TURN_START, END_OF_TEXT);
    assert_encodes(tokenizer, "low", TURN_START, LOW, END_OF_TEXT);
    assert_encodes(tokenizer, "<|im_start|>low<|endoftext|>", TURN_START, LOW, END_OF_TEXT);
    ag_tokenizer_destroy(tokenizer);

    tokenizer   = load_tokenizer(write_chat_folder("turn", CHATML));
    ag__ids ids = {0};
    assert_ok(ag__ids_append(&ids, (int32_t[]){TURN_END, '\n'}, 2));
    assert_ok(ag__add_eos(tokenizer, &ids, 0));
    assert_int_equal(ids.count, 2);
    assert_ok(ag__add_eos(tokenizer, &ids, 1));
    assert_int_equal(ids.count, 3);
    free(ids.items);
    ag_tokenizer_destroy(tokenizer);
}

static void a_pattern_that_may_not_carry_over_is_refused(void **state) {
    (void)state;
    static const char *const patterns[] = {"(a)\\1",  "\\p{Emoji}", "\\p{C}",  "[[:alpha:]]", "(?i:\u00DF)",
                                           "(?i:ss)", "a(?i)b|c",   "\\xE9",   "\\R",         "(*ACCEPT)",
                                           "(a",      "a)",         "[a",      "[z-a]",       "a\\",
                                           "*",       "a{2}{3}{4}", "(?<=a+)b"};
    for (size_t i = 0; i < AG__COUNT(patterns); i++) {
        ag__pattern pattern = {0};
        assert_fails(ag__pattern_compile(ag__span_of(patterns[i]), &pattern), AG_ERR_UNSUPPORTED, "PCRE2");
    }
}

static ag_status count_word(void *count, ag__span word) {
    (void)word;
    ++*(size_t *)count;
    return AG_OK;
}

static ag_status split_repeated(const char *regex, const char *unit, size_t times, size_t *n_words) {
    ag__pattern pattern = {0};
    ag__matcher matcher = {0};
    ag__string  text    = {0};
    assert_ok(ag__pattern_compile(ag__span_of(regex), &pattern));
    while (times-- > 0)
        ag__span_append(&text, ag__span_of(unit));
    *n_words         = 0;
    ag_status status = ag__split_words(&pattern, 1, &matcher, ag__span_of_string(&text), count_word, n_words);
    ag__matcher_free(&matcher);
    pcre2_code_free(pattern.code);
    free(text.data);
    return status;
}

static void backtracking_is_limited_but_a_long_match_is_not(void **state) {
    (void)state;
    size_t n_words;
    assert_fails(split_repeated("(a+)+[bc]", "a", 64, &n_words), AG_ERR_UNSUPPORTED, "split pattern",
                 "match limit");
    /* No single match is past the limit here, but together they are. */
    assert_fails(split_repeated("(a+)+[bc]|a+| ", "aaaaaaaaaaaaaaaa ", 1000, &n_words), AG_ERR_UNSUPPORTED,
                 "match limit");
    assert_ok(split_repeated("(?:\\p{L}|\\p{M})+", "a\u0301", 100000, &n_words));
    assert_int_equal(n_words, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stored_run_gets_the_tokenizer_without_its_settings),
        cmocka_unit_test(bad_settings_name_their_file),
        cmocka_unit_test(an_adapters_files_come_before_the_bases),
        cmocka_unit_test(no_bos_or_eos_is_doubled),
        cmocka_unit_test(a_pattern_that_may_not_carry_over_is_refused),
        cmocka_unit_test(backtracking_is_limited_but_a_long_match_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
