"""What `anegrad train` and `anegrad eval` read, what they record of it, and how they count it."""

import json
import math
import subprocess

import pytest
from surroundings import save_chat_tokenizer
from training import Job, prose


@pytest.fixture
def job(anegrad, tmp_path):
    return Job(anegrad, tmp_path)


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def facts(first, count, prompt="prompt", completion="completion"):
    return [{prompt: f"Fact {i}?", completion: prose(1 + i % 3, i)} for i in range(first, first + count)]


def use_chat_model(job, random_model, **config):
    """A base model in whose tokenizer the turn's end is not the EOS. Returns it with the tokenizer."""
    base = job.folder / "base"
    tokenizer = save_chat_tokenizer(base)
    model = random_model(base, vocab_size=len(tokenizer), **config)
    job.flags |= {"config": None, "model": base, "seq": 128, "steps": 4, "warmup": 1, "precision": "fp32"}
    job.flags |= {"data": write_rows(job.folder / "rows.jsonl", facts(0, 20))}
    return model, tokenizer


def test_epochs_set_the_steps_and_only_real_tokens_are_counted(job):
    rows = facts(0, 21)
    job.flags |= {"data": write_rows(job.folder / "rows.jsonl", rows), "seq": 1024, "val_fraction": 0}
    job.flags |= {"steps": None, "batch": 1, "accum": 3}
    assert job.run(epochs=2.5, dry_run=True)["steps"] == math.ceil(2.5 * 21 / 3)
    assert "not both" in job.fails(status=2, epochs=1, steps=5)
    result = job.run(epochs=2)
    counted = job.anegrad.json("data", "--data", job.flags["data"], "--seq", 1024)["tokens"]
    seconds = sum(line["ms"] for line in job.metrics()) / 1e3
    assert result["steps"] == 14
    assert result["tokens_per_s"] == pytest.approx(2 * (counted - len(rows)) / seconds, rel=0.01)
    assert job.run(epochs=3, resume=True)["steps"] == 21


