"""What `anegrad train` takes, prints and leaves behind."""

import json
import math
import os
import pty
import re
import resource
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from training import Job, prose, wait_until, write_invented_language


@pytest.fixture
def job(anegrad, tmp_path):
    return Job(anegrad, tmp_path)


def held_out_loss_in_transformers(folder, text, seq):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor(list(text))
    whole = (len(tokens) - 1) // seq * seq
    batches = [*tokens.unfold(0, seq + 1, seq).split(64), tokens[None, whole:]]
    total = 0.0
    with torch.no_grad():
        for windows in (batch for batch in batches if batch.shape[1] > 1):
            logits = model(windows[:, :-1]).logits.flatten(0, 1)
            total += torch.nn.functional.cross_entropy(
                logits, windows[:, 1:].flatten(), reduction="sum"
            ).item()
    return total / (len(tokens) - 1)


def test_the_tiny_model_learns_a_language_and_transformers_agrees(anegrad, root, tmp_path):
    """With this recipe PyTorch reaches 0.347 and 0.350, by two seeds. The bound is 9% above that."""
    data, out = tmp_path / "language.txt", tmp_path / "out"
    entropy = write_invented_language(data)
    shape = ["--config", root / "examples/configs/tiny.json", "--seq", 64, "--batch", 12]
    result = anegrad.json("train", *shape, "--data", data, "--steps", 600, "--out", out)
    assert result["steps"] == 600 and entropy < result["val_loss"] < 0.38

    text = data.read_bytes()
    assert result["val_tokens"] == len(text) - len(text) * 9 // 10 - 1
    (tmp_path / "end.txt").write_bytes(text[-20000:])
    ours = anegrad.json(
        "eval", "--model", out, "--data", tmp_path / "end.txt", "--seq", 64, "--precision", "fp32"
    )
    assert ours["loss"] == pytest.approx(held_out_loss_in_transformers(out, text[-20000:], 64), abs=1e-4)


def test_the_result_has_the_promised_figures(job):
    result = job.run(precision="fp32", accum=2)
    text, steps = job.data.read_bytes(), job.metrics()
    expected = held_out_loss_in_transformers(job.out, text[len(text) * 9 // 10 :], 16)
    assert result["val_loss"] == pytest.approx(expected, abs=1e-4)
    assert (result["steps"], result["loss"]) == (40, steps[-1]["loss"])
    assert (result["device"], result["precision"]) == ("cpu", "fp32") and result["isa"]
    times = sorted(line["ms"] for line in steps)
    assert result["ms_per_step"] == pytest.approx((times[19] + times[20]) / 2, abs=0.002)
    assert result["tokens_per_s"] == pytest.approx(64 / result["ms_per_step"] * 1e3, rel=0.02)
    assert [steps[i]["lr"] for i in (0, 9, 25)] == pytest.approx([1e-4, 1e-3, 5.5e-4])


def test_a_zero_is_a_real_zero(job):
    initial = job.run(steps=0, out=job.folder / "initial", val_fraction=0)
    assert [initial[key] for key in ("steps", "loss", "val_loss", "ms_per_step")] == [0, None, None, None]
    job.run(steps=3, lr=0, keep=0)
    assert job.outcome()[0] == job.outcome(job.folder / "initial")[0] and not job.saved_steps()
    job.run(steps=1, warmup=0, out=job.folder / "initial", resume=True)
    assert job.metrics(out=job.folder / "initial")[0]["lr"] == pytest.approx(1e-3)


def test_each_run_gets_a_new_folder_and_its_own_files_are_not_data(job):
    notes = job.folder / "notes"
    notes.mkdir()
    job.data.rename(notes / "text.txt")
    job.flags |= {"out": None, "data": "."}
    runs = [job.words(steps=5), job.words(steps=5), job.words(steps=9, resume=True)]
    assert [job.anegrad.json(*words, cwd=notes)["out"] for words in runs] == [
        "runs/001",
        "runs/002",
        "runs/002",
    ]


def test_bad_data_is_named_and_leaves_no_folder(job):
    assert re.search("absent.txt.*No such file", job.fails(data=job.folder / "absent.txt"))
    job.data.write_bytes(b"")
    assert "text.txt" in job.fails()
    job.data.write_bytes(b"x" * 32)
    message = job.fails(seq=32, val_fraction=0)
    assert "33" in message and "32" in message
    job.data.write_bytes(b"caf\xe9 " * 99)
    assert "UTF-8" in job.fails()
    rows = job.folder / "rows.jsonl"
    rows.write_text('{"text": "fine"}\n{"text": "cut sh\n')
    assert "rows.jsonl:2" in job.fails(data=rows)
    assert not job.out.exists()
    job.data.write_bytes(b"x" * 33)
    assert math.isfinite(job.run(seq=32, val_fraction=0)["loss"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"stesp": 3}, "--steps"),
        ({"config": None}, "--config"),
        ({"data": None}, "--data"),
        ({"time": 8}, "--time"),
        ({"time": "8hours"}, "--time"),
        ({"lr": -1}, "--lr"),
        ({"beta2": 1}, "--beta2"),
        ({"val_fraction": 1}, "--val-fraction"),
        ({"lora_alpha": 4}, "--lora-rank"),
        ({"lora_rank": 2, "lora_targets": "x_proj"}, "x_proj"),
    ],
    ids=str,
)
def test_wrong_usage_is_status_2(job, flags, words):
    assert words in job.fails(status=2, **flags)


