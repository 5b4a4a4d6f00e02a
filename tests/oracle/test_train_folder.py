"""A run's folder can be trusted: it holds no stale file, loses no model and overwrites no input."""

import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys

import pytest
from surroundings import files_of, limited, save_chat_tokenizer
from training import Job, prose, wait_until

# All of the schedule is warm-up, so the weights at a step do not depend on where the run ends.
ENDLESS = {"steps": 10**6, "warmup": 10**7, "lr": 100}


@pytest.fixture
def job(anegrad, tmp_path):
    return Job(anegrad, tmp_path)


def learn_tokenizer(job, out, vocab_size=280):
    job.anegrad("tokenizer", "train", "--data", job.data, "--vocab-size", vocab_size, "--out", out)
    return out


def held_out_loss(job, *model):
    words = (
        "--data",
        job.data,
        "--seq",
        job.flags["seq"],
        "--val-fraction",
        job.flags.get("val_fraction", 0.1),
    )
    return job.anegrad.json("eval", "--model", *model, *words)["loss"]


def stop(job, number, when, **changes):
    """Sends a signal once `when` holds. Returns the exit status and the messages."""
    with job.start(**changes) as process:
        try:
            wait_until(when, process)
        finally:
            process.send_signal(number)
        messages = process.communicate()[1]
    return process.returncode, messages


# ---- Stale files ----


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "report.html", "best/notes.txt"])
def test_somebody_elses_files_are_refused_and_left_alone(job, name):
    job.write_config(vocab_size=280)
    (job.out / name).parent.mkdir(parents=True)
    shutil.copy(learn_tokenizer(job, job.folder / "learnt") / "tokenizer.json", job.out / name)
    before = files_of(job.out)
    assert name.split("/")[0] in job.fails()
    assert files_of(job.out) == before


def test_a_file_that_arrives_later_does_not_change_the_model(job):
    job.write_config(vocab_size=280)
    job.run(steps=20)
    shutil.copy(learn_tokenizer(job, job.folder / "learnt") / "tokenizer.json", job.out)
    assert job.run(resume=True)["val_loss"] == pytest.approx(held_out_loss(job, job.out), rel=1e-3)


def test_the_tokenizer_may_lie_in_the_runs_folder(job):
    job.write_config(vocab_size=280)
    before = files_of(learn_tokenizer(job, job.out))
    job.run(steps=0, tokenizer=job.out)
    result = job.run(tokenizer=job.out, resume=True)
    assert result["val_loss"] == pytest.approx(held_out_loss(job, job.out), rel=1e-3)
    assert before.items() <= files_of(job.out).items()


@pytest.mark.parametrize("steps", [40, 110])
def test_a_run_that_starts_at_step_0_inherits_nothing(job, steps):
    job.write_config(vocab_size=280)
    learnt = learn_tokenizer(job, job.folder / "learnt")
    stop(job, signal.SIGKILL, lambda: len(job.metrics()) > 101, tokenizer=learnt, **ENDLESS)
    assert (job.out / "best/tokenizer.json").exists() and not job.saved_steps()
    job.flags |= {"steps": steps, "val_fraction": 0.04}
    result = job.run(resume=True)
    assert (job.out / "best").exists() == (steps > 100) == (result["best_step"] is not None)
    assert (job.out / "best.stale/model.safetensors").exists() == (steps <= 100)
    if steps > 100:
        assert held_out_loss(job, job.out / "best") == pytest.approx(result["best_val_loss"], rel=1e-3)


def test_the_best_model_of_steps_that_were_lost_is_not_reported(job):
    job.flags |= {"steps": 210, "save_every": 100, "val_fraction": 0.04}
    job.run()
    job.rewind(100)
    result = job.run(resume=True, steps=101, lr=0)
    (reported,) = (line for line in job.metrics("val_loss")[:-1] if line["step"] == result["best_step"])
    assert held_out_loss(job, job.out / "best") == pytest.approx(reported["val_loss"], rel=1e-3)


# ---- Outputs over inputs ----


