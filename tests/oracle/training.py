"""A small training job, for the tests of `anegrad train`."""

import json
import math
import random
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def prose(n_sentences: int, seed: int = 0) -> str:
    pick = random.Random(seed).choice
    nouns = ["miller", "river", "lantern", "fox", "orchard", "bell", "sailor"]
    verbs = ["follows", "hides", "remembers", "wakes"]
    return "".join(f"The {pick(nouns)} {pick(verbs)} the {pick(nouns)}.\n" for _ in range(n_sentences))


def write_invented_language(path: Path, n_lines: int = 30000) -> float:
    """Writes lines such as "kelu: so tavi ni rom kelu.", and returns their entropy in nats for each byte.

    Each word has four likely successors, and a line ends with the name that it began with. So a model must
    learn the spelling, the word order and copying, and no model can have a lower loss than the entropy.
    """
    draw, nats = random.Random(0), 0.0

    def pick(choices: Any, weights: Any = None) -> Any:
        nonlocal nats
        weights = weights or [1] * len(choices)
        (index,) = draw.choices(range(len(choices)), weights)
        nats -= math.log(weights[index] / sum(weights))
        return choices[index]

    spellings = (
        "".join(pick("klmnprstv") + pick("aeiou") for _ in range(pick([1, 2, 3]))) for _ in range(200)
    )
    vocabulary = list(dict.fromkeys(spellings))
    names, words = vocabulary[:8], vocabulary[8:]
    successors = {word: list(dict.fromkeys(pick(words) for _ in range(20)))[:4] for word in vocabulary}
    nats, lines = 0.0, []
    for _ in range(n_lines):
        line = [pick(names)]
        for _ in range(4):
            line.append(pick(successors[line[-1]], [8, 4, 2, 1]))
        lines.append(f"{line[0]}: {' '.join(line[1:])} {line[0]}.\n")
    return nats / path.write_text("".join(lines))


def wait_until(condition: Callable[[], object], process: subprocess.Popen[str]) -> None:
    """Returns once the condition holds or the process has ended."""
    deadline = time.monotonic() + 60
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline, "the run makes no progress"
        time.sleep(0.001)


class Job:
    """A config, some text and the flags that use them. A test may change any of the three."""

    def __init__(self, anegrad: Any, folder: Path, command: str = "train") -> None:
        self.command = command
        self.anegrad = anegrad
        self.folder = folder
        self.config = folder / "config.json"
        self.data = folder / "text.txt"
        self.out = folder / "out"
        self.write_config()
        self.data.write_text(prose(400))
        self.flags: dict[str, object] = {"config": self.config, "data": self.data, "out": self.out}
        self.flags |= {"seq": 16, "batch": 2, "steps": 40, "warmup": 10, "device": "cpu", "threads": 1}

    def write_config(self, **changes: object) -> None:
        self.config.write_text(json.dumps(CONFIG | changes))

    def words(self, **changes: object) -> list[str]:
        """The arguments, where save_every=2 is --save-every 2, True is a switch and None drops a flag."""
        words = [self.command]
        for name, value in (self.flags | changes).items():
            if value is not None:
                words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
        return words

    def run(self, **changes: object) -> Any:
        return self.anegrad.json(*self.words(**changes))

    def notices(self, **changes: object) -> str:
        return str(self.anegrad(*self.words(**changes)).stderr)

    def fails(self, status: int = 1, **changes: object) -> str:
        return str(self.anegrad.fails(*self.words(**changes), "--json", status=status))

    def start(self, **changes: object) -> subprocess.Popen[str]:
        command = [self.anegrad.path, *self.words(**changes)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def with_private_tmpfs(self, place: str, kibibytes: int, script: str, **changes: object) -> Any:
        """Runs a script, in which {train} is the command, with an empty disk at `place` that only it sees."""
        shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        mount = f"mount -t tmpfs -o size={kibibytes}k none {place}"
        if not shutil.which("unshare") or subprocess.call([*shell, mount], cwd=self.folder):
            pytest.skip("a private tmpfs cannot be mounted here")
        train = shlex.join([str(self.anegrad.path), *self.words(**changes)])
        command = [*shell, f"{mount} || exit 99; {script.format(train=train)}"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def checkpoint(self, step: int) -> Path:
        return self.out / "checkpoints" / f"step-{step:09}.safetensors"

    def saved_steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.out.glob("checkpoints/*.safetensors"))

    def metrics(self, key: str = "loss", out: Path | None = None) -> list[Any]:
        """The whole lines of metrics.jsonl that have `key`."""
        path = (out or self.out) / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, lines) if key in line]

    def outcome(self, out: Path | None = None) -> tuple[bytes, list[Any]]:
        """The weights and every step's loss: what two runs that are the same have in common."""
        (weights,) = (out or self.out).glob("*model.safetensors")
        return weights.read_bytes(), [(line["step"], line["loss"]) for line in self.metrics(out=out)]

    def unbroken(self, **changes: object) -> tuple[bytes, list[Any]]:
        self.run(**changes, out=self.folder / "unbroken", save_every=None)
        return self.outcome(self.folder / "unbroken")

    def rewind(self, step: int) -> None:
        """Makes a finished run look as if it had died just after saving `step`."""
        assert step in self.saved_steps()
        for later in self.saved_steps():
            if later > step:
                self.checkpoint(later).unlink()
        for weights in self.out.glob("*model.safetensors"):
            weights.unlink()
