"""The published chat templates in llama.cpp's source, against apply_chat_template."""

import json
import re
from dataclasses import dataclass, field

import pytest
from llama_cpp_source import llama_cpp_source  # noqa: F401
from text_samples import make_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

MARKER = re.compile(r"<[|\uff5c][^\s<>'\"{}]+[|\uff5c]>|<\w+_of_turn>|<turn\|>|\[/?[A-Z_]{4,}\]")
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'It\'s a <town> & "more", such as Troms\xf8'},
        "days": {"type": "integer", "description": "How many", "default": 1},
        "unit": {"type": "string", "description": "Scale", "enum": ["C", "F"]},
        "hours": {"type": "array", "description": "Which", "items": {"type": "number"}},
    },
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Troms\xf8 'N'", "days": 3, "hours": [1.0, 2.5e-7], "wet": True, "more": {"a": None}}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, arguments=ARGUMENTS):
    function = {"name": "weather", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": "zcold 3 C"}


@dataclass
class Case:
    """Words that start with "y" are the assistant's, and those with "z" are not."""

    messages: list
    tools: list | None = None
    arguments: dict = field(default_factory=dict)
    prompts: bool = False


SYSTEM = {"role": "system", "content": "zBrief, please."}
TURNS = [user(" zOne\n"), reply("yFirst \xe9 {{ x }}."), user("zTwo"), reply("\n ySecond \n")]
CALLING = [user("zWeather?"), reply("", tool_calls=[call(1)]), result(1), reply("yCold.")]
TWO_CALLS = [user("zBoth?"), reply("Wait.", tool_calls=[call(1), call(2, {})]), result(1), result(2)]
CASES = {
    "prompt": Case(TURNS[:3], prompts=True),
    "one reply": Case(TURNS[:2]),
    "system": Case([SYSTEM, *TURNS]),
    "no thinking": Case(TURNS, arguments={"enable_thinking": False}),
    "thinking": Case(TURNS[:1], arguments={"enable_thinking": True, "thinking": True}, prompts=True),
    "reasoning": Case([*TURNS[:3], reply("yDone.", reasoning_content="Let me see.")]),
    "tools": Case([SYSTEM, TURNS[0]], TOOLS, prompts=True),
    "tool call": Case([SYSTEM, *CALLING, *TURNS[2:]], TOOLS),
    "two calls": Case([*TWO_CALLS, reply("yMild.")], TOOLS),
    "last call": Case(CALLING[:2], TOOLS),
}


def save(source, folder):
    """Saves a small tokenizer that has the template's markers as tokens."""
    backend = Tokenizer.from_str(make_tokenizer("qwen").to_str())
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(MARKER.findall(source)))])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def reference(tokenizer, case):
    """The text of a case, or None if transformers cannot render it."""
    options = {"tools": case.tools, "add_generation_prompt": case.prompts, **case.arguments}
    try:
        return tokenizer.apply_chat_template(case.messages, tokenize=False, **options)
    except Exception:  # noqa: BLE001 a template can raise anything
        return None


def encode(anegrad, folder, case):
    (folder / "messages").write_text(json.dumps(case.messages))
    (folder / "tools").write_text(json.dumps(case.tools))
    flags = ["--model", folder, "--messages", folder / "messages", "--json"]
    flags += ["--tools", folder / "tools"] * bool(case.tools) + ["--generation-prompt"] * case.prompts
    for key, value in case.arguments.items():
        flags += ["--template-arg", f"{key}={json.dumps(value)}"]
    return anegrad("tokenize", *flags, status=None)


def trained_text(tokenizer, ours):
    return tokenizer.decode([id for id, mark in zip(ours["ids"], ours["trained"], strict=True) if mark])


def faults_of_mask(tokenizer, case, ours):
    trained = trained_text(tokenizer, ours)
    words = re.findall(r"\b[yz][A-Zc]\w+", " ".join(message["content"] for message in case.messages))
    return [word for word in words if word in ours["text"] and (word in trained) != word.startswith("y")]


def outcomes(anegrad, source, folder):
    """For each case that transformers renders: "same", or the message with which it is refused."""
    tokenizer = save(source, folder)
    for name, case in CASES.items():
        text = reference(tokenizer, case)
        if text is None:
            continue
        done = encode(anegrad, folder, case)
        if done.returncode != 0:
            yield done.stderr
            continue
        ours = json.loads(done.stdout)
        if ours["text"] != text:  # a template may print the time, and the minute may have changed
            text = reference(tokenizer, case)
        assert ours["text"] == text, (folder.name, name)
        assert ours["ids"] == tokenizer.encode(text, add_special_tokens=False), (folder.name, name)
        assert case.prompts or faults_of_mask(tokenizer, case, ours) == [], (folder.name, name)
        yield "same"


@pytest.fixture(scope="module")
def templates(llama_cpp_source):  # noqa: F811
    paths = sorted((llama_cpp_source / "models" / "templates").glob("*.jinja"))
    return {path.stem: path.read_text() for path in paths}


def test_published_templates_give_the_references_ids_or_are_refused(anegrad, templates, tmp_path):
    found = {name: list(outcomes(anegrad, source, tmp_path / name)) for name, source in templates.items()}
    rendered = {name: set(each) for name, each in found.items() if each}
    refused = {name: each - {"same"} for name, each in rendered.items() if each != {"same"}}
    n_cases = sum(map(len, found.values()))
    print(f"{len(found)} templates, {len(rendered)} rendered, in {n_cases} cases; refused: {refused}")
    assert len(rendered) >= 75
    assert len(refused) <= 0.1 * len(rendered)
    for message in set().union(*refused.values()):
        assert re.search(r'"[^"]+" is not supported|does not show message \d', message)


def test_arguments_as_json_text_are_encoded_once(anegrad, templates, tmp_path):
    as_text = [CALLING[0], reply("", tool_calls=[call(1, json.dumps(ARGUMENTS, ensure_ascii=False))])]
    n_checked = 0
    for name, source in templates.items():
        folder, cases = tmp_path / name, [Case(CALLING[:2], TOOLS), Case(as_text, TOOLS)]
        if "arguments" not in source:
            continue
        tokenizer = save(source, folder)
        texts = [text for case in cases if (text := reference(tokenizer, case))]
        once = [text for text in texts if '\\"city' not in text and "hours" in text.split("zWeather")[1]]
        for case in cases if once else []:
            assert json.loads(encode(anegrad, folder, case).stdout)["text"] in once, name
            n_checked += 1
    assert n_checked >= 100
