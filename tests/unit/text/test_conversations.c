/* Which tokens of a conversation are trained, with templates of each awkward kind. */
#include "support/text_fixtures.h"

#include "text/tokenizer/encoder.h"

#include <stdio.h>
#include <stdlib.h>

/* ' stands for " in the JSON below. */
#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define REPLY(text, more) "{'role': 'assistant', 'content': '" text "'" more "}"
#define THOUGHT(text) ", 'reasoning_content': '" text "'"
#define CALL(arguments) \
    "{'role': 'assistant', 'tool_calls': [{'function': {'name': 'fn', 'arguments': " arguments "}}]}"
#define RESULT "{'role': 'tool', 'content': '7'}"
#define TWO_TURNS "[" USER("q") "," REPLY("a", "") "," USER("p") "," REPLY("b", "") "]"

/* A template that prints each message's first letter of role, then `body`. */
#define TURNS(body, prompt)                                                             \
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:" body "<|im_end|>{% endfor %}" \
    "{% if add_generation_prompt %}<|im_start|>a:" prompt "{% endif %}"
#define CALLS(arguments) "{% for c in m.tool_calls %}{{ c.function.name ~ " arguments " }}{% endfor %}"
#define ARGUMENTS "c.function.arguments"
#define SINCE_QUESTION \
    "{% if messages[loop.index:]|selectattr('role', 'eq', 'user')|list == [] and m.role == 'assistant' %}"
#define THINKING TURNS(SINCE_QUESTION "({{ m.reasoning_content }}){% endif %}{{ m.content }}", "")

static cJSON *parse(const char *json) {
    cJSON *tree;
    char  *copy = strdup(json);
    REQUIRE(copy);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    assert_ok(ag__json_parse(&(ag__json_source){.name = "test", .keep_number_text = true}, copy, strlen(copy),
                             &tree));
    free(copy);
    return tree;
}

/* The examples as text, with ^ and $ for the turn markers, [ ] around what is trained and | after each. */
static char *show(const ag_tokenizer *tokenizer, const ag__chat_examples *examples) {
    ag__string text = {0};
    for (size_t k = 0, i = 0; k < examples->ends.count; k++) {
        bool was_trained = false;
        for (; i < examples->ends.items[k]; i++) {
            int32_t id         = examples->ids.items[i] & ~AG__TRAINED;
            bool    is_trained = examples->ids.items[i] & AG__TRAINED;
            if (is_trained != was_trained) ag__string_printf(&text, is_trained ? "[" : "]");
            ag__span_append(&text, id == TURN_START ? ag__span_of("^")
                                   : id == TURN_END ? ag__span_of("$")
                                                    : ag__token_bytes(tokenizer, id));
            was_trained = is_trained;
        }
        ag__string_printf(&text, was_trained ? "]|" : "|");
    }
    return text.data;
}

typedef struct outcome {
    ag_status status;
    char      text[8192];
    size_t    n_split, n_lost, n_hidden, n_untrained;
} outcome;

static outcome encode_with(const char *template, const char *messages, ag__conversation conversation) {
    write_chat_folder("model", template);
    ag_tokenizer *tokenizer =
        load_tokenizer(write_byte_level("model", "'normalizer': {'type': 'NFC'},", PAIR_MERGES));
    cJSON            *tree     = parse(messages);
    ag__encoder       encoder  = {.tokenizer = tokenizer};
    ag__chat_examples examples = {0};
    conversation.messages      = tree;
    outcome result             = {ag__chat_encode(&encoder, &conversation, &examples), "", 0, 0, 0, 0};
    char   *text               = result.status == AG_OK ? show(tokenizer, &examples) : NULL;
    snprintf(result.text, sizeof result.text, "%s", text ? text : ag_last_error());
    result.n_split     = examples.n_split_replies;
    result.n_lost      = examples.n_lost_reasonings;
    result.n_hidden    = examples.n_hidden_parts;
    result.n_untrained = examples.n_untrained_texts;
    free(text);
    ag__chat_examples_free(&examples);
    ag__encoder_free(&encoder);
    cJSON_Delete(tree);
    ag_tokenizer_destroy(tokenizer);
    return result;
}

