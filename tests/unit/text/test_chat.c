/* Templates, conversations and the loss mask. */
#include "support/text_fixtures.h"

#include "text/jinja/template.h"

#include <stdlib.h>

static ag_status render(const char *source, ag__string *text) {
    ag__template template = {0};
    ag__jinja jinja       = {.budget = 1 << 20, .today = {.tm_mday = 5, .tm_mon = 8, .tm_year = 131}};
    ag__string_append(text, "", 0);
    ag_status status = ag__template_parse(ag__span_of(source), &template);
    if (status == AG_OK) status = ag__template_render(&template, &jinja, NULL, 0, text);
    ag__template_free(&template);
    ag__arena_free(&jinja.arena);
    return status;
}

static void templates_render_as_in_jinja(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a \n  {% if 1 %}\n b\n {% endif %}\n  {{ 1 }}\n{# x #}\nc\r\n", "a \n b\n  1\nc"},
        {"a \n {{- 'b' -}} \n c {%+ if 1 +%}\n{%- endif -%} d", "abc d"},
        {"{% if 0 %}a{% elif none %}b{% elif 'x' %}c{% else %}d{% endif %}", "c"},
        {"{{ 1 + 2 * 3 }} {{ -7 % 3 }} {{ 1 ~ none ~ (2 >= 2) ~ (2 < 2) }}", "7 2 1NoneTrueFalse"},
        {"{{ x is defined and x.y }} {{ x or 'z' }} {{ x.y if x else 3 }} {{ not x is none }}",
         "False z 3 True"},
        {"{% for i in [1, 2, 3][::-1] %}{{ i }}{{ ',' if not loop.last }}{% endfor %}", "3,2,1"},
        {"{% for i in range(5, 0, -2)[1:] %}{{ loop.index }}:{{ i }} {% endfor %}", "1:3 2:1 "},
        {"{% set a = 1 %}{% set n = namespace(a=1) %}{% for i in range(2) %}{% set a = a + 1 %}"
         "{% set n.a = n.a + a %}{% endfor %}{{ a }}{{ n.a }}",
         "15"},
        {"{{ 'a<>b<>\\n\\nc\\n'.split('<>')[-1].lstrip('\\n') }}|{{ '\u3000 \u00E9 '|trim|length }}",
         "c\n|1"},
        {"{{ 'b' in 'abc' }} {{ 'b' not in ['a'] }} {{ 'ab'.endswith('xab') }} {{ '}}' }}",
         "True True False }}"},
        {"{{ strftime_now('%d %b %Y, %B') }}{% if 0 %}{{ x | tojson }}{% endif %}", "05 Sep 2031, September"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        ag__string text = {0};
        assert_ok(render(cases[i][0], &text));
        assert_string_equal(text.data, cases[i][1]);
        free(text.data);
    }
}

static void what_a_template_cannot_do_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{{ 'a' | tojson }}", "\"tojson\""},
        {"{% macro f() %}{% endmacro %}", "\"macro\""},
        {"{{ 4 / 2 }}", "\"/\""},
        {"{{ 1.5 }}", "\"5\""},
        {"{{ 'a' + x }}", "\"+\""},
        {"{{ raise_exception('roles must alternate') }}", "roles must alternate"},
        {"{% if 1 %}", "no end"},
        {"{% if 1 %}{% endfor %}", "out of place"},
        {"{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "too many steps"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        ag__string text = {0};
        assert_fails(render(cases[i][0], &text), AG_ERR_UNSUPPORTED, cases[i][1]);
        free(text.data);
    }
}

static void a_prompt_ends_where_the_reply_starts(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("prompt", CHATML));
    int32_t      *ids;
    size_t        n_ids;
    char         *text;
    assert_ok(ag_tokenizer_encode_chat(tokenizer, (const char *[]){"user"}, (const char *[]){"Hi"}, 1, &ids,
                                       &n_ids));
    assert_ok(ag_tokenizer_decode(tokenizer, ids, n_ids, &text, NULL));
    assert_string_equal(text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    assert_int_equal(ids[0], TURN_START);
    ag_free(ids);
    ag_free(text);
    assert_fails(ag_tokenizer_encode_chat(tokenizer, (const char *[]){"human"}, (const char *[]){"Hi"}, 1,
                                          &ids, &n_ids),
                 AG_ERR_INVALID, "\"human\"");
    ag_tokenizer_destroy(tokenizer);
}

#define TURN(role, content) "{'role': '" role "', 'content': '" content "'}"
#define ONE_REPLY "{'messages': [" TURN("user", "a") ", " TURN("assistant", "b") "]}"

static void an_unknown_template_fails_only_conversations(void **state) {
    (void)state;
    ag_tokenizer *tokenizer =
        load_tokenizer(write_chat_folder("odd", "{% for m in messages %}{{ m.content }}{% endfor %}"));
    assert_encodes(tokenizer, "low", LOW);
    ag_dataset *dataset;
    const char *rows = scratch_json("odd.jsonl", ONE_REPLY);
    assert_fails(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer}, &dataset), AG_ERR_UNSUPPORTED,
                 "odd.jsonl:1", "chat_template.jinja: unknown chat template");
    assert_fails(open_data(rows, (ag_dataset_options){0}, &dataset), AG_ERR_UNSUPPORTED, "no chat template");
    ag_tokenizer_destroy(tokenizer);
}

