#include "support/support.h"

#include "base/json.h"
#include "base/memory.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

static ag_status parse(const char *text, cJSON **json) {
    return ag__json_parse(&(ag__json_source){.name = "f"}, text, strlen(text), json);
}

static void assert_reprints(const char *text, const char *expected) {
    cJSON     *json;
    ag__string printed = {0};
    assert_ok(parse(text, &json));
    ag__json_append(&printed, json, false);
    assert_string_equal(printed.data, expected);
    free(printed.data);
    cJSON_Delete(json);
}

static void malformed_text_gets_its_place_and_cause(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {" \n", "f:", "empty"},
        {"{\n \"a\": 1,\n}", "f:2:8:", "trailing comma"},
        {"{\"\xc3\xa9\": 1 \"b\": 2}", "f:1:9:", "expected ',' or '}'"},
        {"{\"a\": [1, 2", "f:1:12:", "cut short"},
        {"{\"a\": \"b", "f:1:9:", "closing quote"},
        {"{'a': 1}", "f:1:2:", "double quotes"},
        {"{\"a\": True}", "f:1:7:", "lower case"},
        {"{\"a\": -Infinity}", "f:1:8:", "finite"},
        {"// note\n{}", "f:1:1:", "comments"},
        {"[01]", "f:1:2:", "leading zero"},
        {"[1.]", "f:1:4:", "digit"},
        {"[1e+]", "f:1:5:", "exponent"},
        {"[\"a\tb\"]", "f:1:4:", "tab"},
        {"[\"a\\uZZZZb\"]", "f:1:4:", "unknown escape"},
        {"[\"a\\u0000b\"]", "f:1:4:", "\\u0000"},
        {"[\"\\ud83e!\"]", "f:1:3:", "surrogate"},
        {"[\"\xff\"]", "f:1:3:", "UTF-8"},
        {"{} {}", "f:1:4:", "more text"},
        {"[{\"a\": 1, \"b\": 2, \"\\u0061\": 3}]", "f:", "\"a\" stands twice"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        cJSON *json;
        assert_fails(parse(cases[i][0], &json), AG_ERR_FILE, cases[i][1], cases[i][2]);
        assert_null(json);
    }
}

static void nesting_has_a_limit(void **state) {
    (void)state;
    char   text[2 * AG__JSON_MAX_DEPTH + 1] = "";
    cJSON *json;
    memset(text, ']', sizeof text - 1);
    memset(text, '[', AG__JSON_MAX_DEPTH);
    assert_reprints(text, text);
    text[AG__JSON_MAX_DEPTH] = '[';
    assert_fails(parse(text, &json), AG_ERR_FILE, "nested deeper");
}

static void a_nul_survives_where_it_is_allowed(void **state) {
    (void)state;
    static const char text[] = "[\"a\\u0000b\\\\u0000\"]";
    cJSON            *json;
    assert_ok(ag__json_parse(&(ag__json_source){"f", .allow_nul = true}, text, strlen(text), &json));
    assert_int_equal(ag__json_restore_nul(json->child->valuestring), 9);
    assert_memory_equal(json->child->valuestring, "a\0b\\u0000", 10);
    cJSON_Delete(json);
}

/* Each value would cost some 40 times its two bytes of text. */
static void the_number_of_values_has_a_limit(void **state) {
    (void)state;
    ag__string text = {0};
    cJSON     *json;
    for (size_t i = 0; i < AG__JSON_MAX_VALUES; i++)
        ag__string_append(&text, i ? ",1" : "[1", 2);
    ag__string_append(&text, "]", 1);
    assert_fails(parse(text.data, &json), AG_ERR_FILE, "f:1:8388608: more values than the limit of 4194304");
    assert_fails(ag__json_read(scratch_text("many.json", text.data), SIZE_MAX, &json), AG_ERR_FILE,
                 "1048576");
    assert_null(strstr(ag_last_error(), "invalid"));
    free(text.data);
}

