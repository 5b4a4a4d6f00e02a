"""Helpers for tests of what surrounds a command: its limits, its signals and its folders."""

import os
import resource
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from text_samples import make_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

TOOLS = Path(os.environ.get("ANEGRAD_WORK", Path(__file__).resolve().parents[2] / "build-tools"))

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def save_chat_tokenizer(folder: Path, template: str = CHATML, style: str = "qwen") -> Any:
    """As a base model has it: the template's turn-end token is not the EOS."""
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call,unused-ignore]
        tokenizer_object=Tokenizer.from_str(make_tokenizer(style).to_str()),
        eos_token="<|endoftext|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def limited(which: int, size_bytes: int) -> Callable[[], None]:
    """A preexec_fn that does what ulimit does."""
    return lambda: resource.setrlimit(which, (size_bytes, size_bytes))


def wait_until(process: subprocess.Popen[bytes], is_true: Callable[[], bool]) -> None:
    while not is_true():
        assert process.poll() is None, "the process ended too soon"
        time.sleep(0.002)


def wait_until_caught(process: subprocess.Popen[bytes], number: int) -> None:
    """Waits until the process has a handler for a signal."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        process.kill()
        pytest.skip("there is no /proc to show a process's signal handlers")
    wait_until(
        process, lambda: bool(int(status.read_text().split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1)
    )


def files_of(folder: Path) -> dict[str, bytes]:
    """Everything under a folder. A subfolder has no contents."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else b""
        for path in folder.rglob("*")
    }
