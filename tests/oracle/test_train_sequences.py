"""Random sequences of runs, kills, full disks and reused folders.

After each action, every model scores the loss that was reported for it, no finished model is lost, and no
input has changed. The actions are seeded. Where a signal lands is not, and must not matter.
"""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from surroundings import files_of, limited
from training import CONFIG, prose, wait_until

WINDOWS = (
    "--seq",
    16,
    "--val-fraction",
    0.05,
)  # so few held-out windows that each validation scores them all
NOT_THE_MODEL = {".anegrad-run", "metrics.jsonl", "report.html"}


@pytest.fixture
def disk(tmp_path):
    """A small disk of this test's own where one can be mounted, and otherwise a plain folder."""
    place = tmp_path / "disk"
    place.mkdir()
    mount = f"mount -t tmpfs -o size=16m none {place} && echo ready && cat"
    command = (
        ["unshare", "--map-root-user", "--mount", "sh", "-c", mount] if shutil.which("unshare") else ["true"]
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Path(f"/proc/{holder.pid}/root{place}") if holder.stdout.readline() else place


def weights_of(folder):
    """None unless a reader would take the folder for a model, and find that one."""
    if (folder / ".anegrad-saved").exists():  # a killed save that the next reader will move into place
        return None
    for config, weights in (("config", "model"), ("adapter_config", "adapter_model")):
        if (folder / f"{config}.json").exists() and (folder / f"{weights}.safetensors").exists():
            return (folder / f"{weights}.safetensors").read_bytes()
    return None


class World:
    def __init__(self, anegrad, home, disk, seed):
        self.anegrad, self.disk, self.random = anegrad, disk, random.Random(seed)
        self.inputs = home / "inputs"
        self.data, self.base = self.inputs / "data", self.inputs / "base"
        self.data.mkdir(parents=True)
        (self.data / "text.txt").write_text(prose(200))
        wide, narrow = self.inputs / "config.json", self.inputs / "narrow.json"
        wide.write_text(json.dumps(CONFIG | {"vocab_size": 280}))
        narrow.write_text(json.dumps(CONFIG | {"vocab_size": 280, "intermediate_size": 24}))
        tokenizer = self.inputs / "tokenizer"
        anegrad("tokenizer", "train", "--data", self.data, "--vocab-size", 280, "--out", tokenizer)
        anegrad("train", "--config", wide, "--data", self.data, *WINDOWS, "--steps", 30, "--out", self.base)
        shutil.rmtree(self.base / "checkpoints")
        self.recipes = [
            ("--config", wide),
            ("--config", wide, "--tokenizer", tokenizer),
            ("--config", narrow, "--tokenizer", tokenizer),
            ("--model", self.base, "--lora-rank", 2),
        ]
        self.original = files_of(self.inputs)
        self.folders = [disk / name for name in "abc"]
        self.recipe_of = {}  # the last that each folder was given
        self.reported, self.scores = {}, {}  # losses, by the weights and by all of a model's files
        self.stuck = set()  # the folders whose last command was refused
        self.outcomes = Counter()

    def source(self, folder):
        is_adapter = (folder / "adapter_config.json").exists()
        return ("--model", self.base, "--adapter", folder) if is_adapter else ("--model", folder)

    def score(self, folder):
        names = sorted(
            path.name for path in folder.iterdir() if path.is_file() and path.name not in NOT_THE_MODEL
        )
        files = tuple((name, (folder / name).read_bytes()) for name in names)
        if files not in self.scores:
            words = (
                *self.source(folder),
                "--data",
                self.data,
                *WINDOWS,
                "--precision",
                "fp32",
                "--threads",
                1,
            )
            self.scores[files] = self.anegrad.json("eval", *words)["loss"]
        return self.scores[files]

    def fill_disk(self):
        facts = os.statvfs(self.disk)
        free, left = facts.f_bavail * facts.f_frsize, self.random.choice([0, 20, 150, 400, 700]) << 10
        with (self.disk / "filler").open("wb", buffering=0) as filler, contextlib.suppress(OSError):
            filler.write(bytes(max(free - left, 0)))

    def execute(self, words, out):
        """Runs a command under a mishap. Returns its result, if it has one."""
        mishap = self.random.choice(["none", "none", "kill", "kill", "interrupt", "full", "fills"])
        can_fill, cap = str(self.disk).startswith("/proc/"), None
        if mishap == "full" and can_fill:
            self.fill_disk()
        elif mishap == "full":
            cap = limited(resource.RLIMIT_FSIZE, self.random.choice([1, 50, 200]) << 10)
        moments = [out / name for name in ("best", "checkpoints", ".anegrad-saving", "best/.anegrad-saving")]
        moment, n_bytes = self.random.choice(moments + [None] * 6), self.random.randrange(25000)
        with contextlib.suppress(OSError):
            n_bytes += (out / "metrics.jsonl").stat().st_size // 2

        def is_time():
            with contextlib.suppress(OSError):
                return moment.exists() if moment else (out / "metrics.jsonl").stat().st_size > n_bytes
            return False

        command = [str(word) for word in (self.anegrad.path, *words, "--out", out, "--json")]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, preexec_fn=cap, **pipes) as process:
            if mishap in ("kill", "interrupt", "fills"):
                wait_until(is_time, process)
            if mishap in ("kill", "interrupt"):
                process.send_signal(signal.SIGKILL if mishap == "kill" else signal.SIGINT)
            if mishap == "fills" and can_fill:
                self.fill_disk()
            result, self.messages = process.communicate()
        (self.disk / "filler").unlink(missing_ok=True)
        print(f"{mishap}: {' '.join(command[1:])}\n{self.messages}-> {process.returncode}")
        assert process.returncode in (0, 1, 2, 130, -signal.SIGKILL, -signal.SIGINT)
        was_refused = process.returncode == 1 and "anegrad: training" not in self.messages
        (self.stuck.add if was_refused else self.stuck.discard)(out)
        self.outcomes[words[0], process.returncode] += 1
        return json.loads(result) if process.returncode == 0 else None

    def train(self, out):
        if out not in self.recipe_of or self.random.random() < 0.2:
            self.recipe_of[out] = self.random.choice(self.recipes)
        pick = self.random.choice
        words = [
            "train",
            *self.recipe_of[out],
            "--data",
            self.data,
            *WINDOWS,
            "--precision",
            "fp32",
            "--threads",
            1,
        ]
        words += [
            "--steps",
            pick([0, 130, 230, 260, 320, 320, 340]),
            "--lr",
            pick([1e-3, 1e-2]),
            "--sample-tokens",
            0,
        ]
        words += pick([[], ["--save-every", 70], ["--save-every", 40, "--keep", 1], ["--keep", 0]])
        words += pick([[]] + [["--resume"]] * 5)
        words += pick([[]] * 9 + [["--trace", self.data / "text.txt"]])
        result = self.execute(words, out)
        if result:
            self.reported[weights_of(out)] = result["val_loss"]
            best = [line for line in self.validations(out) if line["step"] == result["best_step"]]
            assert (weights_of(out / "best") is None) == (result["best_step"] is None)
            if best:
                self.reported[weights_of(out / "best")] = best[-1]["val_loss"]
        if "interrupted at step" in self.messages and "interrupted at step 0" not in self.messages:
            assert weights_of(out)
        return result

    def export(self, out):
        models = [self.base, *(f for f in self.folders + [f / "best" for f in self.folders] if weights_of(f))]
        source = self.random.choice(models)
        loss = self.score(source)
        result = self.execute(["export", *self.source(source)], out)
        if result:
            self.reported[weights_of(out)] = loss
        return result

    def learn_tokenizer(self, out):
        size = self.random.choice([260, 275])
        return self.execute(["tokenizer", "train", "--data", self.data, "--vocab-size", size], out)

    def validations(self, folder):
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().split("\n")[:-1])
        return [line for line in lines if "val_loss" in line and "final" not in line]

    def act(self):
        action = self.random.choice([self.train] * 5 + [self.export, self.learn_tokenizer])
        out = self.random.choice(
            [*self.folders * 6, self.base, self.base if action == self.export else self.data]
        )
        if out in self.folders and self.random.random() < (0.8 if out in self.stuck else 0.15):
            shutil.rmtree(out, ignore_errors=True)
        before = {folder: weights_of(folder) for folder in self.folders}
        action(out)

        assert files_of(self.inputs) == self.original
        for folder in self.folders:
            may_change = folder == out and (
                action == self.train and "training" in self.messages or not before[folder]
            )
            was_killed_early = folder == out and action == self.train and "resuming" not in self.messages
            assert (
                may_change
                or weights_of(folder) == before[folder]
                or (was_killed_early and self.is_untrained(folder))
            )
            if weights_of(folder):
                # A model that an early end has saved has no reported loss, but keeps the one that it has now.
                loss = self.score(folder)
                assert loss == pytest.approx(self.reported.setdefault(weights_of(folder), loss), abs=1e-4)
            if weights := weights_of(folder / "best"):
                loss = pytest.approx(self.score(folder / "best"), abs=1e-4)
                assert loss in [line["val_loss"] for line in self.validations(folder)]
                assert loss == self.reported.get(weights, loss)

    def is_untrained(self, folder):
        """The model of a run of no steps is removed when a real run begins."""
        path = folder / "metrics.jsonl"
        return path.exists() and '"loss"' not in path.read_text()


@pytest.mark.parametrize("seed", range(int(os.environ.get("ANEGRAD_SEQUENCES", "3"))))
def test_every_model_scores_what_was_reported_and_no_input_changes(anegrad, tmp_path, disk, seed):
    world = World(anegrad, tmp_path, disk, seed)
    for _ in range(60):
        world.act()
    print(world.outcomes)
    assert world.outcomes["train", 0] >= 3 and world.outcomes["train", 1] >= 3