def test_each_split_has_its_role_in_train_and_eval(job):
    folder = job.folder / "splits"
    parts = {"train": facts(0, 12), "valid": facts(100, 3), "test": facts(200, 5)}
    paths = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in parts.items()}
    (folder / "README.md").write_text(prose(50))
    job.flags |= {"seq": 128, "steps": 6, "precision": "fp32"}
    result = job.run(data=folder)
    assert "train.jsonl" in result["train_data"] and "valid.jsonl" in result["val_data"]
    named = job.run(data=paths["train"], val_data=paths["valid"], out=job.folder / "named")
    alone = job.run(data=paths["train"], val_fraction=0, out=job.folder / "alone")
    assert job.outcome() == job.outcome(job.folder / "named") == job.outcome(job.folder / "alone")
    assert named["val_loss"] == result["val_loss"] and alone["val_loss"] is None

    def score(*words):
        return job.anegrad.json(
            "eval", "--model", job.out, "--seq", 128, "--precision", "fp32", "--data", *words
        )

    assert score(folder)["loss"] == score(paths["test"])["loss"] and "test.jsonl" in score(folder)["data"]
    assert score(folder, "--split", "validation")["loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    write_rows(paths["valid"], facts(300, 3))
    assert "has changed" in job.fails(data=folder, resume=True, steps=9)


def test_columns_and_standard_input_give_the_same_run(job):
    job.flags |= {"seq": 128, "steps": 6}
    job.run(data=write_rows(job.folder / "rows.jsonl", facts(0, 20)))
    piped = write_rows(job.folder / "other.jsonl", facts(0, 20, "question", "answer")).read_text()
    job.flags |= {"data": "-", "columns": "prompt=question,completion=answer", "out": job.folder / "piped"}
    job.anegrad(*job.words(steps=3), input=piped)
    job.anegrad(*job.words(resume=True), input=piped)
    assert job.outcome(job.folder / "piped") == job.outcome()  # all of both is warm-up


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_prompt_format_is_recorded_and_followed(job, random_model, lora_rank):
    _, tokenizer = use_chat_model(job, random_model)
    job.flags["lora_rank"] = lora_rank
    assert "raw" in job.notices(out=job.folder / "raw")
    result = job.run(prompt_format="chat")
    settings = json.loads((job.out / "generation_config.json").read_text())
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in settings["eos_token_id"]

    tuned = {"adapter": job.out, "model": job.flags["model"]} if lora_rank else {"model": job.out}
    words = [word for name, path in tuned.items() for word in (f"--{name}", path)]
    words += ["--data", job.flags["data"], "--seq", 128, "--val-fraction", 0.1, "--precision", "fp32"]
    assert job.anegrad.json("eval", *words)["loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    assert job.run(**tuned, lora_rank=None, out=job.folder / "further")["prompt_format"] == "chat"
    assert job.run(resume=True, steps=6)["prompt_format"] == "chat"
    assert "--prompt-format was chat and is now raw" in job.fails(resume=True, steps=8, prompt_format="raw")


def test_template_arguments_reach_the_data_and_bind_a_resumed_run(job, random_model):
    use_chat_model(job, random_model)
    template = job.flags["model"] / "chat_template.jinja"
    template.write_text("{{ greeting | default('') }}" + template.read_text())
    job.flags["prompt_format"] = "chat"
    plain, greeted = job.run(dry_run=True), job.run(dry_run=True, template_arg="greeting=Ahoy")
    assert greeted["data_tokens"] > plain["data_tokens"]
    job.run(template_arg="greeting=Ahoy")
    assert "has changed" in job.fails(resume=True, steps=6)


def test_a_turn_end_that_lora_cannot_learn_gets_a_warning_that_names_the_cure(job, random_model):
    model, tokenizer = use_chat_model(job, random_model, tie_word_embeddings=True)
    job.flags |= {"prompt_format": "chat", "lora_rank": 2}
    assert "end its turn" not in job.notices(out=job.folder / "distinct")
    rows = model.get_input_embeddings().weight.data
    rows[100:114] = rows[tokenizer.convert_tokens_to_ids("<|im_end|>")] * 1.01
    model.save_pretrained(job.flags["model"])
    (warning,) = (line for line in job.notices().splitlines() if "end its turn" in line)
    assert "<|im_end|>" in warning and "14 others" in warning
    assert "end its turn" not in job.notices(lora_targets=warning.split()[-1], out=job.folder / "cured")
    assert "end its turn" not in job.notices(lora_rank=None, out=job.folder / "whole")


def test_a_run_of_the_first_release_resumes_on_its_own_tokens(job, root):
    """The fixture is step 6 of this job, by anegrad 0.1.0, which also trained on the test split."""
    fixture = root / "tests/fixtures/run-v1"
    write_rows(job.folder / "splits/train.jsonl", facts(0, 12))
    write_rows(job.folder / "splits/test.jsonl", facts(200, 5))
    job.flags |= {"config": fixture / "config.json", "data": job.folder / "splits", "seq": 128, "steps": 12}
    job.flags |= {"lr": 0.05, "precision": "fp32"}
    job.checkpoint(6).parent.mkdir(parents=True)
    job.checkpoint(6).write_bytes((fixture / job.checkpoint(6).name).read_bytes())
    notices = job.notices(resume=True, save_every=9)
    assert "resuming from step 6" in notices and "new run" in notices
    job.rewind(9)
    assert "new run" in job.notices(resume=True)
    losses = [line["loss"] for line in job.metrics()]
    assert losses == pytest.approx(json.loads((fixture / "later-losses.json").read_text()), rel=1e-3)


def test_train_only_binds_a_resumed_run_and_saves_the_whole_model(job, random_model):
    from safetensors.numpy import load_file

    use_chat_model(job, random_model)
    job.run(train_only="layers.1.mlp,model.norm", lr=0.01)
    before, after = (load_file(folder / "model.safetensors") for folder in (job.flags["model"], job.out))
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {name for name in after if "layers.1.mlp" in name or "model.norm" in name}
    assert "--train-only" in job.fails(resume=True, steps=6, train_only="model.norm")
    assert job.run(resume=True, steps=6, train_only="layers.1.mlp,model.norm")["steps"] == 6
    use_chat_model(job, random_model, seed=1)
    assert "frozen_weights" in job.fails(resume=True, steps=8, train_only="layers.1.mlp,model.norm")


def test_the_c_example_and_the_command_resume_each_other(job, random_model, build, root):
    use_chat_model(job, random_model)
    job.flags |= {
        "lora_rank": 16,
        "seq": 512,
        "batch": 1,
        "accum": 4,
        "warmup": 5,
        "steps": None,
        "epochs": 2,
    }
    job.flags |= {"precision": None, "threads": None, "device": None}

    def example(out):
        command = [build / "train_lora", job.flags["model"], job.flags["data"], out]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    job.run(save_every=4)
    whole = job.outcome()
    job.rewind(4)
    assert example(job.out).startswith("step 5 ") and job.outcome() == whole

    own = job.folder / "own"
    assert "final_val_loss" in example(own) and job.outcome(own) == whole
    assert "finished" in (own / "report.html").read_text()
    notices = job.notices(resume=True, epochs=3, out=own)
    assert "resuming from step 9" in notices and notices.count(" and is now ") == 1
    assert len((root / "examples/train_lora.c").read_text().splitlines()) < 40