static outcome check(const char *template, const char *messages, const char *expected) {
    outcome result = encode_with(template, messages, (ag__conversation){0});
    assert_string_equal(result.text, expected);
    return result;
}

static void replies_are_found_in_any_template(void **state) {
    (void)state;
    check(TURNS("{{ m.content }}", ""), TWO_TURNS, "^u:q$^a:[a$]^u:p$^a:[b$]|");
    /* The prompt opens a block that no reply has. */
    check(TURNS("{{ m.content }}", "<think>"), TWO_TURNS, "^u:q$^a:[a$]^u:p$^a:[b$]|");
    /* The last question gets more text. */
    check(TURNS("{{ 'T' if m.role == 'user' and loop.revindex <= 2 }}{{ m.content }}", ""), TWO_TURNS,
          "^u:q$^a:[a$]^u:Tp$^a:[b$]|");
    /* Something follows the last message, and a prompt is always added. */
    check(TURNS("{{ m.content }}", "") "{{ '<|endoftext|>' if not add_generation_prompt }}", TWO_TURNS,
          "^u:q$^a:[a$]^u:p$^a:[b$]<|endoftext|>|");
    check("{% set add_generation_prompt = true %}" TURNS("{{ m.content }}", ""), TWO_TURNS,
          "^u:q$^a:[a$]^u:p$^a:[b$]^a:|");
    /* The stop token opens the next turn. */
    check("{% for m in messages %}{{ '<|im_end|>' ~ m.content ~ ':' if m.role == 'user' else m.content }}{% "
          "endfor %}",
          TWO_TURNS, "$q:[a$]p:[b]|");
    /* No marker is a token. */
    check("{% for m in messages %}{{ m.content ~ ('?' if m.role == 'user' else '<e>\n') }}{% endfor %}",
          TWO_TURNS, "q?[a<e>]\np?[b<e>]\n|");
    check(TURNS("{{ m.content }}", ""), "[" REPLY("a", "") "," REPLY("", "") "]", "^a:[a$]^a:[$]|");
    /* Normalizing shortens the text, and one token lies across the reply's start. */
    check(TURNS("{{ m.content }}", ""), "[" USER("n\u0303") "," REPLY("n\u0303", "") "," USER("c") "]",
          "^u:\u00F1$^a:[\u00F1$]^u:c$|");
    check(TURNS("l{{ m.content }}", "l"), "[" USER("q") "," REPLY("ow", "") "]", "^u:lq$^a:[low$]|");
}

static void an_untrained_reply_is_context(void **state) {
    (void)state;
    outcome result = encode_with(TURNS("{{ m.content }}", ""), TWO_TURNS,
                                 (ag__conversation){.is_untrained = (bool[]){0, 1, 0, 0}});
    assert_string_equal(result.text, "^u:q$^a:a$^u:p$^a:[b$]|");
}

static void dropped_reasoning_gets_its_own_example_or_is_counted(void **state) {
    (void)state;
    const char *messages = "[" USER("q") "," REPLY("a", THOUGHT("x")) "," RESULT "," REPLY(
        "b", THOUGHT("y")) "," USER("p") "," REPLY("c", THOUGHT("z")) "]";
    outcome result =
        check(THINKING, messages, "^u:q$^a:[(x)a$]^t:7$^a:[(y)b$]|^u:q$^a:a$^t:7$^a:b$^u:p$^a:[(z)c$]|");
    assert_int_equal(result.n_split, 2);
    assert_int_equal(result.n_lost, 0);
    assert_int_equal(check(THINKING, TWO_TURNS, "^u:q$^a:[a$]^u:p$^a:[()b$]|").n_split, 0);
    check(THINKING, "[" USER("q") "," REPLY("4", THOUGHT("4")) "," USER("p") "]", "^u:q$^a:[(4)4$]|");
    assert_int_equal(encode_with(TURNS("{{ m.content }}", ""), messages, (ag__conversation){0}).n_lost, 3);
}

