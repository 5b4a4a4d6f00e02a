"""What all commands share: help, flags, exit statuses, and how a config is read."""

import json
import re

import pytest


def test_every_command_has_help(anegrad):
    commands = re.findall(r"^  (\w+(?: \w+)?)  ", anegrad("--help").stdout, re.MULTILINE)
    assert {"train", "export", "mil dump"} <= set(commands)
    for command in commands:
        text = anegrad(*command.split(), "--help").stdout
        assert "Usage: anegrad" in text and text == anegrad("help", *command.split()).stdout
        assert max(map(len, text.splitlines())) <= 120, command


def test_version(anegrad):
    assert re.fullmatch(r"anegrad \d+\.\d+\.\d+\n", anegrad("--version").stdout)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Usage"),
        ("mil", "mil dump"),
        ("trian", 'did you mean "train"'),
        ("mil dmup", 'did you mean "mil dump"'),
        ("export --modle x", "did you mean --model"),
        ("export -out=x", "did you mean --out"),
        ("export --out x --prec fp32", "did you mean --precision"),
        ("export --model x", "--out is required"),
        ("export --out x", "--model"),
        ("export --out --json", "--out needs a value"),
        ("export --out x y", 'unexpected argument "y"'),
        ("export --out x --json=1", "takes no value"),
        ("export --out x --threads -1", "whole number"),
        ("export --out x --threads 2x", "whole number"),
        ("export --out x --threads 99999", "at most 1024"),
        ("export --out x --threads 99999999999999999999", "too large"),
        ("export --out x --precision fp64", "fp32|bf16|fp16"),
    ],
)
def test_wrong_usage_exits_with_2(anegrad, tmp_path, words, message):
    assert message in anegrad.fails(*words.split(), status=2, cwd=tmp_path)


def test_output_that_cannot_be_written_is_a_failure(anegrad, tmp_path):
    (tmp_path / "out").touch()
    with (tmp_path / "out").open() as read_only:
        anegrad("--version", status=1, capture_output=False, stdout=read_only)


@pytest.fixture
def start(anegrad, tmp_path):
    """Writes the initial model for a config, given as bytes."""
    (tmp_path / "data.txt").write_text("some text to train on\n" * 9)

    def run(name, config, status=0):
        if config is not None:
            (tmp_path / f"{name}.json").write_bytes(config)
        flags = ("--data", "data.txt", "--seq", 8, "--steps", 0, "--out", name, "--json")
        return anegrad("train", "--config", f"{name}.json", *flags, status=status, cwd=tmp_path)

    return run


def test_a_config_means_the_same_however_it_was_saved(start, root, tmp_path):
    text = (root / "examples/configs/tiny.json").read_text()
    forms = {
        "clean": text.encode(),
        "notepad": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell": text.replace("\n", "\r\n").encode("utf-16"),
        "spaced": ("\n\n" + text.replace("\n", "\n\n").rstrip()).encode(),
    }
    for name, config in forms.items():
        start(name, config)
        for file in ("config.json", "model.safetensors"):
            assert (tmp_path / name / file).read_bytes() == (tmp_path / "clean" / file).read_bytes()


def test_a_bad_config_fails_with_its_cause_and_writes_nothing(start, root, tmp_path):
    good = json.loads((root / "examples/configs/tiny.json").read_text())
    cases = {
        "missing": (None, "No such file"),
        "empty": (b"", "empty"),
        "comma": (b'{\n  "vocab_size": 256,\n}', "comma.json:2:20: invalid JSON: a trailing comma"),
        "null": (json.dumps(good | {"hidden_size": None}).encode(), '"hidden_size" is null'),
        "typo": (json.dumps(good | {"head_dims": 16}).encode(), 'did you mean "head_dim"'),
    }
    for name, (config, cause) in cases.items():
        done = start(name, config, status=1)
        assert done.stdout == "" and f"{name}.json" in done.stderr and cause in done.stderr
        assert not (tmp_path / name).exists()
