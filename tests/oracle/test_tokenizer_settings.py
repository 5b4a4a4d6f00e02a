"""The tokens and options in a folder's settings, against AutoTokenizer."""

import json

import pytest
from text_samples import make_tokenizer, random_text
from transformers import AutoTokenizer

TEXT = (
    "Hi</s>user <new> a<new>b <s> the <plan> the<left> <extra>the<pad> \n<|im_end|> a<one> <one>. "
    + random_text(6, 300)
)
PLAIN, LLAMA = {"tokenizer_class": "PreTrainedTokenizerFast"}, {"tokenizer_class": "LlamaTokenizerFast"}


def token(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


# The style of tokenizer.json, then what tokenizer_config.json and the other files hold.
CASES = {
    "new tokens": (
        "qwen",
        PLAIN | {"added_tokens_decoder": {"10000": token("<extra>"), "9999": token("<new>")}},
        {},
    ),
    "other flags": (
        "qwen",
        PLAIN | {"added_tokens_decoder": {"1": token("<plan>", lstrip=True, rstrip=True)}},
        {},
    ),
    "single word": ("qwen", PLAIN | {"added_tokens_decoder": {"9": token("<one>", single_word=True)}}, {}),
    "named tokens": ("qwen", PLAIN | {"pad_token": "<pad>", "bos_token": "<s>", "image_token": "<new>"}, {}),
    "extra tokens": ("qwen", PLAIN | {"additional_special_tokens": ["<extra>", "the"]}, {}),
    "older files": (
        "qwen",
        PLAIN | {"pad_token": "<new>"},
        {
            "added_tokens.json": {"<extra>": 9001, "<one>": 9000},
            "special_tokens_map.json": {"pad_token": "<pad>"},
        },
    ),
    "split special": ("qwen", PLAIN | {"split_special_tokens": True}, {}),
    "prefix space": ("gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    "not legacy": ("llama2", LLAMA | {"legacy": False}, {"config.json": {"model_type": "llama"}}),
    "legacy": ("llama2", LLAMA | {"legacy": True}, {}),
    "no legacy key": ("llama2", LLAMA, {}),
    "no prefix space": ("mistral", LLAMA | {"add_prefix_space": False}, {}),
    "class overruled": ("llama2", LLAMA | {"legacy": False}, {"config.json": {"model_type": "phi3"}}),
    "class overruled too": ("mistral", LLAMA | {"legacy": True}, {"config.json": {"model_type": "mistral"}}),
}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))


def our_ids(anegrad, folder, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode())
    return anegrad.json("tokenize", "--model", folder, "--data", tmp_path / "text")["ids"]


def reference_ids(folder):
    return AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize("name", CASES)
def test_a_folders_settings_count(anegrad, tmp_path, name):
    style, config, others = CASES[name]
    write(
        tmp_path, {"tokenizer.json": make_tokenizer(style).to_str(), "tokenizer_config.json": config} | others
    )
    ours = our_ids(anegrad, tmp_path, tmp_path)
    assert ours == reference_ids(tmp_path)
    is_changed = ours != make_tokenizer(style).encode(TEXT, add_special_tokens=False).ids
    assert is_changed == ("overruled" not in name)


@pytest.mark.parametrize("name", ["new tokens", "older files", "not legacy", "class overruled"])
def test_a_saved_model_has_the_ids_that_it_was_trained_on(anegrad, root, tmp_path, name):
    style, config, others = CASES[name]
    source, out = tmp_path / "source", tmp_path / "out"
    write(
        source, {"tokenizer.json": make_tokenizer(style).to_str(), "tokenizer_config.json": config} | others
    )
    model = json.loads((root / "examples/configs/tiny.json").read_text()) | {"vocab_size": 2048}
    write(tmp_path, {"model.json": model, "notes.txt": "Hi</s>user <new> " * 200})
    flags = ["--data", tmp_path / "notes.txt", "--steps", 1, "--seq", 8, "--batch", 1, "--threads", 1]
    anegrad("train", "--config", tmp_path / "model.json", "--tokenizer", source, "--out", out, *flags)
    assert our_ids(anegrad, out, tmp_path) == reference_ids(out) == reference_ids(source)


def test_a_vocabulary_in_two_files(anegrad, tmp_path, hub_model):
    published = hub_model("openai-community/gpt2", weights=False)
    merges = json.loads((published / "tokenizer.json").read_text())["model"]["merges"]
    files = {
        name: (published / name).read_text()
        for name in ("vocab.json", "config.json", "tokenizer_config.json")
    }
    write(tmp_path, files | {"merges.txt": "\n".join(["#version: 0.2", *merges, ""])})
    assert (
        our_ids(anegrad, tmp_path, tmp_path)
        == our_ids(anegrad, published, tmp_path)
        == reference_ids(published)
    )


@pytest.mark.parametrize("is_in_files", [False, True])
def test_conversations_with_tools_take_the_template_for_tools(anegrad, tmp_path, is_in_files):
    templates = {"default": "plain {{ eoi_token }}", "tool_use": "{{ tools|length }} tools"}
    tokenizer = AutoTokenizer.from_pretrained(write_plain(tmp_path), eoi_token="<|im_end|>")
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(tmp_path, save_jinja_files=is_in_files)
    write(tmp_path, {"messages": [{"role": "user", "content": ""}], "tools": [{}]})
    flags = ["tokenize", "--model", tmp_path, "--messages", tmp_path / "messages"]
    assert anegrad.json(*flags)["text"] == "plain <|im_end|>"
    assert anegrad.json(*flags, "--tools", tmp_path / "tools")["text"] == "1 tools"


def write_plain(folder):
    write(folder, {"tokenizer.json": make_tokenizer("qwen").to_str(), "tokenizer_config.json": PLAIN})
    return folder
