/* The same rows in each container, under each name, and what is refused. */
#include "fixture.h"

#include "base/file.h"
#include "base/random.h"

#include <unistd.h>
#include <zlib.h>

static const ag_dataset_options bytes      = {0};
static const char               expected[] = "a, b;[ \"c\"/d] | 5\" e[\xC3\xA9]";

#define ROW_1 "{\"prompt\": \"a, b;\", \"completion\": \" \\\"c\\\"\\nd\"}"
#define ROW_2 "{\"completion\": \"\\u00e9\", \"prompt\": \"5\\\" e\", \"id\": [\"]\", {}]}"

static const struct {
    const char *extension, *text;
    bool        needs_its_name;
} forms[] = {
    {"jsonl", .text = ROW_1 "\n" ROW_2 "\n"},
    {"json", .text = "[" ROW_1 "," ROW_2 "]"},
    {"json", .text = "\xEF\xBB\xBF[\r\n  " ROW_1 ",\r\n  " ROW_2 "\r\n]\r\n"},
    {"json", .text = "{\n \"prompt\": \"a, b;\",\n \"completion\": \" \\\"c\\\"\\nd\"\n}\n" ROW_2},
    {"csv", .text = "prompt,completion\n\"a, b;\",\" \"\"c\"\"\nd\"\n5\" e,\xC3\xA9"},
    {"csv", .text = "\xEF\xBB\xBF;Prompt;Completion\r\n0;\"a, b;\";\" \"\"c\"\"\r\nd\"\r\n;;\r\n1;\"5\"\" "
                    "e\";\xC3\xA9\r\n"},
    {"csv",
     .text = "prompt, completion\n\"a, b;\", \" \"\"c\"\"\nd\"\nprompt, completion\n5\" e, \xC3\xA9,\n"},
    {"tsv", .text = "prompt\tcompletion\na, b;\t\" \"\"c\"\"\nd\"\n\n5\" e\t\xC3\xA9\n"},
    {"csv", "sep=;\nMy rows;\n\nprompt;completion\n\"a, b;\";\" \"\"c\"\"\nd\"\n5\" e;\xC3\xA9\n", true},
};

static const char *write_gzip(const char *name, const char *text, size_t length) {
    const char *path = scratch_text(name, "");
    for (size_t half = 0; half < 2; half++) { /* two members, as `cat` makes */
        gzFile file  = gzopen(path, "ab");
        size_t start = half * length / 2, end = (half + 1) * length / 2;
        REQUIRE(file && gzwrite(file, text + start, (unsigned)(end - start)) == (int)(end - start));
        REQUIRE(gzclose(file) == Z_OK);
    }
    return path;
}

static const char *show_piped(const char *path) {
    char  *contents;
    size_t size_bytes;
    int    ends[2], saved = dup(STDIN_FILENO);
    assert_ok(ag__file_read(path, 4096, &contents, &size_bytes));
    REQUIRE(pipe(ends) == 0 && write(ends[1], contents, size_bytes) == (ssize_t)size_bytes);
    REQUIRE(close(ends[1]) == 0 && dup2(ends[0], STDIN_FILENO) == STDIN_FILENO && close(ends[0]) == 0);
    free(contents);
    const char *text = show_path("-", bytes);
    REQUIRE(saved >= 0 && dup2(saved, STDIN_FILENO) == STDIN_FILENO && close(saved) == 0);
    return text;
}

static void every_container_gives_the_same_rows(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(forms); i++)
        for (int way = 0; way < (forms[i].needs_its_name ? 2 : 4); way++) {
            bool        is_gzip = way % 2;
            char       *folder  = ag__format("%zu-%d", i, way);
            char       *name = ag__format("%s/rows.%s%s%s", folder, forms[i].extension, way < 2 ? "" : ".txt",
                                    is_gzip ? ".gz" : "");
            const char *path = is_gzip ? write_gzip(name, forms[i].text, strlen(forms[i].text))
                                       : scratch_text(name, forms[i].text);
            assert_string_equal(show_path(path, bytes), expected);
            assert_string_equal(show_path(scratch_path(folder), bytes), expected);
            if (way >= 2) assert_string_equal(show_piped(path), expected);
            free(folder);
            free(name);
        }
    assert_string_equal(show_piped(scratch_text("prose", "Images, text, and more\nof it, too")),
                        "I[mages, text, and more/of it, too]");
}

/* Rows of random lengths cross the pieces that a file is read in at every kind of place. */
static void long_files_agree_in_every_container(void **state) {
    (void)state;
    static const char *const pieces[][2] = {
        {"a", "a"},   {"\\\"", "\"\""},           {"\\n", "\r\n"}, {"\\\\", "\\"}, {"],", "],"},
        {"}{", "}{"}, {"\\u20ac", "\xE2\x82\xAC"}};
    ag__string lines = {0}, array = {0}, table = {0}, row = {0};
    ag__string_printf(&table, "prompt,completion\r\n");
    for (uint64_t i = 0; i < 3000; i++) {
        row.length = 0;
        ag__string_printf(&row, "{\"prompt\": \"p\", \"completion\": \"c");
        ag__string_printf(&table, "p,\"c");
        for (uint64_t n = ag__hash_word(1, i) % (i % 1000 == 7 ? 90000 : 90); n > 0; n--) {
            size_t piece = ag__hash_word(i, n) % AG__COUNT(pieces);
            ag__string_append(&row, pieces[piece][0], strlen(pieces[piece][0]));
            ag__string_append(&table, pieces[piece][1], strlen(pieces[piece][1]));
        }
        ag__string_printf(&table, "\"\r\n");
        ag__string_printf(&lines, "%s\"}\n", row.data);
        ag__string_printf(&array, "%c%s\"}", i ? ',' : '[', row.data);
    }
    ag__string_printf(&array, "]");
    ag_dataset_info first = describe_path(scratch_text("long.jsonl", lines.data), NULL);
    assert_int_equal(first.n_examples, 3000);
    assert_int_equal(describe_path(scratch_text("long.json", array.data), NULL).fingerprint,
                     first.fingerprint);
    assert_int_equal(describe_path(write_gzip("long.csv.gz", table.data, table.length), NULL).fingerprint,
                     first.fingerprint);
    free(lines.data);
    free(array.data);
    free(table.data);
    free(row.data);
}

