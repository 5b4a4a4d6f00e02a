#include "support/text_fixtures.h"

#include "base/file.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

#define MARK AG__SPACE_MARK

static void assert_decodes(const ag_tokenizer *tokenizer, const int32_t *ids, size_t count,
                           const char *expected) {
    char *text;
    assert_ok(ag_tokenizer_decode(tokenizer, ids, count, &text, NULL));
    assert_string_equal(text, expected);
    ag_free(text);
}

static void with_no_tokenizer_a_byte_is_a_token(void **state) {
    (void)state;
    scratch_json("bytes/config.json", "{'eos_token_id': null}");
    ag_tokenizer *tokenizer = load_tokenizer(scratch_path("bytes"));
    assert_int_equal(ag_tokenizer_vocab_size(tokenizer), 256);
    assert_encodes(tokenizer, "a\r\xFF", 'a', '\r', 0xFF);
    assert_decodes(tokenizer, (int32_t[]){0xE2, 0x82, 'a', 0xED, 0xA0, 0xC3, 0xB1}, 7,
                   "\uFFFDa\uFFFD\uFFFD\u00F1");
    ag_tokenizer_destroy(tokenizer);
}

static void merges_have_two_spellings(void **state) {
    (void)state;
    const char *spellings[] = {PAIR_MERGES, "['l o', 'lo w', '\u0120 low']"};
    for (size_t i = 0; i < 2; i++) {
        ag_tokenizer *tokenizer = load_tokenizer(write_byte_level("merges", "", spellings[i]));
        assert_encodes(tokenizer, "low lowlo", LOW, SPACE_LOW, LO);
        ag_tokenizer_destroy(tokenizer);
    }
    ag_tokenizer *tokenizer = load_tokenizer(scratch_json(
        "space.json", "{'model': {'vocab': {'a': 0, ' ': 1, 'a ': 2}, 'merges': [['a', ' ']]}}"));
    assert_encodes(tokenizer, "a  a", 2, 1, 0);
    ag_tokenizer_destroy(tokenizer);
}

static void a_bad_merge_is_an_error(void **state) {
    (void)state;
    ag_tokenizer *tokenizer;
    assert_fails(ag_tokenizer_load(write_byte_level("bad", "", "['l o', 7]"), &tokenizer), AG_ERR_FILE,
                 "bad/tokenizer.json", "merges[1] is a number");
    assert_fails(ag_tokenizer_load(write_byte_level("bad", "", "['l o w']"), &tokenizer), AG_ERR_FILE,
                 "merges[0]");
    assert_fails(ag_tokenizer_load(write_byte_level("bad", "", "['o l']"), &tokenizer), AG_ERR_FILE,
                 "\"ol\"");
    assert_null(tokenizer);
}

static void the_longest_added_token_matches(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_byte_level("added", "", PAIR_MERGES));
    assert_encodes(tokenizer, "a<plan>xb<plan>", 'a', PLAN_X, 'b', PLAN);
    assert_encodes(tokenizer, "<<plan><p", '<', PLAN, '<', 'p');
    assert_int_equal(ag_tokenizer_vocab_size(tokenizer), N_TOKENS);
    ag_tokenizer_destroy(tokenizer);
}

static void text_is_composed_only_where_nfc_is_declared(void **state) {
    (void)state;
    ag_tokenizer *plain = load_tokenizer(write_byte_level("plain", "", "[]"));
    ag_tokenizer *nfc   = load_tokenizer(write_byte_level("nfc", "'normalizer': {'type': 'NFC'},", "[]"));
    assert_encodes(plain, "n\u0303", 'n', 0xCC, 0x83);
    assert_encodes(plain, "\u1112\u1161", 0xE1, 0x84, 0x92, 0xE1, 0x85, 0xA1);
    assert_encodes(nfc, "n\u0303", 0xC3, 0xB1);
    assert_encodes(nfc, "\u00F1", 0xC3, 0xB1);
    assert_encodes(nfc, "\u1112\u1161\u11AB", 0xED, 0x95, 0x9C);
    assert_encodes(nfc, "s\u0307\u0323", 0xE1, 0xB9, 0xA9);
    ag_tokenizer_destroy(plain);
    ag_tokenizer_destroy(nfc);
}

static void what_is_not_supported_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFKC'}]}, 'model': {}", "NFKC"},
        {"'pre_tokenizer': {'type': 'Whitespace'}, 'model': {}", "Whitespace"},
        {"'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': 'x(?m:.)'}, 'behavior': 'Isolated'}, "
         "'model': {}",
         "at \"(?m:.)\""},
        {"'decoder': {'type': 'CTC'}, 'model': {}", "CTC"},
        {"'model': {'type': 'Unigram'}", "Unigram"},
        {"'model': {'dropout': 0.1}", "dropout"},
        {"'model': {'end_of_word_suffix': '</w>'}", "end_of_word_suffix"},
        {"'model': {'vocab': {'a': 0}, 'merges': []}, 'post_processor': {'type': 'BertProcessing'}",
         "BertProcessing"},
    };
    ag_tokenizer *tokenizer;
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        char *json = ag__format("{%s}", cases[i][0]);
        assert_fails(ag_tokenizer_load(scratch_json("odd.json", json), &tokenizer), AG_ERR_UNSUPPORTED,
                     "odd.json", cases[i][1]);
        free(json);
    }
    scratch_text("old/tokenizer.model", "");
    assert_fails(ag_tokenizer_load(scratch_path("old"), &tokenizer), AG_ERR_UNSUPPORTED, "tokenizer.model");
}

