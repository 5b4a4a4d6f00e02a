/* What a row means: its layout, its marks, and the special tokens around it. */
#include "fixture.h"

#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define REPLY(text) "{'role': 'assistant', 'content': '" text "'}"
#define CHAT(...) ((ag_dataset_options){.tokenizer = chat_tokenizer(), __VA_ARGS__})
#define AS_CHAT CHAT(.prompt_format = "chat")
#define WITH_BOS ((ag_dataset_options){.tokenizer = bos_tokenizer()})

static const char *show_rows(const char *rows, ag_dataset_options options) {
    return show_path(scratch_json("rows.jsonl", rows), options);
}

static ag_status refuse_rows(const char *rows, ag_dataset_options options) {
    return refusal(scratch_json("rows.jsonl", rows), options);
}

static void every_layout_gives_the_same_example(void **state) {
    (void)state;
    static const char *const rows[] = {
        "{'messages': [{'role': 'system', 'content': 'S'}, " USER("Q") ", " REPLY("A") "]}",
        "{'messages': [{'role': 'developer', 'content': 'S'}, " USER("Q") ", " REPLY("A") "], 'tools': []}",
        "{'system': 'S', 'messages': [{'role': 'USER', 'content': 'Q'}, {'Role': 'Assistant', 'Content': "
        "'A'}], "
        "'score': NaN}",
        "{'system': 'S', 'messages': [{'role': 'system', 'content': 'S'}, " USER("Q") ", " REPLY("A") "]}",
        "{'system': 'S', 'messages': [{'role': 'user', 'content': [{'type': 'text', 'text': ''}, 'Q']}, "
        "{'role': 'assistant', 'content': [{'type': 'text', 'text': 'A'}], 'tool_calls': null, 'weight': "
        "1}]}",
        "{'conversations': [{'from': 'system', 'value': 'S'}, {'from': 'human', 'value': 'Q'}, "
        "{'from': 'gpt', 'value': 'A', 'weight': null}]}",
        "{'system': 'S', 'instruction': 'Q', 'input': '', 'output': 'A', 'history': []}",
        "{'system_prompt': 'S', 'instruction': 'Q', 'context': null, 'response': 'A'}",
        "{'prompt': [{'role': 'system', 'content': 'S'}, " USER("Q") "], 'completion': [" REPLY("A") "]}",
        "{'system': 'S', 'prompt': 'Q', 'completion': 'A', 'label': true, 'messages': null}",
        "{'system': 'S', 'prompt': 'Q', 'chosen': 'A', 'rejected': 'B'}",
    };
    for (size_t i = 0; i < AG__COUNT(rows); i++)
        assert_string_equal(show_rows(rows[i], AS_CHAT), "<system/S><user/Q><assistant/[A>]");
}

static void alpaca_rows_are_chats_where_there_is_a_template(void **state) {
    (void)state;
    static const char row[] = "{'instruction': 'Add.', 'input': '1 2', 'output': 3}";
    assert_string_equal(show_rows(row, CHAT()), "<user/Add.//1 2><assistant/[3>]");
    assert_string_equal(show_rows(row, CHAT(.prompt_format = "raw")), "Add.//1 2[3>]");
    assert_string_equal(show_rows(row, WITH_BOS), "^Add.//1 2[3$]");
    assert_string_equal(show_rows("{'instruction': 'c', 'output': 'd', 'history': [['a', 'b']]}", CHAT()),
                        "<user/a><assistant/[b>]<user/c><assistant/[d>]");
}

static void the_prompt_format_is_the_flag_then_the_record_then_raw(void **state) {
    (void)state;
    static const char row[] = "{'prompt': 'Q', 'completion': 'A'}", chat[] = "<user/Q><assistant/[A>]";
    assert_string_equal(show_rows(row, CHAT()), "Q[A>]");
    assert_notice("encoded 1 prompt raw");
    assert_string_equal(describe_path(scratch_path("rows.jsonl"), chat_tokenizer()).prompt_format, "raw");
    assert_string_equal(show_rows(row, CHAT(.prompt_format = "auto", .recorded_prompt_format = "chat")),
                        chat);
    assert_string_equal(show_rows(row, CHAT(.recorded_prompt_format = "raw")), "Q[A>]");
    assert_string_equal(notices(), "");
    assert_string_equal(show_rows(row, CHAT(.prompt_format = "raw", .recorded_prompt_format = "chat")),
                        "Q[A>]");
    assert_string_equal(show_rows(row, WITH_BOS), "^Q[A$]");
    assert_string_equal(notices(), "");
    assert_fails(refuse_rows(row, (ag_dataset_options){.prompt_format = "chat"}), AG_ERR_UNSUPPORTED,
                 "no chat template");
    assert_fails(refuse_rows(row, CHAT(.prompt_format = "json")), AG_ERR_INVALID, "prompt_format");
}