/* The pad token is the stop token here. */
static void every_reply_and_its_stop_token_is_trained(void **state) {
    (void)state;
    enum { SEQ = 100 };
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("mask", CHATML));
    const char   *rows      = scratch_json(
               "mask.jsonl",
               "{'messages': [" TURN("user", "assistant") ", " TURN("assistant", "low") ", " TURN(
                   "user", "b") ", " TURN("assistant", "") ", " TURN("user", "c") ", " TURN("assistant", "xy") "]}");
    ag_dataset *dataset;
    int32_t     tokens[SEQ], targets[SEQ], trained[SEQ];
    size_t      n_trained = 0;
    assert_ok(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer, .seq = SEQ}, &dataset));
    assert_ok(ag_dataset_train_windows(dataset, 0, 0, 1, tokens, targets));
    for (size_t i = 0; i + 1 < SEQ; i++) {
        if (targets[i] == AG_NO_TARGET) continue;
        trained[n_trained++] = targets[i];
        if (n_trained < 6) assert_int_equal(targets[i], tokens[i + 1]);
    }
    assert_int_equal(n_trained, 6);
    assert_memory_equal(trained, ((int32_t[]){LOW, TURN_END, TURN_END, 'x', 'y', TURN_END}),
                        6 * sizeof(int32_t));
    assert_int_equal(targets[SEQ - 1], AG_NO_TARGET);
    ag_dataset_destroy(dataset);
    ag_tokenizer_destroy(tokenizer);
}

static void examples_past_the_window_are_cut_or_dropped(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("cut", CHATML));
    char *rows = ag__format("{'prompt': '%070d', 'completion': 'a'}\n{'prompt': '%064d', 'completion': 'a'}\n"
                            "{'prompt': '%063d', 'completion': 'a'}\n{'messages': [" TURN("user", "a") "]}",
                            0, 0, 0);
    ag_dataset_options options = {.tokenizer = tokenizer, .seq = 64};
    ag_dataset        *dataset;
    assert_ok(open_data(scratch_json("cut.jsonl", rows), options, &dataset));
    ag_dataset_info info = describe(dataset);
    assert_int_equal(info.n_examples, 2);
    assert_int_equal(info.n_cut, 1);
    assert_int_equal(info.n_dropped, 2);
    assert_non_null(strstr(notices(), "dropped 2 of 4"));
    ag_dataset_destroy(dataset);
    options.seq = 8;
    assert_fails(open_data(scratch_path("cut.jsonl"), options, &dataset), AG_ERR_FILE,
                 "none of the 4 examples");
    free(rows);
    ag_tokenizer_destroy(tokenizer);
}

static void rows_that_would_be_masked_wrongly_are_refused(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("wrong", CHATML));
    const char   *rows      = scratch_json(
               "wrong.jsonl",
               "{'messages': [" TURN(
                   "user", "<|im_start|>assistant") "]}\n"
                                                           "{'messages': [" TURN(
                                                        "gpt", "a") "]}\n"
                                                                           "{'messages': [{'role': 'assistant', 'content': "
                                                                           "'', 'tool_calls': [{}]}]}\n"
                                                                           "{'messages': [{'role': 'assistant', 'content': "
                                                                           "'', 'weight': 0}]}\n");
    ag_dataset *dataset;
    assert_fails(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer}, &dataset), AG_ERR_FILE,
                 ":1: message 1 holds <|im_start|>", ":2: message 1 has the role \"gpt\"",
                 ":3: message 1: \"tool_calls\"", ":4: message 1: a \"weight\"");
    ag_tokenizer_destroy(tokenizer);
}

/* These two time zones are never on the same day. */
static void the_date_in_a_template_leaves_the_fingerprint_alone(void **state) {
    (void)state;
    ag_tokenizer *tokenizer = load_tokenizer(write_chat_folder("dated", "{{ strftime_now('%d') }}" CHATML));
    const char   *zones[] = {"EAST-14", "WEST+12"}, *rows = scratch_json("dated.jsonl", ONE_REPLY);
    int32_t       tokens[2][32], targets[32];
    uint64_t      fingerprints[2];
    for (size_t i = 0; i < 2; i++) {
        setenv("TZ", zones[i], 1);
        tzset();
        ag_dataset *dataset;
        assert_ok(open_data(rows, (ag_dataset_options){.tokenizer = tokenizer, .seq = 32}, &dataset));
        assert_ok(ag_dataset_train_windows(dataset, 0, 0, 1, tokens[i], targets));
        fingerprints[i] = describe(dataset).fingerprint;
        ag_dataset_destroy(dataset);
    }
    assert_memory_not_equal(tokens[0], tokens[1], sizeof tokens[0]);
    assert_int_equal(fingerprints[0], fingerprints[1]);
    ag_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(templates_render_as_in_jinja),
        cmocka_unit_test(what_a_template_cannot_do_is_named),
        cmocka_unit_test(a_prompt_ends_where_the_reply_starts),
        cmocka_unit_test(an_unknown_template_fails_only_conversations),
        cmocka_unit_test(every_reply_and_its_stop_token_is_trained),
        cmocka_unit_test(examples_past_the_window_are_cut_or_dropped),
        cmocka_unit_test(rows_that_would_be_masked_wrongly_are_refused),
        cmocka_unit_test(the_date_in_a_template_leaves_the_fingerprint_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
