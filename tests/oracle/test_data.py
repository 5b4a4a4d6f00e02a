"""The data flags through the command, with files as Python and spreadsheets write them."""

import csv
import gzip
import json
import subprocess

import pytest

PAIRS = [
    ("Name a fruit, please.", 'A "Bosc" pear;\nripe.'),
    (" Zoë's\ttree?", "Oak 🌳"),
    ("1,5 + 1", "2,5"),
]


def turns(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


@pytest.fixture(scope="module")
def chat_model(anegrad, random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat_model")
    (folder.parent / "words.txt").write_text("Name a fruit. Name a tree.")
    anegrad("tokenizer", "train", "--data", folder.parent / "words.txt", "--vocab-size", 261, "--out", folder)
    random_model(folder)
    (folder / "chat_template.jinja").write_text(
        "{{ greeting }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    return folder


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_every_layout_and_container_gives_the_ids_of_transformers(anegrad, chat_model, tmp_path):
    from transformers import AutoTokenizer

    def tokens(path, *flags, **options):
        flags = ("--prompt-format", "chat", "--template-arg", "greeting=Hi.", *flags)
        anegrad("data", "--model", chat_model, "--data", path, "--out", tmp_path / "out", *flags, **options)
        return (tmp_path / "out").read_bytes()

    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": turns(*pair)} for pair in PAIRS])
    shown = anegrad.json("data", "--model", chat_model, "--data", chats, "--template-arg", "greeting=Hi.")
    reference = AutoTokenizer.from_pretrained(chat_model)
    assert shown["ids"] == reference.apply_chat_template(turns(*PAIRS[0]), greeting="Hi.", return_dict=False)
    assert shown["preview"].endswith(f"assistant:\n⟦{PAIRS[0][1]}<|endoftext|>⟧")
    expected = tokens(chats)

    alpaca = json.dumps([{"instruction": a, "input": "", "output": b} for a, b in PAIRS], indent=2)
    (tmp_path / "alpaca.json").write_text(alpaca, encoding="utf-16", newline="\r\n")
    (tmp_path / "alpaca.json.gz").write_bytes(gzip.compress(alpaca.encode()))
    assert tokens(tmp_path / "alpaca.json") == tokens(tmp_path / "alpaca.json.gz") == expected
    assert tokens("-", input=alpaca) == tokens("/dev/stdin", input=chats.read_text()) == expected

    for name, encoding, dialect in [
        ("comma.csv", "utf-8-sig", {}),
        ("semicolon.csv", "utf-8", {"delimiter": ";", "quoting": csv.QUOTE_ALL}),
        ("unicode-text.txt", "utf-16", {"delimiter": "\t"}),
    ]:
        with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, **dialect).writerows([("Question", "Answer"), *PAIRS])
        assert tokens(tmp_path / name, "--columns", "prompt=question,completion=answer") == expected


def test_train_and_eval_give_each_split_its_use(anegrad, chat_model, tmp_path):
    folder = tmp_path / "set"
    for split, length in {"train": 3, "valid": 5, "test": 8}.items():
        write_rows(folder / f"{split}.jsonl", [{"messages": turns("?", "1" * length)}] * 2)
    (folder / "README.md").write_text("About this data set. " * 50)

    def scored(*flags):
        return anegrad.json("eval", "--model", chat_model, "--data", folder, *flags)["tokens"]

    assert [scored(), scored("--val-fraction", 0.5), scored("--split", "train")] == [18, 12, 8]

    def train(out, *data):
        flags = ("--steps", 2, "--seq", 64, "--threads", 1, "--out", tmp_path / out, "--json")
        done = anegrad("train", "--model", chat_model, *data, *flags)
        return json.loads(done.stdout)["val_loss"], done.stderr

    loss, said = train("folder", "--data", folder)
    assert f"training data: {folder}/train.jsonl" in said
    assert f"not used: {folder}/test.jsonl" in said
    assert train("named", "--data", folder / "train.jsonl", "--val-data", folder / "valid.jsonl")[0] == loss


def test_auto_follows_the_prompt_format_that_a_run_recorded(anegrad, chat_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": a, "completion": b} for a, b in PAIRS])
    assert "--prompt-format chat" in anegrad("data", "--model", chat_model, "--data", rows).stderr
    for chosen, flag, more in [("chat", "--adapter", ("--lora-rank", 2)), ("raw", "--model", ())]:
        flags = ("--data", rows, "--prompt-format", chosen, "--steps", 1, "--seq", 64, *more)
        anegrad("train", "--model", chat_model, *flags, "--out", tmp_path / chosen)
        done = anegrad("data", "--model", chat_model, flag, tmp_path / chosen, "--data", rows, "--json")
        assert (json.loads(done.stdout)["prompt_format"], done.stderr) == (chosen, "")


def test_an_adapter_with_no_tokenizer_is_read_with_that_of_its_base(anegrad, chat_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": a, "completion": b} for a, b in PAIRS])
    config = tmp_path / "adapter/adapter_config.json"
    config.parent.mkdir()
    config.write_text(json.dumps({"base_model_name_or_path": str(chat_model)}))
    reading = ("data", "--data", rows, "--prompt-format", "raw")
    with_base = anegrad.json(*reading, "--model", chat_model)
    assert anegrad.json(*reading, "--adapter", config.parent) == with_base != anegrad.json(*reading)
    config.write_text(json.dumps({"base_model_name_or_path": "gone"}))
    assert 'its base model is "gone"' in anegrad(*reading, "--adapter", config.parent).stderr


def test_a_pipe_in_a_folder_does_not_block(anegrad, tmp_path):
    (tmp_path / "notes.txt").write_text("abc")
    subprocess.run(["mkfifo", tmp_path / "pipe"], check=True)
    assert anegrad.json("data", "--data", tmp_path)["skipped_files"] == 1