static void numbers_are_read_as_python_wrote_them(void **state) {
    (void)state;
    static const char text[] = "[NaN, \"NaN \\\" 7\", -Infinity, {\"2\": 1.0}, 1, 0.5, 12345678901234567890]";
    const ag__json_source source = {"f", .allow_nan = true, .keep_number_text = true};
    cJSON                *json;
    assert_ok(ag__json_parse(&source, text, strlen(text), &json));
    assert_true(cJSON_IsNull(json->child));
    assert_string_equal(cJSON_GetArrayItem(json, 1)->valuestring, "NaN \" 7");
    assert_true(cJSON_GetArrayItem(json, 2)->valuedouble < -1e308);
    assert_string_equal(cJSON_GetArrayItem(json, 3)->child->valuestring, "1.0");
    assert_null(cJSON_GetArrayItem(json, 4)->valuestring);
    assert_null(cJSON_GetArrayItem(json, 5)->valuestring);
    assert_string_equal(cJSON_GetArrayItem(json, 6)->valuestring, "12345678901234567890");
    cJSON_Delete(json);
}

static void values_print_exactly(void **state) {
    (void)state;
    assert_reprints("[0.30000000000000004, 9007199254740992, 1E-05, -0.5, 1e999]",
                    "[0.30000000000000004,9007199254740992,1e-05,-0.5,null]");
    assert_reprints("{\"a\\\"\": \"\\u0001\\n\\\\\\ud83e\\udded\", \"b\": [true, false, null, {}]}",
                    "{\"a\\\"\":\"\\u0001\\n\\\\\xf0\x9f\xa7\xad\",\"b\":[true,false,null,{}]}");
    ag__string printed = {0};
    ag__json_append_string(&printed, "a\0\xff", 3);
    assert_string_equal(printed.data, "\"a\\u0000\xef\xbf\xbd\"");
    free(printed.data);
    cJSON *whole = ag__json_float(32);
    assert_string_equal(whole->valuestring, "32.0");
    cJSON_Delete(whole);
}

static void a_decimal_comma_locale_changes_nothing(void **state) {
    (void)state;
    use_decimal_comma();
    assert_reprints("[0.5,1.25e-07]", "[0.5,1.25e-07]");
    assert_string_equal(localeconv()->decimal_point, ",");
    setlocale(LC_ALL, "C");
}

static void members_are_read_by_exact_name_and_kind(void **state) {
    (void)state;
    cJSON *json;
    size_t size   = 7;
    double number = 0;
    assert_ok(parse(
        "{\"N\": 1, \"null\": null, \"big\": 5e9, \"half\": 1.5, \"text\": \"2\", \"inf\": 1e999}", &json));
    assert_ok(ag__json_size(json, "n", &size));
    assert_ok(ag__json_size(json, "null", &size));
    assert_int_equal(size, 7);
    assert_ok(ag__json_size(json, "big", &size));
    assert_int_equal(size, 5000000000);
    assert_fails(ag__json_size(json, "half", &size), AG_ERR_FILE, "\"half\" must be a whole number, not 1.5");
    assert_fails(ag__json_size(json, "text", &size), AG_ERR_FILE, "not a string");
    assert_fails(ag__json_number(json, "inf", &number), AG_ERR_FILE, "finite");
    cJSON_Delete(json);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(malformed_text_gets_its_place_and_cause),
        cmocka_unit_test(nesting_has_a_limit),
        cmocka_unit_test(a_nul_survives_where_it_is_allowed),
        cmocka_unit_test(the_number_of_values_has_a_limit),
        cmocka_unit_test(numbers_are_read_as_python_wrote_them),
        cmocka_unit_test(values_print_exactly),
        cmocka_unit_test(a_decimal_comma_locale_changes_nothing),
        cmocka_unit_test(members_are_read_by_exact_name_and_kind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
