"""Conversations against apply_chat_template, with the published templates that the trl package carries."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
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
    chat("why?", "<think>\nso\n</think>\n\nBecause.", "and?", "<think>\n\nhm\n\n</think>\nThat is all."),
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


def check_examples(anegrad, tokenizer, folder, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in CONVERSATIONS))
    for number, messages in enumerate(CONVERSATIONS, 1):
        ours = anegrad.json("data", "--model", folder, "--data", rows, "--seq", 1000, "--example", number)
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        replies = [match.span(match.lastindex) for match in REPLY.finditer(text)]
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        trained = [int(any(start < to <= end for start, end in replies)) for _, to in offsets]
        length = len(trained) - trained[::-1].index(1)
        assert len(replies) == sum(message["role"] == "assistant" for message in messages)
        assert (ours["ids"], ours["trained"]) == (ids[:length], trained[:length])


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
