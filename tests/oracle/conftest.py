"""Fixtures for the tests that run the command and compare it with other implementations.

$ANEGRAD_BUILD names the build folder; it is build/ by default.
"""

import contextlib
import json
import os
import pty
import subprocess
import tty
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]

# No size is a multiple of a vector or a tile, and the heads are grouped.
SMALL_CONFIG = {
    "vocab_size": 261,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}

OPTIONAL_HUB_FILES = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
]
OPTIONAL_HUB_FILES += ["chat_template.jinja"]


class Command:
    """Runs the anegrad command. Arguments may be paths and numbers."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, *arguments: object, status: int | None = 0, **options: Any) -> Any:
        """Returns the finished process, whose exit status must be `status` unless that is None."""
        words = [str(word) for word in (self.path, *arguments)]
        defaults: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "timeout": 600}
        done = subprocess.run(words, check=False, **(defaults | options))
        assert status in (None, done.returncode), f"{' '.join(words)}: {done.returncode}\n{done.stderr}"
        return done

    def on_terminal(self, *arguments: object) -> bytes:
        """Returns what a terminal receives from a run that has it as stdout and stderr."""
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        words = [str(word) for word in (self.path, *arguments)]
        shown = b""
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs):
            os.close(theirs)
            with contextlib.suppress(OSError):  # how Linux reports the end
                while piece := os.read(ours, 4096):
                    shown += piece
        os.close(ours)
        return shown

    def json(self, *arguments: object, **options: Any) -> Any:
        return json.loads(self(*arguments, "--json", **options).stdout)

    def fails(self, *arguments: object, status: int = 1, **options: Any) -> str:
        """Returns the message of a run that must fail and print no result."""
        done = self(*arguments, status=status, **options)
        assert done.stdout == ""
        return str(done.stderr)


@pytest.fixture(scope="session")
def root() -> Path:
    return ROOT


@pytest.fixture(scope="session")
def build() -> Path:
    return Path(os.environ.get("ANEGRAD_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def anegrad(build: Path) -> Command:
    assert (build / "anegrad").is_file(), f"{build} has no anegrad command: build it, or set ANEGRAD_BUILD"
    return Command(build / "anegrad")


@pytest.fixture(scope="session")
def reference_path() -> Callable[[str], Path]:
    """Finds a file of the reference data that users do not have, or skips the test."""

    def find(name: str) -> Path:
        path = Path(os.environ.get("ANEGRAD_REFERENCE_DATA", ROOT.parent / "shared")) / name
        if not path.exists():
            pytest.skip(f"the reference data has no {name}")
        return path

    return find


@pytest.fixture(scope="session")
def random_model() -> Callable[..., Any]:
    """random_model(folder, family, **config) saves and returns a small fp32 transformers model.

    Gains are not 1, biases are not 0 and attention is far from uniform, so that no mistake hides.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(folder: Path, family: str = "llama", seed: int = 0, **config: Any) -> Any:
        torch.manual_seed(seed)
        settings = AutoConfig.for_model(family, **(SMALL_CONFIG | {"head_dim": 14} | config))
        model = AutoModelForCausalLM.from_config(settings).float().eval()
        with torch.no_grad():
            for name, values in model.named_parameters():
                if values.dim() == 2:
                    values.normal_(0, values.shape[1] ** -0.5)
                elif name.endswith(".bias"):
                    values.normal_(0, 0.3)
                else:
                    values.uniform_(0.3, 2)
        model.save_pretrained(folder)
        return model

    return make


@pytest.fixture(scope="session")
def hub_model() -> Callable[..., Path]:
    """hub_model(name) gives the folder of a published model, or skips the test if it cannot be had."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str, weights: bool = True) -> Path:
        try:
            for file in ["config.json", "tokenizer.json", *(["model.safetensors"] if weights else [])]:
                folder = Path(hf_hub_download(name, file)).parent
            for file in OPTIONAL_HUB_FILES:
                with contextlib.suppress(EntryNotFoundError):
                    hf_hub_download(name, file)
        except (OSError, EntryNotFoundError) as error:
            raise pytest.skip.Exception(f"{name} could not be downloaded: {error}") from error
        return folder

    return fetch


@pytest.fixture(scope="session")
def smollm2(hub_model: Callable[..., Path]) -> Path:
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
