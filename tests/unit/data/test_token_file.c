#include "support/text_fixtures.h"

#include "base/file.h"

#include <stdlib.h>
#include <string.h>

enum { QWEN_VOCAB_SIZE = 151936, LLMC_WORDS = 256 };

static const ag_dataset_options for_qwen = {.vocab_size = QWEN_VOCAB_SIZE, .seq = 2, .val_fraction = 1};

static void assert_first_window(const char *path, int32_t first, int32_t second, int32_t third) {
    ag_dataset *dataset;
    int32_t     tokens[2], targets[2];
    assert_ok(open_data(path, for_qwen, &dataset));
    assert_ok(ag_dataset_val_windows(dataset, 0, 1, tokens, targets));
    assert_int_equal(tokens[0], first);
    assert_int_equal(targets[0], second);
    assert_int_equal(targets[1], third);
    ag_dataset_destroy(dataset);
}

static const char *save(const char *path, ag_dataset_options options, const char *name) {
    ag_dataset *dataset;
    assert_ok(open_data(path, options, &dataset));
    assert_ok(ag_dataset_save(dataset, scratch_path(name)));
    ag_dataset_destroy(dataset);
    return scratch_path(name);
}

static void the_width_follows_the_vocabulary(void **state) {
    (void)state;
    ag_tokenizer *wide = load_tokenizer(
        scratch_json("wide.json", "{'model': {'vocab': {'a': 151645, 'b': 1}, 'merges': []}}"));
    const char *text = scratch_text("aba.txt", "aba");
    const char *path = save(text, (ag_dataset_options){.tokenizer = wide, .val_fraction = 1}, "wide.tokens");
    assert_first_window(path, 151645, 1, 151645);

    ag__mapping four, one;
    assert_ok(ag__file_map(path, &four));
    assert_ok(ag__file_map(save(text, for_qwen, "narrow.tokens"), &one));
    assert_int_equal(four.size_bytes - one.size_bytes, 3 * (4 - 1));
    ag__file_unmap(&four);
    ag__file_unmap(&one);

    ag_dataset *dataset;
    assert_fails(open_data(scratch_path("narrow.tokens"), (ag_dataset_options){.tokenizer = wide}, &dataset),
                 AG_ERR_FILE, "narrow.tokens", "another tokenizer");
    ag_tokenizer_destroy(wide);
}

static void raw_tokens_are_checked_before_use(void **state) {
    (void)state;
    uint16_t           ids[1001] = {7, 31999, 65, [999] = 32000};
    ag_dataset        *dataset;
    ag_dataset_options options = {.vocab_size = 32000};
    assert_first_window(scratch_file("raw.bin", ids, 2000), 7, 31999, 65);
    assert_fails(open_data(scratch_path("raw.bin"), options, &dataset), AG_ERR_FILE, "raw.bin",
                 "byte 1998 is 32000");
    assert_fails(open_data(scratch_file("odd.bin", ids, 2001), options, &dataset), AG_ERR_FILE, "odd.bin",
                 "2001 bytes");
    assert_fails(open_data(scratch_file("raw.dat", ids, 2000), options, &dataset), AG_ERR_FILE, "raw.dat");
}

static void headers_of_llm_c_are_parsed(void **state) {
    (void)state;
    uint32_t narrow[LLMC_WORDS + 2] = {20240520, 1, 4, [LLMC_WORDS] = 50256 | 11u << 16, 12};
    uint32_t wide[LLMC_WORDS + 3]   = {20240801, 7, 3, [LLMC_WORDS] = 128000, 11, 12};
    assert_first_window(scratch_file("gpt2.bin", narrow, sizeof narrow), 50256, 11, 12);
    assert_first_window(scratch_file("llama3", wide, sizeof wide), 128000, 11, 12);

    ag_dataset *dataset;
    assert_fails(open_data(scratch_file("cut.bin", narrow, sizeof narrow - 2), for_qwen, &dataset),
                 AG_ERR_FILE, "cut.bin", "1032 bytes", "1030");
    wide[LLMC_WORDS + 2] = UINT32_MAX;
    assert_fails(open_data(scratch_file("minus.bin", wide, sizeof wide), for_qwen, &dataset), AG_ERR_FILE,
                 "byte 1032 is 4294967295");
    narrow[1] = 2;
    assert_fails(open_data(scratch_file("new.bin", narrow, sizeof narrow), for_qwen, &dataset),
                 AG_ERR_UNSUPPORTED, "version 2");
}

static void windows_run_across_the_shards_of_a_folder(void **state) {
    (void)state;
    scratch_file("shards/0.bin", (uint16_t[]){300}, 2);
    scratch_file("shards/1.bin", "", 0);
    scratch_file("shards/2.bin", (uint16_t[]){301, 302}, 4);
    assert_first_window(scratch_path("shards"), 300, 301, 302);
    assert_first_window(save(scratch_path("shards"), for_qwen, "joined.tokens"), 300, 301, 302);
}

/* These rows, saved as bytes, are the fixture. */
#define VERSION_1 TEST_SOURCE_DIR "/tests/fixtures/tokens-v1.tokens"
#define VERSION_1_ROWS "{'text': 'abc'}\n{'prompt': 'pq', 'completion': 'r'}\n"

static void a_file_of_version_1_loads(void **state) {
    (void)state;
    ag_dataset *dataset;
    int32_t     tokens[4], targets[4];
    assert_ok(open_data(VERSION_1, for_qwen, &dataset));
    assert_ok(ag_dataset_val_windows(dataset, 0, 2, tokens, targets));
    assert_memory_equal(tokens, ((int32_t[]){'a', 'b', 'p', 'q'}), sizeof tokens);
    assert_memory_equal(targets, ((int32_t[]){'b', 'c', AG_NO_TARGET, 'r'}), sizeof targets);
    assert_int_equal(describe(dataset).fingerprint,
                     describe_path(scratch_json("rows.jsonl", VERSION_1_ROWS), NULL).fingerprint);
    ag_dataset_destroy(dataset);
}

static void any_damage_is_detected(void **state) {
    (void)state;
    char       *bytes;
    size_t      size_bytes;
    ag_dataset *dataset;
    assert_ok(ag__file_read(VERSION_1, 1024, &bytes, &size_bytes));
    for (size_t i = 0; i < size_bytes; i++) {
        assert_int_not_equal(open_data(scratch_file("cut.tokens", bytes, i), for_qwen, &dataset), AG_OK);
        bytes[i] ^= 1;
        assert_int_not_equal(open_data(scratch_file("flipped.tokens", bytes, size_bytes), for_qwen, &dataset),
                             AG_OK);
        bytes[i] ^= 1;
    }
    bytes[8] = 2;
    assert_fails(open_data(scratch_file("new.tokens", bytes, size_bytes), for_qwen, &dataset),
                 AG_ERR_UNSUPPORTED, "new.tokens", "format version 2");
    free(bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_width_follows_the_vocabulary),
        cmocka_unit_test(raw_tokens_are_checked_before_use),
        cmocka_unit_test(headers_of_llm_c_are_parsed),
        cmocka_unit_test(windows_run_across_the_shards_of_a_folder),
        cmocka_unit_test(a_file_of_version_1_loads),
        cmocka_unit_test(any_damage_is_detected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
