"""`anegrad train` loses nothing: to signals, crashes, damage, full disks or divergence."""

import json
import random
import resource
import shlex
import shutil
import signal
import struct
import time

import pytest
from training import Job, prose, wait_until


@pytest.fixture
def job(anegrad, tmp_path):
    return Job(anegrad, tmp_path)


@pytest.mark.parametrize(
    "flags",
    [{"precision": name, "lean": lean} for name in ("fp32", "bf16", "fp16") for lean in (None, True)]
    + [{"lora_rank": 3}, {"lean": True, "threads": 3}],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(job, flags):
    job.flags |= flags | {"accum": 3, "save_every": 17}
    job.run()
    job.rewind(17)
    assert job.run(resume=True)["steps"] == 40
    assert job.outcome() == job.unbroken()


def test_fifty_kills_change_nothing(job):
    job.flags |= {"steps": 1500, "save_every": 1, "resume": True}
    moments, n_torn = random.Random(0), 0
    for kill in range(50):
        target = max(job.saved_steps(), default=0) + moments.randint(1, 7)
        with job.start() as process:
            if kill % 5:  # the others die while starting or loading
                wait_until(lambda: max(job.saved_steps(), default=0) >= target, process)  # noqa: B023
            if kill % 5 == 1:
                wait_until(lambda: list(job.out.glob("checkpoints/*.partial")), process)
            else:
                time.sleep(moments.uniform(0, 0.003 if kill % 5 else 0.02))
            process.kill()
            assert process.wait() == -signal.SIGKILL, process.stderr.read()
        n_torn += any(job.out.glob("checkpoints/*.partial"))
    job.run(save_every=None)
    assert n_torn > 0
    assert job.outcome() == job.unbroken()
    assert not list(job.out.rglob("*.partial")) and not list(job.out.rglob("*.damaged"))
    assert (job.out / "best/model.safetensors").read_bytes() == (
        job.folder / "unbroken/best/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_saves_and_prints_a_command_that_continues(job, number):
    job.out = job.folder / "it's out"
    # All of the schedule is warm-up, so it is the same wherever the run ends.
    job.flags |= {"out": job.out, "steps": 99999, "warmup": 100000, "lr": 1, "json": True}
    with job.start() as process:
        wait_until(job.metrics, process)
        process.send_signal(number)
        result, messages = process.communicate()
    assert (process.returncode, result) == (130, "")
    assert job.saved_steps() == [len(job.metrics())]
    steps = job.saved_steps()[0] + 23
    command = shlex.split(messages.split("To continue:")[1].replace("--steps 99999", f"--steps {steps}"))
    job.anegrad(*command[1:])
    assert job.outcome() == job.unbroken(steps=steps, json=None)


@pytest.mark.parametrize("step", [7, 8], ids=["on an epoch's boundary", "inside the third epoch"])
def test_examples_keep_their_order_and_an_edit_is_noticed(job, step):
    rows = [{"prompt": f"Question {i}?", "completion": prose(1, i)} for i in range(7)]
    data = job.folder / "examples.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    job.flags |= {"data": data, "seq": 64, "val_fraction": 0, "steps": 14, "save_every": step}
    job.run()
    job.rewind(step)
    job.run(resume=True)
    assert job.outcome() == job.unbroken()
    data.write_text(data.read_text().replace("Question 4", "Question 9"))
    assert "data or its tokenizer has changed: " + str(data) in job.fails(resume=True, steps=20)


def test_changes_are_refused_by_name_or_told(job):
    job.run(steps=10)
    before = job.outcome()
    for flag, value in {"seq": 8, "batch": 3, "accum": 2, "seed": 5, "val_fraction": 0.2}.items():
        assert "--" + flag.replace("_", "-") in job.fails(resume=True, **{flag: value})
    assert "past --steps 5" in job.fails(resume=True, steps=5)
    assert "lora_rank" in job.fails(resume=True, lora_rank=2)
    job.write_config(intermediate_size=40)
    assert "intermediate_size is 48 in the checkpoint but 40 now" in job.fails(resume=True)
    assert job.outcome() == before

    job.write_config()
    moved = job.data.rename(job.folder / "moved.txt")
    notices = job.notices(resume=True, data=moved, batch=1, accum=2, lr=0.002, precision="fp16")
    assert "--lr was the default and is now 0.002" in notices and "resuming from step 10" in notices
    assert [line["step"] for line in job.metrics()] == list(range(1, 41))


def test_a_run_or_a_model_is_never_overwritten(job):
    assert "starts at step 0" in job.notices(resume=True)
    before = job.outcome()
    assert "add --resume" in job.fails(seed=2)
    assert job.run(resume=True)["loss"] == before[1][-1][1]
    shutil.rmtree(job.out / "checkpoints")
    assert "already holds a model" in job.fails(resume=True, seed=2)
    assert "already holds a model" in job.fails(config=None, model=job.out)
    assert job.outcome() == before


def test_metrics_that_were_edited_or_torn_lose_no_step(job):
    job.run(save_every=20)
    job.rewind(20)
    metrics = job.out / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes().replace(b"\n", b"\r\n").split(b'"step": 21')[0])
    job.run(resume=True)
    assert job.outcome() == job.unbroken()


def test_a_second_process_is_locked_out(job):
    with job.start(steps=10**8) as process:
        try:
            wait_until(job.metrics, process)
            assert "locked" in job.fails(resume=True)
        finally:
            process.kill()


def flip_a_bit(contents):
    return contents[:-999] + bytes([contents[-999] ^ 1]) + contents[-998:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda contents: contents[:-1]], ids=["flipped", "cut"])