@pytest.mark.parametrize(
    "flags",
    [
        {"data": "notes", "out": "notes"},
        {"data": "notes", "out": "link"},
        {"data": "notes", "out": "notes/old"},
        {"data": "text.txt", "val_data": "notes", "out": "notes/../notes"},
        {"config": "project/config.json", "out": "project"},
        {"trace": "text.txt"},
        {"trace": "hard.txt"},
        {"trace": "config.json"},
        {"data": "notes", "trace": "link/old/b.txt"},
        {"data": "notes", "trace": "elsewhere.txt"},
        {"data": "notes", "trace": "notes/trace.json"},
        {"out": "out", "trace": "out/model.safetensors"},
    ],
    ids=str,
)
def test_an_output_over_an_input_is_refused_before_any_work(job, flags):
    home = job.folder
    for name in ("notes/a.txt", "notes/old/b.txt", "elsewhere.txt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(prose(100))
    (home / "notes/c.txt").symlink_to(home / "elsewhere.txt")
    (home / "link").symlink_to("notes")
    os.link(job.data, home / "hard.txt")
    (home / "project").mkdir()
    shutil.copy(job.config, home / "project")
    before = files_of(home)
    message = job.anegrad.fails(*job.words(**flags), cwd=home)
    assert flags.get("trace", flags.get("out")) in message and files_of(home) == before


def test_a_run_does_not_start_from_its_own_best_model(job):
    stop(job, signal.SIGKILL, lambda: len(job.metrics()) > 101, **ENDLESS)
    before = files_of(job.out)
    assert "would replace the input" in job.fails(config=None, model=job.out / "best", resume=True)
    assert files_of(job.out) == before


def test_the_other_commands_make_the_same_check(job):
    notes = job.folder / "notes"
    notes.mkdir()
    shutil.copy(job.data, notes)
    stop(job, signal.SIGKILL, job.metrics, **ENDLESS)
    model = job.run(steps=0, out=job.folder / "model")["out"]
    os.mkfifo(job.folder / "pipe")
    before = files_of(job.folder)
    for words, reason in [
        (("tokenizer", "train", "--data", notes, "--out", notes), "also the input"),
        (("tokenizer", "train", "--data", notes, "--out", job.out), "holds a training run"),
        (("export", "--model", model, "--out", job.out), "holds a training run"),
        (("export", "--model", model, "--out", job.out / "best"), "keeps its best model"),
        (("data", "--data", notes, "--out", job.folder / "pipe"), "a pipe or a device"),
        (job.words(out=job.folder / "new", trace=job.folder / "pipe"), "a pipe or a device"),
        (("data", "--data", notes, "--out", notes / "text.txt"), "would replace the input"),
        (
            ("data", "--data", notes, "--model", model, "--out", f"{model}/config.json"),
            "would replace the input",
        ),
    ]:
        done = job.anegrad(*words, status=None)
        assert done.returncode != 0 and reason in done.stderr and files_of(job.folder) == before
    for _ in range(2):  # a token file among text is not read, so it may be written again
        job.anegrad("data", "--data", notes, "--out", notes / "all.tokens")


# ---- Interrupts ----


def test_the_model_is_saved_before_the_final_validation_which_a_signal_ends(job):
    job.write_config(hidden_size=256, intermediate_size=1024)
    job.data.write_text(prose(3000))
    flags = {"steps": 2, "keep": 0, "val_fraction": 0.99, "val_windows": 0}
    status, messages = stop(job, signal.SIGINT, (job.out / "config.json").exists, **flags)
    assert status == 130 and not job.metrics("final") and f"the model of step 2 is in {job.out}" in messages
    assert "To continue" not in messages
    assert job.outcome() == job.unbroken(**(flags | {"val_windows": 1}))


@pytest.mark.parametrize("keep", [0, 3])
def test_an_interrupted_run_leaves_an_adapter_that_chats_and_resumes(job, random_model, keep):
    from safetensors.numpy import load_file

    base = job.folder / "base"
    random_model(base, vocab_size=len(save_chat_tokenizer(base)))
    job.flags |= ENDLESS | {"config": None, "model": base, "lora_rank": 2, "keep": keep}
    assert stop(job, signal.SIGINT, lambda: len(job.metrics()) >= 40)[0] == 130
    (step,) = job.saved_steps()
    saved = load_file(job.checkpoint(step))
    for name, values in load_file(job.out / "adapter_model.safetensors").items():
        assert (values == saved[name.removeprefix("base_model.model.")]).all()
    adapted = ("--model", base, "--adapter", job.out)
    assert job.anegrad("chat", *adapted, "--max-tokens", 5, input="Hello\n", errors="replace").stdout
    job.anegrad("export", *adapted, "--out", job.folder / "merged")
    job.run(resume=True, steps=step + 9)
    assert job.outcome() == job.unbroken(steps=step + 9)


def test_an_interrupts_model_keeps_up_with_later_checkpoints(job):
    job.flags |= ENDLESS | {"resume": True, "save_every": 20, "keep": 1000}
    stop(job, signal.SIGINT, job.metrics)
    first, n_saved = job.outcome()[0], len(job.saved_steps())
    stop(job, signal.SIGKILL, lambda: len(job.saved_steps()) > n_saved + 1)
    assert job.outcome()[0] != first


# ---- The disk and memory ----


@pytest.mark.parametrize("flags", [{"save_every": 50}, {}, {"keep": 0}], ids=str)
def test_a_run_that_is_admitted_finishes_on_any_disk(job, flags):
    job.write_config(hidden_size=64, intermediate_size=256, num_hidden_layers=1)
    job.flags |= flags | {"steps": 110, "batch": 1, "out": "disk/out", "sample_tokens": 0}
    model_kb = 1024 * job.run(dry_run=True)["model_mb"]
    (job.folder / "disk").mkdir()
    fewest = {"save_every": 7, "keep": 2}.get(next(iter(flags), ""), 5)  # a checkpoint is three models
    script = (
        "{train} --json || {{ test -e disk/out || exit 7; exit 1; }}; "
        "test -e disk/out/checkpoints/*110* || exit 0; {train} --json --resume"
    )
    sizes = [
        int(model_kb * (fewest + more)) for more in (-2.5, -1, -0.2, 0.2, 0.4, 0.6, 0.9) if fewest + more > 0
    ]
    outcomes = [job.with_private_tmpfs("disk", size, script) for size in sizes]
    statuses = [done.returncode for done in outcomes]
    assert set(statuses) == {0, 7} and statuses == sorted(statuses, reverse=True), [
        done.stderr for done in outcomes
    ]
    assert "of space left" in outcomes[0].stderr


def test_an_interrupted_run_resumes_on_the_disk_that_admitted_it(job):
    job.write_config(hidden_size=64, intermediate_size=256, num_hidden_layers=1)
    job.flags |= {"steps": 1000, "batch": 1, "save_every": 50, "out": "disk/out", "resume": True}
    (job.folder / "disk").mkdir()
    script = (
        "{train} & until grep -qs '\"step\": 160,' disk/out/metrics.jsonl; do sleep 0.01; done; "
        "kill $!; wait $!; test -e disk/out/model.safetensors && {train}"
    )
    done = job.with_private_tmpfs("disk", int(1024 * job.run(dry_run=True)["disk_mb"]) + 16, script)
    assert done.returncode == 0 and "interrupted at step" in done.stderr, done.stderr


def test_a_limit_on_file_size_is_met_before_any_work(job):
    message = job.anegrad.fails(*job.words(), preexec_fn=limited(resource.RLIMIT_FSIZE, 200_000))
    assert "ulimit -f" in message and not job.out.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_eval_is_refused_if_it_cannot_fit_and_examples_are_planned_by_their_lengths(job):
    job.run(steps=0)
    job.data.write_text(prose(300000))
    words = ("eval", "--model", job.out, "--data", job.data, "--seq", 1 << 20, "--batch", 64, "--threads", 1)
    message = job.anegrad.fails(*words, preexec_fn=limited(resource.RLIMIT_AS, 3 << 30))
    assert re.search(r"scoring \d+ x 1048576 tokens at once needs .* memory.*smaller --batch", message)

    rows = job.folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": "?", "completion": prose(3, i)}) + "\n" for i in range(30)))
    short, long = (job.run(dry_run=True, data=rows, seq=seq)["activation_mb"] for seq in (256, 65536))
    assert long == pytest.approx(short, rel=0.1)


# ---- Files that change under a run ----


def test_a_run_whose_folder_is_replaced_stops_and_spares_the_new_one(job):
    with job.start(steps=30000, keep=0) as old:
        wait_until(job.metrics, old)
        old.send_signal(signal.SIGSTOP)
        shutil.rmtree(job.out)
        job.run(seed=2)
        new = files_of(job.out)
        old.send_signal(signal.SIGCONT)
        messages = old.communicate()[1]
    assert old.returncode == 1 and "deleted, moved or replaced" in messages and "To continue" not in messages
    assert files_of(job.out) == new


def test_a_run_survives_having_its_files_tidied_away(job):
    with job.start(save_every=150, **ENDLESS) as process:
        try:
            wait_until(job.saved_steps, process)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            is_saving = any(job.out.rglob("*.partial")) or any(job.out.rglob(".anegrad-sav*"))
            for name in () if is_saving else ("checkpoints", "best"):  # a save that is under way would fail
                shutil.rmtree(job.out / name)
            (job.out / "metrics.jsonl").unlink()
            process.send_signal(signal.SIGCONT)
            wait_until((job.out / "metrics.jsonl").exists, process)
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
    steps = job.saved_steps()[-1]
    assert process.returncode == 130 and job.outcome() == job.unbroken(**(ENDLESS | {"steps": steps}))


@pytest.mark.parametrize("how", ["in place", "cut short"])
@pytest.mark.parametrize("what", ["tokens", "base"])
def test_a_mapped_input_that_changes_is_named_and_nothing_later_is_saved(job, random_model, what, how):
    job.flags |= {"steps": 40000, "save_every": 50, "keep": 1000, "precision": "fp32"}
    if what == "tokens":
        path = job.flags["data"] = job.folder / "tokens.bin"
        path.write_bytes(struct.pack("<20000H", *(i * i % 251 for i in range(20000))))
    else:
        random_model(job.folder / "base")
        job.flags |= {"config": None, "model": job.folder / "base", "lora_rank": 2}
        path = job.folder / "base/model.safetensors"
    original = path.read_bytes()
    with job.start() as process:
        wait_until(job.saved_steps, process)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        n_steps = len(job.metrics())
        with path.open("r+b") as file:
            file.truncate(len(original) // 2)
            file.truncate(len(original) if how == "in place" else 0)
        process.send_signal(signal.SIGCONT)
        messages = process.communicate()[1]
    assert process.returncode == 1 and path.name in messages
    assert job.saved_steps()[-1] <= n_steps and not list(job.out.glob("*.safetensors"))
    path.write_bytes(original)
    job.run(resume=True, steps=n_steps + 1)


# ---- Causes ----


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(job):
    job.run(save_every=20)
    job.checkpoint(40).chmod(0)
    unprivileged = ["unshare", "--user"] if os.geteuid() == 0 else []
    if unprivileged and (not shutil.which("unshare") or subprocess.call([*unprivileged, "true"])):
        pytest.skip("root can read any file, and cannot give that up here")
    command = [*unprivileged, job.anegrad.path, *job.words(resume=True)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and re.search(job.checkpoint(40).name + ".*Permission denied", done.stderr)
    assert "damaged" not in done.stderr and job.saved_steps() == [20, 40]


def test_the_warm_up_fits_a_time_budget(job):
    job.flags |= {"steps": 60, "time": "1h", "warmup": None}  # --steps ends it, so the clock does not matter
    assert "warm-up" not in job.notices()
    rates = [line["lr"] for line in job.metrics()]
    assert rates.index(max(rates)) == 5 and max(rates) == pytest.approx(1e-3) and rates[-1] < 1.1e-4


@pytest.mark.parametrize(
    "flags", [{"warmup": None}, {"warmup": 10**6, "steps": None, "time": "0.2s"}], ids=str
)
def test_a_run_that_never_leaves_its_warm_up_is_told(job, flags):
    assert job.notices(**flags).count("learning rate is still rising at the end: try --warmup") == 1
    assert "warm-up" not in job.notices(out=job.folder / "sound")


def test_bytes_in_a_large_vocabulary_get_a_notice_and_token_files_do_not(job):
    job.write_config(vocab_size=32000)
    assert "uses 256 of the model's 32000 token ids" in job.notices(dry_run=True)
    tokens = job.folder / "tokens.bin"
    tokens.write_bytes(struct.pack("<2000H", *range(0, 32000, 16)))
    assert "token ids" not in job.notices(dry_run=True, data=tokens)


# ---- Small things ----


def test_the_metrics_stay_json_with_closed_streams(job):
    def close_streams():
        for descriptor in (1, 2):
            os.close(descriptor)

    subprocess.run([job.anegrad.path, *job.words()], preexec_fn=close_streams, check=False)
    assert len(job.metrics()) == 40 and (job.out / ".anegrad-run").read_bytes() == b""


def test_each_final_loss_is_labelled(job):
    done = job.anegrad(*job.words(steps=110))
    sample, final = job.metrics("val_loss")[-2:]
    assert f"held-out sample {sample['val_loss']:.4f}" in done.stderr.splitlines()[-1]
    assert f"held-out loss {final['val_loss']:.4f} over {final['val_tokens']:,} tokens" in done.stdout
    assert f"training loss {job.metrics()[-1]['loss']:.4f} in the last step" in done.stdout


def test_control_codes_in_the_folders_name_do_not_reach_the_terminal(job):
    job.out = job.flags["out"] = job.folder / "a\x1b]0;'title\x07"
    job.flags |= ENDLESS
    messages = stop(job, signal.SIGINT, job.metrics)[1]
    steps = job.saved_steps()[0] + 1
    command = messages.split("To continue:")[1].replace(f"--steps {10**6}", f"--steps {steps} --json")
    assert "\x1b" not in messages
    assert json.loads(subprocess.check_output(["bash", "-c", command]))["out"] == str(job.out)
    assert b"\x1b]" not in job.anegrad.on_terminal(*job.words(resume=True, steps=steps))
