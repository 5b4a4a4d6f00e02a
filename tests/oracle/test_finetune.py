"""`anegrad finetune`: what it chooses, and how it shows whether training helped."""

import json
import re
import resource
import shlex
import sys

import pytest
from surroundings import files_of, save_chat_tokenizer
from test_train_command import Page
from training import Job, prose

HTML = "</pre><script>x</script>\x1b[2J"


@pytest.fixture
def job(anegrad, tmp_path, random_model):
    job = Job(anegrad, tmp_path, "finetune")
    job.tokenizer = save_chat_tokenizer(tmp_path / "base")
    job.model = random_model(tmp_path / "base", vocab_size=len(job.tokenizer))
    job.rows = [{"prompt": f"Fact {i}? {HTML}", "completion": prose(1 + (i == 7) * 15, i)} for i in range(40)]
    job.data = tmp_path / "rows.jsonl"
    job.data.write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    job.flags = {
        "model": tmp_path / "base",
        "data": job.data,
        "out": job.out,
        "precision": "fp32",
        "threads": 1,
    }
    return job


def chosen_flags(notices):
    return shlex.split(re.search(r"steps? with (.*)", notices)[1])


def test_it_is_the_run_that_train_makes_with_the_flags_that_it_prints(job):
    notices = job.notices()
    flags = chosen_flags(notices)
    chosen = dict(zip(flags[::2], flags[1::2], strict=True))
    assert (chosen["--lora-rank"], chosen["--prompt-format"]) == ("16", "chat") and "cut" not in notices
    assert int(chosen["--seq"]) > 256
    job.anegrad("train", *job.words(out=job.folder / "trained")[1:], *flags)
    assert job.outcome() == job.outcome(job.folder / "trained")
    every = int(chosen["--eval-every"])
    assert [line["step"] for line in job.metrics("val_loss")][:3] == [0, every, 2 * every]


def test_each_of_trains_flags_overrides_its_choice(job):
    given = {
        "lora_rank": 3,
        "prompt_format": "raw",
        "seq": 99,
        "batch": 3,
        "accum": 5,
        "epochs": 2,
        "lr": 0.02,
    }
    given |= {"warmup": 4, "eval_every": 7}
    assert chosen_flags(job.notices(dry_run=True, **given)) == job.words(**given)[1 + 2 * len(job.flags) :]
    plan = job.run(dry_run=True, lora_rank=0, steps=9)
    assert plan["trainable_parameters"] == plan["parameters"] and plan["steps"] == 9
    assert "--model" in job.fails(status=2, model=None)


def test_the_loss_and_the_answers_are_shown_before_and_after(job):
    import torch
    from peft import PeftModel

    job.flags |= {"steps": 12, "save_every": 6, "lr": 0.01}
    job.run()
    job.rewind(6)
    result = job.run(resume=True)
    held_out = ("--data", job.data, "--val-fraction", 0.1, "--prompt-format", "chat", "--precision", "fp32")
    before = job.anegrad.json("eval", "--model", job.flags["model"], *held_out)["loss"]
    assert result["val_loss"] < result["initial_val_loss"] == pytest.approx(before, abs=1e-5)
    assert [answer["expected"] for answer in result["answers"]] == [
        row["completion"] for row in job.rows[:-4:-1]
    ]

    answer = result["answers"][0]
    prompt = torch.tensor([job.tokenizer.encode(answer["prompt"], add_special_tokens=False)])
    for when, load in (
        ("before", lambda: job.model),
        ("after", lambda: PeftModel.from_pretrained(job.model, job.out)),
    ):
        ids = load().generate(input_ids=prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert answer[when].startswith(job.tokenizer.decode(ids).rstrip("\ufffd"))

    page = Page(job.out / "report.html")
    assert "script" not in page.tags and answer["expected"] in page.text
    assert page.text.index(f"{before:.4f} before") < page.text.index("Time per kernel")
    shown = job.anegrad(*job.words(resume=True)).stdout
    assert f"{before:.4f} before, {result['val_loss']:.4f} after\n" in shown and "\x1b" not in shown
    card = (job.out / "README.md").read_text()
    assert card.startswith("---\nlibrary_name: peft\n") and f"{result['val_loss']:.4f}" in card
    assert "anegrad chat" in card


def test_a_readme_or_a_finished_adapter_is_not_overwritten(job):
    job.run(steps=2, keep=0)
    before = files_of(job.out)
    assert "already holds a model" in job.fails(steps=3, resume=True) and files_of(job.out) == before
    (job.folder / "project").mkdir()
    (job.folder / "project/README.md").write_text("mine")
    assert "README.md" in job.fails(out=job.folder / "project")


def test_running_text_and_standard_input_are_fitted_too(job):
    result = job.anegrad.json(*job.words(data="-", dry_run=True), input=job.data.read_text())
    assert result["seq"] == job.run(dry_run=True)["seq"]
    result = job.run(data=job.folder / "text.txt", steps=3)
    assert result["answers"] == [] and result["val_loss"] < result["initial_val_loss"]
    assert "anegrad generate" in (job.out / "README.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_it_recomputes_where_memory_is_tight(job, tmp_path, random_model):
    random_model(tmp_path / "base", vocab_size=len(job.tokenizer), num_hidden_layers=8)
    (tmp_path / "prose.txt").write_text(prose(2000))
    words = job.words(dry_run=True, data=tmp_path / "prose.txt", seq=512, batch=128)

    def dry_run(megabytes):
        cap = (int(megabytes) << 20,) * 2
        done = job.anegrad(*words, "--json", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap))
        return json.loads(done.stdout)["peak_rss_mb"], "it takes --recompute" in done.stderr

    roomy, roomy_says = dry_run(1 << 20)
    tight, tight_says = dry_run(1.2 * roomy)
    assert tight_says and not roomy_says and tight < 0.75 * roomy
