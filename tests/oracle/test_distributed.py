"""`mpirun -np N anegrad train`, on loopback. Each rank runs in a folder of its own, as if on its own disk."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file
from training import Job, prose, wait_until

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
for name, value in {
    "oob_tcp_if_include": "lo",
    "pml": "ob1",
    "btl": "self,tcp",
    "btl_tcp_if_include": "lo",
    "mpi_yield_when_idle": "1",
}.items():
    MPIRUN += ["--mca", name, value]


@pytest.fixture(autouse=True)
def needs_open_mpi(build):
    if not (build / "tests/oracle/mpi_probe").exists() or not shutil.which("ompi_info"):
        pytest.skip("built without Open MPI")


class Cluster(Job):
    """Only rank 0 has --out in its folder."""

    def __init__(self, anegrad, folder):
        super().__init__(anegrad, folder)
        self.flags |= {"precision": "fp32", "batch": 4, "out": "out"}
        self.out = folder / "rank0" / "out"
        self.launched = []

    def launch(self, n_ranks, last=None, program=None, timeout="60s", **changes):
        """`last` and `program` are the last rank's own flags and command."""
        command = list(MPIRUN)
        for rank in range(n_ranks):
            home = self.folder / f"rank{rank}"
            home.mkdir(exist_ok=True)
            is_last = rank == n_ranks - 1
            command += [":"] * (rank > 0) + ["-np", "1", "-wdir", home]
            command += ["sh", "-c", 'echo $$ >pid; exec "$@"', "sh", is_last and program or self.anegrad.path]
            command += [*self.words(**(changes | (is_last and last or {}))), "--json"]
        environment = os.environ | {"ANEGRAD_MPI_TIMEOUT": timeout}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.launched.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        return self.launched[-1]

    def together(self, n_ranks, **changes):
        process = self.launch(n_ranks, **changes)
        result, notices = process.communicate(timeout=120)
        assert process.returncode == 0, notices
        assert notices.count("anegrad: training") == 1
        for rank in range(1, n_ranks):
            assert os.listdir(self.folder / f"rank{rank}") == ["pid"]
        return json.loads(result)

    def alone(self, **changes):
        return self.run(**changes, out=self.folder / "alone")

    def signal(self, rank, number):
        os.kill(int((self.folder / f"rank{rank}" / "pid").read_text()), number)


@pytest.fixture
def cluster(anegrad, tmp_path):
    cluster = Cluster(anegrad, tmp_path)
    yield cluster
    for process in cluster.launched:
        process.terminate()
        process.wait(timeout=60)


def failure(process, status=None):
    """Our own lines from a job that must fail and print no result."""
    result, notices = process.communicate(timeout=120)
    assert process.returncode != 0 and status in (None, process.returncode) and result == "", notices
    return [line for line in notices.splitlines() if line.startswith(("anegrad: ", "mpi_probe: "))]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def state(out, step):
    return load_file(out / "checkpoints" / f"step-{step:09}.safetensors")


def assert_same_change(cluster, first, last, bound=1e-2):
    """Compares the weights' change from the lone run's `first` step to each run's `last`."""
    start, alone = (state(cluster.folder / "alone", step) for step in (first, last))
    together = state(cluster.out, last)
    for name in (name for name in alone if not name.startswith("adamw.")):
        assert distance(together[name] - start[name], alone[name] - start[name]) < bound, name


def write_examples(path):
    """Their numbers of targets differ widely, so a mean of the ranks' means would show."""
    rows = [{"prompt": prose(1, i)[:3], "completion": prose(1, -i)[: 1 + i * 5 % 12]} for i in range(90)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("n_ranks", "batch", "accum", "kind"),
    [(2, 4, 1, "text"), (3, 6, 1, "wide"), (2, 5, 3, "examples"), (3, 2, 1, "text"), (3, 4, 1, "lora")],
    ids=["two", "three-with-large-tensors", "uneven", "a-rank-with-no-window", "uneven-lora"],
)
def test_ranks_match_one(cluster, random_model, n_ranks, batch, accum, kind):
    cluster.flags |= {"batch": batch, "accum": accum, "steps": 11, "warmup": 0, "clip": 0}
    cluster.flags |= {
        "save_every": 1,
        "keep": 11,
        "lr": 1e-3,
        "config": None,
        "model": cluster.folder / "base",
    }
    if kind == "wide":  # a matrix of more than one piece
        random_model(cluster.folder / "base", num_hidden_layers=1, intermediate_size=1100, vocab_size=17500)
    else:
        random_model(cluster.folder / "base", "qwen3", tie_word_embeddings=True)
    if kind == "examples":
        cluster.flags["data"] = write_examples(cluster.folder / "examples.jsonl")
    if kind == "lora":
        cluster.flags["lora_rank"] = 3
    alone, together = cluster.alone(), cluster.together(n_ranks)

    # AdamW's first moment after one step is a tenth of the gradient. LoRA's A has none until the second.
    step = 2 if kind == "lora" else 1
    expected, actual = state(cluster.folder / "alone", step), state(cluster.out, step)
    for name in (name for name in expected if name.startswith("adamw.first.")):
        assert distance(actual[name], expected[name]) < 1e-4, name
    assert_same_change(cluster, 1, 11)
    assert together["val_tokens"] == alone["val_tokens"]
    assert together["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert together["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-4)