static void text_that_is_not_trained_with_its_calls_is_counted(void **state) {
    (void)state;
    const char *late = "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role[0] }}:" CALLS(
        "';'") "{% for t in messages if t.role == 'tool' and m.tool_calls %}{{ t.content }}{% endfor %}"
               "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}";
    const char *messages = "[" USER("q") "," REPLY(
        "w", ", 'tool_calls': [{'function': {'name': 'fn', 'arguments': {}}}]") "," RESULT "]";
    assert_int_equal(check(late, messages, "^u:q$^a:[fn;]7w$|").n_untrained, 1);
    const char *never = TURNS("{{ m.content if not m.tool_calls }}" CALLS("';'"), "");
    assert_int_equal(check(never, messages, "^u:q$^a:[fn;$]^t:7$|").n_untrained, 1);
    assert_int_equal(
        check(TURNS("{{ m.content }}" CALLS("';'"), ""), messages, "^u:q$^a:[wfn;$]^t:7$|").n_untrained, 0);
}

static void arguments_of_a_call_are_encoded_once_in_any_form(void **state) {
    (void)state;
    const char *const templates[] = {TURNS("{{ m.content }}" CALLS(ARGUMENTS "|tojson"), ""),
                                     TURNS("{{ '' + m.content }}" CALLS("('' + " ARGUMENTS ")"), "")};
    for (size_t i = 0; i < AG__COUNT(templates); i++) {
        const char *expected = "^u:q$^a:[fn{\"k\": 1.0}$]^t:7$|";
        check(templates[i], "[" USER("q") "," CALL("{'k': 1.0}") "," RESULT "]", expected);
        check(templates[i], "[" USER("q") "," CALL("'{\\'k\\': 1.0}'") "," RESULT "]", expected);
    }
}

static void what_a_template_leaves_out_is_counted_or_refused(void **state) {
    (void)state;
    cJSON  *tools  = parse("[{'name': 'fn'}]");
    outcome result = encode_with(TURNS("{{ m.content if m.role != 'tool' }}", ""),
                                 "[" USER("q") "," CALL("{}") "," RESULT "," REPLY("a", "") "]",
                                 (ag__conversation){.tools = tools});
    assert_string_equal(result.text, "^u:q$^a:$^t:$^a:[a$]|");
    assert_int_equal(result.n_hidden, 3);
    cJSON_Delete(tools);
    check("{{ messages[0].content }}", TWO_TURNS,
          "the chat template does not show message 2, which is a reply");
    check(TURNS("{{ m.content }}", ""), "[" USER("q") "," REPLY("a<|im_end|>", "") "]",
          "message 2 holds <|im_end|>, which marks the turns");
}

static void a_rows_arguments_override_the_users(void **state) {
    (void)state;
    cJSON *flags, *row = parse("{'b': 'row'}");
    assert_ok(
        ag__template_args_parse((const char *[]){"a=False", "b=1", "c=x=y", "d=[1.0]", "e="}, 5, &flags));
    outcome result = encode_with("{{ [a, b, c, d, e] }}", "[" USER("q") "]",
                                 (ag__conversation){.arguments = row, .defaults = flags});
    assert_string_equal(result.text, "[False, 'row', 'x=y', [1.0], '']|");
    cJSON_Delete(flags);
    cJSON_Delete(row);
    assert_fails(ag__template_args_parse((const char *[]){"enable-thinking=1"}, 1, &flags), AG_ERR_INVALID,
                 "KEY=VALUE");
}

static void a_long_conversation_is_marked_like_a_short_one(void **state) {
    (void)state;
    ag__string messages = {0}, expected = {0};
    for (int i = 0; i < 200; i++) {
        ag__string_printf(&messages, "%c" USER("q%d") "," REPLY("%d", ""), i ? ',' : '[', i, i);
        ag__string_printf(&expected, "^u:q%d$^a:[%s%d$]%s", i, i == 199 ? "()" : "", i, i == 199 ? "|" : "");
    }
    ag__string_printf(&messages, "]");
    check(TURNS("{{ '()' if loop.last and m.role == 'assistant' }}{{ m.content }}", ""), messages.data,
          expected.data);
    free(messages.data);
    free(expected.data);
}

