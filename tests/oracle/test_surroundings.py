"""Every command under limits, with closed streams, on a terminal, and while its files change."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
from surroundings import files_of, limited, save_chat_tokenizer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory, random_model):
    folder = tmp_path_factory.mktemp("bytes")
    random_model(folder, vocab_size=256)
    return folder


@on_linux
@pytest.mark.parametrize("which", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_tight_limit_on_memory_is_no_hang(anegrad, byte_model, which):
    tight = {"preexec_fn": limited(which, 120 << 20), "timeout": 20, "env": {}}
    assert anegrad("--version", **tight).stdout.startswith("anegrad")
    flags = ["generate", "--model", byte_model, "--max-tokens", 2, "--threads", 1]
    assert len(anegrad.json(*flags, "--precision", "fp32", **tight)["ids"]) == 2
    assert "ulimit" in anegrad.fails(*flags, "--precision", "fp16", **tight)


@on_linux
def test_a_prompt_that_cannot_fit_in_memory_is_refused_before_any_work(anegrad, tmp_path, random_model):
    random_model(tmp_path, num_hidden_layers=8, num_key_value_heads=6, head_dim=128)
    flags = ["generate", "--model", tmp_path, "--prompt", "x" * 100000, "--precision", "fp32"]
    message = anegrad.fails(*flags, preexec_fn=limited(resource.RLIMIT_AS, 2 << 30), timeout=20)
    needed = float(message.split("on 100288 tokens needs about ")[1].split(" GB")[0])
    assert (
        1 <= needed / (100288 * 8 * 2 * 6 * 128 * 4 / 2**30) < 1.15 and "shorter" in message
    )  # mostly the cache


def test_a_file_past_the_size_limit_is_an_error_and_leaves_nothing(anegrad, byte_model, tmp_path):
    small = limited(resource.RLIMIT_FSIZE, 20000)
    message = anegrad.fails("export", "--model", byte_model, "--out", tmp_path / "out", preexec_fn=small)
    assert "out/model.safetensors: cannot write: File too large" in message
    assert files_of(tmp_path) == {}


@pytest.mark.parametrize("closed", [(1, 2), (0, 1, 2)])
def test_closed_streams_do_not_become_our_files(anegrad, byte_model, tmp_path, closed):
    (tmp_path / "text").write_text("some text to train on\n" * 40)
    flags = [
        "--model",
        byte_model,
        "--data",
        tmp_path / "text",
        "--seq",
        8,
        "--steps",
        3,
        "--out",
        tmp_path / "run",
    ]
    anegrad("train", *flags, preexec_fn=lambda: [os.close(descriptor) for descriptor in closed])
    assert all(json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines())


def test_control_codes_in_messages_are_escaped(anegrad, byte_model, tmp_path):
    config = json.loads((byte_model / "config.json").read_text())
    shutil.copytree(byte_model, tmp_path / "config")
    (tmp_path / "config/config.json").write_text(json.dumps(config | {"hidden_act": "\x1b[2J"}))
    shutil.copytree(byte_model, tmp_path / "template")
    save_chat_tokenizer(tmp_path / "template", "{{ raise_exception('\x1b[2J') }}<|im_start|><|im_end|>")
    for words in (
        ["generate", "--model", tmp_path / "\x1b[2J"],
        ["generate", "--model", tmp_path / "config"],
        ["chat", "--model", tmp_path / "template", "--prompt", "Hi"],
        ["generate", "--seed", "\x1b[2J"],
        ["\x1b[2J"],
    ):
        message = anegrad(*words, status=None).stderr
        assert "\\x1b[2J" in message and "\x1b" not in message, words


def test_generated_text_is_escaped_on_a_terminal_and_exact_in_a_pipe(anegrad, byte_model):
    flags = ["generate", "--model", byte_model, "--prompt", "\a", "--max-tokens", 1500, "--temperature", 9]
    assert b"\x1b" in anegrad(*flags, encoding=None).stdout
    for shown in (anegrad.on_terminal(*flags).decode(), anegrad.on_terminal(*flags, "--json").decode()):
        assert "\\x1b" in shown or "\\u001b" in shown
        assert {c for c in shown if c < " " or "\x7f" <= c <= "\x9f"} <= {"\n", "\t"}


@pytest.mark.parametrize("is_shortened", [True, False])
def test_weights_that_change_under_a_chat_are_named(build, tmp_path, random_model, is_shortened):
    random_model(tmp_path, vocab_size=len(save_chat_tokenizer(tmp_path)))
    weights = tmp_path / "model.safetensors"
    os.utime(weights, (1000, 1000))
    command = [build / "anegrad", "chat", "--model", tmp_path, "--max-tokens", "1", "--precision", "fp32"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as chat:
        chat.stdin.write(b"one\n")
        chat.stdin.flush()
        chat.stdout.readline()
        with weights.open("r+b") as file:
            file.seek(5000)
            file.truncate() if is_shortened else file.write(bytes(9000))
        _, message = chat.communicate(b"two\n")
    assert chat.returncode == 1 and f"{weights}: the file was changed" in message.decode()