def test_damage_falls_back_to_the_checkpoint_before(job, damage):
    job.run(save_every=5)
    assert job.saved_steps() == [30, 35, 40]
    job.rewind(35)
    job.checkpoint(35).write_bytes(damage(job.checkpoint(35).read_bytes()))
    notices = job.notices(resume=True)
    assert job.checkpoint(35).name in notices and "resuming from step 30" in notices
    assert job.outcome() == job.unbroken()

    for step in job.saved_steps():
        job.checkpoint(step).write_bytes(damage(job.checkpoint(step).read_bytes()))
    assert "every checkpoint is damaged" in job.fails(resume=True)


def test_a_capped_file_size_is_reported(job):
    job.run(save_every=10, keep=4)
    job.rewind(20)
    cap = (job.checkpoint(20).stat().st_size // 2,) * 2
    message = job.anegrad.fails(
        *job.words(resume=True, save_every=10),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, cap),
    )
    assert "File too large" in message and f"the last checkpoint is {job.checkpoint(20)}" in message
    job.run(resume=True)
    assert job.outcome() == job.unbroken()


def on_a_small_disk(job, kibibytes, script):
    """Runs a script with --out on a tmpfs that only it can see, and copies what it leaves to job.out."""
    (job.folder / "disk").mkdir()
    script += "; status=$?; cp -R disk/out out; exit $status"
    return job.with_private_tmpfs("disk", kibibytes, script, out="disk/out")


def test_a_full_disk_is_reported_and_the_last_save_loads(job):
    fill = "rm disk/out/checkpoints/*40.safetensors; cat /dev/zero >disk/filler 2>/dev/null"
    leave_room = "truncate -s -128K disk/filler"
    script = f"{{train}} --save-every 20; {fill}; {leave_room}; {{train}} --resume --save-every 5"
    done = on_a_small_disk(job, 2048, script)
    assert done.returncode == 1 and "No space left on device" in done.stderr
    assert job.saved_steps() == [20] and not list(job.out.rglob("*.partial"))
    job.run(resume=True)
    assert job.outcome() == job.unbroken()


