#include "support/support.h"

#include "base/encoding.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

#define BYTES(literal) literal, sizeof(literal) - 1

static const char clean[] = "ab\n\xc3\xa9\n\xf0\x9f\xa7\xad"; /* two lines, then U+1F9ED */

static const struct {
    const char *bytes;
    size_t      size_bytes;
} forms[] = {
    {BYTES(clean)},
    {BYTES("\xef\xbb\xbf\x61\x62\r\n\xc3\xa9\r\n\xf0\x9f\xa7\xad")},
    {BYTES("ab\r\xc3\xa9\r\xf0\x9f\xa7\xad")},
    {BYTES("\xff\xfe\x61\0b\0\r\0\n\0\xe9\0\n\0\x3e\xd8\xed\xdd")},
    {BYTES("\xfe\xff\0a\0b\0\r\0\n\0\xe9\0\n\xd8\x3e\xdd\xed")},
    {BYTES("a\0b\0\r\0\n\0\xe9\0\n\0\x3e\xd8\xed\xdd")},
    {BYTES("\0a\0b\0\r\0\n\0\xe9\0\n\xd8\x3e\xdd\xed")},
    {BYTES("\xff\xfe\0\0a\0\0\0b\0\0\0\n\0\0\0\xe9\0\0\0\n\0\0\0\xed\xf9\x01\0")},
};

static void every_saved_form_gives_the_same_text(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(forms); i++) {
        char  *text;
        size_t length;
        assert_ok(
            ag__text_read(scratch_file("form.txt", forms[i].bytes, forms[i].size_bytes), 99, &text, &length));
        assert_string_equal(text, clean);
        assert_int_equal(length, strlen(clean));
        free(text);
    }
}

/* A long first line keeps the first piece from reaching the part that is cut at every byte. */
static void a_piece_may_end_anywhere(void **state) {
    (void)state;
    static const char unit[] = "a\0\r\0\n\0\xe9\0\r\0\x3e\xd8\xed\xdd",
                      utf8[] = "a\r\n\xc3\xa9\r\xf0\x9f\xa7\xad";
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        ag__string bytes = {0}, text = {0};
        while (bytes.length < AG__ENCODING_SAMPLE_BYTES)
            ag__string_append(&bytes, "x", is_wide ? 2 : 1);
        ag__string_append(&bytes, is_wide ? unit : utf8, (is_wide ? sizeof unit : sizeof utf8) - 1);
        ag__text_decoder decoder = {.name = "f"};
        for (size_t at = 0, end = AG__ENCODING_SAMPLE_BYTES, n_used; end <= bytes.length; end++, at += n_used)
            assert_ok(
                ag__text_decode(&decoder, bytes.data + at, end - at, end == bytes.length, &text, &n_used));
        REQUIRE(text.data);
        assert_string_equal(text.data + strspn(text.data, "x"), "a\n\xc3\xa9\n\xf0\x9f\xa7\xad");
        ag__text_decoder_free(&decoder);
        free(bytes.data);
        free(text.data);
    }
}

static void what_is_not_text_is_refused_with_its_place(void **state) {
    (void)state;
    char  *text;
    size_t length;
    assert_fails(ag__text_clean("f", BYTES("one\r\ncaf\xe9 noir"), &text, &length), AG_ERR_FILE, "f:2",
                 "invalid UTF-8 at byte 8 (0xe9)");
    assert_fails(ag__text_clean("f", BYTES("cut \xf0\x9f\xa7"), &text, &length), AG_ERR_FILE, "byte 4");
    assert_fails(ag__text_clean("f", BYTES("\xed\xa0\x80"), &text, &length), AG_ERR_FILE, "invalid UTF-8");
    assert_fails(ag__text_clean("f", BYTES("\x7f\x45LF\0\0\0\0"), &text, &length), AG_ERR_FILE,
                 "NUL at byte 4");
    assert_fails(ag__text_clean("f", BYTES("\xff\xfe\x3e\xd8z\0"), &text, &length), AG_ERR_FILE, "UTF-16");
    assert_fails(ag__text_clean("f", BYTES("\xff\xfez\0z"), &text, &length), AG_ERR_FILE, "UTF-16 at byte 4");
    assert_fails(ag__text_clean("f", BYTES("\0\0\xfe\xff\0\x11\0\0"), &text, &length), AG_ERR_FILE,
                 "UTF-32 at byte 4");
    assert_fails(ag__text_clean("f", BYTES("\xfe\xff\0\n\0\0"), &text, &length), AG_ERR_FILE, "f:2: a NUL");
    assert_null(text);
}

static void a_lone_bom_is_empty_text(void **state) {
    (void)state;
    char  *text;
    size_t length;
    assert_ok(ag__text_clean("f", BYTES("\xef\xbb\xbf"), &text, &length));
    assert_string_equal(text, "");
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_saved_form_gives_the_same_text),
        cmocka_unit_test(a_piece_may_end_anywhere),
        cmocka_unit_test(what_is_not_text_is_refused_with_its_place),
        cmocka_unit_test(a_lone_bom_is_empty_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