static void no_special_token_is_doubled_or_missing(void **state) {
    (void)state;
    assert_string_equal(show_rows("{'text': 'a'}\n{'text': 'b'}", WITH_BOS), "^[a$^b$]");
    assert_string_equal(show_rows("{'text': '<plan>a<|endoftext|>'}\n{'text': '<plan>b'}", WITH_BOS),
                        "^[a$^b$]");
    assert_string_equal(show_rows("{'prompt': '<plan>Q', 'completion': 'A<|endoftext|>'}", WITH_BOS),
                        "^Q[A$]");
    assert_string_equal(show_rows("{'prompt': '', 'completion': '<plan>A'}", WITH_BOS), "^[A$]");
    assert_string_equal(show_rows("{'prompt': '<|im_start|>user\\nQ<|im_end|><|im_start|>assistant\\n', "
                                  "'completion': 'A<|im_end|>'}",
                                  AS_CHAT),
                        "<user/Q><assistant/[A>]");
    assert_string_equal(show_path(scratch_text("notes/a.txt", "ab"), WITH_BOS), "a[b]");
    assert_string_equal(show_path(scratch_path("notes"), WITH_BOS), "a[b]");
    scratch_text("notes/b.txt", "c<|endoftext|>");
    assert_string_equal(show_path(scratch_path("notes"), WITH_BOS), "^[ab$^c$]");
}

static void a_marked_turn_is_context_only(void **state) {
    (void)state;
    static const char *const marks[] = {"'loss': false",      "'loss_weight': 0.0", "'train': false",
                                        "'weight': 0",        "'loss_mask': 0",     "'masked': true",
                                        "'training': 'False'"};
    for (size_t i = 0; i < AG__COUNT(marks); i++) {
        char *row =
            ag__format("{'messages': [" USER("a") ", {'role': 'assistant', 'content': 'b', %s}, " USER(
                           "c") ", " REPLY("d") "]}",
                       marks[i]);
        assert_string_equal(show_rows(row, CHAT()), "<user/a><assistant/b><user/c><assistant/[d>]");
        free(row);
    }
    assert_string_equal(
        show_rows("{'prompt': [" USER("a") ", " REPLY("b") ", " USER("c") "], 'completion': 'd'}", CHAT()),
        "<user/a><assistant/b><user/c><assistant/[d>]");
    show_rows("{'messages': [{'role': 'user', 'content': 'a', 'train': true}, " REPLY("b") "]}", CHAT());
    assert_notice("only replies are");
}

static void a_marked_row_is_left_out_and_counted(void **state) {
    (void)state;
    static const char rows[] = "{'prompt': 'a', 'completion': 'no', 'label': false}\n"
                               "{'messages': [" USER("b") ", " REPLY(
                                   "no") "], 'weight': 0}\n"
                                         "{'prompt': 'c', 'completion': 'yes', 'label': 1, 'loss': 2.5}\n";
    assert_string_equal(show_rows(rows, WITH_BOS), "^c[yes$]");
    assert_notice("left out 2 rows");
    assert_int_equal(describe_path(scratch_path("rows.jsonl"), NULL).n_left_out, 2);
    assert_string_equal(show_rows("{'text': 'a class', 'label': 0, 'weight': 70}", WITH_BOS), "^[a class$]");
    assert_string_equal(
        show_rows("{'prompt': 'a', 'completion': 'b', 'label': 0}", CHAT(.columns = "label=")), "a[b>]");
    assert_fails(refuse_rows("{'text': 'ab', 'train': false}", CHAT()), AG_ERR_FILE, "every row is marked");
}

