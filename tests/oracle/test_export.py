"""What an export leaves in its folder, and which tokenizer, stop ids and warnings go with it."""

import json
import signal
import subprocess

import pytest
import torch
from peft import LoraConfig, get_peft_model
from surroundings import CHATML, files_of, save_chat_tokenizer, wait_until
from transformers import AutoModelForCausalLM, AutoTokenizer

EXACT = ("--device", "cpu", "--precision", "fp32")
OTHER_TEMPLATE = "Rules apply. " + CHATML


@pytest.fixture(scope="module")
def base(tmp_path_factory, random_model):
    """A base model: it has a chat template, but stops only at the end of a text."""
    folder = tmp_path_factory.mktemp("base")
    tokenizer = save_chat_tokenizer(folder, "{# the base's #}" + CHATML)
    random_model(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    return folder


@pytest.fixture(scope="module")
def tune(anegrad, base, tmp_path_factory):
    """Trains on one short chat, until the model knows it."""
    chats = tmp_path_factory.mktemp("data") / "chats.jsonl"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "bo ka"}]
    chats.write_text((json.dumps({"messages": turns}) + "\n") * 4)

    def run(out, *flags):
        recipe = [
            "--seq",
            48,
            "--steps",
            40,
            "--warmup",
            0,
            "--lr",
            0.01,
            "--val-fraction",
            0,
            "--threads",
            1,
        ]
        anegrad("train", "--model", base, "--data", chats, "--out", out, *recipe, *flags, *EXACT)
        return out

    return run


@pytest.fixture(scope="module")
def adapter(tune, tmp_path_factory):
    """It was trained with a template of its own."""
    folder = tmp_path_factory.mktemp("adapter")
    save_chat_tokenizer(folder / "tokenizer", OTHER_TEMPLATE)
    return tune(folder / "run", "--lora-rank", 8, "--tokenizer", folder / "tokenizer")


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer.json", "generation_config.json", "config.json"]
)
def test_a_folder_with_another_models_file_is_refused(anegrad, tmp_path, random_model, name):
    random_model(tmp_path / "bytes")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    assert f"out/{name} is there already" in anegrad.fails(
        "export", "--model", tmp_path / "bytes", "--out", tmp_path / "out"
    )
    assert files_of(tmp_path / "out") == {name: b"{}"}


def test_other_files_stay_and_nothing_else_is_added(anegrad, base, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    anegrad("export", "--model", base, "--out", tmp_path)
    assert set(files_of(tmp_path)) == {*files_of(base), "notes.txt"}


def test_a_folder_named_like_a_gguf_file_gets_a_hint(anegrad, base, tmp_path):
    flags = ["export", "--model", base, "--out"]
    assert "--format gguf" in anegrad(*flags, tmp_path / "a.gguf").stderr
    assert (tmp_path / "a.gguf/config.json").is_file()
    assert "--format gguf" not in anegrad(*flags, tmp_path / "b.gguf", "--format", "transformers").stderr
    assert "--format gguf" not in anegrad(*flags, tmp_path / "c").stderr


def test_an_input_is_refused_as_the_output_through_a_link(anegrad, base, adapter, tmp_path):
    before = files_of(adapter)
    (tmp_path / "link").symlink_to(adapter)
    assert "link" in anegrad.fails(
        "export", "--model", base, "--adapter", adapter, "--out", tmp_path / "link"
    )
    assert files_of(adapter) == before


def test_a_new_tokenizer_is_not_mixed_with_an_old_template(anegrad, tmp_path):
    (tmp_path / "text").write_text("some text to learn from\n" * 9)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/chat_template.jinja").write_text(CHATML)
    flags = ["--data", tmp_path / "text", "--vocab-size", 260, "--out", tmp_path / "out"]
    assert "chat_template.jinja is there already" in anegrad.fails("tokenizer", "train", *flags)


def test_the_adapters_template_is_used_and_exported(anegrad, base, adapter, tmp_path):
    both = ["--model", base, "--adapter", adapter]
    result = anegrad.json("chat", *both, "--prompt", "Hi", "--temperature", 0, *EXACT)
    assert AutoTokenizer.from_pretrained(base).decode(result["prompt_ids"]).startswith("Rules apply.")
    assert result["text"] == "bo ka"
    anegrad("export", *both, "--out", tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == OTHER_TEMPLATE


@pytest.mark.parametrize("is_lora", [True, False])
def test_a_model_tuned_on_chats_stops_in_transformers(anegrad, base, adapter, tune, tmp_path, is_lora):
    if is_lora:
        anegrad("export", "--model", base, "--adapter", adapter, "--out", tmp_path)
    else:
        tune(tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_dict=False
    )
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :]
    assert tokenizer.decode(reply) == "bo ka<|im_end|>"
    assert (
        model.config.eos_token_id
        == model.generation_config.eos_token_id
        == [tokenizer.eos_token_id, reply[-1]]
    )


def test_a_raw_prompt_for_a_chat_adapter_gets_a_hint(anegrad, base, adapter):
    flags = ["generate", "--model", base, "--max-tokens", 3, "--prompt"]
    assert "anegrad chat" in anegrad(*flags, "Hi", "--adapter", adapter).stderr
    assert "anegrad chat" not in anegrad(*flags, "Hi").stderr
    written_out = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert "anegrad chat" not in anegrad(*flags, written_out, "--adapter", adapter).stderr


def test_rounding_that_spares_the_output_gets_no_warning(anegrad, tmp_path, random_model):
    """The weights lose over 10% of this update, but along a row the update adds up and the errors cancel."""
    model = random_model(tmp_path / "drawn", hidden_size=384, intermediate_size=384).bfloat16()
    model.save_pretrained(tmp_path / "base")
    tuned = get_peft_model(
        model.float(), LoraConfig(r=1, lora_alpha=1, target_modules=["down_proj", "o_proj"])
    )
    for name, values in tuned.named_parameters():
        if "lora_B" in name:
            values.data.normal_(0, 0.02)
    tuned.save_pretrained(tmp_path / "adapter")
    flags = ["--model", tmp_path / "base", "--adapter", tmp_path / "adapter", "--dtype", "bf16", "--json"]
    done = anegrad("export", *flags, "--out", tmp_path / "merged")
    assert done.stderr == "" and 0.01 < json.loads(done.stdout)["rounding_error"] < 0.3


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, ["--format", "gguf"])])
def test_a_signal_ends_an_export_and_leaves_no_file(build, smollm2, tmp_path, number, flags):
    with subprocess.Popen(
        [build / "anegrad", "export", "--model", smollm2, "--out", tmp_path / "out", *flags]
    ) as process:
        wait_until(
            process, lambda: any(tmp_path.rglob("*out.partial")) or any(tmp_path.rglob("model*.partial"))
        )
        process.send_signal(number)
    assert process.returncode == 130 and files_of(tmp_path) == {}
