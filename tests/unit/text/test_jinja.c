/* The limits and refusals of the template language. tests/oracle/test_jinja.py checks its results. */
#include "support/support.h"

#include "text/jinja/value.h"

#include <stdlib.h>

enum { BUDGET = 1 << 21 };

static ag_status render(const char *source, char **text) {
    ag__template template = {0};
    ag__jinja jinja       = {.budget = BUDGET, .now = {.tm_mday = 5, .tm_mon = 8, .tm_year = 131}};
    ag_status status      = ag__template_parse(ag__span_of(source), &template);
    if (status == AG_OK) status = ag__template_render(&template, &jinja, (ag__value){.kind = AG__VALUE_DICT});
    assert_true(jinja.out.length <= BUDGET);
    if (text) *text = strndup(ag__span_of_string(&jinja.out).data, jinja.out.length);
    ag__arena_free(&template.arena);
    ag__jinja_free(&jinja);
    return status;
}

static void templates_render_as_in_jinja(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a \n  {% if 1 %}\n b\n {% endif %}\n  {{ 1 }}\n{# x #}\nc\r\n", "a \n b\n  1\nc"},
        {"{{ 1 + 2 * 3 }} {{ -7 % 3 }} {{ 1 ~ none ~ (2 >= 2) }} {{ 7 / 2 }} {{ '0.5'|float }}",
         "7 2 1NoneTrue 3.5 0.5"},
        {"{% for i in range(5, 0, -2)[1:] %}{{ loop.index }}:{{ i }} {% endfor %}", "1:3 2:1 "},
        {"{% set a = 1 %}{% set n = namespace(a=1) %}{% for i in range(2) %}{% set a = a + 1 %}"
         "{% set n.a = n.a + a %}{% endfor %}{{ a }}{{ n.a }}",
         "15"},
        {"{% macro f(a, b='x') %}{{ {a: [b, 1.0]}|tojson }}{% endmacro %}{{ f('\u00E9')|upper }}",
         "{\"\u00C9\": [\"X\", 1.0]}"},
        {"{{ strftime_now('%d %b %Y, %B') }}{% if 0 %}{{ x | unheard_of }}{% endif %}",
         "05 Sep 2031, September"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        char *text;
        assert_ok(render(cases[i][0], &text));
        assert_string_equal(text, cases[i][1]);
        free(text);
    }
}

static void what_is_not_implemented_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"\n{{ 'a' | wordwrap }}", "line 2: the filter \"wordwrap\""},
        {"{{ [1] | map('urlize') }}", "the filter \"urlize\""},
        {"{{ 1 is filter }}", "the test \"filter\""},
        {"{{ 'a'.swapcase() }}", "\"swapcase\""},
        {"\n\n{% import 'a' as b %}", "line 3: the statement \"import\""},
        {"{% for a in b recursive %}{% endfor %}", "\"recursive\""},
        {"{{ 9223372036854775807 + 1 }}", "beyond 64 bits"},
        {"{{ strftime_now('%s') }}", "\"%s\""},
        {"{% if 1 %}", "\"endif\" is expected"},
        {"{% if 1 %}{% endfor %}", "expected endif, not \"endfor\""},
        {"{% break %}", "\"break\""},
        {"{{ 'a }}", "a string has no end"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(render(cases[i][0], NULL), AG_ERR_UNSUPPORTED, cases[i][1]);
    assert_fails(render("{{ raise_exception('roles must alternate') }}", NULL), AG_ERR_INVALID,
                 "roles must alternate");
    assert_fails(render("{{ 'a' + x }}", NULL), AG_ERR_INVALID, "\"x\" is undefined");
}

/* Each of these does far more work than it takes steps, or than it prints. */
static void all_work_is_metered(void **state) {
    (void)state;
    static const char *const bodies[] = {
        "{% for b in range(999) %}{% endfor %}",
        "{% set x = a.strip(b ~ 'a') %}",
        "{% set x = (a ~ 'b') in (a ~ a) %}",
        "{% set x = (a ~ a).rfind('b' ~ a) %}",
        "{% set x = a|length %}",
        "{% set x = a[19999] %}",
        "{% set x = a.split() %}",
        "{% set x = a.isalpha() %}",
        "{% set x = a.replace('', '') %}",
        "{% set x = a == b or a < a %}",
        "{% set x = 'a' * 999999999999 %}",
        "{% set x = [1] * 999999999999 %}",
        "{% set x = ''.ljust(999999999999) %}",
        "{% set x = [[1]]|tojson(indent=999999999) %}",
        "{% set x = range(2000)|unique %}",
        "{% set n.a = n.a ~ n.a ~ 'a' %}",
        "{% set n.b = [n.b, n.b] %}{% set x = n.b == n.b %}",
        "{% macro f(i) %}{{ f(i - 1) ~ f(i - 1) if i }}{% endmacro %}{{ f(40) }}",
    };
    for (size_t i = 0; i < AG__COUNT(bodies); i++) {
        char *source = ag__format("{%% set a, b, n = 'a' * 20000, 'b' * 20000, namespace() %%}"
                                  "{%% for i in range(999) %%}%s{%% endfor %%}",
                                  bodies[i]);
        assert_fails(render(source, NULL), AG_ERR_UNSUPPORTED, "too many steps");
        free(source);
    }
}

static void nesting_is_limited(void **state) {
    (void)state;
    static const char *const repeats[][3] = {
        {"{{ ", "(", "}}"},      {"{{ ", "-", "1 }}"},   {"{{ ", "not ", "1 }}"}, {"{{ 1", " + 1", " }}"},
        {"{{ 1", "|abs", " }}"}, {"", "{% if 1 %}", ""}, {"{% set ", "(", "%}"}};
    for (size_t i = 0; i < AG__COUNT(repeats); i++) {
        ag__string source = {0};
        for (size_t k = 0; k <= 5000; k++)
            ag__string_printf(&source, "%s", repeats[i][k == 0 ? 0 : k < 5000 ? 1 : 2]);
        assert_fails(render(source.data, NULL), AG_ERR_UNSUPPORTED, "nests deeper");
        free(source.data);
    }
    assert_fails(render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", NULL), AG_ERR_UNSUPPORTED,
                 "nests deeper");
    assert_fails(
        render(
            "{% set n = namespace(a=1) %}{% for i in range(999) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a }}",
            NULL),
        AG_ERR_UNSUPPORTED, "nests deeper");
}

static void a_long_text_is_parsed_but_not_a_million_tags(void **state) {
    (void)state;
    ag__string comment = {0}, tags = {0};
    ag__string_printf(&comment, "{#%*s#}a", 15 << 20, "");
    char *text;
    assert_ok(render(comment.data, &text));
    assert_string_equal(text, "a");
    free(text);
    ag__string_printf(&comment, "%*s", 2 << 20, "");
    assert_fails(render(comment.data, NULL), AG_ERR_UNSUPPORTED, "16 MB");
    for (size_t i = 0; i < 400000; i++)
        ag__span_append(&tags, ag__span_of("{{ 1 }}"));
    assert_fails(render(tags.data, NULL), AG_ERR_UNSUPPORTED, "more than a million");
    free(comment.data);
    free(tags.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(templates_render_as_in_jinja),
        cmocka_unit_test(what_is_not_implemented_is_named),
        cmocka_unit_test(all_work_is_metered),
        cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(a_long_text_is_parsed_but_not_a_million_tags),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