static void the_public_call_gives_ids_and_a_mask(void **state) {
    (void)state;
    ag_tokenizer *tokenizer =
        load_tokenizer(write_chat_folder("public", "{{ tools[0] }}{{ x }}" TURNS("{{ m.content }}", "")));
    ag_chat_tokens  tokens  = AG_INIT(ag_chat_tokens);
    ag_chat_options options = {sizeof options, .tools = "\uFEFF[7]", .template_args = (const char *[]){"x=8"},
                               .n_template_args = 1};
    const char     *messages = "[{\"role\": \"assistant\", \"content\": \"\", \"weight\": 0}, {\"role\": "
                               "\"assistant\", \"content\": \"low\"}]";
    const int32_t   ids[]    = {'7', '8', TURN_START, 'a',      ':',        TURN_END, TURN_START,
                                'a', ':', LOW,        TURN_END, TURN_START, 'a',      ':'};
    for (; options.add_generation_prompt < 2; options.add_generation_prompt++) {
        assert_ok(ag_tokenizer_encode_messages(tokenizer, messages, &options, &tokens));
        assert_int_equal(tokens.n_ids, options.add_generation_prompt ? 14 : 11);
        assert_memory_equal(tokens.ids, ids, tokens.n_ids * sizeof *ids);
        if (options.add_generation_prompt)
            assert_null(tokens.loss_mask);
        else
            assert_memory_equal(tokens.loss_mask, "\0\0\0\0\0\0\0\0\0\1\1", 11);
        ag_free(tokens.ids);
        ag_free(tokens.loss_mask);
    }
    assert_int_equal(ag_tokenizer_turn_end_id(tokenizer), TURN_END);
    assert_int_equal(ag__chat_open_turn_end(tokenizer, ids, 14), TURN_END);
    assert_int_equal(ag__chat_open_turn_end(tokenizer, ids, 11), AG__NO_TOKEN);
    static const char *const bad[][2] = {{"[", "messages:1:2"},
                                         {"{}", "an array"},
                                         {"[]", "no messages"},
                                         {"[1]", "message 1 must be"},
                                         {"[{\"role\": \"user\"}]", "has no \"content\""}};
    for (size_t i = 0; i < AG__COUNT(bad); i++)
        assert_fails(ag_tokenizer_encode_messages(tokenizer, bad[i][0], NULL, &tokens), AG_ERR_INVALID,
                     bad[i][1]);
    ag_tokenizer_destroy(tokenizer);
}

/* Version 1 trains the reply in place, without its reasoning. */
static void stored_runs_keep_their_encoding(void **state) {
    (void)state;
    ag_tokenizer     *tokenizer  = load_tokenizer(write_chat_folder(
             "stored",
             "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content if loop.last }}{{ m.content "
                  "}}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"));
    const ag__message messages[] = {{ag__span_of("assistant"), ag__span_of("a"), ag__span_of("x")},
                                    {ag__span_of("assistant"), ag__span_of("b"), ag__span_of("y")}};
    ag__encoder       encoder    = {.tokenizer = tokenizer};
    ag__chat_examples examples   = {0};
    assert_ok(ag__chat_encode_example(&encoder, messages, 2, false, &examples.is_dated, &examples.ids));
    examples.ends.items = &examples.ids.count;
    examples.ends.count = 1;
    char *text          = show(tokenizer, &examples);
    assert_string_equal(text, "^assistant\n[a$]^assistant\n[yb$]|");
    free(text);
    free(examples.ids.items);
    ag__encoder_free(&encoder);
    ag_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replies_are_found_in_any_template),
        cmocka_unit_test(an_untrained_reply_is_context),
        cmocka_unit_test(dropped_reasoning_gets_its_own_example_or_is_counted),
        cmocka_unit_test(text_that_is_not_trained_with_its_calls_is_counted),
        cmocka_unit_test(arguments_of_a_call_are_encoded_once_in_any_form),
        cmocka_unit_test(what_a_template_leaves_out_is_counted_or_refused),
        cmocka_unit_test(a_rows_arguments_override_the_users),
        cmocka_unit_test(a_long_conversation_is_marked_like_a_short_one),
        cmocka_unit_test(the_public_call_gives_ids_and_a_mask),
        cmocka_unit_test(stored_runs_keep_their_encoding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
