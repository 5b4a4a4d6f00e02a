"""Conversations against apply_chat_template, with the published templates that the trl package carries."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from llama_cpp_source import llama_cpp_source  # noqa: F401
from text_samples import make_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

TEMPLATES = ["qwen3", "qwen3_v2", "qwen3_instruct_2507", "qwen2_5", "qwen2_5_base", "smollm2"]
TEMPLATES += ["llama3", "llama3_1", "llama3_2"]
REPLY = re.compile(
    r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)|assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)", re.DOTALL
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


CONVERSATIONS = [
    chat("Hi", "Hello."),
    chat(
        " one\n", "\n\nfirst \u3000", "two", "", "thr\xe9e {{ x }}", "\U0001f9ed 123", system=" Be brief.\n"
    ),
    chat("why?", "Because.", "and?", "<think>\n\nhm\n\n</think>\nThat is all."),
    [*chat("sum"), {"role": "assistant", "content": "4", "reasoning_content": "2 + 2"}],
    chat("a", "b", "unanswered", system=""),
]


def save_with_template(name, folder):
    package = find_spec("trl")
    if package is None:
        pytest.skip("trl is not installed")
    is_llama = name.startswith("llama")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(make_tokenizer("llama3" if is_llama else "qwen").to_str()),
        bos_token="<|begin_of_text|>" if is_llama else None,
        eos_token="<|eot_id|>" if is_llama else "<|im_end|>",
        chat_template=(Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text(),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def expected_example(tokenizer, messages, first_trained=0, **options):
    """The ids and mask up to the last reply, which are found by their markers."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
    replies = [match.span(match.lastindex) for match in REPLY.finditer(text)]
    assert len(replies) == sum(message["role"] == "assistant" for message in messages)
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    trained = [int(any(start < to <= end for start, end in replies[first_trained:])) for _, to in offsets]
    length = len(trained) - trained[::-1].index(1)
    return ids[:length], trained[:length]


def our_examples(anegrad, folder, tmp_path, rows, *flags):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["data", "--model", folder, "--data", path, "--seq", 2000, *flags]
    shown = [anegrad.json(*flags, "--example", i + 1) for i in range(anegrad.json(*flags)["examples"])]
    return [(example["ids"], example["trained"]) for example in shown]


def check_examples(anegrad, tokenizer, folder, tmp_path):
    ours = our_examples(anegrad, folder, tmp_path, [{"messages": messages} for messages in CONVERSATIONS])
    assert ours == [expected_example(tokenizer, messages) for messages in CONVERSATIONS]


@pytest.mark.parametrize("name", TEMPLATES)
def test_examples_have_the_templates_tokens_and_train_the_replies(anegrad, tmp_path, name):
    check_examples(anegrad, save_with_template(name, tmp_path), tmp_path, tmp_path)


def test_examples_of_a_published_folder(anegrad, tmp_path, hub_model):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    check_examples(anegrad, PreTrainedTokenizerFast.from_pretrained(folder), folder, tmp_path)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_2"])
def test_chat_prompts_with_the_whole_conversation(anegrad, tmp_path, random_model, name):
    tokenizer = save_with_template(name, tmp_path)
    random_model(tmp_path, vocab_size=len(tokenizer))
    flags = ["--model", tmp_path, "--system", "Be brief.", "--max-tokens", 5]
    result = anegrad.json("chat", *flags, input="one\r\n\ntwo")
    messages = result["messages"]
    assert messages == chat("one", messages[2]["content"], "two", result["text"], system="Be brief.")
    expected = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    assert result["prompt_ids"] == expected


@pytest.mark.parametrize("is_inline", [False, True])
def test_reasoning_that_the_template_drops_is_trained_in_an_example_of_its_own(anegrad, tmp_path, is_inline):
    tokenizer = save_with_template("qwen3", tmp_path)
    messages = chat("3*4?", "12", "Plus 1?", "13")
    for message, reasoning in zip(messages[1::2], ["Three fours.", "Add one."], strict=True):
        inline = {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}
        message.update(inline if is_inline else {"reasoning_content": reasoning})
    ours = our_examples(anegrad, tmp_path, tmp_path, [{"messages": messages}])
    assert ours == [expected_example(tokenizer, messages[:2]), expected_example(tokenizer, messages, 1)]
    assert "Three fours." in tokenizer.decode(ours[0][0])


def test_a_tool_call_is_trained_and_its_result_is_not(anegrad, tmp_path):
    tokenizer = save_with_template("qwen2_5", tmp_path)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]

    def conversation(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3 C"}]
        return [*chat("Oslo?"), *turns, {"role": "assistant", "content": "Cold."}]

    arguments = {"city": "Oslo", "within": 2.0}
    rows = [{"messages": conversation(form), "tools": tools} for form in (arguments, json.dumps(arguments))]
    expected = expected_example(tokenizer, conversation(arguments), tools=tools)
    assert our_examples(anegrad, tmp_path, tmp_path, rows) == [expected, expected]


def test_template_arguments_come_from_the_row_or_the_flag(anegrad, tmp_path, llama_cpp_source):  # noqa: F811
    tokenizer, messages = save_with_template("qwen3", tmp_path), CONVERSATIONS[0]
    tokenizer.chat_template = (
        llama_cpp_source / "models/templates/HuggingFaceTB-SmolLM3-3B.jinja"
    ).read_text()
    tokenizer.save_pretrained(tmp_path)
    rows = [{"messages": messages}, {"messages": messages, "chat_template_kwargs": {"enable_thinking": True}}]
    ours = our_examples(anegrad, tmp_path, tmp_path, rows, "--template-arg", "enable_thinking=false")
    expected = [expected_example(tokenizer, messages, enable_thinking=thinks)[0] for thinks in (False, True)]
    assert [ids for ids, _ in ours] == expected
    assert expected[0] != expected[1]