static void an_unknown_character_falls_back_to_its_bytes(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(scratch_json(
        "fallback.json",
        "{'pre_tokenizer': {'type': 'Metaspace', 'replacement': '" MARK "'},"
        "'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'<s>': {'ids': [8]}},"
        "  'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}]},"
        "'model': {'byte_fallback': true, 'unk_token': '?', 'merges': ['" MARK " a'], 'vocab': {'<0xF0>': 0,"
        "  '<0x9F>': 1, '<0xA7>': 2, '<0xAD>': 3, '" MARK "': 4, 'a': 5, '" MARK
        "a': 6, '?': 7, '<s>': 8}}}"));
    assert_encodes(tokenizer, "a\U0001F9ED ab", 8, 6, 0, 1, 2, 3, 6, 7);
    assert_decodes(tokenizer, (int32_t[]){6, 0, 1, 2, 3, 6}, 6, "a\U0001F9ED a");
    assert_decodes(tokenizer, (int32_t[]){6, 0, 1}, 3, "a\uFFFD");
    ag_tokenizer_destroy(tokenizer);
}

static void invalid_utf8_is_refused_with_its_place(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_byte_level("utf8", "", "[]"));
    int32_t      *ids;
    size_t        n_ids;
    assert_fails(ag_tokenizer_encode(tokenizer, "caf\xE9", 4, 0, &ids, &n_ids), AG_ERR_INVALID, "byte 3");
    ag_tokenizer_destroy(tokenizer);
}

/* Quadratic work would pass the test's time limit many times over. */
static void long_runs_are_encoded(void **state) {
    (void)state;
    enum { RUN = 1 << 19 };
    ag_tokenizer *tokenizer =
        load_tokenizer(write_byte_level("runs", "'normalizer': {'type': 'NFC'},", PAIR_MERGES));
    ag__string  text    = {0};
    const char *units[] = {"lo", " ", "\u0301\u0323"};
    for (size_t i = 0; i < 3 * RUN; i++)
        ag__span_append(&text, ag__span_of(units[i / RUN]));
    int32_t *ids;
    size_t   n_ids;
    assert_ok(ag_tokenizer_encode(tokenizer, text.data, text.length, 0, &ids, &n_ids));
    assert_int_equal(n_ids, 6 * RUN);
    assert_int_equal(ids[RUN - 1], LO);
    assert_int_equal(ids[4 * RUN - 1], 0xA3); /* every dot below has moved ahead of the accents */
    ag_free(ids);
    free(text.data);
    ag_tokenizer_destroy(tokenizer);
}

static void saving_keeps_the_stop_ids_and_the_template(void **state) {
    (void)state;
    scratch_json("chat/config.json", "{'eos_token_id': 5}");
    scratch_json("chat/generation_config.json", "{'eos_token_id': [0, 9]}");
    ag_tokenizer *original = load_tokenizer(write_chat_folder("chat", CHATML));
    assert_ok(ag_tokenizer_save(original, scratch_path("copy")));
    assert_false(ag__is_file(scratch_path("copy/config.json")));
    ag_tokenizer *copy = load_tokenizer(scratch_path("copy"));
    assert_int_equal(copy->stop_ids.count, 2);
    assert_memory_equal(copy->stop_ids.items, ((int32_t[]){0, 9}), 2 * sizeof(int32_t));
    assert_string_equal(copy->chat.source, CHATML);
    assert_int_equal(ag__tokenizer_fingerprint(copy), ag__tokenizer_fingerprint(original));
    ag_tokenizer_destroy(original);
    ag_tokenizer_destroy(copy);
}

/* Pairs by their counts: "aa" 6 (overlapping), then "bc" 3 and "aaaa" 2; "xy" occurs only once. */
static void training_merges_the_commonest_pairs(void **state) {
    (void)state;
    const char   *paths[] = {scratch_text("words.txt", "aaaa\naaaa\nbc\nxy<|endoftext|><|endoftext|>"),
                             scratch_json("words.jsonl", "{'prompt': 'bc', 'completion': 'bc'}")};
    ag_tokenizer *tokenizer;
    assert_ok(ag_tokenizer_train(paths, 2, NULL, &tokenizer));
    assert_encodes(tokenizer, "aa bc aaaaa xy<|endoftext|>", 256, ' ', 257, ' ', 258, 'a', ' ', 'x', 'y',
                   259);
    assert_int_equal(ag_tokenizer_vocab_size(tokenizer), 260);
    ag_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_no_tokenizer_a_byte_is_a_token),
        cmocka_unit_test(merges_have_two_spellings),
        cmocka_unit_test(a_bad_merge_is_an_error),
        cmocka_unit_test(the_longest_added_token_matches),
        cmocka_unit_test(text_is_composed_only_where_nfc_is_declared),
        cmocka_unit_test(what_is_not_supported_is_refused_by_name),
        cmocka_unit_test(an_unknown_character_falls_back_to_its_bytes),
        cmocka_unit_test(invalid_utf8_is_refused_with_its_place),
        cmocka_unit_test(long_runs_are_encoded),
        cmocka_unit_test(saving_keeps_the_stop_ids_and_the_template),
        cmocka_unit_test(training_merges_the_commonest_pairs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