def test_a_killed_rank_ends_the_job_and_other_numbers_of_ranks_resume(cluster):
    cluster.flags |= {"steps": 100000, "warmup": 100000, "lr": 0.5, "save_every": 5, "resume": True}
    process = cluster.launch(2, keep=100000)
    wait_until(lambda: len(cluster.saved_steps()) > 2, process)
    cluster.signal(1, signal.SIGKILL)
    failure(process)

    # Within the warm-up, the schedule does not depend on --steps. The run passes a validation.
    killed_at = cluster.saved_steps()[-1]
    last = killed_at // 5 * 5 + 110
    assert cluster.together(3, steps=last - 5)["steps"] == last - 5
    cluster.run(steps=last, out=cluster.out)
    cluster.alone(steps=last, keep=100000)
    assert [line["step"] for line in cluster.metrics()] == list(range(1, last + 1))
    assert_same_change(cluster, killed_at // 5 * 5, last)
    assert (cluster.out / "best" / "model.safetensors").exists()


@pytest.mark.parametrize("lean", [None, True])
def test_a_signal_to_any_rank_saves_and_the_resumed_run_is_exact(cluster, lean):
    cluster.flags |= {"steps": 100000, "warmup": 100000, "lr": 0.5, "precision": None, "lean": lean}
    process = cluster.launch(2)
    wait_until(lambda: len(cluster.metrics()) > 3, process)
    cluster.signal(1, signal.SIGTERM)
    assert any("interrupted at step" in line for line in failure(process, 130))
    (step,) = cluster.saved_steps()
    cluster.together(2, steps=step + 10, resume=True)
    cluster.together(2, steps=step + 10, out="unbroken")
    assert cluster.outcome() == cluster.outcome(cluster.out.parent / "unbroken")


@pytest.mark.parametrize("lost", [2, 0])
def test_a_rank_that_falls_silent_is_named(cluster, lost):
    process = cluster.launch(3, timeout="2s", steps=100000)
    wait_until(lambda: len(cluster.metrics()) > 3, process)
    cluster.signal(lost, signal.SIGSTOP)
    assert any(f"rank {lost} is lost" in line for line in failure(process))
    if lost:
        assert cluster.saved_steps() == [len(cluster.metrics())]


def test_a_device_that_fails_on_one_rank_is_named_and_rank_0_saves(cluster, build):
    stand_in = build / "tests/anegrad-stand-in"
    if not stand_in.exists():
        pytest.skip("built without the stand-in")
    failing = cluster.folder / "failing"
    failing.write_text(f'#!/bin/sh\nANEGRAD_STANDIN=fail_from=200 exec "{stand_in}" "$@"\n')
    failing.chmod(0o755)
    process = cluster.launch(2, precision="fp16", program=failing, last={"device": "ane"})
    assert any("rank 1: " in line and "stand-in" in line for line in failure(process, 1))
    assert 0 < cluster.saved_steps()[-1] == len(cluster.metrics()) < 40


def test_a_save_that_fails_ends_every_rank(cluster):
    (cluster.out / "checkpoints" / (cluster.checkpoint(10).name + ".partial") / "in the way").mkdir(
        parents=True
    )
    assert any("step-000000010" in line for line in failure(cluster.launch(2, save_every=5), 1))
    assert cluster.saved_steps() == [5]


def test_the_clock_of_rank_0_ends_a_timed_run(cluster):
    assert cluster.together(2, steps=None, time="1s", sample_tokens=0)["steps"] == len(cluster.metrics())


@pytest.mark.parametrize("what", ["config", "data", "flag", "version", "missing file", "used folder"])
def test_a_bad_start_is_one_line_that_names_the_rank(cluster, what):
    other = cluster.folder / "other"
    if what == "config":
        other.write_text(cluster.config.read_text().replace("48", "50"))
        process, words = cluster.launch(3, last={"config": other}), "rank 2: intermediate_size is 50, but 48"
    elif what == "data":
        other.write_text(cluster.data.read_text().replace("fox", "cat", 1))
        process, words = cluster.launch(2, last={"data": other}), "rank 1: the data is"
    elif what == "flag":
        process, words = cluster.launch(2, last={"seed": 7}), "rank 1: --seed is 7, but 1 on rank 0"
    elif what == "version":
        version = cluster.anegrad("--version").stdout.split()[1].encode() + b"\0"
        program = cluster.anegrad.path.read_bytes()
        if version not in program or b"libanegrad.so" in program or os.uname().sysname != "Linux":
            pytest.skip("the version can be changed only in an unsigned, static build")
        other.write_bytes(program.replace(version, b"9" + version[1:]))
        other.chmod(0o755)
        process, words = cluster.launch(2, program=other), "rank 1: anegrad's version is 9"
    elif what == "missing file":
        process, words = cluster.launch(2, last={"data": other}), f"rank 1: {other}"
    else:
        cluster.run(out=cluster.out, steps=1)
        process, words = cluster.launch(2), "out already holds a run"
    (line,) = failure(process, 1)
    assert words in line


def test_a_build_without_mpi_refuses(cluster, build):
    command = [*MPIRUN, "-np", "2", build / "tests/oracle/anegrad_without_mpi", *cluster.words()]
    done = subprocess.run(
        command, cwd=cluster.folder, capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 1 and "one of 2 MPI ranks, but built without MPI" in done.stderr
    assert not (cluster.folder / "out").exists()


def probe(build, n_ranks, task):
    command = [*MPIRUN, "-np", str(n_ranks), build / "tests/oracle/mpi_probe", task]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_sums_go_on_while_the_caller_makes_no_call(build):
    done = probe(build, 3, "unattended")
    assert done.returncode == 0, done.stderr


def test_a_busy_rank_is_waited_for_and_one_that_has_left_is_not(build):
    done = probe(build, 2, "leave")
    assert done.returncode == 1 and "rank 1 has left the job" in done.stderr