def test_a_learnt_tokenizer_travels_with_the_model(job):
    learnt = job.folder / "tokenizer"
    job.anegrad("tokenizer", "train", "--data", job.data, "--vocab-size", 280, "--out", learnt)
    assert "vocab_size is 256" in job.fails(tokenizer=learnt)
    job.write_config(vocab_size=280)
    job.run(tokenizer=learnt)
    ids = job.anegrad.json("tokenize", "--model", job.out, "--data", job.data)["ids"]
    assert len(ids) < len(job.data.read_bytes()) * 0.7 and max(ids) >= 256
    assert "tokenizer has changed" in job.fails(resume=True)


def test_the_best_model_outlives_overfitting(job):
    # The held-out part is in capitals, which the model grows ever surer that it will not see.
    job.data.write_text(prose(12) + prose(8).upper())
    result = job.run(steps=600, lr=0.001, val_fraction=0.4, batch=4)
    best = min(
        (line for line in job.metrics("val_loss") if "final" not in line), key=lambda line: line["val_loss"]
    )
    assert result["best_step"] == best["step"] < 600
    scored = job.run(config=None, model=job.out / "best", steps=0, val_fraction=0.4, out=job.folder / "again")
    assert scored["val_loss"] == pytest.approx(best["val_loss"], rel=1e-3)


def test_a_time_budget_covers_all_of_a_runs_processes(job):
    job.flags |= {"steps": None, "time": "2s", "val_fraction": 0}
    with job.start() as process:
        wait_until(lambda: any(line["seconds"] > 0.7 for line in job.metrics()[-1:]), process)
        process.terminate()
    assert process.returncode == 130
    result, steps = job.run(resume=True), job.metrics()
    seconds = [line["seconds"] for line in steps]
    assert seconds == sorted(seconds) and seconds[-2] < 2 and len(steps) == result["steps"]
    assert min(line["lr"] for line in steps[10:]) < 1.5e-4
    assert job.run(resume=True)["steps"] == result["steps"]


def test_the_trace_has_both_lanes(job):
    job.run(steps=2, dw="cblas", trace=job.folder / "trace.json")
    trace = json.loads((job.folder / "trace.json").read_text())
    tasks = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert len({task["tid"] for task in tasks}) >= 2 and any("kFwdAttn" in task["name"] for task in tasks)
    assert "cannot write" in job.fails(out=job.folder / "other", trace=job.folder / "absent/trace.json")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_5000_steps(job):
    def resident_kibibytes_at(step):
        wait_until(lambda: max(job.saved_steps(), default=0) >= step, process)
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    with job.start(steps=20000, batch=1, save_every=250) as process:
        try:
            early, late = resident_kibibytes_at(500), resident_kibibytes_at(5500)
        finally:
            process.kill()
    assert late - early < 256


@pytest.mark.parametrize(
    "flags",
    [
        {"seq": 512},
        {"seq": 256, "batch": 8, "recompute": True},
        {"precision": "fp32"},
        {"lora_rank": 8},
        {"precision": "fp32", "lean": True},
        {"precision": "fp16", "lean": True},
        {"precision": "fp16", "recompute": True},
        {"precision": "fp16", "weights": "baked"},
    ],
    ids=str,
)
def test_the_dry_run_foresees_memory_and_disk(job, root, flags):
    job.flags |= {
        "config": root / "examples/configs/layer768.json",
        "steps": 2,
        "seq": 128,
        "batch": 1,
    } | flags
    plan = job.run(dry_run=True)
    assert plan["fits"] and not job.out.exists()
    assert plan["peak_rss_mb"] == pytest.approx(job.run()["peak_rss_mb"], rel=0.05)
    assert plan["peak_rss_mb"] == pytest.approx(job.run(resume=True, steps=3)["peak_rss_mb"], rel=0.05)
    assert plan["checkpoint_mb"] == pytest.approx(job.checkpoint(2).stat().st_size / 2**20, rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("flags", "limit_mb"), [({}, 12_000), ({"lean": True}, 6_100), ({"lora_rank": 16}, 3_000)]
)
def test_qwen3_fits_a_laptop(job, root, precision, flags, limit_mb):
    job.flags |= {"config": root / "examples/configs/qwen3-0.6b.json", "seq": 256, "batch": 1} | flags
    assert job.run(dry_run=True, precision=precision)["peak_rss_mb"] < limit_mb