def test_old_checkpoints_make_way_on_a_tight_disk(job):
    done = on_a_small_disk(job, 1000, "{train} --save-every 5 --keep 9")
    assert done.returncode == 0 and "the disk is nearly full" in done.stderr
    assert job.saved_steps()[-1] == 40 and job.outcome() == job.unbroken()


def test_a_disk_that_is_too_small_is_refused_at_once(job):
    done = on_a_small_disk(job, 200, "{train}")
    assert done.returncode == 1 and "the disk has 200 KB of space left" in done.stderr
    assert not job.out.exists()


@pytest.mark.parametrize("rate", [1, 1e30])
def test_a_raised_learning_rate_stops_the_run_and_spares_the_good_save(job, rate):
    job.flags |= {"steps": 200, "keep": 2}
    job.run(save_every=100, lr=1e-3)
    job.rewind(100)
    good = job.checkpoint(100).read_bytes()
    assert "diverged" in job.fails(resume=True, lr=rate, save_every=1)
    assert job.saved_steps() == [100] and job.checkpoint(100).read_bytes() == good
    assert not (job.out / "model.safetensors").exists()
    job.run(resume=True, lr=1e-3)
    assert job.outcome() == job.unbroken(lr=1e-3)


def test_a_run_that_ends_ruined_does_not_replace_the_model(job):
    job.run(steps=100)
    good = job.outcome()[0]
    assert "diverged" in job.fails(resume=True, steps=103, lr=1000)
    assert job.outcome()[0] == good and job.saved_steps() == [100]


def test_a_step_with_an_infinite_gradient_is_skipped(job):
    from safetensors.numpy import load_file, save_file

    base = job.folder / "base"
    job.write_config(tie_word_embeddings=False)
    job.run(steps=0, out=base)
    weights = load_file(base / "model.safetensors")
    # Every weight is finite. Only "#" has a value in channel 0, whose gain then overflows.
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][ord("#"), 0] = 1
    weights["model.layers.0.input_layernorm.weight"][0] = 3e38
    save_file(weights, base / "model.safetensors")
    job.data.write_text(prose(10) + "#" + prose(30))
    result = job.run(config=None, model=base, lora_rank=2, save_every=1, keep=99)

    (skipped,) = job.metrics("skipped")
    assert result["skipped_steps"] == 1 and skipped["grad_norm"] is None
    assert job.saved_steps() == [step for step in range(1, 41) if step != skipped["step"]]
    assert all(abs(values).max() < 10 for values in load_file(job.checkpoint(40)).values())


@pytest.mark.parametrize(("version", "lean"), [(1, None), (2, True)])
def test_a_checkpoint_of_each_format_version_resumes(job, root, version, lean):
    """A fixture is step 20 of this job, with the losses that its run went on to. Never write one again."""
    fixture = root / f"tests/fixtures/checkpoint-v{version}"
    data = job.folder / "tokens.bin"
    data.write_bytes(struct.pack("<400H", *(i * i % 11 for i in range(400))))
    job.flags |= {"config": fixture / "config.json", "data": data, "seq": 8, "lr": 0.05, "precision": "fp32"}
    job.checkpoint(20).parent.mkdir(parents=True)
    shutil.copy(fixture / job.checkpoint(20).name, job.checkpoint(20))
    assert "resuming from step 20" in job.notices(resume=True, lean=lean)
    losses = [line["loss"] for line in job.metrics()]
    assert losses == pytest.approx(json.loads((fixture / "later-losses.json").read_text()), rel=1e-3)


def test_a_run_may_take_up_lean_and_drop_it(job):
    job.flags |= {"save_every": 10, "keep": 4, "lr": 0.003}
    job.run()
    plain = [line["loss"] for line in job.metrics()]
    job.rewind(10)
    assert "saved without --lean" in job.notices(resume=True, lean=True)
    job.rewind(20)
    assert "saved with --lean" in job.notices(resume=True)
    assert [line["loss"] for line in job.metrics()] == pytest.approx(plain, rel=0.01)