static void a_table_holds_conversations_and_marks_as_text(void **state) {
    (void)state;
    const ag_dataset_options chat = {.tokenizer = chat_tokenizer()};
    assert_string_equal(
        show_path(scratch_json("chat.csv",
                               "messages,label,text\n"
                               "'[{''role'': ''user'', ''content'': ''Q''}, {''role'': ''assistant'', "
                               "''content'': ''A''}]',TRUE,\n,FALSE,left out\n,,ab\n"),
                  chat),
        "a[b>] | <user/Q><assistant/[A>]");
    assert_string_equal(show_path(scratch_text("one.csv", "text\na, b\n\"c\nd\""), bytes), "a[, b/c/d]");
}

static void a_refusal_names_the_place_and_the_cause(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"a.json", "[{'text': 'a'},\n {'text': b}]", "a.json:2:11: invalid JSON"},
        {"a.json", "[{'text': 'a'},\n {'text': 'b}]\n",
         "a.json:2:15: invalid JSON: a string has no closing quote"},
        {"a.json", "[{'text': 'a'} {'text': 'b'}]", "a.json:1:16: invalid JSON: expected ','"},
        {"a.json", "[{'text': 'a'},]", "trailing comma"},
        {"a.json", "[{'text': 'a'},\n", "cut short"},
        {"a.json", "[{'text': 'a'}, {'text'", "cut short"},
        {"a.jsonl", "{'text': 'a'}\n{'text': '\\ud83e'}",
         "a.jsonl:2:11: \\ud83e is half of a surrogate pair"},
        {"a.csv", "question;answer\na;b\n", "has \"question\", \"answer\"; give other names with --columns"},
        {"a.csv", "prompt,completion\n'a\nb',c\nd,e,f\n", "a.csv:4: the row has 3 cells"},
        {"a.csv", "prompt,completion\na,b\nc\n", "a.csv:3: \"completion\" is missing"},
        {"a.csv", "prompt,completion\na,b\n'c,d\ne,f\n", "a.csv:3: a quoted cell has no closing quote"},
        {"a.csv", "prompt,completion,prompt\na,b,c\n", "two columns are named \"prompt\""},
        {"a.tsv", "prompt\tcompletion\n'a' he said\tb\n", "a.tsv:2: a cell goes on after its closing quote"},
        {"a.parquet", "PAR1\x15\x04", "a Parquet file"},
        {"it's.arrow", "\xff\xff\xff\xff\x10", "it'\\''s.jsonl'"},
        {"a.jsonl.zst", "\x28\xb5\x2f\xfd", "compressed with zstd"},
        {"a.jsonl", "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"},
        {"a.jsonl.gz", "\x1f\x8b\x08\x08\x01\x01\x01\x01\x01\x03name", "the gzip data is cut short"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(refusal(scratch_json(cases[i][0], cases[i][1]), bytes), AG_ERR_FILE, cases[i][2]);
    assert_fails(refusal(scratch_file("a.xlsx", "PK\3\4\0", 5), bytes), AG_ERR_FILE, "save it as CSV");
}

static void a_file_of_bad_rows_is_refused_early(void **state) {
    (void)state;
    ag__string rows = {0};
    for (size_t i = 0; i < 5000; i++)
        ag__string_printf(&rows, "{\"question\": \"a\"}\n");
    assert_fails(refusal(scratch_text("bad.jsonl", rows.data), bytes), AG_ERR_FILE, "bad.jsonl:2: the same\n",
                 "990 more bad rows", "was not read");
    rows.length = 0;
    ag__string_printf(&rows, "{\"text\": \"a\", \"numbers\": [1");
    for (size_t i = 0; i < 1 << 20; i++)
        ag__string_append(&rows, ",1", 2);
    ag__string_printf(&rows, "]}");
    assert_fails(refusal(scratch_text("wide.jsonl", rows.data), bytes), AG_ERR_FILE,
                 "wide.jsonl:1:", "more values than the limit");
    free(rows.data);
}

static void rows_are_never_prose_without_a_notice(void **state) {
    (void)state;
    static const char *const texts[] = {"{'q': 'a'}\n{'q': 'b'}\n", "[{'q': 'a'}]", "{'text': 'cut\n",
                                        "q\ta\n1\t2\n"};
    for (size_t i = 0; i < AG__COUNT(texts); i++) {
        show_path(scratch_json("rows.txt", texts[i]), bytes);
        assert_notice("read as running text, not as rows");
    }
    show_path(scratch_text("prose.txt", "text\nWell, then,\n{a}"), bytes);
    assert_string_equal(notices(), "");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_container_gives_the_same_rows),
        cmocka_unit_test(long_files_agree_in_every_container),
        cmocka_unit_test(a_table_holds_conversations_and_marks_as_text),
        cmocka_unit_test(a_refusal_names_the_place_and_the_cause),
        cmocka_unit_test(a_file_of_bad_rows_is_refused_early),
        cmocka_unit_test(rows_are_never_prose_without_a_notice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