def test_the_dry_run_counts_validation_between_steps(job):
    job.write_config(num_hidden_layers=1)
    job.data.write_text(prose(4000))
    job.flags |= {"steps": 101, "batch": 256}
    assert job.run(dry_run=True)["peak_rss_mb"] == pytest.approx(job.run()["peak_rss_mb"], rel=0.05)


def test_a_run_that_cannot_fit_is_refused(job):
    job.write_config(hidden_size=32768, intermediate_size=131072, num_hidden_layers=200, head_dim=128)
    assert not job.run(dry_run=True)["fits"]
    assert re.search(r"needs about [\d.]+ TB of memory", job.fails()) and not job.out.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_a_limit_on_the_process_counts_and_a_remedy_is_named(job):
    cap = (4 << 30,) * 2
    words = job.words(seq=1024, batch=4000)
    message = job.anegrad.fails(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap))
    assert "smaller --batch" in message


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_lean_is_suggested_where_it_would_fit(job, root):
    def refusal(gibibytes, **flags):
        cap = (gibibytes << 30,) * 2
        words = job.words(config=root / "examples/configs/qwen3-0.6b.json", batch=1, **flags)
        return job.anegrad.fails(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap))

    assert refusal(7).endswith("it would fit with --lean\n")
    assert "it would fit with --lean and --recompute" in refusal(7, seq=1024, precision="fp32")
    assert "--lean" not in refusal(4)


@pytest.mark.parametrize(
    ("line", "file"), [("0::", "memory.max"), (":memory:", "memory/memory.limit_in_bytes")], ids=["v2", "v1"]
)
def test_a_control_groups_limit_counts(job, line, file):
    if sys.platform != "linux" or line not in Path("/proc/self/cgroup").read_text():
        pytest.skip("the process is in no such control group")
    script = f"mkdir /sys/fs/cgroup/memory; echo {100 << 20} >/sys/fs/cgroup/{file}; {{train}}"
    done = job.with_private_tmpfs("/sys/fs/cgroup", 64, script, seq=1024, batch=200)
    assert done.returncode == 1 and "can have only 100 MB" in done.stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_text_stays_text(job):
    prompt = "</pre><script>x</script> &amp; 'é\""
    job.out = job.folder / "<img src=x>"
    job.flags |= {"out": job.out, "steps": 250, "save_every": 150, "sample_prompt": prompt}
    job.run()
    job.rewind(150)
    job.run(resume=True)
    page = Page(job.out / "report.html")
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 2 and page.tags.count("circle") == 3
    samples = job.metrics("sample")
    assert [(line["step"], line["prompt"]) for line in samples] == [
        (step, prompt) for step in (100, 200, 250)
    ]
    assert all(words in page.text for words in ("finished", "kFwdAttn", "adamw", prompt, job.out.name))


def test_a_terminal_gets_a_live_curve_and_a_pipe_plain_lines(job):
    plain = job.notices(out=job.folder / "piped")
    assert re.search(r"^step 40/40  loss [\d.]+  [\d,]+ tokens/s  0s left$", plain, re.MULTILINE)
    assert "\x1b" not in plain and "\r" not in plain

    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"}
    shown = b""
    with subprocess.Popen([job.anegrad.path, *job.words()], stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            while piece := os.read(screen, 65536):
                shown += piece
        except OSError:  # how Linux says that the other end has closed
            pass
    os.close(screen)
    last_picture = shown.decode().split("\x1b[J")[-1]
    assert process.returncode == 0 and "step 40 of 40" in last_picture
    assert len(re.findall("[\u2801-\u28ff]", last_picture)) > 40


def test_lora_lowers_a_real_models_held_out_loss(job, smollm2):
    pairs = [
        (thing, place) for thing in ("fox", "bell", "kettle", "map") for place in ("mill", "loft", "boat")
    ]
    chats = [
        [
            {"role": "user", "content": f"I left the {thing} in the {place}. Where is it?"},
            {"role": "assistant", "content": f"Arr, yer {thing} be stowed in the {place}, matey!"},
        ]
        for thing, place in pairs
    ]
    data = job.folder / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    job.flags |= {"config": None, "model": smollm2, "data": data, "seq": 64, "batch": 1, "threads": None}
    job.flags |= {"val_fraction": 0.25, "lora_rank": 8, "lr": 1e-3, "warmup": 2}
    before = job.run(steps=0, out=job.folder / "before")["val_loss"]
    assert job.run(steps=12)["val_loss"] < before / 2
    assert json.loads((job.out / "adapter_config.json").read_text())["r"] == 8