static void tools_and_calls_reach_the_template(void **state) {
    (void)state;
    static const char *const rows[] = {
        "{'tools': [{'type': 'function', 'function': {'name': 'f'}}], 'messages': [" USER(
            "Q") ", {'role': "
                 "'assistant', 'tool_calls': [{'type': 'function', 'function': {'name': 'f', 'arguments': "
                 "{'x': 1.0}}}]}, "
                 "{'role': 'tool', 'content': 'R'}, " REPLY("A") "]}",
        "{'functions': [{'name': 'f'}], 'messages': [" USER(
            "Q") ", {'role': 'assistant', 'content': null, "
                 "'function_call': {'name': 'f', 'arguments': '{\\'x\\': 1.0}'}}, {'role': 'function', "
                 "'content': 'R'}, " REPLY("A") "]}",
        "{'tools': '[{\\'function\\': {\\'name\\': \\'f\\'}}]', 'conversations': [{'from': 'human', 'value': "
        "'Q'}, "
        "{'from': 'function_call', 'value': '{\\'name\\': \\'f\\', \\'arguments\\': {\\'x\\': 1.0}}'}, "
        "{'from': 'observation', 'value': 'R'}, {'from': 'gpt', 'value': 'A'}]}",
    };
    for (size_t i = 0; i < AG__COUNT(rows); i++)
        assert_string_equal(show_rows(rows[i], CHAT()),
                            "tool=f <user/Q><assistant/[f{\"x\": 1.0}>]<tool/R><assistant/[A>]");
}

static void the_template_arguments_of_a_row_come_before_the_flags(void **state) {
    (void)state;
    const ag_dataset_options options =
        CHAT(.template_args = (const char *[]){"enable_thinking=true"}, .n_template_args = 1);
    assert_string_equal(
        show_rows("{'instruction': 'a', 'output': 'b'}\n"
                  "{'instruction': 'c', 'output': 'd', 'enable_thinking': false}\n"
                  "{'instruction': 'e', 'output': 'f', 'chat_template_kwargs': {'enable_thinking': 2}}",
                  options),
        "think=True <user/a><assistant/[b>] | think=False <user/c><assistant/[d>] | "
        "think=2 <user/e><assistant/[f>]");
    show_rows("{'text': 'ab'}", options);
    assert_notice("no row uses the chat template");
    show_rows("{'instruction': 'a', 'output': 'b'}",
              CHAT(.template_args = (const char *[]){"thinknig=1"}, .n_template_args = 1));
    assert_notice("\"thinknig\" has no effect");
}

static void a_pair_keeps_both_replies(void **state) {
    (void)state;
    static const char *const rows[] = {
        "{'prompt': [" USER("a") ", " REPLY("b") ", " USER("c") "], 'chosen': [" REPLY(
            "yes") "], 'rejected': [" REPLY("no") "]}",
        "{'prompt': 'a', 'chosen': [" USER("a") ", " REPLY("b") ", " USER("c") ", " REPLY(
            "yes") "], 'rejected': [" USER("a") ", " REPLY("b") ", " USER("c") ", " REPLY("no") "]}",
        "{'conversations': [" USER("a") ", " REPLY("b") ", " USER(
            "c") "], 'chosen': {'from': 'gpt', 'value': 'yes'}, 'rejected': {'from': 'gpt', 'value': 'no'}}",
    };
    ag_dataset *dataset;
    for (size_t i = 0; i < AG__COUNT(rows); i++) {
        assert_ok(open_data(scratch_json("pair.jsonl", rows[i]), CHAT(.val_fraction = 1), &dataset));
        assert_string_equal(show_held_out(dataset), "<user/a><assistant/b><user/c><assistant/[yes>]");
        assert_string_equal(show_rejected(dataset), "<user/a><assistant/b><user/c><assistant/[no>]");
        assert_int_equal(describe(dataset).n_pairs, 1);
        ag_dataset_destroy(dataset);
    }

    /* The second row is dropped for its length, and the third is no pair. */
    const char *mixed =
        scratch_json("mixed.jsonl", "{'chosen': 'Q: a b', 'rejected': 'Q: a cdefghijk'}\n"
                                    "{'prompt': '0123456789', 'chosen': 'x', 'rejected': 'y'}\n"
                                    "{'prompt': 'p', 'completion': 'q'}\n"
                                    "{'prompt': 'r', 'chosen': 's', 'rejected': 't'}\n");
    assert_ok(open_data(mixed, (ag_dataset_options){.seq = 8, .val_fraction = 1}, &dataset));
    assert_string_equal(show_held_out(dataset), "Q: a[ b] | p[q] | r[s]");
    assert_string_equal(show_rejected(dataset), "Q: a[ cdef] |  | r[t]");
    ag_dataset_destroy(dataset);
    assert_ok(open_data(mixed, (ag_dataset_options){.seq = 8}, &dataset));
    for (uint64_t window = 0; window < 9; window++) {
        int32_t chosen[8], rejected[8], targets[8];
        assert_ok(ag_dataset_train_windows(dataset, 7, window, 1, chosen, targets));
        assert_ok(ag_dataset_train_rejected(dataset, 7, window, 1, rejected, targets));
        assert_int_equal(rejected[0], chosen[0] == 'p' ? 0 : chosen[0]);
    }
    ag_dataset_destroy(dataset);
}

static void columns_give_members_other_names(void **state) {
    (void)state;
    static const char row[] = "{'question': 'Q', 'answer': 'A', 'text': 'T.', 'label': 0}";
    assert_string_equal(show_rows(row, CHAT(.columns = "prompt=question, completion=answer,label=")),
                        "Q[A>]");
    assert_notice("did not read \"text\" in 1 row");
    assert_string_equal(show_rows(row, CHAT(.columns = "prompt=text,completion=label")), "T.[0>]");
    assert_string_equal(show_rows(row, CHAT(.columns = "text=answer")), "A[>]");
    assert_fails(refuse_rows("{'question': 'Q', 'answer': 'A'}", CHAT()), AG_ERR_FILE,
                 "rows.jsonl:1: a row needs", "\"question\", \"answer\"", "--columns");
    assert_fails(refuse_rows(row, CHAT(.columns = "text=anwser")), AG_ERR_FILE, "no row has \"anwser\"");
    assert_fails(refuse_rows(row, CHAT(.columns = "question=prompt")), AG_ERR_INVALID,
                 "\"question\" is no member");
    assert_fails(refuse_rows(row, CHAT(.columns = "prompt")), AG_ERR_INVALID, "not MEMBER=NAME");
    assert_fails(refuse_rows(row, CHAT(.columns = "text=a,text=b")), AG_ERR_INVALID, "twice");
}

static void what_cannot_be_honoured_is_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'messages': [{'role': 'user', 'content': [{'type': 'image_url'}]}]}", "type \"image_url\""},
        {"{'messages': [" USER("a") ", {'role': 'assistant', 'content': 'b', 'weight': 0.5}]}",
         "message 2: \"weight\" must be"},
        {"{'messages': [{'role': 'assistant', 'content': 'b', 'loss_mask': [1, 0]}]}", "whole or not at all"},
        {"{'messages': [{'role': 'asistant', 'content': 'b'}]}", "the role \"asistant\""},
        {"{'messages': [{'role': 'user', 'content': 'a', 'tool_calls': [{'name': 'f'}]}]}",
         "only the assistant"},
        {"{'messages': [{'role': 'assistant', 'tool_calls': [{}]}]}", "has no name"},
        {"{'messages': [" REPLY("b") "], 'images': ['a.png']}", "\"images\" is not supported"},
        {"{'messages': [" REPLY("b") "], 'weight': 2}", "other than 0 or 1"},
        {"{'messages': [" REPLY("b") "], 'tools': 'none'}", "\"tools\" must be JSON"},
        {"{'messages': [{'role': 'system', 'content': 'a'}], 'system': 'b'}",
         "differs from the system message"},
        {"{'messages': []}", "no messages"},
        {"{'prompt': 'a', 'completion': 'b', 'system': 'c'}", "--prompt-format chat"},
        {"{'prompt': 'a', 'completion': {'b': 1}}", "must be a string, not an object"},
        {"{'question': 'a', 'chosen': 'b', 'rejected': 'c'}", "--columns prompt="},
        {"{'data': [{'text': 'a'}]}", "save that array"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++)
        assert_fails(refuse_rows(cases[i][0], CHAT()), AG_ERR_FILE, "rows.jsonl:1: ", cases[i][1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_gives_the_same_example),
        cmocka_unit_test(alpaca_rows_are_chats_where_there_is_a_template),
        cmocka_unit_test(the_prompt_format_is_the_flag_then_the_record_then_raw),
        cmocka_unit_test(no_special_token_is_doubled_or_missing),
        cmocka_unit_test(a_marked_turn_is_context_only),
        cmocka_unit_test(a_marked_row_is_left_out_and_counted),
        cmocka_unit_test(tools_and_calls_reach_the_template),
        cmocka_unit_test(the_template_arguments_of_a_row_come_before_the_flags),
        cmocka_unit_test(a_pair_keeps_both_replies),
        cmocka_unit_test(columns_give_members_other_names),
        cmocka_unit_test(what_cannot_be_honoured_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
